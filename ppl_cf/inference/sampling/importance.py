"""Abduction by importance sampling: draw the noise from a proposal, such as its prior, and weigh it by the evidence."""

from dataclasses import replace
from functools import partial

import numpy as np
from tqdm import tqdm

from ppl_cf.inference.convergence import pareto_k
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate, merge, spread_and_error
from ppl_cf.inference.sampling.budget import MAX_POINTS, Budget
from ppl_cf.inference.sampling.curvature import normal_proposals
from ppl_cf.inference.sampling.noise_space import NoiseSpace, with_error
from ppl_cf.inference.task import Plan, Task

_REFINING_CELLS = 2**28  # a few seconds


def plan(task: Task) -> Plan:
    budget = Budget.of(task)
    return budget.plan(partial(_sample, budget))


def _sample(budget: Budget, groups: np.ndarray, bar: tqdm) -> Estimate:
    """With posterior draws, try to make each one's error small beside their spread."""
    problem, estimate = budget.problem, _until_enough(budget, groups, budget.draws, bar)
    if budget.request.num_samples or problem.draw_count < 2 or estimate.failures or len(groups) < problem.groups:
        return estimate
    by_draw = (array.reshape(-1, problem.draw_count, *array.shape[1:]) for array in (estimate.mean, estimate.mcse))
    spread, error = spread_and_error(*by_draw)
    draws = int(estimate.per_group["num_samples"].min())
    most = min(_REFINING_CELLS // (problem.groups * problem.cells), 2**16) if problem.structure.batched else 0
    more = int(min(draws * 8 * np.median(error / np.maximum(spread, 1e-300)), most))
    return _until_enough(budget, groups, more, bar) if more > 2 * draws else estimate


def _until_enough(budget: Budget, groups: np.ndarray, draws: int, bar: tqdm) -> Estimate:
    """Add draws for the groups that have too few. That is the cheaper remedy only while a fair share of them count."""
    request, least_ess = budget.request, budget.least_ess

    def weighting(space: NoiseSpace, draws: int) -> Estimate:
        exact = normal_proposals(space, draws) if request.method == "auto" else None
        points, log_ratio = exact or space.propose(space.active, draws)
        return weigh_proposals("importance", space, points, log_ratio, least_ess)

    estimate = budget.in_chunks(groups, draws, weighting, bar)
    is_last_resort = request.method == "importance" or bool(budget.whole.immovable)
    if request.num_samples and request.method == "importance":
        return estimate
    most = min(
        draws * (64 if is_last_resort and budget.problem.structure.batched else 8), MAX_POINTS // 8 // budget.width
    )
    while estimate.failures and draws < most:
        failed = np.array(list(estimate.failures))
        share = (estimate.per_group["ess"] / estimate.per_group["num_samples"])[failed]
        wanted = 2 * least_ess / np.maximum(share, 1e-12)
        hopeful = (wanted <= most) | is_last_resort
        if not hopeful.any():
            break
        draws = int(min(max(wanted[hopeful].max(), 2 * draws), most))
        again = budget.in_chunks(groups[failed[hopeful]], draws, weighting, bar)
        estimate = merge([(np.arange(len(groups)), estimate), (failed[hopeful], again)], len(groups))
    return estimate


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
