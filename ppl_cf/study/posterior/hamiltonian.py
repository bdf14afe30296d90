"""Draws from a Dirichlet prior on response functions, given counts of sums of them.

A large sample squeezes the posterior onto a thin sheet. Gibbs updates and plain Hamiltonian steps are as
short as the sheet is thin, and need as many steps as there are rows to cross it. This sampler moves along the
sheet.

Up to a scale that is divided out, the posterior is that of independent gamma variables, one for each function
and one for each count, tied by linear constraints: each count's variable is the sum of its functions'. Every
variable is written as a smooth increasing function of a coordinate of about unit spread, and constrained
Hamiltonian Monte Carlo (the RATTLE integrator) runs in those coordinates. Neither the cost of a step nor its
length depends on the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ppl_cf.bounds.likelihood import ConcaveLikelihood

_TINY = 1e-290
_TRAJECTORY = 3.6
_MAX_LEAPS = 60
_ACCEPTANCE = 0.88


def normalised(gammas: np.ndarray) -> np.ndarray:
    """Weights that sum to one along the last axis, none of them zero."""
    gammas = np.maximum(gammas, _TINY)
    return gammas / gammas.sum(axis=-1, keepdims=True)


def conjugate_draws(
    rows: np.ndarray,
    counts: np.ndarray,
    concentration: float,
    shape: tuple[int, ...],
    generator: np.random.Generator,
) -> np.ndarray:
    """Exact draws where no function is in two rows: a row's total is conjugate, and its split the prior's."""
    gammas = np.maximum(generator.standard_gamma(concentration, (*shape, rows.shape[1])), _TINY)
    extra = generator.standard_gamma(counts, (*shape, len(counts)))
    return normalised(gammas + gammas / np.maximum(gammas @ rows.T @ rows, _TINY) * (extra @ rows))


@dataclass(frozen=True)
class _Point:
    """Positions on the sheet, one for each chain, with what a step from them needs."""

    position: np.ndarray
    normals: np.ndarray  # the constraints' slopes in the coordinates
    inverse: np.ndarray  # of the constraints' Gram matrix
    energy: np.ndarray
    force: np.ndarray


class SheetSampler:
    """Chains for `theta` from Dirichlet(`concentration`) weighted by `prod((rows @ theta) ** counts)`."""

    rates: np.ndarray | float = 1.0

    def __init__(
        self, rows: np.ndarray, counts: np.ndarray, concentration: float, generator: np.random.Generator
    ) -> None:
        self.generator, self.size, self.step = generator, rows.shape[1], 0.2
        likelihood = ConcaveLikelihood(
            sparse.csr_array(np.ones((1, self.size))), np.ones(1), sparse.csr_array(rows), counts
        )
        # The mode in log coordinates gives every gamma variable its rate.
        self.centre, _ = likelihood.maximise(prior=concentration)
        self.unit = self.centre / concentration
        self.constraints = np.hstack([rows * self.unit / (rows @ self.centre)[:, None], -np.diag(1 / counts)])
        self._set_shapes(np.concatenate([np.full(self.size, concentration), counts + 1]))

    def _set_shapes(self, shapes: np.ndarray) -> None:
        self.shapes = shapes
        # log(variable) = offset + tilt * z - bend * exp(-z).
        # The bend draws in the long left tail of a small shape.
        self.tilt, self.bend = np.maximum(self.shapes, 1) ** -0.5, np.maximum(1 - self.shapes, 0)
        self.offset = np.log(np.maximum(self.shapes, 1)) + self.bend

    def place(self, theta: np.ndarray) -> np.ndarray:
        """The positions on the sheet for a batch of weights."""
        gammas = theta / self.unit
        sums = gammas @ self.constraints[:, : self.size].T / -np.diag(self.constraints[:, self.size :])
        return self._position(np.hstack([gammas, sums]))

    def _position(self, variables: np.ndarray) -> np.ndarray:
        wanted = np.log(variables) - self.offset
        position = np.where(self.bend > 0, -np.log1p(np.abs(wanted) / np.maximum(self.bend, 1e-9)), 0)
        for _ in range(50):  # Newton's method, which cannot overshoot on a concave function
            curve = self.bend * np.exp(-np.where(self.bend > 0, position, 0))
            position = position + (wanted - self.tilt * position + curve) / (self.tilt + curve)
        return position

    def scatter(self, chains: int) -> np.ndarray:
        """Starting positions far apart: draws from the prior, each pulled onto the sheet."""
        prior = self.generator.standard_gamma(self.shapes[0], (chains, self.size)) + 1e-3 * self.shapes[0]
        position, middle = self.place(prior * self.unit), self.place(self.centre[None])
        position[:, self.size :] = middle[:, self.size :]
        position, found = self._project(position, self._point(middle).normals.repeat(chains, axis=0), attempts=200)
        return np.where(found[:, None], position, middle)

    def run(
        self,
        position: np.ndarray,
        count: int,
        thin: int = 1,
        tune: bool = False,
        tick: Callable[[], object] = object,
    ) -> np.ndarray:
        """`count` draws of the weights, by chain and draw. Moves `position` to where the chains end."""
        draws = np.empty((len(position), count, self.size))
        with np.errstate(all="ignore"):
            for at in range(count * thin):
                chances = self._transition(position)
                tick()
                if tune:
                    self.step *= np.exp((chances.mean() - _ACCEPTANCE) * 2 / np.sqrt(at + 4))
                    self.step = min(self.step, 1.0)
                draws[:, at // thin] = self._variables(position)[0][:, : self.size] * self.unit
        return normalised(draws)

    def _transition(self, position: np.ndarray) -> np.ndarray:
        point = self._point(position)
        velocity = self._along(point, self.generator.standard_normal(position.shape))
        before = point.energy + np.vecdot(velocity, velocity) / 2
        # Steps vary by chain, so that none stays stuck in a tight corner.
        step = self.step * self.generator.uniform(0.25, 1.35, (len(position), 1))
        alive = np.ones(len(position), dtype=bool)
        for _ in range(min(int(np.ceil(_TRAJECTORY / self.step)), _MAX_LEAPS)):
            aim = point.position + step * self._along(point, velocity + step / 2 * point.force)
            landed, found = self._project(aim, point.normals)
            alive &= found
            velocity = np.where(alive[:, None], (landed - point.position) / step, 0.0)
            point = self._point(np.where(alive[:, None], landed, position))
            velocity += step / 2 * point.force
        velocity = self._along(point, velocity)
        change = before - point.energy - np.vecdot(velocity, velocity) / 2
        chances = np.where(alive & np.isfinite(change), np.exp(np.minimum(change, 0)), 0.0)
        np.copyto(position, point.position, where=(self.generator.random(len(position)) < chances)[:, None])
        return chances

    def _variables(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gamma variables, the slopes of their logarithms, and those logarithms."""
        curve = self.bend * np.exp(-np.maximum(position, -30)) if self.bend.any() else self.bend
        logs = self.offset + self.tilt * position - curve
        return np.exp(np.minimum(logs, 100)), self.tilt + curve, logs

    def _constraints(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each constraint is from holding, and its slopes in the variables."""
        return variables @ self.constraints.T, self.constraints

    def _point(self, position: np.ndarray) -> _Point:
        variables, growth, logs = self._variables(position)
        normals = self._constraints(variables)[1] * (variables * growth)[:, None]
        gram = _gram(normals, normals)
        inverse = np.linalg.inv(gram)
        # Conditioning on the constraints divides the density by the root of the Gram determinant.
        widening = self._widening(position, normals, inverse @ normals, growth)
        excess = np.log(np.maximum(self.shapes, 1))
        density = self.shapes * (logs - excess) - self.rates * (variables - self.shapes) + np.log(growth)
        turn = self.tilt / growth - 1
        force = (self.shapes - self.rates * variables) * growth + turn - widening
        return _Point(position, normals, inverse, np.linalg.slogdet(gram)[1] / 2 - density.sum(axis=1), force)

    def _widening(self, position: np.ndarray, normals: np.ndarray, duals: np.ndarray, growth: np.ndarray) -> np.ndarray:
        """The gradient of half the log Gram determinant."""
        return (duals * normals).sum(axis=1) * (growth + self.tilt / growth - 1)

    def _along(self, point: _Point, vector: np.ndarray) -> np.ndarray:
        """The part of a vector that is tangent to the sheet."""
        multipliers = point.inverse @ (point.normals @ vector[..., None])
        return vector - (multipliers.mT @ point.normals)[:, 0]

    def _project(self, position: np.ndarray, normals: np.ndarray, attempts: int = 15) -> tuple[np.ndarray, np.ndarray]:
        """Return to the sheet along the normals of an earlier point, and say which chains got there.

        The variables increase with their coordinates, so a flat sheet has one such place, and steps are reversible.
        """
        position, pending = position.copy(), np.arange(len(position))
        found = np.zeros(len(position), dtype=bool)
        for _ in range(attempts):
            earlier = normals[pending]
            variables, growth, _ = self._variables(position[pending])
            gap, slopes = self._constraints(variables)
            try:
                multipliers = np.linalg.solve(_gram(slopes * (variables * growth)[:, None], earlier), gap[..., None])
            except np.linalg.LinAlgError:
                break
            correction = (multipliers.mT @ earlier)[:, 0]
            lengths = np.abs(correction * growth).max(axis=1)
            position[pending] -= correction / np.maximum(lengths / 2, 1)[:, None]
            found[pending] = lengths < 1e-4
            pending = pending[lengths >= 1e-4]
            if not len(pending):
                break
        return position, found


def _gram(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    gram = left @ right.mT
    diagonal = np.einsum("cii->ci", gram)
    diagonal += 1e-14 * diagonal + _TINY
    return gram
