"""Answer a question by the method asked for, or by the cheapest one that can be trusted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

import numpy as np

from ppl_cf.errors import ConvergenceError, Error, ModelError, QueryError, TooLargeError, UndeterminedError, listing
from ppl_cf.inference.asking.rows import distinct_rows, rows_by_pattern
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate, merge_rows
from ppl_cf.inference.evidence import Unsolved, undefined_target
from ppl_cf.inference.exact.twin import is_determined
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.methods import Method, methods_for
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.taped.tape import Untaped
from ppl_cf.inference.task import Plan, Request, Task
from ppl_cf.language.equality import Precision
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant
from ppl_cf.model.structure import Structure
from ppl_cf.progress import progress


class _RowsDiffer(Exception):
    """Sets of rows that the methods which run the model must take one by one."""

    def __init__(self, patterns: list[np.ndarray]) -> None:
        self.patterns = patterns


def estimate(structure: Structure, question: Question, request: Request) -> tuple[Estimate, np.ndarray]:
    """The estimate for each distinct row of evidence, and for each row the number of its distinct row."""
    distinct, row_of = distinct_rows(question)
    result = _match_evidence(Task(structure, distinct, request))

    def in_rows(groups: np.ndarray) -> np.ndarray:
        return groups.reshape(distinct.rows, -1).max(axis=1)[row_of]

    failed = np.zeros(len(result.mean), dtype=bool)
    failed[list(result.failures)] = True
    impossible = (result.per_group.get("log_evidence", np.zeros(1)) == -np.inf) & ~failed
    if impossible.any():
        raise question.impossible(in_rows(impossible), under_some_draws=structure.draw_count > 1)
    if NO_DRAW_FITS in result.failures.values():
        _check_evidence_exactly(Task(structure, question, request))
    if failed.any() and not request.keep_failures:
        where = "" if question.index is None else f" for rows {listing(question.index[in_rows(failed)].tolist())}"
        raise ConvergenceError(
            f"method={result.method!r} gives no reliable answer{where}: {next(iter(result.failures.values()))}. "
            f"{_remedy(structure, request)}"
        )
    if not np.isfinite(result.mean[~failed]).all():
        raise undefined_target(question.target_text)
    return result, row_of


def first_plan(structure: Structure, question: Question, request: Request) -> tuple[Method, Plan]:
    """The method that would be tried first, and its plan. For a table, that of the first row's pattern."""
    try:
        return next(_plans(Task(structure, question, request), methods_for(request.method)))
    except _RowsDiffer as rows:
        return first_plan(structure, question.take(rows.patterns[0]), request)


def methods_worth_trying(structure: Structure, question: Question, request: Request) -> set[str]:
    """Those that "auto" would try for one row, in turn, if each of them failed."""
    names = set()
    for method, plan in _plans(Task(structure, question, replace(request, method="auto")), methods_for("auto")):
        names.add(method.name)
        if plan.is_last_hope:
            break
    return names


def _match_evidence(task: Task) -> Estimate:
    """An exact match beats a near one: only the rows that nothing fits are taken to have been rounded."""
    question, draws, methods = task.question, task.structure.draw_count, methods_for(task.request.method)
    result = _answer(task, methods)
    unmet = result.per_group.get("log_evidence", np.zeros(len(result.mean))) == -np.inf
    unmet[[group for group, why in result.failures.items() if why == NO_DRAW_FITS]] = True
    rows = np.flatnonzero(unmet.reshape(question.rows, draws).any(axis=1))
    if len(rows) and any((column[rows] % 1 > 0).any() for column in question.observed.values()):
        task = Task(task.structure, replace(question.take(rows), precision=Precision.TYPED), task.request)
        result = merge_rows([(np.arange(question.rows), result), (rows, _answer(task, methods))], question.rows, draws)
    return result


def _answer(task: Task, methods: list[Method]) -> Estimate:
    """Start with the quickest way to meet the evidence, and start again wherever a run shows that to be too simple."""
    while True:
        try:
            return _run_in_turn(task, methods)
        except Unsolved as setback:
            task = task.after(setback)
        except UndeterminedError:
            # The tables can show that a site's response is irrelevant where its place in the graph cannot.
            if task.findings.trusts_noise or not is_determined(task):
                raise
            task = replace(task, findings=replace(task.findings, trusts_noise=True))
        except _RowsDiffer as rows:
            return _answer_apart(task, [method for method in methods if method.runs_model], rows.patterns)


def _answer_apart(task: Task, methods: list[Method], patterns: list[np.ndarray]) -> Estimate:
    parts = []
    for at, rows in enumerate(patterns):
        request = replace(task.request, seed=task.request.seed + at)
        part = Task(task.structure, task.question.take(rows), request, task.findings.for_rows(rows))
        parts.append((rows, _answer(part, methods)))
    return merge_rows(parts, task.question.rows, task.structure.draw_count)


def _run_in_turn(task: Task, methods: list[Method]) -> Estimate:
    """Each method takes the groups whose estimates have not yet passed their diagnostics."""
    groups = np.arange(task.question.rows * task.structure.draw_count)
    result = None
    for method, plan in _plans(task, methods):
        if not (len(groups) or method.is_exact):
            raise QueryError("The table in given= has no rows, so there is nothing to sample. Give at least one.")
        try:
            with progress(None, method.name, task.request.progress_bar) as bar:
                latest = plan.run(groups, bar)
        except (TooLargeError, Untaped) as error:  # some obstacles show only on the way
            if task.request.method == "auto" and (method.is_exact or isinstance(error, Untaped)):
                continue
            raise
        result = latest if result is None else result.redone(groups, latest)
        groups = np.array(list(result.failures), dtype=int)
        if not len(groups) or plan.is_last_hope:
            break
    assert result is not None
    return result


def _plans(task: Task, methods: list[Method]) -> Iterator[tuple[Method, Plan]]:
    """The plans of the methods that apply. If none does, raises the first reason that concerns the user."""
    refusals: list[Error] = []
    for method in methods:
        if method.runs_model:
            _check_rows_are_alike(task)
        plan = import_module(f"ppl_cf.inference.{method.module}").plan(task)
        if isinstance(plan, Error):
            refusals.append(plan)
        else:
            yield method, plan
    if len(refusals) == len(methods):
        raise next(refusal for refusal in refusals if not isinstance(refusal, NoTables))


def _check_rows_are_alike(task: Task) -> None:
    """Rows go together if they observe the same sites, and the same of those have to be solved."""
    if task.question.rows > 1:
        patterns = rows_by_pattern(task.question.observed.values(), task.question.rows)
        if len(patterns) == 1:
            patterns = rows_by_pattern(task.problem.solving.targets.values(), task.question.rows)
        if len(patterns) == 1:
            patterns = _by_point_mass(task.problem)
        if len(patterns) > 1:
            raise _RowsDiffer(patterns)


def _by_point_mass(problem: Problem) -> list[np.ndarray]:
    """A value at a point mass leaves noise to be sampled, while the other rows may be exact."""
    at_mass = np.zeros(problem.question.rows, dtype=bool)
    for name in problem.shared_noise & problem.evidence.keys():
        if masses := problem.sites[name].point_masses:
            at_mass |= np.isin(problem.evidence[name], masses).reshape(len(at_mass), -1).any(axis=1)
    return [np.flatnonzero(rows) for rows in (at_mass, ~at_mass) if rows.any()]


def _check_evidence_exactly(task: Task) -> None:
    """Where no draw fits, an exact method may still show that the evidence is impossible and not just rare."""
    # A target that needs no noise leaves only the evidence to be weighed.
    evidence_only = replace(task.question, target=Constant(0.0))
    with suppress(ModelError, TooLargeError):
        estimate(task.structure, evidence_only, Request(task.request.noise, "twin", None, 0))


def _remedy(structure: Structure, request: Request) -> str:
    remedy = (
        "Try a larger num_samples, or looser evidence."
        if request.method in ("auto", "mcmc")
        else "Use method='auto', or a larger num_samples."
    )
    if not structure.draws and any(site.observed for site in structure.sites.values()):
        remedy += " Or fit the model's parameters yourself, and pass posterior_samples."
    return remedy
