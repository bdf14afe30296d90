"""What an answer would cost, before it is computed."""

from dataclasses import dataclass, replace

from ppl_cf.errors import ModelError, TooLargeError
from ppl_cf.inference.asking.engine import first_plan
from ppl_cf.inference.methods import EXACT
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session


@dataclass(frozen=True, repr=False)
class QueryPlan(Report):
    """The result of `SCM.plan`. Sizes are in table cells, or a sampler's draws, for one row of evidence."""

    question: str
    method: str
    largest_table: float
    cost: float
    summary: str

    def _report(self) -> tuple[str, list[Block]]:
        return f"Plan for {self.question}", [
            f"method {self.method}: {self.summary}",
            f"largest table {self.largest_table:,.0f} cells, {self.cost:,.0f} in all"
            if self.method in EXACT
            else "no exact method is affordable",
        ]


def plan(session: Session, question: Question) -> QueryPlan:
    """The plan for an exact answer or, if there is no affordable one, for the first sampler that "auto" would try."""
    request = Request(session.noise, "twin", None, seed=0)
    try:
        method, found = session.run(lambda: first_plan(session.structure, question, request))
    except (ModelError, TooLargeError):
        method, found = session.run(lambda: first_plan(session.structure, question, replace(request, method="auto")))
    return QueryPlan(question.text, method.name, found.largest, found.cost, found.summary)
