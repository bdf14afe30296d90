"""The figure for a check of a learned SCM."""

from collections.abc import Collection, Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from ppl_cf.plots.style import GREY, PALETTE, axes, plain


def plot_ranks(excess: Mapping[str, np.ndarray], failed: Collection[str], rows: int, ax: Axes | None) -> Axes:
    """Each variable's share of ranks below a level, less the level. If there are many, only failures are named."""
    ax, colours = axes(ax), cycle(PALETTE)
    levels = np.linspace(0, 1, len(next(iter(excess.values()))))
    band = 3 * np.sqrt(levels * (1 - levels) / rows)
    handles, labels = [ax.fill_between(levels, -band, band, color=GREY, alpha=0.15, linewidth=0)], ["chance"]
    named = list(excess if len(excess) <= len(PALETTE) else failed)[: len(PALETTE)]
    for name, curve in excess.items():
        if name in named:
            handles += ax.plot(levels, curve, color=next(colours))  # type: ignore[arg-type]
            labels.append(plain(name, 30) + " (failed a check)" * (name in failed))
        else:
            ax.plot(levels, curve, color=GREY, linewidth=0.7, zorder=1)
    ax.legend(handles, labels, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set(xlabel="rank of a row in its fitted distribution", ylabel="excess of rows below", title="Held-out ranks")
    return ax
