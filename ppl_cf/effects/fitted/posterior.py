"""Posterior draws of each row's mean outcome in each arm, in the outcome's own units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from ppl_cf.effects.features.representation import Ensemble, Surface, chunks
from ppl_cf.effects.fitted.noise import Noise
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.fitted.overlap import Overlap, propensities
from ppl_cf.regression.families import Family

_MOST_LOG_TAIL = 4.0  # no row's tail weighs over about fifty times its arm's
_LEAST_PULL = 1e-4  # a smaller one is not worth computing
_MOST_SKEW = 1.5  # beyond it the expansion that places an interval's limits breaks down


class History(NamedTuple):
    """What ran, the ELBO at each step of SVI, and whether it had stopped rising."""

    method: str
    elbo: np.ndarray
    converged: bool


@dataclass
class Correction:
    """What the surfaces leave out of each arm's mean: a doubly robust part, and each tail of the noise.

    `tails` say in logs where the lower and the upper tail weigh most, or are None if it is the same everywhere.
    `sizes` holds draws of the multiple of each of the three `patterns`, as (arms, patterns, draws).
    Where an arm is scarce, its predictor is drawn back by the share in `pulls` towards its own rows' in `levels`.
    """

    tails: list[Surface | None]
    sizes: np.ndarray
    pulls: np.ndarray
    levels: np.ndarray

    @classmethod
    def none(cls, arms: int, draws: int) -> "Correction":
        return cls([None, None], np.zeros((arms, 3, draws)), np.zeros(arms), np.zeros(arms))


@dataclass
class Posterior:
    """A fitted model. `ignorance` holds draws, as (arms, draws), of a predictor's error where its arm has no rows.

    Rows come as encoded covariates `x`, as (columns, rows), with their `novelty`. `mixtures`, as (mixtures, arms),
    ask for weighted sums of the arms: the identity gives each arm, and `contrasts` gives effects.
    """

    outcome: Outcome
    ensemble: Ensemble
    overlap: Overlap
    noise: Noise
    correction: Correction
    ignorance: np.ndarray
    history: History

    @property
    def each_arm(self) -> np.ndarray:
        return np.eye(len(self.ignorance))

    def contrasts(self, pairs: list[tuple[int, int]]) -> np.ndarray:
        """The mixtures for some pairs of a treated and a control arm."""
        return np.array([self.each_arm[treated] - self.each_arm[control] for treated, control in pairs])

    def propensities(self, x: np.ndarray) -> np.ndarray:
        """The chance of each arm, as (arms, rows)."""
        return propensities(self.overlap.log_odds(x))

    def outcomes(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For each run of rows, draws of their mean outcomes, as (mixtures, rows, draws)."""
        for rows in chunks(0, x.shape[1]):
            yield rows, self._outcomes(x[:, rows], novelty[rows], mixtures, every_draw=True)

    def draws(self, x: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
        """All of `outcomes` at once, for some training rows."""
        return np.concatenate([values for _, values in self.outcomes(x, np.zeros(x.shape[1]), mixtures)], axis=1)

    def means(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray, quick: bool = False) -> np.ndarray:
        """The mean of those draws, as (mixtures, rows). Only a binary outcome needs the draws, and not if `quick`."""
        every_draw = self.outcome.binary and not quick
        means = np.empty((len(mixtures), x.shape[1]))
        for rows in chunks(0, x.shape[1]):
            means[:, rows] = self._outcomes(x[:, rows], novelty[rows], mixtures, every_draw).mean(2)
        return means

    def intervals(self, x: np.ndarray, novelty: np.ndarray, mixture: np.ndarray, prob: float) -> np.ndarray:
        """The mean and limits for each row, as (3, rows), of one arm or one contrast."""
        limits = np.empty((3, x.shape[1]))
        for rows, draws in self.outcomes(x, novelty, mixture[None]):
            limits[:, rows] = self.interval(draws[0], mixture, prob)
            if self.outcome.linear and len(mixture) == len(self.ignorance):  # of arms, and not of doses
                # It differs from row to row, and so is no part of the draws, which serve for averages too.
                missing = self.outcome.unit**2 * self.ensemble.unresolved(x[:, rows].astype(float), mixture)
                margin = np.sqrt((limits[2, rows] - limits[0, rows]) ** 2 + ndtri((1 + prob) / 2) ** 2 * missing)
                limits[1:, rows] = limits[0, rows] - margin, limits[0, rows] + margin
        return limits

    def interval(self, draws: np.ndarray, mixture: np.ndarray, prob: float) -> np.ndarray:
        """The mean, lower and upper limit over the last axis, from draws of one arm or one contrast."""
        return interval(draws, prob, self.limits(mixture), skewed=self.outcome.positive)

    def limits(self, mixture: np.ndarray) -> tuple[float, float]:
        """The values that one arm or one contrast can take."""
        return self.outcome.limits if mixture.sum() else self.outcome.effect_limits

    def averages(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Draws of means over rows, as (mixtures, groups, draws). `groups` holds weights, as (groups, rows)."""
        totals = sum(groups[:, rows] @ values for rows, values in self.outcomes(x, novelty, mixtures))
        return totals / groups.sum(1, keepdims=True)

    def predictors(self, x: np.ndarray) -> np.ndarray:
        """Each arm's predictor at the mean weights, as (arms, rows)."""
        predictors = np.empty((len(self.ignorance), x.shape[1]))
        for rows in chunks(0, x.shape[1]):
            inputs = self.overlap.inputs(x[:, rows], self.overlap.log_odds(x[:, rows]))
            predictors[:, rows] = self.ensemble.mean(inputs.astype(float), self.each_arm)[..., 0]
        return predictors

    def distribution(
        self, x: np.ndarray, novelty: np.ndarray, arm: np.ndarray, stride: int = 1
    ) -> tuple[Family, list[torch.Tensor]]:
        """For rows in the given arms, the family and draws of its parameters, each as (rows, draws / stride)."""
        outcome, shape = self.outcome, self.noise.shape
        parameters = np.empty((1 + (0 if shape is None else len(shape)), len(arm), self.ignorance.shape[1] // stride))
        context = self.noise.context(x, self.predictors(x))
        for one in np.unique(arm):
            own = np.flatnonzero(arm == one)
            for rows, means in self.outcomes(x[:, own], novelty[own], self.each_arm[[one]]):
                kept = means[0, :, ::stride]
                kept += means[0].mean(1, keepdims=True) - kept.mean(1, keepdims=True)
                parameters[0, own[rows]] = (kept - outcome.origin) / outcome.unit
            if shape is not None:
                parameters[1:, own] = context[one][:, own].T @ shape[:, one, :, ::stride]
        family, parameters[0] = outcome.by_mean(parameters[0])
        return family, list(torch.from_numpy(parameters))

    def patterns(self, x: np.ndarray, log_odds: np.ndarray, means: np.ndarray, correction: Correction) -> np.ndarray:
        """Where each part of the correction falls, as (arms, patterns, rows), given the uncorrected means.

        All follow the size of the noise. The doubly robust part also falls where the arm is rare, as in targeted
        learning, so that it disturbs well supported rows the least.
        """
        size = self.outcome.noise_scale(means) * self.noise.relative(x)
        tails = [
            size if tail is None else size * np.exp(tail.values(x).clip(max=_MOST_LOG_TAIL))
            for tail in correction.tails
        ]
        return np.stack([size * self.overlap.inverse_propensities(log_odds), *tails], axis=1)

    def _outcomes(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray, every_draw: bool) -> np.ndarray:
        outcome, arms, log_odds = self.outcome, np.flatnonzero(mixtures.any(0)), self.overlap.log_odds(x)
        # Without a link, arms can be combined first, and all that they share then cancels.
        before_link = mixtures if outcome.linear else self.each_arm[arms]
        inputs, sizes = self.overlap.inputs(x, log_odds).astype(float), self.correction.sizes
        if every_draw:
            values = self.ensemble(inputs, before_link)
            unknown = np.maximum(self.overlap.emptiness(log_odds), novelty)
            values += (before_link[:, None, :] * unknown.T) @ self.ignorance
        else:
            values, sizes = self.ensemble.mean(inputs, before_link), sizes.mean(2, keepdims=True)
        pulls = self.correction.pulls[:, None] * self.overlap.scarcity(log_odds)
        if (far := pulls.max(0) > _LEAST_PULL).any():
            gaps = self.correction.levels[:, None] - self.ensemble.mean(inputs[:, far], self.each_arm)[..., 0]
            values[:, far] += (before_link @ (pulls[:, far] * gaps))[..., None]
        means = np.ones(log_odds.shape)
        if not outcome.linear:
            means[arms] = outcome.mean(values.mean(2))
            values = outcome.mean(values)
            if outcome.positive:
                # The Gaussian is fitted at the mode, and lacks the skew that keeps a mean's draws from drifting up.
                values *= (means[arms] / values.mean(2))[..., None]
            values = np.tensordot(mixtures[:, arms], values, 1)
        patterns = self.patterns(x, log_odds, means, self.correction)
        for mixture, arm in np.argwhere(mixtures):
            values[mixture] += patterns[arm].T @ (mixtures[mixture, arm] * sizes[arm])
        values *= outcome.unit
        values += outcome.origin * mixtures.sum(1)[:, None, None]
        return values


def interval(draws: np.ndarray, prob: float, limits: tuple[float, float], skewed: bool = False) -> np.ndarray:
    """The mean, lower and upper limit over the last axis, from moments, which need fewer draws than quantiles.

    The limits are a Gaussian's, moved for the skew if `skewed` (Cornish and Fisher, 1938).
    """
    mean, sd, z = draws.mean(-1), draws.std(-1), ndtri((1 + prob) / 2)
    centre = mean
    if skewed:
        deviations = draws - mean[..., None]
        skew = (deviations * deviations * deviations).mean(-1) / (sd**3 + 1e-300)
        centre = mean + sd * skew.clip(-_MOST_SKEW, _MOST_SKEW) * max(z**2 - 1, 0) / 6
    return np.clip([mean, centre - z * sd, centre + z * sd], *limits)
