"""Exact against approximate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from ppl_cf.plots.answers import distributions
from ppl_cf.plots.style import GREY, PALETTE, panels, plain

if TYPE_CHECKING:
    from ppl_cf.results.comparison import Comparison


def plot_comparison(comparison: Comparison, ax: Sequence[Axes] | None) -> Any:
    left, right = grid = panels(ax, 2, (5.0, 3.8))
    reference, table = comparison.reference, comparison.table
    sampled = table[table["num_samples"].notna() & table["estimate"].notna()]
    colours = dict(zip(sampled["method"].unique(), PALETTE, strict=False))
    largest = {
        trial.method: trial.answer
        for trial in sorted(comparison.trials, key=lambda trial: trial.num_samples or 0)
        if trial.method in colours and trial.answer is not None and not np.isnan(trial.mean)
    }
    answers = ({"exact": reference} if reference.is_exact else {}) | largest
    shades = [colours.get(label, "#444444") for label in answers]
    if reference.has_distribution:
        distributions(left, answers, shades)
        left.set_xlabel(plain(reference.question.target_text, 45))
    else:
        left.bar(list(answers), [answer.mean for answer in answers.values()], color=shades)
        left.set_ylabel(plain(f"mean of {reference.question.target_text}", 35))
    left.set_title(plain(reference.question.text, 45))

    measure = "error" if reference.is_exact else "disagreement"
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
    spread = (
        reference.std
        if reference.has_distribution
        else float((sampled["mcse"] * sampled["num_samples"] ** 0.5).median())
    )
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
