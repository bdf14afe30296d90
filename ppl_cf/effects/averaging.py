"""The last stage of a fit: posterior draws of the weights and the noise, from many states of a chain."""

import numpy as np
from tqdm import tqdm

from ppl_cf.effects.representation import Surface
from ppl_cf.effects.search import Rows, Search

DRAWS_PER_STATE, STATES_PER_STRETCH = 16, 6
# Extra spread for a draw's average over the rows, for its variation between rows, and for that with a learned metric.
_MEAN_WIDENING, _WIDENING, _KERNEL_WIDENING = 0.07, 0.15, 0.35


def average(
    search: Search, rows: Rows, precision: np.ndarray, states: int, turn: bool, bar: tqdm
) -> list[tuple[Surface, np.ndarray]]:
    """Surfaces and their noise as (arms, draws), on all of `rows`, in stretches with fresh candidates each."""
    sampled = len(rows.y) > len(search.rows.y)
    search.grow(rounds=1)
    for _ in range(3 if sampled else 1):
        if turn:
            search.turn()
        search.grow(rounds=1)
    # Each stretch takes a pass over all the rows, and one more in every prediction.
    count = 1 if sampled or len(rows.y) > 20_000 else -(-states // STATES_PER_STRETCH)
    stretches = []
    for left, part in zip(range(count)[::-1], np.array_split(range(states), count), strict=True):
        fit = search.predict(rows)
        if turn:
            search.turn()
        search.propose(search.pool_size * (2 if count == 1 else 1))
        search.rows, search.fit, search.precision = rows, fit, precision
        stretches.append(_stretch(search, len(part), bool(left), bar))
    return stretches


def standard_draws(count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian draws, as (count, draws), with a mean of exactly 0 and a variance of exactly 1."""
    half = rng.standard_normal((count, draws // 2))
    return np.hstack([half, -half]) / np.sqrt((half**2).mean(1, keepdims=True))


def _stretch(search: Search, states: int, goes_on: bool, bar: tqdm) -> tuple[Surface, np.ndarray]:
    """Draws from some states of the chain on one Gram matrix."""
    sampler, draws, noise, widening = search.sampler(), [], [], []
    for state in range(-1 - states // 6, states):
        sampler.sweep_terms(2, spare=6)
        layer = search.settle(sampler, share=1.0 if len(search.rows.y) < 2000 else 0.5)
        if state >= 0:
            # Draws come in opposite pairs, so that their mean is the exact one.
            deviations = layer.by_arm(layer.deviations(DRAWS_PER_STATE // 2, search.rng))
            draws += [search.weights_of(layer)[..., None] + sign * deviations for sign in (1, -1)]
            noise.append(sampler.draw_noise(layer, DRAWS_PER_STATE))
            learned_metric = any(name in ("kernel 0", "kernel 1") for name, _ in search.state.on)
            widening.append(_KERNEL_WIDENING if learned_metric else _WIDENING)
        bar.update()
    weights, constant = np.concatenate(draws, axis=2), search.representation.tilt_count

    # The metrics and the candidates were chosen on these same rows, which the draws do not reflect. So widen
    # how each draw varies between rows, and less so its average over them, which depends less on those choices.
    sums = sampler.gram.xx[:, constant].sum(0)
    by_draw, deviations = np.repeat(widening, DRAWS_PER_STATE), weights - weights.mean(2, keepdims=True)
    weights += by_draw * deviations
    weights[:, constant] -= (by_draw - _MEAN_WIDENING) * (sums / sums[constant] @ deviations)
    if search.likelihood.has_noise:
        weights[:, constant] += _cut_means(search, weights.shape[2])
    surface = Surface(search.representation, weights).pruned()
    if goes_on:
        search.adopt(sampler, layer)
    return surface, np.sqrt(np.hstack(noise)) if search.likelihood.has_noise else np.ones(weights.shape[::2])


def _cut_means(search: Search, draws: int) -> np.ndarray:
    """Draws, as (arms, draws), of what cutting back the wild residuals took from each arm's mean.

    Rows are weighted by their inverse propensity, so that it is the mean had everyone been in that arm.
    The wildest few may as well be typing errors: they move the mean only as far as they agree with each other,
    and what is held back widens the draws instead.
    """
    (inputs, arm, y), target = search.rows, search.working().target
    chances = inputs[len(search.x) :] + 1 / search.loadings.shape[1]
    chances = np.vstack([1 - chances, chances]) if len(chances) == 1 else chances
    weight = 1 / np.maximum(chances[arm, np.arange(len(arm))], np.bincount(arm)[arm] / len(arm) / 5)
    weight /= np.bincount(arm, weight)[arm]
    cut, kept = y - target, target - search.fit
    wild = cut * (np.abs(cut) > 4 * np.abs(kept))
    shift, doubt = np.bincount(arm, weight * wild), np.bincount(arm, (weight * wild) ** 2)
    held_back = shift * np.minimum(4 * doubt / (shift**2 + 1e-300), 1)
    mean = np.bincount(arm, weight * cut) - held_back
    variance = np.maximum(np.bincount(arm, weight**2 * cut * (cut + 2 * kept)), held_back**2)
    return mean[:, None] + np.sqrt(variance)[:, None] * standard_draws(len(mean), draws, search.rng)
