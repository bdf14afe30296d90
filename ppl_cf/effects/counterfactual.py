"""A unit's outcome under another treatment, by Pearl's three steps, for all posterior draws at once."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from scipy.special import ndtri
from torch import Tensor

from ppl_cf.effects.features.representation import chunks
from ppl_cf.effects.fitted.noise import in_blocks
from ppl_cf.effects.fitted.posterior import Posterior, interval
from ppl_cf.effects.tables.table import TrainingRows
from ppl_cf.isolation import isolated
from ppl_cf.regression.families import Binary, Family

# From each row's arm to the family and draws of its parameters, each as (rows, draws).
Mechanism = Callable[[np.ndarray], tuple[Family, list[Tensor]]]


def unit(mechanism: Mechanism, received: Tensor) -> Tensor:
    """The outcome is the quantile of its arm's distribution at which the unit's own noise lies.

    For an event, the noise is known only to lie between two ranks, so the result is the event's probability.
    """
    family, parameters = mechanism(pyro.deterministic("treatment", received).numpy())
    parameters = in_blocks(family, parameters)
    noise = pyro.sample("noise", dist.Normal(0.0, 1.0))
    if isinstance(family, Binary):
        low, high = torch.special.ndtr(noise)
        return pyro.deterministic("outcome", ((high - 1 + family.mean(parameters)) / (high - low)).clamp(0, 1))
    return pyro.deterministic("outcome", family.value(parameters, noise))


def counterfactual_draws(mechanism: Mechanism, arm: np.ndarray, y: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Draws, as (rows, draws), of the outcome in arm `other`."""
    with isolated():
        # Abduction. A count or a zero confines the noise to a range, over which the draws are spread evenly.
        family, parameters = mechanism(arm)
        draws, parameters = parameters[0].shape[1], in_blocks(family, parameters)
        seen = torch.tensor(y)[:, None, None].expand_as(parameters[0])
        if isinstance(family, Binary):
            noise = torch.stack([family.noise(parameters, seen, torch.tensor(end)) for end in (-np.inf, np.inf)])
        else:
            spare = torch.tensor(ndtri((np.arange(draws) + 0.5) / draws))[torch.randperm(draws)]
            noise = family.noise(parameters, seen, spare.reshape(seen.shape[1:]))
        abducted = poutine.trace(lambda: pyro.sample("noise", dist.Delta(noise))).get_trace()
        # Action, then prediction with the same noise.
        acted = pyro.do(unit, {"treatment": torch.tensor(other)})
        return poutine.replay(acted, trace=abducted)(mechanism, torch.tensor(arm)).flatten(1).numpy()


def counterfactuals(
    posterior: Posterior, units: TrainingRows, novelty: np.ndarray, other: np.ndarray, prob: float
) -> np.ndarray:
    """The mean and the limits of each unit's outcome in arm `other`, as (3, rows)."""
    outcome, limits = posterior.outcome, np.empty((3, len(other)))
    y = outcome.observed((units.y - outcome.origin) / outcome.unit)
    order = np.lexsort((other, units.arm))
    for rows in (order[part] for part in chunks(0, len(y))):
        mechanism = partial(_distribution, posterior, units.x[:, rows], novelty[rows])
        draws = outcome.origin + outcome.family_unit * counterfactual_draws(
            mechanism, units.arm[rows], y[rows], other[rows]
        )
        if outcome.positive:
            mean, (lower, upper) = (
                draws.mean(1),
                np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], 1, method="nearest"),
            )
            limits[:, rows] = mean, np.minimum(lower, mean), np.maximum(upper, mean)
        else:
            limits[:, rows] = interval(draws, prob, outcome.limits)
    return limits


def _distribution(
    posterior: Posterior, x: np.ndarray, novelty: np.ndarray, arm: np.ndarray
) -> tuple[Family, list[Tensor]]:
    """Rows of one arm share their skew and tails. One copy of those spares a quadrature for each row."""
    family, (mean, *rest) = posterior.distribution(x, novelty, arm)
    return family, [mean, *(each[:1] if (each == each[:1]).all() else each for each in rest)]
