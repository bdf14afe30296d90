"""Numbers that say whether to trust a fit, from its training rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from ppl_cf.effects.features.representation import chunks
from ppl_cf.effects.fitted.noise import in_blocks
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.effects.tables.table import Schema, TrainingRows
from ppl_cf.isolation import isolated

# Rows that suffice for each diagnostic.
_DRIVER_ROWS, _RANK_ROWS, _BALANCE_ROWS = 500, 4000, 20_000
_RUNS = 8  # into which the draws are cut, in the order of the search's states
_RANK_STRIDE = 32  # between the draws that ranks are averaged over


@dataclass
class Training:
    """A fitted model beside its training rows."""

    schema: Schema
    units: TrainingRows
    posterior: Posterior

    def some_rows(self, most: int | None) -> np.ndarray:
        """At most so many training rows, and always the same ones."""
        return np.sort(np.random.default_rng(0).permutation(len(self.units.y))[:most])

    def sample(self, most: int) -> TrainingRows:
        return self.units.take(self.some_rows(most))

    def averages(self) -> np.ndarray:
        """Draws of each arm's mean outcome, over all rows and then over each arm's, as (arms, 1 + arms, draws)."""
        units = self.units
        groups = np.vstack([np.ones(len(units.y)), units.arm == np.arange(len(self.schema.arms))[:, None]])
        return self.posterior.averages(
            units.x, np.zeros(len(units.y)), self.posterior.each_arm, groups * units.weights()
        )

    def overlap(self) -> dict[str, np.ndarray]:
        log_odds = self.posterior.overlap.log_odds(self.units.x)
        chances = expit(log_odds) if self.units.propensity is None else self.units.propensity
        return {
            "rows": np.bincount(self.units.arm),
            "least propensity": chances.min(1),
            "greatest propensity": chances.max(1),
            "unsupported": (self.posterior.overlap.emptiness(log_odds) > np.exp(-1)).mean(1),
        }

    def moves(self) -> dict[str, np.ndarray]:
        """For each covariate, the covariance between arms of the variation in their means that it makes."""
        x, posterior, moves = self.sample(_DRIVER_ROWS).x, self.posterior, {}
        partners, familiar = np.random.default_rng(0).permutation(x.shape[1]), np.zeros(x.shape[1])
        before = posterior.means(x, familiar, posterior.each_arm, quick=True)
        for name, span in self.schema.covariates.spans().items():
            shuffled = x.copy()
            shuffled[span] = x[span, partners]
            change = posterior.means(shuffled, familiar, posterior.each_arm, quick=True) - before
            moves[name] = change @ change.T / (2 * x.shape[1])
        return moves

    def r_hat(self) -> float:
        """The spread of the rows' effects over all draws, against that within runs of them: 1 if the runs agree."""
        arms = self.posterior.each_arm
        draws = self.posterior.draws(self.sample(_DRIVER_ROWS).x, arms[1:] - arms[0])
        within = draws.reshape(*draws.shape[:2], _RUNS, -1).var(3).mean(2)
        return float(np.sqrt(np.median(draws.var(2) / (within + 1e-300))))

    def ranks(self) -> np.ndarray:
        """Where some outcomes lie in their fitted distributions: uniform, with ties split, if those are right."""
        units, outcome = self.sample(_RANK_ROWS), self.posterior.outcome
        with isolated():
            family, parameters = self.posterior.distribution(units.x, np.zeros(len(units.y)), units.arm, _RANK_STRIDE)
            seen = torch.tensor(outcome.observed(outcome.scaled(units.y)))[:, None].expand_as(parameters[0])
            return torch.special.ndtr(family.noise(parameters, seen, torch.randn(len(seen), 1))).mean(1).numpy()

    def balance(self, contrast: tuple[int, int]) -> pd.DataFrame:
        """Each covariate's absolute standardised mean difference between two arms, `before` and `after` weighting."""
        units, overlap = self.sample(_BALANCE_ROWS), self.posterior.overlap
        plain = np.array([units.arm == arm for arm in contrast]) * units.weights()
        chances = units.propensity
        inverse = overlap.inverse_propensities(overlap.log_odds(units.x)) if chances is None else 1 / chances
        names = [name for column in self.schema.covariates.columns for name in column.encoded_names()]
        x = units.x[: len(names)].astype(float)

        def means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return weights @ values.T / weights.sum(1, keepdims=True)

        # Both differences are over the arms' pooled spread before weighting, so that only the means can move them.
        spread = np.sqrt((means(x**2, plain) - means(x, plain) ** 2).mean(0).clip(min=1e-12))
        weights = {"before": plain, "after": plain * inverse[list(contrast)]}
        return pd.DataFrame({when: np.ptp(means(x, own), axis=0) / spread for when, own in weights.items()}, names)

    def predictive(self, units: TrainingRows) -> tuple[np.ndarray, np.ndarray]:
        """Replicated outcomes and the log likelihood of the real ones, both as (rows, draws)."""
        outcome = self.posterior.outcome
        y = torch.tensor(outcome.observed(outcome.scaled(units.y)))[:, None]
        replicated, log_likelihood = np.empty((2, len(y), self.posterior.ignorance.shape[1]))
        with isolated():
            for rows in chunks(0, len(y)):
                family, parameters = self.posterior.distribution(
                    units.x[:, rows], np.zeros(len(y[rows])), units.arm[rows]
                )
                distribution = family.distribution(in_blocks(family, parameters))
                replicated[rows] = distribution.sample().flatten(1)
                log_likelihood[rows] = distribution.log_prob(y[rows, None]).flatten(1)
        if not outcome.family.is_discrete:
            log_likelihood -= np.log(outcome.unit) * (outcome.linear | (units.y > 0))[:, None]
        return outcome.origin + outcome.family_unit * replicated, log_likelihood
