"""Figures for doses, groups, held-out checks and sensitivity."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, PercentFormatter

from ppl_cf.plots.style import BLUE, GREY, ORANGE, SKY, VERMILION, axes, plain


def plot_forest(table: pd.DataFrame, title: str, outcome: str, ratio: bool, prob: float, ax: Axes | None) -> Axes:
    """Each group's effect, lower and upper limit, and rows."""
    ax, places = axes(ax, (6.0, 1.5 + 0.3 * len(table))), np.arange(len(table))
    ax.axvline(1 if ratio else 0, color=GREY, linewidth=0.8)
    ax.hlines(places, table["lower"], table["upper"], color=BLUE)
    ax.plot(table["effect"], places, "s", color=BLUE)
    ax.set_yticks(places, [plain(f"{group}  (n = {rows:,})", 45) for group, rows in table["rows"].items()])
    if ratio and table["upper"].max() > 5 * table["lower"].min():
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    label = f"{'ratio of mean' if ratio else 'effect on'} {outcome}, with {prob * 100:g}% credible interval"
    ax.set(xlabel=plain(label), ylabel=plain(table.index.name, 25), ylim=(len(table) - 0.5, -0.5), title=plain(title))
    return ax


def plot_qini(qini: pd.DataFrame, outcome: str, prob: float, ax: Axes | None) -> Axes:
    ax, label = axes(ax), f"{prob * 100:g}% confidence interval"
    ax.plot(qini["gain"], color=BLUE, label="best first, by the model")
    ax.fill_between(qini.index, qini["lower"], qini["upper"], color=SKY, alpha=0.4, linewidth=0, label=label)
    ax.plot(qini["gain"].iloc[[0, -1]], color=GREY, linestyle="--", label="in random order")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="share of rows treated", ylabel=plain(f"gain in mean {outcome}", 40), title="Qini curve")
    ax.legend(frameon=False)
    return ax


def plot_effect_calibration(fifths: pd.DataFrame, outcome: str, prob: float, ax: Axes | None) -> Axes:
    ax, predicted = axes(ax), fifths["predicted"]
    ax.plot(predicted, predicted, color=GREY, linestyle="--", label="as predicted")
    ax.vlines(predicted, fifths["lower"], fifths["upper"], color=BLUE)
    ax.plot(predicted, fifths["measured"], "o", color=BLUE, label=f"each fifth, with {prob * 100:g}% interval")
    ax.set(xlabel=plain(f"predicted effect on {outcome}"), ylabel="measured effect", title="Calibration")
    ax.legend(frameon=False)
    return ax


def plot_sensitivity(
    shares: np.ndarray,
    bound: np.ndarray,
    robustness: float,
    benchmarks: dict[str, tuple[float, float]],
    outcome: str,
    ax: Axes | None,
) -> Axes:
    """`bound` is on a grid of outcome `shares` by treatment `shares`, and each benchmark is such a pair."""
    ax = axes(ax, (6.0, 4.6))
    contours = ax.contour(*shares[::-1], bound, 8, colors=GREY, linewidths=0.8, linestyles="solid")
    ax.clabel(contours, [level for level in contours.levels if level], fmt="%g", fontsize="small")
    ax.contour(*shares[::-1], bound, [0], colors=VERMILION, linewidths=2)
    ax.plot(robustness, robustness, "o", color=VERMILION, label=f"robustness value, {robustness:.1%}")
    for name, (of_outcome, of_treatment) in benchmarks.items():
        ax.plot(of_treatment, of_outcome, "D", color=BLUE, clip_on=False)
        ax.annotate(plain(name, 25), (of_treatment, of_outcome), xytext=(6, 4), textcoords="offset points", color=BLUE)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="confounder's share of the treatment", ylabel="confounder's share of the outcome")
    ax.set_title(plain(f"Effect on {outcome}, at worst"))
    ax.legend(loc="upper right", framealpha=1, edgecolor="white")
    return ax


def plot_dose(
    doses: np.ndarray,
    limits: np.ndarray,
    curves: np.ndarray,
    received: np.ndarray,
    names: tuple[str, str],
    prob: float,
    ax: Axes | None,
) -> Axes:
    """The mean curve's `limits` as (3, doses), and some rows' `curves` as (doses, rows). `names` label the axes."""
    ax, (mean, lower, upper) = axes(ax), limits
    ax.plot(doses, mean, color=BLUE, linewidth=2, label="mean over rows", zorder=3)
    label = f"{prob * 100:g}% credible interval"
    ax.fill_between(doses, lower, upper, color=SKY, alpha=0.6, linewidth=0, label=label, zorder=2.5)
    ax.plot(doses, curves, color=GREY, linewidth=0.5, alpha=0.6)[0].set_label("some single rows")
    rug = np.full(len(received), 0.02)
    ax.plot(received, rug, "|", color=ORANGE, alpha=0.4, transform=ax.get_xaxis_transform(), label="doses received")
    ax.margins(y=0.25)
    ax.set(xlabel=plain(names[0]), ylabel=plain(f"expected {names[1]}", 40), title="Dose and response")
    ax.legend(frameon=False, loc="upper left", ncols=2, fontsize="small")
    return ax
