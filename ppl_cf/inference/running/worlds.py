"""Gather what goes into a run of one world, and run it for a batch of particles."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

import numpy as np
import torch

from ppl_cf.errors import QueryError
from ppl_cf.inference.particles import Particles, Run
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.handlers import Finished, Inputs, Mechanisms
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.language.shapes import fit_shape
from ppl_cf.language.terms import ByRow, Constant, Policy, Variable, World
from ppl_cf.model.program import Arrays, Tensors, blame_model


def run_world(
    problem: Problem,
    particles: Particles,
    world: World,
    run: Callable[[Mechanisms, Inputs], None],
    evidence: Arrays | None = None,
    action: Arrays | None = None,
) -> Run:
    """Call `run` for each particle, with that particle's inputs, and collect the records."""
    inputs = Inputs(replayed=_exogenous_values(problem, particles, world), evidence=evidence or {})
    complete = {name for name, array in (inputs.replayed | inputs.evidence).items() if not _has_gaps(array)}
    if not world:
        complete |= problem.known - problem.evidence.keys()
    _add_noise(inputs, problem, particles, world, complete)
    for name, values in (action or {}).items():
        # In the site's own dtype: a bool where the model expects a number would index as a mask.
        inputs.action[name] = problem.sites[name].cast(torch.tensor(np.nan_to_num(values))).numpy()
        if name in problem.scope.set_in_part[world]:
            inputs.left_alone[name] = np.isnan(values)

    def one_particle(tensors: Tensors) -> Tensors:
        own = Inputs.unflattened(tensors)
        mechanisms = Mechanisms(problem, world, own, complete)
        with suppress(Finished), mechanisms.watch or nullcontext():
            run(mechanisms, own)
        return mechanisms.finish().flattened()

    when = f"with {', '.join(repr(name) for name in inputs.action)} set" if world else "in the factual world"
    with blame_model(when, "Check that its mechanisms accept the values in the query."):
        record = Run.unflattened(problem.structure.run_units(one_particle, inputs.flattened(), len(particles)))
    for name in problem.scope.varying[world] - record.value.keys():  # sites that no run reached
        if problem.sites[name].kind != "factor":
            record.value[name] = np.full((len(particles), *problem.sites[name].shape), np.nan)
    for name in problem.scope.policies[world].keys() & record.value.keys():
        _check_defined(name, record.value[name][particles.alive & (record.reached.get(name, 1) > 0)])
    for name, values in (action or {}).items():  # as they were given, whatever the site's dtype made of them
        if name in inputs.left_alone and name in problem.scope.needed[world]:
            values = np.where(np.isnan(values), particles.with_run(world, record).value(Variable(name, world)), values)
        record.value[name] = np.asarray(values)
    return record


def _has_gaps(array: np.ndarray) -> bool:
    return bool(np.isnan(array.max(initial=0)))


def _exogenous_values(problem: Problem, particles: Particles, world: World) -> Arrays:
    """The random sites to replay: those that the action cannot reach, and any whose response has been chosen."""
    unreached = problem.scope.needed[world] - problem.scope.varying[world]
    values = {name: particles.value(Variable(name)) for name in unreached if problem.sites[name].kind == "random"}
    return values | {name: array for (name, where), array in particles.chosen.items() if where == world}


def _add_noise(inputs: Inputs, problem: Problem, particles: Particles, world: World, complete: set[str]) -> None:
    """The noise for this world, and what earlier worlds have settled."""
    factual = particles.runs[FACTUAL] if world else Run()
    for name in problem.scope.needed[world]:
        noise = factual.noise.get(name, particles.noise.get(problem.noise_key(name, world)))
        if noise is not None and not (world and name in complete):
            inputs.noise[name] = noise
        if world and name in problem.observed and (problem.is_continuous(name) or name in problem.solving.scales):
            inputs.factual[name] = factual.value[name]
        if earlier := _runs_to_repeat(problem, particles, name, world):
            inputs.settings[name] = np.stack([run.setting[name] for run in earlier], axis=1)
            inputs.responses[name] = np.stack([run.response[name] for run in earlier], axis=1)


def _runs_to_repeat(problem: Problem, particles: Particles, name: str, world: World) -> list[Run]:
    """The earlier runs whose responses a site has to be told of: shared noise repeats those that it gave itself."""
    if world and name in problem.shared_noise and name in problem.scope.varying[world] and not particles.chosen:
        factual = particles.runs[FACTUAL]
        return [factual] if name in factual.setting else []
    return earlier_runs(problem, particles, name, world)


def earlier_runs(problem: Problem, particles: Particles, name: str, world: World) -> list[Run]:
    """The runs before this world's in which a site that hides its noise has responded."""
    worlds = problem.hidden.get(name, [])
    earlier = worlds[: worlds.index(world)] if world in worlds else []
    return [particles.runs[other] for other in earlier if name in particles.runs[other].setting]


def action_values(problem: Problem, particles: Particles, world: World) -> Arrays:
    """The value that each particle's intervened sites are set to, in the sites' shapes. Policies act in the run."""
    action = {}
    for name, term in world:
        shape = problem.sites[name].shape
        if isinstance(term, Constant):
            action[name] = fit_shape(np.array([term.value], dtype=float), name, shape, len(particles))
        elif isinstance(term, ByRow):
            rows = problem.rows_of(problem.question.by_row, particles.group)[name]
            action[name] = fit_shape(rows, name, shape, len(particles))
        elif not isinstance(term, Policy):
            action[name] = fit_shape(particles.evaluate(term), name, shape, len(particles))
            _check_defined(name, action[name][particles.alive])
    return action


def _check_defined(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise QueryError(
            f"The value set for {name!r} is sometimes undefined: it divides by zero, or reads a site that the "
            "run does not reach. Rule those cases out with given=."
        )
