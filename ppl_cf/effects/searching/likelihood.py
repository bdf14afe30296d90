"""Each kind of outcome as a weighted least-squares problem around the present fit.

Only the mean and the variance are used, so the mean is fitted rightly whatever the shape of the noise. Far residuals
are capped, so that a few of them cannot pass for a subgroup; `fitting.correction` gives back what lies beyond the cap.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ppl_cf.effects.fitted.outcome import positive_mean

_CAP, _SKEWED_CAP = 3.0, 4.0  # in standard deviations
_LONGEST_STEP = 30.0  # in log odds
_LEAST_NOISE_SHARE = 0.05  # of the pooled noise: an arm of only zeros would otherwise seem to have none
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


class Working(NamedTuple):
    """Each row's target and weight."""

    target: np.ndarray
    weight: np.ndarray

    def log_likelihood(self, fit: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return -(self.weight * (self.target - fit) ** 2 / noise + np.log(noise)) / 2


class Likelihood:
    """A row's variance is its arm's `noise` over its own `precision`, times a function of its mean."""

    has_noise = True
    least_noise = 1e-6  # keeps Cholesky factors sound

    def start(self, y: np.ndarray) -> float:
        raise NotImplementedError

    def working(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> Working:
        raise NotImplementedError

    def log_likelihood(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Of each row, up to a constant: what `working` approximates."""
        raise NotImplementedError

    def capped(self, y: np.ndarray, mean: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """The residuals, no larger than their cap."""
        return y - mean

    def step(self, fit: np.ndarray, proposed: np.ndarray) -> np.ndarray:
        """Where to linearise next."""
        return proposed


def typical_distance(y: np.ndarray) -> float:
    """A distance from the median that is never capped.

    Where most outcomes are the same, as with spending, the others are the signal and nearly all must pass.
    """
    distance = np.abs(y - np.median(y))
    return float(np.quantile(distance[distance > 0], 0.5 + 0.47 * np.mean(distance == 0))) if distance.any() else 0.0


@dataclass
class Continuous(Likelihood):
    """No link, on an outcome of about unit spread."""

    typical: float

    def start(self, y: np.ndarray) -> float:
        return float(np.median(y))

    def capped(self, y: np.ndarray, mean: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        limit = np.maximum(_CAP * np.sqrt(noise / precision), self.typical)
        return np.clip(y - mean, -limit, limit)

    def working(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> Working:
        return Working(fit + self.capped(y, fit, noise, precision), precision)

    def log_likelihood(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        working = self.working(y, fit, noise, precision)
        beyond = np.log((np.abs(y - fit) + 1e-12) / (np.abs(working.target - fit) + 1e-12))
        return working.log_likelihood(fit, noise) - _CAP**2 * beyond


class Logistic(Likelihood):
    """By Laplace's approximation: each least-squares fit is one Newton step."""

    has_noise = False

    def start(self, y: np.ndarray) -> float:
        return float(logit((y.sum() + 0.5) / (len(y) + 1)))

    def working(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> Working:
        chance = expit(fit)
        # The floor shortens the step on a badly fitted row. It leaves the gradient, and so the mode, alone.
        weight = np.maximum(chance * (1 - chance), np.maximum(np.abs(y - chance) / _LONGEST_STEP, 1e-8))
        return Working(fit + (y - chance) / weight, weight)

    def log_likelihood(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        return y * fit - np.logaddexp(0, fit)


@dataclass
class Tweedie(Likelihood):
    """Quasi-likelihood for values from zero up, with a mean near 1 and a variance that grows as mean ** `power`.

    Fits are compared at a fixed `dispersion`, as nothing else says how likely one is.
    """

    link: str
    power: float
    dispersion: float
    typical: float

    @classmethod
    def of(cls, y: np.ndarray, link: str, power: float) -> "Tweedie":
        typical = typical_distance(y)
        ceiling = 2 * max(float(np.quantile(y, 0.99)), typical)
        return cls(link, power, float(np.minimum(y, ceiling).var()) + 1e-6, typical)

    @property
    def least_noise(self) -> float:  # type: ignore[override]
        return max(_LEAST_NOISE_SHARE * self.dispersion, 1e-6)

    def start(self, y: np.ndarray) -> float:
        return 0.0

    def capped(self, y: np.ndarray, mean: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        limit = np.maximum(_SKEWED_CAP * np.sqrt(self.dispersion / precision * mean**self.power), self.typical)
        return np.clip(y - mean, -limit, limit)

    def working(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> Working:
        mean, nudge = positive_mean(self.link, fit), 1e-4
        slope = np.maximum(positive_mean(self.link, fit + nudge) - mean, 1e-3 * nudge * mean) / nudge
        step = self.capped(y, mean, noise, precision) / slope
        return Working(fit + step, precision * slope**2 / mean**self.power)

    def log_likelihood(self, y: np.ndarray, fit: np.ndarray, noise: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """The integral of the capped residual over the variance, from a mean of 1, by quadrature in its logarithm."""
        log_mean, total = np.log(positive_mean(self.link, fit)), np.zeros(len(y))
        for node, weight in zip(_NODES, _NODE_WEIGHTS, strict=True):
            mean = np.exp(log_mean * (node + 1) / 2)
            total += weight / 2 * self.capped(y, mean, noise, precision) * mean ** (1 - self.power)
        return total * log_mean * precision / self.dispersion

    def step(self, fit: np.ndarray, proposed: np.ndarray) -> np.ndarray:
        """Go only as far up as the linearised mean does: the exponential of a long step would overshoot."""
        rise = np.maximum(proposed - fit, 0)
        return proposed - rise + np.log1p(rise) if self.link == "log" else np.maximum(proposed, fit - 0.5)
