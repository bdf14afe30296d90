"""Continuous and count distributions as functions of standard normal noise, so that a unit keeps its quantile."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import distributions as td
from torch.special import ndtr, ndtri

from ppl_cf.model.distributions.finite import is_customised, noise_between


class Quantiles(NamedTuple):
    """`value(noise)`, and `noise(value, spare)`; spare noise places a count within its stretch of the CDF."""

    value: Callable[[torch.Tensor], torch.Tensor]
    noise: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None


# SciPy's name and arguments. Its quantile functions hold their precision in both tails, which torch's do not.
_IN_SCIPY: dict[type, Callable[[Any], tuple]] = {
    td.Beta: lambda d: ("beta", d.concentration1, d.concentration0),
    td.Cauchy: lambda d: ("cauchy", d.loc, d.scale),
    td.Exponential: lambda d: ("expon", 0, 1 / d.rate),
    td.Gamma: lambda d: ("gamma", d.concentration, 0, 1 / d.rate),
    td.Gumbel: lambda d: ("gumbel_r", d.loc, d.scale),
    td.HalfCauchy: lambda d: ("halfcauchy", 0, d.scale),
    td.HalfNormal: lambda d: ("halfnorm", 0, d.scale),
    td.Laplace: lambda d: ("laplace", d.loc, d.scale),
    td.StudentT: lambda d: ("t", d.df, d.loc, d.scale),
    dist.Logistic: lambda d: ("logistic", d.loc, d.scale),
    td.Binomial: lambda d: ("binom", d.total_count, d.probs),
    td.Geometric: lambda d: ("geom", d.probs, -1),
    td.NegativeBinomial: lambda d: ("nbinom", d.total_count, 1 - d.probs),
    td.Poisson: lambda d: ("poisson", d.rate),
    dist.BetaBinomial: lambda d: ("betabinom", d.total_count, d.concentration1, d.concentration0),
    dist.GammaPoisson: lambda d: ("nbinom", d.concentration, d.rate / (1 + d.rate)),
}


def quantiles(fn: Any) -> Quantiles | None:
    """The distribution's quantile functions, or None if it has none that we know."""
    if is_customised(fn):
        return _from_own_cdf(fn, has_icdf=is_customised(fn, "icdf")) if is_customised(fn, "cdf") else None
    if isinstance(fn, td.Normal):
        return Quantiles(lambda noise: fn.loc + fn.scale * noise, lambda value, _: (value - fn.loc) / fn.scale)
    if isinstance(fn, td.Independent):
        return quantiles(fn.base_dist)
    for family, describe in _IN_SCIPY.items():
        if isinstance(fn, family):
            return _through_scipy(*describe(fn), discrete=fn.support.is_discrete)  # type: ignore[attr-defined]
    if isinstance(fn, td.MultivariateNormal | td.LowRankMultivariateNormal):
        root = fn.scale_tril.double()
        return Quantiles(
            lambda noise: fn.loc + (root @ noise[..., None])[..., 0],
            lambda value, _: torch.linalg.solve_triangular(root, (value - fn.loc)[..., None], upper=False)[..., 0],
        )
    if isinstance(fn, td.Dirichlet):
        gammas = _through_scipy("gamma", fn.concentration, discrete=False)
        return Quantiles(lambda noise: torch.nn.functional.normalize(gammas.value(noise), p=1, dim=-1, eps=0), None)
    if isinstance(fn, td.TransformedDistribution):
        return _transformed(fn)
    if isinstance(fn, dist.ZeroInflatedDistribution):
        return _zero_inflated(fn)
    return _from_own_cdf(fn)


def _transformed(fn: Any) -> Quantiles | None:
    base, transform = quantiles(fn.base_dist), td.ComposeTransform(fn.transforms)
    if base is None:
        return None
    inverse = base.noise if transform.bijective else None
    sign: Any = 1  # a decreasing transform turns the base's quantiles round
    with suppress(NotImplementedError):
        sign = 1 if fn.event_shape else transform.sign
    return Quantiles(
        lambda noise: transform(base.value(sign * noise)),
        None if inverse is None else lambda value, spare: sign * inverse(transform.inv(value), spare),
    )


def _zero_inflated(fn: Any) -> Quantiles | None:
    base, gate = quantiles(fn.base_dist), fn.gate.double()
    if base is None or (base_noise := base.noise) is None or not fn.support.is_discrete:
        return None

    def value(noise: torch.Tensor) -> torch.Tensor:
        above = ndtr(-noise) / (1 - gate)
        return torch.where(above < 1, base.value(-ndtri(above.clamp(max=1 - 1e-16))), 0)

    def noise(value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        zero = fn.log_prob(torch.zeros(())).double().exp()
        positive = -ndtri((1 - gate) * ndtr(-base_noise(value, spare)))
        return torch.where(value > 0, positive, noise_between(0 * zero, zero, 1 - zero, spare))

    return Quantiles(value, noise)


def _from_own_cdf(fn: Any, has_icdf: bool = True) -> Quantiles | None:
    if getattr(type(fn), "cdf", td.Distribution.cdf) is td.Distribution.cdf or fn.event_shape or fn.support.is_discrete:
        return None

    def value(noise: torch.Tensor) -> torch.Tensor:
        level = ndtr(noise)
        with suppress(NotImplementedError):
            if has_icdf:
                return fn.icdf(level)
        position, step = torch.zeros_like(level), 20.0
        for _ in range(58):  # bisect, on a scale that covers magnitudes up to e^40
            position, step = (position + step * torch.sign(level - fn.cdf(position.sinh()).nan_to_num(0.0)), step / 2)
        return position.sinh()

    return Quantiles(value, lambda value, _: ndtri(fn.cdf(value).double()))


def _through_scipy(family: str, *parameters: Any, discrete: bool) -> Quantiles:
    def call(function: Callable[..., np.ndarray], point: torch.Tensor) -> torch.Tensor:
        tensors = [torch.as_tensor(tensor).double() for tensor in (point, *parameters)]
        return _Elementwise.apply(partial(function, family), *torch.broadcast_tensors(*tensors))

    def noise(value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        inside = call(_method("pmf"), value) if discrete else torch.zeros(())
        return noise_between(call(_method("cdf"), value - int(discrete)), inside, call(_method("sf"), value), spare)

    return Quantiles(partial(call, _count_quantile if discrete else _quantile), noise)


def _method(name: str) -> Callable[..., np.ndarray]:
    from scipy import stats

    return lambda family, *arguments, **options: getattr(getattr(stats, family), name)(*arguments, **options)


def _quantile(family: str, noise: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    tail, value = _method("sf")("norm", np.abs(noise)), np.empty(noise.shape)
    for name, side in (("ppf", noise <= 0), ("isf", ~(noise <= 0))):
        value[side] = _method(name)(family, tail[side], *(parameter[side] for parameter in parameters))
    return value


def _count_quantile(family: str, noise: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    """Check a Cornish-Fisher guess against the CDF. SciPy's search, which is far slower, gets the misses."""
    mean, variance, skew = _method("stats")(family, *parameters, moments="mvs")
    value, level = (
        np.round(mean + np.sqrt(variance) * (noise + skew * (noise**2 - 1) / 6)).clip(min=0),
        _method("cdf")("norm", noise),
    )
    fits = (_method("cdf")(family, value - 1, *parameters) < level) & (
        level <= _method("cdf")(family, value, *parameters)
    )
    rest = ~fits | (noise > 4)  # the CDF is too coarse in the upper tail
    value = np.asarray(value)
    value[rest] = _quantile(family, noise[rest], *(parameter[rest] for parameter in parameters))
    return value


class _Elementwise(torch.autograd.Function):
    """A NumPy function of arrays of one shape, callable on a whole batch of units."""

    @staticmethod
    def forward(function: Callable[..., np.ndarray], *tensors: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.as_tensor(function(*(tensor.detach().numpy() for tensor in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """No gradient is taken, so nothing is saved."""

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, int]:  # type: ignore[override]
        leading = [t[None] if axis is None else t.movedim(axis, 0) for t, axis in zip(tensors, axes[1:], strict=True)]
        return _Elementwise.forward(function, *torch.broadcast_tensors(*leading)), 0
