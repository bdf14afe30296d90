"""The terms that a query is made of, and their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from ppl_cf.language.equality import Precision, same


@dataclass(frozen=True, slots=True)
class Constant:
    """A number, or nested tuples of numbers for a vector site. The position of a state knows whose, and its name."""

    value: float | tuple
    state_of: str = field(default="", compare=False)
    state: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Variable:
    """A site in a world. The factual world is the empty one."""

    name: str
    world: World = ()


@dataclass(frozen=True, slots=True)
class Recode:
    """An operator that turns each of the `old` values into a `new` one, and any other into `otherwise`."""

    old: tuple[float, ...]
    new: tuple[float, ...]
    otherwise: float = np.inf

    def __call__(self, values: np.ndarray) -> np.ndarray:
        found = [same(values, old) for old in self.old]
        return np.select([*found, np.isnan(values)], [*self.new, np.nan], self.otherwise)


@dataclass(frozen=True, slots=True)
class Operation:
    """A `Recode` or one of `OPERATORS`. Those that take two operands fold over any more, from the left."""

    operator: str | Recode
    operands: tuple[Term, ...]
    in_float64: bool = False  # whether no float32 rounding has touched the operands


@dataclass(frozen=True, slots=True)
class Supplied:
    """In a world: a value that is supplied later, for each particle. It may leave the site to its mechanism."""


Term = Constant | Variable | Operation | Supplied
# Interventions, sorted by name. Each value is a term in its own right: a bare name in it is factual.
World = tuple[tuple[str, Term], ...]


def _holds(value: np.ndarray) -> np.ndarray:
    return np.abs(value) > 0


# NaN stands for a site that does not exist in a run: no comparison with it holds.
COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "==": lambda a, b, equal: equal(a, b),
    "!=": lambda a, b, equal: ((a < b) | (a > b)) & ~equal(a, b),
    "<": lambda a, b, equal: (a < b) & ~equal(a, b),
    ">": lambda a, b, equal: (a > b) & ~equal(a, b),
    "<=": lambda a, b, equal: (a < b) | equal(a, b),
    ">=": lambda a, b, equal: (a > b) | equal(a, b),
}
LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": lambda a, b: _holds(a) & _holds(b),
    "or": lambda a, b: _holds(a) | _holds(b),
    "not": lambda a: ~_holds(a),
}
OPERATORS = COMPARISONS | LOGIC | {"+": np.add, "neg": np.negative, "*": np.multiply, "/": np.divide}


def apply(operation: Operation, *operands: np.ndarray) -> np.ndarray:
    """Apply an operation's operator to arrays of floats. Events come back as 0 and 1."""
    if isinstance(operation.operator, Recode):
        return operation.operator(*operands)
    function = OPERATORS[operation.operator]
    if operation.operator in COMPARISONS:
        function = partial(
            function, equal=partial(same, precision=Precision.DOUBLE if operation.in_float64 else Precision.TYPED)
        )
    with np.errstate(all="ignore"):
        result = function(*operands) if len(operands) == 1 else reduce(function, operands)
    return np.asarray(result, dtype=float)


def in_float64(term: Term) -> Term:
    """The term with comparisons that allow only for float64 rounding."""
    if isinstance(term, Operation):
        return Operation(term.operator, tuple(map(in_float64, term.operands)), in_float64=True)
    if isinstance(term, Variable):
        return Variable(term.name, tuple((name, in_float64(value)) for name, value in term.world))
    return term


def evaluate(term: Term, value_of: Callable[[Variable], np.ndarray]) -> np.ndarray:
    """The value of a term, given arrays for its variables that broadcast together."""
    if isinstance(term, Constant):
        return np.asarray(term.value, dtype=float)
    if isinstance(term, Variable):
        return np.asarray(value_of(term), dtype=float)
    assert isinstance(term, Operation)
    return apply(term, *(evaluate(operand, value_of) for operand in term.operands))


def sets_in_part(term: Term) -> bool:
    """Whether an action with this value may leave some elements or particles to the site's mechanism."""
    return isinstance(term, Supplied)


def is_event(term: Term) -> bool:
    """Whether the term is true or false, not a quantity."""
    return isinstance(term, Operation) and (term.operator in COMPARISONS or term.operator in LOGIC)


def subject(term: Term) -> Variable | None:
    """The variable that a term is, or whose states it turns into numbers."""
    if isinstance(term, Operation) and isinstance(term.operator, Recode):
        term = term.operands[0]
    return term if isinstance(term, Variable) else None


def variables(term: Term) -> Iterator[Variable]:
    """The variables that a term reads directly, leaving out those inside its worlds."""
    if isinstance(term, Variable):
        yield term
    elif isinstance(term, Operation):
        for operand in term.operands:
            yield from variables(operand)


def all_variables(term: Term) -> Iterator[Variable]:
    """Every variable in a term, each after those that its world depends on."""
    for variable in variables(term):
        for _, value in variable.world:
            yield from all_variables(value)
        yield variable


def conjuncts(term: Term) -> Iterator[Term]:
    """The events that a chain of `and` joins."""
    if isinstance(term, Operation) and term.operator == "and":
        for operand in term.operands:
            yield from conjuncts(operand)
    else:
        yield term


def summands(term: Term, weight: float = 1.0) -> Iterator[tuple[float, Term]]:
    """Split a term into weighted parts whose means add up to its mean."""
    match term:
        case Operation("+", operands):
            for operand in operands:
                yield from summands(operand, weight)
        case Operation("neg", (operand,)):
            yield from summands(operand, -weight)
        case Operation("*", (Constant(float(factor)), operand) | (operand, Constant(float(factor)))):
            yield from summands(operand, weight * factor)
        case Operation("/", (operand, Constant(float(divisor)))) if divisor:
            yield from summands(operand, weight / divisor)
        case _:
            yield weight, term
