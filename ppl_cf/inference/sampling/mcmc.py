"""Abduction by Markov chain Monte Carlo: many short chains, run side by side until they have mixed."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.convergence import ROUNDING, rhat
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate
from ppl_cf.inference.sampling.budget import Budget
from ppl_cf.inference.sampling.noise_space import NoiseSpace, with_error
from ppl_cf.inference.sampling.population import ISLANDS, Population, obstacle_to_chains, posterior_population
from ppl_cf.inference.sampling.weighing import cross_checked
from ppl_cf.inference.task import Plan, Task
from ppl_cf.progress import expect

MAX_MOVES = 1200
_OUT_OF_MOVES = "the model is too large for the chains to reach the evidence in a few minutes"


def plan(task: Task) -> Plan | Error:
    budget = Budget.of(task)
    draws = max(budget.draws, 1_000) if task.request.method == "auto" else budget.draws

    def run(groups: np.ndarray, bar: tqdm) -> Estimate:
        return budget.in_chunks(groups, draws, lambda space, count: mcmc(space, count, budget.least_ess, bar), bar)

    return obstacle_to_chains(budget.whole) or budget.plan(run)


def mcmc(space: NoiseSpace, draws: int, least_ess: float, bar: tqdm) -> Estimate:
    """Anneal to the posterior, then draw with ever more moves between draws until the diagnostics pass."""
    chains = ISLANDS * int(np.clip(draws // 8, 16, 1024) // ISLANDS)
    length = max(-(-draws // chains), 4)
    fewest = 512 if space.problem.structure.batched and space.cases <= 16 else 128
    population = posterior_population(space, chains * -(-fewest // chains), bar)
    thinning, most_moves = 2, MAX_MOVES if space.problem.structure.batched else MAX_MOVES // 8
    points: list[np.ndarray] = []
    while True:
        for _ in range(2):
            population.fit(points)
            for _ in range(8):
                population.move(adapt=True)
        estimate, points = _sample(population, chains, length, thinning, least_ess)
        thinning *= 3
        too_long = thinning * min(length, 16) > min(most_moves, population.moves_left)
        if not estimate.failures or not population.arrived.all() or too_long:
            return cross_checked(estimate, space, population.survey, population.log_likelihood.max(axis=1))


def _sample(
    population: Population, chains: int, length: int, thinning: int, least_ess: float
) -> tuple[Estimate, list[np.ndarray]]:
    """The estimate from a run of the chains, and the points that they visited."""
    space, kept = population.space, slice(None, None, population.points.shape[1] // chains)
    points, log_likelihoods = [], []
    expect(population.bar, length)
    for _ in range(length):
        for _ in range(thinning):
            population.move()
        population.bar.update()
        points.append(population.points[:, kept])
        log_likelihoods.append(population.log_likelihood[:, kept])
    values, log_weight, joint = space.outcomes(np.stack(points, axis=2).reshape(space.cases, chains * length, -1))
    estimate = Estimate.weighted("mcmc", values, (log_weight > -np.inf).astype(float))

    # Chains that have mixed are independent, so the spread of their means is the error, with no model of time.
    groups, count = len(values), chains * length
    by_chain = estimate.values.reshape(groups, chains, length, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.maximum(
            _error_of_mean(by_chain), _error_of_mean(by_chain.reshape(groups, ISLANDS, count // ISLANDS, -1)) / 1.5
        )
        scores = space.by_group(np.stack(log_likelihoods, axis=2)).reshape(groups, chains, length, -1)
        watched = np.concatenate([by_chain, scores], axis=-1)
        mixing, ess = _effective(watched, _error_of_mean(watched)), _effective(by_chain, error)
        r_hat = rhat(np.moveaxis(watched.reshape(groups, ISLANDS, count // ISLANDS, -1), 0, 2)).max(axis=1)

    failures = {}
    arrived = space.by_group(population.arrived).min(axis=(1, 2))
    for group in range(groups):
        if not arrived[group]:
            failures[group] = NO_DRAW_FITS if population.moves_left > 0 else _OUT_OF_MOVES
        elif r_hat[group] > max(1.01, 1 + 20 / mixing[group]):
            failures[group] = f"the chains disagree (R-hat is {r_hat[group]:.3f}, above 1.01)"
        elif mixing[group] < chains * min(8, length / 3) * (1 - 2 / np.sqrt(chains)) or ess[group] < least_ess:
            failures[group] = (
                f"the chains mix too slowly ({count:,} draws give an effective sample size of "
                f"{min(mixing[group], ess[group]):.0f})"
            )
    per_group = {"ess": ess, "r_hat": r_hat, "num_samples": np.full(groups, count)}
    estimate = with_error(estimate, error.reshape(estimate.mean.shape), ess, space.problem)
    return replace(estimate, per_group=per_group, failures=failures, joint=joint, chains=ISLANDS), points


def _error_of_mean(by_chain: np.ndarray) -> np.ndarray:
    return by_chain.mean(axis=2).std(axis=1, ddof=1) / np.sqrt(by_chain.shape[1])


def _effective(by_chain: np.ndarray, error: np.ndarray) -> np.ndarray:
    """By group: the least effective sample size of any element."""
    count, spread = by_chain.shape[1] * by_chain.shape[2], by_chain.std(axis=(1, 2))
    varies = spread > ROUNDING * np.abs(by_chain).max(axis=(1, 2))
    return np.where(varies, (spread / np.maximum(error, 1e-300)).clip(max=np.sqrt(count)) ** 2, count).min(axis=1)
