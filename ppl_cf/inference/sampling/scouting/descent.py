"""Find where observations fit, and where mechanisms switch, by Gauss-Newton steps from draws of the prior.

Each scout minimises its squared distance from its start plus the squares of the residuals that it aims at. In a
linear-Gaussian model that is nearly a draw from the posterior ("randomise then optimise"), so scouts spread out along a
ridge instead of gathering at its peak.
"""

from typing import NamedTuple

import numpy as np

from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.scouting.sight import Sight, look

_STEP = 1e-2  # for slopes: wide enough for float32, and for values far from 0
_FINEST_STEP = 1e-4
_FEW_VALUES = 64  # a site with more is, near enough, continuous
_MOST_ROUNDS = 30
STEEP = 10.0  # a gentler guard bends the model over so wide a stretch that the prior's draws see it
NEAR_GUARD = 3.0  # a smooth bend, such as a sigmoid's, lies within this of its guard's zero
_LONGEST_MOVE = 4.0  # in standard deviations of the prior
_BESIDE_GUARD = 1e-6  # how far to one side of a switch a scout settles


class Finds(NamedTuple):
    """Where the scouts stopped, by case and scout."""

    points: np.ndarray
    log_likelihood: np.ndarray
    axes: np.ndarray  # orthonormal rows: the directions in which the likelihood is narrowest come first
    log_mass: np.ndarray  # of the posterior around it, by the slopes: a bent ridge soon leaves any straight slice
    is_beside_guard: np.ndarray  # if so, that is only an upper bound
    has_new_branch: bool  # whether one reached a side of a switch, or a bump, that its guards show to be rare


def descend(space: NoiseSpace, starts: np.ndarray) -> Finds:
    sight, slopes = _with_slopes(space, starts, np.full((*starts.shape[:2], 1), _STEP))
    weights, chosen, side = _aims(sight, slopes, space.rng)

    def aimed(sight: Sight, slopes: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each scout's misfits, their slopes, and its guard's. The guard is one more misfit, with a tiny scale."""
        count = sight.residuals.shape[-1]
        guard = np.take_along_axis(sight.guards, chosen[..., None], axis=-1)
        normal = np.take_along_axis(slopes[..., count:, :], chosen[..., None, None], axis=-2)
        # In a band narrower than the step, or past the edge of the hard evidence, no slope shows.
        normal = np.where(normal.any(axis=-1, keepdims=True), normal, before)
        length = np.linalg.norm(normal, axis=-1)
        stiffness = np.abs(side) / np.where(length > 0, length * _BESIDE_GUARD, np.inf)
        misfits = np.concatenate([weights * sight.residuals, stiffness * guard - side * (length > 0)], axis=-1)
        return (
            misfits,
            np.concatenate([weights[..., None] * slopes[..., :count, :], stiffness[..., None] * normal], -2),
            normal,
        )

    def cost_of(points: np.ndarray, misfits: np.ndarray) -> np.ndarray:
        return ((points - starts) ** 2).sum(-1) + (misfits**2).sum(-1)

    points, log_likelihood, share = starts.copy(), sight.log_likelihood, np.ones(side.shape)
    misfits, jacobian, normal = aimed(sight, slopes, np.zeros(1))
    is_steep = (np.abs(slopes[..., sight.residuals.shape[-1] : -1, :]) > STEEP).any(axis=(1, 3))[:, None]
    at_starts, guards = sight.guards[..., :-1] * is_steep, sight.guards[..., :-1] * is_steep
    for _ in range(_MOST_ROUNDS):
        move = _best_point(points, starts, misfits, jacobian) - points
        gain = cost_of(points, misfits) - cost_of(points + move, misfits + (jacobian @ move[..., None])[..., 0])
        if not ((gain > 1) & (share[..., 0] > 1e-2)).any():
            break
        trial = points + share * move / np.maximum(np.linalg.norm(move, axis=-1, keepdims=True) / _LONGEST_MOVE, 1)
        # A guard may be 0 only around a tiny spot, which a wide step would straddle.
        stride = np.linalg.norm(trial - points, axis=-1, keepdims=True)
        sight, slopes = _with_slopes(space, trial, np.where(side, (stride / 4).clip(_FINEST_STEP, _STEP), _STEP))
        new_misfits, new_jacobian, new_normal = aimed(sight, slopes, normal)
        better = cost_of(trial, new_misfits) < cost_of(points, misfits)
        share = np.where(better[..., None], np.minimum(2 * share, 1), share / 4)
        points[better], log_likelihood[better] = trial[better], sight.log_likelihood[better]
        guards[better] = (sight.guards[..., :-1] * is_steep)[better]
        # On a curved switch, the pull back to its start keeps a scout from closing in, so it starts afresh.
        starts = np.where(~better[..., None] & (side != 0), points, starts)
        normal[better] = new_normal[better]
        misfits[better], jacobian[better] = new_misfits[better], new_jacobian[better]

    # Among directions that no misfit tells apart, tiny unequal weights keep those of the noises themselves.
    ties = np.broadcast_to(np.diag(np.linspace(1e-3, 2e-3, space.dimension)), (*points.shape, space.dimension))
    axes = np.linalg.svd(np.concatenate([jacobian, ties], axis=-2), full_matrices=False)[2]
    by_misfit = (jacobian @ axes.mT) ** 2
    precisions = by_misfit.sum(axis=-2)
    # The prior counts at the point along the axes that the misfits pin down, and for the values of discrete sites.
    distance = ((axes @ points[..., None])[..., 0] ** 2 * precisions / (1 + precisions)).sum(axis=-1)
    distance += (points[..., [cells is not None for cells in space.cells_of(space.active)]] ** 2 - 1).sum(axis=-1)
    log_mass = log_likelihood - 0.5 * (distance + np.log1p(by_misfit[..., :-1, :].sum(axis=-2)).sum(axis=-1))
    return Finds(points, log_likelihood, axes, log_mass, side[..., 0] != 0, _is_any_new(at_starts, guards))


def _is_any_new(at_starts: np.ndarray, at_ends: np.ndarray) -> bool:
    """Whether the guards stand, for some scout, as they did for hardly any start: on which side of 0, and how near."""
    before, after = (
        np.digitize(guards, [-NEAR_GUARD, 0, NEAR_GUARD]).astype(np.int8) for guards in (at_starts, at_ends)
    )
    return bool(((after[:, :, None] == before[:, None]).all(axis=-1).sum(axis=-1) < 3).any())


def _best_point(points: np.ndarray, starts: np.ndarray, misfits: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """The minimum if the misfits were linear. By singular values, since the normal equations would lose the prior."""
    left, values, right = np.linalg.svd(jacobian, full_matrices=False)
    at_start = misfits + (jacobian @ (starts - points)[..., None])[..., 0]
    return starts - (((at_start[..., None, :] @ left) * (values / (1 + values**2))[..., None, :]) @ right)[..., 0, :]


def _with_slopes(space: NoiseSpace, points: np.ndarray, steps: np.ndarray) -> tuple[Sight, np.ndarray]:
    """The sight at each point, and the slopes of its residuals and guards, with the noise along the last axis."""
    cases, count, size = points.shape
    nudges = np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    sight = look(space, (points[:, :, None] + steps[..., None] * nudges).reshape(cases, -1, size))
    sight = Sight(*(part.reshape(cases, count, len(nudges), *part.shape[2:]) for part in sight))
    values = np.concatenate([sight.residuals, sight.guards], axis=-1).clip(-1e120, 1e120).swapaxes(-1, -2)
    ahead, behind = values[..., 1 : size + 1] - values[..., :1], values[..., :1] - values[..., size + 1 :]
    # A jump on one side is no slope, so where the sides differ much, the gentler one counts.
    gentler = np.where(np.abs(ahead) < np.abs(behind), ahead, behind) * (ahead * behind >= 0)
    slopes = np.where(np.abs(ahead - behind) < 0.5 * np.abs(ahead + behind), (ahead + behind) / 2, gentler)
    # The distance from the hard evidence is cut off at 0, so there it is the steeper side that is true.
    steeper = np.where(np.abs(ahead) > np.abs(behind), ahead, behind)[..., -1, :]
    slopes[..., -1, :] = steeper * (values[..., -1, :1] > 0)
    # The stretch of a rare value can be narrower than the step, and then the jumps on its two sides look like a slope.
    sites = space.problem.sites
    slopes[..., np.repeat([0 < sites[name].categories <= _FEW_VALUES for name, _ in space.active], space.sizes)] = 0
    slopes /= steps[..., None]
    return Sight(*(part[:, :, 0].clip(-1e120, 1e120) if part.ndim > 3 else part[:, :, 0] for part in sight)), slopes


def _aims(sight: Sight, slopes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each scout: which residuals it aims at, which guard, and on which side of it (0 for no guard)."""
    cases, count, residuals = sight.residuals.shape
    turn = np.arange(count) % 4
    # An observation with heavy tails may be an outlier, so some scouts leave some observations out.
    kept = rng.random((cases, count, residuals)) < np.where(turn == 1, rng.random((cases, count)), 1)[..., None]
    moves = (np.abs(slopes[..., residuals:, :]) > STEEP).any(axis=-1)
    moves[..., -1] = slopes[..., -1, :].any(axis=-1)
    lots = rng.random(moves.shape) * moves
    # One that misses the hard evidence mostly heads for it.
    is_outside = moves[..., -1] & (sight.guards[..., -1] > 0) & (turn != 3)
    chosen = np.where(is_outside, moves.shape[-1] - 1, lots.argmax(axis=-1))
    side = np.where(is_outside, -1.0, rng.choice([-1.0, 1.0], (cases, count)) * moves.any(axis=-1) * (turn >= 2))
    return kept.astype(float), chosen, side[..., None]
