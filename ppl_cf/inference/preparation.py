"""Trial runs that show how a problem can be made easier: which noise to solve for, and which plate to split."""

import math
from dataclasses import replace

import numpy as np

from ppl_cf.errors import ModelError
from ppl_cf.inference.enumeration import abduct, predict, run_conditioned
from ppl_cf.inference.evidence import Unsolved
from ppl_cf.inference.inversion import GRID, Equation, Solver, draw_beforehand, probe, spread
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.units import Units
from ppl_cf.language.question import show
from ppl_cf.language.terms import Operation, variables
from ppl_cf.structure.program import Arrays
from ppl_cf.structure.structure import reach

MAX_CANDIDATES = 6
MAX_SHARED_NOISE = 256
MAX_OPTIONS = 16
_CACHED_TRIALS = 64


def prepare(problem: Problem) -> Problem:
    """Set the problem up to solve its continuous evidence, and to treat a plate's independent parts one by one."""
    rng = np.random.default_rng(0)  # these runs choose a route; they are not part of any estimate
    _plan_solving(problem, rng)
    _refuse_equations(problem, rng)
    _split_plate(problem, rng)
    return problem


def sum_out_own_noise(problem: Problem) -> None:
    """For samplers: where an observed site has a discrete noise to itself, draw only the values that fit."""
    sites, children = problem.sites, problem.structure.children()
    finite = []
    for name in () if problem.structure.opaque else problem.evidence:
        own = [
            sites[parent]
            for parent in sorted(sites[name].parents)
            if children[parent] == {name} and parent not in problem.observed
        ]
        own = [
            site
            for site in own
            if site.probs is not None and site.shape == sites[name].shape and site.categories <= MAX_OPTIONS
        ]
        if own and sites[name].kind == "deterministic" and name not in problem.tolerances and not own[0].event_dim:
            finite.append(Equation(name, own[0].name))
    if finite:
        solver = problem.solve if isinstance(problem.solve, Solver) else Solver(problem)
        problem.solve = replace(solver, finite=finite)


def _trial_units(problem: Problem, rng: np.random.Generator, count: int) -> Units:
    count = min(count if problem.structure.batched else count // 4, max(2**22 // problem.cells(), 4))
    noise = {}
    for name, site in problem.sites.items():
        for world in problem.scope.worlds_of(name) if site.kind == "random" else ():
            noise[problem.noise_key(name, world)] = rng.standard_normal((count, *problem.noise_shape(name)))
    return Units(rng.integers(problem.groups, size=count), noise, log_weight=np.zeros((count, problem.units)))


def _unobserved_ancestors(problem: Problem, name: str) -> set[str]:
    causes = problem.structure.causes
    return reach(causes(name), causes, avoid=problem.known)


def _continuous_targets(problem: Problem) -> Arrays:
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
        targets[name] = np.where(np.isin(observed, atoms), np.nan, observed) if len(atoms) else observed
    return {name: values for name, values in targets.items() if not np.isnan(values).all()}


def _sizes_and_atoms(problem: Problem, names: list[str]) -> dict[str, tuple[float, np.ndarray]]:
    """For those of some sites that have a density under the prior: their usual size, and the values that recur."""
    rng, draws = np.random.default_rng(1), problem.structure.draws
    units = _trial_units(problem, rng, 256)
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


def _plan_solving(problem: Problem, rng: np.random.Generator) -> None:
    targets = _continuous_targets(problem)
    order = problem.order
    sources = {
        name: {other for other in _unobserved_ancestors(problem, name) if problem.is_continuous(other)}
        for name in targets
    }
    remaining = [name for name in targets if sources[name]]
    if not remaining:
        return
    held = reach(problem.drawn_sites(), problem.structure.causes)
    sources = {name: noises - held for name, noises in sources.items()}
    problem.targets = {name: targets[name] for name in remaining}
    problem.solve = solver = Solver(problem)
    units = _trial_units(problem, rng, 32)

    # Peel off the sites that have a noise which reaches no other remaining site. Those can be solved last.
    while remaining:
        users: dict[str, int] = {}
        for noise in (noise for name in remaining for noise in sources[name]):
            users[noise] = users.get(noise, 0) + 1
        candidates = {}
        for name in remaining:
            site, direct = problem.sites[name], problem.structure.causes(name)
            own = [
                problem.sites[noise] for noise in sources[name] if users[noise] == 1 and noise not in problem.observed
            ]
            own = [noise for noise in own if noise.shape == site.shape and not noise.event_dim]
            candidates[name] = sorted(
                (noise.name for noise in own), key=lambda noise: (noise not in direct, -order[noise])
            )
        stage = _best_equations(problem, units, candidates)
        if not stage:
            break
        solver.stages.insert(0, stage)
        remaining = [name for name in remaining if name not in {equation.site for equation in stage}]
        problem.solved |= {equation.noise for equation in stage if not np.isnan(targets[equation.site]).any()}

    if remaining:
        solver.entangled = remaining
        solver.shared_noise = sorted(set().union(*(sources[name] for name in remaining)), key=order.__getitem__)
        size = sum(math.prod(problem.sites[name].shape) for name in solver.shared_noise)
        if not 0 < size <= MAX_SHARED_NOISE:
            raise Unsolved(remaining)
        if size == sum(targets[name][0].size for name in remaining) and not any(
            np.isnan(targets[name]).any() for name in remaining
        ):
            problem.solved |= set(solver.shared_noise)


def _best_equations(problem: Problem, units: Units, candidates: dict[str, list[str]]) -> list[Equation]:
    """For each site the best noise to solve for: affine if possible, and then the one that moves the site most."""
    best: dict[str, tuple[tuple[bool, float], Equation]] = {}
    drawn = draw_beforehand(problem, units)
    for rank in range(MAX_CANDIDATES):
        equations = [Equation(name, noises[rank]) for name, noises in candidates.items() if rank < len(noises)]
        if not equations:
            break
        points = [grid / 2 for grid in spread(problem, units, equations, GRID)]
        # A last point moves every other element, to show whether each element answers to its own noise alone.
        points = [
            np.concatenate([z, np.where(np.arange(z[0, 0].size).reshape(z.shape[2:]) % 2, z[0], z[-1])[None]])
            for z in points
        ]
        for equation, z, (noise, value) in zip(
            equations, points, probe(problem, units, equations, points, drawn), strict=True
        ):
            rounding = (
                1e3 * np.finfo(np.float32 if problem.sites[equation.site].example.element_size() < 8 else float).eps
            )
            with np.errstate(all="ignore"):
                slack = rounding * np.abs(np.nan_to_num(value)).max(axis=0) / 10
                mixes = np.abs(value[-1] - np.where(z[-1] < 0, value[0], value[-2])) > slack
                noise, value, steps = noise[:-1], value[:-1], np.diff(value[:-1], axis=0)
                turns = (steps > slack).any(axis=0) & (steps < -slack).any(axis=0)
                line = value[0] + (noise - noise[0]) * (value[-1] - value[0]) / (noise[-1] - noise[0])
                equation.affine = (
                    not (np.abs(line - value) > slack).any()
                    and not (np.isnan(value).any(0) & ~np.isnan(value).all(0)).any()
                )
                slopes = (value[-1] - value[0]) / (noise[-1] - noise[0])
                if equation.affine and np.ptp(slopes) < 1e-12 * abs(slopes.flat[0]):
                    equation.slope = float(f"{slopes.flat[0]:.13g}")
            merit = (equation.affine, float(np.nan_to_num(np.abs(value[5] - value[3])).mean()))
            if (
                not turns.any()
                and not mixes.any()
                and np.nan_to_num(steps).any()
                and (equation.site not in best or merit > best[equation.site][0])
            ):
                best[equation.site] = merit, equation
    return [equation for _, equation in best.values()]


def _refuse_equations(problem: Problem, rng: np.random.Generator) -> None:
    """Raise for an event that sets continuous quantities equal. No draw would fit it, and a near miss is not a hit."""
    for event in problem.events:
        is_equation = isinstance(event, Operation) and event.operator == "=="
        if is_equation and any(problem.has_continuous_cause(variable.name) for variable in variables(event)):
            units = _predict_all(problem, abduct(problem, _trial_units(problem, rng, 64)))
            left, right = map(units.evaluate, event.operands)  # type: ignore[union-attr]
            gaps = (left.reshape(len(units), -1) - right.reshape(len(units), -1))[:, 0].round(9)
            if len(np.unique(gaps)) > 0.9 * len(units) and (gaps != gaps.round()).any():
                raise ModelError(
                    f"The evidence {show(event)} is an exact equation in continuous quantities, which can be treated "
                    "only for one site in the factual world. Make it a site of the model, or observe an interval."
                )


def _split_plate(problem: Problem, rng: np.random.Generator) -> None:
    """If all that is uncertain lies in one plate, its parts are separate, small problems."""
    sites, children = problem.sites, problem.structure.children()
    needed = set().union(*problem.scope.needed.values())
    free = {name for name, _ in problem.free_noise()}
    sizes = {sites[name].shape[:1] if sites[name].in_plate else () for name in free}
    if (
        len(sizes) != 1
        or sizes & {(), (1,)}
        or not all(map(problem.has_noise, free))
        or getattr(problem.solve, "entangled", None)
    ):
        return
    size = sizes.pop()
    uncertain = reach(free | problem.solved, children.__getitem__) & needed
    asked = {variable.name for term in (problem.question.target, *problem.events) for variable in variables(term)}
    if any(sites[name].shape[:1] != size for name in uncertain) or any(
        sites[name].shape not in ((), size) for name in asked
    ):
        return
    if not any(variable.name in uncertain for variable in variables(problem.question.target)):
        return

    # A plate only promises independence, so test it: redraw some parts, and the others must not move.
    first, second = _trial_units(problem, rng, 32), _trial_units(problem, rng, 32)
    kept = rng.random((len(first), *size)) < 0.5
    mixed = {
        key: np.where(kept.reshape(*kept.shape, *(1,) * (noise.ndim - 2)), noise, second.noise[key])
        if key[0] in uncertain
        else noise
        for key, noise in first.noise.items()
    }
    problem.units, problem.per_unit = size[0], uncertain | {name for name in asked if sites[name].shape}
    runs = [_run_all_worlds(problem, units) for units in (first, replace(first, noise=mixed))]
    for world, run in runs[0].runs.items():
        for key, values in run.items():
            moves = key == "log_weight" or (isinstance(key, tuple) and key[0] != "reached" and key[1] in uncertain)
            if moves and not np.allclose(
                values[kept], runs[1].runs[world].get(key, values)[kept], rtol=1e-6, atol=0, equal_nan=True
            ):
                problem.units, problem.per_unit = 1, set()
                return


def _run_all_worlds(problem: Problem, units: Units) -> Units:
    units = replace(units, runs={FACTUAL: run_conditioned(problem, units, problem.evidence_of(units.group))})
    return _predict_all(problem, units)


def _predict_all(problem: Problem, units: Units) -> Units:
    for world in problem.worlds:
        units = predict(problem, units, world)
    return units
