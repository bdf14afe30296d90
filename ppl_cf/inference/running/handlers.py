"""The handlers that make a run a function of its noise.

Pyro alone would redraw a site such as `Normal(2 * x, 1)` in each world, and would treat evidence on a deterministic
site as an intervention. Under `Mechanisms`, every random site is computed from noise that can be carried along, and
every deterministic site reports what its mechanism gave, so that evidence on it can be weighed.
"""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger

from ppl_cf.deadline import check_time
from ppl_cf.errors import ModelError
from ppl_cf.inference.particles import BySite, Run
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.policies import as_in_model, decide
from ppl_cf.inference.running.responses import as_before, setting_of
from ppl_cf.inference.running.score import add_score
from ppl_cf.inference.running.watching import Watch, note_misfit
from ppl_cf.language.terms import Policy, World
from ppl_cf.model.density import position
from ppl_cf.model.mechanism import Mechanism, mechanism_of
from ppl_cf.model.program import Tensors, for_every_unit, is_all_finite
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Intercept, Statement

_INSIDE = 5.0  # spare noise further out would round onto the edge of its value's stretch
_ROUND_TRIP_ULPS = 8  # what undoing and redoing a mechanism may add in rounding
_EDGE_OF_STRETCH = 5.0  # rarer spare noise may round over into the next count's stretch, through no fault of the value


@dataclass
class Inputs(BySite):
    """What goes into the run of one world."""

    replayed: dict[str, Any] = field(default_factory=dict)  # for `poutine.replay`
    evidence: dict[str, Any] = field(default_factory=dict)  # for `pyro.condition`
    action: dict[str, Any] = field(default_factory=dict)  # for `pyro.do`
    left_alone: dict[str, Any] = field(default_factory=dict)  # the elements that the action does not set
    noise: dict[str, Any] = field(default_factory=dict)
    factual: dict[str, Any] = field(default_factory=dict)  # the observed values of continuous sites
    settings: dict[str, Any] = field(default_factory=dict)  # those that a site has met in earlier worlds
    responses: dict[str, Any] = field(default_factory=dict)  # and what it did there


class UnreadPath(ModelError):
    """A run took a branch that reading the model had missed. It holds the values that lead there."""

    def __init__(self, values: Tensors) -> None:
        super().__init__("The model keeps producing new sites. Give it a fixed set of them.")
        self.values = values


class Finished(BaseException):
    """The run has passed the last site that the question needs. No `except Exception` in the model may catch it."""


class ForgetObservations(Messenger):
    """What the model observes is a fact about the factual world only."""

    def _pyro_sample(self, message: Any) -> None:
        if message["is_observed"] and not message["infer"].get("_deterministic"):
            message["is_observed"], message["value"] = False, None


def as_trace(values: Tensors) -> Trace:
    trace = Trace()
    for name, value in values.items():
        trace.add_node(name, type="sample", value=value, is_observed=False, infer={})
    return trace


class Mechanisms(Intercept):
    """Gives each site the value that its mechanism makes of its noise, unless one is fixed, and keeps the record."""

    def __init__(self, problem: Problem, world: World, inputs: Inputs, complete: Collection[str]) -> None:
        super().__init__(self._visit)
        self.problem, self.world, self.inputs = problem, world, inputs
        self.complete = complete  # the sites whose fixed values have no gaps
        self.needed, self.varying = problem.scope.needed[world], problem.scope.varying[world]
        self.values: Tensors = {}  # in float64, as the model goes on with them
        self.run, self.log_probs = Run(), dict[str, torch.Tensor]()
        self.policies = problem.scope.policies[world]
        self.remaining = len(self.needed | self.policies.keys())
        self.watch = Watch(self.run, problem.widest_site) if problem.is_watched else None

    def _pyro_sample(self, message: Any) -> None:
        with self.watch.paused() if self.watch else nullcontext():
            super()._pyro_sample(message)

    def finish(self) -> Run:
        add_score(self.run, self.problem, self.log_probs)
        return self.run

    def _visit(self, statement: Statement) -> torch.Tensor:
        check_time()
        structure = self.problem.structure
        site = self._site_of(statement)
        if not self.remaining and not structure.opaque:
            raise Finished
        self.remaining -= site.name in self.needed or site.name in self.policies
        if site.name not in self.needed or (statement.kind == "factor" and self.world):
            value = (statement.computed if statement.kind == "deterministic" else site.example).clone()
        elif statement.kind == "factor":
            if site.name in self.problem.scored:
                self.log_probs[site.name] = mechanism_of(site, statement).log_prob()
            value = site.example
        else:
            value = self._for_the_model(site, statement, self._decide(site, statement))
        return for_every_unit(value) if structure.reader.writes_in_place else value

    def _site_of(self, statement: Statement) -> Site:
        """The site as it was read. Raises if the statement is not what reading has seen."""
        site, opaque = self.problem.sites.get(statement.name), self.problem.structure.opaque
        if site is None:
            raise UnreadPath(self.values)
        if opaque and statement.kind == "random":
            if site.is_news(statement.fn):
                raise UnreadPath(self.values)
            if not site.observed and tuple(statement.message["fn"].shape()) != site.shape:
                raise _changes_shape(site.name)
        return site

    def _decide(self, site: Site, statement: Statement) -> torch.Tensor:
        name = site.name
        mechanism = mechanism_of(site, statement, self.problem.kind(name))
        value = self._random(mechanism) if statement.kind == "random" else self._deterministic(mechanism)
        if name in self.inputs.factual:
            # Undoing and redoing a mechanism must not move an observed 38.0 across a threshold at 38.
            factual = self.inputs.factual[name]
            rounding = torch.finfo(site.example.dtype if site.example.is_floating_point() else torch.float64).eps
            value = torch.where(
                (value - factual).abs()
                <= (factual.abs() + site.example.double().abs()) * (_ROUND_TRIP_ULPS * rounding),
                factual,
                value,
            )
        self.values[name] = value
        if name in self.varying or name in self.inputs.noise:
            self.run.value[name] = value
            if self.problem.structure.opaque:
                self.run.reached[name] = torch.tensor(float(len(self.values)))
        return value

    def _for_the_model(self, site: Site, statement: Statement, value: torch.Tensor) -> torch.Tensor:
        if site.categories and (site.parents or site.name in self.problem.observed):
            # The particle is ruled out already if this changes anything, but the run must go on.
            value = value.nan_to_num(0.0).clamp(0, site.categories - 1)
        like = statement.computed if statement.kind == "deterministic" else site.example
        return value.to(like.dtype, copy=True)

    def _deterministic(self, mechanism: Mechanism) -> torch.Tensor:
        site, statement = mechanism.site, mechanism.statement
        value = statement.computed.double()
        if value.shape != site.shape:
            raise _changes_shape(site.name)
        if site.name not in self.inputs.evidence:
            return value
        evidence = statement.fixed
        self.run.computed[site.name], self.run.observed[site.name] = value, evidence
        if site.kind == "random" or not self.problem.solving.stages:
            return value
        # Passing the evidence on, right or wrong, lets each observed site be solved by itself.
        return evidence if site.name in self.complete else torch.where(evidence.isnan(), value, evidence)

    def _random(self, mechanism: Mechanism) -> torch.Tensor:
        site, statement, problem = mechanism.site, mechanism.statement, self.problem
        name = site.name
        if name in self.inputs.evidence and site.has_placeholders:
            statement.masks = []  # they hide the model's own observations, and not the question's
        fixed = None if statement.message["value"] is None else site.fixed(statement)
        hides_noise = self.world in problem.hidden.get(name, ())
        if hides_noise:
            causes = (problem.sites[cause] for cause in sorted(problem.structure.causes(name)))
            self.run.setting[name] = setting_of(mechanism, causes, self.values)

        if fixed is not None and name in self.complete:
            value = fixed
        else:
            value = mechanism.forward(self._noise(name)) if problem.has_noise(name) else mechanism.draw()
            if name in self.inputs.settings:
                earlier = self.inputs.settings[name], self.inputs.responses[name]
                value = as_before(site, value, self.run.setting[name], *earlier)
            value = value if fixed is None else torch.where(fixed.isnan(), value, fixed)
        if hides_noise:
            self.run.response[name] = position(site, value)
        if fixed is not None and not self.world and not problem.is_probed:
            self._abduct(mechanism, fixed)
        return value

    def _abduct(self, mechanism: Mechanism, fixed: torch.Tensor) -> None:
        """Weigh a fixed value, and recover its noise if another world will need that."""
        problem, name = self.problem, mechanism.site.name
        if name in problem.scored or (name not in problem.observed and problem.has_noise(name)):
            self.log_probs[name] = mechanism.log_prob()
            if self.watch and (name in problem.observed or name in self.inputs.evidence):
                note_misfit(self.run, mechanism, fixed, self.log_probs[name])
        if name in problem.shared_noise or name in problem.recovers_noise:
            spare = self._noise(name)
            noise = mechanism.abduct(fixed, spare.clamp(-_INSIDE, _INSIDE))
            if not is_all_finite(fixed):
                gaps = fixed.isnan() if spare.dim() >= fixed.dim() else fixed.isnan().any(-1)
                noise = torch.where(gaps.reshape(gaps.shape + (1,) * (spare.dim() - gaps.dim())), spare, noise)
            self.run.noise[name] = noise
            if (missed := mechanism.misses(noise, fixed)) is not None:
                self.run.missed[name] = missed & (spare.abs() < _EDGE_OF_STRETCH)

    def _noise(self, name: str) -> torch.Tensor:
        noise = self.inputs.noise.get(name)
        return torch.zeros(self.problem.noise_shape(name), dtype=torch.float64) if noise is None else noise


class Action(dict):
    """The data for `pyro.do`. It is looked up as the run reaches each site, so it can depend on the run so far."""

    def __init__(self, inputs: Inputs, mechanisms: Mechanisms) -> None:
        super().__init__(inputs.action | mechanisms.policies)
        self.mechanisms = mechanisms
        self.left_alone, self.values_so_far = inputs.left_alone, mechanisms.values

    def __getitem__(self, name: str) -> torch.Tensor:
        value = super().__getitem__(name)
        if isinstance(value, Policy):
            return self._follow(value, name)
        if name in self.left_alone and name in self.values_so_far:
            value = torch.where(self.left_alone[name], self.values_so_far[name].to(value.dtype), value)
        self.values_so_far[name] = value.double()
        return value.clone()

    def _follow(self, policy: Policy, name: str) -> torch.Tensor:
        sites, run = self.mechanisms.problem.sites, self.mechanisms.run
        value = decide(policy, sites[name], [sites[read] for read in policy.reads], self.values_so_far)
        self.values_so_far[name] = run.value[name] = value
        if self.mechanisms.problem.structure.opaque:
            run.reached[name] = torch.tensor(float(len(self.values_so_far)))
        return as_in_model(sites[name], value.nan_to_num(0.0))


def _changes_shape(name: str) -> ModelError:
    return ModelError(
        f"The site {name!r} changes shape between runs. Give it its largest shape, and ignore the excess."
    )
