"""The terms that a predictor can be a sum of: lines, products, and smooth surfaces made of waves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ppl_cf.regression.inputs import Inputs

# By the number of directions: each length scale in standard deviations, and how many frequencies it takes.
_WAVES = {
    1: ((2.0, 4), (0.7, 8), (0.25, 18)),
    2: ((2.0, 12), (0.8, 28), (0.35, 56)),
    3: ((3.0, 24), (1.3, 48), (0.6, 72)),
}
_MOST_COLUMNS = 120  # of a product of two parents with many labels
_MOST_PAIRED, _MOST_IN_SURFACES = 12, 3  # how many of the strongest parents are tried in products, and in pairs' waves
_FAINT = 0.003  # a direction is dropped if the fit's squared slope along it is this share of the steepest


@dataclass(frozen=True, eq=False)
class Basis:
    """Features of the coordinates: products of a `left` and a `right` one, and then cosines of the held ones."""

    left: Tensor
    right: Tensor
    frequencies: Tensor  # by held coordinate and wave
    phases: Tensor

    def __len__(self) -> int:
        return len(self.left) + len(self.phases)

    def __call__(self, coordinates: Tensor) -> Tensor:
        return torch.cat([self.products(coordinates), self.waves(coordinates)], dim=-1)

    def products(self, coordinates: Tensor) -> Tensor:
        return coordinates[..., self.left] * coordinates[..., self.right]

    def waves(self, coordinates: Tensor) -> Tensor:
        return (coordinates[..., 1 : 1 + len(self.frequencies)] @ self.frequencies + self.phases).cos()


def joined(bases: Sequence[Basis]) -> tuple[Basis, list[np.ndarray]]:
    """One basis, and where each part's features stand in it. Each part has only products, or only waves."""
    whole = Basis(
        torch.cat([basis.left for basis in bases]),
        torch.cat([basis.right for basis in bases]),
        torch.cat([basis.frequencies for basis in bases], dim=1),
        torch.cat([basis.phases for basis in bases]),
    )
    places, next_place = [], {True: 0, False: len(whole.left)}
    for basis in bases:
        is_products = len(basis.left) > 0
        places.append(next_place[is_products] + np.arange(len(basis)))
        next_place[is_products] += len(basis)
    return whole, places


@dataclass(frozen=True, eq=False)
class Term:
    """Features whose weights are independent normals, with `amplitudes` times one shared scale."""

    basis: Basis
    amplitudes: np.ndarray
    parents: frozenset[int]


class Terms:
    """Makes the terms for some inputs."""

    def __init__(self, inputs: Inputs) -> None:
        self.size = len(inputs)
        self.parent = inputs.parent.numpy()
        self.is_tamed = inputs.softness.numpy() > 0
        self.varies = (inputs.lowest < inputs.highest).numpy()
        self.is_label = ~inputs.label.isnan().numpy()
        # A parent's plainest coordinates are its last: its log scale if it has one, or else all.
        self.is_even = self.varies & (self.is_tamed | ~np.isin(self.parent, self.parent[self.is_tamed]))

    def _products(self, pairs: Sequence[tuple[int, int]], amplitude: float = 1.0) -> Term:
        left, right = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
        basis = Basis(left, right, torch.zeros(self.size, 0).double(), torch.zeros(0).double())
        parents = frozenset(int(self.parent[(at - 1) % self.size]) for pair in pairs for at in pair if at)
        return Term(basis, np.full(len(pairs), amplitude), parents)

    def constant(self) -> Term:
        return self._products([(0, 0)])

    def lines(self, coordinates: np.ndarray, go_on: bool) -> Term:
        """A slope for each of some coordinates, which can go on beyond the margins."""
        return self._products([(0, 1 + at + self.size * go_on) for at in np.flatnonzero(coordinates)])

    def beyond(self) -> Term:
        """A change of slope beyond the margins, where there are no data to speak of it."""
        return self._products([(0, 1 + at + 2 * self.size) for at in np.flatnonzero(~self.is_tamed & ~self.is_label)])

    def smooth(self, directions: np.ndarray, most: int = 3) -> Iterator[Term]:
        """Gaussian processes along some directions (by coordinate and direction), from the smoothest on."""
        count = directions.shape[1]
        parents = frozenset(self.parent[directions.any(axis=1)].tolist())
        for length, size in _WAVES[min(count, 3)][:most]:
            points, amplitudes = _spectrum(count, size)
            frequencies = torch.from_numpy(np.tile(directions @ points.T / length, 2))
            phases = torch.tensor([0.0, np.pi / 2], dtype=torch.float64).repeat_interleave(size)
            nothing = torch.zeros(0, dtype=torch.long)
            yield Term(Basis(nothing, nothing, frequencies, phases), np.tile(amplitudes, 2), parents)

    def axes(self, parents: Sequence[int]) -> np.ndarray:
        return np.eye(self.size)[:, self.is_even & np.isin(self.parent, parents)]

    def of_one_parent(self, parent: int, is_curved: bool, go_on: bool) -> Iterator[Term]:
        own = self.varies & (self.parent == parent)
        if self.is_label[own].any():
            yield self.lines(own, go_on)
            return
        for at in np.flatnonzero(own):
            yield self.lines(np.arange(self.size) == at, go_on)
        if is_curved:
            yield from self.smooth(self.axes([parent]), most=3 if go_on else 2)

    def of_pairs(self, strongest: Sequence[int], is_curved: Sequence[bool]) -> Iterator[Term]:
        """Products and surfaces of the parents, which come strongest first."""
        for pair in combinations_with_replacement(strongest[:_MOST_PAIRED], 2):
            for scale in dict.fromkeys(tuple(mask) for mask in self._scales(pair)):
                first, second = (np.flatnonzero(scale & (self.parent == parent)) + 1 for parent in pair)
                if (pair[0] != pair[1] or is_curved[pair[0]]) and 0 < len(first) * len(second) <= _MOST_COLUMNS:
                    yield self._products([(left, right) for left in first for right in second])
        for pair in combinations([parent for parent in strongest if is_curved[parent]][:_MOST_IN_SURFACES], 2):
            yield from self.smooth(self.axes(pair))

    def _scales(self, parents: Sequence[int]) -> list[np.ndarray]:
        own = np.isin(self.parent, parents)
        return [own & self.varies & ~self.is_tamed, own & self.is_even]

    def along_slopes(self, slopes: np.ndarray, coordinates: np.ndarray) -> Iterator[Term]:
        """Waves along the directions in which a fit changes, given its slopes by row and coordinate."""
        strengths, directions = np.linalg.eigh(slopes.T @ slopes)
        if strengths[-1] <= 0:
            return
        kept = np.flatnonzero(strengths > _FAINT * strengths[-1])[::-1]
        directions = directions[:, kept] / np.maximum((coordinates @ directions[:, kept]).std(axis=0), 0.1)
        yield from self.smooth(directions[:, :1])
        if len(kept) > 1:
            yield from self.smooth(directions * (strengths[kept] / strengths[-1]) ** 0.25)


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
