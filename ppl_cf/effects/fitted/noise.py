"""How outcomes scatter about their mean."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ppl_cf.effects.features.representation import Surface
from ppl_cf.regression.families import Amount, Family

# In logs. The spread is bounded, so that no row is ever ignored and none outweighs all others.
_SPREAD_LIMITS = (-1.8, 2.8)
_SHAPE_DRAWS = 16
CONTEXT = 4  # a constant, the log spread, the predictor and the log odds of zero


@dataclass
class Noise:
    """The noise's size, and the rest of its distribution.

    Attributes
    ----------
    sd : ndarray
        Draws of its size in each arm, as (arms, draws).
    spread : Surface, optional
        The log of its size in a row, relative to that.
    zeros : Surface, optional
        The log odds that an amount is zero.
    shape : ndarray, optional
        Draws of the weights that turn a row's `context` into the family's parameters after the mean, as
        (parameters, arms, context, draws).
    """

    sd: np.ndarray
    spread: Surface | None = None
    zeros: Surface | None = None
    shape: np.ndarray | None = None

    def relative(self, x: np.ndarray) -> np.ndarray:
        """Each row's noise over its arm's, as (arms, rows)."""
        return relative_noise(self.spread, x, len(self.sd))

    def context(self, x: np.ndarray, predictor: np.ndarray) -> np.ndarray:
        """What the family's other parameters may depend on, as (arms, context, rows)."""
        zeros = np.zeros_like(predictor) if self.zeros is None else self.zeros.values(x)
        return context(np.log(self.relative(x)), predictor, zeros)


def relative_noise(spread: Surface | None, x: np.ndarray, arms: int) -> np.ndarray:
    logs = np.zeros(x.shape[1]) if spread is None else spread.values(x).clip(*_SPREAD_LIMITS)
    return np.broadcast_to(np.exp(logs), (arms, x.shape[1]))


def in_blocks(family: Family, parameters: list[Tensor]) -> list[Tensor]:
    """Draws as (rows, blocks, draws). An amount's blocks share their shapes, as each shape takes a quadrature."""
    mean, *shapes = parameters
    if not isinstance(family, Amount):
        return [parameter[:, None] for parameter in parameters]
    blocks = mean.shape[1] // _SHAPE_DRAWS
    return [mean.reshape(len(mean), blocks, _SHAPE_DRAWS), *(shape[:, None, ::blocks] for shape in shapes)]


def context(log_spread: np.ndarray, predictor: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """A constant and these three, along the axis before the rows. They level off where few rows are."""
    return np.stack([np.ones_like(predictor), log_spread, 3 * np.tanh(predictor / 3), zeros.clip(-8, 8)], axis=-2)
