"""Diagnostic figures of a fitted `EffectModel`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from ppl_cf.plots.style import BLUE, GREY, ORANGE, SKY, axes, plain

_MOST_LABELS, _MOST_COVARIATES = 15, 200
_USUAL_IMBALANCE = 0.1  # the most that papers usually accept


def plot_elbo(elbo: np.ndarray, converged: bool, ax: Axes | None) -> Axes:
    ax = axes(ax)
    ax.plot(elbo, color=SKY, linewidth=0.8, label="each step")
    ax.plot(pd.Series(elbo).rolling(12, center=True).median(), color=BLUE, label="running median")
    title = "SVI converged" if converged else "SVI had not converged"
    ax.set(xlabel="step", ylabel="ELBO per row", title=title)
    ax.legend(frameon=False, loc="lower right")
    return ax


def plot_calibration(observed: np.ndarray, replicated: np.ndarray, outcome: str, prob: float, ax: Axes | None) -> Axes:
    """Rates of a binary outcome beside their replicates, which are (rows, draws)."""
    ax, groups = axes(ax), np.array_split(np.argsort(replicated.mean(1)), min(10, len(observed) // 5))
    rates, places = np.array([replicated[rows].mean(0) for rows in groups]), np.arange(1, len(groups) + 1)
    ax.vlines(places, *_band(rates.T, prob), color=SKY, linewidth=8, label=f"replicated, {prob * 100:g}% interval")
    ax.plot(places, [observed[rows].mean() for rows in groups], "o", color="black", label="observed")
    ax.margins(y=0.2)
    ax.set(xlabel="rows, grouped by predicted risk", ylabel=plain(f"mean of {outcome}", 40), xticks=places)
    ax.set_title("Posterior predictive check")
    ax.legend(frameon=False, loc="upper left", ncols=2)
    return ax


def plot_predictive(observed: np.ndarray, replicated: np.ndarray, outcome: str, prob: float, ax: Axes | None) -> Axes:
    """A histogram of the outcome beside those of its replicates, which are (rows, draws)."""
    ax, (low, high) = axes(ax), np.quantile(np.append(observed, replicated[:, 0]), [0.002, 0.998])
    whole = (replicated[:, 0] % 1 == 0).all()
    edges = np.arange(low - 0.5, high + 1, np.ceil((high - low + 1) / 35)) if whole else np.linspace(low, high, 36)
    lower, upper = _band(np.array([np.histogram(draw, edges)[0] for draw in replicated.T]) / len(observed), prob)
    ax.stairs(upper, edges, baseline=lower, fill=True, color=SKY, label=f"replicated, {prob * 100:g}% interval")
    ax.stairs(np.histogram(observed, edges)[0] / len(observed), edges, color="black", label="observed")
    ax.set(xlabel=plain(outcome), ylabel="share of rows", title="Posterior predictive check")
    ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    ax.legend(frameon=False, loc="upper left", ncols=2)
    return ax


def plot_effects(
    limits: np.ndarray, against: tuple[str, np.ndarray] | None, outcome: str, title: str, prob: float, ax: Axes | None
) -> Axes:
    """Each row's mean, lower and upper limit, in order or `against` a covariate's name and values."""
    ax, label, (mean, lower, upper) = axes(ax), f"{prob * 100:g}% credible interval", limits
    if against is None:
        order, rank = np.argsort(mean), np.linspace(0, 100, len(mean))
        ax.fill_between(rank, lower[order], upper[order], color=SKY, alpha=0.6, linewidth=0, label=label)
        ax.plot(rank, mean[order], color=BLUE, label="posterior mean")
        ax.set_xlabel("rows, sorted by effect (percentile)")
    else:
        covariate, values = against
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
    ax.set(ylabel=plain(f"effect on {outcome}", 40), title=plain(title))
    ax.legend(frameon=False, loc="upper left", ncols=2)
    return ax


def plot_overlap(chances: dict[str, np.ndarray], ax: Axes | None) -> Axes:
    """In each of two named arms, the rows' chances of the first."""
    ax = axes(ax)
    for (name, chance), colour, hatch in zip(chances.items(), (ORANGE, BLUE), ("///", None), strict=True):
        label = f" {plain(name, 30)}"  # a leading underscore would hide it from the legend
        ax.hist(chance, 40, range=(0, 1), histtype="stepfilled", color=colour, alpha=0.5, hatch=hatch, label=label)
    ax.set(xlabel=plain(f"propensity: chance that {next(iter(chances))}"), ylabel="rows", title="Overlap")
    ax.legend(frameon=False)
    return ax


def plot_balance(differences: pd.DataFrame, title: str, ax: Axes | None) -> Axes:
    """A Love plot of standardised differences `before` and `after` weighting, by covariate."""
    shown = differences.iloc[np.argsort(-differences.to_numpy().max(1))[:_MOST_COVARIATES]].sort_values("before")
    if len(shown) < len(differences):
        title += f" (the worst {len(shown)} of {len(differences)})"
    ax, places = axes(ax, (6.5, 1.9 + 0.22 * len(shown))), np.arange(len(shown))
    ax.plot(shown["before"].to_numpy(), places, "o", color=ORANGE, fillstyle="none", label="unadjusted")
    ax.plot(shown["after"].to_numpy(), places, "o", color=BLUE, markersize=5, label="inverse probability weighted")
    ax.hlines(places, shown["before"], shown["after"], color=GREY, linewidth=0.5, zorder=0)
    ax.axvline(_USUAL_IMBALANCE, color=GREY, linestyle="--", linewidth=0.8)
    ax.set_yticks(places, [plain(name, 40) for name in shown.index], fontsize="small")
    ax.set(xlim=(0, None), ylim=(-2, len(shown)), title=plain(title))
    ax.set_xlabel(f"absolute standardised mean difference (dashed: {_USUAL_IMBALANCE})")
    ax.legend(frameon=False, loc="lower right", ncols=2, fontsize="small")
    return ax


def _band(draws: np.ndarray, prob: float) -> np.ndarray:
    return np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)


def _jitter(count: int) -> np.ndarray:
    """Evenly scattered from -1 to 1. Seeded draws could repeat those that made a simulated table."""
    return 2 * (np.arange(count) * 0.618034 % 1) - 1
