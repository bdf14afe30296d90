"""The user's model with its arguments, run for one unit or for a batch of them."""

import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from pyro import get_param_store
from pyro.poutine import substitute
from torch.func import debug_unwrap

from ppl_cf.deadline import check_time
from ppl_cf.errors import Error, ModelError, TooLargeError

Tensors = dict[Any, torch.Tensor]
Arrays = dict[Any, np.ndarray]
OUT_OF_MEMORY = "The job does not fit in memory. Ask about fewer rows or elements at a time, or for fewer samples."


@dataclass(frozen=True)
class Program:
    """A Pyro model and the arguments to call it with."""

    model: Callable[..., Any]
    args: tuple = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    params: Arrays = field(default_factory=dict)  # used in place of the parameter store's

    def __call__(self) -> None:
        check_time()
        params = {name: torch.tensor(values) for name, values in self.params.items()}
        (substitute(self.model, data=params) if params else self.model)(*self.args, **self.kwargs)

    def with_stored_params(self, leave_out: Collection[str] = ()) -> "Program":
        """A copy that holds the present values of the parameter store, and so no longer needs it."""
        stored = {
            name: value.numpy(force=True).copy() for name, value in get_param_store().items() if name not in leave_out
        }
        return replace(self, params=stored | self.params)


class ModelFailure(ModelError):
    """The user's own code raised an exception."""


@contextmanager
def blame_model(when: str, remedy: str) -> Iterator[None]:
    """Report an exception from the user's model as a ModelError, with the original as its cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # the second is torch's
            raise TooLargeError(OUT_OF_MEMORY) from error
        cause = (str(error).strip().splitlines() or [""])[0][:300]
        raise ModelFailure(f"The model raised {type(error).__name__} {when}: {cause}. {remedy}") from error


def run_as_batch(unit: Callable[[Tensors], Tensors], inputs: Arrays, count: int, chunk: int) -> Arrays:
    """Run all units at once.

    Under `torch.vmap` the model sees the shapes of a single run, so `.sum()`, indexing and plates keep their
    meaning. Whatever cannot be batched, such as `if` or NumPy, raises instead of giving a wrong value.
    """
    batched = torch.vmap(lambda tensors, _: unit(tensors), randomness="different")
    parts = []
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # the model only gets copies
        for start in range(0, count, chunk):
            rows = {key: torch.from_numpy(array[start : start + chunk]) for key, array in inputs.items()}
            parts.append(batched(rows, torch.empty(min(chunk, count - start))))
    if len(parts) == 1:
        return {key: tensor.numpy() for key, tensor in parts[0].items()}
    return {key: torch.cat([part[key] for part in parts]).numpy() for key in parts[0]}


def for_every_unit(value: torch.Tensor) -> torch.Tensor:
    """A copy for each unit of the batch, since `y += u` cannot write every unit's `u` into a `y` that they share."""
    return torch.where(torch.rand(()) >= 0, value, value)


def of_every_unit(value: torch.Tensor) -> torch.Tensor:
    """The whole batch behind one unit's tensor. Only to look at: nothing computed from it may flow back."""
    return debug_unwrap(value)


def is_all_finite(values: torch.Tensor) -> bool:
    """Whether every unit's values are finite. A look at the whole batch, to skip work that would change nothing."""
    return math.isfinite(of_every_unit(values).detach().sum())


def is_always(condition: torch.Tensor) -> bool:
    """Whether a condition holds for every element of every unit."""
    return bool(of_every_unit(condition).all())


def only_where(keep: torch.Tensor, values: torch.Tensor, fill: float) -> torch.Tensor:
    """`torch.where`, skipped if it would keep every value of every unit."""
    return values if is_always(keep) else torch.where(keep, values, fill)


def run_one_by_one(unit: Callable[[Tensors], Tensors], inputs: Arrays, count: int) -> Arrays:
    """Run the units in turn. An output that a run lacks is NaN there."""
    outputs: dict[Hashable, np.ndarray] = {}
    tensors = {key: torch.tensor(array) for key, array in inputs.items()}
    with torch.no_grad():
        for row in range(count):
            for key, value in unit({key: tensor[row] for key, tensor in tensors.items()}).items():
                if key not in outputs:
                    outputs[key] = np.full((count, *value.shape), np.nan)
                outputs[key][row] = value.detach().numpy()
    return outputs
