"""Choose a prior for each district of a study, and give it its data."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ppl_cf.bounds.polynomial import Polynomials
from ppl_cf.bounds.responses import Response, names_in
from ppl_cf.errors import ModelError, QueryError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.study.bounding.sampling_error import allowance
from ppl_cf.study.evidence import Case, Evidence
from ppl_cf.study.posterior.couplings import KINDS
from ppl_cf.study.posterior.projections import strata_of
from ppl_cf.study.posterior.response_model import (
    MAX_FUNCTIONS,
    CoupledDistrict,
    District,
    Functions,
    ResponseModel,
    count_functions,
)
from ppl_cf.study.views import Views, views_of

# A flat prior on K functions weighs as much as K rows and soon drowns the data, so its weight is capped.
PRIOR_ROWS = 16
# Chains over more functions than a binary variable has with three binary parents take minutes.
_MANY_FUNCTIONS = 256


@dataclass(frozen=True, eq=False)
class StudyPriors:
    """A study's model, and what it assumes."""

    model: ResponseModel
    notes: list[str]
    tied: list[District]  # those whose likelihood does not split, and is that of `views`
    views: Views | None


def priors_for(evidence: Evidence, concentration: float | None) -> StudyPriors:
    """The model of a study's graph and assumptions."""
    if concentration is not None and not (isinstance(concentration, numbers.Real) and 1e-3 <= concentration <= 1e6):
        raise QueryError(f"concentration must be a number from 0.001 to 1e6, such as 1.0; got {concentration!r}.")
    case = _only_case(evidence)
    views = views_of(evidence.diagram, evidence.samples, evidence.sizes, stratify=False) if evidence.obscured else None
    diagram, sizes = (views.diagram, views.sizes) if views else (evidence.diagram, evidence.sizes)
    counts = {response: count for fit in case.fits for response, count in fit.counts.items()}
    if views and (separate := _counts_of(views)) is not None:
        counts, views = counts | separate, None

    restricted = {*names_in(*case.forbidden), *(views.names if views else ())}
    plain = [members for members in diagram.districts() if len(members) == 1 and members[0] not in restricted]
    most = _MANY_FUNCTIONS if concentration is None else MAX_FUNCTIONS
    coupled = plain if any(count_functions(diagram, members, sizes) > most for members in plain) else []

    districts: list[District | CoupledDistrict] = []
    notes, taken, tied = evidence.notes(), set(diagram.parents), []
    for members in diagram.districts():
        names = evidence.diagram.ordered(members)
        own = {response: count for response, count in counts.items() if names_in(response) <= set(members)}
        suffix = "_".join(names)
        while not taken.isdisjoint(sites := (f"theta_{suffix}", f"r_{suffix}", f"functions_{suffix}")):
            suffix += "_"
        taken.update(sites)
        if members in coupled and diagram.parents[members[0]]:
            districts.append(_coupled(sites, diagram, members, sizes, own, concentration))
            notes.append(
                f"a Dirichlet({districts[-1].concentration:.3g}) prior on {listing(names)} at each value of its "
                f"parents, with the responses of {KINDS} kinds of unit ranked at random"
            )
            continue
        functions = Functions.of(diagram, members, sizes, case.forbidden)
        weight = float(concentration or min(1.0, PRIOR_ROWS / len(functions)))
        district = District(*sites[:2], functions, weight, functions.rows(own), np.array([*own.values()]))
        if views and members[0] in views.names:
            if set(views.names) == set(names) and (linear := _with_linear_events(district, views)):
                district = linear
            else:
                tied.append(district)
        elif concentration is None and len(functions) > _MANY_FUNCTIONS and not district.is_conjugate:
            district = replace(district, strata=strata_of(diagram, [*own], district.rows, district.counts, weight))
        districts.append(district)
        gaps = " and of what is missing" * (names != members)
        notes.append(f"a Dirichlet({weight:.3g}) prior on the {len(functions):,} responses of {listing(names)}{gaps}")
        if district.strata:
            notes[-1] += " for what the tables show of them, and a random guess scaled to fit for the rest"
        if not evidence.diagram.has_one_cause(names):
            notes.append(f"one hidden cause of {listing(names)}, in place of the graph's several")
    values = {name: levels.numbers for name, levels in evidence.levels.items()}
    return StudyPriors(ResponseModel(evidence.diagram, values, districts), notes, tied, views)


def _only_case(evidence: Evidence) -> Case:
    evidence.check_counted("a posterior")
    evidence.check_graph()
    cases, complete = evidence.cases(evidence.diagram, evidence.diagram.parents)
    if not complete or any(case.deviance - cases[0].deviance < 2 * allowance(0.99) for case in cases[1:]):
        raise ModelError(
            f"The assumptions {listing(evidence.assumptions)} can hold in several ways, and no one "
            "Dirichlet prior covers them. State them edge by edge, as in 'M(X=1) >= M(X=0)' and 'Y(M=1) >= "
            "Y(M=0)', or use .bounds()."
        )
    return cases[0]


def _counts_of(views: Views) -> dict[Response, float] | None:
    """Counts of responses, if every event's probability is a plain product of theirs, as when gaps are at random."""
    counts: dict[Response, float] = defaultdict(float)
    for event in views.events:
        if len(event.chance.weights) > 1 or event.given.degree:
            return None
        for at in event.chance.used():
            counts[views.responses[at]] += event.count
    return counts


def _with_linear_events(district: District, views: Views) -> District | None:
    """The district with the events as its data, if each is just a set of its functions."""
    chances = Polynomials([event.chance for event in views.events])
    if not chances.are_linear or any(event.given.degree for event in views.events):
        return None
    rows = chances.jacobian(np.zeros(len(views.responses))) @ district.functions.rows(views.responses)
    return replace(district, rows=rows, counts=np.array([event.count for event in views.events]))


def _coupled(
    sites: tuple[str, str, str],
    diagram: Diagram,
    members: Names,
    sizes: Mapping[str, int],
    counts: Mapping[Response, float],
    concentration: float | None,
) -> CoupledDistrict:
    (name,) = members
    shape = [sizes[variable] for variable in (*diagram.parents[name], name)]
    CoupledDistrict.check_size(name, shape)
    table = np.zeros(shape)
    for ((cell, code),), count in counts.items():
        table[(*cell.context, code)] = count
    return CoupledDistrict(*sites, name, float(concentration or min(1.0, PRIOR_ROWS / math.prod(shape))), table)
