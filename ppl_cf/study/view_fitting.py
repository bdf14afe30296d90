"""The distribution nearest to imperfect tables, and the equations that it sets on the responses."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from ppl_cf.bounds.likelihood import ConcaveLikelihood
from ppl_cf.bounds.linear import Region
from ppl_cf.bounds.local_search import CurvedLikelihood
from ppl_cf.bounds.polynomial import Polynomial, Polynomials
from ppl_cf.bounds.polytope import Polytope
from ppl_cf.bounds.responses import Response
from ppl_cf.study.views import Views

# A likelihood that is not concave can have several peaks. A poor fit is looked at again before it refutes a graph.
_STARTS, _STARTS_IF_POOR, _POOR = 4, 24, 0.05
_NEARLY_EXACT = 0.1  # deviance
_NUDGE = 1e-3  # back inside, since the search may stop on a face that the exact fit is not on


@dataclass(frozen=True, eq=False)
class ViewFit:
    """The most likely probabilities of the events that the tables show."""

    views: Views
    values: np.ndarray  # the probabilities of the responses, in one model that fits
    fitted: np.ndarray  # by event; zero where one was seen but is forbidden
    deviance: float = 0.0
    p_value: float = 1.0

    def equations(self) -> list[Polynomial]:
        """Polynomials that are zero in just the models that fit as well."""
        events, equations = self.views.events, []
        pairs = [(event.chance, event.given) for event in events]
        for stratum in self.views.strata:
            # Only if the rows seen take up all the probability do they determine the rest.
            seen = sum(events[at].chance(self.values) for at in stratum.events)
            if seen >= stratum.whole(self.values) * (1 - 1e-9):
                pairs += stratum.implied
        for chance, given in pairs:
            share = chance(self.values) / given(self.values)
            equations.append(Polynomial.sum_of([chance, given.times(-share)]))
        return equations


def fit_views(views: Views, forbidden: Collection[Response]) -> ViewFit:
    """Maximise the likelihood of the events."""
    polytope = Polytope(views.responses, views.sizes, forbidden)
    rows, events = polytope.rows(views.responses), views.events
    chances, givens = Polynomials([event.chance for event in events]), Polynomials([event.given for event in events])
    counts, shares = np.array([event.count for event in events]), np.array([event.share for event in events])
    possible = chances(rows.sum(axis=1)) > 0
    if not (possible.all() and polytope.has_points):
        return ViewFit(views, np.zeros(len(views.responses)), possible.astype(float), np.inf, 0.0)

    def assess(point: np.ndarray, dimension: int) -> ViewFit:
        values = rows @ point
        fitted = np.maximum(chances(values), 1e-300) / np.maximum(givens(values), 1e-300)
        deviance = max(0.0, 2 * float(counts @ np.log(shares / fitted)))
        # In sparse tables the deviance is too large on average, and Pearson's statistic has too long a tail.
        statistic = min(deviance, max(0.0, float(counts @ (shares / fitted - 1))))
        statistic /= max(event.variance / event.count for event in events)
        return ViewFit(views, values, fitted, deviance, float(chdtrc(max(1, views.parameters - dimension), statistic)))

    if chances.are_linear and not givens.degree:
        matrix = (chances.jacobian(np.zeros(len(views.responses))) @ rows).tocsr()
        region = Region.where(polytope, matrix, shares)
        if (point := region.minimise(np.zeros(polytope.size))) is not None:
            return ViewFit(views, rows @ (point * region.units), shares)
        likelihood = ConcaveLikelihood(polytope.equalities, polytope.totals, matrix, counts)
        point, support = likelihood.maximise()
        return assess(point, likelihood.dimension(support))

    curved, fits = CurvedLikelihood(polytope, rows, chances, givens, counts), []
    generator = np.random.default_rng(0)
    for start in range(1, _STARTS_IF_POOR + 1):
        inside = polytope.random_point(generator)
        point = curved.maximise(inside)
        fits.append(assess(point, curved.dimension(point, curved.support(point))))
        for near in (point, point + _NUDGE * (inside - point)) if fits[-1].deviance < _NEARLY_EXACT else ():
            if (exact := curved.meeting(near, np.log(shares))) is not None:
                return ViewFit(views, rows @ exact, shares)
        best = min(fits, key=lambda fit: fit.deviance)
        if start >= _STARTS and best.p_value > _POOR:
            break
    return best
