"""A query's answer as a ratio of polynomials in the probabilities of responses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl_cf.bounds.responses import Response
from ppl_cf.data.rows import group


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A weighted sum of products. Each row of `factors` lists positions in a vector; -1 stands for one."""

    weights: np.ndarray
    factors: np.ndarray

    @classmethod
    def sum_of(cls, parts: Sequence[Polynomial]) -> Polynomial:
        width = max(part.degree for part in parts)
        padded = [np.pad(part.factors, ((0, 0), (width - part.degree, 0)), constant_values=-1) for part in parts]
        return cls(np.concatenate([part.weights for part in parts]), np.concatenate(padded)).collected()

    @property
    def degree(self) -> int:
        return self.factors.shape[1]

    def __call__(self, values: np.ndarray) -> float:
        return float(self.weights @ np.append(values, 1.0)[self.factors].prod(axis=1))

    def gradient(self, values: np.ndarray) -> np.ndarray:
        entries = np.append(values, 1.0)[self.factors]
        before, after = np.ones_like(entries), np.ones_like(entries)
        before[:, 1:] = entries[:, :-1].cumprod(axis=1)
        after[:, :-1] = entries[:, :0:-1].cumprod(axis=1)[:, ::-1]
        slopes = self.weights[:, None] * before * after
        return np.bincount(self.factors.ravel() + 1, slopes.ravel(), len(values) + 1)[1:]

    def used(self) -> np.ndarray:
        """The positions that it reads."""
        return np.unique(self.factors[self.factors >= 0])

    def multiple_of(self, other: Polynomial) -> float | None:
        """The constant that this is times another, if there is one. Both must be collected."""
        if np.array_equal(self.factors, other.factors):
            ratios = self.weights / other.weights
            if np.allclose(ratios, ratios[0], rtol=1e-10, atol=0):
                return float(ratios[0])
        return None

    def given(self, values: np.ndarray) -> Polynomial:
        """The polynomial in the positions that are NaN, with the others put in."""
        entries = np.append(values, 1.0)[self.factors]
        free = np.isnan(entries)
        weights = self.weights * np.where(free, 1.0, entries).prod(axis=1)
        return Polynomial(weights, np.where(free, self.factors, -1)).collected()

    def collected(self) -> Polynomial:
        """The same polynomial with like terms added up, and without zero terms or padding."""
        factors = np.sort(self.factors, axis=1)
        groups, examples = group((factors + 1).T, len(factors))
        weights = np.bincount(groups, self.weights, len(examples))
        kept = np.abs(weights) > 1e-13 * np.bincount(groups, np.abs(self.weights), len(examples))
        factors = factors[examples[kept]]
        return Polynomial(weights[kept], factors[:, (factors >= 0).any(axis=0)])


@dataclass(frozen=True, eq=False)
class Ratio:
    """A conditional mean. The polynomials read the probabilities of `responses`."""

    numerator: Polynomial
    denominator: Polynomial
    responses: list[Response]
    span: tuple[float, float]  # limits that hold whatever the data
