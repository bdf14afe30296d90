"""Diagnostics of draws and of importance weights."""

import numpy as np
import torch
from pyro.ops import stats

ROUNDING = 1e-14  # draws whose spread is a smaller share of their size do not vary


def rhat(draws: np.ndarray) -> np.ndarray:
    """Split R-hat of draws laid out by chain, draw and any further axes. 1 where nothing varies."""
    if draws.shape[1] < 4:
        return np.ones(draws.shape[2:])
    value = stats.split_gelman_rubin(torch.tensor(draws, dtype=torch.float64)).numpy()
    return np.where(_is_constant(draws), 1.0, value)


def ess(draws: np.ndarray) -> np.ndarray:
    """Effective sample size of draws laid out by chain, draw and any further axes, at most their number."""
    count = draws.shape[0] * draws.shape[1]
    if draws.shape[1] < 8:
        return np.full(draws.shape[2:], float(count))
    value = stats.effective_sample_size(torch.tensor(draws, dtype=torch.float64)).numpy()
    return np.where(_is_constant(draws) | ~(value > 0), count, np.minimum(value, count))


def _is_constant(draws: np.ndarray) -> np.ndarray:
    return np.ptp(draws, axis=(0, 1)) <= ROUNDING * np.abs(draws).max(axis=(0, 1))


def pareto_k(values: np.ndarray) -> float:
    """The shape of the upper tail of non-negative values. From 0.5 they have no variance, and from 1 no mean.

    -inf if the largest values take only a few levels, so that there is no tail to fit.
    """
    size = int(min(0.2 * len(values), 3 * np.sqrt(len(values))))
    largest = np.sort(np.partition(values, -size - 1)[-size - 1 :])
    excess = largest[1:] - largest[0]
    if size < 5 or (np.diff(excess) > 1e-9 * largest[-1]).sum() < size / 2 or excess[size // 4] <= 0:
        return -np.inf
    try:
        return float(stats.fit_generalized_pareto(torch.tensor(excess / excess[-1]))[0])
    except ZeroDivisionError:  # Pyro's fit divides by the shape, which is 0 for an exponential tail
        return 0.0


def has_power_tail(distances: np.ndarray) -> bool:
    """Whether draws lie ever further out, as in a power law, and not just in a second mode far from the first."""
    levels = np.quantile(distances, [0.95, 0.99, 0.998])
    return bool((levels[1:] > 2 * levels[:-1]).all())
