"""Exact evidence on sites that share their noise, such as the parts of a correlated vector."""

import math
from dataclasses import replace

import numpy as np

from ppl_cf.inference.evidence import Unsolved
from ppl_cf.inference.particles import Particles, tiled
from ppl_cf.inference.problem import Problem
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.steps import run_conditioned
from ppl_cf.model.program import Arrays

_CHECKS = 3


def project(sites: list[str], noises: list[str], problem: Problem, particles: Particles, solved: Arrays) -> Particles:
    """Move each unit's noise onto the plane where the sites meet their evidence, and weigh it by the density there.

    This is exact conditioning of a normal distribution, so the sites must be jointly affine in the normal noise.
    """
    shapes = {(name, FACTUAL): problem.noise_shape(name) for name in noises}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def with_noise(particles: Particles, flat: np.ndarray) -> Particles:
        blocks = zip(shapes.items(), np.split(flat, ends[:-1], axis=1), strict=True)
        return replace(
            particles, noise=particles.noise | {key: block.reshape(-1, *shape) for (key, shape), block in blocks}
        )

    # The origin and each axis give the plane. A few scattered points show whether it is one.
    scattered = 2 * np.random.default_rng(0).standard_normal((_CHECKS, ends[-1]))
    points = np.concatenate([np.eye(ends[-1] + 1, ends[-1], -1), scattered])
    trial = with_noise(particles.repeated(len(points)), np.repeat(points, len(particles), axis=0))
    run = run_conditioned(problem, trial, problem.evidence_of(trial.group) | tiled(solved, len(points)))
    values = _side_by_side([run.computed[name] for name in sites]).reshape(len(points), len(particles), -1)
    changes = np.moveaxis(values[1:] - values[0], 0, -1)
    jacobian, seen = changes[..., :-_CHECKS], changes[..., -_CHECKS:]
    eps = max(problem.solving.scales[name].eps for name in sites)
    tolerance = 1e-5 * np.ptp(values, axis=0) + 8 * len(points) * eps * np.abs(values).max(axis=0)
    if not (np.abs(jacobian @ scattered.T - seen) <= tolerance[..., None]).all():
        raise Unsolved(sites)

    gap = (
        _side_by_side([problem.solving.targets[name][particles.group // problem.draw_count] for name in sites])
        - values[0]
    )
    observed = ~np.isnan(gap)[..., None]
    jacobian, gap = jacobian * observed, np.nan_to_num(gap)[..., None]
    covariance = jacobian @ jacobian.mT + np.eye(gap.shape[1]) * ~observed
    scales = np.sqrt(np.einsum("nii->ni", covariance))[..., None]
    if not scales.all() or np.linalg.eigvalsh(covariance / scales / scales.mT).min() < 1e-11:
        raise Unsolved(sites)

    spare = _side_by_side(
        [particles.noise.get(key, np.zeros((len(particles), *shape))) for key, shape in shapes.items()]
    )
    shift = jacobian.mT @ np.linalg.solve(covariance, gap - jacobian @ spare[..., None])
    distance = (gap * np.linalg.solve(covariance, gap) + observed * math.log(2 * math.pi)).sum(axis=(1, 2))
    log_density = -0.5 * (distance + np.linalg.slogdet(covariance)[1])
    return with_noise(particles, spare + shift[..., 0]).weighed(log_density[:, None])


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
