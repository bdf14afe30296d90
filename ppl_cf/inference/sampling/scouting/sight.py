"""What a watched run shows at some points of a noise space."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.scope import FACTUAL


class Sight(NamedTuple):
    """By case and point."""

    log_likelihood: np.ndarray  # -inf where the evidence rules the point out
    ceiling: np.ndarray  # what that would be if every observation fitted
    residuals: np.ndarray  # along a last axis
    guards: np.ndarray  # likewise; the last is the distance from the hard evidence


def look(space: NoiseSpace, points: np.ndarray) -> Sight:
    problem, count = space.problem, points.shape[1]
    particles = space.weighed(points, replace(problem, is_watched=True))
    run = particles.runs[FACTUAL]

    def by_case(arrays: Iterable[np.ndarray]) -> np.ndarray:
        own = [array for array in arrays if problem.parts == 1 or array.shape[1:2] == (problem.parts,)]
        columns = [array.reshape(len(space.groups), count, problem.parts, -1) for array in own]
        table = np.concatenate([np.empty((len(space.groups), count, problem.parts, 0)), *columns], axis=-1)
        return table.swapaxes(1, 2).reshape(space.cases, count, -1)

    log_weight, violation = (
        by_case([np.broadcast_to(each, (len(particles), problem.parts))])[..., 0]
        for each in (particles.log_weight, particles.violation)
    )
    headroom = np.nan_to_num(by_case(run.headroom.values()), nan=0.0, posinf=np.inf).sum(axis=-1)
    if any(problem.sites[name].kind == "factor" for name in problem.scored):
        headroom = headroom + np.inf  # it shows no residual
    usable = np.isfinite(log_weight)
    switches = by_case(guard for each in particles.runs.values() for guard in each.guard.values())
    guards = np.concatenate([switches, violation[..., None]], axis=-1)
    return Sight(
        np.where(usable & (violation == 0), log_weight, -np.inf),
        np.where(usable, log_weight, -np.finfo(float).max) + headroom,
        *(np.nan_to_num(each, posinf=0.0, neginf=0.0) for each in (by_case(run.residual.values()), guards)),
    )
