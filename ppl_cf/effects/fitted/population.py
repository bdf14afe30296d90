"""How the covariates are distributed: a mixture of kinds of unit, within each of which they are independent."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import vq

from ppl_cf.effects.tables.covariates import Categorical, Covariates
from ppl_cf.effects.tables.table import TrainingRows

_MOST_KINDS, _ROUNDS = 48, 10
_LEAST_ROWS = 10  # in a kind, so that its means are no one's own values
_PSEUDO_ROWS = 0.01  # of the whole population in each kind, so that no value is impossible


@dataclass
class CovariateMixture:
    """Each kind's share, and by kind either a column's chance of each label, or its mean and standard deviation.

    A column of only 0 and 1 counts as labels, and dates are in days.
    """

    shares: np.ndarray
    chances: dict[str, np.ndarray]
    moments: dict[str, np.ndarray]

    @classmethod
    def of(cls, covariates: Covariates, units: TrainingRows) -> "CovariateMixture":
        member = _kinds(units.x.T.astype(float)) * (units.weights() / units.weights().mean())
        population = cls(member.sum(1) / member.sum(), {}, {})

        def by_kind(values: np.ndarray, present: np.ndarray) -> np.ndarray:
            weights = (member + _PSEUDO_ROWS / len(values))[:, present]
            return weights @ values[present] / weights.sum(1, keepdims=True)

        for column in covariates.columns:
            values = covariates.decode(column.name, units.x)
            if isinstance(column, Categorical):
                present = np.ones(len(values), dtype=bool)
                population.chances[column.name] = by_kind(values[:, None] == np.array(column.spellings), present)
                continue
            values = (values - np.datetime64(0, "s")) / np.timedelta64(1, "D") if column.dates else values
            present = ~np.isnan(values)
            if np.isin(values[present].round(3), (0, 1)).all():
                population.chances[column.name] = by_kind(values.round()[:, None] == np.arange(2), present)
            else:
                centred = values - column.centre
                mean, square = by_kind(np.column_stack([centred, centred**2]), present).T
                population.moments[column.name] = np.column_stack([column.centre + mean, np.sqrt(square - mean**2)])
        return population


def _kinds(points: np.ndarray) -> np.ndarray:
    """Which rows are of each kind, as (kinds, rows), by k-means. Kinds with too few rows are dissolved."""
    count = int(np.clip(len(points) // (3 * _LEAST_ROWS), 1, _MOST_KINDS))
    centres = points[np.random.default_rng(0).permutation(len(points))[:count]]
    for _ in range(_ROUNDS):
        member = vq(points, centres)[0] == np.arange(len(centres))[:, None]
        member = member[member.sum(1) >= min(_LEAST_ROWS, len(points))]
        centres = member @ points / member.sum(1, keepdims=True)
    member = vq(points, centres)[0] == np.arange(len(centres))[:, None]
    return member[member.sum(1) >= min(_LEAST_ROWS, len(points))]
