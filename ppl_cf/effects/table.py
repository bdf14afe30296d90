"""From what the user passes to checked arrays: covariates, arms and outcomes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data import cells
from ppl_cf.data.columns import labels, numbers
from ppl_cf.data.frames import as_frame, as_series, is_table
from ppl_cf.effects.arms import Arms, check_present
from ppl_cf.effects.covariates import Covariates, Numeric
from ppl_cf.errors import DataError, listing, suggestion


@dataclass
class Units:
    """Encoded rows. `x` is (columns, rows), and `y` is in the outcome's own units."""

    x: np.ndarray
    arm: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray) -> "Units":
        return Units(self.x[:, rows], self.arm[rows], self.y[rows])


@dataclass
class Schema:
    """What the training table looked like. The model sees (outcome - origin) / unit."""

    treatment: str
    outcome: str
    arms: Arms
    covariates: Covariates
    binary: bool
    origin: float
    unit: float

    def scaled(self, y: np.ndarray) -> np.ndarray:
        return (y - self.origin) / self.unit

    def read_covariates(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """Encoded covariates as (columns, rows), and the novelty of each row."""
        offered = self.covariates.offered
        if isinstance(data, Mapping) and not any(np.ndim(value) for value in data.values()):
            data = [data]
        elif isinstance(data, pd.Series) and len(offered) > 1:
            data = data.to_frame().T
        frame = _frame(data, offered)
        if frame.shape == (len(offered), 1) and _unnamed(list(frame.columns)):  # one row, as a flat array
            frame = _frame(frame.T)
        if _unnamed(list(frame.columns)) or (_unnamed(offered) and not set(offered) <= set(frame.columns)):
            if frame.shape[1] != len(offered):
                raise DataError(
                    f"Got {frame.shape[1]} columns, but the model was fitted on {len(offered)}: {listing(offered)}."
                )
            frame = frame.set_axis(offered, axis=1)
        return self.covariates.encode(frame)

    def read_units(self, data: Any, treatment: Any, outcome: Any) -> tuple[Units, np.ndarray, pd.Index]:
        """Rows with a treatment and an outcome, which default to the training columns; their novelty and index."""
        frame = _frame(data, [self.treatment, self.outcome])
        arm = self.arms.encode(*_column(frame, self.treatment if treatment is None else treatment, "treatment"))
        column, name = _column(frame, self.outcome if outcome is None else outcome, "outcome")
        y = _outcome(column, name)
        if self.binary and not np.isin(self.scaled(y), (0, 1)).all():
            raise DataError(
                f"The outcome {name!r} must be {self.origin:g} or {self.origin + self.unit:g}, as in training."
            )
        x, novelty = self.read_covariates(frame)
        return Units(x, arm, y), novelty, frame.index


def read_training(data: Any, treatment: Any, outcome: Any, covariates: Sequence[Any] | None) -> tuple[Schema, Units]:
    """Check and encode a training table."""
    frame = _frame(data, [name for name in (treatment, outcome) if isinstance(name, str)])
    if not len(frame):
        raise DataError("The table has no rows.")
    (t, treatment_name), (y_column, outcome_name) = (
        _column(frame, treatment, "treatment"),
        _column(frame, outcome, "outcome"),
    )
    if t.equals(y_column):
        raise DataError(f"The treatment {treatment_name!r} and the outcome {outcome_name!r} are the same column.")
    arms, y = Arms.of(t, treatment_name), _outcome(y_column, outcome_name)
    if np.ptp(y) == 0:
        raise DataError(f"The outcome {outcome_name!r} is {y[0]:g} in every row, so there is no effect to estimate.")

    roles = [name for name, column in ((treatment_name, t), (outcome_name, y_column)) if column.equals(frame.get(name))]
    names = [name for name in frame.columns if name not in roles]
    if covariates is not None:
        names = list(dict.fromkeys(map(str, [covariates] if isinstance(covariates, str) else covariates)))
        for name in names:
            if name in roles:
                raise DataError(f"{name!r} is the treatment or the outcome, so it cannot be in covariates= too.")
            _column(frame, name, "covariate")
    encoding = Covariates.of(frame[names], chosen=covariates is not None)
    units = Units(encoding.encode(frame)[0], arms.encode(t, treatment_name), y)
    _check_copies(frame, encoding, units)

    binary = bool(((y == y.min()) | (y == y.max())).all())
    scale = Numeric.of(outcome_name, y)
    origin, unit = (float(y.min()), float(np.ptp(y))) if binary else (scale.centre, scale.spread)
    return Schema(treatment_name, outcome_name, arms, encoding, binary, origin, unit), units


def _frame(data: Any, names: Iterable[str] = ()) -> pd.DataFrame:
    """A table by its column names, or an array or a list of rows by position."""
    if isinstance(data, float):
        raise DataError(f"Expected a table; got the number {data}. If that is an interval's level, pass prob={data}.")
    if not (is_table(data) or isinstance(data, Mapping | str | PathLike)):
        data = as_series(data)
        try:
            data = pd.DataFrame(data if isinstance(data, pd.Series | list) else np.asarray(data))
        except (ValueError, TypeError) as error:
            raise DataError(
                f"Expected a DataFrame or a two-dimensional array; got {type(data).__name__}: {error}"
            ) from None
    return as_frame(data, names)


def _unnamed(names: list[str]) -> bool:
    return bool(names) and names == [str(place) for place in range(len(names))]


def _column(frame: pd.DataFrame, given: Any, role: str) -> tuple[pd.Series, str]:
    """The column that `given` names or holds, and what to call it."""
    labelled = isinstance(given, pd.Series | pd.DataFrame)  # other libraries' rows have no labels
    given = as_frame(given) if is_table(given) else as_series(given)
    if np.ndim(given) == 0:
        if str(given) not in frame.columns:
            raise DataError(
                f"The table has no column {given!r} for the {role}. {suggestion(given, frame.columns)}"
                + ("" if role == "covariate" else f" Or pass the values as {role}=.")
            )
        return frame[str(given)], str(given)
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given.iloc[:, 0]
    name = str(given.name) if isinstance(given, pd.Series) and isinstance(given.name, str) and given.name else role
    values = (
        given.array
        if isinstance(given, pd.Series)
        else np.asarray(given, dtype=object if isinstance(given, list) else None)
    )
    if values.shape not in ((len(frame),), (len(frame), 1)):
        raise DataError(
            f"The {role} {name!r} needs one value for each of {len(frame):,} rows, but has shape {values.shape}."
        )
    if labelled and not given.index.equals(frame.index) and given.index.isin(frame.index).all():
        raise DataError(
            f"The {role} {name!r} has the table's row labels in another order. Use .loc[table.index] to match "
            "rows by label, or .to_numpy() to match them by position."
        )
    return pd.Series(values if values.ndim == 1 else values[:, 0], index=frame.index).infer_objects(), name


def _outcome(column: pd.Series, name: str) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(column):
        spellings = labels(column, name).spellings
        if len(spellings) == 2 and all(key[0].isalpha() for key in spellings) and not cells.truths(spellings):
            raise DataError(
                f"The outcome {name!r} holds the labels {listing(spellings.values())}, which do not say which is the "
                f"event. Pass it as true or false, as in table[{name!r}] == {next(iter(spellings.values()))!r}."
            )
    y = numbers(column, name)
    check_present(np.isnan(y), column, name)
    return y.copy()


def _check_copies(frame: pd.DataFrame, encoding: Covariates, units: Units) -> None:
    """Refuse a covariate that is the treatment or the outcome under another name."""
    examples = np.unique(units.arm, return_index=True)[1]
    for column, span in zip(encoding.columns, encoding.spans().values(), strict=True):
        x = units.x[span]
        if (x == x[:, examples][:, units.arm]).all():
            raise DataError(
                f"Column {column.name!r} only repeats the treatment, so the arms cannot be compared. Drop it."
            )
        if isinstance(column, Numeric) and np.array_equal(frame[column.name].to_numpy(), units.y):
            raise DataError(f"Column {column.name!r} is a copy of the outcome, which would hide any effect. Drop it.")
