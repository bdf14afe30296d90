"""Fit a mechanism for each column of a graph."""

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
from threadpoolctl import threadpool_limits

from ppl_cf.errors import DataError, ModelError, listing
from ppl_cf.graphs.diagram import read_graph
from ppl_cf.isolation import isolated
from ppl_cf.learning.model import DRAW, LearnedModel, Variable
from ppl_cf.learning.table import Column, frame_with, read_column
from ppl_cf.progress import progress
from ppl_cf.regression.fit import fit_column

MIN_ROWS = 20
MAX_ROWS = 100_000  # more would change little, and would have to fit in memory hundreds of features wide


def learn(graph: str | nx.DiGraph, data: Any, seed: int, progress_bar: bool) -> LearnedModel:
    diagram = read_graph(graph)
    if diagram.hidden:
        raise ModelError(
            f"The graph gives {listing(diagram.ordered(diagram.hidden[0]))} a hidden common cause, so the table does "
            "not determine their mechanisms. Use cf.Study, which gives bounds."
        )
    if DRAW in diagram.parents:
        raise ModelError(f"The name {DRAW!r} is kept for the site that picks a posterior draw. Rename that column.")
    frame = frame_with(data, diagram.parents)
    columns = {name: read_column(frame[name], name) for name in diagram.parents}
    usable = {name: _usable_rows(name, parents, columns) for name, parents in diagram.parents.items()}

    variables, rng = [], np.random.default_rng(seed)
    # The matrices are small, and threads would only wait for each other.
    with isolated(seed), threadpool_limits(1), progress(len(columns), "columns", progress_bar) as bar:
        for name, unsorted in diagram.parents.items():
            column, rows, parents = columns[name], usable[name], diagram.ordered(unsorted)
            if len(rows) > MAX_ROWS:
                rows = rng.choice(rows, MAX_ROWS, replace=False)
            table = np.array([columns[parent].values[rows] for parent in parents]).reshape(len(parents), len(rows)).T
            counts = [len(columns[parent].labels) for parent in parents]
            fit = fit_column(table, column.values[rows], rng, counts, len(column.labels), column.is_ordered)
            variables.append(Variable(name, parents, column.labels, fit.regression, *_range(column.values)))
            bar.update()
    return LearnedModel(tuple(variables))


def _usable_rows(name: str, parents: tuple[str, ...], columns: Mapping[str, Column]) -> np.ndarray:
    """The rows that have the column and all its parents."""
    gaps = {each: np.isnan(columns[each].values) for each in (name, *parents)}
    rows = np.flatnonzero(~np.any(list(gaps.values()), axis=0))
    if len(rows) >= (needed := max(MIN_ROWS, 2 * len(parents))):
        return rows
    worst = max(gaps, key=lambda each: gaps[each].sum())
    remedy = "Give more rows."
    if gaps[worst].any():
        remedy = f"{worst!r} is missing in {gaps[worst].sum():,} rows: fill it in, or leave it out of the graph."
    raise DataError(
        f"Only {len(rows)} rows have {name!r}{' and all its parents' * bool(parents)}, which is too few: its mechanism "
        f"needs {needed}. {remedy}"
    )


def _range(values: np.ndarray) -> tuple[float, float]:
    """Rounded outwards to about a hundredth of the range, so that it gives no row's value away."""
    lowest, highest = float(np.nanmin(values)), float(np.nanmax(values))
    if lowest == highest:
        return lowest, highest
    step = 10 ** np.floor(np.log10((highest - lowest) / 30))
    return min(float(step * np.floor(lowest / step)), lowest), max(float(step * np.ceil(highest / step)), highest)
