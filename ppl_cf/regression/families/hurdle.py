"""Another family, with a probability of its own for one value, such as zero."""

from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import ndtri

from ppl_cf.model.distributions.noise import noise_between, normal_cdf
from ppl_cf.regression.families.family import Family, Parameters

_FAR = 11.0  # beyond this noise a tail's probability could underflow, so the noise goes on at a slope of one
# A tail that faces the special value lies in the middle of the CDF, where floats cannot tell its far points apart.
# So beyond this noise, which has a chance of 3e-7, it is squeezed.
_NEAR, _SQUEEZE = 5.0, 8.0


def _squeezed(inward: Tensor) -> Tensor:
    return inward.clamp(max=_NEAR) + (_SQUEEZE * (inward - _NEAR).relu()).log1p() / _SQUEEZE


def _unsqueezed(inward: Tensor) -> Tensor:
    return inward.clamp(max=_NEAR) + (_SQUEEZE * (inward - _NEAR).relu()).expm1() / _SQUEEZE


@dataclass(frozen=True)
class Hurdle(Family):
    """The value is `at`, with log odds of `log_odds` plus the last predictor, and otherwise from `inner`."""

    inner: Family
    log_odds: float = 0.0
    at: float = 0.0

    @property
    def point_masses(self) -> tuple[float, ...]:
        return (*self.inner.point_masses, self.at)

    @property
    def is_linear(self) -> bool:
        return self.inner.is_linear

    @property
    def predictors(self) -> tuple[str, ...]:
        return (*self.inner.predictors, f"odds of {self.at:g}")

    @property
    def shapes(self) -> tuple[str, ...]:
        return self.inner.shapes

    @property
    def support(self) -> Any:
        return constraints.nonnegative if self.inner.support is constraints.positive else self.inner.support

    def _split(self, parameters: Parameters) -> tuple[Tensor, Parameters]:
        """The log odds of the special value, and the parameters of the inner family."""
        last = len(self.inner.predictors)
        return self.log_odds + parameters[last], (*parameters[:last], *parameters[last + 1 :])

    def mean(self, parameters: Parameters) -> Tensor:
        log_odds, inner = self._split(parameters)
        return log_odds.sigmoid() * self.at + (-log_odds).sigmoid() * self.inner.mean(inner)

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        elsewhere = logsigmoid(-log_odds) + self.inner.log_prob(inner, value)
        return torch.where(value == self.at, logsigmoid(log_odds), elsewhere)

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        rest = (-log_odds).sigmoid()
        split = self.inner.noise(inner, torch.tensor(self.at, dtype=rest.dtype), torch.zeros(()))
        edge = -ndtri(rest * normal_cdf(torch.tensor(-_FAR, dtype=rest.dtype)))

        def outward(noise: Tensor) -> Tensor:
            """The inner noise that has as much of the distribution above it; -inf if there is not that much."""
            tail = normal_cdf(-noise.minimum(edge)) / rest
            within = (noise - edge).relu() - _unsqueezed(ndtri(torch.where(tail < 1, tail, 0.5)))
            return torch.where(tail < 1, within, -torch.inf)

        below, above = -outward(-noise), outward(noise)
        within = torch.where(below < split, below, torch.where(above > split, above, 0.0))
        return torch.where((below < split) | (above > split), self.inner.value(inner, within), self.at)

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        rest, side = (-log_odds).sigmoid(), torch.where(value < self.at, -1.0, 1.0)
        within = self.inner.noise(inner, value, spare)
        tail = rest * normal_cdf(_squeezed(-(side * within).clamp(max=_FAR)))
        outward = (side * within - _FAR).relu() - ndtri(tail)
        below, above = rest * normal_cdf(_squeezed(within)), rest * normal_cdf(_squeezed(-within))
        special = noise_between(below, log_odds.sigmoid() + (rest - below - above).relu(), above, spare)
        return torch.where(value == self.at, special, side * outward)
