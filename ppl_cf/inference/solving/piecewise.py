"""Exact evidence on a site that is not simply monotone in one noise, such as `minimum(a, b)`, `abs(u)` or `u % 24`.

The values that fit form a surface in the space of the noise, which may have several sheets, and may run parallel to
some axes. So each unit moves along one axis, chosen at random, to one of the points where it meets the surface. By the
co-area formula, that point weighs its density over the sum of the slopes along all the axes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ppl_cf.inference.evidence import Atom, Unsolved, by_part
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, Stage
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.solving.probing import computed, run_at
from ppl_cf.inference.solving.roots import COARSE, FINE, FlatAtZero, TooManyRoots, find_roots
from ppl_cf.model.program import Arrays

_POINTS_PER_BATCH = 2**20
_ROUNDING = 4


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
        step = max(min(_POINTS_PER_BATCH // size, 16 * _POINTS_PER_BATCH // self.problem.cells) // FINE.points, 1)
        parts, atoms = [], np.zeros(self.problem.solving.targets[self.site].shape, dtype=bool)
        for start in range(0, len(particles), step):
            rows = np.arange(start, min(start + step, len(particles)))
            try:
                parts.append(self._move(particles.take(rows), {name: values[rows] for name, values in solved.items()}))
            except FlatAtZero as flat:
                np.logical_or.at(atoms, particles.group[rows] // self.problem.draw_count, flat.where)
            except TooManyRoots:
                raise Unsolved([self.site]) from None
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
        """The log weight, and the new values of the noises, by unit and element."""
        problem = self.problem
        target = problem.rows_of(problem.solving.targets, particles.group)[self.site]
        starts = [particles.noise.get((name, FACTUAL), np.zeros(target.shape)) for name in self.noises]
        chooser = particles.noise.get((self.site, FACTUAL))
        level = np.zeros(target.shape) if chooser is None else torch.special.ndtr(torch.tensor(chooser)).numpy()
        axis, lot = np.divmod(0.999999 * level * len(starts), 1)

        def placed(points: np.ndarray) -> list[np.ndarray]:
            return [np.where(axis == at, points, start) for at, start in enumerate(starts)]

        def gap(points: np.ndarray) -> np.ndarray:
            return self._values(particles, solved, placed(points)) - target

        if self.others:
            self._check_others_are_idle(particles, solved, starts, ~np.isnan(target))
        how = COARSE if self.is_monotone else FINE
        roots = find_roots(
            gap,
            _ROUNDING * problem.solving.scales[self.site].eps * np.abs(target),
            problem.tolerance(self.site, target),
            how,
        )
        found = ~np.isnan(roots)
        if chooser is None and (found.sum(axis=0) > 1).any():
            raise Unsolved([self.site])
        roots = np.nan_to_num(roots)
        slopes = self._slopes(particles, solved, placed(roots))
        if (found & ~(slopes > 0)).any():
            raise Unsolved([self.site])
        with np.errstate(all="ignore"):
            log_weights = np.where(found, -0.5 * (roots**2 + math.log(2 * math.pi)) - np.log(slopes), -np.inf)
            # Other evidence may favour a root that is unlikely by itself, so half of the choice is even.
            likely = np.exp(log_weights - log_weights.max(axis=0))
            chances = np.nan_to_num(likely / likely.sum(axis=0) + found / found.sum(axis=0)) / 2
            pick = (chances.cumsum(axis=0) > 0.999999 * lot).argmax(axis=0)[None]
            root, log_weight, chance = (np.take_along_axis(each, pick, 0)[0] for each in (roots, log_weights, chances))
            log_weight = np.where(chance > 0, log_weight + np.log(len(starts) / chance), -np.inf)
        moved = [np.where(chance > 0, new, start) for new, start in zip(placed(root), starts, strict=True)]
        return np.where(np.isnan(target), 0.0, log_weight), *moved

    def _values(self, particles: Particles, solved: Arrays, points: list[np.ndarray]) -> np.ndarray:
        """What the site's mechanism gives. Each noise has an array by point, unit and element."""
        run = run_at(self.problem, particles, dict(zip(self.noises, points, strict=True)), solved)
        return computed(run, self.site, points[0].shape)

    def _slopes(self, particles: Particles, solved: Arrays, points: list[np.ndarray]) -> np.ndarray:
        """The sum of the absolute slopes along the axes."""
        step = self.problem.solving.scales[self.site].step
        nudged = [
            np.concatenate([z + sign * step * (axis == at) for axis in range(len(points)) for sign in (-1, 1)])
            for at, z in enumerate(points)
        ]
        values = self._values(particles, solved, nudged).reshape(len(points), 2, *points[0].shape)
        return np.abs(values[:, 1] - values[:, 0]).sum(axis=0) / (2 * step)

    def _check_others_are_idle(
        self, particles: Particles, solved: Arrays, starts: list[np.ndarray], seen: np.ndarray
    ) -> None:
        """Where only a noise that may not be moved has a say, part of the surface is out of reach."""
        points = [start[None] for start in starts]
        flat = seen & (self._slopes(particles, solved, points)[0] == 0)
        if flat.any():
            nudged = {key: z + 0.01 * (key[0] in self.others) for key, z in particles.noise.items()}
            before, after = (
                self._values(each, solved, points)[0] for each in (particles, replace(particles, noise=nudged))
            )
            if (flat & (np.abs(after - before) > 0)).any():
                raise Unsolved([self.site])
