"""Answer a question by the method asked for, or by the cheapest one that can be trusted."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ppl_cf.errors import ConvergenceError, ModelError, TooLargeError, UndeterminedError, listing
from ppl_cf.inference.estimate import Estimate, merge
from ppl_cf.inference.evidence import Unsolved, undefined_target
from ppl_cf.inference.exact.enumeration import check_enumerable, enumerate_exactly
from ppl_cf.inference.exact.twin import compiled, with_measurements_observed
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.hidden_noise import Noise
from ppl_cf.inference.preparation import prepare
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.rows import distinct_rows, rows_by_pattern
from ppl_cf.inference.sampling.escalation import sample
from ppl_cf.inference.sampling.importance import NO_DRAW_FITS
from ppl_cf.inference.solving.equations import Lessons
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Variable
from ppl_cf.model.structure import Structure
from ppl_cf.progress import progress

EXACT = ("twin", "enumerate")
METHODS = ("auto", *EXACT, "importance", "svi", "mcmc")
_MOST_READINGS = 10_000  # each row of measurements takes a reading of the model


@dataclass(frozen=True)
class Request:
    """How to answer."""

    noise: Noise
    method: str
    num_samples: int | None
    seed: int
    progress_bar: bool = False
    also: tuple[Variable, ...] = ()  # wanted in the draws beside the target
    keep_failures: bool = False  # return an estimate that failed its diagnostics, to be shown as such
    avoid_twin: bool = False


def estimate(structure: Structure, question: Question, request: Request) -> tuple[Estimate, np.ndarray]:
    """The estimate for each distinct row of evidence, and for each row the number of its distinct row."""
    distinct, row_of = distinct_rows(question)
    result = _by_twin(structure, distinct, request) or _by_running(structure, distinct, request, Lessons())

    def in_rows(groups: np.ndarray) -> np.ndarray:
        return groups.reshape(distinct.rows, -1).max(axis=1)[row_of]

    failed = np.zeros(len(result.mean), dtype=bool)
    failed[list(result.failures)] = True
    impossible = (result.per_group.get("log_evidence", np.zeros(1)) == -np.inf) & ~failed
    if impossible.any():
        raise question.impossible(in_rows(impossible), under_some_draws=structure.draw_count > 1)
    if failed.any() and not request.keep_failures:
        where = "" if question.index is None else f" for rows {listing(question.index[in_rows(failed)].tolist())}"
        remedy = (
            "Try a larger num_samples, or looser evidence."
            if request.method in ("auto", "mcmc")
            else "Use method='auto', or a larger num_samples."
        )
        if not structure.draws and any(site.observed for site in structure.sites.values()):
            remedy += " Or fit the model's parameters yourself, and pass posterior_samples."
        raise ConvergenceError(
            f"method={result.method!r} gives no reliable answer{where}: {next(iter(result.failures.values()))}. "
            f"{remedy}"
        )
    if not np.isfinite(result.mean[~failed]).all():
        raise undefined_target(question.target_text)
    return result, row_of


def _by_conditioned_twin(structure: Structure, question: Question, request: Request) -> Estimate | None:
    if request.method not in ("auto", "twin") or request.avoid_twin or question.rows > _MOST_READINGS:
        return None
    parts = []
    for at in range(question.rows):
        conditioned = with_measurements_observed(structure, question.take(slice(at, at + 1)))
        part = conditioned and _by_twin(*conditioned, request)
        if part is None:
            return None
        parts.append((np.array([at]), part))
    return _merge_rows(parts, question.rows, structure.draw_count)


def _merge_rows(parts: list[tuple[np.ndarray, Estimate]], rows: int, draws: int) -> Estimate:
    """Put estimates for sets of rows together. Each row has a group for each posterior draw."""
    return merge([((own[:, None] * draws + np.arange(draws)).ravel(), part) for own, part in parts], rows * draws)


def _by_twin(structure: Structure, question: Question, request: Request) -> Estimate | None:
    if request.method not in ("auto", "twin") or request.avoid_twin:
        return None
    try:
        twin = compiled(structure, question, request.noise, patient=False)
    except NoTables:
        return None
    except TooLargeError:
        if request.method == "twin":
            raise
        return None
    with progress(question.rows * structure.draw_count, "rows", request.progress_bar) as bar:
        return twin.run(question, bar)


def _by_running(structure: Structure, question: Question, request: Request, lessons: Lessons) -> Estimate:
    """Start with the quickest way to meet continuous evidence, and start again wherever that proves too simple."""
    # Rows go together if they observe the same sites, and the same of those have to be solved.
    patterns = rows_by_pattern(question.observed.values(), question.rows)
    while len(patterns) == 1:
        try:
            problem = prepare(Problem(structure, question, request.noise), lessons)
            if len(patterns := rows_by_pattern(problem.targets.values(), question.rows)) == 1:
                return _attempt(problem, request, lessons)
        except Unsolved as setback:
            lessons.learn(setback)
    parts = []
    for at, rows in enumerate(patterns):
        reseeded = replace(request, seed=request.seed + at)
        parts.append((rows, _by_running(structure, question.take(rows), reseeded, lessons.for_rows(rows))))
    return _merge_rows(parts, question.rows, structure.draw_count)


def _attempt(problem: Problem, request: Request, lessons: Lessons) -> Estimate:
    structure, question = problem.structure, problem.question
    exact = request.method in ("auto", *EXACT)
    try:
        if exact:
            check_enumerable(problem, patience=1 / 8 if request.method == "auto" else 1)
    except (ModelError, TooLargeError) as error:
        if isinstance(error, TooLargeError) and (result := _by_conditioned_twin(structure, question, request)):
            return result
        if request.method in EXACT:
            raise
        exact = False
    if request.also and (request.avoid_twin or not exact) and problem.parts == 1:
        problem = prepare(Problem(structure, question, request.noise, request.also), lessons)
        exact = exact and _is_enumerable(problem)

    while True:
        try:
            with progress(None, "enumerating" if exact else "sampling", request.progress_bar) as bar:
                result = (
                    enumerate_exactly(problem, bar)
                    if exact
                    else sample(problem, request.method, request.num_samples, request.seed, bar)
                )
            break
        except UndeterminedError as error:
            # The tables can show that a site's response is irrelevant where its place in the graph cannot.
            if not _twin_can_answer(structure, question, request):
                raise error from None
            problem.trusts_noise = True
        except TooLargeError:
            if not (exact and request.method == "auto"):
                raise
            exact = False
    if NO_DRAW_FITS in result.failures.values():
        _check_evidence_exactly(problem, request)
    return replace(result, assumptions=problem.assumptions())


def _is_enumerable(problem: Problem) -> bool:
    try:
        check_enumerable(problem, patience=1 / 64)
    except (ModelError, TooLargeError):
        return False
    return True


def _twin_can_answer(structure: Structure, question: Question, request: Request) -> bool:
    try:
        with progress(None, "", enabled=False) as bar:
            compiled(structure, question, request.noise, patient=True).run(question, bar)
    except (NoTables, TooLargeError):
        return False
    return True


def _check_evidence_exactly(problem: Problem, request: Request) -> None:
    """Where no draw fits, an exact method may still show that the evidence is impossible and not just rare."""
    # A target that needs no noise leaves only the evidence to be weighed.
    evidence_only = replace(problem.question, target=Constant(0.0))
    with suppress(ModelError, TooLargeError):
        estimate(problem.structure, evidence_only, replace(request, method="twin", also=(), avoid_twin=False))
