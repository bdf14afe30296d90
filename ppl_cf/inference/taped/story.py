"""What the samplers on a tape share: when they are needed, and how their draws become an answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.convergence import ROUNDING
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate, merge
from ppl_cf.inference.evidence import check_particles, joint_values, weigh_events, weigh_observations
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem, pose
from ppl_cf.inference.sampling.budget import ENOUGH_ESS, Budget
from ppl_cf.inference.sampling.curvature import _is_quadratic, has_affordable_curvature
from ppl_cf.inference.sampling.noise_space import NoiseSpace, with_error
from ppl_cf.inference.sampling.weighing import checked_for_rare_values
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import predict_all, run_conditioned
from ppl_cf.inference.taped.density import Draws
from ppl_cf.inference.taped.filtering import Filter
from ppl_cf.inference.taped.recording import record
from ppl_cf.inference.taped.tape import Tape, Untaped
from ppl_cf.inference.task import Request, Task
from ppl_cf.memory import check_memory

_FEW_NOISES = 12  # up to here, "mcmc" searches more thoroughly for modes
MANY_NOISES = 256  # past this, the samplers without a tape take minutes and seldom succeed
_MOST_SCOUTED = 48  # noises; with more, a search for rare values of the target would cost more than the answer
_FEW_GROUPS = 16  # a tape takes groups one by one, and the other samplers all at once
_PILOT_DRAWS, _PILOT_ESS = 512, 8  # at this rate, importance sampling soon has enough
_CELLS_PER_BATCH = 2**26  # a long story pays for every batch, so they are large
_BYTES_PER_NUMBER = 48  # in a draw: its value, its gradient, and the copies that summaries make
_TAPE_TOLERANCE = 1e-5  # on a log density, relative to its size; float32 rounds at a hundredth of this


@dataclass(frozen=True)
class TapedStory:
    """One group's posterior, on tape."""

    problem: Problem
    request: Request
    group: int
    tape: Tape
    rng: np.random.Generator

    @classmethod
    def of(cls, problem: Problem, request: Request, group: int) -> "TapedStory":
        return cls(problem, request, group, record(problem, group), np.random.default_rng([request.seed, group]))

    @cached_property
    def filter(self) -> Filter:
        return Filter(self.tape)

    @property
    def least_ess(self) -> float:
        least = Budget(self.problem, self.request, self.rng).least_ess
        return min(least, ENOUGH_ESS / self.pooled)

    @property
    def pooled(self) -> int:
        """An answer that pools many posterior draws needs this many times less from each."""
        return 4 if self.problem.draw_count > _FEW_GROUPS else 1

    def check_room(self, draws: int) -> None:
        size = self.tape.dimension
        check_memory(_BYTES_PER_NUMBER * draws * size, f"{draws:,} draws of {size:,} noises", "Lower num_samples.")

    @property
    def is_gradual(self) -> bool:
        """Whether the evidence comes in as the noise does, so that resampling can help."""
        sizes = (sum(self.tape.examples[slot].numel() for slot in stage.noises) for stage in self.filter.stages)
        return max(sizes) <= self.tape.dimension / 2


Sampler = Callable[[TapedStory, tqdm], Estimate]
_FIRST_STORIES = WeakKeyDictionary[Task, "TapedStory | Error"]()  # so that two samplers need only one tape


@contextmanager
def _blame_tape() -> Iterator[None]:
    """A step may have no gradient, or fail far out in a tail. The other methods will show if the model is at fault."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise Untaped(f"a step on its tape raised {type(error).__name__}: {str(error)[:200]!r}") from error


def first_story(task: Task) -> TapedStory | Error:
    """The story of the first group, or why no sampler on a tape should take the task."""
    if task not in _FIRST_STORIES:
        try:
            _FIRST_STORIES[task] = _first_story(task)
        except Untaped as reason:
            _FIRST_STORIES[task] = reason.with_traceback(None)
    return _FIRST_STORIES[task]


@_blame_tape()
def _first_story(task: Task) -> TapedStory:
    is_auto, request = task.request.method == "auto", task.request
    if is_auto:
        whole = Budget(task.problem, request, np.random.default_rng(0)).whole
        few = _FEW_NOISES if task.problem.groups <= _FEW_GROUPS else 2 * _FEW_NOISES
        if whole.dimension <= few or task.problem.parts > 1:
            raise Untaped("the other samplers suit it better")
        if whole.dimension <= MANY_NOISES and has_affordable_curvature(whole) and _is_quadratic(whole):
            raise Untaped("its posterior is normal, and can be drawn from directly")
    problem = pose(task.structure, task.question, request.noise, request.also)  # with no plate split into parts
    story = TapedStory.of(
        replace(problem, solving=task.problem.solving, trusts_noise=task.problem.trusts_noise), request, 0
    )
    if is_auto and story.filter.prior_ess(_PILOT_DRAWS, _PILOT_ESS, np.random.default_rng(0)) >= _PILOT_ESS:
        raise Untaped("draws from the prior fit the evidence well enough")
    return story


@_blame_tape()
def each_group(first: TapedStory, sampler: Sampler, groups: np.ndarray, bar: tqdm) -> Estimate:
    parts = []
    for at, group in enumerate(groups):
        story = TapedStory.of(first.problem, first.request, group) if group else first
        estimate = sampler(story, bar)
        if story.tape.dimension <= _MOST_SCOUTED and at < _FEW_GROUPS:
            estimate = checked_for_rare_values(estimate, NoiseSpace(story.problem, np.array([group]), story.rng))
        if story.request.keep:
            estimate = estimate.resampled(story.request.keep, story.rng)
        elif len(groups) > _FEW_GROUPS:
            estimate = estimate.compact()
        parts.append((np.array([at]), estimate))
    return replace(merge(parts, len(groups)), assumptions=first.problem.assumptions())


def conclude(story: TapedStory, method: str, draws: Draws, log_weights: np.ndarray, lineages: float) -> Estimate:
    """The estimate from independent replicates, which have a log weight each and their draws laid end to end.

    Its error is their spread. A target that never varies is trusted no further than the number of `lineages`.
    """
    problem, count, replicates = story.problem, len(draws.score), len(log_weights)
    size = max(_CELLS_PER_BATCH // problem.cells, 1)
    batches = [_through_the_handlers(story, draws, slice(at, at + size)) for at in range(0, count, size)]
    values = np.concatenate([particles.evaluate(problem.question.target) for particles in batches])
    kept = [joint_values(problem, particles) for particles in batches]
    joint = {name: np.concatenate([part[name] for part in kept])[None] for name in kept[0]}
    alive = np.concatenate([particles.alive for particles in batches])
    log_weight = np.where(alive, np.repeat(log_weights, count // replicates), -np.inf)
    weights = np.exp(log_weight - (peak := log_weight.max(initial=np.finfo(float).min)))
    estimate = Estimate.weighted(method, values[None], weights[None])

    with np.errstate(all="ignore"):
        pulls = (estimate.weights * (estimate.values - estimate.mean)).reshape(replicates, count // replicates, -1)
        error = np.sqrt((pulls.sum(axis=1) ** 2).sum(axis=0) * replicates / (replicates - 1))
        varies = np.sqrt(estimate.variance.ravel()) > ROUNDING * np.abs(estimate.mean.ravel())
        ess = np.nanmin((estimate.variance.ravel() / error**2)[varies], initial=alive.sum())
        # The tape leaves out evidence that is equally likely for every particle.
        rest = np.concatenate([particles.final_log_weight[:, 0] for particles in batches]) - draws.score.numpy()
        log_evidence = np.log(weights.mean()) + peak + rest[weights.argmax()]
    failures = {}
    if not weights.any():
        failures[0] = NO_DRAW_FITS
    elif ess < story.least_ess:
        failures[0] = f"{count:,} draws give an effective sample size of {ess:.0f}, below {story.least_ess:.0f}"
    per_group = {"ess": np.array([ess]), "num_samples": np.array([count])}
    if method == "smc" and not failures:
        per_group["log_evidence"] = np.array([log_evidence])
    worth = np.array([ess if varies.any() else min(ess, lineages)])
    estimate = with_error(estimate, error.reshape(estimate.mean.shape), worth, problem)
    return replace(estimate, per_group=per_group, failures=failures, joint=joint)


def _through_the_handlers(story: TapedStory, draws: Draws, rows: slice) -> Particles:
    """Replay some draws in the model itself, which recovers their noise, and take that through every world."""
    problem, score = story.problem, draws.score[rows].numpy()
    count = len(score)
    particles = Particles(
        np.full(count, story.group),
        {key: story.rng.standard_normal((count, *problem.noise_shape(key[0]))) for key in problem.noise_keys()},
        {(name, FACTUAL): values[rows] for name, values in draws.values.items()},
        log_weight=np.zeros((count, 1)),
    )
    run = run_conditioned(problem, particles, problem.evidence_of(particles.group))
    fits = np.isfinite(score) & (run.violation[:, 0] == 0)
    gaps = run.log_weight[fits, 0] - score[fits]
    if fits.any() and not np.ptp(gaps) <= _TAPE_TOLERANCE * (10 + abs(score[fits]).max()):
        raise Untaped("the model does something that a tape of its operations cannot repeat")
    particles = weigh_observations(problem, particles.with_run(FACTUAL, run))
    particles = particles.weighed(violation=~np.isfinite(score)[:, None])
    particles = weigh_events(problem, predict_all(problem, particles))
    check_particles(problem, particles)
    return replace(particles, noise={}, chosen={})
