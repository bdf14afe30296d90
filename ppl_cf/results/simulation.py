"""Draw units from a model, into a table."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_cf.errors import ConvergenceError, QueryError, listing
from ppl_cf.inference.asking.abduction import Abduction
from ppl_cf.inference.task import Request
from ppl_cf.language.actions import Do, read_action
from ppl_cf.language.question import Given, Question
from ppl_cf.language.terms import ByRow, World, needs_mechanism
from ppl_cf.memory import check_memory
from ppl_cf.model.checks.bypass import check_action
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach
from ppl_cf.progress import progress
from ppl_cf.results.forward import Forward
from ppl_cf.session import Session

_CELLS_PER_RUN = 2**21
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_SLOW_DRAWS = 2**11, 2**21, 2**14  # from which the units are chosen
_MOST_REPEATS = 10  # how many units may share one effective draw of the noise that the evidence bears on


def simulate(session: Session, count: int, do: Do, given: Given, request: Request) -> pd.DataFrame:
    """`count` units for each row of evidence. All that is random in them is chosen without a look at the action."""
    question, shapes = session.question("0", None, given), session.vocabulary.shapes
    total, width = count * question.rows, sum(map(math.prod, shapes.values()))
    # The table, the columns that are converted from it, and the choice of each unit.
    check_memory(8 * total * (2 * width + 4), f"A table of {total:,} units", "Draw it in parts, with different seeds.")
    laws, rest = session.split_action(do)
    action = read_action(rest, session.vocabulary, question.index)
    world = tuple(sorted((*action.world, *((name, ByRow()) for name in laws))))
    session.run(lambda: _check_action(session, world))
    session = session.unobserved() if given is None else session
    group, informed = _choose_units(session, question, count, request)

    def work() -> Arrays:
        forward = Forward(session, replace(question, by_row=action.by_row), world, informed)
        step, table = max(_CELLS_PER_RUN // width, 1), dict[str, np.ndarray]()
        with progress(total, "sampling", request.progress_bar) as bar:
            for start in range(0, total, step):
                units = slice(start, start + step)
                chosen = {name: values[units] for name, values in informed.items()}
                for name, values in forward.run(group[units], chosen, laws, [request.seed, start]).items():
                    if name not in table:
                        table[name] = np.full((*values.shape[1:], total), np.nan)
                    table[name][..., units] = np.moveaxis(values, 0, -1)
                bar.update(len(group[units]))
        return table

    frame = _as_frame(session, session.run(work, request.seed), total)
    if question.index is not None:
        frame.index = pd.MultiIndex.from_product([question.index.to_flat_index(), range(count)], names=["row", "unit"])
    return frame


def _check_action(session: Session, world: World) -> None:
    structure, names = session.structure, dict(world).keys()
    if world:
        forced = [name for name, term in world if not needs_mechanism(name, term)]
        check_action(structure, names, session.vocabulary.names, forced)
    if held := sorted((reach(names, structure.children().__getitem__) - names) & structure.draws.keys()):
        raise QueryError(
            f"The action would change {listing(held)}, which posterior_samples fixes. Use .query(), or leave those "
            "draws out."
        )


def _choose_units(session: Session, question: Question, count: int, request: Request) -> tuple[np.ndarray, Arrays]:
    """Each unit's group, and its values of the random sites that the evidence bears on."""
    draws, rng = session.structure.draw_count, np.random.default_rng([request.seed, 1])
    if not count * question.rows:
        return np.zeros(0, dtype=int), {}
    posterior = _posterior(session, question, count, request)
    rows = np.repeat(np.arange(question.rows), count)
    # One unit from each stretch of the posterior, so that no particle is taken more often than its weight asks.
    levels = rng.permuted((np.arange(count) + rng.random((question.rows, count))) / count, axis=1).ravel()
    picks = posterior.picks(posterior.row_of[rows], levels)
    values = {name: values[picks] for name, values in posterior.values.items()}
    return rows * draws + posterior.group[picks] % draws, values


def _posterior(session: Session, question: Question, count: int, request: Request) -> Abduction:
    """Draws that are worth about `count` independent ones, or else as many as are affordable."""
    draws, groups = session.structure.draw_count, question.rows * session.structure.draw_count
    most = max((_MOST_DRAWS if session.structure.batched else _MOST_SLOW_DRAWS) // groups, _FEWEST_DRAWS)
    keep = math.ceil(count / draws)
    size = min(max(2 * keep, _FEWEST_DRAWS), most)
    posterior = session.abduct(question, replace(request, keep=keep, num_samples=size), (), ())
    if not posterior.values and (question.observed or question.events):
        session.estimate(question, request)  # nothing was left to weigh, but the evidence may still be impossible
    if posterior.ess.min() < count / 2 and size < most:
        size = min(int(size * count / posterior.ess.min()), most)
        posterior = session.abduct(question, replace(request, keep=keep, num_samples=size), (), ())
    if posterior.ess.min() < count / _MOST_REPEATS:
        raise ConvergenceError(
            f"The draws that fit the evidence are worth only {posterior.ess.min():,.0f} independent units, not "
            f"{count:,}. Ask for fewer, or draw them in parts with different seeds."
        )
    return posterior


def _as_frame(session: Session, table: Arrays, total: int) -> pd.DataFrame:
    columns = {}
    for name, shape in session.vocabulary.shapes.items():
        if name in session.hidden_sites:
            continue
        values = table.pop(name) if name in table else np.full((*shape, total), np.nan)
        for element in np.ndindex(shape):
            label = f"{name}[{', '.join(map(str, element))}]" if element else name
            columns[label] = _column(values[element], session.states.get(name, []))
    return pd.DataFrame(columns, copy=total * len(columns) < _CELLS_PER_RUN)


def _column(values: np.ndarray, states: Sequence[str]) -> np.ndarray | pd.Categorical:
    if states and np.isin(values[~np.isnan(values)], np.arange(len(states))).all():
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), pd.Index(states))
    return values.astype(int) if ((values == values.round()) & (np.abs(values) < 2**53)).all() else values
