"""Weighted particles: settings of the noise, with what happened under each of them in each world."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ppl_cf.language.terms import Term, Variable, World, evaluate
from ppl_cf.model.program import Arrays


@dataclass
class BySite:
    """A record whose fields hold values by site, or one value for all. `torch.vmap` takes it as one flat dict."""

    def flattened(self) -> dict[tuple[str, str | None], Any]:
        flat: dict[tuple[str, str | None], Any] = {}
        for part, values in vars(self).items():
            if isinstance(values, dict):
                flat.update(((part, name), value) for name, value in values.items())
            elif values is not None:
                flat[part, None] = values
        return flat

    @classmethod
    def unflattened(cls, flat: Mapping[tuple[str, str | None], Any]) -> Self:
        record = cls()
        for (part, name), value in flat.items():
            if name is None:
                setattr(record, part, value)
            else:
                getattr(record, part)[name] = value
        return record

    def take(self, rows: np.ndarray) -> Self:
        return self.unflattened({key: array[rows] for key, array in self.flattened().items()})


@dataclass
class Run(BySite):
    """What happened in one world: tensors for one particle, or arrays with a row for each."""

    value: dict[str, Any] = field(default_factory=dict)  # of the sites that may differ from the factual world
    computed: dict[str, Any] = field(default_factory=dict)  # what an observed deterministic site's mechanism gave
    observed: dict[str, Any] = field(default_factory=dict)  # and what it was conditioned on
    noise: dict[str, Any] = field(default_factory=dict)  # abducted from a fixed value
    missed: dict[str, Any] = field(default_factory=dict)  # where replaying that noise does not give the value
    setting: dict[str, Any] = field(default_factory=dict)  # what a site that hides its noise responded to
    response: dict[str, Any] = field(default_factory=dict)  # and the position of its value
    reached: dict[str, Any] = field(default_factory=dict)  # its turn in the run, where runs take different paths
    guard: dict[str, Any] = field(default_factory=dict)  # these four only in a watched run: see running/watching.py
    phase: dict[str, Any] = field(default_factory=dict)
    residual: dict[str, Any] = field(default_factory=dict)
    headroom: dict[str, Any] = field(default_factory=dict)
    log_weight: Any = None  # by part of the plate: how well the fixed values fit
    violation: Any = None  # how many of them are impossible
    culprit: Any = None  # the place of a site whose density is not a number, if there is one


@dataclass(frozen=True)
class Particles:
    """Every array has one row per particle. The weights have a second axis, for the independent parts of a plate."""

    group: np.ndarray
    noise: Arrays = field(default_factory=dict)  # standard normal, by site and world
    chosen: Arrays = field(default_factory=dict)  # values given to random sites outright, by site and world
    log_weight: np.ndarray | float = 0.0
    violation: np.ndarray | float = 0.0  # how far from the hard evidence; 0 where it holds
    runs: dict[World, Run] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.group)

    def take(self, rows: np.ndarray) -> "Particles":
        def pick(arrays: Arrays) -> Arrays:
            return {key: array[rows] for key, array in arrays.items()}

        log_weight, violation = (w[rows] if isinstance(w, np.ndarray) else w for w in (self.log_weight, self.violation))
        runs = {world: run.take(rows) for world, run in self.runs.items()}
        return Particles(self.group[rows], pick(self.noise), pick(self.chosen), log_weight, violation, runs)

    def repeated(self, times: int) -> "Particles":
        """The whole batch, several times over."""
        return self if times == 1 else self.take(np.tile(np.arange(len(self)), times))

    def weighed(self, log_weight: np.ndarray | float = 0.0, violation: np.ndarray | float = 0.0) -> "Particles":
        with np.errstate(invalid="ignore"):
            return replace(
                self, log_weight=_add(self.log_weight, log_weight), violation=_add(self.violation, violation)
            )

    def with_run(self, world: World, run: Run) -> "Particles":
        return replace(self, runs=self.runs | {world: run})

    @property
    def final_log_weight(self) -> np.ndarray:
        """-inf where the evidence rules the particle out."""
        ruled_out = np.greater(self.violation, 0)
        return np.where(ruled_out, -np.inf, self.log_weight) if ruled_out.any() else np.asarray(self.log_weight)

    @property
    def alive(self) -> np.ndarray:
        return (self.final_log_weight != -np.inf).any(axis=1)

    def possible(self) -> "Particles":
        """The particles that the evidence has not ruled out."""
        alive = self.alive
        return self if alive.all() else self.take(np.flatnonzero(alive))

    def value(self, variable: Variable) -> np.ndarray:
        """A variable's values. A site that an action cannot reach keeps its factual ones."""
        values = self.runs[variable.world].value
        return (values if variable.name in values else self.runs[()].value)[variable.name]

    def evaluate(self, term: Term) -> np.ndarray:
        """A term's values. The particles' axis goes last meanwhile, so that sites broadcast as they do in the model."""
        values = evaluate(term, lambda variable: np.moveaxis(self.value(variable), 0, -1))
        return np.moveaxis(np.broadcast_to(values, (*values.shape[:-1], len(self))), -1, 0)


def _add(total: np.ndarray | float, more: np.ndarray | float) -> np.ndarray | float:
    """Most steps add nothing, and a long batch need not be copied for that."""
    is_repeated_zero = np.size(more) and not any(np.asarray(more).strides[:1]) and not np.atleast_1d(more)[0].any()
    return total if is_repeated_zero else total + more


def tiled(arrays: Arrays, times: int) -> Arrays:
    """Arrays by particle, for a batch that is `repeated`."""
    return {key: np.concatenate([array] * times) for key, array in arrays.items()}
