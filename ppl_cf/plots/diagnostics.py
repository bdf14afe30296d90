"""Figures that show whether an approximation can be trusted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_cf.errors import QueryError, listing
from ppl_cf.plots.style import BLUE, GREY, PALETTE, axes, panels, plain

if TYPE_CHECKING:
    from ppl_cf.results.answer import Answer

_KINDS = {"importance": ("trace", "weights"), "svi": ("trace", "weights", "elbo"), "mcmc": ("trace", "rank")}


def plot_diagnostics(answer: Answer, kind: str | None, ax: Axes | None) -> Any:
    kinds = _KINDS["mcmc"] if answer.background.parameters else _KINDS.get(answer.method, ())
    if not kinds:
        raise QueryError("This answer is exact, so it has no diagnostics to draw. Use .plot().")
    if answer.question.index is not None or answer.estimate.mean.ndim > 1:
        raise QueryError(
            "Diagnostic plots are for one row and a scalar target. See .diagnostics for the worst figures."
        )
    if kind is not None and kind not in kinds:
        raise QueryError(f"This answer has the diagnostic plots {listing(kinds)}, not {kind!r}.")
    draw = {"trace": _trace, "rank": _rank, "weights": _weights, "elbo": _elbo}
    if kind is not None or ax is not None:
        return draw[kind or kinds[0]](answer, axes(ax))
    return np.array(
        [draw[each](answer, panel) for each, panel in zip(kinds, panels(None, len(kinds), (4.0, 3.2)), strict=True)]
    )


def _chains(answer: Answer) -> np.ndarray:
    if answer.background.parameters:
        return answer.draws.reshape(answer.background.chains, -1)
    return answer.estimate.values.reshape(max(answer.estimate.chains, 1), -1)


def _trace(answer: Answer, ax: Axes) -> Axes:
    """The running mean, which unlike the draws themselves can be read for a target of 0s and 1s."""
    chains, target = _chains(answer), plain(answer.question.target_text, 30)
    if answer.background.parameters:
        lines, label = chains, target
    else:
        weights = answer.estimate.weights.reshape(chains.shape)
        with np.errstate(invalid="ignore"):
            lines, label = ((weights * chains).cumsum(axis=1) / weights.cumsum(axis=1), f"running mean of\n{target}")
    start = 0 if answer.background.parameters else chains.shape[1] // 50
    for at, line in enumerate(lines[:6]):
        ax.plot(
            np.arange(start, len(line)),
            line[start:],
            color=PALETTE[at],
            linewidth=0.9,
            alpha=0.8,
            label=f"chain {at + 1}",
        )
    ax.axhline(answer.estimate.mean.mean(), color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="draw", ylabel=label, title="Trace")
    if len(lines) > 1:
        ax.legend(frameon=False, fontsize="small", ncols=2)
    return ax


def _rank(answer: Answer, ax: Axes) -> Axes:
    chains = _chains(answer)
    shuffle = np.random.default_rng(0).permutation(chains.size)  # breaks ties at random
    ranks = pd.Series(chains.ravel()[shuffle], shuffle).rank(method="first", pct=True).sort_index().to_numpy()
    for at, chain in enumerate(ranks.reshape(chains.shape)):
        heights, edges = np.histogram(chain, 20, range=(0, 1), density=True)
        ax.stairs(at + 0.6 * heights, edges, baseline=at, fill=True, color=PALETTE[at % len(PALETTE)])
        ax.axhline(at + 0.6, color="black", linestyle="--", linewidth=0.8)
    ax.set_yticks(np.arange(len(chains)) + 0.3, [f"chain {at + 1}" for at in range(len(chains))])
    r_hat = answer.diagnostics.get("r_hat")
    ax.set(xlabel="rank among all draws (flat is good)", title="Ranks" + (f": R-hat {r_hat:.3f}" if r_hat else ""))
    return ax


def _weights(answer: Answer, ax: Axes) -> Axes:
    weights, found = np.sort(answer.estimate.weights.ravel())[::-1], answer.diagnostics
    count = np.arange(1, len(weights) + 1)
    ax.semilogx(count, weights.cumsum(), color=BLUE, label="these weights")
    ax.semilogx(count, count / len(weights), color=GREY, linestyle="--", label="equal weights")
    shape = f", Pareto k {found['pareto_k']:.2f}" if np.isfinite(found.get("pareto_k", np.nan)) else ""
    ax.set(xlabel="heaviest draws", ylabel="share of all weight", title=f"Weights: ESS {found['ess']:,.0f}{shape}")
    ax.legend(frameon=False, fontsize="small")
    return ax


def _elbo(answer: Answer, ax: Axes) -> Axes:
    ax.plot(answer.diagnostics["elbo"], color=BLUE)
    ax.set(xlabel="step", ylabel="ELBO", title="ELBO")
    return ax
