"""Abduct once, predict many times: the posterior of the noise, as particles that can take any number of actions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ppl_cf.errors import QueryError, listing
from ppl_cf.inference.engine import estimate
from ppl_cf.inference.evidence import check_particles
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, pose
from ppl_cf.inference.running.worlds import fit_shape
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import predict, run_conditioned
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question, show
from ppl_cf.language.terms import Operation, Supplied, Variable, World
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import Structure


@dataclass(frozen=True)
class Abduction:
    """Particles that fit the evidence, in the order of their groups. Its methods run the model, as `Structure`'s do."""

    problem: Problem
    world: World  # every site that may be set, with its value left open
    particles: Particles
    weights: np.ndarray  # they sum to 1 in each group
    row_of: np.ndarray  # each row of evidence has the groups `row_of[row] * draw_count + draw`
    method: str
    ess: np.ndarray  # by group; infinite where the particles are all that there are

    @property
    def is_exact(self) -> bool:
        """Whether the particles list every case. A site that hides discrete noise has only a draw of it."""
        hides = any(self.problem.kind(name) for name, worlds in self.problem.hidden.items() if len(worlds) > 1)
        return self.method in EXACT and not hides

    @property
    def factual(self) -> Arrays:
        return self.particles.runs[FACTUAL].value

    def take(self, rows: np.ndarray) -> "Abduction":
        """Some of the particles, perhaps many times over, so that one run can try many actions."""
        return replace(self, particles=self.particles.take(rows), weights=self.weights[rows])

    def predict(
        self,
        action: Mapping[str, np.ndarray],
        rng: np.random.Generator,
        redraw: Mapping[str, np.ndarray] | None = None,
    ) -> Arrays:
        """The sites' values under an action, which has a value for each particle, or NaN to leave the site alone.

        `redraw` holds, for some random sites, which particles draw that site's noise afresh. Only sites that were
        named as open may be set or redrawn.
        """
        problem, world, count = self.problem, self.world, len(self.particles)
        particles = _with_fresh_noise(problem, self.particles, rng, [key for key in problem.noise_keys() if key[1]])
        for name, afresh in (redraw or {}).items():
            particles = self._redrawn(particles, name, afresh, rng)
        values = {name: fit_shape(rows, name, problem.sites[name].shape, count) for name, rows in action.items()}
        particles = predict(problem, particles, world, values)
        check_particles(problem, particles)
        return self.factual | particles.runs[world].value

    def _redrawn(self, particles: Particles, name: str, afresh: np.ndarray, rng: np.random.Generator) -> Particles:
        def mixed(new: np.ndarray | float, old: np.ndarray) -> np.ndarray:
            return np.where(afresh.reshape(-1, *(1,) * (old.ndim - 1)), new, old)

        factual = particles.runs[FACTUAL]
        noise = rng.standard_normal((len(particles), *self.problem.noise_shape(name)))
        if name not in self.problem.scope.varying[self.world]:  # it is replayed, except where there is a gap
            particles = replace(
                particles, chosen=particles.chosen | {(name, self.world): mixed(np.nan, factual.value[name])}
            )
            return particles.with_run(FACTUAL, replace(factual, noise=factual.noise | {name: noise}))
        if name in factual.noise:
            factual = replace(factual, noise=factual.noise | {name: mixed(noise, factual.noise[name])})
        if name in factual.setting:  # new noise is not bound by the factual response
            factual = replace(factual, setting=factual.setting | {name: mixed(np.nan, factual.setting[name])})
        return particles.with_run(FACTUAL, factual)


def abduct_once(
    structure: Structure, question: Question, request: Request, wanted: Collection[str], open_sites: Collection[str]
) -> Abduction:
    """Particles for predicting the sites in `wanted` under actions on `open_sites`.

    A sampler's diagnostics watch the question's target, and it keeps `request.keep` particles for each group.
    """
    world: World = tuple((name, Supplied()) for name in sorted(open_sites))
    outputs = Operation("+", tuple(Variable(name, where) for name in wanted for where in (FACTUAL, world)))
    problem = pose(structure, replace(question, target=outputs), request.noise)
    if any(variable.world for variable in problem.event_variables) and problem.hidden:
        raise QueryError(
            f"Evidence about another world cannot be used here, since {listing(problem.hidden)} hides its noise. "
            "Give factual evidence, or write that noise out as a site."
        )
    # First the factual values of the random sites, by whichever method suits the evidence.
    needed, sites = problem.scope.needed[FACTUAL], structure.sites
    names = [name for name in sites if name in needed and sites[name].kind == "random" and name not in problem.known]
    also, rng = tuple(map(Variable, names)), np.random.default_rng([request.seed, 1])
    found, row_of = estimate(structure, question, replace(request, also=also, needs_also=True))
    if found.weights[0, 0].size > 1:  # the parts of a plate have weights of their own
        found = replace(found.resampled(request.keep or 1, rng), method="importance")
    weights = found.weights.reshape(found.weights.shape[:2])
    group, outcome = np.nonzero(weights)
    chosen = {(variable.name, FACTUAL): found.joint[show(variable)][group, outcome] for variable in also}

    # Then one run that replays them, and recovers the noise behind each.
    problem = pose(
        structure, replace(question.take(np.unique(row_of, return_index=True)[1]), target=outputs), request.noise
    )
    particles = Particles(group, chosen=chosen, log_weight=np.zeros((len(group), 1)))
    particles = _with_fresh_noise(problem, particles, rng, [key for key in problem.noise_keys() if not key[1]])
    evidence = problem.evidence_of(group)
    evidence |= {name: chosen[name, FACTUAL] for name in names if name in problem.observed}
    particles = particles.with_run(FACTUAL, run_conditioned(problem, particles, evidence))
    ess = found.per_group.get("ess", np.full(len(weights), np.inf))
    return Abduction(problem, world, replace(particles, chosen={}), weights[group, outcome], row_of, found.method, ess)


def _with_fresh_noise(
    problem: Problem, particles: Particles, rng: np.random.Generator, keys: list[tuple[str, World]]
) -> Particles:
    noise = {key: rng.standard_normal((len(particles), *problem.noise_shape(key[0]))) for key in keys}
    return replace(particles, noise=particles.noise | noise)
