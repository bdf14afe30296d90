"""The stages of a fit: grow products, learn the smooth features by SVI, then average over what is open."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from tqdm import tqdm

from ppl_cf.effects import terms
from ppl_cf.effects.averaging import average
from ppl_cf.effects.gram import SHARED, Columns
from ppl_cf.effects.likelihood import Binary, Likelihood, Spread
from ppl_cf.effects.representation import Ensemble, Surface
from ppl_cf.effects.search import Rows, Search
from ppl_cf.effects.selection import term_scales
from ppl_cf.effects.variational import DIRECTIONS, Batch, Learned, Learner

STATES, TEMPERATURE = 32, 12.0
SEARCH_ROWS, SEARCH_CELLS = 40_000, 1_500_000


class Fit(NamedTuple):
    """The surfaces, how the noise varies by row, draws of its size in each arm, and the record of SVI."""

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
    # Products can mimic a smooth surface and the reverse, and a chain seldom leaves the explanation it
    # starts from. So one chain starts from each.
    sharp = Search(_subsample(rows, rng), extra, likelihood, rng)
    smooth, spare = sharp.fork(), sharp.fork()
    sharp.grow(rounds=20, patience=4)
    bar.update()

    noise, axes = sharp.state.noise if likelihood.has_noise else None, sharp.curved_columns()
    starts = _first_directions(sharp), _first_relevance(sharp)
    learner = Learner(sharp.x, sharp.loadings, *starts, noise, balance, rng)
    smooth.fit, smooth.state.noise = sharp.fit, sharp.state.noise
    smooth.use(_learn(learner, smooth, (0.12,), bar), axes, sharp.influence())
    _switch_on_learned(smooth)
    for hopeless in (160, 120, 80, 40):
        if smooth.log_posterior > sharp.log_posterior - hopeless:
            smooth.grow(rounds=1)
    sharp.borrow_smooth(smooth)
    sharp.grow(rounds=1)

    shares = _shares(sharp, smooth, TEMPERATURE)
    if smooth not in shares:
        # The time that SVI would take is better spent on a second way to grow the products.
        spare.grow(rounds=20, patience=2)
        spare.borrow_smooth(sharp)
        shares = _shares(sharp, spare, 4 * TEMPERATURE)
    leader = next(iter(shares))
    spread = _fit_spread(leader) if likelihood.has_noise else None
    for chain in shares:
        chain.precision = relative_noise(spread, chain.x) ** -2
    if smooth in shares:
        leader.use(_learn(learner, leader, (0.08, 0.025), bar), axes, leader.influence())

    precision, stretches = relative_noise(spread, rows.inputs[: len(sharp.x)]) ** -2, []
    for chain, states in shares.items():
        # Turning would undo the balance, by moving the directions to where the outcome alone puts them.
        stretches += average(chain, rows, precision, states, turn=not balance, bar=bar)
    surfaces, noises = zip(*stretches, strict=True)
    return Fit(Ensemble(list(surfaces)), spread, np.hstack(noises), np.array(learner.elbo), learner.converged)


def _shares(first: Search, second: Search, temperature: float) -> dict[Search, int]:
    """How many states each chain supplies, the leader first.

    Evidence is overconfident when neither explanation is exactly right, so it is tempered.
    """
    leader, other = sorted([first, second], key=lambda chain: -chain.log_posterior)
    trailing = round(STATES * expit((other.log_posterior - leader.log_posterior) / temperature))
    return {leader: STATES - trailing, other: trailing} if trailing > 2 else {leader: STATES}


def _fit_simple(x: np.ndarray, y: np.ndarray, likelihood: Likelihood, rng: np.random.Generator) -> Surface:
    """A posterior mean over linear features and products alone."""
    search = Search(_subsample(Rows(x, np.zeros(len(y), dtype=int), y), rng), 0, likelihood, rng)
    search.pool_size = 120
    search.grow(rounds=8)
    search.propose(60)
    sampler, means = search.sampler(), []
    for _ in range(12):
        sampler.sweep_terms(1, spare=4)
        means.append(search.weights_of(search.settle(sampler)))
    return Surface(search.representation, np.mean(means, axis=0)[..., None]).pruned()


def _fit_spread(search: Search) -> Surface:
    """The log of the noise's size, as a function of the covariates."""
    arm, sizes = search.rows.arm, np.abs(search.working().target - search.fit) + 1e-3
    return _fit_simple(search.x, sizes / (np.bincount(arm, sizes) / np.bincount(arm))[arm], Spread(), search.rng)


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
    target, weight, _ = search.working()

    def ridge(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        x = x - np.average(x, 1, weight)[:, None]
        return np.linalg.solve((x * weight) @ x.T + 10 * weight.mean() * np.eye(len(x)), x @ (weight * y))

    slopes = np.array([ridge(x[:, arm == one], target[arm == one], weight[arm == one]) for one in np.unique(arm)])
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
    columns = Columns.join(
        [search.fixed(), Columns(first + np.arange(len(held)), heads, term_scales(search.state.noise)[sizes])]
    )
    x, features = (torch.tensor(values, dtype=torch.float32) for values in (search.x, np.concatenate(given)))
    target, weight, offset = search.working()
    offset -= np.log(weight / search.precision).sum() / 2
    return learner.learn(Batch(x, features, search.rows.arm, target, weight), columns, offset, rates, bar)


def _switch_on_learned(search: Search) -> None:
    """Switch on all that SVI learned, and let the sampler take away what is not needed."""
    sampler, arms = search.sampler(), search.loadings.shape[1]
    for name, block in sampler.blocks.items():
        if block.family.startswith(("direction", "kernel 0", "kernel 1")):
            heads = {"kernel 0": [SHARED], "kernel 1": range(1, arms + 1)}.get(name, range(arms + 1))
            search.state.on |= {(name, head): (len(block.profiles) // 2, 0.2) for head in heads}
    sampler.sweep_blocks(move=False)  # no head is free to move to yet
    for _ in range(2):
        layer = search.settle(sampler)
    search.adopt(sampler, layer)
