"""From checked rows to a posterior: who is treated, the family, the mean, its correction, and the noise."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ppl_cf.effects.features.representation import Ensemble
from ppl_cf.effects.fitted.noise import Noise
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.fitted.overlap import Overlap, propensities
from ppl_cf.effects.fitted.posterior import Correction, History, Posterior
from ppl_cf.effects.fitting.choice import choose_outcome
from ppl_cf.effects.fitting.correction import fit_correction
from ppl_cf.effects.fitting.shape import fit_shape
from ppl_cf.effects.fitting.simple import fit_log_odds, fit_log_size
from ppl_cf.effects.fitting.surfaces import fit_by_search, fit_by_svi
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.averaging import standard_draws
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.likelihood import Likelihood
from ppl_cf.effects.searching.rows import Rows, shared_variance
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.errors import QueryError, suggestion
from ppl_cf.regression.support import BY_MEAN

METHODS = {"auto": fit_by_search, "svi": fit_by_svi}
_KNOWN_PROPENSITY_ROWS = 10.0  # a chance tells far more than one outcome of it
_NEARLY_ALL = 0.8
_SHAPE_ROWS = 6000  # enough for a few dozen weights


class Settings(NamedTuple):
    family: str
    method: str
    balance: float

    def checked(self) -> "Settings":
        for name, value, choices in ("family", self.family, ["auto", *BY_MEAN]), ("method", self.method, [*METHODS]):
            if value not in choices:
                raise QueryError(f"There is no {name} {value!r}. {suggestion(value, choices)}")
        return self


def fit_posterior(
    schema: Schema, units: TrainingRows, settings: Settings, rng: np.random.Generator, bar: tqdm
) -> Posterior:
    units = units.take(canonical_order(units))
    x, survey_weight = units.x, units.weights()
    rows = Rows(x, units.arm, units.y, np.ones(len(units.y)), units.cluster)
    overlap = _fit_overlap(rows, units, rng)
    log_odds = overlap.log_odds(x)

    # Rows are weighted only as far as the covariates do not already account for their being in the table, or in their
    # arm. That costs no precision where they do.
    weight, inverse_propensity = np.ones(len(rows.y)), rows.own(overlap.inverse_propensities(log_odds))
    if units.weight is not None:
        weight = stabilised(rows._replace(y=units.weight, cluster=None), rng)
    if units.propensity is not None:
        inverse_propensity = 1 / rows.own(units.propensity)
        weight *= rows.own(propensities(log_odds)) * inverse_propensity
    elif units.cluster is not None:
        inverse_propensity = _within_clusters(inverse_propensity, survey_weight, units.cluster, rows.arm)
    rows = rows._replace(weight=as_effective_rows(weight, rows.arm))

    outcome, likelihood = choose_outcome(rows, schema.origin, schema.unit, settings.family, rng)
    rows = rows._replace(y=outcome.scaled(rows.y))
    return fit_outcomes(rows, outcome, likelihood, overlap, survey_weight * inverse_propensity, settings, rng, bar)


def fit_outcomes(
    rows: Rows,
    outcome: Outcome,
    likelihood: Likelihood,
    overlap: Overlap,
    inverse_chance: np.ndarray,
    settings: Settings,
    rng: np.random.Generator,
    bar: tqdm,
) -> Posterior:
    """The mean, its correction and the noise. `inverse_chance` is that of each row's being seen in its arm."""
    adjusted = rows._replace(inputs=overlap.inputs(rows.inputs, overlap.log_odds(rows.inputs)))
    chain = Chain(adjusted.subsample(rng), len(overlap.surfaces), likelihood, rng)
    stretches, spread, learner = METHODS[settings.method](chain, adjusted, outcome, settings.balance, bar)

    noise = Noise(np.hstack([stretch.noise for stretch in stretches]), spread)
    arms, draws = noise.sd.shape
    ignorance = PRIORS.log_odds_ignorance if outcome.binary else PRIORS.ignorance
    posterior = Posterior(
        outcome=outcome,
        ensemble=Ensemble([stretch.surface for stretch in stretches]),
        overlap=overlap,
        noise=noise,
        correction=Correction.none(arms, draws),
        ignorance=ignorance * standard_draws(arms, draws, rng),
        history=History(settings.method, np.array(learner.elbo), learner.converged),
    )
    posterior.correction = fit_correction(posterior, likelihood, rows, inverse_chance, rng)
    if not outcome.binary:
        _fit_noise(posterior, rows._replace(cluster=None), rng)
    return posterior


def canonical_order(units: TrainingRows) -> np.ndarray:
    """By arm and cluster, and the same however the table was sorted."""
    fingerprint = np.zeros(len(units.y))
    for place, column in enumerate(units.x):
        fingerprint += column * np.sqrt(place + 2.0)
    clusters = [] if units.cluster is None else [units.cluster]
    return np.lexsort((units.weights(), fingerprint, units.y, *clusters, units.arm))


def _fit_overlap(rows: Rows, units: TrainingRows, rng: np.random.Generator) -> Overlap:
    """Model each arm against the rest. A known propensity is modelled too, so that new rows need not bring it."""
    surfaces, pooled = [], np.zeros(len(rows.y), dtype=int)
    for arm in range(rows.arms == 2, rows.arms):
        member = (rows.arm == arm) * 1.0
        weight = as_effective_rows(units.weights(), pooled)
        if units.propensity is not None:
            member, weight = units.propensity[arm], _KNOWN_PROPENSITY_ROWS * weight
        elif rows.cluster is not None:
            weight /= _design_effect(member, rows.cluster)
        surfaces.append(fit_log_odds(Rows(rows.inputs, pooled, member, weight), rng))
    return Overlap.of(surfaces, rows.inputs, rows.arm)


def _design_effect(member: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """How many rows of each row's cluster tell as much about treatment as one independent row (Kish, 1965)."""
    order, sizes = np.argsort(cluster, kind="stable"), np.bincount(cluster)
    standard = (member[order] - member.mean()) / member.std()
    correlation = shared_variance(np.cumsum(sizes) - sizes, standard, np.ones(len(member)), fitted=1)
    return 1 + (sizes[cluster] - 1) * min(correlation, 1)


def _within_clusters(inverse: np.ndarray, weight: np.ndarray, cluster: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Where nearly all clusters hold every arm, scale each arm up to its whole cluster, which then cannot confound."""
    totals = np.zeros((cluster.max() + 1, arm.max() + 1))
    np.add.at(totals, (cluster, arm), inverse * weight)
    complete = totals.min(1)[cluster] > 0
    if complete.mean() < _NEARLY_ALL:
        return inverse
    return inverse * complete * np.bincount(cluster, weight)[cluster] / totals[cluster, arm]


def stabilised(rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """The weights in `rows.y`, over their mean among like rows (Pfeffermann and Sverchkov, 1999)."""
    return rows.y / np.exp(rows.own(fit_log_size(rows, rng).values(rows.inputs)))


def as_effective_rows(weight: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Scaled so that each arm's weights add up to its effective number of rows."""
    return weight * (np.bincount(arm, weight) / np.bincount(arm, weight**2))[arm]


def _fit_noise(posterior: Posterior, rows: Rows, rng: np.random.Generator) -> None:
    outcome, noise = posterior.outcome, posterior.noise
    if getattr(outcome.family, "zero_log_odds", None) is not None:
        noise.zeros = fit_log_odds(rows._replace(y=(rows.y == 0) * 1.0), rng)
        noise.zeros.weights[:, 0] -= outcome.family.zero_log_odds  # type: ignore[attr-defined]
    rows = rows.subsample(rng, _SHAPE_ROWS)
    x, predictors = rows.inputs, posterior.predictors(rows.inputs)
    means = (posterior.means(x, np.zeros(len(rows.y)), posterior.each_arm) - outcome.origin) / outcome.unit
    context = rows.own(noise.context(x, predictors)).T
    noise.shape = fit_shape(
        outcome, rows._replace(inputs=context), rows.own(predictors), rows.own(means), noise.sd, rng
    )
