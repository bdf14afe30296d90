"""The stages of a fit: grow products, learn the smooth features by SVI, then average over what is left open."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from tqdm import tqdm

from ppl_cf.effects import terms
from ppl_cf.effects.gram import SHARED, Columns
from ppl_cf.effects.likelihood import Binary, Likelihood, Spread
from ppl_cf.effects.representation import Ensemble, Surface
from ppl_cf.effects.search import Rows, Search
from ppl_cf.effects.selection import term_scales
from ppl_cf.effects.variational import DIRECTIONS, Batch, Learned, Learner

STATES, DRAWS_PER_STATE, STATES_PER_STRETCH = 32, 16, 6
TEMPERATURE, WIDENING = 12.0, 0.2
SEARCH_ROWS, SEARCH_CELLS = 40_000, 1_500_000
DEBUG = lambda *a: None


class Fit(NamedTuple):
    """The fitted surfaces, how the noise varies by row and draws of its size in each arm, and the record of SVI."""

    ensemble: Ensemble
    spread: Surface | None
    noise: np.ndarray
    elbo: np.ndarray
    converged: bool


def fit_propensity(x: np.ndarray, member: np.ndarray, rng: np.random.Generator) -> Surface:
    """The log odds of being in one arm, from linear features and products."""
    return _fit_simple(x, member.astype(float), Binary(), rng)


def relative_noise(spread: Surface | None, x: np.ndarray) -> np.ndarray:
    """Each row's noise standard deviation over its arm's. It is bounded, so that no row is ever ignored."""
    return np.ones(x.shape[1]) if spread is None else np.exp(spread.values(x).clip(-1.2, 1.8))


def fit_outcome(
    rows: Rows, extra: int, likelihood: Likelihood, balance: float, rng: np.random.Generator, bar: tqdm
) -> Fit:
    """Fit the outcome in every arm. The last `extra` inputs enter unshrunk."""
    sharp = Search(_subsample(rows, rng), extra, likelihood, rng)
    size = int(np.clip(len(rows.y) / 10, 160, 260))
    blank, fresh = sharp.fork(), sharp.fork()
    sharp.grow(rounds=20, size=size, patience=4)
    DEBUG("sharp", sharp)
    bar.update()

    # Products can mimic a smooth surface and the reverse, and a chain seldom leaves the explanation it
    # starts from. So start once from each, and weigh the two.
    noise = sharp.state.noise if likelihood.has_noise else None
    learner = Learner(
        sharp.x, sharp.loadings, _first_directions(sharp), _first_relevance(sharp), noise, balance, rng
    )
    blank.fit, blank.state.noise = sharp.fit, sharp.state.noise
    learned, axes = _learn(learner, blank, (0.12,), bar), sharp.curved_columns()
    DEBUG(f"svi {len(learner.elbo)}", None)
    _start_smooth(blank, learned, axes, sharp.influence())
    for left in (3, 2, 1, 0):
        if blank.log_posterior > sharp.log_posterior - 40 * (left + 1):
            blank.grow(rounds=1, size=size)
    DEBUG("blank", blank)
    sharp.borrow_smooth(blank)
    sharp.grow(rounds=1, size=size)
    DEBUG("sharp2", sharp)
    chains = sorted([sharp, blank], key=lambda chain: -chain.log_posterior)
    # Evidence is overconfident when neither explanation is exactly right, so it is tempered.
    lead = (chains[0].log_posterior - chains[1].log_posterior) / TEMPERATURE
    trailing = round(STATES * expit(-lead))
    trailing *= trailing > 2

    spread = _fit_spread(chains[0]) if likelihood.has_noise else None
    sharp.precision = blank.precision = relative_noise(spread, sharp.x) ** -2
    if chains[0] is sharp and not trailing:
        # The smooth start has lost outright. The time is better spent on a second way to grow the products.
        chains[1], trailing = fresh, STATES // 2
        fresh.precision = sharp.precision
        fresh.grow(rounds=20, size=size, patience=2)
        fresh.borrow_smooth(sharp)
    else:
        chains[0].use(_learn(learner, chains[0], (0.08, 0.025), bar), axes, chains[0].influence())
    DEBUG(f"svi {len(learner.elbo)} trailing {trailing}", None)
    stretches = []
    for chain, states in zip(chains, (STATES - trailing, trailing), strict=True):
        if states:
            # Turning would undo the balance, by moving the directions to where the outcome alone puts them.
            stretches += _average(chain, rows, spread, states, size, not balance, bar)
            DEBUG("end", chain)
    surfaces, noises = zip(*stretches, strict=True)
    noise = np.repeat(np.concatenate(noises), DRAWS_PER_STATE, axis=0).T
    return Fit(Ensemble(list(surfaces)), spread, noise, np.array(learner.elbo), learner.converged)


def _fit_simple(x: np.ndarray, y: np.ndarray, likelihood: Likelihood, rng: np.random.Generator) -> Surface:
    """A posterior mean over linear features and products alone."""
    search = Search(_subsample(Rows(x, np.zeros(len(y), dtype=int), y), rng), 0, likelihood, rng)
    search.grow(rounds=8, size=120)
    sampler = search.sampler()
    means = [search.weights_of(search.settle(sampler)) for _ in range(4)]
    return Surface(search.representation, np.mean(means, axis=0)[..., None])


def _fit_spread(search: Search) -> Surface:
    """The log of the noise's size, as a function of the covariates."""
    arm, sizes = search.rows.arm, np.abs(search.working()[0] - search.fit) + 1e-3
    return _fit_simple(
        search.x, sizes / (np.bincount(arm, sizes) / np.bincount(arm))[arm], Spread(), search.rng
    )


def _subsample(rows: Rows, rng: np.random.Generator) -> Rows:
    """The rows on which the representation is chosen. Small arms are kept whole."""
    counts = np.bincount(rows.arm)
    most = int(np.clip(SEARCH_CELLS // len(rows.inputs), 3000, SEARCH_ROWS))
    if len(rows.y) > most:
        share = np.maximum(most / len(rows.y), most / (2 * len(counts)) / counts)
        rows = rows.take(np.flatnonzero(rng.random(len(rows.y)) < share[rows.arm]))
    return rows._replace(inputs=np.ascontiguousarray(rows.inputs, dtype=float))


def _first_directions(search: Search) -> np.ndarray:
    """Start at the ridge directions of the outcome and of the effect, and at a random one."""
    x, arm = search.x, search.rows.arm
    target, weight = search.working()

    def ridge(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        x = x - np.average(x, 1, weight)[:, None]
        return np.linalg.solve((x * weight) @ x.T + 10 * weight.mean() * np.eye(len(x)), x @ (weight * y))

    slopes = np.array(
        [ridge(x[:, arm == one], target[arm == one], weight[arm == one]) for one in np.unique(arm)]
    )
    level = np.average(slopes, 0, np.bincount(arm))
    directions = search.rng.normal(size=(DIRECTIONS, len(x))) * 1e-6
    directions[:2] += level, np.linalg.svd(slopes - level, full_matrices=False)[2][0]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _first_relevance(search: Search) -> np.ndarray:
    """Start the shared kernel on the covariates that the terms use, and the arms' on those of their heads."""
    used = np.zeros((2, len(search.x)))
    for term in search.state.terms:
        for factor in term.product:
            used[: 1 if term.head == SHARED else 2, factor.column] = 1
    return 0.4 / np.sqrt(len(search.x)) + 0.6 * used / np.sqrt(used.sum(1, keepdims=True) + 2)


def _learn(learner: Learner, search: Search, rates: tuple[float, ...], bar: tqdm) -> Learned:
    """Run SVI beside the chain's terms."""
    inputs, held = search.rows.inputs, search.state.terms
    given = [
        np.ones((1, inputs.shape[1])),
        inputs[len(search.x) :],
        terms.evaluate([t.product for t in held], search.x),
    ]
    first = 1 + search.representation.extra
    heads, sizes = (np.array([term[field] for term in held], dtype=int) for field in (1, 2))
    columns = Columns.join([search.fixed(), Columns(first + np.arange(len(held)), heads, term_scales(search.state.noise)[sizes])])
    x, features = (torch.tensor(values, dtype=torch.float32) for values in (search.x, np.concatenate(given)))
    batch_size = int(np.clip(inputs.shape[1] / 8, 1000, 4000))
    return learner.learn(
        Batch(x, features, search.rows.arm, *search.working()), columns, batch_size, rates, bar
    )


def _start_smooth(search: Search, learned: Learned, axes: list[int], influence: np.ndarray) -> None:
    """Switch on all that SVI learned, and let the sampler take away what is not needed."""
    search.use(learned, axes, influence)
    sampler, arms = search.sampler(), search.loadings.shape[1]
    for name, block in sampler.blocks.items():
        if block.family.startswith(("direction", "kernel 0", "kernel 1")):
            heads = {"kernel 0": [SHARED], "kernel 1": range(1, arms + 1)}.get(name, range(arms + 1))
            search.state.on |= {(name, head): (len(block.profiles) // 2, 0.2) for head in heads}
    for _ in range(3):
        layer = search.settle(sampler)
    search.adopt(sampler, layer)


def _average(
    search: Search, rows: Rows, spread: Surface | None, states: int, size: int, turn: bool, bar: tqdm
) -> list[tuple[Surface, np.ndarray]]:
    """Draw from many states of the chain, in stretches that each have fresh candidates."""
    search.grow(rounds=1, size=size)
    sampled = len(rows.y) > len(search.rows.y)
    for _ in range(3 if sampled else 1):
        if turn:
            search.turn()
        search.grow(rounds=1, size=size)
    # Each stretch takes a pass over all the rows, and one more in every prediction.
    count = 1 if len(rows.y) > SEARCH_ROWS / 2 or sampled else -(-states // STATES_PER_STRETCH)
    stretches = []
    for part in np.array_split(range(states), count):
        fit = search.predict(rows)
        if turn:
            search.turn()
        search.propose(size * (2 if count == 1 else 1))
        search.rows, search.fit = rows, fit
        search.precision = relative_noise(spread, rows.inputs[: len(search.x)]) ** -2
        stretches.append(_stretch(search, len(part), bar))
    return stretches


def _stretch(search: Search, states: int, bar: tqdm) -> tuple[Surface, np.ndarray]:
    """Weights and noise from some states of the chain on one Gram matrix."""
    sampler, draws, noise = search.sampler(), [], []
    for state in range(-1 - states // 6, states):
        sampler.sweep_terms(2, spare=6)
        layer = search.settle(sampler, share=1.0 if len(search.rows.y) < 2000 else 0.5)
        if state >= 0:
            # Draws come in opposite pairs, so that their mean is the exact one.
            deviations = layer.by_arm(layer.deviations(DRAWS_PER_STATE // 2, search.rng))
            draws += [search.weights_of(layer)[..., None] + sign * deviations for sign in (1, -1)]
            noise.append(np.sqrt(search.state.noise))
        bar.update()
    weights, constant = np.concatenate(draws, axis=2), search.representation.tilt_count
    # The metrics and the candidates were chosen on these same rows, which the draws do not reflect. So widen
    # how each draw varies between rows; its average over them does not depend on those choices.
    sums = sampler.gram.xx[:, constant].sum(0)
    extra = WIDENING * (weights - weights.mean(2, keepdims=True))
    extra[:, constant] -= sums / sums[constant] @ extra
    weights += extra
    if search.likelihood.has_noise:
        weights[:, constant] += _cut_means(search, weights.shape[2])
    surface = Surface(*search.pruned(weights))
    search.adopt(sampler, layer)
    return surface, np.array(noise)


def _cut_means(search: Search, draws: int) -> np.ndarray:
    """Draws, as (arms, draws), of what cutting back the wild residuals took from each arm's mean.

    Rows are weighted by their inverse propensity, so that it is the mean had everyone been in that arm.
    """
    (inputs, arm, y), target = search.rows, search.working()[0]
    chances = inputs[len(search.x) :] + 1 / search.loadings.shape[1]
    chances = np.vstack([1 - chances, chances]) if len(chances) == 1 else chances
    weight = 1 / np.maximum(chances[arm, np.arange(len(arm))], np.bincount(arm)[arm] / len(arm) / 10)
    weight /= np.bincount(arm, weight)[arm]
    mean = np.bincount(arm, weight * (y - target))
    variance = np.bincount(arm, weight**2 * ((y - search.fit) ** 2 - (target - search.fit) ** 2))
    return mean[:, None] + np.sqrt(np.maximum(variance, 0))[:, None] * standard_draws(len(mean), draws, search.rng)


def standard_draws(count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian draws, as (count, draws), with a mean of exactly 0 and a variance of exactly 1."""
    half = rng.standard_normal((count, draws // 2))
    return np.hstack([half, -half]) / np.sqrt((half**2).mean(1, keepdims=True))
