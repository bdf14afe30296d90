"""Scout from the target's side: a region that no draw visits can decide a mean, if the target is large enough there."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.watching import SHARP
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.scouting.descent import NEAR_GUARD, STEEP
from ppl_cf.inference.sampling.scouting.sight import look
from ppl_cf.inference.sampling.scouting.survey import FEW_VISITS, Survey, can_scout, scout
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.language.terms import COMPARISONS, Operation, Term, is_event
from ppl_cf.model.program import ModelFailure

_CASES_PROBED = 8
_MANY_VALUES = 8  # a guard with more is taken as continuous
_OUT_OF_REACH = 3.0  # spreads of a guard; if even the stretched probes stay this far from 0, it is an idle safeguard
_FAR = 5.0  # standard deviations of the target
_MATTERS = 0.2  # of an error bar
_PROBES, _FEW_PROBES = 512, 3


class Tilted(NoiseSpace):
    """All the noise, with the posterior weighed by the target's distance from its mean, in standard deviations."""

    def __init__(self, space: NoiseSpace, estimate: Estimate) -> None:
        super().__init__(space.problem, space.groups, space.rng, is_whole=True)
        self.mean = estimate.mean.reshape(len(self.groups), 1, self.problem.parts, -1)
        spread = estimate.mcse.reshape(self.mean.shape) * np.sqrt(estimate.per_group["ess"]).reshape(-1, 1, 1, 1)
        self.spread = np.maximum(spread, 1e-9 * np.abs(self.mean) + 1e-30)

    def weighed(self, points: np.ndarray, problem: Problem | None = None) -> Particles:
        particles, target = super().weighed(points, problem), self.problem.question.target
        with np.errstate(all="ignore"):
            values = particles.evaluate(target).reshape(len(self.groups), points.shape[1], self.problem.parts, -1)
            distance = np.nan_to_num(np.abs(values - self.mean) / self.spread, posinf=0.0).max(axis=-1)
            guards = {f"query {at}": SHARP * particles.evaluate(gap) for at, gap in enumerate(_switches(target))}
        run = particles.runs[FACTUAL]
        particles = particles.with_run(FACTUAL, replace(run, guard=run.guard | guards))
        return particles.weighed(np.log1p(distance).reshape(len(particles), -1))


def scout_target(space: NoiseSpace, estimate: Estimate) -> Survey | None:
    """None where the target's switches and bumps leave no region too small for the draws."""
    problem, reader = space.problem, space.problem.structure.reader
    # The error bar of a probability already leaves room for what no draw has met.
    if (
        is_event(problem.question.target)
        or len(estimate.failures) == len(space.groups)
        or not problem.structure.batched
    ):
        return None
    # Chains and filters draw the noise that no evidence bears on from its plain prior.
    if estimate.method not in ("importance", "svi") and space.has_rare_rest:
        return scout(Tilted(space, estimate))
    if not (reader.kinked or reader.turned or any(_switches(problem.question.target))):
        return None
    tilted = Tilted(space, estimate)
    if not can_scout(tilted):
        return None
    try:
        guards = look(tilted, tilted.stretched(tilted.active).draw(tilted.cases, _PROBES, tilted.rng)).guards
    except ModelFailure:  # it cannot run far out, which is where scouts go
        return None
    if not any(_may_hide_a_region(case[:, :-1].T) for case in guards[:: -(-len(guards) // _CASES_PROBED)]):
        return None
    return scout(tilted, lambda finds: not finds.has_new_branch)


def is_overlooked(survey: Survey, space: NoiseSpace, estimate: Estimate, log_evidence: np.ndarray) -> np.ndarray:
    """By group: whether the scouts found far values that move the mean, and that the draws would seldom meet."""
    plain = NoiseSpace(space.problem, space.groups, space.rng, is_whole=True)
    ess = estimate.per_group["ess"].repeat(space.problem.parts)[:, None]
    patches = survey.patches
    log_total = np.maximum(log_evidence, patches.log_mass.max(axis=1))  # poor draws understate the evidence
    with np.errstate(all="ignore"):
        distance = np.exp(patches.log_likelihood - plain.likelihood(patches.peaks)[0])
        shift = np.exp(patches.log_mass - log_total[:, None])
        is_seldom = ess * shift / distance < FEW_VISITS
    return space.any_in_group(is_seldom & (distance > _FAR) & (shift * np.sqrt(ess) > _MATTERS))


def _switches(term: Term) -> Iterator[Term]:
    """The quantities that are 0 where the query's own operations switch."""
    if isinstance(term, Operation):
        if term.operator == "abs":
            yield term.operands[0]
        elif term.operator in (*COMPARISONS, "minimum", "maximum") and len(term.operands) == 2:
            yield Operation(np.subtract, term.operands)
        for operand in term.operands:
            yield from _switches(operand)


def _may_hide_a_region(guards: np.ndarray) -> bool:
    """By guard and probe. Whether the probes miss one side of a switch, a bump, or the band between two switches."""
    spread = guards.std(axis=1)
    guards = guards[(spread > STEEP) & (np.abs(guards).min(axis=1) < _OUT_OF_REACH * spread)]
    guards = guards[(np.diff(np.sort(guards, axis=1), axis=1) > 0).sum(axis=1) > _MANY_VALUES]  # continuous ones
    is_smooth = np.abs(guards).max(axis=1) < np.sqrt(SHARP)
    if (np.minimum((guards > 0).sum(axis=1), (guards < 0).sum(axis=1)) < _FEW_PROBES).any():
        return True
    if (is_smooth & ((np.abs(guards) < NEAR_GUARD).sum(axis=1) < _FEW_PROBES)).any():
        return True
    # A switch that is met twice, as in two worlds, has no band between its copies.
    scaled = guards / np.take_along_axis(guards, np.abs(guards).argmax(axis=1)[:, None], axis=1)
    distinct = np.array(list({row.tobytes(): row for row in scaled.round(12) + 0.0}.values())).reshape(-1, _PROBES)
    sides = np.where(distinct > 0, 1.0, -1.0)
    return bool((np.abs(np.triu(sides @ sides.T, 1)) > _PROBES - 2 * _FEW_PROBES).any())
