"""Follow the tensors that no site has made through one run, to see which sites read what another was given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from numpy.lib.array_utils import byte_bounds
from torch.overrides import TorchFunctionMode

from ppl_cf.model.program import blame_model
from ppl_cf.model.provenance import METADATA, arguments_read
from ppl_cf.model.reader import HOLD_ONLY_TENSORS
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.structure import Structure

Data = frozenset[int]  # places in a list of arrays
_NO_DATA: Data = frozenset()


def bypasses_of_tensors(structure: Structure) -> list[tuple[str, str]]:
    """Pairs of a site, and a site that reads the tensor which the first observes or records."""
    tracker, found = _DataFlow(), list[tuple[str, str]]()
    given: list[tuple[str, np.ndarray]] = []
    extents = np.zeros((0, 2), dtype=np.uint64)

    def visit(statement: Statement) -> torch.Tensor:
        nonlocal extents
        site, is_computed = structure.sites[statement.name], statement.kind == "deterministic"
        result = statement.computed if is_computed else structure.example_run.get(site.name, site.example)
        reads = [tracker.arrays[at] for at in tracker.read_by(statement.fn, result)]
        for array in reads:
            start, end = byte_bounds(array)
            near = (given[at] for at in np.flatnonzero((extents[:, 0] < end) & (start < extents[:, 1])))
            found.extend((name, site.name) for name, data in near if np.shares_memory(array, data))
        if site.observed or is_computed:
            for data in (tracker.arrays[at] for at in tracker.stands_for(statement.message["value"])):
                given.append((site.name, data))
                extents = np.concatenate([extents, np.array([byte_bounds(data)], dtype=np.uint64)])
                if any(_is_lagged(array, data) for array in reads):
                    found.append((site.name, site.name))
        return tracker.as_site(result)

    blame = blame_model("when it was run again", "Make it depend on its sites and arguments alone.")
    with blame, torch.no_grad(), tracker, Intercept(lambda statement: tracker.unseen(visit, statement)):
        structure.program()
    return list(dict.fromkeys(found))


def _is_lagged(read: np.ndarray, data: np.ndarray) -> bool:
    """Whether a site reads its own data one step back, as in `Normal(y[:-1], 1), obs=y[1:]`."""
    return read.shape == data.shape and byte_bounds(read) != byte_bounds(data) and np.shares_memory(read, data)


class _DataFlow(TorchFunctionMode):
    """Follows the tensors that no site has made. Memory tells which are the same, so columns of one table differ."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[np.ndarray] = []
        self.escaped = _NO_DATA  # what has been turned into Python values, which any later site may read
        self._reads: dict[int, Data] = {}  # by tensor: itself, if it is data, and the data that it was computed from
        self._stands_for: dict[int, Data] = {}  # itself, and the data that it is an elementwise function of
        self._own: dict[int, int] = {}
        self._returned: set[int] = set()
        self._keep_alive: list[Any] = []
        self._is_looking = True

    def unseen(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._is_looking = False
        try:
            return function(argument)
        finally:
            self._is_looking = True

    def as_site(self, value: torch.Tensor) -> torch.Tensor:
        value = value.clone()
        self._note(value, _NO_DATA, is_data=False)
        self._returned.add(id(value))
        return value

    def read_by(self, fn: Any, value: torch.Tensor) -> Data:
        """The data behind a distribution, which may keep its parameters anywhere that its density looks."""
        if type(fn) in (*HOLD_ONLY_TENSORS, dist.Delta):
            return self.escaped | self.reads(vars(fn).values())
        escaped, value, self._is_looking = self.escaped, self.as_site(value), True
        density = None
        with suppress(NotImplementedError, KeyError):  # it has none
            density = fn.log_prob(value)
        found = self.escaped
        self.escaped, self._is_looking = escaped, False
        return found | self.reads([density, *vars(fn).values()])

    def reads(self, values: Iterable[Any]) -> Data:
        return _NO_DATA.union(*(self._reads[id(value)] for value in self._arrays_in(values)))

    def stands_for(self, value: Any) -> Data:
        """The data that a site is given. A computed value counts as data from here on, unless a site returned it."""
        if not isinstance(value, torch.Tensor) or id(value) in self._returned:
            return _NO_DATA
        reads = self.reads([value])
        if id(value) not in self._own:
            self._note(value, reads)
        return self._stands_for[id(value)]

    def _arrays_in(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            if isinstance(value, torch.Tensor | np.ndarray | pd.Series):
                if id(value) not in self._reads:
                    self._note(value, _NO_DATA)
                yield value
            elif isinstance(value, list | tuple):
                yield from self._arrays_in(value)

    def _note(self, value: Any, reads: Data, stands_for: Data = _NO_DATA, is_data: bool = True) -> None:
        own = _NO_DATA
        if is_data and (array := _memory(value)) is not None:
            own, self._own[id(value)] = frozenset([len(self.arrays)]), len(self.arrays)
            self.arrays.append(array)
        self._reads[id(value)], self._stands_for[id(value)] = reads | own, stands_for | own
        self._keep_alive.append(value)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in METADATA or not self._is_looking:
            return result
        name = getattr(func, "__name__", "")
        if name == "broadcast_tensors":
            for given, output in zip(args, result, strict=True):
                self._follow(list(self._arrays_in([given])), output)
            return result
        inputs = list(self._arrays_in([*arguments_read(name, args), *(kwargs or {}).values()]))
        for output in (args[0],) if name == "__setitem__" else result if isinstance(result, tuple) else (result,):
            if isinstance(output, torch.Tensor):
                self._follow(inputs, output)
            elif inputs:  # a summary, as in `int(group.max())` or an assertion, is not the data
                self.escaped |= {at for at in self.reads(inputs) if self.arrays[at].size <= np.prod(inputs[0].shape)}
        return result

    def _follow(self, inputs: list[Any], output: torch.Tensor) -> None:
        reads = self.reads(inputs)
        if not all(id(each) in self._own for each in inputs):
            self._note(output, reads, is_data=False)
            return
        # A slice of a table holds its own cells and no others.
        wholes = {self._own[id(each)] for each in inputs[:1] if output._base is not None and output is not each}
        alike = [each for each in inputs if np.prod(each.shape) == output.numel() and each.dtype != torch.bool]
        self._note(output, reads - wholes, self._stands_for[id(alike[0])] if len(alike) == 1 else _NO_DATA)


def _memory(value: Any) -> np.ndarray | None:
    """An array over the same bytes."""
    try:
        return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, RuntimeError):  # sparse, or of a dtype that NumPy lacks
        return None
