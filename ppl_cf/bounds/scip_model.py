"""Polynomials over a region, written as a model for the solver SCIP."""

from collections.abc import Collection, Mapping
from operator import mul
from typing import Any

import numpy as np
from scipy import sparse

from ppl_cf.bounds.linear import Region
from ppl_cf.bounds.polynomial import Polynomial
from ppl_cf.errors import Error

_MAX_CORNER_COLUMNS = 12
_MAX_CORNERS = 100
_MAX_LIFTED_COLUMNS = 8  # multiplying a larger block through costs more than the tighter relaxation saves
# SCIP's dual bound is proven if it finished or met a limit. It catches Ctrl-C itself, and reports it as a status.
_PROVEN = ("optimal", "gaplimit", "timelimit", "memlimit")
_INTERRUPTED = ("userinterrupt", "terminate")


class MissingSolverError(Error, ImportError):
    """The query needs the `solver` extra."""


class ScipModel:
    """Variables for the blocks of a region that some polynomials in `rows @ point` read.

    The answer is monotone along any line in a block that is not `curved`, so only its corners need be tried.
    """

    def __init__(self, region: Region, rows: sparse.csr_array, used: np.ndarray, curved: Collection[int]) -> None:
        try:
            import pyscipopt
        except ImportError:
            raise MissingSolverError(
                "These bounds multiply the unknown responses of several variables, which takes a global solver "
                "(the `solver` extra). Install it with: pip install pyscipopt"
            ) from None
        self.scip: Any = pyscipopt
        self.model = self.scip.Model()
        self.model.hideOutput()
        self.row_blocks, self.column_blocks = region.blocks()
        self.blocks = region.blocks_of(rows)

        # SCIP's tolerances are absolute, so each variable is a share of the most that it could be.
        self.ceilings = region.ceilings()
        matrix = region.matrix * self.ceilings
        scales = np.maximum(abs(matrix).max(axis=1).toarray().ravel(), 1e-300)
        self.matrix, self.totals = (matrix / scales[:, None]).tocsr(), region.totals / scales
        self.sizes = np.clip(rows @ self.ceilings, 1e-300, 1)
        self.rows = (rows * self.ceilings / self.sizes[:, None]).tocsr()

        self.shares: dict[int, Any] = {}
        for block in np.unique(self.blocks[used]).tolist():
            self._add_block(region, block, block in curved)
        self.products: dict[tuple[int, ...], Any] = {(): 1.0}
        self.products |= {(at,): self._share_of(self._dot(self.rows, at, self.shares)) for at in used.tolist()}
        self.multiples: dict[tuple[tuple[int, ...], int], dict[int, Any]] = {}

    def expression(self, polynomial: Polynomial, ranks: np.ndarray | None) -> Any:
        """With `ranks`, products are built up in that order, and share their first factors."""
        terms = []
        for weight, row in zip(polynomial.weights.tolist(), polynomial.factors.tolist(), strict=True):
            factors = [at for at in row if at >= 0]
            if ranks is None:
                product = self.scip.quickprod(self.products[at,] for at in factors)
            else:
                product = self._product(tuple(sorted(factors, key=lambda at: (ranks[at], at))))
            terms.append(weight * float(self.sizes[factors].prod()) * product)
        return self.scip.quicksum(terms)

    def favour_branching(self) -> None:
        """Under equations, time goes further on narrowing variables than on most of SCIP's heuristics."""
        self.model.setHeuristics(self.scip.SCIP_PARAMSETTING.OFF)
        self.model.setSeparating(self.scip.SCIP_PARAMSETTING.OFF)
        for name in ("heuristics/subnlp/freq", "heuristics/trysol/freq", "constraints/nonlinear/sepafreq"):
            self.model.setParam(name, 1)
        self.model.setParams({"propagating/obbt/freq": 4, "propagating/obbt/dualfeastol": 1e-7})

    def solve(self) -> bool:
        """False if rounding got in the way. The region has points, so any report of none is such a case."""
        try:
            self.model.optimize()
        except Exception:  # SCIP's errors have no class of their own
            return False
        if self.model.getStatus() in _INTERRUPTED:
            raise KeyboardInterrupt
        return self.model.getStatus() in _PROVEN

    def best_point(self, otherwise: np.ndarray) -> np.ndarray:
        point = otherwise.copy()
        if self.model.getNSols():
            best, columns = self.model.getBestSol(), list(self.shares)
            point[columns] = self.ceilings[columns] * [max(best[share], 0.0) for share in self.shares.values()]
        return point

    def _add_block(self, region: Region, block: int, is_curved: bool) -> None:
        own, columns = np.flatnonzero(self.row_blocks == block), np.flatnonzero(self.column_blocks == block)
        self.shares |= {at: self.model.addVar(lb=0, ub=1) for at in columns.tolist()}
        corners = np.zeros(0) if is_curved or len(columns) > _MAX_CORNER_COLUMNS else region.corners(own, columns)
        if not 0 < len(corners) <= _MAX_CORNERS:
            self._add_equalities(block, self.shares, 1.0)
            return
        choices = [self.model.addVar(vtype="B") for _ in corners]
        self.model.addCons(self.scip.quicksum(choices) == 1)
        for at, values in zip(columns.tolist(), np.clip(corners / self.ceilings[columns], 0, 1).T, strict=True):
            self.model.addCons(self.shares[at] == self.scip.quicksum(map(mul, values.tolist(), choices)))

    def _add_equalities(self, block: int, shares: Mapping[int, Any], multiplier: Any) -> None:
        for at in np.flatnonzero(self.row_blocks == block).tolist():
            self.model.addCons(self._dot(self.matrix, at, shares) == float(self.totals[at]) * multiplier)

    def _product(self, factors: tuple[int, ...]) -> Any:
        """A variable for a product. The last factor's whole block is multiplied by the rest, equalities and all.

        This is Sherali and Adams' reformulation: it tells the relaxation that a joint table adds up to its margins.
        """
        if factors not in self.products:
            head, last, block = self._product(factors[:-1]), factors[-1], int(self.blocks[factors[-1]])
            columns = np.flatnonzero(self.column_blocks == block).tolist()
            if len(columns) > _MAX_LIFTED_COLUMNS:
                value = head * self.products[last,]
            else:
                if (key := (factors[:-1], block)) not in self.multiples:
                    self.multiples[key] = {at: self._share_of(head * self.shares[at]) for at in columns}
                    self._add_equalities(block, self.multiples[key], head)
                value = self._dot(self.rows, last, self.multiples[key])
            self.products[factors] = self._share_of(value)
        return self.products[factors]

    def _share_of(self, value: Any) -> Any:
        share = self.model.addVar(lb=0, ub=1)
        self.model.addCons(share == value)
        return share

    def _dot(self, matrix: sparse.csr_array, at: int, shares: Mapping[int, Any]) -> Any:
        entries = slice(matrix.indptr[at], matrix.indptr[at + 1])
        pairs = zip(matrix.data[entries].tolist(), matrix.indices[entries].tolist(), strict=True)
        return self.scip.quicksum(weight * shares[column] for weight, column in pairs)
