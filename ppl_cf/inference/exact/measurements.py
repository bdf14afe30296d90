"""The twin network for a discrete story with continuous measurements.

A site with no list of values has no table, but once the model itself observes it, it is only a weight.
"""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate, merge_rows
from ppl_cf.inference.exact import twin
from ppl_cf.inference.exact.settings import unlisted_noise
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.task import Plan, Task

_MOST_ROWS = 10_000  # each row takes a reading of the model


def plan(task: Task) -> Plan | Error:
    rows = task.question.rows
    if task.request.needs_also or task.structure.opaque or rows > _MOST_ROWS or unlisted_noise(task.problem):
        return NoTables("its measurements cannot be taken as weights")
    first = _plan_row(task, 0)
    if isinstance(first, Error):
        return first

    def run(_: np.ndarray, bar: tqdm) -> Estimate:
        parts, groups = [], np.arange(task.structure.draw_count)
        for at in range(rows):
            row = _plan_row(task, at) if at else first
            if isinstance(row, Error):
                raise row
            parts.append((np.array([at]), row.run(groups, bar)))
        return merge_rows(parts, rows, len(groups))

    return first._replace(run=run)


def _plan_row(task: Task, at: int) -> Plan | Error:
    row = task.question.take(slice(at, at + 1))
    sites, rest, values = task.structure.sites, dict(row.observed), {}
    for variable in row.observed:
        if not variable.world and sites[variable.name].kind == "random" and not sites[variable.name].categories:
            values[variable.name] = rest.pop(variable)[0]
    conditioned = task.structure.observing(values) if values else None
    if conditioned is None:
        return NoTables("it has no whole measurements")
    return twin.plan(Task(conditioned, replace(row, observed=rest), task.request))
