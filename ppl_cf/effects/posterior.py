"""Posterior draws of the expected outcome in each arm, on the model's own scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtri
from tqdm import tqdm

from ppl_cf.effects.averaging import standard_draws
from ppl_cf.effects.covariates import on_grid
from ppl_cf.effects.fitting import fit_outcome
from ppl_cf.effects.likelihood import Binary, Continuous
from ppl_cf.effects.overlap import Overlap
from ppl_cf.effects.representation import Ensemble, Surface, chunks
from ppl_cf.effects.search import Rows

# Where an arm has no rows, its outcome may be off by this much: in standard deviations, or in log odds.
_IGNORANCE = {False: 0.6, True: 1.5}


@dataclass
class Posterior:
    """`noise` (standard deviations) and `ignorance` (offsets where an arm has no rows) are (arms, draws)."""

    binary: bool
    ensemble: Ensemble
    spread: Surface | None
    overlap: Overlap
    noise: np.ndarray
    ignorance: np.ndarray
    elbo: np.ndarray
    converged: bool

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        arm: np.ndarray,
        y: np.ndarray,
        binary: bool,
        balance: float,
        rng: np.random.Generator,
        bar: tqdm,
    ) -> "Posterior":
        y = on_grid(y)
        # One fixed order makes the result the same however the table was sorted.
        fingerprint = np.zeros(len(y))
        for place, column in enumerate(x):
            fingerprint += column * np.sqrt(place + 2.0)
        order = np.lexsort((fingerprint, y, arm))
        x, arm, y = x[:, order], arm[order], y[order]
        overlap = Overlap.fit(x, arm, rng)
        rows = Rows(overlap.inputs(x, overlap.log_odds(x)), arm, y)
        fit = fit_outcome(rows, len(overlap.surfaces), Binary() if binary else Continuous(y), balance, rng, bar)
        ignorance = _IGNORANCE[binary] * standard_draws(len(fit.noise), fit.noise.shape[1], rng)
        return cls(binary=binary, overlap=overlap, ignorance=ignorance, **fit._asdict())

    def outcomes(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For each run of rows, draws of weighted sums of the arms' outcomes, as (mixtures, rows, draws)."""
        arms = np.flatnonzero(mixtures.any(0))
        # Without a link, arms can be combined first, and all that they share then cancels.
        before_link = np.eye(len(self.noise))[arms] if self.binary else mixtures
        for rows in chunks(0, x.shape[1]):
            log_odds = self.overlap.log_odds(x[:, rows])
            unknown = np.maximum(self.overlap.emptiness(log_odds), novelty[rows])
            values = self.ensemble(self.overlap.inputs(x[:, rows], log_odds).astype(float), before_link)
            values += (before_link[:, None, :] * unknown.T) @ self.ignorance
            yield (rows, np.tensordot(mixtures[:, arms], expit(values, out=values), 1) if self.binary else values)

    def draws(self, x: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """All of `outcomes` at once, for training rows."""
        return np.concatenate([values for _, values in self.outcomes(x, np.zeros(x.shape[1]), mixtures)], axis=1)

    def effect(self, x: np.ndarray, novelty: np.ndarray, contrast: tuple[int, int]) -> np.ndarray:
        """The posterior mean effect on each row."""
        mixture, means = self.mixtures([contrast]), np.empty(x.shape[1])
        if self.binary:
            for rows, values in self.outcomes(x, novelty, mixture):
                means[rows] = values[0].mean(1)
        else:
            for rows in chunks(0, x.shape[1]):
                # The propensities are shared by the arms, so any value will do.
                inputs = np.pad(x[:, rows].astype(float), ((0, len(self.overlap.surfaces)), (0, 0)))
                means[rows] = self.ensemble.mean(inputs, mixture)[0]
        return means

    def typical_outcomes(self, x: np.ndarray) -> np.ndarray:
        """Each arm's outcome at the mean weights, as (arms, rows)."""
        inputs = self.overlap.inputs(x, self.overlap.log_odds(x)).astype(float)
        values = self.ensemble.mean(inputs, np.eye(len(self.noise)))
        return expit(values) if self.binary else values

    def average_effects(
        self, x: np.ndarray, novelty: np.ndarray, contrasts: list[tuple[int, int]], groups: np.ndarray
    ) -> np.ndarray:
        """Mean effects as (contrasts, groups, draws), where `groups` flags the rows of each group."""
        mixtures = self.mixtures(contrasts)
        if len(contrasts) == 1:
            totals = sum(groups[:, rows] @ values for rows, values in self.outcomes(x, novelty, mixtures))
        else:
            by_arm = sum(
                groups[:, rows] @ values for rows, values in self.outcomes(x, novelty, np.eye(len(self.noise)))
            )
            totals = np.tensordot(mixtures, by_arm, 1)
        return totals / groups.sum(1, keepdims=True)

    def mixtures(self, contrasts: list[tuple[int, int]]) -> np.ndarray:
        """Each contrast as weights on the arms."""
        arms = np.eye(len(self.noise))
        return np.array([arms[treated] - arms[control] for treated, control in contrasts])


def interval(draws: np.ndarray, prob: float, limits: tuple[float, float] | None = None) -> np.ndarray:
    """The mean, lower and upper limit over the last axis, from the Gaussian with the draws' two moments."""
    mean = draws.mean(-1)
    margin = ndtri((1 + prob) / 2) * draws.std(-1)
    return np.clip([mean, mean - margin, mean + margin], *(limits or (-np.inf, np.inf)))
