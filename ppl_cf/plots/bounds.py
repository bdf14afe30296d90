"""Bounds, their sampling error, and a posterior inside them."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from ppl_cf.errors import DataError, QueryError
from ppl_cf.plots.style import BLUE, GREY, ORANGE, axes, plain

if TYPE_CHECKING:
    from ppl_cf.results.answer import Answer
    from ppl_cf.results.bounds import Bounds


def plot_bounds(bounds: Bounds, ax: Axes | None, posterior: Answer | None, prob: float) -> Axes:
    """Draw the bounds as a band, their confidence interval as dashes, and a posterior as a histogram."""
    draws = None if posterior is None else getattr(posterior, "draws", None)
    if posterior is not None and draws is None:
        raise QueryError("posterior must be an answer with posterior draws: study.posterior().query(...).")
    ax = axes(ax, size=(6.0, 2.2 if draws is None else 3.6))
    limits = [bounds.lower, bounds.upper]
    if bounds.identified:
        ax.axvline(bounds.lower, color=ORANGE, linewidth=2.5, label=f"identified: {bounds.lower:.3g}")
    else:
        label = f"{'sharp' if bounds.sharp else 'valid'} bounds: {_range(*limits)}"
        ax.axvspan(*limits, facecolor=(ORANGE, 0.25), edgecolor=ORANGE, linewidth=1.5, label=label)
    if bounds.widen:
        with suppress(DataError):  # shares have no sampling error to show
            limits = list(bounds.interval(prob))
            label = f"{100 * prob:g}% confidence interval: {_range(*limits)}"
            ax.vlines(limits, 0, 1, transform=ax.get_xaxis_transform(), colors=GREY, linestyles="--", label=label)

    if draws is None:
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
    else:
        values = np.ravel(draws)
        values = values[np.isfinite(values)]
        limits += [values.min(), values.max()]
        span = (min(limits), max(limits)) if np.ptp(limits) > 1e-9 else (limits[0] - 0.01, limits[0] + 0.01)
        ax.hist(values, bins=40, range=span, density=True, color=BLUE, alpha=0.85, zorder=2, label="posterior")
        ax.set_ylabel("posterior density")
    margin = 0.08 * np.ptp(limits) if np.ptp(limits) > 1e-9 else 0.05
    ax.set_xlim(min(limits) - margin, max(limits) + margin)
    ax.set_xlabel(plain(f"mean of {bounds.query}"))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize="small", ncols=2)
    return ax


def _range(lower: float, upper: float) -> str:
    return f"{round(lower, 6) + 0.0:.3g} to {round(upper, 6) + 0.0:.3g}"
