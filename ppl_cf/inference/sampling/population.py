"""A population of Markov chains over the noise, moved all at once, and led to the posterior by annealing.

No move needs a gradient, so any mechanism will do. Hard evidence ties noises together, so every move can change
many of them at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import ModelError, listing
from ppl_cf.inference.sampling.curvature import derivatives, has_affordable_curvature
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.normal_fit import NormalFit
from ppl_cf.inference.sampling.scouting.survey import Survey, may_hide_mass, scout
from ppl_cf.inference.sampling.weighing import SECOND_DRAWS

ISLANDS = 4  # chains are resampled only within their island, so that islands can be compared
_ACCEPTANCE = 0.25  # about the best for a random walk
_MAX_STAGES = 200
_MAX_SITE_MOVES = 500_000  # some minutes


class Population:
    """Chains for each case, whose target is the posterior once `anneal` has run.

    On the way there the target is looser: hard evidence may be missed by up to `tolerance`, the rest is raised to the
    `inverse_temperature`, and the prior may be `width` times wider than it is.
    """

    def __init__(self, space: NoiseSpace, chains: int, bar: tqdm, survey: Survey | None, width: float) -> None:
        self.space, self.rng, self.width, self.bar = space, space.rng, width, bar
        self.survey = survey
        self.points = width * space.prior(chains)
        self.log_likelihood, self.violation = self._evaluate(self.points)
        self.inverse_temperature, self.tolerance = np.zeros((space.cases, 1)), self.violation.max(axis=1, keepdims=True)
        self.log_steps: dict[Callable, np.ndarray] = defaultdict(lambda: np.zeros((space.cases, 1, 1)))  # by kernel
        # In many dimensions the chains are too few to show the posterior's shape, but its curvature does.
        self.is_wide = 24 <= space.dimension <= math.sqrt(64 * chains) and has_affordable_curvature(space)
        self.moves_left = _MAX_SITE_MOVES // len(space.problem.sites)
        # Steps about a normal do most of the work, so they take every other turn.
        usual = self._about_the_curvature if self.is_wide else self._about_the_fit
        others = [self._from_the_prior, self._along_a_difference, self._in_a_pair]
        others += [self._about_the_fit] * self.is_wide + [self._from_the_survey] * bool(survey)
        self.turns = cycle(kernel for other in others for kernel in (usual, other))
        self.fit()

    @property
    def arrived(self) -> np.ndarray:
        """By case: whether the target is now the posterior."""
        return ((self.tolerance == 0) & (self.inverse_temperature == 1))[:, 0]

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_likelihood, violation = self.space.likelihood(points)
        return log_likelihood - 0.5 * (1 - self.width**-2) * _squared(points), violation

    def anneal(self) -> None:
        """Tighten the target in stages that each keep a fair share of the chains."""
        stalls = np.zeros_like(self.tolerance)
        for _ in range(_MAX_STAGES):
            if (self.arrived | (stalls[:, 0] >= 6)).all() or self.moves_left <= 0:
                return
            tolerance = np.quantile(self.violation, 0.25, axis=1, keepdims=True, method="lower")
            closer = np.where(self.violation < self.tolerance, self.violation, -1).max(axis=1, keepdims=True)
            tolerance = np.where((tolerance >= self.tolerance) & (closer >= 0), closer, tolerance)
            stalls = np.where(
                (tolerance > 0.999 * self.tolerance) & (self.tolerance - tolerance < 0.5), stalls + 1, 0
            ) * (tolerance > 0)
            self.tolerance = tolerance
            self._resample(self._cool())
            self.fit()
            for _ in range(4 + min(self.space.dimension // 4, 12)):
                self.move(adapt=True)

    def _cool(self) -> np.ndarray:
        """Take the largest step that keeps half of the effective sample. Returns the weights that it gives."""
        inside = self.violation <= self.tolerance
        centred = np.where(inside, self.log_likelihood, -np.inf)
        centred = centred - centred.max(axis=1, keepdims=True)
        step = 1 - self.inverse_temperature
        for _ in range(120):
            weights = np.exp(np.where(inside, step * np.where(inside, centred, 0), -np.inf))
            too_far = weights.sum(axis=1) ** 2 < 0.5 * inside.sum(axis=1) * (weights**2).sum(axis=1)
            if not too_far.any():
                break
            step = np.where(too_far[:, None], 0.7 * step, step)
        self.inverse_temperature = np.where(step == 1 - self.inverse_temperature, 1.0, self.inverse_temperature + step)
        return weights

    def _resample(self, weights: np.ndarray) -> None:
        cases, chains = weights.shape
        size = chains // ISLANDS
        picks = (
            _systematic(weights.reshape(-1, size), self.rng).reshape(cases, ISLANDS, size)
            + size * np.arange(ISLANDS)[:, None]
        )
        # An island that has died out is settled again from the others.
        dead = (
            weights.reshape(cases, ISLANDS, size).sum(axis=2, keepdims=True) < 1e-3 * weights.sum(axis=1)[:, None, None]
        )
        picks = np.where(dead, _systematic(weights, self.rng).reshape(cases, size, ISLANDS).mT, picks)
        kept = np.arange(cases)[:, None], picks.reshape(cases, chains)
        self.points, self.log_likelihood, self.violation = (
            self.points[kept],
            self.log_likelihood[kept],
            self.violation[kept],
        )

    def fit(self, earlier: Sequence[np.ndarray] = ()) -> None:
        """Shape the proposals. Each half of the chains learns from the other, as learning from itself would bias it."""
        self.others = self._halves(self.points)[:, ::-1]
        self.normal = NormalFit(np.concatenate([self.others, *(self._halves(old)[:, ::-1] for old in earlier)], axis=2))
        if self.is_wide:
            _, hessian = derivatives(self.space, self.points.mean(axis=1, keepdims=True), step=0.01)
            precision = np.eye(self.space.dimension) - self.inverse_temperature[..., None] * hessian
            self.curved = self.normal.with_precision(precision[:, None])

    def _halves(self, points: np.ndarray) -> np.ndarray:
        return points.reshape(len(points), 2, -1, points.shape[-1])

    def move(self, adapt: bool = False) -> None:
        """One Metropolis-Hastings step for every chain. The kinds of proposal take turns."""
        kernel, self.moves_left = next(self.turns), self.moves_left - 1
        steps = np.exp(self.log_steps[kernel] + 0.6 * self.rng.standard_normal((*self.violation.shape, 1)))
        proposal, log_correction = kernel(steps)
        log_likelihood, violation = self._evaluate(proposal)
        log_prior_ratio = 0.5 * (_squared(self.points) - _squared(proposal)) / self.width**2
        log_ratio = self.inverse_temperature * (log_likelihood - self.log_likelihood) + log_prior_ratio + log_correction
        accept = (violation <= self.tolerance) & (-self.rng.standard_exponential(violation.shape) < log_ratio)
        self.points = np.where(accept[..., None], proposal, self.points)
        self.log_likelihood = np.where(accept, log_likelihood, self.log_likelihood)
        self.violation = np.where(accept, violation, self.violation)
        if adapt:
            surplus = accept.mean(axis=1)[:, None, None] - _ACCEPTANCE
            self.log_steps[kernel] = (self.log_steps[kernel] + 2 * surplus).clip(-9, 1)
        self.bar.update(0)  # nobody knows how many moves there will be, but the clock runs

    def _about_the_fit(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._crank_nicolson(self.normal, steps)

    def _about_the_curvature(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._crank_nicolson(self.curved, steps)

    def _crank_nicolson(self, normal: NormalFit, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A step that leaves a normal distribution as it is. A full step is a fresh draw from it."""
        steps, current = self._halves(steps).clip(max=1), normal.whiten(self._halves(self.points))
        moved = np.sqrt(1 - steps**2) * current + steps * self.rng.standard_normal(current.shape)
        log_correction = 0.5 * (_squared(moved) - _squared(current))
        return normal.colour(moved).reshape(self.points.shape), log_correction.reshape(self.violation.shape)

    def _from_the_prior(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Redraw a random share of the noise, which can reach a mode that no chain has found."""
        lots = self.rng.random(self.points.shape)
        redrawn = (lots < 0.5 * steps) | (lots == lots.min(axis=-1, keepdims=True))
        proposal = np.where(redrawn, self.width * self.rng.standard_normal(lots.shape), self.points)
        return proposal, 0.5 * (_squared(proposal) - _squared(self.points)) / self.width**2

    def _from_the_survey(self, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A jump to where scouts have been, which tempering alone may never lead to."""
        assert self.survey
        proposal = self.survey.draw(self.points.shape[1])
        log_ratios = self.survey.log_ratio(proposal) - self.survey.log_ratio(self.points)
        return proposal, log_ratios + 0.5 * (_squared(proposal) - _squared(self.points))

    def _in_a_pair(self, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Swap two noises, or mirror both. Evidence on a count or a parity allows that, and no single change."""
        cases, chains, dimension = self.points.shape
        pair = self.rng.integers(dimension, size=(cases, chains, 2))
        # In a story that unfolds step by step, it is neighbours that can make up for each other.
        neighbour = (pair[..., 0] + self.rng.geometric(0.4, (cases, chains))) % dimension
        pair[..., 1] = np.where(self.rng.random((cases, chains)) < 0.7, neighbour, pair[..., 1])
        values, proposal = np.take_along_axis(self.points, pair, axis=-1), self.points.copy()
        swap = self.rng.random((cases, chains, 1)) < 0.5
        np.put_along_axis(proposal, pair, np.where(swap, values[..., ::-1], -values), axis=-1)
        return proposal, np.zeros(())

    def _along_a_difference(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Differential evolution. A whole difference between two chains can carry a third from mode to mode."""
        cases, chains, dimension = self.points.shape
        picks = self.rng.integers(chains // 2, size=(2, cases, chains))
        first, second = self.others[np.arange(cases)[:, None], np.arange(chains) // (chains // 2), picks]
        share = np.where(self.rng.random(steps.shape) < 0.3, 1.0, steps / np.sqrt(dimension))
        return self.points + share * (first - second), np.zeros(())


def obstacle_to_chains(space: NoiseSpace) -> ModelError | None:
    if not space.immovable:
        return None
    return ModelError(
        f"The distribution at {listing(space.immovable)} has no quantile function, so only method='importance' can "
        "infer it. Use that, or write the site as a function of simpler noise."
    )


def posterior_population(space: NoiseSpace, chains: int, bar: tqdm) -> Population:
    """Anneal. Evidence that gives no hint of where it lies is looked for again, from a wider start."""
    log_likelihood, violation = space.likelihood(space.prior(chains))
    log_evidence = np.logaddexp.reduce(np.where(violation > 0, -np.inf, log_likelihood), axis=1) - np.log(chains)
    survey = (
        scout(space) if may_hide_mass(space, log_evidence, SECOND_DRAWS, 0.5 / np.sqrt(SECOND_DRAWS)).any() else None
    )
    for width in (1.0, 3.0):
        population = Population(space, chains, bar, survey, width)
        population.anneal()
        if population.arrived.all() or population.moves_left <= 0:
            break
    return population


def _squared(points: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", points, points)


def _systematic(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, as many positions as it has, drawn in proportion to the weights."""
    rows, size = weights.shape
    totals = np.where(weights.any(axis=1, keepdims=True), weights, 1.0).cumsum(axis=1)
    edges = np.floor(totals / totals[:, -1:] * size + rng.random((rows, 1))).astype(int).clip(max=size)
    return np.repeat(np.tile(np.arange(size), rows), np.diff(edges, prepend=0).ravel()).reshape(rows, size)
