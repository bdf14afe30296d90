"""The names that a query may use, and the numbers behind users' values."""

import copy
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_cf.data import cells, columns
from ppl_cf.data.columns import distinct
from ppl_cf.data.frames import as_series, name_key
from ppl_cf.errors import DataError, QueryError, listing, suggestion
from ppl_cf.language.equality import same
from ppl_cf.language.states import SpeltStates
from ppl_cf.language.terms import Constant, Recode, Term, constant, subject, without_indices
from ppl_cf.language.text import show

_NUMERAL = re.compile(r"-?\d+(\.\d*)?")
_TRUTH_WORDS = {True: ("true", "yes"), False: ("false", "no")}


class Vocabulary:
    """Variable names, and for some variables the names of the values 0, 1, 2 and so on."""

    def __init__(
        self,
        names: Iterable[str],
        states: Mapping[str, Sequence[str]] | None = None,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.shapes = shapes or {}  # only a model has them; without, every variable is a single number
        self.names = dict.fromkeys(names)
        self.states = {name: list(labels) for name, labels in (states or {}).items()}
        self.spelt = {name: labels for name, labels in (states or {}).items() if isinstance(labels, SpeltStates)}
        self.notes: dict[str, str] = {}
        self.unused_columns: Sequence[str] = ()  # known to be no variables, and skipped in evidence

    def for_question(self) -> Self:
        """A copy whose `notes` will say which variables one question uses by position."""
        fresh = copy.copy(self)
        fresh.notes = {}
        return fresh

    def used_by_position(self, name: str) -> None:
        self.notes[name] = self.spelt[name].note(name)

    @cached_property
    def _by_normal_form(self) -> dict[str, str]:
        return {name_key(name): name for name in self.names}

    def name(self, name: object) -> str:
        """The variable that a user's name refers to."""
        if isinstance(name, str) and name in self.names:
            return name
        known = self._by_normal_form.get(name_key(name))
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

    def show(self, name: str, numbers: np.ndarray) -> str:
        """A site's value as text, for a title."""
        if numbers.ndim:
            return show(constant(numbers))
        label = self.label(name, float(numbers))
        return f"{label:.6g}" if isinstance(label, float) else repr(label)

    def target_label(self, target: Term, value: float) -> Any:
        """How to show a value of a query's target."""
        target = without_indices(target)
        variable = subject(target)
        if variable is None:
            return self.label("", value)
        if states := self.spelt.get(variable.name):
            found = same(np.array(states.numbers), value)
            return states[found.argmax()] if found.any() else self.label("", value)
        return self.label(variable.name, value)

    def gives_positions(self, target: Term) -> bool:
        """Whether a target's values are only the positions of named states."""
        name = variable.name if (variable := subject(without_indices(target))) else ""
        return name in self.states and not (name in self.spelt and self.spelt[name].are_quantities)

    def quantities(self, name: str, values: np.ndarray) -> np.ndarray:
        """A site's values as the numbers that its states count as."""
        return Recode(states.positions, states.numbers)(values) if (states := self.spelt.get(name)) else values

    def constant(self, name: str, number: float) -> Constant:
        """One of a site's values, as a term."""
        return Constant(number, name, self.label(name, number)) if name in self.spelt else Constant(number)

    def literal(self, name: str, value: float | str) -> Constant | None:
        """What a query writes beside a variable, as in `B > 3` or `B(A='yes')`. None if it is no value at all."""
        states = self.spelt.get(name)
        if states and not isinstance(value, str) and (states.are_quantities or set(states.spelt) == {None}):
            return None  # a plain number, which need not be a state
        number = self.number(name, value)
        if math.isnan(number) and name in self.states:
            raise _no_state(name, value, self.states[name])
        return None if math.isnan(number) else self.constant(name, number)

    def number(self, name: str, value: Any) -> float:
        """The number behind one value of a variable. NaN stands for a missing one."""
        labels = self.states.get(name, [])
        if isinstance(value, str):
            return self._number_of_text(name, value, labels)
        if cells.is_missing(value):
            return np.nan
        if isinstance(value, (bool, np.bool_)) and name not in self.spelt:
            # Where "yes" is listed first, True must not mean the second state.
            words = [at for at, label in enumerate(labels) if label.casefold() in _TRUTH_WORDS[bool(value)]]
            return float(words[0] if words else value)
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise QueryError(f"The value for {name!r} must be a number or a state name; got {value!r}.") from None
        if math.isinf(number):
            raise QueryError(f"The value for {name!r} must be finite; got {value!r}.")
        if states := self.spelt.get(name):
            position = states.position(name, number)
            if states.spelt[position] is None:
                self.used_by_position(name)
            return float(position)
        if labels and self._may_mean_a_name(number, labels):
            raise QueryError(
                f"{number:g} is ambiguous for {name!r}, whose states are named {listing(labels)}: a number means "
                f"a position. Give a state as text, such as {labels[-1]!r} (for a table, use .astype(str))."
            )
        return number

    def numbers(self, name: str, values: Any) -> np.ndarray:
        """The numbers behind a value, tensor, array or column, in its shape."""
        if isinstance(values, (int, float)) and name not in self.states and abs(values) < 1e308:
            return np.array(float(values))  # by far the commonest case
        if isinstance(values, (int, float, str, np.number)):
            return np.array(self.number(name, values))
        values = as_series(values)
        array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if array.dtype.kind in "mM" and array.ndim == 1:  # as days, which is how a learned model knows them
            return columns.numbers(pd.Series(array), name)
        if array.dtype.kind in "biuf" and name not in self.states and not np.isinf(array).any():
            return array.astype(float)
        column = pd.Series(array.ravel(), dtype=object if array.dtype.kind in "OU" else None)
        try:
            codes, found = distinct(column, name, self.states.get(name, ()))
        except DataError:
            raise QueryError(f"The value for {name!r} must hold numbers or state names; got {values!r}.") from None
        counts_as = None if name in self.states else cells.truths(found)
        numbers = counts_as or [self.number(name, value) for value in found]
        return np.array([*numbers, np.nan])[codes].reshape(array.shape)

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

    def _number_of_text(self, name: str, text: str, labels: list[str]) -> float:
        numeral = cells.number(text)
        if numeral is not None and text.strip() not in labels and math.isfinite(numeral):
            return self.number(name, numeral)  # so that a column saved as text means the same
        if (position := cells.find(text, labels)) is not None:
            return float(position)
        if cells.is_missing(text, among_numbers=not labels):
            return np.nan
        if labels:
            raise _no_state(name, text, labels)
        if (truth := cells.quantity(text)) in (0, 1):
            return float(truth == 1)
        raise QueryError(
            f"{name!r} takes numbers, but got the text {text!r}. Give a number, or name its values with states=."
        )


def _no_state(name: str, text: object, labels: list[str]) -> QueryError:
    return QueryError(f"{name!r} has no state {text!r}. {suggestion(text, labels)}")
