"""One reading of a model with the user's settings: checks questions against it, and answers them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ppl_cf.errors import ImpossibleEvidenceError, ModelError, QueryError, UndeterminedError, listing, suggestion
from ppl_cf.inference.abduction import Abduction, abduct_once
from ppl_cf.inference.engine import estimate
from ppl_cf.inference.estimate import Estimate, weighted_sum
from ppl_cf.inference.evidence import Unsolved
from ppl_cf.inference.exact.joint import with_variables
from ppl_cf.inference.hidden_noise import Noise, check_noise
from ppl_cf.inference.meaning import check_meaning
from ppl_cf.inference.running.handlers import UnreadPath
from ppl_cf.inference.running.worlds import fit_shape
from ppl_cf.inference.task import Request
from ppl_cf.isolation import building, callers_dtype, run_isolated
from ppl_cf.language.equality import Precision, looks_rounded, same
from ppl_cf.language.question import Given, Query, Question, ask, show
from ppl_cf.language.states import SpeltStates
from ppl_cf.language.terms import (
    Constant,
    Operation,
    Recode,
    Term,
    Variable,
    all_variables,
    is_event,
    summands,
    variables,
)
from ppl_cf.language.vocabulary import Vocabulary
from ppl_cf.model.checks.draws import inferred_draws
from ppl_cf.model.checks.fingerprint import fingerprint
from ppl_cf.model.program import ModelFailure, Program
from ppl_cf.model.structure import Structure, reach
from ppl_cf.results.answer import Answer, Background

T = TypeVar("T")
_MAX_NEW_PATHS = 100
_GUIDES_OWN = re.compile(r"_RETURN|.*_unconstrained|_.*_latent|.*_aux")  # what Predictive and autoguides add


class Session:
    """Valid for as long as the model, and all that it reads, stays the same."""

    def __init__(
        self,
        program: Program,
        noise: Noise,
        states: Mapping[str, Sequence[Any]],
        draws: Mapping[str, np.ndarray],
        chains: int,
    ) -> None:
        self.noise, self.chains, dtype = noise, chains, callers_dtype()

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
            self._vocabulary = Vocabulary((name for name, site in sites.items() if site.kind != "factor"), self.states)
        return self._vocabulary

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

    def question(self, target: str | Query, do: Mapping[str, Any] | None, given: Given) -> Question:
        """The question, checked against the model, with its evidence in the sites' shapes."""
        question, sites = ask(target, do, given, self.vocabulary), self.structure.sites
        for term in (question.target, *question.events):
            shapes = [sites[variable.name].shape for variable in variables(term)]
            if len(set(shapes)) > 1:
                try:
                    np.broadcast_shapes(*shapes)
                except ValueError:
                    raise QueryError(
                        f"{show(term)} combines sites of the shapes {listing(shapes)}. Combine sites of one shape."
                    ) from None
        for variable, rows in question.observed.items():
            name, site = variable.name, sites[variable.name]
            if site.shape and question.index is not None and np.prod(site.shape) > 1:
                raise QueryError(
                    f"The site {name!r} has shape {site.shape}, so a column cannot hold it. Give its values in a dict."
                )
            if rows.shape[1:] != site.shape:
                question.observed[variable] = rows = fit_shape(rows, name, site.shape, len(rows))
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
        if any(site.observed or site.is_masked for site in sites.values()):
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
        given = [np.ravel(values)[:16] for values in (*actions, *question.observed.values())]
        return bool(given and looks_rounded(np.concatenate(given)).any())

    def answer(self, question: Question, request: Request) -> Answer:
        """Answer a question; if only its mean is determined, then that."""
        # Draws of a counterfactual are most useful beside the factual ones.
        also = tuple(dict.fromkeys(Variable(variable.name) for variable in all_variables(question.target)))
        request = (
            replace(request, also=request.also or also)
            if question.index is None and not self.structure.draws
            else request
        )
        refusal = None
        try:
            result, row_of = self.estimate(question, request)
        except UndeterminedError as error:
            parts = list(summands(question.target))
            if len(parts) == 1:
                raise
            runs = [
                self.estimate(replace(question, target=term), replace(request, seed=request.seed + 1000 * at, also=()))
                for at, (_, term) in enumerate(parts)
            ]
            result, row_of = (weighted_sum([weight for weight, _ in parts], [part for part, _ in runs]), runs[0][1])
            refusal = str(error)

        target = question.target
        background = Background(
            partial(self.vocabulary.target_label, target),
            self.vocabulary.gives_positions(target),
            self.vocabulary.quantities,
            self._domain(target),
            self.structure.draws,
            self.chains,
            partial(self._factual, question, request),
            partial(self._joint, question, request, result.method),
        )
        return Answer(question, result, row_of, background, refusal)

    def estimate(self, question: Question, request: Request) -> tuple[Estimate, np.ndarray]:
        return self.run(partial(estimate, self.structure, question, request), request.seed)

    def abduct(
        self, question: Question, request: Request, wanted: Collection[str], open_sites: Collection[str]
    ) -> Abduction:
        """Particles that fit the evidence. Call their `predict` inside `run`."""
        return self.run(partial(abduct_once, self.structure, question, request, wanted, open_sites), request.seed)

    def _check_current(self) -> None:
        if self.fingerprint is not None and not self.is_current():
            raise ModelError("The model has changed since this answer was computed. Ask the question again.")

    def _factual(self, question: Question, request: Request) -> Answer:
        self._check_current()
        target = _without_worlds(question.target)
        return self.answer(
            replace(question, target=target, target_text=show(target)), replace(request, method="auto", also=())
        )

    def _joint(self, question: Question, request: Request, method: str) -> Estimate:
        self._check_current()
        if method != "twin" or not request.also:
            return self.estimate(question, replace(request, method="auto", needs_also=True))[0]
        exactly = replace(request, method="twin", also=())
        wanted = list(dict.fromkeys((*request.also, *all_variables(question.target))))
        return with_variables(
            question.target, wanted, lambda term: self.estimate(replace(question, target=term), exactly)[0]
        )

    def _domain(self, target: Term) -> list[float]:
        """The values that the target's table of probabilities always lists."""
        if isinstance(target, Operation) and isinstance(target.operator, Recode):
            return list(target.operator.new)
        if not isinstance(target, Variable):
            return [0.0, 1.0] if is_event(target) else []
        structure, site = self.structure, self.structure.sites[target.name]
        count = 2 if site.categories and site.event_dim else site.categories or len(self.states.get(site.name, ()))
        if count or site.kind == "random" or site.shape:
            return list(map(float, range(count)))
        if site.name not in structure.domains:
            causes = [structure.sites[name] for name in reach([site.name], lambda name: structure.sites[name].parents)]
            table = None
            if all(cause.kind != "random" or cause.categories for cause in causes):
                table = self.run(partial(structure.tables, patient=False)).by_site.get(site.name)
            structure.domains[site.name] = [] if table is None else table.values[np.isfinite(table.values)].tolist()
        return structure.domains[site.name]


@contextmanager
def _public_errors() -> Iterator[None]:
    """The kinds of ModelError that steer the methods mean nothing to the user."""
    try:
        yield
    except (ModelFailure, Unsolved) as error:
        raise ModelError(str(error)) from error.__cause__


def _without_worlds(term: Term) -> Term:
    if isinstance(term, Operation):
        return replace(term, operands=tuple(map(_without_worlds, term.operands)))
    return Variable(term.name) if isinstance(term, Variable) else term


def as_draws(posterior_samples: Mapping[str, Any] | None, chains: int) -> dict[str, np.ndarray]:
    """A private copy of the draws, checked to be of one length."""
    if posterior_samples is None:
        return {}
    if not isinstance(posterior_samples, Mapping) or not posterior_samples:
        raise ModelError("posterior_samples must be a dict of draws by site, such as mcmc.get_samples().")
    draws = {
        name: np.array(values.numpy(force=True) if isinstance(values, torch.Tensor) else values, dtype=float)
        for name, values in posterior_samples.items()
    }
    lengths = {name: len(values) if values.ndim else 0 for name, values in draws.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise ModelError(
            f"posterior_samples must have the same number of draws along the first axis of each site; got {lengths}. "
            "Draw them with Predictive(guide, num_samples=...). For a point estimate, give each value[None]."
        )
    if chains < 1 or next(iter(lengths.values())) % chains:
        raise ModelError(f"num_chains={chains} does not divide the number of draws. Lay whole chains end to end.")
    return draws
