"""Find observed data that go round their site: a tensor given to `obs=` that a later site also reads directly.

An action enters through the value that a site returns, so it would never reach such a reader.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.lib.array_utils import byte_bounds
from torch.overrides import TorchFunctionMode

from ppl_cf.errors import ModelError
from ppl_cf.model.distributions import scoring
from ppl_cf.model.program import blame_model
from ppl_cf.model.provenance import METADATA, arguments_read
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.structure import Structure, reach

Data = frozenset[int]  # places in a list of arrays
_NO_DATA: Data = frozenset()


def check_action(structure: Structure, acted_on: Iterable[str], asked: Iterable[str], forced: Collection[str]) -> None:
    """Raise if the sites asked about should feel the action, but read the data in place of a site that it changes.

    `forced` holds those of the sites acted on whose mechanisms are replaced in full.
    """
    sites = structure.sites
    if not any(site.observed and site.kind == "random" for site in sites.values()):
        return
    if "bypasses" not in structure.findings:
        structure.findings["bypasses"] = _find_bypasses(structure)
    if not (bypasses := structure.findings["bypasses"]):
        return
    changed = reach(acted_on, structure.children().__getitem__)
    needed = reach(asked, lambda name: sites[name].parents, avoid=forced)
    for observed, reader in bypasses:
        if observed in changed and reader in needed:
            raise ModelError(
                f"The site {reader!r} reads the data that {observed!r} observes, and not the value that {observed!r} "
                f"returns, so the action cannot reach it. Write value = pyro.sample({observed!r}, ..., obs=data), and "
                "use value from there on; give each step of a series a site of its own."
            )


def _find_bypasses(structure: Structure) -> list[tuple[str, str]]:
    """Pairs of an observed site and a site that reads its data."""
    tracker, found = _DataFlow(), list[tuple[str, str]]()
    observed: list[tuple[str, np.ndarray]] = []
    extents = np.zeros((0, 2), dtype=np.uint64)

    def visit(statement: Statement) -> torch.Tensor:
        nonlocal extents
        site, value = structure.sites[statement.name], statement.message["value"]
        reads = [tracker.arrays[at] for at in tracker.reads(_parameters(statement.fn)) | tracker.escaped]
        for array in reads:
            start, end = byte_bounds(array)
            near = (observed[at] for at in np.flatnonzero((extents[:, 0] < end) & (start < extents[:, 1])))
            found.extend((name, site.name) for name, data in near if np.shares_memory(array, data))
        if site.observed and statement.kind == "random":
            for data in (tracker.arrays[at] for at in tracker.stands_for(value)):
                observed.append((site.name, data))
                extents = np.concatenate([extents, np.array([byte_bounds(data)], dtype=np.uint64)])
                if any(_is_lagged(array, data) for array in reads):
                    found.append((site.name, site.name))
        result = statement.computed if statement.kind == "deterministic" else held.get(site.name, site.example)
        return tracker.as_site(result)

    held = structure.example_run
    blame = blame_model("when it was run again", "Make it depend on its sites and arguments alone.")
    with blame, torch.no_grad(), tracker, Intercept(lambda statement: tracker.unseen(visit, statement)):
        structure.program()
    return list(dict.fromkeys(found))


def _is_lagged(read: np.ndarray, data: np.ndarray) -> bool:
    """Whether a site reads its own data one step back, as in `Normal(y[:-1], 1), obs=y[1:]`."""
    return read.shape == data.shape and byte_bounds(read) != byte_bounds(data) and np.shares_memory(read, data)


def _parameters(holder: Any) -> Iterator[Any]:
    for value in vars(holder).values():
        if isinstance(value, torch.Tensor):
            yield value
    for part in (*scoring.parts(holder), *vars(holder).get("transforms", ())):
        yield from _parameters(part)
    if isinstance(holder, torch.distributions.MixtureSameFamily):
        yield from _parameters(holder.mixture_distribution)
    if isinstance(holder, torch.distributions.Beta):
        yield holder._dirichlet.concentration


class _DataFlow(TorchFunctionMode):
    """Follows the tensors that no site has made. Memory tells which are the same, so columns of one table differ."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[np.ndarray] = []
        self.escaped = _NO_DATA  # what has been turned into Python values, which any later site may read
        self._reads: dict[int, Data] = {}  # by tensor: itself, if it is data, and the data that it was computed from
        self._stands_for: dict[int, Data] = {}  # itself, and the data that it is an elementwise function of
        self._own: dict[int, int] = {}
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
        return value

    def reads(self, values: Iterable[Any]) -> Data:
        return _NO_DATA.union(*(self._reads[id(value)] for value in self._arrays_in(values)))

    def stands_for(self, value: Any) -> Data:
        return _NO_DATA.union(*(self._stands_for[id(each)] for each in self._arrays_in([value])))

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
        self._note(output, reads - wholes, self.stands_for(alike[0]) if len(alike) == 1 else _NO_DATA)


def _memory(value: Any) -> np.ndarray | None:
    """An array over the same bytes."""
    try:
        return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, RuntimeError):  # sparse, or of a dtype that NumPy lacks
        return None
