"""Make each arm's mean doubly robust, and give back what the cap on residuals took from it.

Residuals are weighted by inverse propensity, so their mean is what the surfaces miss had everyone been in that arm.
Each posterior draw is moved until it misses nothing, up to the sampling error of that mean (the one-step correction of
Yiu, Fong, Holmes and Rousseau, 2023). That error is read from the residuals themselves, by cluster, so averages get
intervals that hold whatever the noise is like.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtrit

from ppl_cf.effects.features.representation import CHUNK, Surface, chunks
from ppl_cf.effects.fitted.posterior import Correction, Posterior
from ppl_cf.effects.fitting.simple import fit_log_size
from ppl_cf.effects.searching.averaging import standard_draws
from ppl_cf.effects.searching.likelihood import Likelihood
from ppl_cf.effects.searching.rows import Rows

WILD = 4.0  # an excess of more than so many caps may as well be a typing error
_AGREEING_ROWS = 4.0  # wild rows move the mean once more than so many point the same way
_LEAST_TAIL_ROWS, _LEAST_TAIL_SHARE = 10, 0.1  # of the squared residuals: a lighter tail needs no pattern of its own
_TAIL_POWER = 1.0  # a tail's weight varies mostly by how many rows reach it, as a Poisson count does
_PROVEN_REACH = 2.3  # standard errors: an extrapolation that goes less far from its arm's level is not believed
_WIDENING = 1.07  # residuals are smaller than errors, and the features were chosen on these rows
_DRAWN_ROWS = 20_000  # enough to tell how each draw's mean differs from the others'


def fit_correction(
    posterior: Posterior, likelihood: Likelihood, rows: Rows, weight: np.ndarray, rng: np.random.Generator
) -> Correction:
    """For a `posterior` with no correction yet. `weight` is each row's inverse chance of being seen in its arm."""
    outcome, x, arm = posterior.outcome, rows.inputs, rows.arm
    predictors = posterior.predictors(x)
    means = outcome.mean(predictors)
    mean, relative = rows.own(means), rows.own(posterior.noise.relative(x))
    noise = posterior.noise.sd.mean(1)[arm] ** 2
    body = likelihood.capped(rows.y, mean, noise, relative**-2)
    excess = rows.y - mean - body
    parts = np.array([body, np.minimum(excess, 0), np.maximum(excess, 0)])
    size = outcome.noise_scale(mean) * relative + 1e-12
    weight = weight / np.bincount(arm, weight)[arm]
    levels = np.bincount(arm, weight * rows.own(predictors))
    tails = [_fit_tail(rows, tail / size, body / size, rng) for tail in parts[1:]]
    correction = Correction(tails, np.zeros(0), _pulls(posterior, x, levels, rng), levels)

    member = csr_array((weight, (arm, np.arange(len(arm)))))
    totals, errors = member @ parts.T, _sampling_errors(parts * weight, rows, weight, posterior.noise.sd.shape[1], rng)
    # An arm's residuals may by chance be too small, as where it has no events.
    variance = size if outcome.binary else noise * size**2
    lacking = np.maximum(member @ (weight * (variance - body**2)), 0)
    errors[:, 0] += np.sqrt(lacking)[:, None] * standard_draws(rows.arms, errors.shape[2], rng)
    # The surfaces are as unsure as the uncapped noise makes them, wild rows apart.
    heavy = (body + excess.clip(-WILD * np.abs(body), WILD * np.abs(body))) / size
    posterior.ensemble.widen(np.sqrt((heavy @ heavy + 1e-12) / ((body / size) @ (body / size) + 1e-12)))
    missed = _drawn_means(posterior, rows, weight, mean, rng)
    totals[:, 0] -= missed.mean(1)

    # Where the surfaces are right, their own mean is the better one. So the correction of the body counts only as far
    # as it exceeds its sampling error.
    held_back = totals[:, 0] * np.minimum(errors[:, 0].var(1) / (totals[:, 0] ** 2 + 1e-300), 1)
    totals[:, 0] -= held_back
    for side, tail in enumerate(parts[1:], start=1):
        wild = weight * tail * (np.abs(tail) > WILD * np.abs(body))
        agreeing = np.bincount(arm, wild) ** 2 / (np.bincount(arm, wild**2) + 1e-300)
        totals[:, side] -= np.bincount(arm, wild) * (_AGREEING_ROWS / np.maximum(agreeing, _AGREEING_ROWS)) ** 3
    errors[:, 0] -= missed - missed.mean(1, keepdims=True)

    patterns = np.empty((len(arm), len(parts)))
    for piece in chunks(0, len(arm)):
        log_odds = posterior.overlap.log_odds(x[:, piece])
        patterns[piece] = rows.take(piece).own(posterior.patterns(x[:, piece], log_odds, means[:, piece], correction))
    correction.sizes = (totals[..., None] + errors) / (member @ patterns + 1e-12)[..., None]
    return correction


def _pulls(posterior: Posterior, x: np.ndarray, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How far to draw each arm's extrapolation back to its level: wholly, unless it is clearly proven."""
    x, overlap, arms = x[:, rng.permutation(x.shape[1])[:CHUNK]], posterior.overlap, posterior.each_arm
    log_odds, pulls = overlap.log_odds(x), np.zeros(len(levels))
    for arm, empty in enumerate(overlap.scarcity(log_odds) > 0.5):
        if empty.any():
            inputs = overlap.inputs(x, log_odds)[:, empty].astype(float)
            own, others = posterior.ensemble(inputs, np.array([arms[arm], (1 - arms[arm]) / (len(arms) - 1)]))
            doubt = min(own.var(1).mean(), (own - others).var(1).mean())
            reach = np.mean((own.mean(1) - levels[arm]) ** 2)
            pulls[arm] = min(_PROVEN_REACH**2 * doubt / (reach + 1e-12), 1) ** 2
    return pulls


def _fit_tail(rows: Rows, tail: np.ndarray, body: np.ndarray, rng: np.random.Generator) -> Surface | None:
    """Where a tail lies, in units of the noise. Many rows must agree, as far values are capped here too."""
    if np.count_nonzero(tail) < _LEAST_TAIL_ROWS or tail @ tail < _LEAST_TAIL_SHARE * body @ body:
        return None
    return fit_log_size(rows._replace(y=np.abs(tail), cluster=None), rng, _TAIL_POWER)


def _sampling_errors(
    weighted: np.ndarray, rows: Rows, weight: np.ndarray, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws of the error in each arm's total of each part, as (arms, parts, draws), from their sandwich covariance."""
    parts, arms = len(weighted), rows.arms
    cluster = np.arange(len(weight)) if rows.cluster is None else rows.cluster
    places = np.tile(cluster, parts), (rows.arm * parts + np.arange(parts)[:, None]).ravel()
    centred = weighted - weight * np.array([np.bincount(rows.arm, part) for part in weighted])[:, rows.arm]
    by_cluster = csr_array((centred.ravel(), places))
    variance, axes = np.linalg.eigh((by_cluster.T @ by_cluster).toarray())
    errors = (axes * np.sqrt(variance.clip(min=0))) @ axes.T @ standard_draws(len(axes), draws, rng)

    # With few clusters the covariance is too small and itself uncertain, so the Gaussian stands in for Student's t.
    starts = rows.cell_starts()
    effective = 1 / np.bincount(rows.arm[starts], np.add.reduceat(weight, starts) ** 2)
    freedom = np.maximum(effective - 1, 2)
    widening = _WIDENING * np.sqrt(1 + 1 / freedom) * stdtrit(2 * freedom, 0.95) / ndtri(0.95)
    return errors.reshape(arms, parts, draws) * widening[:, None, None]


def _drawn_means(
    posterior: Posterior, rows: Rows, weight: np.ndarray, mean: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How far each draw lies above `mean`, on average over each arm's rows, as (arms, draws)."""
    outcome, above = posterior.outcome, []
    for arm in range(rows.arms):
        own = rng.permutation(np.flatnonzero(rows.arm == arm))[:_DRAWN_ROWS]
        mixture, shares = posterior.each_arm[[arm]], weight[own] / weight[own].sum()
        draws = posterior.averages(rows.inputs[:, own], np.zeros(len(own)), mixture, shares[None])[0, 0]
        above.append((draws - outcome.origin) / outcome.unit - shares @ mean[own])
    return np.array(above)
