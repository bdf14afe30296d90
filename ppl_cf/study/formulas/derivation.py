"""Derive the formula for a query from the graph.

The query is split into factors by district, across all its worlds, as by Correa, Lee and Bareinboim. A factor that
reads each variable at one value is an effect of an intervention, which Tian and Pearl's algorithm identifies if
anything does.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise, product
from operator import mul

import numpy as np

from ppl_cf.bounds.expansion import check_defined, code_of
from ppl_cf.errors import TooLargeError, UndeterminedError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Term, Variable, all_variables, evaluate, summands, variables
from ppl_cf.results.formula import Formula
from ppl_cf.study.evidence import Evidence
from ppl_cf.study.formulas.expressions import (
    Chance,
    Fraction,
    Quantity,
    Symbol,
    Value,
    combined,
    pruned,
    summed,
    with_chances,
)
from ppl_cf.study.formulas.typesetting import Typesetter

# Past these, no one would read the formula.
MAX_CASES, MAX_VARIABLES = 256, 60
_OPEN, _INNER = -1, 1000  # the copies of a symbol that is left open, and of the first that a factor sums over

Values = Mapping[str, Value]
Kernel = Callable[[Values], Fraction]


def formula_for(evidence: Evidence, question: Question) -> Formula:
    """Try each table's regime first in turn, since what one table lacks another may show."""
    terms = [question.target, *question.evidence()]
    read = [variable for term in terms for variable in all_variables(term)]
    named = {name for variable in read for name in (variable.name, *dict(variable.world))}
    recorded = {name for sample in evidence.samples for name in (*sample.codes, *sample.selected)}
    diagram = evidence.diagram.without(evidence.diagram.parents.keys() - recorded - named)
    if len(diagram.ancestors(named)) > MAX_VARIABLES:
        raise TooLargeError(f"The query has more than {MAX_VARIABLES} causes, too many for a formula. Use .bounds().")
    regimes = list(dict.fromkeys(sample.randomised for sample in evidence.samples))
    obstacles = []
    for first in regimes:
        trials = {names: diagram.randomised(names) for names in (first, *regimes)}
        try:
            expression = _Derivation(evidence, diagram, trials).mean(question)
        except UndeterminedError as obstacle:
            obstacles.append(obstacle)
            continue
        text, latex = (Typesetter(evidence.levels, latex).formula(expression) for latex in (False, True))
        return Formula(question.text, text, latex)
    raise UndeterminedError(
        f"The graph gives no formula for {question.text}: {obstacles[0]}. Use .bounds() for the range of answers, "
        "which assumptions or the tables' own values may narrow to a point."
    )


@dataclass(frozen=True, eq=False)
class _Derivation:
    evidence: Evidence
    diagram: Diagram
    trials: Mapping[Names, Diagram]  # by what was randomised, in order of preference

    def mean(self, question: Question) -> Fraction:
        events = question.evidence()
        cases = list(self.cases(Constant(1.0), events))
        if not cases:
            raise question.impossible(np.ones(1, dtype=bool))
        chance = combined(cases)
        terms = [
            (weight * value, term / chance)
            for weight, part in summands(question.target)
            for value, term in self.cases(part, events)
        ]
        return with_chances(combined(terms), self.as_recorded)

    def cases(self, target: Term, events: Sequence[Term]) -> Iterator[tuple[float, Fraction]]:
        """The target's value and its probability, for each way that the variables read can meet the events."""
        levels = self.evidence.levels
        averaged = target if isinstance(target, Variable) and levels[target.name].numbers != (0, 1) else None
        direct = [variable for term in (*events, *([] if averaged else [target])) for variable in variables(term)]
        settings = [pair for term in (*events, target) for variable in all_variables(term) for pair in variable.world]
        direct += [read for name, term in settings if not _is_copy(name, term) for read in variables(term)]
        read = list(dict.fromkeys(direct))
        if math.prod(self.evidence.sizes[variable.name] for variable in read) > MAX_CASES:
            raise TooLargeError(f"The query has more than {MAX_CASES} cases, too many for a formula. Use .bounds().")
        for codes in product(*(range(self.evidence.sizes[variable.name]) for variable in read)):
            unit = _Unit(self.evidence, self.diagram, dict(zip(read, codes, strict=True)))
            value = 1.0 if averaged else unit.number(target)
            if not (value and all(unit.number(event) for event in events) and unit.follow(averaged)):
                continue
            check_defined(value)
            fraction = self.probability(unit)
            if averaged and isinstance(outcome := unit.values[averaged], Symbol):
                fraction = Fraction((Quantity(outcome),)) * fraction
            elif averaged:
                value = levels[averaged.name].numbers[outcome]  # type: ignore[index]
            yield value, summed([value for value in unit.responses.values() if isinstance(value, Symbol)], fraction)

    def probability(self, unit: "_Unit") -> Fraction:
        fraction = Fraction()
        for district in self.diagram.districts({name for name, _ in unit.responses}):
            values: dict[str, Value] = {}
            for (name, inputs), own in unit.responses.items():
                pairs = (*zip(self.diagram.parents[name], inputs, strict=True), (name, own))
                for other, value in pairs if name in district else ():
                    if values.setdefault(other, value) != value:
                        raise UndeterminedError(
                            f"it needs the response of {listing(district)} when one unit has two values of {other!r}, "
                            "and no table, not even a trial's, shows a unit in two worlds"
                        )
            fraction *= self.factor(district, values)
        return fraction

    def factor(self, names: Names, values: Values) -> Fraction:
        """The probability of some variables' values, when all others are set."""
        obstacle = f"every table randomises one of {listing(names)}"
        for randomised, diagram in self.trials.items():
            if set(names) & set(randomised):
                continue
            steps = diagram.identifying_steps(names, diagram.district(names[0]))
            if steps[-1] != names:
                others = [name for name in steps[-1] if name not in names]
                obstacle = (
                    f"hidden causes link {listing(names)} to {listing(others)}, which also cause"
                    f"{'s' * (len(others) == 1)} {'it' if len(names) == 1 else 'them'}, in a way that no adjustment "
                    "undoes (a hedge)"
                )
                continue
            kernel = _district_kernel(diagram, steps[0], randomised)
            for at, (whole, kept) in enumerate(pairwise(steps)):
                dropped = [name for name in whole if name not in kept]
                kernel = _margin(kernel, dropped) if at % 2 == 0 else _part(kernel, whole, kept)
            return kernel({**{name: Symbol(name, _OPEN) for name in diagram.parents}, **values})
        raise UndeterminedError(obstacle)

    def as_recorded(self, chance: Chance) -> Chance:
        """The probability among the rows that show it, if the graph says that they stand for all."""
        given = dict(chance.given)
        for sample in self.evidence.samples:
            needed = {*chance.names, *(name for name in given if name not in sample.selected or given[name] != 1)}
            gappy = needed & sample.incomplete
            if (
                sample.randomised != chance.randomised
                or needed - sample.codes.keys()
                or gappy - sample.indicators.keys()
            ):
                continue
            flags = {*sample.selected, *(sample.indicators[name] for name in gappy)}
            clash = flags.intersection(chance.names) or any(given.get(flag, 1) != 1 for flag in flags)
            if not clash and chance.diagram.separates(chance.names, flags - given.keys(), given):
                return replace(chance, given=tuple((given | dict.fromkeys(sorted(flags), 1)).items()))
        term = Typesetter(self.evidence.levels, latex=False).chance(chance, [])
        raise UndeterminedError(
            f"it needs {term}, and every table lacks one of those columns, or has rows missing or selected in a way "
            "that may bias it"
        )


class _Unit:
    """One unit across the query's worlds: the codes of the variables read, and symbols for their other causes."""

    def __init__(self, evidence: Evidence, diagram: Diagram, codes: Mapping[Variable, int]) -> None:
        self.levels, self.diagram, self.codes = evidence.levels, diagram, codes
        self.values: dict[Variable, Value] = {}
        self.responses: dict[tuple[str, tuple[Value, ...]], Value] = {}  # by variable and parents' values

    def number(self, term: Term) -> float:
        return float(evaluate(term, lambda read: np.array(self.levels[read.name].numbers[self.codes[read]])))

    def follow(self, also: Variable | None) -> bool:
        """Find the responses that the unit shows. False if it would need two replies to one context."""
        needed: dict[Variable, None] = {}

        def visit(variable: Variable) -> None:
            if variable not in needed:
                for source in self.sources(variable):
                    visit(source)
                needed[variable] = None

        for variable in (*self.codes, *([also] if also else [])):
            visit(variable)
        for name in self.diagram.parents:
            copies = [variable for variable in needed if variable.name == name]
            natural = [variable for variable in copies if name not in dict(variable.world)]
            for variable in sorted(natural, key=lambda variable: variable not in self.codes):
                inputs = tuple(self.values[source] for source in self.sources(variable))
                value = self.codes.get(variable, Symbol(name, sum(other == name for other, _ in self.responses)))
                self.values[variable] = self.responses.setdefault((name, inputs), value)
            for variable in (variable for variable in copies if variable not in natural):
                setting, numbers = dict(variable.world)[name], np.array(self.levels[name].numbers)
                sources = self.sources(variable)
                self.values[variable] = (
                    self.values[sources[0]]
                    if sources
                    else int(code_of(name, numbers, np.array([self.number(setting)]))[0])
                )
        return all(self.values[variable] == code for variable, code in self.codes.items())

    def sources(self, variable: Variable) -> list[Variable]:
        setting = dict(variable.world).get(variable.name)
        if setting is None:
            return [Variable(parent, variable.world) for parent in self.diagram.parents[variable.name]]
        return list(variables(setting)) if _is_copy(variable.name, setting) else []


def _is_copy(name: str, setting: Term) -> bool:
    """Whether a variable is set to its own value in another world, as a mediator is."""
    return isinstance(setting, Variable) and setting.name == name


def _district_kernel(diagram: Diagram, district: Names, randomised: Names) -> Kernel:
    def kernel(values: Values) -> Fraction:
        chances = []
        for name in district:
            blanket = diagram.ordered({*diagram.blanket(name, diagram.earlier(name)), *randomised})
            given = tuple((other, values[other]) for other in blanket)
            chances.append(pruned(Chance(((name, values[name]),), given, randomised, diagram)))
        return Fraction(tuple(chances))

    return kernel


def _margin(kernel: Kernel, names: Sequence[str]) -> Kernel:
    def margin(values: Values) -> Fraction:
        symbols = {}
        for name in names:
            outer = values[name]
            symbols[name] = Symbol(name, max(_INNER, outer.copy + 1) if isinstance(outer, Symbol) else _INNER)
        return summed(list(symbols.values()), kernel({**values, **symbols}))

    return margin


def _part(kernel: Kernel, names: Names, district: Names) -> Kernel:
    def part(values: Values) -> Fraction:
        places = [at for at, name in enumerate(names) if name in district]
        conditionals = (_margin(kernel, names[at + 1 :])(values) / _margin(kernel, names[at:])(values) for at in places)
        return reduce(mul, conditionals)

    return part
