"""Tell evidence that has only a density, and must be solved for, from values that recur by chance: atoms."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, Scale, Solving
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.model.program import Arrays, ModelFailure
from ppl_cf.model.structure import reach

_CACHED_TRIALS = 64
_FARTHEST = 12.0  # standard deviations, for a site that is flat wherever the prior usually is
_NUDGE = 1e-5  # of the noise: enough for float32, and too little to cross a jump
_FEW_FLOATS = 1e10  # within a site's spread: among more, no two of its trial values meet by chance


def continuous_targets(problem: Problem, found: Arrays) -> Solving:
    """The evidence on deterministic sites that has a density. Values that recur by chance need no solving."""
    children = problem.structure.children()
    smooth = reach([name for name in problem.sites if problem.is_continuous(name)], children.__getitem__)
    names = [name for name in problem.evidence if name in smooth and problem.sites[name].kind == "deterministic"]
    known, targets, scales = problem.structure.trials, {}, {}
    if names and tuple(names) not in known:
        if len(known) >= _CACHED_TRIALS:
            known.clear()
        known[tuple(names)] = _scales_and_atoms(problem, names)
    for name, (scale, atoms) in known.get(tuple(names), {}).items():
        scales[name], observed = scale, problem.evidence[name]
        recurs = (np.isin(observed, atoms) if len(atoms) else np.False_) | found.get(name, False)
        targets[name] = np.where(recurs, np.nan, observed) if recurs.any() else observed
    targets = {name: values for name, values in targets.items() if not np.isnan(values).all()}
    return Solving(targets=targets, atoms=found, scales=scales)


def _scales_and_atoms(problem: Problem, names: list[str]) -> dict[str, tuple[Scale, np.ndarray]]:
    """For those of some sites that have a density under the prior: their scale, and the values that recur."""
    rng = np.random.default_rng(1)
    particles = problem.trial_particles(rng, 256)
    found = _among(problem, _values(problem, particles), names)
    if flat := [name for name in names if name not in found]:
        with suppress(ModelFailure):  # it need not be able to run far out
            found |= _far_out(problem, particles, flat)
    return found


def _far_out(problem: Problem, particles: Particles, names: list[str]) -> dict[str, tuple[Scale, np.ndarray]]:
    """The same for sites that have a density only in a tail, as an excess over a high threshold does."""
    stretch = np.linspace(0, _FARTHEST / 2, len(particles))
    far = {key: (z.T * stretch).T.clip(-_FARTHEST, _FARTHEST) for key, z in particles.noise.items()}
    before, after = (
        _values(problem, replace(particles, noise={key: z + nudge for key, z in far.items()})) for nudge in (0, _NUDGE)
    )
    moving = [name for name in names if (np.abs(after[name] - before[name]) > 0).any()]
    return _among(problem, before, moving)


def _values(problem: Problem, particles: Particles) -> Arrays:
    evidence, draws = problem.evidence_of(particles.group), problem.structure.draws
    return run_conditioned(problem, particles, {name: evidence[name] for name in evidence if name in draws}).value


def _among(problem: Problem, trials: Arrays, names: list[str]) -> dict[str, tuple[Scale, np.ndarray]]:
    found = {}
    for name in names:
        values = np.sort(trials[name], axis=0)
        atoms, values = np.unique(values[1:][values[1:] == values[:-1]]), values[np.isfinite(values)]
        eps = float(np.finfo(np.float32 if problem.is_single_precision(name) else float).eps)
        is_whole = ((values == values.round()) & (eps * np.abs(values) < 0.25)).all()  # all large floats are
        if not np.isin(values, atoms).all() and not is_whole:
            levels = np.unique(values)
            scale = Scale(float(np.median(np.abs(levels - np.median(levels)))), float(np.median(np.abs(levels))), eps)
            if scale.spread < _FEW_FLOATS * eps * scale.size:  # values collide by rounding alone
                atoms = atoms[[(values == atom).mean() > 0.02 for atom in atoms]] if len(atoms) else atoms
            found[name] = scale._replace(spread=scale.spread or scale.size), atoms
    return found
