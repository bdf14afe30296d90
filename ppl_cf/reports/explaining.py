"""Gather the three steps of a question into tables."""

from contextlib import suppress
from dataclasses import replace

import pandas as pd

from ppl_cf.errors import ModelError, QueryError, TooLargeError
from ppl_cf.inference.exact.settings import log2_settings, unlisted_noise
from ppl_cf.inference.problem import pose
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question, show
from ppl_cf.language.terms import Constant, Variable
from ppl_cf.reports.describing import causes_in_order
from ppl_cf.results.answer import Answer
from ppl_cf.results.explanation import Explanation
from ppl_cf.session import Session

MAX_NOISES = 12
_MAX_LOG2_UNITS = 12


def explain(session: Session, question: Question, request: Request) -> Explanation:
    if question.index is not None:
        raise QueryError("explain takes one row of evidence. Pass a dict, or one row of the table.")
    answer, sites = session.answer(question, request), session.structure.sites
    problem = session.run(lambda: pose(session.structure, question, request.noise))
    needed = problem.strict.needed[()] - session.structure.draws.keys()
    names = [
        name
        for name, site in sites.items()
        if name in needed and site.kind == "random" and not site.shape and not site.observed
    ]

    noises = {}
    for name in names[-MAX_NOISES:]:
        with suppress(QueryError):  # a site in one branch only has no distribution of its own
            prior, posterior = (
                Question(Variable(name), target_text=name),
                replace(question, target=Variable(name), target_text=name),
            )
            noises[name] = (
                session.answer(prior, replace(request, method="auto")),
                session.answer(posterior, replace(request, method="auto")),
            )

    rows, causes = [], causes_in_order(session)
    for world in problem.worlds:
        settings = {
            name: str(session.vocabulary.label(name, term.value))
            if isinstance(term, Constant) and isinstance(term.value, float)
            else show(term)
            for name, term in world
        }
        for name, value in settings.items():
            inputs = causes[name] + ["its own noise"] * (sites[name].kind == "random")
            rows.append((", ".join(map("=".join, settings.items())), name, f"f({', '.join(inputs)})", value))
    action = pd.DataFrame(rows, columns=["world", "site", "was", "becomes"])

    listable = (
        answer.is_exact
        and answer.has_distribution
        and answer.estimate.mean.shape == (1,)
        and len(noises) == len(names) > 0
    )
    listable = listable and not unlisted_noise(problem) and log2_settings(problem) <= _MAX_LOG2_UNITS
    units = (
        _unit_table(
            session, answer, replace(request, method="enumerate", needs_also=True, also=tuple(map(Variable, names)))
        )
        if listable
        else None
    )
    return Explanation(answer, noises, len(names) - len(noises), action, units)


def _unit_table(session: Session, answer: Answer, request: Request) -> pd.DataFrame | None:
    try:
        estimate, _ = session.estimate(answer.question, request)
    except (ModelError, TooLargeError):
        return None
    names = [variable.name for variable in request.also if variable.name in estimate.joint]
    columns = [[session.vocabulary.label(name, value) for value in estimate.joint[name][0]] for name in names]
    columns.append([answer.background.label(value) for value in estimate.values[0]])
    keys = pd.MultiIndex.from_arrays(columns)
    posterior = pd.Series(estimate.weights[0], keys).groupby(level=list(range(len(columns)))).sum()
    posterior = posterior.iloc[(-posterior.round(12)).argsort(kind="stable")]
    table = pd.DataFrame(
        posterior.index.tolist() if names else posterior.index, columns=[*names, answer.question.target_text]
    )
    table.insert(len(names), "posterior", posterior.to_numpy(), allow_duplicates=True)
    return table
