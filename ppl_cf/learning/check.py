"""The result of checking a learned SCM against data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.results.report import Block, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FALSE_ALARMS = 0.03  # for a right model, shared among the three kinds of test
# Among many rows every flaw is significant. These are the least that could matter to an answer.
_LEAST_RANK_GAP, _LEAST_MISFIT = 0.03, 0.1


class Dependence(NamedTuple):
    """The column that a noise depends on most, the size of that as a correlation, and its p-value among all tried."""

    column: str = ""
    strength: float = 0.0
    p_value: float = 1.0


class Score(NamedTuple):
    """How one mechanism did on rows that it was not fitted to."""

    name: str
    family: str
    rows: int
    left_out: int
    explained: float
    log_density: float
    rank_excess: np.ndarray  # the share of ranks below each of some even levels, less that level
    rank_gap: float
    rank_p: float
    on_parents: Dependence
    on_others: Dependence


@dataclass(frozen=True, repr=False, eq=False)
class Check(Report):
    """How well each mechanism fits, and whether the graph lacks an edge.

    Attributes
    ----------
    table : DataFrame
        By variable: its family; the `rows` scored and those `left out` for gaps; the share of its variance that is
        `explained` and its mean `log density`; p-values for uniform ranks, for noise that is independent of the
        parents, and for noise that is independent of the other non-descendants; and the `missing parent`, if any.
    notes : list of str
        What failed, in words. It is empty if all is well.
    """

    scores: tuple[Score, ...]

    def _is_significant(self, p_value: float) -> bool:
        return p_value < _FALSE_ALARMS / 3 / len(self.scores)

    def failures(self, score: Score) -> list[str]:
        name, notes = score.name, []
        if self._is_significant(score.on_others.p_value):
            other = score.on_others.column
            notes.append(
                f"the noise of {name!r} depends on {other!r} (correlation {score.on_others.strength:.2f}): the edge "
                f"{other} -> {name} seems to be missing, or they have a hidden common cause"
            )
        if self._is_significant(score.on_parents.p_value) and score.on_parents.strength > _LEAST_MISFIT:
            notes.append(f"the mechanism of {name!r} misses part of its dependence on {score.on_parents.column!r}")
        if self._is_significant(score.rank_p) and score.rank_gap > _LEAST_RANK_GAP:
            notes.append(f"the distribution of {name!r} does not fit: its ranks are off by up to {score.rank_gap:.2f}")
        return notes

    @property
    def notes(self) -> list[str]:
        return [note for score in self.scores for note in self.failures(score)]

    @property
    def table(self) -> pd.DataFrame:
        rows = {
            score.name: {
                "family": score.family,
                "rows": score.rows,
                "left out": score.left_out,
                "explained": score.explained,
                "log density": score.log_density,
                "p ranks": score.rank_p,
                "p parents": score.on_parents.p_value,
                "p others": score.on_others.p_value,
                "missing parent": score.on_others.column if self._is_significant(score.on_others.p_value) else "",
            }
            for score in self.scores
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw how far each variable's ranks are from uniform, beside what chance allows."""
        from ppl_cf.plots.checks import plot_ranks

        curves = {score.name: score.rank_excess for score in self.scores}
        failed = [score.name for score in self.scores if self.failures(score)]
        return plot_ranks(curves, failed, min(score.rows for score in self.scores), ax)

    def _report(self) -> tuple[str, list[Block]]:
        return "Check of a learned SCM", [self.table.round(3), *(self.notes or ["no check failed"])]
