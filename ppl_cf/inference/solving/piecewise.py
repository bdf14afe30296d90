"""Exact evidence on a site that is not simply monotone in one noise, such as `minimum(a, b)`, `abs(u)` or `u % 24`.

The values that fit form a surface in the space of the noise, which may have several sheets, and may run parallel to
some axes. So each unit moves along one axis, chosen at random, to one of the points where it meets the surface. By the
co-area formula, that point weighs its density over the sum of the slopes along all the axes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.evidence import Atom, Unsolved, by_part
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, Stage
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.solving.probing import computed, holding, of_each_element, run_at
from ppl_cf.inference.solving.roots import COARSE, FINE, FlatAtZero, Tolerance, TooManyRoots, Transect, find_roots
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach

_POINTS_PER_BATCH = 2**22
_USUAL_POINTS = 256  # for one equation
_CELLS_PER_RUN = 2**23
_NUDGE = 0.01  # of a noise
_FINE_STEP = 1e-5  # of a noise
_SLOPE_ULPS = 1e4  # a difference of this many units in the last place gives a slope to four digits
_ROUNDING = 4  # units in the last place


class _BatchTooLarge(Exception):
    pass


def _check_size(points: int, target: np.ndarray) -> None:
    if points * target.size > _POINTS_PER_BATCH and len(target) > 1:
        raise _BatchTooLarge


def search(site: str, noises: list[str], others: list[str], is_monotone: bool) -> Stage:
    return lambda problem, particles, solved: Search(problem, site, noises, others, is_monotone)(particles, solved)


@dataclass
class Search:
    """An observed site, the noises that may be moved to fit it, and the other continuous noises behind it."""

    problem: Problem
    site: str
    noises: list[str]
    others: list[str]
    is_monotone: bool  # smooth and monotone, or else constant, in each of `noises`

    def __call__(self, particles: Particles, solved: Arrays) -> Particles:
        size = math.prod(self.problem.sites[self.site].shape)
        parts, atoms = [], np.zeros(self.problem.solving.targets[self.site].shape, dtype=bool)
        start, step = (
            0,
            max(min(_POINTS_PER_BATCH // size, 8 * _POINTS_PER_BATCH // self.problem.cells) // _USUAL_POINTS, 1),
        )
        while start < len(particles):
            rows = np.arange(start, min(start + step, len(particles)))
            try:
                parts.append(self._move(particles.take(rows), {name: values[rows] for name, values in solved.items()}))
            except _BatchTooLarge:
                step = max(len(rows) // 4, 1)
                continue
            except FlatAtZero as flat:
                np.logical_or.at(atoms, particles.group[rows] // self.problem.draw_count, flat.where)
            except TooManyRoots:
                raise TooLargeError(
                    f"The evidence on {self.site!r} has too many solutions to list. Observe an interval, or give its "
                    "noise a narrower distribution."
                ) from None
            start += step
        if atoms.any():
            raise Atom(self.site, atoms)
        log_weight, *moved = map(np.concatenate, zip(*parts, strict=True))
        per_part, rootless = self.site in self.problem.per_part, log_weight == -np.inf
        particles = replace(
            particles, noise=particles.noise | {(name, FACTUAL): z for name, z in zip(self.noises, moved, strict=True)}
        )
        return particles.weighed(
            by_part(self.problem, np.where(rootless, 0.0, log_weight), per_part),
            by_part(self.problem, rootless, per_part),
        )

    def _move(self, particles: Particles, solved: Arrays) -> tuple[np.ndarray, ...]:
        """The log weight, and the new values of the noises, by particle and element."""
        problem = self.problem
        target = problem.rows_of(problem.solving.targets, particles.group)[self.site]
        starts = [particles.noise.get((name, FACTUAL), np.zeros(target.shape)) for name in self.noises]
        chooser = particles.noise.get((self.site, FACTUAL))
        level = np.zeros(target.shape) if chooser is None else torch.special.ndtr(torch.tensor(chooser)).numpy()
        axis, lot = np.divmod(0.999999 * level * len(starts), 1)
        if self.others:
            self._check_others_are_idle(particles, solved, starts, ~np.isnan(target))
        first, copy_of = self._distinct(particles, solved)
        own = particles.take(first), {name: values[first] for name, values in solved.items()}
        own_starts = [start[first] for start in starts]
        try:
            roots, slopes = self._roots(*own, own_starts, axis[first], target[first])
        except FlatAtZero as flat:
            # Another noise may have hit the value by rounding. A value with a probability of its own survives a nudge.
            nudge = _NUDGE * flat.where.reshape(len(first), -1).any(axis=1)
            others = {key: (z.T + nudge * (key[0] in self.others)).T for key, z in own[0].noise.items()}
            nudged = [start + _NUDGE * flat.where for start in own_starts]
            try:
                roots, slopes = self._roots(replace(own[0], noise=others), own[1], nudged, axis[first], target[first])
            except FlatAtZero as still:
                raise FlatAtZero(still.where[copy_of]) from None
        _check_size(len(roots), target)
        roots, slopes = roots[:, copy_of], slopes[:, copy_of]
        found, roots = ~np.isnan(roots), np.nan_to_num(roots)
        if (chooser is None and (found.sum(axis=0) > 1).any()) or (found & ~(slopes > 0)).any():
            raise Unsolved([self.site])
        with np.errstate(all="ignore"):
            log_weights = np.where(found, -0.5 * (roots**2 + math.log(2 * math.pi)) - np.log(slopes), -np.inf)
            # Other evidence may favour a root that is unlikely by itself, so half of the choice is even.
            likely = np.exp(log_weights - log_weights.max(axis=0))
            chances = np.nan_to_num(likely / likely.sum(axis=0) + found / found.sum(axis=0)) / 2
            pick = (chances.cumsum(axis=0) > 0.999999 * lot).argmax(axis=0)[None]
            root, log_weight, chance = (np.take_along_axis(each, pick, 0)[0] for each in (roots, log_weights, chances))
            log_weight = np.where(chance > 0, log_weight + np.log(len(starts) / chance), -np.inf)
        moved = [np.where((chance > 0) & (axis == at), root, start) for at, start in enumerate(starts)]
        return np.where(np.isnan(target), 0.0, log_weight), *moved

    def _distinct(self, particles: Particles, solved: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """One particle for each different equation, and for every particle the number of its equation."""
        problem, everyone = self.problem, np.arange(len(particles))
        if self.others or len(self.noises) > 1:
            return everyone, everyone
        behind = reach([self.site], lambda name: problem.sites[name].parents, avoid=problem.known - {self.site})
        free = [name for name in behind - {*self.noises} if problem.sites[name].kind == "random"]
        if any(problem.sites[name].parents for name in free):
            return everyone, everyone
        values = run_at(
            problem, particles, {self.noises[0]: np.zeros((1, len(particles), *problem.sites[self.site].shape))}, solved
        ).value
        table = np.column_stack([particles.group, *(values[name].reshape(len(particles), -1) for name in free)])
        return np.unique(table, axis=0, return_index=True, return_inverse=True)[1:]

    def _roots(
        self, particles: Particles, solved: Arrays, starts: list[np.ndarray], axis: np.ndarray, target: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every root along each particle's axis, padded with NaN, and the sum of the slopes there."""
        problem, scale = self.problem, self.problem.solving.scales[self.site]
        watched, particles = replace(problem, is_watched=True), holding(problem, particles, self.noises, solved)

        def placed(points: np.ndarray) -> list[np.ndarray]:
            return [np.where(axis == at, points, start) for at, start in enumerate(starts)]

        def gap(points: np.ndarray) -> np.ndarray:
            _check_size(len(points), target)
            return self._values(particles, solved, placed(points)) - target

        def curve(points: np.ndarray) -> Transect:
            _check_size(len(points), target)
            run = run_at(watched, particles, dict(zip(self.noises, placed(points), strict=True)), solved)
            guards, phases = (of_each_element(part, points.shape) for part in (run.guard, run.phase))
            return Transect(computed(run, self.site, points.shape) - target, guards, phases)

        rounding = _ROUNDING * scale.eps * np.abs(target)
        tolerance = Tolerance(rounding, problem.tolerance(self.site, target), max(16 * scale.step**3, 1e-9))
        roots = find_roots(gap, curve, tolerance, COARSE if self.is_monotone else FINE)
        return roots, self._slopes(particles, solved, placed(np.nan_to_num(roots)))

    def _values(self, particles: Particles, solved: Arrays, points: list[np.ndarray]) -> np.ndarray:
        """What the site's mechanism gives. Each noise has an array by point, particle and element."""
        step, values = max(_CELLS_PER_RUN // (self.problem.cells * len(particles)), 1), []
        for start in range(0, len(points[0]), step):
            some = {name: z[start : start + step] for name, z in zip(self.noises, points, strict=True)}
            run = run_at(self.problem, particles, some, solved)
            values.append(computed(run, self.site, some[self.noises[0]].shape))
        return np.concatenate(values)

    @np.errstate(invalid="ignore")
    def _slopes(self, particles: Particles, solved: Arrays, points: list[np.ndarray]) -> np.ndarray:
        """The sum of the absolute slopes along the axes."""
        scale = self.problem.solving.scales[self.site]

        def by_differences(step: np.ndarray | float) -> np.ndarray:
            nudged = [
                np.concatenate([z + sign * step * (axis == at) for axis in range(len(points)) for sign in (-1, 1)])
                for at, z in enumerate(points)
            ]
            values = self._values(particles, solved, nudged).reshape(len(points), 2, *points[0].shape)
            return np.abs(values[:, 1] - values[:, 0]).sum(axis=0) / (2 * step)

        slopes = by_differences(scale.step)
        if scale.step < _FINE_STEP:
            return slopes
        # Rounding forced a wide step, which may span a narrow bump. Where the slope is steep, a shorter one will do.
        rounding = scale.eps * max(scale.size, scale.spread)
        return by_differences(np.fmin(scale.step, _SLOPE_ULPS * rounding / np.maximum(slopes, scale.spread)))

    def _check_others_are_idle(
        self, particles: Particles, solved: Arrays, starts: list[np.ndarray], seen: np.ndarray
    ) -> None:
        """Where only a noise that may not be moved has a say, part of the surface is out of reach."""
        points = [start[None] for start in starts]
        flat = seen & (self._slopes(particles, solved, points)[0] == 0)
        if flat.any():
            nudged = {key: z + _NUDGE * (key[0] in self.others) for key, z in particles.noise.items()}
            before, after = (
                self._values(each, solved, points)[0] for each in (particles, replace(particles, noise=nudged))
            )
            if (flat & (np.abs(after - before) > 0)).any():
                raise Unsolved([self.site])
