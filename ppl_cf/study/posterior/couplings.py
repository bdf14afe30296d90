"""A prior for a variable with too many response functions to list, whose posterior is drawn exactly.

The data show only the variable's probabilities at each value of its parents. These get Dirichlet priors of their own.
How one unit's responses go together is then drawn at random: units come in a few kinds, which each value of the
parents ranks in a new order, and a unit responds with the quantile of its rank.
"""

import numpy as np

from ppl_cf.study.posterior.hamiltonian import normalised

# Fewer kinds spread a joint response more widely between its bounds. Two binary responses then have a
# correlation of about 0 +/- 0.4.
KINDS = 8


def functions_needed(contexts: int, size: int) -> int:
    """Ranks are cut between kinds, and between the values in each context."""
    return KINDS + contexts * (size - 1)


def coupled_draws(shapes: np.ndarray, count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Weights by draw and function, and codes by draw, function and context.

    `shapes` are those of the Dirichlet posteriors, by context and value.
    """
    contexts = len(shapes)
    cuts = normalised(generator.standard_gamma(shapes, (count, *shapes.shape))).cumsum(axis=-1)[..., :-1]
    # Units lie along [0, 1] by kind. In a context, a unit's rank is its place plus its kind's shift.
    widths = generator.dirichlet(np.ones(KINDS), count)[:, None]
    starts = widths.cumsum(axis=-1) - widths
    order = generator.random((count, contexts, KINDS)).argsort(axis=-1)
    ranked = np.take_along_axis(widths, order, axis=-1)
    floors = np.take_along_axis(ranked.cumsum(axis=-1) - ranked, order.argsort(axis=-1), axis=-1)
    shifts = floors - starts

    cut_kinds = np.where(floors[:, :, None] <= cuts[..., None], floors[:, :, None], -1).argmax(axis=-1)
    cut_places = cuts - np.take_along_axis(shifts, cut_kinds, axis=-1)
    edges = np.sort(np.hstack([starts[:, 0], cut_places.reshape(count, -1), np.ones((count, 1))]), axis=-1)
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    kinds = (middles[..., None] >= starts[..., 1:]).sum(axis=-1)
    codes = np.empty((*middles.shape, contexts), dtype=np.int8)
    for context in range(contexts):
        ranks = middles + np.take_along_axis(shifts[:, context], kinds, axis=-1)
        codes[..., context] = (ranks[..., None] > cuts[:, None, context]).sum(axis=-1)
    return normalised(np.diff(edges, axis=-1)), codes
