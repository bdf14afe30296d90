"""A limit on the time of a query, looked at wherever the work comes round often."""

import numbers
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ppl_cf.errors import QueryError, TooLargeError

_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)


class _OutOfTime(BaseException):
    """No `except Exception` may catch it, in the model or in a method that would hand over to another."""


@contextmanager
def within(time_limit: float | None) -> Iterator[None]:
    """Stop the work inside with TooLargeError once it has taken that many seconds."""
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and float(time_limit) > 0):
        raise QueryError(f"time_limit must be a positive number of seconds, or None; got {time_limit!r}.")
    token = _DEADLINE.set(_DEADLINE.get() if time_limit is None else time.monotonic() + time_limit)
    try:
        yield
    except _OutOfTime:
        raise TooLargeError(
            f"There is no answer after time_limit={time_limit:g} seconds. Allow more time, or ask for fewer rows or "
            "draws."
        ) from None
    finally:
        _DEADLINE.reset(token)


def check_time() -> None:
    if (deadline := _DEADLINE.get()) is not None and time.monotonic() > deadline:
        raise _OutOfTime
