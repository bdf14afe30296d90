"""The numbers of an answer: moments, intervals and probabilities, by row and over posterior draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ppl_cf.errors import ConvergenceError, QueryError, UndeterminedError, check_prob
from ppl_cf.inference.convergence import ess, rhat
from ppl_cf.inference.estimate import Estimate, quantiles, spread_and_error
from ppl_cf.inference.methods import EXACT
from ppl_cf.language.equality import merge_same
from ppl_cf.language.question import Question
from ppl_cf.language.terms import is_event

Of: TypeAlias = Literal["unit", "mean"] | None
USUAL_PROB = 0.9
_MOST_VALUES = 1000
_WORST = {"ess": np.fmin, "num_samples": np.fmax, "r_hat": np.fmax, "pareto_k": np.fmax, "num_particles": np.fmax}


class Result(NamedTuple):
    """What the methods found, and why some of it may not be shown."""

    estimate: Estimate
    row_of: np.ndarray  # for each row of evidence, the number of its distinct row
    only_mean: str | None = None  # why the distribution is undetermined
    no_mean: str | None = None


@dataclass(frozen=True)
class Background:
    """What an answer needs to know of the model that gave it."""

    label: Callable[[float], Any]  # how to show a value of the target
    gives_positions: bool  # whether its values only number some named states
    quantities: Callable[[str, np.ndarray], np.ndarray]  # what the values of a site count as
    domain: Sequence[float]  # values to list even if they have no chance
    first_axis: slice  # where a vector's elements stand in the site that they were cut from
    parameters: dict[str, np.ndarray]  # the posterior draws
    chains: int


class AnswerSummary:
    """An estimate, in the shapes in which the question was asked."""

    def __init__(self, question: Question, result: Result, background: Background) -> None:
        self.question, self.estimate, self.background = question, result.estimate, background
        self.method, self._row_of = result.estimate.method, result.row_of
        self._refusal, self._why_no_mean = result.only_mean, result.no_mean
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
        self._check_mean()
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

    @property
    def has_mean(self) -> bool:
        """False if the tails are too heavy for draws to give one."""
        return self._why_no_mean is None

    def _check_mean(self) -> None:
        if self._why_no_mean:
            raise ConvergenceError(self._why_no_mean)

    @property
    def mean(self) -> Any:
        """The target's expected value; for an event, its probability."""
        self._check_mean()
        return self._present(self._by_draw(self.estimate.mean).mean(axis=1))

    @property
    def std(self) -> Any:
        """The target's standard deviation."""
        self._check_mean()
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

    def interval(self, prob: float = USUAL_PROB, of: Of = None) -> tuple[Any, Any]:
        """The central interval that holds `prob` of the distribution, as (lower, upper).

        Parameters
        ----------
        prob : float
            Its level.
        of : {"unit", "mean"}, optional
            "unit" is the range of the target for a unit that fits the evidence, with any doubt about the parameters.
            "mean" is the credible interval of the target's mean, over the posterior draws. The default is "mean" if
            there are such draws, and otherwise "unit".
        """
        check_prob(prob)
        levels = [(1 - prob) / 2, (1 + prob) / 2]
        if self._spread_of(of) == "mean":
            lower, upper = np.quantile(self._over_draws, levels, axis=1)
            return self._present(lower), self._present(upper)
        estimate = self._distribution()
        if prob > USUAL_PROB and not is_event(self.question.target) and estimate.variance.any():
            draws = self._draw_count * np.nanmin(estimate.per_group.get("ess", np.inf), initial=np.inf)
            if draws * (1 - prob) < 1:
                raise ConvergenceError(
                    f"Of {draws:,.0f} effective draws, none would lie outside a {100 * prob:.10g}% interval, so its "
                    "ends are unknown. Ask for a narrower one, or for a larger num_samples."
                )
        pooled = (len(estimate.mean) // self._draw_count, self._draw_count * estimate.values.shape[1])
        values, weights = (array.reshape(pooled + array.shape[2:]) for array in (estimate.values, estimate.weights))
        lower, upper = quantiles(values, weights / self._draw_count, levels)
        return self._present(lower), self._present(upper)

    def _spread_of(self, of: Of = None) -> Literal["unit", "mean"]:
        """What `interval(of=of)` describes."""
        if of not in (None, "unit", "mean"):
            raise QueryError(f"of must be 'unit' or 'mean'; got {of!r}.")
        if of == "mean" and not self.background.parameters:
            raise QueryError(
                "The mean has a credible interval only over draws of the parameters: give the SCM posterior_samples "
                "or a guide. Without them it is one number, whose Monte Carlo error is .mcse."
            )
        return of or ("mean" if self.background.parameters else "unit")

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
            key: int(value) if key.startswith("num_") else value
            for key, value in found.items()
            if not math.isnan(value)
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
