"""A fitted dose beside its training rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.effects.diagnostics.training import Training
from ppl_cf.effects.doses.posterior import DosePosterior
from ppl_cf.effects.tables.doses import Doses
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.errors import QueryError

_CURVE_ROWS, _CURVE_DOSES, _SINGLE_CURVES, _RUG = 1000, 41, 20, 300


class DoseTraining(Training):
    """Two doses stand in for the arms, so that all that describes a contrast can describe theirs."""

    posterior: DosePosterior

    @classmethod
    def at(cls, schema: Schema, units: TrainingRows, posterior: Any, treated: Any, control: Any) -> "DoseTraining":
        """By default, at the quartiles of the dose."""
        doses = schema.arms
        assert isinstance(doses, Doses)
        if treated is None and control is None:
            control, treated = doses.labels
        if np.ndim(treated) or np.ndim(control):
            raise QueryError("treated= and control= each take one dose here. For doses by row, use effect or ate.")
        pair, _ = doses.read_pair(pd.DataFrame(index=range(len(units.y))), treated, control)
        schema = replace(schema, arms=replace(doses, labels=[control, treated]))
        return cls(schema, replace(units, x=np.vstack([units.x, *pair[::-1]])), posterior)

    def averages(self) -> np.ndarray:
        """Over all rows only, as no group of them received either dose."""
        units, posterior = self.units, self.posterior
        return posterior.averages(units.x, np.zeros(len(units.y)), posterior.each_arm, units.weights()[None])

    def overlap(self) -> dict[str, np.ndarray]:
        x = self.units.x
        emptiness = np.array([self.posterior.overlap.emptiness_at(x, dose) for dose in x[-2:]])
        return {"unsupported": (emptiness > np.exp(-1)).mean(1)}

    def ranks(self) -> np.ndarray:
        return Training(self.schema, _as_received(self.units), self.posterior).ranks()

    def predictive(self, units: TrainingRows) -> tuple[np.ndarray, np.ndarray]:
        return super().predictive(_as_received(units))

    def curves(self, prob: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A grid of doses, the mean curve with its limits, some rows' own curves, and some doses received."""
        doses, units, posterior = self.schema.arms, self.sample(_CURVE_ROWS), self.posterior
        assert isinstance(doses, Doses) and units.dose is not None
        grid, x, familiar = np.linspace(doses.lowest, doses.highest, _CURVE_DOSES), units.x, np.zeros(len(units.y))
        mixture, some, limits, single = posterior.each_arm[1], slice(_SINGLE_CURVES), [], []
        for dose in doses.standardised(pd.Series(grid), doses.scale.name):
            x[-1] = dose
            draws = posterior.averages(x, familiar, mixture[None], units.weights()[None])[0, 0]
            limits.append(draws)
            single.append(posterior.means(x[:, some], familiar[some], mixture[None])[0])
        # These rows' level differs by chance from that of all rows.
        x[-1] = self.units.x[-1, 0]
        everyone = posterior.means(self.units.x, np.zeros(len(self.units.y)), mixture[None], quick=True)[0]
        sampled = posterior.means(x, familiar, mixture[None], quick=True)[0]
        shift = np.average(everyone, weights=self.units.weights()) - np.average(sampled, weights=units.weights())
        received = np.quantile(doses.scale.decode(units.dose[None]), np.linspace(0, 1, _RUG), method="nearest")
        return grid, posterior.interval(np.array(limits) + shift, mixture, prob), np.array(single), received


def _as_received(units: TrainingRows) -> TrainingRows:
    assert units.dose is not None
    return replace(units, x=np.vstack([units.x[:-2], units.dose, units.dose]))
