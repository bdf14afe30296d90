"""Fit a mechanism for each column of a graph."""

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ppl_cf.errors import DataError, ModelError, listing
from ppl_cf.graphs.diagram import read_graph
from ppl_cf.isolation import isolated
from ppl_cf.learning.check import Check
from ppl_cf.learning.model import DRAW, LearnedColumn, LearnedModel
from ppl_cf.learning.scoring import Scorer
from ppl_cf.learning.table import as_matrix, complete_rows, frame_with, read_column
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
    table = {name: column.values for name, column in columns.items()}
    parents_of = {name: diagram.ordered(parents) for name, parents in diagram.parents.items()}
    usable = {name: _usable_rows(name, parents, table) for name, parents in parents_of.items()}

    variables, scores, rng = [], [], np.random.default_rng(seed)
    scorer = Scorer(table, parents_of, {name for name, column in columns.items() if column.labels})
    # The matrices are small, and threads would only wait for each other.
    with isolated(seed), threadpool_limits(1), progress(len(columns), "columns", progress_bar) as bar:
        for name, parents in parents_of.items():
            column, rows = columns[name], usable[name]
            if len(rows) > MAX_ROWS:
                rows = rng.choice(rows, MAX_ROWS, replace=False)
            matrix, counts = as_matrix(table, parents, rows).numpy(), [len(columns[each].labels) for each in parents]
            fit = fit_column(matrix, column.values[rows], rng, counts, len(column.labels), column.is_ordered)
            variables.append(LearnedColumn(name, parents, column.labels, fit.regression, *_range(column.values)))
            scores.append(scorer.score(variables[-1], rows, list(torch.from_numpy(fit.held_out))))
            bar.update()
    return LearnedModel(tuple(variables), Check(tuple(scores)), tuple(name for name in frame if name not in table))


def _usable_rows(name: str, parents: tuple[str, ...], table: Mapping[str, np.ndarray]) -> np.ndarray:
    rows = complete_rows(table, (name, *parents))
    if len(rows) >= (needed := max(MIN_ROWS, 2 * len(parents))):
        return rows
    gaps, worst = max((np.isnan(table[each]).sum(), each) for each in (name, *parents))
    remedy = (
        f"{worst!r} is missing in {gaps:,} rows: fill it in, or leave it out of the graph." if gaps else "Give more."
    )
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
