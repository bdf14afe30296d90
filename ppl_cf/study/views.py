"""Imperfect tables as coarsened views of the full distribution.

A row with a value missing, a column left out, or a place in a selected sample is still an event. Its probability is
a sum over what it does not show, and so a polynomial in the probabilities of responses. Districts that every table
shows in full factor out of it, and are fitted on their own.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from ppl_cf.bounds.local_search import check_searchable
from ppl_cf.bounds.polynomial import ONE, Polynomial
from ppl_cf.bounds.responses import MAX_RESPONSES, Response, response_of, too_large
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.study.samples import MISSING, Sample

MAX_TERMS = 200_000
# A column that is no cause of a missing value narrows its bounds as an instrument would. In thinner or more
# numerous strata than these, it would mostly be noise that did the narrowing.
_ROWS_A_STRATUM, _MAX_STRATA = 100, 32

Codes = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class SeenEvent:
    """What some rows of a table show. Its probability in that table is `chance / given`."""

    chance: Polynomial
    given: Polynomial
    count: float
    variance: float
    share: float  # in that table alone
    sample: Sample
    codes: Codes


class Stratum(NamedTuple):
    """The events that have the same values of everything they are conditional on."""

    events: list[int]
    whole: Polynomial  # the chance of any event of this kind, seen or not
    implied: list[tuple[Polynomial, Polynomial]]  # further ratios that the events determine, and solvers prefer


@dataclass(frozen=True, eq=False)
class Views:
    """All that the tables show of the districts that some table obscures."""

    diagram: Diagram  # with a node for each table's unexplained gaps
    sizes: Mapping[str, int]
    names: Names
    responses: list[Response]  # what the polynomials read
    events: list[SeenEvent]
    strata: list[Stratum]
    parameters: int  # how many of the shares are free
    loose: frozenset[str]  # variables about which some evidence was set aside


def obscured(diagram: Diagram, samples: Iterable[Sample]) -> Names:
    """The variables of every district that some table does not show in full."""
    names = {name for sample in samples for name in sample.obscured(diagram)}
    return diagram.ordered({member for name in names for member in diagram.district(name)})


def views_of(diagram: Diagram, samples: Sequence[Sample], sizes: Mapping[str, int], stratify: bool = True) -> Views:
    """Write each row of each table as a polynomial.

    `stratify` sets aside how common the causes of selection are, where only a prior could make that evidence.
    """
    builder = _ViewBuilder(diagram, obscured(diagram, samples), sizes, stratify)
    if sum(bool(sample.selected) for sample in samples) > 1:
        builder.loose.update(builder.names)  # that they are selected alike may go unused
    for sample in samples:
        if sample.natural(builder.names) or sample.selected:
            builder.add(sample)
    return Views(
        builder.diagram,
        builder.sizes,
        builder.names,
        list(builder.positions),
        builder.events,
        [stratum for stratum in builder.strata if stratum.events],
        builder.parameters,
        frozenset(builder.loose),
    )


class _ViewBuilder:
    def __init__(self, diagram: Diagram, names: Names, sizes: Mapping[str, int], stratify: bool) -> None:
        self.drawn = self.diagram = diagram
        self.names, self.sizes, self.stratify = names, dict(sizes), stratify
        self.positions: dict[Response, int] = {}
        self.events: list[SeenEvent] = []
        self.strata: list[Stratum] = []
        self.loose: set[str] = set()
        self.parameters = self.terms = 0

    def add(self, sample: Sample) -> None:
        table, gaps = self.columns_to_read(sample)
        if len(table.counts) > MAX_RESPONSES:
            raise too_large(table.codes)
        own, causes = table.natural(self.names), self.sampled_on(table)
        stratified = causes is not None and self.stratify and not table.selected_share
        if stratified:
            self.loose.update(table.selected)
        strata_by = causes if causes and stratified else ()
        selection = {} if stratified else dict.fromkeys(table.selected, 1)
        base, conditions = [*selection, *strata_by], [*(name for name in table.codes if name not in own), *strata_by]
        shares, rows = self.shares(table, own, strata_by), table.rows()
        patterns = self.add_gap_node(table, gaps) if gaps else [{}] * len(rows)

        members = defaultdict(list)
        for at, row in enumerate(rows):
            members[tuple(row[name] for name in conditions)].append(at)
        for places in members.values():
            whole = self.chance(table, rows[places[0]] | selection, base)
            given = ONE if table.selected_share else whole
            unions = self.unions(table, [rows[at] | selection for at in places], base)
            stratum = Stratum([], whole, [(union, given) for union in unions])
            for at in places:
                codes = rows[at] | selection | patterns[at]
                shown = [*(name for name in own if name in rows[at]), *patterns[at]]
                if not (shown or selection):
                    continue
                stratum.events.append(len(self.events))
                chance, count = self.chance(table, codes, [*shown, *selection]), table.counts[at]
                self.events.append(SeenEvent(chance, given, count, table.variances[at], shares[at], sample, rows[at]))
                if causes and table.selected_share:  # selection cancels, however small its share
                    stratum.implied.append((self.chance(table, codes, shown), self.chance(table, codes, causes)))
            self.strata.append(stratum)
        if table.selected_share and table.selected_share < 1:
            self.add_unselected(sample, table.selected_share)

    def columns_to_read(self, sample: Sample) -> tuple[Sample, list[str]]:
        """The table over the columns that matter here, and those of them whose gaps no node explains."""
        columns = self.drawn.ordered(sample.codes)
        gaps = [name for name in columns if name in sample.incomplete and sample.indicators.get(name) not in columns]
        explaining = {sample.indicators.get(name) for name in sample.incomplete}
        needed = {*self.drawn.family(self.names), *explaining, *sample.randomised}
        if gaps and (others := set(columns) - needed):
            strata = len(sample.grouped([name for name in columns if name not in sample.incomplete])[1])
            if strata <= min(_MAX_STRATA, sample.counts.sum() / _ROWS_A_STRATUM):
                needed |= others
            else:
                self.loose.update(self.names)
        return sample.marginal([name for name in columns if name in needed]), gaps

    def sampled_on(self, table: Sample) -> Names | None:
        """The columns that alone decide selection, as the outcome does in a case-control study, if there are such.

        The table then shows the population given those columns; with an unknown share, it shows nothing else.
        """
        causes = {parent for name in table.selected for parent in self.drawn.parents[name]}
        alone = all(self.drawn.district(name) == (name,) for name in table.selected)
        childless = self.drawn.descendants(table.selected) == set(table.selected)
        if not (alone and childless and causes <= table.codes.keys() - table.incomplete):
            return None
        return table.natural(self.drawn.ordered(causes))

    def shares(self, table: Sample, own: Names, sampled_on: Names) -> np.ndarray:
        """Each row's share, with the factors of the other districts divided out."""
        # A value that can be missing comes after all that may hide it, and the causes of selection come first.
        early = self.drawn.ancestors(table.selected)
        order = sorted(table.codes, key=lambda n: (n not in table.randomised, n in table.incomplete, n not in early))
        shares = np.full(len(table.counts), table.selected_share or 1.0, dtype=float)
        for at, name in enumerate(order):
            if name in own:
                shares *= table.totals(order[: at + 1]) / table.totals(order[:at])
                self.parameters += len(table.grouped(order[:at])[1]) * (
                    self.sizes[name] - (name not in table.incomplete)
                )
        return shares * table.totals(table.randomised) / table.totals([*table.randomised, *sampled_on])

    def add_gap_node(self, table: Sample, gaps: list[str]) -> list[dict[str, int]]:
        """Add a node for which values are missing, which may depend on everything. Returns its code in each row.

        It shares the hidden cause of one district, and so adds no factor to the polynomials.
        """
        node = f"gaps {len(self.diagram.parents)} in {table.title}"
        flags = replace(table, codes={name: (table.codes[name] == MISSING).astype(int) for name in gaps})
        patterns, examples = flags.grouped(gaps)
        district = self.drawn.district(table.natural(self.names)[-1])
        parents = tuple(name for name in table.codes if name not in table.natural(district))
        self.diagram = Diagram(
            {**self.diagram.parents, node: parents}, (*self.diagram.hidden, frozenset({node, *district}))
        )
        self.sizes[node] = len(examples)
        return [{node: pattern} for pattern in patterns.tolist()]

    def add_unselected(self, sample: Sample, share: float) -> None:
        """The units that were left out, as rows that show nothing else."""
        settings = list(product((0, 1), repeat=len(sample.selected)))[:-1]
        rows = [dict(zip(sample.selected, codes, strict=True)) for codes in settings]
        chance = Polynomial.sum_of([self.chance(sample, row, sample.selected) for row in rows])
        count = sample.counts.sum() * (1 - share) / share
        self.events.append(SeenEvent(chance, ONE, count, count, 1 - share, sample, rows[0]))
        self.parameters += 1

    def unions(self, table: Sample, rows: list[dict[str, int]], base: list[str]) -> list[Polynomial]:
        """The chances of the first few columns alone. They add nothing, but are often linear where rows are not."""
        events: dict[frozenset, tuple[Codes, set[str]]] = {}
        for row in rows:
            shown = set(base)
            for name in table.natural(self.names):
                marker = table.indicators.get(name) if name in table.incomplete else name
                if name in row and marker in row:
                    shown = shown | {name, marker}.intersection(self.names)
                    events[frozenset((other, row[other]) for other in shown)] = row, shown
        return [self.chance(table, row, shown) for row, shown in events.values()]

    def chance(self, table: Sample, codes: Codes, shown: Iterable[str]) -> Polynomial:
        """The probability that `shown` have their codes, with other districts and a trial's arms held at theirs."""
        free = self.diagram.parents.keys() - (self.drawn.parents.keys() - self.names) - set(table.randomised)
        shown = set(shown)
        needed = self.diagram.ancestors(shown, within=free)
        summed = self.diagram.ordered(needed - shown)
        self.terms += math.prod(self.sizes[name] for name in summed)
        if self.terms > MAX_TERMS or len(self.positions) > MAX_RESPONSES:
            raise too_large(self.names)
        districts = dict.fromkeys(
            frozenset(needed.intersection(self.diagram.district(name))) for name in sorted(needed)
        )
        if len(districts) > 1:
            check_searchable(len(self.positions))
        terms = []
        for values in product(*(range(self.sizes[name]) for name in summed)):
            unit = {**codes, **dict(zip(summed, values, strict=True))}
            responses = [response_of(self.diagram, district, unit) for district in districts]
            terms.append([self.positions.setdefault(response, len(self.positions)) for response in responses])
        return Polynomial(np.ones(len(terms)), np.array(terms, dtype=int).reshape(len(terms), len(districts)))
