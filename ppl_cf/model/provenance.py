"""Follow each site's value through the tensor operations of a run, and notice where it leaves them."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

Sources = frozenset[str]
NONE: Sources = frozenset()
STRAY_RANDOMNESS = "<randomness outside a site>"

# These say nothing of a tensor's contents.
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_leaf")),
    *(getattr(torch.Tensor, name) for name in ("dim", "size", "numel", "is_floating_point", "is_complex", "__len__")),
    torch.numel,
    torch.is_floating_point,
    torch.result_type,
}
_SEQUENCES = (list, tuple)
_SHAPED_LIKE_FIRST = {
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_tensor",
}
_LIKE_SECOND = {"type_as", "expand_as", "view_as", "reshape_as"}
_RETRIES = 3
# These may be given a generator of their own, which no look at the shared one would show.
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "gumbel_softmax"),
    *("bernoulli", "normal", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    *("bernoulli_", "normal_", "uniform_", "exponential_", "random_", "cauchy_", "geometric_", "log_normal_"),
}
# Strictly monotone, or constant, in each of their real arguments; division only in its first.
_MONOTONE = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "neg", "sqrt", "where"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "logit", "sigmoid", "expit", "tanh", "atan", "sinh", "asinh"),
    *("erf", "softplus", "logaddexp", "getitem", "get", "stack", "cat", "unbind", "reshape", "view", "flatten"),
    *("squeeze", "unsqueeze", "expand", "expand_as", "transpose", "clone", "detach", "contiguous", "to", "float"),
    *("double", "as_tensor", "type_as"),
}
# These may turn, but have no corner, jump or flat stretch, and do not go round.
_SMOOTH = _MONOTONE | {
    *("rdiv", "rtruediv", "reciprocal", "pow", "rpow", "square", "softmax", "logsumexp"),
    *("matmul", "rmatmul", "linear", "dot", "einsum", "sum", "mean", "cumsum", "prod"),
}
# The shape of the result tells on the contents, and shapes are read freely.
_SHAPE_FROM_CONTENTS = {
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "repeat_interleave"),
    *("arange", "linspace", "zeros", "ones", "empty", "full", "eye"),
}
_SHAPE_FROM_ARGUMENTS = {"repeat", "tile", "narrow", "expand", "reshape", "view", "topk", "split", "chunk"}


class Provenance(TorchFunctionMode):
    """Records the sites that each tensor was computed from.

    A value that turns into a Python or NumPy one (`if`, `int()`, `.item()`, `.numpy()`) cannot be followed.
    Its sites join `escaped`, and anything later in the run may depend on them.
    """

    def __init__(self, keeps_copies: bool = False) -> None:
        super().__init__()
        self.keeps_copies = keeps_copies
        self.strangers: list[tuple[weakref.ref, np.ndarray | None]] = []  # tensors that no operation was seen to make
        self.escaped: Sources = NONE
        self.kinked: set[str] = set()  # sites whose values went through an operation that may not be smooth
        self.turned: set[str] = set()  # or through one that is smooth but may not be monotone
        self.saw_float32 = False
        self._sources: dict[int, Sources] = {}
        self._written: dict[int, Sources] = {}  # by the base of the views that were changed in place
        self._keep_alive: list[torch.Tensor] = []  # so that no id is used twice

    def pause(self) -> None:
        """Stop following operations, and stop slowing them down, until `resume`."""
        self.__exit__(None, None, None)

    def __exit__(self, *exception: Any) -> None:
        if self in _get_current_function_mode_stack():  # an interrupt may come while it is paused
            super().__exit__(*exception)

    def resume(self) -> None:
        self.__enter__()

    def mark(self, tensor: torch.Tensor, sources: Sources) -> None:
        self._sources[id(tensor)] = sources
        self._keep_alive.append(tensor)

    @property
    def saw_writes(self) -> bool:
        return bool(self._written)

    def watch(self, values: Iterable[Any]) -> None:
        """Note the tensors among some values that come from elsewhere."""
        for value in values:
            if isinstance(value, _SEQUENCES):
                self.watch(value)
            elif isinstance(value, torch.Tensor) and id(value) not in self._sources:
                self.strangers.append(
                    (weakref.ref(value), value.numpy(force=True).copy() if self.keeps_copies else None)
                )

    def made_out_of_sight(self) -> list[np.ndarray | None]:
        """After the run: the strangers that did not outlive it, and so are not the model's own constants."""
        self._keep_alive.clear()
        return [contents for stranger, contents in self.strangers if stranger() is None]

    def sources(self, values: Iterable[Any]) -> Sources:
        """The sites behind the tensors among some values, however nested."""
        found = NONE
        for value in values:
            if isinstance(value, torch.Tensor):
                found |= self._sources.get(id(value), NONE)
                if self._written:
                    found |= self._written.get(id(_base(value)), NONE)
            elif isinstance(value, _SEQUENCES):
                found |= self.sources(value)
            elif isinstance(value, slice):
                found |= self.sources((value.start, value.stop, value.step))
        return found

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            return func(*args, **kwargs)
        name, operation = getattr(func, "__name__", ""), partial(func, *args, **kwargs)
        # A fused layer may draw numbers under any name. Another thread may too, but not at every try.
        result, drew = (operation(), False) if name.strip("_") in _SMOOTH else _draws(operation)
        drew = drew and (name.endswith("_") or all(_draws(operation)[1] for _ in range(_RETRIES)))
        self.saw_float32 = self.saw_float32 or any(getattr(arg, "dtype", None) is torch.float32 for arg in args)
        self.watch(args)
        if name == "broadcast_tensors":  # each output has the contents of one input
            for given, output in zip(args, result, strict=True):
                self.mark(output, self.sources([given]))
            return result
        sources = self.sources(arguments_read(name, args))
        if kwargs:
            sources |= self.sources(kwargs.values())
        if drew or name in _RANDOM:
            sources |= {STRAY_RANDOMNESS}
        if not sources:
            for output in result if isinstance(result, _SEQUENCES) else (result,):
                if isinstance(output, torch.Tensor) and not any(output is arg for arg in args):
                    self.mark(output, NONE)
            return result
        self._note_bends(name.strip("_"), sources, [*args, *kwargs.values()], result, "rounding_mode" in kwargs)

        in_place = name == "__setitem__" or (name.endswith("_") and bool(args) and result is args[0])
        if in_place or kwargs.get("out") is not None or kwargs.get("inplace"):
            base = _base(args[0] if in_place else result)
            self._written[id(base)] = self._written.get(id(base), NONE) | sources
            self._keep_alive.append(base)
            return result
        for output in result if isinstance(result, _SEQUENCES) else (result,):
            if isinstance(output, torch.Tensor):
                self.mark(output, sources)
            else:
                self.escaped |= sources
        if name in _SHAPE_FROM_CONTENTS or (name == "where" and len(args) + len(kwargs) == 1):
            self.escaped |= sources
        elif name in _SHAPE_FROM_ARGUMENTS:
            self.escaped |= self.sources([*args[1:], *kwargs.values()])
        elif name == "one_hot" and len(args) + len(kwargs) == 1:
            self.escaped |= sources
        elif name == "__getitem__":
            self.escaped |= self.sources(_shaping(args[1]))
        return result

    def _note_bends(self, name: str, sources: Sources, args: list[Any], result: Any, rounds: bool) -> None:
        """Record whose values may have been bent, and how."""
        if rounds or name not in _SMOOTH or (isinstance(result, torch.Tensor) and not result.is_floating_point()):
            self.kinked.update(sources)
        elif name not in _MONOTONE:
            self.turned.update(sources)
        elif len(args) > 1 and not sources <= self.turned:
            # A value that meets itself again, as in `u - tanh(3 * u)`, can turn round.
            seen = sources if "div" in name else self.sources(args[:1])
            for own in (self.sources([arg]) for arg in args[1:]):
                self.turned.update(own & seen)
                seen |= own


def arguments_read(name: str, args: tuple) -> tuple:
    """The arguments whose contents an operation reads, and not just their shape or dtype."""
    return args[1:] if name in _SHAPED_LIKE_FIRST else args[:1] if name in _LIKE_SECOND else args


def _draws(operation: Callable[[], Any]) -> tuple[Any, bool]:
    """An operation's result, and whether torch's generator moved meanwhile."""
    before = torch.get_rng_state()
    return operation(), not torch.equal(before, torch.get_rng_state())


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _shaping(index: Any) -> list[Any]:
    """The parts of an index that decide the shape of the result: masks and slices."""
    parts = index if isinstance(index, tuple) else (index,)
    return [part for part in parts if isinstance(part, slice) or getattr(part, "dtype", None) == torch.bool]
