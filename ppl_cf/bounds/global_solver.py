"""Bounds on a ratio of polynomials by spatial branch and bound, with SCIP."""

import time
from collections.abc import Sequence
from operator import mul
from typing import Any

import numpy as np
from scipy import sparse

from ppl_cf.bounds.linear import Region
from ppl_cf.bounds.polynomial import Polynomial
from ppl_cf.errors import Error, TooLargeError

MAX_TERMS = 50_000
_GAP = 2e-7
_MAX_CORNER_COLUMNS = 12
_MAX_CORNERS = 100
# SCIP's dual bound is proven if it finished or met a limit. It catches Ctrl-C itself, and reports it as a status.
_PROVEN = ("optimal", "gaplimit", "timelimit", "memlimit")
_INTERRUPTED = ("userinterrupt", "terminate")


class MissingSolverError(Error, ImportError):
    """The query needs the `solver` extra."""


def solve_globally(
    top: Polynomial,
    bottom: Polynomial,
    rows: sparse.csr_array,
    region: Region,
    span: tuple[float, float],
    time_limit: float,
) -> tuple[list[float], list[np.ndarray], bool] | None:
    """Proven bounds, the best points found and whether they meet; None if the denominator is always zero."""
    if len(top.weights) + len(bottom.weights) > MAX_TERMS:
        raise TooLargeError(
            f"The query is a polynomial of more than {MAX_TERMS:,} terms in unknown responses. Merge "
            "values, or use fewer worlds."
        )
    used = np.union1d(top.used(), bottom.used())
    centre = region.centre(rows[used])
    typical = bottom(rows @ centre)  # the solver's tolerances are absolute, so this sets the scale
    if typical <= 0:
        return None

    bounds: list[float] = []
    points, closed, deadline = [], True, time.monotonic() + min(time_limit, 1e9)
    for sign, limit in zip((1, -1), span, strict=True):
        point, proven = centre.copy(), limit
        for tolerance in (1e-7, 1e-6):
            model, coordinates, factors = _model(rows, region, (top, bottom))
            answer = model.addVar(lb=span[0], ub=span[1])
            numerator, denominator = (_expression(part, factors, 1 / typical) for part in (top, bottom))
            model.addCons(sign * (answer * denominator - numerator) >= 0)
            model.setObjective(sign * answer)
            seconds = max(deadline - time.monotonic(), 0) / (2 - len(bounds))
            model.setParams({"limits/time": seconds, "limits/absgap": _GAP, "numerics/feastol": tolerance})
            if _solved(model):
                proven = float(np.clip(sign * model.getDualbound(), *span))
                if model.getNSols():
                    best = model.getBestSol()
                    point[list(coordinates)] = [max(best[term], 0.0) for term in coordinates.values()]
                break
        values = rows @ point
        if bottom(values) <= 1e-6 * typical:  # 0 / 0 reaches any value, and shows nothing
            point, values = centre, rows @ centre
        reached = top(values) / bottom(values)
        closed &= abs(reached - proven) <= 5 * _GAP * max(1.0, span[1] - span[0])
        bounds.append(sign * min(sign * proven, sign * reached))
        points.append(point)
    return bounds, points, closed


def _model(
    rows: sparse.csr_array, region: Region, polynomials: Sequence[Polynomial]
) -> tuple[Any, dict[int, Any], dict[int, Any]]:
    """A SCIP model of the blocks of the region that the polynomials read, with its coordinates and responses."""
    try:
        from pyscipopt import Model, quicksum
    except ImportError:
        raise MissingSolverError(
            "These bounds multiply the unknown responses of several variables, which takes a global solver "
            "(the `solver` extra). Install it with: pip install pyscipopt"
        ) from None

    def dot(matrix: sparse.csr_array, at: int) -> Any:
        entries = slice(matrix.indptr[at], matrix.indptr[at + 1])
        pairs = zip(matrix.data[entries].tolist(), matrix.indices[entries].tolist(), strict=True)
        return quicksum(weight * shares[column] for weight, column in pairs)

    used = np.union1d(*(part.used() for part in polynomials))
    row_blocks, column_blocks = region.blocks()
    block_of = np.full(rows.shape[0] + 1, -1)
    block_of[used] = column_blocks[rows.indices[rows.indptr[used]]]
    terms = [np.sort(block_of[part.factors], axis=1) for part in polynomials]
    squared = {block for term in terms for block in term[:, 1:][term[:, 1:] == term[:, :-1]].tolist()}

    # SCIP's tolerances are absolute, so each variable is a share of the most that it could be.
    model, ceilings = Model(), region.ceilings()
    model.hideOutput()
    matrix = (region.matrix * ceilings).tocsr()
    scales = np.maximum(abs(matrix).max(axis=1).toarray().ravel(), 1e-300)
    shares: dict[int, Any] = {}
    for block in np.unique(block_of[used]).tolist():
        own, columns = np.flatnonzero(row_blocks == block), np.flatnonzero(column_blocks == block)
        shares |= {at: model.addVar(lb=0, ub=1) for at in columns.tolist()}
        corners: np.ndarray | list = (
            [] if block in squared or len(columns) > _MAX_CORNER_COLUMNS else region.corners(own, columns)
        )
        if 0 < len(corners) <= _MAX_CORNERS:
            # The answer is monotone along any line in one block, so only the block's corners need be tried.
            choices = [model.addVar(vtype="B") for _ in corners]
            model.addCons(quicksum(choices) == 1)
            for at, values in zip(columns.tolist(), np.clip(corners / ceilings[columns], 0, 1).T, strict=True):
                model.addCons(shares[at] == quicksum(map(mul, values.tolist(), choices)))
        else:
            for at in own.tolist():
                model.addCons(dot(matrix, at) * (1 / scales[at]) == region.totals[at] / scales[at])

    sizes, factors = np.clip(rows @ ceilings, 1e-300, 1), {}
    rows = (rows * ceilings / sizes[:, None]).tocsr()
    for at in used.tolist():
        share = model.addVar(lb=0, ub=1)
        model.addCons(dot(rows, at) == share)
        factors[at] = sizes[at] * share
    return model, {at: ceilings[at] * share for at, share in shares.items()}, factors


def _solved(model: Any) -> bool:
    """False if rounding got in the way. The region has points, so any report of none is such a case."""
    try:
        model.optimize()
    except Exception:  # SCIP's errors have no class of their own
        return False
    if model.getStatus() in _INTERRUPTED:
        raise KeyboardInterrupt
    return model.getStatus() in _PROVEN


def _expression(polynomial: Polynomial, factors: dict[int, Any], scale: float) -> Any:
    from pyscipopt import quickprod, quicksum

    terms = zip(polynomial.weights.tolist(), polynomial.factors.tolist(), strict=True)
    return quicksum(scale * weight * quickprod(factors[at] for at in row if at >= 0) for weight, row in terms)
