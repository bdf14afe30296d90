"""Refuse a job that would not fit in memory, before any is taken."""

import os
import sys
from pathlib import Path

from ppl_cf.errors import TooLargeError

_MOST_BYTES = 16 * 10**9  # where the system does not say
_USABLE_SHARE = 0.6  # the rest is for torch, the model's runs, and the caller's own data


def check_memory(size: float, what: str, remedy: str) -> None:
    """`size` is in bytes."""
    if size > (room := _room()):
        raise TooLargeError(f"{what} needs {size / 1e9:.3g} GB of memory, and {room / 1e9:.3g} GB are free. {remedy}")


def _room() -> float:
    if sys.platform == "win32":
        return _MOST_BYTES
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    container, process = Path("/sys/fs/cgroup/memory.max"), Path("/proc/self/statm")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(cap - (page * int(process.read_text().split()[0]) if process.exists() else 0))
    return _USABLE_SHARE * max(min(limits), 0)
