"""Abduction, action and prediction for one question, as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppl_cf.results.answer import Answer, with_error
from ppl_cf.results.report import Block, Report

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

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

    def _marginals(self) -> Iterator[tuple[str, Any, float, float]]:
        for name, (prior, posterior) in self.noises.items():
            if prior.is_discrete:
                yield from (
                    (name, value, chance, posterior.probs.get(value, 0.0))
                    for value, chance in prior.probs.items()
                    if chance
                )
            else:
                yield name, "mean", float(prior.estimate.mean.mean()), float(posterior.estimate.mean.mean())
                yield name, "std", prior.std, posterior.std

    def plot(self, ax: Sequence[Axes] | None = None) -> Any:
        """Draw each noise's prior against its posterior, on one Axes each."""
        from ppl_cf.plots.answers import plot_noises

        return plot_noises(self.noises, ax)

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
            blocks += ["The evidence ties the noises together, so they are taken jointly:", self.units]
        if answer.is_discrete and answer.estimate.mean.ndim == 1:
            blocks.append(answer.probs.to_frame())
        if isinstance(answer.mean, float):
            blocks.append(f"The mean of {answer.question.target_text} is {with_error(answer.mean, answer.mcse)}.")
        else:
            blocks.append(pd.DataFrame({answer.question.target_text: answer.mean.ravel()}).rename_axis("element"))
        return answer.question.text, blocks + [f"Assumes {assumption}." for assumption in answer.assumptions]
