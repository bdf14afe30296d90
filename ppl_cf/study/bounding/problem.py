"""Bounds on a query from a graph and tables."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ppl_cf.bounds.expansion import ratio_of
from ppl_cf.bounds.extremes import Extremes, Programme
from ppl_cf.bounds.polynomial import ONE, Polynomial, Ratio
from ppl_cf.bounds.responses import names_in
from ppl_cf.errors import TooLargeError, listing
from ppl_cf.language.question import Question
from ppl_cf.results.bounds import Bounds, bounds_of
from ppl_cf.study.bounding.identification import CFactor, formulas_for
from ppl_cf.study.bounding.reduction import Reduction, reductions
from ppl_cf.study.bounding.sampling_error import Observations, allowance, plausible_range
from ppl_cf.study.evidence import Case, Evidence
from ppl_cf.study.views import obscured

_SAME_DEVIANCE = 1e-5
_NO_ONE = 1e-4  # below this share of units, the solver's tolerance swamps what their rows say
_MISFIT = 0.02  # of a row's probability


def data_bounds(evidence: Evidence, question: Question, time_limit: float) -> Bounds:
    """Solve the query on the largest part of the graph that it needs and that fits."""
    terms = [question.target, *question.evidence(), *evidence.assumptions.values()]
    *larger, smallest = reductions(evidence.diagram, terms, evidence.samples, evidence.sizes)
    for reduction in larger:
        try:
            problem = _Problem.of(evidence, reduction, question)
            if problem.meets_empty_strata():
                # The query may be identified without the variables that split the data so finely.
                coarse = _Problem.of(evidence, smallest, question)
                if not coarse.meets_empty_strata() and (bounds := coarse.bounds(time_limit)).identified:
                    return bounds
            return problem.bounds(time_limit)
        except TooLargeError:
            continue
    return _Problem.of(evidence, smallest, question).bounds(time_limit)


@dataclass(frozen=True, eq=False)
class _Solved:
    programme: Programme
    formulas: list[CFactor]
    extremes: Extremes


@dataclass(frozen=True, eq=False)
class _Problem:
    evidence: Evidence
    reduction: Reduction
    question: Question
    ratio: Ratio
    places: np.ndarray  # of the responses that imperfect tables read, among the ratio's
    formulas: list[CFactor]
    cases: list[Case]
    complete: bool
    solved: dict[Case, _Solved | None] = field(default_factory=dict)

    @classmethod
    def of(cls, evidence: Evidence, reduction: Reduction, question: Question) -> "_Problem":
        diagram = reduction.diagram
        ratio = ratio_of(evidence.model(diagram), question.target, question.evidence())
        ratio, formulas = formulas_for(
            ratio, diagram, evidence.samples, evidence.sizes, obscured(diagram, evidence.samples)
        )
        evidence.check_graph()
        cases, complete = evidence.cases(diagram, names_in(*ratio.responses))
        ratio, places = ratio.reading(cases[0].view_fit.views.responses if cases[0].view_fit else [])
        return cls(evidence, reduction, question, ratio, places, formulas, cases, complete)

    def meets_empty_strata(self) -> bool:
        """Whether the query reads an unconfounded variable at values of its parents that no row has."""
        fits = [fit for fit in self.cases[0].fits if len(fit.district) == 1]
        names, shown = {fit.district[0] for fit in fits}, {reply.cell for fit in fits for (reply,) in fit.probabilities}
        return any(cell.name in names and cell not in shown for r in self.ratio.responses for cell, _ in r)

    def bounds(self, time_limit: float) -> Bounds:
        tied = [case for case in self.cases if case.deviance <= self.cases[0].deviance + _SAME_DEVIANCE]
        time_limit /= len(tied)
        found = [solved.extremes for case in tied if (solved := self.solve(case, time_limit))]
        if not found:
            raise self.question.impossible(np.ones(1, dtype=bool))

        view_fit, free = self.cases[0].view_fit, {name for part in found for name in part.free}
        if view_fit and free.intersection(view_fit.views.names):
            free.update(set(view_fit.views.names) - self.evidence.selected)
        loose = sorted(free & (self.reduction.loose | (view_fit.views.loose if view_fit else set())))
        caveats = [
            (bool(loose), f"the graph around {listing(loose)} was relaxed"),
            (any(map(self.outruns_solver, found)), "at a bound, some rows have almost no chance of being seen"),
            (not self.complete, "the assumptions can hold in too many ways, so only some were enforced"),
        ]
        notes, widen = (
            [*self.evidence.notes(self.cases[0]), *self.question.assumptions],
            partial(self.interval, time_limit),
        )
        return bounds_of(self.question.text, found, notes, [text for applies, text in caveats if applies], widen)

    def outruns_solver(self, extremes: Extremes) -> bool:
        """Whether a bound lies where some rows are so unlikely that the solver's tolerance hides what they say."""
        view_fit = self.cases[0].view_fit
        if not view_fit or extremes.method != "global solver":
            return False
        events = view_fit.views.events
        for values in (witness[self.places] for witness in extremes.witnesses):
            chances, givens = np.transpose([(event.chance(values), event.given(values)) for event in events])
            if givens.min() < _NO_ONE or not np.allclose(chances / givens, view_fit.fitted, rtol=_MISFIT, atol=0):
                return True
        return False

    def solve(self, case: Case, time_limit: float) -> _Solved | None:
        if case in self.solved:
            return self.solved[case]
        known = {response: value for fit in case.fits for response, value in fit.probabilities.items()}
        sizes = case.view_fit.views.sizes if case.view_fit else self.evidence.sizes
        programme = Programme(self.ratio, known, sizes, sorted(case.forbidden))
        if case.view_fit:
            equations = [equation.moved(self.places) for equation in case.view_fit.equations()]
            programme.impose(equations, self.places, case.view_fit.values)
        formulas = []
        for formula in self.formulas:
            programme.settle(np.union1d(formula.table, formula.targets))
            values = formula(programme.values[formula.table.ravel()])[0]
            gained = np.isnan(programme.values[formula.targets]) & ~np.isnan(values)
            if gained.any():
                formulas.append(replace(formula, targets=formula.targets[gained], places=formula.places[gained]))
                programme.learn(formula.targets[gained], values[gained])
        extremes = programme.solve(time_limit)
        self.solved[case] = _Solved(programme, formulas, extremes) if extremes else None
        return self.solved[case]

    def interval(self, time_limit: float, prob: float) -> tuple[float, float]:
        self.evidence.check_counted("an interval")
        limits = []
        for case in self.cases:
            handicap = (case.deviance - self.cases[0].deviance) / 2
            if handicap >= allowance(prob) or not (solved := self.solve(case, time_limit)):
                continue
            limits += [solved.extremes.lower, solved.extremes.upper]
            if self.ratio.responses:
                seen = self.observations(case)
                limits += plausible_range(solved.programme, solved.formulas, solved.extremes, seen, handicap, prob)
        return min(limits), max(limits)

    def observations(self, case: Case) -> Observations:
        """All that was counted, as polynomials in the ratio's responses followed by those that districts show."""
        tallies = [entry for fit in case.fits for entry in fit.tallies]
        ratio, positions = self.ratio.reading([entry.response for entry in tallies])
        chances = [Polynomial(np.ones(1), np.array([[at]])) for at in positions]
        events = case.view_fit.views.events if case.view_fit else []
        fitted = [fit.probabilities[entry.response] for fit in case.fits for entry in fit.tallies]
        return Observations(
            ratio.responses,
            chances + [event.chance.moved(self.places) for event in events],
            [ONE] * len(chances) + [event.given.moved(self.places) for event in events],
            np.array([entry.count for entry in tallies] + [event.count for event in events]),
            np.array([entry.variance for entry in tallies] + [event.variance for event in events]),
            np.array([*fitted, *(case.view_fit.fitted if case.view_fit else ())]),
        )
