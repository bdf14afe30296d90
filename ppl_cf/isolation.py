"""Keep our use of Pyro's and torch's global state apart from the caller's and from other threads'."""

import gc
import numbers
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

from ppl_cf.errors import QueryError

# Pyro's handler stack, its parameter store and torch's default dtype are shared by all threads.
_GLOBAL_STATE = threading.RLock()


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
    with _GLOBAL_STATE, torch.random.fork_rng(devices=[]):
        return resolve_seed(seed)


@contextmanager
def isolated(seed: int = 0, dtype: torch.dtype = torch.float64) -> Iterator[None]:
    """Run Pyro code alone, seeded, and hidden from the caller's handlers.

    On exit torch's random state and default dtype are as they were, and parameters created inside are gone.
    Pyro's validation is off inside, as it is slow and cannot run on a batch of units.
    """
    with _GLOBAL_STATE, torch.random.fork_rng(devices=[]), pyro.validation_enabled(False), pyro.poutine.block():
        store = pyro.get_param_store()
        callers_params, callers_dtype = set(store.keys()), torch.get_default_dtype()
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(callers_dtype)
            for name in set(store.keys()) - callers_params:
                del store[name]


@contextmanager
def building() -> Iterator[None]:
    """Pause the garbage collector, which would walk a large, growing structure again and again and free nothing."""
    with _GLOBAL_STATE:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def callers_dtype() -> torch.dtype:
    """The default dtype, read while no other thread of ours has it changed."""
    with _GLOBAL_STATE:
        return torch.get_default_dtype()
