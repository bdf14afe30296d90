"""Quick regressions on lines and products alone, for the parts of a fit that only steer the rest."""

import numpy as np

from ppl_cf.effects.features.representation import Surface
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.likelihood import Likelihood, Logistic, Tweedie
from ppl_cf.effects.searching.rows import Rows

_POOL_SIZE, _ROUNDS, _STATES, _SPARE_SLOTS = 120, 8, 12, 4
_SIZE_POWER = 1.9  # the variance of a size grows nearly as its square, and some sizes are zero


def grown(rows: Rows, likelihood: Likelihood, rng: np.random.Generator) -> Chain:
    chain = Chain(rows.subsample(rng), 0, likelihood, rng)
    chain.pool_size = _POOL_SIZE
    chain.grow(_ROUNDS)
    return chain


def fit_log_odds(rows: Rows, rng: np.random.Generator) -> Surface:
    """Of an event, or of a chance, in each arm."""
    return posterior_mean(grown(rows, Logistic(), rng))


def fit_log_size(rows: Rows, rng: np.random.Generator, power: float = _SIZE_POWER) -> Surface:
    """The log of the mean of values from zero up, relative to their arm's mean."""
    sizes = np.minimum(rows.y, 2 * np.quantile(rows.y[rows.y > 0], 0.995))
    usual = np.bincount(rows.arm, sizes * rows.weight) / np.bincount(rows.arm, rows.weight)
    sizes = sizes / np.where(usual > 0, usual, 1)[rows.arm]
    return posterior_mean(grown(rows._replace(y=sizes), Tweedie.of(sizes, "log", power), rng))


def posterior_mean(chain: Chain) -> Surface:
    chain.propose(_POOL_SIZE // 2)
    sampler, means = chain.sampler(), []
    for _ in range(_STATES):
        sampler.sweep_terms(1, _SPARE_SLOTS)
        means.append(chain.weights_of(chain.settle(sampler)))
    return Surface(chain.representation, np.mean(means, axis=0)[..., None]).pruned()
