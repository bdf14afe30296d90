"""One chain of the search: its representation, its state, and its fit to the rows."""

import copy
from dataclasses import replace

import numpy as np

from ppl_cf.effects.features.representation import SLOPE_GRID, Curve, Representation, Surface
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.blocks import Origins
from ppl_cf.effects.searching.gram import SHARED, Columns, Gram, Layer, head_loadings
from ppl_cf.effects.searching.growth import Grower
from ppl_cf.effects.searching.likelihood import Likelihood, Tweedie, Working
from ppl_cf.effects.searching.rows import Rows, decorrelated, shared_variance
from ppl_cf.effects.searching.sampler import TILT_SCALES, Sampler, State
from ppl_cf.effects.searching.selection import Pool

# A sweep's time grows with the square of the features, so these bound it.
MAX_LINEAR, MAX_TILTS, _POOL_SIZES = 128, 100, (160, 260)
_PROGRESS = 3.0  # nats: a smaller gain is within the chain's own jitter
_SPARE_SLOTS = 12  # the most terms that a sweep can add
_BLOCKS_A_SWEEP = 0.7
_LENGTH_SLACK = 0.02  # how far a direction's length may stray from 1


class Chain:
    """Alternates between proposing products from the residuals and sampling among the proposals.

    The last `extra` inputs of the rows enter unshrunk.
    """

    def __init__(self, rows: Rows, extra: int, likelihood: Likelihood, rng: np.random.Generator):
        self.rows, self.likelihood, self.rng = rows, likelihood, rng
        self.x = rows.inputs[: len(rows.inputs) - extra]
        self.loadings = head_loadings(rows.arms)
        self.grower = Grower(self.x, rows.arm, self.loadings, rng)
        components = np.eye(len(self.x))
        if len(components) > MAX_LINEAR:
            components = np.linalg.eigh(self.x @ self.x.T)[1][:, -MAX_LINEAR:].T
        self.representation = Representation(components, extra)
        self.offer = Origins(np.full((1, len(self.x)), 1 / len(self.x)))
        self.state = State(np.ones(rows.arms))
        self.fit = np.full(len(rows.y), likelihood.start(rows.y))
        self.precision = np.ones(len(rows.y))  # of each row's noise, relative to its arm's
        self.pool_size = int(np.clip(len(rows.y) / 10, *_POOL_SIZES))
        self.coefficients = np.zeros(0)
        self.weights = np.zeros((0, 0))
        self.log_posterior, self.cluster_cost = -np.inf, 0.0

    def fork(self) -> "Chain":
        other = copy.copy(self)
        other.state = copy.deepcopy(self.state)
        return other

    def working(self) -> Working:
        rows = self.rows
        target, weight = self.likelihood.working(rows.y, self.fit, self.state.noise[rows.arm], self.precision)
        return Working(target, weight * rows.weight)

    def grow(self, rounds: int, patience: int = 2) -> None:
        """Search until `patience` rounds in a row bring no progress."""
        best, idle = -np.inf, 0
        for _ in range(rounds):
            self.propose(self.pool_size)
            sampler = self.sampler()
            for _ in range(2):
                sampler.sweep_terms(1, _SPARE_SLOTS)
                layer = self.settle(sampler, _BLOCKS_A_SWEEP)
            self.adopt(sampler, layer)
            idle = idle + 1 if self.log_posterior < best + _PROGRESS else 0
            best = max(best, self.log_posterior)
            if idle >= patience:
                break

    def propose(self, size: int) -> None:
        target, weight = self.working()
        in_use = [
            (term.product, term.head, float(coefficient))
            for term, coefficient in zip(self.state.terms, self.coefficients, strict=True)
        ]
        products = self.grower.propose(in_use, target - self.fit, weight / self.state.noise[self.rows.arm], size)
        self.representation = replace(self.representation, products=products)

    def gram(self) -> Gram:
        """The sums of products of the present features, from one pass over the rows."""
        self.linearised = self.likelihood.working(
            self.rows.y, self.fit, self.state.noise[self.rows.arm], self.precision
        )
        rows, target, weight = self.rows, self.linearised.target, self.linearised.weight * self.rows.weight
        precision = weight / self.state.noise[rows.arm]
        if rows.cluster is not None:
            starts = rows.cell_starts()
            between = shared_variance(starts, target - self.fit, precision, fitted=rows.arms + 2)
            self.cluster_cost = np.log1p(between * np.add.reduceat(precision, starts)).sum() / 2
        gram, entries = None, self.representation.tilted_entries
        for arm, piece in rows.pieces():
            features = self.representation(rows.inputs[:, piece].astype(float, copy=False), arm)
            values = target[piece] + entries @ features[: len(entries)]
            if rows.cluster is not None:
                cells = rows.take(piece).cell_starts()
                features, values = (decorrelated(v, cells, precision[piece], between) for v in (features, values))
            gram = gram or Gram.empty(rows.arms, len(features))
            gram.add(arm, features, values, weight[piece], rows.weight[piece].sum())
        assert gram is not None
        if isinstance(self.likelihood, Tweedie):
            # Where a few rows hold most of the noise, a feature needs that many more to rest on.
            squares = precision * (target - self.fit) ** 2 + 1e-12
            gram.x4[:] *= max(np.mean(squares**2) / np.mean(squares) ** 2 / 3, 1)
        self._hold_lengths(gram)
        return gram

    def sampler(self) -> Sampler:
        """A sampler on the present features."""
        gram, products = self.gram(), self.representation.products
        thinness = gram.thinness(self.loadings)[:, gram.xy.shape[1] - len(products) :]
        pool = Pool(products, [self.grower.log_prior(p) for p in products], len(self.x), thinness)
        blocks = self.offer.blocks(self.representation)
        return Sampler(gram, self.loadings, self.fixed(), blocks, pool, self.state, self.rng)

    def settle(self, sampler: Sampler, share: float = 1.0) -> Layer:
        """Resample the tilts, the blocks and the noise."""
        sampler.sweep_tilts()
        layer = sampler.sweep_blocks(share)
        self.state.noise = self.draw_noise(layer, 1)[:, 0]
        return layer

    def draw_noise(self, layer: Layer, count: int) -> np.ndarray:
        """Each arm's noise variance, as (arms, count)."""
        if not self.likelihood.has_noise:
            return np.ones((self.rows.arms, count))
        return np.maximum(layer.draw_noise(count, self.rng), self.likelihood.least_noise)

    def weights_of(self, layer: Layer) -> np.ndarray:
        """The posterior mean as (arms, features)."""
        weights = layer.by_arm(layer.mean)
        weights[:, : self.representation.tilt_count] -= self.representation.tilted_entries
        return weights

    def adopt(self, sampler: Sampler, layer: Layer) -> None:
        """Move the fit to the posterior mean of `layer`, and drop the products that it does not use."""
        approximate = sampler.log_posterior() - self.cluster_cost
        self.coefficients = layer.mean[len(layer.mean) - len(self.state.terms) :]
        first = layer.gram.xy.shape[1] - len(self.representation.products)
        used = np.isin(np.arange(layer.gram.xy.shape[1]), layer.columns.feature)
        used[:first] = True  # smooth blocks that are off may come back
        self.representation, self.weights = self.representation.only(used)[0], self.weights_of(layer)[:, used]
        rows, fit, noise = self.rows, self.predict(self.rows), self.state.noise[self.rows.arm]
        exact = self.likelihood.log_likelihood(rows.y, fit, noise, self.precision)
        self.log_posterior = approximate + rows.weight @ (exact - self.linearised.log_likelihood(fit, noise))
        self.fit = self.likelihood.step(self.fit, fit)

    def predict(self, rows: Rows) -> np.ndarray:
        surface, arms = Surface(self.representation, self.weights[..., None]), np.eye(len(self.weights))
        fits = [surface(rows.inputs[:, piece].astype(float), arms[[arm]]) for arm, piece in rows.pieces()]
        return np.concatenate(fits, axis=1)[0, :, 0]

    def fixed(self) -> Columns:
        """Weights that are never shrunk away: each arm's level and the extra features."""
        tilts, extra, arms = self.representation.tilt_count, self.representation.extra, self.rows.arms
        own = np.arange(1, arms + 1) if arms > 1 else np.zeros(0, dtype=int)
        shared_scales = np.array([PRIORS.level] + [PRIORS.propensity_weight] * extra)
        level = PRIORS.level if self.likelihood.has_noise else PRIORS.log_odds_level
        return Columns.join(
            [
                Columns(tilts + np.arange(1 + extra), np.full(1 + extra, SHARED), shared_scales),
                Columns(np.full(len(own), tilts), own, np.full(len(own), level)),
            ]
        )

    def borrow_smooth(self, other: "Chain") -> None:
        """Take another chain's smooth features."""
        self.offer = other.offer
        self.representation = replace(other.representation, products=self.representation.products)

    def turn(self) -> None:
        """Move the directions in use to their posterior means, and linearise around them anew.

        That carries their uncertainty into the last layer. The weights are stale until the next `adopt`.
        """
        blocks, curves, start = self.offer.blocks(self.representation), list(self.representation.curves), 0
        in_use = {block.source for block in blocks if any(name == block.name for name, _ in self.state.on)}
        first_time = not self.state.tilts
        for k, scales in enumerate(self.offer.direction_scales):
            curve, source = curves[k], self.offer.curves[k]
            direction, tilted = curve.direction.copy(), curve.tilted
            direction[tilted] += self.weights[0, start : start + len(tilted)]
            start += len(tilted)
            if first_time and source in in_use:
                tilted = np.argsort(-scales)[:MAX_TILTS]
                self.state.tilts.append(np.abs(np.log(scales[tilted, None] / TILT_SCALES)).argmin(1).clip(min=1))
            if len(tilted):
                features = np.concatenate([block.features for block in blocks if block.source == source])
                heights = self.weights[:, features] @ curve.basis(SLOPE_GRID)
                slopes = np.gradient(heights, SLOPE_GRID, axis=1)
                curves[k] = replace(Curve.along(direction, curve.rate, self.x), tilted=tilted, slopes=slopes)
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
                present = along[None] @ curve.direction[curve.tilted]
                gram.add(0, length, present, self.state.noise[:1] / _LENGTH_SLACK**2)
