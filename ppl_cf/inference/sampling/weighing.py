"""From draws of a proposal to an estimate, with the diagnostics of its weights."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.convergence import pareto_k
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate
from ppl_cf.inference.sampling.noise_space import NoiseSpace, Outcomes, with_error
from ppl_cf.inference.sampling.scouting.lines import LINES, Lines
from ppl_cf.inference.sampling.scouting.rare_values import is_overlooked, scout_target
from ppl_cf.inference.sampling.scouting.survey import MISSED, Survey
from ppl_cf.inference.solving.roots import TooManyRoots
from ppl_cf.model.program import ModelFailure

SECOND_DRAWS = 4096  # at least, for the estimate that checks another
_RARE_VALUES = "a search finds rare values of the target that move its mean, and that the draws do not meet"
_HEAVY_TAIL = 0.7  # the Pareto shape past which importance weights are unreliable
_DISAGREEMENT = 5.0  # standard errors
_LEAST_ESS_TO_OBJECT = 100
_GROUPS_SCOUTED = 8  # of a long table; only if one of them has a rare value that matters are the rest


class Weighed(NamedTuple):
    estimate: Estimate
    log_evidence: np.ndarray  # by case


def weigh(method: str, space: NoiseSpace, outcomes: Outcomes, least_ess: float) -> Weighed:
    """The self-normalised estimate."""
    values, log_weight, joint = outcomes
    peak = np.nan_to_num(log_weight.max(axis=1, keepdims=True), neginf=0.0)
    weights = np.exp(log_weight - peak)
    estimate = Estimate.weighted(method, values, weights)

    draws = weights.shape[1]
    ess = weights.sum(axis=1) ** 2 / np.maximum((weights**2).sum(axis=1), 1)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        log_evidence = np.log(weights.mean(axis=1)) + peak[:, 0]
        mcse = np.sqrt(((estimate.weights * (estimate.values - estimate.mean[:, None])) ** 2).sum(axis=1))
    worst, least = ess.argmin(axis=1), ess.min(axis=1)
    # Fitting a tail is slow, and says nothing new where the weights are nearly even.
    is_uneven = least < draws / 10
    fit = is_uneven | (len(least) <= 64)
    shapes = np.array([pareto_k(weights[group, :, part]) if fit[group] else np.nan for group, part in enumerate(worst)])

    failures = {}
    for group in np.flatnonzero((least < least_ess) | ((shapes > _HEAVY_TAIL) & is_uneven)).tolist():
        if least[group] == 0:
            failures[group] = NO_DRAW_FITS
        elif least[group] < least_ess:
            failures[group] = (
                f"{draws:,} draws give an effective sample size of {least[group]:.0f}, below {least_ess:.0f}"
            )
        else:
            failures[group] = f"the weights have a heavy tail (Pareto k is {shapes[group]:.2f}, above {_HEAVY_TAIL})"
    per_group = {
        "ess": least,
        "pareto_k": shapes,
        "num_samples": np.full(len(least), draws),
        "log_evidence": log_evidence.sum(axis=1),
    }
    estimate = with_error(estimate, mcse, ess[:, 0] if values.ndim == 2 else ess, space.problem)
    return Weighed(replace(estimate, per_group=per_group, failures=failures, joint=joint), log_evidence.ravel())


def weigh_survey(survey: Survey, draws: int, least_ess: float) -> Weighed:
    """The estimate from the scouts' proposal. It fails where that still misses one of their finds."""
    space, points = survey.space, survey.draw(draws)
    outcomes = space.outcomes(points, survey.log_ratio(points), is_exploring=True)
    estimate, log_evidence = weigh("importance", space, outcomes, least_ess)
    return Weighed(failing(estimate, space.any_in_group(survey.missed(log_evidence, draws)), MISSED), log_evidence)


def along_lines(estimate: Estimate, survey: Survey, least_ess: float) -> Estimate:
    """Draw by line sampling where patches have failed or may have left out part of a ridge, and it does not fail."""
    if not ((estimate.failures or survey.may_be_bent) and (lines := Lines.across(survey))):
        return estimate
    space = survey.space
    try:
        second, log_evidence = weigh(
            "importance", space, space.outcomes(*lines.draw(LINES), is_exploring=True), least_ess
        )
        is_lacking = space.any_in_group(lines.missed(survey, log_evidence, LINES))
    except (ModelFailure, TooManyRoots):
        return estimate
    is_lacking[list(second.failures)] = True
    mended = np.flatnonzero(~is_lacking)
    return estimate.redone(mended, second.take(mended)) if len(mended) else estimate


def with_rare_values(estimate: Estimate, space: NoiseSpace, draws: int, least_ess: float) -> Estimate:
    """Draw again for the groups where scouts find a region that is too small for the draws, yet moves the mean."""
    second, overlooked = _rare_values(estimate, space, draws, least_ess)
    lacking = np.flatnonzero(overlooked)
    return estimate.redone(lacking, second.take(lacking)) if len(lacking) else estimate


def checked_for_rare_values(estimate: Estimate, space: NoiseSpace) -> Estimate:
    """The same search, for samplers that cannot draw from what it finds."""
    return failing(estimate, _rare_values(estimate, space, SECOND_DRAWS, _LEAST_ESS_TO_OBJECT)[1], _RARE_VALUES)


def _rare_values(estimate: Estimate, space: NoiseSpace, draws: int, least_ess: float) -> tuple[Estimate, np.ndarray]:
    """An estimate that heeds rare values of the target, and by group, whether the first has overlooked any."""
    count = len(space.groups)
    nothing_found = estimate, np.zeros(count, dtype=bool)
    if count > _GROUPS_SCOUTED:
        some = np.linspace(0, count - 1, _GROUPS_SCOUTED).astype(int)
        sample = NoiseSpace(space.problem, space.groups[some], space.rng)
        if not _rare_values(estimate.take(some), sample, draws, least_ess)[1].any():
            return nothing_found
    if not (survey := scout_target(space, estimate)):
        return nothing_found
    second, log_evidence = weigh_survey(survey, draws, least_ess)
    return second, is_overlooked(survey, space, estimate, log_evidence)


def cross_checked(estimate: Estimate, space: NoiseSpace, survey: Survey | None, best_fit: np.ndarray) -> Estimate:
    """Refuse where importance sampling, which has other blind spots, disagrees, or scouts fit far better.

    `best_fit` is the highest log likelihood that the sampler has met, by case.
    """
    draws = max(estimate.values.shape[1] * bool(survey), SECOND_DRAWS) if space.problem.structure.batched else 256
    if survey:
        second, log_evidence = weigh_survey(survey, draws, _LEAST_ESS_TO_OBJECT)
        is_better = survey.log_likelihood > best_fit[:, None] + 10 + space.dimension / 2
        estimate = failing(estimate, space.any_in_group(survey.missed(log_evidence, draws) & is_better), MISSED)
    else:
        second = weigh("importance", space, space.prior_outcomes(draws), _LEAST_ESS_TO_OBJECT).estimate
    error = np.hypot(estimate.mcse, second.mcse) + 1e-13 * np.abs(second.mean)
    # Among many numbers, one will be far out by chance.
    differs = np.abs(estimate.mean - second.mean) > (_DISAGREEMENT + 0.2 * np.log(error.size)) * error
    differs = differs.reshape(len(differs), -1).any(axis=1)
    differs[list(second.failures)] = False
    estimate = failing(estimate, differs, "a second estimate, by importance sampling, disagrees with it")
    return checked_for_rare_values(estimate, space)


def failing(estimate: Estimate, groups: np.ndarray, why: str) -> Estimate:
    """With one more reason to distrust the groups of a mask."""
    return replace(estimate, failures=dict.fromkeys(np.flatnonzero(groups).tolist(), why) | estimate.failures)
