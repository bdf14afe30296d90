"""Posterior draws over the training rows, for ArviZ."""

from typing import Any

import numpy as np

from ppl_cf.effects.diagnostics.training import Training
from ppl_cf.effects.estimator import check_count
from ppl_cf.errors import TooLargeError
from ppl_cf.results import arviz_bridge

MAX_CELLS = 400_000  # each has 512 draws, which makes 1.6 GB


def to_arviz(fit: Training, contrasts: list[tuple[int, int]], max_rows: int | None) -> Any:
    if max_rows is not None:
        check_count("max_rows", max_rows, least=1)
    schema, rows, most = fit.schema, fit.some_rows(max_rows), MAX_CELLS // (2 + len(contrasts))
    if len(rows) > most:
        raise TooLargeError(f"Draws for {len(rows):,} rows would take gigabytes. Pass max_rows={most} or fewer.")
    units, mixtures, outcome = fit.units.take(rows), fit.posterior.contrasts(contrasts), fit.posterior.outcome
    ate, effect = mixtures @ fit.averages()[:, 0], fit.posterior.draws(units.x, mixtures).transpose(1, 0, 2)
    by_contrast = ["contrast"] if len(contrasts) > 1 else []
    posterior = {"ate": ate, "effect": effect} if by_contrast else {"ate": ate[0], "effect": effect[:, 0]}
    if not outcome.binary:
        posterior["noise_sd"] = outcome.unit * fit.posterior.noise.sd
    dims = {"ate": by_contrast, "effect": ["row", *by_contrast], "noise_sd": ["arm"], "treatment": ["row"]}
    name = f"{schema.outcome}_" if schema.outcome in (*dims, "row", "chain", "draw") else schema.outcome
    replicated, log_likelihood = fit.predictive(units)
    draws = {
        "posterior": posterior,
        "posterior_predictive": {name: replicated},
        "log_likelihood": {name: log_likelihood},
    }
    groups = {group: {key: np.moveaxis(a, -1, 0)[None] for key, a in arrays.items()} for group, arrays in draws.items()}
    arms = np.array([str(label) for label in schema.arms.labels])
    groups |= {"observed_data": {name: units.y}, "constant_data": {"treatment": arms[units.arm]}}
    coords = {"row": rows, "arm": arms, "contrast": [schema.arms.describe(contrast) for contrast in contrasts]}
    return arviz_bridge.to_arviz(groups, dims | {name: ["row"]}, coords)
