"""The least and greatest values of a query over the distributions that agree with what is known."""

import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ppl_cf.bounds.global_solver import solve_globally
from ppl_cf.bounds.linear import NEGLIGIBLE, Region
from ppl_cf.bounds.polynomial import Polynomial, Ratio
from ppl_cf.bounds.polytope import Polytope
from ppl_cf.bounds.responses import Response, names_in
from ppl_cf.errors import QueryError
from ppl_cf.language.question import Question

TIME_LIMIT = 20.0


def check_request(question: Question, time_limit: float) -> Question:
    """The question for its one row of evidence."""
    if not (isinstance(time_limit, numbers.Real) and float(time_limit) >= 0):
        raise QueryError(f"time_limit must be a number of seconds; got {time_limit!r}.")
    if question.rows != 1:
        raise QueryError(f"Bounds take one row of evidence, not {question.rows:,}. Ask for each row in turn.")
    return replace(question.take(slice(None)), index=None)


@dataclass(frozen=True, eq=False)
class Extremes:
    """Valid bounds, with the probabilities of the query's responses where each is reached."""

    lower: float
    upper: float
    witnesses: tuple[np.ndarray, np.ndarray]
    method: str
    closed: bool = True  # the solver proved that both are reached
    free: frozenset[str] = frozenset()  # the variables whose responses were not all known


class Programme:
    """A query, the known probabilities of some responses, and the responses that never occur."""

    def __init__(
        self,
        ratio: Ratio,
        known: Mapping[Response, float],
        sizes: Mapping[str, int],
        forbidden: Collection[Response] = (),
    ) -> None:
        self.ratio, self.known, self.sizes, self.forbidden = ratio, known, sizes, forbidden
        self.values = np.array([known.get(response, np.nan) for response in ratio.responses])

    @cached_property
    def polytope(self) -> Polytope:
        return Polytope([*self.ratio.responses, *self.known], self.sizes, self.forbidden)

    @cached_property
    def region(self) -> Region:
        return Region.of(self.polytope, self.known)

    @cached_property
    def rows(self) -> sparse.csr_array:
        """From a point of the region to the probabilities of the query's responses."""
        return (self.polytope.rows(self.ratio.responses) * self.region.units).tocsr()

    def settle(self, positions: np.ndarray) -> None:
        """Fill in those of some responses whose probabilities follow from the known ones."""
        unknown = positions[np.isnan(self.values[positions])]
        if len(unknown):
            self.values[unknown] = self.region.fixed(self.rows[unknown])

    def learn(self, positions: np.ndarray, values: np.ndarray) -> None:
        """Take in probabilities found by other means. They narrow the region, if they lie in it."""
        self.values[positions] = values
        matrix = sparse.vstack([self.region.matrix, self.rows[positions]]).tocsr()
        narrower = Region(matrix, np.concatenate([self.region.totals, values]), self.region.units)
        if narrower.minimise(np.zeros(self.polytope.size)) is not None:
            self.region = narrower

    def solve(self, time_limit: float) -> Extremes | None:
        """The bounds, or None if the evidence has probability zero throughout."""
        top, bottom = self.ratio.numerator.given(self.values), self.ratio.denominator.given(self.values)
        if top.degree > 1 or bottom.degree > 0:
            self.settle(np.union1d(top.used(), bottom.used()))
            top, bottom = top.given(self.values), bottom.given(self.values)
        if not len(bottom.weights):
            return None
        used = np.union1d(top.used(), bottom.used())
        free = names_in(*(self.ratio.responses[at] for at in used))
        if not free:
            values = np.nan_to_num(self.values)
            answer = float(np.clip(top(values) / bottom(values), *self.ratio.span))
            return Extremes(answer, answer, (values, values), "formula")

        if bottom.degree > 1 and (multiple := top.multiple_of(bottom)) is not None:  # the unknowns cancel
            witnesses = self._witnesses([self.region.centre(self.rows[used])] * 2)
            return Extremes(multiple, multiple, witnesses, "formula")

        if max(top.degree, bottom.degree) > 1:
            solved = solve_globally(top, bottom, self.rows, self.region, self.ratio.span, time_limit)
            if solved is None:
                return None
            (lower, upper), points, closed = solved
            return Extremes(lower, upper, self._witnesses(points), "global solver", closed, free)

        points = self._linear(top, bottom)
        if not points:
            return None
        witnesses = self._witnesses(points)
        lower, upper = sorted(
            np.clip([top(values) / bottom(values) for values in witnesses], *self.ratio.span).tolist()
        )
        return Extremes(lower, upper, witnesses, "linear programme", True, free)

    def _witnesses(self, points: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.where(np.isnan(self.values), self.rows @ point, self.values) for point in points)
        return low, high

    def _linear(self, top: Polynomial, bottom: Polynomial) -> list[np.ndarray]:
        origin = np.zeros(len(self.values))
        cost, evidence = (self.rows.T @ part.gradient(origin) for part in (top, bottom))
        if bottom.degree == 0:
            return [self.region.extreme(sign * cost) for sign in (1, -1)]
        most = evidence @ self.region.extreme(-evidence) + bottom(origin)
        if most <= NEGLIGIBLE * evidence.max():
            return []
        # Charnes and Cooper: divide the point by the evidence's probability, and the ratio becomes linear.
        scale_row = np.append(evidence, bottom(origin))[None] / most
        matrix = sparse.vstack([sparse.hstack([self.region.matrix, -self.region.totals[:, None]]), scale_row])
        cone = Region(matrix.tocsr(), np.append(np.zeros(len(self.region.totals)), 1.0))
        scaled = [cone.extreme(sign * np.append(cost, top(origin))) for sign in (1, -1)]
        return [point[:-1] / point[-1] for point in scaled]
