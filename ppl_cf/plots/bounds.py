"""Bounds, their sampling error, and a posterior inside them."""

import numpy as np
from matplotlib.axes import Axes

from ppl_cf.plots.style import BLUE, GREY, ORANGE, axes, plain


def plot_bounds(
    query: str,
    bounds: tuple[float, float],
    kind: str,
    interval: tuple[float, float] | None,
    prob: float,
    draws: np.ndarray | None,
    ax: Axes | None,
) -> Axes:
    """Draw bounds ("identified", "sharp" or "valid") as a band, an interval as dashes, and draws as a histogram."""
    ax = axes(ax, size=(6.0, 2.2 if draws is None else 3.6))
    limits = list(interval or bounds)
    if kind == "identified":
        ax.axvline(bounds[0], color=ORANGE, linewidth=2.5, label=f"identified: {bounds[0]:.3g}")
    else:
        label = f"{kind} bounds: {_range(*bounds)}"
        ax.axvspan(*bounds, facecolor=(ORANGE, 0.25), edgecolor=ORANGE, linewidth=1.5, label=label)
    if interval:
        label = f"{100 * prob:g}% confidence interval: {_range(*interval)}"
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
    ax.set_xlabel(plain(f"mean of {query}"))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize="small", ncols=2)
    return ax


def _range(lower: float, upper: float) -> str:
    return f"{round(lower, 6) + 0.0:.3g} to {round(upper, 6) + 0.0:.3g}"
