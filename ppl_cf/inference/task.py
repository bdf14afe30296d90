"""What a method is given, and the plan that it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import Unsolved
from ppl_cf.inference.hidden_noise import Noise
from ppl_cf.inference.problem import Problem, pose
from ppl_cf.inference.solving.equations import Findings
from ppl_cf.inference.solving.preparation import prepare
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Variable
from ppl_cf.model.structure import Structure


@dataclass(frozen=True)
class Request:
    """How to answer."""

    noise: Noise
    method: str
    num_samples: int | None
    seed: int
    progress_bar: bool = False
    also: tuple[Variable, ...] = ()  # wanted in the draws beside the target, where that comes cheap
    needs_also: bool = False  # wanted at any price, which rules out the twin network
    keep: int | None = None  # how many of a sampler's draws to keep for each group, with `also`
    keep_failures: bool = False  # return an estimate that failed its diagnostics, to be shown as such


@dataclass(frozen=True, eq=False)
class Task:
    """A question, with what earlier attempts at it have found."""

    structure: Structure
    question: Question
    request: Request
    findings: Findings = field(default_factory=Findings)

    @cached_property
    def problem(self) -> Problem:
        """The question as the methods that run the model take it."""
        return prepare(self._posed(self.request.also if self.request.needs_also else ()), self.findings)

    @cached_property
    def problem_with_also(self) -> Problem:
        """The same with the variables that are wanted in the draws, unless they would spoil the split of a plate."""
        if self.request.needs_also or not self.request.also or self.problem.parts > 1:
            return self.problem
        posed = self._posed(self.request.also)
        if posed.scope == self.problem.scope:  # they are run anyway, so the same preparation holds
            return replace(self.problem, also=posed.also)
        return prepare(posed, self.findings)

    def after(self, setback: Unsolved) -> "Task":
        """The task, to be tried again by more thorough means."""
        tried = vars(self).get("problem")  # there is none if preparing it was what failed
        return replace(self, findings=self.findings.after(setback, tried and tried.solving))

    def _posed(self, also: tuple[Variable, ...]) -> Problem:
        return _unmixed(pose(self.structure, self.question, self.request.noise, also), self.request.also)


def _unmixed(problem: Problem, also: tuple[Variable, ...]) -> Problem:
    """A model may name a site that only mixes its children. Once those are known, it need not be inferred."""
    name = getattr(problem.structure.program.model, "mixing_site", None)
    if name is None or not (children := problem.structure.children()[name]) <= problem.known:
        return problem
    used = {variable.name for variable in (*problem.variables, *also)}
    used.update(site for world in problem.worlds for site, _ in world)
    used.update(read for rules in problem.scope.policies.values() for rule in rules.values() for read in rule.reads)
    return problem if name in used else replace(problem, scored=problem.scored - children)


class Plan(NamedTuple):
    """How a method would answer, and at what cost for one row of evidence."""

    run: Callable[[np.ndarray, tqdm], Estimate]  # takes the groups to answer; an exact method is always given all
    summary: str
    largest: float  # cells of a table, settings of the noise, or draws
    cost: float
    is_last_hope: bool = False  # if it fails, the methods after it would only take long to fail too
