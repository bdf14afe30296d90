"""Between the numbers that a query speaks of and the positions that a network's sites hold.

With the states (yes, no), `B(A=1) - B(A=0)` sets A to the positions 0 and 1, and recodes each B to 1 or 0.
"""

from dataclasses import replace

from ppl_cf.data import cells
from ppl_cf.language.terms import Constant, Operation, Recode, Term, Variable
from ppl_cf.language.vocabulary import Vocabulary


def as_quantity(term: Term, vocabulary: Vocabulary) -> Term:
    """A term as parsed, rewritten to have the value that its states spell."""
    spelt = vocabulary.spelt
    if not spelt:
        return term
    match term:
        case Variable(name) if name in spelt:
            states = spelt[name]
            if not states.are_quantities:
                vocabulary.used_by_position(name)
            return _recoded(_with_world(term, vocabulary), Recode(states.positions, states.numbers))
        case Variable():
            return _with_world(term, vocabulary)
        case Constant(float(position), state_of=name) if name in spelt:
            return Constant(spelt[name].numbers[int(position)])
        case Operation("==" | "!=", operands):
            for one, other in (operands, operands[::-1]):
                if isinstance(one, Variable) and one.name in spelt:
                    return replace(
                        term, operands=(_with_world(one, vocabulary), _position(one.name, other, vocabulary))
                    )
    if isinstance(term, Operation):
        return replace(term, operands=tuple(as_quantity(operand, vocabulary) for operand in term.operands))
    return term


def _with_world(variable: Variable, vocabulary: Vocabulary) -> Variable:
    world = ((name, as_position(name, value, vocabulary)) for name, value in variable.world)
    return replace(variable, world=tuple(world))


def as_position(name: str, term: Term, vocabulary: Vocabulary) -> Term:
    """A term as parsed, as a value to set a site to."""
    return _position(name, term, vocabulary) if name in vocabulary.spelt else as_quantity(term, vocabulary)


def _position(name: str, term: Term, vocabulary: Vocabulary) -> Term:
    """The position of the state of `name` that a term stands for. Where there is none, it is one past the last."""
    states = vocabulary.spelt[name]
    nowhere = float(len(states))
    if isinstance(term, Constant):
        return term if term.state_of else vocabulary.constant(name, vocabulary.number(name, term.value))
    if isinstance(term, Variable) and (others := vocabulary.spelt.get(term.name)):
        # Labels match by name, wherever each variable lists them.
        places = [at if others == states else cells.find(other, states) for at, other in enumerate(others)]
        if any(place is not None for place in places):
            positions = tuple(nowhere if place is None else float(place) for place in places)
            return _recoded(_with_world(term, vocabulary), Recode(others.positions, positions))
    if not states.are_quantities:
        vocabulary.used_by_position(name)
    return Operation(Recode(states.numbers, states.positions, nowhere), (as_quantity(term, vocabulary),))


def _recoded(term: Term, recode: Recode) -> Term:
    return term if recode.old == recode.new else Operation(recode, (term,))
