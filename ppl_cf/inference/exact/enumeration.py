"""Plan an enumeration, and collect its units into an estimate."""

import math
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import ModelError, TooLargeError, listing
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.evidence import check_units
from ppl_cf.inference.exact.settings import MAX_UNITS, log2_settings, unlisted_noise
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.sampling.noise_space import joint_values
from ppl_cf.inference.steps import enumerate_units

_MAX_CELLS = 2**31


def check_enumerable(problem: Problem, patience: float = 1.0) -> None:
    """Raise unless the noise can be listed, within a share of the limits."""
    if names := unlisted_noise(problem):
        raise ModelError(
            f"The evidence leaves {listing(names)} open, with no finite list of values, so there is no exact answer. "
            "Use method='auto' to sample."
        )
    structure, bits = problem.structure, log2_settings(problem)
    limit = patience * (min(MAX_UNITS, _MAX_CELLS / problem.cells()) if structure.batched else 4 * structure.slow_runs)
    # Sampling would take a thousand runs for each group, so a short list is always the better way.
    if (
        bits > 6
        and bits + math.log2(problem.groups) > math.log2(limit)
        and (bits > 11 or problem.groups * 2**bits > 4 * MAX_UNITS)
    ):
        size = f"{2**bits:,.0f}" if bits < 40 else f"2^{bits:.0f}"
        each = f" for each of {problem.groups:,} rows and draws" if problem.groups > 1 else ""
        slow = "" if structure.batched else " for a model that has to run one unit at a time"
        raise TooLargeError(
            f"Enumeration needs up to {size} settings of the noise{each}; the limit is {limit:,.0f}{slow}. Use "
            "method='auto'."
        )


def enumerate_exactly(problem: Problem, bar: tqdm) -> Estimate:
    """The exact distribution of the target in each group."""
    batches = []
    for units in enumerate_units(problem):
        check_units(problem, units)
        target = units.evaluate(problem.question.target)
        batches.append((units.group, units.final_log_weight, target, joint_values(problem, units)))
        bar.update(len(units))
    if not batches:
        batches = [(np.zeros(0, dtype=int), np.zeros((0, problem.parts)), np.zeros((0, problem.parts)), {})]

    group = np.concatenate([batch[0] for batch in batches])
    if np.array_equal(group, np.arange(problem.groups)) and not batches[0][3]:  # the evidence fixes all the noise
        log_evidence = np.concatenate([batch[1] for batch in batches]).sum(axis=1)
        estimate = Estimate.certain("enumerate", np.concatenate([batch[2] for batch in batches]))
        return replace(estimate, per_group={"log_evidence": log_evidence}, details={"settings": 1})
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
        estimate, per_group={"log_evidence": log_evidence}, details={"settings": int(counts.max())}, joint=joint
    )
