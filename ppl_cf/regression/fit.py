"""Fit one column given others: choose its family and terms from the data, and draw from the posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logit

from ppl_cf.regression.families import Binary, Count, Family, Hurdle, Ordered, Unordered, Warp, Warped
from ppl_cf.regression.inputs import Inputs, read_inputs
from ppl_cf.regression.regression import Regression
from ppl_cf.regression.scales import natural_warp, normalising_warp, promising_warp, warped
from ppl_cf.regression.search import Search
from ppl_cf.regression.support import log_odds
from ppl_cf.regression.terms import Term, Terms, joined

DRAWS = 64
_MOST_GRADES = 12  # whole numbers up to this may be grades on a scale
_UNSEEN_GRADES = 3  # how many grades above the highest one seen stay possible
_LARGEST_COUNT = 1000  # whole numbers whose median is larger are measurements
_COUNT_BONUS = 0.03  # in nats a row: whole numbers are counts, unless another family fits them clearly better
_POINT_MASS = 0.05  # a value that this share of a continuous column has may need a probability of its own
_NEVER = 30.0  # the log odds against a new value in a column that was constant
_FEW_ROWS = 10  # too few to learn anything of the parents from
_LEAD = 3.0  # a search ends once its rival leads by this many times what it gained in its last round


class Fit(NamedTuple):
    """A regression, and by parameter and row what it would give had that row been left out."""

    regression: Regression
    held_out: np.ndarray


class _Weights(NamedTuple):
    """A term's weights in one predictor, by draw and feature."""

    parameter: int
    term: Term
    draws: np.ndarray


class _Part(NamedTuple):
    """The fit of a family, which may yet get a hurdle."""

    family: Family
    weights: list[_Weights]
    shifts: np.ndarray  # by parameter and row: from the fit to the held-out fit


def fit_column(
    parents: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
    parent_labels: Sequence[int] | None = None,
    labels: int = 0,
    is_ordered: bool = False,
) -> Fit:
    """Fit `values` given `parents` (by row and parent), neither of which has gaps.

    A column of labels holds their positions, and `labels` or `parent_labels` says how many there are.
    """
    inputs = read_inputs(parents, parent_labels or [0] * parents.shape[1])
    rows = _Rows(inputs, torch.from_numpy(parents), values, rng)
    if labels:
        part = rows.best(_for_labels(values, labels, is_ordered))
    elif np.isin(values, (0, 1)).all() and np.ptp(values):
        part = rows.best([Binary(log_odds(values))])
    else:
        part = _fit_numbers(rows)

    terms = list(dict.fromkeys(each.term for each in part.weights))
    basis, places = joined([term.basis for term in terms])
    weights = np.zeros((DRAWS, len(basis), len(part.shifts)))
    for parameter, term, draws in part.weights:
        weights[:, places[terms.index(term)], parameter] += draws * term.amplitudes
    regression = Regression(part.family, inputs, not _is_linear(part.family), basis, torch.from_numpy(weights))
    return Fit(regression, torch.stack(regression.central(rows.parents)).numpy() + part.shifts)


def _is_linear(family: Family) -> bool:
    """Whether the column changes in proportion to its first predictor."""
    if isinstance(family, Hurdle):
        return _is_linear(family.inner)
    return not family.warp.ends if isinstance(family, Warped) else getattr(family, "link", None) != "log"


@dataclass(frozen=True)
class _Rows:
    inputs: Inputs
    parents: torch.Tensor
    values: np.ndarray
    rng: np.random.Generator

    def take(self, rows: np.ndarray) -> "_Rows":
        return replace(self, parents=self.parents[rows], values=self.values[rows])

    def search(self, family: Family) -> Search:
        return Search(family, self.inputs, self.inputs(self.parents), self.values, _is_linear(family))

    def best(self, families: Sequence[Family]) -> _Part:
        return self.drawn(_race({self.search(family): 0.0 for family in families}))

    def drawn(self, search: Search) -> _Part:
        """Draws about the mode. They come in opposite pairs, so that few of them still have the right mean."""
        posterior = search.posterior
        shifts = posterior.held_out_shifts()
        posterior.arrange(posterior.blocks + search.doubts())
        weights = posterior.weights + self._normals(len(posterior.weights)) @ posterior.root
        found = [
            _Weights(block.parameter, block.term, weights[:, place])
            for block, place in zip(posterior.blocks, posterior.places, strict=True)
        ]
        beyond = search.terms.beyond()
        if len(beyond.basis):
            found += [_Weights(at, beyond, _BEYOND * self._normals(len(beyond.basis))) for at in search.main]
        return _Part(posterior.family, found, shifts)

    def _normals(self, count: int) -> np.ndarray:
        half = self.rng.standard_normal((DRAWS // 2, count))
        left, _, right = np.linalg.svd(half, full_matrices=False)  # as uncorrelated as so few draws can be
        half = left @ right * np.sqrt(max(half.shape))
        return np.stack([half, -half], axis=1).reshape(DRAWS, count)


_BEYOND = 0.25


def _race(bonuses: dict[Search, float]) -> Search:
    """Advance the searches together, and give up on those that fall hopelessly behind."""
    scores = {search: search.posterior.evidence() + bonus for search, bonus in bonuses.items()}
    while len(scores) > 1 and not all(search.is_done for search in scores):
        hopes = {}
        for search, before in scores.items():
            if not search.is_done:
                search.advance()
            scores[search] = search.posterior.evidence() + bonuses[search]
            hopes[search] = scores[search] + _LEAD * abs(scores[search] - before)
        scores = {search: score for search, score in scores.items() if hopes[search] >= max(scores.values())}
    winner = max(scores, key=scores.__getitem__)
    winner.finish()
    return winner


def _for_labels(values: np.ndarray, count: int, is_ordered: bool) -> list[Family]:
    if count == 2:
        return [Binary(log_odds(values))]
    counts = np.bincount(values.astype(int), minlength=count) + 1e-3
    shares = counts / counts.sum()
    unordered = Unordered(tuple(np.log(shares).tolist()))
    return [Ordered(tuple(logit(shares.cumsum()[:-1]).tolist())), unordered] if is_ordered else [unordered]


def _fit_numbers(rows: _Rows) -> _Part:
    values = rows.values
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 1 and distinct[0] >= 0 and not (distinct % 1).any() and np.median(values) <= _LARGEST_COUNT:
        families: list[Family] = [Count(float(values.mean()))]
        if len(rows.inputs):
            families.append(Count(float(values.mean()), "linear"))
        bonuses = {rows.search(family): _COUNT_BONUS * len(values) for family in families}
        if distinct[-1] <= _MOST_GRADES:
            grades = _for_labels(values, int(distinct[-1]) + 1 + _UNSEEN_GRADES, is_ordered=True)[0]
            return rows.drawn(_race(bonuses | {rows.search(grades): _COUNT_BONUS * len(values)}))
        if _point_mass(distinct, counts) is None:
            return rows.drawn(_race(bonuses | dict.fromkeys(_continuous(rows, None), 0.0)))
        return rows.drawn(_race(bonuses))
    return _fit_continuous(rows, floor=None)


def _point_mass(distinct: np.ndarray, counts: np.ndarray) -> float | None:
    """A value that is far commoner than rounding can explain, or a zero among positive values that fall short of it."""
    usual = np.sort(counts)[-3] if len(counts) > 2 else 0
    if counts.max() >= max(_POINT_MASS * counts.sum(), 3 * usual, 3) or len(distinct) == 1:
        return float(distinct[counts.argmax()])
    return 0.0 if distinct[0] == 0 and counts[0] > 2 * np.median(counts) else None


def _fit_continuous(rows: _Rows, floor: float | None) -> _Part:
    distinct, counts = np.unique(rows.values, return_counts=True)
    at = _point_mass(distinct, counts)
    if at is None:
        return rows.drawn(_race(dict.fromkeys(_continuous(rows, floor), 0.0)))

    is_special = rows.values == at
    rest = rows.take(~is_special)
    if len(rest.values) >= _FEW_ROWS:
        inner = _fit_continuous(rest, at if at == distinct[0] and floor is None else floor)
    else:
        inner = _guessed(rest, at)
    if is_special.all():
        gate = _Part(Binary(_NEVER), [], np.zeros((1, len(is_special))))
    else:
        gate = replace(rows, values=1.0 * is_special).best([Binary(log_odds(is_special))])

    last = len(inner.family.predictors)
    weights = [each._replace(parameter=each.parameter + (each.parameter >= last)) for each in inner.weights]
    weights += [each._replace(parameter=last) for each in gate.weights]
    shifts = np.zeros((len(inner.shifts), len(is_special)))
    shifts[:, ~is_special] = inner.shifts
    family = Hurdle(inner.family, gate.family.log_odds, at)  # type: ignore[attr-defined]
    return _Part(family, weights, np.insert(shifts, last, gate.shifts[0], axis=0))


def _guessed(rest: _Rows, at: float) -> _Part:
    """For the few values, or none, that are not the usual one: a wide distribution on their side of it."""
    gaps = rest.values - at
    size = float(np.abs(gaps).mean()) if len(gaps) else max(abs(at), 1.0) / 10
    if len(gaps) and (gaps * gaps[0] > 0).all():
        warp = Warp((at,), size * 1e-9)
        family = Warped(warp, float(warp(torch.from_numpy(rest.values)).mean().round()))
    else:
        family = Warped(Warp((at,), size))
    nothing = _Weights(0, Terms(rest.inputs).constant(), np.zeros((DRAWS, 1)))
    return _Part(family, [nothing], np.zeros((len(family.predictors) + len(family.shapes), len(gaps))))


def _continuous(rows: _Rows, floor: float | None) -> list[Search]:
    """Searches on the scales that look promising."""
    # Rounded values are spread over their steps, and exact ones a little, so that no spread can shrink to nothing.
    distinct = np.unique(rows.values)
    step = np.diff(distinct).min() if 1 < len(distinct) < 0.9 * len(rows.values) else 0.0
    bounds = natural_warp(rows.values).ends + (() if floor is None else (floor,))
    room = np.min([np.abs(rows.values - end) for end in bounds], axis=0) if bounds else np.inf
    width = np.minimum(max(step, 1e-5 * (rows.values.std() or abs(distinct[0]) or 1.0)), room if step else room / 1000)
    rows = replace(rows, values=rows.values + width * rows.rng.uniform(-0.5, 0.5, len(rows.values)))

    terms = Terms(rows.inputs)
    if not terms.varies.any():
        return [rows.search(warped(rows.values, normalising_warp(rows.values)))]
    coordinates = rows.inputs(rows.parents)
    trial = [terms.lines(terms.varies, go_on=False), *terms.smooth(np.eye(terms.size)[:, terms.is_even], most=2)]
    features = np.vstack([(term.basis(coordinates).numpy() * term.amplitudes).T for term in trial])
    warp = promising_warp(rows.values, features, floor)
    warps = [Warp()] * (floor is None) + ([] if warp is None else [warp])
    return [rows.search(warped(rows.values, warp)) for warp in warps]
