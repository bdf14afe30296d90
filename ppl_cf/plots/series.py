"""Answers with many numbers: a vector as a path, and a table by row or against its factual values."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ppl_cf.plots.style import BLUE, GREY, ORANGE, axes, legend_above, plain

_MOST_LABELLED = 25
_MOST_POINTS = 2000
_LINE_STYLES = ("-", "--", ":", "-.")


class Band(NamedTuple):
    """A centre for each element or row, with the ends of its interval. Where it has none, they are the centre."""

    centre: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def take(self, places: np.ndarray | tuple) -> "Band":
        return Band(*(array[places] for array in self))

    @property
    def has_width(self) -> bool:
        return bool((self.upper - self.lower > 1e-9 * np.abs(self.centre).max(initial=0)).any())


def plot_paths(bands: Mapping[str, Band], first_axis: slice, interval_name: str, ax: Axes | None) -> Axes:
    """Vectors in their own order: one, or the factual and the counterfactual. A few columns get a line each."""
    ax = axes(ax)
    for (label, band), colour in zip(bands.items(), (BLUE, ORANGE), strict=False):
        columns = band.centre[0].size if band.centre[0].size <= len(_LINE_STYLES) else 1
        band = Band(*(array.reshape(-1, columns) for array in band))
        places = first_axis.start + first_axis.step * np.arange(len(band.centre))
        for column, style in enumerate(_LINE_STYLES[:columns]):
            path, name = band.take(np.s_[:, column]), f"{label}, column {column}" if columns > 1 else label
            marker = "o" if len(places) <= _MOST_LABELLED else ""
            ax.plot(places, path.centre, color=colour, linestyle=style, marker=marker, ms=4, label=plain(name, 40))
            ax.fill_between(places, path.lower, path.upper, color=colour, alpha=0.2, linewidth=0)
    if any(band.has_width for band in bands.values()):
        ax.fill_between([], [], [], color=GREY, alpha=0.3, linewidth=0, label=interval_name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("element")
    return ax


def plot_rows(band: Band, label: str, index: pd.Index, interval_name: str, ax: Axes | None) -> Axes:
    """A few rows by name; many in the order of their centres."""
    ax, is_few = axes(ax), len(index) <= _MOST_LABELLED
    band = band if is_few else band.take(_thinned(band.centre.argsort()))
    places = np.arange(len(band.centre))
    ax.plot(places, band.centre, "o", color=BLUE, markersize=5 if is_few else 2, label=label)
    if band.has_width:
        ax.vlines(places, band.lower, band.upper, color=BLUE, alpha=0.6 if is_few else 0.2, label=interval_name)
    if is_few:
        ax.set_xticks(places, [plain(name, 12) for name in index], rotation=90 * (len(index) > 10))
        ax.set_xlabel("row")
    else:
        ax.set(xticks=[], xlabel=f"rows, in order of the {label}")
    return ax


def plot_against(factual: Band, other: Band, index: pd.Index, interval_name: str, ax: Axes | None) -> Axes:
    """A point for each row, which lies on the diagonal if the action would have changed nothing."""
    ax, is_few = axes(ax, (5.0, 4.6)), len(index) <= _MOST_LABELLED
    shown = _thinned(factual.centre.argsort())
    factual, other = factual.take(shown), other.take(shown)
    ax.plot(factual.centre, other.centre, "o", color=ORANGE, markersize=5 if is_few else 2, zorder=3)
    faint = 0.6 if is_few else 0.15
    if other.has_width:
        ax.vlines(factual.centre, other.lower, other.upper, color=ORANGE, alpha=faint, label=interval_name)
    if factual.has_width:
        ax.hlines(other.centre, factual.lower, factual.upper, color=BLUE, alpha=faint)
    for name, x, y in zip(index[shown] if is_few else (), factual.centre, other.centre, strict=False):
        ax.annotate(plain(name, 12), (x, y), xytext=(4, 4), textcoords="offset points", fontsize="small")
    ends = [factual.lower.min(initial=np.inf), factual.upper.max(initial=-np.inf)]
    ax.plot(ends, ends, color=GREY, linestyle="--", linewidth=1, label="no change")
    return ax


def label_values(ax: Axes, label: str, states: Mapping[float, str]) -> None:
    """Finish one of these figures: name the vertical axis, and its values if they are states."""
    ax.set_ylabel(plain(label, 35))
    if states:
        ax.set_yticks(list(states), [plain(state, 12) for state in states.values()])
    legend_above(ax)


def _thinned(order: np.ndarray) -> np.ndarray:
    return order[np.linspace(0, len(order) - 1, min(len(order), _MOST_POINTS)).round().astype(int)]
