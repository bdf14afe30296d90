"""Another family, with a probability of its own for a value at one end of it, such as zero."""

from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr, ndtri

from ppl_cf.model.distributions.finite import noise_between
from ppl_cf.regression.families.family import Family, Parameters

_FAR = 30.0  # normal noise beyond which tail probabilities come close to underflow


@dataclass(frozen=True)
class Hurdle(Family):
    """The value is `end`, with log odds of `log_odds` plus the last predictor, and otherwise from `inner`.

    `side` is -1 if the end lies below the other values, and 1 if above.
    """

    inner: Family
    log_odds: float = 0.0
    end: float = 0.0
    side: int = -1

    @property
    def predictors(self) -> tuple[str, ...]:
        return (*self.inner.predictors, f"odds of {self.end:g}")

    @property
    def shapes(self) -> tuple[str, ...]:
        return self.inner.shapes

    @property
    def support(self) -> Any:
        support = self.inner.support
        return constraints.nonnegative if support is constraints.positive else support

    def _split(self, parameters: Parameters) -> tuple[Tensor, Parameters]:
        """The log odds of the end, and the parameters of the inner family."""
        at = len(self.inner.predictors)
        return self.log_odds + parameters[at], (*parameters[:at], *parameters[at + 1 :])

    def mean(self, parameters: Parameters) -> Tensor:
        log_odds, inner = self._split(parameters)
        return log_odds.sigmoid() * self.end + (-log_odds).sigmoid() * self.inner.mean(inner)

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        elsewhere = logsigmoid(-log_odds) + self.inner.log_prob(inner, value)
        return torch.where(value == self.end, logsigmoid(log_odds), elsewhere)

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        outward = -self.side * noise  # it grows away from the end
        beyond = (log_ndtr(-outward.clamp(max=_FAR)) - logsigmoid(-log_odds)).exp()
        at_end = beyond >= 1
        inner_outward = (outward - _FAR).relu() - ndtri(torch.where(at_end, 0.5, beyond))
        return torch.where(at_end, self.end, self.inner.value(inner, -self.side * inner_outward))

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        log_odds, inner = self._split(parameters)
        at_end, chance, rest = value == self.end, log_odds.sigmoid(), (-log_odds).sigmoid()
        middle = self.inner.value(inner, torch.zeros_like(value)).detach()
        inner_outward = -self.side * self.inner.noise(inner, torch.where(at_end, middle, value), spare)
        outward = (inner_outward - _FAR).relu() - ndtri(rest * log_ndtr(-inner_outward.clamp(max=_FAR)).exp())
        return -self.side * torch.where(at_end, noise_between(0 * rest, chance, rest, -self.side * spare), outward)
