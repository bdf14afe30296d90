"""Find and read the columns that are not covariates: the outcome, weights, clusters and known propensities."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.data import cells
from ppl_cf.data.columns import labels, numbers
from ppl_cf.data.frames import as_frame, as_series, is_table
from ppl_cf.effects.tables.arms import Arms, check_present
from ppl_cf.errors import DataError, listing, suggestion

_SUM_TOLERANCE = 0.02  # chances are often written to two places
_MOST_SURPRISE = 6.0  # standard errors between an arm's rows and the number that its propensities expect


class SamplingDesign(NamedTuple):
    """How the rows were sampled and assigned: each is None, a column's name, or the values."""

    weights: Any = None
    cluster: Any = None
    propensity: Any = None

    def named(self, frame: pd.DataFrame) -> "SamplingDesign":
        """Only the parts that are columns of the table, by name, and a propensity that is one number."""

        def name(given: Any) -> Any:
            if isinstance(given, pd.Series):
                return given.name if given.equals(frame.get(given.name)) else None
            if isinstance(given, Mapping):
                return [[arm, column] for arm, column in given.items()] if all(map(name, given.values())) else None
            return given if isinstance(given, float) else str(given) if np.isscalar(given) else None

        return SamplingDesign(*map(name, self))

    def columns(self) -> list[str]:
        """The columns that a `named` design uses."""
        by_arm = dict(self.propensity).values() if isinstance(self.propensity, list) else [self.propensity]
        return [name for name in (self.weights, self.cluster, *by_arm) if isinstance(name, str)]

    def within(self, frame: pd.DataFrame) -> "SamplingDesign":
        """The parts of a `named` design whose columns this table has."""
        parts = [
            part if set(SamplingDesign(propensity=part).columns()) <= set(frame.columns) else None for part in self
        ]
        return SamplingDesign(*(dict(part) if isinstance(part, list) else part for part in parts))

    def read(self, frame: pd.DataFrame, arms: Arms, arm: np.ndarray) -> tuple[np.ndarray | None, ...]:
        return self.read_weights(frame), self._read_cluster(frame), self._read_propensity(frame, arms, arm)

    def read_weights(self, frame: pd.DataFrame) -> np.ndarray | None:
        if self.weights is None:
            return None
        column, name = find_column(frame, self.weights, "weights")
        weights = numbers(column, name)
        if not (weights > 0).all():
            raise DataError(
                f"The weights {name!r} must be above 0, but are not in rows "
                f"{listing(column.index[~(weights > 0)].tolist(), 3)}. Correct them, or drop those rows."
            )
        return weights.copy()

    def _read_cluster(self, frame: pd.DataFrame) -> np.ndarray | None:
        if self.cluster is None:
            return None
        column, name = find_column(frame, self.cluster, "cluster")
        codes = labels(column, name).codes
        if (codes < 0).any():
            raise DataError(
                f"The cluster {name!r} is missing in rows {listing(column.index[codes < 0].tolist(), 3)}. Fill it in; "
                "a row that belongs with no other needs a label of its own."
            )
        return codes.astype(int)

    def _read_propensity(self, frame: pd.DataFrame, arms: Arms, arm: np.ndarray) -> np.ndarray | None:
        """The chance of each arm, as (arms, rows)."""
        given = self.propensity
        if given is None:
            return None
        if isinstance(given, Mapping):
            by_arm = {arms.number(label): _chances(frame, values) for label, values in given.items()}
        elif len(arms) == 2:
            by_arm = {1: _chances(frame, given)}
        else:
            by_arm = {}
        if len(by_arm) < len(arms) - 1:
            raise DataError(
                f"With {len(arms)} arms, give the chance of each, as in propensity={{{arms.labels[0]!r}: 0.2, "
                f"{arms.labels[1]!r}: 'a column', ...}}."
            )
        chances = np.array([by_arm.get(one, 1 - sum(by_arm.values())) for one in range(len(arms))])
        if chances.min() <= 0 or np.abs(chances.sum(0) - 1).max() > _SUM_TOLERANCE:
            raise DataError("The arms' propensities must add up to 1 in every row. Correct them.")
        # Chances of the wrong arm, or of the arm that each row got, would otherwise pass.
        surplus = (arm == np.arange(len(arms))[:, None]) - chances
        lean = np.vstack([np.ones(len(arm)), chances[-1] - chances[-1].mean()])
        cluster = np.arange(len(arm)) if self.cluster is None else self._read_cluster(frame)
        totals = np.array([np.bincount(cluster, row) for row in (surplus[:, None] * lean).reshape(-1, len(arm))])  # type: ignore[arg-type]
        if (totals.sum(1) ** 2 > _MOST_SURPRISE**2 * (totals**2).sum(1) + 1e-9).any():
            raise DataError(
                f"The propensity does not match who was treated. It must be each row's chance of {arms.labels[1]!r}; "
                f"or name the arm, as in propensity={{{arms.labels[0]!r}: ...}}. Leave out a mere estimate."
            )
        return chances


def _chances(frame: pd.DataFrame, given: Any) -> np.ndarray:
    column, name = find_column(frame, np.full(len(frame), given) if isinstance(given, float) else given, "propensity")
    chances = numbers(column, name)
    outside = ~((chances > 0) & (chances < 1))
    if outside.any():
        raise DataError(
            f"The propensity {name!r} must lie between 0 and 1, but does not in rows "
            f"{listing(column.index[outside].tolist(), 3)}. Rows that could get only one arm tell nothing: drop them."
        )
    return chances


def as_table(data: Any, names: Iterable[str] = ()) -> pd.DataFrame:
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


def find_column(frame: pd.DataFrame, given: Any, role: str) -> tuple[pd.Series, str]:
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


def values_by_row(frame: pd.DataFrame, given: Any, role: str) -> tuple[pd.Series, str]:
    """As `find_column`, but a number is one value for all the rows."""
    is_number = np.ndim(given) == 0 and not isinstance(given, str)
    return find_column(frame, np.full(len(frame), given) if is_number else given, role)


def read_outcome(column: pd.Series, name: str) -> np.ndarray:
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
