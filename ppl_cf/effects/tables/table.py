"""From what the user passes to checked arrays: covariates, arms and outcomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.effects.tables.arms import Arms
from ppl_cf.effects.tables.covariates import Covariates, Numeric
from ppl_cf.effects.tables.doses import Doses, read_treatment, refuse_doses
from ppl_cf.effects.tables.pitfalls import check_table
from ppl_cf.effects.tables.roles import SamplingDesign, as_table, find_column, read_outcome
from ppl_cf.errors import DataError, listing


@dataclass
class TrainingRows:
    """Encoded rows. `x` is (columns, rows), and `y` is in the outcome's own units.

    The rest is None unless it was given: survey weights, the number of each row's cluster, the known chance of
    each arm as (arms, rows), and the standardised dose.
    """

    x: np.ndarray
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None = None
    cluster: np.ndarray | None = None
    propensity: np.ndarray | None = None
    dose: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "TrainingRows":
        return replace(self, **{name: part[..., rows] for name, part in vars(self).items() if part is not None})

    def weights(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weight is None else self.weight


class Profiles(NamedTuple):
    """Rows to predict for: encoded covariates as (columns, rows), and each row's novelty and survey weight."""

    x: np.ndarray
    novelty: np.ndarray
    weight: np.ndarray


@dataclass
class Schema:
    """What the training table looked like. (outcome - origin) / unit has about unit spread, or is 0 or 1."""

    treatment: str
    outcome: str
    arms: Arms
    covariates: Covariates
    binary: bool
    origin: float
    unit: float
    rows: int = 0
    design: SamplingDesign = field(default_factory=SamplingDesign)

    def scaled(self, y: np.ndarray) -> np.ndarray:
        return (y - self.origin) / self.unit

    def read_covariates(self, data: Any) -> Profiles:
        """Rows have survey weights if the table has the column that held them in training."""
        offered = self.covariates.offered
        if isinstance(data, Mapping) and not any(np.ndim(value) for value in data.values()):
            data = [data]
        elif isinstance(data, pd.Series) and len(offered) > 1:
            data = data.to_frame().T
        frame = as_table(data, offered)
        if frame.shape == (len(offered), 1) and _unnamed(list(frame.columns)):  # one row, as a flat array
            frame = as_table(frame.T)
        if _unnamed(list(frame.columns)) or (_unnamed(offered) and not set(offered) <= set(frame.columns)):
            if frame.shape[1] != len(offered):
                raise DataError(
                    f"Got {frame.shape[1]} columns, but the model was fitted on {len(offered)}: {listing(offered)}."
                )
            frame = frame.set_axis(offered, axis=1)
        weight = self.design.within(frame).read_weights(frame)
        return Profiles(*self.covariates.encode(frame), np.ones(len(frame)) if weight is None else weight)

    def read_units(
        self, data: Any, treatment: Any, outcome: Any, design: SamplingDesign | None = None
    ) -> tuple[TrainingRows, np.ndarray, pd.Index]:
        """Rows with a treatment and an outcome, which default to the training columns; their novelty and index.

        The `design` defaults to those of the training table's design columns that this one has.
        """
        frame = as_table(data, [self.treatment, self.outcome])
        received = find_column(frame, self.treatment if treatment is None else treatment, "treatment")
        column, name = find_column(frame, self.outcome if outcome is None else outcome, "outcome")
        y = read_outcome(column, name)
        if self.binary and not np.isin(self.scaled(y), (0, 1)).all():
            raise DataError(
                f"The outcome {name!r} must be {self.origin:g} or {self.origin + self.unit:g}, as in training."
            )
        x, novelty, _ = self.read_covariates(frame)
        design = self.design.within(frame) if design is None else design
        return _units(frame, x, received, y, self.arms, design), novelty, frame.index


def read_training(
    data: Any, treatment: Any, outcome: Any, covariates: Sequence[Any] | None, design: SamplingDesign | None = None
) -> tuple[Schema, TrainingRows]:
    """Check and encode a training table."""
    design = design or SamplingDesign()
    frame = as_table(data, [name for name in (treatment, outcome, *design) if isinstance(name, str)])
    if not len(frame):
        raise DataError("The table has no rows.")
    (t, treatment_name), (y_column, outcome_name) = (
        find_column(frame, treatment, "treatment"),
        find_column(frame, outcome, "outcome"),
    )
    if t.equals(y_column):
        raise DataError(f"The treatment {treatment_name!r} and the outcome {outcome_name!r} are the same column.")
    arms, y = read_treatment(t, treatment_name), read_outcome(y_column, outcome_name)
    if np.ptp(y) == 0:
        raise DataError(f"The outcome {outcome_name!r} is {y[0]:g} in every row, so there is no effect to estimate.")

    roles = [name for name, column in ((treatment_name, t), (outcome_name, y_column)) if column.equals(frame.get(name))]
    named = design.named(frame)
    names = [name for name in frame.columns if name not in roles + named.columns()]
    if covariates is not None:
        names = list(dict.fromkeys(map(str, [covariates] if isinstance(covariates, str) else covariates)))
        for name in names:
            if name in roles:
                raise DataError(f"{name!r} is the treatment or the outcome, so it cannot be in covariates= too.")
            find_column(frame, name, "covariate")
    encoding = Covariates.of(frame[names], chosen=covariates is not None)
    units = _units(frame, encoding.encode(frame)[0], (t, treatment_name), y, arms, design)
    check_table(frame, encoding, units.x, units.arm, y, units.cluster, chosen=covariates is not None)

    binary = bool(((y == y.min()) | (y == y.max())).all())
    scale = Numeric.of(outcome_name, y)
    origin, unit = (float(y.min()), float(np.ptp(y))) if binary else (scale.centre, scale.spread)
    return Schema(treatment_name, outcome_name, arms, encoding, binary, origin, unit, len(y), named), units


def _units(
    frame: pd.DataFrame,
    x: np.ndarray,
    received: tuple[pd.Series, str],
    y: np.ndarray,
    arms: Arms,
    design: SamplingDesign,
) -> TrainingRows:
    if design.propensity is not None:
        refuse_doses(arms, "propensity=", "Leave it out: the model learns which rows get which doses.")
    arm, dose = arms.encode(*received), arms.standardised(*received) if isinstance(arms, Doses) else None
    weight, cluster, propensity = design.read(frame, arms, arm)
    return TrainingRows(x, arm, y, weight, cluster, propensity, dose)


def _unnamed(names: list[str]) -> bool:
    return bool(names) and names == [str(place) for place in range(len(names))]
