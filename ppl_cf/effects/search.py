"""One chain of the search: its representation, its state, and its fit to the rows."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack, solve_triangular

from ppl_cf.effects import smooth
from ppl_cf.effects.gram import SHARED, Columns, Gram, Layer, head_loadings
from ppl_cf.effects.growth import Grower
from ppl_cf.effects.likelihood import Likelihood, Working
from ppl_cf.effects.representation import (
    BUMPS,
    SLOPE_GRID,
    WAVES,
    Additive,
    Curve,
    Kernel,
    Representation,
    Surface,
    chunks,
)
from ppl_cf.effects.sampler import TILT_SCALES, Block, Sampler, State
from ppl_cf.effects.selection import Pool
from ppl_cf.effects.terms import STEPS
from ppl_cf.effects.variational import Learned

MAX_LINEAR, MAX_TILTS, MAX_AXES, MAX_ADDITIVE, MAX_CENTRES = 128, 100, 6, 20, (130, 100, 60)
# Minus the log prior odds that a block is in the model.
_LINE_COST, _BEND_COST, _WAVES_COST, _DIFFUSE_COST = 0.5, 1.0, 2.5, 2.0
_LENGTHS = torch.tensor([0.4, 0.8, 1.6], dtype=torch.float64)


class Rows(NamedTuple):
    """Rows sorted by arm. `inputs` is (columns, rows): the covariates, then any extra features."""

    inputs: np.ndarray
    arm: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.inputs[:, rows], self.arm[rows], self.y[rows])

    def pieces(self) -> list[tuple[int, slice]]:
        """Short runs of rows, each within one arm."""
        ends = np.searchsorted(self.arm, range(self.arm[-1] + 2))
        return [(arm, piece) for arm in range(len(ends) - 1) for piece in chunks(ends[arm], ends[arm + 1])]


class Search:
    """Alternates between proposing products from the residuals and sampling among the proposals."""

    def __init__(self, rows: Rows, extra: int, likelihood: Likelihood, rng: np.random.Generator):
        self.rows, self.likelihood, self.rng = rows, likelihood, rng
        self.x = rows.inputs[: len(rows.inputs) - extra]
        self.loadings = head_loadings(int(rows.arm[-1]) + 1)
        self.grower = Grower(self.x, rows.arm, self.loadings, rng)
        components = np.eye(len(self.x))
        if len(components) > MAX_LINEAR:
            components = np.linalg.eigh(self.x @ self.x.T)[1][:, -MAX_LINEAR:].T
        self.representation = Representation(components, extra)
        self.learned: Learned | None = None
        self.emphases = np.full((1, len(self.x)), 1 / len(self.x))  # ways to share a variance among the covariates
        self.curve_names: list[str] = []
        self.kernel_prices: dict[str, float] = {}
        self.state = State(np.ones(self.loadings.shape[1]))
        self.fit = np.full(len(rows.y), likelihood.start(rows.y))
        self.precision = np.ones(len(rows.y))  # of each row's noise, relative to its arm's
        self.pool_size = int(np.clip(len(rows.y) / 10, 160, 260))
        self.coefficients = np.zeros(0)
        self.weights = np.zeros((0, 0))
        self.log_posterior, self.offset = -np.inf, 0.0

    def fork(self) -> "Search":
        other = copy.copy(self)
        other.state = copy.deepcopy(self.state)
        return other

    def working(self) -> Working:
        variance = self.state.noise[self.rows.arm] / self.precision
        working = self.likelihood.working(self.rows.y, self.fit, variance)
        return working._replace(weight=working.weight * self.precision)

    def grow(self, rounds: int, patience: int = 2) -> None:
        """Search until `patience` rounds in a row bring no progress."""
        best, idle = -np.inf, 0
        for _ in range(rounds):
            self.propose(self.pool_size)
            sampler = self.sampler()
            for _ in range(2):
                sampler.sweep_terms(1, spare=12)
                layer = self.settle(sampler, share=0.7)
            self.adopt(sampler, layer)
            idle = idle + 1 if self.log_posterior < best + 3 else 0
            best = max(best, self.log_posterior)
            if idle >= patience:
                break

    def propose(self, size: int) -> None:
        target, weight, _ = self.working()
        in_use = [
            (term.product, term.head, float(coefficient))
            for term, coefficient in zip(self.state.terms, self.coefficients, strict=True)
        ]
        products = self.grower.propose(in_use, target - self.fit, weight / self.state.noise[self.rows.arm], size)
        self.representation = replace(self.representation, products=products)

    def sampler(self) -> Sampler:
        """A sampler on the present features, from one pass over the rows."""
        target, weight, self.offset = self.working()
        gram, entries = None, self.representation.tilted_entries
        for arm, piece in self.rows.pieces():
            features = self.representation(self.rows.inputs[:, piece].astype(float, copy=False), arm)
            gram = gram or Gram.empty(self.loadings.shape[1], len(features))
            offset = entries @ features[: len(entries)]
            gram.add(arm, features, target[piece] + offset, weight[piece])
        assert gram is not None
        self._hold_lengths(gram)
        products = self.representation.products
        thinness = gram.thinness(self.loadings)[:, len(features) - len(products) :]
        pool = Pool(products, [self.grower.log_prior(p) for p in products], len(self.x), thinness)
        return Sampler(gram, self.loadings, self.fixed(), self._blocks(), pool, self.state, self.rng)

    def settle(self, sampler: Sampler, share: float = 1.0) -> Layer:
        """Resample the tilts, the blocks and the noise."""
        sampler.sweep_tilts()
        layer = sampler.sweep_blocks(share)
        if self.likelihood.has_noise:
            self.state.noise = sampler.draw_noise(layer, 1)[:, 0]
        return layer

    def weights_of(self, layer: Layer) -> np.ndarray:
        """The posterior mean as (arms, features)."""
        weights = layer.by_arm(layer.mean)
        weights[:, : self.representation.tilt_count] -= self.representation.tilted_entries
        return weights

    def adopt(self, sampler: Sampler, layer: Layer) -> None:
        """Move the fit to the posterior mean of `layer`, and drop the products that it does not use."""
        self.log_posterior = sampler.log_posterior() + self.offset
        self.coefficients = layer.mean[len(layer.mean) - len(self.state.terms) :]
        first = layer.gram.xy.shape[1] - len(self.representation.products)
        used = np.isin(np.arange(layer.gram.xy.shape[1]), layer.columns.feature)
        used[:first] = True  # smooth blocks that are off may come back
        self.representation, self.weights = self.representation.only(used)[0], self.weights_of(layer)[:, used]
        self.fit = self.predict(self.rows)

    def predict(self, rows: Rows) -> np.ndarray:
        surface, arms = Surface(self.representation, self.weights[..., None]), np.eye(len(self.weights))
        fits = [surface(rows.inputs[:, piece].astype(float), arms[[arm]]) for arm, piece in rows.pieces()]
        return np.concatenate(fits, axis=1)[0, :, 0]

    def fixed(self) -> Columns:
        """Weights that are never shrunk away: each arm's level and the extra features."""
        tilts, extra, arms = self.representation.tilt_count, self.representation.extra, self.loadings.shape[1]
        own = np.arange(1, arms + 1) if arms > 1 else np.zeros(0, dtype=int)
        level = 10.0 if self.likelihood.has_noise else 2.5
        return Columns.join(
            [
                Columns(tilts + np.arange(1 + extra), np.full(1 + extra, SHARED), np.array([10.0] + [2.0] * extra)),
                Columns(np.full(len(own), tilts), own, np.full(len(own), level)),
            ]
        )

    def use(self, learned: Learned, axes: list[int], influence: np.ndarray) -> None:
        """Take the smooth features from SVI, with a curve along each of the covariates `axes` too.

        One more kernel has no learned metric, and spreads over the covariates by their `influence`. It holds
        the many weak patterns that are each too faint to pay their own price.
        """
        self.learned = learned
        self.emphases = np.array([self.emphases[0], influence / influence.sum()])
        directions = np.vstack([learned.directions, np.eye(len(self.x))[axes]])
        rates = [*learned.rates, *[0.0] * len(axes)]
        curves = [
            Curve(direction, float(rate), _limits(z))
            for direction, rate, z in zip(directions, rates, directions @ self.x, strict=True)
        ]
        self.curve_names = [f"direction {k}" for k in learned.kept] + [f"axis {j}" for j in axes]
        metrics = [*learned.relevance, np.sqrt(1.2 * influence / influence.sum())]
        prices = [*learned.kernel_prices, 0.0]
        useful = [k for k, metric in enumerate(metrics) if metric.max() > 0.12 or prices[k] > 3 or k == 2]
        self.kernel_prices = {f"kernel {k}": prices[k] for k in useful}
        room = np.clip(np.sqrt(self.x.shape[1] / 5000), 1, 2)  # more rows resolve finer detail
        kernels: list[Kernel | Additive] = [self._kernel(metrics[k], int(room * MAX_CENTRES[k])) for k in useful]
        graded = [column for column in np.argsort(-influence) if len(self.grower.knots[column]) > 8]
        if len(graded) > 2:
            self.kernel_prices["additive"] = 0.0
            kernels.append(Additive(np.array(graded[:MAX_ADDITIVE])))
        self.representation = replace(self.representation, curves=curves, kernels=kernels)

    def borrow_smooth(self, other: "Search") -> None:
        """Take another chain's smooth features."""
        self.learned, self.emphases = other.learned, other.emphases
        self.curve_names, self.kernel_prices = other.curve_names, other.kernel_prices
        self.representation = replace(other.representation, products=self.representation.products)

    def influence(self) -> np.ndarray:
        """How far the fit moves when each covariate is shuffled."""
        rows = self.rows.take(np.linspace(0, len(self.rows.y) - 1, 200).astype(int))
        before, partners, moves = self.predict(rows), self.rng.permutation(len(rows.y)), []
        for column in range(len(self.x)):
            inputs = rows.inputs.copy()
            inputs[column] = inputs[column, partners]
            moves.append(np.std(self.predict(rows._replace(inputs=inputs)) - before))
        return np.array(moves) + (0.1 * np.mean(moves) + 1e-9)

    def curved_columns(self) -> list[int]:
        """The covariates that smooth shapes in the terms use most."""
        uses = np.zeros(len(self.x))
        for term, coefficient in zip(self.state.terms, self.coefficients, strict=True):
            for factor in term.product:
                if len(self.grower.knots[factor.column]) > 8:
                    uses[factor.column] += abs(coefficient) * (0.3 if factor.shape in STEPS else 1)
        return [int(column) for column in np.argsort(-uses)[:MAX_AXES] if uses[column] > 0]

    def turn(self) -> None:
        """Move the directions in use to their posterior means, and linearise around them anew.

        That carries their uncertainty into the last layer. The weights are stale until the next `adopt`.
        """
        assert self.learned is not None
        blocks, curves, start = self._blocks(), list(self.representation.curves), 0
        families = {block.family for block in blocks if any(name == block.name for name, _ in self.state.on)}
        first_time = not self.state.tilts
        for k, scales in enumerate(self.learned.direction_scales):
            curve, name = curves[k], self.curve_names[k]
            direction, tilted = curve.direction.copy(), curve.tilted
            direction[tilted] += self.weights[0, start : start + len(tilted)]
            start += len(tilted)
            if first_time and name in families:
                tilted = np.argsort(-scales)[:MAX_TILTS]
                self.state.tilts.append(np.abs(np.log(scales[tilted, None] / TILT_SCALES)).argmin(1).clip(min=1))
            if len(tilted):
                features = np.concatenate([block.features for block in blocks if block.family == name])
                heights = self.weights[:, features] @ curve.basis(SLOPE_GRID)
                direction /= (direction @ self.x).std()
                slopes = np.gradient(heights, SLOPE_GRID, axis=1)
                curves[k] = Curve(direction, curve.rate, _limits(direction @ self.x), tilted, slopes)
        self.representation = replace(self.representation, curves=curves)

    def _hold_lengths(self, gram: Gram) -> None:
        """Let a direction turn but not shrink, which would escape its prior at no cost in fit."""
        start = 0
        for curve in self.representation.curves:
            if len(curve.tilted):
                length = np.zeros((gram.xy.shape[1], 1))
                along = self.x[curve.tilted] @ (curve.direction @ self.x) / self.x.shape[1]
                length[start : start + len(along), 0] = along
                start += len(along)
                gram.add(0, length, along[None] @ curve.direction[curve.tilted], self.state.noise[:1] / 0.02**2)

    def _kernel(self, relevance: np.ndarray, most: int) -> Kernel:
        """Choose centres that span the rows in the learned metric, by a pivoted Cholesky factor."""
        columns = np.flatnonzero(relevance >= min(0.7 / len(relevance), relevance.max()))
        points = self.x[columns][:, self.rng.permutation(self.x.shape[1])[: max(500, 4 * most)]]
        inner = smooth.kernel(*map(torch.tensor, (points, points, relevance[columns]))).numpy()
        root, order, rank, _ = lapack.dpstrf(inner, tol=1e-5, lower=True)
        rank = min(rank, 2 * most)
        whitener = solve_triangular(root[:rank, :rank], np.eye(rank), lower=True)
        # Keep the principal components, which say as much with fewer features.
        spanned = np.tril(root)[:, :rank]
        variance, axes = np.linalg.eigh(spanned.T @ spanned)
        kept = axes[:, variance > 1e-6 * variance[-1]][:, -most:]
        return Kernel(columns, relevance[columns], points[:, order[:rank] - 1], kept.T @ whitener)

    def _blocks(self) -> list[Block]:
        phi, blocks = self.representation, []
        start = phi.tilt_count + 1 + phi.extra

        def add(name: str, profiles: np.ndarray, cost: float, family: str = "", price: float = 0.0) -> None:
            nonlocal start
            features = start + np.arange(profiles.shape[1])
            curved = name.startswith("direction") and not name.endswith("line")
            blocks.append(
                Block(name, features, profiles, cost, family, price, not curved, name in ("linear", "kernel 2"))
            )
            start += profiles.shape[1]

        # Where the surface has needed a learned kernel, weak and diffuse patterns are no surprise either.
        diffuse = 0.0 if max(self.kernel_prices.values(), default=0) > 6 else _DIFFUSE_COST
        if len(phi.linear):
            add("linear", np.sqrt(self.emphases @ phi.linear.T**2), diffuse)
        if self.learned is not None:
            spectra = smooth.log_spectrum(_LENGTHS, WAVES).exp().numpy()
            prices = [*self.learned.direction_prices, *[np.log(len(self.x))] * MAX_AXES]
            for name, curve, price in zip(self.curve_names, phi.curves, prices, strict=False):
                price = 0.0 if len(curve.tilted) else price  # tilts pay for a direction through the evidence
                if name.startswith("direction"):
                    add(f"{name} line", np.ones((1, 1)), _LINE_COST, name, price)
                    add(f"{name} bend", np.ones((1, 2)), _BEND_COST, name, price)
                else:
                    start += 3  # the products already offer these
                add(f"{name} waves", spectra, _WAVES_COST, name, price)
            for kernel, (name, price) in zip(phi.kernels, self.kernel_prices.items(), strict=True):
                if isinstance(kernel, Additive):
                    add(name, np.sqrt(self.emphases[:, kernel.columns]).repeat(len(BUMPS), 1), diffuse, name)
                else:
                    add(name, np.ones((1, len(kernel))), diffuse, name, price)
        return blocks


def _limits(z: np.ndarray) -> np.ndarray:
    return np.clip([z.min() - 0.7, z.max() + 0.7], -8, 8)
