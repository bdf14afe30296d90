"""The terms that a query is made of, and their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np


@dataclass(frozen=True, slots=True)
class Constant:
    """A number, or nested tuples of numbers for a vector site."""

    value: float | tuple


@dataclass(frozen=True, slots=True)
class Variable:
    """A site in a world. The factual world is the empty one."""

    name: str
    world: World = ()


@dataclass(frozen=True, slots=True)
class Operation:
    """One of `OPERATORS`. Those that take two operands fold over any more, from the left."""

    operator: str
    operands: tuple[Term, ...]


Term = Constant | Variable | Operation
# Interventions, sorted by name. Each value is a term in its own right: a bare name in it is factual.
World = tuple[tuple[str, Term], ...]


def same(left: np.ndarray | float, right: np.ndarray | float) -> np.ndarray:
    """Equality up to float32 rounding, so that 0.1 + 0.2 is 0.3. Whole numbers are compared exactly."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(np.subtract(left, right))
        return np.equal(left, right) | (gap <= np.minimum(2.5e-7 * np.abs(right) + 1e-15, 0.25))


def _holds(value: np.ndarray) -> np.ndarray:
    return np.abs(value) > 0


# NaN stands for a site that does not exist in a run: no comparison with it holds.
COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "==": same,
    "!=": lambda a, b: ((a < b) | (a > b)) & ~same(a, b),
    "<": lambda a, b: (a < b) & ~same(a, b),
    ">": lambda a, b: (a > b) & ~same(a, b),
    "<=": lambda a, b: (a < b) | same(a, b),
    ">=": lambda a, b: (a > b) | same(a, b),
}
LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": lambda a, b: _holds(a) & _holds(b),
    "or": lambda a, b: _holds(a) | _holds(b),
    "not": lambda a: ~_holds(a),
}
OPERATORS = COMPARISONS | LOGIC | {"+": np.add, "neg": np.negative, "*": np.multiply, "/": np.divide}


def apply(operator: str, *operands: np.ndarray) -> np.ndarray:
    """Apply an operator to arrays of floats. Events come back as 0 and 1."""
    function = OPERATORS[operator]
    with np.errstate(all="ignore"):
        result = function(*operands) if len(operands) == 1 else reduce(function, operands)
    return np.asarray(result, dtype=float)


def evaluate(term: Term, value_of: Callable[[Variable], np.ndarray]) -> np.ndarray:
    """The value of a term, given arrays for its variables that broadcast together."""
    if isinstance(term, Constant):
        return np.asarray(term.value, dtype=float)
    if isinstance(term, Variable):
        return np.asarray(value_of(term), dtype=float)
    return apply(term.operator, *(evaluate(operand, value_of) for operand in term.operands))


def is_event(term: Term) -> bool:
    """Whether the term is true or false, not a quantity."""
    return isinstance(term, Operation) and (term.operator in COMPARISONS or term.operator in LOGIC)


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
