"""Number the distinct rows of a table of codes, in time linear in its size."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd


def count_rows(columns: Sequence[np.ndarray], weights: np.ndarray | None) -> tuple[list[np.ndarray], np.ndarray]:
    """The columns of the distinct rows that have any weight, and their total weights."""
    shape = [int(column.max()) + 1 for column in columns]
    if math.prod(shape) < 2**15 and len(shape) <= 32:
        key = np.zeros(len(columns[0]), dtype=np.int16)
        for column, size in zip(columns, shape, strict=True):
            key *= size
            key += column
        counts = np.bincount(key, weights).astype(float)
        return list(np.unravel_index(np.flatnonzero(counts), shape)), counts[counts > 0]
    groups, examples = group(columns, len(columns[0]))
    counts = np.bincount(groups, weights).astype(float)
    return [column[examples[counts > 0]] for column in columns], counts[counts > 0]


def group(columns: Iterable[np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and one row of each group. Columns hold non-negative whole numbers."""
    key, span = np.zeros(rows, dtype=np.int64), 1
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if span * size >= 2**62:
            key, distinct = pd.factorize(key)
            span = len(distinct)
        key *= size
        key += column
        span *= size
    if span <= 4 * rows + 1024:
        groups = (np.cumsum(np.bincount(key, minlength=1) > 0) - 1)[key]
    else:
        groups = pd.factorize(key, sort=True)[0]
    examples = np.empty(groups.max(initial=-1) + 1, dtype=np.int64)
    examples[groups] = np.arange(rows)
    return groups, examples


def number_rows(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """A number for each row, shared by equal rows, in order of first appearance. Columns hold any values, or NaN."""
    codes = (pd.factorize(column.ravel(), use_na_sentinel=False)[0] for column in columns if rows > 1)
    return pd.factorize(group(codes, rows)[0])[0]
