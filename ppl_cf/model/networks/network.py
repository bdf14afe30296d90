"""A Bayesian network, and the checks that it passes whichever format it came in."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_cf.errors import listing
from ppl_cf.model.tabulation import tables as tabulation

MAX_CELLS = 10**8  # in one table: 800 MB, which a default row could ask for in one line
_ROUNDING = 0.011  # how far from 1 a row may sum: three thirds written as 0.33 pass


class Unreadable(ValueError):
    """Why a network cannot be used. Whoever knows its source adds that."""


def unsupported(name: str, feature: str) -> Unreadable:
    return Unreadable(
        f"{name!r} is {feature}, and only discrete chance nodes with tables are supported. Remove or convert it"
    )


@dataclass(frozen=True)
class Network(tabulation.SelfTabulating):
    """A Pyro model with one Categorical site for each variable. Tables have an axis per parent, then the states."""

    parents: dict[str, tuple[str, ...]]
    probs: dict[str, np.ndarray]
    states: dict[str, list[str]]

    def __call__(self) -> None:
        values: dict[str, torch.Tensor] = {}
        for name, parents in self.parents.items():
            probs = torch.as_tensor(self.probs[name])[tuple(values[parent] for parent in parents)]
            values[name] = pyro.sample(name, dist.Categorical(probs))

    def tables(self, extra: Mapping[str, Collection[float]], draws: Mapping[str, np.ndarray]) -> tabulation.Tables:
        if extra or draws:  # running the model will say what is wrong with such a value
            return tabulation.Tables(missing=dict.fromkeys(self.parents, "a value is not one of the network's states"))
        values = {name: np.arange(float(len(states))) for name, states in self.states.items()}
        return tabulation.Tables(
            {
                name: tabulation.Table(parents, values[name], probs=self.probs[name])
                for name, parents in self.parents.items()
            }
        )


class SourceTable(NamedTuple):
    """A variable's probabilities as a source gives them, with an axis per parent and then the states."""

    name: str
    parents: tuple[str, ...]
    values: np.ndarray


def declared(variables: Sequence[tuple[str, list[str]]]) -> dict[str, list[str]]:
    """The states of each variable, from pairs in which no name may repeat."""
    if not variables:
        raise Unreadable("it has no variables")
    _check_distinct((name for name, _ in variables), "the variable")
    for name, states in variables:
        if not states:
            raise Unreadable(f"{name!r} has no states")
        _check_distinct(states, f"in {name!r}, the state")
    return dict(variables)


def shape_of(name: str, parents: Sequence[str], states: Mapping[str, list[str]]) -> tuple[int, ...]:
    """The shape of a variable's table."""
    if unknown := [variable for variable in (*parents, name) if variable not in states]:
        raise Unreadable(f"the table of {name!r} names {listing(unknown)}, which is not declared")
    _check_distinct(parents, f"in {name!r}, the parent")
    shape = tuple(len(states[variable]) for variable in (*parents, name))
    if math.prod(shape) > MAX_CELLS:
        raise Unreadable(f"the table of {name!r} has {math.prod(shape):,} cells, and the limit is {MAX_CELLS:,}")
    return shape


def probabilities(name: str, words: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    """Numbers written as text, with the last axis running fastest."""
    if len(words) != math.prod(shape):
        raise Unreadable(f"the table of {name!r} has {len(words):,} numbers where it needs {math.prod(shape):,}")
    try:
        return np.array(words, dtype=float).reshape(shape)
    except ValueError as error:
        raise Unreadable(f"the table of {name!r} holds something that is no number ({error})") from None


def assemble(states: Mapping[str, list[str]], tables: Sequence[SourceTable]) -> Network:
    """The network, with causes before their effects and each row summing to exactly 1."""
    _check_distinct((table.name for table in tables), "the table of")
    by_name = {table.name: table for table in tables}
    if missing := [name for name in states if name not in by_name]:
        raise Unreadable(f"{listing(missing)} has no table")
    try:
        order = list(TopologicalSorter({name: by_name[name].parents for name in states}).static_order())
    except CycleError as error:
        raise Unreadable(f"its arrows go round in a cycle, {' -> '.join(error.args[1])}") from None
    network = Network({}, {}, {})
    for name in order:
        _, parents, values = by_name[name]
        totals = values.sum(axis=-1, keepdims=True)
        valid = (values >= 0).all(axis=-1) & (np.abs(totals[..., 0] - 1) <= _ROUNDING)
        if not valid.all():
            row = np.unravel_index(np.argmin(valid), valid.shape)
            where = ", ".join(f"{parent}={states[parent][at]}" for parent, at in zip(parents, row, strict=True))
            raise Unreadable(
                f"the probabilities of {name!r}{where and ' given '}{where} are negative or do not sum to 1"
            )
        network.parents[name] = parents
        network.probs[name] = np.ascontiguousarray(values / totals)
        network.states[name] = states[name]
    return network


def _check_distinct(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Unreadable(f"{what} {repeated[0]!r} is given twice")
