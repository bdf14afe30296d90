"""What all figures share. Nothing here touches matplotlib's global settings."""

import textwrap

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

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


def plain(text: object, width: int = 60) -> str:
    """A user's text, wrapped, and escaped so that matplotlib does not read it as mathematics."""
    return textwrap.fill(str(text), width, max_lines=3, placeholder=" ...").replace("$", r"\$")
