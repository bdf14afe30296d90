"""The world that `do=` describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ppl_cf.data.frames import as_series
from ppl_cf.errors import QueryError, listing
from ppl_cf.language.given import read_key, site_of, spread_out
from ppl_cf.language.policies import PolicyFunction
from ppl_cf.language.recoding import as_position
from ppl_cf.language.terms import ByRow, Policy, Term, Variable, World, constant
from ppl_cf.language.text import quote, show
from ppl_cf.language.vocabulary import Vocabulary

Do: TypeAlias = Mapping[str, Any] | None


class Drawn(NamedTuple):
    """In `do=`: a distribution, once the model has a site of its own for the draw."""

    site: str
    text: str


class Intervention(NamedTuple):
    world: World
    by_row: dict[str, np.ndarray]
    text: str


def world_of(do: Do, vocabulary: Vocabulary) -> World:
    """The world of an action that is the same for every row."""
    return read_action(do, vocabulary, None).world


def read_action(do: Do, vocabulary: Vocabulary, index: pd.Index | None) -> Intervention:
    """`index` labels the rows, if the evidence is a table."""
    if do is not None and not isinstance(do, Mapping):
        raise QueryError(f"do must be a dict of values by name, such as {{'X': 1}}; got {do!r}.")
    world: dict[str, Term] = {}
    by_row, texts = {}, {}
    for key, value in (do or {}).items():
        target = read_key(key, vocabulary)
        name, is_whole = site_of(target), isinstance(target, Variable)
        if is_whole and isinstance(value, Drawn):
            term, text = as_position(name, Variable(value.site), vocabulary), value.text
        elif is_whole and isinstance(value, Policy):
            term, text = value, show(value)
        elif is_whole and index is not None and _is_column(name, value, index, vocabulary):
            by_row[name] = _aligned(name, value, index, vocabulary)
            term, text = ByRow(), "each row's value"
        else:
            numbers = _numbers(name, value, vocabulary)
            text = vocabulary.show(name, numbers)
            numbers = spread_out(target, numbers[None], vocabulary).rows[0] if numbers.ndim or not is_whole else numbers
            term = constant(numbers) if numbers.ndim else vocabulary.constant(name, float(numbers))
        world[name] = _combined(name, world[name], term) if name in world else term
        texts[quote(name) if is_whole else show(target)] = text
    text = ", ".join(f"{name}={value}" for name, value in sorted(texts.items()))
    return Intervention(tuple(sorted(world.items())), by_row, text)


def _numbers(name: str, value: Any, vocabulary: Vocabulary) -> np.ndarray:
    if isinstance(value, PolicyFunction) or hasattr(value, "log_prob"):
        raise QueryError(
            f"do cannot set {name!r} by a policy or a distribution here: they are for a whole site, in SCM.query and "
            "SCM.sample. Give a value, or write a rule in the target, as in Y(X=Z > 0)."
        )
    if callable(value):
        raise QueryError(f"do gives {name!r} a function. Name the sites that it reads: cf.policy(function, 'site').")
    numbers = vocabulary.numbers(name, value)
    if np.isnan(numbers).all():
        raise QueryError(f"do gives {name!r} the missing value {value!r}. Give a value, or leave {name!r} out.")
    return numbers


def _combined(name: str, first: Term, second: Term) -> Term:
    """One action from two on different elements of a site."""
    one, other = (np.array(getattr(term, "value", 0.0)) for term in (first, second))
    if not np.isnan(one + other).all():
        raise QueryError(f"do sets {name!r} twice. Keep one of the two values.")
    return constant(np.where(np.isnan(one), other, one))


def _is_column(name: str, value: Any, index: pd.Index, vocabulary: Vocabulary) -> bool:
    if not vocabulary.shapes or np.prod(vocabulary.shapes[name]) > 1:
        return False
    shape = (len(value),) if isinstance(value, list | tuple) else np.shape(as_series(value))
    return isinstance(value, pd.Series) or shape == (len(index),)


def _aligned(name: str, column: Any, index: pd.Index, vocabulary: Vocabulary) -> np.ndarray:
    """A value for each row: by label from a pandas Series, and from anything else by position."""
    if isinstance(column, pd.Series) and not column.index.equals(index):
        if not column.index.is_unique:
            raise QueryError(
                f"The values that do gives {name!r} have an index that repeats and differs from the table's, so they "
                "cannot be matched to rows. Give them the table's index."
            )
        column = column.reindex(index)
    numbers = vocabulary.numbers(name, column)
    if (missing := np.isnan(numbers)).any():
        raise QueryError(
            f"do has no value of {name!r} for the rows {listing(index[missing].tolist())}. A Series is matched to the "
            "table by its index. Give a value for every row, or ask about fewer rows."
        )
    return numbers
