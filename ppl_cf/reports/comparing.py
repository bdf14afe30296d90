"""Run one question by several methods."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ppl_cf.errors import ConvergenceError, ModelError, QueryError, TooLargeError
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.language.terms import variables
from ppl_cf.progress import progress
from ppl_cf.results.comparison import Comparison, Trial
from ppl_cf.session import Session


def compare(
    session: Session, question: Question, requests: Sequence[Request], only_those_that_apply: bool, progress_bar: bool
) -> Comparison:
    """Run each request once; an exact method only once in all."""
    if question.index is not None or any(
        session.structure.sites[variable.name].shape for variable in variables(question.target)
    ):
        raise QueryError(
            "compare takes a single number as its target, and one row of evidence. Compare one row or site at a time."
        )
    if not requests:
        raise QueryError("There is nothing to compare. Give at least one method and one number of samples.")
    # Not timed: this finds the reference, and leaves the model read, so that no method pays for that.
    exact = None
    with suppress(ModelError, TooLargeError):
        exact = session.answer(question, replace(requests[0], method="twin"))

    trials = []
    distinct = {
        (request.method, None if request.method in EXACT else request.num_samples): request for request in requests
    }
    bar = progress(len(distinct), "comparing", progress_bar)
    for at, ((method, count), request) in enumerate(distinct.items()):
        start, answer = time.perf_counter(), None
        try:
            answer = session.answer(question, replace(request, keep_failures=True, seed=request.seed + 7919 * at))
            problem = next(iter(answer.estimate.failures.values()), "")
        except (ModelError, TooLargeError) as error:
            problem = str(error)
        redundant = method in EXACT and (answer is None or answer.method != method)
        if not (only_those_that_apply and redundant):
            trials.append(Trial(method, count, answer, time.perf_counter() - start, problem))
        bar.update()
    bar.close()

    trusted = [trial.answer for trial in trials if trial.answer is not None and not trial.problem]
    if exact is None and not trusted:
        failure = ModelError if all(trial.answer is None for trial in trials) else ConvergenceError
        raise failure(f"No method gave an answer to compare with. The last said: {trials[-1].problem}")
    return Comparison(trials, exact or min(trusted, key=lambda answer: answer.mcse))
