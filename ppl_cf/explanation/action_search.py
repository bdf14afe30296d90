"""Search for the cheapest action that reaches a goal. An action is a row with a value for each lever, or NaN.

A goal such as `approved == 1` has no gradient, so the search only compares. It is an evolution strategy whose children
are all made a little cheaper than their parent: any child that still reaches the goal is progress.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_cf.explanation.levers import Lever
from ppl_cf.inference.asking.units import Units
from ppl_cf.inference.evidence import weigh_events
from ppl_cf.inference.particles import Particles
from ppl_cf.language.terms import Term
from ppl_cf.model.program import Arrays

_ROUNDS, _CHILDREN_PER_LEVER, _FEWEST_CHILDREN = 40, 40, 8
_PATIENCE = 8  # rounds without a gain, for every four levers, after which the search stops
_GRID = 33  # points at which each range is first tried alone
_MOST_CORNERS = 2**10
_CLUTTER = 1e-3  # each lever that is set counts as this share of the cost, so that idle ones are dropped
_MOST_STRETCH = 4.0  # how far the cost of an action found on fewer units may have to grow or shrink
_HALVINGS = 10  # of that range, which leaves a seventh of a percent
ROUNDING = 1e-9  # of a probability


class Tried(NamedTuple):
    """Actions, the best first: those that reach the goal by their cost, and then the others by how near they come."""

    actions: np.ndarray
    cost: np.ndarray
    chance: np.ndarray
    distance: np.ndarray  # from the goal, on average

    def take(self, rows: np.ndarray | slice) -> "Tried":
        return Tried(*(part[rows] for part in self))

    @property
    def safest(self) -> np.ndarray:
        """The action that is surest to reach the goal, whatever it costs, as a single row."""
        return self.actions[np.lexsort((self.distance, -self.chance))[:1]]

    def first_of_each(self, kinds: np.ndarray) -> "Tried":
        return self.take(np.sort(np.unique(kinds, axis=0, return_index=True)[1]))


@dataclass(frozen=True)
class ActionSearch:
    """An action is judged on the same `units` every time, so that small differences show."""

    levers: Sequence[Lever]
    goal: Term
    units: Units
    level: float  # the probability to reach
    runs: int  # of the model, for each of `start` and `improve`
    rng: np.random.Generator

    @cached_property
    def _is_range(self) -> np.ndarray:
        return np.array([lever.options is None for lever in self.levers])

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.array([lever.origin for lever in self.levers])

    @property
    def is_exhaustive(self) -> bool:
        """Whether every action can be tried."""
        counts = (math.inf if lever.options is None else len(lever.options) + 1 for lever in self.levers)
        return math.prod(counts) * len(self.units) <= self.runs

    def reaches(self, chance: np.ndarray) -> np.ndarray:
        return chance >= self.level - ROUNDING

    def costs(self, actions: np.ndarray) -> np.ndarray:
        """By action and lever."""
        return np.column_stack([lever.cost(values) for lever, values in zip(self.levers, actions.T, strict=True)])

    def start(self) -> Tried:
        """Try every action; or else each lever alone, the corners of the ranges, and actions at random."""
        grids = [_grid(lever, _GRID) for lever in self.levers]
        if self.is_exhaustive:
            return self.judge(np.array(list(itertools.product(*([np.nan, *grid] for grid in grids)))))
        count, width = min(self.runs // len(self.units) // 4, 4 * _MOST_CORNERS), len(self.levers)
        alone = [np.where(np.arange(width) == at, grid[:, None], np.nan) for at, grid in enumerate(grids)]
        ends = [_grid(lever, 2) for lever in self.levers]
        if math.prod(map(len, ends)) <= min(_MOST_CORNERS, 2 * count):
            corners = np.array(list(itertools.product(*ends)))
        else:
            corners = np.column_stack([self.rng.choice(values, count) for values in ends])
        scattered = np.column_stack([self.rng.choice(grid, count) for grid in grids])
        scattered[self.rng.random(scattered.shape) < self.rng.random((count, 1))] = np.nan
        return self.judge(np.concatenate([np.full((1, width), np.nan), *alone, corners, scattered]))

    def improve(self, tried: Tried) -> Tried:
        """Breed from the best action, and from the best that does without each lever, which may open another way."""
        affordable, idle = self.runs // len(self.units), 0
        count = int(np.clip(affordable // _ROUNDS, _FEWEST_CHILDREN, _CHILDREN_PER_LEVER * len(self.levers)))
        rounds = min(affordable // count, _ROUNDS)
        for _ in range(0 if self.is_exhaustive or rounds < _PATIENCE else rounds):
            elite = tried.take(np.union1d(0, np.isnan(tried.actions).argmax(axis=0)))
            picks = self.rng.integers(len(elite.cost), size=count) * (self.rng.random(count) < 2 / 3)
            tried = self.merged(tried, self.judge(self._children(elite.take(picks))))
            is_stuck = self.reaches(elite.chance[0]) and tried.cost[0] >= elite.cost[0] * (1 - _CLUTTER / 2)
            if (idle := idle + 1 if is_stuck else 0) >= _PATIENCE * (1 + len(self.levers) // 4):
                break
        return tried

    def contenders(self, tried: Tried, doubt: float) -> np.ndarray:
        """The best action for each choice of levers and options within `doubt` of the goal, cheapest first."""
        tried = tried.take(self.reaches(tried.chance + doubt))
        is_set = ~np.isnan(tried.actions)
        best = tried.first_of_each(np.where(self._is_range, is_set, np.where(is_set, tried.actions, np.inf)))
        return best.actions[np.argsort(self._cluttered(best), kind="stable")]

    def settle(self, actions: np.ndarray) -> Tried:
        """Stretch or shrink each action until it just reaches the goal. What is at the end of its range stays there."""
        bounds = np.array([(lever.low, lever.high) for lever in self.levers]).T
        moved = self._is_range & (np.abs(actions - self._origin) > 0)
        inside = moved & (actions > bounds[0]) & (actions < bounds[1])
        moved = np.where(inside.any(axis=1, keepdims=True), inside, moved)
        if not moved.any():
            return self.judge(actions)
        costs = self.costs(actions) + 1e-100
        leverage = costs.sum(axis=1) / (
            (costs * moved).sum(axis=1) + 1e-100
        )  # so that the factor is that of the whole cost
        log_factor, step, tried = np.zeros(len(actions)), math.log(_MOST_STRETCH), [self._measured(actions)]
        for _ in range(_HALVINGS):
            step /= 2
            log_factor += np.where(self.reaches(tried[-1].chance), -step, step)
            factor = (1 + leverage * np.expm1(log_factor)).clip(0)
            tried.append(self._measured(self._scaled(actions, moved, factor)))
        return self.merged(*tried)

    def judge(self, actions: np.ndarray) -> Tried:
        return self.merged(self._measured(actions))

    def _measured(self, actions: np.ndarray) -> Tried:
        problem, weights = replace(self.units.problem, events=(self.goal,)), self.units.weights

        def distance(particles: Particles) -> np.ndarray:
            return np.broadcast_to(weigh_events(problem, particles).violation, (len(particles), 1))

        def change(_: np.ndarray, case: np.ndarray) -> tuple[Arrays, Arrays]:
            is_used = ~np.isnan(actions).all(axis=0)
            return {lever.name: actions[case, at] for at, lever in enumerate(self.levers) if is_used[at]}, {}

        distances = self.units.outcomes(distance, len(actions), change)
        chance, mean = (weights @ values / weights.sum() for values in (distances == 0, distances))
        return Tried(actions, self.costs(actions).sum(axis=1), chance, mean)

    def merged(self, *parts: Tried) -> Tried:
        tried = Tried(*map(np.concatenate, zip(*parts, strict=True)))
        shortfall = np.where(self.reaches(tried.chance), 0, self.level - tried.chance)
        return tried.take(np.lexsort((self._cluttered(tried), tried.distance * (shortfall > 0), shortfall)))

    @staticmethod
    def _cluttered(tried: Tried) -> np.ndarray:
        used = (~np.isnan(tried.actions)).sum(axis=1)
        return (tried.cost + np.finfo(float).tiny * (used > 0)) * (1 + _CLUTTER * used)

    def _children(self, parents: Tried) -> np.ndarray:
        """Change a lever or two; then, if the parent reaches the goal, let other levers pay for that and a bit more."""
        rng, (count, width) = self.rng, parents.actions.shape
        is_changed = rng.random((count, width)) < rng.choice([0.5, 1, 2, width], (count, 1)) / width
        actions, reach = parents.actions.copy(), np.power(10, rng.uniform(-3, 0, count))
        budget = np.where(self.reaches(parents.chance), parents.cost, np.inf)
        for at, lever in enumerate(self.levers):
            new = self._mutated(lever, actions[:, at], reach, budget)
            actions[:, at] = np.where(is_changed[:, at], new, actions[:, at])

        costs = self.costs(actions)
        can_pay = self._is_range & (costs > 0)
        lots = rng.random((count, width)) * can_pay * np.where(is_changed, 1e-9, 1)
        pays = can_pay & ((lots == lots.max(axis=1, keepdims=True)) | (rng.random((count, 1)) < 0.3))
        saving = costs.sum(axis=1) - parents.cost * (1 - reach * rng.random(count) ** 2 / 2)
        factor = 1 - saving / np.maximum((costs * pays).sum(axis=1), 1e-100)
        actions = self._scaled(actions, pays & np.isfinite(budget)[:, None], factor.clip(0))
        actions[(actions == self._origin) & (parents.actions != self._origin) & ~is_changed] = np.nan
        costs = self.costs(actions)
        is_slight = self._is_range & (costs > 0) & (costs < _CLUTTER * parents.cost[:, None])
        return self._scaled(actions, is_slight, np.zeros(count))  # such a lever is simply held where it is

    def _mutated(self, lever: Lever, values: np.ndarray, reach: np.ndarray, budget: np.ndarray) -> np.ndarray:
        """Mostly a step of about `reach` times the budget; sometimes a jump, which a long reach makes likelier."""
        rng, count = self.rng, len(values)
        if lever.options is not None:
            return np.where(rng.random(count) < np.sqrt(reach), rng.choice([np.nan, *lever.options], count), values)
        span = np.minimum(budget / (lever.price or np.nan), lever.high - lever.low)
        span = np.nan_to_num(span, nan=lever.high - lever.low)
        step = np.maximum(reach * span, lever.is_whole / 2) * rng.standard_normal(count)
        stepped = np.where(np.isnan(values), lever.origin, values) + step
        unmoved = rng.choice([np.nan, lever.origin], count)  # holding a site is free, and may block a harmful path
        stepped = np.where(np.isnan(values) & (rng.random(count) > np.sqrt(reach)), unmoved, stepped)
        jumped = rng.choice([np.nan, np.nan, lever.origin, lever.low, lever.high], count)
        return lever.allowed(np.where(rng.random(count) < np.sqrt(reach) / 2, jumped, stepped))

    def _scaled(self, actions: np.ndarray, chosen: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """The actions with the chosen levers' changes multiplied."""
        scaled = self._origin + factor[:, None] * (actions - self._origin)
        allowed = np.column_stack([lever.allowed(values) for lever, values in zip(self.levers, scaled.T, strict=True)])
        return np.where(chosen, allowed, actions)


def _grid(lever: Lever, points: int) -> np.ndarray:
    if lever.options is not None:
        return lever.options
    return np.unique(lever.allowed(np.linspace(lever.low, lever.high, points)))
