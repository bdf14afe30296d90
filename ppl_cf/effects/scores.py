"""Doubly robust scores, and their means with intervals that respect weights and clusters."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.table import Units


class Scores(NamedTuple):
    """The parts of the scores of some rows, each as (arms, rows), in the outcome's own units.

    `representers` holds the inverse propensity where a row is in that arm, and 0 elsewhere.
    """

    means: np.ndarray
    representers: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, posterior: Posterior, units: Units, novelty: np.ndarray) -> "Scores":
        """A known propensity is used as it is, and a fitted one is kept from coming too near to 0."""
        means, overlap = posterior.means(units.x, novelty, posterior.each_arm), posterior.overlap
        if units.propensity is None:
            inverse = overlap.inverse_propensities(overlap.log_odds(units.x))
        else:
            inverse = 1 / units.propensity
        return cls(means, inverse * (units.arm == np.arange(len(means))[:, None]), units.y - means)

    @property
    def values(self) -> np.ndarray:
        """Unbiased for each row's mean outcome in each arm, if the means or the propensities are right."""
        return self.means + self.representers * self.residuals


class Estimate(NamedTuple):
    mean: float
    sd: float
    lower: float
    upper: float


def mean_score(values: np.ndarray, units: Units, prob: float) -> Estimate:
    """The weighted mean of a value for each row, with a confidence interval from its sandwich variance."""
    shares = units.weights() / units.weights().sum()
    mean = float(shares @ values)
    cluster = np.arange(len(values)) if units.cluster is None else units.cluster
    freedom = max(1 / (np.bincount(cluster, shares) ** 2).sum() - 1, 1)
    sd = float(np.sqrt((np.bincount(cluster, shares * (values - mean)) ** 2).sum() * (1 + 1 / freedom)))
    margin = float(stdtrit(freedom, (1 + prob) / 2)) * sd
    return Estimate(mean, sd, mean - margin, mean + margin)
