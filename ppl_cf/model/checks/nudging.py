"""Tracing cannot follow floats, NumPy or pandas. So run the model on nudged copies of them, and see what responds."""

import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_cf.model.program import Program, Tensors
from ppl_cf.model.structure import Structure

_MOST_COLUMNS = 64  # a wider table is nudged as a whole


def bypasses_of_inputs(structure: Structure) -> list[tuple[str, str]]:
    """Pairs of an observed site, and a site that responds to the same input while every site's value is held."""
    found, order, usual = [], {name: at for at, name in enumerate(structure.sites)}, None
    for program in _variants(structure.program):
        usual = usual or structure.responses(structure.example_run)
        with suppress(Exception):  # the model may refuse the nudged value, in any way
            nudged = structure.responses(structure.example_run, program)
            readers = _changed(usual.mechanisms, nudged.mechanisms)
            for name in _changed(usual.observations, nudged.observations):
                is_series = bool(structure.sites[name].shape)  # which may read its own past
                found += [(name, reader) for reader in readers if order[reader] + is_series > order[name]]
    return found


def _changed(before: Tensors, after: Tensors) -> list[str]:
    return [name for name in before if not torch.allclose(1.0 * before[name], 1.0 * after[name], equal_nan=True)]


def _variants(program: Program) -> Iterator[Program]:
    """Copies of the program, each with one argument, or one variable that its function names, nudged."""
    for args, kwargs in _nudged((program.args, dict(program.kwargs))):
        yield replace(program, args=args, kwargs=kwargs)
    if isinstance(model := program.model, types.FunctionType):
        named = {name: model.__globals__[name] for name in model.__code__.co_names if name in model.__globals__}
        cells = tuple(cell.cell_contents for cell in model.__closure__ or ())
        for scope in _nudged((named, cells, model.__defaults__)):
            yield replace(program, model=_rebound(model, *scope))


def _rebound(model: types.FunctionType, named: dict, cells: tuple, defaults: tuple | None) -> Callable[..., Any]:
    closure = tuple(map(types.CellType, cells))
    copy = types.FunctionType(model.__code__, model.__globals__ | named, None, defaults, closure)
    copy.__kwdefaults__ = model.__kwdefaults__
    return copy


def _nudged(value: Any) -> Iterator[Any]:
    """Copies of a value, each with one number, sequence or column changed."""
    if isinstance(value, float):
        yield 1.01 * value + 0.01
    elif isinstance(value, pd.Series):
        yield value.take(np.roll(np.arange(len(value)), 1)).set_axis(value.index)
    elif isinstance(value, pd.DataFrame | np.ndarray) and value.ndim == 2 and value.shape[1] <= _MOST_COLUMNS:
        for column in range(value.shape[1]):
            copy = value.copy()
            cells = getattr(copy, "iloc", copy)
            cells[:, column] = np.roll(cells[:, column], 1)
            yield copy
    elif isinstance(value, np.ndarray) and value.ndim:
        yield np.roll(value, 1, axis=0)  # a turn keeps codes valid, and summaries as they are
    elif isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        yield value[-1:] + value[:-1]
    elif type(value) is tuple and len(value) <= _MOST_COLUMNS:
        yield from ((*value[:at], new, *value[at + 1 :]) for at, old in enumerate(value) for new in _nudged(old))
    elif type(value) is dict and len(value) <= _MOST_COLUMNS:
        yield from (value | {key: new} for key, old in value.items() for new in _nudged(old))
