"""Run a sampler over a problem's groups, and move to a stronger one for the groups where it falls short."""

from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.estimate import Estimate, merge, spread_and_error
from ppl_cf.inference.preparation import sum_out_own_noise
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.sampling.curvature import normal_proposals
from ppl_cf.inference.sampling.importance import ENOUGH_ESS, weigh_proposals
from ppl_cf.inference.sampling.mcmc import mcmc
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.variational import svi

_POINTS_PER_CHUNK = 2**23
_MAX_POINTS = 2**29
_MANY_CASES = 64
_REFINING_CELLS = 2**28  # a few seconds


def sample(problem: Problem, method: str, num_samples: int | None, seed: int, bar: tqdm) -> Estimate:
    """Estimate every group. With posterior draws, try to make each one's error small beside their spread."""
    sum_out_own_noise(problem)
    estimate = _sample(problem, method, num_samples, seed, bar)
    if num_samples or problem.draw_count < 2 or estimate.failures or estimate.method != "importance":
        return estimate
    by_draw = (array.reshape(-1, problem.draw_count, *array.shape[1:]) for array in (estimate.mean, estimate.mcse))
    spread, error = spread_and_error(*by_draw)
    draws = int(estimate.per_group["num_samples"].min())
    most = min(_REFINING_CELLS // (problem.groups * problem.cells()), 2**16) if problem.structure.batched else 0
    more = int(min(draws * 8 * np.median(error / np.maximum(spread, 1e-300)), most))
    return _sample(problem, method, more, seed, bar) if more > 2 * draws else estimate


def _sample(problem: Problem, method: str, num_samples: int | None, seed: int, bar: tqdm) -> Estimate:
    """Estimate every group by `method`: "importance", "mcmc", "svi" or "auto"."""
    rng, everyone = np.random.default_rng(seed), np.arange(problem.groups)
    whole = NoiseSpace(problem, everyone, rng)
    few, batched = whole.cases <= _MANY_CASES, problem.structure.batched
    draws = num_samples or (1_000 if not batched else 16_384 if few else 2_048)
    if num_samples is None and whole.cases > _MANY_CASES**2 and not whole.active:
        draws = 512  # each of them counts in full
    least_ess = ENOUGH_ESS if method == "auto" or num_samples is None else min(50, num_samples / 10)
    width = problem.parts * (whole.dimension + 4)
    parts: list[tuple[np.ndarray, Estimate]] = []

    def attempt(groups: np.ndarray, draws: int, sampler: Callable[[NoiseSpace, int], Estimate]) -> Estimate:
        if draws * width > _MAX_POINTS:
            raise TooLargeError(
                f"{draws:,} draws of {width:,} numbers each would not fit in memory. Ask for fewer with num_samples."
            )
        step = max(_POINTS_PER_CHUNK // (draws * width), 1)
        for start in range(0, len(groups), step):
            estimate = sampler(NoiseSpace(problem, groups[start : start + step], rng), draws)
            parts.append((groups[start : start + step], estimate if few else estimate.compact()))
            bar.update()
        parts[:] = [(everyone, merge(parts, problem.groups))]
        return parts[0][1]

    def weighting(space: NoiseSpace, draws: int) -> Estimate:
        exact = normal_proposals(space, draws) if method == "auto" else None
        points, log_ratio = exact or space.propose(space.active, draws)
        return weigh_proposals("importance", space, points, log_ratio, least_ess)

    def chains(space: NoiseSpace, draws: int) -> Estimate:
        return mcmc(space, draws, least_ess, bar)

    if method == "mcmc":
        return attempt(everyone, draws, chains)
    if method == "svi":
        return attempt(everyone, draws, lambda space, draws: svi(space, draws, least_ess, bar))

    estimate = attempt(everyone, draws, weighting)
    if num_samples is not None and method == "importance":
        return estimate
    # More draws are the cheaper remedy only while a fair share of them count.
    most = draws * (8 if (method == "auto" and not whole.immovable) or not batched else 64)
    most, tried = min(most, _MAX_POINTS // 8 // width), draws
    while estimate.failures and tried < most:
        failed = np.array(list(estimate.failures))
        share = (estimate.per_group["ess"] / estimate.per_group["num_samples"])[failed]
        wanted = 2 * least_ess / np.maximum(share, 1e-12)
        hopeful = (wanted <= most) | (method == "importance") | bool(whole.immovable)
        if not hopeful.any():
            break
        tried = int(min(max(wanted[hopeful].max(), 2 * tried), most))
        estimate = attempt(failed[hopeful], tried, weighting)
    if estimate.failures and method == "auto" and not whole.immovable:
        estimate = attempt(np.array(list(estimate.failures)), max(draws, 1_000), chains)
    return estimate
