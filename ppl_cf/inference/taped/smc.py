"""Abduction by sequential Monte Carlo: independent particle filters, enlarged until they agree."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import NO_DRAW_FITS, Estimate
from ppl_cf.inference.taped.density import Density
from ppl_cf.inference.taped.filtering import Trajectories, effective_count
from ppl_cf.inference.taped.statics import Statics
from ppl_cf.inference.taped.story import MANY_NOISES, TapedStory, conclude, each_group, first_story
from ppl_cf.inference.taped.tape import Untaped
from ppl_cf.inference.task import Plan, Task
from ppl_cf.progress import expect

ISLANDS = 32  # enough for their spread to give the error to within an eighth
_DRAWS = 4096
_PARTICLES = 512  # in each island, at first
_MOST_WORK = 2**26  # particles times noises, in the largest filter: up to a minute, for counts
_LONGEST_SEARCH = 16  # times the first filter, while no particle at all fits
_CELLS_PER_BATCH = 2**24
_LEAST_AGREEMENT = 0.5  # the islands' effective share, when each is weighed by its estimate of the evidence


def plan(task: Task) -> Plan | Error:
    story = first_story(task)
    if isinstance(story, Error):
        return story
    if task.request.method == "auto" and not story.is_gradual:
        return Untaped("most of the noise is drawn before any evidence comes in")
    count, size = ISLANDS * _PARTICLES, story.tape.dimension
    summary = (
        f"{count:,} particles, or more if its diagnostics ask, of {size:,} noises in {len(story.filter.stages):,} steps"
    )
    return Plan(partial(each_group, story, smc), summary, count, count * size, is_last_hope=size > MANY_NOISES)


def smc(story: TapedStory, bar: tqdm) -> Estimate:
    """Filter again with more particles, and a better proposal for the static sites, until the diagnostics pass."""
    density, statics = Density(story.tape), Statics(story.filter)
    draws = -(-(story.request.num_samples or _DRAWS // story.pooled) // ISLANDS)
    story.check_room(ISLANDS * draws)
    size = first = max(_PARTICLES // story.pooled, draws)
    most = max(_MOST_WORK // (ISLANDS * (story.tape.dimension + story.filter.widest)), first)
    while True:
        paths, points = _filter(story, statics, size, draws, bar)
        found = np.isfinite(paths.log_evidence)
        agree = bool(effective_count(paths.log_evidence) >= _LEAST_AGREEMENT * ISLANDS)
        # The variance of the log evidence falls in proportion to the particles, and has to end below about 1.
        is_hopeless = size > first and found.any() and paths.log_evidence[found].var() > 4 * most / size
        is_last = size >= most or is_hopeless or (size >= _LONGEST_SEARCH * first and not found.any())
        growth = 4.0
        if agree or is_last:
            estimate = _estimate(story, density, paths, size, agree)
            if is_last or estimate.failures.get(0, NO_DRAW_FITS) == NO_DRAW_FITS:
                return estimate
            growth = np.clip(2 * story.least_ess / max(estimate.per_group["ess"][0], 1), 2, 8)
        if found.sum() > ISLANDS // 2:
            statics.fit(points[np.repeat(found, draws)])
        size = int(min(growth * size, most))
        if agree and story.problem.events:  # they are met last, by dropping draws
            draws = min(int(growth * draws), _LONGEST_SEARCH * _PARTICLES)


def _estimate(story: TapedStory, density: Density, paths: Trajectories, size: int, agree: bool) -> Estimate:
    lineages = sum(len(np.unique(origins)) for origins in paths.origins)
    estimate = conclude(story, "smc", density.draws(density.blocks(paths.values)), paths.log_evidence, lineages)
    if not agree and estimate.failures.get(0) != NO_DRAW_FITS:
        reason = f"{ISLANDS} filters of {size:,} particles disagree on the probability of the evidence"
        estimate = replace(estimate, failures={0: reason})
    return replace(estimate, per_group=estimate.per_group | {"num_particles": np.array([ISLANDS * size])})


def _filter(story: TapedStory, statics: Statics, size: int, draws: int, bar: tqdm) -> tuple[Trajectories, np.ndarray]:
    """Paths from every island, and the noise of the static sites behind them."""
    wanted = {latent.value for latent in story.tape.latents.values()}
    at_once = max(_CELLS_PER_BATCH // (size * (story.tape.dimension + story.filter.widest)), 1)
    batches = [min(at_once, ISLANDS - done) for done in range(0, ISLANDS, at_once)]
    expect(bar, len(batches) * len(story.filter.stages))
    parts, points = [], []
    for islands in batches:
        start, noise = statics.propose((islands, size), story.rng)
        paths = story.filter.run((islands, size), draws, wanted, story.rng, start, tick=bar.update)
        if paths.is_broken:
            raise Untaped("a site sometimes has invalid parameters, or no finite density")
        parts.append(paths)
        points.append(noise[paths.origins.ravel()])
    values = {slot: torch.cat([paths.values[slot] for paths in parts]) for slot in wanted}
    origins, log_evidence = (
        np.vstack([part.origins for part in parts]),
        np.hstack([part.log_evidence for part in parts]),
    )
    return Trajectories(values, origins, log_evidence, is_broken=False), np.vstack(points)
