"""Find every root of a piecewise function of normal noise, for whole arrays of equations at once.

A grid alone would step over a narrow band or bump. So it is first cut wherever one of the function's guards is 0, which
is where a comparison switches or a bump peaks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.solving.bracket import Bracket, crossings

MOST_POINTS = 2**15  # for one equation
_BODY = (-8.013, 8.029)  # not round, so that no threshold lies on the grid
_TAILS = np.array([12.0, 20.0, 37.0])  # 37 is as far as a normal quantile reaches in float64
_NESTING = 3  # how many guards deep a band may lie, as in `abs(u - 1) < 0.001`
_MOST_STEPS = 60
_STEPS_TO_A_CUT = 10  # enough for a smooth guard. One that jumps does so at the cut of another.


class Resolution(NamedTuple):
    """The first grid has `points` points. Each cell near a root is cut into `parts`, `levels` times over."""

    points: int
    parts: int
    levels: int


FINE, COARSE = Resolution(64, 10, 2), Resolution(16, 4, 0)


class Transect(NamedTuple):
    """A function of the noise, by point and equation. Guards and phases have one more axis, which lists them."""

    gaps: np.ndarray
    guards: np.ndarray
    phases: np.ndarray


class Tolerance(NamedTuple):
    rounding: np.ndarray  # a gap within this is 0
    gap: np.ndarray | float  # a change of sign that leaves more is a jump, and not a root
    noise: float  # the least change in the noise that rounding does not swallow


class FlatAtZero(Exception):
    """Where `where` holds, the function is 0 along a whole stretch."""

    def __init__(self, where: np.ndarray) -> None:
        self.where = where


class TooManyRoots(Exception):
    pass


@np.errstate(invalid="ignore", over="ignore")
def find_roots(
    gap: Callable[[np.ndarray], np.ndarray],
    curve: Callable[[np.ndarray], Transect],
    tolerance: Tolerance,
    how: Resolution,
) -> np.ndarray:
    """The roots along a new first axis, padded with NaN. `gap` and `curve` take points along such an axis."""
    shape = np.shape(tolerance.rounding)
    if how.levels:
        points, gaps = _grid_cut_at_guards(curve, shape, how.points, tolerance.noise)
    else:
        points = _grid(how.points, shape)
        gaps = gap(points)
    is_stretch = (np.diff(points, axis=0) > 4 * tolerance.noise) & (np.abs(points[1:] + points[:-1]) < 2 * _BODY[1])
    if (flat := (is_stretch & (gaps[1:] == gaps[:-1]) & (np.abs(gaps[1:]) <= tolerance.rounding)).any(axis=0)).any():
        raise FlatAtZero(flat)

    points, gaps = points[:, None], gaps[:, None]
    shares = np.linspace(0, 1, how.parts + 1).reshape(-1, 1, *(1,) * len(shape))
    for _ in range(how.levels):
        # Two roots can hide in a cell whose ends have one sign.
        steps = np.nan_to_num(np.abs(np.diff(gaps, axis=0)), posinf=0.0)
        is_wide = np.diff(points, axis=0) > 4 * tolerance.noise
        steps = np.pad(steps * is_wide, [(1, 1), *[(0, 0)] * (steps.ndim - 1)])
        reach = np.maximum(steps[1:-1], np.maximum(steps[2:], steps[:-2]))
        near = np.fmin(np.abs(gaps[:-1]), np.abs(gaps[1:])) <= reach
        low, high = _cells((near & is_wide) | crossings(gaps), points[:-1], points[1:])
        points = low + shares * (high - low)
        gaps = np.where(np.isnan(points), np.nan, gap(np.nan_to_num(points).reshape(-1, *shape)).reshape(points.shape))
    return _close_in(gap, tolerance, *_cells(crossings(gaps), points[:-1], points[1:], gaps[:-1], gaps[1:]))


def _grid(count: int, shape: tuple[int, ...]) -> np.ndarray:
    line = np.concatenate([-_TAILS[::-1], np.linspace(*_BODY, count), _TAILS])
    return np.broadcast_to(line.reshape(-1, *(1,) * len(shape)), (len(line), *shape))


def _grid_cut_at_guards(
    curve: Callable[[np.ndarray], Transect], shape: tuple[int, ...], count: int, beside: float
) -> tuple[np.ndarray, np.ndarray]:
    points = _grid(count, shape)
    seen = curve(points)
    turns = np.nanmax(np.abs(np.diff(seen.phases[len(_TAILS) : -len(_TAILS)], axis=0)), initial=0)
    if turns > 0.5:  # a function that goes round needs several points in each turn
        if not 2 * turns * count < MOST_POINTS:
            raise TooManyRoots
        points = _grid(int(2 * turns * count), shape)
        seen = curve(points)
    return cut_at_guards(curve, points, seen, beside)


@np.errstate(invalid="ignore", over="ignore")
def cut_at_guards(
    curve: Callable[[np.ndarray], Transect], points: np.ndarray, seen: Transect, beside: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted points, padded with NaN, with one on each side of every guard's zero; and the function there.

    `seen` is the curve at the first points.
    """
    for _ in range(_NESTING):
        cuts = _guard_zeros(curve, points, seen.guards, beside)
        if np.isnan(cuts).all():
            break
        points = np.sort(np.concatenate([points, cuts - beside, cuts + beside]), axis=0)
        if len(points) > MOST_POINTS:
            raise TooManyRoots
        gaps, guards, phases = curve(np.nan_to_num(points))
        is_padding = np.isnan(points)
        seen = Transect(np.where(is_padding, np.nan, gaps), np.where(is_padding[..., None], np.nan, guards), phases)
    return points, seen.gaps


def _guard_zeros(
    curve: Callable[[np.ndarray], Transect], points: np.ndarray, guards: np.ndarray, beside: float
) -> np.ndarray:
    """One zero in each cell where a guard changes sign, unless the cell is a cut already."""
    guards = np.moveaxis(guards, -1, 1)
    changes = crossings(guards) & (np.diff(points, axis=0) > 4 * beside)[:, None]
    if not changes.any():
        return np.full((1, *points.shape[1:]), np.nan)
    numbers = np.arange(guards.shape[1]).reshape(-1, *(1,) * (points.ndim - 1))
    ends = points[:-1, None], points[1:, None], guards[:-1], guards[1:]
    which, *cells = _cells(changes, *(np.broadcast_to(each, changes.shape) for each in (numbers, *ends)))
    bracket, exists = Bracket(*np.nan_to_num(cells)), ~np.isnan(which)
    which = np.nan_to_num(which).astype(int)[..., None].clip(max=guards.shape[1] - 1)
    for _ in range(_STEPS_TO_A_CUT):
        guess = bracket.guess()
        if (np.abs(guess - bracket.new) <= beside / 8).all():
            break
        values = curve(guess).guards
        values = np.take_along_axis(values, which.clip(max=values.shape[-1] - 1), axis=-1)[..., 0]
        bracket.update(guess, np.where(exists, np.nan_to_num(values), 0.0))
    return np.where(exists, bracket.new, np.nan)


def _cells(chosen: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """The chosen cells of each equation, from the first two axes, packed along one."""
    chosen = chosen.reshape(-1, *chosen.shape[2:])
    if (most := chosen.sum(axis=0).max(initial=1)) > MOST_POINTS:
        raise TooManyRoots
    cell, *equation = np.nonzero(chosen)
    place = chosen.cumsum(axis=0, dtype=np.int32)[cell, *equation] - 1
    packed = np.full((len(arrays), most, *chosen.shape[1:]), np.nan)
    for target, array in zip(packed, arrays, strict=True):
        target[place, *equation] = array[*np.divmod(cell, array.shape[1]), *equation]
    return list(packed)


def _close_in(gap: Callable[[np.ndarray], np.ndarray], tolerance: Tolerance, *ends: np.ndarray) -> np.ndarray:
    bracket, exists = Bracket(*np.nan_to_num(ends)), ~np.isnan(ends[0])
    for _ in range(_MOST_STEPS):
        is_root = np.abs(bracket.new_gap) <= np.maximum(1e-6 * tolerance.gap, tolerance.rounding)
        if (is_root | (np.abs(bracket.new - bracket.old) < tolerance.noise / 100)).all():
            break
        guess = bracket.guess()
        bracket.update(guess, np.where(exists, gap(guess), 0.0))
    return np.where(exists & (np.abs(bracket.new_gap) <= tolerance.gap), bracket.new, np.nan)
