"""Choose the outcome's family, link and variance from its values and from two quick fits."""

from dataclasses import replace

import numpy as np

from ppl_cf.effects.fitted.outcome import Outcome, positive_mean
from ppl_cf.effects.fitting.simple import grown
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.likelihood import Continuous, Likelihood, Logistic, Tweedie, typical_distance
from ppl_cf.effects.searching.rows import Rows
from ppl_cf.regression.families import Amount, Binary, Count, Normal
from ppl_cf.regression.support import allowed_families

_PILOT_ROWS = 10_000
_LEAST_VARIATION = 0.25  # spread over mean: below it, as with heights, zero is too far away to matter
_USUAL_POWER, _POWER_BINS = 1.5, 10
_POWER_PULL = 0.05  # towards the usual power, for where the means hardly differ
_LEAST_POWER = 0.75  # noise that grows more slowly than a Poisson's is as good as constant
_MOST_POWER_WITH_ZEROS = 1.8  # at 2, zeros would count for as much however small their mean
_LEAST_NOISE = 0.1  # of the outcome's spread: with less, a link could only distort
_MOST_TYPICAL_COUNT = 50  # larger whole numbers are rounded amounts
_LEAST_DISPERSION = 0.6  # variance over mean: no negative binomial lies much below 1


def choose_outcome(
    rows: Rows, centre: float, spread: float, family: str, rng: np.random.Generator
) -> tuple[Outcome, Likelihood]:
    """`rows` hold the outcome in its own units, whose robust `centre` and `spread` are given."""
    y, normal = rows.y, Outcome(Normal(), centre, spread)
    if ((y == y.min()) | (y == y.max())).all() and family in ("auto", "binary"):
        return Outcome(Binary(), float(y.min()), float(np.ptp(y))), Logistic()
    allowed = allowed_families(y, family)
    continuous = normal, Continuous(typical_distance(normal.scaled(y)))
    if list(allowed) == ["normal"] or (family == "auto" and y.min() > 0 and spread < _LEAST_VARIATION * centre):
        return continuous

    amount = Outcome(Amount(), 0.0, centre)
    pilot = _best_link(rows._replace(y=amount.scaled(y)).subsample(rng, _PILOT_ROWS), rng)
    mean, residual = _residuals(pilot)
    power = _power(pilot)
    if family == "auto" and (residual.std() * centre < _LEAST_NOISE * spread or (y.min() > 0 and power < _LEAST_POWER)):
        return continuous
    assert isinstance(pilot.likelihood, Tweedie)
    small = np.median(y[y > 0]) <= _MOST_TYPICAL_COUNT
    scattered = centre * np.mean(residual**2) > _LEAST_DISPERSION * mean.mean()
    if family == "count" or ("count" in allowed and small and scattered):
        amount = replace(amount, family=Count(centre, pilot.likelihood.link))
    else:
        amount = replace(amount, family=replace(allowed["positive"], unit=1.0, link=pilot.likelihood.link))  # type: ignore[type-var]
    return replace(amount, power=power), _at_power(pilot, power)


def _best_link(rows: Rows, rng: np.random.Generator) -> Chain:
    """Effects multiply under one link and add under the other. The fit with the greater evidence wins."""
    multiplying = grown(rows, Tweedie.of(rows.y, "log", _USUAL_POWER), rng)
    multiplying.likelihood = likelihood = _at_power(multiplying, _power(multiplying))
    multiplying.grow(rounds=3, patience=3)
    adding = grown(rows, replace(likelihood, link="linear"), rng)
    return adding if adding.log_posterior > multiplying.log_posterior + PRIORS.linear_link_cost else multiplying


def _residuals(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """The rows' means, and their capped residuals."""
    assert isinstance(chain.likelihood, Tweedie)
    mean = positive_mean(chain.likelihood.link, chain.fit)
    return mean, chain.likelihood.capped(chain.rows.y, mean, chain.state.noise[chain.rows.arm], chain.precision)


def _power(chain: Chain) -> float:
    """The slope of the log variance on the log mean, over groups of rows with like means."""
    mean, residual = _residuals(chain)
    groups = [rows for rows in np.array_split(np.argsort(mean), _POWER_BINS) if chain.rows.y[rows].any()]
    logs = np.log([(mean[rows].mean(), np.mean(residual[rows] ** 2) + 1e-12) for rows in groups])
    level, variance = (logs - logs.mean(0)).T
    power = (level @ variance + _POWER_PULL * _USUAL_POWER) / (level @ level + _POWER_PULL)
    return float(np.clip(power, 0, 2 if chain.rows.y.all() else _MOST_POWER_WITH_ZEROS))


def _at_power(chain: Chain, power: float) -> Tweedie:
    assert isinstance(chain.likelihood, Tweedie)
    mean, residual = _residuals(chain)
    return replace(chain.likelihood, power=power, dispersion=(residual**2).sum() / (mean**power).sum() + 1e-6)
