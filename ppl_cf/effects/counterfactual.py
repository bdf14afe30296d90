"""A unit's outcome under another treatment, by Pearl's three steps, for all posterior draws at once."""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine

from ppl_cf.isolation import isolated


def continuous_unit(means: torch.Tensor, scales: torch.Tensor, received: torch.Tensor) -> torch.Tensor:
    """The outcome is its arm's mean plus its arm's scale times the unit's own noise."""
    arm = pyro.deterministic("treatment", received)
    noise = pyro.sample("noise", dist.Normal(0.0, 1.0))
    return pyro.deterministic("outcome", _pick(means, arm) + scales[arm] * noise)


def binary_unit(means: torch.Tensor, scales: torch.Tensor, received: torch.Tensor) -> torch.Tensor:
    """The event happens if the unit's uniform noise lies below its arm's chance.

    An outcome only confines the noise to a range, so the site holds the range and the result is a probability.
    """
    arm = pyro.deterministic("treatment", received)
    low, high = pyro.sample("noise", dist.Delta(torch.tensor([0.0, 1.0])))
    return pyro.deterministic("outcome", ((_pick(means, arm) - low) / (high - low)).clamp(0, 1))


def counterfactual_draws(
    means: np.ndarray, scales: np.ndarray, arm: np.ndarray, y: np.ndarray, other: np.ndarray, binary: bool
) -> np.ndarray:
    """Draws, as (rows, draws), of the outcome in arm `other`. `means` is (arms, rows, draws)."""
    with isolated():
        arguments = torch.tensor(means), torch.tensor(scales), torch.tensor(arm)
        factual, seen = _pick(arguments[0], arguments[2]), torch.tensor(y)[:, None]
        unit: Callable[..., torch.Tensor] = binary_unit if binary else continuous_unit

        # Abduction: the mechanism can be inverted, so given the outcome the noise's posterior is a point.
        if binary:
            chance = factual.clamp(1e-12, 1 - 1e-12)
            noise = torch.stack([(1 - seen) * chance, 1 - seen * (1 - chance)])
        else:
            noise = (seen - factual) / arguments[1][arguments[2]]
        abducted = poutine.trace(lambda: pyro.sample("noise", dist.Delta(noise))).get_trace()
        # Action, then prediction with the same noise.
        acted = pyro.do(unit, {"treatment": torch.tensor(other)})
        return poutine.replay(acted, trace=abducted)(*arguments).numpy()


def _pick(means: torch.Tensor, arm: torch.Tensor) -> torch.Tensor:
    return means[arm, torch.arange(len(arm))]
