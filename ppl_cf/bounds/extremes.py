"""The least and greatest values of a query over the distributions that agree with what is known."""

import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ppl_cf.bounds.global_solver import GlobalTask
from ppl_cf.bounds.linear import NEGLIGIBLE, Region
from ppl_cf.bounds.polynomial import Polynomial, Polynomials, Ratio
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
    """A query, the known probabilities of some responses, and the responses that never occur.

    `sizes` lists causes before their effects.
    """

    def __init__(
        self,
        ratio: Ratio,
        known: Mapping[Response, float],
        sizes: Mapping[str, int],
        forbidden: Collection[Response] = (),
    ) -> None:
        self.ratio, self.known, self.sizes, self.forbidden = ratio, known, sizes, forbidden
        self.values = np.array([known.get(response, np.nan) for response in ratio.responses])
        self.curved: list[Polynomial] = []  # the equations that the region could not take in
        self.example = np.full(len(self.values), np.nan)  # probabilities that meet them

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
        narrower = self.region.narrowed(self.rows[positions], values)
        if narrower.minimise(np.zeros(self.polytope.size)) is not None:
            self.region = narrower

    def impose(self, equations: list[Polynomial], positions: np.ndarray, example: np.ndarray) -> None:
        """Require polynomials to be zero, as they are when `positions` hold `example`.

        Linear ones narrow the region. That may settle some responses, and so make more of them linear.
        """
        self.example[positions], origin = example, np.zeros(len(self.values))
        while True:
            if linear := [equation for equation in equations if equation.degree == 1]:
                system = Polynomials(linear)
                slopes, totals = system.jacobian(origin), -system(origin)
                largest = abs(slopes).max(axis=1).toarray().ravel()
                # As in the region's own rows, the root shares the tolerance between rare events and common ones.
                sizes = np.where(totals > NEGLIGIBLE * largest, np.sqrt(np.abs(totals) * largest), largest)
                self.region = self.region.narrowed(slopes @ self.rows / sizes[:, None], totals / sizes)
            self.curved = [equation for equation in equations if equation.degree > 1]
            if not self.curved:
                return
            self.settle(Polynomials(self.curved).terms.used())
            equations = [equation.given(self.values) for equation in self.curved]
            if not any(equation.degree == 1 for equation in equations):
                self.curved = [equation for equation in equations if equation.degree > 1]
                return

    def point_at(self, values: np.ndarray) -> np.ndarray:
        """The point of the region that comes nearest to those of `values` that are not NaN."""
        stated = np.flatnonzero(~np.isnan(values))
        errors = sparse.eye_array(len(stated))
        matrix = sparse.block_array([[self.region.matrix, None, None], [self.rows[stated], errors, -errors]])
        relaxed = Region(matrix.tocsr(), np.concatenate([self.region.totals, values[stated]]))
        size = self.polytope.size
        return np.maximum(relaxed.extreme(1.0 * (np.arange(matrix.shape[1]) >= size))[:size], 0)

    def solve(self, time_limit: float) -> Extremes | None:
        """The bounds, or None if the evidence has probability zero throughout."""
        top, bottom = self.ratio.numerator.given(self.values), self.ratio.denominator.given(self.values)
        if top.degree > 1 or bottom.degree > 0 or self.curved:
            self.settle(np.union1d(top.used(), bottom.used()))
            top, bottom = top.given(self.values), bottom.given(self.values)
        if not len(bottom.weights):
            return None
        used = np.union1d(top.used(), bottom.used())
        free = names_in(*(self.ratio.responses[at] for at in used))
        if not free:
            values = np.nan_to_num(np.where(np.isnan(self.values), self.example, self.values))
            answer = float(np.clip(top(values) / bottom(values), *self.ratio.span))
            return Extremes(answer, answer, (values, values), "formula")

        equations, reached = self._equations_on(used)
        if bottom.degree > 1 and (multiple := top.multiple_of(bottom)) is not None:  # the unknowns cancel
            witnesses = self._witnesses([self.region.centre(self.rows[used])] * 2, reached)
            return Extremes(multiple, multiple, witnesses, "formula")

        if equations or max(top.degree, bottom.degree) > 1:
            example = self.point_at(self.example) if equations else None
            order = {name: at for at, name in enumerate(self.sizes)}
            ranks = np.array([max(map(order.__getitem__, names_in(response))) for response in self.ratio.responses])
            task = GlobalTask(top, bottom, equations, self.rows, ranks, self.region, self.ratio.span)
            solved = task.solve(time_limit, example)
            if solved is None:
                return None
            witnesses = self._witnesses(solved.points, reached)
            return Extremes(solved.lower, solved.upper, witnesses, "global solver", solved.closed, free)

        points = self._linear(top, bottom)
        if not points:
            return None
        witnesses = self._witnesses(points, reached)
        lower, upper = sorted(
            np.clip([top(values) / bottom(values) for values in witnesses], *self.ratio.span).tolist()
        )
        return Extremes(lower, upper, witnesses, "linear programme", True, free)

    def _equations_on(self, used: np.ndarray) -> tuple[list[Polynomial], np.ndarray]:
        """The curved equations that bear on some responses, however indirectly, and a mask of all that they reach."""
        if not self.curved:
            return [], np.ones(len(self.values), dtype=bool)
        blocks = self.region.blocks_of(self.rows)
        reads = [set(blocks[equation.used()].tolist()) for equation in self.curved]
        reached = set(blocks[used].tolist())
        while more := {block for read in reads if read & reached for block in read} - reached:
            reached |= more
        bearing = [equation for equation, read in zip(self.curved, reads, strict=True) if read & reached]
        return bearing, np.isin(blocks, list(reached))

    def _witnesses(self, points: list[np.ndarray], reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fixed = np.where(np.isnan(self.values) & ~reached, self.example, self.values)
        low, high = (np.where(np.isnan(fixed), self.rows @ point, fixed) for point in points)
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
