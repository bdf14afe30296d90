"""Who gets which treatment, and where an arm has no rows to learn from."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ppl_cf.effects.fitting import fit_propensity
from ppl_cf.effects.representation import Surface

_GRID = np.linspace(-15, 15, 301)
_BANDWIDTH = 0.6


@dataclass
class Overlap:
    """Each arm's propensity model (one serves two arms), and its count of rows near each score."""

    surfaces: list[Surface]
    counts: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, arm: np.ndarray, rng: np.random.Generator) -> "Overlap":
        arms = int(arm.max()) + 1
        overlap = cls([fit_propensity(x, arm == one, rng) for one in range(arms == 2, arms)], np.zeros(0))
        places = np.searchsorted(_GRID[:-1], overlap.log_odds(x))
        nearness = np.exp(-0.5 * ((_GRID - _GRID[:, None]) / _BANDWIDTH) ** 2)
        counts = [np.bincount(places[one, arm == one], minlength=len(_GRID)) for one in range(arms)]
        overlap.counts = np.array(counts) @ nearness
        return overlap

    def log_odds(self, x: np.ndarray) -> np.ndarray:
        """Of being in each arm, as (arms, rows)."""
        scores = np.array([surface.values(x) for surface in self.surfaces])
        return np.vstack([-scores, scores]) if len(scores) == 1 else scores

    def inputs(self, x: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        """The covariates and then the propensities, which stop shrinkage from turning into confounding."""
        return np.vstack([x, expit(log_odds[-len(self.surfaces) :]) - 1 / len(log_odds)], dtype=x.dtype)

    def emptiness(self, log_odds: np.ndarray) -> np.ndarray:
        """As (arms, rows): near 1 where the arm has no rows of like propensity, and near 0 where it has a few."""
        return np.exp(-np.array([np.interp(s, _GRID, count) for s, count in zip(log_odds, self.counts, strict=True)]))
