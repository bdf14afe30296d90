"""Evidence on a deterministic site that chance would never, or seldom, reproduce: solve for the noise instead."""

from dataclasses import dataclass

import numpy as np
import torch

from ppl_cf.inference.evidence import Unsolved, by_part, mismatch
from ppl_cf.inference.particles import Particles, tiled
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.solving.bracket import Bracket, crossings
from ppl_cf.inference.solving.probing import computed, holding, run_at
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.language.equality import same
from ppl_cf.model.distributions.finite import edges, monotone_choice
from ppl_cf.model.program import Arrays

GRID = np.array([-8.0, -5.0, -3.0, -1.5, 0.0, 1.5, 3.0, 5.0, 8.0])
_TWO_POINTS = np.array([-0.8137, 1.1863])  # not round, so that no evidence hits one by chance
_WIDE_GRID = np.array([-37.0, -20.0, *GRID, 20.0, 37.0])


@dataclass
class Equation:
    """An observed site, to be solved for a noise site."""

    site: str
    noise: str
    affine: bool = True
    slope: float | None = None  # if it is the same for every unit, as with additive noise
    rivals: bool = False  # whether another noise of its own could have been solved for


def draw_beforehand(problem: Problem, particles: Particles, solved: Arrays) -> Particles:
    """The first stage: values for the sites that have no noise to replay, so that they hold still for the others."""
    if names := problem.drawn_sites():
        run = run_conditioned(problem, particles, problem.evidence_of(particles.group))
        solved.update((name, run.value[name]) for name in names)
    return particles


def probe(
    problem: Problem, particles: Particles, equations: list[Equation], points: list[np.ndarray], solved: Arrays
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Try several values of each equation's normal noise, in one run.

    `points` holds, for each equation, an array by point, unit and element. So do the results: the values that the
    noise site took, and those that the observed site's mechanism gave.
    """
    run = run_at(problem, particles, {eq.noise: z for eq, z in zip(equations, points, strict=True)}, solved)
    return [
        (run.value[eq.noise].reshape(z.shape), computed(run, eq.site, z.shape))
        for eq, z in zip(equations, points, strict=True)
    ]


def spread(problem: Problem, particles: Particles, equations: list[Equation], grid: np.ndarray) -> list[np.ndarray]:
    """The same points for every unit and element."""
    shapes = [(len(particles), *problem.sites[equation.site].shape) for equation in equations]
    return [np.broadcast_to(grid.reshape(-1, *(1,) * len(shape)), (len(grid), *shape)) for shape in shapes]


def invert(equations: list[Equation], problem: Problem, particles: Particles, solved: Arrays) -> Particles:
    """Add the roots of some equations, all affine or all merely monotone, to `solved`.

    The equations of a stage do not disturb each other or those of earlier stages. So the Jacobian of the whole change
    of variables is triangular, and each equation contributes its own slope.
    """
    targets = problem.rows_of(problem.solving.targets, particles.group)
    wanted = [targets[equation.site] for equation in equations]
    roots = (_line if equations[0].affine else _curve)(problem, particles, equations, wanted, solved)
    for equation, target, (root, slope, fallback) in zip(equations, wanted, roots, strict=True):
        per_part = equation.site in problem.per_part
        if not (found := np.isfinite(root)).all():
            rootless = ~found & ~np.isnan(target)
            root, slope = np.where(rootless, fallback, root), np.where(found, slope, 1.0)
            particles = particles.weighed(violation=by_part(problem, rootless, per_part))
        solved[equation.noise] = root
        with np.errstate(divide="ignore"):
            log_jacobian = np.broadcast_to(-np.log(np.abs(slope)), root.shape)
        particles = particles.weighed(by_part(problem, log_jacobian, per_part))
    return particles


def _check_it_moves(
    problem: Problem, equation: Equation, target: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    """Where a site does not answer to this noise, the evidence may be met by another, or with none."""
    with np.errstate(invalid="ignore"):
        change = np.where(np.isnan(target), np.nan, np.abs(high - low))
        stuck = change <= (1e-3 * np.nanquantile(np.append(change, 0), 0.9) if equation.rivals else 0)
    if stuck.any() and (equation.site in problem.solving.shares_noise or (stuck & same(low, target)).any()):
        raise Unsolved([equation.site], is_flat=True)


def _line(
    problem: Problem, particles: Particles, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
) -> list[tuple[np.ndarray, ...]]:
    """Roots and slopes where the site is affine in the noise's value: two points, or one and the slope, fix it."""
    grid = _TWO_POINTS[: 1 + any(equation.slope is None for equation in equations)]
    results = probe(problem, particles, equations, spread(problem, particles, equations, grid), solved)
    roots: list[tuple[np.ndarray, ...]] = []
    for equation, target, (noise, value) in zip(equations, wanted, results, strict=True):
        if len(grid) > 1:
            _check_it_moves(problem, equation, target, *value)
        elif (value[0] == target).any():
            raise Unsolved([equation.site])
        with np.errstate(all="ignore"):
            slope = np.asarray(equation.slope or (value[1] - value[0]) / (noise[1] - noise[0]))
            roots.append((noise[0] + (target - value[0]) / slope, slope, noise[0]))
    return roots


def _curve(
    problem: Problem, particles: Particles, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
) -> list[tuple[np.ndarray, ...]]:
    """Roots and slopes where the site is only monotone: bracket the root, then close in on it."""
    particles = holding(problem, particles, [equation.noise for equation in equations], solved)
    for grid in (GRID, _WIDE_GRID):
        results = probe(problem, particles, equations, spread(problem, particles, equations, grid), solved)
        brackets = []
        for equation, target, (_, value) in zip(equations, wanted, results, strict=True):
            _check_it_moves(problem, equation, target, *value[[len(grid) // 2 - 1, len(grid) // 2 + 1]])
            if (crossings(value - target).sum(axis=0) > 1).any():
                raise Unsolved([equation.site])
            brackets.append(Bracket.first_on(grid, value - target))
        if all((bracket.found | np.isnan(target)).all() for bracket, target in zip(brackets, wanted, strict=True)):
            break
    single = any(problem.is_single_precision(equation.site) for equation in equations)
    for _ in range(100):
        if all(bracket.is_closed(1e-7 if single else 1e-13) for bracket in brackets):
            break
        guesses = [bracket.guess()[None] for bracket in brackets]
        for bracket, target, guess, (_, value) in zip(
            brackets, wanted, guesses, probe(problem, particles, equations, guesses, solved), strict=True
        ):
            bracket.update(guess[0], value[0] - target)

    step = max(problem.solving.scales[equation.site].step for equation in equations)
    points = [np.stack([bracket.new - step, bracket.new, bracket.new + step]) for bracket in brackets]
    roots: list[tuple[np.ndarray, ...]] = []
    for equation, bracket, (noise, value) in zip(
        equations, brackets, probe(problem, particles, equations, points, solved), strict=True
    ):
        with np.errstate(all="ignore"):
            slope = (value[2] - value[0]) / (noise[2] - noise[0])
        if (bracket.found & ~(np.abs(slope) > 0)).any():
            raise Unsolved([equation.site])
        roots.append((np.where(bracket.found, noise[1], np.nan), slope, noise[1]))
    return roots


def choose(equations: list[Equation], problem: Problem, particles: Particles, solved: Arrays) -> Particles:
    """Draw each site's own discrete noise from among the values that reproduce its evidence."""
    sites = problem.sites
    count = max(sites[equation.noise].categories for equation in equations)
    trial, option = particles.repeated(count), np.repeat(np.arange(count), len(particles))
    evidence = problem.evidence_of(trial.group) | tiled(solved, count)
    for equation in equations:
        site = sites[equation.noise]
        evidence[site.name] = np.multiply.outer(option.clip(max=site.categories - 1), np.ones(site.shape))
    run = run_conditioned(problem, trial, evidence)
    for equation in equations:
        site = sites[equation.noise]
        fits = mismatch(problem, equation.site, run.computed[equation.site], evidence[equation.site]) == 0
        chances = site.probs * np.moveaxis(fits.reshape(count, len(particles), *site.shape)[: site.categories], 0, -1)
        chances = chances + site.probs * ~chances.any(axis=-1, keepdims=True)  # if none fits, any will do
        chances /= chances.sum(axis=-1, keepdims=True)
        pick = monotone_choice(
            edges(torch.from_numpy(chances)), torch.tensor(particles.noise[site.name, FACTUAL])
        ).numpy()
        log_chance = np.log(np.take_along_axis(chances, pick.astype(int)[..., None], axis=-1))
        particles, solved[site.name] = (
            particles.weighed(-by_part(problem, log_chance, site.name in problem.per_part)),
            pick,
        )
    return particles
