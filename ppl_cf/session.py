"""One reading of a model with the user's settings: checks questions against it, and runs them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ppl_cf.errors import ImpossibleEvidenceError, ModelError, QueryError, TooLargeError, listing, suggestion
from ppl_cf.inference.asking.abduction import Abduction, abduct_once
from ppl_cf.inference.asking.meaning import check_meaning
from ppl_cf.inference.asking.targets import estimate_all
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import Undefined, Unsolved
from ppl_cf.inference.hidden_noise import Noise, check_noise
from ppl_cf.inference.running.handlers import UnreadPath
from ppl_cf.inference.running.variants import Unobserved, WithDraws, in_shape_of
from ppl_cf.inference.task import Request
from ppl_cf.isolation import building, callers_dtype, run_isolated
from ppl_cf.language.actions import Do, Drawn
from ppl_cf.language.equality import Precision, looks_rounded, same
from ppl_cf.language.policies import PolicyFunction, bind
from ppl_cf.language.question import Given, Query, Question, ask
from ppl_cf.language.states import SpeltStates
from ppl_cf.language.terms import (
    Constant,
    Term,
    all_variables,
)
from ppl_cf.language.vocabulary import Vocabulary
from ppl_cf.model.checks.draws import inferred_draws
from ppl_cf.model.checks.fingerprint import fingerprint
from ppl_cf.model.posterior_draws import PosteriorDraws
from ppl_cf.model.program import OUT_OF_MEMORY, ModelFailure, Program
from ppl_cf.model.structure import Structure

T = TypeVar("T")
_MAX_NEW_PATHS = 100
_GUIDES_OWN = re.compile(r"_RETURN|.*_unconstrained|_.*_latent|.*_aux")  # what Predictive and autoguides add


class Session:
    """Valid for as long as the model, and all that it reads, stays the same."""

    def __init__(
        self, program: Program, noise: Noise, states: Mapping[str, Sequence[Any]], posterior: PosteriorDraws
    ) -> None:
        posterior = posterior.drawn(program)
        self.model, self.noise, self.chains = program.model, noise, posterior.chains
        self.hidden_sites = getattr(program.model, "hidden_sites", ())  # left out of graphs and samples
        draws, dtype = posterior.draws, callers_dtype()

        def read() -> tuple[bytes | None, Structure, bytes | None]:
            with building(), _public_errors():
                return fingerprint(program), Structure(program, draws, dtype), fingerprint(program)

        before, self.structure, self.fingerprint = run_isolated(read)
        # It may hold a random generator of its own, or draw in code that tracing cannot see.
        if before is None or before != self.fingerprint or self.structure.reader.is_blind:
            self.run(self.structure.check_repeatable)
        self.structure.draws = inferred_draws(self.structure)
        self.states = {
            name: labels if isinstance(labels, SpeltStates) else [str(label) for label in labels]
            for name, labels in states.items()
        }
        self._check_settings(states, draws)
        self._vocabulary = Vocabulary(())

    def is_current(self) -> bool:
        latest = self.fingerprint and run_isolated(partial(fingerprint, self.structure.program))
        return latest is not None and latest == self.fingerprint

    def _check_settings(self, states: Mapping[str, Sequence[Any]], draws: Mapping[str, np.ndarray]) -> None:
        sites = self.structure.sites
        check_noise(self.noise, sites)
        for argument, names in (("states", states), ("posterior_samples", draws)):
            for name in names:
                if name not in sites and not (names is draws and _GUIDES_OWN.fullmatch(str(name))):
                    raise ModelError(f"{argument} names {name!r}, which is no site. {suggestion(name, sites)}")
        for name, labels in self.states.items():
            if (
                isinstance(states[name], str | Mapping | set)
                or len(set(labels)) < len(labels)
                or sites[name].categories not in (0, len(labels))
            ):
                raise ModelError(
                    f"states[{name!r}] must be a list with a different name for each value of the site, in order; "
                    f"got {states[name]!r}."
                )
        if draws and not self.structure.draws:
            raise ModelError(
                f"posterior_samples holds only {listing(draws)}, and no unobserved sample site. Pass draws of the "
                "model's parameters."
            )

    @property
    def vocabulary(self) -> Vocabulary:
        sites = self.structure.sites
        if self.structure.opaque or not self._vocabulary.names:
            shapes = {name: site.shape for name, site in sites.items() if site.kind != "factor"}
            self._vocabulary = Vocabulary(shapes, self.states, shapes)
            self._vocabulary.unused_columns = getattr(self.model, "unused_columns", ())
        return self._vocabulary

    def split_action(self, do: Do) -> tuple[dict[str, Any], Do]:
        """The distributions that some sites are drawn from, in those sites' shapes, and the rest of the action."""
        if not isinstance(do, Mapping):
            return {}, do
        laws, rest = {}, {}
        for key, value in do.items():
            if isinstance(value, torch.distributions.Distribution):
                name = self.vocabulary.name(key)
                laws[name] = in_shape_of(self.structure.sites[name], value)
            elif isinstance(value, PolicyFunction):  # once for each query, since the function may have changed
                rest[key] = bind(value, self.vocabulary.name(key), self.vocabulary)
            else:
                rest[key] = value
        return laws, rest

    def for_action(self, do: Do) -> tuple[Session, Do]:
        """For a stochastic action: a session whose model also makes its draws, and an action that copies them."""
        laws, rest = self.split_action(do)
        if not laws:
            return self, rest
        drawn = {name: Drawn(f"{name} (as drawn)", f"{type(law).__name__}(...)") for name, law in laws.items()}
        model = WithDraws(self.structure.program.model, {drawn[name].site: law for name, law in laws.items()})
        return self._variant(model), {**(rest or {}), **drawn}

    def unobserved(self) -> Session:
        """A session for the model without its own observations and factors."""
        if not any(site.observed or site.kind == "factor" for site in self.structure.sites.values()):
            return self
        return self._variant(Unobserved(self.structure.program.model))

    def _variant(self, model: Callable[..., Any]) -> Session:
        program = replace(self.structure.program, model=model)
        variant = Session(program, self.noise, self.states, PosteriorDraws(self.structure.draws, self.chains))
        variant.model, variant.structure.draws = self.model, self.structure.draws
        return variant

    def run(self, work: Callable[[], T], seed: int = 0) -> T:
        """Do work that runs the model. If it finds a branch that reading missed, read that and start again."""
        structure = self.structure
        for _ in range(_MAX_NEW_PATHS):
            with _public_errors():
                try:
                    return run_isolated(work, seed, structure.dtype)
                except UnreadPath as path:
                    run_isolated(partial(structure.read_path, path.values), seed, structure.dtype)
        raise ModelError(str(UnreadPath({})))

    def question(self, target: str | Query, do: Do, given: Given) -> Question:
        """The question, checked against the model, with its evidence in the sites' shapes."""
        question, sites = ask(target, do, given, self.vocabulary), self.structure.sites
        for variable, rows in question.observed.items():
            name, site = variable.name, sites[variable.name]
            if not variable.world and name in self.structure.draws:
                raise QueryError(
                    f"{name!r} is fixed by posterior_samples, so it cannot be evidence too. Leave it out of one of "
                    "them."
                )
            if not variable.world and site.observation is not None:
                if not (same(rows, site.observation, Precision.TYPED) | np.isnan(rows + site.observation)).all():
                    raise ImpossibleEvidenceError(
                        f"The model itself observes {name!r} at another value. Call the model without that observation."
                    )
                question.observed[variable] = np.where(np.isnan(rows), site.observation, rows)
        self.run(partial(check_meaning, self.structure, question))
        if not self.structure.reader.uses_float32:
            question = replace(question, precision=Precision.DOUBLE)
        return question if self._has_float32(question) else question.in_float64()

    def _has_float32(self, question: Question) -> bool:
        """Whether the model, or a value that it is given, has been rounded to float32."""
        if self.structure.reader.uses_float32:
            return True
        asked = (variable for term in (question.target, *question.events) for variable in all_variables(term))
        actions = (value.value for variable in asked for _, value in variable.world if isinstance(value, Constant))
        given = [np.ravel(values)[:16] for values in (*actions, *question.observed.values(), *question.by_row.values())]
        return bool(given and looks_rounded(np.concatenate(given)).any())

    def estimate(self, question: Question, request: Request) -> tuple[Estimate, np.ndarray]:
        (found,), row_of = self.estimate_all(question, [question.target], request)
        return found, row_of

    def estimate_all(
        self, question: Question, targets: Sequence[Term], request: Request
    ) -> tuple[list[Estimate], np.ndarray]:
        """An estimate of each target given the question's evidence, and for each row the number of its distinct row."""
        return self.run(partial(estimate_all, self.structure, question, targets, request), request.seed)

    def abduct(
        self, question: Question, request: Request, wanted: Collection[str], open_sites: Collection[str]
    ) -> Abduction:
        """Particles that fit the evidence. Call their `predict` inside `run`."""
        return self.run(partial(abduct_once, self.structure, question, request, wanted, open_sites), request.seed)

    def check_current(self) -> None:
        if self.fingerprint is not None and not self.is_current():
            raise ModelError("The model has changed since this answer was computed. Ask the question again.")


@contextmanager
def _public_errors() -> Iterator[None]:
    """The kinds of ModelError that steer the methods mean nothing to the user."""
    try:
        yield
    except (ModelFailure, Undefined, Unsolved) as error:
        raise ModelError(str(error)) from error.__cause__
    except MemoryError:
        raise TooLargeError(OUT_OF_MEMORY) from None
