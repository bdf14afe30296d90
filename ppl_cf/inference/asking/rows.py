"""Group the rows of a table of evidence, so that no work is done twice."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ppl_cf.data.rows import number_rows
from ppl_cf.language.question import Question

_GLANCE = 2048


def distinct_rows(question: Question) -> tuple[Question, np.ndarray]:
    """The question without its repeated rows, and for each row its place there."""
    if question.index is None:
        return question, np.zeros(1, dtype=int)
    columns = [
        column
        for rows in (*question.observed.values(), *question.by_row.values())
        for column in rows.reshape(len(rows), math.prod(rows.shape[1:])).T
    ]
    # Measurements seldom repeat, and finding those that do would cost more than answering them.
    if question.rows > _GLANCE and any(len(pd.unique(column[:_GLANCE])) == _GLANCE for column in columns):
        return question.take(slice(None)), np.arange(question.rows)
    row_of = number_rows(columns, question.rows)
    return question.take(np.flatnonzero(np.diff(np.maximum.accumulate(row_of), prepend=-1))), row_of


def rows_by_pattern(columns: Iterable[np.ndarray], rows: int) -> list[np.ndarray]:
    """The rows, in sets that have their NaNs in the same places."""
    by_element = (gap for column in columns if rows > 1 for gap in np.isnan(column).reshape(rows, -1).T)
    gaps = [gap for gap in by_element if gap.any()]
    if not gaps:
        return [np.arange(rows)]
    pattern_of = number_rows(gaps, rows)
    return np.split(pattern_of.argsort(kind="stable"), np.bincount(pattern_of).cumsum()[:-1])
