"""A problem as the samplers see it: standard normal noise, and a likelihood over it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import check_particles, joint_values, weigh_events
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.steps import abduct, predict_all
from ppl_cf.language.terms import World
from ppl_cf.model.program import Arrays
from ppl_cf.model.reader import Site
from ppl_cf.model.structure import reach

CELLS_PER_BATCH = 2**24
_STRETCH, _STRETCHED_SHARE = 3.5, 0.06


class Outcomes(NamedTuple):
    """By group and draw: the target, its log weight in each part of the plate, and other variables by label."""

    values: np.ndarray
    log_weight: np.ndarray
    joint: dict[str, np.ndarray]


class NoiseSpace:
    """The noise that the evidence bears on, as points with axes for the case, the draw and the dimension.

    A *case* is one part of the plate in one group: a posterior of its own. The rest of the noise keeps its prior, and
    is drawn only when the target is wanted.
    """

    def __init__(self, problem: Problem, groups: np.ndarray, rng: np.random.Generator) -> None:
        self.problem, self.groups, self.rng = problem, groups, rng
        self.cases = len(groups) * problem.parts
        self.spans_worlds = any(variable.world for variable in problem.event_variables)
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
        self.immovable = [name for name in problem.drawn_sites() if name in bearing]
        self.sizes = self._sizes(self.active)
        self.dimension = max(sum(self.sizes), 1)

    def prior(self, draws: int) -> np.ndarray:
        return self.rng.standard_normal((self.cases, draws, self.dimension))

    def _sizes(self, keys: list[tuple[str, World]]) -> list[int]:
        return [math.prod(self.problem.noise_shape(name)) // self.problem.parts for name, _ in keys]

    def propose(self, keys: list[tuple[str, World]], draws: int) -> tuple[np.ndarray, np.ndarray]:
        """Points for some of the noise, and their log ratio of prior to proposal density.

        A rare value of a discrete site can decide a mean. So a few points have one such noise stretched.
        """
        sizes, sites = self._sizes(keys), [self.problem.sites[name] for name, _ in keys]
        points = self.rng.standard_normal((self.cases, draws, max(sum(sizes), 1)))
        rare = np.flatnonzero(np.repeat(list(map(_may_have_rare_values, sites)), sizes))
        if not len(rare):
            return points, np.zeros(points.shape[:2])
        case, draw = np.nonzero(self.rng.random(points.shape[:2]) < _STRETCHED_SHARE)
        points[case, draw, self.rng.choice(rare, len(case))] *= _STRETCH
        ratios = np.exp(0.5 * (1 - _STRETCH**-2) * points[..., rare] ** 2).mean(axis=-1) / _STRETCH
        return points, -np.log(1 - _STRETCHED_SHARE + _STRETCHED_SHARE * ratios)

    def likelihood(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood, and the distance from the hard evidence, by case and draw."""
        parts = []
        for particles in self._batches(points, complete=False, weighted=False):
            weights = np.stack(np.broadcast_arrays(particles.log_weight, particles.violation), axis=-1)
            parts.append(weights.reshape(len(self.groups), -1, self.problem.parts, 2))
        log_likelihood, violation = np.concatenate(parts, axis=1).transpose(3, 0, 2, 1).reshape(2, self.cases, -1)
        usable = np.isfinite(log_likelihood)
        return np.where(usable, log_likelihood, 0.0), np.where(usable, violation, violation + 1)

    def outcomes(self, points: np.ndarray, weighted: bool = True) -> Outcomes:
        """Take each point through abduction, action and prediction. Unless `weighted`, the rest is from the prior."""
        problem, parts = self.problem, []
        for particles in self._batches(points, complete=True, weighted=weighted):
            check_particles(problem, particles)
            arrays = {None: particles.evaluate(problem.question.target), "": particles.final_log_weight} | joint_values(
                problem, particles
            )
            parts.append({key: array.reshape(len(self.groups), -1, *array.shape[1:]) for key, array in arrays.items()})
        whole = {key: np.concatenate([part[key] for part in parts], axis=1) for key in parts[0]}
        return Outcomes(whole.pop(None), whole.pop(""), whole)  # type: ignore[arg-type]

    def _batches(self, points: np.ndarray, complete: bool, weighted: bool) -> Iterator[Particles]:
        problem = self.problem
        step = max(CELLS_PER_BATCH // (problem.cells * len(self.groups)), 1)
        for start in range(0, points.shape[1], step):
            particles = abduct(problem, self._particles(points[:, start : start + step], complete, weighted))
            if complete or self.spans_worlds:
                particles = predict_all(problem, particles)
            yield weigh_events(problem, particles)

    def _particles(self, points: np.ndarray, complete: bool, weighted: bool) -> Particles:
        draws = points.shape[1]
        noise, log_weight = self._by_site(self.active, points), np.zeros((self.cases, draws))
        if weighted:
            rest, log_weight = self.propose(self.passive, draws)
            noise |= self._by_site(self.passive, rest)
        elif complete:
            size = sum(self._sizes(self.passive))
            noise |= self._by_site(self.passive, self.rng.standard_normal((self.cases, draws, size)))
        by_unit = self.by_group(log_weight).reshape(-1, self.problem.parts)
        return Particles(np.repeat(self.groups, draws), noise, log_weight=by_unit)

    def _by_site(self, keys: list[tuple[str, World]], points: np.ndarray) -> Arrays:
        problem = self.problem
        by_unit = points.reshape(len(self.groups), problem.parts, *points.shape[1:]).swapaxes(1, 2)
        blocks = zip(keys, np.split(by_unit, np.cumsum(self._sizes(keys), dtype=int), axis=-1), strict=False)
        return {key: block.reshape(-1, *problem.noise_shape(key[0])) for key, block in blocks}

    def by_group(self, by_case: np.ndarray) -> np.ndarray:
        """From axes (case, draw) to (group, draw, part of the plate)."""
        return by_case.reshape(len(self.groups), self.problem.parts, -1).swapaxes(1, 2)


def _may_have_rare_values(site: Site) -> bool:
    return bool(site.categories) and (site.probs is None or site.probs.min(where=site.probs > 0, initial=1) < 1e-3)


def with_error(estimate: Estimate, mcse: np.ndarray, ess: np.ndarray, problem: Problem) -> Estimate:
    """Attach an error bar. Draws of a discrete target that all agree still leave room for a rarer value."""
    whole_numbers = bool(problem.free_noise()) and (estimate.values == np.round(estimate.values)).all()
    floor = 1 / np.maximum(ess, 1) if whole_numbers else np.zeros_like(ess)
    return replace(estimate, mcse=np.maximum(mcse, floor.reshape(floor.shape + (1,) * (mcse.ndim - floor.ndim))))
