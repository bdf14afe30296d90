"""Continuous families whose quantiles have a formula. torch's own `cdf` and `icdf` lose the tails."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td
from torch.special import ndtri

from ppl_cf.model.distributions import incomplete
from ppl_cf.model.distributions.elementwise import elementwise
from ppl_cf.model.distributions.noise import (
    EPS,
    FARTHEST_NOISE,
    TINY,
    Quantiles,
    Tails,
    from_tails,
    noise_slope,
    with_implicit_gradient,
)

_RIGHT_ANGLE = math.pi / 2


def _decaying(exponent: Tensor) -> Tails:
    """The tails at a point that has the probability `exp(-exponent)` above it."""
    exponent = exponent.clamp(min=0)
    return Tails(-torch.expm1(-exponent), torch.exp(-exponent))


NORMAL = Quantiles(lambda noise: noise, lambda value, _: value)
EXPONENTIAL = from_tails(lambda p: -p.log_above, _decaying)
GUMBEL = from_tails(lambda p: -(-p.log_below).log(), lambda x: _decaying(torch.exp(-x))[::-1])
LOGISTIC = from_tails(lambda p: p.below.log() - p.above.log(), lambda x: (x.sigmoid(), (-x).sigmoid()))
CAUCHY = from_tails(
    lambda p: torch.where(p.below < 0.5, -1 / (math.pi * p.below).tan(), 1 / (math.pi * p.above).tan()),
    lambda x: (torch.ones_like(x).atan2(-x) / math.pi, torch.ones_like(x).atan2(x) / math.pi),
)
HALF_CAUCHY = from_tails(
    lambda p: (_RIGHT_ANGLE * p.below).sin() / (_RIGHT_ANGLE * p.above).sin(),
    lambda x: (x.atan() / _RIGHT_ANGLE, torch.ones_like(x).atan2(x) / _RIGHT_ANGLE),
)
HALF_NORMAL = from_tails(
    lambda p: torch.where(p.below < 0.5, math.sqrt(2) * p.below.clamp(max=0.5).erfinv(), -ndtri(p.above / 2)),
    lambda x: (torch.erf(x / math.sqrt(2)), torch.erfc(x / math.sqrt(2))),
)


def uniform(low: Tensor, high: Tensor) -> Quantiles:
    width = high.double() - low
    return from_tails(
        lambda p: torch.where(p.below < 0.5, low + width * p.below, high - width * p.above),
        lambda x: ((x - low) / width, (high - x) / width),
    )


def laplace(asymmetry: Any = 1.0) -> Quantiles:
    left, right = asymmetry, 1 / asymmetry  # the scale of each side
    on_left, on_right = left / (left + right), right / (left + right)

    def tails(x: Tensor) -> tuple[Tensor, Tensor]:
        beyond = torch.where(x < 0, on_left, on_right) * torch.where(x < 0, x / left, -x / right).exp()
        return torch.where(x < 0, beyond, 1 - beyond), torch.where(x < 0, 1 - beyond, beyond)

    return from_tails(
        lambda p: torch.where(p.below < on_left, left * (p.below / on_left).log(), -right * (p.above / on_right).log()),
        tails,
    )


def kumaraswamy(a: Tensor, b: Tensor) -> Quantiles:
    return from_tails(
        lambda p: (_decaying(-p.log_above / b).log_below / a).exp().clamp(TINY, 1 - EPS / 2),
        lambda x: _decaying(-b * _decaying(-a * x.clamp(min=0).log()).log_below),
    )


def gamma(shape: Tensor) -> Quantiles:
    density = partial(td.Gamma, shape, 1.0, validate_args=False)
    return _special(incomplete.gamma_quantile, incomplete.gamma_noise, density, (shape,), (TINY, math.inf))


def beta(a: Tensor, b: Tensor) -> Quantiles:
    density = partial(td.Beta, a, b, validate_args=False)
    return _special(incomplete.beta_quantile, incomplete.beta_noise, density, (a, b), (TINY, 1 - EPS / 2))


def student_t(df: Tensor) -> Quantiles:
    density = partial(td.StudentT, df, validate_args=False)
    return _special(incomplete.t_quantile, incomplete.t_noise, density, (df,), (-math.inf, math.inf))


def beta_odds(a: Tensor, b: Tensor) -> Quantiles:
    """The distribution of `x / (1 - x)` for a beta variable x."""
    share, rest = beta(a, b), beta(b, a)

    def noise(odds: Tensor, spare: Tensor) -> Tensor:
        odds = odds.clamp(min=0)
        return torch.where(odds < 1, share.noise(odds / (1 + odds), spare), -rest.noise(1 / (1 + odds), spare))  # type: ignore[misc]

    return Quantiles(lambda noise: share.value(noise) / rest.value(-noise), noise)


def multivariate_normal(loc: Tensor, root: Tensor) -> Quantiles:
    return Quantiles(
        lambda noise: loc + (root @ noise[..., None])[..., 0],
        lambda value, _: torch.linalg.solve_triangular(root, (value - loc)[..., None], upper=False)[..., 0],
    )


def dirichlet(concentration: Tensor) -> Quantiles:
    """Gamma variables as shares of their sum. The shares do not show the sum, so the noise cannot be recovered."""

    def value(noise: Tensor) -> Tensor:
        gammas = gamma(concentration).value(noise)
        # Those of a sparse Dirichlet underflow, but so near 0 the CDF is a plain power.
        small = (Tails.at(noise).log_below + (concentration + 1).lgamma()) / concentration
        return torch.where(gammas > EPS, gammas.log(), small).softmax(-1).clamp(TINY, 1 - EPS / 2)

    return Quantiles(value, None)


def _special(
    quantile: Callable[..., np.ndarray],
    to_noise: Callable[..., np.ndarray],
    density: Callable[[], td.Distribution],
    shapes: tuple[Tensor, ...],
    limits: tuple[float, float],
) -> Quantiles:
    """A family that needs SciPy's special functions. Like torch's draws, its values stay off the support's edge."""

    def noise(value: Tensor, _: Any = None) -> Tensor:
        found = elementwise(to_noise, value.detach(), *shapes)
        if not torch.is_grad_enabled():
            return found
        return found + (value - value.detach()) * noise_slope(density().log_prob(value), found)

    def value(given: Tensor) -> Tensor:
        given = given.clamp(-FARTHEST_NOISE, FARTHEST_NOISE)
        with torch.no_grad():
            found = elementwise(quantile, given, *shapes).clamp(*limits)
        return with_implicit_gradient(found, given, noise, lambda x: density().log_prob(x))

    return Quantiles(value, noise)
