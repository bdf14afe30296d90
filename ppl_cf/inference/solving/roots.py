"""Find every root of a piecewise function of normal noise, for whole arrays of equations at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.solving.bracket import Bracket, crossings

_MOST_CELLS = 400


class Resolution(NamedTuple):
    """The first grid has `points` points. Each cell near a root is cut into `parts`, `levels` times over."""

    points: int
    parts: int
    levels: int


FINE, COARSE = Resolution(96, 10, 3), Resolution(16, 4, 0)


class FlatAtZero(Exception):
    """Where `where` holds, the function is 0 along a whole stretch."""

    def __init__(self, where: np.ndarray) -> None:
        self.where = where


class TooManyRoots(Exception):
    pass


@np.errstate(invalid="ignore", over="ignore")
def find_roots(
    gap: Callable[[np.ndarray], np.ndarray], rounding: np.ndarray, slack: float, how: Resolution
) -> np.ndarray:
    """The roots along a new first axis, padded with NaN. `gap` takes and returns arrays with such an axis.

    A gap within `rounding` is 0. A change of sign that leaves a gap above `slack` is a jump and not a root.
    """
    shape = np.shape(rounding)
    grid = np.concatenate([[-37, -20, -12], np.linspace(-8.013, 8.029, how.points), [12, 20, 37]])  # not round
    points = np.broadcast_to(grid.reshape(-1, 1, *(1,) * len(shape)), (len(grid), 1, *shape))
    gaps = gap(points[:, 0])[:, None]
    inner = gaps[3:-3, 0]
    if (flat := ((inner[1:] == inner[:-1]) & (np.abs(inner[1:]) <= rounding)).any(axis=0)).any():
        raise FlatAtZero(flat)

    shares = np.linspace(0, 1, how.parts + 1).reshape(-1, 1, *(1,) * len(shape))
    for _ in range(how.levels):
        # Two roots, or a root and a jump, can hide in a cell whose ends have one sign.
        steps = np.nan_to_num(np.abs(np.diff(gaps, axis=0)), posinf=0.0)
        reach = np.maximum(
            steps, np.maximum(np.concatenate([steps[1:], steps[-1:]]), np.concatenate([steps[:1], steps[:-1]]))
        )
        near = np.fmin(np.abs(gaps[:-1]), np.abs(gaps[1:])) <= reach
        low, high = _cells(near | crossings(gaps), points[:-1], points[1:])
        points = low + shares * (high - low)
        gaps = np.where(np.isnan(points), np.nan, gap(np.nan_to_num(points).reshape(-1, *shape)).reshape(points.shape))
    return _close_in(gap, slack, *_cells(crossings(gaps), points[:-1], points[1:], gaps[:-1], gaps[1:]))


def _cells(chosen: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """The chosen cells of each equation, from the first two axes, packed along one."""
    chosen = chosen.reshape(-1, *chosen.shape[2:])
    if (most := chosen.sum(axis=0).max(initial=1)) > _MOST_CELLS:
        raise TooManyRoots
    cell, *equation = np.nonzero(chosen)
    place = chosen.cumsum(axis=0, dtype=np.int16)[cell, *equation] - 1
    packed = np.full((len(arrays), most, *chosen.shape[1:]), np.nan)
    for target, array in zip(packed, arrays, strict=True):
        target[place, *equation] = array[*np.divmod(cell, array.shape[1]), *equation]
    return list(packed)


def _close_in(gap: Callable[[np.ndarray], np.ndarray], slack: float, *ends: np.ndarray) -> np.ndarray:
    bracket, exists = Bracket(*np.nan_to_num(ends)), ~np.isnan(ends[0])
    for step in range(40):
        is_root = np.abs(bracket.new_gap) <= 1e-6 * slack
        if (
            is_root | (step > 4) & (np.abs(bracket.new - bracket.old) < 2e-4) & (np.abs(bracket.new_gap) > slack)
        ).all():
            break
        guess = bracket.guess()
        bracket.update(guess, np.where(exists, gap(guess), 0.0))
    return np.where(exists & (np.abs(bracket.new_gap) <= slack), bracket.new, np.nan)
