"""Search for what Halpern's modified definition asks: other values of a cause, and sites to hold as they were.

Only a site that the other values would change is worth holding. So a trial grows by one such site at a time, each later
in the graph than the last, and ends once some part of it has no open path to the event.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.asking.units import Units, by_unit
from ppl_cf.language.terms import Term, same
from ppl_cf.progress import expect


class Trials(NamedTuple):
    """Actions to try. Sites are numbered in the order of the graph."""

    unit: np.ndarray
    cause: np.ndarray  # by trial and member
    values: np.ndarray  # likewise
    held: np.ndarray  # by trial, ascending

    def take(self, rows: np.ndarray) -> "Trials":
        return Trials(*(part[rows] for part in self))

    @staticmethod
    def joined(parts: Sequence["Trials"]) -> "Trials":
        return Trials(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def claims(self) -> np.ndarray:
        """What each would prove, as a row: that in this unit, these sites are a cause."""
        return np.column_stack([self.unit, self.cause])


@dataclass
class WitnessSearch:
    """For the units in which the event holds."""

    units: Units
    event: Term
    effects: frozenset[str]  # the sites that the event reads
    children: Mapping[str, Sequence[str]]  # of the candidates and the sites between them and the event, parents first
    options: Mapping[str, np.ndarray]  # the values that each candidate can take
    most_runs: int
    bar: tqdm
    runs: int = 0

    @cached_property
    def names(self) -> list[str]:
        return list(self.children)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def witnesses(self, max_size: int) -> list[Trials]:
        """For each unit and each of its minimal causes, one trial that proves it with the fewest sites held."""
        found: list[Trials] = []
        possible = {self._numbers[name]: self._other_values(name) for name in self.options}
        for size in range(1, max_size + 1):
            # The single sites come first, since those that are causes take no part in any larger one.
            self._check_size(_count_settings(list(possible.values()), range(size, 2 if size == 1 else max_size + 1)))
            trials = self._first_trials(possible, size, found)
            while len(trials.unit):
                proofs, trials = self._try(trials)
                found.append(proofs)
                if size == 1:
                    for site in np.unique(proofs.cause):
                        possible[site][proofs.unit[proofs.cause[:, 0] == site]] = False
            possible = {site: others for site, others in possible.items() if others.any()}
            if len(possible) <= size:
                break
        return found

    def _other_values(self, name: str) -> np.ndarray:
        """By unit and option, whether it is another value. A site that the run did not reach has none."""
        actual = self.units.factual[name][:, None]
        return ~same(self.options[name], actual) & ~np.isnan(actual)

    def _first_trials(self, possible: Mapping[int, np.ndarray], size: int, found: Sequence[Trials]) -> Trials:
        """Every way to give other values to `size` candidates, of which no part is a cause."""
        sites = np.array(sorted(possible), dtype=int)
        site_of = np.repeat(sites, [possible[site].shape[1] for site in sites])
        value_of = np.concatenate([[], *(self.options[self.names[site]] for site in sites)])
        is_other = np.concatenate([np.zeros((len(self.units), 0), dtype=bool), *(possible[site] for site in sites)], 1)
        unit, option = np.nonzero(is_other)
        picks, trials = (
            option[:, None],
            Trials(unit, site_of[option, None], value_of[option, None], unit[:, None][:, :0]),
        )
        for _ in range(size - 1):
            row, option = np.nonzero(is_other[trials.unit] & (site_of > trials.cause[:, -1:]))
            picks = np.column_stack([picks[row], option])
            trials = trials.take(row)._replace(cause=site_of[picks], values=value_of[picks])
        for proofs in found:
            for part in itertools.combinations(range(size), proofs.cause.shape[1]):
                trials = trials.take(~_is_among(trials._replace(cause=trials.cause[:, part]).claims, proofs.claims))
        return self._with_open_paths(trials)

    def _try(self, trials: Trials) -> tuple[Trials, Trials]:
        """The trials in which the event fails, one for each claim; and for the other claims, what to try next."""
        self._check_size(len(trials.unit))
        self.runs += len(trials.unit)
        expect(self.bar, len(trials.unit))
        failing, longer, waiting = [], [], 0
        for rows in self.units.batches(len(trials.unit)):
            batch = trials.take(rows)
            fails, changed = self._run(batch)
            failing.append(batch.take(fails))
            changed &= np.arange(len(self.names)) > batch.held.max(axis=1, initial=-1, keepdims=True)
            changed[_is_among(batch.claims, failing[-1].claims)] = False
            row, site = np.nonzero(changed)
            longer.append(
                self._with_open_paths(batch.take(row)._replace(held=np.column_stack([batch.held[row], site])))
            )
            self._check_size(waiting := waiting + len(longer[-1].unit))
            self.bar.update(len(rows))
        proofs, trials = Trials.joined(failing), Trials.joined(longer)
        proofs = proofs.take(np.unique(_keys(proofs.claims), return_index=True)[1])
        return proofs, trials.take(~_is_among(trials.claims, proofs.claims))

    def _run(self, trials: Trials) -> tuple[np.ndarray, np.ndarray]:
        """By trial: whether the event fails, and which of the sites that were left alone have changed."""
        units, action = self.units.take(trials.unit), {}
        for site in np.union1d(trials.cause, trials.held):
            name = self.names[site]
            action[name] = by_unit((trials.held == site).any(axis=1), units.factual[name], np.nan)
            if name in self.options:
                row, member = np.nonzero(trials.cause == site)
                action[name][row] = trials.values[row, member]
        values = units.predict(action)
        changed = np.zeros((len(self.names), len(units)), dtype=bool)
        for site, name in enumerate(self.names):
            actual = units.factual[name]
            if values[name] is not actual:
                changed[site] = ~(same(values[name], actual) | np.isnan(actual)).reshape(len(units), -1).all(axis=1)
        changed[trials.cause.T, np.arange(len(units))] = False
        return ~(np.abs(units.evaluate(self.event, values)) > 0), changed.T

    def _with_open_paths(self, trials: Trials) -> Trials:
        """The trials in which each site that is set reaches the event, by a path on which no other is."""
        is_open = [np.zeros(0, dtype=bool)]
        for rows in self.units.batches(len(trials.unit)):
            members, at = np.column_stack([trials.cause[rows], trials.held[rows]]).T, np.arange(len(rows))
            reaches, is_free = np.zeros((2, len(self.names), len(rows)), dtype=bool)
            is_free[:] = True
            is_free[members, at] = False
            for site, name in reversed(list(enumerate(self.names))):
                reaches[site] = name in self.effects
                for child in map(self._numbers.__getitem__, self.children[name]):
                    reaches[site] |= reaches[child] & is_free[child]
            is_open.append(reaches[members, at].all(axis=0))
        return trials.take(np.concatenate(is_open))

    def _check_size(self, more: float) -> None:
        if self.runs + more > self.most_runs:
            raise TooLargeError(
                f"The search for causes needs {self.runs + more:,.0f} runs or more, over {len(self.units):,} settings "
                f"of the noise; the limit for this model is {self.most_runs:,}. Name fewer candidates, lower max_size "
                "or num_samples, or give more evidence."
            )


def _count_settings(possible: Sequence[np.ndarray], sizes: range) -> float:
    """In how many ways, over all units, other values can be given to a number of sites that is among `sizes`."""
    sizes = range(sizes.start, min(sizes.stop, len(possible) + 1))
    ways = np.zeros((sizes.stop, len(possible[0]) if possible else 0))
    ways[0] = 1
    for others in possible:
        ways[1:] += ways[:-1] * others.sum(axis=1)
    return math.fsum(ways[sizes.start :].ravel())


def _keys(rows: np.ndarray) -> np.ndarray:
    """One sortable value for each row of whole numbers."""
    rows = np.ascontiguousarray(rows, dtype=np.int32)
    return rows.view(f"V{4 * rows.shape[1]}")[:, 0]


def _is_among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(_keys(rows), _keys(others))
