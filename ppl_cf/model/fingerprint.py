"""A digest of everything that a model can read, so that no cached answer outlives a change to it."""

import hashlib
import pickle
import sys
import sysconfig
import types
from functools import lru_cache
from typing import Any

import pyro
import torch

from ppl_cf.model.program import Program

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# Code that names one of these may read something that no digest covers.
_OUTSIDE_WORLD = frozenset(
    {
        "open",
        "load",
        "loadtxt",
        "genfromtxt",
        "read_text",
        "read_bytes",
        "read_csv",
        "environ",
        "getenv",
        "globals",
        "eval",
    }
    | {"default_rng", "RandomState", "Random", "SystemRandom", "urandom"}
)


def fingerprint(program: Program) -> bytes | None:
    """Digest the model's code, arguments, closures, globals and attributes, and Pyro's parameters.

    Returns None if some of that is out of sight: the model must then be read afresh for every query.
    """
    digest = hashlib.sha256()
    try:
        _Digester(types.SimpleNamespace(write=digest.update), protocol=5).dump(  # type: ignore[arg-type]
            (program.model, program.args, dict(program.kwargs), dict(pyro.get_param_store().named_parameters()))
        )
    except Exception:  # each kind of object that cannot be pickled says so in its own way
        return None
    return digest.digest()


class _Digester(pickle.Pickler):
    """Pickle walks plain data quickly. This teaches it to look inside code. The output is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            array = value.numpy(force=value.requires_grad)
            return list, ((array.shape, array.dtype.num, array.tobytes()),)
        if isinstance(value, types.FunctionType):
            return _holding(id(value.__code__), *_reachable(value))
        if isinstance(value, types.MethodType):
            return _holding(value.__func__, value.__self__)
        if isinstance(value, types.ModuleType | types.MemberDescriptorType | types.GetSetDescriptorType):
            return _holding(value.__name__)
        if isinstance(value, staticmethod | classmethod):
            return _holding(value.__func__)
        if isinstance(value, property):
            return _holding(value.fget)
        if isinstance(value, type) and value is not list:
            members = {} if _is_library(value.__module__) else vars(value)
            own = {
                name: member
                for name, member in members.items()
                if not name.startswith(("__", "_abc")) or isinstance(member, types.FunctionType)
            }
            return _holding(id(value), own, value.__bases__ if members else ())
        if isinstance(value, torch.distributions.Distribution):
            return _holding(type(value), vars(value))
        return NotImplemented


def _holding(*parts: Any) -> tuple:
    # As list items, which pickle writes after noting the object, so that cycles end.
    return list, (), None, iter(parts)


def _reachable(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [function.__defaults__, function.__kwdefaults__, vars(function), cells]
    if _is_library(function.__globals__.get("__name__", "")):
        return parts
    names = _names(function.__code__)
    if _OUTSIDE_WORLD.intersection(names):
        raise pickle.PicklingError
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in (*used, *cells, *map(sys.modules.get, names)) if isinstance(value, types.ModuleType)]
    for module in modules:  # grows as it goes, for `package.config.rate`
        if not _is_library(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            used += members
            modules += [member for member in members if isinstance(member, types.ModuleType) and member not in modules]
    return [*parts, used]


@lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return (*code.co_names, *inner)


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in (*sys.builtin_module_names, "torch", "pyro", "numpy") or file.startswith(
        _LIBRARY_FOLDERS
    )
