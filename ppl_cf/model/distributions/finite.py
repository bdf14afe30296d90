"""Distributions with a short list of values: their exact probabilities, and how noise picks a value."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import distributions as td
from torch.special import ndtri, xlog1py, xlogy

from ppl_cf.model.distributions.noise import Quantiles, noise_between, normal_cdf

MAX_TRIALS = 200  # a Binomial with more is treated as a count


def is_customised(fn: Any, *methods: str) -> bool:
    """Whether a subclass has its own version of some methods, so that its parent's formulas may not hold."""
    return _overrides(fn.__class__, methods or ("sample", "rsample", "log_prob"))


@lru_cache(maxsize=256)
def _overrides(family: type, methods: tuple[str, ...]) -> bool:
    own = (each for each in family.__mro__ if not each.__module__.startswith(("torch.", "pyro.")))
    return any(method in vars(each) for each in own for method in methods)


def count_categories(fn: Any) -> int:
    """How many values the distribution lists, 0, 1, 2 and so on, or 0 if it lists none."""
    if is_customised(fn) and fn.event_shape:
        return 0
    if isinstance(fn, td.Bernoulli):
        return 2
    if isinstance(fn, td.Categorical | td.OneHotCategorical):
        return fn.param_shape[-1]
    if getattr(fn, "has_enumerate_support", False) and isinstance(
        support := fn.support, td.constraints.integer_interval
    ):
        most = int(torch.as_tensor(support.upper_bound).max())
        return most + 1 if most <= MAX_TRIALS and torch.as_tensor(support.lower_bound).min() >= 0 else 0
    return 0


def probabilities(fn: Any, categories: int) -> torch.Tensor:
    """The probabilities along a last axis, in float64. Not from `log_prob`, which turns 0 into 1e-7."""
    if is_customised(fn):
        return _from_log_prob(fn, categories)
    if isinstance(fn, td.OneHotCategorical):
        fn = fn._categorical
    from_probs = "probs" in vars(fn)
    if isinstance(fn, td.Bernoulli):
        if from_probs:
            probs = fn.probs.double()
            return torch.stack([1 - probs, probs], dim=-1)
        return torch.stack([-fn.logits, fn.logits], dim=-1).double().sigmoid()
    if isinstance(fn, td.Categorical):
        probs = fn.probs.double() if from_probs else fn.logits.double().exp()
        if probs.shape[-1] < categories:
            probs = torch.nn.functional.pad(probs, (0, categories - probs.shape[-1]))
    elif isinstance(fn, td.Binomial):
        counts, trials = torch.arange(categories).double(), fn.total_count.double()[..., None]
        chance = (fn.probs.double() if from_probs else fn.logits.double().sigmoid())[..., None]
        ways = (trials + 1).lgamma() - (counts + 1).lgamma() - (trials - counts + 1).lgamma()
        probs = torch.where(
            counts <= trials, (ways + xlogy(counts, chance) + xlog1py(trials - counts, -chance)).exp(), 0
        )
    else:
        return _from_log_prob(fn, categories)
    return probs / probs.sum(-1, keepdim=True)


def _from_log_prob(fn: Any, categories: int) -> torch.Tensor:
    counts = torch.arange(float(categories)).reshape(-1, *(1,) * len(fn.batch_shape))
    probs = torch.where(fn.support.check(counts), fn.log_prob(counts).double().exp(), 0).movedim(0, -1)
    return probs / probs.sum(-1, keepdim=True)


def at(probs: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The entries of the last axis at `index`, and 0 where that is no position on it."""
    return torch.where(index[..., None] == torch.arange(probs.shape[-1]), probs, 0).sum(-1)


# All noise is standard normal underneath, so that every sampler works in one space.


def edges(probs: torch.Tensor) -> torch.Tensor:
    """The noise at which each value gives way to the next. Each tail is measured from its own end, for precision."""
    below, above = probs.cumsum(-1)[..., :-1], probs.flip(-1).cumsum(-1).flip(-1)[..., 1:]
    return ndtri(torch.minimum(below, above)).copysign(below - above)


def monotone_choice(edges: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """The value whose stretch of the CDF holds the noise."""
    return (noise.unsqueeze(-1) > edges).sum(-1, dtype=torch.float64)


def monotone_noise(probs: torch.Tensor, index: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """A draw of the noise given that it picked `index`, made from the spare noise."""
    side = torch.arange(probs.shape[-1]) - index[..., None]
    return noise_between((probs * (side < 0)).sum(-1), at(probs, index), (probs * (side > 0)).sum(-1), spare)


def listed(probs: torch.Tensor) -> Quantiles:
    """The values 0, 1, 2 and so on, with these probabilities along a last axis."""
    return Quantiles(
        lambda noise: monotone_choice(edges(probs), noise), partial(monotone_noise, probs), cells=probs.shape[-1]
    )


def gumbel_choice(probs: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Gumbel-max, as a race: each value has an exponential clock that runs at its probability."""
    return (probs / _clocks(noise)).argmax(-1).double()


def gumbel_noise(probs: torch.Tensor, index: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """A draw of the clocks given the winner: the others had time left, and exponentials have no memory."""
    clocks = _clocks(spare)
    is_winner = index[..., None] == torch.arange(probs.shape[-1])
    left = torch.where(is_winner, 0.0, clocks)
    return ndtri(-torch.expm1(-torch.addcmul(left, (clocks - left).sum(-1, keepdim=True), probs)))


def _clocks(noise: torch.Tensor) -> torch.Tensor:
    """Standard exponential times. Only a short one can win, so only those need all their digits."""
    return (-torch.log1p(-normal_cdf(noise))).clamp(1e-300, 1e3)
