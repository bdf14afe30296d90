"""Evidence on a deterministic site that chance would never, or seldom, reproduce: solve for the noise instead."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ppl_cf.inference.evidence import Unsolved, by_part, mismatch
from ppl_cf.inference.particles import Particles, tiled
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.solving.bracket import Bracket, crossings
from ppl_cf.inference.solving.piecewise import Search
from ppl_cf.inference.solving.probing import computed, run_at
from ppl_cf.inference.solving.projection import project
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.language.terms import same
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


def draw_beforehand(problem: Problem, units: Particles) -> Arrays:
    """Values for the sites that have no noise to replay, so that they hold still while others are solved for."""
    names = problem.drawn_sites()
    run = run_conditioned(problem, units, problem.evidence_of(units.group)) if names else {}
    return {name: run["value", name] for name in names}


def probe(
    problem: Problem, units: Particles, equations: list[Equation], points: list[np.ndarray], solved: Arrays
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Try several values of each equation's normal noise, in one run.

    `points` holds, for each equation, an array by point, unit and element. So do the results: the values that the
    noise site took, and those that the observed site's mechanism gave.
    """
    run = run_at(problem, units, {eq.noise: z for eq, z in zip(equations, points, strict=True)}, solved)
    return [
        (run["value", eq.noise].reshape(z.shape), computed(run, eq.site, z.shape))
        for eq, z in zip(equations, points, strict=True)
    ]


def spread(problem: Problem, units: Particles, equations: list[Equation], grid: np.ndarray) -> list[np.ndarray]:
    """The same points for every unit and element."""
    shapes = [(len(units), *problem.sites[equation.site].shape) for equation in equations]
    return [np.broadcast_to(grid.reshape(-1, *(1,) * len(shape)), (len(grid), *shape)) for shape in shapes]


@dataclass
class Solver:
    """Solves the equations of a problem for each unit, and corrects its weight.

    The equations of a stage do not disturb each other or those of earlier stages. So the Jacobian of the whole change
    of variables is triangular, and each equation contributes its own slope.
    """

    problem: Problem
    stages: list[list[Equation] | Search] = field(default_factory=list)
    entangled: list[str] = field(default_factory=list)  # observed sites that share their noise
    shared_noise: list[str] = field(default_factory=list)
    finite: list[Equation] = field(default_factory=list)  # observed sites with a discrete noise of their own

    def __call__(self, units: Particles) -> tuple[Particles, Arrays]:
        problem = self.problem
        solved = draw_beforehand(problem, units)
        if self.entangled:
            units = project(problem, units, self.entangled, self.shared_noise, solved)
        targets = problem.rows_of(problem.targets, units.group)
        for stage in self.stages:
            units = stage(units, solved) if isinstance(stage, Search) else self.invert(units, stage, targets, solved)
        return self.choose(units, solved) if self.finite else (units, solved)

    def invert(self, units: Particles, equations: list[Equation], targets: Arrays, solved: Arrays) -> Particles:
        """Add the roots of some equations, all affine or all merely monotone, to `solved`."""
        problem, wanted = self.problem, [targets[equation.site] for equation in equations]
        roots = (self.line if equations[0].affine else self.curve)(units, equations, wanted, solved)
        for equation, target, (root, slope, fallback) in zip(equations, wanted, roots, strict=True):
            per_part = equation.site in problem.per_part
            if not (found := np.isfinite(root)).all():
                rootless = ~found & ~np.isnan(target)
                root, slope = np.where(rootless, fallback, root), np.where(found, slope, 1.0)
                units = units.weighed(violation=by_part(problem, rootless, per_part))
            solved[equation.noise] = root
            with np.errstate(divide="ignore"):
                log_jacobian = np.broadcast_to(-np.log(np.abs(slope)), root.shape)
            units = units.weighed(by_part(problem, log_jacobian, per_part))
        return units

    def check_it_moves(self, equation: Equation, target: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """Where a site does not answer to this noise, the evidence may be met by another, or with none."""
        with np.errstate(invalid="ignore"):
            change = np.where(np.isnan(target), np.nan, np.abs(high - low))
            stuck = change <= (1e-3 * np.nanquantile(np.append(change, 0), 0.9) if equation.rivals else 0)
        if stuck.any() and (equation.site in self.problem.shares_noise or (stuck & same(low, target)).any()):
            raise Unsolved([equation.site], is_flat=True)

    def line(
        self, units: Particles, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
    ) -> list[tuple[np.ndarray, ...]]:
        """Roots and slopes where the site is affine in the noise's value: two points, or one and the slope, fix it."""
        grid = _TWO_POINTS[: 1 + any(equation.slope is None for equation in equations)]
        results = probe(self.problem, units, equations, spread(self.problem, units, equations, grid), solved)
        roots: list[tuple[np.ndarray, ...]] = []
        for equation, target, (noise, value) in zip(equations, wanted, results, strict=True):
            if len(grid) > 1:
                self.check_it_moves(equation, target, *value)
            elif (value[0] == target).any():
                raise Unsolved([equation.site])
            with np.errstate(all="ignore"):
                slope = np.asarray(equation.slope or (value[1] - value[0]) / (noise[1] - noise[0]))
                roots.append((noise[0] + (target - value[0]) / slope, slope, noise[0]))
        return roots

    def curve(
        self, units: Particles, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
    ) -> list[tuple[np.ndarray, ...]]:
        """Roots and slopes where the site is only monotone: bracket the root, then close in on it."""
        problem = self.problem
        for grid in (GRID, _WIDE_GRID):
            results = probe(problem, units, equations, spread(problem, units, equations, grid), solved)
            brackets = []
            for equation, target, (_, value) in zip(equations, wanted, results, strict=True):
                self.check_it_moves(equation, target, *value[[len(grid) // 2 - 1, len(grid) // 2 + 1]])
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
                brackets, wanted, guesses, probe(problem, units, equations, guesses, solved), strict=True
            ):
                bracket.update(guess[0], value[0] - target)

        step = 1e-2 if single else 1e-5
        points = [np.stack([bracket.new - step, bracket.new, bracket.new + step]) for bracket in brackets]
        roots: list[tuple[np.ndarray, ...]] = []
        for equation, bracket, (noise, value) in zip(
            equations, brackets, probe(problem, units, equations, points, solved), strict=True
        ):
            with np.errstate(all="ignore"):
                slope = (value[2] - value[0]) / (noise[2] - noise[0])
            if (bracket.found & ~(np.abs(slope) > 0)).any():
                raise Unsolved([equation.site])
            roots.append((np.where(bracket.found, noise[1], np.nan), slope, noise[1]))
        return roots

    def choose(self, units: Particles, solved: Arrays) -> tuple[Particles, Arrays]:
        """Draw each site's own discrete noise from among the values that reproduce its evidence."""
        problem, sites = self.problem, self.problem.sites
        count = max(sites[equation.noise].categories for equation in self.finite)
        trial, option = units.repeated(count), np.repeat(np.arange(count), len(units))
        evidence = problem.evidence_of(trial.group) | tiled(solved, count)
        for equation in self.finite:
            site = sites[equation.noise]
            evidence[site.name] = np.multiply.outer(option.clip(max=site.categories - 1), np.ones(site.shape))
        run = run_conditioned(problem, trial, evidence)
        for equation in self.finite:
            site = sites[equation.noise]
            fits = mismatch(problem, equation.site, run["computed", equation.site], evidence[equation.site]) == 0
            chances = site.probs * np.moveaxis(fits.reshape(count, len(units), *site.shape)[: site.categories], 0, -1)
            chances = chances + site.probs * ~chances.any(axis=-1, keepdims=True)  # if none fits, any will do
            chances /= chances.sum(axis=-1, keepdims=True)
            pick = monotone_choice(
                edges(torch.from_numpy(chances)), torch.tensor(units.noise[site.name, FACTUAL])
            ).numpy()
            log_chance = np.log(np.take_along_axis(chances, pick.astype(int)[..., None], axis=-1))
            units, solved[site.name] = (
                units.weighed(-by_part(problem, log_chance, site.name in problem.per_part)),
                pick,
            )
        return units, solved
