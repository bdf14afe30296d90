"""What attribution, causes and recourse all need to know of a model and a question."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from ppl_cf.errors import QueryError
from ppl_cf.inference.asking.abduction import Abduction
from ppl_cf.inference.asking.units import Units
from ppl_cf.inference.particles import Particles, Run
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, variables
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import Structure, reach
from ppl_cf.session import Session

_SLOW_VISIT = 2**8  # what a site costs in a model that runs one unit at a time, in visits to a site of a batch
_MANY_DRAWS, FEWEST_DRAWS = 16, 2**10  # that many posterior draws are pooled, so a sampler takes this few for each
_FEWEST_KEPT = 8  # of a sampler's particles, for each row and posterior draw


def sites_read(structure: Structure, question: Question) -> list[str]:
    """The sites in the target, which must be one number about the factual world."""
    read = list(variables(question.target))
    if any(variable.world for variable in read):
        raise QueryError(f"{question.target_text} is about another world. Ask about what happened, as in 'Y'.")
    names = list(dict.fromkeys(variable.name for variable in read))
    examples = {name: structure.sites[name].example.double().numpy()[None] for name in names}
    if shape := Particles(np.zeros(1), runs={FACTUAL: Run(examples)}).evaluate(question.target).shape[1:]:
        raise QueryError(f"{question.target_text} has the shape {shape}. Pick one element, or take its sum or mean.")
    return names


def check_one_unit(question: Question, method: str) -> None:
    if question.index is not None and question.rows != 1:
        raise QueryError(f"{method} takes one unit, and given has {question.rows:,} rows. Pass one, as table.iloc[0].")


def upstream(structure: Structure, names: Iterable[str]) -> list[str]:
    """Some sites and all that can reach them, in the model's order, without the parameters that draws fix."""
    found = reach(names, lambda name: structure.sites[name].parents, avoid=structure.draws)
    return [name for name in structure.sites if name in found]


def affordable_runs(structure: Structure, sites: Collection[str], visits: float) -> int:
    """How many runs of some sites come to a number of visits. A million take about a twentieth of a second."""
    return int(visits / (len(sites) + 4) / (1 if structure.batched else _SLOW_VISIT))


def abduct(
    session: Session,
    question: Question,
    request: Request,
    open_sites: Collection[str],
    units: int,
    draws: int | None = None,
) -> Abduction:
    """The posterior behind the target, with particles for that many `units` a row, out of a sampler's `draws`."""
    structure = session.structure
    keep = max(units // structure.draw_count, _FEWEST_KEPT)
    if draws is None and structure.batched and question.rows == 1 and structure.draw_count >= _MANY_DRAWS:
        draws = FEWEST_DRAWS
    wanted = [variable.name for variable in variables(question.target)]
    return session.abduct(question, replace(request, num_samples=draws, keep=keep), wanted, open_sites)


def usual_values(session: Session, names: Collection[str], request: Request) -> Arrays:
    """Draws of some sites with no evidence: enough for their spread to within half a percent, where affordable."""
    runs = affordable_runs(session.structure, upstream(session.structure, names), 2**21)
    count = 2 * int(np.clip(runs // 2, 2**8, 2**15))
    prior = session.abduct(Question(Constant(0.0)), replace(request, num_samples=None, keep=count), names, ())
    return prior.draw(np.zeros(count, dtype=int), np.random.default_rng(request.seed), count).factual


def assumptions(session: Session, question: Question, posterior: Abduction) -> tuple[str, ...]:
    """Those that a query would list."""
    caveats = session.model.caveats(question) if hasattr(session.model, "caveats") else []
    return (*question.assumptions, *posterior.problem.assumptions(), *caveats)


def count_states(session: Session, name: str) -> int:
    """How many values, 0, 1, 2 and so on, a site lists or has names for."""
    return session.structure.sites[name].categories or len(session.states.get(name, ()))


def happened(question: Question, units: Units) -> np.ndarray:
    """By unit, whether the target holds. It must be an event."""
    values = np.nan_to_num(units.evaluate(question.target))
    if not np.isin(values, (0, 1)).all():
        raise QueryError(f"{question.target_text} is a quantity. Name an event, such as '{question.target_text} > 1'.")
    return values == 1
