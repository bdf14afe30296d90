"""Decide how to meet exact evidence on continuous deterministic sites: which noise to solve for, and by what means."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from ppl_cf.inference.evidence import Atom, Unsolved
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.solving.atoms import continuous_targets
from ppl_cf.inference.solving.candidates import Trial, own_noise, paths_to, try_candidates
from ppl_cf.inference.solving.inversion import Equation, Solver
from ppl_cf.inference.solving.piecewise import Search
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach

MAX_AXES = 32
MAX_SHARED_NOISE = 256


class Means(IntEnum):
    """Ways to solve an equation, from the quickest to the most general."""

    KNOWN_SLOPE, LINE, CURVE, SEARCH, SEARCH_AND_CHOOSE = range(5)


@dataclass
class Lessons:
    """What attempts at a question have shown that trial runs did not."""

    least: dict[str, Means] = field(default_factory=dict)
    used: dict[str, Means] = field(default_factory=dict)
    atoms: Arrays = field(default_factory=dict)

    def for_rows(self, rows: np.ndarray) -> "Lessons":
        return Lessons(dict(self.least), {}, {name: where[rows] for name, where in self.atoms.items()})

    def learn(self, setback: Unsolved) -> None:
        """Note what to do differently, or raise if nothing is left to try."""
        if isinstance(setback, Atom):
            (name,) = setback.names
            self.atoms[name] = self.atoms.get(name, False) | setback.where
            return
        for name in setback.names:
            if self.used.get(name, Means.SEARCH_AND_CHOOSE) == Means.SEARCH_AND_CHOOSE:
                raise setback
            self.least[name] = max(Means(self.used[name] + 1), Means.SEARCH if setback.is_flat else Means.LINE)


def plan_solving(problem: Problem, lessons: Lessons, rng: np.random.Generator) -> None:
    """Give the problem a solver, if it has such evidence."""
    targets, lessons.used = continuous_targets(problem, lessons.atoms), {}
    problem.atoms, causes = lessons.atoms, problem.structure.causes
    ancestors = {name: reach(causes(name), causes, avoid=problem.known) for name in targets}
    sources = {name: set(filter(problem.is_continuous, ancestors[name])) for name in targets}
    remaining = [name for name in targets if sources[name]]
    if not remaining:
        return
    problem.targets = {name: targets[name] for name in remaining}
    problem.shares_noise = {name for name in remaining if len(sources[name]) > 1}
    problem.solve = solver = Solver(problem)
    held, units = reach(problem.drawn_sites(), causes), problem.trial_units(rng, 32)
    paths = {name: paths_to(problem, name, ancestors[name]) for name in remaining}

    # Peel off the sites that have a noise which reaches no other remaining site. Those can be solved last.
    while remaining:
        users = Counter(noise for name in remaining for noise in sources[name])
        candidates = {name: own_noise(problem, name, sources[name] - held, users) for name in remaining}
        trials, equations, stages = try_candidates(problem, units, candidates, paths), [], []
        for name in remaining:
            least, complete = lessons.least.get(name, Means.KNOWN_SLOPE), not np.isnan(targets[name]).any()
            if equation := _equation(trials[name], least):
                slow = Means.LINE if equation.affine else Means.CURVE
                lessons.used[name] = Means.KNOWN_SLOPE if equation.slope else slow
                equations.append(equation)
                problem.solved |= {equation.noise} if complete else set()
            elif search := _search(problem, name, candidates[name], trials[name], sources[name]):
                chooses = len(search.noises) > 1 or least == Means.SEARCH_AND_CHOOSE
                lessons.used[name] = Means.SEARCH_AND_CHOOSE if chooses else Means.SEARCH
                stages.append(search)
                problem.is_piecewise = True
                problem.choosers += [name] * chooses
                problem.solved |= set(search.noises) if complete and len(search.noises) == 1 else set()
        kinds = ([equation for equation in equations if equation.affine == affine] for affine in (True, False))
        if not (stages or equations):
            break
        solver.stages[:0] = [*filter(None, kinds), *stages]
        remaining = [name for name in remaining if name not in lessons.used]

    if any(paths[name].kinked & sources[name] for name in remaining):
        raise Unsolved(remaining)
    if remaining:
        _plan_projection(solver, remaining, {noise for name in remaining for noise in sources[name]} - held)


def _plan_projection(solver: Solver, sites: list[str], noises: set[str]) -> None:
    problem = solver.problem
    solver.entangled, solver.shared_noise = sites, sorted(noises, key=problem.order.__getitem__)
    size = sum(math.prod(problem.sites[name].shape) for name in noises)
    targets = [problem.targets[name] for name in sites]
    if not 0 < size <= MAX_SHARED_NOISE:
        raise Unsolved(sites)
    if size == sum(target[0].size for target in targets) and not any(np.isnan(target).any() for target in targets):
        problem.solved |= noises


def _equation(trials: list[Trial], least: Means) -> Equation | None:
    """The best noise in which the site is monotone: affine if possible, and then the one that moves it most."""
    simple = [
        trial
        for trial in trials
        if trial.always_moves and (trial.is_monotone or (trial.is_line and least <= Means.LINE))
    ]
    if not simple or least >= Means.SEARCH:
        return None
    best = max(simple, key=lambda trial: (trial.equation.affine, trial.effect)).equation
    slope = best.slope if least == Means.KNOWN_SLOPE else None
    return replace(best, affine=best.affine and least <= Means.LINE, slope=slope, rivals=len(trials) > 1)


def _search(problem: Problem, name: str, own: list[str], trials: list[Trial], sources: set[str]) -> Search | None:
    elementwise = [trial.equation.noise for trial in trials if trial.is_elementwise]
    noises = elementwise if problem.sites[name].shape else own[:MAX_AXES]
    if not noises or not all(map(problem.has_noise, sources)):
        return None
    is_monotone = len(trials) >= len(noises) and all(trial.is_monotone for trial in trials)
    return Search(problem, name, noises, sorted(sources.difference(noises)), is_monotone)
