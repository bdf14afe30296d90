"""Read one column as labels or as numbers. `name` is what errors call it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from ppl_cf.data import cells
from ppl_cf.data.dates import read_dates, spells_date
from ppl_cf.errors import DataError, listing

_SMALL = 256  # whole numbers below this are counted, which is quicker than hashing them
_DRESSED_NUMBER = re.compile(r"[-+(<>~\u2212]?\s?[$€£¥]?\s?-?\d[\d,.' ]*\s?(%|[$€£¥]|[a-z]{1,5})?\)?")
# More numerals than this, making up this share of the labels, are measurements with slips among them.
_MANY_NUMERALS, _MOSTLY = 12, 0.7


class Distinct(NamedTuple):
    """A column's different values as written, and each row's place among them, or -1 if it is missing."""

    codes: np.ndarray
    values: list[Any]


class Labels(NamedTuple):
    """A column's labels, sorted, with the spelling to show for each; and each row's place among them, or -1."""

    codes: np.ndarray
    spellings: dict[str, Any]


def distinct(column: pd.Series, name: str, known: Sequence[Any] = ()) -> Distinct:
    """The values that are not missing. A Categorical keeps all its categories, even unused ones and "NA".

    So does a column whose `known` labels include such a word.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu" and len(column):
        whole = column.to_numpy()
        if whole.min() >= 0 and whole.max() < _SMALL:
            whole = whole.astype(np.intp, copy=False)
            present = np.bincount(whole) > 0
            return Distinct(whole if present.all() else (present.cumsum() - 1)[whole], np.flatnonzero(present).tolist())
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, found = (column.cat.codes.to_numpy(), column.cat.categories) if declared else column.factorize()
    except (TypeError, NotImplementedError):
        raise DataError(f"Column {name!r} holds lists or other containers. Give each cell one value.") from None
    values = [value.item() if isinstance(value, np.generic) else value for value in found.tolist()]
    meant = {cells.label(value) for value in (values if declared else known)} - {""}
    if any(isinstance(value, str) and value.strip() == "+" for value in values):
        meant |= {"-", "--"}  # the results of a test
    gaps = np.array([cells.is_missing(value) and cells.label(value) not in meant for value in values], dtype=bool)
    if gaps.any():
        codes = _recode(codes, np.where(gaps, -1, np.cumsum(~gaps) - 1))
    return Distinct(codes, [value for value, gap in zip(values, gaps, strict=True) if not gap])


def merge(values: Sequence[Any], name: str) -> Labels:
    """Give the spellings of one label one code. The first of them is the one to show."""
    keys = [cells.label(value) for value in values]
    if counts_as := cells.truths(values):
        keys = [keys[counts_as.index(truth)] for truth in counts_as]
    elif len(set(keys)) == 1 and len(set(map(cells.tidy, values))) > 1 and cells.number(keys[0]) is None:
        # As with the genotypes AA, Aa and aa: merging them would leave nothing.
        raise DataError(
            f"Column {name!r} has labels that differ only in case: {listing(values)}. Spell them alike if they are "
            "one, or else give them different names."
        )
    shown: dict[str, Any] = {}
    for key, value in zip(keys, values, strict=True):
        shown.setdefault(key, value if isinstance(value, int | float) else cells.tidy(value))
    place = {key: at for at, key in enumerate(sorted(shown))}
    return Labels(np.array([place[key] for key in keys], dtype=int), {key: shown[key] for key in place})


def labels(column: pd.Series, name: str) -> Labels:
    """The labels that occur in a column, each in its commonest spelling."""
    codes, values = distinct(column, name)
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    merged = merge([values[at] for at in commonest], name)
    place = np.full(len(values), -1)
    place[commonest] = merged.codes
    return Labels(_recode(codes, place), merged.spellings)


def positions(column: pd.Series, name: str, known: Sequence[Any]) -> np.ndarray:
    """Each row's place among labels that are already known: -1 if it is missing, and len(known) if it is new."""
    codes, values = distinct(column, name, known)
    place = {cells.label(option): at for at, option in enumerate(known)}
    found = []
    for value in values:
        at = place.get(cells.label(value))
        if at is None and len(known) <= 2:  # only truth values have other spellings
            at = cells.find(value, known)
        if at is None:
            at = -1 if cells.is_missing(value) else len(known)
        found.append(at)
    return _recode(codes, found)


def holds_dates(column: pd.Series) -> bool:
    """Whether `numbers` gives days since 1970 for this column, which has no gaps."""
    return any(spells_date(cells.label(value)) for value in column.head(20))


def numbers(column: pd.Series, name: str) -> np.ndarray:
    """The column as finite floats, with NaN for missing. Yes and no are 1 and 0; dates and durations are days."""
    values = _floats(column, name, required=True)
    assert values is not None
    return values


def numbers_if_any(column: pd.Series, name: str) -> np.ndarray | None:
    """As `numbers`, or None if the column holds labels: words, even yes and no, or a Categorical."""
    return None if isinstance(column.dtype, pd.CategoricalDtype) else _floats(column, name, required=False)


def _floats(column: pd.Series, name: str, required: bool) -> np.ndarray | None:
    if types.is_datetime64_any_dtype(column):
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    if types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    if types.is_complex_dtype(column):
        raise DataError(f"Column {name!r} holds complex numbers. Split it into its real and imaginary parts.")
    if types.is_numeric_dtype(column):
        values = column.to_numpy(dtype=float, na_value=np.nan)
    elif (parsed := _parsed(column, name, required)) is not None:
        values = parsed
    else:
        return None
    if np.isinf(values).any():
        rows = listing(column.index[np.isinf(values)].tolist(), 3)
        raise DataError(f"Column {name!r} is infinite in rows {rows}. Correct those values, or mark them as missing.")
    return values


def _parsed(column: pd.Series, name: str, required: bool) -> np.ndarray | None:
    codes, values = distinct(column.astype(object), name)
    present = [at for at, value in enumerate(values) if not cells.is_missing(value, among_numbers=True)]
    keys = [cells.label(values[at]) for at in present]
    read = np.full(len(values), np.nan)
    if keys and all(map(spells_date, keys)):
        read[present], required = numbers(read_dates(keys, name), name), True
    else:
        counts_as = cells.truths(keys) if required else None
        read[present] = counts_as or np.array([cells.number(key) for key in keys], dtype=float)
    unread = [values[at] for at in present if np.isnan(read[at])]
    if not unread and (present or required or not values):
        return np.append(read, np.nan)[codes]
    numerals = len(keys) - len(unread) + sum(bool(_DRESSED_NUMBER.fullmatch(cells.label(text))) for text in unread)
    if required or (numerals > _MANY_NUMERALS and numerals > _MOSTLY * len(keys)):
        raise DataError(
            f"Column {name!r} should hold numbers or dates, but has text such as {listing(unread, 3)}. "
            "Write plain numbers like 1234.5, or dates like 2024-01-31, and leave missing ones empty."
            + ("" if required else " If these are labels, convert the column with .astype('category').")
        )
    return None


def _recode(codes: np.ndarray, new: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.append(new, -1).astype(int)[codes]
