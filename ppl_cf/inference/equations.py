"""Decide how to meet exact evidence on continuous deterministic sites: which noise to solve for, and by what means."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.enumeration import run_conditioned
from ppl_cf.inference.evidence import Unsolved
from ppl_cf.inference.inversion import GRID, Equation, Solver, draw_beforehand, probe, spread
from ppl_cf.inference.piecewise import Atom, Search
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.units import Units
from ppl_cf.structure.program import Arrays
from ppl_cf.structure.structure import reach

MAX_CANDIDATES = 6
MAX_AXES = 32
MAX_SHARED_NOISE = 256
_CACHED_TRIALS = 64
_FINE_GRID = np.linspace(-5, 5, 257)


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


@dataclass
class _Trial:
    """What moving one noise does to a site."""

    equation: Equation
    is_elementwise: bool
    is_line: bool
    is_monotone: bool  # or else constant
    always_moves: bool
    effect: float


def plan_solving(problem: Problem, lessons: Lessons, rng: np.random.Generator) -> None:
    """Give the problem a solver, if it has such evidence."""
    targets, lessons.used = _continuous_targets(problem, lessons.atoms), {}
    causes = problem.structure.causes
    ancestors = {name: reach(causes(name), causes, avoid=problem.known) for name in targets}
    sources = {name: set(filter(problem.is_continuous, ancestors[name])) for name in targets}
    remaining = [name for name in targets if sources[name]]
    if not remaining:
        return
    problem.targets = {name: targets[name] for name in remaining}
    problem.shares_noise = {name for name in remaining if len(sources[name]) > 1}
    problem.solve = solver = Solver(problem)
    held, units = reach(problem.drawn_sites(), causes), problem.trial_units(rng, 32)
    paths = {name: _paths(problem, name, ancestors[name]) for name in remaining}

    # Peel off the sites that have a noise which reaches no other remaining site. Those can be solved last.
    while remaining:
        users = Counter(noise for name in remaining for noise in sources[name])
        candidates = {name: _own_noise(problem, name, sources[name] - held, users) for name in remaining}
        trials, equations, stages = _try_candidates(problem, units, candidates, paths), [], []
        for name in remaining:
            least, complete = lessons.least.get(name, Means.KNOWN_SLOPE), not np.isnan(targets[name]).any()
            simple = [
                trial
                for trial in trials[name]
                if trial.always_moves and (trial.is_monotone or (trial.is_line and least <= Means.LINE))
            ]
            if simple and least < Means.SEARCH:
                equation = max(simple, key=lambda trial: (trial.equation.affine, trial.effect)).equation
                equation.affine &= least <= Means.LINE
                equation.slope = equation.slope if least == Means.KNOWN_SLOPE else None
                equation.rivals = len(candidates[name]) > 1
                lessons.used[name] = (
                    Means.KNOWN_SLOPE if equation.slope else Means.LINE if equation.affine else Means.CURVE
                )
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

    if remaining:
        solver.entangled = remaining
        solver.shared_noise = sorted(set().union(*map(sources.get, remaining)) - held, key=problem.order.__getitem__)  # type: ignore[arg-type]
        size = sum(math.prod(problem.sites[name].shape) for name in solver.shared_noise)
        if not 0 < size <= MAX_SHARED_NOISE or any(paths[name].kinked & sources[name] for name in remaining):
            raise Unsolved(remaining)
        if size == sum(targets[name][0].size for name in remaining) and not any(
            np.isnan(targets[name]).any() for name in remaining
        ):
            problem.solved |= set(solver.shared_noise)


class _Paths(NamedTuple):
    """Those of a site's ancestors from which the way to it may have a corner or a jump, or may turn round."""

    kinked: set[str]
    turned: set[str]


def _paths(problem: Problem, name: str, ancestors: set[str]) -> _Paths:
    reader, sites, causes = problem.structure.reader, problem.sites, problem.structure.causes

    def behind(names: Iterable[str]) -> set[str]:
        return reach(names, causes, avoid=problem.known)

    kinks = [each for each in ancestors if each in reader.kinked or each in reader.escaped or sites[each].discrete]
    # A noise can also meet itself by way of two sites, or of two parameters of one distribution.
    uses = Counter(cause for each in (name, *ancestors) for cause in causes(each))
    turns = [each for each in ancestors if each in reader.turned or uses[each] > 1]
    turns += [cause for each in ancestors if sites[each].kind == "random" for cause in causes(each)]
    return _Paths(behind(kinks), behind(kinks + turns))


def _own_noise(problem: Problem, name: str, sources: set[str], users: Counter[str]) -> list[str]:
    """The noises that reach no other observed site, and have an element for each of this one's. The nearest first."""
    shape, direct = problem.sites[name].shape, problem.structure.causes(name)
    own = [problem.sites[noise] for noise in sources if users[noise] == 1 and noise not in problem.observed]
    names = [noise.name for noise in own if noise.shape == shape and not noise.event_dim]
    return sorted(names, key=lambda noise: (noise not in direct, -problem.order[noise]))


def _search(problem: Problem, name: str, own: list[str], trials: list[_Trial], sources: set[str]) -> Search | None:
    elementwise = [trial.equation.noise for trial in trials if trial.is_elementwise]
    noises = elementwise if problem.sites[name].shape else own[:MAX_AXES]
    if not noises or not all(map(problem.has_noise, sources)):
        return None
    is_monotone = len(trials) >= len(noises) and all(trial.is_monotone for trial in trials)
    return Search(problem, name, noises, sorted(sources.difference(noises)), is_monotone)


def _try_candidates(
    problem: Problem, units: Units, candidates: dict[str, list[str]], paths: dict[str, _Paths]
) -> dict[str, list[_Trial]]:
    trials: dict[str, list[_Trial]] = {name: [] for name in candidates}
    for rank in range(MAX_CANDIDATES):
        equations = [Equation(name, noises[rank]) for name, noises in candidates.items() if rank < len(noises)]
        if not equations:
            break
        # In plain Python every step may be a kink, and a search is slow, so a close look has to do instead.
        looks_closely = not problem.structure.batched and any(eq.noise in paths[eq.site].turned for eq in equations)
        tried, grid = (units.take(np.arange(4)), _FINE_GRID) if looks_closely else (units, GRID / 2)
        # A last point moves every other element, to show whether each element answers to its own noise alone.
        points = [
            np.concatenate([z, np.where(np.arange(z[0, 0].size).reshape(z.shape[2:]) % 2, z[0], z[-1])[None]])
            for z in spread(problem, tried, equations, grid)
        ]
        results = probe(problem, tried, equations, points, draw_beforehand(problem, tried))
        for equation, z, (noise, value) in zip(equations, points, results, strict=True):
            trial = _judge(problem, equation, z, noise, value, strictly=looks_closely)
            # A few points can show that a smooth function is a line, but not that a curve never turns.
            trial.is_line &= looks_closely or equation.noise not in paths[equation.site].kinked
            trial.is_monotone &= looks_closely or equation.noise not in paths[equation.site].turned
            trials[equation.site].append(trial)
    return trials


def _judge(
    problem: Problem, equation: Equation, z: np.ndarray, noise: np.ndarray, value: np.ndarray, strictly: bool
) -> _Trial:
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
    always_moves = bool(moves.all() if equation.site in problem.shares_noise else moves.any())
    is_monotone = not (mixes or turns.any() or stalls.any())
    return _Trial(equation, not mixes, is_monotone and equation.affine, is_monotone, always_moves, float(effect.mean()))


def _continuous_targets(problem: Problem, found: Arrays) -> Arrays:
    """The evidence on deterministic sites that has a density. Values that recur by chance need no solving."""
    children = problem.structure.children()
    smooth = reach([name for name in problem.sites if problem.is_continuous(name)], children.__getitem__)
    names = [name for name in problem.evidence if name in smooth and problem.sites[name].kind == "deterministic"]
    known, targets = problem.structure.trials, {}
    if names and tuple(names) not in known:
        if len(known) >= _CACHED_TRIALS:
            known.clear()
        known[tuple(names)] = _sizes_and_atoms(problem, names)
    for name, (size, atoms) in known.get(tuple(names), {}).items():
        problem.tolerances[name], observed = 1e-6 * size, problem.evidence[name]
        recurs = (np.isin(observed, atoms) if len(atoms) else np.False_) | found.get(name, False)
        targets[name] = np.where(recurs, np.nan, observed) if recurs.any() else observed
    return {name: values for name, values in targets.items() if not np.isnan(values).all()}


def _sizes_and_atoms(problem: Problem, names: list[str]) -> dict[str, tuple[float, np.ndarray]]:
    """For those of some sites that have a density under the prior: their usual size, and the values that recur."""
    rng, draws = np.random.default_rng(1), problem.structure.draws
    units = problem.trial_units(rng, 256)
    fixed = {name: values for name, values in problem.evidence_of(units.group).items() if name in draws}
    run, found = run_conditioned(problem, units, fixed), {}
    for name in names:
        values = np.sort(run["value", name], axis=0)
        atoms, values = np.unique(values[1:][values[1:] == values[:-1]]), values[np.isfinite(values)]
        if not np.isin(values, atoms).all() and not (values == values.round()).all():
            if len(atoms) > len(values) / 50 and problem.sites[name].example.element_size() < 8:
                atoms = atoms[[(values == atom).mean() > 0.02 for atom in atoms]]  # float32 values collide
            found[name] = float(np.median(np.abs(values[values != 0]))), atoms
    return found
