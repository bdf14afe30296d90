"""Exact against approximate."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_cf.plots.answers import Distribution, distributions
from ppl_cf.plots.style import GREY, PALETTE, panels, plain


def plot_comparison(
    table: pd.DataFrame,
    shown: Mapping[str, Distribution] | pd.Series,
    spread: float | None,
    target: str,
    title: str,
    ax: Sequence[Axes] | None,
) -> Any:
    """`shown` holds each method's distribution, or only its mean. `spread` is the target's, if that is known."""
    left, right = grid = panels(ax, 2, (5.0, 3.8))
    sampled = table[table["num_samples"].notna() & table["estimate"].notna()]
    colours = dict(zip(sampled["method"].unique(), PALETTE, strict=False))
    shades = [colours.get(label, "#444444") for label, _ in shown.items()]
    if isinstance(shown, pd.Series):
        left.bar(shown.index, shown, color=shades)
        left.set_ylabel(plain(f"mean of {target}", 35))
    else:
        distributions(left, shown, shades)
        left.set_xlabel(plain(target, 45))
    left.set_title(plain(title, 45))

    measure = "error" if "error" in table else "disagreement"
    for (method, colour), marker in zip(colours.items(), "os^Dv", strict=False):
        rows = sampled[sampled["method"] == method].sort_values("num_samples")
        draws, errors = (
            rows["num_samples"].to_numpy(float),
            rows[measure].abs().where(rows[measure].abs() > 1e-14).to_numpy(),
        )
        right.plot(draws, errors, marker=marker, color=colour, label=method)
        failed = (rows["problem"] != "").to_numpy()
        if failed.any():
            right.plot(draws[failed], errors[failed], "x", color="black", markersize=11)
    if (sampled["problem"] != "").any():
        right.plot([], [], "x", color="black", label="failed its diagnostics")
    if spread is None:
        spread = float((sampled["mcse"] * sampled["num_samples"] ** 0.5).median())
    if len(sampled) and spread > 0:
        ends = np.array([sampled["num_samples"].min() / 1.5, sampled["num_samples"].max() * 1.5])
        right.loglog(
            ends, spread / np.sqrt(ends), color=GREY, linestyle="--", label=r"independent draws, $\propto 1/\sqrt{n}$"
        )
    if len(sampled):
        right.set_ylim(top=right.get_ylim()[1] * (3 if spread > 0 else 1.3))  # room for the legend
        right.legend(frameon=False, fontsize="small", loc="upper right")
    right.set(xlabel="draws", ylabel=f"absolute {measure}", title=f"{measure.capitalize()} against draws")
    return grid
