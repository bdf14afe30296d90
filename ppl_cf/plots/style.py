"""What all figures share. Nothing here touches matplotlib's global settings."""

import textwrap
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ppl_cf.errors import QueryError

# Okabe and Ito's colour-blind safe palette.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GREY = "#7F7F7F"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY)


def axes(ax: Axes | None, size: tuple[float, float] = (6.0, 3.6)) -> Axes:
    """The caller's axes, or those of a new figure."""
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(ax: Sequence[Axes] | None, count: int, size: tuple[float, float]) -> np.ndarray:
    """The caller's axes, or a new figure with `count` of them, up to four to a row."""
    if ax is not None:
        if np.size(ax) != count:  # type: ignore[arg-type]
            raise QueryError(f"This plot needs {count} Axes, as from plt.subplots(1, {count}).")
        return np.ravel(np.array(ax))
    columns, rows = min(count, 4), -(-count // 4)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
    for panel in grid:
        panel.spines[["top", "right"]].set_visible(False)
    return np.array(grid)


def plain(text: object, width: int = 60) -> str:
    """A user's text, wrapped, and escaped so that matplotlib does not read it as mathematics."""
    return textwrap.fill(str(text), width, max_lines=3, placeholder=" ...").replace("$", r"\$")


def legend_above(ax: Axes) -> None:
    """A legend in room of its own, if anything has a label."""
    if labels := ax.get_legend_handles_labels()[1]:
        columns = 4 if sum(len(label) + 6 for label in labels) < 17 * ax.bbox.width / ax.figure.dpi else 2
        ax.set_ylim(top=ax.get_ylim()[1] + 0.2 * np.ptp(ax.get_ylim()))
        ax.legend(frameon=False, fontsize="small", loc="upper center", ncols=columns, columnspacing=1)
