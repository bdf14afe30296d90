"""Two ways to fit the mean outcome in every arm: SVI alone, or SVI and then a search over terms."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from tqdm import tqdm

from ppl_cf.effects.features import smooth
from ppl_cf.effects.features.representation import WAVES, Curve, Kernel, Representation, Surface
from ppl_cf.effects.fitted.noise import relative_noise
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.fitting import handover, story
from ppl_cf.effects.fitting.shape import WILD
from ppl_cf.effects.fitting.simple import fit_log_size
from ppl_cf.effects.fitting.variational import CENTRES, Learner
from ppl_cf.effects.searching.averaging import DRAWS_PER_STATE, STATES, WIDENING, Stretch, average, weight_draws
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.gram import Layer
from ppl_cf.effects.searching.rows import Rows

_FIRST_RATES, _LATER_RATES = (0.12,), (0.08, 0.025)  # of learning
_MOST_ROUNDS = 20
# A chain that trails by more than this many nats, before each further round, would not catch up.
_HOPELESS = (160, 120, 80, 40)
# Evidence is overconfident when neither explanation is exactly right, so it is divided by a temperature. Two chains
# that differ only by chance get a higher one.
_TEMPERATURE, _TWIN_TEMPERATURE = 12.0, 48.0
_PHI_DRAWS, _MOST_ROWS_FOR_PHI_DRAWS = 8, 20_000  # each takes a pass over the rows; larger tables get two


class Surfaces(NamedTuple):
    """The draws, how the noise varies by row, and the learner that ran SVI."""

    stretches: list[Stretch]
    spread: Surface | None
    learner: Learner


def fit_by_search(sharp: Chain, rows: Rows, outcome: Outcome, balance: float, bar: tqdm) -> Surfaces:
    """Grow products, learn the smooth features by SVI, then average over what is open."""
    # Products can mimic a smooth surface and the reverse, and a chain seldom leaves the explanation it
    # starts from. So one chain starts from each.
    smooth, spare = sharp.fork(), sharp.fork()
    sharp.grow(_MOST_ROUNDS, patience=4)
    bar.update()

    axes = handover.curved_columns(sharp)
    smooth.fit, smooth.state.noise = sharp.fit, sharp.state.noise
    learner = Learner(smooth, outcome, handover.first_directions(sharp), handover.first_relevance(sharp), balance)
    learner.learn(smooth, _FIRST_RATES, bar)
    handover.offer_smooth(smooth, learner.parameters(), axes, handover.influence(sharp))
    handover.switch_on_learned(smooth)
    for hopeless in _HOPELESS:
        if smooth.log_posterior > sharp.log_posterior - hopeless:
            smooth.grow(rounds=1)
    sharp.borrow_smooth(smooth)
    sharp.grow(rounds=1)

    shares = _shares(sharp, smooth, _TEMPERATURE)
    if smooth not in shares:
        # The time that SVI would take is better spent on a second way to grow the products.
        spare.grow(_MOST_ROUNDS)
        spare.borrow_smooth(sharp)
        shares = _shares(sharp, spare, _TWIN_TEMPERATURE)
    leader = next(iter(shares))
    spread = _fit_spread(leader, outcome)
    for chain in shares:
        chain.precision = _precision(spread, chain.rows, len(chain.x))
    if smooth in shares:
        learner.learn(leader, _LATER_RATES, bar)
        handover.offer_smooth(leader, learner.parameters(), axes, handover.influence(leader))

    precision, stretches = _precision(spread, rows, len(sharp.x)), []
    for chain, states in shares.items():
        # Turning would undo the balance, by moving the directions to where the outcome alone puts them.
        stretches += average(chain, rows, precision, states, turn=not balance, bar=bar)
    return Surfaces(stretches, spread, learner)


def fit_by_svi(chain: Chain, rows: Rows, outcome: Outcome, balance: float, bar: tqdm) -> Surfaces:
    """Fit the Pyro model, and draw from its guide. The chain never takes a step: it only holds the rows."""
    starts = handover.first_directions(chain), handover.first_relevance(chain)
    learner = Learner(chain, outcome, *starts, balance, lines=True)
    if outcome.linear:
        chain.fit = chain.rows.y.clip(-WILD, WILD)  # a cap about a flat first fit would cut off every steep curve
    learner.learn(chain, _FIRST_RATES, bar)
    chain.fit, chain.state.noise = learner.fit, learner.noise
    spread = _fit_spread(chain, outcome)
    chain.precision = _precision(spread, chain.rows, len(chain.x))
    learner.learn(chain, (*_FIRST_RATES, *_LATER_RATES), bar)
    chain.fit, chain.state.noise = learner.fit, learner.noise

    p = learner.parameters()
    _heads_given_phi(chain, learner, p.direction_mean)
    fit = chain.predict(rows)
    chain.rows, chain.fit, chain.precision = rows, fit, _precision(spread, rows, len(chain.x))
    count = _PHI_DRAWS if len(rows.y) <= _MOST_ROWS_FOR_PHI_DRAWS else 2
    deviations, stretches = p.direction_posterior.sample((count // 2,)) - p.direction_mean, []
    for deviation in [*deviations, *-deviations]:
        layer, draws = _heads_given_phi(chain, learner, p.direction_mean + deviation), STATES * DRAWS_PER_STATE // count
        weights = weight_draws(chain, layer, draws)
        weights += WIDENING * (weights - weights.mean(2, keepdims=True))
        stretches.append(Stretch(Surface(chain.representation, weights), np.sqrt(chain.draw_noise(layer, draws))))
        bar.update()
    return Surfaces(stretches, spread, learner)


def _heads_given_phi(chain: Chain, learner: Learner, directions: torch.Tensor) -> Layer:
    """Put the story's Phi in the chain, and find the posterior of its heads on the chain's rows."""
    p, extra, lines = learner.parameters(), chain.representation.extra, learner.lines
    curves = [Curve.along(*pair, chain.x) for pair in zip(directions.double().numpy(), p.rates.tolist(), strict=True)]
    chain.representation = Representation(lines, extra, curves)
    for centres, metric in zip(learner.centres, p.log_relevance.exp().double(), strict=True):
        whitener = smooth.whitener(centres, metric).numpy()
        kernel = Kernel(np.arange(len(chain.x)), metric.numpy(), centres.double().numpy(), whitener)
        chain.representation.kernels.append(kernel)

    # Where each of the story's features lies in a `Representation`, whose curves have more of them.
    first_curve = 1 + extra + len(lines)
    line = first_curve + (3 + WAVES) * np.arange(story.DIRECTIONS)
    waves = line[:, None] + 3 + np.arange(story.WAVES)
    centres = line[-1] + 3 + WAVES + np.arange(sum(CENTRES))
    place = np.concatenate(
        [line, line + 1, waves.ravel(), centres, np.arange(1 + extra, first_curve), range(1 + extra)]
    )
    columns = learner.columns._replace(
        feature=place[learner.columns.feature], scale=learner.head_scales(p).double().numpy()
    )
    layer = Layer(chain.gram(), chain.loadings, chain.state.noise, columns)
    chain.weights = chain.weights_of(layer)
    return layer


def _shares(first: Chain, second: Chain, temperature: float) -> dict[Chain, int]:
    """How many states each chain supplies, the leader first."""
    leader, other = sorted([first, second], key=lambda chain: -chain.log_posterior)
    trailing = round(STATES * expit((other.log_posterior - leader.log_posterior) / temperature))
    return {leader: STATES - trailing, other: trailing} if trailing > 2 else {leader: STATES}


def _fit_spread(chain: Chain, outcome: Outcome) -> Surface | None:
    """The log of the noise's size, beyond what its mean explains."""
    if outcome.binary:
        return None
    rows, mean = chain.rows._replace(inputs=chain.x, cluster=None), outcome.mean(chain.fit)
    if outcome.linear:
        return fit_log_size(rows._replace(y=np.abs(rows.y - mean) + 1e-3), chain.rng)
    # Where many outcomes are zero, only squares keep step with the variance.
    residual = chain.likelihood.capped(
        rows.y, mean, chain.state.noise[rows.arm], chain.precision
    ) / outcome.noise_scale(mean)
    log_variance = fit_log_size(rows._replace(y=residual**2 + 1e-6), chain.rng)
    return replace(log_variance, weights=log_variance.weights / 2)


def _precision(spread: Surface | None, rows: Rows, covariates: int) -> np.ndarray:
    return rows.own(relative_noise(spread, rows.inputs[:covariates], rows.arms)) ** -2
