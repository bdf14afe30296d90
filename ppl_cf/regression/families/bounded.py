"""Positive numbers and shares: the normal family, on the scale of their logarithm or logit."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor

from ppl_cf.regression.families.family import Family, Parameters
from ppl_cf.regression.families.normal import Normal


@dataclass(frozen=True)
class Bounded(Family):
    """Values above 0 and, unless it is None, below `upper`. The first predictor is the mean on the open scale."""

    open_scale: Normal
    upper: float | None = None

    predictors = ("location", "spread")
    shapes = Normal.shapes

    @property
    def support(self) -> Any:
        return constraints.positive if self.upper is None else constraints.interval(0.0, self.upper)

    def opened(self, value: Tensor) -> Tensor:
        return value.log() if self.upper is None else value.log() - (self.upper - value).log()

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        opened = self.open_scale.value(parameters, noise)
        return opened.exp() if self.upper is None else self.upper * opened.sigmoid()

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return self.open_scale.noise(parameters, self.opened(value.clamp(0, self.upper)), spare)

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        inside = (value > 0) & (value < (self.upper or math.inf))
        value = torch.where(inside, value, (self.upper or 2.0) / 2)  # so that no gradient meets the log of zero
        log_slope = -value.log() if self.upper is None else -(value * (1 - value / self.upper)).log()
        return torch.where(inside, self.open_scale.log_prob(parameters, self.opened(value)) + log_slope, -torch.inf)
