"""Each distribution as a function of standard normal noise, so that a unit keeps its quantile in every world.

To add a family, write its two maps and give it a line in `_FAMILIES`. Any other class can bring its own, as the
methods `from_noise(noise)` and `to_noise(value, spare)`. Failing both, its density or probabilities are summed.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as td
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli

from ppl_cf.model.distributions import composite, continuous, counts, finite, scoring
from ppl_cf.model.distributions.counts import chances
from ppl_cf.model.distributions.noise import Quantiles, Tails, normal_cdf, rescaled
from ppl_cf.model.distributions.quadrature import Quadrature
from ppl_cf.model.distributions.stable import stable
from ppl_cf.model.program import is_always

_BODY = 5.0  # up to this noise, a class's own cdf and icdf keep nine digits
_CHECKING_DRAWS = 4000
_MOST_CELLS = 2**26  # half a gigabyte for one unit
_FALSE_ALARMS = 1e-9  # how often a right guess is taken for a wrong one


def quantiles(fn: Any) -> Quantiles | None:
    """The distribution's maps from noise to value and back, or None if it can only be drawn."""
    return _builder(fn.__class__)(fn)


def checked_quantiles(fn: Any) -> Quantiles | None:
    """As `quantiles`, but None also where they rest on a guess that the distribution's own draws refute."""
    law = quantiles(fn)
    if law is None or not law.is_guess or fn.event_shape:  # a joint draw is made by the steps that the class takes
        return law
    if law.cells * math.prod(fn.batch_shape) > _MOST_CELLS:
        return None
    try:
        with torch.random.fork_rng(devices=[]):
            return law if _matches_its_draws(fn, law) else None
    except Exception:  # each class says in its own way that it lacks a density or an inverse
        return None


def _matches_its_draws(fn: Any, law: Any) -> bool:
    """Whether the draws turn into standard normal noise, and that noise back into the draws."""
    count = max(_CHECKING_DRAWS // math.prod(fn.batch_shape), 1)
    try:
        draws = fn.sample((count,)).double()
    except NotImplementedError:  # a likelihood, which only has to integrate to 1
        draws = law.value(torch.randn(count, *fn.batch_shape, dtype=torch.float64))
    noise = law.noise(draws, torch.randn_like(draws))
    gaps = (law.value(noise) - draws).abs()
    levels = normal_cdf(noise).flatten().sort().values
    distance = (levels - (torch.arange(len(levels)) + 0.5) / len(levels)).abs().max()
    limit = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * len(levels)))  # by Dvoretzky, Kiefer and Wolfowitz
    returns = (gaps <= 1e-3 * draws.abs().median()).double().mean() > 0.99
    return bool(distance < limit and returns)


@lru_cache(maxsize=256)
def _builder(family: type) -> Callable[[Any], Quantiles | None]:
    """The rule of the nearest class that has one. A subclass that changes its draws or density inherits none."""
    changed: set[str] = set()
    for each in family.__mro__:
        if not changed and "from_noise" in vars(each):
            return _own_maps
        if each in _FAMILIES:
            # With only one of the two changed, the density no longer describes the draws.
            return _FAMILIES[each] if not changed else _from_density if len(changed) == 2 else _no_maps
        if not each.__module__.startswith(("torch.", "pyro.")):
            changed |= {name.removeprefix("r") for name in ("sample", "rsample", "log_prob") if name in vars(each)}
    return _from_density


def _no_maps(fn: Any) -> None:
    return None


def _own_maps(fn: Any) -> Quantiles:
    return Quantiles(fn.from_noise, getattr(fn, "to_noise", None))


def _from_density(fn: Any) -> Quantiles | None:
    if fn.event_shape or scoring.has_point_mass(fn):
        return None
    support, dtype = scoring.support(fn), torch.get_default_dtype()
    if scoring.is_discrete(fn):
        return counts.summed(fn, partial(scoring.log_prob, fn)) if support.is_discrete else None
    low, high = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    bounds = tuple(end if is_always(torch.as_tensor(end).isfinite()) else None for end in (low, high))
    summed = Quadrature(
        type(fn).__name__,
        lambda value: scoring.log_prob(fn, value.to(dtype)),
        fn.batch_shape,
        (-math.pi, math.pi) if isinstance(fn, td.VonMises) else bounds,  # type: ignore[arg-type]
    ).quantiles()
    return _own_cdf_in_body(fn, summed) if _has_own_cdf(type(fn)) else summed


def _has_own_cdf(family: type) -> bool:
    """Whether `cdf` and `icdf` were written for this density, and not for a parent's."""
    depth = {
        name: next(at for at, each in enumerate((*family.__mro__, None)) if each is None or name in vars(each))
        for name in ("cdf", "icdf", "log_prob")
    }
    return max(depth["cdf"], depth["icdf"]) <= depth["log_prob"]


def _own_cdf_in_body(fn: Any, summed: Any) -> Quantiles:
    """The class's own functions are quick, but only the sums keep the tails."""

    def value(noise: Tensor) -> Tensor:
        found, in_body = fn.icdf(normal_cdf(noise.clamp(-_BODY, _BODY))), noise.abs() <= _BODY
        return found if is_always(in_body) else torch.where(in_body, found, summed.value(noise))

    def noise(value: Tensor, spare: Tensor) -> Tensor:
        below = fn.cdf(value).double()
        found = Tails(below, 1 - below).noise
        in_body = (found.abs() <= _BODY) & scoring.support(fn).check(value)
        return found if is_always(in_body) else torch.where(in_body, found, summed.noise(value, spare))

    return summed._replace(value=value, noise=noise)


def _made_by(combine: Callable[..., Quantiles | None]) -> Callable[[Any], Quantiles | None]:
    """The rule for a distribution that is made from others."""

    def build(fn: Any) -> Quantiles | None:
        laws = [quantiles(part) for part in scoring.parts(fn)]
        return None if None in laws else combine(fn, *laws)

    return build


def _finite(fn: Any) -> Quantiles:
    return finite.listed(finite.probabilities(fn, finite.count_categories(fn)))


_FAMILIES: dict[type, Callable[[Any], Quantiles | None]] = {
    td.Normal: lambda d: rescaled(continuous.NORMAL, d.loc, d.scale),
    td.Beta: lambda d: continuous.beta(d.concentration1.double(), d.concentration0.double()),
    td.Cauchy: lambda d: rescaled(continuous.CAUCHY, d.loc, d.scale),
    td.Exponential: lambda d: rescaled(continuous.EXPONENTIAL, 0.0, 1 / d.rate.double()),
    td.FisherSnedecor: lambda d: rescaled(
        continuous.beta_odds(d.df1.double() / 2, d.df2.double() / 2), 0.0, d.df2.double() / d.df1
    ),
    td.Gamma: lambda d: rescaled(continuous.gamma(d.concentration.double()), 0.0, 1 / d.rate.double()),
    td.Gumbel: lambda d: rescaled(continuous.GUMBEL, d.loc, d.scale),
    td.HalfCauchy: lambda d: rescaled(continuous.HALF_CAUCHY, 0.0, d.scale),
    td.HalfNormal: lambda d: rescaled(continuous.HALF_NORMAL, 0.0, d.scale),
    td.Kumaraswamy: lambda d: continuous.kumaraswamy(d.concentration1, d.concentration0),
    td.Laplace: lambda d: rescaled(continuous.laplace(), d.loc, d.scale),
    td.StudentT: lambda d: rescaled(continuous.student_t(d.df.double()), d.loc, d.scale),
    td.Uniform: lambda d: continuous.uniform(d.low, d.high),
    LogitRelaxedBernoulli: lambda d: rescaled(continuous.LOGISTIC, d.logits / d.temperature, 1 / d.temperature),
    dist.AsymmetricLaplace: lambda d: rescaled(continuous.laplace(d.asymmetry.double()), d.loc, d.scale),
    dist.Logistic: lambda d: rescaled(continuous.LOGISTIC, d.loc, d.scale),
    dist.Stable: stable,
    # Counts
    td.Bernoulli: _finite,
    td.Categorical: _finite,
    td.Binomial: lambda d: counts.binomial(d.total_count, *chances(d)),
    td.Geometric: lambda d: counts.negative_binomial(torch.ones(()), *chances(d)[::-1]),
    td.NegativeBinomial: lambda d: counts.negative_binomial(d.total_count, *chances(d)),
    td.Poisson: lambda d: counts.poisson(d.rate),
    dist.GammaPoisson: lambda d: counts.negative_binomial(
        d.concentration, 1 / (1 + d.rate.double()), d.rate / (1 + d.rate.double())
    ),
    # Joint draws
    td.Dirichlet: lambda d: continuous.dirichlet(d.concentration.double()),
    td.LowRankMultivariateNormal: lambda d: continuous.multivariate_normal(d.loc, d.scale_tril.double()),
    td.MultivariateNormal: lambda d: continuous.multivariate_normal(d.loc, d.scale_tril.double()),
    # Distributions that are made from others
    td.Independent: _made_by(lambda _, base: base),
    td.MixtureSameFamily: _made_by(composite.mixture),
    td.TransformedDistribution: _made_by(composite.transformed),
    ExpandedDistribution: _made_by(lambda _, base: base),
    dist.FoldedDistribution: _made_by(composite.folded),
    dist.MaskedMixture: _made_by(composite.either),
    dist.ZeroInflatedDistribution: _made_by(composite.zero_inflated),
    **dict.fromkeys(scoring.ROUNDED, _no_maps),
}
