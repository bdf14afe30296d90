"""Widen bounds for sampling error: the range of the query over a likelihood-ratio confidence region."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, special

from ppl_cf.bounds.extremes import Extremes, Programme
from ppl_cf.bounds.likelihood import ConcaveLikelihood
from ppl_cf.bounds.local_search import CurvedLikelihood
from ppl_cf.bounds.polynomial import Polynomial, Polynomials, Ratio
from ppl_cf.bounds.responses import Response
from ppl_cf.study.bounding.identification import CFactor

_ACCURACY = 1e-7


def allowance(prob: float, ties: int = 0) -> float:
    """How far the log-likelihood may fall below its maximum.

    A smooth answer would need the chi-square quantile with one degree of freedom. A bound is the largest of
    several formulas, though, and is biased inwards where they tie. The floor allows for a tie that the data
    do not show; each that they do show adds a degree of freedom, as in Cox and Shi's test of moment
    inequalities, and half of one more, since in many thin strata noise hides some.
    """
    most = special.chdtri(2, 1 - prob)
    floor = optimize.brentq(lambda x: (special.chdtr(1, x) + special.chdtr(2, x)) / 2 - prob, 0, most + 1)
    return max(floor, special.chdtri(1 + 1.5 * ties, 1 - prob)) / 2


@dataclass(frozen=True, eq=False)
class Observations:
    """Counted events. The probability of each is a ratio of polynomials in those of `responses`."""

    responses: list[Response]
    chances: list[Polynomial]
    givens: list[Polynomial]
    counts: np.ndarray
    variances: np.ndarray
    fitted: np.ndarray  # the likeliest probabilities

    @property
    def peak(self) -> float:
        return float(self.counts @ np.log(self.fitted))

    def design_effect(self, logs: np.ndarray) -> float:
        """How much more survey weights blur a move to these log probabilities than the effective size allows for."""
        squares = (logs - np.log(self.fitted)) ** 2 + 1e-300
        return max(1.0, float(self.variances @ squares / (self.counts @ squares + 1e-300)))


def plausible_range(
    programme: Programme,
    formulas: Sequence[CFactor],
    extremes: Extremes,
    seen: Observations,
    handicap: float,
    prob: float,
) -> list[float]:
    """The least and greatest answers in the confidence region of one case of the assumptions.

    `handicap` is how far its greatest log-likelihood is below that of the likeliest case.
    """
    polytope, ratio = programme.polytope, programme.ratio
    rows = polytope.rows(seen.responses)
    target = _Target(ratio, formulas, rows[: len(ratio.responses)])
    ends = list(zip(extremes.witnesses, (-1, 1), strict=True))
    matrix = sparse.csr_array((0, polytope.size))
    if seen.chances:
        chances, givens = Polynomials(seen.chances), Polynomials(seen.givens)
        if givens.degree or not chances.are_linear:
            curved = CurvedLikelihood(polytope, rows, chances, givens, seen.counts)
            units = programme.region.units
            search = _CurvedProfile(target, curved, seen, handicap, programme.point_at(programme.example) * units)
            return [search.limit(programme.point_at(values) * units, sign, prob) for values, sign in ends]
        matrix = (chances.jacobian(np.zeros(len(seen.responses))) @ rows).tocsr()
    profile = _Profile(
        target, ConcaveLikelihood(polytope.equalities, polytope.totals, matrix, seen.counts), seen, handicap
    )
    return [profile.limit(values, sign, prob) for values, sign in ends]


@dataclass(frozen=True, eq=False)
class _Target:
    """The query, as a function on a polytope."""

    ratio: Ratio
    formulas: Sequence[CFactor]
    rows: sparse.csr_array  # from a point to the probabilities of the ratio's responses

    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The query's value, and its gradient in the probabilities of the responses."""
        full, slopes = values.copy(), []
        for formula in self.formulas:
            table = values[formula.table.ravel()] + 1e-12
            steps = 1e-6 * table + 1e-10
            results = formula(np.vstack([table, table + np.diag(steps)]))
            full[formula.targets] = results[0]
            slopes.append((results[1:] - results[0]) / steps[:, None])
        answer, outer = self.ratio.at(full)
        gradient = outer.copy()
        for formula in self.formulas:
            gradient[formula.targets] = 0.0
        for formula, slope in zip(self.formulas, slopes, strict=True):
            gradient[formula.table.ravel()] += slope @ outer[formula.targets]
        return answer, gradient


@dataclass(frozen=True, eq=False)
class _CurvedProfile:
    """The search where the likelihood is not concave."""

    target: _Target
    likelihood: CurvedLikelihood
    seen: Observations
    handicap: float
    likeliest: np.ndarray

    def limit(self, witness: np.ndarray, sign: int, prob: float) -> float:
        """The greatest (sign 1) or least (-1) plausible answer, climbing from the bound and from the fit."""
        likelihood, rows = self.likelihood, self.target.rows.toarray()

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            answer, slope = self.target(rows @ point)
            return sign * answer / width, sign * slope @ rows / width

        low, high = self.target.ratio.span
        width, budget = high - low or 1.0, allowance(prob) - self.handicap
        floor = self.seen.peak - budget
        starts = [likelihood.last_inside(self.likeliest, witness, floor), self.likeliest]
        point = max((likelihood.furthest(start, objective, floor) for start in starts), key=lambda p: objective(p)[0])
        support = likelihood.support(point)
        inside = support | likelihood.support(self.likeliest)
        ties = likelihood.dimension(point, inside) - likelihood.dimension(point, support)
        wider = (allowance(prob, ties) - self.handicap) * self.seen.design_effect(likelihood.logs(point))
        if wider > 1.001 * budget:
            point = likelihood.furthest(point, objective, self.seen.peak - wider)
        return float(np.clip(sign * objective(point)[0] * width, low, high))


@dataclass(frozen=True, eq=False)
class _Profile:
    """The search where the likelihood is concave."""

    target: _Target
    likelihood: ConcaveLikelihood
    seen: Observations
    handicap: float

    def limit(self, start: np.ndarray, sign: int, prob: float) -> float:
        """The greatest (sign 1) or least (-1) plausible answer, climbing from where the bound is reached."""
        _, interior = self.likelihood.maximise(accuracy=_ACCURACY)
        values, pull, binding = start, float(np.sqrt(self.likelihood.counts.sum() + 1)), 0
        first, slope = self.target(values)
        best, last, inflation = sign * first, -np.inf, 1.0
        for step in range(30):
            budget = (allowance(prob, binding) - self.handicap) * inflation
            point, support, pull, rest = self._push(sign * (self.target.rows.T @ slope), budget, pull)
            reached = self.target.rows @ point
            answer = sign * self.target(reached)[0] + rest
            best = max(best, answer)
            ties = self.likelihood.dimension(support | interior) - self.likelihood.dimension(support)
            # Later steps are damped, as a product of two small factors would swing between them.
            values = reached if step < 3 else (values + reached) / 2
            previous, slope = slope, self.target(values)[1]
            settled = abs(answer - last) <= 1e-3 * abs(best - sign * first) + 1e-9
            effect = self.seen.design_effect(np.log(self.likelihood.rows @ point))
            if ties > binding or effect > 1.02 * inflation:
                binding, inflation = max(ties, binding), max(effect, inflation)
            elif settled or np.allclose(slope, previous, rtol=1e-9, atol=0):
                break
            last = answer
        return float(np.clip(sign * best, *self.target.ratio.span))

    def _push(self, gain: np.ndarray, budget: float, pull: float) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Maximise `gain @ q` at a given loss of likelihood, by a search on the Lagrange multiplier.

        Returns the point, its support, the multiplier, and the most that the search may have left to gain.
        """
        low, high, most = 0.0, np.inf, 1e10 / (np.abs(gain).max() or 1.0)
        resolution = 1e-3 / (self.likelihood.counts.sum() + 1000)
        for attempt in range(40):
            point, support = self.likelihood.maximise(pull * gain, accuracy=_ACCURACY)
            loss = max(self.seen.peak - self.likelihood(point), 1e-9)
            rest = (budget - loss) / pull
            if abs(loss / budget - 1) < 0.02 or (loss < budget and (rest < resolution or pull >= most)):
                break
            low, high = (pull, high) if loss < budget else (low, pull)
            if high < 1.01 * low:
                break
            guess = pull * min(np.sqrt(budget / loss), 30.0) ** (1.0 if low and high < np.inf else 1.1)
            inside = low * 1.005 < guess < high / 1.005 and attempt < 6
            pull = guess if inside else np.sqrt(low * high) if low and high < np.inf else 8 * low or high / 8
        return point, support, pull, rest
