"""Actions that are functions of other sites, in the world where they act."""

import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppl_cf.errors import Error, QueryError
from ppl_cf.language.shapes import fit_shape
from ppl_cf.language.terms import Policy
from ppl_cf.language.vocabulary import Vocabulary

_REPEATS = 8  # calls with the same values, to notice a generator of the function's own


@dataclass(frozen=True)
class PolicyFunction:
    """The result of `cf.policy`."""

    function: Callable[..., Any]
    reads: tuple[str, ...]


def policy(function: Callable[..., Any], *sites: str) -> PolicyFunction:
    """An action that follows a rule. The rule reads `sites` in the world where it acts, after any earlier actions.

    Parameters
    ----------
    function : callable
        Takes a tensor for each of the sites, as one unit has them, and returns the value to set. It may use `if`.
    *sites : str
        Sites that come before the one it sets; or that site itself, for the value that it would have had.

    Examples
    --------
    >>> from ppl_cf.models.feeder import feeder
    >>> cf.SCM(feeder).query("B", do={"D": 1, "B": cf.policy(lambda d: d == 0, "D")}).mean
    0.0
    """
    if not callable(function) or not all(isinstance(site, str) for site in sites):
        raise QueryError("A policy takes a function and the sites that it reads: cf.policy(lambda x: x > 0, 'x').")
    return PolicyFunction(function, sites)


def bind(given: PolicyFunction, name: str, vocabulary: Vocabulary) -> Policy:
    """The term for a policy that sets a site. The vocabulary lists the sites in the model's order."""
    reads, order = tuple(map(vocabulary.name, given.reads)), list(vocabulary.names)
    for site in reads:
        if order.index(site) > order.index(name):
            raise QueryError(
                f"The policy for {name!r} reads {site!r}, which comes later in the model. Read only earlier sites, or "
                f"use the factual value in the target, as in Y({name}={site} > 0)."
            )
    return Policy(_Rule(given.function, name, reads, vocabulary), reads)


@dataclass(frozen=True, eq=False)
class _Rule:
    """The user's function for many units: from the values that it reads, units first, to those that it sets."""

    function: Callable[..., Any]
    name: str
    reads: tuple[str, ...]
    vocabulary: Vocabulary

    def __call__(self, *columns: torch.Tensor) -> np.ndarray:
        before, count = _random_states(), len(columns[0]) if columns else 1
        try:
            values = self._apply(columns)
            again = [self._apply([column[:1] for column in columns]) for _ in range(_REPEATS)]
        except Error:
            raise
        except Exception as error:
            raise QueryError(
                f"The policy for {self.name!r} raised {type(error).__name__}: {error}. It is given a tensor for each "
                "site that it names, and must return a value."
            ) from error
        if _random_states() != before or not all(np.array_equal(again[0], each, equal_nan=True) for each in again):
            raise QueryError(
                f"The policy for {self.name!r} is random. Add a site to the model for its noise, and let it read that."
            )
        return fit_shape(values, self.name, self.vocabulary.shapes[self.name], count)

    def _apply(self, columns: Sequence[torch.Tensor]) -> np.ndarray:
        if not any(site in self.vocabulary.states for site in self.reads):
            try:
                return self._numbers(torch.vmap(self.function)(*(column.clone() for column in columns)))
            except (RuntimeError, TypeError, ValueError):
                pass  # it uses `if`, NumPy or state names; a real fault will show again below
        if not columns:
            return self._numbers(self.function())[None]
        flat = np.column_stack([column.reshape(len(column), -1).numpy(force=True) for column in columns])
        _, firsts, place = np.unique(flat, axis=0, return_index=True, return_inverse=True)
        values = [self._numbers(self.function(*self._arguments(columns, unit))) for unit in firsts]
        return np.stack(np.broadcast_arrays(*values))[place]

    def _arguments(self, columns: Sequence[torch.Tensor], unit: int) -> list[torch.Tensor]:
        return [
            _State.of(site, column[unit], self.vocabulary) if site in self.vocabulary.states else column[unit].clone()
            for site, column in zip(self.reads, columns, strict=True)
        ]

    def _numbers(self, value: Any) -> np.ndarray:
        return self.vocabulary.numbers(self.name, value)


class _State(torch.Tensor):
    """The value of a site with named states: a number, which can also be compared with a name."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    site: str
    position: torch.Tensor
    vocabulary: Vocabulary

    @classmethod
    def of(cls, site: str, position: torch.Tensor, vocabulary: Vocabulary) -> "_State":
        number = torch.tensor(vocabulary.quantities(site, position.numpy(force=True)))
        state = (number.to(position.dtype) if (number == number.round()).all() else number).as_subclass(cls)
        state.site, state.position, state.vocabulary = site, position, vocabulary
        return state

    def __eq__(self, other: Any) -> torch.Tensor:  # type: ignore[override]
        if isinstance(other, str):
            return self.position == self.vocabulary.number(self.site, other)
        return super().__eq__(other)

    def __ne__(self, other: Any) -> torch.Tensor:  # type: ignore[override]
        return ~(self == other)


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
