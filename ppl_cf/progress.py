"""The one progress bar."""

import sys

from tqdm import tqdm

from ppl_cf.deadline import check_time


class _Bar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        check_time()
        return super().update(n)


def progress(total: int | None, description: str, enabled: bool = True) -> tqdm:
    """A bar that appears once the work has taken more than a moment, if a person can see it, and clears when done."""
    is_watched = getattr(sys.stderr, "isatty", bool)() or type(sys.stderr).__module__.startswith("ipykernel")
    return _Bar(total=total, desc=description, disable=not (enabled and is_watched), delay=2.0, leave=False)


def expect(bar: tqdm, ticks: int) -> None:
    """Add to a bar's total, for work whose size is learnt on the way."""
    bar.total = (bar.total or 0) + ticks
