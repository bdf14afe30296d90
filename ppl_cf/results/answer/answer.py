"""The answer to a query."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate
from ppl_cf.language.question import Question
from ppl_cf.language.terms import is_event
from ppl_cf.results.answer import figures
from ppl_cf.results.answer.export import answer_to_arviz
from ppl_cf.results.answer.summary import AnswerSummary, Background, Of, Result
from ppl_cf.results.report import Block, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LISTED = 12  # values whose probabilities fit on a line


class FollowUps(NamedTuple):
    """Questions that are asked only if a figure or an export needs them."""

    factual: Callable[[], Answer]  # the same without the action
    joint: Callable[[], Estimate]  # the same, with draws of its variables


class Answer(AnswerSummary, Report):
    """The distribution of a query's target, given the evidence.

    Numbers are floats; arrays for a vector site; and Series by row when the evidence was a DataFrame. With
    `posterior_samples`, `std` and, by default, `interval` describe how the mean varies over the posterior draws.

    Attributes
    ----------
    method : str
        The method that gave the answer.
    assumptions : list of str
        What was assumed beyond the model.

    Examples
    --------
    >>> from ppl_cf.models.crow import crow
    >>> answer = cf.SCM(crow).query("W(B=1)", given={"B": 0})
    >>> round(answer.mean, 5), answer.mcse, answer.interval(0.5)
    (0.79435, 0.0, (1.0, 1.0))
    """

    def __init__(
        self, question: Question, result: Result, background: Background, follow_ups: FollowUps, notes: Sequence[str]
    ) -> None:
        super().__init__(question, result, background)
        self.assumptions = [*result.estimate.assumptions, *question.assumptions, *notes]
        self._follow_ups = follow_ups

    def to_arviz(self) -> Any:
        """Draws of the target and of its factual counterpart, for `az.summary` and ArviZ's plots.

        With `posterior_samples` it holds those draws instead, beside the answer under each of them.
        """
        label, background = self.question.target_text, self.background
        if background.parameters:
            by_draw = {label: self.draws} | background.parameters
            return answer_to_arviz(by_draw, background.chains, self.question, background.quantities)
        estimate = self._distribution()
        if self.question.index is None and not estimate.joint:
            try:
                estimate = self._follow_ups.joint()
            except Error:  # the exact answer stands, even where no sampler can follow it
                estimate = self.estimate
        draws, chains = estimate.equally_weighted()
        arrays = {label: draws.pop("")} | {name: values for name, values in draws.items() if name != label}
        rows = 0 if self.question.index is None else self._row_of
        return answer_to_arviz(
            {name: np.moveaxis(values, 0, 1)[:, rows] for name, values in arrays.items()},
            chains,
            self.question,
            background.quantities,
        )

    def plot(self, ax: Axes | None = None, of: Of = None) -> Axes:
        """Draw the target's distribution; a vector as a path; a table by row. `of` is as for `interval`."""
        return figures.plot_answer(self, self._spread_of(of), ax)

    def plot_against_factual(self, ax: Axes | None = None, of: Of = None) -> Axes:
        """Draw the target beside what it is without the action, given the same evidence."""
        return figures.plot_against_factual(self, self._follow_ups.factual(), self._spread_of(of), ax)

    def plot_diagnostics(self, kind: str | None = None, ax: Axes | None = None) -> Any:
        """Draw "trace", "rank", "weights" or "elbo". With no kind, draw all that apply and return their Axes."""
        return figures.plot_diagnostics(self, kind, ax)

    def _report(self) -> tuple[str, list[Block]]:
        blocks: list[Block] = []
        if self._why_no_mean:
            blocks.append(f"no mean: {self._why_no_mean}")
        elif isinstance(self.mean, float):
            word = "mean position" if self.background.gives_positions else "mean"
            blocks.append(
                f"{'probability' if is_event(self.question.target) else word} {with_error(self.mean, self.mcse)}"
            )
        else:
            columns = {"mean": self.mean} | ({"mcse": self.mcse} if np.any(self.mcse) else {})
            if self.has_distribution and not is_event(self.question.target):
                columns["std of the mean" if self.background.parameters else "std"] = self.std
            index = self.question.index if isinstance(self.mean, pd.Series) else None
            blocks.append(pd.DataFrame({name: np.ravel(column) for name, column in columns.items()}, index=index))
        if self.estimate.mean.ndim == 1 and self.question.index is None:
            blocks += self._spread()
        checks = [
            f"{key} {self.diagnostics[key]:{form}}"
            for key, form in (("ess", ",.0f"), ("r_hat", ".3f"), ("pareto_k", ".2f"))
            if math.isfinite(self.diagnostics.get(key, math.nan))
        ]
        exactness = f"exact for each of {self._draw_count:,} posterior draws" if self.background.parameters else "exact"
        blocks.append(f"method {self.method}: {', '.join([exactness] * self.is_exact + checks)}")
        blocks += [f"failed its diagnostics: {why}" for why in list(self.estimate.failures.values())[:1]]
        return self.question.asked, blocks + [f"assumes {assumption}" for assumption in self.assumptions]

    def _spread(self) -> list[Block]:
        if not self.has_distribution and not self.background.parameters:
            return ["only the mean is determined"]
        if self.background.parameters or not self.is_discrete or len(self.probs) > _MOST_LISTED:
            of = self._spread_of(None if self.has_mean else "unit")
            lower, upper = self.interval(of=of)
            interval = f"{figures.INTERVALS[of]} [{lower:.4g}, {upper:.4g}]"
            return [f"std {self.std:.3g}, {interval}" if self.has_mean else interval]
        if is_event(self.question.target) or (len(self.probs) == 1 and not isinstance(self.probs.index[0], str)):
            return []
        digits, probs = 5 if self.is_exact else 3, self.probs
        shown = probs if len(probs) <= 3 else probs[probs > 0]
        return [", ".join(f"P({value!r}) = {chance:.{digits}g}" for value, chance in shown.to_dict().items())]


def with_error(value: float, error: float) -> str:
    """A number with only the digits that its standard error supports."""
    if error <= 1e-9 * abs(value):
        return f"{value:.5g}"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:.{decimals}f} +/- {error:.{decimals}f}"
