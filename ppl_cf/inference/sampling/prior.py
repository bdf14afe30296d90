"""The prior as a proposal. A rare event can decide a mean, so a few of its draws are stretched into the tails."""

from dataclasses import dataclass

import numpy as np

# The share of draws, and by how much: one noise far out, as for a rare count; or all of them, as for a large sum.
_ONE_SHARE, _ONE_STRETCH = 0.08, 3.5
_ALL_SHARE, _ALL_STRETCH = 0.03, 2.5


@dataclass(frozen=True)
class StretchedPrior:
    dimension: int
    axes: np.ndarray  # those that may be stretched

    def draw(self, cases: int, count: int, rng: np.random.Generator) -> np.ndarray:
        points = rng.standard_normal((cases, count, self.dimension))
        if len(self.axes):
            lots = rng.random((cases, count))
            case, draw = np.nonzero(lots < _ONE_SHARE)
            points[case, draw, rng.choice(self.axes, len(case))] *= _ONE_STRETCH
            case, draw = np.nonzero(lots > 1 - _ALL_SHARE)
            points[case[:, None], draw[:, None], self.axes] *= _ALL_STRETCH
        return points

    def log_ratio(self, points: np.ndarray) -> np.ndarray:
        """The logarithm of the prior's density over the proposal's."""
        if not len(self.axes):
            return np.zeros(points.shape[:-1])
        halves = 0.5 * (points if len(self.axes) == self.dimension else points[..., self.axes]) ** 2
        one = np.exp((halves * (1 - _ONE_STRETCH**-2)).clip(max=600)).mean(axis=-1) / _ONE_STRETCH
        every = np.exp(
            (halves.sum(axis=-1) * (1 - _ALL_STRETCH**-2) - len(self.axes) * np.log(_ALL_STRETCH)).clip(max=600)
        )
        return -np.log(1 - _ONE_SHARE - _ALL_SHARE + _ONE_SHARE * one + _ALL_SHARE * every)
