"""The quantiles of any scalar distribution with a density, by adaptive Clenshaw-Curtis quadrature.

The support is mapped onto the line, centred on the mode and squeezed by asinh, so that neither units nor heavy tails
matter. Panels are halved until a polynomial fits each of them. That the total comes to 1 shows that no mass was missed.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppl_cf.errors import ModelError
from ppl_cf.model.distributions.noise import Quantiles, Tails, solve, with_implicit_gradient
from ppl_cf.model.program import is_always

_POINTS = 17  # enough for a panel over which the density changes some thousandfold
_NODES = torch.tensor(chebyshev.chebpts2(_POINTS))
_FIT = torch.tensor(np.linalg.inv(chebyshev.chebvander(_NODES.numpy(), _POINTS - 1)))
_INTEGRATE = torch.tensor(chebyshev.chebint(np.eye(_POINTS), lbnd=-1))
_MAGNITUDES = 10.0 ** torch.arange(-24.0, 24.0, dtype=torch.float64)
_EDGES = torch.tensor([1, 2, 2.5, 3, 4, 6, 10, 16, 24, 40, 80, 160], dtype=torch.float64)  # on each side of the mode
_ZOOMS = 20  # each is fourfold, which finds a mode whose width is 1e-12 of its distance from 0
_ROUNDS, _SPLITS = 40, 8  # a jump in the density needs some 30 halvings
_PRECISION = 1e-8  # of each panel's mass, as a share of the tail that it starts
_SMALLEST_TAIL = 1e-30  # beyond 11 standard deviations
_FAINTEST_SLOPE = 1e-12  # gradients are followed out to 7 standard deviations
_CELLS = 4096


class _Panels(NamedTuple):
    """Along a first axis, and then the distribution's batch."""

    start: Tensor
    stop: Tensor
    series: Tensor  # of the mass from the start, in Chebyshev polynomials along a last axis
    error: Tensor

    @property
    def mass(self) -> Tensor:
        return self.series.sum(-1).clamp(min=0)

    def take(self, index: Tensor) -> "_Panels":
        return _Panels(*(_take(part, index) for part in self))


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.take_along_dim(index.reshape(index.shape + (1,) * (values.dim() - index.dim())), 0)


class Quadrature:
    """`tolerance` is how far from 1 the density may integrate."""

    def __init__(
        self,
        name: str,
        log_density: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
        bounds: tuple[Any, Any] = (None, None),
        tolerance: float = 1e-5,
    ) -> None:
        self.name, self.log_density, self.shape, self.tolerance = name, log_density, shape, tolerance
        self.low, self.high = (None if end is None else torch.as_tensor(end).double() for end in bounds)

    def quantiles(self) -> Quantiles:
        return Quantiles(self.value, self.noise, is_guess=True, cells=_CELLS)

    def noise(self, value: Tensor, _: Any = None) -> Tensor:
        centre, width = self._mode
        place = ((self._onto_line(value) - centre) / width).asinh()
        panels, tails = self._panel_where(lambda panels, _: panels.start <= place, place)
        return self._noise_within(panels, tails, ((place - panels.start) / (panels.stop - panels.start)).clamp(0, 1))

    def value(self, noise: Tensor) -> Tensor:
        panels, tails = self._panel_where(
            lambda panels, tails: Tails(tails.below, tails.above + panels.mass).noise <= noise, noise
        )
        with torch.no_grad():
            ends = torch.zeros_like(panels.start), torch.ones_like(panels.start)
            share = solve(lambda share: self._noise_within(panels, tails, share), noise, *ends)
            centre, width = self._mode
            found, _ = self._off_line(centre + width * panels.start.lerp(panels.stop, share).sinh())
        return with_implicit_gradient(found, noise, self.noise, self.log_density)

    def _panel_where(self, has_begun: Callable[[_Panels, Tails], Tensor], point: Tensor) -> tuple[_Panels, Tails]:
        """The last panel that has begun at each point, and the masses on either side of it."""
        extra = (slice(None), *(None,) * max(point.dim() - len(self.shape), 0))
        panels = _Panels(*(part[extra] for part in self._panels))
        tails = _beside(panels.mass)
        index = (has_begun(panels, tails).sum(0, keepdim=True) - 1).clamp(min=0)
        return _Panels(*(part[0] for part in panels.take(index))), Tails(*(_take(tail, index)[0] for tail in tails))

    @staticmethod
    def _noise_within(panel: _Panels, beside: Tails, share: Tensor) -> Tensor:
        place, last, before = 2 * share - 1, torch.zeros(()), torch.zeros(())
        first, *rest = panel.series.unbind(-1)
        for coefficient in reversed(rest):  # Clenshaw's recurrence
            last, before = coefficient + 2 * place * last - before, last
        passed = torch.where(share < 1, (first + place * last - before).clamp(min=0) * (share > 0), panel.mass)
        return Tails(beside.below + passed, beside.above + (panel.mass - passed).clamp(min=0)).noise

    @cached_property
    def _panels(self) -> _Panels:
        edges = self._column(torch.cat([-_EDGES.flip(0), torch.zeros(1), _EDGES]))
        panels = self._fit(edges[:-1], edges[1:])
        for _ in range(_ROUNDS):
            mass, width = panels.mass.detach(), panels.stop - panels.start
            tail = (torch.minimum(*_beside(mass)) + mass).clamp(min=_SMALLEST_TAIL)
            need = torch.where(width > _PRECISION / 10, panels.error.detach() / (_PRECISION * tail), 0.0)
            # Mass that is missing may hide between the points of any panel, and sooner in a wide one near the mode.
            is_missing = (mass.sum(0) - 1).abs() > self.tolerance
            need = need.clamp(max=2) + is_missing * (2 + width / (1 + panels.start**2))
            wanted = (need > 1).sum(0)
            count = next((count for count in range(_SPLITS) if is_always(wanted <= count)), _SPLITS)
            if not count:
                break
            order = need.argsort(0, descending=True)
            split, kept = panels.take(order[:count]), panels.take(order[count:])
            middle = (split.start + split.stop) / 2
            halves = self._fit(torch.cat([split.start, middle]), torch.cat([middle, split.stop]))
            panels = _Panels(*map(torch.cat, zip(kept, halves, strict=True)))
            panels = panels.take(panels.start.argsort(0))
        total = panels.mass.sum(0)
        if not is_always((total - 1).abs() <= self.tolerance):
            raise ModelError(
                f"The density of {self.name} could not be integrated to 1 for some values of its parameters. Check "
                "them, its support and its log_prob, or give the class from_noise and to_noise methods."
            )
        return panels._replace(series=panels.series / total[..., None])

    def _fit(self, start: Tensor, stop: Tensor) -> _Panels:
        centre, width = self._mode
        half = (stop - start) / 2
        places = start + half * (1 + _NODES.reshape(-1, *(1,) * start.dim()))
        points = (centre + width * places.sinh()).flatten(0, 1)
        density = self._on_line(points).exp()
        if torch.is_grad_enabled():  # where there is next to no density, its gradient may be no number
            matters = density * width > _FAINTEST_SLOPE
            density = torch.where(matters, self._on_line(torch.where(matters, points, centre)).exp(), density.detach())
        series = (density.unflatten(0, (_POINTS, -1)) * width * places.cosh() * half).movedim(0, -1) @ _FIT.T
        start, stop = (end + torch.zeros_like(series[..., 0]) for end in (start, stop))
        return _Panels(start, stop, series @ _INTEGRATE.T, series[..., -2:].abs().sum(-1))

    @cached_property
    def _mode(self) -> tuple[Tensor, Tensor]:
        """Where on the line the density peaks, and how far from there it has fallen."""
        with torch.no_grad():
            points = self._column(torch.cat([-_MAGNITUDES.flip(0), _MAGNITUDES]))
            for _ in range(_ZOOMS):
                best = self._on_line(points).argmax(0, keepdim=True)
                low, high = (_take(points, (best + side).clamp(0, len(points) - 1)) for side in (-1, 1))
                centre = _take(points, best)
                # The best point so far stays on the grid, so that a narrow support is not lost again.
                steps = self._column(torch.arange(1, 5).double() / 4)
                points = torch.cat([centre + (low - centre) * steps.flip(0), centre, centre + (high - centre) * steps])
            distances = self._column(_MAGNITUDES)
            nearby = torch.maximum(self._on_line(centre - distances), self._on_line(centre + distances))
            near = (nearby > self._on_line(centre) - 1).sum(0, keepdim=True)
            return centre[0], 2 * _take(distances, (near - 1).clamp(min=0))[0]

    def _column(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *(1,) * len(self.shape)).expand(-1, *self.shape)

    def _on_line(self, point: Tensor) -> Tensor:
        """The log density of a point on the line."""
        value, log_jacobian = self._off_line(point)
        return (self.log_density(value) + log_jacobian).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _off_line(self, point: Tensor) -> tuple[Tensor, Any]:
        """The value that a point on the line stands for, and the log of its derivative."""
        low, high = self.low, self.high
        if low is None and high is None:
            return point, 0.0
        if low is None or high is None:
            return (high - (-point).exp(), -point) if low is None else (low + point.exp(), point)  # type: ignore[operator]
        width = high - low
        value = torch.where(point < 0, low + width * point.sigmoid(), high - width * (-point).sigmoid())
        return value, width.log() + logsigmoid(point) + logsigmoid(-point)

    def _onto_line(self, value: Tensor) -> Tensor:
        if self.low is None and self.high is None:
            return value
        from_low = 0.0 if self.low is None else (value - self.low).clamp(min=0).log()
        return from_low - (0.0 if self.high is None else (self.high - value).clamp(min=0).log())  # type: ignore[return-value]


def _beside(mass: Tensor) -> Tails:
    """The masses before and after each panel."""
    none = torch.zeros_like(mass[:1])
    return Tails(torch.cat([none, mass[:-1].cumsum(0)]), torch.cat([mass[1:].flip(0).cumsum(0).flip(0), none]))
