"""Lay out a batch of runs in which every site meets every setting of its parents."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Design:
    """Each run is a number with one digit per colour; a site takes the value that its colour's digit names."""

    colours: dict[str, int]
    radices: list[int]

    @property
    def runs(self) -> int:
        return math.prod(self.radices)

    def digits(self) -> dict[int, np.ndarray]:
        return dict(enumerate(np.indices(self.radices).reshape(len(self.radices), self.runs)))

    def table(self, results: np.ndarray, parents: Sequence[str], sizes: Sequence[int]) -> np.ndarray:
        """Cut a site's results down to one axis per parent."""
        axes = [self.colours[parent] for parent in parents]
        index: list[slice | int] = [0] * len(self.radices)
        for axis, size in zip(axes, sizes, strict=True):
            index[axis] = slice(size)
        table = results.reshape([*self.radices, *results.shape[1:]])[(*index, ...)]
        kept = sorted(axes)
        return table.transpose(*(kept.index(axis) for axis in axes), *range(len(axes), table.ndim)).copy()


def design(families: Iterable[Sequence[str]], sizes: Mapping[str, int]) -> Design:
    """Colour greedily, so that no two parents of one site share a digit."""
    rivals: dict[str, set[str]] = {}
    for family in families:
        for name in family:
            rivals.setdefault(name, set()).update(family)
    colours: dict[str, int] = {}
    radices: list[int] = []
    for name, others in rivals.items():
        taken, size = {colours.get(other) for other in others}, sizes[name]
        free = [colour for colour in range(len(radices)) if colour not in taken]
        if free:
            colour = min(free, key=lambda colour: (max(size / radices[colour], 1), radices[colour]))
            colours[name], radices[colour] = colour, max(radices[colour], size)
        else:
            colours[name] = len(radices)
            radices.append(size)
    return Design(colours, radices)
