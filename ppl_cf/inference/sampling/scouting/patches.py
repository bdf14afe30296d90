"""Distributions that copy the posterior's shape around some points.

Around each point the posterior is sliced along orthogonal axes, at distances that double from a billionth of the
prior's spread. The product of the slices is a *patch*. It has any width, edge or tail that they have, and an
exact density.
"""

from dataclasses import dataclass

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace, log_prior

_FINEST, _WIDEST = -30, 3  # powers of two
_SIDE = 2.0 ** np.arange(_FINEST, _WIDEST + 1)
EDGES = np.concatenate([-_SIDE[::-1], [0], _SIDE])


@dataclass(frozen=True)
class Patches:
    """By case and patch."""

    centres: np.ndarray
    axes: np.ndarray
    log_heights: np.ndarray  # the density in each cell between the edges, by axis
    log_mass: np.ndarray  # of the posterior there, by the slices' widths and their highest point

    @classmethod
    def around(cls, space: NoiseSpace, centres: np.ndarray, axes: np.ndarray) -> "Patches":
        points = (centres[:, :, None, None] + EDGES[:, None] * axes[..., None, :]).reshape(
            space.cases, -1, space.dimension
        )
        log_likelihood, violation = space.likelihood(points)
        slices = np.where(violation > 0, -np.inf, log_likelihood + log_prior(points)).reshape(*centres.shape, -1)
        at_centre = slices[:, :, 0, len(_SIDE)]
        is_usable = np.isfinite(at_centre)
        slices = np.where(is_usable[..., None, None], slices, 0.0)
        cells = np.logaddexp(slices[..., 1:], slices[..., :-1]) - np.log(2)
        areas = np.logaddexp.reduce(cells + np.log(np.diff(EDGES)), axis=-1)
        peaks = slices.max(axis=-1)
        log_mass = peaks.max(axis=-1) + (areas - peaks).sum(axis=-1)
        return cls(centres, axes, cells - areas[..., None], np.where(is_usable, log_mass, -np.inf))

    def take(self, picks: np.ndarray) -> "Patches":
        """Some patches of each case."""
        own = np.arange(len(picks))[:, None], picks
        return Patches(self.centres[own], self.axes[own], self.log_heights[own], self.log_mass[own])

    @property
    def log_density_at_centre(self) -> np.ndarray:
        return self.log_heights[..., len(_SIDE)].sum(axis=-1)

    def log_density(self, patch: int, points: np.ndarray) -> np.ndarray:
        """Of one patch of each case, at points by case and draw."""
        offsets = (points - self.centres[:, patch, None]) @ self.axes[:, patch].mT
        doublings = (np.frexp(offsets)[1] - _FINEST).clip(min=0) * (offsets != 0)
        cells = np.where(offsets >= 0, len(_SIDE) + doublings, len(_SIDE) - 1 - doublings).clip(0, len(EDGES) - 2)
        heights = np.take_along_axis(self.log_heights[:, patch].mT, cells, axis=1)
        return np.where((doublings < len(_SIDE)).all(axis=-1), heights.sum(axis=-1), -np.inf)

    def draw(self, patch: int, cases: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A point from one patch for each of some cases."""
        below = np.exp(self.log_heights[:, patch] + np.log(np.diff(EDGES))).cumsum(axis=-1)
        # Every slice's distribution function, laid end to end, so that one search serves them all.
        lines = np.arange(below[..., 0].size).reshape(below.shape[:2])
        places = (
            (below / below[..., -1:] + lines[..., None])
            .ravel()
            .searchsorted(lines[cases] + rng.random(lines[cases].shape), "right")
        )
        cells = places % below.shape[-1]
        offsets = rng.uniform(EDGES[cells], EDGES[cells + 1])
        return self.centres[cases, patch] + np.einsum("ni,nij->nj", offsets, self.axes[cases, patch])
