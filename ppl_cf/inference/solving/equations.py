"""Decide how to meet exact evidence on continuous deterministic sites: which noise to solve for, and by what means."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial

import numpy as np

from ppl_cf.inference.evidence import Atom, Unsolved
from ppl_cf.inference.problem import Problem, Solving, Stage
from ppl_cf.inference.solving.atoms import continuous_targets
from ppl_cf.inference.solving.candidates import NoiseTrial, own_noise, paths_to, try_candidates
from ppl_cf.inference.solving.inversion import Equation, draw_beforehand, invert
from ppl_cf.inference.solving.piecewise import search
from ppl_cf.inference.solving.projection import project
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import reach

MAX_AXES = 32
MAX_SHARED_NOISE = 256
_TRIALS = 32


class Means(IntEnum):
    """Ways to solve an equation, from the quickest to the most general."""

    KNOWN_SLOPE, LINE, CURVE, SEARCH, SEARCH_AND_CHOOSE = range(5)


@dataclass(frozen=True)
class Findings:
    """What attempts at a question have shown that trial runs did not."""

    least: dict[str, Means] = field(default_factory=dict)  # the quickest means that may still do, by site
    atoms: Arrays = field(default_factory=dict)
    trusts_noise: bool = False

    def for_rows(self, rows: np.ndarray) -> "Findings":
        return replace(self, atoms={name: where[rows] for name, where in self.atoms.items()})

    def after(self, setback: Unsolved, solving: Solving | None) -> "Findings":
        """What to do differently after a plan has failed. Raises if nothing is left to try."""
        if isinstance(setback, Atom):
            (name,) = setback.names
            return replace(self, atoms=self.atoms | {name: self.atoms.get(name, False) | setback.where})
        least = dict(self.least)
        for name in setback.names:
            used = solving.means.get(name) if solving else None
            if used is None or used == Means.SEARCH_AND_CHOOSE:
                raise setback
            least[name] = max(Means(used + 1), Means.SEARCH if setback.is_flat else Means.LINE)
        return replace(self, least=least)


def plan_solving(problem: Problem, findings: Findings, rng: np.random.Generator) -> Solving:
    """The stages that meet the problem's exact evidence on continuous deterministic sites, if it has any."""
    solving, causes = continuous_targets(problem, findings.atoms), problem.structure.causes
    ancestors = {name: _ancestors(problem, name) for name in solving.targets}
    sources = {name: set(filter(problem.is_continuous, ancestors[name])) for name in solving.targets}
    remaining = [name for name in solving.targets if sources[name]]
    targets = {name: solving.targets[name] for name in remaining}
    if not remaining:
        return replace(solving, targets={})
    shares_noise = frozenset(name for name in remaining if len(sources[name]) > 1)
    solving = replace(solving, stages=(draw_beforehand,), targets=targets, shares_noise=shares_noise)
    problem = replace(problem, solving=solving)
    held, particles = reach(problem.drawn_sites(), causes), problem.trial_particles(rng, _TRIALS)
    paths = {name: paths_to(problem, name, ancestors[name]) for name in remaining}

    # Peel off the sites that have a noise which reaches no other remaining site. Those can be solved last.
    stages: list[Stage] = []
    means: dict[str, int] = {}
    solved: set[str] = set()
    while remaining:
        users = Counter(noise for name in remaining for noise in sources[name])
        candidates = {name: own_noise(problem, name, sources[name] - held, users) for name in remaining}
        trials, equations, searches = try_candidates(problem, particles, candidates, paths), [], []
        for name in remaining:
            least, complete = findings.least.get(name, Means.KNOWN_SLOPE), not np.isnan(targets[name]).any()
            if equation := _equation(trials[name], least):
                means[name] = Means.KNOWN_SLOPE if equation.slope else Means.LINE if equation.affine else Means.CURVE
                equations.append(equation)
                noises = [equation.noise]
            elif noises := _noises_to_search(problem, name, candidates[name], trials[name], sources[name]):
                chooses = len(noises) > 1 or least == Means.SEARCH_AND_CHOOSE
                means[name] = Means.SEARCH_AND_CHOOSE if chooses else Means.SEARCH
                is_monotone = len(trials[name]) >= len(noises) and all(trial.is_monotone for trial in trials[name])
                searches.append(search(name, noises, sorted(sources[name].difference(noises)), is_monotone))
            solved.update(noises if complete and len(noises) == 1 else ())
        if not (searches or equations):
            break
        kinds = ([equation for equation in equations if equation.affine == affine] for affine in (True, False))
        stages[:0] = [*(partial(invert, kind) for kind in kinds if kind), *searches]
        remaining = [name for name in remaining if name not in means]

    if any(paths[name].kinked & sources[name] for name in remaining):
        raise Unsolved(remaining)
    if remaining:
        shared = sorted({noise for name in remaining for noise in sources[name]} - held, key=problem.order.__getitem__)
        stages.insert(0, partial(project, remaining, shared))
        solved.update(shared if _fixes_all(problem, remaining, shared) else ())
    return replace(
        solving,
        stages=(draw_beforehand, *stages),
        means=means,
        solved=frozenset(solved),
        choosers=tuple(name for name in means if means[name] == Means.SEARCH_AND_CHOOSE),
        probed=tuple(name for name in targets if _hides_its_operations(problem, ancestors[name])),
        is_piecewise=any(used >= Means.SEARCH for used in means.values()),
        is_entangled=bool(remaining),
    )


def _ancestors(problem: Problem, name: str) -> set[str]:
    """Of a site that has a density. If no run that was read shows its noise, a rare Python branch must bring it in."""
    causes = problem.structure.causes
    seen = reach(causes(name), causes, avoid=problem.known)
    if any(map(problem.is_continuous, seen)):
        return seen
    return reach(problem.sites[name].parents, causes, avoid=problem.known)


def _hides_its_operations(problem: Problem, ancestors: set[str]) -> bool:
    reader = problem.structure.reader
    has_escaped = any(map(problem.has_continuous_cause, ancestors & reader.escaped))
    return not problem.structure.batched and (reader.is_blind or has_escaped)


def _fixes_all(problem: Problem, sites: list[str], noises: list[str]) -> bool:
    """Whether some sites have as many observed elements as the noise that they share."""
    size = sum(math.prod(problem.sites[name].shape) for name in noises)
    if not 0 < size <= MAX_SHARED_NOISE:
        raise Unsolved(sites)
    targets = [problem.solving.targets[name] for name in sites]
    return size == sum(target[0].size for target in targets) and not any(np.isnan(target).any() for target in targets)


def _equation(trials: list[NoiseTrial], least: Means) -> Equation | None:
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


def _noises_to_search(
    problem: Problem, name: str, own: list[str], trials: list[NoiseTrial], sources: set[str]
) -> list[str]:
    if not all(map(problem.has_noise, sources)):
        return []
    elementwise = [trial.equation.noise for trial in trials if trial.is_elementwise]
    return elementwise if problem.sites[name].shape else own[:MAX_AXES]
