"""The prior as a proposal. A rare event can decide a mean, so a few of its draws favour what is rare."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ppl_cf.model.distributions import finite

# The share of draws, and by how much: one noise far out, as for a rare count; or all of them, as for a large sum
# or for several failures at once.
_ONE_SHARE, _ONE_STRETCH = 0.08, 3.5
_ALL_SHARE, _ALL_STRETCH = 0.04, 3.0
_LARGEST_LOG = 600  # float64 holds e^709


@dataclass(frozen=True, eq=False)
class Cells:
    """The stretches of one noise that give a discrete site each of its values. Unknown ones may be anywhere."""

    probs: np.ndarray | None

    @cached_property
    def least(self) -> float:
        """The probability of the rarest value, or 0 if that is unknown."""
        return 0.0 if self.probs is None else float(self.probs[self.probs > 0].min())

    def draw_evenly(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.spread(rng.standard_normal(shape), rng, _ONE_STRETCH)

    def spread(self, spare: np.ndarray, rng: np.random.Generator, stretch: float) -> np.ndarray:
        """Turn draws of the prior into ones that give each value as often or, if those are unknown, reach further."""
        if self.probs is None:
            return stretch * spare
        values = rng.choice(np.flatnonzero(self.probs), spare.shape)
        return finite.monotone_noise(*map(torch.tensor, (self.probs, values, spare))).numpy()

    def log_over_prior(self, noise: np.ndarray, stretch: float = _ONE_STRETCH) -> np.ndarray:
        """The logarithm of the density of those draws over the prior's."""
        if self.probs is None:
            return 0.5 * (1 - stretch**-2) * noise**2 - np.log(stretch)
        return -np.log(np.count_nonzero(self.probs) * self.probs.clip(min=1e-250))[self._edges.searchsorted(noise)]

    @cached_property
    def _edges(self) -> np.ndarray:
        return finite.edges(torch.tensor(self.probs)).numpy()


ANYWHERE = Cells(None)


@dataclass(frozen=True)
class StretchedPrior:
    dimension: int
    stretched: dict[Cells, list[int]]  # the axes that may be stretched, by how

    @cached_property
    def _axes(self) -> np.ndarray:
        return np.array([axis for axes in self.stretched.values() for axis in axes], dtype=int)

    def draw(self, cases: int, count: int, rng: np.random.Generator) -> np.ndarray:
        points = rng.standard_normal((cases, count, self.dimension))
        if self.stretched:
            lots = rng.random((cases, count))
            case, draw = np.nonzero(lots > 1 - _ALL_SHARE)
            for cells, axes in self.stretched.items():
                place = case[:, None], draw[:, None], np.array(axes)
                points[place] = cells.spread(points[place], rng, _ALL_STRETCH)
            case, draw = np.nonzero(lots < _ONE_SHARE)
            axis = rng.choice(self._axes, len(case))
            for cells, axes in self.stretched.items():
                own = np.isin(axis, axes)
                points[case[own], draw[own], axis[own]] = cells.draw_evenly((own.sum(),), rng)
        return points

    def log_ratio(self, points: np.ndarray) -> np.ndarray:
        """The logarithm of the prior's density over the proposal's."""
        if not self.stretched:
            return np.zeros(points.shape[:-1])
        one, every = np.zeros((2, *points.shape[:-1]))
        for cells, axes in self.stretched.items():
            noise = points[..., axes]
            one += np.exp(cells.log_over_prior(noise).clip(max=_LARGEST_LOG)).sum(axis=-1)
            every += cells.log_over_prior(noise, _ALL_STRETCH).sum(axis=-1)
        usual, size = 1 - _ONE_SHARE - _ALL_SHARE, len(self._axes)
        return -np.log(usual + _ONE_SHARE * one / size + _ALL_SHARE * np.exp(every.clip(max=_LARGEST_LOG)))
