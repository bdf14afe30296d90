"""One table as counts of its distinct rows, with the ways in which it falls short of the population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ppl_cf.data.rows import group
from ppl_cf.graphs.diagram import Diagram, Names

MISSING = -1


@dataclass(frozen=True, eq=False)
class Sample:
    """The distinct rows of one table, and how often each occurs."""

    title: str
    randomised: Names
    codes: Mapping[str, np.ndarray]
    counts: np.ndarray  # under survey weights, they add up to the effective sample size
    variances: np.ndarray  # of the counts, which they equal unless there are survey weights
    shares: bool = False  # the weights were fractions, and say nothing of the sample's size
    indicators: Mapping[str, str] = field(default_factory=dict)  # the node that is 1 where a variable was recorded
    selected: Names = ()  # nodes that are 1 for every unit here
    selected_share: float | None = None

    @cached_property
    def incomplete(self) -> frozenset[str]:
        """The columns that have missing values."""
        return frozenset(name for name, codes in self.codes.items() if codes.min() == MISSING)

    @property
    def design_effect(self) -> float:
        """The most by which survey weights inflate any variance, beyond what the effective size allows for."""
        return float((self.variances / self.counts).max())

    def grouped(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group by these variables, and one row of each group."""
        return group((self.codes[name] - MISSING for name in names), len(self.counts))

    def marginal(self, names: Sequence[str]) -> "Sample":
        groups, examples = self.grouped(names)
        codes = {name: self.codes[name][examples] for name in names}
        counts, variances = np.bincount(groups, self.counts), np.bincount(groups, self.variances)
        return replace(self, codes=codes, counts=counts, variances=variances)

    def totals(self, names: Sequence[str]) -> np.ndarray:
        """For each row, the count of all rows that agree with it on these variables."""
        groups, _ = self.grouped(names)
        return np.bincount(groups, self.counts)[groups]

    def rows(self) -> list[dict[str, int]]:
        """The codes of each row, without those that are missing."""
        columns = {name: codes.tolist() for name, codes in self.codes.items()}
        return [
            {name: codes[at] for name, codes in columns.items() if codes[at] != MISSING}
            for at in range(len(self.counts))
        ]

    def natural(self, names: Sequence[str]) -> Names:
        """Those of the variables that were recorded and left to take their own values."""
        return tuple(name for name in names if name in self.codes and name not in self.randomised)

    def obscured(self, diagram: Diagram) -> set[str]:
        """The variables whose responses bear on this table but cannot be read off its rows."""
        trial = diagram.randomised(self.randomised)
        relevant = trial.ancestors(name for name in (*self.codes, *self.selected) if name in diagram.parents)
        unseen = {name for name in relevant if name not in self.codes or name in self.incomplete}
        children = {name for name in relevant if unseen.intersection(trial.parents[name])}
        return (unseen | children | trial.ancestors(self.selected)) - set(self.randomised)
