"""A digest of everything that a model can read, so that no cached answer outlives a change to it."""

import dis
import hashlib
import marshal
import pickle
import sys
import types
from functools import lru_cache
from typing import Any, NamedTuple

import pyro
import torch

from ppl_cf.model.program import Program

# What these packages return depends on their arguments alone, apart from the names below. Any other code is looked
# into like the model's own, and what cannot be looked into, such as `os` or a compiled extension, is out of sight.
_PURE = frozenset(
    {"torch", "pyro", "numpy", "scipy", "pandas", "pyarrow", "opt_einsum", "ppl_cf", "dateutil", "zoneinfo"}
    | {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "contextlib", "dataclasses"}
    | {"typing", "types", "abc", "enum", "copy", "copyreg", "numbers", "fractions", "decimal", "statistics", "bisect"}
    | {"heapq", "re", "string", "datetime", "warnings", "weakref", "collections_abc", "codecs", "array"}
)
_OUTSIDE_WORLD = frozenset(
    {"open", "input", "load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "loadmat", "now", "today"}
    | {"globals", "eval", "exec", "__import__", "get_default_dtype", "default_rng", "RandomState"}
)
_BY_COMPUTED_NAME = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
_MOST_FUNCTIONS = 2000  # past this the digest is lost in some library, and would cost more than a new reading


class _OutOfSight(Exception):
    pass


def fingerprint(program: Program) -> bytes | None:
    """Digest the model's code, arguments, closures, globals and attributes, and Pyro's parameters.

    Returns None if some of that is out of sight: the model must then be read afresh for every query.
    """
    digest = hashlib.sha256()
    digester = _Digester(types.SimpleNamespace(write=digest.update))
    parameters = dict(pyro.get_param_store().named_parameters())
    try:
        digester.dump((program.model, program.args, dict(program.kwargs), parameters))
        while members := digester.new_members():
            digester.dump(members)
    except Exception:  # each kind of object that cannot be pickled says so in its own way
        return None
    return digest.digest()


class _Digester(pickle.Pickler):
    """Pickle walks plain data quickly. This teaches it to look inside code. The output is never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.names: set[str] = set()  # that the code so far uses
        self.modules: dict[types.ModuleType, set[str]] = {}  # with the members that have been digested
        self.functions = 0

    def new_members(self) -> list[tuple[str, Any]]:
        """A module can be handed from one function to another, so any of the code may name any of its members."""
        members = []
        for module, digested in self.modules.items():
            names = vars(module).keys() & (self.names | {"__getattr__"})
            if self.names & _BY_COMPUTED_NAME:
                names |= {name for name in vars(module) if not name.startswith("__")}
            members += [(name, vars(module)[name]) for name in sorted(names - digested)]
            digested |= names
        return members

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            array = value.numpy(force=value.requires_grad)
            return list, ((array.shape, array.dtype.num, array.tobytes()),)
        if isinstance(value, types.FunctionType):
            return _holding(*self._reachable(value))
        if isinstance(value, types.MethodType):
            return _holding(value.__func__, value.__self__)
        if isinstance(value, types.ModuleType):
            if not _is_pure(value.__name__):
                _check_is_python(value.__name__)
                self.modules.setdefault(value, set())
            return _holding(value.__name__)
        if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            return _holding(value.__name__)
        if isinstance(value, types.BuiltinFunctionType):
            _check_name(value.__name__)
            if value.__module__ and not _is_pure(value.__module__):
                raise _OutOfSight
        if isinstance(value, staticmethod | classmethod):
            return _holding(value.__func__)
        if isinstance(value, property):
            return _holding(value.fget)
        if isinstance(value, type) and value is not list:
            return _holding(id(value), *_own_members(value))
        if isinstance(value, torch.distributions.Distribution):
            return _holding(type(value), vars(value))
        if _hides_its_state(type(value)) and not _is_pure(getattr(value, "__module__", None) or ""):
            raise _OutOfSight
        return NotImplemented

    def _reachable(self, function: types.FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = [function.__defaults__, function.__kwdefaults__, vars(function), cells]
        module = function.__globals__.get("__name__", "")
        if _is_pure(module) and not module.startswith("ppl_cf.models."):
            _check_name(function.__name__)
            return [id(function.__code__), *parts]
        _check_is_python(module)
        code = _read(function.__code__)
        self.names.update(code.names)
        self.functions += 1
        if self.functions > _MOST_FUNCTIONS:
            raise _OutOfSight
        used = [function.__globals__[name] for name in code.names if name in function.__globals__]
        return [code.digest, *parts, used, [sys.modules[name] for name in code.imports]]


class _Code(NamedTuple):
    digest: bytes
    names: tuple[str, ...]
    imports: tuple[str, ...]  # made inside the function; a relative one is not found by this name, so is out of sight


@lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    inner = [_read(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    for name in code.co_names:
        _check_name(name)
    imports = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    imports += [name.partition(".")[0] for name in imports]
    return _Code(
        hashlib.sha256(marshal.dumps(code, 2)).digest(),  # later versions write reference counts
        (*code.co_names, *(name for each in inner for name in each.names)),
        (*imports, *(name for each in inner for name in each.imports)),
    )


def _holding(*parts: Any) -> tuple:
    # As list items, which pickle writes after noting the object, so that cycles end.
    return list, (), None, iter(parts)


def _own_members(kind: type) -> tuple:
    if _is_pure(kind.__module__):
        return ()
    _check_is_python(kind.__module__)
    members = {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith(("__", "_abc")) or isinstance(member, types.FunctionType)
    }
    return members, kind.__bases__


def _hides_its_state(kind: type) -> bool:
    """Whether pickle may not show all that an instance holds."""
    if hasattr(kind, "cache_clear"):
        return True
    own = (each for each in kind.__mro__ if not _is_pure(each.__module__))
    return any(name in vars(each) for each in own for name in ("__getstate__", "__reduce__", "__reduce_ex__"))


def _is_pure(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _PURE


def _check_name(name: str) -> None:
    if name in _OUTSIDE_WORLD or name.startswith("read_"):
        raise _OutOfSight


def _check_is_python(module: str) -> None:
    """The rest of the standard library and compiled code read files, clocks and state of their own."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if module.partition(".")[0] in sys.stdlib_module_names or file.endswith((".so", ".pyd")):
        raise _OutOfSight
