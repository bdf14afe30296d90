"""Phi(x): every feature of a fitted model, and the posterior draws of the weights on them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch

from ppl_cf.effects import smooth, terms
from ppl_cf.effects.terms import Product

WAVES = 18
CHUNK = 2048
BUMPS = np.linspace(-2.2, 2.2, 5)
SLOPE_GRID = np.linspace(-10, 10, 801)


@dataclass
class Kernel:
    """Features whose inner products approximate a Gaussian process on some of the covariates."""

    columns: np.ndarray
    relevance: np.ndarray
    centres: np.ndarray
    whitener: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        arrays = self.centres, x[self.columns], self.relevance
        return self.whitener @ smooth.kernel(*map(torch.tensor, arrays)).numpy()

    def __len__(self) -> int:
        return len(self.whitener)


@dataclass
class Additive:
    """A row of bumps along each of some covariates: with Gaussian weights, a sum of one-dimensional processes."""

    columns: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        bumps = np.exp(-((x[self.columns, None].clip(-3, 3) - BUMPS[:, None]) ** 2) / 1.4)
        return bumps.reshape(len(self), x.shape[1])

    def __len__(self) -> int:
        return len(self.columns) * len(BUMPS)


@dataclass
class Curve:
    """A line, a bend and waves along one direction, which is held within `limits`.

    The direction is itself uncertain. To first order a change in its entry j adds slope(z) x_j, so those
    products, its `tilts`, are features too. `slopes` tabulates each arm's slope, and `tilted` lists the j.
    """

    direction: np.ndarray
    rate: float
    limits: np.ndarray
    tilted: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    slopes: np.ndarray = field(default_factory=lambda: np.zeros((0, len(SLOPE_GRID))))

    def project(self, x: np.ndarray) -> np.ndarray:
        return np.clip(self.direction @ x, *self.limits)

    def basis(self, z: np.ndarray) -> np.ndarray:
        """The line, the bend, the bend's change with its rate, and the waves."""
        line = torch.tensor(z)[None]
        bend, faster, slower = smooth.bends(line, self.rate + line.new_tensor([0, 0.1, -0.1]))
        return torch.vstack([line, bend, faster - slower, smooth.waves(line, WAVES)[0]]).numpy()

    def tilts(self, x: np.ndarray, arm: int) -> np.ndarray:
        return np.interp(self.project(x), SLOPE_GRID, self.slopes[arm]) * x[self.tilted]


@dataclass
class Representation:
    """The features, in order: tilts, a constant, `extra` inputs, linear ones, curves, kernels and products.

    Inputs are (columns, rows): the covariates, then `extra` rows that only pass through.
    """

    linear: np.ndarray
    extra: int = 0
    curves: list[Curve] = field(default_factory=list)
    kernels: list[Kernel | Additive] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)

    @property
    def tilt_count(self) -> int:
        return sum(len(curve.tilted) for curve in self.curves)

    @property
    def tilted_entries(self) -> np.ndarray:
        """The present value of each direction's entry that has a tilt."""
        return np.concatenate([np.zeros(0), *(curve.direction[curve.tilted] for curve in self.curves)])

    def only(self, used: np.ndarray) -> tuple["Representation", np.ndarray]:
        """Drop the parts that have no feature in the mask `used`, and say which features are left."""
        tilts = [len(curve.tilted) for curve in self.curves]
        sizes = [*tilts, 1 + self.extra, len(self.linear), *[3 + WAVES] * len(self.curves)]
        sizes += [len(kernel) for kernel in self.kernels]
        *parts, products = np.split(used, np.cumsum(sizes))
        needed = iter([bool(part.any()) for part in parts])
        tilted, _, linear = [next(needed) for _ in tilts], next(needed), next(needed)
        curves = [next(needed) or moves for moves in tilted]
        kernels = list(needed)
        rest = Representation(
            self.linear if linear else self.linear[:0],
            self.extra,
            list(compress(self.curves, curves)),
            list(compress(self.kernels, kernels)),
            list(compress(self.products, products)),
        )
        return rest, np.append(np.repeat([*curves, True, linear, *curves, *kernels], sizes), products)

    def common(self, inputs: np.ndarray) -> np.ndarray:
        """The features that are the same in every arm: all but the tilts."""
        x, extra = np.split(inputs, [len(inputs) - self.extra])
        parts = [np.ones((1, x.shape[1])), extra, self.linear @ x]
        parts += [curve.basis(curve.project(x)) for curve in self.curves]
        return np.concatenate([*parts, *(kernel(x) for kernel in self.kernels), terms.evaluate(self.products, x)])

    def tilts(self, inputs: np.ndarray, arm: int) -> np.ndarray:
        x = inputs[: len(inputs) - self.extra]
        return np.concatenate([x[:0], *(curve.tilts(x, arm) for curve in self.curves if len(curve.tilted))])

    def __call__(self, inputs: np.ndarray, arm: int) -> np.ndarray:
        common = self.common(inputs)
        return np.concatenate([self.tilts(inputs, arm), common]) if self.tilt_count else common


@dataclass
class Surface:
    """A representation and draws of its weights, as (arms, features, draws): the outcome before its link."""

    representation: Representation
    weights: np.ndarray

    def __call__(self, inputs: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """Draws of weighted sums of the arms, as (mixtures, rows, draws). `mixtures` is (mixtures, arms)."""
        count = self.representation.tilt_count
        mixed = np.tensordot(mixtures, self.weights, 1)
        # What two arms share cancels in their difference, and need not be computed.
        phi, kept = self.representation.only(np.append(np.ones(count, dtype=bool), mixed[:, count:].any((0, 2))))
        values = phi.common(inputs).T @ mixed[:, kept][:, count:]
        for arm in np.flatnonzero(mixtures.any(0)).tolist() if count else []:
            moved = phi.tilts(inputs, arm).T @ self.weights[arm, :count]
            for place in np.flatnonzero(mixtures[:, arm]):
                values[place] += mixtures[place, arm] * moved
        return values

    def pruned(self) -> "Surface":
        """The same function, without the parts that have no weight."""
        phi, kept = self.representation.only(np.abs(self.weights).max((0, 2)) > 0)
        return Surface(phi, self.weights[:, kept])

    def values(self, x: np.ndarray) -> np.ndarray:
        """For a surface with one arm and one draw, its value at each row."""
        return np.concatenate(
            [x[0, :0], *(self(x[:, rows].astype(float), np.eye(1))[0, :, 0] for rows in chunks(0, x.shape[1]))]
        )


@dataclass
class Ensemble:
    """Surfaces from different stretches of the search. Their draws together make the posterior."""

    surfaces: list[Surface]

    def __call__(self, inputs: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """Draws as (mixtures, rows, draws)."""
        return np.concatenate([surface(inputs, mixtures) for surface in self.surfaces], axis=2)

    def mean(self, inputs: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """The mean of those draws, at a fraction of their cost."""
        means = [
            Surface(s.representation, s.weights.mean(2, keepdims=True))(inputs, mixtures)[..., 0] for s in self.surfaces
        ]
        return np.average(means, axis=0, weights=[surface.weights.shape[2] for surface in self.surfaces])


def chunks(start: int, stop: int) -> Iterator[slice]:
    """Slices small enough for their features to stay in cache."""
    return (slice(first, min(first + CHUNK, stop)) for first in range(start, stop, CHUNK))
