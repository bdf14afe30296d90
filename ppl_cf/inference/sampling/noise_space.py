"""A problem as the samplers see it: standard normal noise, and a likelihood over it."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_cf.errors import QueryError
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import Undefined, check_particles, joint_values, weigh_events
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.sampling.prior import ANYWHERE, Cells, StretchedPrior
from ppl_cf.inference.steps import abduct, predict_all
from ppl_cf.language.terms import World
from ppl_cf.model.program import Arrays, ModelFailure
from ppl_cf.model.structure import reach

CELLS_PER_BATCH = 2**23
_RARE = 1e-3  # a likelier value is drawn often enough as it is
_UNCOMMON = 0.2  # several values that are less likely than this may be rare together
_FEW_NOISES, _MANY_NOISES = 32, 4096  # among more, a continuous one, or any, is stretched too seldom to help


class Outcomes(NamedTuple):
    """By group and draw: the target, its log weight in each part of the plate, and other variables by label."""

    values: np.ndarray
    log_weight: np.ndarray
    joint: dict[str, np.ndarray]


class NoiseSpace:
    """The noise that the evidence bears on, as points with axes for the case, the draw and the dimension.

    A *case* is one part of the plate in one group: a posterior of its own. The rest of the noise keeps its prior, and
    is drawn only when the target is wanted. If the space `is_whole`, there is no such rest.
    """

    def __init__(self, problem: Problem, groups: np.ndarray, rng: np.random.Generator, is_whole: bool = False) -> None:
        self.problem, self.groups, self.rng = problem, groups, rng
        self.cases = len(groups) * problem.parts
        self.spans_worlds = is_whole or any(variable.world for variable in problem.event_variables)
        evidence = problem.scored | {variable.name for variable in problem.event_variables}
        bearing = reach(evidence, lambda name: problem.sites[name].parents)
        self.active: list[tuple[str, World]] = []
        self.passive: list[tuple[str, World]] = []
        for key in (key for key in problem.free_noise() if problem.has_noise(key[0])):
            bears = key[0] in bearing and key[0] not in problem.known and not key[1]
            everything = self.spans_worlds or (
                problem.structure.opaque and evidence and key[0] not in problem.known and not key[1]
            )
            (self.active if bears or everything or key[0] in problem.solving.choosers else self.passive).append(key)
        # These can be drawn from their prior, and nothing else.
        self.immovable = [name for name in problem.drawn_sites() if is_whole or name in bearing]
        self.sizes = self._sizes(self.active)
        self.dimension = max(sum(self.sizes), 1)
        self.runs_far_out = True  # until the model fails there

    def prior(self, draws: int) -> np.ndarray:
        return self.rng.standard_normal((self.cases, draws, self.dimension))

    def _sizes(self, keys: list[tuple[str, World]]) -> list[int]:
        return [math.prod(self.problem.noise_shape(name)) // self.problem.parts for name, _ in keys]

    def cells_of(self, keys: list[tuple[str, World]]) -> list[Cells | None]:
        """For each dimension of some noise, the stretches that pick a discrete value. None if it is continuous."""
        found: list[Cells | None] = []
        for (name, _), size in zip(keys, self._sizes(keys), strict=True):
            site = self.problem.sites[name]
            rows = None if site.probs is None else np.unique(site.probs.reshape(-1, site.categories), axis=0)
            found += [
                Cells(rows[0]) if rows is not None and len(rows) == 1 else ANYWHERE if site.discrete else None
            ] * size
        return found

    @property
    def has_rare_rest(self) -> bool:
        """Whether a discrete site that no evidence bears on is known to have a rare value."""
        return any(cells and 0 < cells.least < _RARE for cells in self.cells_of(self.passive))

    def stretched(self, keys: list[tuple[str, World]]) -> StretchedPrior:
        """The proposal for some of the noise."""
        if (size := sum(self._sizes(keys))) > _MANY_NOISES:
            return StretchedPrior(size, {})
        dimensions, stretched = self.cells_of(keys), defaultdict(list)
        is_listed = np.repeat([bool(self.problem.sites[name].categories) for name, _ in keys], self._sizes(keys))
        least = np.array([cells.least if cells else 1.0 for cells in dimensions])
        are_rare_together = len(dimensions) <= _FEW_NOISES and least[least < _UNCOMMON].prod() < _RARE
        for axis, cells in enumerate(dimensions):
            if is_listed[axis] and cells:
                is_rare = least[axis] < (_UNCOMMON if are_rare_together else _RARE)
            else:
                is_rare = self.runs_far_out and (cells is not None or len(dimensions) <= _FEW_NOISES)
            if is_rare:
                stretched[cells or ANYWHERE].append(axis)
        return StretchedPrior(max(len(dimensions), 1), stretched)

    def _propose(self, keys: list[tuple[str, World]], draws: int) -> tuple[np.ndarray, np.ndarray]:
        prior = self.stretched(keys)
        points = prior.draw(self.cases, draws, self.rng)
        log_ratio = prior.log_ratio(points)
        # The ratios average 1. Making them do so exactly keeps their noise out of the evidence's probability.
        return points, log_ratio - np.log(np.exp(log_ratio).mean(axis=1, keepdims=True))

    def any_in_group(self, by_case: np.ndarray) -> np.ndarray:
        return np.asarray(by_case.reshape(len(self.groups), -1).any(axis=1))

    def weighed(self, points: np.ndarray, problem: Problem | None = None) -> Particles:
        """One batch of points, weighed by the evidence, with the rest of the noise at 0."""
        return self._through(problem or self.problem, self._particles(points, {}), self.spans_worlds)

    def likelihood(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood, and the distance from the hard evidence, by case and draw."""
        parts = []
        for batch in self._batches(points.shape[1]):
            particles = self.weighed(points[:, batch])
            weights = np.stack(np.broadcast_arrays(particles.log_weight, particles.violation), axis=-1)
            parts.append(weights.reshape(len(self.groups), -1, self.problem.parts, 2))
        log_likelihood, violation = np.concatenate(parts, axis=1).transpose(3, 0, 2, 1).reshape(2, self.cases, -1)
        usable = np.isfinite(log_likelihood)
        return np.where(usable, log_likelihood, 0.0), np.where(usable, violation, violation + 1)

    def prior_outcomes(self, draws: int) -> Outcomes:
        return self._short_of_failing(lambda: self._outcomes(*self._propose(self.active, draws), is_exploring=False))

    def outcomes(self, points: np.ndarray, log_ratio: np.ndarray | None = None, is_exploring: bool = False) -> Outcomes:
        """Take each point through abduction, action and prediction.

        `log_ratio` is that of the prior's density to that of the points' proposal. Without it, no draw is weighted.
        Points that `is_exploring` were aimed at the edges of what is possible, so a broken density only rules them out.
        """
        return self._short_of_failing(lambda: self._outcomes(points, log_ratio, is_exploring))

    def _short_of_failing(self, work: Callable[[], Outcomes]) -> Outcomes:
        """A model need not be defined where its prior has next to no mass. If it is not, stay nearer."""
        if self.runs_far_out:
            with suppress(ModelFailure, Undefined, QueryError):
                outcomes = work()
                values, is_possible = outcomes.values, (outcomes.log_weight > -np.inf).any(axis=2)
                if np.isfinite(values).all() or np.isfinite(values[is_possible]).all():
                    return outcomes
            self.runs_far_out = False
        return work()

    def _outcomes(self, points: np.ndarray, log_ratio: np.ndarray | None, is_exploring: bool) -> Outcomes:
        problem, draws, parts = self.problem, points.shape[1], []
        for batch in self._batches(draws):
            count = len(range(draws)[batch])
            if log_ratio is None:
                rest = self.rng.standard_normal((self.cases, count, sum(self._sizes(self.passive))))
                ratio = np.zeros((self.cases, count))
            else:
                rest, ratio = self._propose(self.passive, count)
                ratio = ratio + log_ratio[:, batch]
            particles = self._particles(points[:, batch], self._by_site(self.passive, rest))
            particles = self._through(problem, particles, every_world=True)
            if is_exploring:
                particles = particles.weighed(violation=~(np.asarray(particles.log_weight) < np.inf) * 1.0)
            check_particles(problem, particles)
            arrays = [particles.evaluate(problem.question.target), particles.final_log_weight]
            joint = joint_values(problem, particles)
            values, log_weight, *others = (
                array.reshape(len(self.groups), count, *array.shape[1:]) for array in (*arrays, *joint.values())
            )
            parts.append((values, log_weight + self.by_group(ratio), *others))
        values, log_weight, *others = (np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
        return Outcomes(values, log_weight, dict(zip(joint, others, strict=True)))

    def _batches(self, draws: int) -> list[slice]:
        step = max(CELLS_PER_BATCH // (self.problem.cells * len(self.groups)), 1)
        return [slice(start, start + step) for start in range(0, draws, step)]

    @staticmethod
    def _through(problem: Problem, particles: Particles, every_world: bool) -> Particles:
        particles = abduct(problem, particles)
        return weigh_events(problem, predict_all(problem, particles) if every_world else particles)

    def _particles(self, points: np.ndarray, rest: Arrays) -> Particles:
        group = np.repeat(self.groups, points.shape[1])
        noise = self._by_site(self.active, points) | rest
        return Particles(group, noise, log_weight=np.zeros((len(group), self.problem.parts)))

    def _by_site(self, keys: list[tuple[str, World]], points: np.ndarray) -> Arrays:
        problem = self.problem
        by_unit = points.reshape(len(self.groups), problem.parts, *points.shape[1:]).swapaxes(1, 2)
        blocks = zip(keys, np.split(by_unit, np.cumsum(self._sizes(keys), dtype=int), axis=-1), strict=False)
        return {key: block.reshape(-1, *problem.noise_shape(key[0])) for key, block in blocks}

    def by_group(self, by_case: np.ndarray) -> np.ndarray:
        """From axes (case, draw) to (group, draw, part of the plate)."""
        return by_case.reshape(len(self.groups), self.problem.parts, -1).swapaxes(1, 2)


def log_prior(points: np.ndarray) -> np.ndarray:
    return -0.5 * (np.einsum("...d,...d->...", points, points) + points.shape[-1] * math.log(2 * math.pi))


def with_error(estimate: Estimate, mcse: np.ndarray, ess: np.ndarray, problem: Problem) -> Estimate:
    """Attach an error bar. Draws of a discrete target that all agree still leave room for a rarer value."""
    whole_numbers = bool(problem.free_noise()) and (estimate.values == np.round(estimate.values)).all()
    floor = 1 / np.maximum(ess, 1) if whole_numbers else np.zeros_like(ess)
    return replace(estimate, mcse=np.maximum(mcse, floor.reshape(floor.shape + (1,) * (mcse.ndim - floor.ndim))))
