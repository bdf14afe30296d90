"""The terms that a query is made of, and their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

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
class Index:
    """An operator that picks elements: for each leading axis, a position or a slice's (start, stop, step)."""

    axes: tuple[int | tuple[int | None, ...], ...]

    @property
    def key(self) -> tuple[int | slice, ...]:
        return tuple(axis if isinstance(axis, int) else slice(*axis) for axis in self.axes)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values[self.key]


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator, or one of `OPERATORS` by name. Those that take two operands fold over any more, from the left."""

    operator: str | Callable[..., np.ndarray]
    operands: tuple[Term, ...]
    in_float64: bool = False  # whether no float32 rounding has touched the operands


@dataclass(frozen=True, slots=True)
class Supplied:
    """In a world: a value that is supplied later, for each particle. It may leave the site to its mechanism."""


@dataclass(frozen=True, slots=True)
class ByRow:
    """In a world: the value that the question holds for each row of evidence."""


@dataclass(frozen=True, slots=True)
class Policy:
    """In a world: a function of some sites in that same world. It takes tensors with the units first."""

    function: Callable[..., np.ndarray]
    reads: tuple[str, ...]


Term = Constant | Variable | Operation | Supplied | ByRow | Policy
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
ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {"+": np.add, "neg": np.negative, "*": np.multiply, "/": np.divide}
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "log": np.log,
    "exp": np.exp,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
# They run over every axis but the last, which is that of the units.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "min": np.min,
    "max": np.max,
    "any": lambda a, axis: np.any(_holds(a), axis),
    "all": lambda a, axis: np.all(_holds(a), axis),
}
OPERATORS = COMPARISONS | LOGIC | ARITHMETIC | FUNCTIONS | REDUCTIONS


def apply(operation: Operation, *operands: np.ndarray) -> np.ndarray:
    """Apply an operation's operator to arrays of floats. Events come back as 0 and 1."""
    if callable(operation.operator):
        return operation.operator(*operands)
    function = OPERATORS[operation.operator]
    if operation.operator in COMPARISONS:
        function = partial(
            function, equal=partial(same, precision=Precision.DOUBLE if operation.in_float64 else Precision.TYPED)
        )
    elif operation.operator in REDUCTIONS:
        function = partial(function, axis=tuple(range(operands[0].ndim - 1)))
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
    """The value of a term, given arrays for its variables that broadcast together, with the units' axis last."""
    if isinstance(term, Constant):
        return np.asarray(term.value, dtype=float)
    if isinstance(term, Variable):
        return np.asarray(value_of(term), dtype=float)
    assert isinstance(term, Operation)
    return apply(term, *(evaluate(operand, value_of) for operand in term.operands))


def constant(numbers: np.ndarray) -> Constant:
    """An array as a term. NaN is always the same object, so that equal arrays give equal terms."""
    if numbers.ndim:
        return Constant(tuple(constant(part).value for part in numbers))
    return Constant(math.nan if math.isnan(numbers) else float(numbers))


def rewritten(term: Term, change: Callable[[Term], Term | None]) -> Term:
    """The term with its outermost parts replaced, wherever `change` gives something for them."""
    if (changed := change(term)) is not None:
        return changed
    if isinstance(term, Operation):
        return replace(term, operands=tuple(rewritten(operand, change) for operand in term.operands))
    return term


def needs_mechanism(name: str, term: Term) -> bool:
    """Whether a site that is set to this value still has to be run: for some elements or particles, or to be read."""
    if isinstance(term, Policy):
        return name in term.reads
    if isinstance(term, Constant) and isinstance(term.value, tuple):
        return bool(np.isnan(term.value).any())
    return isinstance(term, Supplied)


def side_by_side(*values: np.ndarray) -> np.ndarray:
    """An operator that gives each element a value from every operand."""
    return np.stack(np.broadcast_arrays(*map(np.atleast_1d, values)), axis=-2)


def end_to_end(*values: np.ndarray) -> np.ndarray:
    """An operator that makes one vector of all the elements of its operands."""
    units = max(np.atleast_1d(array).shape[-1] for array in values)
    return np.concatenate([np.broadcast_to(array, (*array.shape[:-1], units)).reshape(-1, units) for array in values])


def mixes_elements(term: Term) -> bool:
    """Whether the term's own operator takes elements out of their places, as an index or a reduction does."""
    return isinstance(term, Operation) and (
        isinstance(term.operator, Index) or term.operator in (*REDUCTIONS, end_to_end)
    )


def without_indices(term: Term) -> Term:
    """The term whose elements this one picks."""
    is_index = isinstance(term, Operation) and isinstance(term.operator, Index)
    return without_indices(term.operands[0]) if is_index else term  # type: ignore[union-attr]


def is_event(term: Term) -> bool:
    """Whether the term is true or false, not a quantity."""
    term = without_indices(term)
    return isinstance(term, Operation) and term.operator in (*COMPARISONS, *LOGIC, "any", "all")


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
    """The events that a chain of `and` joins, as evidence: there, one about a vector holds for all its elements."""
    if isinstance(term, Operation) and term.operator in ("and", "all"):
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
