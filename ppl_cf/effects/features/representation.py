"""Phi(x): every feature of a fitted model, and the posterior draws of the weights on them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from scipy.linalg import lapack, solve_triangular
from scipy.special import ndtr

from ppl_cf.effects.features import smooth, terms
from ppl_cf.effects.features.terms import Product

WAVES = 18
CHUNK = 2048
BUMPS = np.linspace(-2.2, 2.2, 5)
SLOPE_GRID = np.linspace(-10, 10, 801)
_CURVE_MARGIN, MAX_PROJECTION = 0.7, 8.0  # how far a curve goes on past the last row, and at most
_LEAST_CANDIDATES = 500  # for a kernel's centres
_ROWS_A_QUANTILE = 5  # made-up points take their values from means of at least so many rows


@dataclass
class Kernel:
    """Features whose inner products approximate a Gaussian process on some of the covariates.

    `covariance`, between arms, is that of the process, once a search has settled it.
    """

    columns: np.ndarray
    relevance: np.ndarray
    centres: np.ndarray
    whitener: np.ndarray
    centres_are_rows: bool = False
    covariance: np.ndarray | None = None

    @classmethod
    def spanning(cls, x: np.ndarray, relevance: np.ndarray, most: int, rng: np.random.Generator) -> "Kernel":
        """Choose centres that span the rows in this metric, by a pivoted Cholesky factor."""
        columns = np.flatnonzero(relevance >= min(0.7 / len(relevance), relevance.max()))  # the rest hardly count
        count = max(_LEAST_CANDIDATES, 4 * most)
        points = made_up_points(x[columns], count, rng)
        inner = smooth.kernel(*map(torch.tensor, (points, points, relevance[columns]))).numpy()
        root, order, rank, _ = lapack.dpstrf(inner, tol=1e-5, lower=True)
        rank = min(rank, 2 * most)
        whitener = solve_triangular(root[:rank, :rank], np.eye(rank), lower=True)
        # Keep the principal components, which say as much with fewer features.
        spanned = np.tril(root)[:, :rank]
        variance, axes = np.linalg.eigh(spanned.T @ spanned)
        kept = axes[:, variance > 1e-6 * variance[-1]][:, -most:]
        return cls(columns, relevance[columns], points[:, order[:rank] - 1], kept.T @ whitener)

    def recentred(self, x: np.ndarray, rng: np.random.Generator) -> "Kernel":
        """Nearly the same features, from new centres, by least squares at many made-up points."""
        points = made_up_points(x, 8 * _LEAST_CANDIDATES, rng)
        points[:, ::4] *= 1.5  # the features must hold at the edges too
        centres = points[self.columns, : 2 * _LEAST_CANDIDATES]
        basis = replace(self, centres=centres, whitener=np.eye(centres.shape[1]))(points)
        whitener = np.linalg.solve(basis @ basis.T + 1e-8 * np.eye(len(basis)), basis @ self(points).T).T
        return Kernel(self.columns, self.relevance, centres, whitener)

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

    @classmethod
    def along(cls, direction: np.ndarray, rate: float, x: np.ndarray) -> "Curve":
        """Scaled so that the rows' projections have unit spread."""
        z = direction @ x
        spread = z.std() + 1e-9
        limits = np.array([z.min() / spread - _CURVE_MARGIN, z.max() / spread + _CURVE_MARGIN])
        return cls(direction / spread, float(rate), limits.clip(-MAX_PROJECTION, MAX_PROJECTION))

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
        return Surface(phi, np.ascontiguousarray(self.weights[:, kept]))  # as when loaded, so sums round alike

    def values(self, x: np.ndarray) -> np.ndarray:
        """For a surface with one draw, its value as (arms, rows)."""
        values = np.empty((len(self.weights), x.shape[1]))
        for rows in chunks(0, x.shape[1]):
            values[:, rows] = self(x[:, rows].astype(float), np.eye(len(values)))[..., 0]
        return values


@dataclass
class Ensemble:
    """Surfaces from different stretches of the search. Their draws together make the posterior."""

    surfaces: list[Surface]

    def __call__(self, inputs: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """Draws as (mixtures, rows, draws)."""
        return np.concatenate([surface(inputs, mixtures) for surface in self.surfaces], axis=2)

    def mean(self, inputs: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """The mean of those draws as (mixtures, rows, 1), at a fraction of their cost."""
        total = sum(surface.weights.shape[2] for surface in self.surfaces)
        shares = (Surface(s.representation, s.weights.sum(2, keepdims=True) / total) for s in self.surfaces)
        return np.sum([share(inputs, mixtures) for share in shares], axis=0)

    def unresolved(self, x: np.ndarray, mixture: np.ndarray) -> np.ndarray:
        """For each row, the variance of the processes that their few features leave out, which no data reduce."""
        variance, draws = np.zeros(x.shape[1]), sum(surface.weights.shape[2] for surface in self.surfaces)
        for surface in self.surfaces:
            for kernel in surface.representation.kernels:
                if isinstance(kernel, Kernel) and kernel.covariance is not None:
                    share = mixture @ kernel.covariance @ mixture * surface.weights.shape[2] / draws
                    variance += share * np.maximum(1 - (kernel(x) ** 2).sum(0), 0) if share else 0
        return variance

    def widen(self, factor: float) -> None:
        """Spread each surface's draws about their mean, in place."""
        for surface in self.surfaces:
            surface.weights += (factor - 1) * (surface.weights - surface.weights.mean(2, keepdims=True))


def made_up_points(x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points like the rows, as (columns, count), that are none of them: a saved model must not hold its patients.

    They come from a Gaussian copula, and so tell only the columns' correlations and their coarse quantiles.
    """
    x = x[:, rng.permutation(x.shape[1])[: 4 * _LEAST_CANDIDATES]]
    centred = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-9)
    variance, axes = np.linalg.eigh(centred @ centred.T / x.shape[1])
    levels = ndtr((axes * np.sqrt(variance.clip(min=0))) @ rng.standard_normal((len(x), count)))
    starts = np.arange(max(x.shape[1] // _ROWS_A_QUANTILE, 1)) * _ROWS_A_QUANTILE
    quantiles = np.add.reduceat(np.sort(x, axis=1), starts, axis=1) / np.diff(starts, append=x.shape[1])
    grid = (np.arange(len(starts)) + 0.5) / len(starts)
    return np.array([np.interp(level, grid, values) for level, values in zip(levels, quantiles, strict=True)])


def chunks(start: int, stop: int) -> Iterator[slice]:
    """Slices small enough for their features to stay in cache."""
    return (slice(first, min(first + CHUNK, stop)) for first in range(start, stop, CHUNK))
