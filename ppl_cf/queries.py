"""The standard causal queries. Anything that takes a target takes one of these.

Each takes `treated` and `control`, the two values of the cause (1 and 0 unless given). `outcome` is the value
of the effect that counts as having happened; the averages use the effect's own value when it is None. `mediator` is
a name, or a list of names.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_cf.language.question import Query
from ppl_cf.language.text import quote

__all__ = ["Query", "ate", "ett", "nde", "nie", "pn", "pns", "ps"]

Mediators = str | Sequence[str]


def pn(cause: str, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = 1) -> Query:
    """Probability of necessity: both happened; would the effect have been absent without the cause?

    Examples
    --------
    >>> cf.queries.pn("X", "Y")
    Query(target='Y(X=0) != 1', given='X == 1 and Y == 1')
    """
    given = f"{quote(cause)} == {_literal(treated)} and {quote(effect)} == {_literal(outcome)}"
    return Query(f"{_had(effect, cause, control)} != {_literal(outcome)}", given)


def ps(cause: str, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = 1) -> Query:
    """Probability of sufficiency: neither happened; would the cause have produced the effect?

    Examples
    --------
    >>> cf.queries.ps("X", "Y")
    Query(target='Y(X=1) == 1', given='X == 0 and Y != 1')
    """
    given = f"{quote(cause)} == {_literal(control)} and {quote(effect)} != {_literal(outcome)}"
    return Query(f"{_had(effect, cause, treated)} == {_literal(outcome)}", given)


def pns(cause: str, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = 1) -> Query:
    """Probability of necessity and sufficiency: the effect happens with the cause, and not without it.

    Examples
    --------
    >>> cf.queries.pns("X", "Y").target
    'Y(X=1) == 1 and Y(X=0) != 1'
    """
    happens = _literal(outcome)
    return Query(f"{_had(effect, cause, treated)} == {happens} and {_had(effect, cause, control)} != {happens}")


def ate(cause: str, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = None) -> Query:
    """Average treatment effect.

    Examples
    --------
    >>> cf.queries.ate("dose", "Y", treated="high", control="low").target
    "Y(dose='high') - Y(dose='low')"
    """
    return Query(_difference(_had(effect, cause, treated), _had(effect, cause, control), outcome))


def ett(cause: str, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = None) -> Query:
    """Effect of the treatment on the treated.

    Examples
    --------
    >>> cf.queries.ett("X", "Y")
    Query(target='Y(X=1) - Y(X=0)', given='X == 1')
    """
    target = ate(cause, effect, treated=treated, control=control, outcome=outcome).target
    return Query(target, f"{quote(cause)} == {_literal(treated)}")


def nde(
    cause: str, mediator: Mediators, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = None
) -> Query:
    """Natural direct effect: change the cause, and hold the mediator where it would have been.

    Examples
    --------
    >>> cf.queries.nde("X", "M", "Y").target
    'Y(X=1, M=M(X=0)) - Y(X=0)'
    """
    crossed = _crossed(cause, mediator, effect, direct=treated, mediated=control)
    return Query(_difference(crossed, _had(effect, cause, control), outcome))


def nie(
    cause: str, mediator: Mediators, effect: str, *, treated: Any = 1, control: Any = 0, outcome: Any = None
) -> Query:
    """Natural indirect effect: hold the cause, and move the mediator to where the cause would take it.

    Examples
    --------
    >>> cf.queries.nie("X", "M", "Y").target
    'Y(X=0, M=M(X=1)) - Y(X=0)'
    """
    crossed = _crossed(cause, mediator, effect, direct=control, mediated=treated)
    return Query(_difference(crossed, _had(effect, cause, control), outcome))


def _literal(value: Any) -> str:
    return repr(np.asarray(value).tolist())


def _had(effect: str, cause: str, value: Any) -> str:
    return f"{quote(effect)}({quote(cause)}={_literal(value)})"


def _crossed(cause: str, mediator: Mediators, effect: str, direct: Any, mediated: Any) -> str:
    names = [mediator] if isinstance(mediator, str) else mediator
    held = ", ".join(f"{quote(name)}={_had(name, cause, mediated)}" for name in names)
    return f"{quote(effect)}({quote(cause)}={_literal(direct)}, {held})"


def _difference(first: str, second: str, outcome: Any) -> str:
    if outcome is None:
        return f"{first} - {second}"
    return f"({first} == {_literal(outcome)}) - ({second} == {_literal(outcome)})"
