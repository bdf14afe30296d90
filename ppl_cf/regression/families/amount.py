"""Amounts, with or without a mass at zero, set by their mean."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from ppl_cf.regression.families.family import Family, Parameters, expectation
from ppl_cf.regression.families.hurdle import Hurdle
from ppl_cf.regression.families.links import LOG_MEAN
from ppl_cf.regression.families.normal import Bend, Normal

_HEAVIEST_TAIL = 0.5  # with a heavier upper tail on the log scale, the mean would rest on values that are never seen


class _LogNormal(Family):
    """The exponential of the normal family."""

    predictors, shapes, support = Normal.predictors, Normal.shapes, constraints.positive

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        return Normal().value(parameters, noise).exp()

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return torch.where(value > 0, Normal().noise(parameters, _log(value), spare), -torch.inf)

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        return torch.where(value > 0, Normal().log_prob(parameters, _log(value)) - _log(value), -torch.inf)


def _log(value: Tensor) -> Tensor:
    """Zero where there is no logarithm, so that no gradient meets an infinity."""
    return torch.where(value > 0, value, 1.0).log()


@dataclass(frozen=True)
class Amount(Family):
    """The first predictor alone sets the mean, zeros included; the others only shape the distribution around it.

    So the mean can be fitted by quasi-likelihood, which is right even if the shape is wrong. `zero_log_odds` is None
    for a column with no zeros.
    """

    unit: float = 1.0
    zero_log_odds: float | None = None
    link: str = "log"

    shapes = Normal.shapes

    @property
    def _by_location(self) -> Family:
        positive = _LogNormal()
        return positive if self.zero_log_odds is None else Hurdle(positive, self.zero_log_odds)

    @property
    def predictors(self) -> tuple[str, ...]:
        return ("mean", *self._by_location.predictors[1:])

    @property
    def support(self) -> Any:
        return self._by_location.support

    @property
    def point_masses(self) -> tuple[float, ...]:
        return self._by_location.point_masses

    def mean(self, parameters: Parameters) -> Tensor:
        return self.unit * LOG_MEAN[self.link](parameters[0]).exp()

    def _located(self, parameters: Parameters) -> Parameters:
        """The parameters, with the mean of the logarithm in place of the mean."""
        predictor, spread, *zero, skew, lower_tail, upper_tail = parameters
        upper_tail = _HEAVIEST_TAIL - softplus(_HEAVIEST_TAIL - upper_tail, beta=16)
        bend = Bend(skew, lower_tail, upper_tail)
        logs = spread.exp()[..., None] * (bend.at_nodes() - bend.mean()[..., None])
        peak = logs[..., -1].detach() / 2  # taken out, lest the exponential overflow
        location = LOG_MEAN[self.link](predictor) - expectation((logs - peak[..., None]).exp()).log() - peak
        if self.zero_log_odds is not None:
            location = location - logsigmoid(-self.zero_log_odds - zero[0])
        return location + math.log(self.unit), spread, *zero, skew, lower_tail, upper_tail

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        return self._by_location.log_prob(self._located(parameters), value)

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        return self._by_location.value(self._located(parameters), noise)

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return self._by_location.noise(self._located(parameters), value, spare)
