"""Posterior draws of each row's mean outcome at any dose."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from scipy.special import logsumexp

from ppl_cf.effects.doses.overlap import DoseOverlap
from ppl_cf.effects.doses.shapes import Shapes
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.regression.families import Family

_DRIFT = 1.5  # how fast ignorance grows beyond the doses seen, for each standard deviation
_MOST_DRIFT_UNDER_LINK = 1.5  # by then a mean may be ten times off, and a chance anything
_FREQUENCIES = (0.07, 3.0)  # the slowest and the fastest turn of an unseen curve, for a standard deviation of dose
_STEP = 0.1  # for the slope along a shape


@dataclass
class DosePosterior(Posterior):
    """The fit has one arm, and the dose among its inputs. At two doses it acts as a posterior with two arms.

    So the last two rows of `x` are doses here. `wander` holds draws, as (waves, draws), of a random curve that
    stands for the fit's error at doses which like rows never had.
    """

    overlap: DoseOverlap
    shapes: Shapes
    wander: np.ndarray

    @property
    def each_arm(self) -> np.ndarray:
        return np.eye(2)

    @cached_property
    def _one_arm(self) -> Posterior:
        return Posterior(**{part.name: getattr(self, part.name) for part in fields(Posterior)})

    def distribution(
        self, x: np.ndarray, novelty: np.ndarray, arm: np.ndarray, stride: int = 1
    ) -> tuple[Family, list[torch.Tensor]]:
        x, dose = x[:-2], np.choose(arm, x[-2:])
        family, (first, *rest) = self._one_arm.distribution(self.shapes.inputs(x, dose), novelty, 0 * arm, stride)
        return family, [first + torch.from_numpy(self._errors(x, dose, stride)), *rest]

    def _outcomes(self, x: np.ndarray, novelty: np.ndarray, mixtures: np.ndarray, every_draw: bool) -> np.ndarray:
        arms = np.flatnonzero(mixtures.any(0))
        at_doses = [self._at_dose(x[:-2], x[arm - 2], novelty, every_draw) for arm in arms]
        return np.tensordot(mixtures[:, arms], at_doses, 1)

    def _at_dose(self, x: np.ndarray, dose: np.ndarray, novelty: np.ndarray, every_draw: bool) -> np.ndarray:
        outcome = self.outcome
        (means,) = self._one_arm._outcomes(self.shapes.inputs(x, dose), novelty, np.eye(1), every_draw)
        if not every_draw:
            return means
        errors = self._errors(x, dose)
        if outcome.binary:
            log_odds = outcome.by_mean((means - outcome.origin) / outcome.unit)[1]
            return outcome.origin + outcome.unit * outcome.mean(log_odds + errors)
        return means * np.exp(errors) if outcome.positive else means + outcome.unit * errors

    def _errors(self, x: np.ndarray, dose: np.ndarray, stride: int = 1) -> np.ndarray:
        """Draws of what the fit takes as known, as (rows, draws): in log odds, logs or the model's own scale."""
        outcome, shapes = self.outcome, self.shapes
        inputs = shapes.inputs(x, dose)
        drift = _DRIFT * np.abs(dose - inputs[len(x)])
        unknown = np.maximum(self.overlap.emptiness_at(x, dose), np.tanh(drift))
        unknown += drift if outcome.linear else np.minimum(drift, _MOST_DRIFT_UNDER_LINK)
        errors = (unknown * _waves(dose, len(self.wander))).T @ self.wander[:, ::stride]
        for place, error in enumerate(shapes.errors, start=len(x) + 1):
            step = _STEP * (np.arange(len(inputs)) == place)[:, None]
            above, below = (self._one_arm.predictors(inputs + side * step)[0] for side in (1, -1))
            if outcome.positive:
                above, below = np.log(outcome.mean(above)), np.log(outcome.mean(below))
            errors += (above - below)[:, None] / (2 * _STEP) * shapes.at(dose, error[:, ::stride])
        # They leave the mean as it is.
        if outcome.positive:
            return errors - logsumexp(errors, axis=1, b=1 / errors.shape[1], keepdims=True)
        return errors - errors.mean(1, keepdims=True)


def _waves(dose: np.ndarray, count: int) -> np.ndarray:
    """As (count, rows). With standard normal weights, they add up to a smooth random curve of variance 1."""
    angles = np.geomspace(*_FREQUENCIES, count // 2)[:, None] * dose
    return np.vstack([np.cos(angles), np.sin(angles)]) / np.sqrt(count // 2)
