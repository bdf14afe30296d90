"""Evidence on a deterministic site that chance would never, or seldom, reproduce: solve for the noise instead."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ppl_cf.inference.enumeration import run_conditioned
from ppl_cf.inference.evidence import Unsolved, by_part, mismatch
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.units import Units
from ppl_cf.structure.finite import monotone_choice
from ppl_cf.structure.program import Arrays

GRID = np.array([-8.0, -5.0, -3.0, -1.5, 0.0, 1.5, 3.0, 5.0, 8.0])
_WIDE_GRID = np.array([-37.0, -20.0, *GRID, 20.0, 37.0])


@dataclass
class Equation:
    """An observed site, to be solved for a noise site."""

    site: str
    noise: str
    affine: bool = True


def probe(
    problem: Problem, units: Units, equations: list[Equation], points: list[np.ndarray], solved: Arrays
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Try several values of each equation's normal noise, in one run.

    `points` holds, for each equation, an array by point, unit and element. So do the results: the values that the
    noise site took, and those that the observed site's mechanism gave.
    """
    count = len(points[0])
    trial = units.repeated(count)
    noise = {
        (eq.noise, FACTUAL): z.reshape(len(trial), *z.shape[2:])
        for eq, z in zip(equations, points, strict=True)
    }
    evidence = problem.evidence_of(trial.group) | {
        name: np.concatenate([values] * count) for name, values in solved.items()
    }
    run = run_conditioned(problem, replace(trial, noise=trial.noise | noise), evidence)
    return [
        (
            run["value", eq.noise].reshape(z.shape),
            run.get(("computed", eq.site), np.full(z.shape, np.nan)).reshape(z.shape),
        )
        for eq, z in zip(equations, points, strict=True)
    ]


def spread(problem: Problem, units: Units, equations: list[Equation], grid: np.ndarray) -> list[np.ndarray]:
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
    stages: list[list[Equation]] = field(default_factory=list)
    entangled: list[str] = field(default_factory=list)  # observed sites that share their noise
    shared_noise: list[str] = field(default_factory=list)
    finite: list[Equation] = field(default_factory=list)  # observed sites with a discrete noise of their own

    def give_up_on_lines(self, names: list[str]) -> bool:
        """Treat some sites as merely monotone from now on. False if that changes nothing."""
        lines = [
            equation
            for stage in self.stages
            for equation in stage
            if equation.affine and equation.site in names
        ]
        for equation in lines:
            equation.affine = False
        return bool(lines)

    def __call__(self, units: Units) -> tuple[Units, Arrays]:
        problem = self.problem
        solved: Arrays = {}
        if drawn := [name for name, _ in problem.free_noise() if not problem.has_noise(name)]:
            run = run_conditioned(problem, units, problem.evidence_of(units.group))
            solved = {name: run["value", name] for name in drawn}
        if self.entangled:
            units = self.project(units, solved)
        for stage in self.stages:
            for affine in (True, False):
                if equations := [equation for equation in stage if equation.affine == affine]:
                    wanted = [
                        problem.targets[equation.site][units.group // problem.draw_count]
                        for equation in equations
                    ]
                    roots = (self.line if affine else self.curve)(units, equations, wanted, solved)
                    for equation, target, (root, slope, fallback) in zip(
                        equations, wanted, roots, strict=True
                    ):
                        with np.errstate(divide="ignore", invalid="ignore"):
                            log_slope = np.where(np.isfinite(root), np.log(np.abs(slope)), 0.0)
                        rootless, per_unit = (
                            ~np.isfinite(root) & ~np.isnan(target),
                            equation.site in problem.per_unit,
                        )
                        solved[equation.noise] = np.where(rootless, fallback, root)
                        units = units.weighed(
                            -by_part(problem, log_slope, per_unit), by_part(problem, rootless, per_unit)
                        )
        return self.choose(units, solved) if self.finite else (units, solved)

    def line(
        self, units: Units, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
    ) -> list[tuple[np.ndarray, ...]]:
        """Roots and slopes where the site is affine in the noise's value: two points fix the line."""
        results = probe(
            self.problem,
            units,
            equations,
            spread(self.problem, units, equations, np.array([-1.0, 1.0])),
            solved,
        )
        roots = []
        for equation, target, (noise, value) in zip(equations, wanted, results, strict=True):
            if ((value[0] == target) & (value[1] == target)).any():
                raise Unsolved([equation.site])
            with np.errstate(all="ignore"):
                slope = (value[1] - value[0]) / (noise[1] - noise[0])
                roots.append((noise[0] + (target - value[0]) / slope, slope, noise[0]))
        return roots

    def curve(
        self, units: Units, equations: list[Equation], wanted: list[np.ndarray], solved: Arrays
    ) -> list[tuple[np.ndarray, ...]]:
        """Roots and slopes where the site is only monotone: bracket the root, then close in on it."""
        problem = self.problem
        for grid in (GRID, _WIDE_GRID):
            results = probe(problem, units, equations, spread(problem, units, equations, grid), solved)
            brackets = [
                _Bracket(eq.site, grid, value - target)
                for eq, target, (_, value) in zip(equations, wanted, results, strict=True)
            ]
            if all(
                (bracket.found | np.isnan(target)).all()
                for bracket, target in zip(brackets, wanted, strict=True)
            ):
                break
        single = problem.structure.dtype == torch.float32 or any(
            problem.sites[eq.site].example.dtype == torch.float32 for eq in equations
        )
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
        roots = []
        for equation, bracket, (noise, value) in zip(
            equations, brackets, probe(problem, units, equations, points, solved), strict=True
        ):
            with np.errstate(all="ignore"):
                slope = (value[2] - value[0]) / (noise[2] - noise[0])
            if (bracket.found & ~(np.abs(slope) > 0)).any():
                raise Unsolved([equation.site])
            roots.append((np.where(bracket.found, noise[1], np.nan), slope, noise[1]))
        return roots

    def project(self, units: Units, solved: Arrays) -> Units:
        """Condition exactly on sites that are jointly affine in normal noise, such as parts of a correlated vector."""
        problem, count = self.problem, len(units)
        keys = [(name, FACTUAL) for name in self.shared_noise]
        shapes = [problem.noise_shape(name) for name in self.shared_noise]
        ends = np.cumsum([int(np.prod(shape)) for shape in shapes])

        def with_noise(units: Units, flat: np.ndarray) -> Units:
            blocks = np.split(flat, ends[:-1], axis=1)
            return replace(
                units,
                noise=units.noise
                | {k: b.reshape(-1, *s) for k, b, s in zip(keys, blocks, shapes, strict=True)},
            )

        def flatten(arrays: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)

        trial = with_noise(
            units.repeated(ends[-1] + 1), np.repeat(np.eye(ends[-1] + 1, ends[-1], -1), count, axis=0)
        )
        repeated = {name: np.concatenate([values] * (ends[-1] + 1)) for name, values in solved.items()}
        run = run_conditioned(problem, trial, problem.evidence_of(trial.group) | repeated)
        values = flatten([run["computed", name] for name in self.entangled]).reshape(ends[-1] + 1, count, -1)
        gap = (
            flatten([problem.targets[name][units.group // problem.draw_count] for name in self.entangled])
            - values[0]
        )
        open_ = ~np.isnan(gap)
        jacobian, gap = (
            np.moveaxis(values[1:] - values[0], 0, -1) * open_[..., None],
            np.nan_to_num(gap)[..., None],
        )
        covariance = jacobian @ jacobian.mT + np.eye(gap.shape[1]) * ~open_[..., None]
        scales = np.sqrt(np.einsum("nii->ni", covariance))[..., None]
        if (
            not np.isfinite(covariance).all()
            or not scales.all()
            or np.linalg.eigvalsh(covariance / scales / scales.mT).min() < 1e-11
        ):
            raise Unsolved(self.entangled)

        spare = flatten(
            [units.noise.get(key, np.zeros((count, *shape))) for key, shape in zip(keys, shapes, strict=True)]
        )[..., None]
        noise = spare + jacobian.mT @ np.linalg.solve(covariance, gap - jacobian @ spare)
        distance = (gap * np.linalg.solve(covariance, gap)).sum(axis=(1, 2))
        log_density = -0.5 * (
            distance + np.linalg.slogdet(covariance)[1] + open_.sum(axis=1) * np.log(2 * np.pi)
        )
        return with_noise(units, noise[..., 0]).weighed(log_density[:, None])

    def choose(self, units: Units, solved: Arrays) -> tuple[Units, Arrays]:
        """Draw each site's own discrete noise from among the values that reproduce its evidence."""
        problem, sites = self.problem, self.problem.sites
        count = max(sites[equation.noise].categories for equation in self.finite)
        trial, option = units.repeated(count), np.repeat(np.arange(count), len(units))
        evidence = problem.evidence_of(trial.group) | {
            name: np.concatenate([values] * count) for name, values in solved.items()
        }
        for equation in self.finite:
            site = sites[equation.noise]
            evidence[site.name] = np.multiply.outer(option.clip(max=site.categories - 1), np.ones(site.shape))
        run = run_conditioned(problem, trial, evidence)
        for equation in self.finite:
            site = sites[equation.noise]
            fits = (
                mismatch(problem, equation.site, run["computed", equation.site], evidence[equation.site]) == 0
            )
            chances = site.probs * np.moveaxis(
                fits.reshape(count, len(units), *site.shape)[: site.categories], 0, -1
            )
            chances = np.where(chances.any(axis=-1, keepdims=True), chances, site.probs)
            chances /= chances.sum(axis=-1, keepdims=True)
            pick = monotone_choice(
                torch.from_numpy(chances), torch.tensor(units.noise[site.name, FACTUAL])
            ).numpy()
            log_chance = np.log(np.take_along_axis(chances, pick.astype(int)[..., None], axis=-1))
            units, solved[site.name] = (
                units.weighed(-by_part(problem, log_chance, site.name in problem.per_unit)),
                pick,
            )
        return units, solved


class _Bracket:
    """The Illinois method on an array of equations. The root lies between `old` and `new`."""

    def __init__(self, name: str, grid: np.ndarray, gaps: np.ndarray) -> None:
        crossings = ((gaps[:-1] <= 0) & (gaps[1:] > 0)) | ((gaps[:-1] > 0) & (gaps[1:] <= 0))
        if (crossings.sum(axis=0) > 1).any():
            raise Unsolved([name])
        self.found, at = crossings.any(axis=0), crossings.argmax(axis=0)[None]
        self.old, self.new = np.where(self.found, grid[at[0]], 0), np.where(self.found, grid[at[0] + 1], 0)
        self.old_gap, self.new_gap = (np.take_along_axis(gaps, at + side, axis=0)[0] for side in (0, 1))

    def is_closed(self, tolerance: float) -> bool:
        return bool(((np.abs(self.new - self.old) <= 40 * tolerance) | (self.new_gap == 0)).all())

    def guess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            share = self.new_gap / (self.new_gap - self.old_gap)
        # Very unequal gaps come from a steep curve, on which halving is quicker.
        share = np.where(
            np.isfinite(share) & ((np.abs(self.new - self.old) < 0.5) | (self.new_gap == 0)), share, 0.5
        )
        return self.new + share * (self.old - self.new)

    def update(self, guess: np.ndarray, gap: np.ndarray) -> None:
        crossed = np.sign(gap) != np.sign(self.new_gap)
        self.old, self.old_gap = (
            np.where(crossed, self.new, self.old),
            np.where(crossed, self.new_gap, self.old_gap / 2),
        )
        self.new, self.new_gap = guess, gap
