"""The distribution nearest to the data that a district's response functions can produce.

The likelihood splits by district (Tian's c-factors), and each row counts towards one response of each.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from ppl_cf.bounds.likelihood import ConcaveLikelihood
from ppl_cf.bounds.linear import Region
from ppl_cf.bounds.polytope import Polytope
from ppl_cf.bounds.responses import MAX_RESPONSES, Response, response_of, too_large
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.study.samples import Sample


@dataclass(frozen=True, eq=False)
class Tally:
    """A response that one table shows, with its count and its probability in that table alone."""

    response: Response
    count: float
    variance: float
    share: float
    sample: Sample


@dataclass(frozen=True, eq=False)
class DistrictFit:
    """The most likely probabilities of the responses that were seen in a district."""

    district: Names
    tallies: list[Tally]
    probabilities: dict[Response, float]  # zero where a response was seen but is forbidden
    deviance: float = 0.0
    p_value: float = 1.0

    @property
    def counts(self) -> dict[Response, float]:
        return _pooled(self.tallies)


def tally(
    diagram: Diagram, district: Names, samples: Sequence[Sample], sizes: Mapping[str, int]
) -> tuple[list[Tally], int]:
    """The responses that the tables show, and the number of free parameters in their shares."""
    tallies, parameters = [], 0
    for sample in samples:
        if not (names := sample.natural(district)):
            continue
        table = sample.marginal(diagram.family(names))
        if len(table.counts) > MAX_RESPONSES:
            raise too_large(diagram.family(names))
        trial, shares = diagram.randomised(sample.randomised), np.ones(len(table.counts))
        for name in names:
            blanket = trial.blanket(name, sample.codes.keys() & trial.earlier(name))
            shares *= table.totals([*blanket, name]) / table.totals(blanket)
            parameters += len(table.grouped(blanket)[1]) * (sizes[name] - 1)
        for row, *numbers in zip(table.rows(), table.counts, table.variances, shares, strict=True):
            count, variance, share = map(float, numbers)
            tallies.append(Tally(response_of(diagram, names, row), count, variance, share, sample))
    return tallies, parameters


def fit_district(
    diagram: Diagram,
    district: Names,
    samples: Sequence[Sample],
    sizes: Mapping[str, int],
    forbidden: Collection[Response],
) -> DistrictFit:
    """Take the tables' own shares if response functions can produce them, else maximise the likelihood."""
    tallies, parameters = tally(diagram, district, samples, sizes)
    shares = {entry.response: entry.share for entry in tallies}
    if not forbidden and len(district) == 1 and len({entry.sample for entry in tallies}) <= 1:
        return DistrictFit(district, tallies, shares)

    polytope = Polytope(shares, sizes, forbidden)
    rows = polytope.rows(list(shares))
    possible = rows.sum(axis=1) > 0
    if not (possible.all() and polytope.has_points):
        return DistrictFit(district, tallies, dict(zip(shares, possible.astype(float), strict=True)), np.inf, 0.0)
    agree = all(abs(entry.share / shares[entry.response] - 1) < 1e-9 for entry in tallies)
    if not tallies or (agree and Region.of(polytope, shares).minimise(np.zeros(polytope.size)) is not None):
        return DistrictFit(district, tallies, shares)

    likelihood = ConcaveLikelihood(polytope.equalities, polytope.totals, rows, np.array([*_pooled(tallies).values()]))
    point, support = likelihood.maximise()
    fitted = dict(zip(shares, (rows @ point).tolist(), strict=True))
    deviance = max(0.0, 2 * sum(entry.count * np.log(entry.share / fitted[entry.response]) for entry in tallies))
    # As many degrees of freedom as there are constraints that bind at the fit.
    freedom = max(1, parameters - likelihood.dimension(support))
    statistic = deviance / max(entry.variance / entry.count for entry in tallies)
    return DistrictFit(district, tallies, fitted, deviance, float(chdtrc(freedom, statistic)))


def _pooled(tallies: list[Tally]) -> dict[Response, float]:
    counts: dict[Response, float] = defaultdict(float)
    for entry in tallies:
        counts[entry.response] += entry.count
    return counts
