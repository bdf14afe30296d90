"""Fit one column given others: choose its family and terms from the data, and draw from the posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from ppl_cf.regression import choice
from ppl_cf.regression.bases import Basis
from ppl_cf.regression.candidates import Candidates
from ppl_cf.regression.families import Binary, Family, Hurdle, Warp, Warped
from ppl_cf.regression.inputs import Inputs, read_inputs, rounded
from ppl_cf.regression.laplace import LaplacePosterior
from ppl_cf.regression.regression import Regression
from ppl_cf.regression.scales import dequantised, reined_in
from ppl_cf.regression.search import TermSearch
from ppl_cf.regression.support import log_odds
from ppl_cf.regression.terms import Terms

DRAWS = 48  # every row of a table is answered under each
_WIDENING = 1.1  # the middle 90% of so few draws would otherwise hold only 86% of the posterior
_ROWS_SEARCHED = 20_000  # terms are chosen on this many rows, and then fitted to all
_NEVER = 30.0  # the log odds against a new value in a column that was constant
_FEW_ROWS = 10  # too few to learn anything of the parents from
_TEMPERATURE = 6.0  # rival fits share the draws by their evidence, which is itself only good to some nats
_SLOPE_BEYOND = 0.25  # the doubt about a standardised slope, where the data have ended
_SUREST = np.array([-20.0, 20.0])  # the log odds of a hurdle, so that neither side ever becomes impossible
_REACH = 2.0  # how many ranges of the data beyond them a warp is followed
_SLACK = 0.5  # how far a spread or a skew may go beyond what it is at any row


class Fit(NamedTuple):
    """A regression, and by parameter and row what it would give had that row been left out."""

    regression: Regression
    held_out: np.ndarray


class _Weights(NamedTuple):
    parameter: int
    basis: Basis
    draws: np.ndarray  # by draw and feature


class _Part(NamedTuple):
    """The fit of a family, which may yet get a hurdle. Its arrays are by parameter."""

    family: Family
    weights: list[_Weights]
    shifts: np.ndarray  # and by row: from the fit to the held-out fit
    limits: np.ndarray  # the lowest and the highest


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
    order = rng.permutation(len(values))  # so that the first rows are a fair sample
    rows = _Rows(inputs, torch.from_numpy(parents[order]), values[order], rng)
    part = rows.fit(choice.for_labels(values, labels, is_ordered)) if labels else _fit_numbers(rows)

    weights = {each.basis: np.zeros((DRAWS, len(each.basis), len(part.limits))) for each in part.weights}
    for parameter, basis, draws in part.weights:
        weights[basis][..., parameter] += draws
    arrays = np.concatenate(list(weights.values()), axis=1), *part.limits.T.copy()
    regression = Regression(part.family, inputs, tuple(weights), *map(torch.from_numpy, arrays))
    held_out = torch.stack(regression.central(rows.parents)).numpy() + part.shifts
    return Fit(regression, held_out.clip(*part.limits.T[..., None])[:, order.argsort()])


@dataclass(frozen=True)
class _Rows:
    inputs: Inputs
    parents: torch.Tensor
    values: np.ndarray
    rng: np.random.Generator

    @cached_property
    def candidates(self) -> Candidates:
        return Candidates(self.inputs, self.parents[:_ROWS_SEARCHED])

    def fit(self, options: list[choice.Option], smoothed: np.ndarray | None = None) -> _Part:
        """The best of some families. Continuous ones are fitted to the `smoothed` values."""

        def values_for(family: Family) -> np.ndarray:
            return reined_in(smoothed, family) if smoothed is not None and isinstance(family, Warped) else self.values

        def start(family: Family) -> TermSearch:
            return TermSearch(family, self.candidates, values_for(family)[:_ROWS_SEARCHED])

        shares = _shares(choice.best_searches(options, start, self.rng))
        search = next(iter(shares))
        family = search.posterior.family
        weights, shifts, fitted = [], 0.0, []
        pairs = np.repeat(np.arange(len(shares)), list(shares.values()))[self.rng.permutation(DRAWS // 2)]
        for at, (rival, share) in enumerate(shares.items()):
            posterior = self._on_all_rows(rival, values_for(family))
            shifts += posterior.held_out_shifts() * share / (DRAWS // 2)
            fitted.append(posterior.fitted)
            draws = np.zeros((DRAWS, len(posterior.weights)))
            draws[np.repeat(pairs == at, 2)] = posterior.weights + self._normals(share, draws.shape[1]) @ posterior.root
            blocks = zip(posterior.blocks, posterior.places, strict=True)
            weights += [_Weights(block.parameter, block.term.basis, draws[:, place]) for block, place in blocks]
        if len(beyond := self.candidates.terms.beyond().basis):
            weights += [
                _Weights(at, beyond, _SLOPE_BEYOND * self._normals(DRAWS // 2, len(beyond))) for at in search.main
            ]
        limits = _no_limits(family)
        for at in search.minor:
            limits[at] = np.quantile([each[at] for each in fitted], [0.001, 0.999]) + np.array([-_SLACK, _SLACK])
        return _Part(_spanned(family, self.values), weights, np.asarray(shifts), limits)

    def _on_all_rows(self, search: TermSearch, values: np.ndarray) -> LaplacePosterior:
        """The search's fit, with its doubts. They add variance, and leave the mode where it is."""
        posterior, doubts = search.posterior, search.doubts()
        if len(values) > _ROWS_SEARCHED:
            features = Candidates(self.inputs, self.parents).features
            blocks = [replace(block, features=features(block.term)) for block in posterior.blocks + doubts]
            posterior, doubts = LaplacePosterior(posterior.family, values, blocks, posterior.offsets), []
            posterior.settle(tolerance=1.0)
        posterior.arrange(posterior.blocks + doubts)
        return posterior

    def _normals(self, pairs: int, count: int) -> np.ndarray:
        """Draws in opposite pairs, as uncorrelated as so few can be, so that their mean and spread are nearly exact."""
        left, _, right = np.linalg.svd(self.rng.standard_normal((pairs, count)), full_matrices=False)
        half = _WIDENING * left @ right * np.sqrt(max(pairs, count))
        return np.stack([half, -half], axis=1).reshape(2 * pairs, count)


def _shares(rivals: list[TermSearch]) -> dict[TermSearch, int]:
    """How many pairs of draws go to each."""
    chances = softmax([search.posterior.evidence() / _TEMPERATURE for search in rivals])
    pairs = np.diff(np.round(DRAWS // 2 * chances.cumsum()), prepend=0)
    return {search: int(count) for search, count in zip(rivals, pairs, strict=True) if count}


def _spanned(family: Family, values: np.ndarray) -> Family:
    """The same within the data and well beyond them, with a warp that then goes on straight."""
    if not isinstance(family, Warped) or not family.warp.ends:
        return family
    known = np.append(values, family.warp.ends)
    reach = _REACH * max(np.ptp(known), family.warp.softness)
    step = rounded(reach / 4, digits=1)  # so that the span gives no row's value away
    span = step * np.round(np.array([known.min() - reach, known.max() + reach]) / step)
    return replace(family, warp=replace(family.warp, span=tuple(span.tolist())))


def _no_limits(family: Family) -> np.ndarray:
    return np.tile([-np.inf, np.inf], (len(family.predictors) + len(family.shapes), 1))


def _fit_numbers(rows: _Rows) -> _Part:
    counts = choice.for_counts(rows.values)
    if counts and not choice.may_be_measured(rows.values):
        return rows.fit(counts)
    return _fit_measurements(rows, (), counts)


def _fit_measurements(rows: _Rows, bounds: tuple[float, ...], counts: list[choice.Option]) -> _Part:
    """A value with a probability of its own gets a hurdle, whose two sides are fitted apart."""
    at = choice.point_mass(rows.values)
    if at is None:
        smoothed = dequantised(rows.values, bounds, rows.rng)
        options = choice.for_measurements(smoothed[:_ROWS_SEARCHED], rows.candidates, bounds, is_whole=bool(counts))
        return rows.fit(counts + options, smoothed)

    is_special = rows.values == at
    rest = replace(rows, parents=rows.parents[~is_special], values=rows.values[~is_special])
    if len(rest.values) < _FEW_ROWS:
        inner = _guessed(rest, at)
    else:
        # A mass at either extreme is a bound, unless one further out is known already.
        others = np.append(rest.values, bounds)
        is_bound = not others.min() < at < others.max()
        inner = _fit_measurements(rest, tuple(sorted((*bounds, at))) if is_bound else bounds, [])
    odds = _NEVER if is_special.all() else log_odds(is_special)
    gate = (
        _unfitted(rows, Binary(odds))
        if is_special.all()
        else replace(rows, values=1.0 * is_special).fit([choice.Option(Binary(odds))])
    )

    last = len(inner.family.predictors)
    weights = [each._replace(parameter=each.parameter + (each.parameter >= last)) for each in inner.weights]
    weights += [each._replace(parameter=last) for each in gate.weights]
    shifts = np.zeros((len(inner.shifts), len(is_special)))
    shifts[:, ~is_special] = inner.shifts
    shifts, limits = np.insert(shifts, last, gate.shifts, axis=0), np.insert(inner.limits, last, _SUREST - odds, axis=0)
    return _Part(Hurdle(inner.family, odds, at), weights, shifts, limits)


def _guessed(rest: _Rows, at: float) -> _Part:
    """For the few values, or none, that are not the usual one: a wide distribution on their side of it."""
    gaps = rest.values - at
    size = float(np.abs(gaps).mean()) if len(gaps) else max(abs(at), 1.0) / 10
    if not len(gaps) or (gaps * gaps[0] < 0).any():
        return _unfitted(rest, Warped(Warp((at,), size)))
    warp = Warp((at,), rounded(1e-9 * size, digits=1))
    return _unfitted(rest, Warped(warp, float(warp(torch.from_numpy(rest.values)).mean().round())))


def _unfitted(rows: _Rows, family: Family) -> _Part:
    nothing, limits = _Weights(0, Terms(rows.inputs).constant().basis, np.zeros((DRAWS, 1))), _no_limits(family)
    return _Part(_spanned(family, rows.values), [nothing], np.zeros((len(limits), len(rows.values))), limits)
