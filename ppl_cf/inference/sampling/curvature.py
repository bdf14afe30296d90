"""Normal proposals from the curvature of the log likelihood. For a linear-Gaussian model they are the posterior."""

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.scouting.sight import look

_MAX_CELLS = 2**29
_LINES = 16


def has_affordable_curvature(space: NoiseSpace) -> bool:
    """Whether the noise is all continuous, and can be tried along every pair of its axes."""
    problem = space.problem
    return (
        bool(space.active)
        and not space.immovable
        and not problem.solving.is_piecewise
        and problem.structure.batched
        and all(problem.is_continuous(name) for name, _ in space.active)
        and space.dimension**2 * problem.cells <= _MAX_CELLS
    )


def normal_proposals(space: NoiseSpace, draws: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Points from the posterior, and their log ratio of prior to proposal density. None if it is not normal."""
    size = space.dimension
    if not has_affordable_curvature(space) or size**2 > 16 * draws or not _is_quadratic(space) or _has_guards(space):
        return None
    gradient, hessian = derivatives(space, np.zeros((space.cases, 1, size)), step=1.0)
    precisions, axes = np.linalg.eigh(np.eye(size) - hessian)
    if not (precisions > 1e-6).all():
        return None
    whitened, precisions = space.prior(draws), precisions[:, None]
    points = (gradient[:, None] @ axes / precisions + whitened / np.sqrt(precisions)) @ axes.mT
    return points, 0.5 * ((whitened**2).sum(-1) - (points**2).sum(-1) - np.log(precisions).sum(-1))


def _is_quadratic(space: NoiseSpace) -> bool:
    """Whether the third differences vanish along some lines, which reach well beyond the prior."""
    start, step = 2 * space.prior(_LINES), 2 * space.prior(_LINES)
    heights, violation = space.likelihood(np.concatenate([start + at * step for at in (-1, 0, 1, 2)], axis=1))
    heights = heights.reshape(space.cases, 4, _LINES)
    return not violation.any() and bool((abs(np.diff(heights, 3, axis=1)) <= 1e-9 * abs(heights).max(1)[:, None]).all())


def _has_guards(space: NoiseSpace) -> bool:
    """Whether the model could bend between the points at which it looked quadratic."""
    return bool(np.ptp(look(space, 2 * space.prior(_LINES)).guards, axis=1).any())


def derivatives(space: NoiseSpace, centre: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian, by case. Finite differences are exact for a quadratic."""
    size = space.dimension
    axes, (first, second) = np.eye(size), np.triu_indices(size)
    points = np.concatenate([np.zeros((1, size)), axes, axes[first] + axes[second]])
    heights, _ = space.likelihood(centre + step * points)
    singles, pairs = np.split(heights[:, 1:] - heights[:, :1], [size], axis=1)
    hessian = np.empty((space.cases, size, size))
    hessian[:, first, second] = hessian[:, second, first] = pairs - singles[:, first] - singles[:, second]
    return (singles - np.einsum("cii->ci", hessian) / 2) / step, hessian / step**2
