"""Stable distributions. Pyro's density is an integral: slow, not batchable, and wrong for `coords="S"`."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_cf.errors import TooLargeError
from ppl_cf.model.distributions.elementwise import elementwise
from ppl_cf.model.distributions.noise import Quantiles, rescaled
from ppl_cf.model.distributions.quadrature import Quadrature

_TOLERANCE = 2e-3  # Pyro's integral has about three digits
_MOST_SHAPES = 64  # each takes about a second
_POINTS_AT_ONCE = 1024  # Pyro holds 501 numbers for each, many times over


def stable(fn: Any) -> Quantiles:
    standard = Quantiles(
        lambda noise: elementwise(partial(_by_shape, Quadrature.value), noise, fn.stability, fn.skew),
        lambda value, _: elementwise(partial(_by_shape, Quadrature.noise), value, fn.stability, fn.skew),
    )
    return rescaled(standard, _location(fn), fn.scale)


def stable_log_prob(fn: Any, value: Tensor) -> Tensor:
    return elementwise(_log_prob, (value - _location(fn)) / fn.scale, fn.stability, fn.skew) - fn.scale.log()


def _location(fn: Any) -> Tensor:
    """In Nolan's S0 coordinates."""
    if fn.coords == "S0":
        return fn.loc
    return fn.loc + torch.where(fn.stability == 1, 0.0, fn.scale * fn.skew * (math.pi / 2 * fn.stability).tan())


def _log_prob(*arrays: np.ndarray) -> np.ndarray:
    chunks = zip(*(torch.tensor(array).split(_POINTS_AT_ONCE) for array in arrays), strict=True)
    return np.concatenate([dist.Stable(a, b, validate_args=False).log_prob(value) for value, a, b in chunks])


def _by_shape(method: Callable[[Quadrature, Tensor], Tensor], points: np.ndarray, *shapes: np.ndarray) -> np.ndarray:
    distinct, shape_of = np.unique(np.stack(shapes, axis=1), axis=0, return_inverse=True)
    if len(distinct) > _MOST_SHAPES:
        raise TooLargeError(
            f"A Stable site has more than {_MOST_SHAPES} settings of stability and skew. Fix them, or pass fewer draws."
        )
    found = np.empty(len(points))
    for at, shape in enumerate(distinct):
        rows = shape_of.ravel() == at
        found[rows] = method(_standard(*shape), torch.tensor(points[rows])).numpy()
    return found


@lru_cache(maxsize=_MOST_SHAPES)
def _standard(stability: float, skew: float) -> Quadrature:
    shape = torch.tensor([stability, skew], dtype=torch.float64)
    return Quadrature("Stable", lambda value: elementwise(_log_prob, value, *shape), (), tolerance=_TOLERANCE)
