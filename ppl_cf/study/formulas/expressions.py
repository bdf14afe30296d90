"""Sums and products of probabilities, simplified as they are built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ppl_cf.graphs.diagram import Diagram, Names


class Symbol(NamedTuple):
    """A value of a variable that is summed over, or left open."""

    name: str
    copy: int


Value = Symbol | int  # a number is a code
Settings = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class Chance:
    """P(outcome | given), in the trial that randomised some of the given variables, if any."""

    outcome: Settings
    given: Settings
    randomised: Names
    diagram: Diagram = field(compare=False)  # of that trial
    is_mean: bool = False  # the outcome's mean stands in place of its probability

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.outcome]


@dataclass(frozen=True)
class Quantity:
    """The number that a symbol stands for."""

    symbol: Symbol


@dataclass(frozen=True)
class Summation:
    symbols: tuple[Symbol, ...]
    body: Fraction


@dataclass(frozen=True)
class Combination:
    """A weighted sum."""

    terms: tuple[tuple[float, Fraction], ...]


Part = Chance | Quantity | Summation | Combination


@dataclass(frozen=True)
class Fraction:
    """One product over another. An empty product is one."""

    above: tuple[Part, ...] = ()
    below: tuple[Part, ...] = ()

    def __mul__(self, other: Fraction) -> Fraction:
        above, below = [*self.above, *other.above], []
        for part in (*self.below, *other.below):
            if part in above:
                above.remove(part)
            else:
                below.append(part)
        return Fraction(tuple(above), tuple(below))

    def __truediv__(self, other: Fraction) -> Fraction:
        return self * Fraction(other.below, other.above)


def symbols_in(part: Part | Fraction) -> set[Symbol]:
    """The symbols that an expression depends on."""
    match part:
        case Chance():
            values = part.given if part.is_mean else (*part.outcome, *part.given)
            return {value for _, value in values if isinstance(value, Symbol)}
        case Quantity(symbol):
            return {symbol}
        case Summation(symbols, body):
            return symbols_in(body) - set(symbols)
        case Combination(terms):
            return set().union(*(symbols_in(term) for _, term in terms))
    return set().union(*map(symbols_in, (*part.above, *part.below)))


def with_chances(fraction: Fraction, change: Callable[[Chance], Chance]) -> Fraction:
    """The expression with each probability changed."""

    def changed(part: Part) -> Part:
        match part:
            case Chance():
                return change(part)
            case Summation(symbols, body):
                return Summation(symbols, with_chances(body, change))
            case Combination(terms):
                return Combination(tuple((weight, with_chances(term, change)) for weight, term in terms))
        return part

    return Fraction(tuple(map(changed, fraction.above)), tuple(map(changed, fraction.below)))


def pruned(chance: Chance) -> Chance:
    """The probability without the conditions that the graph makes idle."""
    given = dict(chance.given)
    for name in list(given):
        if name not in chance.randomised and chance.diagram.separates(chance.names, [name], given.keys() - {name}):
            del given[name]
    return replace(chance, given=tuple(given.items()))


def summed(symbols: Sequence[Symbol], fraction: Fraction) -> Fraction:
    """The sum over some symbols, which are in topological order."""
    above, kept = list(fraction.above), list(symbols)
    for rule in (_marginalised, _averaged):
        while True:
            for symbol in reversed(kept):
                holders = [part for part in above if symbol in symbols_in(part)]
                if symbol not in symbols_in(Fraction(fraction.below)) and (left := rule(symbol, holders)) is not None:
                    above = [part for part in above if symbol not in symbols_in(part)] + left
                    kept.remove(symbol)
                    break
            else:
                break

    def split(parts: Iterable[Part], inside: bool) -> tuple[Part, ...]:
        return tuple(part for part in parts if symbols_in(part).isdisjoint(kept) != inside)

    body = Fraction(split(above, True), split(fraction.below, True))
    outside = Fraction(split(above, False), split(fraction.below, False))
    return outside * Fraction((Summation(tuple(kept), body),) if kept else ())


def combined(terms: Sequence[tuple[float, Fraction]]) -> Fraction:
    """A weighted sum, with the factors and sums that its terms share taken outside."""
    weights: dict[Fraction, float] = {}
    for weight, term in terms:
        weights[term] = weights.get(term, 0.0) + weight
    terms = [(weight, term) for term, weight in weights.items() if weight]
    if len(terms) < 2:
        return terms[0][1] if terms and terms[0][0] == 1 else Fraction((Combination(tuple(terms)),))
    first = terms[0][1]
    above = tuple(part for part in first.above if all(part in term.above for _, term in terms))
    below = tuple(part for part in first.below if all(part in term.below for _, term in terms))
    shared = Fraction(above, below)
    terms = [(weight, term / shared) for weight, term in terms]
    sums = [term.above[0] for _, term in terms if len(term.above) == 1 and not term.below]
    alike = [part for part in sums if isinstance(part, Summation)]
    if len(alike) == len(terms) and len({part.symbols for part in alike}) == 1:
        body = combined([(weight, part.body) for (weight, _), part in zip(terms, alike, strict=True)])
        return shared * Fraction((Summation(alike[0].symbols, body),))
    return shared * Fraction((Combination(tuple(terms)),))


def _marginalised(symbol: Symbol, holders: list[Part]) -> list[Part] | None:
    """By the chain rule: the sum over m of P(y | m, x) P(m | x) is P(y | x)."""
    if len(holders) == 1 and isinstance(inner := holders[0], Summation):  # the order of two sums is free
        swapped = summed([symbol], inner.body)
        if any(isinstance(part, Summation) and symbol in part.symbols for part in swapped.above):
            return None
        swapped = summed(inner.symbols, swapped)
        return None if swapped.below else list(swapped.above)
    chances = [part for part in holders if isinstance(part, Chance) and not part.is_mean]
    if len(chances) < len(holders) or len({chance.randomised for chance in chances}) != 1:
        return None
    diagram = chances[0].diagram
    settings = {pair for chance in chances for pair in (*chance.outcome, *chance.given)}
    values, outcomes = dict(settings), [name for chance in chances for name in chance.names]
    if len(values) < len(settings) or len(set(outcomes)) < len(outcomes) or symbol.name not in outcomes:
        return None
    conditions = values.keys() - outcomes
    known = set(conditions)
    for chance in sorted(chances, key=lambda chance: len(diagram.earlier(chance.names[-1]))):
        own = dict(chance.given).keys()
        if not (own <= known and diagram.separates(chance.names, known - own, own)):
            return None
        known.update(chance.names)
    outcome = tuple((name, values[name]) for name in diagram.ordered(outcomes) if name != symbol.name)
    given = tuple((name, values[name]) for name in diagram.ordered(conditions))
    return [pruned(replace(chances[0], outcome=outcome, given=given))] if outcome else []


def _averaged(symbol: Symbol, holders: list[Part]) -> list[Part] | None:
    """The sum over y of y P(y | x) is E[Y | x]."""
    match [part for part in holders if part != Quantity(symbol)]:
        case [Chance() as chance] if len(holders) == 2 and chance.outcome == ((symbol.name, symbol),):
            return [replace(chance, is_mean=True)]
    return None
