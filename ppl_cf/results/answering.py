"""From a question to its `Answer`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ppl_cf.errors import ModelError, QueryError, UndeterminedError, listing
from ppl_cf.inference.asking.targets import has_exact_plan
from ppl_cf.inference.estimate import Estimate, weighted_sum
from ppl_cf.inference.exact.joint import with_variables
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.language.shapes import linear_parts
from ppl_cf.language.terms import (
    Constant,
    Index,
    Operation,
    Recode,
    Term,
    Variable,
    all_variables,
    is_event,
    rewritten,
    variables,
    without_indices,
)
from ppl_cf.language.text import show
from ppl_cf.model.structure import reach
from ppl_cf.results.answer import Answer, FollowUps
from ppl_cf.results.answer.summary import Background, Result
from ppl_cf.results.answer.tails import why_no_mean
from ppl_cf.session import Session


def answer(session: Session, question: Question, request: Request) -> Answer:
    """Answer a question; if only its mean is determined, then that."""
    if question.index is None and not session.structure.draws and not request.also:
        # Draws of a counterfactual are most useful beside the factual ones.
        request = replace(request, also=_factual_variables(question))
    try:
        return _packed(session, question, request, Result(*session.estimate(question, request)))
    except UndeterminedError as error:
        parts = linear_parts(question.target, session.vocabulary.shapes)
        if len(parts) == 1:
            raise
        runs = [
            session.estimate(replace(question, target=term), replace(request, seed=request.seed + 1000 * at, also=()))
            for at, (_, term) in enumerate(parts)
        ]
        total = weighted_sum([weight for weight, _ in parts], [part for part, _ in runs])
        return _packed(session, question, request, Result(total, runs[0][1], only_mean=str(error)))


def answer_all(session: Session, questions: Sequence[Question], request: Request) -> list[Answer]:
    """Answer questions that have the same `given=`. Those that have to be sampled share their draws."""

    def is_exact(question: Question) -> bool:
        return request.method in EXACT or session.run(partial(has_exact_plan, session.structure, question, request))

    answers: dict[Question, Answer] = {}
    for evidence in dict.fromkeys(question.given_text for question in questions):  # a standard query adds its own
        sampled = [question for question in questions if question.given_text == evidence]
        if len(sampled) > 1 and is_exact(replace(sampled[0], target=Constant(0.0))):
            sampled = [question for question in sampled if not is_exact(question)]
        # Each target may have an answer where their joint distribution has none.
        with suppress(UndeterminedError, ModelError, QueryError):
            if len(sampled) > 1 and sampled[0].rows:
                estimates, row_of = session.estimate_all(sampled[0], [each.target for each in sampled], request)
                for question, estimate in zip(sampled, estimates, strict=True):
                    answers[question] = _packed(session, question, request, Result(estimate, row_of))
    return [answers.get(question) or answer(session, question, request) for question in questions]


def _packed(session: Session, question: Question, request: Request, result: Result) -> Answer:
    target, vocabulary = question.target, session.vocabulary
    background = Background(
        partial(vocabulary.target_label, target),
        vocabulary.gives_positions(target),
        vocabulary.quantities,
        _domain(session, without_indices(target)),
        _first_axis(session, target),
        session.structure.draws,
        session.chains,
    )
    if not result.only_mean and not is_event(target):
        result = result._replace(no_mean=why_no_mean(session, question, request, result))
    follow_ups = FollowUps(
        partial(_factual, session, question, request),
        partial(_joint, session, question, request, result.estimate.method),
    )
    caveats = session.model.caveats(question) if hasattr(session.model, "caveats") else []
    return Answer(question, result, background, follow_ups, [*_factual_names(session, question), *caveats])


def _factual_variables(question: Question) -> tuple[Variable, ...]:
    return tuple(dict.fromkeys(Variable(variable.name) for variable in all_variables(question.target)))


def _factual_names(session: Session, question: Question) -> list[str]:
    """The bare names in actions that a reader might take for their values in that world, which would differ."""
    sites, notes = session.structure.sites, dict[str, None]()
    terms = (question.target, *question.events, *(variable for variable in question.observed if variable.world))
    for world in dict.fromkeys(variable.world for term in terms for variable in all_variables(term)):
        # `B=B` can only mean "held where it was".
        for name, value in (setting for setting in world if len(world) > 1 and setting[1] != Variable(setting[0])):
            for read in (variable.name for variable in variables(value) if not variable.world):
                causes = reach([read], lambda site: sites[site].parents)
                if others := [other for other, _ in world if other != name and other in causes]:
                    notes[
                        f"{read!r} in the value of {name!r} is factual, not what setting {listing(others)} would make "
                        "it; for that, nest the worlds or use cf.policy"
                    ] = None
    return list(notes)


def _factual(session: Session, question: Question, request: Request) -> Answer:
    session.check_current()
    target = rewritten(question.target, lambda part: Variable(part.name) if isinstance(part, Variable) else None)
    factual = replace(question, target=target, target_text=show(target), by_row={})
    return answer(session, factual, replace(request, method="auto", also=()))


def _joint(session: Session, question: Question, request: Request, method: str) -> Estimate:
    session.check_current()
    also = () if session.structure.draws else _factual_variables(question)
    if method != "twin" or not also:
        return session.estimate(question, replace(request, method="auto", also=also, needs_also=True))[0]
    exactly = replace(request, method="twin", also=())
    wanted = list(dict.fromkeys((*also, *all_variables(question.target))))
    return with_variables(
        question.target, wanted, lambda term: session.estimate(replace(question, target=term), exactly)[0]
    )


def _first_axis(session: Session, target: Term) -> slice:
    """Which positions of the vector a slice holds, so that a path is drawn where it belongs."""
    match target:
        case Operation(Index((tuple(bounds), *_)), (Variable(name),)):
            return slice(*slice(*bounds).indices(session.structure.sites[name].shape[0]))
        case Operation(operator, (first, *_)) if not isinstance(operator, Index):
            return _first_axis(session, first)
    return slice(0, None, 1)


def _domain(session: Session, target: Term) -> list[float]:
    """The values that the target's table of probabilities always lists."""
    if isinstance(target, Operation) and isinstance(target.operator, Recode):
        return list(target.operator.new)
    if not isinstance(target, Variable):
        return [0.0, 1.0] if is_event(target) else []
    structure, site = session.structure, session.structure.sites[target.name]
    count = 2 if site.categories and site.event_dim else site.categories or len(session.states.get(site.name, ()))
    if count or site.kind == "random" or site.shape:
        return list(map(float, range(count)))
    if site.name not in structure.domains:
        causes = [structure.sites[name] for name in reach([site.name], lambda name: structure.sites[name].parents)]
        table = None
        if all(cause.kind != "random" or cause.categories for cause in causes):
            table = session.run(partial(structure.tables, patient=False)).by_site.get(site.name)
        structure.domains[site.name] = [] if table is None else table.values[np.isfinite(table.values)].tolist()
    return structure.domains[site.name]
