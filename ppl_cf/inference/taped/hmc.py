"""Abduction by Hamiltonian Monte Carlo: chains that start far apart, and run until they agree on every coordinate."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from ppl_cf.errors import Error, listing
from ppl_cf.inference.convergence import rhat
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.taped.density import Density
from ppl_cf.inference.taped.hamiltonian import Chains, ChainState, Metric, diagonal_metric
from ppl_cf.inference.taped.posterior import DEEP, UnconstrainedPosterior, densities
from ppl_cf.inference.taped.story import MANY_NOISES, TapedStory, conclude, each_group, first_story
from ppl_cf.inference.taped.tape import Untaped
from ppl_cf.inference.task import Plan, Task
from ppl_cf.progress import expect

_CELLS_PER_OPERATION = 2**14  # what an operation costs before it has computed anything
_MOST_WORK = 2**33  # cells, in all gradients: about a minute
_CHAINS = 32  # enough for their spread to give the error to within an eighth
_SMALL = 2**11  # cells for one chain, up to which twice the chains cost little more
_DRAWS = 48  # for each chain, at first
_WINDOW, _MOST_WINDOWS = 8, 24  # moves between fits of the metric
_SCOUTS = 64  # the particles in the filter that starts a chain
_LAG = 6  # spreads of the log density; chance puts no chain this far behind
_SLOPE = 10  # a gradient this many times its own spread points one way all the time
_HOPELESS = 1.5  # in log mass for each dimension; more than the correlations that its estimate ignores could make up
_MOST_RHAT = 1.1  # over thousands of coordinates, in chains this short, chance alone reaches 1.05
_PROGRESS = 0.8  # chains that mix at all halve the excess of R-hat when they run twice as long
_FAR_APART = 1.5
_FARTHEST_CHAIN = 2.5  # standard deviations from the others, in the mean of any coordinate
_MOST_DIVERGENT = 0.002  # the share of moves
_CAUTIOUS_ACCEPTANCE = 0.95  # Stan's usual remedy for divergences
_REPORTED_CHAINS = 4  # as ArviZ expects: a few long ones


def plan(task: Task) -> Plan | Error:
    story = first_story(task)
    if isinstance(story, Error):
        return story
    if rough := [name for name, latent in story.tape.latents.items() if not latent.is_smooth]:
        return Untaped(f"gradients cannot move {listing(rough)}")
    forms, size = list(densities(story.tape)), story.tape.dimension
    if task.request.method == "auto" and forms[0].depth > DEEP and story.is_gradual:
        return Untaped("a filter takes a long chain of operations more quickly")

    def sampler(own: TapedStory, bar: tqdm) -> Estimate:
        return hmc(own, forms if own is story else list(densities(own.tape)), bar)

    draws = max(task.request.num_samples or 0, _chain_count(forms[0]) * _DRAWS)
    summary = f"{draws:,} draws, or more if its diagnostics ask, of {size:,} noises"
    is_last_hope = size > MANY_NOISES and not story.is_gradual
    return Plan(partial(each_group, story, sampler), summary, draws, draws * size, is_last_hope)


def hmc(story: TapedStory, forms: list[Density], bar: tqdm) -> Estimate:
    """Try each form of the density briefly. Go on with the best, in rounds of twice the length."""
    trials = []
    for density in forms:
        trials.append(run := _Run(story, density, bar))
        if not run.fault:
            break
    else:
        run = min(trials, key=lambda trial: (trial.diverges, trial.r_hat))
    while True:
        if run.is_last or not run.fault:
            estimate = run.estimate()
            if run.is_last or not estimate.failures:
                return estimate
        run.draw(2 * len(run.states.position))


def _chain_count(density: Density) -> int:
    return 2 * _CHAINS if density.layers.cells <= _SMALL else _CHAINS


class _Run:
    """Chains for one form of the density, and their latest round of draws."""

    def __init__(self, story: TapedStory, density: Density, bar: tqdm) -> None:
        self.story, self.posterior, self.bar = story, UnconstrainedPosterior(density), bar
        count, self.r_hats = _chain_count(density), list[float]()
        self.cost = count * density.layers.cells + len(density.layers.steps) * _CELLS_PER_OPERATION
        self.chains = _start(story, self.posterior, count)
        self.states = _climb(self.chains, bar)
        self.draw(max(-(-(story.request.num_samples or 0) // count), _DRAWS))

    def draw(self, length: int) -> None:
        """A new round, tuned by the one before."""
        chains = self.chains
        self.story.check_room(length * len(chains.steps))
        expect(self.bar, _WINDOW + length)
        chains.most_leaps *= 2
        chains.learn(self.states)
        chains.run(_WINDOW, self.bar.update, chains.adapt_all)
        before = chains.leaps
        self.states = chains.run(length, self.bar.update)
        self.r_hat = float(np.nan_to_num(rhat(self.states.position.swapaxes(0, 1)).max(), nan=np.inf))
        self.r_hats.append(self.r_hat)
        self.diverges = chains.divergences > _MOST_DIVERGENT * self.states.log_density.size
        self.fault = self._fault()
        is_no_better = len(self.r_hats) > 1 and self.r_hat - 1 > _PROGRESS * (self.r_hats[-2] - 1)
        is_stuck = (is_no_better and self.r_hat > _FAR_APART) or (
            len(self.r_hats) > 2 and (is_no_better or self.diverges)
        )
        is_spent = (chains.leaps + 2 * (chains.leaps - before)) * self.cost > _MOST_WORK
        self.is_last = is_spent or (is_stuck and self.fault is not None)
        if self.diverges:
            chains.acceptance = _CAUTIOUS_ACCEPTANCE

    def _fault(self) -> str | None:
        """Why the draws cannot be trusted, whatever the target."""
        if self.r_hat > _MOST_RHAT:
            return f"the chains disagree (R-hat is {self.r_hat:.2f}): there are several modes, or they mix too slowly"
        watched = np.concatenate([self.states.position, self.states.log_density[..., None]], axis=-1)
        means, spread = watched.mean(axis=0), np.sqrt(watched.var(axis=0).mean(axis=0))
        if (np.abs(means - means.mean(axis=0)) > _FARTHEST_CHAIN * spread).any():
            return "one chain keeps apart from the others, perhaps in a mode of its own"
        if self.diverges:
            return f"{self.chains.divergences:,} paths diverged, at a funnel or an edge of the posterior"
        return None

    def estimate(self) -> Estimate:
        length, count, size = self.states.position.shape
        thinning = max(length * count // max(self.story.request.num_samples or 0, 2 * count * _DRAWS), 1)
        points = torch.from_numpy(self.states.position[::thinning].swapaxes(0, 1).reshape(-1, size))
        draws = self.posterior.density.draws(self.posterior.constrained(points)[0])
        estimate = conclude(self.story, "hmc", draws, np.zeros(count), lineages=len(points) / 4)
        return replace(
            estimate,
            per_group=estimate.per_group | {"r_hat": np.array([self.r_hat])},
            failures={0: self.fault} if self.fault else estimate.failures,
            chains=_REPORTED_CHAINS if estimate.weights.all() else 0,
        )


def _start(story: TapedStory, posterior: UnconstrainedPosterior, count: int) -> Chains:
    """A gradient shows only the mode at hand, so the chains start all over: each from a small filter of its own.

    Half of those follow the evidence, and the rest heed it less and less, down to a prior of twice the width.
    """
    density, powers = posterior.density, np.ones(count)
    powers[1::2] = np.geomspace(1e-6, 0.5, count // 2)
    scouts = int(np.clip(2**22 // (count * story.filter.widest), 1, _SCOUTS))
    paths = story.filter.run((count, scouts), 1, density.supports.keys(), story.rng, powers=powers)
    state = posterior(posterior.unconstrained(density.blocks(paths.values)))
    usable = np.isfinite(state.log_density + state.gradient.sum(axis=1))
    if usable.sum() < count // 4:
        raise Untaped("the log density, or its gradient, is not finite at most starting points")
    chains = Chains(posterior, state, Metric(np.ones(1)), np.full(count, 0.3), story.rng)
    chains.keep_only(usable)
    chains.metric = diagonal_metric(chains.state)
    return chains


def _climb(chains: Chains, bar: tqdm) -> ChainState:
    """Move until the chains stop finding more of the posterior, and return the last states."""
    size, before = chains.state.position.shape[1], -np.inf
    wobble = math.sqrt(size / 2) + 1  # the spread of the log density, within a normal posterior
    for window in range(_MOST_WINDOWS):
        expect(bar, _WINDOW)
        states = chains.run(_WINDOW, bar.update, chains.adapt_each)
        masses = _log_masses(states)
        usual = np.median(masses)
        lagging = masses < usual - _LAG * wobble
        if usual - before < wobble and not lagging.any():
            break
        if window and not lagging.any():
            chains.learn(states)
        else:
            chains.metric = diagonal_metric(states)
        if window >= 2:  # a chain that has settled in a mode of its own stays, unless that is beyond doubt a tiny one
            on_a_slope = (np.abs(states.gradient.mean(axis=0)) > _SLOPE * states.gradient.std(axis=0)).any(axis=1)
            hopeless = masses < np.quantile(masses, 0.75) - _HOPELESS * (size + 16)
            chains.keep_only(~(lagging & on_a_slope) & ~hopeless)
        before = usual
    return states


def _log_masses(states: ChainState) -> np.ndarray:
    """By chain, roughly how much of the posterior is near it: height times width. A funnel's neck has little."""
    steepness = np.abs(states.gradient).mean(axis=0).clip(min=1e-12)
    return states.log_density[-1] - np.log(steepness).sum(axis=1)
