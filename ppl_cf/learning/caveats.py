"""What an answer from a learned SCM should own up to."""

from collections.abc import Iterator, Mapping

import numpy as np

from ppl_cf.language.question import Question
from ppl_cf.language.terms import ByRow, Constant, Operation, Term, Variable, all_variables, evaluate, variables


def actions_beyond(question: Question, ranges: Mapping[str, tuple[float, float]]) -> list[str]:
    """The actions that set a column to values outside its range in the data."""
    notes = {}
    for name, term in _settings(question):
        if name not in ranges:
            continue
        lowest, highest = ranges[name]
        values = _values(question, name, term, ranges)
        is_beyond = (values < lowest) | (values > highest)
        if is_beyond.any():
            where = f" in {is_beyond.any(axis=0).sum():,} rows" if values.shape[1] > 1 else ""
            verb = "is" if is_beyond.all(axis=0).any() else "may be"
            notes[name] = (
                f"{name!r} {verb} set outside the data ({lowest:g} to {highest:g}){where}, where the mechanisms "
                "are extrapolated"
            )
    return list(notes.values())


def _settings(question: Question) -> Iterator[tuple[str, Term]]:
    terms = (question.target, *question.events, *question.observed)
    for world in dict.fromkeys(variable.world for term in terms for variable in all_variables(term)):
        yield from world


def _values(question: Question, name: str, term: Term, ranges: Mapping[str, tuple[float, float]]) -> np.ndarray:
    """By case and row: what an action sets, with any column that it reads unseen at either end of its range."""
    if isinstance(term, ByRow):
        return question.by_row[name].reshape(1, -1)
    if not isinstance(term, Constant | Variable | Operation) or any(each.world for each in variables(term)):
        return np.zeros((0, 1))  # it comes from the model's own mechanisms, or from code

    def value_of(variable: Variable) -> np.ndarray:
        seen = question.observed.get(variable, np.full(1, np.nan))
        return np.where(np.isnan(seen), np.array(ranges.get(variable.name, (np.nan, np.nan)))[:, None], seen)

    with np.errstate(all="ignore"):
        return np.atleast_2d(evaluate(term, value_of))
