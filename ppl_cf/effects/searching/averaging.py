"""The last stage of a search: posterior draws of the weights and the noise, from many states of a chain."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ppl_cf.effects.features.representation import Kernel, Surface
from ppl_cf.effects.searching.blocks import LEARNED_KERNELS
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.gram import Layer
from ppl_cf.effects.searching.rows import Rows

STATES, DRAWS_PER_STATE, _STATES_PER_STRETCH = 32, 16, 6
# The features were chosen on these same rows, which the draws do not reflect. So they get this much more spread.
WIDENING, _KERNEL_WIDENING = 0.15, 0.35
_MOST_ROWS_FOR_STRETCHES = 20_000  # each stretch takes a pass over all the rows, and one more in every prediction
_MOST_ROWS_FOR_FULL_SWEEPS = 2000  # with more rows, blocks seldom change
_SPARE_SLOTS = 6


class Stretch(NamedTuple):
    """Draws on one set of candidate features, with those of the noise's size as (arms, draws)."""

    surface: Surface
    noise: np.ndarray


def average(chain: Chain, rows: Rows, precision: np.ndarray, states: int, turn: bool, bar: tqdm) -> list[Stretch]:
    """Draws given all of `rows`, in stretches with fresh candidates each."""
    sampled = len(rows.y) > len(chain.rows.y)
    chain.grow(rounds=1)
    for _ in range(3 if sampled else 1):
        if turn:
            chain.turn()
        chain.grow(rounds=1)
    count = 1 if sampled or len(rows.y) > _MOST_ROWS_FOR_STRETCHES else -(-states // _STATES_PER_STRETCH)
    stretches = []
    for left, part in zip(range(count)[::-1], np.array_split(range(states), count), strict=True):
        fit = chain.predict(rows)
        if turn:
            chain.turn()
        chain.propose(chain.pool_size * (2 if count == 1 else 1))
        chain.rows, chain.fit, chain.precision = rows, fit, precision
        stretches.append(_stretch(chain, len(part), bool(left), bar))
    return stretches


def weight_draws(chain: Chain, layer: Layer, count: int) -> np.ndarray:
    """As (arms, features, draws). They come in opposite pairs, so that their mean is the exact one."""
    deviations = layer.by_arm(layer.deviations(count // 2, chain.rng))
    return chain.weights_of(layer)[..., None] + np.concatenate([deviations, -deviations], axis=2)


def standard_draws(count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian draws, as (count, draws), with a mean of exactly 0 and a variance of exactly 1."""
    half = rng.standard_normal((count, draws // 2))
    if count <= half.shape[1]:
        half = np.linalg.qr(half.T)[0].T  # and no correlation
    return np.hstack([half, -half]) / np.sqrt((half**2).mean(1, keepdims=True))


def _stretch(chain: Chain, states: int, goes_on: bool, bar: tqdm) -> Stretch:
    """Draws from some states of the chain on one Gram matrix, after a sixth as many to warm up."""
    sampler, draws, noise, widening = chain.sampler(), [], [], []
    arms = chain.rows.arms
    covariances = {source: np.zeros((arms, arms)) for source in chain.offer.kernels if source.kind in LEARNED_KERNELS}
    for state in range(-1 - states // 6, states):
        sampler.sweep_terms(2, _SPARE_SLOTS)
        layer = chain.settle(sampler, share=1.0 if len(chain.rows.y) < _MOST_ROWS_FOR_FULL_SWEEPS else 0.5)
        if state >= 0:
            draws.append(weight_draws(chain, layer, DRAWS_PER_STATE))
            noise.append(chain.draw_noise(layer, DRAWS_PER_STATE))
            widening.append(WIDENING)
            for (name, head), (_, amplitude) in chain.state.on.items():
                if (source := sampler.blocks[name].source) in covariances:
                    covariances[source] += amplitude**2 * np.outer(chain.loadings[head], chain.loadings[head]) / states
                    widening[-1] = _KERNEL_WIDENING
        bar.update()
    weights = np.concatenate(draws, axis=2)
    weights += np.repeat(widening, DRAWS_PER_STATE) * (weights - weights.mean(2, keepdims=True))
    kernels = [
        replace(kernel, covariance=covariances.get(source)) if isinstance(kernel, Kernel) else kernel
        for source, kernel in zip(chain.offer.kernels, chain.representation.kernels, strict=True)
    ]
    surface = Surface(replace(chain.representation, kernels=kernels), weights).pruned()
    if goes_on:
        chain.adopt(sampler, layer)
    return Stretch(surface, np.sqrt(np.hstack(noise)))
