"""Abduction by sequential Monte Carlo: independent particle filters, enlarged until they agree."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.taped.density import Density
from ppl_cf.inference.taped.filtering import Paths, effective_count
from ppl_cf.inference.taped.statics import Statics
from ppl_cf.inference.taped.story import MANY_NOISES, Story, conclude, each_group, first_story
from ppl_cf.inference.taped.tape import Untaped
from ppl_cf.inference.task import Plan, Task
from ppl_cf.progress import expect

ISLANDS = 32  # enough for their spread to give the error to within an eighth
_DRAWS = 4096
_PARTICLES = 512  # in each island, at first
_MOST_WORK = 2**29  # particles times slots, in the largest filter: some tens of seconds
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


def smc(story: Story, bar: tqdm) -> Estimate:
    density, statics = Density(story.tape), Statics(story.filter)
    draws = -(-(story.request.num_samples or _DRAWS) // ISLANDS)
    size = max(_PARTICLES, draws)
    most = max(_MOST_WORK // (ISLANDS * sum(story.tape.examples[slot].numel() for slot in story.tape.nodes)), size)
    while True:
        paths, points = _filter(story, statics, size, draws, bar)
        agreement = effective_count(paths.log_evidence) / ISLANDS
        growth = 4.0
        if agreement >= _LEAST_AGREEMENT or size >= most:
            lineages = sum(len(np.unique(origins)) for origins in paths.origins)
            estimate = conclude(story, "smc", density.draws(density.blocks(paths.values)), paths.log_evidence, lineages)
            if 0 < agreement < _LEAST_AGREEMENT:
                reason = f"{ISLANDS} filters of {size:,} particles disagree on the probability of the evidence"
                estimate = replace(estimate, failures={0: reason})
            if not estimate.failures or size >= most:
                return replace(estimate, per_group=estimate.per_group | {"num_particles": np.array([ISLANDS * size])})
            growth = np.clip(2 * story.least_ess / max(estimate.per_group["ess"][0], 1), 2, 8)
        if (found := np.isfinite(paths.log_evidence)).sum() > ISLANDS // 2:
            statics.fit(points[np.repeat(found, draws)])
        size = int(min(growth * size, most))


def _filter(story: Story, statics: Statics, size: int, draws: int, bar: tqdm) -> tuple[Paths, np.ndarray]:
    """Paths from every island, and the noise of the static sites behind them."""
    wanted = {latent.value for latent in story.tape.latents.values()}
    at_once = max(_CELLS_PER_BATCH // (size * (story.tape.dimension + story.filter.widest)), 1)
    batches = [min(at_once, ISLANDS - done) for done in range(0, ISLANDS, at_once)]
    expect(bar, len(batches) * len(story.filter.stages))
    parts, points = [], []
    for islands in batches:
        start, noise = statics.propose((islands, size), story.rng)
        paths = story.filter.run((islands, size), draws, wanted, story.rng, start, tick=bar.update)
        if paths.broken:
            raise Untaped(f"the density at {paths.broken!r} is sometimes not a number")
        parts.append(paths)
        points.append(noise[paths.origins.ravel()])
    values = {slot: torch.cat([paths.values[slot] for paths in parts]) for slot in wanted}
    origins, log_evidence = (
        np.vstack([part.origins for part in parts]),
        np.hstack([part.log_evidence for part in parts]),
    )
    return Paths(values, origins, log_evidence, None), np.vstack(points)
