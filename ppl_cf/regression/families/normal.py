"""Any real number: normal noise with a varying spread, bent to any skew and tails."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_cf.regression.families.family import Family, Parameters, expectation, nodes

# A tail grows as a power of normal noise, from 1/4 (nearly cut off) to 4 (outliers of a thousand deviations).
_MOST_LOG_POWER = math.log(4)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Bend:
    """The sinh-arcsinh map of Jones and Pewsey (2009), with a power for each tail. At zeros it is the identity."""

    skew: Tensor
    lower_tail: Tensor
    upper_tail: Tensor

    def _power(self, side: Tensor) -> Tensor:
        tail = torch.where(side < 0, self.lower_tail, self.upper_tail)
        return (_MOST_LOG_POWER * (tail / (2 * _MOST_LOG_POWER)).tanh()).exp()

    def __call__(self, noise: Tensor) -> Tensor:
        angle = noise.asinh() + self.skew
        power = self._power(angle)
        return (power * angle).sinh() / power

    def inverse(self, bent: Tensor) -> Tensor:
        power = self._power(bent)
        return ((power * bent).asinh() / power - self.skew).sinh()

    def log_prob(self, bent: Tensor) -> Tensor:
        power = self._power(bent)
        squared = ((power * bent).asinh() / power - self.skew).sinh().square()
        return 0.5 * (squared.log1p() - (power * bent).square().log1p() - squared) - _LOG_ROOT_TWO_PI

    def gradient(self, bent: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """That of `log_prob`, by the value and by each field. Fitting spends most of its time here."""
        power = self._power(bent)
        scaled = power * bent
        angle, inverse_square = scaled.asinh() / power, 1 / (1 + scaled.square())
        by_skew = (angle - self.skew).tanh() * (angle - self.skew).sinh().square()
        by_value = -by_skew * inverse_square.sqrt() - power * scaled * inverse_square
        by_tail = (by_value * bent + by_skew * angle) * (1 - (power.log() / _MOST_LOG_POWER).square()) / 2
        return by_value, by_skew, by_tail * (bent < 0), by_tail * (bent >= 0)

    def at_nodes(self) -> Tensor:
        return Bend(self.skew[..., None], self.lower_tail[..., None], self.upper_tail[..., None])(nodes(self.skew))

    def mean(self) -> Tensor:
        return expectation(self.at_nodes())


@dataclass(frozen=True)
class Normal(Family):
    """The mean is `centre + unit * parameters[0]`, and the noise has mean zero and the scale `unit * exp(spread)`."""

    centre: float = 0.0
    unit: float = 1.0

    predictors = ("mean", "spread")
    shapes = ("skew", "lower tail", "upper tail")

    def mean(self, parameters: Parameters) -> Tensor:
        return self.centre + self.unit * parameters[0]

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        bend = Bend(*parameters[2:])
        return self.centre + self.unit * (parameters[0] + parameters[1].exp() * (bend(noise) - bend.mean()))

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return Bend(*parameters[2:]).inverse(self._bent(parameters, value))

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        return Bend(*parameters[2:]).log_prob(self._bent(parameters, value)) - parameters[1] - math.log(self.unit)

    def _bent(self, parameters: Parameters, value: Tensor) -> Tensor:
        residual = (value - self.centre) / self.unit - parameters[0]
        return residual * (-parameters[1]).exp() + Bend(*parameters[2:]).mean()
