"""Distributions that copy the posterior's shape around some points.

Through each point the posterior is sliced along orthogonal axes. Each slice is cut wherever a residual or a guard is 0,
and then wherever it is still too coarse. The product of the slices is a *patch*: it has every mode, edge and tail that
they have, and an exact density.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.inference.sampling.noise_space import NoiseSpace, log_prior
from ppl_cf.inference.sampling.scouting.sight import look
from ppl_cf.inference.solving.roots import Transect, cut_at_guards

RUNS_PER_SLICE = 500  # roughly
_REACH = 8.0  # of a slice, each way from its centre and from the prior's
_FIRST_POINTS = 36
_NEAR_PEAK = 2.0  # in log likelihood, beyond the 1 for each dimension that a draw of the posterior may lose
_BESIDE = 1e-8
_COARSE = 0.02  # a cell is split while this share of the slice's area is in doubt there
_CELLS_PER_ROUND, _MOST_ROUNDS = 8, 24
_SPLITS = np.array([0.1, 0.5, 0.9])  # a narrow peak lies at an end of its cell


class Slices(NamedTuple):
    """The posterior along some lines, by case, point and axis."""

    edges: np.ndarray  # of the cells, as distances from the point
    heights: np.ndarray  # the log density there
    log_shares: np.ndarray  # of each cell
    log_area: np.ndarray

    @classmethod
    @np.errstate(divide="ignore", invalid="ignore")
    def of(cls, space: NoiseSpace, centres: np.ndarray, axes: np.ndarray) -> "Slices":
        edges, heights = (np.moveaxis(each, 0, -1) for each in _slices(space, centres, axes))
        is_empty = ~np.isfinite(heights).any(axis=-1, keepdims=True)
        heights = np.where(is_empty, -0.5 * edges**2, heights)
        cells = np.logaddexp(heights[..., 1:], heights[..., :-1]) + np.log(np.diff(edges) / 2)
        areas = np.logaddexp.reduce(cells, axis=-1)
        return cls(edges, heights, cells - areas[..., None], areas)

    def draw_one(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A distance along each line, and its log density."""
        cells = (self.log_shares + rng.gumbel(size=self.log_shares.shape)).argmax(axis=-1)[..., None]
        low, high = (np.take_along_axis(self.edges, cells + side, -1)[..., 0] for side in (0, 1))
        return rng.uniform(low, high), np.take_along_axis(self.log_shares, cells, -1)[..., 0] - np.log(high - low)


@dataclass(frozen=True)
class Patches:
    """By case and patch."""

    centres: np.ndarray
    axes: np.ndarray
    edges: np.ndarray  # of the cells along each axis, as distances from the centre
    log_shares: np.ndarray  # of each cell
    peaks: np.ndarray  # the best point found
    log_likelihood: np.ndarray  # there
    log_mass: np.ndarray  # of the posterior, by that point's density and the slices' widths
    is_centred: np.ndarray  # whether its centre fits about as well; if not, its shape and mass may be far off

    @classmethod
    @np.errstate(divide="ignore", invalid="ignore")
    def around(cls, space: NoiseSpace, centres: np.ndarray, axes: np.ndarray) -> "Patches":
        edges, heights, log_shares, areas = Slices.of(space, centres, axes)

        # The slices' own peaks together are best where the axes do not interact, and one of them alone elsewhere.
        moves = np.take_along_axis(edges, heights.argmax(axis=-1)[..., None], axis=-1) * axes
        tries = centres[:, :, None] + np.concatenate(
            [0 * moves[:, :, :1], moves, moves.sum(axis=2, keepdims=True)], axis=2
        )
        density = _log_density(space, tries.reshape(space.cases, -1, space.dimension)).reshape(tries.shape[:3])
        peaks = np.take_along_axis(tries, density.argmax(axis=2)[..., None, None], axis=2)[:, :, 0]
        log_mass = density.max(axis=2) + (areas - heights.max(axis=-1)).sum(axis=-1)
        at_peaks = density.max(axis=2) - log_prior(peaks)
        is_centred = density[:, :, 0] - log_prior(centres) > at_peaks - space.dimension - _NEAR_PEAK
        return cls(centres, axes, edges, log_shares, peaks, at_peaks, log_mass, is_centred)

    def take(self, picks: np.ndarray) -> "Patches":
        """Some patches of each case."""
        return Patches(*(array[np.arange(len(picks))[:, None], picks] for array in vars(self).values()))

    def log_density(self, patch: int, points: np.ndarray) -> np.ndarray:
        """Of one patch of each case, at points by case and draw."""
        edges, offsets = self.edges[:, patch], self.axes[:, patch] @ (points - self.centres[:, patch, None]).mT
        with np.errstate(divide="ignore", invalid="ignore"):
            heights = np.nan_to_num(self.log_shares[:, patch] - np.log(np.diff(edges)), nan=-np.inf, neginf=-np.inf)
        heights = np.pad(heights, [(0, 0), (0, 0), (1, 1)], constant_values=-np.inf)
        return np.take_along_axis(heights, _places(edges, offsets), axis=-1).sum(axis=1)

    def draw(self, patch: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points from one patch of each case."""
        edges, below = self.edges[:, patch], np.exp(self.log_shares[:, patch]).cumsum(axis=-1)
        cells = _places(below, below[..., -1:] * rng.random((*below.shape[:2], count)))
        offsets = rng.uniform(np.take_along_axis(edges, cells, -1), np.take_along_axis(edges, cells + 1, -1))
        return self.centres[:, patch, None] + offsets.mT @ self.axes[:, patch]


def _places(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    return torch.searchsorted(
        *(torch.from_numpy(np.ascontiguousarray(each)) for each in (edges, values)), right=True
    ).numpy()


def _log_density(space: NoiseSpace, points: np.ndarray) -> np.ndarray:
    log_likelihood, violation = space.likelihood(points)
    return np.where(violation > 0, -np.inf, log_likelihood + log_prior(points))


def _slices(space: NoiseSpace, centres: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted distances along each axis, and the log density there, by point, case, patch and axis."""
    lines = axes.shape[:3]

    def placed(distances: np.ndarray) -> np.ndarray:
        return (centres[:, None, :, None] + distances.swapaxes(0, 1)[..., None] * axes[:, None]).reshape(
            space.cases, -1, space.dimension
        )

    def by_point(array: np.ndarray) -> np.ndarray:
        return array.reshape(
            space.cases, array.shape[1] // math.prod(lines[1:]), *lines[1:], *array.shape[2:]
        ).swapaxes(0, 1)

    def curve(distances: np.ndarray) -> Transect:
        sight = look(space, points := placed(distances))
        zeros = np.concatenate([sight.residuals, sight.guards[..., :-1]], axis=-1)
        return Transect(by_point(sight.log_likelihood + log_prior(points)), by_point(zeros), np.zeros(0))

    origin = -(axes @ centres[..., None])[..., 0]
    low, high = np.minimum(origin, 0) - _REACH, np.maximum(origin, 0) + _REACH
    edges = np.sort(np.concatenate([np.linspace(low, high, _FIRST_POINTS), np.zeros((1, *lines))]), axis=0)
    edges, heights = cut_at_guards(curve, edges, curve(edges), _BESIDE)
    edges, heights = np.where(np.isnan(edges), high, edges), np.where(np.isnan(heights), -np.inf, heights)
    for _ in range(_MOST_ROUNDS):
        density, widths = np.nan_to_num(np.exp(heights - heights.max(axis=0))), np.diff(edges, axis=0)
        doubt = np.abs(np.diff(density, axis=0)) * widths * (widths > 4 * _BESIDE)
        is_coarse = doubt > _COARSE * ((density[1:] + density[:-1]) * widths).sum(axis=0)
        if not is_coarse.any():
            break
        count = min(is_coarse.sum(axis=0).max(), _CELLS_PER_ROUND)
        worst = np.argpartition(doubt, -count, axis=0)[-count:]
        new = np.take_along_axis(edges, worst, 0) + np.multiply.outer(_SPLITS, np.take_along_axis(widths, worst, 0))
        new = new.reshape(-1, *lines)
        edges, heights = (
            np.concatenate([edges, new]),
            np.concatenate([heights, by_point(_log_density(space, placed(new)))]),
        )
        order = edges.argsort(axis=0, kind="stable")
        edges, heights = np.take_along_axis(edges, order, 0), np.take_along_axis(heights, order, 0)
    return edges, heights
