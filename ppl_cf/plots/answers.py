"""The distribution of an answer, alone or beside others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ppl_cf.errors import QueryError
from ppl_cf.inference.estimate import quantiles
from ppl_cf.language.terms import is_event
from ppl_cf.plots.style import BLUE, GREY, ORANGE, PALETTE, axes, panels, plain

if TYPE_CHECKING:
    from ppl_cf.results.answer import Answer

_MOST_BARS = 30
_MOST_LABELLED_ROWS = 25


def plot_answer(answer: Answer, ax: Axes | None) -> Axes:
    ax = axes(ax)
    target = plain(answer.question.target_text)
    if not _is_single(answer):
        _by_row(ax, {"mean": answer}, [BLUE])
    elif not answer.has_distribution and not answer.background.parameters:
        ax.errorbar(answer.mean, 0, xerr=1.645 * answer.mcse, fmt="o", color=BLUE)
        ax.annotate(f"{answer.mean:.4g}", (answer.mean, 0), xytext=(0, 8), textcoords="offset points", ha="center")
        ax.axvline(0, color=GREY, linewidth=0.8)
        ax.set(yticks=[], xlabel=f"mean of {target} (its distribution is undetermined)")
    else:
        distributions(ax, {"": answer}, [BLUE])
        ax.set_xlabel(_axis_label(answer))
        if (answer.background.parameters or not answer.is_discrete) and np.ptp(interval := answer.interval()):
            level = "90% credible interval" if answer.background.parameters else "90% interval"
            ax.plot(
                interval,
                [0.02, 0.02],
                color="black",
                linewidth=4,
                transform=ax.get_xaxis_transform(),
                label=level,
                solid_capstyle="butt",
            )
            ax.legend(frameon=False)
    ax.set_title(_title(answer))
    return ax


def plot_against_factual(answer: Answer, factual: Answer, ax: Axes | None) -> Axes:
    ax = axes(ax)
    answers = {
        f"factual: {factual.question.target_text}": factual,
        f"counterfactual: {answer.question.target_text}": answer,
    }
    if _is_single(answer):
        distributions(ax, answers, [BLUE, ORANGE])
        ax.set_xlabel(_axis_label(factual))
    else:
        _by_row(ax, answers, [BLUE, ORANGE])
    ax.set_title(_title(answer))
    return ax


def plot_noises(noises: Mapping[str, tuple[Answer, Answer]], ax: Sequence[Axes] | None) -> Any:
    if not noises:
        raise QueryError("This question has no scalar noise to draw.")
    grid = panels(ax, len(noises), (3.0, 2.5))
    for at, (panel, (name, (prior, posterior))) in enumerate(zip(grid, noises.items(), strict=True)):
        distributions(panel, {"prior": prior, "posterior": posterior}, [GREY, BLUE], pool_draws=True)
        panel.set_xlabel(plain(name, 25))
        if at:
            panel.legend().remove()
    return grid


def distributions(
    ax: Axes, answers: Mapping[str, Answer], colours: Sequence[str] = PALETTE, pool_draws: bool = False
) -> None:
    """Bars for a few values; otherwise histograms, with a line for a value that is certain."""
    by_draw = not pool_draws and any(answer.background.parameters for answer in answers.values())
    if not by_draw and all(answer.is_discrete for answer in answers.values()):
        table = pd.concat([answer.probs for answer in answers.values()], axis=1, keys=list(answers)).fillna(0)
        table = table.sort_index() if table.index.dtype.kind in "if" else table
        table = table if table.size <= 4 else table[table.any(axis=1)]
        if len(table) <= _MOST_BARS:
            _bars(ax, table, colours, is_event(next(iter(answers.values())).question.target))
            return

    samples = {}
    for label, answer in answers.items():
        values, weights = (
            (answer.draws, np.ones(len(answer.draws))) if by_draw else (answer.estimate.values, answer.estimate.weights)
        )
        samples[label] = np.ravel(values), np.ravel(weights) / weights.sum()
    ends = np.array(
        [quantiles(values[None], weights[None], [0.002, 0.998])[:, 0] for values, weights in samples.values()]
    )
    whole = (
        not by_draw
        and all(answer.is_discrete for answer in answers.values())
        and np.ptp(ends) < 200
        and (ends == ends.round()).all()
    )
    for (label, (values, weights)), (low, high), colour in zip(samples.items(), ends, colours, strict=False):
        if high - low <= 1e-9 * max(abs(high), 1e-3):
            ax.axvline(
                low, color=colour, linewidth=2.5, label=plain(f"{label} = {low:.4g}" if label else f"{low:.4g}", 40)
            )
            continue
        bins = (
            np.arange(low - 0.5, high + 1)
            if whole
            else np.linspace(low, high, int(np.clip((weights**2).sum() ** -0.4 + 10, 12, 50)))
        )
        density = np.histogram(values, bins, weights=weights)[0] / np.diff(bins)
        ax.stairs(density, bins, color=colour, fill=True, alpha=0.25 if len(answers) < 3 else 0.0)
        ax.stairs(density, bins, color=colour, linewidth=1.5, label=plain(label, 40))
    ax.set_ylabel("probability" if whole else "density")
    _legend(ax)


def _bars(ax: Axes, table: pd.DataFrame, colours: Sequence[str], event: bool) -> None:
    width, centres = 0.8 / table.shape[1], np.arange(len(table))
    room = ax.bbox.width / ax.figure.dpi  # in inches
    for at, (label, colour) in enumerate(zip(table.columns, colours, strict=False)):
        bars = ax.bar(
            centres - 0.4 + width * (at + 0.5), table.iloc[:, at], width, color=colour, label=plain(label, 40)
        )
        if room / table.size > 0.28:
            ax.bar_label(bars, fmt="%.3f" if room / table.size > 0.5 else "%.2f", fontsize="small")
    labels = [
        ("false", "true")[value] if event else f"{value:.4g}" if isinstance(value, float) else value
        for value in table.index
    ]
    crowded = max(min(len(str(label)), 12) for label in labels) * len(labels) > 11 * room
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(centres, [plain(label, 12) for label in labels], **slant)
    ax.margins(y=0.1)
    ax.set_ylabel("probability")
    _legend(ax)


def _legend(ax: Axes) -> None:
    if labels := ax.get_legend_handles_labels()[1]:
        columns = 4 if sum(len(label) + 6 for label in labels) < 17 * ax.bbox.width / ax.figure.dpi else 2
        ax.set_ylim(top=ax.get_ylim()[1] + 0.2 * np.ptp(ax.get_ylim()))
        ax.legend(frameon=False, fontsize="small", loc="upper center", ncols=columns, columnspacing=1)


def _by_row(ax: Axes, answers: Mapping[str, Answer], colours: Sequence[str]) -> None:
    last = list(answers.values())[-1]
    means = np.ravel(last.mean)
    labelled = len(means) <= _MOST_LABELLED_ROWS
    order = (
        np.arange(len(means))
        if labelled
        else means.argsort()[np.linspace(0, len(means) - 1, min(len(means), 1000)).astype(int)]
    )
    for at, ((label, answer), colour) in enumerate(zip(answers.items(), colours, strict=True)):
        places = np.arange(len(order)) + 0.15 * (at - (len(answers) - 1) / 2)
        ax.plot(
            places,
            np.ravel(answer.mean)[order],
            "os"[at],
            color=colour,
            markersize=5 if labelled else 2,
            label=plain(label, 40),
        )
        if answer.background.parameters or (answer.has_distribution and not is_event(answer.question.target)):
            lower, upper = (np.ravel(end)[order] for end in answer.interval())
            if (upper > lower).any():
                ax.vlines(
                    places,
                    lower,
                    upper,
                    color=colour,
                    alpha=0.6 if labelled else 0.2,
                    label="90% interval" * (answer is last),
                )
    kind = "element" if last.question.index is None else "row"
    ax.set(xlabel=kind if labelled else f"{kind}s, in order of the mean", ylabel=plain(last.question.target_text, 35))
    if labelled and isinstance(last.mean, pd.Series):
        ax.set_xticks(order, [plain(label, 12) for label in last.mean.index], rotation=90 * (len(order) > 10))
    elif labelled:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        ax.set_xticks([])
    states = {value: last.background.label(value) for value in last.background.domain}
    if any(isinstance(state, str) for state in states.values()):
        ax.set_yticks(list(states), [plain(state, 12) for state in states.values()])
    _legend(ax)


def _is_single(answer: Answer) -> bool:
    return answer.question.index is None and answer.estimate.mean.ndim == 1


def _title(answer: Answer) -> str:
    """Bars of the target's own labels use no positions, so they need no warning of that."""
    question, background = answer.question, answer.background
    only_labels = _is_single(answer) and background.gives_positions and not background.parameters
    return plain(question.asked if only_labels and len(question.assumptions) == 1 else question.text)


def _axis_label(answer: Answer) -> str:
    target = answer.question.target_text
    if not answer.background.parameters:
        return plain(target)
    return plain(f"{'probability' if is_event(answer.question.target) else 'mean'} of {target}")
