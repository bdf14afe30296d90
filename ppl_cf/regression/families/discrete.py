"""Counts, yes or no, and labels with or without an order. Each is one of Pyro's own distributions."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ppl_cf.model.distributions import finite
from ppl_cf.model.distributions.quantiles import quantiles
from ppl_cf.regression.families.family import Family, Parameters
from ppl_cf.regression.families.links import LOG_MEAN

_LEAST_DISPERSION = 1e-4  # as good as Poisson; below it the log density loses its digits
_WIDE = 5.0  # in log odds


class _Discrete(Family):
    is_discrete = True

    @abstractmethod
    def distribution(self, parameters: Parameters) -> Any: ...

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        return self.distribution(parameters).log_prob(value)


@dataclass(frozen=True)
class Count(_Discrete):
    """Negative binomial: the variance is `mean + exp(dispersion) * mean**2`."""

    unit: float = 1.0
    link: str = "log"

    predictors = ("mean", "dispersion")

    def mean(self, parameters: Parameters) -> Tensor:
        return self.unit * LOG_MEAN[self.link](parameters[0]).exp()

    def distribution(self, parameters: Parameters) -> Any:
        dispersion = parameters[1].exp() + _LEAST_DISPERSION
        logits = math.log(self.unit) + LOG_MEAN[self.link](parameters[0]) + dispersion.log()
        return dist.NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def information(self, parameters: Parameters) -> Tensor:
        mean, step = self.mean(parameters), 1e-6
        slope = (self.mean([parameters[0] + step]) / mean).log() / step
        excess = mean * parameters[1].exp()  # of the variance over Poisson's, as a share of that
        of_dispersion = 0.5 * (excess / (1 + excess)).square() / (1 + parameters[1].exp()).sqrt()
        return torch.stack([slope.square() * mean / (1 + excess), of_dispersion], -1).diag_embed().movedim(0, -1)

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        return quantiles(self.distribution(parameters)).value(noise)  # type: ignore[union-attr]

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return quantiles(self.distribution(parameters)).noise(value, spare)  # type: ignore[union-attr, misc]


class _Listed(_Discrete):
    """The values 0, 1, 2 and so on of a short list."""

    def probabilities(self, parameters: Parameters) -> Tensor:
        distribution = self.distribution(parameters)
        return finite.probabilities(distribution, finite.count_categories(distribution))

    def mean(self, parameters: Parameters) -> Tensor:
        probabilities = self.probabilities(parameters)
        return (probabilities * torch.arange(probabilities.shape[-1])).sum(-1).to(parameters[0].dtype)

    def information(self, parameters: Parameters) -> Tensor:
        probabilities = self.probabilities(parameters).T
        scores = self.score(parameters, torch.arange(len(probabilities), dtype=probabilities.dtype)[:, None])
        return torch.einsum("pkn,qkn->pqn", scores * probabilities, scores)

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        return finite.monotone_choice(finite.edges(self.probabilities(parameters)), noise)

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return finite.monotone_noise(self.probabilities(parameters), value, spare)


@dataclass(frozen=True)
class Binary(_Listed):
    """The log odds of 1 are `log_odds` plus the predictor."""

    log_odds: float = 0.0

    predictors = ("mean",)

    def distribution(self, parameters: Parameters) -> Any:
        return dist.Bernoulli(logits=self.log_odds + parameters[0], validate_args=False)


@dataclass(frozen=True)
class Ordered(_Listed):
    """Proportional odds: logistic noise about the predictor, cut at thresholds that start from `cuts`."""

    cuts: tuple[float, ...]

    predictors = ("location",)

    @property
    def shapes(self) -> tuple[str, ...]:
        return tuple(f"width of {label}" for label in range(1, len(self.cuts)))

    def distribution(self, parameters: Parameters) -> Any:
        start = torch.tensor(self.cuts, dtype=parameters[0].dtype)
        # The very wide step before a label that was never seen changes by no more than an ordinary one.
        changes = torch.stack(torch.broadcast_tensors(*parameters[1:]), dim=-1).expm1()
        widths = start.diff() + start.diff().clamp(max=_WIDE) * changes
        cuts = pad(widths.cumsum(-1), (1, 0))
        middle = int(np.abs(self.cuts).argmin())  # the widths leave this cut where it is
        cuts = cuts - (cuts[..., middle] - start[middle] + parameters[0])[..., None]
        # A difference of two logistic functions, as a product, which keeps its digits in both tails.
        sides = pad(logsigmoid(cuts), (0, 1)) + pad(logsigmoid(-cuts), (1, 0))
        return dist.Categorical(logits=sides + pad((-(-widths).expm1()).log(), (1, 1)), validate_args=False)


@dataclass(frozen=True)
class Unordered(_Listed):
    """Each label has a predictor, which is added to its log share."""

    log_shares: tuple[float, ...]

    @property
    def predictors(self) -> tuple[str, ...]:
        return tuple(f"label {label}" for label in range(len(self.log_shares)))

    def distribution(self, parameters: Parameters) -> Any:
        logits = torch.stack(torch.broadcast_tensors(*parameters), dim=-1)
        return dist.Categorical(logits=logits + torch.tensor(self.log_shares, dtype=logits.dtype), validate_args=False)

    def information(self, parameters: Parameters) -> Tensor:
        chances = self.probabilities(parameters)
        return (chances.diag_embed() - chances[:, None] * chances[:, :, None]).movedim(0, -1)
