"""How far a missing confounder could move the average effect.

The bounds are those of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis, "Long Story Short" (2022).
"""

from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from ppl_cf.effects.scores import Scores, mean_score
from ppl_cf.effects.tables.table import TrainingRows
from ppl_cf.errors import QueryError
from ppl_cf.results.report import Block, Report, rounded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEARLY_ALL = 1 - 1e-12
_MOST_DRAWN = 0.95  # of the treatment: towards 1, the bias has no limit


class Moments(NamedTuple):
    """By row, scores whose means are the effect, the outcome's residual variance, and the weights' mean square."""

    effect: np.ndarray
    residual: np.ndarray
    weights: np.ndarray
    units: TrainingRows

    @classmethod
    def of(cls, scores: Scores, contrast: np.ndarray, units: TrainingRows) -> "Moments":
        residual = scores.residuals[units.arm, np.arange(len(units.y))] * contrast[units.arm]
        expected_square, square = contrast**2 @ scores.inverse_propensities, (contrast @ scores.representers) ** 2
        # The debiased score falls short by the weights' own squared error, which would understate the bias.
        weights = max(2 * expected_square - square, expected_square, key=lambda each: each @ units.weights())
        return cls(contrast @ scores.values, residual**2, weights, units)

    def sizes(self) -> np.ndarray:
        return np.average([self.residual, self.weights], axis=1, weights=self.units.weights())

    def shares_of(self, without: "Moments") -> tuple[float, float]:
        """The shares of a confounder that would add as much as do the covariates that a refit went `without`."""
        residual, weights = self.sizes()
        less_residual, more_weights = np.maximum((without.sizes() - self.sizes()) * [1, -1], 0)
        return float(min(less_residual / residual, 1)), float(more_weights / (weights + more_weights))


@dataclass(repr=False)
class Sensitivity(Report):
    """What `EffectModel.sensitivity` returns.

    A confounder's strength is two shares. `outcome_share` is how much of the outcome's residual variance it
    explains. `treatment_share` is how much of the mean square of the inverse propensity weights it would supply.

    Attributes
    ----------
    ate : float
        The average effect, if no confounder is missing.
    robustness_value : float
        A confounder with both shares below this cannot bring the effect to zero.
    interval_robustness_value : float
        The same for the nearer limit of the interval.
    benchmarks : DataFrame
        For each named covariate, the shares of a confounder as strong as it, and the `bounds` under that.
    """

    title: str
    outcome: str
    prob: float
    ate: float
    _moments: Moments
    _shares: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def robustness_value(self) -> float:
        return self._reaching_zero(sampling_error=False)

    @property
    def interval_robustness_value(self) -> float:
        return self._reaching_zero(sampling_error=True)

    @property
    def benchmarks(self) -> pd.DataFrame:
        rows = [(*shares, *self.bounds(*shares)) for shares in self._shares.values()]
        return pd.DataFrame(rows, list(self._shares), ["outcome_share", "treatment_share", "lower", "upper"])

    def bounds(
        self, outcome_share: float, treatment_share: float, *, sampling_error: bool = True
    ) -> tuple[float, float]:
        """The least and the greatest average effect under any confounder of at most this strength.

        They are widened to a confidence interval, unless `sampling_error` is false.
        """
        shares = outcome_share, treatment_share
        if not all(isinstance(share, Real) and 0 <= share <= 1 for share in shares) or treatment_share == 1:
            raise QueryError(f"The shares must be from 0 to below 1, such as 0.03 for 3%; got {shares}.")
        moments, (residual, weights) = self._moments, self._moments.sizes()
        bias = self._bias(outcome_share, treatment_share)
        if not sampling_error:
            return float(self.ate - bias), float(self.ate + bias)
        # To first order, each row moves the bias by half of what it moves either factor of its square.
        bias_scores = bias * (moments.residual / (residual + 1e-300) + moments.weights / weights) / 2
        effect_scores = moments.effect + self.ate - np.average(moments.effect, weights=moments.units.weights())
        return (
            mean_score(effect_scores - bias_scores, moments.units, self.prob).lower,
            mean_score(effect_scores + bias_scores, moments.units, self.prob).upper,
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the contours of the bound nearer to zero, with the benchmarks."""
        from ppl_cf.plots.decisions import plot_sensitivity  # matplotlib is slow to import

        reach = 1.25 * np.max([[max(2 * self.robustness_value, 0.01)] * 2, *self._shares.values()], axis=0)
        shares = np.minimum(reach, (1, _MOST_DRAWN))[:, None] * np.linspace(0, 1, 80) ** 2
        bound = self.ate - np.copysign(self._bias(shares[0, :, None], shares[1]), self.ate)
        return plot_sensitivity(shares, bound, self.robustness_value, self._shares, self.outcome, ax)

    def _bias(self, outcome_share: float | np.ndarray, treatment_share: float | np.ndarray) -> np.ndarray:
        return np.sqrt(self._moments.sizes().prod() * outcome_share * treatment_share / (1 - treatment_share))

    def _reaching_zero(self, sampling_error: bool) -> float:
        def clearance(share: float) -> float:
            lower, upper = self.bounds(share, share, sampling_error=sampling_error)
            return max(lower, -upper)

        if clearance(0) <= 0 or clearance(_NEARLY_ALL) > 0:
            return float(clearance(0) > 0)
        return float(brentq(clearance, 0, _NEARLY_ALL))

    def _report(self) -> tuple[str, list[Block]]:
        level = f"{self.prob * 100:g}% interval"
        blocks: list[Block] = [
            f"If no confounder is missing, the average effect is {rounded(self.ate):g}.",
            f"To bring it to 0, one would have to explain {self.robustness_value:.1%} of what is left of both the "
            "outcome and the treatment.",
            f"To bring 0 into the {level}, {self.interval_robustness_value:.1%} would do.",
        ]
        if self._shares:
            blocks += ["", f"The {level} under a confounder as strong as:", self.benchmarks.map(rounded)]
        return self.title, blocks
