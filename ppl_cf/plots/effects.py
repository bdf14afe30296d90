"""Diagnostic figures of a fitted `EffectModel`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from scipy.special import expit

from ppl_cf.effects.diagnostics import Diagnostics
from ppl_cf.effects.posterior import interval
from ppl_cf.errors import QueryError, suggestion
from ppl_cf.plots.style import BLUE, GREY, ORANGE, PALETTE, SKY, axes, plain

KINDS = ("effects", "elbo", "predictive", "overlap", "balance")
_MOST_ROWS, _MOST_LABELS = 2000, 15


def plot(fit: Diagnostics, kind: str, covariate: Any, prob: float, treated: Any, control: Any, ax: Axes | None) -> Axes:
    """Check the request, then draw it."""
    if kind not in KINDS:
        hint = (
            f"For effects against it, pass covariate={kind!r}."
            if kind in fit.schema.covariates.offered
            else suggestion(kind, KINDS)
        )
        raise QueryError(f"There is no plot {kind!r}. {hint}")
    if covariate is not None and kind != "effects":
        raise QueryError(f"covariate= goes with the plot 'effects', not {kind!r}.")
    if kind == "elbo":
        return _elbo(fit, axes(ax))
    if kind == "predictive":
        return _predictive(fit, prob, axes(ax))
    arms = fit.schema.arms
    if kind == "effects":
        return _effects(fit, arms.contrast(treated, control), covariate, prob, ax)
    contrast = arms.contrasts(treated, control)[0] if len(arms) == 2 else arms.contrast(treated, control)
    return (_overlap if kind == "overlap" else _balance)(fit, contrast, axes(ax))


def _elbo(fit: Diagnostics, ax: Axes) -> Axes:
    elbo = fit.posterior.elbo / len(fit.units.y)
    ax.plot(elbo, color=SKY, linewidth=0.8, label="each step")
    ax.plot(pd.Series(elbo).rolling(12, center=True).median(), color=BLUE, label="running median")
    title = "SVI converged" if fit.posterior.converged else "SVI had not converged"
    ax.set(xlabel="step", ylabel="ELBO per row, up to a constant", title=title)
    ax.legend(frameon=False, loc="lower right")
    return ax


def _predictive(fit: Diagnostics, prob: float, ax: Axes) -> Axes:
    units, schema = fit.sample(5 * _MOST_ROWS), fit.schema
    replicated, _ = fit.predictive(units)
    levels, label = [(1 - prob) / 2, (1 + prob) / 2], f"replicated, {prob * 100:g}% interval"
    if schema.binary:
        groups = np.array_split(np.argsort(replicated.mean(1)), min(10, len(units.y) // 5))
        rates, places = np.array([replicated[rows].mean(0) for rows in groups]), np.arange(1, len(groups) + 1)
        ax.vlines(places, *np.quantile(rates, levels, axis=1), color=SKY, linewidth=8, label=label)
        ax.plot(places, [units.y[rows].mean() for rows in groups], "o", color="black", label="observed")
        ax.margins(y=0.2)
        ax.set(xlabel="rows, grouped by predicted risk", ylabel=plain(f"mean of {schema.outcome}", 40), xticks=places)
    else:
        low, high = np.quantile(np.append(units.y, replicated[:, 0]), [0.002, 0.998])
        edges = np.linspace(low, high, 36)
        shares = np.array([np.histogram(draw, edges)[0] for draw in replicated.T]) / len(units.y)
        lower, upper = np.quantile(shares, levels, axis=0)
        ax.stairs(upper, edges, baseline=lower, fill=True, color=SKY, label=label)
        ax.stairs(np.histogram(units.y, edges)[0] / len(units.y), edges, color="black", label="observed")
        ax.set(xlabel=plain(schema.outcome), ylabel="share of rows")
        ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    ax.set_title("Posterior predictive check")
    ax.legend(frameon=False, loc="upper left", ncols=2)
    return ax


def _effects(fit: Diagnostics, contrast: tuple[int, int], covariate: Any, prob: float, ax: Axes | None) -> Axes:
    units, schema = fit.sample(_MOST_ROWS), fit.schema
    values = None if covariate is None else schema.covariates.decode(covariate, units.x)
    draws = fit.posterior.draws(units.x, fit.posterior.mixtures([contrast]))[0]
    mean, lower, upper = schema.unit * interval(draws, prob, (-1, 1) if schema.binary else None)
    ax, label = axes(ax), f"{prob * 100:g}% credible interval"
    if values is None:
        order, rank = np.argsort(mean), np.linspace(0, 100, len(mean))
        ax.fill_between(rank, lower[order], upper[order], color=SKY, alpha=0.6, linewidth=0, label=label)
        ax.plot(rank, mean[order], color=BLUE, label="posterior mean")
        ax.set_xlabel("rows, sorted by effect (percentile)")
    else:
        if values.dtype.kind == "U":
            names = pd.Series(values).value_counts().index[:_MOST_LABELS].sort_values()
            places = names.get_indexer(values)
            values = np.where(places < 0, np.nan, places + 0.25 * _jitter(len(places)))
            ax.set_xticks(range(len(names)), [plain(name, 14) for name in names], rotation=90 * (len(names) > 6))
        ax.vlines(values, lower, upper, color=SKY, alpha=0.35, linewidth=0.8, label=label)
        ax.plot(values, mean, ".", color=BLUE, markersize=3, label="posterior mean")
        ax.set_xlabel(plain(covariate))
        if values.dtype.kind == "M":
            ax.xaxis.set_major_locator(ticks := AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    ax.axhline(0, color=GREY, linewidth=0.8)
    # Every mean is in view, with room for the legend; a few very wide intervals may run off the edge.
    low, high = min(np.quantile(lower, 0.01), mean.min(), 0), max(np.quantile(upper, 0.99), mean.max(), 0)
    ax.set_ylim(low - 0.05 * (high - low), high + 0.2 * (high - low))
    ax.set(
        ylabel=plain(f"effect on {schema.outcome}", 40),
        title=plain(f"{schema.treatment}: {schema.arms.describe(contrast)}"),
    )
    ax.legend(frameon=False, loc="upper left", ncols=2)
    return ax


def _overlap(fit: Diagnostics, contrast: tuple[int, int], ax: Axes) -> Axes:
    units, labels = fit.sample(50 * _MOST_ROWS), fit.schema.arms.labels
    chance = expit(fit.posterior.overlap.log_odds(units.x)[contrast[0]])
    for arm, colour, hatch in zip(contrast, (ORANGE, BLUE), ("///", None), strict=True):
        label = plain(f"{fit.schema.treatment} = {labels[arm]}", 30)
        ax.hist(
            chance[units.arm == arm],
            40,
            range=(0, 1),
            histtype="stepfilled",
            color=colour,
            alpha=0.5,
            hatch=hatch,
            label=f" {label}",
        )
    ax.set(
        xlabel=plain(f"propensity: chance that {fit.schema.treatment} = {labels[contrast[0]]}"),
        ylabel="rows",
        title="Overlap",
    )
    ax.legend(frameon=False)
    return ax


def _balance(fit: Diagnostics, contrast: tuple[int, int], ax: Axes) -> Axes:
    groups = fit.balance(contrast)
    for place, (differences, colour) in enumerate(zip(groups.values(), PALETTE, strict=False)):
        heights = place + 0.15 * _jitter(len(differences))
        ax.plot(differences.to_numpy(), heights, "o", color=colour, alpha=0.7, markersize=5)
        if len(differences) and isinstance(name := differences.idxmax(), str):
            spot = differences.max(), heights[differences.argmax()]
            ax.annotate(plain(name, 20), spot, xytext=(6, 0), textcoords="offset points", va="center", fontsize="small")
    ax.axvline(0.1, color=GREY, linestyle="--", linewidth=0.8)
    ax.set_yticks(range(len(groups)), list(groups))
    ax.set(xlim=(0, 1.2 * ax.get_xlim()[1]), ylim=(len(groups) - 0.5, -0.5), title="Balance before and after Phi")
    ax.set_xlabel("absolute standardised mean difference (dashed: 0.1)")
    return ax


def _jitter(count: int) -> np.ndarray:
    """Evenly scattered from -1 to 1. Seeded draws could repeat those that made a simulated table."""
    return 2 * (np.arange(count) * 0.618034 % 1) - 1
