"""Score a site's fixed value, with the checks that Pyro's validation would have made."""

import pyro.distributions as dist
import torch

from ppl_cf.model.distributions import finite, scoring
from ppl_cf.model.program import is_all_finite, only_where
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Statement, has_valid_parameters


def position(site: Site, value: torch.Tensor) -> torch.Tensor:
    """Where a value stands in the site's list; -1 for a vector that is not one-hot."""
    if not site.event_dim:
        return value
    one_hot = (value.sum(-1) == 1) & (value.abs().sum(-1) == 1) & (value.amax(-1) == 1)
    return torch.where(value.isnan().any(-1), torch.nan, torch.where(one_hot, value.argmax(-1), -1).double())


def log_density(statement: Statement, site: Site) -> torch.Tensor:
    """By element: 0 where no value is fixed or it is masked, -inf outside the support, NaN for invalid parameters."""
    fn, value = statement.fn, site.fixed(statement)
    if site.categories:
        density = finite.at(finite.probabilities(fn, site.categories), position(site, value)).log()
    else:
        dtype = site.example.dtype if site.example.is_floating_point() else torch.get_default_dtype()
        density = scoring.log_prob(fn, value.to(dtype))
        if not site.observed and isinstance(fn, dist.Multinomial | dist.DirichletMultinomial):
            density = torch.where(value.sum(-1) == fn.total_count, density, -torch.inf)
    density = only_where(has_valid_parameters(fn), density, torch.nan)
    if not is_all_finite(value):
        density = torch.where(value.isnan().reshape(*site.batch_shape, -1).all(-1), 0.0, density)
    if statement.masks and site.observation is not None:  # masks do not hide what the question observes
        is_dropped = ~statement.unmasked(site.shape) & ~torch.tensor(site.observation).isnan()
        density = torch.where(is_dropped.reshape(*site.batch_shape, -1).all(-1), 0.0, density)
    if isinstance(scale := statement.message["scale"], float):
        return density if scale == 1 else density * scale
    scale = torch.as_tensor(scale)
    return density * scale.reshape(scale.shape + (1,) * (statement.message["fn"].event_dim - site.event_dim))
