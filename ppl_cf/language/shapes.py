"""The shapes of terms, and the parts of a term that treat a vector element by element."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ppl_cf.errors import QueryError, listing
from ppl_cf.language.terms import (
    REDUCTIONS,
    Index,
    Operation,
    Term,
    Variable,
    mixes_elements,
    rewritten,
    summands,
    variables,
)
from ppl_cf.language.text import show

Shape: TypeAlias = tuple[int, ...]
Shapes: TypeAlias = Mapping[str, Shape]  # a name that is left out is a single number


def shape_of(term: Term, shapes: Shapes) -> Shape:
    """The shape of a term's value for one unit. Raises if its parts do not fit together."""
    if not isinstance(term, Operation):
        return shapes.get(term.name, ()) if isinstance(term, Variable) else ()
    parts = [shape_of(operand, shapes) for operand in term.operands]
    if isinstance(term.operator, Index):
        try:
            shape = term.operator(np.broadcast_to(0.0, parts[0])).shape
        except IndexError:
            shape = (0,)
        if 0 in shape:
            what = f"has shape {parts[0]}, and positions count from 0" if parts[0] else "is a single number"
            raise QueryError(f"{show(term)} picks no element: {show(term.operands[0])} {what}.")
        return shape
    if term.operator in REDUCTIONS:
        if not parts[0]:
            raise QueryError(
                f"{term.operator}() runs over the elements of a vector, and {show(term.operands[0])} is a single "
                "number. Ask for it by itself: the answer's .mean is its expected value, by row for a table."
            )
        return ()
    try:
        return np.broadcast_shapes(*set(parts))
    except ValueError:
        raise QueryError(
            f"{show(term)} combines sites of the shapes {listing(parts)}. Combine sites of one shape."
        ) from None


def fit_shape(values: np.ndarray, name: str, shape: Shape, rows: int) -> np.ndarray:
    """Broadcast rows of values to a site's shape."""
    given = values.shape[1:]
    try:
        return np.broadcast_to(values.reshape(len(values), *(1,) * (len(shape) - len(given)), *given), (rows, *shape))
    except ValueError:
        raise QueryError(
            f"The site {name!r} has shape {shape}, but its value has shape {given}. Give one of its shape, with NaN "
            "for the elements to leave out. A value for each row needs a table as given=, with as many rows."
        ) from None


def mixtures(term: Term) -> Iterator[Operation]:
    """The indices and reductions in a term, inner ones first, leaving out those inside its worlds."""
    if isinstance(term, Operation):
        for operand in term.operands:
            yield from mixtures(operand)
        if mixes_elements(term):
            yield term


def by_element(term: Term) -> Iterator[Term]:
    """The largest parts of a term that read some site, and never one element beside another."""
    if isinstance(term, Operation) and any(mixtures(term)):
        for operand in term.operands:
            yield from by_element(operand)
    elif any(variables(term)):
        yield term


def with_index_outermost(term: Term, shapes: Shapes) -> Term:
    """`a[3] - b[3]` as `(a - b)[3]`, where that is the same."""
    found = list(mixtures(term))
    kinds = {(mixture.operator, shape_of(mixture.operands[0], shapes)) for mixture in found}
    if len(kinds) != 1 or not isinstance(found[0].operator, Index):
        return term
    outside = rewritten(term, lambda part: Operation("+", ()) if part in found else None)
    if shape_of(outside, shapes):
        return term
    inner = rewritten(term, lambda part: part.operands[0] if isinstance(part, Operation) and part in found else None)
    return Operation(found[0].operator, (inner,))


def linear_parts(term: Term, shapes: Shapes) -> list[tuple[float, Term]]:
    """Weighted parts whose means add up to the term's, found also inside sums, means and elements."""
    found = []
    for weight, part in summands(term):
        inner = [(1.0, part)]
        if isinstance(part, Operation) and (part.operator in ("sum", "mean") or isinstance(part.operator, Index)):
            (operand,) = part.operands
            terms = linear_parts(operand, shapes)
            # A number that is broadcast counts once for each element, so it cannot be taken out as it is.
            if all(shape_of(each, shapes) == shape_of(operand, shapes) for _, each in terms):
                inner = [(factor, replace(part, operands=(each,))) for factor, each in terms]
        found += [(weight * factor, each) for factor, each in inner]
    return found
