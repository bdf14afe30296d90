"""Number the distinct rows of a table of codes, in time linear in its size."""

from collections.abc import Iterable

import numpy as np
import pandas as pd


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
