"""What `EffectModel.summary` shows, and the digest of the training rows that it is made from."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppl_cf.effects.diagnostics.training import Training
from ppl_cf.effects.fitted.population import CovariateMixture
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.table import Schema
from ppl_cf.results.report import Block, Report, rounded

_MOST_R_HAT = 1.5  # beyond it, runs of the search differ by more than the spread within each
_POPULATION_ROWS = 20_000
_MOST_UNSUPPORTED = 0.02
_EXTREME = 10.0  # robust standard deviations
# The largest gap between the share of outcomes below a quantile and its level: that matters, and by chance at 1%.
_LEAST_MISFIT, _KOLMOGOROV = 0.03, 1.63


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
    family, link : str
        The outcome's distribution, and how its mean depends on the heads.
    converged : bool
        Whether the ELBO stopped rising within `steps` steps, and the search, if there was one, mixed.
    checks : list of str
        What ran, and how each part fared.
    notes : list of str
        Columns left out, and anything else to know before using the numbers.
    """

    title: str
    prob: float
    effects: pd.DataFrame
    overlap: pd.DataFrame
    drivers: pd.Series
    family: str
    link: str
    converged: bool
    steps: int
    checks: list[str]
    notes: list[str]

    def _report(self) -> tuple[str, list[Block]]:
        leading = self.drivers[self.drivers > max(0.1 * self.drivers.max(), 0.5 * self.effects.sd.min())].head(5)
        return self.title, [
            f"Average effects, with {self.prob * 100:g}% credible intervals:",
            self.effects.map(rounded),
            "",
            "Overlap:",
            self.overlap.map(rounded),
            "",
            "The effect varies most with (standard deviation of the effect):",
            leading.to_frame().map(rounded) if len(leading) else "no covariate, as far as the data show",
            "",
            *self.checks,
            *self.notes,
        ]


@dataclass
class Digest:
    """All that `summary` and `to_scm` need of the training rows. It holds none, and is saved in their place."""

    averages: np.ndarray
    overlap: dict[str, np.ndarray]
    moves: dict[str, np.ndarray]
    r_hat: float
    misfit: float
    ranked_rows: int
    extreme_rows: int
    design: list[str]
    population: CovariateMixture

    @classmethod
    def of(cls, fit: Training) -> "Digest":
        units, ranks = fit.units, np.sort(fit.ranks())
        design = ["survey weights"] * (units.weight is not None) + ["known propensities"] * (
            units.propensity is not None
        )
        return cls(
            population=CovariateMixture.of(fit.schema.covariates, fit.sample(_POPULATION_ROWS)),
            averages=fit.averages(),
            overlap=fit.overlap(),
            moves=fit.moves(),
            r_hat=fit.r_hat(),
            misfit=float(np.abs(ranks - (np.arange(len(ranks)) + 0.5) / len(ranks)).max()),
            ranked_rows=len(ranks),
            extreme_rows=int((np.abs(fit.schema.scaled(units.y)) > _EXTREME).sum()),
            design=design + ([] if units.cluster is None else [f"{units.cluster.max() + 1:,} clusters"]),
        )

    def summary(self, schema: Schema, posterior: Posterior, contrasts: list[tuple[int, int]], prob: float) -> Summary:
        outcome, history, mixtures, rows = posterior.outcome, posterior.history, posterior.contrasts(contrasts), {}
        for contrast, mixture in zip(contrasts, mixtures, strict=True):
            for name, group in (("ATE", 0), ("ATT", 1 + contrast[0]))[: self.averages.shape[1]]:
                draws = mixture @ self.averages[:, group]
                mean, lower, upper = posterior.interval(draws, mixture, prob)
                rows[schema.arms.describe(contrast), name] = mean, draws.std(), lower, upper
        variances = {name: ((mixtures @ moves) * mixtures).sum(1).mean() for name, moves in self.moves.items()}
        scale = ", on the probability scale" if outcome.binary and outcome.unit == 1 else ""
        design = f" with {' and '.join(self.design)}" if self.design else ""
        return Summary(
            title=f"Effect of {schema.treatment} on {schema.outcome}{scale}, from {schema.rows:,} rows{design}",
            prob=prob,
            effects=pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows), ["mean", "sd", "lower", "upper"]),
            overlap=pd.DataFrame(self.overlap, pd.Index(schema.arms.labels, name=schema.treatment)),
            drivers=(pd.Series(variances, name="sd", dtype=float).clip(lower=0) ** 0.5).sort_values(ascending=False),
            family=outcome.name,
            link=outcome.link,
            converged=history.converged and (history.method == "svi" or self.r_hat < _MOST_R_HAT),
            steps=len(history.elbo),
            checks=self._checks(posterior),
            notes=self._notes(schema),
        )

    def _checks(self, posterior: Posterior) -> list[str]:
        outcome, history = posterior.outcome, posterior.history
        status = "converged" if history.converged else "had not converged"
        checks = [f"SVI {status} after {len(history.elbo)} steps."]
        if history.method == "svi":
            checks.append("The draws come from its guide, with no search over terms.")
        elif self.r_hat < _MOST_R_HAT:
            checks.append(
                f"A search over terms then made the draws, and mixed (R-hat of rows' effects {self.r_hat:.2f})."
            )
        else:
            checks.append(
                f"A search over terms then made the draws, and mixed poorly (R-hat of rows' effects {self.r_hat:.2f}). "
                "Intervals span what it found, but another seed may move single rows."
            )
        family = f"The {outcome.name} family, with the {outcome.link} link,"
        if outcome.binary:
            return [*checks, "The outcome is binary, with the logit link."]
        if self.misfit < max(_LEAST_MISFIT, _KOLMOGOROV / np.sqrt(self.ranked_rows)):
            return [*checks, f"{family} fits the outcome: its quantiles are off by at most {self.misfit:.1%} of rows."]
        return [
            *checks,
            f"{family} misfits the outcome: its quantiles are off by up to {self.misfit:.0%} of rows. Effects do not "
            "rest on them, but counterfactuals do.",
        ]

    def _notes(self, schema: Schema) -> list[str]:
        notes = [f"Left out {name!r}: it is {why}." for name, why in schema.covariates.left_out.items()]
        if (unsupported := self.overlap["unsupported"].max()) > _MOST_UNSUPPORTED:
            notes.append(
                f"Poor overlap: {unsupported:.0%} of rows have no comparable row in some arm. Their effects are "
                "extrapolated, and their intervals widened."
            )
        if self.extreme_rows:
            notes.append(
                f"{self.extreme_rows:,} of the outcomes are extreme. They widen the intervals: check that they are "
                "real."
            )
        return notes
