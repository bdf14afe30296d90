"""An expression as text or as LaTeX."""

import re
from collections.abc import Mapping

from ppl_cf.study.formulas.expressions import (
    Chance,
    Combination,
    Fraction,
    Part,
    Quantity,
    Summation,
    Symbol,
    Value,
    symbols_in,
)
from ppl_cf.study.labels import Levels

_LATEX_NAMES = {"\\": "backslash", "^": "wedge", "~": "sim", "<": "lt", ">": "gt"}


class Typesetter:
    """Writes expressions over a study's variables."""

    def __init__(self, levels: Mapping[str, Levels], latex: bool) -> None:
        self.levels, self.latex = levels, latex

    def formula(self, fraction: Fraction) -> str:
        left_open = sorted(symbols_in(fraction))
        text = self.fraction(fraction, left_open)
        if not left_open:
            return text
        names = ", ".join(self.symbol(symbol, left_open) for symbol in left_open)
        return rf"{text} \quad \text{{for any }} {names}" if self.latex else f"{text}, for any {names}"

    def fraction(self, fraction: Fraction, scope: list[Symbol]) -> str:
        above = self.product(fraction.above, scope)
        if not fraction.below:
            return above
        below = self.product(fraction.below, scope)
        if self.latex:
            return rf"\frac{{{above}}}{{{below}}}"
        sides = zip((above, below), (fraction.above, fraction.below), strict=True)
        return " / ".join(text if len(parts) < 2 and not _has_sum(parts) else f"({text})" for text, parts in sides)

    def product(self, parts: tuple[Part, ...], scope: list[Symbol]) -> str:
        """A sum reaches to the end of its product, so sums come last, and all but the last are bracketed."""
        parts = tuple(sorted(parts, key=lambda part: [Quantity, Chance, Combination, Summation].index(type(part))))
        texts = []
        for at, part in enumerate(parts):
            text = self.part(part, scope)
            open_ended = isinstance(part, Summation) and at < len(parts) - 1
            texts.append(self.bracketed(text) if open_ended or (isinstance(part, Combination) and parts[1:]) else text)
        return (r" \, " if self.latex else " ").join(texts) or "1"

    def part(self, part: Part, scope: list[Symbol]) -> str:
        match part:
            case Quantity(symbol):
                return self.symbol(symbol, scope)
            case Summation(symbols, body):
                scope = [*scope, *symbols]
                over, text = ",".join(self.symbol(symbol, scope) for symbol in symbols), self.fraction(body, scope)
                if len(body.above) == 1 and not body.below and isinstance(body.above[0], Combination):
                    text = self.bracketed(text)
                return rf"\sum_{{{over}}} {text}" if self.latex else f"Σ_{{{over}}} {text}"
            case Combination(terms):
                texts = []
                for weight, term in terms:
                    text = self.fraction(term, scope)
                    if any(isinstance(inner, Combination) for inner in term.above):
                        text = self.bracketed(text)
                    if abs(weight) != 1:
                        text = f"{abs(weight):.10g}" + f" {text}" * (text != "1")
                    texts.append(f"{'-' if weight < 0 else '+'} {text}")
                return " ".join(texts).removeprefix("+ ") or "0"
        return self.chance(part, scope)

    def chance(self, chance: Chance, scope: list[Symbol]) -> str:
        conditions = []
        for name, value in chance.given:
            text = self.setting(name, value, scope)
            conditions.append(f"{self.name('do')}({text})" if name in chance.randomised else text)
        given = ((r" \mid " if self.latex else " | ") + ", ".join(conditions)) * bool(conditions)
        if chance.is_mean:
            return f"E[{self.name(chance.names[0])}{given}]"
        return f"P({', '.join(self.setting(name, value, scope) for name, value in chance.outcome)}{given})"

    def setting(self, name: str, value: Value, scope: list[Symbol]) -> str:
        if isinstance(value, Symbol):
            return self.symbol(value, scope)
        shown = self.levels[name].show(value)
        return f"{self.name(name)}={self.name(shown) if self.levels[name].labels else shown}"

    def symbol(self, symbol: Symbol, scope: list[Symbol]) -> str:
        """A variable's name, in lower case if it is a letter, with a prime for each other value of it in scope."""
        name, copies = symbol.name, [other for other in dict.fromkeys([*scope, symbol]) if other.name == symbol.name]
        letter = name.lower() if len(name) == 1 and name.lower() not in self.levels else name
        return self.name(letter) + "'" * copies.index(symbol)

    def name(self, name: str) -> str:
        if not self.latex or (len(name) == 1 and name.isalpha()):
            return name
        name = re.sub(
            r"[\\^~<>{}$&#%_]",
            lambda found: rf"}}\{_LATEX_NAMES.get(found[0], found[0])}\text{{",
            name,
        )
        return rf"\text{{{name}}}"

    def bracketed(self, text: str) -> str:
        return rf"\left[{text}\right]" if self.latex else f"[{text}]"


def _has_sum(parts: tuple[Part, ...]) -> bool:
    return any(isinstance(part, Summation | Combination) for part in parts)
