"""Numbers that say whether to trust a fit: what the summary prints, ArviZ receives and the plots draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, xlog1py, xlogy

from ppl_cf.effects.estimator import check_count
from ppl_cf.effects.fitting import relative_noise
from ppl_cf.effects.posterior import Posterior, interval
from ppl_cf.effects.table import Schema, Units
from ppl_cf.errors import TooLargeError
from ppl_cf.results import arviz_bridge
from ppl_cf.results.report import Block, Report

MAX_ARVIZ_CELLS = 400_000


@dataclass(repr=False)
class Summary(Report):
    """What `EffectModel.summary` returns.

    Attributes
    ----------
    effects : DataFrame
        The ATE and ATT of each contrast: mean, sd, lower and upper.
    overlap : DataFrame
        For each arm: its rows, the range of its propensity, and the share of all rows with none of it nearby.
    drivers : Series
        How far the effect moves with each covariate, as a standard deviation in the outcome's units.
    converged : bool
        Whether the ELBO stopped rising within `steps` steps.
    notes : list of str
        Columns left out, and anything else to know before using the numbers.
    """

    title: str
    prob: float
    effects: pd.DataFrame
    overlap: pd.DataFrame
    drivers: pd.Series
    converged: bool
    steps: int
    notes: list[str]

    def _report(self) -> tuple[str, list[Block]]:
        leading = self.drivers[self.drivers > max(0.1 * self.drivers.max(), 0.5 * self.effects.sd.min())].head(5)
        status = "converged" if self.converged else "had not converged"
        return self.title, [
            f"Average effects, with {self.prob * 100:g}% credible intervals:",
            self.effects.map(_rounded),
            "",
            "Overlap:",
            self.overlap.map(_rounded),
            "",
            "The effect varies most with (standard deviation of the effect):",
            leading.to_frame().map(_rounded) if len(leading) else "no covariate, as far as the data show",
            "",
            f"SVI {status} after {self.steps} steps.",
            *self.notes,
        ]


@dataclass
class Diagnostics:
    """A fitted model beside its training rows."""

    schema: Schema
    units: Units
    posterior: Posterior

    def sample(self, most: int) -> Units:
        """At most so many training rows, and always the same ones."""
        return self.units.take(self._some_rows(most))

    def summary(self, contrasts: list[tuple[int, int]], prob: float) -> Summary:
        schema, units, posterior = self.schema, self.units, self.posterior
        groups = np.vstack([np.ones(len(units.y), dtype=bool), units.arm == np.arange(len(schema.arms))[:, None]])
        averages = schema.unit * posterior.average_effects(units.x, np.zeros(len(units.y)), contrasts, groups)
        rows = {}
        for contrast, draws in zip(contrasts, averages, strict=True):
            for name, group in (("ATE", 0), ("ATT", 1 + contrast[0])):
                mean, lower, upper = interval(
                    draws[group], prob, (-schema.unit, schema.unit) if schema.binary else None
                )
                rows[schema.arms.describe(contrast), name] = mean, draws[group].std(), lower, upper
        effects = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows), ["mean", "sd", "lower", "upper"])
        overlap = self.overlap()
        scale = ", on the probability scale" if schema.binary and schema.unit == 1 else ""
        title = f"Effect of {schema.treatment} on {schema.outcome}{scale}, from {len(units.y):,} rows"
        notes = self._notes(overlap["unsupported"].max())
        return Summary(
            title, prob, effects, overlap, self.drivers(contrasts), posterior.converged, len(posterior.elbo), notes
        )

    def overlap(self) -> pd.DataFrame:
        log_odds = self.posterior.overlap.log_odds(self.units.x)
        columns = {
            "rows": np.bincount(self.units.arm),
            "least propensity": expit(log_odds.min(1)),
            "greatest propensity": expit(log_odds.max(1)),
            "unsupported": (self.posterior.overlap.emptiness(log_odds) > np.exp(-1)).mean(1),
        }
        return pd.DataFrame(columns, pd.Index(self.schema.arms.labels, name=self.schema.treatment))

    def drivers(self, contrasts: list[tuple[int, int]]) -> pd.Series:
        """Shuffle one covariate at a time and see how far the effects move."""
        x, moves = self.sample(500).x, {}
        partners = np.random.default_rng(0).permutation(x.shape[1])
        mixtures = self.posterior.mixtures(contrasts)
        before = mixtures @ self.posterior.typical_outcomes(x)
        for name, span in self.schema.covariates.spans().items():
            shuffled = x.copy()
            shuffled[span] = x[span, partners]
            change = mixtures @ self.posterior.typical_outcomes(shuffled) - before
            moves[name] = self.schema.unit * np.sqrt(np.mean(change**2) / 2)
        return pd.Series(moves, name="sd", dtype=float).sort_values(ascending=False)

    def balance(self, contrast: tuple[int, int]) -> dict[str, pd.Series]:
        """Standardised mean differences between two arms: of the covariates, of Phi, and after weighting."""
        units, overlap = self.sample(20_000), self.posterior.overlap
        log_odds, surface = overlap.log_odds(units.x), self.posterior.ensemble.surfaces[0]
        names = [name for name, span in self.schema.covariates.spans().items() for _ in range(span.start, span.stop)]
        phi = surface.representation.common(overlap.inputs(units.x, log_odds).astype(float))
        influence = np.abs(surface.weights[:, surface.representation.tilt_count :].mean(2)).max(0) * phi.std(1)
        influence[: 1 + surface.representation.extra] = 0
        plain = np.array([units.arm == arm for arm in contrast], dtype=float)
        weighted = plain / np.maximum(expit(log_odds[list(contrast)]), 0.01)

        def differences(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            means = values @ (weights / weights.sum(1, keepdims=True)).T
            return np.abs(means[:, 0] - means[:, 1]) / (values.std(1) + 1e-12)

        x = units.x[: len(names)]
        return {
            "covariates": pd.Series(differences(x, plain), names),
            "features of Phi": pd.Series(differences(phi[influence > 0.1 * influence.max()], plain)),
            "covariates, weighted\nby propensity": pd.Series(differences(x, weighted), names),
        }

    def predictive(self, units: Units) -> tuple[np.ndarray, np.ndarray]:
        """Replicated outcomes and the log likelihood of the real ones, both as (rows, draws)."""
        schema, rng = self.schema, np.random.default_rng(0)
        means = np.empty((len(units.y), self.posterior.noise.shape[1]))
        for arm in np.unique(units.arm):
            own = units.arm == arm
            means[own] = self.posterior.draws(units.x[:, own], np.eye(len(schema.arms))[[arm]])[0]
        y = schema.scaled(units.y)[:, None]
        if schema.binary:
            replicated, log_likelihood = (rng.random(means.shape) < means, xlogy(y, means) + xlog1py(1 - y, -means))
        else:
            noise = self.posterior.noise[units.arm] * relative_noise(self.posterior.spread, units.x)[:, None]
            replicated = means + noise * rng.standard_normal(means.shape)
            log_likelihood = -0.5 * ((y - means) / noise) ** 2 - np.log(noise * schema.unit * np.sqrt(2 * np.pi))
        return schema.origin + schema.unit * replicated, log_likelihood

    def to_arviz(self, contrasts: list[tuple[int, int]], max_rows: int | None) -> Any:
        schema, total = self.schema, len(self.units.y)
        if max_rows is not None:
            check_count("max_rows", max_rows, least=1)
        rows = self._some_rows(max_rows)
        most = MAX_ARVIZ_CELLS // (2 + len(contrasts))
        if len(rows) > most:
            raise TooLargeError(f"Draws for {len(rows):,} rows would take gigabytes. Pass max_rows={most} or fewer.")
        units, everyone = self.units.take(rows), np.ones((1, total), dtype=bool)
        ate = schema.unit * self.posterior.average_effects(self.units.x, np.zeros(total), contrasts, everyone)[:, 0]
        effect = schema.unit * self.posterior.draws(units.x, self.posterior.mixtures(contrasts)).transpose(1, 0, 2)
        by_contrast = ["contrast"] if len(contrasts) > 1 else []
        posterior = {"ate": ate, "effect": effect} if by_contrast else {"ate": ate[0], "effect": effect[:, 0]}
        if not schema.binary:
            posterior["noise_sd"] = schema.unit * self.posterior.noise
        dims = {"ate": by_contrast, "effect": ["row", *by_contrast], "noise_sd": ["arm"], "treatment": ["row"]}
        name = f"{schema.outcome}_" if schema.outcome in (*dims, "row", "chain", "draw") else schema.outcome
        replicated, log_likelihood = self.predictive(units)
        draws = {
            "posterior": posterior,
            "posterior_predictive": {name: replicated},
            "log_likelihood": {name: log_likelihood},
        }
        groups = {
            group: {key: np.moveaxis(a, -1, 0)[None] for key, a in arrays.items()} for group, arrays in draws.items()
        }
        arms = np.array([str(label) for label in schema.arms.labels])
        groups |= {"observed_data": {name: units.y}, "constant_data": {"treatment": arms[units.arm]}}
        coords = {"row": rows, "arm": arms, "contrast": [schema.arms.describe(contrast) for contrast in contrasts]}
        return arviz_bridge.to_arviz(groups, dims | {name: ["row"]}, coords)

    def _some_rows(self, most: int | None) -> np.ndarray:
        return np.sort(np.random.default_rng(0).permutation(len(self.units.y))[:most])

    def _notes(self, unsupported: float) -> list[str]:
        notes = [f"Left out {name!r}: it is {why}." for name, why in self.schema.covariates.left_out.items()]
        if unsupported > 0.02:
            notes.append(
                f"Poor overlap: {unsupported:.0%} of rows have no comparable row in some arm. Their effects are "
                "extrapolated, and their intervals widened."
            )
        extreme = int((np.abs(self.schema.scaled(self.units.y)) > 10).sum())
        if extreme:
            notes.append(
                f"{extreme:,} of the outcomes are extreme. They widen the intervals: check that they are real."
            )
        return notes


def _rounded(value: float) -> float:
    """Three digits are all that the draws support."""
    return value if isinstance(value, int | np.integer) else float(f"{value:.3g}")
