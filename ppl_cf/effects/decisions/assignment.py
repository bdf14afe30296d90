"""The best arm for each row, under a cost and a budget."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data.columns import numbers
from ppl_cf.effects.tables.arms import Arms
from ppl_cf.effects.tables.roles import values_by_row
from ppl_cf.errors import DataError, QueryError

_ROUNDING = 1e-9  # so that 0.3 of 10 rows is 3


def read_costs(cost: Any, frame: pd.DataFrame, arms: Arms, control: int) -> np.ndarray:
    """As (arms, rows). One cost holds for every arm but the control; a dict gives each arm its own."""
    treatments = [arm for arm in range(len(arms)) if arm != control]
    if isinstance(cost, Mapping):
        by_arm = {arms.number(label): given for label, given in cost.items()}
    else:
        by_arm = dict.fromkeys(treatments, cost)
    for arm in treatments:
        if arm not in by_arm:
            raise QueryError(f"cost= lacks the arm {arms.labels[arm]!r}. Give every treatment a cost, even if it is 0.")
    costs = np.zeros((len(arms), len(frame)))
    for one, given in by_arm.items():
        costs[one] = numbers(*values_by_row(frame, given, "cost"))
    if np.isnan(costs).any():
        raise DataError("The cost is missing in some rows. Fill it in.")
    return costs


def best_arms(gains: np.ndarray, control: int, weight: np.ndarray, budget: float | None) -> np.ndarray:
    """From each arm's gain over the control, as (arms, rows). The budget goes to the rows that gain most."""
    if budget is not None and not (isinstance(budget, Real) and 0 <= budget <= 1):
        raise QueryError(
            f"budget is the share of rows that may be treated, from 0 to 1; got {budget!r}. For a number of rows, "
            "divide it by the length of the table."
        )
    best, gain = gains.argmax(0), gains.max(0)
    treated = gain > 0
    if budget is not None:
        # Ties are broken by lot, as the table may be sorted by anything.
        order = np.lexsort((np.random.default_rng(0).permutation(len(gain)), -gain))
        treated[order] &= weight[order].cumsum() <= (budget + _ROUNDING) * weight.sum()
    return np.where(treated, best, control)
