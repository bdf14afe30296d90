"""Counts, whose quantiles are found by a short search from a good guess."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_cf.errors import TooLargeError
from ppl_cf.model.distributions.elementwise import elementwise
from ppl_cf.model.distributions.finite import is_customised, listed
from ppl_cf.model.distributions.incomplete import lower_gamma
from ppl_cf.model.distributions.noise import FARTHEST_NOISE, Quantiles
from ppl_cf.model.program import is_always

_MAX_STEPS = 256  # doubling and then halving reach any count that float64 can tell from the next
_MOST_SUMMED = 2**16
_NEGLIGIBLE = 1e-30  # a probability beyond 11 standard deviations
_SUMMED_CELLS = 4096

# `tail(count, upper, *parameters)` is P(X > count) where `upper` holds, and else P(X <= count).
Tail = Callable[..., np.ndarray]


def chances(fn: Any) -> tuple[Tensor, Tensor]:
    """The probabilities of success and of failure, from whichever parameter the distribution was given."""
    if "probs" in vars(fn):
        return fn.probs.double(), 1 - fn.probs.double()
    return fn.logits.double().sigmoid(), (-fn.logits.double()).sigmoid()


def poisson(rate: Tensor) -> Quantiles:
    return _count(_poisson_tail, lambda rate: (rate, rate, 1.0), rate)


def binomial(trials: Tensor, success: Tensor, failure: Tensor) -> Quantiles:
    return _count(_binomial_tail, lambda n, p, q: (n * p, n * p * q, q - p), trials, success, failure)


def negative_binomial(failures: Tensor, success: Tensor, failure: Tensor) -> Quantiles:
    """The successes before some number of failures."""
    return _count(
        _negative_binomial_tail, lambda r, p, q: (r * p / q, r * p / q**2, (1 + p) / q), failures, success, failure
    )


def summed(fn: Any, log_prob: Callable[[Tensor], Tensor]) -> Quantiles:
    """Any other count: list its probabilities until they add up to 1, and what is left cannot matter."""

    @cache
    def listing() -> Quantiles:
        length = 32
        most = getattr(fn.support, "upper_bound", 0)
        while length < _SUMMED_CELLS and not is_always(torch.as_tensor(most) < length - 1):
            length *= 2
        while length <= _MOST_SUMMED:
            counts = torch.arange(float(length)).reshape(-1, *(1,) * len(fn.batch_shape))
            probs = log_prob(counts).exp().movedim(0, -1)
            total = probs.sum(-1, keepdim=True)
            is_short = ((total - 1).abs() > 1e-4) | (probs[..., -1:] > _NEGLIGIBLE)  # float32 sums are this rough
            if is_always(~is_short):
                return listed(probs / total)
            length *= 2
        raise TooLargeError(
            f"The probabilities of {type(fn).__name__} do not add up to 1 within {_MOST_SUMMED:,} values. "
            "Write the site in two steps, as a Binomial or Poisson with a random parameter."
        )

    return Quantiles(
        lambda noise: listing().value(noise),
        lambda value, spare: listing().noise(value, spare),  # type: ignore[misc]
        is_guess=is_customised(fn),
        cells=_SUMMED_CELLS,
    )


def _count(tail: Tail, moments: Callable[..., tuple], *parameters: Tensor) -> Quantiles:
    """`moments` gives the mean, the variance, and the third central moment as a multiple of the variance."""
    parameters = tuple(parameter.detach() for parameter in parameters)
    return Quantiles(
        lambda noise: elementwise(partial(_quantile, tail, moments), noise.detach(), *parameters),
        lambda value, spare: elementwise(partial(_noise, tail, moments), value.detach(), spare.detach(), *parameters),
    )


def _quantile(tail: Tail, moments: Callable[..., tuple], noise: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    """From a Cornish-Fisher guess, take growing steps until the count is passed, and then bisect."""
    from scipy.special import ndtr

    noise = noise.clip(-FARTHEST_NOISE, FARTHEST_NOISE)
    mean, variance, lean = moments(*parameters)
    guess = np.round(mean + np.sqrt(variance) * noise + lean * (noise**2 - 1) / 6 * (variance > 0)).clip(min=0)
    value, rows = np.full(len(noise), np.nan), np.flatnonzero(np.isfinite(guess))
    probe, low, high = guess[rows], np.full(len(rows), -1.0), np.full(len(rows), np.inf)
    upper, level = noise > 0, ndtr(-np.abs(noise))
    for step in range(_MAX_STEPS):
        found = tail(probe, upper[rows], *(parameter[rows] for parameter in parameters))
        is_enough = (found > level[rows]) != upper[rows]
        low, high = np.where(is_enough, low, probe), np.where(is_enough, probe, high)
        value[rows] = np.where(np.isnan(found), np.nan, high)
        middle = np.floor((low + high) / 2)
        left = np.flatnonzero((high - low > 1) & (middle > low) & ~np.isnan(found))
        if not len(left):
            break
        probe = np.where(is_enough, np.maximum(probe - 2.0**step, middle), np.minimum(probe + 2.0**step, middle))
        rows, probe, low, high = rows[left], probe[left], low[left], high[left]
    return value


def _noise(
    tail: Tail, moments: Callable[..., tuple], value: np.ndarray, spare: np.ndarray, *parameters: np.ndarray
) -> np.ndarray:
    from scipy.special import ndtr, ndtri

    def beyond(count: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return np.where(count < 0, upper, tail(count.clip(min=0), upper, *parameters))

    upper = value > moments(*parameters)[0]
    start, end = beyond(np.ceil(value) - 1, upper), beyond(np.floor(value), upper)
    return np.where(upper, -1, 1) * ndtri(start * ndtr(-spare) + end * ndtr(spare))


def _poisson_tail(count: np.ndarray, upper: np.ndarray, rate: np.ndarray) -> np.ndarray:
    from scipy.special import gammaincc

    found = np.empty(len(count))
    for function, side in ((lower_gamma, np.flatnonzero(upper)), (gammaincc, np.flatnonzero(~upper))):
        found[side] = function(count[side] + 1, rate[side])
    return found


def _binomial_tail(count: np.ndarray, upper: np.ndarray, trials: np.ndarray, *odds: np.ndarray) -> np.ndarray:
    return np.where(count < trials, _negative_binomial_tail(count, upper, trials - count, *odds), ~upper)


def _negative_binomial_tail(
    count: np.ndarray, upper: np.ndarray, failures: np.ndarray, success: np.ndarray, failure: np.ndarray
) -> np.ndarray:
    from scipy.special import betainc

    first, second = np.where(upper, count + 1, failures), np.where(upper, failures, count + 1)
    return np.where(failures == 0, ~upper, betainc(first, second, np.where(upper, success, failure)))
