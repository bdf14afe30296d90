"""The likelihood of events whose probabilities are ratios of polynomials, searched locally."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, sparse

from ppl_cf.bounds.polynomial import Polynomials
from ppl_cf.bounds.polytope import Polytope
from ppl_cf.errors import TooLargeError

MAX_SEARCHED = 600  # coordinates; a step of the search takes time cubic in them
_ROUNDS, _STEPS = 12, 60
_TINY = 1e-15

Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a function with its gradient


def check_searchable(unknowns: int) -> None:
    if unknowns > MAX_SEARCHED:
        raise TooLargeError(
            f"What the tables leave out ties together more than {MAX_SEARCHED} unknown probabilities. Merge values, or "
            "mark incomplete columns [latent], which keeps the bounds valid."
        )


class CurvedLikelihood:
    """`counts @ log(chances / givens)` over a polytope. The polynomials read `rows @ point`."""

    def __init__(
        self, polytope: Polytope, rows: sparse.csr_array, chances: Polynomials, givens: Polynomials, counts: np.ndarray
    ) -> None:
        check_searchable(polytope.size)
        self.equalities, self.totals, self.rows = polytope.equalities.toarray(), polytope.totals, rows.toarray()
        self.chances, self.givens, self.counts = chances, givens, counts
        self.directions = linalg.null_space(self.equalities)
        self.scale = float(np.sqrt(counts.sum() + 1))

    def logs(self, point: np.ndarray) -> np.ndarray:
        """The log probability of each event."""
        values = self.rows @ np.maximum(point, _TINY)
        return np.log(self.chances(values)) - np.log(self.givens(values))

    def __call__(self, point: np.ndarray) -> float:
        return float(self.counts @ self.logs(point))

    def gradient(self, point: np.ndarray) -> np.ndarray:
        values = self.rows @ np.maximum(point, _TINY)
        top, bottom = (part.gradient(values, self.counts / part(values)) for part in (self.chances, self.givens))
        return (top - bottom) @ self.rows

    def scores(self, point: np.ndarray) -> np.ndarray:
        """The gradient of each event's log probability."""
        values = self.rows @ np.maximum(point, _TINY)
        top, bottom = (
            part.jacobian(values) @ self.rows / part(values)[:, None] for part in (self.chances, self.givens)
        )
        return top - bottom

    @staticmethod
    def support(point: np.ndarray) -> np.ndarray:
        return point > 1e-9

    def dimension(self, point: np.ndarray, support: np.ndarray) -> int:
        """In how many directions the events' probabilities can move from a point, within a face."""
        slopes = self.scores(point)[:, support] * np.exp(self.logs(point))[:, None]
        moves = slopes @ linalg.null_space(self.equalities[:, support])
        return int(np.linalg.matrix_rank(moves, tol=1e-7)) if moves.size else 0

    def maximise(self, point: np.ndarray) -> np.ndarray:
        """The peak that a point leads up to."""
        for _ in range(_ROUNDS):
            level = self.logs(point)

            def gain(point: np.ndarray, level: np.ndarray = level) -> tuple[float, np.ndarray]:
                return self.counts @ (self.logs(point) - level) / self.scale, self.gradient(point) / self.scale

            found = self._search(point, gain, None, 1e-15)
            improvement = gain(found)[0] * self.scale
            point = found if improvement > 0 else point
            if not improvement > 1e-9:
                break
        return point

    def meeting(self, point: np.ndarray, logs: np.ndarray) -> np.ndarray | None:
        """A point nearby with just these log probabilities, if Newton's method finds one.

        It resolves rare events, on which the likelihood's peak is too flat to be found precisely.
        """
        for _ in range(_STEPS):
            misses = np.append(logs - self.logs(point), self.totals - self.equalities @ point)
            if np.abs(misses).max() < 1e-11:
                return point
            system = np.vstack([self.scores(point), self.equalities]) * point
            growth = np.linalg.lstsq(system, misses, rcond=1e-13)[0]
            point = point * (1 + growth / max(1.0, np.abs(growth).max() / 0.7))
        return None

    def furthest(self, point: np.ndarray, objective: Smooth, floor: float) -> np.ndarray:
        """A local maximum of an objective where the likelihood is at least `floor`, as it is at `point`."""
        for _ in range(_ROUNDS):
            found = self.last_inside(point, self._search(point, objective, floor, 1e-9), floor)
            improvement = objective(found)[0] - objective(point)[0]
            point = found if improvement > 0 else point
            if not improvement > 1e-3 / self.scale:
                break
        return point

    def last_inside(self, inside: np.ndarray, aim: np.ndarray, floor: float) -> np.ndarray:
        """The aim if its likelihood reaches `floor`, or else a point on the way there that just does."""
        if self(aim) >= floor - 1e-3:
            return aim
        for _ in range(30):
            middle = (inside + aim) / 2
            inside, aim = (middle, aim) if self(middle) >= floor else (inside, middle)
        return inside

    def _search(self, start: np.ndarray, objective: Smooth, floor: float | None, tolerance: float) -> np.ndarray:
        """Sequential quadratic programming, in coordinates where the likelihood at `start` is about round."""
        if not self.directions.size:
            return start
        slopes = self.scores(start) @ self.directions * np.sqrt(self.counts / self.scale)[:, None]
        curvatures, axes = np.linalg.eigh(slopes.T @ slopes)
        basis = self.directions @ axes / np.sqrt(np.maximum(curvatures, 0) + 1)

        def loss(move: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = objective(np.maximum(start + basis @ move, 0))
            return -value, -slope @ basis

        limits = [{"type": "ineq", "fun": lambda move: start + basis @ move, "jac": lambda _: basis}]
        if floor is not None:
            limits.append(
                {
                    "type": "ineq",
                    "fun": lambda move: (self(start + basis @ move) - floor) / self.scale,
                    "jac": lambda move: self.gradient(start + basis @ move) @ basis / self.scale,
                }
            )
        options = {"maxiter": _STEPS, "ftol": tolerance}
        with np.errstate(all="ignore"):
            result = optimize.minimize(
                loss, np.zeros(basis.shape[1]), jac=True, method="SLSQP", constraints=limits, options=options
            )
        # Whatever its status, a step counts only as far as it stays in the polytope, and only if it gains.
        step = np.nan_to_num(basis @ result.x)
        outside = start + step < -1e-11
        found = start + step * np.min(start[outside] / -step[outside], initial=1.0)
        return np.where(found > 1e-13, found, 0.0)
