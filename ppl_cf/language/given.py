"""The observed values in `given=`: those of a dict or a table, and those that an event spells out."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ppl_cf.data.frames import as_frame, is_table
from ppl_cf.errors import QueryError, listing
from ppl_cf.language.parser import parse
from ppl_cf.language.shapes import fit_shape, shape_of
from ppl_cf.language.terms import Constant, Index, Operation, Term, Variable
from ppl_cf.language.text import quote, show
from ppl_cf.language.vocabulary import Vocabulary

Given: TypeAlias = str | Mapping[str, Any] | pd.Series | pd.DataFrame | None
_ELEMENTS = re.compile(r"(.+)(\[[-\d:, ]+\])", re.DOTALL)
_MOST_SHOWN = 6


class Observation(NamedTuple):
    """Values of a variable: rows first, then its shape, with NaN for what was not observed."""

    variable: Variable
    rows: np.ndarray


def read_values(given: Given, vocabulary: Vocabulary) -> tuple[list[Observation], pd.Index | None, list[str]]:
    """The factual values, the labels of the rows if they form a table, and how to describe them."""
    if given is None or isinstance(given, str):
        return [], None, []
    if is_table(given) and not isinstance(given, pd.DataFrame):
        given = as_frame(given, title="given")
    if not isinstance(given, Mapping | pd.Series | pd.DataFrame):
        raise QueryError(f"given must be an event such as 'Y == 1', a dict or a DataFrame; got {type(given).__name__}.")
    columns: dict[Term, np.ndarray] = {}
    for key, values in given.items():
        if str(key) in vocabulary.unused_columns and not isinstance(given, Mapping):
            continue
        term = read_key(key, vocabulary)
        if term in columns:
            raise QueryError(f"given has two columns named {show(term)!r}. Keep one of them.")
        columns[term] = vocabulary.numbers(site_of(term), values)

    if isinstance(given, pd.DataFrame):
        for term in columns:
            if np.prod(shape := shape_of(term, vocabulary.shapes)) > 1:
                raise QueryError(
                    f"The site {show(term)!r} has shape {shape}, so a column cannot hold it. Give its values in a "
                    f"dict, or a column for each element, such as '{site_of(term)}[0]'."
                )
        observations = [spread_out(term, rows, vocabulary) for term, rows in columns.items()]
        return observations, given.index, [f"each of {len(given):,} rows"]

    seen = [(term, numbers) for term, numbers in columns.items() if not _is_missing(numbers)]
    if len(seen) < len(columns) and not isinstance(given, pd.Series):
        names = [show(term) for term, numbers in columns.items() if _is_missing(numbers)]
        raise QueryError(f"given has no value for {listing(names)}. Leave out what was not observed.")
    description = [
        f"{quote(term.name) if isinstance(term, Variable) else show(term)} == {vocabulary.show(site_of(term), numbers)}"
        for term, numbers in seen[:_MOST_SHOWN]
    ]
    if len(seen) > _MOST_SHOWN:
        description.append(f"{len(seen) - _MOST_SHOWN:,} more")
    return [spread_out(term, numbers[None], vocabulary) for term, numbers in seen], None, description


def _is_missing(numbers: np.ndarray) -> bool:
    return bool(np.isnan(numbers).all()) if numbers.ndim else math.isnan(numbers)  # much the quicker for one number


def read_key(key: object, vocabulary: Vocabulary) -> Term:
    """What a column or a key of a dict names: a site, or elements of one, as in "y[3]"."""
    elements = _ELEMENTS.fullmatch(key) if isinstance(key, str) and key not in vocabulary.names else None
    if elements and vocabulary.shapes.get(elements[1]):
        return parse(f"{quote(elements[1])}{elements[2]}", vocabulary)
    return Variable(vocabulary.name(key))


def site_of(key: Term) -> str:
    return site_of(key.operands[0]) if isinstance(key, Operation) else key.name  # type: ignore[union-attr]


def spread_out(key: Term, rows: np.ndarray, vocabulary: Vocabulary) -> Observation:
    """Rows of values for a variable or for some of its elements, in the variable's shape."""
    if (shape := shape_of(key, vocabulary.shapes)) != rows.shape[1:]:
        rows = fit_shape(rows, show(key), shape, len(rows))
    if isinstance(key, Variable):
        return Observation(key, rows)
    assert isinstance(key, Operation) and isinstance(key.operator, Index)
    variable = Variable(site_of(key))
    whole = np.full((*vocabulary.shapes[variable.name], len(rows)), np.nan)
    whole[key.operator.key] = np.moveaxis(rows, 0, -1)
    return Observation(variable, np.moveaxis(whole, -1, 0))


def as_observation(event: Term, vocabulary: Vocabulary, rows: int) -> Observation | None:
    """The value that an event such as `Y == 1` or `y[3] == 1.2` gives, in every row."""
    if isinstance(event, Operation) and event.operator == "==":
        for key, other in (event.operands, event.operands[::-1]):
            match key, other:
                case (Variable() | Operation(Index(), (Variable(_, ()),)), Constant(value)):
                    return spread_out(key, np.full(rows, value, dtype=float), vocabulary)
    return None
