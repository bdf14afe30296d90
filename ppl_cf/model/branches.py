"""Run a model that has Python branches in batches: one for each way that its `if`s go."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ppl_cf.model.program import Arrays, Tensors, of_every_unit, run_as_batch, run_one_by_one

_FEWEST_UNITS = 6  # fewer are quicker one by one
_INTO_PYTHON = {getattr(torch.Tensor, name) for name in ("__bool__", "__int__", "__index__", "__float__", "item")}


class _Fork(BaseException):
    """The units of a batch part ways. No `except Exception` in the model may catch it."""

    def __init__(self, ways: np.ndarray) -> None:
        self.ways = ways


class _OnePath(TorchFunctionMode):
    """Lets a value into Python where every unit of the batch has the same one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func not in _INTO_PYTHON or args[0].numel() != 1:
            return func(*args, **(kwargs or {}))
        values = of_every_unit(args[0]).flatten()
        ways = (
            values != 0 if func is torch.Tensor.__bool__ else values.long() if func is torch.Tensor.__int__ else values
        )
        if not (ways == ways[0]).all():
            raise _Fork(ways.numpy(force=True))
        return func(values[0])


def run_by_path(unit: Callable[[Tensors], Tensors], inputs: Arrays, count: int, chunk: int) -> Arrays:
    """Run all units, at a cost that follows the number of paths. An output that a path lacks is NaN there."""
    outputs: Arrays = {}
    for rows, found in paths(unit, inputs, count, chunk):
        if found is None:
            found = run_one_by_one(unit, {key: array[rows] for key, array in inputs.items()}, len(rows))
        for key, values in found.items():
            if key not in outputs:
                outputs[key] = np.full((count, *values.shape[1:]), np.nan)
            outputs[key][rows] = values
    return outputs


def paths(
    unit: Callable[[Tensors], Tensors], inputs: Arrays, count: int, chunk: int, fewest: int = _FEWEST_UNITS
) -> Iterator[tuple[np.ndarray, Arrays | None]]:
    """Sets of units that go one way, with their outputs; or with None if they have to run one by one."""

    def on_one_path(tensors: Tensors) -> Tensors:
        with _OnePath():
            return unit(tensors)

    waiting = np.split(np.arange(count), range(chunk, count, chunk))
    while waiting:
        rows, found = waiting.pop(), None
        try:
            if len(rows) >= fewest:
                found = run_as_batch(on_one_path, {key: array[rows] for key, array in inputs.items()}, len(rows), chunk)
        except _Fork as fork:
            _, way, sizes = np.unique(fork.ways, return_inverse=True, return_counts=True)
            waiting += [rows[way == at] for at in np.flatnonzero(sizes >= fewest)]
            rows = rows[sizes[way] < fewest]
        except MemoryError:
            raise
        except Exception:  # NumPy, say. If the fault is the model's own, a single run will meet it again.
            pass
        if len(rows):
            yield rows, found
