"""From checked rows to a posterior over response curves."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.effects.doses.overlap import DoseOverlap
from ppl_cf.effects.doses.posterior import DosePosterior
from ppl_cf.effects.doses.shapes import fit_shapes
from ppl_cf.effects.fitting.choice import choose_outcome
from ppl_cf.effects.fitting.simple import grown, posterior_mean
from ppl_cf.effects.fitting.stages import Settings, as_effective_rows, canonical_order, fit_outcomes, stabilised
from ppl_cf.effects.searching.averaging import standard_draws
from ppl_cf.effects.searching.likelihood import Continuous, typical_distance
from ppl_cf.effects.searching.rows import Rows
from ppl_cf.effects.tables.doses import refuse_doses
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.errors import DataError

_WAVES = 16
_LEAST_FREEDOM = 0.03  # of the dose's spread: what is left of it once rounded, if a rule fixed it


def fit_doses(
    schema: Schema, units: TrainingRows, settings: Settings, rng: np.random.Generator, bar: tqdm
) -> DosePosterior:
    if settings.balance:
        refuse_doses(schema.arms, "balance=", "Leave it out.")
    assert units.dose is not None
    units = replace(units, x=np.vstack([units.x, units.dose], dtype=units.x.dtype))
    units = units.take(canonical_order(units))
    x, dose = units.x[:-1], units.x[-1]
    rows = Rows(units.x, units.arm, units.y, np.ones(len(dose)), units.cluster)
    if units.weight is not None:
        weight = stabilised(rows._replace(y=units.weight, cluster=None), rng)
        rows = rows._replace(weight=as_effective_rows(weight, rows.arm))
    overlap = _fit_overlap(rows._replace(inputs=x, y=dose.astype(float)), schema.treatment, rng)

    outcome, likelihood = choose_outcome(rows, schema.origin, schema.unit, settings.family, rng)
    rows = rows._replace(y=outcome.scaled(rows.y))
    shapes = fit_shapes(rows, likelihood, rng)
    bar.update()
    rows = rows._replace(inputs=shapes.inputs(x, dose))
    one_arm = fit_outcomes(rows, outcome, likelihood, overlap, units.weights(), settings, rng, bar)
    wander = one_arm.ignorance.std() * standard_draws(_WAVES, one_arm.ignorance.shape[1], rng)
    return DosePosterior(**vars(one_arm), shapes=shapes, wander=wander)


def _fit_overlap(rows: Rows, name: str, rng: np.random.Generator) -> DoseOverlap:
    expected = posterior_mean(grown(rows, Continuous(typical_distance(rows.y)), rng))
    overlap = DoseOverlap.around(expected, rows.inputs, rows.y)
    if overlap.spread < _LEAST_FREEDOM * rows.y.std():
        raise DataError(
            f"The covariates fix the dose {name!r}, so like rows never got different doses and its effect cannot be "
            "told from theirs. Drop any column that only restates the dose. If whole groups got one dose, pass their "
            "column as cluster=."
        )
    return overlap
