"""Abduction by importance sampling: draw the noise from a proposal, such as its prior, and weigh it by the evidence."""

from dataclasses import replace

import numpy as np

from ppl_cf.inference.convergence import pareto_k
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.sampling.noise_space import NoiseSpace, with_error

ENOUGH_ESS = 400
NO_DRAW_FITS = "no draw fits the evidence, which is either impossible or too rare to find"


def weigh_proposals(
    method: str, space: NoiseSpace, points: np.ndarray, log_ratio: np.ndarray, least_ess: float
) -> Estimate:
    """The self-normalised estimate from points whose prior over proposal density has the logarithm `log_ratio`."""
    values, log_weight, joint = space.outcomes(points)
    log_weight = log_weight + space.by_group(log_ratio)
    peak = np.nan_to_num(log_weight.max(axis=1, keepdims=True), neginf=0.0)
    weights = np.exp(log_weight - peak)
    estimate = Estimate.weighted(method, values, weights)

    draws = weights.shape[1]
    ess = weights.sum(axis=1) ** 2 / np.maximum((weights**2).sum(axis=1), 1)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        log_evidence = (np.log(weights.mean(axis=1)) + peak[:, 0]).sum(axis=1)
        mcse = np.sqrt((estimate.weights**2 * (estimate.values - estimate.mean[:, None]) ** 2).sum(axis=1))
    worst, least = ess.argmin(axis=1), ess.min(axis=1)
    # Fitting a tail is slow, and says nothing new where the weights are nearly even.
    fit = (least < draws / 10) | (len(least) <= 64)
    shapes = np.array([pareto_k(weights[group, :, part]) if fit[group] else np.nan for group, part in enumerate(worst)])

    failures = {}
    for group in np.flatnonzero((least < least_ess) | ((shapes > 0.7) & (least < draws / 10))):
        if least[group] == 0:
            failures[int(group)] = NO_DRAW_FITS
        elif least[group] < least_ess:
            failures[int(group)] = (
                f"{draws:,} draws give an effective sample size of {least[group]:.0f}, below {least_ess:.0f}"
            )
        else:
            failures[int(group)] = f"the weights have a heavy tail (Pareto k is {shapes[group]:.2f}, above 0.7)"
    per_group = {
        "ess": least,
        "pareto_k": shapes,
        "num_samples": np.full(len(least), draws),
        "log_evidence": log_evidence,
    }
    ess = ess[:, 0] if values.ndim == 2 else ess
    return replace(with_error(estimate, mcse, ess, space.problem), per_group=per_group, failures=failures, joint=joint)
