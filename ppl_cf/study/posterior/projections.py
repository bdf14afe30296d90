"""A prior for confounded variables with many response functions, whose posterior needs no chains.

The prior is put on what the data show: the Dirichlet's own margin in each stratum, kept to the tables that the model
can produce. Given those tables, the functions' weights are a random guess, scaled until it agrees with them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl_cf.bounds.responses import Response, names_in
from ppl_cf.errors import ConvergenceError
from ppl_cf.graphs.diagram import Diagram
from ppl_cf.study.posterior.hamiltonian import normalised

# The guess is a Dirichlet of this total weight. Scaling evens it out, so it starts lumpier than the usual prior.
_GUESS_ROWS = 8
_EVEN_SHARE = 0.01  # of the guess, so that no function has to grow from nothing
_SWEEPS = 300  # tables that are not met by then lie outside the model, or on its very edge
_CLOSE = 0.01  # standard errors
_BATCH, _LEAST_KEPT = 200, 0.2


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition of the functions, and the shapes of the Dirichlet posterior of its parts."""

    parts: np.ndarray
    shapes: np.ndarray


def strata_of(
    diagram: Diagram, responses: Sequence[Response], rows: np.ndarray, counts: np.ndarray, concentration: float
) -> list[Partition]:
    """Group responses by the values that other districts gave to their parents. Empty if the draws would be few."""
    groups = defaultdict(list)
    for at, response in enumerate(responses):
        names = names_in(response)
        settings = {pair for cell, _ in response for pair in zip(diagram.parents[cell.name], cell.context, strict=True)}
        groups[names, frozenset(pair for pair in settings if pair[0] not in names)].append(at)
    strata = []
    for members in groups.values():
        parts = np.vstack([rows[members], 1 - rows[members].sum(axis=0)])
        shapes = np.append(counts[members], 0) + concentration * parts.sum(axis=1)
        strata.append(Partition(parts[shapes > 0], shapes[shapes > 0]))
    return strata if strata and len(_batch(strata, np.random.default_rng(0))) >= _LEAST_KEPT * _BATCH else []


def projected_draws(strata: Sequence[Partition], count: int, generator: np.random.Generator) -> np.ndarray:
    """Weights by draw and function."""
    kept = []
    for _ in range(10 + int(4 * count / (_LEAST_KEPT * _BATCH))):
        kept.append(_batch(strata, generator))
        if sum(map(len, kept)) >= count:
            return normalised(np.concatenate(kept)[:count])
    raise ConvergenceError("Too few draws fit the model. Pass concentration=, which uses chains instead.")


def _batch(strata: Sequence[Partition], generator: np.random.Generator) -> np.ndarray:
    """Draw tables, and return weights for those that iterative proportional fitting can meet."""
    size = strata[0].parts.shape[1]
    tables = [normalised(generator.standard_gamma(part.shapes, (_BATCH, len(part.shapes)))) for part in strata]
    weights = generator.standard_gamma(_GUESS_ROWS / size, (_BATCH, size)) + _EVEN_SHARE * _GUESS_ROWS / size
    done, pending = np.full(weights.shape, np.nan), np.arange(_BATCH)
    for _ in range(_SWEEPS):
        met = np.ones(len(pending), dtype=bool)
        for stratum, table in zip(strata, tables, strict=True):
            wanted, found = table[pending], weights @ stratum.parts.T + 1e-300
            rows = stratum.shapes.sum()
            met &= (np.abs(found - wanted) * rows <= _CLOSE * np.sqrt(wanted * rows + 1)).all(axis=1)
            weights *= (wanted / found) @ stratum.parts
        if met.any():
            done[pending[met]] = weights[met]
            pending, weights = pending[~met], weights[~met]
        if not len(pending):
            break
    return np.delete(done, pending, axis=0)
