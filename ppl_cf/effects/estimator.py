"""What the treatment-effect estimators share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from ppl_cf.data.frames import as_frame, is_table
from ppl_cf.effects.tables.roles import SamplingDesign
from ppl_cf.effects.tables.table import Profiles, Schema, TrainingRows
from ppl_cf.errors import DataError, ModelError, QueryError
from ppl_cf.isolation import isolated, resolve_seed


class Estimator:
    """Holds the training table once fitted, and reads other tables like it."""

    _shown: tuple[str, ...]  # the settings in the repr
    schema_: Schema
    units_: TrainingRows | None  # a model that was saved without its rows has none

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        call = f"{type(self).__name__}({settings})"
        if not hasattr(self, "schema_"):
            return call
        return f"{call}: {self.schema_.treatment} on {self.schema_.outcome}, fitted to {self.schema_.rows:,} rows"

    def _schema(self) -> Schema:
        if not hasattr(self, "schema_"):
            raise ModelError(
                f"This {type(self).__name__} is not fitted. Call fit(table, treatment=..., outcome=...) first."
            )
        return self.schema_

    def _training_units(self) -> TrainingRows:
        self._schema()
        if self.units_ is None:
            raise DataError(
                "This model was saved without its training rows. Pass a table as X where the method takes one, or "
                "save the fitted model with with_rows=True."
            )
        return self.units_

    def _covariates(self, data: Any, nonempty: bool = False) -> Profiles:
        """The encoded rows of `data`; for None, the training rows."""
        if data is None:
            units = self._training_units()
            return Profiles(units.x, np.zeros(len(units.y)), units.weights())
        profiles = self._schema().read_covariates(data)
        if nonempty and not len(profiles.weight):
            raise DataError("The table has no rows to average over.")
        return profiles

    def _frame(self, data: Any, rows: int) -> pd.DataFrame:
        """The table in which to look up other columns of `data`. It has none if `data` is no table of named columns."""
        if is_table(data) or (isinstance(data, Mapping) and any(np.ndim(value) for value in data.values())):
            return as_frame(data)
        return pd.DataFrame(index=range(rows))

    def _units(
        self, data: Any, treatment: Any, outcome: Any, design: SamplingDesign | None = None
    ) -> tuple[TrainingRows, np.ndarray, pd.Index]:
        """Rows with their treatment and outcome, their novelty and their index; for None, the training rows."""
        schema = self._schema()
        if data is not None:
            return schema.read_units(data, treatment, outcome, design)
        if treatment is not None or outcome is not None:
            raise DataError("treatment= and outcome= describe the rows of X, so pass X too.")
        return self._training_units(), np.zeros(schema.rows), pd.RangeIndex(schema.rows)


def check_weight(name: str, value: float) -> None:
    """Refuse a penalty weight that is not a number from zero up."""
    if not (isinstance(value, int | float | np.number) and 0 <= value < np.inf):
        raise QueryError(f"{name} must be a finite number, zero or more; got {value!r}.")


def check_count(name: str, value: int, least: int) -> None:
    """Refuse a setting that is not a whole number from `least` up."""
    if not isinstance(value, int | np.integer) or value < least:
        raise QueryError(f"{name} must be a whole number, {least} or more; got {value!r}.")


@contextmanager
def fitting(seed: int | None) -> Iterator[np.random.Generator]:
    """Seeded, isolated and on one thread: the matrices are small, and three thread pools would fight over them."""
    seed = resolve_seed(seed)
    with isolated(seed, torch.float32), torch.enable_grad(), threadpool_limits(1, "blas"):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield np.random.default_rng(seed)
        finally:
            torch.set_num_threads(threads)
