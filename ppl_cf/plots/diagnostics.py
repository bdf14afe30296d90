"""Figures that show whether an approximation can be trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_cf.plots.style import BLUE, GREY, PALETTE, plain


def plot_trace(chains: np.ndarray, weights: np.ndarray | None, mean: float, target: str, ax: Axes) -> Axes:
    """With weights, the running mean, which unlike the draws themselves can be read for a target of 0s and 1s."""
    lines, label, start = chains, plain(target, 30), 0
    if weights is not None:
        with np.errstate(invalid="ignore"):
            lines = (weights * chains).cumsum(axis=1) / weights.cumsum(axis=1)
        label, start = f"running mean of\n{label}", chains.shape[1] // 50
    for at, line in enumerate(lines[:6]):
        ax.plot(
            np.arange(start, len(line)),
            line[start:],
            color=PALETTE[at],
            linewidth=0.9,
            alpha=0.8,
            label=f"chain {at + 1}",
        )
    ax.axhline(mean, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="draw", ylabel=label, title="Trace")
    if len(lines) > 1:
        ax.legend(frameon=False, fontsize="small", ncols=2)
    return ax


def plot_ranks(chains: np.ndarray, r_hat: float | None, ax: Axes) -> Axes:
    shuffle = np.random.default_rng(0).permutation(chains.size)  # breaks ties at random
    ranks = pd.Series(chains.ravel()[shuffle], shuffle).rank(method="first", pct=True).sort_index().to_numpy()
    for at, chain in enumerate(ranks.reshape(chains.shape)):
        heights, edges = np.histogram(chain, 20, range=(0, 1), density=True)
        ax.stairs(at + 0.6 * heights, edges, baseline=at, fill=True, color=PALETTE[at % len(PALETTE)])
        ax.axhline(at + 0.6, color="black", linestyle="--", linewidth=0.8)
    ax.set_yticks(np.arange(len(chains)) + 0.3, [f"chain {at + 1}" for at in range(len(chains))])
    ax.set(xlabel="rank among all draws (flat is good)", title="Ranks" + (f": R-hat {r_hat:.3f}" if r_hat else ""))
    return ax


def plot_weights(weights: np.ndarray, found: Mapping[str, Any], ax: Axes) -> Axes:
    weights = np.sort(weights.ravel())[::-1]
    count = np.arange(1, len(weights) + 1)
    ax.semilogx(count, weights.cumsum(), color=BLUE, label="these weights")
    ax.semilogx(count, count / len(weights), color=GREY, linestyle="--", label="equal weights")
    shape = f", Pareto k {found['pareto_k']:.2f}" if np.isfinite(found.get("pareto_k", np.nan)) else ""
    ax.set(xlabel="heaviest draws", ylabel="share of all weight", title=f"Weights: ESS {found['ess']:,.0f}{shape}")
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_elbo(elbo: np.ndarray, ax: Axes) -> Axes:
    ax.plot(elbo, color=BLUE)
    ax.set(xlabel="step", ylabel="ELBO", title="ELBO")
    return ax
