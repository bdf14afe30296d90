"""Split the weight of an observed vector into one table for each element, as for a plate of emissions.

Tracing shows which sites the vector reads, but not which element reads which. That is found by changing one parent at a
time, and then checked on fresh settings of all the parents.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ppl_cf.model.mechanism import Mechanism, mechanism_of
from ppl_cf.model.program import Arrays, Tensors, run_as_batch
from ppl_cf.model.reader import Reader, Site
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.tabulation.colouring import design

_BACKGROUNDS = 8  # settings of the other parents, against which each one is changed
_CHECKS = 512
_MOST_RUNS = 2**16


def at_parents(reader: Reader, site: Site, held: Arrays, use: Callable[[Mechanism, Any], torch.Tensor]) -> np.ndarray:
    """Something of a site's mechanism, for each row of values of its parents. `use` also gets `held[site.name]`."""

    def unit(values: Tensors) -> Tensors:
        found = {}

        def hold(statement: Statement) -> torch.Tensor:
            visited = reader.sites[statement.name]
            if visited is site:
                found[""] = use(mechanism_of(site, statement), values.get(site.name))
            elif visited.name in values:
                return values[visited.name].to(visited.example.dtype, copy=True)
            return visited.example.clone()

        with Intercept(hold):
            reader.program()
        return found

    return run_as_batch(unit, held, len(next(iter(held.values()))), chunk=2**12)[""]


def element_tables(
    reader: Reader, site: Site, values: Mapping[str, np.ndarray]
) -> list[tuple[tuple[str, ...], np.ndarray]] | None:
    """For each element of the site's batch, its parents and its log density. None if they do not add up."""
    names, rng = list(values), np.random.default_rng(0)
    sizes = np.array([len(values[name]) for name in names])

    def log_probs(places: np.ndarray) -> np.ndarray:
        held = {name: values[name][places[:, at]] for at, name in enumerate(names)}
        return at_parents(reader, site, held, lambda mechanism, _: mechanism.log_prob()).reshape(len(places), -1)

    reads = parents_by_element(log_probs, sizes)
    families = [[names[at] for at in np.flatnonzero(column)] for column in reads.T]
    plan = design(families, dict(zip(names, sizes.tolist(), strict=True)))
    if plan.runs > _MOST_RUNS:
        return None
    digits = plan.digits()
    places = [digits[plan.colours[name]] if name in plan.colours else np.zeros(plan.runs, int) for name in names]
    results = log_probs(np.stack(places, axis=1) % sizes)
    tables = [plan.table(results[:, at], family, sizes[reads[:, at]]) for at, family in enumerate(families)]

    fresh = _settings(sizes, _CHECKS, rng)
    expected = [np.broadcast_to(table[tuple(fresh[:, reads[:, at]].T)], _CHECKS) for at, table in enumerate(tables)]
    if not np.allclose(log_probs(fresh), np.stack(expected, axis=1), rtol=1e-12, atol=0):
        return None
    return list(zip(map(tuple, families), tables, strict=True))


def parents_by_element(outputs: Callable[[np.ndarray], np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """By parent and element: whether changing that parent was seen to change that output."""
    changes = [(at, step) for at, size in enumerate(sizes.tolist()) for step in range(1, size)]
    places = np.repeat(_settings(sizes, _BACKGROUNDS, np.random.default_rng(1))[None], len(changes) + 1, axis=0)
    for row, (at, step) in enumerate(changes, start=1):
        places[row, :, at] = (places[row, :, at] + step) % sizes[at]
    found = outputs(places.reshape(-1, len(sizes))).reshape(len(places), _BACKGROUNDS, -1)
    reads = np.zeros((len(sizes), math.prod(found.shape[2:])), dtype=bool)
    np.logical_or.at(reads, [at for at, _ in changes], (found[1:] != found[0]).any(axis=1))
    return reads


def _settings(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random positions among each parent's values. Some rows favour one value, as a rule about all of them would."""
    is_alike = rng.random((count, len(sizes))) < rng.uniform(-1, 1.3, (count, 1))
    return (
        np.where(is_alike, rng.integers(sizes.max(), size=(count, 1)), rng.integers(sizes, size=(count, len(sizes))))
        % sizes
    )
