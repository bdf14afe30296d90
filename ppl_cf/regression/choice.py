"""Choose a column's family by its values and, where several could give them, by the evidence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from ppl_cf.regression.candidates import Candidates
from ppl_cf.regression.families import Binary, Count, Family, Ordered, Unordered
from ppl_cf.regression.scales import cost_of, is_natural, normalising_warp, promising_warps, warped
from ppl_cf.regression.search import TermSearch
from ppl_cf.regression.support import log_odds

_MOST_GRADES = 12  # whole numbers up to this may be grades on a scale
_UNSEEN_GRADES = 3  # how many grades above the highest one seen stay possible
_UNSEEN = 1e-3  # the rows that a label counts as before any is seen
_LARGEST_COUNT = 1000  # whole numbers whose median is larger are measurements
_NOT_A_COUNT = 0.03  # in nats a row: whole numbers that get small are counts, unless clearly measurements
_POINT_MASS = 0.05  # a value that this share of a continuous column has may need a probability of its own
_FEW_VALUES = 7  # with no more than these, each gets one
_SMALL_COUNT = 3  # counts that are often zero are often this small too; amounts are not
_IN_REACH = 0.04  # in nats a row: a family this far behind after the first rounds may still win
_RIVALS = 20.0  # nats within which a second fit of the best family is kept


class Option(NamedTuple):
    """A family, minus the log of its prior odds, and the evidence that a quick trial foresees for it."""

    family: Family
    cost: float = 0.0
    promise: float = np.inf


def for_labels(values: np.ndarray, count: int, is_ordered: bool) -> list[Option]:
    if count == 2:
        return [Option(Binary(log_odds(values)))]
    counts = np.bincount(values.astype(int), minlength=count) + _UNSEEN
    shares = counts / counts.sum()
    unordered = Unordered(tuple(np.log(shares).tolist()))
    if is_ordered and count > 2:
        return [Option(Ordered(tuple(logit(shares.cumsum()[:-1]).tolist()))), Option(unordered)]
    return [Option(unordered)]


def for_counts(values: np.ndarray) -> list[Option]:
    """The discrete families that can give some numbers, if any can."""
    if not np.ptp(values) or values.min() < 0 or (values % 1).any():
        return []
    positive, usual = values[values > 0], point_mass(values)
    is_amount = usual is not None and (usual > 0 or np.quantile(positive, 0.1) > _SMALL_COUNT)
    if np.median(positive) > _LARGEST_COUNT or (is_amount and values.max() > _MOST_GRADES):
        return []
    if values.max() == 1:
        return for_labels(values, 2, is_ordered=True)
    options = [Option(Count(float(values.mean()))), Option(Count(float(values.mean()), "linear"), cost=1.0)]
    if values.max() <= _MOST_GRADES:
        options.append(
            for_labels(values, int(values.max()) + 1 + _UNSEEN_GRADES, is_ordered=True)[0]._replace(cost=3.0)
        )
    return options


def may_be_measured(values: np.ndarray) -> bool:
    """Whether whole numbers could also be a rounded measurement, such as an age."""
    return values.max() > _MOST_GRADES and point_mass(values) is None


def for_measurements(
    values: np.ndarray, candidates: Candidates, bounds: tuple[float, ...], is_whole: bool
) -> list[Option]:
    """Continuous families, on the scales that look promising."""
    extra = _NOT_A_COUNT * len(values) * (is_whole and values.min() < _MOST_GRADES)
    if not candidates.parents:
        return [Option(warped(values, normalising_warp(values, bounds)), extra)]
    terms = candidates.terms
    trial = [terms.lines(np.flatnonzero(terms.varies)), *candidates.surfaces[:2]]
    warps = promising_warps(values, np.vstack([candidates.features(term) for term in trial]), bounds)
    options = [
        Option(warped(values, warp), cost_of(warp, len(values)) + extra, fit - extra) for warp, fit in warps.items()
    ]
    # The trial knows nothing of spread and skew, so it can rule out only the warps that need a reason.
    return [
        each._replace(promise=np.inf) if each is options[0] or is_natural(warp) else each
        for each, warp in zip(options, warps, strict=True)
    ]


def point_mass(values: np.ndarray) -> float | None:
    """A value that is far commoner than rounding can explain, or a repeated zero that nothing falls below."""
    distinct, counts = np.unique(values, return_counts=True)
    usual = np.sort(counts)[-3] if len(counts) > _FEW_VALUES else 0
    if counts.max() >= max(_POINT_MASS * len(values), 3 * usual, 3) or len(distinct) == 1:
        return float(distinct[counts.argmax()])
    return 0.0 if distinct[0] == 0 and counts[0] > 2 * np.median(counts) else None


def best_searches(
    options: list[Option], start: Callable[[Family], TermSearch], rng: np.random.Generator
) -> list[TermSearch]:
    """The finished search with the most evidence, and perhaps a close rival of the same family."""
    scores: dict[TermSearch, float] = {}
    costs = {option.family: option.cost for option in options}

    def enter(search: TermSearch | None) -> None:
        if search:
            scores[search] = search.posterior.evidence() - costs[search.posterior.family]

    for option in options:
        if option.promise > max(scores.values(), default=-np.inf):
            enter(start(option.family))
    for search, score in sorted(scores.items(), key=lambda item: -item[1]):
        if score > max(scores.values()) - _IN_REACH * len(search.posterior.values):
            enter(search.with_network(rng))
    best = max(scores, key=scores.__getitem__)
    close = [search for search, score in scores.items() if score > scores[best] - _RIVALS]
    rivals = [search for search in close if search.posterior.family is best.posterior.family]
    for search in rivals:
        search.finish()
    return rivals
