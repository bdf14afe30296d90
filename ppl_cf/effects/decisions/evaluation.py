"""Whether to believe a model without knowing the truth: its predictions against the scores of held-out rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import stdtr

from ppl_cf.effects.scores import AverageScore, freedom, mean_score
from ppl_cf.effects.tables.arms import MIN_ROWS, Arms
from ppl_cf.effects.tables.pitfalls import MIN_CLUSTERS
from ppl_cf.effects.tables.table import TrainingRows
from ppl_cf.errors import DataError, QueryError, suggestion
from ppl_cf.results.report import Block, Report, rounded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIFTHS, QINI_STEPS = 5, 20
_LEAST_ROWS = 10 * FIFTHS
_TIED = 1e-9  # predictions closer than this, beside the spread of the scores, differ only by rounding


@dataclass(repr=False)
class Evaluation(Report):
    """What `EffectModel.evaluate` returns. An `AverageScore` has a `mean`, an `sd`, and the limits `lower` and `upper`.

    Attributes
    ----------
    ate : Estimate
        The doubly robust average effect. The model's own is `predicted_ate`.
    calibration : DataFrame
        For each fifth of the rows, from the lowest predicted effect up: the `predicted` and the `measured` effect,
        the limits of the latter, and the `rows`.
    heterogeneity_p : float
        The one-sided p-value against an effect that does not rise with the predicted one.
    qini : DataFrame
        The `gain` for each row of the table, with limits, from treating only a `share` of them, the best first.
    value : Estimate or None
        How far the assignment moves the mean outcome, less its cost, from that of treating no one. The model's own
        figure is `predicted_value`.
    """

    title: str
    outcome: str
    prob: float
    ate: AverageScore
    predicted_ate: float
    calibration: pd.DataFrame
    heterogeneity_p: float
    qini: pd.DataFrame
    value: AverageScore | None = None
    predicted_value: float | None = None

    def plot(self, kind: str = "qini", *, ax: "Axes | None" = None) -> "Axes":
        """Draw the "qini" curve, or the "calibration"."""
        from ppl_cf.plots import decisions  # matplotlib is slow to import

        if kind == "qini":
            return decisions.plot_qini(self.qini, self.outcome, self.prob, ax)
        if kind == "calibration":
            return decisions.plot_effect_calibration(self.calibration, self.outcome, self.prob, ax)
        raise QueryError(f"There is no plot {kind!r}. {suggestion(kind, ['qini', 'calibration'])}")

    def _report(self) -> tuple[str, list[Block]]:
        rows = {"average effect": (self.predicted_ate, self.ate.mean, self.ate.lower, self.ate.upper)}
        if self.value is not None and self.predicted_value is not None:
            rows["value of the assignment"] = self.predicted_value, self.value.mean, self.value.lower, self.value.upper
        totals = pd.DataFrame(rows.values(), list(rows), ["predicted", "measured", "lower", "upper"])
        return self.title, [
            f"Predicted by the model and measured on these rows, with {self.prob * 100:g}% confidence intervals:",
            totals.map(rounded),
            "",
            self.calibration.map(rounded),
            "",
            f"Test of whether the effect rises with the predicted one: p = {self.heterogeneity_p:.2g}",
        ]


def arms_to_check(arms: Arms, merits: np.ndarray, treated: object, control: object) -> tuple[np.ndarray, int, str]:
    """Each row's treated arm, the control, and words for them. Of several treatments, the default has most merit."""
    if treated is not None or len(arms) == 2:
        contrast = arms.contrast(treated, control)
        return np.full(merits.shape[1], contrast[0]), contrast[1], arms.describe(contrast)
    untreated = arms.control(control)
    others = np.delete(np.arange(len(arms)), untreated)
    return others[merits[others].argmax(0)], untreated, f"each row's best arm vs {arms.labels[untreated]}"


def check_held_out(units: TrainingRows, arms: Arms, needed: np.ndarray) -> None:
    """Refuse rows too few to measure the `needed` arms by."""
    if len(units.y) < _LEAST_ROWS:
        raise DataError(f"There are {len(units.y)} held-out rows, and a check needs {_LEAST_ROWS}. Hold out more.")
    for arm in np.unique(needed):
        own = units.arm == arm
        if own.sum() < MIN_ROWS or (units.cluster is not None and len(np.unique(units.cluster[own])) < MIN_CLUSTERS):
            raise DataError(
                f"Too few held-out rows received {arms.labels[arm]!r} to measure it: that takes {MIN_ROWS}, from "
                f"{MIN_CLUSTERS} clusters if there are any. Hold out more."
            )


def evaluate(
    predicted: np.ndarray, scores: np.ndarray, units: TrainingRows, sign: int, prob: float, title: str, outcome: str
) -> Evaluation:
    """From each row's predicted effect and its score. `sign` is -1 where a lower outcome is better."""
    ate, weight = mean_score(scores, units, prob), units.weights()
    below, up_to = _ranks(predicted, weight, _TIED * scores.std())
    rank = (below + up_to) / 2
    # The covariance of effect and rank is the area between the Qini curve and its chord (Yadlowsky and others, 2021).
    area = mean_score((rank - 0.5) * (scores - ate.mean), units, prob)
    return Evaluation(
        title=title,
        outcome=outcome,
        prob=prob,
        ate=ate,
        predicted_ate=float(np.average(predicted, weights=weight)),
        calibration=_calibration(predicted, scores, rank, units, prob),
        heterogeneity_p=float(stdtr(freedom(units), -area.mean / area.sd)) if below.any() and area.sd else 1.0,
        qini=_qini(sign * predicted, sign * scores, units, prob),
    )


def _ranks(values: np.ndarray, weight: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the share of the weight with a lower value, and with no higher one."""
    order, level = np.argsort(values), np.empty(len(values), dtype=int)
    level[order] = np.cumsum(np.diff(values[order], prepend=values.min()) > tolerance)
    edges = np.append(0, np.bincount(level, weight).cumsum()) / weight.sum()
    return edges[level], edges[level + 1]


def _calibration(
    predicted: np.ndarray, scores: np.ndarray, rank: np.ndarray, units: TrainingRows, prob: float
) -> pd.DataFrame:
    """Rows with one prediction stay together, so a few distinct predictions make fewer than five groups."""
    fifth, table = (rank * FIFTHS).astype(int), {}
    for one in np.unique(fifth):
        rows = np.flatnonzero(fifth == one)
        own = units.take(rows)
        mean, _, lower, upper = mean_score(scores[rows], own, prob)
        table[one + 1] = np.average(predicted[rows], weights=own.weights()), mean, lower, upper, len(rows)
    columns = ["predicted", "measured", "lower", "upper", "rows"]
    return pd.DataFrame(table.values(), pd.Index(table, name="fifth"), columns)


def _qini(predicted: np.ndarray, scores: np.ndarray, units: TrainingRows, prob: float) -> pd.DataFrame:
    above, down_to = _ranks(-predicted, units.weights(), _TIED * scores.std())
    shares, points = np.arange(QINI_STEPS + 1) / QINI_STEPS, [(0.0, 0.0, 0.0)]
    for share in shares[1:]:
        treated = np.clip((share - above) / (down_to - above + 1e-300), 0, 1)
        # The share is fixed, so one more good row only displaces a row at the margin.
        margin = predicted[treated > 0].min()
        mean, _, lower, upper = mean_score(treated * (scores - margin) + share * margin, units, prob)
        points.append((mean, lower, upper))
    return pd.DataFrame(points, pd.Index(shares, name="share"), ["gain", "lower", "upper"])
