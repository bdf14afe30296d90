"""The reasons why there may be no number, and the wording that their messages share."""

import difflib
import numbers
import reprlib
from collections.abc import Iterable


class Error(ValueError):
    """Base of every error that ppl_cf raises.

    Examples
    --------
    >>> issubclass(cf.QueryError, cf.Error) and issubclass(cf.Error, ValueError)
    True
    """


class QueryError(Error):
    """The question is malformed: bad syntax, an unknown name or a bad value.

    Examples
    --------
    >>> from ppl_cf.models.feeder import feeder
    >>> cf.SCM(feeder).query("l")
    Traceback (most recent call last):
    ppl_cf.errors.QueryError: There is no variable 'l'. Did you mean 'L'?
    """


class ModelError(Error):
    """The model cannot be treated.

    Examples
    --------
    >>> cf.SCM(lambda: pyro.deterministic("X", torch.rand(())))
    Traceback (most recent call last):
    ppl_cf.errors.ModelError: The site 'X' uses random numbers from outside pyro.sample ...
    """


class ImpossibleEvidenceError(Error):
    """The evidence has probability zero.

    Examples
    --------
    >>> from ppl_cf.models.feeder import feeder
    >>> cf.SCM(feeder).query("B", given={"D": 1, "L": 0})
    Traceback (most recent call last):
    ppl_cf.errors.ImpossibleEvidenceError: The evidence (D == 1 and L == 0) has probability zero, ...
    """


class UndeterminedError(Error):
    """The answer depends on noise that the model hides, as in ``Bernoulli(p[x])``.

    Examples
    --------
    >>> from ppl_cf.models.mediation import mediation
    >>> cf.SCM(mediation).query(cf.queries.pn("X", "M"))
    Traceback (most recent call last):
    ppl_cf.errors.UndeterminedError: The answer depends on how 'M' would have responded ...
    """


class RefutedError(Error):
    """The data contradict the graph or the assumptions.

    Examples
    --------
    >>> cf.Study("X; Y", pd.DataFrame({"X": [0, 1] * 50, "Y": [0, 1] * 50})).bounds("Y(X=1)")
    Traceback (most recent call last):
    ppl_cf.errors.RefutedError: ...
    """


class DataError(Error):
    """A table or file cannot be used as it is.

    Examples
    --------
    >>> cf.SCM.from_network("lost.bif")
    Traceback (most recent call last):
    ppl_cf.errors.DataError: There is no network file 'lost.bif'. Check the path.
    """


class ConvergenceError(Error):
    """An approximation failed its diagnostics.

    Examples
    --------
    >>> from ppl_cf.models.homework import homework
    >>> cf.SCM(homework).query("X", given="Y > 12", method="importance", num_samples=100)
    Traceback (most recent call last):
    ppl_cf.errors.ConvergenceError: method='importance' gives no reliable answer: no draw fits the evidence, ...
    """


class TooLargeError(Error):
    """The job would not fit in time or memory.

    Examples
    --------
    >>> cf.response_table([2, 2, 2, 2, 2])
    Traceback (most recent call last):
    ppl_cf.errors.TooLargeError: There are 2^32 response functions; the limit is 65,536. ...
    """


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
    if not (isinstance(prob, numbers.Real) and 0 < prob < 1):
        raise QueryError(f"prob must lie between 0 and 1, such as 0.9 for a 90% interval; got {reprlib.repr(prob)}.")
