"""Find a scale on which a continuous column is a simple function of its parents plus noise."""

from itertools import product

import numpy as np
import torch
from scipy.special import ndtri

from ppl_cf.regression.families import Warp, Warped
from ppl_cf.regression.inputs import rounded

_HARD = 1e-12  # the softness of an end that is a bound, as a share of the column's range
_FITTED_END = 3.0  # the cost in nats of an end that is not a round number
_WORTHWHILE = 3.0  # nats that a warp must gain in the quick trial to be tried in full
_ROWS_PER_KNOT = 25


def warped(values: np.ndarray, warp: Warp) -> Warped:
    """The family on that scale, centred and scaled in a way that wild rows do not dominate."""
    opened = warp(torch.from_numpy(values)).numpy()
    cut = len(opened) // 10
    centre = np.sort(opened)[cut : len(opened) - cut].mean()
    return Warped(warp, float(centre), float(1.25 * np.abs(opened - centre).mean()))


def _softness(values: np.ndarray, ends: tuple[float, ...]) -> float:
    return rounded(min(_HARD * np.ptp(values), *(np.abs(values - end).min() / 1000 for end in ends)), digits=1)


def natural_warp(values: np.ndarray) -> Warp:
    """The logit for shares, the logarithm for other positive numbers, and otherwise none."""
    if values.min() <= 0:
        return Warp()
    ends = (0.0, 1.0) if values.max() < 1 else (0.0,)
    return Warp(ends, _softness(values, ends))


def normalising_warp(values: np.ndarray) -> Warp:
    """A warp under which the values are close to normal, whatever their shape. Each knot averages several rows."""
    bounds = natural_warp(values)
    opened = np.sort(bounds(torch.from_numpy(values)).numpy())
    scores = ndtri((np.arange(len(opened)) + 0.5) / len(opened))
    count = int(min(len(opened) / _ROWS_PER_KNOT, 2 * len(opened) ** (1 / 3), 48))
    if count < 3:
        return bounds
    reach = -scores[4]
    groups = np.digitize(scores, np.linspace(-reach, reach, count - 1))
    sizes = np.bincount(groups)
    knots, scores = (np.bincount(groups, part)[sizes > 1] / sizes[sizes > 1] for part in (opened, scores))
    return Warp(bounds.ends, bounds.softness, tuple(knots.tolist()), tuple(scores.tolist()))


def _ends_below(values: np.ndarray) -> dict[float, float]:
    """Possible lower bounds, with their costs."""
    least, span = np.partition(values, 3)[:4], np.ptp(values)
    nearest = max((least.max() - least.min()) / 10, _HARD * span)
    ends = dict.fromkeys((least.min() - np.geomspace(nearest, 2 * span, 20)).tolist(), _FITTED_END)
    step = 10 ** np.floor(np.log10(span))
    round_numbers = (0.0, *(size * np.floor(least.min() / size) for size in (step, 10 * step)))
    return ends | {float(end): 0.0 for end in round_numbers if 0 < least.min() - end < 10 * span}


def promising_warp(values: np.ndarray, features: np.ndarray, floor: float | None) -> Warp | None:
    """The warp under which a ridge regression on the features (by feature and row) gives the highest likelihood.

    With a `floor`, only warps that are bounded there. Otherwise None if the column does as well with no warp.
    """
    lower = _ends_below(values) if floor is None else {floor: 0.0}
    upper = {-end: cost for end, cost in _ends_below(-values).items()}
    options = {Warp((end,), _softness(values, (end,))): cost for end, cost in lower.items()}
    for (below, first), (above, second) in product(lower.items(), upper.items()):
        options[Warp((below, above), _HARD * np.ptp(values))] = first + second
    if floor is None:
        options |= {Warp((end,), _softness(values, (end,))): cost for end, cost in upper.items()}
        middle, spread = float(np.quantile(values, [0.4, 0.6]).mean()), float(np.abs(values - np.median(values)).mean())
        options |= {Warp((end,), spread * share): _FITTED_END for end, share in product((0, middle), (0.1, 0.3, 1, 3))}
        options[Warp()] = -_WORTHWHILE

    # A warp with two ends is the sum of two with one, so each of those is regressed only once.
    parts = {warp: [Warp((end,), warp.softness) for end in warp.ends] or [warp] for warp in options}
    place = {part: at for at, part in enumerate(dict.fromkeys(part for each in parts.values() for part in each))}
    column = torch.from_numpy(values)
    opened = np.stack([part(column).numpy() for part in place])
    slopes = np.exp(np.stack([part.log_slope(column).numpy() for part in place]))
    opened, features = (each - each.mean(axis=1, keepdims=True) for each in (opened, features))
    gram = features @ features.T
    explained = np.linalg.solve(gram + np.eye(len(gram)) * (0.1 + 1e-9 * gram.trace()), features @ opened.T)
    squares = opened @ (opened - explained.T @ features).T

    def log_likelihood(warp: Warp) -> float:
        own = [place[part] for part in parts[warp]]
        unexplained = max(squares[np.ix_(own, own)].sum(), 1e-300)
        return np.log(slopes[own].sum(axis=0)).sum() - 0.5 * len(values) * np.log(unexplained) - options[warp]

    best = max(options, key=log_likelihood)
    return Warp(best.ends, _softness(values, best.ends)) if len(best.ends) == 2 else best if best.ends else None
