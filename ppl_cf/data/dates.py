"""Dates written as text, in the usual spellings. Where two readings differ, neither is chosen."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppl_cf.errors import DataError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:\d{4}|\d\d)"
_SPELLINGS = (
    rf"\d{{4}}[-/.](?:\d\d?|{_MONTH})[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?/\d\d?/\d\d",
    rf"{_DAY}[-/. ]*{_MONTH}[-/, ]*{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}",
)
_DATE = re.compile(rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?({'|'.join(_SPELLINGS)})(?:(?:t|,? )(\d.*))?")
_PART = re.compile(rf"\d+|{_MONTH}")
_FULL_YEAR = re.compile(r"\d{4}")
_CLEAR_ORDERS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y")
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"


def spells_date(label: str) -> bool:
    """Whether a label, as `cells.label` gives it, looks like a date."""
    return bool(_DATE.fullmatch(label))


def read_dates(labels: Sequence[str], name: str) -> pd.Series:
    """The moments, in UTC, of labels that all spell dates. One that is on no calendar gives NaT."""
    matches = [match for label in labels if (match := _DATE.fullmatch(label))]
    remedy = f"Convert it first, as in pd.to_datetime(table[{name!r}], format=...)."
    for match in matches:
        if not _FULL_YEAR.search(match[1]):
            raise DataError(f"Column {name!r} has dates such as {match[0]!r}, whose year has two digits. {remedy}")
    parts = {day: _parts(day) for day in {match[1] for match in matches}}
    days = pd.Series([parts[match[1]] for match in matches], dtype=object)
    clear = _parse(days, _CLEAR_ORDERS[0])
    for order in _CLEAR_ORDERS[1:]:
        clear = clear.fillna(_parse(days[clear.isna()], order))

    # A column has one order of day and month, which a day past the twelfth gives away.
    best, other = sorted(
        (clear.fillna(_parse(days[clear.isna()], order)) for order in (_DAY_FIRST, _MONTH_FIRST)),
        key=lambda dates: dates.isna().sum(),
    )
    if other.notna().all() and (best != other).any():
        example = labels[int(np.argmax(best != other))]
        raise DataError(
            f"Column {name!r} has ambiguous dates such as {example!r}: the day or the month could come first. {remedy}"
        )
    clocks = pd.Series([f"1970-01-01 {match[2] or '00:00'}".upper() for match in matches], dtype=object)
    return best + (_parse(clocks, "mixed") - pd.Timestamp(0, tz="UTC").as_unit("s"))


def _parts(day: str) -> str:
    """Turn "1st february, 2024" into "1 feb 2024"."""
    return " ".join(part if part.isdigit() else part[:3] for part in _PART.findall(day))


def _parse(texts: pd.Series, order: str) -> pd.Series:
    return pd.to_datetime(texts, format=order, utc=True, errors="coerce").dt.as_unit("us")
