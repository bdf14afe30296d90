"""Pearl's three steps, in Pyro's own words. Start reading here.

A *particle* is one setting of the exogenous noise: one way that things might have been.

1. Abduction: `pyro.condition` the model on the evidence, and weigh each particle by how well it fits.
2. Action: `pyro.do` replaces the mechanisms that the question sets.
3. Prediction: `poutine.replay` takes each particle through the changed model.

The methods that run the model differ only in how they choose their particles. `run_world` calls the small functions
below for a whole batch of them at once, with a handler, `mechanisms`, that computes each random site from its noise.
"""

import pyro
from pyro import poutine

from ppl_cf.inference.evidence import fill_gaps, weigh_observations
from ppl_cf.inference.particles import Particles, Run
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.handlers import Action, ForgetObservations, Inputs, Mechanisms, as_trace
from ppl_cf.inference.running.worlds import action_values, run_world
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.language.terms import World
from ppl_cf.model.program import Arrays


def abduct(problem: Problem, particles: Particles) -> Particles:
    """Step 1: weigh each particle by the probability of its noise and of the evidence."""
    # No setting of continuous noise hits an observed value by chance: that noise is solved for.
    particles, solved = problem.solve(particles)
    particles, evidence = fill_gaps(problem, particles)
    factual = run_conditioned(problem, particles, evidence | solved)
    return weigh_observations(problem, particles.with_run(FACTUAL, factual))


def run_conditioned(problem: Problem, particles: Particles, evidence: Arrays) -> Run:
    """Run the factual world for each particle."""

    def factual_world(mechanisms: Mechanisms, inputs: Inputs) -> None:
        model = poutine.replay(problem.structure.program, trace=as_trace(inputs.replayed))
        with mechanisms:
            pyro.condition(model, data=inputs.evidence)()

    return run_world(problem, particles, FACTUAL, factual_world, evidence=evidence)


def predict(problem: Problem, particles: Particles, world: World, action: Arrays | None = None) -> Particles:
    """Steps 2 and 3: run each particle again, with the same noise, in a world where some sites are set.

    `action` holds a value for each particle, with NaN to leave a site alone. By default it is what the world says.
    """

    def other_world(mechanisms: Mechanisms, inputs: Inputs) -> None:
        model = poutine.replay(ForgetObservations()(problem.structure.program), trace=as_trace(inputs.replayed))
        pyro.do(mechanisms(model), data=Action(inputs, mechanisms))()

    action = action_values(problem, particles, world) if action is None else action
    return particles.with_run(world, run_world(problem, particles, world, other_world, action=action))


def predict_all(problem: Problem, particles: Particles) -> Particles:
    """Take abducted particles through every world of the question."""
    for world in problem.worlds:
        particles = predict(problem, particles, world)
    return particles
