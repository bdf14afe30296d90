"""The cheapest action that would have reached a goal."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_cf.errors import ConvergenceError, QueryError
from ppl_cf.explanation.action_search import ROUNDING, ActionSearch, Tried
from ppl_cf.explanation.levers import Lever, by_name, check_settable, read_levers
from ppl_cf.explanation.setting import (
    FEWEST_DRAWS,
    abduct,
    affordable_runs,
    assumptions,
    check_one_unit,
    happened,
    sites_read,
    upstream,
)
from ppl_cf.inference.asking.abduction import Abduction
from ppl_cf.inference.asking.units import Units
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.progress import progress
from ppl_cf.results.answering import answer
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VISITS = 2**23  # for each step of the search: see `affordable_runs`
_FEWEST_RUNS, _MOST_RUNS = 2_000, 2**19  # for each step, however slow or quick they are
_STAGES, _SLOW_STAGES = (2**5, 2**10, 2**15), (2**4, 2**8)  # units: many actions on few, then the best on more
_CONFIRMING_DRAWS = 2**17  # a probability of 0.9 is then known to 0.001
_ATTEMPTS = 5
_MOST_CONTENDERS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Recourse(Report):
    """The cheapest action that was found, as `SCM.recourse` gives it.

    Attributes
    ----------
    do : dict or None
        The action, as `SCM.query` takes it. Empty if none is needed, and None if none was found.
    cost : float
        Infinite if there is no action.
    probability, mcse : float
        Of the goal under the action, by an ordinary query. If there is no action, the best that was seen.
    table : DataFrame
        For each site that is set: its value `now`, its `new` one, and the `cost` of that.
    """

    text: str
    do: dict[str, Any] | None
    cost: float
    probability: float
    mcse: float
    table: pd.DataFrame
    assumptions: tuple[str, ...]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw what each change costs."""
        from ppl_cf.plots.why import plot_costs

        labels = [f"{name}: {now} → {new}" for name, (now, new) in self._shown()[["now", "new"]].iterrows()]
        return plot_costs(labels, self.table["cost"].to_numpy(), self._report()[0], ax)

    def _shown(self) -> pd.DataFrame:
        """With every digit of a new value, since a rounded one may fall short."""
        now = [f"{value:.6g}" if isinstance(value, float) else value for value in self.table["now"]]
        return self.table.assign(now=now, new=self.table["new"].map(str))

    def _report(self) -> tuple[str, list[Block]]:
        chance = f"probability {self.probability:.4g}" + (f" ± {self.mcse:.1g}" if self.mcse else "")
        blocks: list[Block] = [self._shown(), f"cost {self.cost:.4g}; the goal then holds with {chance}"]
        if self.do is None:
            blocks = [f"No action was found that is enough. The best reaches the goal with {chance}."]
        elif not self.do:
            blocks = [f"No action is needed: the goal holds with {chance}."]
        return f"Recourse for {self.text}", [*blocks, *(f"assumes {assumption}" for assumption in self.assumptions)]


def find_recourse(
    session: Session,
    question_under: Callable[[Mapping[str, Any] | None], Question],
    request: Request,
    actions: Mapping[str, Any],
    cost: Mapping[str, float] | None,
    prob: float,
) -> Recourse:
    """`question_under` puts the goal in the world of an action. Call it inside `session.run`."""
    structure, question, rng = session.structure, question_under(None), np.random.default_rng([request.seed, 2])
    if not (isinstance(prob, numbers.Real) and 0 < prob <= 1):
        raise QueryError(f"prob must be above 0 and at most 1, such as 0.9; got {prob!r}.")
    check_one_unit(question, "recourse")
    sites = upstream(structure, sites_read(structure, question))
    actions = by_name(session, "actions", actions, "{'savings': (0, 5e4), 'job': ['part', 'full']}")
    prices = by_name(session, "cost", {} if cost is None else cost, "{'savings': 1e-3}")
    check_settable(session, actions)

    sizes = _STAGES if structure.batched else _SLOW_STAGES
    draws = max(_CONFIRMING_DRAWS // structure.draw_count, FEWEST_DRAWS) if structure.batched else None
    posterior = abduct(session, question, request, actions, sizes[-1], draws)
    stages, is_listed = _stages(posterior, sizes, rng)
    happened(question, stages[0])
    some = posterior.draw(np.zeros(sizes[1], dtype=int), rng, sizes[1]) if len(stages[-1]) > 1 else stages[0]
    levers = read_levers(session, actions, prices, some.factual, request)
    runs = int(np.clip(affordable_runs(structure, sites, _VISITS), _FEWEST_RUNS, _MOST_RUNS))
    searches = [ActionSearch(levers, question.target, units, prob, runs, rng) for units in stages]

    with progress(len(searches), "recourse", request.progress_bar) as bar:
        search, tried = searches[0], searches[0].improve(searches[0].start())
        for finer in searches[1:]:
            bar.update()
            search, tried = finer, _refined(search, finer, tried)
    # The search has chosen what did well on its own units, so a query with draws of its own has the last word.
    error = 0.0 if is_listed else math.sqrt(prob * (1 - prob) / _CONFIRMING_DRAWS)
    for _ in range(_ATTEMPTS):
        if not search.reaches(tried.chance[0]):
            notes = assumptions(session, question, posterior)
            best, mcse = float(tried.chance[0]), 0.0 if is_listed else _doubt(search, tried.chance[0])
            return Recourse(question.text, None, math.inf, best, mcse, _table(session, [], np.zeros(0)), notes)
        table = _table(session, levers, tried.actions[0])
        do = dict(table["new"])
        checked = answer(session, question_under(do), replace(request, num_samples=draws))
        chance, mcse = float(np.mean(checked.mean)), float(np.mean(checked.mcse))
        if chance >= prob - ROUNDING:
            return Recourse(question.text, do, float(tried.cost[0]), chance, mcse, table, tuple(checked.assumptions))
        stricter = replace(search, level=min(tried.chance[0] + prob - chance + error, 1))
        search, tried = stricter, _refined(search, stricter, tried)
    raise ConvergenceError(
        f"No action that the search found was confirmed: the last has probability {chance:.4g}. Try another seed, "
        "or a lower prob."
    )


def _stages(posterior: Abduction, sizes: Sequence[int], rng: np.random.Generator) -> tuple[list[Units], bool]:
    """Ever more units, and whether the last are all that there are."""
    listed = posterior.listed(sizes[-1])
    fewer = [size for size in sizes if listed is None or 2 * size < len(listed)]
    drawn = [posterior.draw(np.zeros(size, dtype=int), rng, size) for size in fewer]
    return ([*drawn, listed], True) if listed else (drawn, False)


def _refined(rough: ActionSearch, finer: ActionSearch, tried: Tried) -> Tried:
    """Carry the best actions over to more units, or a higher probability: a few at a time, until one holds up."""
    doubt = 0.0 if rough.units is finer.units else 3 * _doubt(rough, rough.level)
    contenders = np.concatenate([rough.contenders(tried, doubt)[:_MOST_CONTENDERS], tried.safest])
    step = int(np.clip(finer.runs // len(finer.units) // 40, 1, 8))
    found = finer.settle(contenders[:step])
    for start in range(step, len(contenders), step):
        if finer.reaches(found.chance[0]):
            break
        found = finer.merged(found, finer.settle(contenders[start : start + step]))
    return finer.improve(found)


def _doubt(search: ActionSearch, chance: float) -> float:
    """The standard error of a probability on the search's units."""
    return math.sqrt(max(chance * (1 - chance), 1 / len(search.units)) / len(search.units))


def _table(session: Session, levers: Sequence[Lever], action: np.ndarray) -> pd.DataFrame:
    label, rows = session.vocabulary.label, {}
    for lever, value in zip(levers, action, strict=True):
        if not np.isnan(value):
            now = label(lever.name, lever.origin) if len(lever.present) == 1 else "unknown"
            rows[lever.name] = (now, label(lever.name, value), lever.cost(value[None])[0])
    table = pd.DataFrame(list(rows.values()), list(rows), ["now", "new", "cost"], dtype=object)
    return table.astype({"cost": float})
