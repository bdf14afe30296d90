"""The rows that a search is fitted to, and how they depend on each other."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ppl_cf.effects.features.representation import CHUNK

# Features are chosen on at most so many rows, and cells. More would cost time and seldom change the choice.
SEARCH_ROWS, SEARCH_CELLS, _LEAST_SEARCH_ROWS = 40_000, 1_500_000, 3000


class Rows(NamedTuple):
    """Rows sorted by arm, and within it by cluster. `inputs` is (columns, rows): the covariates, then any extras.

    `weight` says how much of an independent row each counts for.
    """

    inputs: np.ndarray
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    cluster: np.ndarray | None = None

    @property
    def arms(self) -> int:
        return int(self.arm[-1]) + 1

    def take(self, rows: np.ndarray | slice) -> "Rows":
        cluster = None if self.cluster is None else self.cluster[rows]
        return Rows(self.inputs[:, rows], self.arm[rows], self.y[rows], self.weight[rows], cluster)

    def own(self, by_arm: np.ndarray) -> np.ndarray:
        """From (arms, ..., rows), each row's value in its own arm, as (rows, ...)."""
        return by_arm[self.arm, ..., np.arange(len(self.arm))]

    def cell_starts(self) -> np.ndarray:
        """The first row of each cell, which is the part of a cluster that lies in one arm."""
        if self.cluster is None:
            return np.arange(len(self.arm))
        return np.flatnonzero(np.diff(self.cluster, prepend=-1) | np.diff(self.arm, prepend=-1))

    def pieces(self) -> list[tuple[int, slice]]:
        """Short runs of whole cells, each within one arm."""
        starts = self.cell_starts()
        first = np.diff(starts // CHUNK, prepend=-1) | np.diff(self.arm[starts], prepend=-1)
        ends = [*starts[first > 0].tolist(), len(self.arm)]
        return [(int(self.arm[start]), slice(start, stop)) for start, stop in pairwise(ends)]

    def subsample(self, rng: np.random.Generator, most: int | None = None) -> "Rows":
        """The rows on which features are chosen. Small arms are kept whole."""
        rows, counts = self, np.bincount(self.arm)
        most = most or int(np.clip(SEARCH_CELLS // len(self.inputs), _LEAST_SEARCH_ROWS, SEARCH_ROWS))
        if len(self.y) > most:
            share = np.maximum(most / len(self.y), most / (2 * len(counts)) / counts)
            rows = self.take(np.flatnonzero(rng.random(len(self.y)) < share[self.arm]))
        return rows._replace(inputs=np.ascontiguousarray(rows.inputs, dtype=float))


def shared_variance(starts: np.ndarray, residual: np.ndarray, weight: np.ndarray, fitted: int) -> float:
    """The variance of a random intercept for each cell, by moments, with `weight` as each row's own precision.

    `fitted` counts the parameters that the cells' means have already given up.
    """
    totals = np.add.reduceat(weight, starts)
    squares = (np.add.reduceat(weight * residual, starts) / totals) ** 2 * len(starts) / max(len(starts) - fitted, 1)
    variance = 0.0
    for _ in range(3):
        variance = max(float(np.average(squares - 1 / totals, weights=(1 / totals + variance) ** -2)), 0.0)
    return variance


def decorrelated(values: np.ndarray, starts: np.ndarray, weight: np.ndarray, variance: float) -> np.ndarray:
    """Take from each row a share of its cell's mean, after which least squares allows for the random intercepts."""
    totals = np.add.reduceat(weight, starts)
    shares = (1 - (1 + variance * totals) ** -0.5) / totals
    means = np.add.reduceat(values * weight, starts, axis=-1) * shares
    return values - np.repeat(means, np.diff(starts, append=len(weight)), axis=-1)
