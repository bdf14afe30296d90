"""Read the columns that a graph names, as numbers or as positions among labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ppl_cf.data import cells, columns
from ppl_cf.data.frames import as_frame
from ppl_cf.errors import DataError, listing, suggestion

MAX_LABELS = 100


class Column(NamedTuple):
    """Values by row, with NaN for gaps. With `labels`, they are positions among those."""

    values: np.ndarray
    labels: tuple[str, ...] = ()
    is_ordered: bool = False


def frame_with(data: Any, names: Iterable[str]) -> pd.DataFrame:
    names = list(names)
    frame = as_frame(data, names, ignore_others=True)
    if lacking := [name for name in names if name not in frame]:
        raise DataError(
            f"The graph has {listing(lacking)}, but the table has no such column. {suggestion(lacking[0], frame)} "
            "For a variable that was not measured, use cf.Study."
        )
    return frame


def read_column(column: pd.Series, name: str) -> Column:
    if (numbers := columns.numbers_if_any(column, name)) is not None:
        return Column(numbers)
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    found = column.cat.categories if is_declared else columns.labels(column, name).spellings.values()
    labels = [str(label) for label in found]
    if len(labels) > MAX_LABELS:
        raise DataError(
            f"Column {name!r} has {len(labels):,} labels, such as {listing(labels, 3)}; the limit is {MAX_LABELS}. "
            "Merge the rare ones, or leave an identifier out of the graph."
        )
    if truths := cells.truths(labels):  # no is 0 and yes is 1, even if only one of them occurs
        spelt = dict(zip(truths, labels, strict=True))
        labels = [spelt.get(0.0, "no"), spelt.get(1.0, "yes")]
    return Column(_positions(column, name, labels), tuple(labels), is_declared and column.cat.ordered)


def read_like(data: Any, labels: Mapping[str, tuple[str, ...]]) -> dict[str, np.ndarray]:
    """New rows, read as the columns with these labels were."""
    frame = frame_with(data, labels)
    return {
        name: _positions(frame[name], name, known) if known else columns.numbers(frame[name], name)
        for name, known in labels.items()
    }


def complete_rows(table: Mapping[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    return np.flatnonzero(~np.any([np.isnan(table[name]) for name in names], axis=0))


def as_matrix(table: Mapping[str, np.ndarray], names: Sequence[str], rows: np.ndarray) -> torch.Tensor:
    """By row and name."""
    return torch.tensor(np.array([table[name][rows] for name in names]).reshape(len(names), len(rows)).T)


def _positions(column: pd.Series, name: str, labels: Iterable[str]) -> np.ndarray:
    """A label that is not known counts as a gap."""
    labels = list(labels)
    positions = columns.positions(column, name, labels)
    return np.where((positions < 0) | (positions == len(labels)), np.nan, positions)
