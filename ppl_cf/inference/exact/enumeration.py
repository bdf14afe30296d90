"""Exact answers by running every setting of the noise."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error, ModelError, TooLargeError, listing
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import check_particles, joint_values, weigh_events
from ppl_cf.inference.exact.settings import MAX_UNITS, every_response, every_setting, log2_settings, unlisted_noise
from ppl_cf.inference.particles import Particles
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import abduct, predict
from ppl_cf.inference.task import Plan, Task

_MAX_CELLS = 2**31
_AUTO_PATIENCE = 1 / 8  # of the limits: beyond that, sampling is much the quicker


def plan(task: Task) -> Plan | Error:
    problem = task.problem
    if obstacle := _obstacle(problem, _AUTO_PATIENCE if task.request.method == "auto" else 1):
        return obstacle
    settings = 2 ** log2_settings(problem)
    return Plan(lambda _, bar: _collect(problem, bar), f"{settings:,.0f} settings of the noise", settings, settings)


def enumerate_particles(problem: Problem, bar: tqdm) -> Iterator[Particles]:
    """The joint posterior of the noise, in batches, with each particle's fate in every world of the question."""
    for particles in every_setting(problem, bar):
        # A site such as Bernoulli(p[x]) hides its noise, so its responses are listed as each world calls for them.
        particles = every_response(problem, particles, FACTUAL, partial(abduct, problem)).possible()
        if len(particles):
            for world in problem.worlds:
                particles = every_response(problem, particles, world, partial(predict, problem, world=world))
            yield weigh_events(problem, particles).possible()


def _obstacle(problem: Problem, patience: float) -> Error | None:
    """Why the noise cannot be listed, within a share of the limits."""
    if names := unlisted_noise(problem):
        return ModelError(
            f"The evidence leaves {listing(names)} open, with no finite list of values, so there is no exact answer. "
            "Use method='auto' to sample."
        )
    structure, bits = problem.structure, log2_settings(problem)
    # Each value's chance under Gumbel-max noise is an integral with a piece for each pair of values.
    races = (problem.sites[name].categories ** 2 for name in problem.shared_noise if problem.kind(name) == "gumbel")
    cells = problem.cells + max(races, default=0)
    limit = patience * (min(MAX_UNITS, _MAX_CELLS / cells) if structure.batched else 4 * structure.slow_runs)
    # Sampling would take a thousand runs for each group, so a short list is always the better way.
    if (
        bits > 6
        and bits + math.log2(problem.groups) > math.log2(limit)
        and (bits > 11 or problem.groups * 2**bits > 4 * MAX_UNITS)
    ):
        size = f"{2**bits:,.0f}" if bits < 40 else f"2^{bits:.0f}"
        each = f" for each of {problem.groups:,} rows and draws" if problem.groups > 1 else ""
        slow = "" if structure.batched else " for a model that has to run one unit at a time"
        return TooLargeError(
            f"Enumeration needs up to {size} settings of the noise{each}; the limit is {limit:,.0f}{slow}. Use "
            "method='auto'."
        )
    return None


def _collect(problem: Problem, bar: tqdm) -> Estimate:
    """The exact distribution of the target in each group."""
    batches = []
    for particles in enumerate_particles(problem, bar):
        check_particles(problem, particles)
        target = particles.evaluate(problem.question.target)
        batches.append((particles.group, particles.final_log_weight, target, joint_values(problem, particles)))
    if not batches:
        batches = [(np.zeros(0, dtype=int), np.zeros((0, problem.parts)), np.zeros((0, problem.parts)), {})]

    group = np.concatenate([batch[0] for batch in batches])
    if np.array_equal(group, np.arange(problem.groups)) and not batches[0][3]:  # the evidence fixes all the noise
        log_evidence = np.concatenate([batch[1] for batch in batches]).sum(axis=1)
        estimate = Estimate.certain("enumerate", np.concatenate([batch[2] for batch in batches]))
        return replace(
            estimate,
            per_group={"log_evidence": log_evidence},
            details={"settings": 1},
            assumptions=problem.assumptions(),
        )
    order, counts = group.argsort(kind="stable"), np.bincount(group, minlength=problem.groups)
    place = np.empty_like(group)
    place[order] = np.arange(len(group)) - np.repeat(counts.cumsum() - counts, counts)

    def by_group(parts: list[np.ndarray], fill: float) -> np.ndarray:
        table = np.full((problem.groups, max(counts.max(), 1), *parts[0].shape[1:]), fill)
        table[group, place] = np.concatenate(parts)
        return table

    log_weight = by_group([batch[1] for batch in batches], -np.inf)
    peak = np.nan_to_num(log_weight.max(axis=1, keepdims=True), neginf=0.0)
    weights = np.exp(log_weight - peak)
    with np.errstate(divide="ignore"):
        log_evidence = (np.log(weights.sum(axis=1)) + peak[:, 0]).sum(axis=1)
    estimate = Estimate.weighted("enumerate", by_group([batch[2] for batch in batches], 0.0), weights)
    joint = {label: by_group([batch[3][label] for batch in batches], 0.0) for label in batches[0][3]}
    return replace(
        estimate,
        per_group={"log_evidence": log_evidence},
        details={"settings": int(counts.max())},
        joint=joint,
        assumptions=problem.assumptions(),
    )
