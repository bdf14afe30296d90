"""Shares, causes and remedies."""

from collections.abc import Mapping, Sequence

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap

from ppl_cf.plots.graphs import plot_graph
from ppl_cf.plots.style import BLUE, GREY, ORANGE, SKY, VERMILION, axes, plain

MAX_BARS = 12


def plot_waterfall(shares: pd.Series, mcse: pd.Series, baseline: float | None, title: str, ax: Axes | None) -> Axes:
    """Bars that lead from the baseline, or from 0, to the total. `shares` has the largest first."""
    labels, sizes, errors = list(map(str, shares.index)), shares.to_numpy(), mcse.to_numpy()
    if len(labels) > MAX_BARS:
        shown = MAX_BARS - 1
        labels = [*labels[:shown], f"{len(labels) - shown:,} others"]
        sizes, errors = np.append(sizes[:shown], sizes[shown:].sum()), np.append(errors[:shown], np.nan)
    ends = (baseline or 0.0) + np.append(0, sizes.cumsum())
    ax = _bars(ax, labels, title)
    colours = [VERMILION if size > 0 else BLUE for size in sizes]
    bars = ax.barh(range(len(sizes)), sizes, left=ends[:-1], xerr=errors, color=colours, height=0.7)
    ax.bar_label(bars, [f"{size:+.3g}" for size in sizes], padding=3, fontsize="small")
    if baseline is not None:
        ax.axvline(baseline, color=GREY, linestyle="--", label=f"usual: {baseline:.4g}")
    ax.axvline(
        ends[-1], color="black", linestyle=":", label=f"{'total' if baseline is None else 'here'}: {ends[-1]:.4g}"
    )
    ax.use_sticky_edges = False
    ax.margins(x=0.15)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False)
    return ax


def plot_shares_on_graph(parents: Mapping[str, Sequence[str]], shares: pd.Series, title: str, ax: Axes | None) -> Axes:
    """The causal graph, with each site that has a share coloured by it."""
    graph = nx.DiGraph(parents).reverse()
    ax = plot_graph(graph, ax)
    colours = LinearSegmentedColormap.from_list("shares", [SKY, "white", VERMILION])
    scale = ScalarMappable(CenteredNorm(halfrange=max(shares.abs().to_numpy().max(initial=0), 1e-300)), colours)
    for name, label in zip(graph, ax.texts[-len(graph) :], strict=True):
        if box := label.get_bbox_patch():
            box.set(facecolor=scale.to_rgba(shares.get(name, 0.0)))
    ax.figure.colorbar(scale, ax=ax, label="share", shrink=0.7)
    ax.set_title(plain(title))
    return ax


def plot_causes(
    labels: Sequence[str], probability: np.ndarray, responsibility: np.ndarray, title: str, ax: Axes | None
) -> Axes:
    """Each cause's probability and responsibility, side by side."""
    ax = _bars(ax, labels[:MAX_BARS], title)
    for shift, values, colour, label in (
        (-0.2, probability, BLUE, "probability"),
        (0.2, responsibility, ORANGE, "responsibility"),
    ):
        ax.barh(np.arange(len(values))[:MAX_BARS] + shift, values[:MAX_BARS], height=0.38, color=colour, label=label)
    ax.set_xlim(0, 1)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
    return ax


def plot_costs(labels: Sequence[str], costs: np.ndarray, title: str, ax: Axes | None) -> Axes:
    """What each part of an action costs."""
    ax = _bars(ax, labels, title)
    ax.barh(range(len(costs)), costs, height=0.7, color=BLUE)
    ax.set_xlabel("cost")
    return ax


def _bars(ax: Axes | None, labels: Sequence[str], title: str) -> Axes:
    ax = axes(ax, (6.5, 1.8 + 0.35 * len(labels)))
    ax.set_yticks(range(len(labels)), [plain(label, width=32) for label in labels])
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.set_title(plain(title))
    return ax
