"""Abduction by importance sampling: draw the noise from a proposal, such as its prior, and weigh it by the evidence."""

from functools import partial

import numpy as np
from tqdm import tqdm

from ppl_cf.inference.convergence import ROUNDING
from ppl_cf.inference.estimate import Estimate, spread_and_error
from ppl_cf.inference.sampling.budget import ENOUGH_ESS, MAX_POINTS, Budget
from ppl_cf.inference.sampling.curvature import normal_proposals
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.scouting.descent import Finds
from ppl_cf.inference.sampling.scouting.survey import MISSED, is_missed, may_hide_mass, scout
from ppl_cf.inference.sampling.weighing import along_lines, failing, weigh, weigh_survey, with_rare_values
from ppl_cf.inference.task import Plan, Task

_REFINING_CELLS = 2**27  # a second or two for a written model
_REFINING_RUNS = 2**20  # a learned mechanism may take many microseconds for each
_FEW_ROWS = 8  # in a longer table, that would take too long for each
_SELDOM = np.log(300)


def plan(task: Task) -> Plan:
    budget = Budget.of(task)
    return budget.plan(partial(_sample, budget))


def _sample(budget: Budget, groups: np.ndarray, bar: tqdm) -> Estimate:
    """Take more draws where a rare one decides the answer, or their error would blur the posterior draws' spread."""
    problem, estimate = budget.problem, _until_enough(budget, groups, budget.draws, bar)
    if not budget.request.num_samples and budget.whole.cases <= _FEW_ROWS and problem.structure.batched:
        for draws in (8 * budget.draws, 64 * budget.draws):
            if (
                estimate.failures
                or draws * problem.cells * len(groups) > _REFINING_CELLS
                or not _rests_on_one_draw(estimate)
            ):
                break
            estimate = _until_enough(budget, groups, min(draws, MAX_POINTS // budget.width), bar)
    if (
        budget.request.num_samples
        or problem.draw_count < 2
        or estimate.failures
        or len(groups) < problem.groups
        or problem.question.rows > _FEW_ROWS
    ):
        return estimate
    by_draw = (array.reshape(-1, problem.draw_count, *array.shape[1:]) for array in (estimate.mean, estimate.mcse))
    spread, error = spread_and_error(*by_draw)
    draws = int(estimate.per_group["num_samples"].min())
    most = (
        min(_REFINING_CELLS // (problem.groups * problem.cells), _REFINING_RUNS // problem.groups, 2**16)
        if problem.structure.batched
        else 0
    )
    more = int(min(draws * 8 * np.median(error / np.maximum(spread, 1e-300)), most))
    return _until_enough(budget, groups, more, bar) if more > 2 * draws else estimate


def _until_enough(budget: Budget, groups: np.ndarray, draws: int, bar: tqdm) -> Estimate:
    """Add draws for the groups that have too few. That is the cheaper remedy only while a fair share of them count."""
    request, least_ess = budget.request, budget.least_ess

    def weighting(space: NoiseSpace, count: int) -> Estimate:
        estimate = _weigh_and_scout(space, count, request.method == "auto", least_ess)
        return with_rare_values(estimate, space, count, least_ess)

    estimate = budget.in_chunks(groups, draws, weighting, bar)
    is_last_resort = request.method == "importance" or bool(budget.whole.immovable)
    if request.num_samples and request.method == "importance":
        return estimate
    most = min(draws * (64 if is_last_resort and budget.problem.structure.batched else 8), MAX_POINTS // budget.width)
    while estimate.failures and draws < most:
        failed = np.array(list(estimate.failures))
        share = (estimate.per_group["ess"] / estimate.per_group["num_samples"])[failed]
        wanted = 2 * least_ess / np.maximum(share, 1e-12)
        hopeful = (wanted <= most) | is_last_resort
        if not hopeful.any():
            break
        draws = int(min(max(wanted[hopeful].max(), 2 * draws), most))
        again = budget.in_chunks(groups[failed[hopeful]], draws, weighting, bar)
        estimate = estimate.redone(failed[hopeful], again)
    return estimate


def _weigh_and_scout(space: NoiseSpace, draws: int, is_auto: bool, least_ess: float) -> Estimate:
    """Draw from the prior. Where that may have missed something, scout, and draw again from what is found."""
    normal = normal_proposals(space, draws) if is_auto else None
    outcomes = space.outcomes(*normal) if normal else space.prior_outcomes(draws)
    estimate, log_evidence = weigh("importance", space, outcomes, least_ess)
    has_failed = np.isin(np.arange(len(space.groups)), list(estimate.failures))
    if normal and not has_failed.any():
        return estimate
    in_doubt = space.any_in_group(
        may_hide_mass(space, log_evidence, draws, _harmless_share(estimate).repeat(space.problem.parts))
    )
    # Whoever names this method is shown how draws of the prior fail.
    doubted = np.flatnonzero(in_doubt | has_failed if is_auto else in_doubt & ~has_failed)
    log_evidence = log_evidence.reshape(len(has_failed), -1)[doubted].ravel()

    def is_enough(finds: Finds) -> bool:
        missed = is_missed(finds.log_mass, finds.log_likelihood, log_evidence, draws)
        return not (finds.has_new_branch or missed.any() or has_failed[doubted].any())

    survey = scout(NoiseSpace(space.problem, space.groups[doubted], space.rng), is_enough) if len(doubted) else None
    if not survey:
        return estimate
    missed = survey.missed(log_evidence, draws, by_prior=True)
    is_lacking = survey.space.any_in_group(missed)
    if not (is_lacking | has_failed[doubted]).any():
        return estimate
    second = along_lines(weigh_survey(survey, draws, least_ess).estimate, survey, least_ess)
    # An unbiased estimate of the evidence is seldom far too large, so if the first was, the scouts have missed a part.
    has_lost = (
        second.per_group["log_evidence"] < estimate.per_group["log_evidence"][doubted] - _SELDOM * space.problem.parts
    )
    second = failing(second, has_lost, MISSED)
    kept = np.flatnonzero(is_lacking | has_failed[doubted])
    return estimate.redone(doubted[kept], second.take(kept))


def _harmless_share(estimate: Estimate) -> np.ndarray:
    """By group: how much of the posterior could be missing without moving the mean past its error bar."""
    share = 0.5 / np.sqrt(np.maximum(estimate.per_group["ess"], ENOUGH_ESS))
    if (estimate.values % 1).any():
        return share
    # The missing part may have another value, even where the draws hardly vary.
    steps = estimate.mcse / np.maximum(np.ptp(estimate.values, axis=1), 1)
    return np.minimum(share, 2 * steps.reshape(len(share), -1).min(axis=1).clip(min=1e-9))


def _rests_on_one_draw(estimate: Estimate) -> bool:
    """Whether one rare draw makes much of an error bar, which is then no guide to the error."""
    largest = np.abs(estimate.weights * (estimate.values - estimate.mean[:, None])).max(axis=1)
    return bool((largest > 0.4 * estimate.mcse + ROUNDING * np.abs(estimate.mean)).any())
