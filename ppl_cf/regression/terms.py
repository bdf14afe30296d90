"""The terms that a predictor can be a sum of: lines, products, and smooth curves and surfaces."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.special import ndtri

from ppl_cf.regression.bases import Basis, Products, Waves
from ppl_cf.regression.inputs import Inputs

# By the number of directions: each length scale in standard deviations, and how many frequencies it takes.
_WAVES = {
    1: ((2.0, 4), (0.7, 8), (0.25, 18)),
    2: ((2.0, 12), (0.8, 28), (0.35, 56)),
    3: ((3.0, 20), (1.3, 40), (0.6, 64)),
}
_MOST_COLUMNS = 120  # of a product of two parents with many labels
_FAINT = 0.003  # a direction is dropped if the fit's squared slope along it is this share of the steepest


@dataclass(frozen=True, eq=False)
class BasisTerm:
    """Features whose weights are independent normals with one variance."""

    basis: Basis
    parents: frozenset[int]


class Terms:
    """Makes the terms for some inputs. Its masks are by coordinate."""

    def __init__(self, inputs: Inputs) -> None:
        self.size = len(inputs)
        self.parent = inputs.parent.numpy()
        self.is_label = ~inputs.label.isnan().numpy()
        self.is_tamed = inputs.softness.numpy() > 0
        self.varies = (inputs.lowest < inputs.highest).numpy()
        self.is_plain = self.varies & ~self.is_tamed
        # Each parent on the scale where its values are spread most evenly: its log scale, if it has one.
        self.is_even = self.varies & (self.is_tamed | ~np.isin(self.parent, self.parent[self.is_tamed]))

    def of(self, parents: Collection[int], mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask & np.isin(self.parent, list(parents)))

    def products(self, pairs: Sequence[tuple[int, int]]) -> BasisTerm:
        """For pairs of places in what `Inputs` returns."""
        left, right = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
        parents = frozenset(int(self.parent[(at - 1) % self.size]) for pair in pairs for at in pair if at)
        return BasisTerm(Products(left, right), parents)

    def constant(self) -> BasisTerm:
        return self.products([(0, 0)])

    def lines(self, coordinates: Sequence[int] | np.ndarray, go_on: bool = False) -> BasisTerm:
        """A slope for each of some coordinates, which can go on beyond the margins."""
        return self.products([(0, 1 + at + self.size * go_on) for at in coordinates])

    def beyond(self) -> BasisTerm:
        """A change of slope beyond the margins, where there are no data to speak of it."""
        return self.products(
            [(0, 1 + int(at) + 2 * self.size) for at in np.flatnonzero(~self.is_tamed & ~self.is_label)]
        )

    def interactions(self, first: int, second: int) -> Iterator[BasisTerm]:
        """The product of two parents, as they are and on their even scales."""
        scales = ((self.of([first], mask), self.of([second], mask)) for mask in (self.is_plain, self.is_even))
        for pairs in dict.fromkeys(tuple((a + 1, b + 1) for a in left for b in right) for left, right in scales):
            if len(pairs) <= _MOST_COLUMNS:
                yield self.products(pairs)

    def smooth(self, directions: np.ndarray) -> list[BasisTerm]:
        """Gaussian processes along some directions (by coordinate and direction), from the smoothest on."""
        count, parents = directions.shape[1], frozenset(self.parent[directions.any(axis=1)].tolist())
        terms = []
        for length, size in _WAVES[min(count, 3)]:
            points, amplitudes = _spectrum(count, size)
            frequencies = np.vstack([np.repeat([0, np.pi / 2], size), np.tile(directions @ points.T / length, 2)])
            terms.append(
                BasisTerm(Waves(torch.from_numpy(frequencies), torch.from_numpy(np.tile(amplitudes, 2))), parents)
            )
        return terms

    def smooth_in(self, parents: Collection[int]) -> list[BasisTerm]:
        return self.smooth(np.eye(self.size)[:, self.of(parents, self.is_even)])

    def along_slopes(self, slopes: np.ndarray, held: np.ndarray) -> list[list[BasisTerm]]:
        """Smooth terms in the direction where a fit changes most, and in all where it does; given by row."""
        strengths, directions = np.linalg.eigh(slopes.T @ slopes)
        if strengths[-1] <= 0:
            return []
        kept = np.flatnonzero(strengths > _FAINT * strengths[-1])[::-1]
        directions = directions[:, kept] / np.maximum((held @ directions[:, kept]).std(axis=0), 0.1)
        weighted = directions * (strengths[kept] / strengths[-1]) ** 0.25
        return [self.smooth(each) for each in (directions[:, :1], weighted)[: len(kept)]]


@cache
def _spectrum(directions: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spread frequencies of the squared-exponential kernel, with their amplitudes.

    They come from a wider normal than its spectrum, so that data with little noise find high frequencies too.
    """
    steps = np.arange(size)[:, None] + 0.5
    ratio = 2.0
    for _ in range(30):  # the generalised golden ratio, whose powers make an even lattice in any dimension
        ratio = (1 + ratio) ** (1 / max(directions, 2))
    lattice = np.hstack([0.5 + 0.5 * steps / size, (0.5 + (steps + 0.5) / ratio ** np.arange(1, directions)) % 1])
    width = 1 + 0.8 / np.sqrt(directions)
    points = width * ndtri(lattice.clip(0.2 / size, 1 - 0.2 / size))
    weights = np.exp(-0.5 * (1 - width**-2) * (points**2).sum(axis=1))
    return points, np.sqrt(weights / weights.sum())
