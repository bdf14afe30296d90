"""A numeric treatment with many values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data.columns import numbers, numbers_if_any
from ppl_cf.effects.tables.arms import Arms, check_present
from ppl_cf.effects.tables.covariates import Numeric, on_grid
from ppl_cf.effects.tables.roles import values_by_row
from ppl_cf.errors import QueryError

MAX_NUMBERED_ARMS = 12  # more numbers than this are amounts, not names


@dataclass
class Doses(Arms):
    """Every row is in one arm. The `labels` are a low and a high dose, which are compared where none are named."""

    scale: Numeric
    lowest: float
    highest: float

    def encode(self, column: pd.Series, name: str) -> np.ndarray:
        return np.zeros(len(column), dtype=int)

    def standardised(self, column: pd.Series, name: str) -> np.ndarray:
        """As a covariate would be, but going on beyond the doses that were seen."""
        doses = numbers(column, name)
        check_present(np.isnan(doses), column, name)
        inside = doses.clip(self.lowest, self.highest)
        return on_grid(self.scale.standardised(inside) + (doses - inside) / self.scale.spread)

    def read_pair(self, frame: pd.DataFrame, treated: Any, control: Any) -> tuple[list[np.ndarray], str]:
        """Two doses for each row, and what to call them."""
        if treated is None or control is None:
            raise QueryError(
                f"The treatment {self.scale.name!r} is a dose: say which two to compare, as in "
                f"treated={self.labels[1]!r}, control={self.labels[0]!r}."
            )
        text = " vs ".join(str(dose) if np.ndim(dose) == 0 else "given doses" for dose in (treated, control))
        return [self.standardised(*values_by_row(frame, dose, "dose")) for dose in (treated, control)], text


def read_treatment(column: pd.Series, name: str) -> Arms:
    """Its doses, if it holds many numbers and is no Categorical; or else its arms."""
    doses = numbers_if_any(column, name) if column.nunique() > MAX_NUMBERED_ARMS else None
    if doses is None or len(np.unique(doses)) <= MAX_NUMBERED_ARMS:
        return Arms.of(column, name)
    check_present(np.isnan(doses), column, name)
    low, high = np.quantile(doses, [0.25, 0.75])
    if low == high:  # most rows have one dose, such as none at all
        low, high = sorted([low, np.median(doses[doses != low])])
    digits = 1 - int(np.floor(np.log10(high - low or doses.std())))
    usual = [round(float(dose), digits) for dose in (low, high)]
    return Doses(usual, True, Numeric.of(name, doses), float(doses.min()), float(doses.max()))


def refuse_doses(arms: Arms, what: str, remedy: str = "") -> None:
    if isinstance(arms, Doses):
        raise QueryError(
            f"{what} needs a treatment with arms, and {arms.scale.name!r} is a dose. "
            f"{remedy or 'Cut it into named ranges, as with pandas.cut, and fit to those.'}"
        )
