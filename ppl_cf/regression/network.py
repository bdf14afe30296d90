"""Fit a small network, which finds the directions and bends that a fixed set of features would need many for."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

_MOST_UNITS, _MOST_WEIGHTS = 10, 80
_TRIES = 48  # random units, of which the most useful starts each new one
_MOST_STEPS, _TOLERANCE = 25, 0.15  # in nats
_INNER_PRECISION = 1.0  # to start with, a unit bends over about one standard deviation of its inputs
_OUTER_PRECISION = 0.25


class HiddenLayer(NamedTuple):
    """The units' weights by unit and input, the weights of the lines and then of the units, and the log evidence."""

    inner: np.ndarray
    outer: np.ndarray
    evidence: float


def grow_network(
    inputs: np.ndarray, lines: np.ndarray, target: np.ndarray, precision: np.ndarray, rng: np.random.Generator
) -> HiddenLayer:
    """Add tanh units to some lines for as long as the evidence rises. Arrays are by feature and row."""
    problem = _LeastSquares(inputs, lines, target, precision)
    best = layer = problem.polish(np.zeros((0, len(inputs))), np.zeros(len(lines)))
    for count in range(1, min(_MOST_UNITS, _MOST_WEIGHTS // (len(inputs) + 1)) + 1):
        layer = problem.polish(np.vstack([layer.inner, problem.next_unit(layer, rng)]), np.append(layer.outer, 0.0))
        if layer.evidence > best.evidence:
            best = layer
        elif count > len(best.inner) + 1:  # a bump takes two units, of which the first alone may gain nothing
            break
    return best


class _LeastSquares:
    def __init__(self, inputs: np.ndarray, lines: np.ndarray, target: np.ndarray, precision: np.ndarray) -> None:
        centred = target - np.average(target, weights=precision)
        scale = np.sqrt(np.average(centred**2, weights=precision)) or 1.0
        self.root = np.sqrt(precision) * scale
        self.inputs, self.lines, self.target = inputs, lines * self.root, centred / scale * self.root
        self.inner_precision = _INNER_PRECISION

    def _expand(self, inner: np.ndarray, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The units, the residuals, and minus the log posterior."""
        units = np.tanh(inner @ self.inputs)
        residuals = self.target - outer[: len(self.lines)] @ self.lines - outer[len(self.lines) :] @ units * self.root
        penalty = self.inner_precision * (inner**2).sum() + _OUTER_PRECISION * outer @ outer
        return units, residuals, 0.5 * (residuals @ residuals + penalty)

    def next_unit(self, layer: HiddenLayer, rng: np.random.Generator) -> np.ndarray:
        units, residuals, _ = self._expand(layer.inner, layer.outer)
        tries = rng.standard_normal((_TRIES, len(self.inputs))) * 1.5 / np.sqrt(len(self.inputs))
        known, new = np.vstack([self.lines, units * self.root]), np.tanh(tries @ self.inputs) * self.root
        new -= np.linalg.solve(known @ known.T + _OUTER_PRECISION * np.eye(len(known)), known @ new.T).T @ known
        return tries[((new @ residuals) ** 2 / ((new**2).sum(axis=1) + _OUTER_PRECISION)).argmax()]

    def polish(self, inner: np.ndarray, outer: np.ndarray) -> HiddenLayer:
        """Levenberg-Marquardt steps towards the mode."""
        prior = np.repeat([_OUTER_PRECISION, self.inner_precision], [outer.size, inner.size])
        (units, residuals, loss), damping = self._expand(inner, outer), 1e-4
        for step in range(_MOST_STEPS):
            slopes = (1 - units**2) * outer[len(self.lines) :, None] * self.root
            jacobian = np.vstack([self.lines, units * self.root, *(slope * self.inputs for slope in slopes)])
            hessian = jacobian @ jacobian.T + np.diag(prior)
            weights, before = np.append(outer, inner), loss
            gradient = jacobian @ residuals - prior * weights
            while loss == before and damping < 1e3:
                moved = weights + np.linalg.solve(hessian + np.diag(damping * hessian.diagonal()), gradient)
                trial = moved[outer.size :].reshape(inner.shape), moved[: outer.size]
                if (expanded := self._expand(*trial))[2] < loss:
                    (inner, outer), (units, residuals, loss), damping = trial, expanded, damping / 5
                else:
                    damping *= 8
            if step and before - loss < _TOLERANCE + 1e-3 * max(loss - len(residuals) / 2, 0):
                break
        occam = 0.5 * np.log(prior).sum() - np.log(linalg.cholesky(hessian, check_finite=False).diagonal()).sum()
        # MacKay's update of the prior, for the next unit, with a few imagined weights to steady it.
        used = (1 - prior * np.linalg.inv(hessian).diagonal())[outer.size :].sum()
        self.inner_precision = (used + 4) / ((inner**2).sum() + 4 / _INNER_PRECISION)
        return HiddenLayer(inner, outer, occam - loss)
