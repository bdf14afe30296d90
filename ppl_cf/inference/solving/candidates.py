"""The noises that an observed site could be solved for, and what moving each of them does to it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.solving.inversion import GRID, Equation, draw_beforehand, probe, spread
from ppl_cf.inference.solving.probing import run_at
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach

MAX_CANDIDATES = 6
_FINE_GRID = np.linspace(-5, 5, 257)


@dataclass
class NoiseTrial:
    """What moving one noise does to a site."""

    equation: Equation
    is_elementwise: bool
    is_line: bool
    is_monotone: bool  # or else constant
    always_moves: bool
    effect: float


class Paths(NamedTuple):
    """Those of a site's ancestors from which the way to it may have a corner or a jump, or may turn round."""

    kinked: set[str]
    turned: set[str]


def paths_to(problem: Problem, name: str, ancestors: set[str]) -> Paths:
    reader, sites, causes = problem.structure.reader, problem.sites, problem.structure.causes

    def behind(names: Iterable[str]) -> set[str]:
        return reach(names, causes, avoid=problem.known)

    kinks = [each for each in ancestors if each in reader.kinked or each in reader.escaped or sites[each].discrete]
    # A noise can also meet itself by way of two sites, or of two parameters of one distribution.
    uses = Counter(cause for each in (name, *ancestors) for cause in causes(each))
    turns = [each for each in ancestors if each in reader.turned or uses[each] > 1]
    turns += [cause for each in ancestors if sites[each].kind == "random" for cause in causes(each)]
    return Paths(behind(kinks), behind(kinks + turns))


def own_noise(problem: Problem, name: str, sources: set[str], users: Counter[str]) -> list[str]:
    """The noises that reach no other observed site, and have an element for each of this one's. The nearest first."""
    shape, direct = problem.sites[name].shape, problem.structure.causes(name)
    own = [problem.sites[noise] for noise in sources if users[noise] == 1 and noise not in problem.observed]
    names = [noise.name for noise in own if noise.shape == shape and not noise.event_dim]
    return sorted(names, key=lambda noise: (noise not in direct, -problem.order[noise]))


def try_candidates(
    problem: Problem, particles: Particles, candidates: dict[str, list[str]], paths: dict[str, Paths]
) -> dict[str, list[NoiseTrial]]:
    trials: dict[str, list[NoiseTrial]] = {name: [] for name in candidates}
    for rank in range(MAX_CANDIDATES):
        equations = [Equation(name, noises[rank]) for name, noises in candidates.items() if rank < len(noises)]
        if not equations:
            break
        # In plain Python every step may be a kink, and a search is slow, so a close look has to do instead.
        looks_closely = not problem.structure.batched and any(eq.noise in paths[eq.site].turned for eq in equations)
        tried, grid = (particles.take(np.arange(4)), _FINE_GRID) if looks_closely else (particles, GRID / 2)
        # A last point moves every other element, to show whether each element answers to its own noise alone.
        points = [
            np.concatenate([z, np.where(np.arange(z[0, 0].size).reshape(z.shape[2:]) % 2, z[0], z[-1])[None]])
            for z in spread(problem, tried, equations, grid)
        ]
        drawn: Arrays = {}
        results = probe(problem, draw_beforehand(problem, tried, drawn), equations, points, drawn)
        for equation, z, (noise, value) in zip(equations, points, results, strict=True):
            trial = _judge(problem, equation, z, noise, value, strictly=looks_closely)
            # A few points can show that a smooth function is a line, but not that a curve never turns.
            trial.is_line &= looks_closely or equation.noise not in paths[equation.site].kinked
            trial.is_monotone &= looks_closely or equation.noise not in paths[equation.site].turned
            is_unproved = (trial.is_line or trial.is_monotone) and equation.noise in paths[equation.site].turned
            if is_unproved and _moves_a_guard(problem, tried, equation, z, drawn):
                trial.is_line = trial.is_monotone = False
            trials[equation.site].append(trial)
    return trials


def _moves_a_guard(problem: Problem, particles: Particles, equation: Equation, z: np.ndarray, drawn: Arrays) -> bool:
    """Whether the noise reaches an operation that could switch or peak between the points that were tried."""
    run = run_at(replace(problem, is_watched=True), particles, {equation.noise: z[[0, -2]]}, drawn)
    ends = (guard.reshape(2, -1) for guard in run.guard.values())
    return any(not np.array_equal(low, high, equal_nan=True) for low, high in ends)


def _judge(
    problem: Problem, equation: Equation, z: np.ndarray, noise: np.ndarray, value: np.ndarray, strictly: bool
) -> NoiseTrial:
    rounding = 100 * np.finfo(np.float32 if problem.is_single_precision(equation.site) else float).eps
    with np.errstate(all="ignore"):
        slack = rounding * np.abs(np.nan_to_num(value)).max(axis=0)
        mixes = bool((np.abs(value[-1] - np.where(z[-1] < 0, value[0], value[-2])) > slack).any())
        noise, value, steps = noise[:-1], value[:-1], np.diff(value[:-1], axis=0)
        turns = (steps > slack).any(axis=0) & (steps < -slack).any(axis=0)
        stalls = (steps == 0).any(axis=0) & (steps != 0).any(axis=0) & strictly
        slopes = (value[-1] - value[0]) / (noise[-1] - noise[0])
        has_gaps = (np.isnan(value).any(0) & ~np.isnan(value).all(0)).any()
        equation.affine = not has_gaps and not (np.abs(value[0] + (noise - noise[0]) * slopes - value) > slack).any()
        if equation.affine and np.ptp(slopes) < 1e-12 * abs(slopes.flat[0]):
            equation.slope = float(f"{slopes.flat[0]:.13g}")
        effect = np.nan_to_num(np.abs(value[2 * len(value) // 3 - 1] - value[len(value) // 3]))
    # A site with one noise may ignore it at times, as in `gate * U`: those units just miss the evidence.
    moves = (steps != 0).any(axis=0)
    always_moves = bool(moves.all() if equation.site in problem.solving.shares_noise else moves.any())
    is_monotone = not (mixes or turns.any() or stalls.any())
    return NoiseTrial(
        equation, not mixes, is_monotone and equation.affine, is_monotone, always_moves, float(effect.mean())
    )
