"""Bounds on a ratio of polynomials by spatial branch and bound, with SCIP."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ppl_cf.bounds.linear import Region
from ppl_cf.bounds.polynomial import Polynomial, Polynomials
from ppl_cf.bounds.scip_model import ScipModel
from ppl_cf.errors import TooLargeError

MAX_TERMS = 50_000
_GAP = 2e-7
_GAP_UNDER_EQUATIONS = 2e-5  # equations hold only to the solver's tolerance, which they magnify
# Held to a probability below _RARE, SCIP cuts off true solutions. So then each gets room well above its tolerance.
_RARE, _LEEWAY = 5e-4, 1e-5


class Proof(NamedTuple):
    """Proven bounds, the best points found, and whether those reach them."""

    lower: float
    upper: float
    points: list[np.ndarray]
    closed: bool


@dataclass(frozen=True, eq=False)
class GlobalTask:
    """The range of `top / bottom` over a region where `equations` are zero. All read `rows @ point`."""

    top: Polynomial
    bottom: Polynomial
    equations: list[Polynomial]
    rows: sparse.csr_array
    ranks: np.ndarray  # of the responses, causes first
    region: Region
    span: tuple[float, float]

    @cached_property
    def _terms(self) -> Polynomial:
        return Polynomials([self.top, self.bottom, *self.equations]).terms

    def solve(self, time_limit: float, example: np.ndarray | None) -> Proof | None:
        """None if the denominator is always zero. `example` is a point that meets the equations, if there are any."""
        if len(self._terms.weights) > MAX_TERMS:
            raise TooLargeError(
                f"The query is a polynomial of more than {MAX_TERMS:,} terms in unknown responses. Merge "
                "values, or use fewer worlds."
            )
        top, bottom, rows, span = self.top, self.bottom, self.rows, self.span
        centre = self.region.centre(rows[np.union1d(top.used(), bottom.used())])
        typical = bottom(rows @ centre)  # the solver's tolerances are absolute, so this sets the scale
        if typical <= 0:
            return None
        example = centre if example is None else example
        gap = _GAP_UNDER_EQUATIONS if self.equations else _GAP
        slack = max(2 * gap, 5 * _GAP) * max(1.0, span[1] - span[0])

        bounds: list[float] = []
        points, closed, deadline = [], True, time.monotonic() + min(time_limit, 1e9)
        for sign, limit in zip((1, -1), span, strict=True):
            point, proven = example.copy(), limit
            for tolerance in (1e-7, 1e-6):
                scip = self._model(sign, typical)
                seconds = max(deadline - time.monotonic(), 0) / (2 - len(bounds))
                scip.model.setParams({"limits/time": seconds, "limits/absgap": gap, "numerics/feastol": tolerance})
                if scip.solve():
                    proven = float(np.clip(sign * scip.model.getDualbound(), *span))
                    point = scip.best_point(example)
                    break
            if bottom(rows @ point) <= 1e-6 * typical:  # 0 / 0 reaches any value, and shows nothing
                point = example
            reached = self._value(point)
            closed &= bool(abs(reached - proven) <= slack)
            bounds.append(sign * float(np.nanmin([sign * proven, sign * reached, sign * self._value(example)])))
            points.append(point)
        if self.equations and bounds[1] - bounds[0] <= 2 * slack and self._is_stuck_at(example):
            return Proof(self._value(example), self._value(example), [example, example], True)
        return Proof(bounds[0], bounds[1], points, closed)

    def _value(self, point: np.ndarray) -> float:
        values = self.rows @ point
        return self.top(values) / self.bottom(values) if self.bottom(values) > 0 else np.nan

    def _is_stuck_at(self, point: np.ndarray) -> bool:
        """Whether no move that keeps the equations changes the answer, so that any gap is the solver's."""
        values = self.rows @ point
        slope = (self.top.gradient(values) - self._value(point) * self.bottom.gradient(values)) @ self.rows
        normals = sparse.vstack(
            [self.region.matrix, Polynomials(self.equations).jacobian(values) @ self.rows]
        ).toarray()
        if not np.isfinite(slope).all():
            return False
        rest = slope - normals.T @ np.linalg.lstsq(normals.T, slope, rcond=1e-9)[0]
        return bool(np.abs(rest).max() <= 1e-7 * np.abs(slope).max())

    def _model(self, sign: int, typical: float) -> ScipModel:
        """Minimise `sign` times the ratio, whose denominator is about `typical`."""
        blocks = np.append(self.region.blocks_of(self.rows), -1)
        terms = np.sort(blocks[self._terms.factors], axis=1)
        curved = set(terms[:, 1:][terms[:, 1:] == terms[:, :-1]].tolist())
        curved.update(block for equation in self.equations for block in blocks[equation.used()].tolist())
        scip = ScipModel(self.region, self.rows, self._terms.used(), curved)
        model, ranks = scip.model, self.ranks if self.equations else None
        equations = [equation.times(1 / np.abs(equation.weights).max()) for equation in self.equations]
        constants = [abs(equation(np.zeros(self.rows.shape[0]))) for equation in equations]
        leeway = _LEEWAY if any(0 < constant < _RARE for constant in constants) else 0.0
        for equation, constant in zip(equations, constants, strict=True):
            expression, band = scip.expression(equation, ranks), leeway if constant else 0.0
            model.addCons((expression <= band) >= -band)
        if self.equations:
            scip.favour_branching()
        answer = model.addVar(lb=self.span[0], ub=self.span[1])
        top, bottom = (scip.expression(part.times(1 / typical), ranks) for part in (self.top, self.bottom))
        model.addCons(sign * (answer * bottom - top) >= 0)
        model.setObjective(sign * answer)
        return scip
