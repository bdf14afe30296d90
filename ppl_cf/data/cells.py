"""What one cell means, as people type it: stray spaces, mixed case, numbers as text, many words for missing."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

TRUTH_PAIRS = (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"))
_TRUTH_WORDS = {"no": 0.0, "yes": 1.0, "false": 0.0, "true": 1.0}
_TRUTH_LETTERS = {"n": 0.0, "y": 1.0, "f": 0.0, "t": 1.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "?", ".", "-", "--"}
_MISSING_NUMBER = {"none", "missing", "unknown"}  # among words, these are answers
_WHOLE = re.compile(r"(-?\d+)\.0*")
# Narrower than float(), which takes the range "1_5" for fifteen.
_NUMERAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")


def tidy(value: Any) -> str:
    """A value as text, with single spaces and composed accents."""
    return " ".join(unicodedata.normalize("NFC", str(value)).split())


def label(value: Any) -> str:
    """What two spellings of one value have in common: True, 1.0 and " 1" all give "1". Saved models hold these."""
    text = tidy(value).casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def is_missing(value: Any, among_numbers: bool = False) -> bool:
    """Whether a cell is empty, or holds a word or sign for that."""
    if not isinstance(value, str):
        return pd.isna(value) is True
    word = value.strip().casefold()
    return word in _MISSING or (among_numbers and word in _MISSING_NUMBER)


def number(value: Any) -> float | None:
    """The number that a cell holds or spells, or None."""
    if not isinstance(value, str) and isinstance(value, Real | np.bool_):
        return float(value)
    text = str(value).strip().casefold().replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMERAL.fullmatch(text) else None


def quantity(value: Any) -> float | None:
    """What a cell counts as: its number, 1 for true or yes, and 0 for false or no. None for any other label."""
    return _TRUTH_WORDS.get(str(value).strip().casefold(), number(value))


def truths(values: Iterable[Any]) -> list[float] | None:
    """The values of one variable as 0 and 1, if all are truth values. Only then do y, n, t and f count."""
    found, keys = [], set()
    for key in map(label, values):
        truth = _TRUTH_LETTERS.get(key, quantity(key))
        if truth not in (0, 1):
            return None
        found.append(float(truth == 1))
        keys.add(key)
    return None if keys == {"f"} else found  # a lone F is more often a sex


def find(value: Any, known: Sequence[Any]) -> int | None:
    """The position of the known label that a value spells: exactly, or else the only one that it can mean."""
    for spelling in (str, tidy, label):
        wanted = spelling(value)
        alike = [at for at, option in enumerate(known) if spelling(option) == wanted]
        if alike:
            return alike[0] if len(alike) == 1 else None
    if (counts_as := truths([value, *known])) and counts_as[1:].count(counts_as[0]) == 1:
        return counts_as[1:].index(counts_as[0])
    return None
