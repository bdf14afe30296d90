"""The prior as a proposal. A rare event can decide a mean, so a few of its draws favour what is rare."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ppl_cf.model.distributions import finite

# The share of draws, and by how much: one noise far out, as for a rare count; or all of them, as for a large sum.
_ONE_SHARE, _ONE_STRETCH = 0.08, 3.5
_ALL_SHARE, _ALL_STRETCH = 0.04, 3.0
_LARGEST_LOG = 600  # float64 holds e^709


@dataclass(frozen=True, eq=False)
class Cells:
    """The stretches of one noise that give a discrete site each of its values. Unknown ones may be anywhere."""

    probs: np.ndarray | None

    def draw_evenly(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        spare = rng.standard_normal(shape)
        if self.probs is None:
            return _ONE_STRETCH * spare
        values = rng.choice(np.flatnonzero(self.probs), shape)
        return finite.monotone_noise(*map(torch.tensor, (self.probs, values, spare))).numpy()

    def over_prior(self, noise: np.ndarray) -> np.ndarray:
        """The density of those draws over the prior's."""
        if self.probs is None:
            return np.exp((0.5 * (1 - _ONE_STRETCH**-2) * noise**2).clip(max=_LARGEST_LOG)) / _ONE_STRETCH
        return 1 / (np.count_nonzero(self.probs) * self.probs[self._edges.searchsorted(noise)].clip(min=1e-250))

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
            points[case[:, None], draw[:, None], self._axes] *= _ALL_STRETCH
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
        one = sum(cells.over_prior(points[..., axes]).sum(axis=-1) for cells, axes in self.stretched.items())
        noise, size = points[..., self._axes], len(self._axes)
        every = 0.5 * (1 - _ALL_STRETCH**-2) * np.einsum("...d,...d", noise, noise) - size * np.log(_ALL_STRETCH)
        usual = 1 - _ONE_SHARE - _ALL_SHARE
        return -np.log(usual + _ONE_SHARE * one / size + _ALL_SHARE * np.exp(every.clip(max=_LARGEST_LOG)))
