"""Abduction, action and prediction for one question, as tables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppl_cf.errors import ModelError, QueryError, TooLargeError
from ppl_cf.inference.exact.settings import log2_settings, unlisted_noise
from ppl_cf.inference.problem import pose
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question, show
from ppl_cf.language.terms import Constant, Variable
from ppl_cf.results.answer import Answer, with_error
from ppl_cf.results.answer.figures import distribution_of
from ppl_cf.results.answering import answer as answer_to
from ppl_cf.results.description import causes_in_order
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

MAX_NOISES = 12
_SHOWN_UNITS = 4
_MAX_LOG2_UNITS = 12
_NO_SCALAR_NOISE = "There is no scalar noise to list. To see a vector site given the evidence, query it by name."


class Explanation(Report):
    """The result of `SCM.explain`.

    Attributes
    ----------
    abduction : DataFrame
        Each noise before and after the evidence: the chance of each value, or its mean and standard deviation.
    action : DataFrame
        The mechanisms that each world replaces.
    units : DataFrame or None
        Where they are few enough to list: each setting of the noise that fits the evidence, its posterior
        probability, and what the target is under it.
    answer : Answer
        The prediction.

    Examples
    --------
    >>> from ppl_cf.models.feeder import feeder
    >>> steps = cf.SCM(feeder).explain("L(B=0)", given={"L": 1})
    >>> steps.units.round(3).values.tolist()
    [[0.0, 1.0, 0.333, 0.0], [1.0, 0.0, 0.333, 1.0], [1.0, 1.0, 0.333, 1.0]]
    """

    def __init__(
        self,
        answer: Answer,
        noises: dict[str, tuple[Answer, Answer]],
        left_out: int,
        action: pd.DataFrame,
        units: pd.DataFrame | None,
    ) -> None:
        self.answer, self.noises, self.action, self.units, self._left_out = (answer, noises, action, units, left_out)
        self.abduction = pd.DataFrame(self._marginals(), columns=["noise", "value", "prior", "posterior"])

    def _marginals(self) -> Iterator[tuple[Any, ...]]:
        for name, (prior, posterior) in self.noises.items():
            if prior.is_discrete:
                yield from (
                    (name, value, chance, posterior.probs.get(value, 0.0))
                    for value, chance in prior.probs.items()
                    if chance
                )
            elif prior.has_mean and posterior.has_mean:
                yield name, "mean", prior.mean, posterior.mean
                yield name, "std", prior.std, posterior.std
            else:
                quartiles = (each.interval(0.5, of="unit") for each in (prior, posterior))
                yield from zip([name] * 2, ("lower quartile", "upper quartile"), *quartiles, strict=True)

    def plot(self, ax: Sequence[Axes] | None = None) -> Any:
        """Draw each noise's prior against its posterior, on one Axes each."""
        from ppl_cf.plots.answers import plot_noises

        if not self.noises:
            raise QueryError("This question has no scalar noise to draw.")
        pairs = {name: [distribution_of(each, of="unit") for each in pair] for name, pair in self.noises.items()}
        return plot_noises(pairs, ax)

    def _report(self) -> tuple[str, list[Block]]:
        answer = self.answer
        blocks: list[Block] = ["", "1. Abduction: what the evidence says of the noise"]
        if (
            answer.is_exact
            and answer.question.given_text
            and all(prior.is_discrete for prior, _ in self.noises.values())
            and "evidence_probability" in answer.diagnostics
        ):
            blocks.append(f"The evidence has probability {answer.diagnostics['evidence_probability']:.5g}.")
        blocks.append(self.abduction.set_index(["noise", "value"]) if self.noises else _NO_SCALAR_NOISE)
        if self._left_out:
            blocks.append(f"{self._left_out:,} more noises are not shown.")
        blocks += ["", "2. Action: the mechanisms replaced"]
        blocks.append(
            self.action.set_index("world") if len(self.action) else "None: the question is about the factual world."
        )
        blocks += ["", "3. Prediction: the same noise, through the changed model"]
        if self.units is not None:
            blocks += [
                "The evidence ties the noises together, so they are taken jointly:",
                self.units.head(_SHOWN_UNITS),
            ]
            if len(self.units) > _SHOWN_UNITS:
                blocks.append(f"{len(self.units) - _SHOWN_UNITS:,} less likely settings are in .units.")
        if answer.is_discrete and answer.estimate.mean.ndim == 1:
            blocks.append(answer.probs.to_frame())
        if isinstance(answer.mean, float):
            blocks.append(f"The mean of {answer.question.target_text} is {with_error(answer.mean, answer.mcse)}.")
        else:
            blocks.append(pd.DataFrame({answer.question.target_text: answer.mean.ravel()}).rename_axis("element"))
        return answer.question.text, blocks + [f"Assumes {assumption}." for assumption in answer.assumptions]


def explain(session: Session, question: Question, request: Request) -> Explanation:
    if question.index is not None:
        raise QueryError("explain takes one row of evidence. Pass a dict, or one row of the table.")
    answer, sites = answer_to(session, question, request), session.structure.sites
    problem = session.run(lambda: pose(session.structure, question, request.noise))
    needed = problem.strict.needed[()] - session.structure.draws.keys()
    names = [
        name
        for name, site in sites.items()
        if name in needed and site.kind == "random" and not site.shape and not site.observed
    ]

    noises = {}
    for name in names[-MAX_NOISES:]:
        with suppress(QueryError):  # a site in one branch only has no distribution of its own
            prior, posterior = (
                Question(Variable(name), target_text=name),
                replace(question, target=Variable(name), target_text=name),
            )
            noises[name] = (
                answer_to(session, prior, replace(request, method="auto")),
                answer_to(session, posterior, replace(request, method="auto")),
            )

    rows, causes = [], causes_in_order(session)
    for world in problem.worlds:
        settings = {
            name: str(session.vocabulary.label(name, term.value))
            if isinstance(term, Constant) and isinstance(term.value, float)
            else show(term)
            for name, term in world
        }
        for name, value in settings.items():
            inputs = causes[name] + ["its own noise"] * (sites[name].kind == "random")
            rows.append((", ".join(map("=".join, settings.items())), name, f"f({', '.join(inputs)})", value))
    action = pd.DataFrame(rows, columns=["world", "site", "was", "becomes"])

    listable = (
        answer.is_exact
        and answer.has_distribution
        and answer.estimate.mean.shape == (1,)
        and len(noises) == len(names) > 0
    )
    listable = listable and not unlisted_noise(problem) and log2_settings(problem) <= _MAX_LOG2_UNITS
    units = (
        _unit_table(
            session, answer, replace(request, method="enumerate", needs_also=True, also=tuple(map(Variable, names)))
        )
        if listable
        else None
    )
    return Explanation(answer, noises, len(names) - len(noises), action, units)


def _unit_table(session: Session, answer: Answer, request: Request) -> pd.DataFrame | None:
    try:
        estimate, _ = session.estimate(answer.question, request)
    except (ModelError, TooLargeError):
        return None
    names = [variable.name for variable in request.also if variable.name in estimate.joint]
    columns = [[session.vocabulary.label(name, value) for value in estimate.joint[name][0]] for name in names]
    columns.append([answer.background.label(value) for value in estimate.values[0]])
    keys = pd.MultiIndex.from_arrays(columns)
    posterior = pd.Series(estimate.weights[0], keys).groupby(level=list(range(len(columns)))).sum()
    posterior = posterior.iloc[(-posterior.round(12)).argsort(kind="stable")]
    table = pd.DataFrame(
        posterior.index.tolist() if names else posterior.index, columns=[*names, answer.question.target_text]
    )
    table.insert(len(names), "posterior", posterior.to_numpy(), allow_duplicates=True)
    return table
