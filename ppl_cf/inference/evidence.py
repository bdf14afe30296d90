"""Weigh units by the evidence, and check that what remains can give an answer."""

from functools import reduce

import numpy as np

from ppl_cf.errors import ModelError, QueryError, listing
from ppl_cf.inference.hidden_noise import is_ambiguous, undetermined
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.language.equality import same
from ppl_cf.language.question import show
from ppl_cf.language.terms import COMPARISONS, Operation, Term, variables
from ppl_cf.model.program import Arrays

_NEGLIGIBLE_LOG_WEIGHT = -14.0  # a millionth of the best particle's
_FEWEST_THAT_ANSWER = 20  # every sampler demands a larger effective sample


class Unsolved(ModelError):
    """Exact evidence on continuous deterministic sites could not be reproduced in the way that was tried."""

    def __init__(self, names: list[str], is_flat: bool = False) -> None:
        super().__init__(
            f"The exact evidence on {listing(names)} cannot be treated: a continuous deterministic site must always "
            "answer to a noise of its own, with the same shape. Add such a noise, give the elements of a vector a site "
            "each, or observe an interval instead, as in '1.9 < Y < 2.1'."
        )
        self.names, self.is_flat = names, is_flat


class Atom(Unsolved):
    """Where `where` holds, the evidence on a site has a probability and not just a density."""

    def __init__(self, name: str, where: np.ndarray) -> None:
        super().__init__([name])
        self.where = where


class Undefined(ModelError):
    """A site is not a number, or has no density, for a particle that the evidence allows."""


def fill_gaps(problem: Problem, particles: Particles) -> tuple[Particles, Arrays]:
    """The values to condition on. Where a site is observed in part, the rest takes the values listed for it."""
    evidence = problem.evidence_of(particles.group)
    for (name, world), listed in particles.chosen.items():
        if not world and name in problem.observed:
            seen = np.asarray(evidence.get(name, problem.sites[name].observation))
            clashes = np.abs(listed - seen) > 0  # the parts of a plate are listed together, observed or not
            particles = particles.weighed(violation=by_part(problem, clashes, name in problem.per_part))
            evidence[name] = np.where(np.isnan(seen), listed, seen)
    return particles, evidence


def weigh_observations(problem: Problem, particles: Particles) -> Particles:
    """Add the factual run's scores, and rule out units that do not reproduce the observed values."""
    run = particles.runs[FACTUAL]
    scored = particles = particles.weighed(run.log_weight, run.violation)
    for name, observed in problem.rows_of(problem.evidence, particles.group).items():
        if name not in run.computed and not problem.structure.opaque:
            continue
        value = run.computed.get(name, run.value[name])
        if problem.sites[name].kind == "random":  # it may be computed in one branch and drawn in another
            value = np.where(np.isnan(value), run.value[name], value)
        if not problem.structure.opaque:
            observed = run.observed[name]
        elif name in run.observed:  # a run that does not reach the site misses the evidence too
            observed = np.where(np.isnan(run.observed[name]), observed, run.observed[name])
        if np.abs(value - observed).max(initial=0) <= problem.tolerance(name, 0.0):
            continue
        gaps, per_part = mismatch(problem, name, value, observed), name in problem.per_part
        if name in problem.solving.targets:
            was_solved = ~np.isnan(problem.rows_of(problem.solving.targets, particles.group)[name])
            plausible = scored.final_log_weight > -1e6  # a root further out than this drowns in rounding
            if (plausible & (by_part(problem, gaps * was_solved, per_part) > 0)).any():
                raise Unsolved([name])
        particles = particles.weighed(violation=by_part(problem, gaps, per_part))
    for name in problem.evidence:
        if problem.sites[name].is_mixed and problem.is_continuous(name):
            particles = _prefer_atoms(problem, particles, name)
    return particles


def _prefer_atoms(problem: Problem, particles: Particles, name: str) -> Particles:
    """If a branch that computes a site can give its observed value, one that draws it has no chance."""
    shape, rows = problem.evidence[name].shape, particles.group // problem.draw_count
    computed = particles.runs[FACTUAL].computed.get(name, np.full((len(particles), *shape[1:]), np.nan))
    known, seen = problem.solving.atoms.get(name, np.zeros(shape, dtype=bool)), np.zeros(shape, dtype=bool)
    alive = particles.alive
    np.logical_or.at(seen, rows[alive], same(computed, problem.evidence[name][rows])[alive])
    if (seen & ~known).any():
        raise Atom(name, seen)
    return particles.weighed(violation=by_part(problem, known[rows] & np.isnan(computed), name in problem.per_part))


def mismatch(problem: Problem, name: str, value: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """0 where a value agrees with the evidence; elsewhere it grows with the gap, which guides the search."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(value - observed)
    agrees = np.isnan(observed) | same(value, observed, problem.question.precision)
    if name in problem.solving.scales:
        agrees |= gap <= problem.tolerance(name, observed)
    return np.where(agrees, 0.0, 1 + np.nan_to_num(gap, posinf=1.0))


def weigh_events(problem: Problem, particles: Particles) -> Particles:
    """Rule out the units in which an event of the evidence fails."""
    for event in problem.events:
        per_part = any(variable.name in problem.per_part for variable in variables(event))
        particles = particles.weighed(
            violation=by_part(problem, np.moveaxis(_distance(particles, event, True), -1, 0), per_part)
        )
    return particles


def by_part(problem: Problem, values: np.ndarray, per_part: bool) -> np.ndarray:
    """Sum the elements within each independent part of a plate."""
    parts = problem.parts if per_part else 1
    values = values.reshape(len(values), parts, int(np.prod(values.shape[1:])) // parts)
    return values[..., 0] if values.shape[2] == 1 else values.sum(axis=2)


def _distance(particles: Particles, term: Term, wanted: bool) -> np.ndarray:
    """How far an event is from being as wanted, with the units' axis last."""
    match term:
        case Operation("not", (operand,)):
            return _distance(particles, operand, not wanted)
        case Operation("and" | "or" as word, operands):
            combine = np.add if (word == "and") == wanted else np.minimum
            return reduce(combine, (_distance(particles, operand, wanted) for operand in operands))
        case Operation("any" | "all" as word, (operand,)):
            distances = _distance(particles, operand, wanted).reshape(-1, len(particles))
            return distances.sum(axis=0) if (word == "all") == wanted else distances.min(axis=0)
    holds = np.abs(np.moveaxis(particles.evaluate(term), 0, -1)) > 0
    gap: np.ndarray | float = 1.0
    if isinstance(term, Operation) and term.operator in COMPARISONS:
        left, right = (np.moveaxis(particles.evaluate(operand), 0, -1) for operand in term.operands)
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(np.abs(left - right), nan=1.0, posinf=1.0).clip(min=np.finfo(float).tiny)
    return np.where(holds == wanted, 0.0, gap)


def check_particles(problem: Problem, particles: Particles) -> None:
    """Raise if a unit that the evidence allows has an invalid value, or needs an assumption that was not made."""
    alive = particles.final_log_weight != -np.inf
    for world, run in particles.runs.items():
        for name in problem.sites:
            if name in problem.strict.varying.get(world, ()) and name in run.value:
                broken = np.isnan(run.value[name])
                if problem.structure.opaque:
                    reached = run.reached.get(name, np.zeros(len(particles))) > 0
                    broken &= reached.reshape(-1, *(1,) * (broken.ndim - 1))
                if broken.any() and (alive & (by_part(problem, broken, name in problem.per_part) > 0)).any():
                    raise Undefined(
                        f"The site {name!r} is sometimes not a number, or has invalid parameters"
                        f"{' under the intervention' if world else ''}. Keep its mechanism within its domain."
                    )
    if (unscorable := ~(particles.final_log_weight < np.inf).all(axis=1)).any():
        name = list(problem.sites)[int(particles.runs[FACTUAL].culprit[unscorable.argmax()])]
        raise Undefined(
            f"The site {name!r} sometimes has invalid parameters, or no finite density. "
            "Keep its mechanism within its domain."
        )
    _check_replay(problem, particles)
    if not problem.trusts_noise and (
        names := [name for name in problem.undetermined if _is_ambiguous(problem, particles, name, alive)]
    ):
        raise undetermined(names)


def _check_replay(problem: Problem, particles: Particles) -> None:
    """Raise if the abducted noise of a particle that counts does not give its evidence back."""
    for name, missed in particles.runs[FACTUAL].missed.items():
        if not (missed := np.nan_to_num(missed)).any():
            continue
        log_weight, group = particles.final_log_weight, particles.group
        best = np.full((problem.groups, problem.parts), -np.inf)
        np.maximum.at(best, group, log_weight)
        counts = log_weight > best[group] + _NEGLIGIBLE_LOG_WEIGHT
        if any(not problem.sites[free].discrete for free, _ in problem.free_noise() if free != name):
            # A sampler that has yet to find the evidence has a few far-off particles, and will not answer from them.
            counting = np.zeros_like(best)
            np.add.at(counting, group, counts)
            counts &= counting[group] >= _FEWEST_THAT_ANSWER
        if (counts & (by_part(problem, missed, name in problem.per_part) > 0)).any():
            raise ModelError(
                f"The noise of {name!r} cannot be recovered: its value lies so far in a tail, or between two modes, "
                "that no noise gives it back. Check the value, or write the site as a function of a noise site."
            )


def _is_ambiguous(problem: Problem, particles: Particles, name: str, alive: np.ndarray) -> bool:
    runs = [particles.runs[world] for world in problem.strict.worlds_of(name)]
    settings = [run.setting[name] for run in runs if name in run.setting]
    uncertain = [(setting[..., : problem.sites[name].categories or 3] > 0).sum(-1) > 1 for setting in settings]
    ambiguous = is_ambiguous(uncertain, settings)
    return bool(ambiguous.any() and (alive & (by_part(problem, ambiguous, name in problem.per_part) > 0)).any())


def joint_values(problem: Problem, particles: Particles) -> dict[str, np.ndarray]:
    """The variables to keep beside the target, by label."""
    wanted = dict.fromkeys((*problem.also, *problem.variables)) if problem.also else ()
    return {show(variable): particles.value(variable) for variable in wanted}


def undefined_target(text: str) -> QueryError:
    return QueryError(
        f"The target {text} is sometimes undefined: it divides by zero, overflows, or reads a site that only some "
        "runs reach. Rule those cases out with given=."
    )
