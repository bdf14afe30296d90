"""What a study's tables and assumptions say about each district, and whether they contradict the graph."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ppl_cf.bounds.expansion import DiscreteModel
from ppl_cf.bounds.responses import Reply, Response, names_in
from ppl_cf.errors import DataError, RefutedError, TooLargeError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.language.terms import Term
from ppl_cf.study.assumptions import Cases, cases_of
from ppl_cf.study.fitting import DistrictFit, fit_district
from ppl_cf.study.independence import FALSE_ALARM, check_independences, refuted
from ppl_cf.study.labels import Levels
from ppl_cf.study.samples import MISSING, Sample
from ppl_cf.study.view_fitting import ViewFit, fit_views
from ppl_cf.study.views import obscured, views_of


class Finding(NamedTuple):
    """The share of some values in one table, beside that in a fit."""

    sample: Sample
    own: Mapping[str, int]
    context: Mapping[str, int]
    rows: float
    share: float
    fitted: float

    def misfit(self) -> float:
        return self.rows * (np.log(self.share / self.fitted) + self.fitted / self.share - 1)

    def describe(self, levels: Mapping[str, Levels]) -> str:
        def show(name: str, code: int) -> str:
            return f"{name} missing" if code == MISSING else f"{name}={levels[name].show(code)}"

        own = ", ".join(show(name, code) for name, code in self.own.items())
        context = ", ".join(show(name, code) for name, code in self.context.items() if name not in self.own)
        return f"{own} under {context}" if context else own


@dataclass(frozen=True, eq=False)
class Case:
    """One way for the assumptions to hold, with the fit of each district under it."""

    forbidden: frozenset[Response]
    fits: list[DistrictFit]
    view_fit: ViewFit | None  # of the obscured districts, if the query needs any

    @property
    def deviance(self) -> float:
        return sum(fit.deviance for fit in self.fits) + (self.view_fit.deviance if self.view_fit else 0.0)


@dataclass(frozen=True, eq=False)
class Evidence:
    """A graph, its tables and its assumptions. Fits are kept, as most queries share them."""

    diagram: Diagram
    levels: Mapping[str, Levels]
    samples: list[Sample]
    assumptions: Mapping[str, Term]
    _fits: dict[tuple, DistrictFit] = field(default_factory=dict)
    _view_fits: dict[tuple, ViewFit] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: len(levels.numbers) for name, levels in self.levels.items()}

    @cached_property
    def independences_are_exact(self) -> bool:
        return check_independences(self.diagram, self.samples)

    @cached_property
    def obscured(self) -> Names:
        return obscured(self.diagram, self.samples)

    @property
    def selected(self) -> set[str]:
        return {name for sample in self.samples for name in sample.selected}

    def check_counted(self, wanted: str) -> None:
        """Refuse what needs the size of the sample, if the weights do not give it."""
        if any(sample.shares for sample in self.samples):
            raise DataError(
                "Fractional weights are shares, which do not say how large the sample was. Give counts to get "
                f"{wanted}, or pass sampling weights as survey_weights=. For an exact distribution, the bounds are "
                "the whole answer."
            )

    def check_graph(self) -> None:
        """Hold the whole graph to the data, whichever part a query needs."""
        _ = self.independences_are_exact
        for district in self.diagram.districts():
            if district[0] not in self.obscured and (len(district) > 1 or len(self.samples) > 1):
                with suppress(TooLargeError):  # a query that needs this district will say so
                    self._check(self.diagram, self.fit(self.diagram, district))
        if self.obscured:
            with suppress(TooLargeError):
                self._check_views(self.view_fit(self.diagram))

    def model(self, diagram: Diagram) -> DiscreteModel:
        return DiscreteModel(diagram, {name: np.array(self.levels[name].numbers) for name in diagram.parents})

    def fit(self, diagram: Diagram, district: Names, forbidden: Collection[Response] = ()) -> DistrictFit:
        own = frozenset(response for response in forbidden if names_in(response) <= set(district))
        causes = frozenset(cause for cause in diagram.hidden if not cause.isdisjoint(district))
        key = tuple((name, diagram.parents[name]) for name in district), causes, own
        if key not in self._fits:
            self._fits[key] = fit_district(diagram, district, self.samples, self.sizes, sorted(own))
        return self._fits[key]

    def view_fit(self, diagram: Diagram, forbidden: Collection[Response] = ()) -> ViewFit:
        names = set(obscured(diagram, self.samples))
        own = frozenset(response for response in forbidden if names_in(response) <= names)
        key = tuple(diagram.parents.items()), diagram.hidden, own
        if key not in self._view_fits:
            views = self.view_fit(diagram).views if own else views_of(diagram, self.samples, self.sizes)
            self._view_fits[key] = fit_views(views, sorted(own))
        return self._view_fits[key]

    def cases(self, diagram: Diagram, names: Iterable[str]) -> tuple[list[Case], bool]:
        """The cases of the assumptions, likeliest first, and whether they enforce the assumptions in full.

        Each has fits of the districts that hold `names` or that the assumptions restrict.
        """
        unseen = set(obscured(diagram, self.samples)) if self.obscured else set()
        found = self._forbidden(diagram, unseen)
        needed = {*names, *names_in(*chain(*found.forbidden))}
        districts = [district for district in diagram.districts() if (needed - unseen).intersection(district)]
        cases = [
            Case(
                forbidden,
                [self.fit(diagram, district, forbidden) for district in districts],
                self.view_fit(diagram, forbidden) if needed & unseen else None,
            )
            for forbidden in found.forbidden
        ]
        cases.sort(key=lambda case: case.deviance)
        for fit in cases[0].fits:
            self._check(diagram, self.fit(diagram, fit.district))
            self._check(diagram, fit, assumed=True)
        if cases[0].view_fit:
            self._check_views(self.view_fit(diagram))
            self._check_views(cases[0].view_fit, assumed=True)
        return cases, found.complete

    def notes(self, case: Case | None = None) -> list[str]:
        """What a result rests on, beyond the graph."""
        notes = [f"{text} for every unit" for text in self.assumptions]
        moved = [name for fit in (case.fits if case else ()) if fit.deviance > 1e-6 for name in fit.district]
        if case and case.view_fit and case.view_fit.deviance > 1e-6:
            moved += case.view_fit.views.names
        if moved:
            notes.append(
                f"the nearest compatible distribution stands in for the data on {listing(moved)}, which "
                "miss the model by no more than sampling error"
            )
        if case and not self.independences_are_exact:
            notes.append(
                "the nearest compatible distribution stands in for the data, in which the graph's "
                "independences hold only within sampling error"
            )
        if any(sample.shares for sample in self.samples):
            notes.append("the weights are shares of the population, free of sampling error")
        return notes + [note for sample in self.samples for note in _notes_on(sample, self.diagram)]

    def _forbidden(self, diagram: Diagram, unseen: set[str]) -> Cases:
        @cache
        def shown(names: frozenset[str]) -> set[Response]:
            responses = self.fit(diagram, diagram.district(min(names))).probabilities
            return {tuple(reply for reply in response if reply.cell.name in names) for response in responses}

        def seen(response: Response) -> bool | None:
            names = names_in(response)
            if names <= unseen:
                return None
            if response in shown(names):
                return True
            (cell, _), *more = response
            rivals = ((Reply(cell, code),) in shown(names) for code in range(self.sizes[cell.name]))
            return False if not more and len(diagram.district(cell.name)) == 1 and any(rivals) else None

        return cases_of(self.model(diagram), self.assumptions, seen)

    def _is_refuted(self, p_value: float) -> bool:
        tested = len(self.diagram.parents) if len(self.samples) > 1 else len(self.diagram.hidden) + bool(self.obscured)
        return p_value * (tested + len(self.assumptions) or 1) < FALSE_ALARM

    def _check(self, diagram: Diagram, fit: DistrictFit, assumed: bool = False) -> None:
        if self._is_refuted(fit.p_value):
            findings = []
            for entry in fit.tallies:
                own = {cell.name: code for cell, code in entry.response}
                context = {
                    parent: code
                    for cell, _ in entry.response
                    for parent, code in zip(diagram.parents[cell.name], cell.context, strict=True)
                }
                fitted = fit.probabilities[entry.response]
                findings.append(Finding(entry.sample, own, context, entry.count, entry.share, fitted))
            cause = f"no responses of {listing(fit.district)} fit (an instrumental inequality fails)"
            raise self._contradiction(findings, fit.district, fit.p_value, cause, assumed)

    def _check_views(self, fit: ViewFit, assumed: bool = False) -> None:
        if self._is_refuted(fit.p_value):
            names, findings = fit.views.names, []
            for event, fitted in zip(fit.views.events, fit.fitted.tolist(), strict=True):
                own = {name: event.codes.get(name, MISSING) for name in event.sample.natural(names)}
                context = dict(event.codes)
                findings.append(Finding(event.sample, own, context, event.count, event.share, fitted))
            cause = f"no responses of {listing(names)} fit what was recorded"
            raise self._contradiction(findings, names, fit.p_value, cause, assumed)

    def _contradiction(
        self, findings: list[Finding], names: Names, p_value: float, cause: str, assumed: bool
    ) -> RefutedError:
        """The error for a fit that failed, with the rows that it misses most."""
        culprit = f"the assumption {listing(self.assumptions)}" if assumed else "the graph"
        impossible = [finding for finding in findings if not finding.fitted]
        if impossible or all(finding.fitted == 1 for finding in findings):
            example = "any values"
            if impossible:
                example = f"{impossible[0].describe(self.levels)}, as in {impossible[0].sample.title}"
            return RefutedError(f"The data contradict {culprit}: no unit could then have {example}. Drop it.")
        remedy = "An edge into these variables is probably missing."
        if assumed:
            cause, remedy = "", "Drop or weaken the assumption."
        elif len({finding.sample for finding in findings}) > 1:
            cause = f"the tables disagree about {listing(names)}"
            remedy = "Check that they sample one population, or add the hidden cause (<->) that explains it."
        worst = max(findings, key=Finding.misfit)
        text = (
            f"The data contradict {culprit}{f': {cause}' if cause else ''}. The share of "
            f"{worst.describe(self.levels)} is {worst.share:.3g} in {worst.sample.title}, but {worst.fitted:.3g} in "
            "the nearest compatible distribution"
        )
        return refuted(text, p_value, self.samples, remedy)


def _notes_on(sample: Sample, diagram: Diagram) -> Iterator[str]:
    for name in diagram.ordered(sample.incomplete):
        share = sample.counts[sample.codes[name] == MISSING].sum() / sample.counts.sum()
        why = f"where {sample.indicators[name]!r} is 0" if name in sample.indicators else "for any reason"
        yield f"{name!r} is missing from {100 * share:.3g}% of {sample.title}, {why}"
    if sample.selected:
        size = f"{100 * sample.selected_share:.6g}%" if sample.selected_share else "any share"
        yield f"only units with {listing(sample.selected)} at 1 are in {sample.title}: {size} of the population"
