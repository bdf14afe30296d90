"""Find a scale on which a continuous column is a simple function of its parents plus noise."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from scipy.special import ndtri

from ppl_cf.regression.families import Warp, Warped
from ppl_cf.regression.inputs import rounded

_HARD = 1e-12  # the softness of an end that is a bound, as a share of the column's range
# In nats, and nats a row. A warp can pass for skewed noise, so one that is not natural has to gain clearly.
_UNNATURAL, _UNNATURAL_PER_ROW = 3.0, 0.01
_BENDS = (0.005, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.995)  # the quantiles at which a free warp's slope is fitted
_BLUR = np.array([1, 2, 3, 2, 1]) / 9
_PIECES = 8  # straight ones, between two of those
_WILD = 100.0  # typical deviations
_ROWS_PER_KNOT = 25
_EXACT = 1e-5  # the least noise, as a share of a column's spread


def _typical_deviation(values: np.ndarray) -> float:
    """The mean distance from the median, without the farthest rows. It is zero only for a constant."""
    distances = np.abs(values - np.median(values))
    return float(np.minimum(distances, np.quantile(distances, 0.95)).mean() or distances.mean())


def warped(values: np.ndarray, warp: Warp) -> Warped:
    """The family on that scale, centred and scaled in a way that wild rows do not dominate."""
    opened = warp(torch.from_numpy(values)).numpy()
    cut = len(opened) // 10
    centre = np.sort(opened)[cut : len(opened) - cut].mean()
    return Warped(warp, float(centre), 1.25 * _typical_deviation(opened))


def reined_in(values: np.ndarray, family: Warped) -> np.ndarray:
    """Wild values, such as slips of the keyboard, brought in to where the heaviest tail can still discount them."""
    reach = family.centre + family.unit * torch.tensor([-_WILD, _WILD], dtype=torch.float64)
    opened = family.warp(torch.from_numpy(values))
    return np.where((opened < reach[0]) | (opened > reach[1]), family.warp.inverse(opened.clamp(*reach)), values)


def _softness(values: np.ndarray, ends: tuple[float, ...]) -> float:
    return rounded(min(_HARD * np.ptp(values), *(np.abs(values - end).min() / 1000 for end in ends)), digits=1)


def _natural_ends(values: np.ndarray, bounds: tuple[float, ...]) -> tuple[float, ...]:
    if any(bounds):
        return bounds
    return () if values.min() <= 0 else (0.0, 1.0) if values.max() < 1 else (0.0,)


def natural_warp(values: np.ndarray, bounds: tuple[float, ...]) -> Warp:
    """The logit for shares, the logarithm for other positive numbers or beside known `bounds`, and otherwise none."""
    ends = _natural_ends(values, bounds)
    return Warp(ends, _softness(values, ends)) if ends else Warp()


def dequantised(values: np.ndarray, bounds: tuple[float, ...], rng: np.random.Generator) -> np.ndarray:
    """Rounded values spread over their steps, and exact ones a little, so that no spread can shrink to nothing."""
    distinct = np.unique(values)
    step = np.diff(distinct).min() if len(distinct) < 0.9 * len(values) else 0.0
    room = np.min([np.full(len(values), np.inf), *(np.abs(values - end) for end in _natural_ends(values, bounds))], 0)
    width = np.maximum(np.minimum(step, room), _EXACT * np.minimum(_typical_deviation(values), 100 * room))
    return values + width * rng.uniform(-0.5, 0.5, len(values))


def normalising_warp(values: np.ndarray, bounds: tuple[float, ...]) -> Warp:
    """A warp under which the values are close to normal, whatever their shape. Each knot averages several rows."""
    base = natural_warp(values, bounds)
    opened = np.sort(base(torch.from_numpy(values)).numpy())
    scores = ndtri((np.arange(len(opened)) + 0.5) / len(opened))
    count = int(min(len(opened) / _ROWS_PER_KNOT, 2 * len(opened) ** (1 / 3), 48))
    if count < 3:
        return base
    reach = -scores[4]
    groups = np.digitize(scores, np.linspace(-reach, reach, count - 1))
    sizes = np.bincount(groups)
    knots, scores = (np.bincount(groups, part)[sizes > 1] / sizes[sizes > 1] for part in (opened, scores))
    return Warp(base.ends, base.softness, tuple(knots.tolist()), tuple(scores.tolist()))


def is_natural(warp: Warp) -> bool:
    return not warp.knots and set(warp.ends) <= {0, 1, -1, 100}


def cost_of(warp: Warp, rows: int) -> float:
    """Minus the log prior odds of a warp."""
    fitted = len(warp.ends) + 3 * bool(warp.knots)
    return len(warp.ends) if is_natural(warp) else _UNNATURAL * fitted + _UNNATURAL_PER_ROW * rows


class _Trial:
    """Judges warps quickly, by a ridge regression on fixed features with normal noise."""

    def __init__(self, values: np.ndarray, features: np.ndarray) -> None:
        self.values, self.features = torch.from_numpy(values), features - features.mean(axis=1, keepdims=True)
        gram = self.features @ self.features.T
        self.inverse = np.linalg.inv(gram + np.eye(len(gram)) * (0.1 + 1e-9 * gram.trace()))

    def squares(self, curves: np.ndarray) -> np.ndarray:
        """The products of what the regression leaves unexplained of some functions of the values."""
        curves = curves - curves.mean(axis=1, keepdims=True)
        shared = self.features @ curves.T
        return curves @ curves.T - shared.T @ self.inverse @ shared

    def log_likelihood(self, slopes: np.ndarray, square: float) -> float:
        return np.log(slopes).sum() - 0.5 * len(slopes) * np.log(2 * np.pi * math.e * max(square, 1e-300) / len(slopes))

    def best(self, warps: list[Warp]) -> tuple[Warp, float]:
        """A warp with two ends is the sum of two with one, so each of those is regressed only once."""
        parts = {warp: [Warp((end,), warp.softness) for end in warp.ends[1:] and warp.ends] or [warp] for warp in warps}
        place = {part: at for at, part in enumerate(dict.fromkeys(part for each in parts.values() for part in each))}
        squares = self.squares(np.stack([part(self.values).numpy() for part in place]))
        slopes = np.exp(np.stack([part.log_slope(self.values).numpy() for part in place]))
        scores = {}
        for warp in warps:
            own = [place[part] for part in parts[warp]]
            fit = self.log_likelihood(slopes[own].sum(axis=0), squares[np.ix_(own, own)].sum())
            scores[warp] = fit - cost_of(warp, len(self.values))
        return max(scores.items(), key=lambda item: item[1])

    def free(self, base: Warp) -> Warp:
        """The base followed by a curve whose slope is a broken line."""
        opened = base(self.values).numpy()
        levels = np.interp(np.arange(_PIECES * (len(_BENDS) - 1) + 1) / _PIECES, np.arange(len(_BENDS)), _BENDS)
        knots = np.quantile(opened, levels + np.array([[-1], [1]]) * _BENDS[0] / 2).mean(axis=0)  # none is a row
        bends = knots[::_PIECES]
        if len(opened) * _BENDS[0] < 2 or not (np.diff(knots) > 0).all():
            return base
        hats = np.stack([np.interp((knots[1:] + knots[:-1]) / 2, bends, row) for row in np.eye(len(bends))])
        warp = self._best_sum(base, knots, hats)
        # The curve that makes the values normal follows a spike that the others miss, but chance clumps too.
        crowding = np.convolve(np.pad(np.log(np.diff(ndtri(levels)) / np.diff(knots)), 2, "edge"), _BLUR, "valid")
        spiky = self._best_sum(base, knots, np.vstack([hats, np.exp(crowding) * opened.std()]))
        return spiky if self.best([spiky])[1] > self.best([warp])[1] + len(knots) else warp

    def _best_sum(self, base: Warp, knots: np.ndarray, curves: np.ndarray) -> Warp:
        """Of some curves, given by their slope on each piece. The likelihood is concave in their weights."""
        opened = base(self.values).numpy()
        scores = np.pad((curves * np.diff(knots)).cumsum(axis=1), ((0, 0), (1, 0)))
        piece = knots[1:-1].searchsorted(opened)
        slopes = curves[:, piece]
        squares = self.squares(scores[:, piece] + slopes * (opened - knots[piece]))
        weights = np.full(len(curves), np.sqrt(len(opened) / max(squares.sum(), 1e-300)))
        for _ in range(20):  # Newton's method, kept to positive weights
            shares = slopes / (weights @ slopes)
            step = np.linalg.lstsq(shares @ shares.T + squares, shares.sum(axis=1) - squares @ weights)[0]
            weights = np.maximum(weights + step, weights / 3)
        return Warp(base.ends, base.softness, tuple(knots.tolist()), tuple((weights @ scores).tolist()))


def _ends_below(values: np.ndarray) -> list[float]:
    """Possible lower bounds: round numbers, and others at ever greater distances."""
    least, span = np.partition(values, 3)[:4], np.ptp(values)
    nearest = max((least.max() - least.min()) / 10, _HARD * span)
    step = 10 ** np.floor(np.log10(span))
    round_numbers = (0.0, *(size * np.floor(least.min() / size) for size in (step, 10 * step)))
    ends = (*round_numbers, *(least.min() - np.geomspace(nearest, span / 3, 14)))
    return list(dict.fromkeys(float(end) for end in ends if 0 < least.min() - end < 10 * span))


def promising_warps(values: np.ndarray, features: np.ndarray, bounds: tuple[float, ...]) -> dict[Warp, float]:
    """The plainest warp, and ever freer ones that do better in a quick trial, with their log likelihood less cost.

    `features` is by feature and row. All keep to the known `bounds`.
    """
    lower = [end for end in bounds if end < values.min()] or _ends_below(values)
    upper = [end for end in bounds if end > values.max()] or [0 - end for end in _ends_below(-values)]
    single = [Warp((end,), _softness(values, (end,))) for end in lower + upper if set(bounds) <= {end}]
    double = [Warp(ends, _HARD * np.ptp(values)) for ends in product(lower, upper)]
    natural = natural_warp(values, bounds)
    trial, found = _Trial(values, features), dict[Warp, float]()
    for warps in (
        [Warp(bounds, _softness(values, bounds)) if bounds else Warp()],
        [natural],
        single + double,
        [trial.free(natural)],
    ):
        warp, score = trial.best(warps)
        if warp.ends and not warp.knots:
            # An end that was fitted is only known to within its gap from the data, and new rows may cross it.
            gap = min(np.abs(values - end).min() for end in warp.ends)
            is_hard = is_natural(warp) or bool(bounds)
            warp = replace(warp, softness=_softness(values, warp.ends) if is_hard else rounded(gap / 2, digits=1))
        if score > max(found.values(), default=-np.inf) + 1:
            found[warp] = score
    return found
