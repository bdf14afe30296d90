"""Bounds on a ratio of polynomials by spatial branch and bound, with SCIP."""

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
        model.setParams(
            {"limits/time": min(time_limit / 2, 1e9), "limits/absgap": _GAP, "numerics/feastol": 1e-8}
        )
        model.optimize()

        point, proven = centre.copy(), sign * model.getDualbound()
        if model.getNSols():
            best = model.getBestSol()
            point[list(coordinates)] = [max(best[variable], 0.0) for variable in coordinates.values()]
        if model.getStatus() == "infeasible" or not span[0] <= proven <= span[1]:
            proven = limit
        values = rows @ point
        if bottom(values) <= 1e-6 * typical:  # 0 / 0 reaches any value, and shows nothing
            point, values = centre, rows @ centre
        reached = top(values) / bottom(values)
        closed &= abs(reached - proven) <= 5 * _GAP * max(1.0, span[1] - span[0])
        bounds.append(sign * min(sign * proven, sign * reached))
        points.append(point)
    return bounds, points, closed


def _model(
    rows: sparse.csr_array, used: np.ndarray, region: Region
) -> tuple[Any, dict[int, Any], dict[int, Any]]:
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
    coordinates = {at: model.addVar(lb=0) for at in np.flatnonzero(needed[count:]).tolist()}
    factors = {at: model.addVar(lb=0, ub=1) for at in used.tolist()}

    def row_of(matrix: sparse.csr_array, at: int) -> Any:
        entries = slice(matrix.indptr[at], matrix.indptr[at + 1])
        pairs = zip(matrix.data[entries].tolist(), matrix.indices[entries].tolist(), strict=True)
        return quicksum(weight * coordinates[column] for weight, column in pairs)

    for at in np.flatnonzero(needed[:count]).tolist():
        model.addCons(row_of(region.matrix, at) == region.totals[at])
    for at, factor in factors.items():
        model.addCons(row_of(rows, at) == factor)
    return model, coordinates, factors


def _expression(polynomial: Polynomial, factors: dict[int, Any], scale: float) -> Any:
    from pyscipopt import quickprod, quicksum

    terms = zip(polynomial.weights.tolist(), polynomial.factors.tolist(), strict=True)
    return quicksum(scale * weight * quickprod(factors[at] for at in row if at >= 0) for weight, row in terms)
