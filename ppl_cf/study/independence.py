"""Test the conditional independences that a graph implies."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtrc

from ppl_cf.data.rows import group
from ppl_cf.errors import RefutedError, listing
from ppl_cf.graphs.diagram import Diagram, Names, diagram_of
from ppl_cf.study.samples import Sample

# The chance of refuting a correct graph, here and again in the fit of the districts.
FALSE_ALARM = 0.002
_MAX_PARTNERS = 30


def check_independences(diagram: Diagram, samples: Sequence[Sample]) -> bool:
    """Raise if one fails beyond sampling error, and say whether all hold exactly."""
    results = [(*_test(sample, *claim), sample, claim) for sample in samples for claim in _claims(diagram, sample)]
    failed = [result for result in results if result[0] * len(results) < FALSE_ALARM]
    if failed:
        p_value, _, sample, (name, others, given) = min(failed, key=lambda r: (len(r[3][1]), r[0], -r[1]))
        raise refuted(
            f"The graph says that {name!r} is independent of {listing(others)}"
            f"{f' given {listing(given)}' if given else ''}, but in {sample.title} it is not",
            p_value,
            [sample],
            "Add the edge or the hidden cause (<->) that links them.",
        )
    return all(statistic < 1e-6 for _, statistic, _, _ in results)


def refuted(finding: str, p_value: float, samples: Sequence[Sample], remedy: str) -> RefutedError:
    """The error for a failed test."""
    if any(sample.shares for sample in samples):
        return RefutedError(
            f"{finding}. {remedy} Fractional weights are shares, which are taken as exact: if they come from a "
            "sample, give its counts, or pass sampling weights as survey_weights=."
        )
    return RefutedError(f"{finding} (p {'< 1e-12' if p_value < 1e-12 else f'= {p_value:.1g}'}). {remedy}")


def _claims(diagram: Diagram, sample: Sample) -> Iterator[tuple[str, Names, Names]]:
    """Each variable against all earlier ones, and against them one by one, which needs fewer rows."""
    diagram = _as_seen(diagram, sample)
    for name in sample.natural(list(diagram.parents)):
        earlier = diagram.earlier(name)
        blanket = diagram.blanket(name, set(earlier))
        rest = tuple(other for other in earlier[:-1] if other not in blanket)
        if len(rest) > 1:
            yield name, rest, blanket
        partners = [other for other in earlier[:-1] if other not in diagram.parents[name]]
        for other in partners[-_MAX_PARTNERS:]:
            given = diagram.blanket(name, diagram.ancestors([name, other])) if diagram.hidden else blanket
            if other not in given:
                yield name, (other,), given


def _as_seen(diagram: Diagram, sample: Sample) -> Diagram:
    """The graph of a table's complete columns. Selection links all of its causes."""
    trial = diagram.randomised(sample.randomised)
    linked = {member for name in trial.ancestors(sample.selected) for member in trial.district(name)}
    unseen = {name for name in trial.parents if name not in sample.codes or name in sample.incomplete}
    return diagram_of(trial.parents, [*trial.hidden, linked]).without(unseen) if unseen else trial


def _test(sample: Sample, name: str, others: Names, given: Names) -> tuple[float, float]:
    """The p-value and statistic of a chi-square test that stays safe in sparse tables.

    In a thin stratum the likelihood ratio is too large on average, and Pearson's statistic, whose mean is
    exact once scaled by (n - 1) / n, has too long a tail. Each stratum adds the smaller of the two.
    """
    table = sample.marginal([*given, *others, name])
    counts, (strata, _) = table.counts, table.grouped(given)
    totals = np.bincount(strata, counts)
    expected, freedom = 1 / totals[strata], np.ones(len(totals))
    for side in (others, (name,)):
        groups, examples = group([strata, *(table.codes[member] for member in side)], len(counts))
        expected = expected * np.bincount(groups, counts)[groups]
        freedom *= np.bincount(strata[examples]) - 1
    ratio = 2 * np.bincount(strata, counts * np.log(counts / expected))
    pearson = np.bincount(strata, counts * (counts / expected - 1)) * np.maximum(1 - 1 / totals, 0)
    statistic = max(float(np.minimum(ratio, pearson).sum()), 0.0) / table.design_effect
    return (float(chdtrc(freedom.sum(), statistic)) if freedom.any() else 1.0), statistic
