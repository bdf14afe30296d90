"""NumPy functions of arrays, as torch operations that can be batched and differentiated."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_STEP = 1e-5  # relative; a central difference then has about nine correct digits


def elementwise(function: Callable[..., np.ndarray], *tensors: torch.Tensor) -> torch.Tensor:
    """Call `function` once for the whole batch of units, on flat float64 arrays of one length."""
    return _Elementwise.apply(function, *torch.broadcast_tensors(*(tensor.double() for tensor in tensors)))


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., np.ndarray], *tensors: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            values = function(*(tensor.detach().numpy().reshape(-1) for tensor in tensors))
        return torch.from_numpy(values.reshape(tensors[0].shape))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        tensors = [tensor.detach() for tensor in ctx.saved_tensors]

        def slope(at: int) -> torch.Tensor:
            step = _STEP * torch.where(tensors[at] == 0, 1.0, tensors[at].abs())
            up, down = ([*tensors[:at], tensors[at] + shift, *tensors[at + 1 :]] for shift in (step, -step))
            change = elementwise(ctx.function, *up) - elementwise(ctx.function, *down)
            return change.nan_to_num(0.0, 0.0, 0.0) / (2 * step)

        return None, *(gradient * slope(at) if needed else None for at, needed in enumerate(ctx.needs_input_grad[1:]))

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, int]:  # type: ignore[override]
        leading = [t[None] if axis is None else t.movedim(axis, 0) for t, axis in zip(tensors, axes[1:], strict=True)]
        return elementwise(function, *leading), 0
