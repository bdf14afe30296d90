"""Who gets which treatment, and where an arm has no rows to learn from."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ppl_cf.effects.features.representation import Surface

_GRID = np.linspace(-15, 15, 301)
_BANDWIDTH = 0.6  # in log odds: rows closer than this have like propensities
_LEAST_WEIGHT_LIMIT = 5.0


@dataclass
class Overlap:
    """Each arm's propensity model (one serves two arms), and its count of rows near each score."""

    surfaces: list[Surface]
    counts: np.ndarray

    @classmethod
    def of(cls, surfaces: list[Surface], x: np.ndarray, arm: np.ndarray) -> "Overlap":
        places = np.searchsorted(_GRID[:-1], cls(surfaces, np.zeros(0)).log_odds(x))
        nearness = np.exp(-0.5 * ((_GRID - _GRID[:, None]) / _BANDWIDTH) ** 2)
        counts = [np.bincount(place[arm == one], minlength=len(_GRID)) for one, place in enumerate(places)]
        return cls(surfaces, np.array(counts) @ nearness)

    def log_odds(self, x: np.ndarray) -> np.ndarray:
        """Of being in each arm, as (arms, rows)."""
        scores = np.concatenate([surface.values(x) for surface in self.surfaces])
        return np.vstack([-scores, scores]) if len(scores) == 1 else scores

    def inputs(self, x: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        """The covariates and then the propensities, which stop shrinkage from turning into confounding."""
        return np.vstack([x, expit(log_odds[-len(self.surfaces) :]) - 1 / len(log_odds)], dtype=x.dtype)

    def emptiness(self, log_odds: np.ndarray) -> np.ndarray:
        """As (arms, rows): near 1 where the arm has no rows of like propensity, and near 0 where it has a few."""
        return np.exp(-np.array([np.interp(s, _GRID, count) for s, count in zip(log_odds, self.counts, strict=True)]))

    def scarcity(self, log_odds: np.ndarray) -> np.ndarray:
        """As (arms, rows): how far the arm has no rows like this one, or too few for weighting to make up for."""
        return np.maximum(self.emptiness(log_odds), 1 - propensities(log_odds) * self.inverse_propensities(log_odds))

    def inverse_propensities(self, log_odds: np.ndarray) -> np.ndarray:
        """As (arms, rows). None is more than a limit times its arm's usual one, or a few rows would decide all.

        The limit grows with the root of the arm's rows (Ionides, 2008), so its bias vanishes on large tables.
        """
        rows = self.counts.sum(1, keepdims=True) * (_GRID[1] - _GRID[0]) / (_BANDWIDTH * np.sqrt(2 * np.pi))
        limit = np.maximum(np.sqrt(rows) / 2, _LEAST_WEIGHT_LIMIT)
        return 1 / np.maximum(propensities(log_odds), rows / rows.sum() / limit)


def propensities(log_odds: np.ndarray) -> np.ndarray:
    """The chance of each arm, as (arms, rows)."""
    chances = expit(log_odds)
    return chances / chances.sum(0)
