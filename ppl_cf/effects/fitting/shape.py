"""Fit the rest of the outcome's distribution around its mean: spread, skew, tails and the mass at zero."""

import numpy as np
import torch
from scipy.linalg import solve_triangular
from scipy.optimize import minimize

from ppl_cf.effects.fitted.noise import CONTEXT
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.priors import PRIORS
from ppl_cf.effects.searching.averaging import standard_draws
from ppl_cf.effects.searching.rows import Rows
from ppl_cf.regression.families import Count

WILD = 30.0  # standard deviations, or means: one row that lies farther out would set the tails of all
_MOST_STEPS = 40


def tamed(outcome: Outcome, y: np.ndarray, predictor: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The outcomes as the family takes them, with wild ones drawn in."""
    if outcome.binary:
        return y
    mean = outcome.mean(predictor)
    reach = np.maximum(WILD * sd * outcome.noise_scale(mean), outcome.positive * WILD)
    return outcome.observed(np.clip(y, mean - reach, mean + reach))


def first_shape(outcome: Outcome, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A first guess at the weights of the other predictors, as (predictors, arms, context), and at the shapes."""
    family = outcome.family
    weights = np.zeros((len(family.predictors) - 1, len(sd), CONTEXT))
    if outcome.linear:
        weights[0, :, 0], weights[0, :, 1] = np.log(sd), 1
    elif outcome.positive:
        weights[0, :, 0] = np.log(sd**2) if isinstance(family, Count) else np.log(np.log1p(sd**2)).clip(max=0) / 2
        weights[1:, :, 3] = 1
    return weights, np.zeros(len(family.shapes))


def fit_shape(
    outcome: Outcome, rows: Rows, predictor: np.ndarray, mean: np.ndarray, sd: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws for `Noise.shape`, by Laplace's approximation. The rows' inputs are their context.

    Each weight is a part that the arms share plus a small part of the arm's own. The family's shapes have only a level.
    """
    arms, draws = sd.shape
    predictors, shapes = first_shape(outcome, sd.mean(1))
    start = np.concatenate([predictors, np.zeros((len(shapes), arms, CONTEXT))])
    scales = np.zeros((len(start), 1 + arms, CONTEXT))
    scales[: len(predictors)] = PRIORS.shape_slope
    scales[:, :, 0] = PRIORS.shape_level
    scales[:, 1:] *= PRIORS.shape_between_arms
    scales[len(predictors) :, 1:] *= PRIORS.shape_between_arms

    def weights_at(white: np.ndarray) -> np.ndarray:
        parts = white.reshape(*white.shape[:-1], *scales.shape) * scales
        return start + parts[..., :1, :] + parts[..., 1:, :]

    family, first = outcome.by_mean(mean)
    y = torch.tensor(tamed(outcome, rows.y, predictor, sd.mean(1)[rows.arm] * np.exp(rows.inputs[1])))
    member = np.vstack([np.ones(len(y)), rows.arm == np.arange(arms)[:, None]])

    def scores(white: np.ndarray) -> tuple[float, np.ndarray]:
        """The log likelihood, and its gradient in each row's parameters."""
        by_row = torch.tensor((weights_at(white)[:, rows.arm] * rows.inputs.T).sum(-1), requires_grad=True)
        total = family.log_prob([torch.tensor(first), *by_row], y) @ torch.tensor(rows.weight)
        return total.item(), torch.autograd.grad(total, by_row)[0].numpy()

    def precision_root(gradients: np.ndarray) -> np.ndarray:
        by_weight = gradients[:, None, None] * member[:, None] * rows.inputs * scales[..., None]
        by_weight = by_weight.reshape(scales.size, -1)
        return np.linalg.cholesky(by_weight @ by_weight.T + np.eye(scales.size))

    # In coordinates that the rows' scores whiten, a few steps suffice.
    whitener = np.linalg.inv(precision_root(scores(np.zeros(scales.size))[1].clip(-3, 3))).T

    def loss(place: np.ndarray) -> tuple[float, np.ndarray]:
        white = whitener @ place
        total, gradients = scores(white)
        if not np.isfinite(total + gradients.sum()):
            return np.inf, np.zeros(len(place))
        slope = scales * ((gradients[:, None] * member) @ rows.inputs.T)
        return white @ white / 2 - total, (white - slope.ravel()) @ whitener

    options = {"maxiter": _MOST_STEPS, "gtol": 0.1}
    mode = whitener @ minimize(loss, np.zeros(scales.size), jac=True, method="L-BFGS-B", options=options).x
    root = precision_root(scores(mode)[1])
    deviations = solve_triangular(root, standard_draws(scales.size, draws, rng), lower=True, trans="T")
    return np.moveaxis(weights_at(mode + deviations.T), 0, -1)
