"""The handler that makes a run a function of its noise, and scores it against the evidence.

Pyro alone would redraw a site such as `Normal(2 * x, 1)` in each world, and would treat evidence on a deterministic
site as an intervention. Under `Mechanisms`, every random site is computed from noise that can be carried along, and
every deterministic site reports what its mechanism gave, so that evidence on it can be weighed.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger

from ppl_cf.errors import ModelError
from ppl_cf.inference.hidden_noise import same_setting
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.language.terms import World
from ppl_cf.model.density import log_density, position
from ppl_cf.model.distributions import finite
from ppl_cf.model.distributions.quantiles import quantiles
from ppl_cf.model.program import Arrays, Tensors, blame_model, for_every_unit, is_all_finite, only_where
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Intercept, Statement, has_valid_parameters


class UnreadPath(ModelError):
    """A run took a branch that reading the model had missed. It holds the values that lead there."""

    def __init__(self, values: Tensors) -> None:
        super().__init__("The model keeps producing new sites. Give it a fixed set of them.")
        self.values = values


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


def run_world(problem: Problem, units: Particles, world: World, run: Callable[..., None], **values: Arrays) -> Arrays:
    """Call `run(mechanisms, **values)` for each unit, with that unit's values, and collect the records."""
    inputs = {(role, name): array for role, arrays in values.items() for name, array in arrays.items()}
    inputs |= _carried_inputs(problem, units, world)
    complete = {
        name
        for role in ("replayed", "evidence")
        for name, array in values.get(role, {}).items()
        if not np.isnan(array.max(initial=0))
    }
    if not world:
        complete |= problem.known - problem.evidence.keys()

    def unit(tensors: Tensors) -> Tensors:
        mechanisms = Mechanisms(problem, world, tensors, complete)
        run(
            Intercept(
                (lambda statement: for_every_unit(mechanisms(statement)))
                if problem.structure.reader.writes_in_place
                else mechanisms
            ),
            **{role: {name: tensors[role, name] for name in arrays} for role, arrays in values.items()},
        )
        return mechanisms.finish()

    when = f"with {', '.join(repr(name) for name, _ in world)} set" if world else "in the factual world"
    with blame_model(when, "Check that its mechanisms accept the values in the query."):
        record = problem.structure.run_units(unit, inputs, len(units))
    for name in problem.scope.varying[world]:  # a site that no run reached
        if problem.sites[name].kind != "factor" and ("value", name) not in record:
            record["value", name] = np.full((len(units), *problem.sites[name].shape), np.nan)
    return record


def _carried_inputs(problem: Problem, units: Particles, world: World) -> Arrays:
    """The noise for this world, and what earlier worlds have settled."""
    inputs, factual = {}, units.runs.get(FACTUAL, {}) if world else {}
    for name in problem.scope.needed[world]:
        noise = factual.get(("noise", name), units.noise.get(problem.noise_key(name, world)))
        if noise is not None and name in problem.scope.varying[world]:
            inputs["noise", name] = noise
        if world and name in problem.observed and not problem.sites[name].discrete:
            inputs["factual", name] = factual["value", name]
        worlds = problem.hidden.get(name, [])
        earlier = [units.runs[other] for other in worlds[: worlds.index(world)]] if world in worlds else []
        if earlier := [run for run in earlier if ("setting", name) in run]:
            inputs["settings", name] = np.stack([run["setting", name] for run in earlier], axis=1)
            inputs["responses", name] = np.stack([run["response", name] for run in earlier], axis=1)
    return inputs


class Mechanisms:
    """Decides each site's value in one run of one world, and keeps the record."""

    def __init__(self, problem: Problem, world: World, inputs: Tensors, complete: Collection[str]) -> None:
        self.problem, self.world, self.inputs, self.complete = problem, world, inputs, complete
        self.values: Tensors = {}
        self.record: Tensors = {}
        self.scores: dict[str, torch.Tensor] = {}

    def __call__(self, statement: Statement) -> torch.Tensor:
        problem, name = self.problem, statement.name
        site = problem.sites.get(name)
        if site is None or (problem.structure.opaque and _has_grown(site, statement)):
            raise UnreadPath(self.values)
        if (
            problem.structure.opaque
            and statement.kind == "random"
            and not site.observed
            and tuple(statement.message["fn"].shape()) != site.shape
        ):
            raise _changes_shape(name)
        if statement.kind == "factor":
            if not self.world and name in problem.scored:
                self.score(name, statement.log_factor)
            return site.example

        if ("action", name) in self.inputs:
            self.values[name] = self.inputs["action", name].double()
            return self.inputs["action", name].clone()
        if name not in problem.scope.needed[self.world]:
            return statement.computed.clone() if statement.kind == "deterministic" else site.example.clone()
        value = (
            self.deterministic(site, statement) if statement.kind == "deterministic" else self.random(site, statement)
        )
        if ("factual", name) in self.inputs:
            # Undoing and redoing a mechanism must not move an observed 38.0 across a threshold at 38.
            factual, rounding = self.inputs["factual", name], torch.finfo(_float_dtype(site)).eps
            slack = factual.abs().add_(1).mul_(8 * rounding)
            value = torch.where((value - factual).abs_() <= slack, factual, value)

        self.values[name] = value
        if name in problem.scope.varying[self.world]:
            self.record["value", name] = value
            if not problem.structure.batched:
                self.record["reached", name] = torch.tensor(float(len(self.values)))
        if site.categories and (site.parents or name in problem.observed):
            # The unit is ruled out already if this changes anything, but the run must go on.
            value = value.nan_to_num(0.0).clamp(0, site.categories - 1)
        return value.to(
            statement.computed.dtype if statement.kind == "deterministic" else site.example.dtype, copy=True
        )

    def deterministic(self, site: Site, statement: Statement) -> torch.Tensor:
        value = statement.computed.double()
        if value.shape != site.shape:
            raise _changes_shape(site.name)
        if ("evidence", site.name) not in self.inputs:
            return value
        self.record["computed", site.name] = value
        if site.kind == "random" or self.problem.solve is None:
            return value
        # Passing the evidence on, right or wrong, lets each observed site be solved by itself.
        evidence = statement.fixed
        return evidence if site.name in self.complete else torch.where(evidence.isnan(), value, evidence)

    def random(self, site: Site, statement: Statement) -> torch.Tensor:
        name, problem = site.name, self.problem
        if ("evidence", name) in self.inputs:
            statement.masks = []  # they hide the model's own observations, and not the question's
        fixed = None if statement.message["value"] is None else statement.fixed.expand(site.shape)
        worlds = problem.hidden.get(name, ())
        probs = finite.probabilities(statement.fn, site.categories) if site.categories and site.parents else None
        if self.world in worlds:
            self.record["setting", name] = self.setting(site, statement, probs)

        if fixed is not None and name in self.complete:
            value = fixed
        else:
            value = self.draw(site, statement, probs)
            value = value if fixed is None else torch.where(fixed.isnan(), value, fixed)
        if self.world in worlds:
            self.record["response", name] = position(site, value)
        if fixed is not None and not self.world:
            if name in problem.scored or (name not in problem.observed and problem.has_noise(name)):
                self.score(name, log_density(statement, site))
            if site.parents and len(problem.scope.worlds_of(name)) > 1 and problem.kind(name) in ("monotone", "gumbel"):
                self.record["noise", name] = self.abduct(site, statement, probs, fixed)
        return value

    def noise(self, name: str) -> torch.Tensor:
        noise = self.inputs.get(("noise", name))
        return torch.zeros(self.problem.noise_shape(name), dtype=torch.float64) if noise is None else noise

    def draw(self, site: Site, statement: Statement, probs: torch.Tensor | None) -> torch.Tensor:
        """The value that the site's noise gives it, or NaN if its parameters are invalid."""
        name, fn = site.name, statement.fn
        if site.probs is not None:
            value = finite.monotone_choice(site.edges, self.noise(name))
        elif probs is not None and self.problem.kind(name) == "gumbel":
            value = finite.gumbel_choice(probs, self.noise(name))
        elif probs is not None:
            value = finite.monotone_choice(finite.edges(probs), self.noise(name))
        elif law := quantiles(fn):
            value = law.value(self.noise(name)).double()
        else:
            value = fn.expand(site.batch_shape).sample().double()
        if ("settings", name) in self.inputs:  # the same setting has the same response
            for setting, response in zip(self.inputs["settings", name], self.inputs["responses", name], strict=True):
                value = torch.where(same_setting(self.record["setting", name], setting), response, value)
        if site.categories and site.event_dim:
            value = (value[..., None] == torch.arange(site.categories)).double()
        if not site.parents:
            return value
        valid = has_valid_parameters(fn)
        return only_where(valid.reshape(valid.shape + (1,) * site.event_dim), value, torch.nan)

    def abduct(self, site: Site, statement: Statement, probs: torch.Tensor | None, fixed: torch.Tensor) -> torch.Tensor:
        """Noise that would have given the fixed value."""
        spare = self.noise(site.name)
        if probs is not None:
            fixed = position(site, fixed)
            invert = finite.gumbel_noise if self.problem.kind(site.name) == "gumbel" else finite.monotone_noise
            noise = invert(probs, fixed, spare)
        elif (law := quantiles(statement.fn)) and law.noise:
            noise = law.noise(fixed, spare).double()
        else:
            raise ModelError(
                f"The noise of {site.name!r} cannot be recovered from its value. "
                "Write the site as a function of its parents and a noise site."
            )
        if is_all_finite(fixed):
            return noise
        return torch.where(fixed.isnan().reshape(fixed.shape + (1,) * (spare.dim() - fixed.dim())), spare, noise)

    def setting(self, site: Site, statement: Statement, probs: torch.Tensor | None) -> torch.Tensor:
        """What the site responds to, by element: its probabilities, then its parents' values."""
        shape, fn = site.batch_shape, statement.fn
        if probs is None:  # a count
            certain_zero = fn.log_prob(torch.zeros(())).double().exp()
            probs = torch.stack(
                torch.broadcast_tensors(certain_zero, 1 - certain_zero, fn.mean.double() * (certain_zero < 1)), -1
            )
        parts = [probs.expand(*shape, -1)]
        for name in sorted(self.problem.structure.causes(site.name)):
            parent = self.problem.sites[name].shape
            value = self.values.get(name, torch.zeros(parent, dtype=torch.float64)).nan_to_num(0.0)
            if parent[: len(shape)] == shape:
                parts.append(value.reshape(*shape, -1))
            elif not parent:
                parts.append(value.expand(*shape, 1))
        return torch.cat(parts, dim=-1)

    def score(self, name: str, log_weight: torch.Tensor) -> None:
        units = self.problem.parts
        if units == 1 or name in self.problem.per_part:
            self.scores[name] = log_weight.reshape(units, -1)
        else:  # shared out among the parts of the plate, so that it counts once
            self.scores[name] = (log_weight / units).reshape(1, -1).expand(units, -1)

    def finish(self) -> Tensors:
        zeros = torch.zeros(self.problem.parts, dtype=torch.float64)
        total = sum((score.sum(1) if score.shape[1] > 1 else score[:, 0] for score in self.scores.values()), zeros)
        if is_all_finite(total):  # nothing is ruled out and nothing is broken
            return self.record | {"log_weight": total, "violation": zeros, "culprit": torch.tensor(0)}
        scores = torch.cat([zeros[:, None], *self.scores.values()], dim=1)
        ruled_out = scores == -torch.inf
        totals = {"log_weight": torch.where(ruled_out, 0.0, scores).sum(1), "violation": ruled_out.sum(1).double()}
        # Whose score is not a number, if any is.
        owners = torch.tensor([0, *map(self.problem.order.__getitem__, self.scores)])
        widths = torch.tensor([1, *(score.shape[1] for score in self.scores.values())])
        totals["culprit"] = owners.repeat_interleave(widths)[(~(scores < torch.inf)).any(0).byte().argmax()]
        return self.record | totals


def _changes_shape(name: str) -> ModelError:
    return ModelError(
        f"The site {name!r} changes shape between runs. Give it its largest shape, and ignore the excess."
    )


def _has_grown(site: Site, statement: Statement) -> bool:
    if statement.kind != "random":
        return False
    return site.kind != "random" or 0 < site.categories < finite.count_categories(statement.fn)


def _float_dtype(site: Site) -> torch.dtype:
    return site.example.dtype if site.example.is_floating_point() else torch.float64
