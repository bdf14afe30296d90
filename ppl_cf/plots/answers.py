"""The distribution of a single number, alone or beside others."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_cf.plots.style import BLUE, GREY, ORANGE, PALETTE, axes, legend_above, panels, plain

_MOST_BARS = 30
_MOST_WHOLE_BINS = 200
_SHOWN = (0.002, 0.998)  # the quantiles between which a histogram is drawn


class Distribution(NamedTuple):
    """Weighted values, with their table of probabilities if they are discrete."""

    values: np.ndarray
    weights: np.ndarray
    probs: pd.Series | None = None


def plot_distribution(
    shown: Distribution, interval: tuple[float, float] | None, interval_name: str, label: str, ax: Axes | None
) -> Axes:
    ax = axes(ax)
    distributions(ax, {"": shown}, [BLUE])
    if interval and interval[0] < interval[1]:
        along = ax.get_xaxis_transform()
        ax.plot(interval, [0.02] * 2, "k", linewidth=4, transform=along, label=interval_name, solid_capstyle="butt")
        legend_above(ax)
    ax.set_xlabel(plain(label))
    return ax


def plot_mean(mean: float, margin: float, label: str, ax: Axes | None) -> Axes:
    ax = axes(ax)
    ax.errorbar(mean, 0, xerr=margin, fmt="o", color=BLUE)
    ax.annotate(f"{mean:.4g}", (mean, 0), xytext=(0, 8), textcoords="offset points", ha="center")
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set(yticks=[], xlabel=plain(label))
    return ax


def plot_pair(shown: Mapping[str, Distribution], label: str, ax: Axes | None) -> Axes:
    """The factual distribution, then the counterfactual one."""
    ax = axes(ax)
    distributions(ax, shown, [BLUE, ORANGE])
    ax.set_xlabel(plain(label))
    return ax


def plot_noises(noises: Mapping[str, Sequence[Distribution]], ax: Sequence[Axes] | None) -> Any:
    """Each noise before and after the evidence."""
    grid = panels(ax, len(noises), (3.0, 2.5))
    for at, (panel, (name, (prior, posterior))) in enumerate(zip(grid, noises.items(), strict=True)):
        distributions(panel, {"prior": prior, "posterior": posterior}, [GREY, BLUE])
        panel.set_xlabel(plain(name, 25))
        if at:
            panel.legend().remove()
    return grid


def distributions(ax: Axes, shown: Mapping[str, Distribution], colours: Sequence[str] = PALETTE) -> None:
    """Bars for a few values; otherwise histograms, with a line for a value that is certain."""
    tables = {label: each.probs for label, each in shown.items() if each.probs is not None}
    if len(tables) == len(shown):
        table = pd.concat(tables, axis=1).fillna(0)
        table = table.sort_index() if table.index.dtype.kind in "if" else table
        table = table if table.size <= 4 else table[table.any(axis=1)]
        if len(table) <= _MOST_BARS:
            _bars(ax, table, colours)
            return

    ends = np.array(
        [np.quantile(each.values, _SHOWN, weights=each.weights, method="inverted_cdf") for each in shown.values()]
    )
    whole = len(tables) == len(shown) and np.ptp(ends) < _MOST_WHOLE_BINS and (ends == ends.round()).all()
    for (label, (values, weights, _)), (low, high), colour in zip(shown.items(), ends, colours, strict=False):
        if high - low <= 1e-12 * abs(high):
            text = f"{label} = {low:.4g}" if label else f"{low:.4g}"
            ax.axvline(low, color=colour, linewidth=2.5, label=plain(text, 40))
            continue
        count = int(np.clip((weights**2).sum() ** -0.4 + 10, 12, 50))
        bins = np.arange(low - 0.5, high + 1) if whole else np.linspace(low, high, count)
        density = np.histogram(values, bins, weights=weights)[0] / np.diff(bins)
        ax.stairs(density, bins, color=colour, fill=True, alpha=0.25 if len(shown) < 3 else 0.0)
        ax.stairs(density, bins, color=colour, linewidth=1.5, label=plain(label, 40))
    ax.set_ylabel("probability" if whole else "density")
    legend_above(ax)


def _bars(ax: Axes, table: pd.DataFrame, colours: Sequence[str]) -> None:
    width, centres = 0.8 / table.shape[1], np.arange(len(table))
    room = ax.bbox.width / ax.figure.dpi  # in inches
    for at, (label, colour) in enumerate(zip(table.columns, colours, strict=False)):
        bars = ax.bar(
            centres - 0.4 + width * (at + 0.5), table.iloc[:, at], width, color=colour, label=plain(label, 40)
        )
        if room / table.size > 0.28:
            ax.bar_label(bars, fmt="%.3f" if room / table.size > 0.5 else "%.2f", fontsize="small")
    labels = [f"{value:.4g}" if isinstance(value, float) else value for value in table.index]
    crowded = max(min(len(str(label)), 12) for label in labels) * len(labels) > 11 * room
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(centres, [plain(label, 12) for label in labels], **slant)
    ax.margins(y=0.1)
    ax.set_ylabel("probability")
    legend_above(ax)
