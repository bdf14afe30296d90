"""What passes between the search and SVI: starting points one way, and smooth features the other."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.effects.features.representation import Additive, Curve, Kernel
from ppl_cf.effects.features.terms import STEPS
from ppl_cf.effects.fitting.story import DIRECTIONS, relevance_prior
from ppl_cf.effects.fitting.variational import Parameters, curved_heads
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.blocks import Kind, Origins, Source
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.gram import SHARED

# A sweep's time grows with the square of the features, so these bound it.
MAX_AXES, MAX_ADDITIVE = 6, 20
MAX_CENTRES = {Kind.SHARED_KERNEL: 130, Kind.ARM_KERNEL: 100, Kind.DIFFUSE_KERNEL: 60}
_ROWS_FOR_MORE_CENTRES = 5000  # more rows resolve finer detail, up to twice the centres
_ALIKE = 0.85  # the correlation at which one direction repeats another
_LEAST_RELEVANCE, _LEAST_KERNEL_PRICE = 0.12, 3.0  # below both, a learned kernel is no more than a plane
_DIFFUSE_RELEVANCE = 1.2  # summed squares: a length scale of about one standard deviation
_GRADED = 8  # a covariate with more knots than this can carry a curve
_FIRST_AMPLITUDE, _RIDGE_ROWS, _INFLUENCE_ROWS = 0.2, 10, 200


class Learned(NamedTuple):
    """What SVI found, for the search. Directions give projections of unit variance; prices are in nats.

    `kept` numbers the directions that stand out from their own uncertainty and repeat no other.
    """

    kept: list[int]
    directions: np.ndarray
    direction_scales: np.ndarray
    rates: np.ndarray
    direction_prices: np.ndarray
    relevance: np.ndarray
    kernel_prices: np.ndarray

    @classmethod
    def of(cls, p: Parameters, x: np.ndarray) -> "Learned":
        prior, posterior = p.direction_prior, p.direction_posterior
        # The data pin down each entry that is in use, and chose its prior scale too.
        pinned = (1 - (posterior.scale / prior.scale) ** 2).clamp(min=0)
        prices = (torch.distributions.kl_divergence(posterior, prior) + pinned).sum(1).numpy()
        directions, usual = p.direction_mean.double().numpy(), relevance_prior(len(x))
        surprise = usual.log_prob(usual.mean) - usual.log_prob(p.log_relevance.maximum(usual.mean))
        spread = (directions @ x).std(1, keepdims=True) + 1e-9
        clear = spread[:, 0] ** 2 > posterior.variance.numpy() @ x.var(1) + 1e-12
        alike = np.abs(np.cov(directions / spread @ x)) > _ALIKE
        kept: list[int] = []
        for k in np.argsort(-prices).tolist():
            if clear[k] and not alike[k, kept].any():
                kept.append(k)
        return cls(
            kept=kept,
            directions=(directions / spread)[kept],
            direction_scales=(prior.scale.numpy() / spread)[kept],
            rates=p.rates.double().numpy()[kept],
            direction_prices=prices[kept],
            relevance=p.log_relevance.exp().double().numpy(),
            kernel_prices=(surprise + surprise.clamp(max=1)).sum(1).numpy(),
        )


def first_directions(chain: Chain) -> np.ndarray:
    """Start at the ridge directions of the outcome and of the effect, and at a random one."""
    x, arm = chain.x, chain.rows.arm
    target, weight = chain.working()

    def ridge(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        x = x - np.average(x, 1, weight)[:, None]
        return np.linalg.solve((x * weight) @ x.T + _RIDGE_ROWS * weight.mean() * np.eye(len(x)), x @ (weight * y))

    slopes = np.array([ridge(x[:, arm == one], target[arm == one], weight[arm == one]) for one in np.unique(arm)])
    level = np.average(slopes, 0, np.bincount(arm))
    directions = chain.rng.normal(size=(DIRECTIONS, len(x))) * 1e-6
    directions[:2] += level, np.linalg.svd(slopes - level, full_matrices=False)[2][0]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def first_relevance(chain: Chain) -> np.ndarray:
    """Start the shared kernel on the covariates that the terms use, and the arms' on those of their heads."""
    used, usual = np.zeros((2, len(chain.x))), PRIORS.total_relevance
    for term in chain.state.terms:
        for factor in term.product:
            used[: 1 if term.head == SHARED else 2, factor.column] = 1
    return usual / np.sqrt(len(chain.x)) + (1 - usual) * used / np.sqrt(used.sum(1, keepdims=True) + 2)


def influence(chain: Chain) -> np.ndarray:
    """Each covariate's share of how far the fit moves when they are shuffled in turn. None gets nothing."""
    rows = chain.rows.take(np.linspace(0, len(chain.rows.y) - 1, _INFLUENCE_ROWS).astype(int))._replace(cluster=None)
    before, partners, moves = chain.predict(rows), chain.rng.permutation(len(rows.y)), np.zeros(len(chain.x))
    for column in range(len(chain.x)):
        inputs = rows.inputs.copy()
        inputs[column] = inputs[column, partners]
        moves[column] = np.std(chain.predict(rows._replace(inputs=inputs)) - before)
    moves += 0.1 * moves.mean() + 1e-9
    return moves / moves.sum()


def curved_columns(chain: Chain) -> list[int]:
    """The covariates that smooth shapes in the terms use most. Steps may stand in for a curve, so count a little."""
    uses = np.zeros(len(chain.x))
    for term, coefficient in zip(chain.state.terms, chain.coefficients, strict=True):
        for factor in term.product:
            if len(chain.grower.knots[factor.column]) > _GRADED:
                uses[factor.column] += abs(coefficient) * (0.3 if factor.shape in STEPS else 1)
    return [int(column) for column in np.argsort(-uses)[:MAX_AXES] if uses[column] > 0]


def offer_smooth(chain: Chain, parameters: Parameters, axes: list[int], shares: np.ndarray) -> None:
    """Give the chain the smooth features from SVI, with a curve along each of the covariates `axes` too.

    One more kernel has no learned metric, and spreads over the covariates by their `shares` of influence. It holds
    the many weak patterns that are each too faint to pay their own price.
    """
    x, learned = chain.x, Learned.of(parameters, chain.x)
    curves: dict[Source, Curve] = {}
    prices: dict[Source, float] = {}
    for place, number in enumerate(learned.kept):
        source = Source(Kind.DIRECTION, number)
        curves[source] = Curve.along(learned.directions[place], learned.rates[place], x)
        prices[source] = learned.direction_prices[place]
    for column in axes:
        source = Source(Kind.AXIS, column)
        curves[source], prices[source] = Curve.along(np.eye(len(x))[column], 0.0, x), np.log(len(x))

    kernels: dict[Source, Kernel | Additive] = {}
    room = np.clip(np.sqrt(x.shape[1] / _ROWS_FOR_MORE_CENTRES), 1, 2)
    metrics = [*learned.relevance, np.sqrt(_DIFFUSE_RELEVANCE * shares)]
    for (kind, most), metric, price in zip(MAX_CENTRES.items(), metrics, [*learned.kernel_prices, 0.0], strict=True):
        if kind is Kind.DIFFUSE_KERNEL or metric.max() > _LEAST_RELEVANCE or price > _LEAST_KERNEL_PRICE:
            kernels[Source(kind)], prices[Source(kind)] = Kernel.spanning(x, metric, int(room * most), chain.rng), price
    graded = [column for column in np.argsort(-shares) if len(chain.grower.knots[column]) > _GRADED]
    if len(graded) > 2:
        kernels[Source(Kind.ADDITIVE)], prices[Source(Kind.ADDITIVE)] = Additive(np.array(graded[:MAX_ADDITIVE])), 0.0

    emphases = np.array([chain.offer.emphases[0], shares])
    chain.offer = Origins(emphases, list(curves), list(kernels), prices, learned.direction_scales)
    chain.representation = replace(chain.representation, curves=[*curves.values()], kernels=[*kernels.values()])


def switch_on_learned(chain: Chain) -> None:
    """Switch on all that SVI learned, and let the sampler take away what is not needed."""
    sampler, own = chain.sampler(), curved_heads(chain)
    heads = {Kind.DIRECTION: [SHARED, *own], Kind.SHARED_KERNEL: [SHARED], Kind.ARM_KERNEL: own}
    for name, block in sampler.blocks.items():
        for head in heads.get(block.source.kind, []):
            chain.state.on[name, head] = len(block.profiles) // 2, _FIRST_AMPLITUDE
    sampler.sweep_blocks(move=False)  # no head is free to move to yet
    for _ in range(2):
        layer = chain.settle(sampler)
    chain.adopt(sampler, layer)
