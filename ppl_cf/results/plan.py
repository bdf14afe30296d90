"""What an exact answer would cost, before it is computed."""

from dataclasses import dataclass

from ppl_cf.inference.engine import first_plan
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session


@dataclass(frozen=True, repr=False)
class QueryPlan(Report):
    """The result of `SCM.plan`. Sizes are in table cells, for one row of evidence."""

    question: str
    method: str
    largest_table: float
    cost: float
    summary: str

    def _report(self) -> tuple[str, list[Block]]:
        return f"Plan for {self.question}", [
            f"method {self.method}: {self.summary}",
            f"largest table {self.largest_table:,.0f} cells, {self.cost:,.0f} in all",
        ]


def plan(session: Session, question: Question) -> QueryPlan:
    request = Request(session.noise, "twin", None, seed=0)
    method, found = session.run(lambda: first_plan(session.structure, question, request))
    return QueryPlan(question.text, method.name, found.largest, found.cost, found.summary)
