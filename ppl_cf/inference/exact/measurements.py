"""The twin network for a discrete story with continuous measurements.

A site with no list of values has no table, but once the model itself observes it, it is only a weight.
"""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate, merge_rows
from ppl_cf.inference.exact import measured_target, twin
from ppl_cf.inference.exact.settings import log2_settings, unlisted_noise
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.task import Plan, Task
from ppl_cf.language.terms import variables

_LONG = 20  # bits of noise: a shorter story is sampled quickly and well
_MOST_ROWS = 10_000  # each row takes a reading of the model


def plan(task: Task) -> Plan | Error:
    rows = task.question.rows
    if task.request.needs_also or task.structure.opaque or rows > _MOST_ROWS or not _is_discrete(task):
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


def _is_discrete(task: Task) -> bool:
    """Whether all the open noise is listed, or else the story is long and the rest belongs to the target."""
    unlisted = set(unlisted_noise(task.problem))
    asked = {variable.name for variable in variables(task.question.target)}
    is_open_leaf = unlisted - asked <= {name for name, below in task.structure.children().items() if not below}
    return not unlisted or (is_open_leaf and log2_settings(task.problem) > _LONG)


def _plan_row(task: Task, at: int) -> Plan | Error:
    row = task.question.take(slice(at, at + 1))
    sites, rest, values = task.structure.sites, dict(row.observed), {}
    for variable in row.observed:
        if not variable.world and sites[variable.name].kind == "random" and not sites[variable.name].categories:
            values[variable.name] = rest.pop(variable)[0]
    conditioned = task.structure.observing(values) if values else task.structure
    if conditioned is None:
        return NoTables("it has no whole measurements")
    is_measured = any(measured_target.is_measurement(conditioned, variable.name) for variable in variables(row.target))
    return (measured_target if is_measured else twin).plan(Task(conditioned, replace(row, observed=rest), task.request))
