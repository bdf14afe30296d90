"""The effect model as a Pyro program.

Covariates become a representation Phi. The treatment picks an arm. That arm's head, together with a head that all arms
share, turns Phi into the mean of the outcome, which is drawn from its family.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_cf.effects.features import smooth
from ppl_cf.effects.features.discrepancy import imbalance
from ppl_cf.effects.features.representation import MAX_PROJECTION
from ppl_cf.effects.priors import PRIORS
from ppl_cf.regression.families import Family

DIRECTIONS, WAVES = 3, 10
CURVE_FEATURES = 2 + WAVES  # a line, a bend and waves
HEAD_DRAWS = 32  # for each draw of Phi, which costs far more


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows, sorted by arm.

    `x` holds their covariates and `given` the features of Phi that are not learned, both as (., rows). `context` is
    what the shape of the noise may depend on, and `weight` is how many rows each stands for.
    """

    x: Tensor
    given: Tensor
    propensities: Tensor
    arm: Tensor
    y: Tensor
    context: Tensor
    weight: Tensor


class Hyperparameters(NamedTuple):
    """What SVI fits besides the guide: prior scales, which prune what is not needed, and the shape of the noise."""

    direction_scales: Tensor
    head_scales: Tensor
    noise: Tensor
    shapes: Tensor


class Story:
    """The model. Weight k of the heads multiplies the feature `feature[k]`, and counts `load[a, k]` times in arm a.

    A batch holds one in `stride` of the rows.
    """

    def __init__(self, family: Family, centres: list[Tensor], feature: Tensor, load: Tensor, balance: float):
        self.family, self.centres, self.feature, self.load, self.balance = family, centres, feature, load, balance
        self.phi = lru_cache(maxsize=1)(self._phi)  # the guide has just computed it

    def __call__(self, batch: Batch, hyper: Hyperparameters, stride: float) -> None:
        # The representation: a few directions, how fast the outcome may grow along each, and each covariate's
        # relevance to two Gaussian processes.
        directions = pyro.sample("directions", dist.Normal(0.0, hyper.direction_scales).to_event(2))
        rates = pyro.sample("rates", dist.Normal(torch.zeros(DIRECTIONS), PRIORS.growth_rate).to_event(1))
        log_relevance = pyro.sample("log_relevance", relevance_prior(len(batch.x)).to_event(2))
        phi = self.phi(batch, directions, rates, log_relevance)

        with pyro.plate("rows", len(batch.y), dim=-1), pyro.poutine.scale(scale=stride * batch.weight):
            arm = pyro.sample("treatment", dist.Categorical(batch.propensities), obs=batch.arm)

        with pyro.plate("draws", HEAD_DRAWS, dim=-2), pyro.poutine.scale(scale=stride / HEAD_DRAWS):
            heads = pyro.sample("heads", dist.Normal(0.0, hyper.head_scales).to_event(1))
            mean = self._apply(heads.squeeze(-2), phi, arm)
            scatter = (hyper.noise[:, arm] * batch.context.T).sum(-1)
            with pyro.plate("outcomes", len(batch.y), dim=-1), pyro.poutine.scale(scale=batch.weight):
                pyro.sample("outcome", self.family.distribution([mean, *scatter, *hyper.shapes]), obs=batch.y)

        if self.balance:
            lines, kernels = phi[:DIRECTIONS], phi[DIRECTIONS * CURVE_FEATURES : -len(batch.given)]
            discrepancy = imbalance(torch.cat([lines, kernels]).T, arm, len(self.load))
            pyro.factor("balance", -self.balance * stride * len(arm) * discrepancy)

    def _phi(self, batch: Batch, directions: Tensor, rates: Tensor, log_relevance: Tensor) -> Tensor:
        """As (features, rows): lines, bends and waves along the directions, two kernels, and the given features."""
        z = directions @ batch.x
        z = ((z - z.mean(1, keepdim=True)) / (z.std(1, keepdim=True) + 1e-6)).clamp(-MAX_PROJECTION, MAX_PROJECTION)
        parts = [z, smooth.bends(z, rates), smooth.waves(z, WAVES).flatten(0, 1)]
        for centres, relevance in zip(self.centres, log_relevance.exp(), strict=True):
            parts.append(smooth.whitener(centres, relevance).float() @ smooth.kernel(centres, batch.x, relevance))
        return torch.cat([*parts, batch.given])

    def _apply(self, heads: Tensor, phi: Tensor, arm: Tensor) -> Tensor:
        """Phi times the heads of each row's arm, as (draws, rows)."""
        arms = len(self.load)
        by_arm = torch.zeros(arms, len(heads), len(phi)).index_add(2, self.feature, self.load[:, None] * heads)
        rows_by_arm = phi.split(arm.bincount(minlength=arms).tolist(), dim=1)
        return torch.cat([weights @ rows for weights, rows in zip(by_arm, rows_by_arm, strict=True)], dim=1)


def relevance_prior(covariates: int) -> dist.Logistic:
    """For the shared head's kernel and for the arms'."""
    usual = torch.full((2, covariates), np.log(PRIORS.total_relevance / covariates))
    return dist.Logistic(usual, PRIORS.log_relevance_scale)
