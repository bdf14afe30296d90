"""Try each unit at several settings of its noise, in one run of the factual world."""

from dataclasses import replace

import numpy as np

from ppl_cf.inference.particles import Particles, Run, tiled
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach


def run_at(problem: Problem, particles: Particles, points: dict[str, np.ndarray], solved: Arrays) -> Run:
    """`points` holds some sites' normal noise, by point, unit and element. The record has a row for each pair."""
    count = len(next(iter(points.values())))
    trial = particles.repeated(count)
    noise = {(name, FACTUAL): z.reshape(len(trial), *z.shape[2:]) for name, z in points.items()}
    evidence = problem.evidence_of(trial.group) | tiled(solved, count)
    return run_conditioned(problem.probed, replace(trial, noise=trial.noise | noise), evidence)


def holding(problem: Problem, particles: Particles, noises: list[str], solved: Arrays) -> Particles:
    """With values for the random sites that some noises cannot move, so that a search does not work them out again."""
    moved = reach(noises, problem.structure.children().__getitem__) | problem.observed | solved.keys()
    still = [name for name in problem.scope.needed[FACTUAL] - moved if problem.sites[name].kind == "random"]
    if not still:
        return particles
    values = run_conditioned(problem.probed, particles, problem.evidence_of(particles.group) | solved).value
    return replace(particles, chosen={(name, FACTUAL): values[name] for name in still} | particles.chosen)


def computed(run: Run, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """What an observed site's mechanism gave, by point, unit and element. NaN if no run reached it."""
    return run.computed[name].reshape(shape) if name in run.computed else np.full(shape, np.nan)


def of_each_element(guards: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    """Those guards that lead with a site's axes, by point, particle and element, and listed along a last axis."""
    own = [guard.reshape(*shape, -1) for guard in guards.values() if guard.shape[1 : len(shape) - 1] == shape[2:]]
    return np.concatenate([np.empty((*shape, 0)), *own], axis=-1)
