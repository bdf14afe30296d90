"""Rank root causes: a site whose own noise is unusual, and whose return to normal would mend the target.

A site's score adds a term for each. The first levels off, so among sites that are all plainly unusual the second
decides. The second is small unless the target is far out, so a site that is alone in being unusual comes first.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl_cf.explanation.setting import affordable_runs
from ppl_cf.explanation.shapley import Game
from ppl_cf.inference.asking.abduction import Abduction
from ppl_cf.language.question import Question
from ppl_cf.model.structure import Structure

_VISITS = 2**20  # see `affordable_runs`
_FEWEST_UNITS, _MOST_UNITS = 64, 256
_PLAINLY_UNUSUAL = 6.0  # in log odds, which a noise of 3.5 reaches: real mechanisms are seldom right about rarer ones
_MENDING = 9.0  # for mending all of the target: more than any noise earns, however unusual
_ORDINARY = 2.0  # standard deviations, within which a row's target asks for no explanation
_BEYOND_THE_DATA = 4.0  # standard deviations, at which a parent leaves a fitted mechanism half trusted
_LEAST_CLAIM = 0.02  # of such a parent, where the model gives it no effect at all
_TAIL = 0.025  # of a site's usual values at each end, which are too wild to measure it by


class _Usual(NamedTuple):
    """A site's usual values, with the tails pulled in."""

    lowest: np.ndarray
    highest: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> "_Usual":
        draws = np.nan_to_num(draws)
        lowest, highest = np.quantile(draws, [_TAIL, 1 - _TAIL], axis=0)
        tamed = draws.clip(lowest, highest)
        return cls(lowest, highest, tamed.mean(axis=0), tamed.std(axis=0))


def root_cause_scores(
    question: Question, sites: Sequence[str], players: Sequence[str], posterior: Abduction, rng: np.random.Generator
) -> np.ndarray:
    """By player. `sites` are all that reach the target, parents first. The rows of a table are one incident."""
    structure, rows = posterior.problem.structure, len(posterior.ess)
    count = np.clip(affordable_runs(structure, sites, _VISITS) // (2 * len(players) + 2), _FEWEST_UNITS, _MOST_UNITS)
    block = 2 * max(int(count) // rows // 2, 1)
    posterior = posterior.recovering(list(filter(posterior.problem.has_noise, players)))
    game = Game.of(question, players, posterior.draw(np.repeat(np.arange(rows), block), rng, block), rng, block)

    def by_row(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, rows, block, *values.shape[1:]).mean(axis=(0, 2))[posterior.row_of]

    usual, value = _Usual.of(game.units.evaluate(question.target, game.redrawn)), game.value[:, None]
    mended = game.mended().clip(np.minimum(usual.lowest, value), np.maximum(usual.highest, value))
    shares = _mended_shares(by_row(game.value) - usual.centre, by_row(value - mended), float(usual.spread))
    mending = dict.fromkeys(sites, 0.0) | dict(zip(players, shares, strict=True))
    doubt = dict.fromkeys(sites, 0.0)
    if structure.draws:
        beyond = {name: _beyond(by_row(game.units.factual[name]), _Usual.of(game.redrawn[name])) for name in sites}
        doubt, mending = _blame_upstream(structure, beyond, mending)

    def score(name: str) -> float:
        size = _size(by_row(game.units.noise[name]))
        return min(size**2 / 2, _PLAINLY_UNUSUAL) + (1 - doubt[name]) * np.log1p(size) + _MENDING * mending[name]

    return np.array([score(name) for name in players])


def _size(noise: np.ndarray) -> float:
    """How far some noises are from standard normal, in their mean or their spread, on the scale of a single one."""
    shift = abs(noise.sum()) / np.sqrt(noise.size)
    return max(shift, np.linalg.norm(noise) - np.sqrt(noise.size - 1))


def _mended_shares(distance: np.ndarray, removed: np.ndarray, spread: float) -> np.ndarray:
    """By player, the share of the target's distance that redrawing it removes: of the rows' mean, and of far rows."""
    ordinary = _ORDINARY * spread
    weights = distance.mean() + distance - distance.clip(-ordinary, ordinary)
    return (weights @ removed / (weights @ distance + ordinary**2 or 1)).clip(0, 1)


def _beyond(values: np.ndarray, usual: _Usual) -> float:
    """From 0 to 1: whether a site has left its usual range, in a fifth of the rows or more."""
    spread = usual.spread + 1e-9 * (1 + np.abs(usual.centre))
    distances = np.nan_to_num(np.abs(values - usual.centre) / spread).reshape(len(values), -1).max(axis=1)
    odds = (np.quantile(distances, 0.8, method="higher") / _BEYOND_THE_DATA) ** 6
    return odds / (1 + odds)


def _blame_upstream(
    structure: Structure, beyond: Mapping[str, float], mending: Mapping[str, float]
) -> tuple[dict[str, float], dict[str, float]]:
    """A fitted mechanism is wrong far outside its data, and its error then passes for the site's own noise.

    So what that noise would mend is also put down to the parents that are out of range, most to those that the model
    blames already. Returns how far each mechanism is in doubt, and what each site would mend.
    """
    doubt, mending = dict.fromkeys(beyond, 0.0), dict(mending)
    for name in reversed(list(beyond)):
        parents = sorted(structure.sites[name].parents & beyond.keys())
        doubt[name] = max((beyond[parent] for parent in parents), default=0.0)
        claims = np.array([beyond[parent] * (mending[parent] + _LEAST_CLAIM) for parent in parents])
        for parent, claim in zip(parents, claims / (claims.sum() or 1), strict=True):
            mending[parent] = min(mending[parent] + claim * doubt[name] * mending[name], 1)
    return doubt, mending
