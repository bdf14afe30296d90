"""Read one column as people type it: stray spaces, mixed case, numbers as text, many words for missing."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from ppl_cf.errors import DataError, listing

_MISSING = {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "?", ".", "-", "--"}
_MISSING_NUMBER = {"none", "missing", "unknown"}  # among words, these are answers
_DRESSED_NUMBER = re.compile(r"[-+(<>~\u2212]?\s?[$€£¥]?\s?-?\d[\d,.' ]*\s?(%|[$€£¥]|[a-z]{1,5})?\)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ t].*)?")


def label(value: Any) -> str:
    """What two spellings of one value have in common: True, 1.0 and " 1" all give "1"."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split()).casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text)


def labels(column: pd.Series, name: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's place among the sorted labels, or -1 if missing, and the commonest spelling of each label."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        raise DataError(f"Column {name!r} holds lists or other containers. Give each cell one value.") from None
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    folded, spellings = [label(value) for value in values], {}
    for index in np.argsort(np.bincount(codes[codes >= 0], minlength=len(values)), kind="stable"):
        value = values[index]
        spellings[folded[index]] = value if isinstance(value, int | float) else str(value).strip()
    spellings = {key: spellings[key] for key in sorted(spellings.keys() - _MISSING)}
    place = {key: index for index, key in enumerate(spellings)}
    return np.array([*(place.get(key, -1) for key in folded), -1])[codes], spellings


def holds_dates(column: pd.Series) -> bool:
    """Whether `numbers` gives days since 1970 for this column, which has no gaps."""
    return any(_DATE.fullmatch(label(value)) for value in column.head(20))


def numbers(column: pd.Series, name: str, required: bool = False) -> np.ndarray | None:
    """The column as floats with NaN for missing, or None if it holds categories and numbers are not required."""
    if types.is_datetime64_any_dtype(column):
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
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
    codes, spellings = labels(column, name)
    if isinstance(column.dtype, pd.CategoricalDtype) and not required:
        return None
    keys = pd.Series([None if key in _MISSING_NUMBER else key for key in spellings], dtype=object)
    present = keys.dropna()
    if len(present) and all(_DATE.fullmatch(key) for key in present):
        dates = pd.to_datetime(keys.str.upper(), format="ISO8601", utc=True, errors="coerce")
        values = numbers(dates, name)
        assert values is not None
    else:
        values = pd.to_numeric(keys, errors="coerce").to_numpy(dtype=float)
    unread = keys[np.isnan(values) & keys.notna()].tolist()
    if not unread and (len(present) or required or not spellings):
        return np.append(values, np.nan)[codes]
    numeric = len(present) - len(unread) + sum(bool(_DRESSED_NUMBER.fullmatch(key)) for key in unread)
    if required or (numeric > 12 and numeric > 0.7 * len(present)):
        examples = listing((spellings[key] for key in unread), 3)
        raise DataError(
            f"Column {name!r} should hold numbers, but has text such as {examples}. "
            "Write plain numbers like 1234.5, and leave missing ones empty."
            + ("" if required else " If these are labels, convert the column with .astype('category').")
        )
    return None
