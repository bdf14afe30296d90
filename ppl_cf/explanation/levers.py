"""What a person may change, and at what price."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ppl_cf.errors import QueryError, listing
from ppl_cf.explanation.setting import count_states, usual_values
from ppl_cf.inference.task import Request
from ppl_cf.model.program import Arrays
from ppl_cf.session import Session

_DIGITS = 4  # of a change: few enough to be typed, and enough for its cost to a tenth of a percent
_QUANTILES = (np.arange(64) + 0.5) / 64  # they stand for a value that was not observed


@dataclass(frozen=True, eq=False)
class Lever:
    """A site that may be set to any of its `options` or, if it has none, to any value from `low` to `high`."""

    name: str
    price: float
    present: np.ndarray  # its value now, or equally likely values
    options: np.ndarray | None = None
    amounts: np.ndarray | None = None  # what the values 0, 1, 2 and so on count as; NaN for mere labels
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    @cached_property
    def origin(self) -> float:
        return float(np.median(self.present))

    def cost(self, values: np.ndarray) -> np.ndarray:
        """NaN leaves the site to its mechanism, which is free."""
        new, old = np.nan_to_num(values)[:, None], self.present
        if self.amounts is None:
            sizes = np.abs(new - old)
        else:
            sizes = np.abs(self.amounts[new.astype(int)] - self.amounts[old.astype(int)])
            sizes = np.where(np.isnan(sizes), new != old, sizes)
        return np.where(np.isnan(values), 0.0, self.price * sizes.mean(axis=1))

    def allowed(self, values: np.ndarray) -> np.ndarray:
        """The nearest values in its range that have few digits."""
        change = np.abs(values - self.origin)
        places = np.zeros(len(values)) if self.is_whole else _DIGITS - 1 - np.floor(np.log10(change + 1e-100))
        scale = 10 ** np.abs(places)
        rounded = np.where(places < 0, np.round(values / scale) * scale, np.round(values * scale) / scale)
        return np.where((change > 0) | self.is_whole, rounded, values).clip(self.low, self.high)


def by_name(session: Session, argument: str, values: Any, example: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise QueryError(f"{argument} must be a dict by name, such as {example}; got {values!r}.")
    return {session.vocabulary.name(key): value for key, value in values.items()}


def check_settable(session: Session, names: Collection[str]) -> None:
    structure = session.structure
    if not names:
        raise QueryError("actions is empty. Say what may be changed, as in {'savings': (0, 5e4)}.")
    if wrong := [name for name in names if structure.sites[name].shape or name in structure.draws]:
        raise QueryError(f"{listing(wrong)} is a vector or a fitted parameter. An action sets single values.")


def read_levers(
    session: Session, actions: Mapping[str, Any], prices: Mapping[str, Any], factual: Arrays, request: Request
) -> list[Lever]:
    """`factual` holds equally likely draws of each site, given the evidence."""
    for name, price in prices.items():
        if name not in actions:
            raise QueryError(f"cost has a price for {name!r}, which is not among the actions {listing(actions)}.")
        if not (isinstance(price, numbers.Real) and 0 <= float(price) < math.inf):
            raise QueryError(f"cost[{name!r}] must be a price per unit, from 0 up; got {price!r}.")
    unpriced = [name for name in actions if name not in prices and not _is_label(session, name, actions[name])]
    usual = usual_values(session, unpriced, request) if unpriced else {}
    prices = {name: _usual_price(session, name, usual[name], actions[name]) for name in unpriced} | dict(prices)
    return [
        _lever(session, name, choice, float(prices.get(name, 1)), factual[name]) for name, choice in actions.items()
    ]


def _is_range(choice: Any) -> bool:
    return isinstance(choice, tuple) and len(choice) == 2 and all(isinstance(end, numbers.Real) for end in choice)


def _is_label(session: Session, name: str, choice: Any) -> bool:
    """Whether a site's values are kinds. Those that are given as a range, or that spell numbers, are amounts."""
    spelt = session.vocabulary.spelt.get(name)
    spells_numbers = spelt is not None and spelt.are_quantities and len(spelt) > 2
    if name in session.states and not spells_numbers:
        return True
    return bool(count_states(session, name)) and not (spells_numbers or _is_range(choice))


def _usual_price(session: Session, name: str, draws: np.ndarray, choice: Any) -> float:
    draws = session.vocabulary.quantities(name, draws[np.isfinite(draws)])
    if not _is_range(choice) and np.isin(draws, (0, 1)).all():  # no or yes
        return 1.0
    if not draws.size or draws.min() == draws.max():
        raise QueryError(f"{name!r} does not vary, so it has no standard deviation. Give its price in cost=.")
    return 1 / draws.std()


def _lever(session: Session, name: str, choice: Any, price: float, draws: np.ndarray) -> Lever:
    site, vocabulary = session.structure.sites[name], session.vocabulary
    if np.isnan(draws).any():
        raise QueryError(f"The site {name!r} is not always reached, so a change to it has no cost. Leave it out.")
    present = draws[:1] if draws.min() == draws.max() else np.quantile(draws, _QUANTILES, method="nearest")
    values = np.arange(float(count_states(session, name)))
    quantities = vocabulary.quantities(name, values)
    amounts = (
        None if not len(values) else np.full(len(values), np.nan) if _is_label(session, name, choice) else quantities
    )

    if _is_range(choice) and not len(values):
        is_whole = site.discrete or not site.example.is_floating_point()
        low, high = (np.ceil(choice[0]), np.floor(choice[1])) if is_whole else choice
        if -math.inf < low <= high < math.inf:
            return Lever(name, price, present, low=float(low), high=float(high), is_whole=is_whole)
        options = np.zeros(0)
    elif _is_range(choice):
        options = values[(choice[0] <= quantities) & (quantities <= choice[1])]
    else:
        is_list = isinstance(choice, Iterable) and not isinstance(choice, str)
        options = np.unique(vocabulary.numbers(name, list(choice) if is_list else [choice]))
    if not len(options) or np.isnan(options).any() or (len(values) and not np.isin(options, values).all()):
        raise QueryError(
            f"actions[{name!r}] must be a finite range (lowest, highest), or a list of values that it can take; "
            f"got {choice!r}."
        )
    return Lever(name, price, present, options, amounts)
