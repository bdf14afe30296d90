"""What the values in a column mean, and which uses of them in a query would be a guess."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.errors import DataError, QueryError, listing
from ppl_cf.language.terms import Constant, Operation, Term, Variable, same
from ppl_cf.language.vocabulary import Vocabulary

MAX_LEVELS = 50
MAX_FRACTIONAL_LEVELS = 12

_TRUTH_PAIRS = (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"))
_TRUTH = {word: float(value) for pair in _TRUTH_PAIRS for value, word in enumerate(pair)}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "."}


@dataclass(frozen=True)
class Levels:
    """The values of a variable as numbers. Where they have labels, the numbers are positions."""

    numbers: tuple[float, ...]
    labels: tuple[str, ...] = ()
    ordered: bool = True

    def show(self, code: int) -> str:
        return repr(self.labels[code]) if self.labels else f"{self.numbers[code]:.10g}"


def read_levels(name: str, columns: Sequence[pd.Series]) -> tuple[Levels, list[np.ndarray]]:
    """The levels of a variable over all tables, and each table's column as codes."""
    factorised = [_factorise(name, column) for column in columns]
    values = [value for _, distinct in factorised for value in distinct]
    orders = [
        distinct
        for column, (_, distinct) in zip(columns, factorised, strict=True)
        if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered
    ]
    levels, positions = _numeric_levels(name, values) or _text_levels(name, values, orders)
    codes, start = [], 0
    for raw, distinct in factorised:
        codes.append(np.array(positions[start : start + len(distinct)], dtype=np.int8).take(raw))
        start += len(distinct)
    return levels, codes


def _factorise(name: str, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
        whole = column.to_numpy()
        if whole.min() >= 0 and whole.max() < MAX_LEVELS:  # no need to hash
            whole = whole.astype(np.intp, copy=False)
            present = np.bincount(whole) > 0
            return whole if present.all() else (present.cumsum() - 1)[whole], np.flatnonzero(present).tolist()
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, distinct = (column.cat.codes.to_numpy(), column.cat.categories) if declared else column.factorize()
    except TypeError:
        raise DataError(f"Column {name!r} holds lists or the like. Give one label in each row.") from None
    if len(distinct) > 4 * MAX_LEVELS:
        raise _continuous(name, len(distinct))
    values = [value.strip() if isinstance(value, str) else value for value in distinct.tolist()]
    blanks = [at for at, value in enumerate(values) if not declared and str(value).casefold() in _MISSING]
    if blanks or codes.min() < 0:
        rows = column.index[(codes < 0) | np.isin(codes, blanks)]
        written = f" ({listing(values[at] for at in blanks)}; if that is a label, use pd.Categorical)"
        raise DataError(
            f"Column {name!r} has a missing value{written if blanks else ''} in {len(rows):,} of "
            f"{len(column):,} rows, first in row {rows[:1].tolist()[0]!r}. Dropping rows can bias the "
            "answer: drop them yourself if they are missing at random, or give them a label of their own."
        )
    fractional = any(isinstance(value, float) and not value.is_integer() for value in values)
    if fractional and not declared and (len(values) > MAX_FRACTIONAL_LEVELS or 5 < len(values) == len(codes)):
        raise _continuous(name, len(values))
    return codes, values


def _continuous(name: str, count: int) -> DataError:
    return DataError(
        f"Column {name!r} has {count:,} distinct values and looks continuous. A Study takes discrete "
        f"variables with at most {MAX_LEVELS} values: bin it with pd.cut, or use cf.EffectModel."
    )


def _as_number(value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, str | numbers.Number) else None  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def _numeric_levels(name: str, values: list[Any]) -> tuple[Levels, list[int]] | None:
    parsed = [number for value in values if (number := _as_number(value)) is not None]
    if len(parsed) < len(values):
        return None
    if not np.isfinite(parsed).all():
        raise DataError(f"Column {name!r} holds a value that is not finite. Replace it with a number or a label.")
    # Seven digits make 0.1 + 0.2 and a float32 0.3 the same value.
    parsed = [number if number.is_integer() else float(f"{number:.7g}") for number in parsed]
    # An indicator has two values even if the sample shows one.
    distinct = [0.0, 1.0] if set(parsed) <= {0.0, 1.0} else sorted(set(parsed))
    if len(distinct) > MAX_LEVELS:
        raise _continuous(name, len(distinct))
    return Levels(tuple(distinct)), [distinct.index(number) for number in parsed]


def _text_levels(name: str, values: list[Any], orders: list[list[Any]]) -> tuple[Levels, list[int]]:
    texts = [str(value) for value in values]
    words = {text.casefold() for text in texts}
    truths = [_TRUTH.get(text.casefold(), _as_number(text)) for text in texts]
    if set(truths) <= {0.0, 1.0} and words != {"f"}:  # a lone F is more often a sex
        pair = next(pair for pair in _TRUTH_PAIRS if words.intersection(pair))
        spelt = [min((text for text in texts if text.casefold() == word), default=word) for word in pair]
        return Levels((0.0, 1.0), tuple(spelt)), [int(truth or 0) for truth in truths]

    labels = sorted(set(texts))
    if len(labels) > MAX_LEVELS:
        raise _continuous(name, len(labels))
    if len(words) < len(labels):
        twins = [label for label in labels if sum(label.casefold() == other.casefold() for other in labels) > 1]
        raise DataError(f"Column {name!r} has labels that differ only in case: {listing(twins)}. Spell them alike.")
    if len(strays := [label for label in labels if _as_number(label) is None]) < len(labels) and not orders:
        raise DataError(
            f"Column {name!r} mixes numbers with text such as {listing(strays, 3)}, in one table or across "
            "them. Code it one way, or list all its values in an ordered pd.Categorical."
        )
    for order in orders:
        declared = list(dict.fromkeys(map(str, order)))
        if set(declared) != set(labels) or declared != list(dict.fromkeys(map(str, orders[0]))):
            raise DataError(f"The tables disagree on the categories of {name!r}. Give them the same ones.")
        labels = declared
    levels = Levels(tuple(map(float, range(len(labels)))), tuple(labels), ordered=bool(orders))
    return levels, [labels.index(text) for text in texts]


class StudyVocabulary(Vocabulary):
    """Refuses to read a number or an order into labels that have none, such as "drug" and "placebo"."""

    def __init__(self, levels: Mapping[str, Levels]) -> None:
        super().__init__(levels, {name: level.labels for name, level in levels.items() if level.labels})
        self.levels = levels

    def number(self, name: str, value: Any) -> float:
        levels = self.levels[name]
        if isinstance(value, str):
            word = value.strip().casefold()
            if not levels.labels and _as_number(word) is not None:
                value = float(word)
            elif levels.labels and levels.labels[0].casefold() in _TRUTH and levels.ordered:
                value = {label.casefold(): label for label in levels.labels}.get(word, value)
        elif not levels.ordered and isinstance(value, numbers.Number | np.bool_) and not pd.isna(value):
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
                shown = ", ".join(map(levels.show, range(len(levels.numbers))))
                raise QueryError(
                    f"{one.name!r} takes the values {shown}, not {other.value}. Name one of them (treated=, "
                    "control= and outcome= in cf.queries), or declare more with pd.Categorical."
                )
