"""The last layer: linear in the features with a Gaussian prior, so it needs only their sums of products.

A weight belongs to a feature and a head. A head's loadings say how much it counts in each arm.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from ppl_cf.effects.priors import PRIORS

SHARED = 0


def head_loadings(arms: int) -> np.ndarray:
    """As (heads, arms): one head that all arms share, one for each arm, and for two arms their contrast."""
    shared = np.ones((1, arms))
    if arms == 1:
        return shared
    return np.vstack([shared, np.eye(arms), *([[-0.5, 0.5]] if arms == 2 else [])])


class Gram(NamedTuple):
    """Weighted sums over each arm's rows, of products of the features x and the target y."""

    xx: np.ndarray
    xy: np.ndarray
    x4: np.ndarray
    yy: np.ndarray
    rows: np.ndarray

    @classmethod
    def empty(cls, arms: int, features: int) -> "Gram":
        return cls(np.zeros((arms, features, features)), *np.zeros((2, arms, features)), *np.zeros((2, arms)))

    def add(
        self, arm: int, features: np.ndarray, target: np.ndarray, weight: np.ndarray, rows: float | None = None
    ) -> None:
        """Count in some rows of one arm, in place. `features` is (features, rows), and they count as `rows` rows."""
        root = np.sqrt(weight)
        features, target = features * root, target * root
        self.xx[arm] += features @ features.T
        self.xy[arm] += features @ target
        features *= features
        self.x4[arm] += np.einsum("ij,ij->i", features, features)
        self.yy[arm] += target @ target
        self.rows[arm] += len(target) if rows is None else rows

    def thinness(self, loadings: np.ndarray) -> np.ndarray:
        """A cost in nats, as (heads, features), for resting on few rows.

        Such a feature is more likely to fit outliers than a pattern, and extrapolates wildly.
        """
        rows = (loadings**2 @ self.xx.diagonal(0, 1, 2)) ** 2 / (loadings**4 @ self.x4 + 1e-300)
        return PRIORS.thin_feature_cost / np.maximum(rows, 1)

    def squared_error(self, weights: np.ndarray) -> np.ndarray:
        """Each arm's sum of squared residuals, for weights as (arms, features)."""
        fitted = (self.xx @ weights[..., None])[..., 0]
        return np.maximum(self.yy + ((fitted - 2 * self.xy) * weights).sum(1), 0)


class Columns(NamedTuple):
    """Some weights of the last layer: the feature, the head and the prior standard deviation of each."""

    feature: np.ndarray
    head: np.ndarray
    scale: np.ndarray

    @classmethod
    def join(cls, parts: "list[Columns]") -> "Columns":
        return cls(*(np.concatenate(field) for field in zip(*parts, strict=True)))


class Layer:
    """The exact Gaussian posterior of some weights, given each arm's noise variance."""

    def __init__(self, gram: Gram, loadings: np.ndarray, noise: np.ndarray, columns: Columns):
        self.gram, self.loadings, self.noise, self.columns = gram, loadings, noise, columns
        self.load = loadings[columns.head].T
        self.information = np.zeros((len(columns.feature),) * 2)
        for xx, load in zip(gram.xx, self.load / np.sqrt(noise)[:, None], strict=True):
            part = xx.take(columns.feature, 0).take(columns.feature, 1)
            part *= load
            part *= load[:, None]
            self.information += part
        self.shift = (gram.xy[:, columns.feature] * self.load / noise[:, None]).sum(0)
        self.rescale(columns.scale)

    def rescale(self, scale: np.ndarray) -> None:
        """Change the prior standard deviations, in place."""
        self.columns = self.columns._replace(scale=scale)
        precision = self.information.copy()
        precision.flat[:: len(scale) + 1] += scale**-2.0
        self.root = cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        self.mean = cho_solve((self.root, True), self.shift, check_finite=False)

    def cross(self, features: slice, arms: np.ndarray) -> np.ndarray:
        """Each weight's products with some features in some arms, as (arms, weights, features)."""
        products = self.gram.xx[arms[:, None], self.columns.feature, features]
        return products * (self.load[arms] / self.noise[arms, None])[..., None]

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the inverse root of the precision."""
        return solve_triangular(self.root, values, lower=True, check_finite=False)

    def deviations(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws from the posterior less its mean, as (weights, count)."""
        white = rng.standard_normal((len(self.mean), count))
        return solve_triangular(self.root, white, lower=True, trans="T", check_finite=False)

    def by_arm(self, values: np.ndarray) -> np.ndarray:
        """Add up the heads: from (weights, ...) to (arms, features, ...)."""
        total = np.zeros(self.gram.xy.shape + values.shape[1:])
        for arm, load in enumerate(self.load):
            np.add.at(total[arm], self.columns.feature, (values.T * load).T)
        return total

    def draw_noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Each arm's noise variance, as (arms, count), under a weak pull towards the pooled one."""
        rows, pull = self.gram.rows, PRIORS.pooled_noise_rows
        error = self.gram.squared_error(self.by_arm(self.mean + self.deviations(1, rng)[:, 0]))
        noise = (error + pull * error.sum() / rows.sum()) / rng.chisquare(rows + pull, (count, len(rows)))
        return np.maximum(noise.T, 1e-9 * rows.sum())  # keeps Cholesky factors sound

    def log_evidence(self) -> float:
        """The log likelihood with the weights integrated out, up to a constant."""
        misfit = (self.gram.yy / self.noise + self.gram.rows * np.log(self.noise)).sum() - self.shift @ self.mean
        return float(-misfit / 2 - np.log(self.root.diagonal() * self.columns.scale).sum())
