"""Several methods' answers to one question, side by side."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.errors import ConvergenceError, ModelError, QueryError, TooLargeError
from ppl_cf.inference.asking.engine import methods_worth_trying
from ppl_cf.inference.estimate import quantiles
from ppl_cf.inference.methods import EXACT, FOR_LARGE, NAMES
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.language.shapes import shape_of
from ppl_cf.progress import progress
from ppl_cf.results.answer import Answer
from ppl_cf.results.answer.figures import distribution_of
from ppl_cf.results.answering import answer as answer_to
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

_BINS = 10


class Trial(NamedTuple):
    """One method's try. `problem` says why it has no answer, or why its answer cannot be trusted."""

    method: str
    num_samples: int | None
    answer: Answer | None
    seconds: float
    problem: str

    @property
    def mean(self) -> float:
        if self.answer is None or self.answer.estimate.per_group.get("ess", np.ones(1)).min() == 0:
            return np.nan
        return float(self.answer.estimate.mean.mean())


class Comparison(Report):
    """The result of `SCM.compare`.

    Attributes
    ----------
    table : DataFrame
        For each method and number of draws: the `estimate` and its `mcse`; its `error` against the exact answer, or
        its `disagreement` with the most precise one; that `in_standard_errors`; the `total_variation` distance (over
        deciles, for a continuous target); `ess`; `seconds`; and any `problem`.
    reference : Answer
        The answer that the others are measured against.

    Examples
    --------
    >>> from ppl_cf.models.crow import crow
    >>> comparison = cf.SCM(crow).compare("W(B=1)", given={"B": 0}, methods=["twin", "importance"], seed=0)
    >>> bool((comparison.table["in_standard_errors"].abs() < 4).all())
    True
    """

    def __init__(self, trials: list[Trial], reference: Answer) -> None:
        self.trials, self.reference = trials, reference
        self.table = pd.DataFrame([self._row(trial) for trial in trials]).astype({"num_samples": "Int64"})

    def _row(self, trial: Trial) -> dict[str, Any]:
        answer, reference = trial.answer, self.reference
        gap = trial.mean - float(reference.estimate.mean.mean())
        mcse = np.nan if answer is None or np.isnan(gap) else answer.mcse
        spread = np.hypot(mcse, reference.mcse)
        return {
            "method": trial.method,
            "num_samples": trial.num_samples,
            "estimate": trial.mean,
            "mcse": mcse,
            "error" if reference.is_exact else "disagreement": gap,
            "in_standard_errors": 0.0 if abs(gap) < 1e-12 else gap / spread if spread else np.inf * gap,
            "total_variation": np.nan if answer is None or np.isnan(gap) else _total_variation(answer, reference),
            "ess": np.nan if answer is None else answer.diagnostics.get("ess", np.nan),
            "seconds": trial.seconds,
            "problem": trial.problem,
        }

    def plot(self, ax: Sequence[Axes] | None = None) -> Any:
        """Draw the distributions side by side, and error against draws, on two Axes."""
        from ppl_cf.plots.comparisons import plot_comparison

        reference = self.reference
        by_size = sorted(
            (trial for trial in self.trials if trial.num_samples), key=lambda trial: trial.num_samples or 0
        )
        answers = {"exact": reference} if reference.is_exact else {}
        answers |= {trial.method: trial.answer for trial in by_size if trial.answer and not np.isnan(trial.mean)}
        if reference.has_distribution:
            shown = {label: distribution_of(each) for label, each in answers.items()}
        else:
            shown = pd.Series({label: each.mean for label, each in answers.items()})
        spread = reference.std if reference.has_distribution and reference.has_mean else None
        return plot_comparison(self.table, shown, spread, reference.question.target_text, reference.question.text, ax)

    def _report(self) -> tuple[str, list[Block]]:
        shown = self.table.drop(columns="problem").set_index("method").astype({"num_samples": object})
        shown["num_samples"] = shown["num_samples"].fillna("")
        problems = [
            f"{trial.method}{f' with {trial.num_samples:,} draws' if trial.num_samples else ''}: {trial.problem}"
            for trial in self.trials
            if trial.problem
        ]
        return self.reference.question.text, [shown, *problems]


def _total_variation(answer: Answer, reference: Answer) -> float:
    if not (answer.has_distribution and reference.has_distribution):
        return np.nan
    if answer.is_discrete and reference.is_discrete:
        return float(answer.probs.sub(reference.probs, fill_value=0).abs().sum() / 2)
    pooled = [
        (each.estimate.values.reshape(1, -1), each.estimate.weights.reshape(1, -1) / len(each.estimate.weights))
        for each in (answer, reference)
    ]
    edges = quantiles(*pooled[1], np.arange(1, _BINS) / _BINS)[:, 0]
    first, second = (np.bincount(edges.searchsorted(values[0]), weights[0], _BINS) for values, weights in pooled)
    return float(np.abs(first - second).sum() / 2)


def compare(
    session: Session, question: Question, requests: Sequence[Request], only_those_that_apply: bool, progress_bar: bool
) -> Comparison:
    """Run each request once; an exact method only once in all."""
    if question.index is not None or shape_of(question.target, session.vocabulary.shapes):
        raise QueryError("compare takes a single number as its target, and one row of evidence. Compare one at a time.")
    if not requests:
        raise QueryError("There is nothing to compare. Give at least one method and one number of samples.")
    # Not timed: this finds the reference, and leaves the model read, so that no method pays for that.
    exact = None
    with suppress(ModelError, TooLargeError):
        exact = answer_to(session, question, replace(requests[0], method="twin"))

    if only_those_that_apply:
        useful = session.run(partial(methods_worth_trying, session.structure, question, requests[0]))
        if useful - EXACT - FOR_LARGE:
            useful |= set(NAMES) - FOR_LARGE
        requests = [request for request in requests if request.method in useful | EXACT]

    trials = []
    distinct = {
        (request.method, None if request.method in EXACT else request.num_samples): request for request in requests
    }
    bar = progress(len(distinct), "comparing", progress_bar)
    for at, ((method, count), request) in enumerate(distinct.items()):
        start, answer = time.perf_counter(), None
        try:
            answer = answer_to(session, question, replace(request, keep_failures=True, seed=request.seed + 7919 * at))
            problem = next(iter(answer.estimate.failures.values()), "")
        except (ModelError, TooLargeError) as error:
            problem = str(error)
        redundant = method in EXACT and (answer is None or answer.method != method)
        if not (only_those_that_apply and redundant):
            trials.append(Trial(method, count, answer, time.perf_counter() - start, problem))
        bar.update()
    bar.close()

    trusted = [trial.answer for trial in trials if trial.answer is not None and not trial.problem]
    if exact is None and not trusted:
        failure = ModelError if all(trial.answer is None for trial in trials) else ConvergenceError
        raise failure(f"No method gave an answer to compare with. The last said: {trials[-1].problem}")
    return Comparison(trials, exact or min(trusted, key=lambda answer: answer.mcse))
