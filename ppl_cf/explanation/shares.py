"""Estimate Shapley shares of a target's distance from its mean, or of its variance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_cf.explanation.shapley import Game, exact_contributions
from ppl_cf.inference.asking.abduction import Abduction, noise_cuts
from ppl_cf.language.question import Question
from ppl_cf.progress import progress

BLOCKS = 16  # independent Latin hypercubes, whose spread is the Monte Carlo error
_CELLS_AT_ONCE = 2**20  # of units by players


class Shares(NamedTuple):
    """By row of the evidence, and by player."""

    shares: np.ndarray
    mcse: np.ndarray
    value: np.ndarray  # the target's mean, given the row
    is_exact: bool


def exact_shares(
    question: Question, players: Sequence[str], posterior: Abduction, of_variance: bool, most_runs: int
) -> Shares | None:
    """Sum over every setting of discrete noise. None if there are too many."""
    cuts, cases = {}, 1
    for name in players:
        if (edges := noise_cuts(posterior.problem, name)) is None or (cases := cases * len(edges)) > most_runs:
            return None
        cuts[name] = edges
    if (units := posterior.listed(most_runs / cases)) is None:
        return None
    contributions, value = exact_contributions(question, cuts, units), units.evaluate(question.target)
    if of_variance:  # a coalition is worth the covariance of the target with its mean given their noise
        contributions = contributions * (value - units.weights @ value)[:, None]
    shares = np.zeros((len(posterior.ess), len(players)))
    np.add.at(shares, units.rows, units.weights[:, None] * contributions)
    return Shares(shares, np.zeros_like(shares), np.bincount(units.rows, units.weights * value), True)


def sampled_shares(
    question: Question,
    players: Sequence[str],
    posterior: Abduction,
    of_variance: bool,
    block: int,
    rng: np.random.Generator,
    progress_bar: bool,
) -> Shares:
    """Average over `BLOCKS * block` units for each row."""
    rows, count = len(posterior.ess), len(players)
    totals, squares = np.zeros((rows * BLOCKS, count + 1)), np.zeros((rows * BLOCKS, count + 1))
    batches = np.array_split(
        np.arange(rows * BLOCKS), min(math.ceil(totals.size * block / _CELLS_AT_ONCE), len(totals))
    )
    with progress(len(batches), "attribute", progress_bar) as bar:
        for blocks in batches:
            game = Game.of(
                question, players, posterior.draw(np.repeat(blocks // BLOCKS, block), rng, block), rng, block
            )
            contributions = game.contributions(rng)
            if of_variance:
                # Half of what redrawing the player alone does stands in for the target's distance from its mean:
                # it has the same covariance with the player's contribution, and none of the others' noise.
                contributions = contributions * (game.value[:, None] - game.mended()) / 2
            pairs = np.column_stack([contributions, game.value]).reshape(2, len(blocks), block, -1).mean(axis=0)
            totals[blocks], squares[blocks] = pairs.mean(axis=1), pairs.var(axis=1)
            bar.update()
    by_block = totals.reshape(rows, BLOCKS, -1)
    shares, value = _on_one_baseline(by_block[..., :-1], by_block[..., -1]), by_block[..., -1]
    # The units of all blocks come from the same particles, whose own error the blocks cannot show.
    among_units = squares.reshape(by_block.shape)[..., :-1].mean(axis=1) + shares.var(axis=1)
    variance = shares.var(axis=1, ddof=1) / BLOCKS + among_units / posterior.ess[:, None]
    return Shares(shares.mean(axis=1), np.sqrt(variance), value.mean(axis=1), False)


def _on_one_baseline(shares: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Each row has estimated the baseline anew. Its error goes back to the shares, most to those that vary most."""
    if len(shares) == 1 or not shares.size:
        return shares
    baseline = value - shares.sum(axis=-1)
    spread = shares.var(axis=1).mean(axis=0) + np.finfo(float).tiny
    return shares + (baseline - baseline.mean(axis=0))[..., None] * (spread / spread.sum())
