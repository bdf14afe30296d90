"""Tian and Pearl's identification of c-factors, for districts with several hidden causes.

The linear programme merges a district's hidden causes into one, and so misses effects that are identified
only because they are apart, as in the napkin graph. This recovers them from the district's own table.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ppl_cf.bounds.polynomial import Ratio
from ppl_cf.bounds.responses import names_in, response_of
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.study.samples import Sample

MAX_TABLE = 2048


@dataclass(frozen=True, eq=False)
class CFactor:
    """The probabilities of some responses of one set of variables, from the table of their district."""

    diagram: Diagram
    steps: list[Names]  # the district, then by turns an ancestral part and a district of that
    axes: Names
    counts: np.ndarray
    table: np.ndarray  # positions of responses, with the axes above
    targets: np.ndarray  # positions of responses
    places: np.ndarray  # each target's codes on the axes

    def __call__(self, tables: np.ndarray) -> np.ndarray:
        """The targets for a batch of flat tables. NaN where the formula needs an entry that is unknown."""
        kernel = tables.reshape(-1, *self.table.shape)
        with np.errstate(all="ignore"):
            for at, (names, kept) in enumerate(zip(self.steps, self.steps[1:], strict=False)):
                if at % 2 == 0:
                    kernel = self._sum(kernel, [name for name in names if name not in kept])
                else:
                    kernel = self._district(kernel, names, kept)
            # In the population the result is the same at all values of the other variables. Pool them.
            family = self.diagram.family(self.steps[-1])
            others = [name for name in self.axes if name not in family]
            summed = [name for name, size in zip(self.axes, kernel.shape[1:], strict=True) if size == 1]
            weights = (self._sum(self.counts[None], {*summed, *self.steps[-1]}) + 1e-9) * np.isfinite(kernel)
            pooled = self._sum(np.where(weights > 0, kernel, 0) * weights, others) / self._sum(weights, others)
        return np.broadcast_to(pooled, (len(pooled), *self.table.shape))[:, *self.places.T]

    def _sum(self, kernel: np.ndarray, names: Sequence[str] | set[str]) -> np.ndarray:
        return kernel.sum(axis=tuple(1 + self.axes.index(name) for name in names), keepdims=True)

    def _district(self, kernel: np.ndarray, names: Names, district: Names) -> np.ndarray:
        result, impossible = np.ones(()), np.zeros((), dtype=bool)
        for at, name in enumerate(names):
            if name in district:
                conditional = self._sum(kernel, names[at + 1 :]) / self._sum(kernel, names[at:])
                result, impossible = result * conditional, impossible | (conditional == 0)
        return np.where(impossible, 0.0, result)


def formulas_for(
    ratio: Ratio, diagram: Diagram, samples: Sequence[Sample], sizes: Mapping[str, int], unseen: Names
) -> tuple[Ratio, list[CFactor]]:
    """Formulas for what the merged districts hide, and the ratio with all the responses in them."""
    positions = {response: at for at, response in enumerate(ratio.responses)}

    def table_of(names: Names) -> tuple[list[dict[str, int]], np.ndarray]:
        family = diagram.family(names)
        rows = [dict(zip(family, row, strict=True)) for row in product(*(range(sizes[name]) for name in family))]
        return rows, np.array([positions.setdefault(response_of(diagram, names, row), len(positions)) for row in rows])

    formulas = []
    for members in dict.fromkeys(map(names_in, ratio.responses)):
        names = diagram.ordered(members)
        if names[0] in unseen or diagram.has_one_cause(diagram.district(names[0])):
            continue
        for sample in samples:
            district = sample.natural(diagram.district(names[0]))
            axes = diagram.family(district)
            shape = [sizes[name] for name in axes]
            if math.prod(shape) > MAX_TABLE or not set(names) <= set(district):
                continue
            if (steps := diagram.identifying_steps(names, district))[-1] != names:
                continue
            counts = np.zeros(shape)
            np.add.at(counts, tuple(sample.codes[name] for name in axes), sample.counts)
            rows, targets = table_of(names)
            places = np.array([[row.get(name, 0) for name in axes] for row in rows])
            table = table_of(district)[1].reshape(shape)
            formulas.append(CFactor(diagram, steps, axes, counts, table, targets, places))
            break
    return replace(ratio, responses=list(positions)), formulas
