"""The twin network for an action that differs by row: one network for each distinct action."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.data.rows import number_rows
from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate, merge_rows
from ppl_cf.inference.exact import twin
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.task import Plan, Task
from ppl_cf.language.terms import Constant, Term, Variable, rewritten

_MOST_ACTIONS = 256  # each takes some milliseconds to compile


def plan(task: Task) -> Plan | Error:
    question, draws = task.question, task.structure.draw_count
    if not question.by_row or not question.rows:
        return NoTables("its action is the same in every row")
    action_of = number_rows(question.by_row.values(), question.rows)
    if action_of.max() >= _MOST_ACTIONS:
        return NoTables("its rows have too many different actions")
    plans = []
    for action in range(action_of.max() + 1):
        rows = np.flatnonzero(action_of == action)
        found = twin.plan(_with_fixed_action(task, rows))
        if isinstance(found, Error):
            return found
        plans.append((rows, found))

    def run(_: np.ndarray, bar: tqdm) -> Estimate:
        parts = [(rows, found.run(np.arange(len(rows) * draws), bar)) for rows, found in plans]
        return merge_rows(parts, question.rows, draws)

    return plans[0][1]._replace(run=run)


def _with_fixed_action(task: Task, rows: np.ndarray) -> Task:
    """The task for some rows that share an action."""
    question = task.question.take(rows)
    values = {name: Constant(float(column[0])) for name, column in question.by_row.items()}

    def fixed(term: Term) -> Term | None:
        if isinstance(term, Variable):
            return replace(term, world=tuple((name, values.get(name, value)) for name, value in term.world))
        return None

    return replace(task, question=replace(question, target=rewritten(question.target, fixed), by_row={}))
