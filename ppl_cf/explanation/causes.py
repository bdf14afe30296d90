"""Actual causes, by Halpern's modified definition."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from ppl_cf.errors import ModelError, QueryError, listing
from ppl_cf.explanation.setting import (
    abduct,
    affordable_runs,
    assumptions,
    check_one_unit,
    count_states,
    happened,
    sites_read,
    upstream,
    usual_values,
)
from ppl_cf.explanation.witnesses import Trials, WitnessSearch
from ppl_cf.inference.asking.abduction import Abduction, probability_rows
from ppl_cf.inference.hidden_noise import undetermined
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.model.structure import Structure, reach
from ppl_cf.progress import progress
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Candidates: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[Any]] | None

MAX_VISITS = 2**28  # see `affordable_runs`
_MOST_LISTED, _SAMPLED = 2**14, 2_000  # units
_QUANTILES = (0.001, 0.05, 0.25, 0.5, 0.75, 0.95, 0.999)  # tried for a candidate that lists no values
_MOST_VALUES = 16  # a site that was seen to take no more than this is tried at each
_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Causes(Report):
    """The actual causes of an event, as `SCM.causes` gives them.

    Attributes
    ----------
    table : DataFrame
        A row for each `cause`, a tuple of names, with the `probability` that it is one, its mean `responsibility`
        where it is, and the sites `held` in its likeliest witness.
    mcse : ndarray
        The Monte Carlo error of each probability.
    event_probability : float
        The probability that the event happened, given the evidence. Where it did not, nothing caused it.
    """

    text: str
    table: pd.DataFrame
    mcse: np.ndarray
    event_probability: float
    is_exact: bool
    assumptions: tuple[str, ...]
    _sentences: list[str]  # one for each row
    _others: list[str]  # the candidates that are part of no cause
    _max_size: int

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each cause's probability and responsibility."""
        from ppl_cf.plots.why import plot_causes

        labels = [" and ".join(cause) for cause in self.table["cause"]]
        probability, responsibility = self.table[["probability", "responsibility"]].to_numpy().T
        return plot_causes(labels, probability, responsibility, self._report()[0], ax)

    def _report(self) -> tuple[str, list[Block]]:
        title = f"Causes of {self.text}"
        if not self.event_probability:
            where = "" if self.is_exact else " in any draw"
            return title, [f"Given the evidence, it did not happen{where}, so nothing caused it."]
        blocks: list[Block] = []
        if not np.isclose(self.event_probability, 1):
            blocks.append(f"It happened with probability {self.event_probability:.3g}; otherwise nothing caused it.")
        blocks += self._sentences[:_SHOWN]
        if len(self._sentences) > _SHOWN:
            blocks.append(f"There are {len(self._sentences) - _SHOWN:,} more causes in .table.")
        if self._others:
            blocks.append(f"Part of no cause of size {self._max_size} or less: {listing(self._others)}.")
        blocks += ["exact"] * self.is_exact
        return title, [*blocks, *(f"assumes {assumption}" for assumption in self.assumptions)]


def find_causes(
    session: Session, question: Question, request: Request, candidates: Candidates, max_size: int
) -> Causes:
    """Call it inside `session.run`."""
    structure = session.structure
    check_one_unit(question, "causes")
    effects = sites_read(structure, question)
    sites = upstream(structure, effects)
    named = _named_candidates(session, candidates, [name for name in sites if name not in effects])
    children = _paths(structure, named, sites)
    options, guessed = _options(session, {name: named[name] for name in children if name in named}, request)

    count = request.num_samples or (_SAMPLED if structure.batched else _SAMPLED // 10)
    posterior = abduct(session, question, request, children, count)
    _check_determined(posterior)
    listed = posterior.listed(_MOST_LISTED if structure.batched else 5 * count)
    units = listed or posterior.draw(np.zeros(count, dtype=int), np.random.default_rng([request.seed, 2]))
    holds = np.flatnonzero(happened(question, units))
    units, weights = units.take(holds), units.weights[holds] / units.weights.sum()
    with progress(0, "causes", request.progress_bar) as bar:
        most_runs = affordable_runs(structure, sites, MAX_VISITS)
        search = WitnessSearch(units, question.target, frozenset(effects), children, options, most_runs, bar)
        found = search.witnesses(max_size)

    verdicts = _verdicts(session, search, found, weights)
    chance = verdicts["probability"].to_numpy(dtype=float)
    worth = np.inf if listed else 1 / (1 / count + 1 / posterior.ess[0])
    mcse = np.sqrt(np.maximum(chance * (1 - chance), 1 / worth) / worth)
    involved = set().union(*verdicts["cause"])
    notes = [f"{listing(guessed)}: only some values from the usual range are tried"] * bool(guessed)
    return Causes(
        question.text,
        verdicts[["cause", "probability", "responsibility", "held"]],
        mcse,
        float(weights.sum()),
        bool(listed) and not guessed,
        (*assumptions(session, question, posterior), *notes),
        [_sentence(verdict, error) for verdict, error in zip(verdicts.itertuples(), mcse, strict=True)],
        [name for name in named if name not in involved],
        max_size,
    )


def _named_candidates(session: Session, candidates: Candidates, default: list[str]) -> dict[str, np.ndarray | None]:
    """The candidates, each with the values to try if the user has given them."""
    vocabulary = session.vocabulary
    names = default if candidates is None else [candidates] if isinstance(candidates, str) else candidates
    if not isinstance(names, Iterable):
        raise QueryError(f"candidates must be a list of names, or a dict of values by name; got {candidates!r}.")
    named: dict[str, np.ndarray | None] = {}
    for key in names:
        name = vocabulary.name(key)
        named[name] = values = np.unique(vocabulary.numbers(name, names[key])) if isinstance(names, Mapping) else None
        if values is not None and (not len(values) or np.isnan(values).any()):
            raise QueryError(f"candidates[{name!r}] must list the values to try, with none missing.")
    if vectors := [name for name in named if session.structure.sites[name].shape]:
        raise QueryError(f"A cause must be a single value, unlike {listing(vectors)}. Name the others in candidates=.")
    if fixed := [name for name in named if name in session.structure.draws]:
        raise QueryError(f"{listing(fixed)} is fixed by posterior_samples, so it is no candidate. Leave it out.")
    return named


def _paths(structure: Structure, candidates: Iterable[str], sites: Sequence[str]) -> dict[str, list[str]]:
    """The part of the graph that lies between the candidates and the event, as children by site, parents first."""
    children = structure.children()
    between = reach(candidates, children.__getitem__, avoid=structure.sites.keys() - set(sites))
    parents = {name: sorted(structure.sites[name].parents & between) for name in sites if name in between}
    try:
        return {name: list(children[name] & between) for name in TopologicalSorter(parents).static_order()}
    except CycleError as error:
        raise ModelError(
            f"The order of {listing(error.args[1][1:])} differs from branch to branch. Give the sites one order."
        ) from None


def _options(
    session: Session, named: Mapping[str, np.ndarray | None], request: Request
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The values that each candidate can take, and the candidates for which they are only a selection."""
    options = {name: _listed_values(session, name) if values is None else values for name, values in named.items()}
    unlisted, guessed = [name for name, values in options.items() if not len(values)], []
    usual = usual_values(session, unlisted, request) if unlisted else {}
    for name in unlisted:
        draws = usual[name][np.isfinite(usual[name])]
        options[name] = values = _or_both_truths(np.unique(draws))
        if len(values) > _MOST_VALUES:
            options[name] = np.unique(np.quantile(draws, _QUANTILES, method="nearest"))
        if values.tolist() != [0, 1]:
            guessed.append(name)
    return options, guessed


def _listed_values(session: Session, name: str) -> np.ndarray:
    """The values that a site lists, or that its table does. Empty if there is no such list."""
    if session.structure.sites[name].kind == "random" or name in session.states:
        return np.arange(float(count_states(session, name)))
    table = session.structure.tables(patient=False).by_site.get(name)
    return np.zeros(0) if table is None else _or_both_truths(table.values[np.isfinite(table.values)])


def _or_both_truths(values: np.ndarray) -> np.ndarray:
    """What is true whatever its parents do could still have been made false."""
    return np.arange(2.0) if np.isin(values, (0, 1)).all() else values


def _check_determined(posterior: Abduction) -> None:
    """A verdict compares many worlds, so hidden noise matters wherever two settings leave a site to chance."""
    problem = posterior.problem

    def is_ambiguous(name: str) -> bool:
        rows, has_causes = probability_rows(problem.structure, name), bool(problem.structure.causes(name))
        if rows is None:
            return has_causes
        uncertain = rows[(rows > 0).sum(axis=1) > 1]
        return len(uncertain if has_causes else np.unique(uncertain, axis=0)) > 1

    if names := [name for name in problem.undetermined if is_ambiguous(name)]:
        raise undetermined(names)


def _verdicts(session: Session, search: WitnessSearch, found: Sequence[Trials], weights: np.ndarray) -> pd.DataFrame:
    """A row for each cause, with its likeliest witness as the values that were, and that might have been."""
    order = {name: at for at, name in enumerate(session.structure.sites)}
    proofs: dict[tuple[str, ...], list[tuple[float, Trials]]] = {}
    for trials in found:
        sites = np.column_stack([trials.cause, trials.held])
        _, first, witness = np.unique(sites, axis=0, return_index=True, return_inverse=True)
        for row, chance in zip(first, np.bincount(witness, weights[trials.unit]), strict=True):
            cause = tuple(sorted((search.names[site] for site in trials.cause[row]), key=order.__getitem__))
            proofs.setdefault(cause, []).append((chance, trials.take(row)))

    def shown(name: str, value: np.ndarray) -> str:
        label = "as it was" if value.ndim else session.vocabulary.label(name, float(value))
        return f"{label:.4g}" if isinstance(label, float) else str(label)

    rows = []
    for cause in sorted(proofs, key=lambda cause: (len(cause), [order[name] for name in cause])):
        chances = np.array([chance for chance, _ in proofs[cause]])
        sizes = np.array([len(cause) + len(trial.held) for _, trial in proofs[cause]])
        _, trial = proofs[cause][chances.argmax()]
        held = tuple(sorted((search.names[site] for site in trial.held), key=order.__getitem__))
        other = {
            search.names[site]: shown(search.names[site], value)
            for site, value in zip(trial.cause, trial.values, strict=True)
        }
        actual = {name: shown(name, search.units.factual[name][trial.unit]) for name in (*cause, *held)}
        rows.append((cause, min(chances.sum(), 1.0), np.average(1 / sizes, weights=chances), held, actual, other))
    table = pd.DataFrame(rows, columns=["cause", "probability", "responsibility", "held", "actual", "other"])
    by = ["probability", "responsibility"]
    return table.sort_values(by, ascending=False, key=lambda column: column.astype(float).round(12), ignore_index=True)


def _sentence(verdict: Any, mcse: float) -> str:
    """Such as: ST = 1 is a cause: had ST been 0, with BH held at 0, it would not have happened."""
    is_sure = np.isclose(verdict.probability, 1)
    subject = " and ".join(f"{name} = {verdict.actual[name]}" if is_sure else name for name in verdict.cause)
    claim = "is a cause" if len(verdict.cause) == 1 else "are together a cause"
    error = f" ± {mcse:.1g}" if mcse else ""
    chance = ":" if is_sure and not mcse else f" with probability {verdict.probability:.3g}{error}. In one such case,"
    change = " and ".join(f"{name} been {verdict.other[name]}" for name in verdict.cause)
    held = " and ".join(f"{name} held at {verdict.actual[name]}" for name in verdict.held).replace("at as it", "as it")
    fraction = Fraction(verdict.responsibility).limit_denominator(20)
    share = fraction if np.isclose(float(fraction), verdict.responsibility) else f"{verdict.responsibility:.3g}"
    return (
        f"{subject} {claim}{chance} had {change}{f', with {held}' if held else ''}, it would not have happened. "
        f"Responsibility {share}."
    )
