"""Bounds on a ratio of polynomials by spatial branch and bound, with SCIP."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ppl_cf.errors import Error, TooLargeError
from ppl_cf.study.linear import Region
from ppl_cf.study.polynomial import Polynomial

MAX_TERMS = 50_000
_GAP = 2e-7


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

    bounds, points, closed = [], [], True
    for sign, limit in zip((1, -1), span, strict=True):
        model, coordinates, factors = _model(rows, used, region)
        answer = model.addVar(lb=span[0], ub=span[1])
        numerator, denominator = (_expression(part, factors, 1 / typical) for part in (top, bottom))
        model.addCons(sign * (answer * denominator - numerator) >= 0)
        model.setObjective(sign * answer)
        seconds = min(time_limit / 2, 1e9)
        model.setParams({"limits/time": seconds, "limits/absgap": _GAP, "numerics/feastol": 1e-7})
        point, proven = centre.copy(), limit
        # SCIP raises a bare Exception on numerical trouble. The limit that holds whatever the data then stands.
        with suppress(Exception):
            model.optimize()
            if model.getStatus() != "infeasible":
                proven = float(np.clip(sign * model.getDualbound(), *span))
            if model.getNSols():
                best = model.getBestSol()
                point[list(coordinates)] = [max(best[term], 0.0) for term in coordinates.values()]
        values = rows @ point
        if bottom(values) <= 1e-6 * typical:  # 0 / 0 reaches any value, and shows nothing
            point, values = centre, rows @ centre
        reached = top(values) / bottom(values)
        closed &= abs(reached - proven) <= 5 * _GAP * max(1.0, span[1] - span[0])
        bounds.append(sign * min(sign * proven, sign * reached))
        points.append(point)
    return bounds, points, closed


def _model(rows: sparse.csr_array, used: np.ndarray, region: Region) -> tuple[Any, dict[int, Any], dict[int, Any]]:
    """A SCIP model of the part of the region that the used responses are tied to."""
    try:
        from pyscipopt import Model, quicksum
    except ImportError:
        raise MissingSolverError(
            "These bounds multiply the unknown responses of several variables, which takes a global solver "
            "(the `solver` extra). Install it with: pip install pyscipopt"
        ) from None

    count = region.matrix.shape[0]
    links = sparse.block_array([[None, region.matrix], [region.matrix.T, None]])
    _, blocks = connected_components(links, directed=False)
    needed = np.isin(blocks, blocks[count + rows[used].indices])
    model = Model()
    model.hideOutput()
    # SCIP's tolerances are absolute, so each variable is a share of the most that it could be.
    ceilings = region.ceilings()
    coordinates = {at: model.addVar(lb=0, ub=1) for at in np.flatnonzero(needed[count:]).tolist()}
    sizes = np.clip(rows @ ceilings, 1e-300, 1)
    rows, matrix = (rows * ceilings / sizes[:, None]).tocsr(), (region.matrix * ceilings).tocsr()
    scales = np.maximum(abs(matrix).max(axis=1).toarray().ravel(), 1e-300)
    shares = {at: model.addVar(lb=0, ub=1) for at in used.tolist()}

    def row_of(matrix: sparse.csr_array, at: int) -> Any:
        entries = slice(matrix.indptr[at], matrix.indptr[at + 1])
        pairs = zip(matrix.data[entries].tolist(), matrix.indices[entries].tolist(), strict=True)
        return quicksum(weight * coordinates[column] for weight, column in pairs)

    for at in np.flatnonzero(needed[:count]).tolist():
        model.addCons(row_of(matrix, at) * (1 / scales[at]) == region.totals[at] / scales[at])
    for at, share in shares.items():
        model.addCons(row_of(rows, at) == share)
    factors = {at: sizes[at] * share for at, share in shares.items()}
    return model, {at: ceilings[at] * share for at, share in coordinates.items()}, factors


def _expression(polynomial: Polynomial, factors: dict[int, Any], scale: float) -> Any:
    from pyscipopt import quickprod, quicksum

    terms = zip(polynomial.weights.tolist(), polynomial.factors.tolist(), strict=True)
    return quicksum(scale * weight * quickprod(factors[at] for at in row if at >= 0) for weight, row in terms)
