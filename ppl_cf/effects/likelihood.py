"""Each kind of outcome as a weighted least-squares problem around the present fit."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

_CUT = 3.0


class Working(NamedTuple):
    """Each row's target and weight, and what to add to their log likelihood to get the outcome's own."""

    target: np.ndarray
    weight: np.ndarray
    offset: float = 0.0


class Continuous:
    """Gaussian noise, with a variance for each arm, on an outcome of about unit spread.

    A residual is cut back to three standard deviations, or to a typical outcome's distance from the median
    if that is more, so that a few wild values cannot bend the surface. What is cut returns to its arm's mean.
    """

    has_noise = True

    def __init__(self, y: np.ndarray):
        distance = np.abs(y - np.median(y))
        # Where most outcomes are the same, as with spending, the others are the signal and must pass.
        self.typical = np.quantile(distance[distance > 0], 0.5 + 0.47 * np.mean(distance == 0))

    def start(self, y: np.ndarray) -> float:
        return float(np.median(y))

    def working(self, y: np.ndarray, fit: np.ndarray, variance: np.ndarray) -> Working:
        limit = np.maximum(_CUT * np.sqrt(variance), self.typical)
        beyond = np.log(np.maximum(np.abs(y - fit) / limit, 1)).sum()
        return Working(fit + np.clip(y - fit, -limit, limit), np.ones(len(y)), -(_CUT**2) * beyond)


class Binary:
    """A logistic link, by Laplace's approximation: each least-squares fit is one Newton step."""

    has_noise = False

    def start(self, y: np.ndarray) -> float:
        return float(logit((y.sum() + 0.5) / (len(y) + 1)))

    def working(self, y: np.ndarray, fit: np.ndarray, variance: np.ndarray) -> Working:
        chance = expit(fit)
        # The floor shortens the step on a badly fitted row. It leaves the gradient, and so the mode, alone.
        weight = np.maximum(chance * (1 - chance), np.maximum(np.abs(y - chance) / 30, 1e-8))
        step = (y - chance) / weight
        return Working(fit + step, weight, (y * fit - np.logaddexp(0, fit) + weight * step**2 / 2).sum())


class Spread:
    """A log link for the sizes of residuals, by quasi-likelihood."""

    has_noise = True

    def start(self, y: np.ndarray) -> float:
        return 0.0

    def working(self, y: np.ndarray, fit: np.ndarray, variance: np.ndarray) -> Working:
        return Working(fit + np.minimum(y * np.exp(-fit.clip(-3, 3)) - 1, 4), np.ones(len(y)))


Likelihood = Continuous | Binary | Spread
