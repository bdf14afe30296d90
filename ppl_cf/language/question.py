"""A target, an action and evidence, in any of the forms that users give them, as one record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ppl_cf.data.frames import as_frame, is_table
from ppl_cf.errors import ImpossibleEvidenceError, QueryError, listing
from ppl_cf.language.equality import Precision, same
from ppl_cf.language.parser import parse, quote
from ppl_cf.language.terms import (
    Constant,
    Operation,
    Recode,
    Term,
    Variable,
    World,
    conjuncts,
    in_float64,
    subject,
    variables,
)
from ppl_cf.language.vocabulary import Vocabulary


@dataclass(frozen=True)
class Query:
    """A target with the evidence that belongs to it, as `cf.queries` builds them."""

    target: str
    given: str | None = None


Given: TypeAlias = str | Mapping[str, Any] | pd.Series | pd.DataFrame | None


@dataclass(frozen=True, eq=False)
class Question:
    """What is asked, for one or more rows of evidence."""

    target: Term
    observed: dict[Variable, np.ndarray] = field(default_factory=dict)  # rows first; NaN is not observed
    events: tuple[Term, ...] = ()  # the rest of the evidence, which holds in every row
    index: pd.Index | None = None  # the rows' labels, when the evidence was a table
    target_text: str = ""
    given_text: str = ""
    precision: Precision = Precision.SINGLE  # of the match between an observed value and a site's
    assumptions: tuple[str, ...] = ()  # which labels it treats as their positions

    @property
    def rows(self) -> int:
        return 1 if self.index is None else len(self.index)

    @property
    def asked(self) -> str:
        return f"{self.target_text} given {self.given_text}" if self.given_text else self.target_text

    @property
    def text(self) -> str:
        """A title that can stand without the list of assumptions."""
        return f"[states by position] {self.asked}" if self.assumptions else self.asked

    def evidence(self) -> tuple[Term, ...]:
        """All the evidence of a single row, as events."""
        values = [(variable, _constant(column[0])) for variable, column in self.observed.items()]
        return (*(Operation("==", pair) for pair in values), *self.events)

    def in_float64(self) -> "Question":
        """The question for a model in which no float32 rounding has to be allowed for."""
        return replace(self, target=in_float64(self.target), events=tuple(map(in_float64, self.events)))

    def take(self, rows: np.ndarray | slice) -> "Question":
        """The question for some of its rows, without the variables that none of them observes."""
        columns = {variable: column[rows] for variable, column in self.observed.items()}
        observed = {variable: column for variable, column in columns.items() if not np.isnan(column).all()}
        return replace(self, observed=observed, index=None if self.index is None else self.index[rows])

    def impossible(self, rows: np.ndarray, under_some_draws: bool = False) -> ImpossibleEvidenceError:
        """The error for evidence of probability zero in the rows of a boolean mask."""
        if self.index is None:
            what = f"The evidence ({self.given_text or 'what the model observes'}) has"
        else:
            what = f"The evidence in rows {listing(self.index[rows].tolist())} has"
        return ImpossibleEvidenceError(
            f"{what} probability zero{' under some of the posterior draws' * under_some_draws}, so nothing follows "
            "from it. Check the values, or let the model allow them."
        )


def ask(target: str | Query, do: Mapping[str, Any] | None, given: Given, vocabulary: Vocabulary) -> Question:
    """Check and combine the arguments of a query."""
    query, vocabulary = target if isinstance(target, Query) else Query(target), vocabulary.for_question()
    term, target_text = parse(query.target, vocabulary), query.target.strip()
    if world := world_of(do, vocabulary):
        action = ", ".join(f"{quote(name)}={_show_value(name, value, vocabulary)}" for name, value in world)
        variable = subject(term)
        target_text = f"{quote(variable.name)}({action})" if variable else f"{target_text} had {action}"
        term = _moved(term, world)

    observed, index, description = _factual_values(given, vocabulary)
    question = Question(term, observed, (), index, target_text)
    texts = [text for text in (query.given, given) if isinstance(text, str)]
    question = replace(question, given_text=" and ".join(texts + description))
    for text in texts:
        for event in conjuncts(parse(text, vocabulary)):
            question = _with_event(question, event)
    return replace(question, assumptions=tuple(vocabulary.notes.values()))


def world_of(do: Mapping[str, Any] | None, vocabulary: Vocabulary) -> World:
    """The world that a `do` dict describes."""
    if do is None:
        return ()
    if not isinstance(do, Mapping):
        raise QueryError(f"do must be a dict of values by name, such as {{'X': 1}}; got {do!r}.")
    world: dict[str, Term] = {}
    for key, value in do.items():
        name = vocabulary.name(key)
        numbers = vocabulary.numbers(name, value)
        if np.isnan(numbers).any():
            raise QueryError(f"do gives {name!r} the missing value {value!r}. Give a value, or leave {name!r} out.")
        world[name] = _constant(numbers) if numbers.ndim else vocabulary.constant(name, float(numbers))
    return tuple(sorted(world.items()))


def _factual_values(
    given: Given, vocabulary: Vocabulary
) -> tuple[dict[Variable, np.ndarray], pd.Index | None, list[str]]:
    if given is None or isinstance(given, str):
        return {}, None, []
    if is_table(given) and not isinstance(given, pd.DataFrame):
        given = as_frame(given, title="given")
    if not isinstance(given, Mapping | pd.Series | pd.DataFrame):
        raise QueryError(f"given must be an event such as 'Y == 1', a dict or a DataFrame; got {type(given).__name__}.")
    observed: dict[str, np.ndarray] = {}
    for key, values in given.items():
        name = vocabulary.name(key)
        if name in observed:
            raise QueryError(f"given has two columns named {name!r}. Keep one of them.")
        observed[name] = vocabulary.numbers(name, values)
    if isinstance(given, pd.DataFrame):
        return {Variable(name): rows for name, rows in observed.items()}, given.index, [f"each of {len(given):,} rows"]

    missing = [
        name for name, numbers in observed.items() if (np.isnan(numbers).all() if numbers.ndim else math.isnan(numbers))
    ]
    if missing and not isinstance(given, pd.Series):
        raise QueryError(f"given has no value for {listing(missing)}. Leave out what was not observed.")
    observed = {name: numbers for name, numbers in observed.items() if name not in missing}
    description = [
        f"{quote(name)} == {_show_value(name, _constant(numbers), vocabulary)}"
        for name, numbers in list(observed.items())[:6]
    ]
    if len(observed) > len(description):
        description.append(f"{len(observed) - len(description):,} more")
    return {Variable(name): numbers[None] for name, numbers in observed.items()}, None, description


def _with_event(question: Question, event: Term) -> Question:
    """Add an event, as an observed value where it is one: those can be inverted, sliced and cached."""
    match event:
        case Operation("==", (Variable() as variable, Constant(value)) | (Constant(value), Variable() as variable)):
            column = np.full(question.rows, value, dtype=float)
            earlier = question.observed.setdefault(variable, column).reshape(question.rows, -1)
            clash = ~(np.isnan(earlier) | same(earlier, column[:, None], Precision.TYPED)).all(axis=1)
            if clash.any():
                raise question.impossible(clash)
            question.observed[variable] = column
            return question
    return replace(question, events=(*question.events, event))


def _moved(term: Term, world: World) -> Term:
    if any(variable.world for variable in variables(term)):
        raise QueryError(
            "The target names its own worlds, so do= is ambiguous. Put every intervention in the target, as in "
            "Y(X=1, Z=0)."
        )
    if isinstance(term, Operation):
        return Operation(term.operator, tuple(_moved(operand, world) for operand in term.operands))
    return Variable(term.name, world) if isinstance(term, Variable) else term


def _constant(numbers: np.ndarray) -> Constant:
    return Constant(float(numbers) if numbers.ndim == 0 else tuple(_constant(part).value for part in numbers))


def _show_value(name: str, term: Term, vocabulary: Vocabulary) -> str:
    if isinstance(term, Constant) and isinstance(term.value, float):
        label = vocabulary.label(name, term.value)
        return f"{label:.6g}" if isinstance(label, float) else repr(label)
    return "[...]"


def show(term: Term) -> str:
    """A term as query text."""
    if isinstance(term, Operation) and isinstance(term.operator, Recode):
        return show(term.operands[0])
    if isinstance(term, Constant) and term.state:
        return repr(term.state)
    if isinstance(term, Constant):
        return f"{term.value:.12g}" if isinstance(term.value, float) else "[...]"
    if isinstance(term, Variable):
        action = ", ".join(f"{quote(name)}={show(value)}" for name, value in term.world)
        return f"{quote(term.name)}({action})" if action else term.name
    if not isinstance(term, Operation):
        return "..."
    parts = [
        f"({show(part)})" if isinstance(part, Operation) and not subject(part) else show(part) for part in term.operands
    ]
    if len(parts) == 1:
        return f"-{parts[0]}" if term.operator == "neg" else f"not {parts[0]}"
    return f" {term.operator} ".join(parts)
