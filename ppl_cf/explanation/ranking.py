"""Rank root causes: a site whose own noise is unusual, and whose return to normal would mend the target.

A site's score is the sum of two log odds, one for each. The first levels off, so among sites that are all plainly
unusual the second decides; the second has a floor, so a site that is alone in being unusual comes first.
"""

from collections.abc import Sequence

import numpy as np

from ppl_cf.explanation.setting import affordable_runs
from ppl_cf.explanation.shapley import Game
from ppl_cf.inference.abduction import Abduction
from ppl_cf.language.question import Question

_VISITS, _MOST_UNITS = 2**21, 256
_PLAINLY_UNUSUAL = 10.0  # log odds, which a noise of 4.5 reaches: no model is trusted on anything rarer
_LEAST_MENDING = 0.02  # the chance that a root cause mends nothing, as the model sees it
_ORDINARY = 2.0  # standard deviations, within which a row's target asks for no explanation


def root_cause_scores(
    question: Question, players: Sequence[str], posterior: Abduction, baseline: float, rng: np.random.Generator
) -> np.ndarray:
    """By player. The rows of a table are taken as one incident."""
    problem, rows = posterior.problem, len(posterior.ess)
    runs = affordable_runs(problem.structure, players, _VISITS) // (len(players) + 1)
    block = 2 * int(np.clip(runs // rows // 4, 1, _MOST_UNITS // 2))
    posterior = posterior.recovering(list(filter(problem.has_noise, players)))
    units = posterior.draw(np.repeat(np.arange(rows), block), rng, block)
    game = Game.of(question, players, units, rng, block)

    def by_row(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, rows, block, *values.shape[1:]).mean(axis=(0, 2))[posterior.row_of]

    unusual = np.array([_size(by_row(units.noise[name])) for name in players])
    spread = game.units.evaluate(question.target, game.redrawn).std()
    mending = _mending(by_row(game.value) - baseline, by_row(game.value[:, None] - game.mended()), spread)
    return _log_odds(unusual) + np.log(mending + _LEAST_MENDING)


def _size(noise: np.ndarray) -> float:
    """How far some noises are from standard normal, in their mean or their spread, as one of them would be."""
    shift = abs(noise.sum()) / np.sqrt(noise.size)
    return max(shift, np.linalg.norm(noise) - np.sqrt(noise.size - 1))


def _log_odds(size: np.ndarray) -> np.ndarray:
    return np.minimum(size**2 / 2, _PLAINLY_UNUSUAL) + np.log1p(size)


def _mending(distance: np.ndarray, removed: np.ndarray, spread: float) -> np.ndarray:
    """By player, the share of the target's distance that redrawing it removes: of the rows' mean, and of far rows."""
    weights = distance.mean() + distance - distance.clip(-_ORDINARY * spread, _ORDINARY * spread)
    return (weights @ removed / (weights @ distance + (_ORDINARY * spread) ** 2 or 1)).clip(0, 1)
