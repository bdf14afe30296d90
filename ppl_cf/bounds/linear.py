"""Linear programmes over the distributions that agree with what is known."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

from ppl_cf.bounds.polytope import Polytope
from ppl_cf.bounds.responses import Response
from ppl_cf.errors import ConvergenceError

_MANY_ROWS = 1000
TOLERANCE = 1e-9
NEGLIGIBLE = 1e-10  # a fit leaves up to this much on responses that never occur


@dataclass(frozen=True, eq=False)
class Region:
    """The vectors `q >= 0` with `matrix @ q == totals`. `q * units` is a point of the polytope."""

    matrix: sparse.csr_array
    totals: np.ndarray
    units: np.ndarray | float = 1.0

    @classmethod
    def of(cls, polytope: Polytope, known: Mapping[Response, float]) -> "Region":
        """The part of a polytope that gives some responses their known probabilities."""
        return cls.where(polytope, polytope.rows(list(known)), np.array(list(known.values())))

    @classmethod
    def where(cls, polytope: Polytope, rows: sparse.csr_array, probabilities: np.ndarray) -> "Region":
        """The part of a polytope where some sums of coordinates have given probabilities."""
        # Solvers' tolerances are absolute, so each coordinate is stretched by the rarest response it is in.
        # The root splits the range of sizes between the rare coordinates and the sums that hold them.
        sizes = np.where(probabilities > 0, np.sqrt(probabilities), 1.0)
        units = np.ones(polytope.size)
        np.minimum.at(units, rows.indices, sizes.repeat(np.diff(rows.indptr)))
        matrix = (sparse.vstack([polytope.equalities, rows / sizes[:, None]]) * units).tocsr()
        return cls(matrix, np.concatenate([polytope.totals, probabilities / sizes]), units)

    def narrowed(self, rows: sparse.csr_array, totals: np.ndarray) -> "Region":
        """The part that meets further equations."""
        return Region(sparse.vstack([self.matrix, rows]).tocsr(), np.concatenate([self.totals, totals]), self.units)

    def minimise(self, cost: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray | None:
        """A point of least cost, or None if the region is empty."""
        cost = cost / (np.abs(cost).max() or 1.0)
        options = {"primal_feasibility_tolerance": tolerance, "dual_feasibility_tolerance": 1e-10}
        large = len(self.totals) > _MANY_ROWS
        method = "highs-ipm" if large else "highs-ds"
        result = linprog(cost, A_eq=self.matrix, b_eq=self.totals, method=method, options=options | {"presolve": large})
        # SciPy gives status 2 both to an infeasible programme and to one that HiGHS could not read.
        if result.status == 2 and "infeasible" in result.message:
            return None
        if result.status != 0:
            raise ConvergenceError(f"A linear programme failed: {result.message} Merge rare values and try again.")
        return result.x

    def extreme(self, cost: np.ndarray) -> np.ndarray:
        """A point of least cost in a region that is known to have points."""
        # A fitted distribution lies on the boundary, and rounding can leave it a hair outside.
        for tolerance in (TOLERANCE, 1e-7, 1e-6):
            if (point := self.minimise(cost, tolerance)) is not None:
                return point
        raise ConvergenceError("The fitted distribution was lost to rounding. Merge rare values and try again.")

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """Numbers for the rows and for the columns, by the independent block that each belongs to."""
        links = sparse.block_array([[None, self.matrix], [self.matrix.T, None]])
        _, blocks = connected_components(links, directed=False)
        return blocks[: len(self.totals)], blocks[len(self.totals) :]

    def blocks_of(self, rows: sparse.csr_array) -> np.ndarray:
        """The block whose coordinates each row adds up, or -1 if it is empty."""
        first = np.append(rows.indices, 0)[rows.indptr[:-1]]
        return np.where(np.diff(rows.indptr) > 0, self.blocks()[1][first], -1)

    def corners(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The vertices of a small block, one to a row; none unless its equations are plain sums."""
        units = np.broadcast_to(self.units, self.matrix.shape[1])[columns]
        matrix = self.matrix[rows][:, columns].toarray() / units
        sizes = np.abs(matrix).max(axis=1)
        if not np.allclose(matrix / sizes[:, None], np.sign(matrix), rtol=1e-12, atol=0):
            return np.zeros((0, len(columns)))
        matrix, totals = np.sign(matrix), self.totals[rows] / sizes
        rank = np.linalg.matrix_rank(matrix)
        independent = linalg.qr(matrix.T, mode="r", pivoting=True)[1][:rank]
        bases = np.array(list(combinations(range(len(columns)), rank)))
        squares = matrix[independent].T[bases].swapaxes(1, 2)
        regular = np.abs(np.linalg.det(squares)) > 0.5  # the entries are whole numbers
        points = np.zeros((regular.sum(), len(columns)))
        np.put_along_axis(points, bases[regular], np.linalg.solve(squares[regular], totals[independent]), axis=1)
        points = np.maximum(points[(points > -TOLERANCE * units).all(axis=1)], 0) / units
        return points[np.unique(points.round(11), axis=0, return_index=True)[1]]

    def ceilings(self) -> np.ndarray:
        """An upper limit on each coordinate, from the known sums that it is in."""
        sums = self.matrix.tocoo()
        known = ((self.totals > 0) & (self.matrix.minimum(0).sum(axis=1) == 0))[sums.row] & (sums.data > 0)
        ceilings = np.ones(self.matrix.shape[1]) / self.units
        np.minimum.at(ceilings, sums.col[known], self.totals[sums.row[known]] / sums.data[known])
        return ceilings

    def centre(self, rows: sparse.csr_array) -> np.ndarray:
        """A point that gives weight to every one of these rows that can have any."""
        points, empty = [], np.ones(rows.shape[0], dtype=bool)
        while True:
            points.append(self.extreme(-(rows.T @ empty.astype(float))))
            filled = empty & (rows @ points[-1] > NEGLIGIBLE * rows.sum(axis=1))
            empty &= ~filled
            if not (filled.any() and empty.any()):
                return np.mean(points, axis=0)

    def fixed(self, rows: sparse.csr_array) -> np.ndarray:
        """The value of each row where it is the same all over the region, and NaN where it is not."""
        values, open_rows = np.full(rows.shape[0], np.nan), np.arange(rows.shape[0])
        generator, sizes = np.random.default_rng(0), np.clip(rows.sum(axis=1), 1e-300, 1)
        rows = (rows / sizes[:, None]).tocsr()
        # If a random mixture of rows cannot move, none of them can. Rows seen to move leave the mixture.
        while len(open_rows):
            candidates = rows[open_rows]
            cost = candidates.T @ (generator.uniform(1, 2, len(open_rows)) * generator.choice([-1, 1], len(open_rows)))
            low, high = (candidates @ self.extreme(sign * cost) for sign in (1, -1))
            still = np.abs(high - low) <= NEGLIGIBLE + TOLERANCE * high
            if still.all():
                values[open_rows] = np.where(high > NEGLIGIBLE, high, 0.0)
                break
            open_rows = open_rows[still]
        return values * sizes
