"""A target, an action and evidence, in any of the forms that users give them, as one record."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from ppl_cf.errors import ImpossibleEvidenceError, QueryError, listing
from ppl_cf.language.actions import Do, read_action, world_of
from ppl_cf.language.equality import Precision, same
from ppl_cf.language.given import Given, as_observation, read_values
from ppl_cf.language.parser import parse
from ppl_cf.language.terms import (
    Operation,
    Term,
    Variable,
    World,
    conjuncts,
    constant,
    in_float64,
    rewritten,
    subject,
    variables,
)
from ppl_cf.language.text import quote, show
from ppl_cf.language.vocabulary import Vocabulary

__all__ = ["Do", "Given", "Query", "Question", "ask", "show", "world_of"]


@dataclass(frozen=True)
class Query:
    """A target with the evidence that belongs to it, as `cf.queries` builds them."""

    target: str
    given: str | None = None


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
    by_row: dict[str, np.ndarray] = field(default_factory=dict)  # the values of the actions that are `ByRow`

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
        values = [(variable, constant(column[0])) for variable, column in self.observed.items()]
        return (*(Operation("==", pair) for pair in values), *self.events)

    def in_float64(self) -> "Question":
        """The question for a model in which no float32 rounding has to be allowed for."""
        return replace(self, target=in_float64(self.target), events=tuple(map(in_float64, self.events)))

    def take(self, rows: np.ndarray | slice) -> "Question":
        """The question for some of its rows, without the variables that none of them observes."""
        columns = {variable: column[rows] for variable, column in self.observed.items()}
        return replace(
            self,
            observed={variable: column for variable, column in columns.items() if not np.isnan(column).all()},
            by_row={name: column[rows] for name, column in self.by_row.items()},
            index=None if self.index is None else self.index[rows],
        )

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


def ask(target: str | Query, do: Do, given: Given, vocabulary: Vocabulary) -> Question:
    """Check and combine the arguments of a query."""
    query, vocabulary = target if isinstance(target, Query) else Query(target), vocabulary.for_question()
    term, target_text = parse(query.target, vocabulary), query.target.strip()
    values, index, description = read_values(given, vocabulary)
    action = read_action(do, vocabulary, index)
    if action.world:
        variable = subject(term)
        target_text = f"{quote(variable.name)}({action.text})" if variable else f"{target_text} had {action.text}"
        term = _moved(term, action.world)

    texts = [text for text in (query.given, given) if isinstance(text, str)]
    question = Question(term, {}, (), index, target_text, " and ".join(texts + description), by_row=action.by_row)
    events = []
    for event in (event for text in texts for event in conjuncts(parse(text, vocabulary))):
        # Observed values can be inverted, sliced and cached, which events cannot.
        if observation := as_observation(event, vocabulary, question.rows):
            values.append(observation)
        else:
            events.append(event)
    for variable, rows in values:
        _observe(question, variable, rows)
    return replace(question, events=tuple(events), assumptions=tuple(vocabulary.notes.values()))


def _observe(question: Question, variable: Variable, rows: np.ndarray) -> None:
    """Add to what the question knows of a variable."""
    earlier = question.observed.setdefault(variable, rows)
    if earlier is not rows:
        clash = ~(np.isnan(earlier + rows) | same(earlier, rows, Precision.TYPED))
        if clash.any():
            raise question.impossible(clash.reshape(question.rows, -1).any(axis=1))
        question.observed[variable] = np.where(np.isnan(rows), earlier, rows)


def _moved(term: Term, world: World) -> Term:
    if any(variable.world for variable in variables(term)):
        raise QueryError(
            "The target names its own worlds, so do= is ambiguous. Put every intervention in the target, as in "
            "Y(X=1, Z=0)."
        )
    return rewritten(term, lambda part: Variable(part.name, world) if isinstance(part, Variable) else None)
