"""How a predictor makes a positive mean."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

_SHARPNESS = 8.0  # the linear link bends only below about a quarter of the column's mean

# The log of the mean, in units of the column's mean. Effects multiply under the one, and add under the other.
LOG_MEAN: dict[str, Callable[[Tensor], Tensor]] = {
    "log": lambda predictor: predictor,
    "linear": lambda predictor: _log_softplus(_SHARPNESS * (1 + predictor)),
}


def _log_softplus(sharp: Tensor) -> Tensor:
    # Far below zero softplus is the exponential, and would underflow.
    return (softplus(sharp.clamp(min=-30)) / _SHARPNESS).log() + (sharp + 30).clamp(max=0)
