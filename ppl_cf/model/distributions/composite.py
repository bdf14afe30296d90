"""The quantiles of a distribution that is made from others, from theirs."""

from functools import cache, partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from ppl_cf.model.distributions import scoring
from ppl_cf.model.distributions.noise import Quantiles, Tails, noise_between, solve, with_implicit_gradient
from ppl_cf.model.program import is_always

# As spare noise, these give the two ends of a value's stretch.
_START, _END = torch.tensor(-torch.inf, dtype=torch.float64), torch.tensor(torch.inf, dtype=torch.float64)
# These rise or fall over the whole line, and work in float64 whatever they hold.
_ELEMENTARY = (td.AffineTransform, td.ExpTransform, td.SigmoidTransform, td.TanhTransform, td.SoftplusTransform)
_POWERS_OF_POSITIVES = (td.Weibull, td.InverseGamma, dist.InverseGamma)


def transformed(fn: Any, base: Any) -> Quantiles | None:
    transform = td.ComposeTransform(fn.transforms)
    if not transform.bijective or fn.base_dist.event_shape.numel() not in (1, fn.event_shape.numel()):
        return None
    if transform.domain.event_dim and transform.inverse_shape(fn.event_shape) != fn.event_shape:
        return None
    is_known = isinstance(fn, _POWERS_OF_POSITIVES) or all(type(part) in _ELEMENTARY for part in fn.transforms)
    dtype = torch.float64 if is_known else _dtype(fn.base_dist)  # a network may only take float32
    sign: Any = 1  # a falling transform turns the base's quantiles round
    if is_known:
        sign = 1 if fn.event_shape else transform.sign
    elif not fn.event_shape:
        low, high = (transform(base.value(torch.full(fn.batch_shape, z).double()).to(dtype)) for z in (-3.0, 3.0))
        sign = torch.where(high < low, -1, 1)

    def noise(value: Tensor, spare: Tensor) -> Tensor:
        undo = partial(scoring.untransformed, fn) if scoring.is_discrete(fn) else transform.inv
        if fn.event_shape:
            return base.noise(undo(value.to(dtype)).double(), spare)
        declared = scoring.support(fn)  # a mixture or a fold asks about values that the transform cannot reach
        low, high = (getattr(declared, end, None) for end in ("lower_bound", "upper_bound"))
        found = sign * base.noise(undo(value.to(dtype)).double(), sign * spare)
        found = found if low is None else torch.where(value < low, -torch.inf, found)
        return found if high is None else torch.where(value > high, torch.inf, found)

    return Quantiles(
        lambda noise: transform(base.value(sign * noise).to(dtype)).double(),
        base.noise and noise,
        base.is_guess or not is_known,
        base.cells,
    )


def _dtype(fn: Any) -> torch.dtype:
    """The dtype of a distribution's draws."""
    own = (value.dtype for value in vars(fn).values() if isinstance(value, Tensor) and value.is_floating_point())
    return next(own, None) or next(map(_dtype, scoring.parts(fn)), torch.get_default_dtype())


def folded(fn: Any, base: Any) -> Quantiles | None:
    if scoring.is_discrete(fn) or scoring.has_point_mass(fn):
        return None

    def to_noise(value: Tensor, _: Any = None) -> Tensor:
        left, right = (Tails.at(base.noise(side * value.clamp(min=0), _END)) for side in (-1, 1))
        inside = torch.where(left.below < 0.5, right.below - left.below, left.above - right.above)
        return Tails(inside, left.below + right.above).noise

    def value(noise: Tensor) -> Tensor:
        # With half of the probability above it in each of the base's tails, the value can be no farther out.
        half = Tails.at(noise).above / 2
        far = Tails(1 - half, half).noise
        high = torch.maximum(base.value(far).abs(), base.value(-far).abs())
        found = solve(to_noise, noise, torch.zeros_like(high), high)
        return with_implicit_gradient(found, noise, to_noise, partial(scoring.log_prob, fn))

    return Quantiles(value, to_noise, base.is_guess, base.cells)


def mixture(fn: Any, components: Any) -> Quantiles | None:
    is_count = scoring.support(fn.component_distribution).is_discrete
    if fn.event_shape or scoring.has_point_mass(fn) or scoring.is_discrete(fn) != is_count:
        return None
    weights = scoring.mixture_weights(fn)

    def to_noise(value: Tensor, spare: Tensor = _END) -> Tensor:
        tails = Tails.at(components.noise(value[..., None], spare[..., None]))
        return Tails((weights * tails.below).sum(-1), (weights * tails.above).sum(-1)).noise

    def value(noise: Tensor) -> Tensor:
        # A mixture's quantile lies between those of its components.
        each = components.value(noise[..., None].expand(*noise.shape, weights.shape[-1]))
        low, high = each.amin(-1), each.amax(-1)
        if not is_count:
            found = solve(to_noise, noise, low, high)
            return with_implicit_gradient(found, noise, to_noise, partial(scoring.log_prob, fn))
        while not is_always(~(low < high)):
            middle = ((low + high) / 2).floor()
            is_enough = to_noise(middle) >= noise
            low, high = torch.where(is_enough, low, middle + 1), torch.where(is_enough, middle, high)
        return high

    return Quantiles(value, to_noise, components.is_guess, components.cells * weights.shape[-1])


def either(fn: Any, first: Any, second: Any) -> Quantiles:
    """A mask picks the second distribution."""
    return Quantiles(
        lambda noise: torch.where(fn.mask, second.value(noise), first.value(noise)),
        first.noise
        and second.noise
        and (lambda value, spare: torch.where(fn.mask, second.noise(value, spare), first.noise(value, spare))),
        first.is_guess or second.is_guess,
        max(first.cells, second.cells),
    )


def zero_inflated(fn: Any, base: Any) -> Quantiles:
    gate, rest = scoring.gates(fn)

    @cache
    def around_zero() -> tuple[Tensor, Tensor]:
        """The base's probabilities of a negative and of a positive value."""
        zero = torch.zeros((), dtype=torch.float64)
        with torch.no_grad():
            if isinstance(fn.base_dist, td.Poisson | td.NegativeBinomial):  # the usual bases, and quicker
                return zero, -scoring.log_prob(fn.base_dist, zero).expm1()
            return Tails.at(base.noise(zero, _START)).below, Tails.at(base.noise(zero, _END)).above

    def value(noise: Tensor) -> Tensor:
        (negative, positive), (below, above) = around_zero(), Tails.at(noise)
        is_negative, is_positive = below < rest * negative, above < rest * positive
        below = torch.where(is_negative, below, torch.where(is_positive, below - gate, rest / 2))
        above = torch.where(is_positive, above, torch.where(is_negative, above - gate, rest / 2))
        return torch.where(is_negative | is_positive, base.value(Tails(below / rest, above / rest).noise), 0.0)

    def to_noise(value: Tensor, spare: Tensor) -> Tensor:
        negative, positive = around_zero()
        at_zero = noise_between(rest * negative, gate + rest * (1 - negative - positive), rest * positive, spare)
        below, above = Tails.at(base.noise(value + (value == 0), spare))
        elsewhere = Tails(rest * below + gate * (value > 0), rest * above + gate * (value < 0)).noise
        return torch.where(value == 0, at_zero, elsewhere)

    return Quantiles(value, to_noise, base.is_guess, base.cells)
