"""The game in which random sites are the players: each keeps the unit's noise, or has it drawn afresh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import comb, ndtri

from ppl_cf.inference.asking.abduction import fresh_noise
from ppl_cf.inference.asking.units import Change, Units, by_unit
from ppl_cf.inference.evidence import undefined_target
from ppl_cf.language.question import Question
from ppl_cf.model.program import Arrays

_FEW_PLAYERS = 5  # up to this, running every coalition costs less than the error of sampling their orders


@dataclass(frozen=True)
class Game:
    """Some units, each with one fresh draw of every player's noise. They come in two halves that mirror it."""

    question: Question
    players: Sequence[str]
    units: Units
    noise: Arrays

    @classmethod
    def of(
        cls, question: Question, players: Sequence[str], units: Units, rng: np.random.Generator, block: int
    ) -> "Game":
        noise = fresh_noise(units.problem, players, len(units), rng, block)
        mirrored = {name: np.concatenate([values, -values]) for name, values in noise.items()}
        return cls(question, players, units.take(np.tile(np.arange(len(units)), 2)), mirrored)

    @cached_property
    def redrawn(self) -> Arrays:
        """The sites' values when no player keeps its noise."""
        return self.units.predict({}, self.noise)

    @cached_property
    def value(self) -> np.ndarray:
        return _defined(self.question, self.units.evaluate(self.question.target))

    def contributions(self, rng: np.random.Generator) -> np.ndarray:
        """By unit and player: what keeping its noise adds to the target, over all orders or a random one."""
        count = len(self.players)
        if count <= _FEW_PLAYERS:
            return self._payoffs(2**count, lambda _, case, player: case >> player & 1 > 0) @ _shapley_weights(count)
        turns = rng.permuted(np.tile(np.arange(count), (len(self.units) // 2, 1)), axis=1)
        turns = np.concatenate([turns, count - 1 - turns])
        payoffs = self._payoffs(count + 1, lambda unit, case, player: turns[unit, player] < case)
        return np.take_along_axis(np.diff(payoffs), turns, axis=1)

    def mended(self) -> np.ndarray:
        """By unit and player: the target when that player alone is drawn afresh."""
        return self._payoffs(len(self.players), lambda _, case, player: case != player)

    def _payoffs(self, cases: int, keeps: Callable[[np.ndarray, np.ndarray, int], np.ndarray]) -> np.ndarray:
        def change(unit: np.ndarray, case: np.ndarray) -> tuple[Arrays, Arrays]:
            action, redraw = {}, {}
            for player, name in enumerate(self.players):
                afresh = ~keeps(unit, case, player)
                if self.units.problem.has_noise(name):
                    redraw[name] = by_unit(afresh, self.noise[name][unit], np.nan)
                else:  # it can only be drawn, so one draw is set in every coalition
                    action[name] = by_unit(afresh, self.redrawn[name][unit], np.nan)
            return action, redraw

        return _targets(self.question, self.units, cases, change)


def runs_for_contributions(players: int) -> int:
    return 2**players if players <= _FEW_PLAYERS else players + 1


def exact_contributions(question: Question, cuts: dict[str, np.ndarray], units: Units) -> np.ndarray:
    """`Game.contributions`, averaged over all fresh noise, given the points that cut each player's into stretches."""
    # A player has one option for each stretch, and a last one, which is to keep its noise.
    options = {name: np.append(ndtri((edges[:-1] + edges[1:]) / 2), np.nan) for name, edges in cuts.items()}
    sizes = [len(edges) for edges in cuts.values()]

    def change(_: np.ndarray, case: np.ndarray) -> tuple[Arrays, Arrays]:
        picks = np.unravel_index(case, sizes) if sizes else ()
        return {}, {name: options[name][pick] for name, pick in zip(options, picks, strict=True)}

    payoffs = _targets(question, units, math.prod(sizes), change).reshape(-1, *sizes)
    for edges in reversed(cuts.values()):
        payoffs = np.stack([payoffs[..., :-1] @ np.diff(edges), payoffs[..., -1]], axis=1)
    by_coalition = payoffs.transpose(0, *range(len(sizes), 0, -1)).reshape(len(units), -1)
    return by_coalition @ _shapley_weights(len(sizes))


def _shapley_weights(count: int) -> np.ndarray:
    """By coalition and player, the weight of its payoff in the player's share. Bit i of a coalition is player i."""
    is_member = np.arange(2**count)[:, None] >> np.arange(count) & 1
    others = is_member.sum(axis=1, keepdims=True) - is_member
    return (2 * is_member - 1) / (count * comb(count - 1, others))


def _targets(question: Question, units: Units, cases: int, change: Change) -> np.ndarray:
    return _defined(question, units.outcomes(lambda particles: particles.evaluate(question.target), cases, change))


def _defined(question: Question, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise undefined_target(question.target_text)
    return values
