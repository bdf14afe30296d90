"""A question about a model, prepared for the methods that answer it by running the model."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ppl_cf.errors import ModelError
from ppl_cf.inference.hidden_noise import Noise, assumptions, kind_of
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.scope import FACTUAL, Scope, find_scope
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Operation, Term, Variable, World, all_variables
from ppl_cf.model.mechanism import random_mechanism
from ppl_cf.model.program import Arrays
from ppl_cf.model.reader import Site
from ppl_cf.model.structure import Structure, reach

_FEW_VALUES = 3  # a site with more keeps that many times more probabilities
_TRIAL_CELLS = 2**22  # trial runs only choose a route, and must not cost as much as following it
_SOLVED_TO, _SOLVED_ULPS = 1e-6, 8  # a share of the site's spread, or as near as its floats allow

# Moves each particle's noise onto some of the evidence, corrects its weight, and adds the values that it has fixed.
Stage: TypeAlias = Callable[["Problem", Particles, Arrays], Particles]


class Scale(NamedTuple):
    """The units of a continuous site, under the prior."""

    spread: float
    size: float
    eps: float  # of the floats that it is computed in

    @property
    def step(self) -> float:
        """The step in normal noise at which a central difference loses as much to rounding as to curvature."""
        return float(np.clip((self.eps * max(self.size / self.spread, 1)) ** (1 / 3), 1e-6, 0.1))


@dataclass(frozen=True)
class Solving:
    """How exact evidence on deterministic sites is met."""

    stages: tuple[Stage, ...] = ()
    targets: Arrays = field(default_factory=dict)  # the evidence that the stages reproduce, by row; NaN elsewhere
    atoms: Arrays = field(default_factory=dict)  # by row: where a value of a continuous site has a probability
    scales: Mapping[str, Scale] = field(default_factory=dict)  # of the observed sites that have a density
    means: Mapping[str, int] = field(default_factory=dict)  # how thorough each site's stage is
    solved: frozenset[str] = frozenset()  # the noises that it leaves no freedom
    choosers: tuple[str, ...] = ()  # observed sites with several ways to be met, and noise to choose among them
    shares_noise: frozenset[str] = frozenset()  # observed sites with more than one continuous noise behind them
    probed: tuple[str, ...] = ()  # observed sites whose mechanisms hide their operations, and can only be probed
    is_piecewise: bool = False
    is_entangled: bool = False


@dataclass(frozen=True, eq=False)
class Problem:
    """One question whose rows all observe the same sites. Each pair of a row and a posterior draw is a *group*."""

    structure: Structure
    question: Question
    noise: Noise
    evidence: Arrays  # factual values, by row
    events: tuple[Term, ...]  # the rest of the evidence
    observed: frozenset[str]  # the sites with a value from the question, the model or the posterior draws
    known: frozenset[str]  # those of them with no gaps
    scored: frozenset[str]  # the sites that weigh a particle
    strict: Scope  # what the answer depends on
    scope: Scope  # what is run: also `also`, and what a path not yet seen might reach
    also: tuple[Variable, ...] = ()  # wanted in the draws, though they play no part in the answer
    solving: Solving = field(default_factory=Solving)
    parts: int = 1  # the size of a plate whose parts are separate problems
    per_part: frozenset[str] = frozenset()  # the sites that lie in it
    trusts_noise: bool = False  # whether the tables have shown that no hidden noise matters
    recovers_noise: frozenset[str] = frozenset()  # fixed sites whose noise is wanted, whether or not a world needs it
    is_watched: bool = False  # whether runs record their guards and residuals
    is_probed: bool = False  # whether they only have to give values, and neither weights nor noise

    @property
    def sites(self) -> dict[str, Site]:
        return self.structure.sites

    @property
    def draw_count(self) -> int:
        return self.structure.draw_count

    @property
    def groups(self) -> int:
        return self.question.rows * self.draw_count

    @property
    def worlds(self) -> list[World]:
        """Those other than the factual one, each after those that its action reads."""
        return [world for world in self.scope.needed if world]

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.sites)}

    @cached_property
    def event_variables(self) -> list[Variable]:
        return [variable for event in self.events for variable in all_variables(event)]

    @property
    def variables(self) -> list[Variable]:
        return [*self.event_variables, *all_variables(self.question.target)]

    def solve(self, particles: Particles) -> tuple[Particles, Arrays]:
        """The particles moved onto the exact evidence, and the values of the sites that were solved for."""
        solved: Arrays = {}
        for stage in self.solving.stages:
            particles = stage(self, particles, solved)
        return particles, solved

    def tolerance(self, name: str, observed: np.ndarray | float) -> np.ndarray | float:
        """How closely solving must reproduce a value of a site."""
        spread, size, eps = self.solving.scales.get(name, (0.0, 0.0, 0.0))
        return _SOLVED_TO * spread + _SOLVED_ULPS * eps * np.maximum(np.abs(observed), size)

    def has_noise(self, name: str) -> bool:
        """Whether the site can be written as a function of normal noise; otherwise it can only be drawn."""
        return (_has_noise(self.sites[name]) and name not in self._only_drawn) or name in self.solving.choosers

    @cached_property
    def _only_drawn(self) -> set[str]:
        """The sites with slow quantiles whose noise neither the evidence nor a second world needs."""
        slow = {name for name, site in self.sites.items() if site.has_slow_quantiles}
        weighed = [*self.scored, *(variable.name for variable in self.event_variables)]
        informed = reach(weighed if slow else (), lambda name: self.sites[name].parents)
        return {name for name in slow - informed if len(self.scope.worlds_of(name)) == 1}

    def is_continuous(self, name: str) -> bool:
        return self.sites[name].kind == "random" and not self.sites[name].discrete

    def is_single_precision(self, name: str) -> bool:
        return torch.float32 in (self.structure.dtype, self.sites[name].example.dtype)

    def has_continuous_cause(self, name: str) -> bool:
        return any(map(self.is_continuous, reach([name], self.structure.causes)))

    def kind(self, name: str) -> str | None:
        """How the site's noise makes its value. None if nobody has said."""
        return _kind(self.sites[name], self.noise)

    def noise_key(self, name: str, world: World) -> tuple[str, World]:
        """Independent noise is drawn anew in each world; any other is shared."""
        return name, world if self.kind(name) in (None, "independent") else FACTUAL

    def noise_shape(self, name: str) -> tuple[int, ...]:
        return random_mechanism(self.sites[name], self.kind(name)).noise_shape(self.sites[name])

    def noise_keys(self) -> list[tuple[str, World]]:
        """All the noise that the runs may read."""
        random = (name for name, site in self.sites.items() if site.kind == "random")
        keys = dict.fromkeys(self.noise_key(name, world) for name in random for world in self.scope.worlds_of(name))
        return [*keys, *((name, FACTUAL) for name in self.solving.choosers)]

    def free_noise(self) -> list[tuple[str, World]]:
        """The noise that the evidence leaves open and that the answer may depend on."""
        keys: dict[tuple[str, World], None] = {}
        for name, site in self.sites.items():
            settled = name in self.known or name in self.solving.solved
            for world in self.scope.worlds_of(name) if site.kind == "random" else ():
                if not settled or (world and self._has_probability(site)):
                    keys[self.noise_key(name, world)] = None
        return [*keys, *((name, FACTUAL) for name in self.solving.choosers)]

    def _has_probability(self, site: Site) -> bool:
        """Whether a site's fixed value may have a probability, and so only narrows its noise down."""
        if not site.point_masses:
            return site.discrete
        seen = self.evidence.get(site.name, site.observation)
        return seen is None or bool(np.isnan(site.point_masses).any() or np.isin(seen, site.point_masses).any())

    def drawn_sites(self) -> list[str]:
        """The free factual sites that can only be drawn."""
        names = (name for name, _ in self.free_noise() if name in self.scope.needed[FACTUAL])
        return [name for name in names if not self.has_noise(name)]

    @cached_property
    def shared_noise(self) -> set[str]:
        """The sites whose factual noise is used again in another world."""
        rerun = (name for world in self.worlds for name in self.scope.varying[world] if self.has_noise(name))
        return {name for name in rerun if self.sites[name].parents and self.kind(name) in ("monotone", "gumbel")}

    @cached_property
    def hidden(self) -> dict[str, list[World]]:
        """The worlds of each discrete site whose distribution depends on other sites."""
        sites = (name for name, site in self.sites.items() if site.discrete and site.parents and self.has_noise(name))
        return {name: worlds for name in sites if (worlds := self.scope.worlds_of(name))}

    @cached_property
    def undetermined(self) -> list[str]:
        """The sites that make the answer undetermined if they ever meet two settings."""
        return [name for name in self.hidden if self.kind(name) is None and len(self.strict.worlds_of(name)) > 1]

    def assumptions(self) -> tuple[str, ...]:
        unseen = (
            f"{name!r}: no solution hides in a jump or bump narrower than about 0.04 standard deviations of its noise "
            "(NumPy and plain floats can only be probed; torch operations need no such assumption)"
            for name in self.solving.probed
        )
        return (*assumptions(self.noise, _carried(self.structure, self.strict)), *unseen)

    def evidence_of(self, groups: np.ndarray) -> Arrays:
        """The observed values, and the sites that the posterior draws fix, for each of some groups."""
        needed = self.scope.needed[FACTUAL]
        draws = {
            name: draws[groups % self.draw_count] for name, draws in self.structure.draws.items() if name in needed
        }
        return draws | self.rows_of(self.evidence, groups)

    def rows_of(self, by_row: Arrays, groups: np.ndarray) -> Arrays:
        """Each group's row of some arrays."""
        rows: np.ndarray | slice = groups // self.draw_count if self.draw_count > 1 else groups
        if self.draw_count == 1 and len(groups) and (np.diff(groups) == 1).all():
            rows = slice(groups[0], groups[-1] + 1)  # a view of a long table, in place of a copy
        return {name: values[rows] for name, values in by_row.items()}

    def trial_particles(self, rng: np.random.Generator, count: int) -> Particles:
        """Particles from the prior, in random groups: fewer than `count` if they are slow or large."""
        count = min(count if self.structure.batched else count // 4, max(_TRIAL_CELLS // self.cells, 4))
        noise = {key: rng.standard_normal((count, *self.noise_shape(key[0]))) for key in self.noise_keys()}
        return Particles(rng.integers(self.groups, size=count), noise, log_weight=np.zeros((count, self.parts)))

    @cached_property
    def probed(self) -> "Problem":
        return replace(self, is_probed=True)

    @cached_property
    def widest_site(self) -> int:
        return max(site.example.numel() for site in self.sites.values())

    @cached_property
    def cells(self) -> int:
        """Roughly how many numbers are kept for one particle: a value, a noise and an input for each site."""
        varying = (self.sites[name] for names in self.scope.varying.values() for name in names)
        sizes = (
            math.prod(site.shape) * (site.categories // _FEW_VALUES + 1 if site.parents else 1) for site in varying
        )
        return 3 * sum(sizes) + 8


def pose(structure: Structure, question: Question, noise: Noise, also: Sequence[Variable] = ()) -> Problem:
    """Work out what a question needs of the model. Those of `also` that would need an assumption are dropped."""
    sites, draws = structure.sites, structure.draws
    evidence = {variable.name: rows for variable, rows in question.observed.items() if not variable.world}
    for name, site in sites.items():
        if site.observation is not None and (site.kind == "deterministic" or site.is_mixed):
            evidence[name] = np.broadcast_to(site.observation, (question.rows, *site.shape))
    events = question.events + tuple(
        Operation("==", (variable, Constant(float(rows.flat[0]))))
        for variable, rows in question.observed.items()
        if variable.world
    )
    seen = {name: site.observation for name, site in sites.items() if site.observation is not None} | evidence
    _check_joint_draws_are_whole(sites, seen)
    observed = frozenset([*seen, *draws])
    known = frozenset([*(name for name, value in seen.items() if not np.isnan(value).any()), *draws])
    scored = _scored_sites(structure, evidence, observed, known)

    def scope_of(variables: list[Variable], cautious: bool = False) -> Scope:
        return find_scope(structure, variables, scored, observed, cautious)

    variables = [variable for term in (*events, question.target) for variable in all_variables(term)]
    strict = scope_of(variables)
    _check_noise_can_be_carried(structure, strict, noise)
    carried = _carried(structure, strict)
    if also and any(
        _kind(site, noise) is None or not _has_noise(site) or (site.has_slow_quantiles and site not in carried)
        for site in _carried(structure, scope_of([*variables, *also]))
    ):
        also = ()
    scope = scope_of([*variables, *also], structure.opaque) if also or structure.opaque else strict
    return Problem(structure, question, noise, evidence, events, observed, known, scored, strict, scope, tuple(also))


def _has_noise(site: Site) -> bool:
    return bool(site.categories) or site.has_quantiles


def _kind(site: Site, noise: Noise) -> str | None:
    return kind_of(noise, site.name) if site.discrete and site.parents else "monotone"


def _carried(structure: Structure, scope: Scope) -> list[Site]:
    """The sites whose hidden noise has to pass from one world to another."""
    hidden = (site for site in structure.sites.values() if site.kind == "random" and site.parents)
    return [site for site in hidden if len(scope.worlds_of(site.name)) > 1 and structure.causes(site.name)]


def _scored_sites(
    structure: Structure, evidence: Collection[str], observed: frozenset[str], known: frozenset[str]
) -> frozenset[str]:
    """With posterior draws, the sites that a draw settles would weigh all particles alike, and are left out."""
    scored = observed | {name for name, site in structure.sites.items() if site.kind == "factor"}
    if not structure.draws:
        return scored
    children = structure.children()
    free = [name for name, site in structure.sites.items() if site.kind == "random" and name not in known]
    return frozenset(evidence) | (scored & reach(free, lambda name: () if name in known else children[name]))


def _check_joint_draws_are_whole(sites: Mapping[str, Site], seen: Arrays) -> None:
    for name, values in seen.items():
        if event_dim := sites[name].event_dim:
            gaps, axes = np.isnan(values), tuple(range(-event_dim, 0))
            if (gaps.any(axes) & ~gaps.all(axes)).any():
                raise ModelError(
                    f"The evidence on {name!r} leaves out part of a joint draw. Give all of it, or make the part "
                    f"that was seen a site of its own, as in pyro.deterministic('first', value[..., 0])."
                )


def _check_noise_can_be_carried(structure: Structure, scope: Scope, noise: Noise) -> None:
    for site in _carried(structure, scope):
        if not _has_noise(site):
            raise ModelError(
                f"The distribution at {site.name!r} has no quantile function, so its noise cannot be carried into "
                "another world. Write the site as a function of its parents and a noise site."
            )
        if _kind(site, noise) == "gumbel" and not site.categories:
            raise ModelError(
                f"Gumbel-max noise needs a finite list of values, which {site.name!r} lacks. Use 'monotone' for it."
            )
