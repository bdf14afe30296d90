"""What a study's tables and assumptions say about each district, and whether they contradict the graph."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain

import numpy as np

from ppl_cf.bounds.expansion import DiscreteModel
from ppl_cf.bounds.responses import Reply, Response, names_in
from ppl_cf.errors import RefutedError, TooLargeError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.language.terms import Term
from ppl_cf.study.assumptions import Cases, cases_of
from ppl_cf.study.fitting import DistrictFit, Tally, fit_district
from ppl_cf.study.independence import FALSE_ALARM, check_independences, refuted
from ppl_cf.study.labels import Levels
from ppl_cf.study.samples import Sample


@dataclass(frozen=True, eq=False)
class Case:
    """One way for the assumptions to hold, with the fit of each district under it."""

    forbidden: frozenset[Response]
    fits: list[DistrictFit]

    @property
    def deviance(self) -> float:
        return sum(fit.deviance for fit in self.fits)


@dataclass(frozen=True, eq=False)
class Evidence:
    """A graph, its tables and its assumptions. Fits are kept, as most queries share them."""

    diagram: Diagram
    levels: Mapping[str, Levels]
    samples: list[Sample]
    assumptions: Mapping[str, Term]
    _fits: dict[tuple, DistrictFit] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: len(levels.numbers) for name, levels in self.levels.items()}

    @cached_property
    def independences_are_exact(self) -> bool:
        return check_independences(self.diagram, self.samples)

    def check_graph(self) -> None:
        """Hold the whole graph to the data, whichever part a query needs."""
        _ = self.independences_are_exact
        for district in self.diagram.districts():
            if len(district) > 1 or len(self.samples) > 1:
                with suppress(TooLargeError):  # a query that needs this district will say so
                    self._check(self.diagram, self.fit(self.diagram, district))

    def model(self, diagram: Diagram) -> DiscreteModel:
        return DiscreteModel(diagram, {name: np.array(self.levels[name].numbers) for name in diagram.parents})

    def fit(self, diagram: Diagram, district: Names, forbidden: Collection[Response] = ()) -> DistrictFit:
        own = frozenset(response for response in forbidden if names_in(response) <= set(district))
        causes = frozenset(cause for cause in diagram.hidden if not cause.isdisjoint(district))
        key = tuple((name, diagram.parents[name]) for name in district), causes, own
        if key not in self._fits:
            self._fits[key] = fit_district(diagram, district, self.samples, self.sizes, sorted(own))
        return self._fits[key]

    def cases(self, diagram: Diagram, names: Iterable[str]) -> tuple[list[Case], bool]:
        """The cases of the assumptions, likeliest first, and whether they enforce the assumptions in full.

        Each has fits of the districts that hold `names` or that the assumptions restrict.
        """
        found = self._forbidden(diagram)
        needed = {*names, *names_in(*chain(*found.forbidden))}
        districts = [district for district in diagram.districts() if needed.intersection(district)]
        cases = [
            Case(forbidden, [self.fit(diagram, district, forbidden) for district in districts])
            for forbidden in found.forbidden
        ]
        cases.sort(key=lambda case: case.deviance)
        for fit in cases[0].fits:
            self._check(diagram, self.fit(diagram, fit.district))
            self._check(diagram, fit, assumed=True)
        return cases, found.complete

    def notes(self, case: Case | None = None) -> list[str]:
        """What a result rests on, beyond the graph."""
        notes = [f"{text} for every unit" for text in self.assumptions]
        moved = [name for fit in (case.fits if case else ()) if fit.deviance > 1e-6 for name in fit.district]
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
        elif any((sample.counts != sample.counts.round()).any() for sample in self.samples):
            notes.append("the fractional weights count as that many independent rows")
        return notes

    def _forbidden(self, diagram: Diagram) -> Cases:
        @cache
        def shown(names: frozenset[str]) -> set[Response]:
            responses = self.fit(diagram, diagram.district(min(names))).probabilities
            return {tuple(reply for reply in response if reply.cell.name in names) for response in responses}

        def seen(response: Response) -> bool | None:
            names = names_in(response)
            if response in shown(names):
                return True
            (cell, _), *more = response
            rivals = ((Reply(cell, code),) in shown(names) for code in range(self.sizes[cell.name]))
            return False if not more and len(diagram.district(cell.name)) == 1 and any(rivals) else None

        return cases_of(self.model(diagram), self.assumptions, seen)

    def _check(self, diagram: Diagram, fit: DistrictFit, assumed: bool = False) -> None:
        tested = len(self.diagram.parents) if len(self.samples) > 1 else len(self.diagram.hidden)
        if fit.p_value * (tested + len(self.assumptions) or 1) >= FALSE_ALARM:
            return
        culprit = f"the assumption {listing(self.assumptions)}" if assumed else "the graph"
        if np.isinf(fit.deviance):
            rows = [entry for entry in fit.tallies if not fit.probabilities[entry.response]]
            example = f"{self._describe(diagram, rows[0])}, as in {rows[0].sample.title}" if rows else "any values"
            raise RefutedError(f"The data contradict {culprit}: no unit could then have {example}. Drop it.")

        def misfit(entry: Tally) -> float:
            fitted = fit.probabilities[entry.response]
            return entry.count * (np.log(entry.share / fitted) + fitted / entry.share - 1)

        worst = max(fit.tallies, key=misfit)
        if assumed:
            cause, remedy = "", "Drop or weaken the assumption."
        elif len({entry.sample for entry in fit.tallies}) > 1:
            cause = f" the tables disagree about {listing(fit.district)}."
            remedy = "Check that they sample one population, or add the hidden cause (<->) that explains it."
        else:
            cause = f" no responses of {listing(fit.district)} fit (an instrumental inequality fails)."
            remedy = "An edge into these variables is probably missing."
        finding = (
            f"The data contradict {culprit}{':' if cause else '.'}{cause} The share of "
            f"{self._describe(diagram, worst)} is {worst.share:.3g} in {worst.sample.title}, but "
            f"{fit.probabilities[worst.response]:.3g} in the nearest compatible distribution"
        )
        raise refuted(finding, fit.p_value, self.samples, remedy)

    def _describe(self, diagram: Diagram, entry: Tally) -> str:
        own = {name: code for (name, _), code in entry.response}
        context = {
            parent: code
            for (name, codes), _ in entry.response
            for parent, code in zip(diagram.parents[name], codes, strict=True)
            if parent not in own
        }
        sides = [", ".join(f"{n}={self.levels[n].show(c)}" for n, c in side.items()) for side in (own, context)]
        return " under ".join(filter(None, sides))
