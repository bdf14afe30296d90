"""What the values in a column mean, and which uses of them in a query would be a guess."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data import cells
from ppl_cf.data.columns import Distinct, distinct, merge
from ppl_cf.errors import DataError, QueryError, listing
from ppl_cf.language.equality import same
from ppl_cf.language.states import SpeltStates
from ppl_cf.language.terms import Constant, Operation, Term, Variable
from ppl_cf.language.vocabulary import Vocabulary

MAX_LEVELS = 50
MAX_FRACTIONAL_LEVELS = 12


@dataclass(frozen=True)
class Levels:
    """The values of a variable as numbers. Where they have labels, the numbers are positions."""

    numbers: tuple[float, ...]
    labels: tuple[str, ...] = ()
    ordered: bool = True

    def show(self, code: int) -> str:
        return repr(self.labels[code]) if self.labels else f"{self.numbers[code]:.10g}"

    def show_all(self) -> str:
        return ", ".join(map(self.show, range(len(self.numbers))))


def declared_column(name: str, states: Sequence[Any]) -> pd.Series:
    """A column that declares a variable's values, in order."""
    try:
        if len(states) > 1 and not isinstance(states, str | set):
            return pd.Series(pd.Categorical(list(states), categories=list(states), ordered=True))
    except (TypeError, ValueError):
        pass
    raise DataError(f"states must list two or more different values for {name!r}, such as [0, 1]; got {states!r}.")


def read_levels(name: str, columns: Sequence[pd.Series]) -> tuple[Levels, list[np.ndarray]]:
    """The levels of a variable over all tables, and each table's column as codes, with -1 where it is missing."""
    factorised = [_factorise(name, column) for column in columns]
    values = [value for found in factorised for value in found.values]
    orders = [
        found.values
        for column, found in zip(columns, factorised, strict=True)
        if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered
    ]
    levels, positions = _numeric_levels(name, values) or _truth_levels(values) or _text_levels(name, values, orders)
    codes, start = [], 0
    for found in factorised:
        codes.append(np.array([*positions[start : start + len(found.values)], -1], dtype=np.int8).take(found.codes))
        start += len(found.values)
    return levels, codes


def _factorise(name: str, column: pd.Series) -> Distinct:
    codes, values = distinct(column, name)
    if len(values) > 4 * MAX_LEVELS:
        raise _continuous(name, len(values))
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    fractional = any((cells.number(value) or 0) % 1 > 0 for value in values)
    if fractional and not declared and (len(values) > MAX_FRACTIONAL_LEVELS or 5 < len(values) == (codes >= 0).sum()):
        raise _continuous(name, len(values))
    return Distinct(codes, values)


def _continuous(name: str, count: int) -> DataError:
    return DataError(
        f"Column {name!r} has {count:,} distinct values and looks continuous. A Study takes discrete "
        f"variables with at most {MAX_LEVELS} values: bin it with pd.cut, or use cf.EffectModel."
    )


def _numeric_levels(name: str, values: list[Any]) -> tuple[Levels, list[int]] | None:
    parsed = [number for value in values if (number := cells.number(value)) is not None]
    if len(parsed) < len(values):
        return None
    if not np.isfinite(parsed).all():
        raise DataError(f"Column {name!r} holds a value that is not finite. Replace it with a number or a label.")
    # Seven digits make 0.1 + 0.2 and a float32 0.3 the same value.
    parsed = [number if number.is_integer() else float(f"{number:.7g}") for number in parsed]
    # An indicator has two values even if the sample shows one.
    taken = [0.0, 1.0] if set(parsed) <= {0.0, 1.0} else sorted(set(parsed))
    if len(taken) > MAX_LEVELS:
        raise _continuous(name, len(taken))
    return Levels(tuple(taken)), [taken.index(number) for number in parsed]


def _truth_levels(values: list[Any]) -> tuple[Levels, list[int]] | None:
    counts_as = cells.truths(values)
    if counts_as is None:
        return None
    written = {text.casefold(): text for text in sorted(map(cells.tidy, values), reverse=True)}
    pair = next(pair for pair in cells.TRUTH_PAIRS if written.keys() & pair)
    return Levels((0.0, 1.0), tuple(written.get(word, word) for word in pair)), [int(truth) for truth in counts_as]


def _text_levels(name: str, values: list[Any], orders: list[list[Any]]) -> tuple[Levels, list[int]]:
    spellings = merge(sorted(values, key=str), name).spellings
    keys, labels = list(spellings), [str(spelling) for spelling in spellings.values()]
    if len(labels) > MAX_LEVELS:
        raise _continuous(name, len(labels))
    if len(strays := [label for label in labels if cells.number(label) is None]) < len(labels) and not orders:
        raise DataError(
            f"Column {name!r} mixes numbers with text such as {listing(strays, 3)}, in one table or across "
            "them. Code it one way, or list all its values in an ordered pd.Categorical."
        )
    declared = {tuple(dict.fromkeys(map(cells.label, order))) for order in orders}
    if len(declared) > 1 or any(set(order) != set(keys) for order in declared):
        raise DataError(f"The tables disagree on the categories of {name!r}. Give them the same ones.")
    keys = list(declared.pop()) if declared else keys
    shown = tuple(str(spellings[key]) for key in keys)
    levels = Levels(tuple(map(float, range(len(keys)))), shown, ordered=bool(orders))
    return levels, [keys.index(cells.label(value)) for value in values]


class StudyVocabulary(Vocabulary):
    """Refuses to read a number or an order into labels that have none, such as "drug" and "placebo"."""

    def __init__(self, levels: Mapping[str, Levels], latent: Collection[str] = ()) -> None:
        super().__init__(levels, {name: SpeltStates(level.labels) for name, level in levels.items() if level.labels})
        self.levels, self.latent = levels, latent

    def name(self, name: object) -> str:
        if name in self.latent and name not in self.levels:
            raise QueryError(
                f"{name!r} is latent, so no table shows its values. List them, as in "
                f"Study(..., states={{{name!r}: [0, 1]}})."
            )
        return super().name(name)

    def number(self, name: str, value: Any) -> float:
        levels = self.levels[name]
        if not levels.ordered and isinstance(value, numbers.Number | np.bool_) and not pd.isna(value):
            raise QueryError(
                f"{value!r} does not say which of {listing(levels.labels)} is meant for {name!r}. Use the "
                "label; in cf.queries, pass treated=, control= and outcome=."
            )
        return super().number(name, value)

    def check(self, term: Term, as_label: bool = False) -> None:
        """Refuse arithmetic on unordered labels, and equality with a value that a variable never takes."""
        match term:
            case Variable(name, world):
                levels = self.levels[name]
                if not levels.ordered and not as_label:
                    raise QueryError(
                        f"The labels of {name!r} have no order or size. Ask about one, as in {name} == "
                        f"{levels.show(0)} (outcome= in cf.queries), or make the column an ordered "
                        "pd.Categorical."
                    )
                for cause, value in world:
                    self._check_pair(Variable(cause), value)
            case Operation("==" | "!=", (left, right)):
                self._check_pair(left, right)
            case Operation(_, operands):
                for operand in operands:
                    self.check(operand)

    def _check_pair(self, left: Term, right: Term) -> None:
        for one, other in ((left, right), (right, left)):
            if not isinstance(one, Variable):
                self.check(one)
                continue
            levels = self.levels[one.name]
            alike = isinstance(other, Variable) and self.levels[other.name] == levels
            self.check(one, as_label=alike or isinstance(other, Constant))
            if isinstance(other, Constant) and not (
                isinstance(other.value, float) and same(np.array(levels.numbers), other.value).any()
            ):
                raise QueryError(
                    f"{one.name!r} takes the values {levels.show_all()}, not {other.value}. Name one of them "
                    "(treated=, control= and outcome= in cf.queries), or declare more with pd.Categorical."
                )
