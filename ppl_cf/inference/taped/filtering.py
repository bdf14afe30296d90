"""The bootstrap particle filter: run the tape from one piece of evidence to the next, and resample in between."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ppl_cf.deadline import check_time
from ppl_cf.inference.taped.tape import Tape

_RESAMPLE_BELOW = 0.5  # the usual share of effective particles
_PROTECTED_SHARE = 0.25  # of the particles, split evenly among the strata whatever their weight


class Stage(NamedTuple):
    """The slots that one site's evidence adds to those of the stages before."""

    slots: list[int]
    reads: list[int]  # from earlier stages
    noises: list[int]
    weights: list[int]


class Start(NamedTuple):
    """Noise that is not drawn from its prior, by island and particle."""

    noise: dict[int, np.ndarray]
    log_ratio: np.ndarray  # of the prior to the proposal density
    strata: np.ndarray | None  # labels, none of which may die out


class Trajectories(NamedTuple):
    """Equally weighted draws from each island, which is a filter of its own."""

    values: dict[int, torch.Tensor]  # by slot, with the islands laid end to end
    origins: np.ndarray  # by island and draw: the first particle that it descends from
    log_evidence: np.ndarray
    is_broken: bool  # whether a living particle met a density that was not a number


class Filter:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.stages = tape, list[Stage]()
        self.made: dict[int, int] = {}  # by slot: the stage that makes it
        self.last_read: dict[int, int] = {}
        for at, (_, weights) in enumerate(groupby(tape.weights, lambda weight: weight.turn)):
            wanted = [weight.slot for weight in weights]
            new = [slot for slot in tape.leading_to(wanted, self.made) if slot not in tape.constants]
            slots = [slot for slot in new if slot in tape.nodes]
            reads = {parent: at for slot in slots for parent in tape.nodes[slot].inputs if parent in self.made}
            self.stages.append(Stage(slots, list(reads), [slot for slot in new if slot not in tape.nodes], wanted))
            self.last_read |= reads
            self.made |= dict.fromkeys(new, at)

    @property
    def widest(self) -> int:
        """The most numbers that a stage computes for one particle."""
        return max(sum(self.tape.examples[slot].numel() for slot in stage.slots) for stage in self.stages)

    def prior_ess(self, count: int, enough: float, rng: np.random.Generator) -> float:
        """What some draws from the prior are worth, given all the evidence or as much as brings that below `enough`."""
        log_weight, ess = np.zeros((1, count)), float(count)
        for _, increment in self._increments({}, count, lambda _, shape: rng.standard_normal(shape)):
            log_weight += np.nan_to_num(increment, nan=-np.inf, neginf=-np.inf)
            if (ess := effective_count(log_weight)[0]) < enough:
                break
        return ess

    def run(
        self,
        shape: tuple[int, int],
        draws: int,
        wanted: Collection[int],
        rng: np.random.Generator,
        start: Start | None = None,
        powers: np.ndarray | None = None,
        tick: Callable[[], object] = object,
    ) -> Trajectories:
        """Filter with `shape` islands and particles, and trace `draws` paths of the wanted slots back from each.

        With `powers`, each island takes the evidence to its own power, and the less it heeds it the wider its noise.
        """
        start = start or Start({}, np.zeros(shape), None)
        widths = None if powers is None else np.repeat(2 - powers, shape[1])

        def noise(slot: int, size: tuple[int, ...]) -> np.ndarray:
            if slot in start.noise:
                return start.noise[slot].reshape(size)[swarm.origins]
            return rng.standard_normal(size) if widths is None else (rng.standard_normal(size).T * widths).T

        swarm, is_broken = _Swarm(np.zeros(shape), np.arange(shape[0] * shape[1]), start), False
        for at, (values, increment) in enumerate(self._increments(swarm.state, swarm.origins.size, noise, wanted)):
            increment = increment.reshape(shape)
            if not np.isfinite(increment.sum()):
                invalid = ~(increment < np.inf)
                is_broken |= bool((swarm.log_weight[invalid] > -np.inf).any())
                increment = np.where(invalid, -np.inf, increment)
            swarm.log_weight += increment if powers is None else increment * powers[:, None]
            if start.noise:  # bit by bit, so that resampling does not undo the proposal before the evidence is in
                swarm.log_weight += start.log_ratio.ravel()[swarm.origins].reshape(shape) / len(self.stages)
            swarm.history[-1].update(values)
            if at < len(self.stages) - 1 and effective_count(swarm.log_weight).mean() < _RESAMPLE_BELOW * shape[1]:
                swarm.resample(rng)
            tick()
        log_evidence = torch.from_numpy(swarm.log_weight).logsumexp(1).numpy() - np.log(shape[1])
        values, origins = swarm.trace_back(draws, rng)
        return Trajectories(values, origins.reshape(-1, draws), log_evidence, is_broken)

    def _increments(
        self, state: dict[int, torch.Tensor], count: int, noise: Callable, wanted: Collection[int] = ()
    ) -> Iterator[tuple[dict[int, torch.Tensor], np.ndarray]]:
        """For each stage, its wanted slots and its log weights. `state` holds what later stages will read."""
        for at, stage in enumerate(self.stages):
            check_time()
            inputs = [state[slot] if self.last_read[slot] > at else state.pop(slot) for slot in stage.reads]
            inputs += [torch.from_numpy(noise(slot, (count, *self.tape.examples[slot].shape))) for slot in stage.noises]
            kept = [slot for slot in (*stage.noises, *stage.slots) if slot in self.last_read or slot in wanted]
            run = torch.vmap(self._run_stage, randomness="different")
            *results, log_weight = run(torch.empty(count), *inputs, stage=stage, kept=kept)
            values = dict(zip(kept, results, strict=True))
            state.update((slot, value) for slot, value in values.items() if slot in self.last_read)
            yield {slot: value for slot, value in values.items() if slot in wanted}, log_weight.numpy()

    def _run_stage(self, _: torch.Tensor, *inputs: torch.Tensor, stage: Stage, kept: list[int]) -> list[torch.Tensor]:
        values, constants = dict(zip((*stage.reads, *stage.noises), inputs, strict=True)), self.tape.constants
        for slot in stage.slots:
            function, parents, _kind = self.tape.nodes[slot]
            values[slot] = function(*[values[parent] if parent in values else constants[parent] for parent in parents])
        first, *others = (values[slot] for slot in stage.weights)
        return [*(values[slot] for slot in kept), sum(others, first)]


@dataclass
class _Swarm:
    """The particles of all islands, and their genealogy."""

    log_weight: np.ndarray  # by island and particle; their mean weight estimates the evidence
    origins: np.ndarray
    start: Start
    state: dict[int, torch.Tensor] = field(default_factory=dict)
    history: list[dict[int, torch.Tensor]] = field(default_factory=lambda: [{}])  # one for each generation
    parents: list[np.ndarray] = field(default_factory=list)

    def resample(self, rng: np.random.Generator) -> None:
        shape = self.log_weight.shape
        weights, peak = _scaled(self.log_weight)
        totals = weights.sum(axis=1, keepdims=True)
        if self.start.strata is None:
            picks = _systematic(weights, shape[1], rng)
            with np.errstate(divide="ignore"):
                self.log_weight[:] = peak + np.log(totals / shape[1])
        else:
            shares = (1 - _PROTECTED_SHARE) * weights / totals.clip(min=1) + _PROTECTED_SHARE * self._even_by_stratum()
            picks = _systematic(shares, shape[1], rng)
            self.log_weight = (
                (self.log_weight - np.log(shares.clip(min=1e-300) * shape[1])).ravel()[picks].reshape(shape)
            )
        index = torch.from_numpy(picks)
        self.state.update({slot: values.index_select(0, index) for slot, values in self.state.items()})
        self.origins = self.origins[picks]
        self.parents.append(picks.astype(np.int32))
        self.history.append({})

    def _even_by_stratum(self) -> np.ndarray:
        """Shares that follow the weights within each stratum of an island, and are equal between its living strata."""
        assert self.start.strata is not None
        (islands, size), count = self.log_weight.shape, self.start.strata.max() + 1
        labels = self.start.strata.ravel()[self.origins] + np.repeat(count * np.arange(islands), size)
        peaks = np.full(islands * count, np.finfo(float).min)
        np.maximum.at(peaks, labels, self.log_weight.ravel())
        weights = np.exp(self.log_weight.ravel() - peaks[labels])
        shares = (weights / np.bincount(labels, weights).clip(min=1)[labels]).reshape(islands, size)
        return shares / shares.sum(axis=1, keepdims=True).clip(min=1)

    def trace_back(self, draws: int, rng: np.random.Generator) -> tuple[dict[int, torch.Tensor], np.ndarray]:
        picks, values = _systematic(_scaled(self.log_weight)[0], draws, rng), dict[int, torch.Tensor]()
        while self.history:
            index = torch.from_numpy(picks)
            values |= {slot: column.index_select(0, index) for slot, column in self.history.pop().items()}
            picks = self.parents.pop()[picks] if self.parents else picks
        return values, picks


def effective_count(log_weight: np.ndarray) -> np.ndarray:
    """Kish's effective sample size along the last axis."""
    weights = _scaled(log_weight)[0]
    return weights.sum(-1) ** 2 / np.vecdot(weights, weights).clip(min=1)


def _scaled(log_weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights of at most 1, and the logarithm of what they were divided by."""
    peak = log_weight.max(axis=-1, keepdims=True).clip(min=np.finfo(float).min)
    return np.exp(log_weight - peak), peak


def _systematic(weights: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
    """`draws` places from each row, in proportion to its weights, counted through all the rows."""
    totals = weights.cumsum(axis=1)
    totals[totals[:, -1] == 0] = 1.0  # an island that has died out keeps any one particle
    edges = (totals / totals[:, -1:] * draws + rng.random((len(weights), 1))).astype(int).clip(max=draws)
    return np.repeat(np.arange(weights.size), np.diff(edges, prepend=0).ravel())
