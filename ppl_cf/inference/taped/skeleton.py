"""Take the tensors out of a call's arguments, or out of a distribution, and put others in their place."""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import distributions as td


class Skeleton(NamedTuple):
    """All of a value but its tensors. Values that differ only in their tensors have equal skeletons."""

    kind: type
    parts: tuple["Skeleton", ...] = ()
    names: tuple[str, ...] = ()
    leaf: Any = None


_TENSOR = Skeleton(torch.Tensor)
_OBJECTS = (td.Distribution, td.Transform)


class _ByIdentity:
    """Makes a value hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value


def take_apart(value: Any, tensors: list[torch.Tensor]) -> Skeleton:
    """The value's skeleton. Its tensors are appended to `tensors`."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    if kind in (tuple, list, slice):
        parts = (value.start, value.stop, value.step) if kind is slice else value
        return Skeleton(kind, tuple([take_apart(part, tensors) for part in parts]))
    if kind is dict or (isinstance(value, _OBJECTS) and not isinstance(value, torch.nn.Module)):
        named = value if kind is dict else vars(value)
        return Skeleton(kind, tuple([take_apart(part, tensors) for part in named.values()]), tuple(named))
    if kind is weakref.ref:  # a transform's memory of its inverse
        value = None
    return Skeleton(object, leaf=value if isinstance(value, Hashable) else _ByIdentity(value), names=(kind.__name__,))


def rebuild(skeleton: Skeleton, tensors: Iterator[torch.Tensor]) -> Any:
    """The value with new tensors. No constructor runs, since the tape holds what it computed."""
    kind = skeleton.kind
    if kind is torch.Tensor:
        return next(tensors)
    if kind is object:
        return skeleton.leaf.value if isinstance(skeleton.leaf, _ByIdentity) else skeleton.leaf
    parts = [rebuild(part, tensors) for part in skeleton.parts]
    if kind in (tuple, list, slice):
        return slice(*parts) if kind is slice else kind(parts)
    named = dict(zip(skeleton.names, parts, strict=True))
    if kind is dict:
        return named
    value: Any = object.__new__(kind)
    vars(value).update(named)
    return value
