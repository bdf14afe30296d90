"""A query's answer as a ratio of polynomials in the probabilities of responses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ppl_cf.bounds.responses import Response
from ppl_cf.data.rows import group


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A weighted sum of products. Each row of `factors` lists positions in a vector; -1 stands for one."""

    weights: np.ndarray
    factors: np.ndarray

    @classmethod
    def sum_of(cls, parts: Sequence[Polynomial]) -> Polynomial:
        return Polynomials(parts).terms.collected()

    @property
    def degree(self) -> int:
        return self.factors.shape[1]

    def __call__(self, values: np.ndarray) -> float:
        return float(self.weights @ np.append(values, 1.0)[self.factors].prod(axis=1))

    def gradient(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.factors.ravel() + 1, self.slopes(values).ravel(), len(values) + 1)[1:]

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The derivative of each term in each of its factors."""
        entries = np.append(values, 1.0)[self.factors]
        before, after = np.ones_like(entries), np.ones_like(entries)
        before[:, 1:] = entries[:, :-1].cumprod(axis=1)
        after[:, :-1] = entries[:, :0:-1].cumprod(axis=1)[:, ::-1]
        return self.weights[:, None] * before * after

    def times(self, factor: float) -> Polynomial:
        return Polynomial(factor * self.weights, self.factors)

    def moved(self, positions: np.ndarray) -> Polynomial:
        """The same polynomial for a vector that holds its entries at other positions."""
        return Polynomial(self.weights, np.append(positions, -1)[self.factors])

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


ONE = Polynomial(np.ones(1), np.zeros((1, 0), dtype=int))


class Polynomials:
    """Several polynomials, evaluated together."""

    def __init__(self, parts: Sequence[Polynomial]) -> None:
        self.count, self.degree = len(parts), max(part.degree for part in parts)
        self.owners = np.arange(len(parts)).repeat([len(part.weights) for part in parts])
        factors, start = np.full((len(self.owners), self.degree), -1), 0
        for part in parts:
            factors[start : start + len(part.weights), : part.degree] = part.factors
            start += len(part.weights)
        self.terms = Polynomial(np.concatenate([part.weights for part in parts]), factors)

    @property
    def are_linear(self) -> bool:
        """Whether each is a weighted sum of entries, with no constant."""
        return self.degree == 1 and bool((self.terms.factors >= 0).all())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        products = np.append(values, 1.0)[self.terms.factors].prod(axis=1)
        return np.bincount(self.owners, self.terms.weights * products, self.count)

    def gradient(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of their weighted sum."""
        return Polynomial(self.terms.weights * weights[self.owners], self.terms.factors).gradient(values)

    def jacobian(self, values: np.ndarray) -> sparse.csr_array:
        read = self.terms.factors >= 0
        places = self.owners[np.nonzero(read)[0]], self.terms.factors[read]
        return sparse.csr_array((self.terms.slopes(values)[read], places), shape=(self.count, len(values)))


@dataclass(frozen=True, eq=False)
class Ratio:
    """A conditional mean. The polynomials read the probabilities of `responses`."""

    numerator: Polynomial
    denominator: Polynomial
    responses: list[Response]
    span: tuple[float, float]  # limits that hold whatever the data

    def at(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and its gradient."""
        evidence = max(self.denominator(values), 1e-300)
        answer = self.numerator(values) / evidence
        return answer, (self.numerator.gradient(values) - answer * self.denominator.gradient(values)) / evidence

    def reading(self, responses: Sequence[Response]) -> tuple[Ratio, np.ndarray]:
        """The same ratio with more responses in its list, and their positions there."""
        positions = {response: at for at, response in enumerate(self.responses)}
        found = [positions.setdefault(response, len(positions)) for response in responses]
        return replace(self, responses=list(positions)), np.array(found, dtype=int)
