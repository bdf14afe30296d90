"""Abduct once, predict many times: the posterior of the noise, from which units are drawn or listed."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ppl_cf.errors import QueryError, listing
from ppl_cf.inference.asking.engine import estimate
from ppl_cf.inference.asking.meaning import check_meaning
from ppl_cf.inference.asking.rows import distinct_rows
from ppl_cf.inference.asking.units import Units, normal_quantile
from ppl_cf.inference.evidence import check_particles, weigh_events, weigh_observations
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.particles import Particles, Run
from ppl_cf.inference.problem import Problem, pose
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question, show
from ppl_cf.language.terms import Operation, Supplied, Variable, World
from ppl_cf.model.program import Arrays
from ppl_cf.model.reader import Site
from ppl_cf.model.structure import Structure, reach

_SLIVER = 1e-14  # stretches of [0, 1] that only touch can overlap by this much


@dataclass(frozen=True)
class Abduction:
    """Weighted values of the random sites that the evidence bears on. All other noise keeps its prior.

    A *row* is a distinct row of the evidence. The methods run the model, as `Structure`'s do.
    """

    problem: Problem
    world: World  # every site that may be set, with its value left open
    row_of: np.ndarray  # by row of the user's table
    group: np.ndarray  # ascending
    weights: np.ndarray  # they sum to 1 in each row, with an equal part for each posterior draw
    values: Arrays
    ess: np.ndarray  # by row; infinite where the values are all that there are

    def draw(self, rows: np.ndarray, rng: np.random.Generator, block: int = 1) -> Units:
        """A unit for each of `rows`, with noise of its own. Each `block` of units is a Latin hypercube."""
        picks = self.picks(rows, latin_hypercube(rng, (len(rows),), block))
        noise = fresh_noise(self.problem, self._random_sites, len(rows), rng, block)
        return self._units(picks, noise, np.ones(len(rows)))

    def picks(self, rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """For each of `rows`, the particle at which that row's weights add up to a level in (0, 1)."""
        row_starts = self.group.searchsorted(np.arange(len(self.ess) + 1) * self.problem.draw_count)
        return self.weights.cumsum().searchsorted(rows + levels).clip(row_starts[rows], row_starts[rows + 1] - 1)

    def listed(self, most: float) -> Units | None:
        """Every unit that some action could tell apart, with its probability. None if there are more than `most`."""
        if np.isfinite(self.ess).any() or len(self.group) > most:
            return None
        cuts = {name: noise_cuts(self.problem, name) for name in self._unsettled}
        picks, weights, noise = np.arange(len(self.group)), self.weights, dict[str, np.ndarray]()
        # In plain Python, any site may depend on those before it. Where none was seen to, the runs will check that.
        unlisted = (name for name, edges in cuts.items() if edges is None and self._is_fixed(name))
        steady = [name for name in unlisted if name in self.problem.hidden and not self.problem.structure.causes(name)]
        for name, edges in cuts.items():
            if name in steady:
                continue
            if edges is None:
                return None
            low, high = (end[picks, None] for end in self._stretch(name))
            starts, stops = np.maximum(low, edges[:-1]), np.minimum(high, edges[1:])
            kept, piece = np.nonzero(stops - starts > _SLIVER * stops)
            if len(kept) > most:
                return None
            starts, stops = ((ends - low)[kept, piece] / (high - low)[kept, 0] for ends in (starts, stops))
            noise = {other: array[kept] for other, array in noise.items()} | {
                name: normal_quantile((starts + stops) / 2)
            }
            picks, weights = picks[kept], weights[kept] * (stops - starts)
        return replace(self._units(picks, noise, weights), steady=tuple(steady))

    def recovering(self, names: Collection[str]) -> "Abduction":
        """The same posterior, with units that know the noise of some sites even where no action needs it."""
        problem = self.problem
        return replace(self, problem=replace(problem, recovers_noise=problem.recovers_noise.union(names)))

    @cached_property
    def _random_sites(self) -> list[str]:
        problem = self.problem
        needed = set().union(*problem.scope.needed.values()) - problem.structure.draws.keys()
        return [name for name, site in problem.sites.items() if site.kind == "random" and name in needed]

    @property
    def _unsettled(self) -> list[str]:
        """The sites whose noise is still open once the values are chosen, and may matter."""
        problem = self.problem

        def is_open(site: Site) -> bool:
            is_rerun = len(problem.scope.worlds_of(site.name)) > 1
            return not self._is_fixed(site.name) or (is_rerun and bool(site.discrete or site.point_masses))

        return [name for name in dict(problem.free_noise()) if is_open(problem.sites[name])]

    def _is_fixed(self, name: str) -> bool:
        return name in self.problem.known or not np.isnan(self.values.get(name, np.nan)).any()

    def _stretch(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """By particle, the part of [0, 1] in which the site's noise gives its value."""
        low, high = np.zeros(len(self.group)), np.ones(len(self.group))
        if (name in self.values or name in self.problem.known) and name in self.problem.recovers_noise:
            probs = self._responses.setting[name][:, : self.problem.sites[name].categories]
            side = np.arange(probs.shape[1]) - self._responses.response[name][:, None]
            is_fixed = ~np.isnan(self.values.get(name, low) + probs[:, 0])
            low, high = (np.where(is_fixed, (probs * (side < end)).sum(axis=1), end) for end in (0, 1))
        return low, high

    @cached_property
    def _responses(self) -> Run:
        return self._units(np.arange(len(self.group)), {}, self.weights).particles.runs[FACTUAL]

    def _units(self, picks: np.ndarray, noise: Arrays, weights: np.ndarray) -> Units:
        """Run the factual world for some particles. `noise` is used where their values leave it open."""
        problem, group = self.problem, self.group[picks]
        noise = {name: np.zeros((len(picks), *problem.noise_shape(name))) for name in self._random_sites} | noise
        values = {name: array[picks] for name, array in self.values.items()}
        particles = Particles(
            group,
            noise={(name, FACTUAL): array for name, array in noise.items()},
            chosen={(name, FACTUAL): array for name, array in values.items()},
            log_weight=np.zeros((len(group), 1)),
        )
        evidence = problem.evidence_of(group) | {name: values[name] for name in values.keys() & problem.observed}
        run = run_conditioned(problem, particles, evidence)
        if not self.values:
            _check_fit(problem, particles.with_run(FACTUAL, run))
        # A run that never reaches a site learns nothing of its noise.
        noise |= {name: np.where(np.isnan(found), noise[name], found) for name, found in run.noise.items()}
        missed = {name: gaps for name, gaps in run.missed.items() if name in problem.shared_noise}
        run = replace(run, noise=noise, missed=missed, computed={}, observed={})
        return Units(
            problem, self.world, Particles(group, log_weight=particles.log_weight, runs={FACTUAL: run}), weights
        )


def abduct_once(
    structure: Structure, question: Question, request: Request, wanted: Collection[str], open_sites: Collection[str]
) -> Abduction:
    """The posterior that is needed to predict the sites in `wanted` under actions on `open_sites`.

    A sampler's diagnostics watch the question's target, and it keeps `request.keep` particles for each group.
    """
    world: World = tuple((name, Supplied()) for name in sorted(open_sites))
    outputs = Operation("+", (*map(Variable, (*wanted, *open_sites)), *(Variable(name, world) for name in wanted)))
    check_meaning(structure, replace(question, target=outputs))
    distinct, row_of = distinct_rows(question)
    problem = pose(structure, replace(distinct, target=outputs), request.noise)
    other_worlds = [variable for variable in problem.event_variables if variable.world]
    if other_worlds and (hidden := [name for name, worlds in problem.hidden.items() if set(worlds) - {FACTUAL, world}]):
        raise QueryError(
            f"Evidence about another world cannot be used here, since {listing(hidden)} hides its noise. "
            "Give factual evidence, or write that noise out as a site."
        )
    also = tuple(map(Variable, _informed_sites(problem)))
    rows, draws = distinct.rows, structure.draw_count
    # From here on, evidence about other worlds acts only through the values that it has weighed.
    factual = replace(
        distinct,
        target=Operation("+", (outputs, *also)),
        observed={variable: column for variable, column in distinct.observed.items() if not variable.world},
        events=() if other_worlds else distinct.events,
    )
    problem = pose(structure, factual, request.noise)
    rerun = (name for name, worlds in problem.hidden.items() if len(worlds) > 1 and problem.sites[name].categories)
    problem = replace(problem, recovers_noise=frozenset(rerun))
    if not also and not other_worlds:  # there is nothing to weigh
        weights = np.full(rows * draws, 1 / draws)
        return Abduction(problem, world, row_of, np.arange(rows * draws), weights, {}, np.full(rows, np.inf))

    found, _ = estimate(structure, question, replace(request, also=also, needs_also=True))
    ess = np.fmin(found.per_group.get("ess", np.inf), np.full(rows * draws, np.inf))
    is_split = found.weights[0, 0].size > 1  # the parts of a plate have weights of their own
    if is_split:
        found = found.resampled(request.keep or 1, np.random.default_rng([request.seed, 1]))
    if is_split or found.method not in EXACT:
        ess = np.minimum(ess, request.keep or found.weights.shape[1])
    chances = found.weights.reshape(found.weights.shape[:2])
    group, outcome = np.nonzero(chances)
    values = {variable.name: found.joint[show(variable)][group, outcome] for variable in also}
    by_row = ess.reshape(rows, draws).sum(axis=1)
    return Abduction(problem, world, row_of, group, chances[group, outcome] / draws, values, by_row)


def _informed_sites(problem: Problem) -> list[str]:
    """The random sites that the evidence bears on without fixing them."""
    sites, evidence = problem.sites, problem.scored | {variable.name for variable in problem.event_variables}
    bearing = sites if evidence and problem.structure.opaque else reach(evidence, lambda name: sites[name].parents)
    return [name for name in sites if name in bearing and sites[name].kind == "random" and name not in problem.known]


def _check_fit(problem: Problem, particles: Particles) -> None:
    """Raise if evidence that left nothing to weigh is impossible."""
    particles = weigh_events(problem, weigh_observations(problem, particles))
    if not particles.alive.all():
        rows = particles.group[~particles.alive] // problem.draw_count
        raise problem.question.impossible(np.isin(np.arange(problem.question.rows), rows), problem.draw_count > 1)
    check_particles(replace(problem, trusts_noise=True), particles)  # there is only one world so far


def noise_cuts(problem: Problem, name: str) -> np.ndarray | None:
    """Points of [0, 1] between which a site's noise gives one value for each setting of its parents, if any do."""
    if problem.noise_shape(name) or (probs := probability_rows(problem.structure, name)) is None:
        return None
    if problem.kind(name) == "independent" and (problem.structure.causes(name) or (probs != probs[0]).any()):
        return None
    cuts = np.unique(np.append(probs.cumsum(axis=-1).clip(max=1), (0, 1)))
    return cuts[np.diff(cuts, append=np.inf) > _SLIVER * cuts]


def probability_rows(structure: Structure, name: str) -> np.ndarray | None:
    """A scalar discrete site's probabilities, with a row for each setting of its parents, if those can be listed."""
    site = structure.sites[name]
    if site.shape or not site.categories:
        return None
    probs = site.probs
    if probs is None and (table := structure.tables(patient=False).by_site.get(name)):
        probs = table.probs
    return None if probs is None else probs.reshape(-1, probs.shape[-1])


def fresh_noise(problem: Problem, names: Collection[str], count: int, rng: np.random.Generator, block: int) -> Arrays:
    """Standard normal noise for some sites, by unit."""
    return {name: normal_quantile(latin_hypercube(rng, (count, *problem.noise_shape(name)), block)) for name in names}


def latin_hypercube(rng: np.random.Generator, shape: tuple[int, ...], block: int) -> np.ndarray:
    """Uniform draws. Unless `block` is 1, it is even, and each block has one in every stratum, and their mirrors."""
    if block == 1:
        return rng.uniform(_SLIVER, 1, shape)
    strata = np.arange(block // 2).reshape(-1, *(1,) * (len(shape) - 1))
    lower = (strata + rng.uniform(_SLIVER * block, 1, (shape[0] // block, block // 2, *shape[1:]))) / block
    return rng.permuted(np.concatenate([lower, 1 - lower], axis=1), axis=1).reshape(shape)
