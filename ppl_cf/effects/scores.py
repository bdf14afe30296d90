"""Doubly robust scores, and their means with intervals that respect weights and clusters."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.table import TrainingRows


class Scores(NamedTuple):
    """The parts of the scores of some rows, each as (arms, rows), in the outcome's own units.

    `representers` holds the inverse propensity where a row is in that arm, and 0 elsewhere.
    """

    means: np.ndarray
    inverse_propensities: np.ndarray
    representers: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, posterior: Posterior, units: TrainingRows, novelty: np.ndarray) -> "Scores":
        """A known propensity is used as it is, and a fitted one is kept from coming too near to 0."""
        means, overlap = posterior.means(units.x, novelty, posterior.each_arm), posterior.overlap
        if units.propensity is None:
            inverse = overlap.inverse_propensities(overlap.log_odds(units.x))
        else:
            inverse = 1 / units.propensity
        return cls(means, inverse, inverse * (units.arm == np.arange(len(means))[:, None]), units.y - means)

    @property
    def values(self) -> np.ndarray:
        """Unbiased for each row's mean outcome in each arm, if the means or the propensities are right."""
        return self.means + self.representers * self.residuals


class AverageScore(NamedTuple):
    """A mean with its standard error and the limits of a confidence interval."""

    mean: float
    sd: float
    lower: float
    upper: float

    def __float__(self) -> float:
        return self.mean


def mean_score(values: np.ndarray, units: TrainingRows, prob: float) -> AverageScore:
    """The weighted mean of a value for each row, with a confidence interval from its sandwich variance."""
    shares, degrees = units.weights() / units.weights().sum(), freedom(units)
    mean = float(shares @ values)
    sd = float(np.sqrt((_by_cluster(shares * (values - mean), units) ** 2).sum() * (1 + 1 / degrees)))
    margin = float(stdtrit(degrees, (1 + prob) / 2)) * sd
    return AverageScore(mean, sd, mean - margin, mean + margin)


def freedom(units: TrainingRows) -> float:
    """The degrees of freedom of a mean: one less than the effective number of clusters, or of rows."""
    return max(units.weights().sum() ** 2 / (_by_cluster(units.weights(), units) ** 2).sum() - 1, 1)


def _by_cluster(values: np.ndarray, units: TrainingRows) -> np.ndarray:
    return values if units.cluster is None else np.bincount(units.cluster, values)
