"""Hamiltonian Monte Carlo for many chains in step, which learn one metric and one path length from each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_DIVERGENCE = 1000.0  # an error in the energy, as in Stan
_ROUND_ENOUGH = 1.6  # the widest standard deviation that a diagonal metric may leave
_TOP_SPEED = 5.0  # while tuning; a chain that falls from far out would be flung as far the other way
_MOST_DENSE = 512  # dimensions; past this a dense metric costs more than the gradients that it saves


class ChainState(NamedTuple):
    """By chain, and in a run of states by draw and chain."""

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray


class Metric(NamedTuple):
    """A change of coordinates that makes the posterior rounder: `position = scale * (whitened @ root)`."""

    scale: np.ndarray
    root: np.ndarray | None = None  # symmetric

    def push(self, whitened: np.ndarray) -> np.ndarray:
        return self.scale * (whitened if self.root is None else whitened @ self.root)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return self.scale * gradient if self.root is None else (self.scale * gradient) @ self.root

    def whiten(self, position: np.ndarray) -> np.ndarray:
        return position / self.scale if self.root is None else (position / self.scale) @ np.linalg.inv(self.root)


def diagonal_metric(states: ChainState) -> Metric:
    """Balance the spread of the positions against that of the gradients, as nutpie does.

    For a normal posterior that gives its spread even from chains that have yet to reach it. Medians ignore stragglers.
    """
    rows = (array.reshape(-1, array.shape[-1]) for array in (states.position, states.gradient))
    spread, steepness = (np.median(np.abs(array - np.median(array, axis=0)), axis=0) for array in rows)
    return Metric(np.sqrt(np.where((spread > 0) & (steepness > 0), spread / steepness.clip(min=1e-300), 1.0)))


def _dense_metric(states: ChainState, scale: np.ndarray) -> Metric:
    """The same balance between the two covariance matrices: their geometric mean."""
    size = len(scale)
    of_positions, of_gradients = (
        np.cov(array.reshape(-1, size).T) + 1e-6 * np.eye(size)
        for array in (states.position / scale, states.gradient * scale)
    )
    half, inverse_half = _power(of_gradients, 0.5), _power(of_gradients, -0.5)
    return Metric(scale, _power(inverse_half @ _power(half @ of_positions @ half, 0.5) @ inverse_half, 0.5))


def _widest(states: ChainState, metric: Metric) -> float:
    """The standard deviation along the widest direction that a metric leaves."""
    whitened = metric.whiten(states.position)
    # Half of the chains find the direction and the others measure it, or chance alone would make it wide.
    finders, measurers = (whitened[:, half::2].reshape(-1, whitened.shape[-1]) for half in (0, 1))
    direction = np.ones(whitened.shape[-1])
    for _ in range(12):
        direction = finders.T @ (finders @ direction) + 1e-100
        direction /= np.linalg.norm(direction)
    return max((measurers @ direction).std(), whitened.std(axis=(0, 1)).max(), 0.5)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return (axes * values.clip(min=1e-14 * values[-1]) ** exponent) @ axes.T


@dataclass
class Chains:
    evaluate: Callable[[np.ndarray], ChainState]
    state: ChainState
    metric: Metric
    steps: np.ndarray  # by chain
    rng: np.random.Generator
    length: float = np.pi  # of the longest path; half an orbit of a standard normal
    acceptance: float = 0.8
    most_leaps: int = 32  # in one path
    leaps: int = 0
    divergences: int = 0

    def run(
        self, count: int, tick: Callable[[], object], adapt: Callable[[np.ndarray], None] | None = None
    ) -> ChainState:
        """The next states. `adapt` is shown each move's chances of acceptance."""
        states, self.divergences = [], 0
        # Paths of every length, so that none can resonate with the posterior.
        for share in self.rng.permutation(np.arange(count) + self.rng.random(count)) / count:
            leaps = int(np.ceil(share * min(self.length / np.median(self.steps), self.most_leaps)))
            chances = self._move(leaps, is_tuning=adapt is not None)
            if adapt:
                adapt(chances)
            states.append(self.state)
            tick()
        return ChainState(*map(np.stack, zip(*states, strict=True)))

    def keep_only(self, kept: np.ndarray) -> None:
        """Start the other chains again from some of these."""
        rows = np.where(kept, np.arange(len(kept)), self.rng.choice(np.flatnonzero(kept), len(kept)))
        self.state, self.steps = ChainState(*(array[rows] for array in self.state)), self.steps[rows]

    def adapt_each(self, chances: np.ndarray) -> None:
        """Quickly, and by chain, since they start in very different places."""
        self.steps = self.steps * np.exp(np.where(chances > 0.01, chances - 0.65, -1.5))

    def adapt_all(self, chances: np.ndarray) -> None:
        self.steps = np.full_like(self.steps, np.median(self.steps) * np.exp(0.7 * (chances.mean() - self.acceptance)))

    def learn(self, states: ChainState) -> None:
        """Fit the metric, and make paths long enough for the widest direction that it leaves."""
        # About each chain's own centre, since the way from one mode to another says nothing of either's shape.
        states = ChainState(*(array - array.mean(axis=0) for array in states))
        self.metric, size = diagonal_metric(states), states.position.shape[-1]
        width = _widest(states, self.metric)
        if width > _ROUND_ENOUGH and size <= min(_MOST_DENSE, states.log_density.size / 2):
            self.metric = _dense_metric(states, self.metric.scale)
            width = _widest(states, self.metric)
        self.length = np.pi * width

    def _move(self, leaps: int, is_tuning: bool) -> np.ndarray:
        start = state = self.state
        steps = (self.steps * self.rng.uniform(0.7, 1.2, len(self.steps)))[:, None]
        momentum = self.rng.standard_normal(start.position.shape)
        energy = 0.5 * np.vecdot(momentum, momentum) - start.log_density
        with np.errstate(all="ignore"):
            momentum += steps / 2 * self.metric.pull(state.gradient)
            for leap in range(1, leaps + 1):
                if is_tuning:
                    momentum.clip(-_TOP_SPEED, _TOP_SPEED, out=momentum)
                state = self.evaluate(state.position + self.metric.push(steps * momentum))
                momentum += (steps if leap < leaps else steps / 2) * self.metric.pull(state.gradient)
            error = 0.5 * np.vecdot(momentum, momentum) - state.log_density - energy
            chances = np.where(np.isfinite(error), np.exp(-error.clip(min=0)), 0.0)
        self.leaps += leaps
        self.divergences += int((~(error < _DIVERGENCE)).sum())
        accept = self.rng.random(len(chances)) < chances
        self.state = ChainState(*(np.where(accept, new.T, old.T).T for new, old in zip(state, start, strict=True)))
        return chances
