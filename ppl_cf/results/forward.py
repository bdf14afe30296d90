"""Take units through the factual world and that of an action, with noise that the action cannot shift."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ppl_cf.inference.evidence import check_particles
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, pose
from ppl_cf.inference.running.worlds import action_values
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import predict, run_conditioned
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Operation, Variable, World
from ppl_cf.model.program import Arrays
from ppl_cf.session import Session


class Forward:
    """`informed` names the random sites that the evidence bears on. Its methods run the model, as `Structure`'s do."""

    def __init__(self, session: Session, question: Question, world: World, informed: Collection[str]) -> None:
        self.world, self.vocabulary = world, session.vocabulary
        self.problem = problem = _problem(session, question, world, informed)
        # Sites with no noise of their own take turns at torch's generator, so they are drawn in a run with no action.
        unobserved = (
            name for name, site in problem.sites.items() if site.kind == "random" and name not in problem.observed
        )
        self.drawn = [name for name in unobserved if world and not problem.has_noise(name)]
        self.without_action = _problem(session, question, FACTUAL, informed) if self.drawn else problem

    def run(self, group: np.ndarray, chosen: Arrays, laws: Mapping[str, Any], seed: list[int]) -> Arrays:
        """Every site's values. `chosen` holds those of the informed sites, and `laws` the stochastic actions."""
        problem, world = self.problem, self.world
        if self.drawn:
            factual = _factual_run(self.without_action, group, chosen, seed).runs[FACTUAL]
            chosen = chosen | {name: factual.value[name] for name in self.drawn}
        particles = _factual_run(problem, group, chosen, seed)
        if world:
            action = action_values(problem, particles, tuple(each for each in world if each[0] not in laws))
            action |= {name: self.vocabulary.numbers(name, law.sample((len(group),))) for name, law in laws.items()}
            particles = predict(problem, particles, world, action)
        _check(problem, particles)
        return particles.runs[FACTUAL].value | particles.runs[world].value


def _problem(session: Session, question: Question, world: World, informed: Collection[str]) -> Problem:
    """Every site in the action's world. The factual world is run only as far as the evidence or the noise needs it."""
    structure, names = session.structure, session.vocabulary.names
    wanted = (*(Variable(name, world) for name in names), *map(Variable, informed))
    question = replace(question, target=Operation("+", wanted))
    problem = pose(structure, question, session.noise)
    # Independent noise belongs to a setting of the parents, so a unit keeps its response only where that stays.
    independent = [Variable(name) for name in problem.hidden if problem.kind(name) == "independent"]
    return pose(structure, question, session.noise, independent) if independent else problem


def _factual_run(problem: Problem, group: np.ndarray, chosen: Arrays, seed: list[int]) -> Particles:
    """Each site's noise has a stream of its own, which the other sites and the action cannot shift."""
    torch.default_generator.manual_seed(int(np.random.default_rng([*seed, len(chosen)]).integers(2**62)))
    noise = {}
    for name, world in problem.noise_keys():
        is_fresh = bool(world) and problem.kind(name) == "independent"
        rng = np.random.default_rng([*seed, zlib.crc32(name.encode()), is_fresh])
        noise[name, world] = rng.standard_normal((len(group), *problem.noise_shape(name)))
    replayed = {(name, FACTUAL): values for name, values in chosen.items()}
    particles = Particles(group, noise, replayed, log_weight=np.zeros((len(group), 1)))
    evidence = problem.evidence_of(group) | {name: chosen[name] for name in chosen.keys() & problem.observed}
    run = run_conditioned(problem, particles, evidence)
    for name in problem.evidence.keys() & run.value.keys():  # as it was given, and not as rounding rebuilds it
        run.value[name] = np.where(np.isnan(evidence[name]), run.value[name], evidence[name])
    return particles.with_run(FACTUAL, run)


def _check(problem: Problem, particles: Particles) -> None:
    """As for a query, except that a computed site may be NaN in a table."""
    random = {name for name, site in problem.sites.items() if site.kind == "random"}
    runs = {
        world: replace(run, value={name: run.value[name] for name in run.value.keys() & random})
        for world, run in particles.runs.items()
    }
    check_particles(problem, replace(particles, runs=runs))
