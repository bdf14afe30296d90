"""Trial runs that show how a problem can be made easier: what to solve for or sum out, and which plate to split."""

from dataclasses import replace
from functools import partial

import numpy as np

from ppl_cf.errors import Error, ModelError
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.solving.equations import Findings, plan_solving
from ppl_cf.inference.solving.inversion import Equation, choose, draw_beforehand
from ppl_cf.inference.steps import abduct, predict_all, run_conditioned
from ppl_cf.language.equality import merge_same, same
from ppl_cf.language.question import show
from ppl_cf.language.shapes import mixtures
from ppl_cf.language.terms import Operation, Policy, Term, variables
from ppl_cf.model.structure import reach

MAX_OPTIONS = 16


def prepare(problem: Problem, findings: Findings) -> Problem:
    """Set the problem up to solve its continuous evidence, and to treat a plate's independent parts one by one."""
    rng = np.random.default_rng(0)  # these runs choose a route; they are not part of any estimate
    problem = replace(problem, solving=plan_solving(problem, findings, rng), trusts_noise=findings.trusts_noise)
    _refuse_equations(problem, rng)
    return _split_plate(problem, rng)


def with_own_noise_summed_out(problem: Problem) -> Problem:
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
        if own and sites[name].kind == "deterministic" and name not in problem.solving.scales and not own[0].event_dim:
            finite.append(Equation(name, own[0].name))
    if not finite:
        return problem
    stages = (*(problem.solving.stages or [draw_beforehand]), partial(choose, finite))
    return replace(problem, solving=replace(problem.solving, stages=stages))


def _refuse_equations(problem: Problem, rng: np.random.Generator) -> None:
    """Raise for an event that sets continuous quantities equal. No draw would fit it, and a near miss is not a hit."""
    for event in problem.events:
        is_equation = isinstance(event, Operation) and event.operator == "=="
        if is_equation and any(problem.has_continuous_cause(variable.name) for variable in variables(event)):
            particles = predict_all(problem, abduct(problem, problem.trial_particles(rng, 64)))
            left, right = map(particles.evaluate, event.operands)  # type: ignore[union-attr]
            left, right = (side.reshape(len(particles), -1)[:, 0] for side in (left, right))
            gaps = np.where(same(left, right), 0.0, left - right)
            if len(merge_same(np.unique(np.float32(gaps)).astype(float))) > 0.9 * len(gaps) and (gaps % 1).any():
                raise ModelError(
                    f"The evidence {show(event)} is an exact equation in continuous quantities, which can be treated "
                    "only for one site in the factual world. Make it a site of the model, or observe an interval."
                )


def _split_plate(problem: Problem, rng: np.random.Generator) -> Problem:
    """If all that is uncertain lies in one plate, its parts are separate, small problems."""
    sites, children = problem.sites, dict(problem.structure.children())
    needed = set().union(*problem.scope.needed.values())
    free = {name for name, _ in problem.free_noise()}
    sizes = {sites[name].shape[:1] if sites[name].in_plate else () for name in free}
    if len(sizes) != 1 or sizes & {(), (1,)} or not all(map(problem.has_noise, free)) or problem.solving.is_entangled:
        return problem
    size = sizes.pop()
    actions = [(name, term) for world in problem.worlds for name, term in world if _reads(term)]
    for site, term in actions:
        needed.add(site)
        for read in _reads(term):
            children[read] = children[read] | {site}
    uncertain = reach(free | problem.solving.solved, children.__getitem__) & needed
    # A sum or an element ties the parts together, even where no trial run would show it.
    if any(any(mixtures(term)) for term in (problem.question.target, *problem.events)) or any(
        _reads(mixture) & uncertain for _, term in actions for mixture in mixtures(term)
    ):
        return problem
    asked = {variable.name for term in (problem.question.target, *problem.events) for variable in variables(term)}
    if any(sites[name].shape[:1] != size for name in uncertain) or any(
        sites[name].shape not in ((), size) for name in asked
    ):
        return problem
    if not any(variable.name in uncertain for variable in variables(problem.question.target)):
        return problem

    # A plate only promises independence, so test it: redraw some parts, and the others must not move.
    first, second = (_far_and_near(problem.trial_particles(rng, 128), rng) for _ in range(2))
    kept = rng.random((len(first), *size)) < 0.5
    mixed = {
        key: np.where(kept.reshape(*kept.shape, *(1,) * (noise.ndim - 2)), noise, second.noise[key])
        if key[0] in uncertain
        else noise
        for key, noise in first.noise.items()
    }
    split = replace(
        problem, parts=size[0], per_part=frozenset(uncertain | {name for name in asked if sites[name].shape})
    )
    try:
        runs = [_run_all_worlds(split, particles) for particles in (first, replace(first, noise=mixed))]
    except Error:  # it cannot run that far out, so the usual units will have to do
        near = np.arange(0, len(first), 2)
        runs = [_run_all_worlds(split, particles.take(near)) for particles in (first, replace(first, noise=mixed))]
        kept = kept[near]
    rounding = 1e-6 if problem.structure.reader.uses_float32 else 1e-14
    for world, run in runs[0].runs.items():
        again = runs[1].runs[world].flattened()
        for (part, name), values in run.flattened().items():
            moves = part == "log_weight" or (part not in ("reached", "observed") and name in uncertain)
            if moves and not np.allclose(
                values[kept], again.get((part, name), values)[kept], rtol=rounding, atol=0, equal_nan=True
            ):
                return problem
    return split


def _reads(action: Term) -> set[str]:
    return set(action.reads) if isinstance(action, Policy) else {variable.name for variable in variables(action)}


def _far_and_near(particles: Particles, rng: np.random.Generator) -> Particles:
    """Move every other unit into the tails, where parts may meet at a shared limit that the prior seldom reaches."""
    shifts = rng.uniform(-7, 7, (len(particles.noise), len(particles))) * (np.arange(len(particles)) % 2)
    return replace(
        particles, noise={key: (z.T + shift).T for (key, z), shift in zip(particles.noise.items(), shifts, strict=True)}
    )


def _run_all_worlds(problem: Problem, particles: Particles) -> Particles:
    particles = replace(
        particles, runs={FACTUAL: run_conditioned(problem, particles, problem.evidence_of(particles.group))}
    )
    return predict_all(problem, particles)
