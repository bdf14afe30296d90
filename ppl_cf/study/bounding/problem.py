"""Bounds on a query from a graph and tables."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ppl_cf.bounds.expansion import ratio_of
from ppl_cf.bounds.extremes import Extremes, Programme
from ppl_cf.bounds.likelihood import Likelihood
from ppl_cf.bounds.polynomial import Ratio
from ppl_cf.bounds.responses import names_in
from ppl_cf.errors import DataError, TooLargeError, listing
from ppl_cf.language.question import Question
from ppl_cf.results.bounds import Bounds, bounds_of
from ppl_cf.study.bounding.identification import Formula, formulas_for
from ppl_cf.study.bounding.reduction import Reduction, reductions
from ppl_cf.study.bounding.sampling_error import Profile, allowance
from ppl_cf.study.evidence import Case, Evidence

_SAME_DEVIANCE = 1e-5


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
    formulas: list[Formula]
    extremes: Extremes


@dataclass(frozen=True, eq=False)
class _Problem:
    evidence: Evidence
    reduction: Reduction
    question: Question
    ratio: Ratio
    formulas: list[Formula]
    cases: list[Case]
    complete: bool
    solved: dict[Case, _Solved | None] = field(default_factory=dict)

    @classmethod
    def of(cls, evidence: Evidence, reduction: Reduction, question: Question) -> "_Problem":
        diagram = reduction.diagram
        ratio = ratio_of(evidence.model(diagram), question.target, question.evidence())
        ratio, formulas = formulas_for(ratio, diagram, evidence.samples, evidence.sizes)
        evidence.check_graph()
        cases, complete = evidence.cases(diagram, names_in(*ratio.responses))
        return cls(evidence, reduction, question, ratio, formulas, cases, complete)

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

        loose = sorted(self.reduction.loose & {name for part in found for name in part.free})
        caveats = [
            (bool(loose), f"the graph around {listing(loose)} was relaxed"),
            (not self.complete, "the assumptions can hold in too many ways, so only some were enforced"),
        ]
        notes, widen = self.evidence.notes(self.cases[0]), partial(self.interval, time_limit)
        return bounds_of(self.question.text, found, notes, [text for applies, text in caveats if applies], widen)

    def solve(self, case: Case, time_limit: float) -> _Solved | None:
        if case in self.solved:
            return self.solved[case]
        known = {response: value for fit in case.fits for response, value in fit.probabilities.items()}
        programme = Programme(self.ratio, known, self.evidence.sizes, sorted(case.forbidden))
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
        if any(sample.shares for sample in self.evidence.samples):
            raise DataError(
                "The weights are shares, which do not say how large the sample was. Give counts to get an "
                "interval; for an exact distribution, .lower and .upper are the whole answer."
            )
        limits = []
        for case in self.cases:
            handicap = (case.deviance - self.cases[0].deviance) / 2
            if handicap >= allowance(prob) or not (solved := self.solve(case, time_limit)):
                continue
            programme, extremes = solved.programme, solved.extremes
            limits += [extremes.lower, extremes.upper]
            if not self.ratio.responses:
                continue
            counts = {response: count for fit in case.fits for response, count in fit.counts.items()}
            polytope, weights = programme.polytope, np.array(list(counts.values()))
            likelihood = Likelihood(polytope.equalities, polytope.totals, polytope.rows(list(counts)), weights)
            peak = float(weights @ np.log([programme.known[response] for response in counts]))
            profile = Profile(
                self.ratio, solved.formulas, polytope.rows(self.ratio.responses), likelihood, peak, handicap
            )
            limits += [
                profile.limit(start, sign, prob) for start, sign in zip(extremes.witnesses, (-1, 1), strict=True)
            ]
        return min(limits), max(limits)
