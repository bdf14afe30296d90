"""The answer to a query."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_cf.errors import ConvergenceError, Error, QueryError, UndeterminedError, check_prob
from ppl_cf.inference.convergence import ess, pareto_k, rhat
from ppl_cf.inference.estimate import Estimate, quantiles, spread_and_error
from ppl_cf.inference.methods import EXACT
from ppl_cf.language.equality import merge_same
from ppl_cf.language.question import Question
from ppl_cf.language.terms import is_event
from ppl_cf.results.export import answer_to_arviz
from ppl_cf.results.report import Block, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES = 1000
_WORST = {"ess": np.fmin, "num_samples": np.fmax, "r_hat": np.fmax, "pareto_k": np.fmax}


@dataclass(frozen=True)
class Background:
    """What an answer needs to know of the model that gave it."""

    label: Callable[[float], Any]  # how to show a value of the target
    gives_positions: bool  # whether its values only number some named states
    quantities: Callable[[str, np.ndarray], np.ndarray]  # what the values of a site count as
    domain: Sequence[float]  # values to list even if they have no chance
    parameters: dict[str, np.ndarray]  # the posterior draws
    chains: int
    factual: Callable[[], Answer]  # the same question without the action
    joint: Callable[[], Estimate]  # the same question, with draws of its variables


class Answer(Report):
    """The distribution of a query's target, given the evidence.

    Numbers are floats; arrays for a vector site; and Series by row when the evidence was a DataFrame. With
    `posterior_samples`, `std` and `interval` describe how the answer varies over the posterior draws.

    Attributes
    ----------
    method : str
        The method that gave the answer.
    assumptions : list of str
        What was assumed beyond the model.

    Examples
    --------
    >>> from ppl_cf.models.crow import crow
    >>> answer = cf.SCM(crow).query("W(B=1)", given={"B": 0})
    >>> round(answer.mean, 5), answer.mcse, answer.interval(0.5)
    (0.79435, 0.0, (1.0, 1.0))
    """

    def __init__(
        self,
        question: Question,
        estimate: Estimate,
        row_of: np.ndarray,
        background: Background,
        refusal: str | None = None,
    ) -> None:
        self.question, self.estimate, self.background = question, estimate, background
        self.method, self.assumptions = estimate.method, [*estimate.assumptions, *question.assumptions]
        self._row_of, self._refusal = row_of, refusal
        self._draw_count = len(next(iter(background.parameters.values()), [None]))

    @property
    def is_exact(self) -> bool:
        """Whether no noise was sampled."""
        return self.method in EXACT

    @property
    def has_distribution(self) -> bool:
        """False if the model determines the mean alone."""
        return self._refusal is None

    def _by_draw(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array) // self._draw_count, self._draw_count, *array.shape[1:])

    @cached_property
    def _over_draws(self) -> np.ndarray:
        """The answer by row and posterior draw, without the spread that sampling the noise adds."""
        means = self._by_draw(self.estimate.mean)
        if self.is_exact:
            return means
        spread, _ = spread_and_error(means, self._by_draw(self.estimate.mcse))
        centre, total = means.mean(axis=1, keepdims=True), means.var(axis=1)
        return centre + (means - centre) * np.sqrt(spread / np.where(total > 0, total, 1))[:, None]

    def _present(self, by_row: np.ndarray) -> Any:
        index = self.question.index
        if index is None:
            return float(by_row[0]) if by_row.ndim == 1 else by_row[0].copy()
        if by_row.ndim == 1:
            return pd.Series(by_row[self._row_of], index=index, name=self.question.target_text)
        return pd.DataFrame(by_row.reshape(len(by_row), -1)[self._row_of], index=index)

    def _distribution(self) -> Estimate:
        if self._refusal:
            raise UndeterminedError(f"Only the mean of {self.question.target_text} is determined. {self._refusal}")
        return self.estimate

    @cached_property
    def _why_no_mean(self) -> str | None:
        estimate = self.estimate
        if self.is_exact or self._refusal or estimate.values.ndim > 2 or estimate.values.shape[1] < 1000:
            return None
        values, weights = estimate.values[0], estimate.weights[0]
        drawn = np.flatnonzero(np.random.default_rng(0).poisson(weights * len(weights)))
        if len(drawn) < 1000 or (shape := pareto_k(np.abs(values[drawn] - np.median(values[drawn])))) < 0.75:
            return None
        return (
            f"{self.question.target_text} has so heavy a tail (Pareto k is {shape:.2f}) that draws cannot give its "
            "mean. Use .interval(), or ask for the probability of an event."
        )

    @property
    def mean(self) -> Any:
        """The target's expected value; for an event, its probability."""
        if self._why_no_mean:
            raise ConvergenceError(self._why_no_mean)
        return self._present(self._by_draw(self.estimate.mean).mean(axis=1))

    @property
    def std(self) -> Any:
        """The target's standard deviation."""
        if self.background.parameters:
            return self._present(self._over_draws.std(axis=1))
        return self._present(np.sqrt(self._distribution().variance))

    @property
    def mcse(self) -> Any:
        """The Monte Carlo standard error of `mean`: 0 when exact. It includes that of the posterior draws."""
        if self._draw_count == 1:
            return self._present(self.estimate.mcse)
        means, errors = self._by_draw(self.estimate.mean), self._by_draw(self.estimate.mcse)
        # The spread over draws already holds the error of each; the second term covers too few draws to show it.
        between = means.var(axis=1, ddof=1) / ess(self._by_chain())
        return self._present(np.sqrt(np.maximum(between, (errors**2).mean(axis=1) / self._draw_count)))

    def _by_chain(self) -> np.ndarray:
        by_draw = np.moveaxis(self._by_draw(self.estimate.mean), 1, 0)
        return by_draw.reshape(self.background.chains, -1, *by_draw.shape[1:])

    @property
    def draws(self) -> np.ndarray:
        """The answer under each posterior draw, with the draws along the first axis."""
        if not self.background.parameters:
            raise QueryError("This model has no posterior_samples. For draws of the target, use .to_arviz().")
        by_draw = np.moveaxis(self._over_draws, 1, 0)
        return by_draw[:, 0].copy() if self.question.index is None else by_draw[:, self._row_of]

    def interval(self, prob: float = 0.9) -> tuple[Any, Any]:
        """The central interval that holds `prob` of the distribution, as (lower, upper)."""
        check_prob(prob)
        levels = [(1 - prob) / 2, (1 + prob) / 2]
        if self.background.parameters:
            lower, upper = np.quantile(self._over_draws, levels, axis=1)
        else:
            lower, upper = quantiles(self._distribution().values, self.estimate.weights, levels)
        return self._present(lower), self._present(upper)

    @cached_property
    def _support(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The target's values, and where each outcome stands among them. None if it is continuous."""
        values = self._distribution().values
        values = values[:1] if values.strides[0] == 0 else values
        occurs = (
            (self.estimate.weights > 0).any(axis=0, keepdims=True) if len(values) == 1 else self.estimate.weights > 0
        )
        occurring = values[np.broadcast_to(occurs, values.shape)]
        distinct = np.unique(np.concatenate([occurring, self.background.domain]))
        whole = (distinct == distinct.round()).all()
        if not whole and len(distinct) > (_MOST_VALUES if self.is_exact else max(occurring.size // 20, 2)):
            return None
        if not whole:  # 0.1 + 0.2 and 0.3 are one value
            distinct = merge_same(distinct)
        return distinct, ((distinct[1:] + distinct[:-1]) / 2).searchsorted(values)

    @property
    def is_discrete(self) -> bool:
        """Whether `probs` exists."""
        return self.has_distribution and self._support is not None

    @property
    def probs(self) -> Any:
        """The probability of each value: a Series, or a DataFrame with a row for each row of evidence or element."""
        if self._support is None:
            raise QueryError(
                f"{self.question.target_text} is continuous. Use .interval(), or ask for an event such as 'Y > 0'."
            )
        distinct, places = self._support
        weights = np.broadcast_to(self.estimate.weights, self.estimate.values.shape)
        groups, elements = len(weights), math.prod(weights.shape[2:])
        lines = (np.arange(groups) // self._draw_count * elements)[:, None, None] + np.arange(elements)
        cells = lines * len(distinct) + places.reshape(len(places), -1, elements)
        size = groups // self._draw_count * elements * len(distinct)
        table = (
            np.bincount(cells.ravel(), weights.ravel(), minlength=size).reshape(-1, len(distinct)) / self._draw_count
        )
        if sorted(self.background.domain) == distinct.tolist():  # states stay in the order of their list
            table, distinct = table[:, distinct.searchsorted(self.background.domain)], np.array(self.background.domain)
        labels = pd.Index(
            [self.background.label(float(f"{value:.15g}")) for value in distinct], name=self.question.target_text
        )
        if self.question.index is not None and elements == 1:
            return pd.DataFrame(table[self._row_of], index=self.question.index, columns=labels)
        if self.question.index is not None:
            raise QueryError("A vector target has no table of probabilities by row. Ask for an event, and use .mean.")
        return (
            pd.Series(table[0], index=labels, name="probability")
            if weights.ndim == 2
            else pd.DataFrame(table, columns=labels)
        )

    @cached_property
    def diagnostics(self) -> dict[str, Any]:
        """What the method reports, such as `ess`, `pareto_k`, `r_hat` and `elbo`. With several rows, the worst."""
        per_group = self.estimate.per_group
        found: dict[str, Any] = {
            key: float(worst.reduce(per_group[key])) for key, worst in _WORST.items() if key in per_group
        }
        found = {
            key: int(value) if key == "num_samples" else value for key, value in found.items() if not math.isnan(value)
        }
        if "log_evidence" in per_group and not self.background.parameters:
            found["log_evidence"] = self._present(per_group["log_evidence"])
            found["evidence_probability"] = self._present(np.exp(per_group["log_evidence"].clip(max=700)))
        if self._draw_count > 1 and self.question.rows:
            found["posterior_draws"] = self._draw_count
            found["ess"] = float(ess(self._by_chain()).min())
            if self.background.chains > 1:
                found["r_hat"] = max(found.get("r_hat", 0.0), float(rhat(self._by_chain()).max()))
        return found | self.estimate.details

    def to_arviz(self) -> Any:
        """Draws of the target and of its factual counterpart, for `az.summary` and ArviZ's plots.

        With `posterior_samples` it holds those draws instead, beside the answer under each of them.
        """
        label, background = self.question.target_text, self.background
        if background.parameters:
            by_draw = {label: self.draws} | background.parameters
            return answer_to_arviz(by_draw, background.chains, self.question, background.quantities)
        estimate = self._distribution()
        if self.question.index is None and not estimate.joint:
            try:
                estimate = background.joint()
            except Error:  # the exact answer stands, even where no sampler can follow it
                estimate = self.estimate
        draws, chains = estimate.equally_weighted()
        arrays = {label: draws.pop("")} | {name: values for name, values in draws.items() if name != label}
        rows = 0 if self.question.index is None else self._row_of
        return answer_to_arviz(
            {name: np.moveaxis(values, 0, 1)[:, rows] for name, values in arrays.items()},
            chains,
            self.question,
            background.quantities,
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the target's distribution; with `posterior_samples`, the answer's; with many rows, each row's."""
        from ppl_cf.plots.answers import plot_answer

        return plot_answer(self, ax)

    def plot_against_factual(self, ax: Axes | None = None) -> Axes:
        """Draw the target beside what it is without the action, given the same evidence."""
        from ppl_cf.plots.answers import plot_against_factual

        return plot_against_factual(self, self.background.factual(), ax)

    def plot_diagnostics(self, kind: str | None = None, ax: Axes | None = None) -> Any:
        """Draw "trace", "rank", "weights" or "elbo". With no kind, draw all that apply and return their Axes."""
        from ppl_cf.plots.diagnostics import plot_diagnostics

        return plot_diagnostics(self, kind, ax)

    def _report(self) -> tuple[str, list[Block]]:
        blocks: list[Block] = []
        if self._why_no_mean:
            blocks.append(f"no mean: {self._why_no_mean}")
        elif isinstance(self.mean, float):
            word = "mean position" if self.background.gives_positions else "mean"
            blocks.append(
                f"{'probability' if is_event(self.question.target) else word} {with_error(self.mean, self.mcse)}"
            )
        else:
            columns = {"mean": self.mean} | ({"mcse": self.mcse} if np.any(self.mcse) else {})
            if self.has_distribution and not is_event(self.question.target):
                columns["std"] = self.std
            index = self.question.index if isinstance(self.mean, pd.Series) else None
            blocks.append(pd.DataFrame({name: np.ravel(column) for name, column in columns.items()}, index=index))
        if self.estimate.mean.ndim == 1 and self.question.index is None:
            blocks += self._spread()
        checks = [
            f"{key} {self.diagnostics[key]:{form}}"
            for key, form in (("ess", ",.0f"), ("r_hat", ".3f"), ("pareto_k", ".2f"))
            if math.isfinite(self.diagnostics.get(key, math.nan))
        ]
        exactness = f"exact for each of {self._draw_count:,} posterior draws" if self.background.parameters else "exact"
        blocks.append(f"method {self.method}: {', '.join([exactness] * self.is_exact + checks)}")
        blocks += [f"failed its diagnostics: {why}" for why in list(self.estimate.failures.values())[:1]]
        return self.question.asked, blocks + [f"assumes {assumption}" for assumption in self.assumptions]

    def _spread(self) -> list[Block]:
        if not self.has_distribution and not self.background.parameters:
            return ["only the mean is determined"]
        if self.background.parameters or not self.is_discrete or len(self.probs) > 12:
            lower, upper = self.interval()
            return [
                f"std {self.std:.3g}, 90% {'credible ' * bool(self.background.parameters)}interval [{lower:.4g}, "
                f"{upper:.4g}]"
            ]
        if is_event(self.question.target) or (len(self.probs) == 1 and not isinstance(self.probs.index[0], str)):
            return []
        digits, probs = 5 if self.is_exact else 3, self.probs
        shown = probs if len(probs) <= 3 else probs[probs > 0]
        return [", ".join(f"P({value!r}) = {chance:.{digits}g}" for value, chance in shown.to_dict().items())]


def with_error(value: float, error: float) -> str:
    """A number with only the digits that its standard error supports."""
    if error <= 1e-9 * abs(value):
        return f"{value:.5g}"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:.{decimals}f} +/- {error:.{decimals}f}"
