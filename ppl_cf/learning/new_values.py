"""Make room in a learned model for labels and grades that the evidence holds and the training table never did."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_cf.data import cells
from ppl_cf.data.columns import distinct
from ppl_cf.data.frames import as_frame, as_series, is_table, name_key
from ppl_cf.errors import listing
from ppl_cf.language.question import Given, Question
from ppl_cf.language.states import SpeltStates
from ppl_cf.learning.model import LearnedColumn, LearnedModel
from ppl_cf.learning.table import MAX_LABELS
from ppl_cf.model.distributions import finite
from ppl_cf.regression.families import Binary, Ordered, Unordered

_CHANCE = 1e-9  # of each new value: plainly unusual, and too small to move any other answer


@dataclass(frozen=True, eq=False)
class WithNewValues(LearnedModel):
    """Some columns can take further values, which come after their own."""

    new: Mapping[str, tuple[Any, ...]]

    def _sample(self, variable: LearnedColumn, distribution: Any, draw: Tensor) -> Tensor:
        if variable.name not in self.new:
            return super()._sample(variable, distribution, draw)
        known = finite.count_categories(distribution)
        chances = finite.probabilities(distribution, known)
        chances = torch.nn.functional.pad(chances, (0, len(self.new[variable.name])), value=_CHANCE)
        value = pyro.sample(variable.name, dist.Categorical(chances, validate_args=False))
        if not variable.labels:
            return value
        # Nothing is known of what a new label does, so in each posterior draw it acts as one of the known ones.
        return torch.where(value < known, value, draw * len(variable.labels) // self.draw_count)

    @property
    def states(self) -> dict[str, SpeltStates]:
        return {name: SpeltStates((*labels, *self.new.get(name, ()))) for name, labels in super().states.items()}

    def caveats(self, question: Question) -> list[str]:
        notes = [
            f"{name!r} was never {listing(values)} in the data: a new label acts as one of the known ones might"
            if name in self.states
            else f"{name!r} was never as high as {values[-1]} in the data, so its effects are extrapolated"
            for name, values in self.new.items()
        ]
        return notes + super().caveats(question)


def allowing(model: LearnedModel, given: Given) -> LearnedModel:
    """The model itself, unless the evidence holds new values."""
    rows = as_frame(given, title="given") if is_table(given) and not isinstance(given, pd.DataFrame) else given
    if not isinstance(rows, Mapping | pd.Series | pd.DataFrame):
        return model
    columns = {name_key(key): values for key, values in rows.items()}
    new: dict[str, tuple[Any, ...]] = {}
    for variable in model.variables:
        if not (known := _count_values(variable)) or (column := columns.get(name_key(variable.name))) is None:
            continue
        try:
            found = distinct(pd.Series(np.ravel(as_series(column))), variable.name, variable.labels).values
        except (TypeError, ValueError):
            continue  # reading the question will say what is wrong with it
        if not variable.labels:
            new[variable.name] = _new_grades(found, known)
        elif not isinstance(given, Mapping):  # a dict is typed by hand, so a strange label is likelier a slip
            new[variable.name] = _new_labels(found, variable.labels)
    new = {name: values for name, values in new.items() if values}
    return WithNewValues(model.variables, model.check, model.unused_columns, new) if new else model


def _count_values(variable: LearnedColumn) -> int:
    """How many values a column lists, or 0 if it lists none."""
    match variable.regression.family:
        case Binary():
            return 2
        case Ordered(cuts):
            return len(cuts) + 1
        case Unordered(log_shares):
            return len(log_shares)
    return 0


def _new_grades(found: list[Any], known: int) -> tuple[int, ...]:
    grades = [int(number) for number in map(cells.number, found) if number and number in range(MAX_LABELS + 1)]
    return tuple(range(known, max(grades, default=0) + 1))


def _new_labels(found: list[Any], known: tuple[str, ...]) -> tuple[str, ...]:
    if SpeltStates(known).are_quantities:
        return ()  # a third answer to a yes-or-no question would count as no number
    labels = list(known)
    for value in found:
        if isinstance(value, str) and cells.number(value) is None and cells.find(value, labels) is None:
            labels.append(cells.tidy(value))
        if len(labels) > len(known) + MAX_LABELS:
            return ()
    return tuple(labels[len(known) :])
