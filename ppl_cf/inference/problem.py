"""A question about a model, prepared for the methods that answer it by running the model."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from ppl_cf.errors import ModelError
from ppl_cf.inference.hidden_noise import Noise, assumptions, kind_of
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.scope import FACTUAL, Scope, find_scope
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Operation, Variable, World, all_variables
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import Structure, reach


class Problem:
    """One question whose rows all observe the same sites.

    Each pair of a row and a posterior draw is a *group*, answered on its own. `also` lists variables that are wanted
    in the draws but play no part in the answer.
    """

    def __init__(self, structure: Structure, question: Question, noise: Noise, also: tuple[Variable, ...] = ()) -> None:
        self.structure, self.sites, self.question, self.noise = structure, structure.sites, question, noise
        self.order = {name: at for at, name in enumerate(self.sites)}
        self.draw_count = structure.draw_count
        self.groups = question.rows * self.draw_count

        # Set by the steps that prepare a problem further.
        self.solve: Callable[[Particles], tuple[Particles, Arrays]] | None = None
        self.targets: Arrays = {}  # the evidence that `solve` reproduces, by row; NaN elsewhere
        self.atoms: Arrays = {}  # by row: where a value of a site that is only sometimes drawn has a probability
        self.solved: set[str] = set()
        self.is_piecewise = False
        self.choosers: list[str] = []  # observed sites with several ways to be met, and noise to choose among them
        self.shares_noise: set[str] = set()  # observed sites with more than one continuous noise behind them
        self.tolerances: dict[str, float] = {}
        self.parts = 1
        self.per_part: set[str] = set()
        self.trusts_noise = False

        self.evidence = {variable.name: rows for variable, rows in question.observed.items() if not variable.world}
        elsewhere = [
            (variable, Constant(float(rows.flat[0]))) for variable, rows in question.observed.items() if variable.world
        ]
        self.events = (*question.events, *(Operation("==", pair) for pair in elsewhere))
        for name, site in self.sites.items():
            if site.observation is not None and (site.kind == "deterministic" or site.is_mixed):
                self.evidence[name] = np.broadcast_to(site.observation, (question.rows, *site.shape))

        seen = {
            name: site.observation for name, site in self.sites.items() if site.observation is not None
        } | self.evidence
        self._check_events_are_whole(seen)
        self.observed = seen.keys() | structure.draws.keys()
        self.known = {name for name, value in seen.items() if not np.isnan(value).any()} | structure.draws.keys()
        self.scored = self._scored_sites()
        self.event_variables = [variable for event in self.events for variable in all_variables(event)]
        self.variables = [*self.event_variables, *all_variables(question.target)]
        self.strict = self._scope(self.variables, cautious=False)
        self.also = also if not self._unsayable(self._scope([*self.variables, *also], cautious=False)) else ()
        self.scope = self._scope([*self.variables, *self.also], cautious=structure.opaque)
        self.worlds = [world for world in self.scope.needed if world]
        self._check_noise_can_be_carried()

    def _check_events_are_whole(self, seen: Arrays) -> None:
        for name, values in seen.items():
            if event_dim := self.sites[name].event_dim:
                gaps, axes = np.isnan(values), tuple(range(-event_dim, 0))
                if (gaps.any(axes) & ~gaps.all(axes)).any():
                    raise ModelError(
                        f"The evidence on {name!r} leaves out part of a joint draw. Give all of it, or make the part "
                        f"that was seen a site of its own, as in pyro.deterministic('first', value[..., 0])."
                    )

    def _scored_sites(self) -> set[str]:
        """The sites that weigh a unit. With posterior draws, those that a draw settles would weigh all alike."""
        scored = self.observed | {name for name, site in self.sites.items() if site.kind == "factor"}
        if not self.structure.draws:
            return scored
        children = self.structure.children()
        free = [name for name, site in self.sites.items() if site.kind == "random" and name not in self.known]
        return self.evidence.keys() | (scored & reach(free, lambda name: () if name in self.known else children[name]))

    def _scope(self, variables: list[Variable], cautious: bool) -> Scope:
        return find_scope(self.structure, variables, self.scored, self.observed, cautious)

    def _carried(self, scope: Scope) -> list[str]:
        """The sites whose hidden noise has to pass from one world to another."""
        hidden = (name for name, site in self.sites.items() if site.kind == "random" and site.parents)
        return [name for name in hidden if len(scope.worlds_of(name)) > 1 and self.structure.causes(name)]

    def _unsayable(self, scope: Scope) -> list[str]:
        return [name for name in self._carried(scope) if self.kind(name) is None or not self.has_noise(name)]

    def _check_noise_can_be_carried(self) -> None:
        for name in self._carried(self.strict):
            if not self.has_noise(name):
                raise ModelError(
                    f"The distribution at {name!r} has no quantile function, so its noise cannot be carried into "
                    "another world. Write the site as a function of its parents and a noise site."
                )
            if self.kind(name) == "gumbel" and not self.sites[name].categories:
                raise ModelError(
                    f"Gumbel-max noise needs a finite list of values, which {name!r} lacks. Use 'monotone' for it."
                )

    def has_noise(self, name: str) -> bool:
        """Whether the site can be written as a function of normal noise; otherwise it can only be drawn."""
        return bool(self.sites[name].categories) or self.sites[name].has_quantiles or name in self.choosers

    def is_continuous(self, name: str) -> bool:
        return self.sites[name].kind == "random" and not self.sites[name].discrete

    def is_single_precision(self, name: str) -> bool:
        return torch.float32 in (self.structure.dtype, self.sites[name].example.dtype)

    def has_continuous_cause(self, name: str) -> bool:
        return any(map(self.is_continuous, reach([name], self.structure.causes)))

    def kind(self, name: str) -> str | None:
        """How the site's noise makes its value. None if nobody has said."""
        site = self.sites[name]
        return kind_of(self.noise, name) if site.discrete and site.parents else "monotone"

    def noise_key(self, name: str, world: World) -> tuple[str, World]:
        """Independent noise is drawn anew in each world; any other is shared."""
        return name, world if self.kind(name) in (None, "independent") else FACTUAL

    def noise_shape(self, name: str) -> tuple[int, ...]:
        site = self.sites[name]
        if not site.categories:
            return site.shape
        return (*site.batch_shape, site.categories) if self.kind(name) == "gumbel" else site.batch_shape

    def free_noise(self) -> list[tuple[str, World]]:
        """The noise that the evidence leaves open and that the answer may depend on."""
        keys: dict[tuple[str, World], None] = {}
        for name, site in self.sites.items():
            settled = name in self.known or name in self.solved
            for world in self.scope.worlds_of(name) if site.kind == "random" else ():
                # A discrete value narrows its noise down without fixing it.
                if not settled or (world and site.discrete):
                    keys[self.noise_key(name, world)] = None
        return [*keys, *((name, FACTUAL) for name in self.choosers)]

    def drawn_sites(self) -> list[str]:
        """The free factual sites that can only be drawn."""
        names = (name for name, _ in self.free_noise() if name in self.scope.needed[FACTUAL])
        return [name for name in names if not self.has_noise(name)]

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
        return assumptions(self.noise, (self.sites[name] for name in self._carried(self.strict)))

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

    def trial_units(self, rng: np.random.Generator, count: int) -> Particles:
        """Particles from the prior, in random groups: fewer than `count` if they are slow or large."""
        count = min(count if self.structure.batched else count // 4, max(2**22 // self.cells(), 4))
        keys = [
            self.noise_key(name, world)
            for name, site in self.sites.items()
            if site.kind == "random"
            for world in self.scope.worlds_of(name)
        ]
        keys += [(name, FACTUAL) for name in self.choosers]
        noise = {key: rng.standard_normal((count, *self.noise_shape(key[0]))) for key in keys}
        return Particles(rng.integers(self.groups, size=count), noise, log_weight=np.zeros((count, self.parts)))

    def cells(self) -> int:
        """Roughly how many numbers are kept for one unit."""
        sizes = (int(np.prod(self.sites[name].shape)) for names in self.scope.varying.values() for name in names)
        return 3 * sum(sizes) + 8
