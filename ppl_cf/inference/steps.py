"""Pearl's three steps, in Pyro's own words. Start reading here.

A *unit* is one setting of the exogenous noise: one way that things might have been.

1. Abduction: `pyro.condition` the model on the evidence, and weigh each unit by how well it fits.
2. Action: `pyro.do` replaces the mechanisms that the question sets.
3. Prediction: replay each unit's noise through the changed model.

`enumerate_units` takes every possible unit through these steps, which is exact. The approximate methods choose their
units differently, and use the same `abduct` and `predict`. `run_world` calls the small functions below for a whole
batch of units at once.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyro
from pyro import poutine

from ppl_cf.inference.evidence import fill_gaps, weigh_events, weigh_observations
from ppl_cf.inference.exact.settings import every_response, every_setting
from ppl_cf.inference.mechanisms import ForgetObservations, as_trace, run_world
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.worlds import action_values, cast_action, exogenous_values
from ppl_cf.language.terms import World
from ppl_cf.model.program import Arrays, Tensors
from ppl_cf.model.statements import Intercept


def enumerate_units(problem: Problem) -> Iterator[Particles]:
    """The joint posterior of the noise, in batches, with each unit's fate in every world of the question."""
    for units in every_setting(problem):
        # A site such as Bernoulli(p[x]) hides its noise, so its responses are listed as each world calls for them.
        units = every_response(problem, units, FACTUAL, partial(abduct, problem)).possible()
        if len(units):
            for world in problem.worlds:
                units = every_response(problem, units, world, partial(predict, problem, world=world))
            yield weigh_events(problem, units).possible()


def abduct(problem: Problem, units: Particles) -> Particles:
    """Step 1: weigh each unit by the probability of its noise and of the evidence."""
    # No setting of continuous noise hits an observed value by chance: that noise is solved for.
    units, solved = problem.solve(units) if problem.solve else (units, {})
    units, evidence = fill_gaps(problem, units)
    factual = run_conditioned(problem, units, evidence | solved)
    return weigh_observations(problem, replace(units, runs={FACTUAL: factual}))


def run_conditioned(problem: Problem, units: Particles, evidence: Arrays) -> Arrays:
    """Run the factual world for each unit."""

    def factual_world(mechanisms: Intercept, replayed: Tensors, evidence: Tensors) -> None:
        model = poutine.replay(problem.structure.program, trace=as_trace(replayed))
        with mechanisms:
            pyro.condition(model, data=evidence)()

    replayed = exogenous_values(problem, units, FACTUAL)
    return run_world(problem, units, FACTUAL, factual_world, replayed=replayed, evidence=evidence)


def predict(problem: Problem, units: Particles, world: World) -> Particles:
    """Steps 2 and 3: run each unit again, with the same noise, in a world where some sites are set."""

    def other_world(mechanisms: Intercept, replayed: Tensors, action: Tensors) -> None:
        model = poutine.replay(ForgetObservations()(problem.structure.program), trace=as_trace(replayed))
        pyro.do(mechanisms(model), data=dict(action))()

    action = action_values(problem, units, world)
    replayed = exogenous_values(problem, units, world)
    run = run_world(problem, units, world, other_world, replayed=replayed, action=cast_action(problem, action))
    run |= {("value", name): np.asarray(values) for name, values in action.items()}
    return replace(units, runs=units.runs | {world: run})
