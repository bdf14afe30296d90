"""The probability or density of a value, as the distribution's draws have it, which `log_prob` does not always."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.special import xlog1py, xlogy

from ppl_cf.errors import ModelError
from ppl_cf.model.distributions.counts import chances
from ppl_cf.model.distributions.finite import is_customised
from ppl_cf.model.distributions.stable import stable_log_prob
from ppl_cf.model.program import is_always, only_where

# These round their draws, but keep the density and the support of what they rounded.
ROUNDED = (dist.RelaxedBernoulliStraightThrough, dist.RelaxedOneHotCategoricalStraightThrough)
_UNDECLARED_DISCRETE = (
    dist.Delta,
    dist.Empirical,
    dist.OneOneMatching,
    dist.OneTwoMatching,
    dist.SpanningTree,
    *ROUNDED,
)
_PARTS = ("base_dist", "_component_distribution", "component0", "component1")
_ROUNDING = 1e-6  # how far from a whole number undoing a transform may leave a count


def parts(fn: Any) -> list[Any]:
    """The distributions that this one is made from."""
    return [part for name in _PARTS if (part := vars(fn).get(name)) is not None]


def make_up(fn: Any) -> tuple:
    """The classes that a distribution is made of."""
    return type(fn), *map(make_up, parts(fn)), *map(type, vars(fn).get("transforms", ()))


def support(fn: Any) -> Any:
    """The declared support, or the real line if there is none."""
    try:
        declared = (fn.propose if isinstance(fn, dist.Rejector) else fn).support
    except (AttributeError, NotImplementedError):
        declared = None
    return td.constraints.independent(td.constraints.real, len(fn.event_shape)) if declared is None else declared


def is_discrete(fn: Any) -> bool:
    """Whether every value has a probability. A transform, for one, declares a continuous support for a count."""
    if isinstance(fn, _UNDECLARED_DISCRETE):
        return True
    if not is_customised(fn) and (inner := parts(fn)):
        return all(map(is_discrete, inner))
    declared = support(fn)
    return not td.constraints.is_dependent(declared) and declared.is_discrete


def has_point_mass(fn: Any) -> bool:
    """Whether some values have a probability while the others have a density."""
    if is_discrete(fn):
        return False
    if getattr(fn, "has_point_mass", False) or isinstance(fn, dist.ZeroInflatedDistribution):
        return True
    return not is_customised(fn) and any(is_discrete(part) or has_point_mass(part) for part in parts(fn))


def log_prob(fn: Any, value: Tensor) -> Tensor:
    """In float64: -inf outside the support, and the log of a probability wherever the value has one."""
    family = None if is_customised(fn, "log_prob") else next(filter(_RULES.__contains__, type(fn).__mro__), None)
    return _RULES.get(family, _declared)(fn, value).double()


def point_masses(fn: Any) -> tuple[float, ...]:
    """Where a distribution with a density has point masses; NaN if they may be anywhere."""
    if not has_point_mass(fn):
        return ()
    is_at_zero = isinstance(fn, dist.ZeroInflatedDistribution) and not has_point_mass(fn.base_dist)
    return tuple(getattr(fn, "point_masses", (0.0 if is_at_zero else torch.nan,)))


def count_summary(fn: Any) -> Tensor:
    """Enough to tell a count's settings apart, along a last axis: the chances of 0 and of more, and the mean."""
    if isinstance(fn, td.TransformedDistribution):
        base, transform = count_summary(fn.base_dist), td.ComposeTransform(fn.transforms)
        images = [transform(torch.full(fn.batch_shape, count)).double() for count in (1.0, 2.0)]
        return torch.stack(torch.broadcast_tensors(*base.unbind(-1), *images), -1)
    zero = log_prob(fn, torch.zeros(())).exp()
    try:
        mean = fn.mean.double()
    except NotImplementedError:
        mean = log_prob(fn, torch.ones(())).exp()
    return torch.stack(torch.broadcast_tensors(zero, 1 - zero, mean * (zero < 1)), -1)


def gates(fn: Any) -> tuple[Tensor, Tensor]:
    """The probabilities of a zero-inflated distribution's extra zero, and of its base."""
    if "gate" in vars(fn):
        return fn.gate.double(), 1 - fn.gate.double()
    return fn.gate_logits.double().sigmoid(), (-fn.gate_logits.double()).sigmoid()


def mixture_weights(fn: Any) -> Tensor:
    choice = fn.mixture_distribution
    return choice.probs.double() if "probs" in vars(choice) else choice.logits.double().exp()


def untransformed(fn: Any, value: Tensor) -> Tensor:
    """The base's value behind that of a transformed count."""
    count = td.ComposeTransform(fn.transforms).inv(value)
    return torch.where((count - count.round()).abs() < _ROUNDING, count.round(), count)


def _declared(fn: Any, value: Tensor) -> Tensor:
    return only_where(support(fn).check(value), fn.log_prob(value), -torch.inf)


def _transformed(fn: Any, value: Tensor) -> Tensor:
    """It declares all that its transform can reach, which may be more than its base allows."""
    if type(fn).log_prob is not td.TransformedDistribution.log_prob:
        return _declared(fn, value)
    if has_point_mass(fn):
        raise _unscorable(fn, "Transform the continuous part, and add the point mass last.")
    if is_discrete(fn):  # a probability takes no Jacobian
        return _per_event(fn, log_prob(fn.base_dist, untransformed(fn, value)), len(fn.base_dist.event_shape))
    log_jacobian: Any = 0.0
    inside = support(fn).check(value)
    for transform in reversed(fn.transforms):
        before = transform.inv(value)
        change = transform.log_abs_det_jacobian(before, value)
        log_jacobian = log_jacobian + _per_event(fn, change, transform.domain.event_dim)
        value = before
    density = _per_event(fn, log_prob(fn.base_dist, value), len(fn.base_dist.event_shape))
    return only_where(inside & (density != -torch.inf), density - log_jacobian, -torch.inf)


def _per_event(fn: Any, terms: Tensor, summed_already: int) -> Tensor:
    axes = len(fn.event_shape) - summed_already
    return terms.sum(tuple(range(-axes, 0))) if axes > 0 else terms


def _folded(fn: Any, value: Tensor) -> Tensor:
    if has_point_mass(fn):
        raise _unscorable(fn, "Fold the continuous part, and add the point mass last.")
    positive, negative = log_prob(fn.base_dist, value), log_prob(fn.base_dist, -value)
    if is_discrete(fn):
        negative = torch.where(value == 0, -torch.inf, negative)
    return torch.where(value < 0, -torch.inf, positive.logaddexp(negative))


def _mixture(fn: Any, value: Tensor) -> Tensor:
    """Each component has its own support."""
    densities = log_prob(fn.component_distribution, value.unsqueeze(-1 - len(fn.event_shape)))
    return (densities + mixture_weights(fn).log()).logsumexp(-1)


def _either(fn: Any, value: Tensor) -> Tensor:
    densities = [log_prob(part, value) for part in parts(fn)]
    for part, density in zip(parts(fn), densities, strict=True):
        if has_point_mass(fn) and is_discrete(part) and not is_always(density == -torch.inf):
            raise _unscorable(fn, "Write it as torch.where(mask, ...) of two sites, in a pyro.deterministic.")
    return torch.where(fn.mask, densities[1], densities[0])


def _zero_inflated(fn: Any, value: Tensor) -> Tensor:
    """Pyro would add a continuous base's density at 0 to the probability of 0."""
    gate, rest = gates(fn)
    if not is_discrete(fn):
        return torch.where(value == 0, gate.log(), rest.log() + log_prob(fn.base_dist, value + (value == 0)))
    base = rest.log() + log_prob(fn.base_dist, value)
    return torch.where(value == 0, gate.log().logaddexp(base), base)


def _binomial(fn: Any, value: Tensor) -> Tensor:
    """torch gives a chance of 0 a small probability of success."""
    (success, failure), trials = chances(fn), fn.total_count.double()
    inside = (value >= 0) & (value <= trials) & (value % 1 == 0)
    count = torch.where(inside, value.double(), 0.0)
    ways = (trials + 1).lgamma() - (count + 1).lgamma() - (trials - count + 1).lgamma()
    return only_where(inside, ways + xlogy(count, success) + xlogy(trials - count, failure), -torch.inf)


def _multinomial(fn: Any, value: Tensor) -> Tensor:
    """torch writes through a mask, which a batch of units cannot do."""
    counts = value.double()
    ways = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
    chance = (counts * torch.where(counts == 0, 0.0, fn.logits.double())).sum(-1)
    return only_where(support(fn).check(value), ways + chance, -torch.inf)


def _kumaraswamy(fn: Any, value: Tensor) -> Tensor:
    """torch's chain of transforms rounds small values to the edge of the support."""
    a, b = fn.concentration1, fn.concentration0
    density = (a * b).log() + xlogy(a - 1, value) + xlog1py(b - 1, -(value**a))
    return only_where((value >= 0) & (value <= 1), density, -torch.inf)


def _rounded(fn: Any, value: Tensor) -> Tensor:
    raise _unscorable(fn, "Use Bernoulli or OneHotCategorical, which its draws follow.")


def _unscorable(fn: Any, remedy: str) -> ModelError:
    return ModelError(f"The log_prob of this {type(fn).__name__} does not match its draws at the evidence. {remedy}")


_RULES: dict[type | None, Callable[[Any, Tensor], Tensor]] = {
    td.TransformedDistribution: _transformed,
    td.Independent: lambda fn, value: _per_event(fn, log_prob(fn.base_dist, value), len(fn.base_dist.event_shape)),
    td.MixtureSameFamily: _mixture,
    td.Binomial: _binomial,
    td.Multinomial: _multinomial,
    td.Kumaraswamy: _kumaraswamy,
    dist.FoldedDistribution: _folded,
    dist.MaskedMixture: _either,
    dist.ZeroInflatedDistribution: _zero_inflated,
    dist.Stable: stable_log_prob,
    **dict.fromkeys(ROUNDED, _rounded),
}
