"""Tracing cannot follow floats, NumPy or pandas. So run the model on nudged copies of them, and see what responds."""

import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_cf.model.program import Tensors
from ppl_cf.model.structure import Structure

_MOST_RUNS = 256  # more inputs than a model names one by one
_DEEPEST = 6  # far enough for a column of a table of an object that a helper function names
_LIBRARIES = ("torch", "pyro", "numpy", "pandas", "builtins", "ppl_cf")


def bypasses_of_inputs(structure: Structure) -> list[tuple[str, str]]:
    """Pairs of an observed site, and a site that responds to the same input while every site's value is held."""
    program, order = structure.program, {name: at for at, name in enumerate(structure.sites)}
    seen = {
        site.observation.item() for site in structure.sites.values() if site.observation is not None and not site.shape
    }
    found, usual = [], None
    for args, kwargs, model in islice(_nudged((program.args, dict(program.kwargs), program.model), seen), _MOST_RUNS):
        usual = usual or structure.responses(structure.example_run)
        with suppress(Exception):  # the model may refuse the nudged value, in any way
            nudged = structure.responses(structure.example_run, replace(program, model=model, args=args, kwargs=kwargs))
            readers = _changed(usual.mechanisms, nudged.mechanisms)
            for name in _changed(usual.observations, nudged.observations):
                is_series = bool(structure.sites[name].shape)  # which may read its own past
                found += [(name, reader) for reader in readers if order[reader] + is_series > order[name]]
    return found


def _changed(before: Tensors, after: Tensors) -> list[str]:
    return [
        name for name in before if not torch.allclose(1.0 * before[name], 1.0 * after[name], atol=0, equal_nan=True)
    ]


def _nudged(value: Any, seen: set[float], depth: int = 0) -> Iterator[Any]:
    """Copies of a value, each with one number, sequence or column in it changed. `seen` holds the observed numbers."""
    inner = partial(_nudged, seen=seen, depth=depth + 1)
    if isinstance(value, float | np.floating):
        yield 1.01 * value if value else 1.0
    elif isinstance(value, int | np.integer):
        yield from [0 if value else 1] * (value in seen)  # any other is likelier a size or an index
    elif isinstance(value, pd.Series):
        yield pd.Series(_turned(value.to_numpy()), value.index)
    elif isinstance(value, pd.DataFrame):
        yield from (_with_column(value, at) for at in range(value.shape[1]))
    elif isinstance(value, np.ndarray) and value.ndim == 2:
        yield from (_with_column(pd.DataFrame(value), at).to_numpy() for at in range(value.shape[1]))
    elif isinstance(value, np.ndarray) and value.ndim:
        yield _turned(value)
    elif isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        yield _turned(np.array(value)).tolist()
    elif depth > _DEEPEST:
        return
    elif type(value) in (tuple, list) or hasattr(type(value), "_make"):
        rebuild = getattr(type(value), "_make", type(value))  # a named tuple has its own way
        yield from (rebuild((*value[:at], new, *value[at + 1 :])) for at, old in enumerate(value) for new in inner(old))
    elif type(value) is dict:
        yield from (value | {key: new} for key, old in value.items() for new in inner(old))
    elif isinstance(value, types.MethodType):
        yield from (types.MethodType(*pair) for pair in inner((value.__func__, value.__self__)))
    elif isinstance(value, partial):
        for function, args, keywords in inner((value.func, value.args, value.keywords)):
            yield partial(function, *args, **keywords)
    elif isinstance(value, types.FunctionType) and not str(value.__module__).startswith(_LIBRARIES):
        named = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        with suppress(ValueError):  # a cell that is still empty
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            yield from (_rebound(value, *scope) for scope in inner((named, cells, value.__defaults__)))
    elif (
        hasattr(value, "__dict__") and not type(value).__module__.startswith(_LIBRARIES) and not isinstance(value, type)
    ):
        for attributes in inner(vars(value)):
            with suppress(TypeError):  # it cannot be made without arguments
                blank = (
                    types.SimpleNamespace
                    if type(value) is types.SimpleNamespace
                    else partial(object.__new__, type(value))
                )
                vars(twin := blank()).update(attributes)
                yield twin


def _turned(values: np.ndarray) -> np.ndarray:
    """The values moved on by one place, which keeps codes valid and summaries the same; others if all agree."""
    if values.dtype.kind in "biuf" and (values == values[:1]).all():
        return (values == 0).astype(values.dtype)
    return np.roll(values, 1, axis=0)


def _with_column(table: pd.DataFrame, at: int) -> pd.DataFrame:
    table = table.copy()
    table.iloc[:, at] = _turned(table.iloc[:, at].to_numpy())
    return table


def _rebound(function: types.FunctionType, named: dict, cells: tuple, defaults: tuple | None) -> types.FunctionType:
    closure = tuple(map(types.CellType, cells))
    twin = types.FunctionType(function.__code__, function.__globals__ | named, None, defaults, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
