"""Widen bounds for sampling error: the range of the query over a likelihood-ratio confidence region."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, special

from ppl_cf.bounds.likelihood import Likelihood
from ppl_cf.bounds.polynomial import Ratio
from ppl_cf.study.bounding.identification import Formula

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
class Profile:
    """A query and a likelihood over one polytope."""

    ratio: Ratio
    formulas: Sequence[Formula]
    rows: sparse.csr_array  # from a point to the probabilities of the ratio's responses
    likelihood: Likelihood
    peak: float  # the greatest log-likelihood here
    handicap: float  # how far that is below the greatest in any case of the assumptions

    def limit(self, start: np.ndarray, sign: int, prob: float) -> float:
        """The greatest (sign 1) or least (-1) plausible answer, climbing from where the bound is reached."""
        _, interior = self.likelihood.maximise(accuracy=_ACCURACY)
        values, pull, binding = start, float(np.sqrt(self.likelihood.counts.sum() + 1)), 0
        first, slope = self._answer(values)
        best, last = sign * first, -np.inf
        for step in range(30):
            budget = allowance(prob, binding) - self.handicap
            point, support, pull, rest = self._push(sign * (self.rows.T @ slope), budget, pull)
            reached = self.rows @ point
            answer = sign * self._answer(reached)[0] + rest
            best = max(best, answer)
            ties = self.likelihood.dimension(support | interior) - self.likelihood.dimension(support)
            # Later steps are damped, as a product of two small factors would swing between them.
            values = reached if step < 3 else (values + reached) / 2
            previous, slope = slope, self._answer(values)[1]
            settled = abs(answer - last) <= 1e-3 * abs(best - sign * first) + 1e-9
            if ties > binding:
                binding = ties
            elif settled or np.allclose(slope, previous, rtol=1e-9, atol=0):
                break
            last = answer
        return float(np.clip(sign * best, *self.ratio.span))

    def _push(self, gain: np.ndarray, budget: float, pull: float) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Maximise `gain @ q` at a given loss of likelihood, by a search on the Lagrange multiplier.

        Returns the point, its support, the multiplier, and the most that the search may have left to gain.
        """
        low, high, most = 0.0, np.inf, 1e10 / (np.abs(gain).max() or 1.0)
        resolution = 1e-3 / (self.likelihood.counts.sum() + 1000)
        for attempt in range(40):
            point, support = self.likelihood.maximise(pull * gain, accuracy=_ACCURACY)
            loss = max(self.peak - self.likelihood(point), 1e-9)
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

    def _answer(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The query's value and gradient."""
        full, slopes = values.copy(), []
        for formula in self.formulas:
            table = values[formula.table.ravel()] + 1e-12
            steps = 1e-6 * table + 1e-10
            results = formula(np.vstack([table, table + np.diag(steps)]))
            full[formula.targets] = results[0]
            slopes.append((results[1:] - results[0]) / steps[:, None])
        top, bottom = self.ratio.numerator, self.ratio.denominator
        evidence = max(bottom(full), 1e-300)
        answer = top(full) / evidence
        outer = (top.gradient(full) - answer * bottom.gradient(full)) / evidence
        gradient = outer.copy()
        for formula in self.formulas:
            gradient[formula.targets] = 0.0
        for formula, slope in zip(self.formulas, slopes, strict=True):
            gradient[formula.table.ravel()] += slope @ outer[formula.targets]
        return answer, gradient
