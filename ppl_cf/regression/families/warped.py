"""Measurements, amounts and bounded shares: location, spread and skew on a scale that suits the column."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ppl_cf.regression.families.family import Family, Parameters, expectation, nodes
from ppl_cf.regression.families.normal import Bend

_MEAN_PER_SKEW = 1.354  # E sqrt(1 + z^2). Taking it out leaves the location close to the mean


@dataclass(frozen=True)
class Warp:
    """A rising map of the real line: the sum of `asinh((value - end) / softness)` over the ends, if there are any.

    With little softness, one end makes a logarithm and two a logit, but a value beyond an end is only very unlikely.
    With much, one end tames heavy tails. The result is then interpolated from `knots` to `scores`, if there are any.
    Outside the `span`, the sum goes on straight, so that values do not grow exponentially and overflow down a chain.
    """

    ends: tuple[float, ...] = ()
    softness: float = 1.0
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    span: tuple[float, ...] = ()

    def _held(self, value: Tensor) -> Tensor:
        return value.clamp(self.span[0], self.span[1]) if self.span else value

    def _opened(self, value: Tensor) -> Tensor:
        if not self.ends:
            return value
        held = self._held(value)
        opened = reduce(torch.add, (((held - end) / self.softness).asinh() for end in self.ends))
        return opened + (value - held) * self._slope(held) if self.span else opened

    def _slope(self, held: Tensor) -> Tensor:
        softness = torch.tensor(self.softness, dtype=held.dtype)
        return reduce(torch.add, (1 / (held - end).hypot(softness) for end in self.ends))

    def __call__(self, value: Tensor) -> Tensor:
        opened = self._opened(value)
        return _interpolate(opened, self.knots, self.scores)[0] if self.knots else opened

    def log_slope(self, value: Tensor) -> Tensor:
        slope = self._slope(self._held(value)) if self.ends else torch.ones_like(value)
        if self.knots:
            slope = slope * _interpolate(self._opened(value), self.knots, self.scores)[1]
        return slope.log()

    def inverse(self, warped: Tensor) -> Tensor:
        opened = _interpolate(warped, self.scores, self.knots)[0] if self.knots else warped
        if not self.ends:
            return opened
        if not self.span:
            return self._closed(opened)
        lowest, highest = self._opened(torch.tensor(self.span, dtype=opened.dtype))
        inside = opened.clamp(lowest, highest)
        held = self._closed(inside)
        return held + (opened - inside) / self._slope(held)

    def _closed(self, opened: Tensor) -> Tensor:
        if len(self.ends) == 2:
            # The two terms' sum is known, and their sinhs differ by the gap between the ends, which gives each.
            gap = (self.ends[1] - self.ends[0]) / self.softness
            opened = opened / 2 + (gap / (2 * (opened / 2).cosh())).asinh()
        return self.ends[0] + self.softness * opened.sinh()


def _interpolate(point: Tensor, knots: tuple[float, ...], heights: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The height and slope of a broken line, whose first and last pieces go on for ever."""
    xs, ys = (torch.tensor(part, dtype=point.dtype) for part in (knots, heights))
    piece = torch.bucketize(point.contiguous(), xs[1:-1])
    slope = (ys.diff() / xs.diff())[piece]
    return ys[piece] + slope * (point - xs[piece]), slope


@dataclass(frozen=True)
class Warped(Family):
    """The warped value is `centre + unit * (location + exp(spread) * noise)`, with the noise bent to its shape."""

    warp: Warp = Warp()
    centre: float = 0.0
    unit: float = 1.0

    predictors = ("location", "spread", "skew")
    shapes = ("lower tail", "upper tail")

    @property
    def is_linear(self) -> bool:
        return not self.warp.ends

    def value(self, parameters: Parameters, noise: Tensor) -> Tensor:
        residual = parameters[1].exp() * (Bend(*parameters[2:])(noise) - _MEAN_PER_SKEW * parameters[2])
        return self.warp.inverse(self.centre + self.unit * (parameters[0] + residual))

    def noise(self, parameters: Parameters, value: Tensor, spare: Tensor) -> Tensor:
        return Bend(*parameters[2:]).inverse(self._bent(parameters, value))

    def log_prob(self, parameters: Parameters, value: Tensor) -> Tensor:
        log_slope = self.warp.log_slope(value) - parameters[1] - math.log(self.unit)
        return Bend(*parameters[2:]).log_prob(self._bent(parameters, value)) + log_slope

    def _bent(self, parameters: Parameters, value: Tensor) -> Tensor:
        residual = (self.warp(value) - self.centre) / self.unit - parameters[0]
        return residual * (-parameters[1]).exp() + _MEAN_PER_SKEW * parameters[2]

    def score(self, parameters: Parameters, value: Tensor) -> Tensor:
        bent = self._bent(parameters, value)
        by_value, by_skew, *by_tails = Bend(*parameters[2:]).gradient(bent)
        by_spread = -1 - by_value * (bent - _MEAN_PER_SKEW * parameters[2])
        by_location = -by_value * (-parameters[1]).exp()
        return torch.stack([by_location, by_spread, by_skew + _MEAN_PER_SKEW * by_value, *by_tails])

    def information(self, parameters: Parameters) -> Tensor:
        """That of the average shape, scaled by each row's spread."""
        zero = torch.zeros((), dtype=parameters[0].dtype)
        standard = [zero, zero, *(parameter.mean() for parameter in parameters[2:])]
        scores = Warped().score(standard, Warped().value(standard, nodes(zero)))
        scales = torch.ones(len(parameters), len(parameters[1]), dtype=zero.dtype)
        scales[0] = (-parameters[1]).exp()
        return expectation(scores[:, None] * scores)[..., None] * scales[:, None] * scales
