"""Score a site's fixed value, with the checks that Pyro's validation would have made."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import distributions as td

from ppl_cf.model.distributions import finite
from ppl_cf.model.program import is_all_finite, only_where
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Statement, has_valid_parameters


def position(site: Site, value: torch.Tensor) -> torch.Tensor:
    """Where a value stands in the site's list; -1 for a vector that is not one-hot."""
    if not site.event_dim:
        return value
    one_hot = (value.sum(-1) == 1) & (value.abs().sum(-1) == 1) & (value.amax(-1) == 1)
    return torch.where(value.isnan().any(-1), torch.nan, torch.where(one_hot, value.argmax(-1), -1).double())


def _log_prob(fn: Any, value: torch.Tensor) -> torch.Tensor:
    if isinstance(fn, dist.ZeroInflatedDistribution) and not fn.support.is_discrete:
        # Pyro adds the density at 0 to the probability of 0.
        return torch.where(value == 0, fn.gate.log(), (-fn.gate).log1p() + _log_prob(fn.base_dist, value))
    return only_where(_in_support(fn, value), fn.log_prob(value), -torch.inf)


def _in_support(fn: Any, value: torch.Tensor) -> torch.Tensor:
    """A transformed distribution declares all that its transform can reach, which may be more than its base allows."""
    inside = fn.support.check(value)
    if type(fn).log_prob is td.TransformedDistribution.log_prob:
        base = _in_support(fn.base_dist, td.ComposeTransform(fn.transforms).inv(value))
        inside = inside & base.reshape(*inside.shape, -1).all(-1)
    return inside


def log_density(statement: Statement, site: Site) -> torch.Tensor:
    """By element: 0 where no value is fixed, -inf outside the support, NaN for invalid parameters."""
    fn, value = statement.fn, statement.fixed.expand(site.shape)
    if site.categories:
        density = finite.at(finite.probabilities(fn, site.categories), position(site, value)).log()
    else:
        dtype = site.example.dtype if site.example.is_floating_point() else torch.get_default_dtype()
        density = _log_prob(fn, value.to(dtype)).double()
        if not site.observed and isinstance(fn, dist.Multinomial | dist.DirichletMultinomial):
            density = torch.where(value.sum(-1) == fn.total_count, density, -torch.inf)
    density = only_where(has_valid_parameters(fn), density, torch.nan)
    if not is_all_finite(value):
        density = torch.where(value.isnan().reshape(*site.batch_shape, -1).all(-1), 0.0, density)
    if isinstance(scale := statement.message["scale"], float):
        return density if scale == 1 else density * scale
    scale = torch.as_tensor(scale)
    return density * scale.reshape(scale.shape + (1,) * (statement.message["fn"].event_dim - site.event_dim))
