"""The sharp part of the representation: products of up to three simple functions of single covariates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """A function of a standardised covariate and a knot, and its share of the prior."""

    function: Callable[[np.ndarray, float], np.ndarray]
    share: float


# Saved models refer to shapes by position, so new ones go at the end.
SHAPES = (
    Shape(lambda x, knot: x, 0.27),
    Shape(lambda x, knot: x * x / 2, 0.08),
    Shape(lambda x, knot: x * x * x / 4, 0.02),
    Shape(lambda x, knot: (x > knot) * 1.0, 0.15),
    Shape(lambda x, knot: (x <= knot) * 1.0, 0.15),
    Shape(lambda x, knot: np.maximum(x - knot, 0), 0.06),
    Shape(lambda x, knot: np.maximum(knot - x, 0), 0.06),
    Shape(lambda x, knot: np.abs(x - knot), 0.02),
    Shape(lambda x, knot: np.tanh(x - knot), 0.03),
    Shape(lambda x, knot: np.tanh(2.5 * (x - knot)), 0.06),
    Shape(lambda x, knot: np.exp(-0.25 * (x - knot) ** 2), 0.03),
    Shape(lambda x, knot: np.exp(-0.5 * (x - knot) ** 2), 0.04),
    Shape(lambda x, knot: np.exp(-((x - knot) ** 2)), 0.03),
    Shape(lambda x, knot: np.log(np.maximum(x - knot, 0) + 0.04), 0.04),
)
LINEAR, SQUARE, CUBE, ABOVE, BELOW, RISE, FALL, VEE, SLOPE, CLIFF, HILL, BUMP, SPIKE, LOG = range(len(SHAPES))
POWERS, STEPS = (LINEAR, SQUARE, CUBE), (ABOVE, BELOW)
MAX_FACTORS = 3


class ShapedCovariate(NamedTuple):
    """One shape applied to one covariate."""

    column: int
    shape: int
    knot: float = 0.0


Product = tuple[ShapedCovariate, ...]


def evaluate(products: Sequence[Product], x: np.ndarray) -> np.ndarray:
    """The value of each product, as (products, rows), from covariates as (columns, rows)."""
    values = np.ones((len(products), x.shape[1]), dtype=x.dtype)
    known: dict[ShapedCovariate, np.ndarray] = {}
    for row, product in zip(values, products, strict=True):
        for factor in product:
            if factor not in known:
                known[factor] = SHAPES[factor.shape].function(x[factor.column], factor.knot)
            row *= known[factor]
    return values


def pack(products: Sequence[Product]) -> np.ndarray:
    """Products as one array of (column, shape, knot), with -1 where there is no factor."""
    packed = np.full((len(products), MAX_FACTORS, 3), -1.0)
    for row, product in zip(packed, products, strict=True):
        row[: len(product)] = product
    return packed
