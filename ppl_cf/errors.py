"""The reasons why there may be no number, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class Error(ValueError):
    """Base of every error that ppl_cf raises.

    Examples
    --------
    >>> issubclass(cf.QueryError, cf.Error) and issubclass(cf.Error, ValueError)
    True
    """


class QueryError(Error):
    """The question is malformed: bad syntax, an unknown name or a bad value, as in ``"Y(X=1"``."""


class ModelError(Error):
    """The model cannot be treated, for example because it calls ``torch.rand`` outside a sample site."""


class ImpossibleEvidenceError(Error):
    """The evidence has probability zero, for example ``given="X == 0 and X == 1"``."""


class UndeterminedError(Error):
    """The answer depends on noise that the model hides, for example in ``Bernoulli(p[x])``."""


class RefutedError(Error):
    """The data contradict the graph or the assumptions, for example the instrumental inequality."""


class DataError(Error):
    """A table or file cannot be used as it is, for example because an outcome is missing."""


class ConvergenceError(Error):
    """An approximation failed its diagnostics, for example because a few draws hold all the weight."""


class TooLargeError(Error):
    """The job would not fit in time or memory, for example enumerating 100 coins."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items and count the rest."""
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def suggestion(name: object, known: Iterable[object]) -> str:
    """Point from a wrong name to the nearest known one, or else list them."""
    by_folded = {str(option).casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name)[:200].strip().casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {listing(by_folded.values())}."


def check_prob(prob: float) -> None:
    """Refuse an interval level outside (0, 1)."""
    if not 0 < prob < 1:
        raise QueryError(f"prob must lie between 0 and 1, such as 0.9 for a 90% interval; got {prob!r}.")
