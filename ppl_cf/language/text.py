"""Terms as query text."""

import keyword

from ppl_cf.language.terms import FUNCTIONS, REDUCTIONS, Constant, Index, Operation, Policy, Recode, Term, Variable

_MOST_ELEMENTS = 6  # of a vector that is written out


def quote(name: str) -> str:
    """A name as it is written in a query."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name.replace('`', '``')}`"


def show(term: Term) -> str:
    """A term as query text."""
    match term:
        case Constant(value):
            return repr(term.state) if term.state else _numbers(value)
        case Variable(name, world):
            action = ", ".join(f"{quote(cause)}={show(value)}" for cause, value in world)
            return f"{quote(name)}({action})" if action else name
        case Policy(_, reads):
            return f"policy({', '.join(map(quote, reads))})"
        case Operation(Recode(), (operand,)):
            return show(operand)
        case Operation(Index(axes), (operand,)):
            return f"{_as_operand(operand)}[{', '.join(map(_axis, axes))}]"
        case Operation("neg" | "not" as operator, (operand,)):
            return f"{'-' if operator == 'neg' else 'not '}{_as_operand(operand)}"
        case Operation(str(operator), operands) if not _is_infix(term):
            return f"{operator.removesuffix('imum')}({', '.join(map(show, operands))})"
        case Operation(operator, operands):
            return f" {operator} ".join(map(_as_operand, operands))
    return "..."


def _is_infix(term: Term) -> bool:
    return (
        isinstance(term, Operation) and isinstance(term.operator, str) and term.operator not in FUNCTIONS | REDUCTIONS
    )


def _as_operand(term: Term) -> str:
    return f"({show(term)})" if _is_infix(term) else show(term)


def _numbers(value: float | tuple) -> str:
    if not isinstance(value, tuple):
        return f"{value:.12g}"
    is_short = len(value) <= _MOST_ELEMENTS and all(isinstance(element, float) for element in value)
    return f"[{', '.join(f'{element:.6g}' for element in value)}]" if is_short else "[...]"


def _axis(axis: int | tuple[int | None, ...]) -> str:
    if isinstance(axis, int):
        return str(axis)
    return ":".join("" if bound is None else str(bound) for bound in axis).removesuffix(":")
