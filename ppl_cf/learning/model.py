"""The Pyro model of a learned SCM."""

from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch

from ppl_cf.language.question import Question
from ppl_cf.language.states import SpeltStates
from ppl_cf.learning.caveats import actions_beyond
from ppl_cf.learning.check import Check
from ppl_cf.regression.regression import Regression

DRAW = "_draw"
_MOST_NOTES = 3


@dataclass(frozen=True, eq=False)
class LearnedColumn:
    """A column, and what was learned of it."""

    name: str
    parents: tuple[str, ...]
    labels: tuple[str, ...]
    regression: Regression
    lowest: float  # the range of the data, rounded outwards
    highest: float


@dataclass(frozen=True, eq=False)
class LearnedModel:
    """One site for each column, after one that picks a posterior draw of all the mechanisms."""

    variables: tuple[LearnedColumn, ...]
    check: Check  # on the table that it was learned from
    unused_columns: tuple[str, ...]  # of that table; evidence may hold them too

    hidden_sites = (DRAW,)

    def __call__(self) -> dict[str, torch.Tensor]:
        draw = pyro.sample(DRAW, dist.Categorical(torch.ones(self.draw_count, dtype=torch.float64)))
        values: dict[str, torch.Tensor] = {}
        for variable in self.variables:
            parents = _side_by_side([values[parent] for parent in variable.parents])
            values[variable.name] = self._sample(variable, variable.regression.distribution(parents, draw), draw)
        return values

    def _sample(self, variable: LearnedColumn, distribution: Any, draw: torch.Tensor) -> torch.Tensor:
        """Make a column's site, and give the value that its children read."""
        return pyro.sample(variable.name, distribution)

    @property
    def draw_count(self) -> int:
        return len(self.variables[0].regression.weights)

    @property
    def posterior_samples(self) -> dict[str, torch.Tensor]:
        return {DRAW: torch.arange(self.draw_count)}

    @property
    def states(self) -> dict[str, SpeltStates]:
        return {variable.name: SpeltStates(variable.labels) for variable in self.variables if variable.labels}

    def caveats(self, question: Question) -> list[str]:
        """What an answer adds to its assumptions."""
        ranges = {each.name: (each.lowest, each.highest) for each in self.variables}
        notes = self.check.notes
        failed = [f"the model is right, though it failed a check: {note}" for note in notes[:_MOST_NOTES]]
        if len(notes) > _MOST_NOTES:
            failed.append(f"the same of {len(notes) - _MOST_NOTES} more failed checks, which .check() lists")
        return actions_beyond(question, ranges) + failed


def _side_by_side(values: list[torch.Tensor]) -> torch.Tensor:
    if not values:
        return torch.zeros(0, dtype=torch.float64)
    return torch.stack(torch.broadcast_tensors(*(torch.as_tensor(value).double() for value in values)), dim=-1)
