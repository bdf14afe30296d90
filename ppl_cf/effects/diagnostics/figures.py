"""Check a request for a figure, and work out the values that it shows."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from ppl_cf.effects.diagnostics.training import Training
from ppl_cf.effects.doses.training import DoseTraining
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.doses import refuse_doses
from ppl_cf.effects.tables.table import Schema
from ppl_cf.errors import QueryError, suggestion
from ppl_cf.plots import decisions, effects

KINDS = ("effects", "elbo", "predictive", "overlap", "balance", "dose")
_POINTS, _PREDICTIVE_ROWS, _HISTOGRAM_ROWS = 2000, 6000, 100_000  # more rows would not change the picture


def plot(
    schema: Schema,
    posterior: Posterior,
    training: Callable[[], Training],
    kind: str,
    covariate: Any,
    prob: float,
    treated: Any,
    control: Any,
    ax: Axes | None,
) -> Axes:
    if kind not in KINDS:
        is_covariate = kind in schema.covariates.offered
        hint = f"For effects against it, pass covariate={kind!r}." if is_covariate else suggestion(kind, KINDS)
        raise QueryError(f"There is no plot {kind!r}. {hint}")
    if covariate is not None and kind != "effects":
        raise QueryError(f"covariate= goes with the plot 'effects', not {kind!r}.")
    if kind == "elbo":
        return effects.plot_elbo(posterior.history.elbo / schema.rows, posterior.history.converged, ax)

    if kind in ("overlap", "balance"):
        refuse_doses(schema.arms, f"The plot {kind!r}", "Use plot('dose'), which marks the doses received.")
    fit = training()
    arms = fit.schema.arms
    if isinstance(fit, DoseTraining):
        treated = control = None  # they are its arms now
        if kind == "dose":
            return decisions.plot_dose(*fit.curves(prob), (schema.treatment, schema.outcome), prob, ax)
    if kind == "dose":
        raise QueryError(f"The treatment {schema.treatment!r} has arms, and is no dose. Use plot('effects').")
    if kind == "predictive":
        units = fit.sample(_PREDICTIVE_ROWS)
        draw = effects.plot_calibration if posterior.outcome.binary else effects.plot_predictive
        return draw(units.y, fit.predictive(units)[0], schema.outcome, prob, ax)
    if kind == "effects":
        contrast, x = arms.contrast(treated, control), fit.sample(_POINTS).x
        against = None if covariate is None else (str(covariate), schema.covariates.decode(covariate, x))
        limits = posterior.intervals(x, 0 * x[0], posterior.contrasts([contrast])[0], prob)
        title = f"{schema.treatment}: {arms.describe(contrast)}"
        return effects.plot_effects(limits, against, schema.outcome, title, prob, ax)
    contrast = arms.contrasts(treated, control)[0] if len(arms) == 2 else arms.contrast(treated, control)
    if kind == "balance":
        return effects.plot_balance(fit.balance(contrast), f"Covariate balance: {arms.describe(contrast)}", ax)
    units = fit.sample(_HISTOGRAM_ROWS)
    chance = (posterior.propensities(units.x) if units.propensity is None else units.propensity)[contrast[0]]
    return effects.plot_overlap(
        {f"{schema.treatment} = {arms.labels[a]}": chance[units.arm == a] for a in contrast}, ax
    )
