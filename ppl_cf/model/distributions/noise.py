"""The two maps between standard normal noise and a value, and the arithmetic that keeps both tails precise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from ppl_cf.model.program import is_always

TINY, EPS = torch.finfo(torch.float64).tiny, torch.finfo(torch.float64).eps
FARTHEST_NOISE = 37.0  # the probability beyond is about the smallest that float64 holds
_MAX_ITERATIONS = 200  # bisection alone reaches any float64 in fewer


class Quantiles(NamedTuple):
    """`value(noise)` rises with the noise, and `noise(value, spare)` undoes it.

    A value that has a probability owns a stretch of the noise, and the spare noise picks a place in that stretch.
    Outside the support the noise is infinite.
    """

    value: Callable[[Tensor], Tensor]
    noise: Callable[[Tensor, Tensor], Tensor] | None
    is_guess: bool = False  # it rests on what a class says of itself, which must be checked against its draws
    cells: int = 1  # roughly how many numbers it holds for each value, to size the batches


class Tails(NamedTuple):
    """The probabilities below and above a point. Both are kept, as `1 - p` loses the digits of a small one."""

    below: Tensor
    above: Tensor

    @staticmethod
    def at(noise: Tensor) -> "Tails":
        return Tails(normal_cdf(noise), normal_cdf(-noise))

    @property
    def noise(self) -> Tensor:
        is_low = self.below < self.above
        nearer = ndtri(torch.where(is_low, self.below, self.above).clamp(min=0))
        return torch.where(is_low, nearer, -nearer)

    @property
    def log_below(self) -> Tensor:
        return torch.where(self.below < 0.5, self.below.log(), (-self.above.clamp(max=0.5)).log1p())

    @property
    def log_above(self) -> Tensor:
        return Tails(self.above, self.below).log_below


def normal_cdf(noise: Tensor) -> Tensor:
    """Not `torch.special.ndtr`, which is 0 below -8.3."""
    return torch.erfc(noise * -math.sqrt(0.5)) / 2


def noise_between(below: Tensor, inside: Tensor, above: Tensor, spare: Tensor) -> Tensor:
    """Squeeze normal noise into the stretch that has the given probabilities below, inside and above it."""
    return Tails(below + normal_cdf(spare) * inside, above + normal_cdf(-spare) * inside).noise


def from_tails(quantile: Callable[[Tails], Tensor], tails: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Quantiles:
    """A continuous distribution, from its quantile function and its probabilities below and above a value."""
    return Quantiles(
        lambda noise: quantile(Tails.at(noise.clamp(-FARTHEST_NOISE, FARTHEST_NOISE))),
        lambda value, _: Tails(*tails(value)).noise,
    )


def rescaled(standard: Quantiles, loc: Any, scale: Any) -> Quantiles:
    """The distribution of `loc + scale * x`, for a positive scale."""
    return standard._replace(
        value=lambda noise: loc + scale * standard.value(noise),
        noise=lambda value, spare: standard.noise((value - loc) / scale, spare),  # type: ignore[misc]
    )


def solve(rising: Callable[[Tensor], Tensor], target: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Where a rising function meets a target between two bounds, by Chandrupatla's (1997) method. No gradient."""
    with torch.no_grad():
        new, far = low, high
        at_new, at_far = rising(low) - target, rising(high) - target
        done = ~((at_new < 0) & (at_far > 0))
        share = at_new / (at_new - at_far)
        for _ in range(_MAX_ITERATIONS):
            if is_always(done):
                break
            point = new + share * (far - new)
            is_inside = (point - new).sign() * (far - point).sign() > 0
            point = torch.where(done, new, torch.where(is_inside, point, _middle(new, far)))
            at_point = rising(point) - target
            crossed = (at_point > 0) != (at_new > 0)
            old, at_old = torch.where(crossed, far, new), torch.where(crossed, at_far, at_new)
            far, at_far = torch.where(crossed, new, far), torch.where(crossed, at_new, at_far)
            new, at_new = point, at_point
            done = done | ~(at_new.abs() > 64 * EPS) | ~((far - new).abs() > 2 * EPS * new.abs() + TINY)

            # Interpolate an inverse parabola where the last three points allow it, and else bisect.
            place, level = (new - far) / (old - far), (at_new - at_far) / (at_old - at_far)
            share = at_new / (at_far - at_new) * at_old / (at_far - at_old)
            share = share + (old - new) / (far - new) * at_new / (at_old - at_new) * at_far / (at_old - at_far)
            least = 2 * EPS * new.abs() / (far - new).abs()  # so that a step near the root crosses it
            share = torch.where((level**2 < place) & ((1 - level) ** 2 < 1 - place), share.maximum(least), torch.nan)
        return torch.where(at_new.abs() <= at_far.abs(), new, far)


def _middle(first: Tensor, second: Tensor) -> Tensor:
    """Halfway in orders of magnitude, between numbers of one sign."""
    geometric = first.abs().clamp(min=TINY).sqrt() * second.abs().clamp(min=TINY).sqrt() * (first + second).sign()
    return torch.where(first.sign() * second.sign() < 0, (first + second) / 2, geometric)


def noise_slope(log_density: Tensor, noise: Tensor) -> Tensor:
    """The derivative of the noise with respect to the value."""
    return (log_density + noise**2 / 2 + math.log(2 * math.pi) / 2).exp().nan_to_num(1.0).clamp(min=TINY).detach()


def with_implicit_gradient(
    value: Tensor, noise: Tensor, to_noise: Callable[[Tensor], Tensor], log_density: Callable[[Tensor], Tensor]
) -> Tensor:
    """A value that was found by a search, with the gradient that keeps `to_noise(value) == noise`."""
    if not torch.is_grad_enabled():
        return value
    value = value.detach()
    gap = (noise - to_noise(value)).nan_to_num(0.0, 0.0, 0.0)
    return value + (gap - gap.detach()) / noise_slope(log_density(value), noise)
