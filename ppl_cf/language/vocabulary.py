"""The names that a query may use, and the numbers behind users' values."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.errors import QueryError, listing, suggestion

_NUMERAL = re.compile(r"-?\d+(\.\d*)?")
_TRUTH_WORDS = {True: ("true", "yes"), False: ("false", "no")}


class Vocabulary:
    """Variable names, and for some variables the names of the values 0, 1, 2 and so on."""

    def __init__(self, names: Iterable[str], states: Mapping[str, Sequence[str]] | None = None) -> None:
        self.names = dict.fromkeys(names)
        self.states = {name: list(labels) for name, labels in (states or {}).items()}

    @cached_property
    def _by_normal_form(self) -> dict[str, str]:
        return {unicodedata.normalize("NFKC", name): name for name in self.names}

    def name(self, name: object) -> str:
        """The variable that a user's name refers to."""
        if isinstance(name, str) and name in self.names:
            return name
        # Python's parser rewrites some letters of identifiers, such as the micro sign.
        known = self._by_normal_form.get(unicodedata.normalize("NFKC", str(name)))
        if known is not None:
            return known
        owners = [owner for owner, labels in self.states.items() if name in labels]
        hint = f"It is a state of {owners[0]!r}: put it in quotes." if owners else suggestion(name, self.names)
        raise QueryError(f"There is no variable {name!r}. {hint}")

    def label(self, name: str, value: float) -> Any:
        """How to show a value: by its state name if it has one, and whole numbers as integers."""
        if not float(value).is_integer():
            return float(value)
        labels = self.states.get(name, ())
        return labels[int(value)] if 0 <= value < len(labels) else int(value)

    def number(self, name: str, value: Any) -> float:
        """The number behind one value of a variable. NaN stands for a missing one."""
        labels = self.states.get(name, [])
        if isinstance(value, str):
            if not value.strip() and value not in labels:
                return np.nan
            return self._state_number(name, value, labels)
        if value is None or value is pd.NA:
            return np.nan
        if isinstance(value, (bool, np.bool_)):
            # In networks, "yes" and "TRUE" often come first: True must not mean the second state.
            words = [at for at, label in enumerate(labels) if label.casefold() in _TRUTH_WORDS[bool(value)]]
            return float(words[0] if words else value)
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise QueryError(f"The value for {name!r} must be a number or a state name; got {value!r}.") from None
        if math.isinf(number):
            raise QueryError(f"The value for {name!r} must be finite; got {value!r}.")
        if labels and self._may_mean_a_name(number, labels):
            raise QueryError(
                f"{number:g} is ambiguous for {name!r}, whose states are named {listing(labels)}: a number means "
                f"a position. Give a state as text, such as {labels[-1]!r} (for a table, use .astype(str))."
            )
        return number

    def numbers(self, name: str, values: Any) -> np.ndarray:
        """The numbers behind a value, tensor, array or column, in its shape."""
        if isinstance(values, (int, float, str, np.number)):
            return np.array(self.number(name, values))
        if hasattr(values, "detach"):
            values = values.detach().cpu().numpy()
        array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if array.dtype.kind in "biuf" and name not in self.states and not np.isinf(array).any():
            return array.astype(float)
        try:
            codes, distinct = pd.factorize(array.ravel())
        except TypeError:
            raise QueryError(f"The value for {name!r} must hold numbers or state names; got {values!r}.") from None
        return np.array([*(self.number(name, value) for value in distinct), np.nan])[codes].reshape(array.shape)

    @staticmethod
    def _may_mean_a_name(number: float, labels: list[str]) -> bool:
        """Whether the states are named by numbers, and this one is another state's name or no state's position."""
        if f"{number:g}" in labels:
            return labels.index(f"{number:g}") != number
        if number in range(len(labels)) or math.isnan(number):
            return False
        return all(_NUMERAL.fullmatch(label) for label in labels) and any(
            float(label) != at for at, label in enumerate(labels)
        )

    @staticmethod
    def _state_number(name: str, text: str, labels: list[str]) -> float:
        for spelling in (text, text.strip()):
            if spelling in labels:
                return float(labels.index(spelling))
        alike = [at for at, label in enumerate(labels) if label.strip().casefold() == text.strip().casefold()]
        if len(alike) == 1:
            return float(alike[0])
        if labels:
            raise QueryError(f"{name!r} has no state {text!r}. {suggestion(text, labels)}")
        with suppress(ValueError):  # a column of numbers that was saved as text
            if math.isfinite(float(text)):
                return float(text)
        raise QueryError(
            f"{name!r} takes numbers, but got the text {text!r}. Give a number, or name its values with states=."
        )
