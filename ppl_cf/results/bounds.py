"""The range of answers that the evidence allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ppl_cf.bounds.extremes import Extremes
from ppl_cf.errors import DataError, Error, QueryError, check_prob
from ppl_cf.results.formula import Formula
from ppl_cf.results.report import Block, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppl_cf.results.answer import Answer

_METHODS = ("formula", "linear programme", "global solver")


@dataclass(frozen=True, eq=False, repr=False)
class Bounds(Report):
    """The least and greatest answers among all models that agree with what is known.

    Attributes
    ----------
    query : str
        What was asked.
    lower, upper : float
        The bounds. They take the data's distribution as exact: see `interval` for sampling error.
    method : str
        "formula", "linear programme" or "global solver".
    assumptions : tuple of str
        What the bounds rest on, beyond the graph.
    caveats : tuple of str
        Why the bounds may be wider than they need be.

    Examples
    --------
    >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [80, 20, 40, 60]})
    >>> bounds = cf.Study("X -> Y", table, weights="n").bounds(cf.queries.pns("X", "Y"))
    >>> round(bounds.lower, 6), round(bounds.upper, 6), bounds.sharp, bounds.identified
    (0.4, 0.6, True, False)
    """

    query: str
    lower: float
    upper: float
    method: str
    assumptions: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    widen: Callable[[float], tuple[float, float]] | None = None  # None where nothing was sampled
    derive: Callable[[], Formula] | None = None
    _intervals: dict[float, tuple[float, float]] = field(default_factory=dict, init=False)

    @property
    def identified(self) -> bool:
        """Whether the bounds meet, so that the evidence determines the answer."""
        return self.upper - self.lower <= 1e-9 * max(1.0, abs(self.upper))

    @property
    def sharp(self) -> bool:
        """Whether some model is known to reach each bound. If not they are valid, but may be too wide."""
        return self.identified or not self.caveats

    def interval(self, prob: float = 0.9) -> tuple[float, float]:
        """The bounds widened for sampling error: a confidence interval for the true answer.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [80, 20, 40, 60]})
        >>> bounds = cf.Study("X -> Y", table, weights="n").bounds(cf.queries.pns("X", "Y"))
        >>> np.round(bounds.interval(0.9), 2)
        array([0.27, 0.69])
        """
        check_prob(prob)
        if prob not in self._intervals:
            self._intervals[prob] = self.widen(prob) if self.widen else (self.lower, self.upper)
        return self._intervals[prob]

    def plot(self, ax: Axes | None = None, posterior: Answer | None = None, prob: float = 0.9) -> Axes:
        """Draw the bounds and their confidence interval, and inside them the `posterior` of the same query.

        The data decide where the bounds lie. The posterior's shape between them is mostly the prior's.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [80, 20, 40, 60]})
        >>> ax = cf.Study("X -> Y", table, weights="n").bounds(cf.queries.pns("X", "Y")).plot()
        """
        from ppl_cf.plots.bounds import plot_bounds

        draws = getattr(posterior, "draws", None)
        if posterior is not None and draws is None:
            raise QueryError("posterior must be an answer with posterior draws: study.posterior().query(...).")
        interval = None
        with suppress(DataError):  # shares have no sampling error to show
            interval = self.interval(prob) if self.widen else None
        kind = "identified" if self.identified else "sharp" if self.sharp else "valid"
        return plot_bounds(self.query, (self.lower, self.upper), kind, interval, prob, draws, ax)

    def _report(self) -> tuple[str, list[Block]]:
        lower, upper = (f"{round(bound, 12) + 0.0:.6g}" for bound in (self.lower, self.upper))
        if self.identified:
            lines = [f"{lower} (identified)"]
            with suppress(Error):  # assumptions, or the tables' values, may have made it a point
                lines += [f"formula: {self.derive()}"] if self.derive else []
        else:
            lines = [f"between {lower} and {upper} ({'sharp' if self.sharp else 'valid'}, by {self.method})"]
            lines += [f"may not be sharp: {caveat}" for caveat in self.caveats]
        lines += ["sampling error is not included: see .interval()"] * bool(self.widen)
        return f"Bounds on {self.query}", [*lines, *(f"assumes: {note}" for note in self.assumptions)]


def bounds_of(
    query: str,
    parts: Sequence[Extremes],
    assumptions: Sequence[str] = (),
    caveats: Sequence[str] = (),
    widen: Callable[[float], tuple[float, float]] | None = None,
) -> Bounds:
    """The bounds that hold whichever of several cases is true."""
    if not all(part.closed for part in parts):
        caveats = ["the solver did not close the gap; a longer time_limit may help", *caveats]
    lower, upper = min(part.lower for part in parts), max(part.upper for part in parts)
    method = max((part.method for part in parts), key=_METHODS.index)
    return Bounds(query, lower, upper, method, tuple(assumptions), tuple(caveats), widen)
