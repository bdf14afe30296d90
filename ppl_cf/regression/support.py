"""The families that a column's values allow, each centred and scaled on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_cf.errors import DataError, suggestion
from ppl_cf.regression.families import Amount, Binary, Count, Family, Normal


class Support(NamedTuple):
    """`needs` says in words what `allows` tests."""

    needs: str
    allows: Callable[[np.ndarray], bool]
    family: Callable[[np.ndarray], Family]


def log_odds(events: np.ndarray) -> float:
    """With half an event added to each side, so that they are finite."""
    return float(np.log((events.sum() + 0.5) / (len(events) - events.sum() + 0.5)))


def normal(values: np.ndarray) -> Normal:
    return Normal(float(values.mean()), float(values.std()) or 1.0)


def _amount(values: np.ndarray) -> Amount:
    return Amount(float(values.mean()) or 1.0, log_odds(values == 0) if (values == 0).any() else None)


# The families whose first predictor sets the mean, narrowest first.
BY_MEAN = {
    "binary": Support("only 0 and 1", lambda y: bool(np.isin(y, (0, 1)).all()), lambda y: Binary(log_odds(y))),
    "count": Support(
        "whole numbers from 0 up",
        lambda y: bool(((y >= 0) & (y % 1 == 0)).all()),
        lambda y: Count(float(y.mean()) or 1.0),
    ),
    "positive": Support("no negative number", lambda y: bool((y >= 0).all()), _amount),
    "normal": Support("numbers", lambda y: True, normal),
}


def allowed_families(values: np.ndarray, name: str = "auto") -> dict[str, Family]:
    """By name, the families set by their mean that can give these values, narrowest first; or the one named."""
    if name == "auto":
        return {name: support.family(values) for name, support in BY_MEAN.items() if support.allows(values)}
    if not isinstance(name, str) or name not in BY_MEAN:
        raise DataError(f"There is no family {name!r}. {suggestion(name, ['auto', *BY_MEAN])}")
    if not BY_MEAN[name].allows(values):
        raise DataError(
            f"family={name!r} needs {BY_MEAN[name].needs}, but the values run from {values.min():g} to "
            f"{values.max():g}, in {len(np.unique(values)):,} steps. Use family='auto'."
        )
    return {name: BY_MEAN[name].family(values)}
