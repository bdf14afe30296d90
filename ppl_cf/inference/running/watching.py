"""Watch a run for the places where something may happen that draws and grids are too coarse to see.

A *guard* is a quantity that is 0 where an operation switches, turns or peaks: `a - b` for `a < b`, or `u` for `abs(u)`.
A *residual* is 0 where an observation fits best. Both are plain functions of the noise, whose zeros can be solved for.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ppl_cf.inference.particles import Run
from ppl_cf.model.mechanism import Mechanism

_MOST_GUARDS = 512
_WIDEST_GUARD = 64  # times the widest site: a hidden layer is watched, and a kernel matrix is not
SHARP = 1e30  # a smooth bend is only as narrow as its guard is steep. A switch always is, in any units.
_ONE_VALUE = 10.0  # steep enough that the next whole number is not near
_QUARTILE = 0.6745  # of the standard normal distribution

_COMPARE = {
    *("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"),
    *("minimum", "maximum", "min", "max", "fmin", "fmax", "clamp", "clip", "clamp_min", "clamp_max", "hardtanh"),
}
_BEND_AT_ZERO = {
    *("abs", "absolute", "relu", "leaky_relu", "square", "pow", "norm", "reciprocal"),
    *("rdiv", "rtruediv", "sigmoid", "expit", "logsigmoid", "tanh", "erf", "atan", "arctan", "softplus", "exp"),
}
# Each gives a phase, which is whole where the operation jumps or turns.
_PHASES: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "frac", "long", "int"), lambda value, *_: value),
    **dict.fromkeys(("remainder", "fmod", "mod", "floordiv", "floor_divide"), lambda value, period: value / period),
    **dict.fromkeys(("sin", "tan"), lambda angle: angle / math.pi + 0.5),
    "cos": lambda angle: angle / math.pi,
    "round": lambda value, decimals=0: value * 10**decimals + 0.5,
}


class Watch(TorchFunctionMode):
    """Records the guards of the model's own operations in a run."""

    def __init__(self, run: Run, widest_site: int) -> None:
        super().__init__()
        self.run, self.widest = run, _WIDEST_GUARD * widest_site

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the operations of our own handlers."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if args and len(self.run.guard) < _MOST_GUARDS:
            if name in ("eq", "ne") and isinstance(args[1], torch.Tensor | int | float):
                # A coincidence is a bump that is one value wide.
                self._keep(args[0].double() - 1.0 * args[1], _ONE_VALUE)
            elif _is_real(args[0]):
                self._note(name, args[0], [*args[1:], *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))

    def _note(self, name: str, first: torch.Tensor, rest: list[Any]) -> None:
        if name in _COMPARE and not (name in ("min", "max") and not any(map(_is_real, rest))):
            for other in rest:
                if isinstance(other, torch.Tensor | float | int) and not isinstance(other, bool):
                    self._keep(first - other, SHARP)
        elif name in ("min", "max", "amin", "amax", "argmin", "argmax", "sort") and first.dim():
            self._keep(
                first[..., :, None] - first[..., None, :] if first.shape[-1] ** 2 <= self.widest else first, SHARP
            )
        elif name in ("bucketize", "searchsorted") and _is_real(rest[0]):
            values, edges = (first, rest[0]) if name == "bucketize" else (rest[0], first)
            self._keep(values[..., None] - edges.flatten(), SHARP)
        elif name in ("sign", "sgn", "heaviside"):
            self._keep(first, SHARP)
        elif name in _BEND_AT_ZERO or (name == "mul" and rest and rest[0] is first):
            self._keep(first)
        elif name in _PHASES:
            phase = _PHASES[name](first, *rest)
            self._keep((math.pi * phase).sin(), 1 if name in ("sin", "cos") else SHARP, phase.clone())

    def _keep(self, guard: torch.Tensor, steepness: float = 1.0, phase: torch.Tensor | None = None) -> None:
        if guard.numel() <= self.widest:
            key = f"{len(self.run.guard)} {tuple(guard.shape)}"  # runs that take other paths may differ in shape
            self.run.guard[key] = steepness * guard.double()
            if phase is not None:
                self.run.phase[key] = phase.double()


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def note_misfit(run: Run, mechanism: Mechanism, value: torch.Tensor, log_prob: torch.Tensor) -> None:
    """Record a fixed value's residual, and its *headroom*: about how much higher its log density could be."""
    site = mechanism.site
    if site.categories or not site.has_quantiles:
        # A probability is at most 1. Nothing bounds the density of a distribution that we know nothing else of.
        run.headroom[site.name] = -log_prob if site.discrete else torch.full_like(log_prob, torch.inf)
        run.residual[site.name] = (-2 * log_prob).clamp(min=0).sqrt() if site.discrete else torch.zeros_like(log_prob)
        return
    # The distance from the median is linear in a location, however heavy the tails, and whatever the support.
    low, median, high = (mechanism.forward(torch.full(site.shape, at).double()) for at in (-_QUARTILE, 0, _QUARTILE))
    scale = ((high - low).abs() / (2 * _QUARTILE)).clamp(min=0.4 if site.discrete else 0)
    run.residual[site.name] = ((value - median) / scale).nan_to_num(0.0, 0.0, 0.0)
    peak = -(scale * math.sqrt(2 * math.pi)).log().where(~value.isnan(), 0.0)
    peak = peak.reshape(*log_prob.shape, -1).sum(-1)
    run.headroom[site.name] = (peak - log_prob).clamp(min=0)
