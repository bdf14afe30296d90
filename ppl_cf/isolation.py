"""Keep our use of Pyro's and torch's global state apart from the caller's and from other threads'."""

import gc
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import pyro
import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch.overrides import _get_current_function_mode_stack, _pop_mode

from ppl_cf.errors import QueryError

T = TypeVar("T")
# Pyro's handler stack, its parameter store and torch's default dtype are shared by all threads.
_GLOBAL_STATE = threading.RLock()
_VALIDATION = [name for name in pyro.settings.get() if name.startswith("validate")]


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or for None the next one from torch's global generator."""
    if seed is None:
        with _GLOBAL_STATE:
            return int(torch.randint(2**62, ()))
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**63:
        raise QueryError(f"seed must be a non-negative whole number or None; got {seed!r}.")
    return int(seed)


def peek_seed(seed: int | None) -> int:
    """What `resolve_seed` would return, leaving the global generator as it is."""
    if seed is not None:
        return resolve_seed(seed)
    with _GLOBAL_STATE:
        return int(torch.randint(2**62, (), generator=torch.Generator().set_state(torch.get_rng_state())))


class _CallersState:
    """The global state that we change, as it was. Restoring it twice does no harm."""

    def __init__(self) -> None:
        self.dtype, self.generator = torch.get_default_dtype(), torch.get_rng_state()
        self.validation = {name: pyro.settings.get(name) for name in _VALIDATION}
        self.handlers, self.modes = list(_PYRO_STACK), len(_get_current_function_mode_stack())
        self.params = set(pyro.get_param_store().keys())
        self.tracks_gradients, self.collects_garbage = torch.is_grad_enabled(), gc.isenabled()

    def replace(self, seed: int, dtype: torch.dtype) -> None:
        _PYRO_STACK.clear()
        pyro.enable_validation(False)
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(dtype)

    def restore(self) -> None:
        while len(_get_current_function_mode_stack()) > self.modes:
            _pop_mode()
        torch.set_default_dtype(self.dtype)
        torch.set_rng_state(self.generator)
        torch.set_grad_enabled(self.tracks_gradients)
        pyro.settings.set(**self.validation)
        _PYRO_STACK[:] = self.handlers
        store = pyro.get_param_store()
        for name in set(store.keys()) - self.params:
            del store[name]
        if self.collects_garbage:
            gc.enable()


@contextmanager
def isolated(seed: int = 0, dtype: torch.dtype = torch.float64) -> Iterator[None]:
    """Run Pyro code alone, seeded, and hidden from the caller's handlers.

    On exit torch's random state and default dtype are as they were, and parameters created inside are gone.
    Pyro's validation is off inside, as it is slow and cannot run on a batch of units.
    """
    with _GLOBAL_STATE:
        state = _CallersState()
        try:
            try:
                state.replace(seed, dtype)
                yield
            finally:
                state.restore()
        except KeyboardInterrupt:  # it may have cut the restoring short
            state.restore()
            raise


def run_isolated(work: Callable[[], T], seed: int = 0, dtype: torch.dtype = torch.float64) -> T:
    """Call `work` in isolation. Ctrl-C can stop a `with` statement just before its exit, which cannot happen here."""
    scope = isolated(seed, dtype)
    try:
        with scope:
            return work()
    except KeyboardInterrupt:
        scope.gen.close()
        raise


@contextmanager
def building() -> Iterator[None]:
    """Pause the garbage collector, which would walk a large, growing structure again and again and free nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def callers_dtype() -> torch.dtype:
    """The default dtype, read while no other thread of ours has it changed."""
    with _GLOBAL_STATE:
        return torch.get_default_dtype()
