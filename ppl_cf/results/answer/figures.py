"""Which figure suits an answer, and the plain values that go into it. Matplotlib is loaded only when one is drawn."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_cf.errors import QueryError, listing
from ppl_cf.language.terms import is_event
from ppl_cf.results.answer.summary import USUAL_PROB, AnswerSummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppl_cf.plots.answers import Distribution
    from ppl_cf.plots.series import Band

INTERVALS = {"unit": f"{USUAL_PROB:.0%} interval for a unit", "mean": f"{USUAL_PROB:.0%} credible interval of the mean"}
_STANDARD_ERRORS = 1.645  # on each side of a mean, for the same level


def plot_answer(answer: AnswerSummary, of: str, ax: Axes | None) -> Axes:
    from ppl_cf.plots import answers, series, style

    question, centre = answer.question, "mean" if answer.has_mean else "median"
    if not _is_single(answer):
        if question.index is None:
            ax = series.plot_paths({centre: _band(answer, of)}, answer.background.first_axis, INTERVALS[of], ax)
        else:
            ax = series.plot_rows(_band(answer, of), centre, question.index, INTERVALS[of], ax)
        series.label_values(ax, question.target_text, _states(answer))
    elif of == "unit" and not answer.has_distribution:
        label = f"mean of {question.target_text} (its distribution is undetermined)"
        ax = answers.plot_mean(answer.mean, _STANDARD_ERRORS * answer.mcse, label, ax)
    else:
        shown = distribution_of(answer, of)
        interval = answer.interval(of=of) if shown.probs is None else None  # type: ignore[arg-type]
        ax = answers.plot_distribution(shown, interval, INTERVALS[of], _axis_label(answer, of), ax)
    only_labels = _is_single(answer) and answer.background.gives_positions and of == "unit"
    ax.set_title(style.plain(question.asked if only_labels else question.text))
    return ax


def plot_against_factual(answer: AnswerSummary, factual: AnswerSummary, of: str, ax: Axes | None) -> Axes:
    from ppl_cf.plots import answers, series, style

    question = answer.question
    pair = {f"factual: {factual.question.target_text}": factual, f"counterfactual: {question.target_text}": answer}
    if _is_single(answer):
        shown = {label: distribution_of(each, of) for label, each in pair.items()}
        ax = answers.plot_pair(shown, _axis_label(factual, of), ax)
    elif question.index is None:
        bands = {label: _band(each, of) for label, each in pair.items()}
        ax = series.plot_paths(bands, answer.background.first_axis, INTERVALS[of], ax)
        series.label_values(ax, factual.question.target_text, _states(answer))
    else:
        ax = series.plot_against(_band(factual, of), _band(answer, of), question.index, INTERVALS[of], ax)
        across, up = pair
        ax.set_xlabel(style.plain(across, 45))
        series.label_values(ax, up, _states(answer))
    ax.set_title(style.plain(question.text))
    return ax


def plot_diagnostics(answer: AnswerSummary, kind: str | None, ax: Axes | None) -> Any:
    from ppl_cf.plots import diagnostics, style

    estimate, found, has_draws = answer.estimate, answer.diagnostics, bool(answer.background.parameters)
    if answer.is_exact and not has_draws:
        raise QueryError("This answer is exact, so it has no diagnostics to draw. Use .plot().")
    if not _is_single(answer):
        raise QueryError(
            "Diagnostic plots are for one row and one number, such as y[3]. See .diagnostics for the worst figures."
        )
    if has_draws:
        chains, weights = answer.draws.reshape(answer.background.chains, -1), None
    else:
        chains = estimate.values.reshape(max(estimate.chains, 1), -1)
        weights = estimate.weights.reshape(chains.shape)
    draw = {
        "trace": partial(diagnostics.plot_trace, chains, weights, estimate.mean.mean(), answer.question.target_text)
    }
    if has_draws or estimate.chains:
        draw["rank"] = partial(diagnostics.plot_ranks, chains, found.get("r_hat"))
    else:
        draw["weights"] = partial(diagnostics.plot_weights, estimate.weights, found)
    if "elbo" in found and not has_draws:
        draw["elbo"] = partial(diagnostics.plot_elbo, found["elbo"])
    if kind is not None and kind not in draw:
        raise QueryError(f"This answer has the diagnostic plots {listing(draw)}, not {kind!r}.")
    if kind is not None or ax is not None:
        return draw[kind or "trace"](style.axes(ax))
    grid = style.panels(None, len(draw), (4.0, 3.2))
    return np.array([figure(panel) for figure, panel in zip(draw.values(), grid, strict=True)])


def distribution_of(answer: AnswerSummary, of: str | None = None) -> Distribution:
    """That of the target for a unit, or of its mean over the posterior draws. The default is as for `interval`."""
    from ppl_cf.plots.answers import Distribution

    if of != "unit" and answer.background.parameters:
        return Distribution(answer.draws, np.full(len(answer.draws), 1 / len(answer.draws)))
    probs = answer.probs if answer.is_discrete or not answer.has_distribution else None
    if probs is not None and is_event(answer.question.target):
        probs = probs.rename({0: "false", 1: "true"})
    weights = answer.estimate.weights.ravel()
    return Distribution(answer.estimate.values.ravel(), weights / weights.sum(), probs)


def _band(answer: AnswerSummary, of: Any) -> Band:
    from ppl_cf.plots.series import Band

    centre = np.asarray(answer.mean if answer.has_mean else answer.interval(1e-9, of="unit")[0])
    has_interval = of == "mean" or (answer.has_distribution and not is_event(answer.question.target))
    band = Band(centre, *(map(np.asarray, answer.interval(of=of)) if has_interval else (centre, centre)))
    if answer.question.index is None:
        return band
    if centre.size > len(centre):
        raise QueryError("A vector for each row of a table has no figure. Ask for one element, or a sum, or one row.")
    return Band(*map(np.ravel, band))


def _states(answer: AnswerSummary) -> dict[float, str]:
    labels = {value: answer.background.label(value) for value in answer.background.domain}
    return labels if any(isinstance(label, str) for label in labels.values()) else {}


def _is_single(answer: AnswerSummary) -> bool:
    return answer.question.index is None and answer.estimate.mean.ndim == 1


def _axis_label(answer: AnswerSummary, of: str) -> str:
    target = answer.question.target_text
    return target if of == "unit" else f"{'probability' if is_event(answer.question.target) else 'mean'} of {target}"
