"""Several methods' answers to one question, side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.inference.estimate import quantiles
from ppl_cf.results.answer import Answer
from ppl_cf.results.report import Block, Report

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

        return plot_comparison(self, ax)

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
