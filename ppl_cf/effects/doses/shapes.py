"""The shapes in which units' response curves differ.

A unit's curve is often a common shape times a size of its own. The search multiplies inputs, but only by simple
shapes, so the shape that the data show is found first and becomes an input too.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from ppl_cf.effects.fitting.simple import grown, posterior_mean
from ppl_cf.effects.searching.averaging import DRAWS_PER_STATE, STATES, standard_draws
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.likelihood import Likelihood, Working
from ppl_cf.effects.searching.rows import Rows

_KNOTS, _POINTS, _TRIAL_DOSES = 30, 120, 25
_LENGTHS, _PRECISIONS = (2.0, 1.0, 0.5, 0.25), (0.01, 0.1, 1.0, 10.0, 100.0)  # of a curve's prior
_ROUNDS, _MOST_ROWS = 2, 4000
_SECOND_SHAPE = 0.3  # of the size of the first: a smaller one is left to the search
_ALIKE = 1e-3  # of the outcome's spread: curves that differ by less have no shape to find


@dataclass
class Shapes:
    """Functions of the dose, on a grid: their `values` as (shapes, grid), and draws of their `errors`."""

    grid: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    def inputs(self, x: np.ndarray, dose: np.ndarray) -> np.ndarray:
        """The covariates, the dose held within the grid, and each shape at it."""
        return np.vstack([x, dose.clip(*self.grid[[0, -1]]), self.at(dose, self.values.T).T], dtype=x.dtype)

    def at(self, dose: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Interpolate a table, as (grid, columns)."""
        place = np.interp(dose, self.grid, np.arange(len(self.grid)))
        left = np.minimum(place.astype(int), len(self.grid) - 2)
        return table[left] + (place - left)[:, None] * np.diff(table, axis=0)[left]


def fit_shapes(rows: Rows, likelihood: Likelihood, rng: np.random.Generator) -> Shapes:
    """Fit units' sizes given the shapes and the reverse, from the mean curve on. The dose is the last input."""
    grid = np.linspace(rows.inputs[-1].min(), rows.inputs[-1].max(), _POINTS)
    rows = rows.subsample(rng, _MOST_ROWS)
    x, dose = rows.inputs[:-1], rows.inputs[-1]
    level = np.ones((1, len(dose)))
    shapes = _smooth(level, x, dose, Chain(rows, 0, likelihood, rng).working(), grid, rng)
    shapes.values -= shapes.values[:, :1]
    for _ in range(_ROUNDS):
        shapes = _scaled(shapes, dose)
        chain = grown(rows._replace(inputs=shapes.inputs(x, dose)), likelihood, rng)
        working, surface = chain.working(), posterior_mean(chain)
        trials = np.quantile(dose, (np.arange(_TRIAL_DOSES) + 0.5) / _TRIAL_DOSES)
        curves = np.vstack([surface.values(shapes.inputs(x, np.full(len(dose), trial))) for trial in trials])
        sizes, baseline = _sizes(curves), curves.mean(0)
        baseline -= (sizes @ baseline / len(dose)) @ sizes
        fitted = _smooth(
            np.vstack([level, sizes]), baseline[None] / (baseline.std() + _ALIKE), dose, working, grid, rng
        )
        shapes = Shapes(grid, fitted.values[1:], fitted.errors[1:])
    return _scaled(shapes, dose)


def _sizes(curves: np.ndarray) -> np.ndarray:
    """The rows' standardised scores on the main ways in which their curves, as (doses, rows), are not parallel."""
    centred = curves - curves.mean(0)
    _, strengths, scores = np.linalg.svd(centred - centred.mean(1, keepdims=True), full_matrices=False)
    kept = strengths[:2] > max(_SECOND_SHAPE * strengths[0], _ALIKE * np.sqrt(curves.size))
    return scores[:2][kept] * np.sqrt(curves.shape[1])


def _smooth(
    sizes: np.ndarray, lines: np.ndarray, dose: np.ndarray, working: Working, grid: np.ndarray, rng: np.random.Generator
) -> Shapes:
    """Regress on some lines and on each size times a Gaussian process in the dose, whose prior the evidence picks."""
    knots, root = np.linspace(grid[0], grid[-1], _KNOTS), np.sqrt(working.weight / working.weight.mean())
    target, fits = (working.target - np.average(working.target, weights=working.weight)) * root, []
    for length in _LENGTHS:
        whitener = np.linalg.inv(cholesky(_matern(knots, knots, length) + 1e-8 * np.eye(_KNOTS), lower=True))
        basis, on_grid = whitener @ _matern(knots, dose, length), whitener @ _matern(knots, grid, length)
        features = np.vstack([*(size * basis for size in sizes), lines]) * root
        gram, pull = features @ features.T, features @ target
        for precision in _PRECISIONS:
            factor = cholesky(gram + precision * np.eye(len(gram)))
            mean = cho_solve((factor, False), pull)
            noise = max(target @ target - pull @ mean, 1e-12) / len(target)
            evidence = -len(target) * np.log(noise) / 2 - np.log(factor.diagonal() / np.sqrt(precision)).sum()
            fits.append((evidence, on_grid, mean, factor / np.sqrt(noise)))
    _, on_grid, mean, factor = max(fits, key=lambda fit: fit[0])
    errors = solve_triangular(factor, standard_draws(len(mean), STATES * DRAWS_PER_STATE, rng))
    values, errors = (each[: len(sizes) * _KNOTS].reshape(len(sizes), _KNOTS, -1) for each in (mean, errors))
    return Shapes(grid, values[..., 0] @ on_grid, on_grid.T @ errors)


def _matern(first: np.ndarray, second: np.ndarray, length: float) -> np.ndarray:
    """A constant plus the Matern 5/2 kernel."""
    distance = np.sqrt(5) * np.abs(first[:, None] - second) / length
    return 1 + (1 + distance + distance**2 / 3) * np.exp(-distance)


def _scaled(shapes: Shapes, dose: np.ndarray) -> Shapes:
    """To a mean square of 1. Errors in a shape's level and size are taken out, as the final fit has its own."""
    values, errors = shapes.values.copy(), shapes.errors.copy()
    for value, error in zip(values, errors, strict=True):
        seen = shapes.at(dose, value[:, None])[:, 0]
        line = np.linalg.lstsq(np.column_stack([np.ones(len(dose)), seen]), shapes.at(dose, error))[0]
        error -= line[0] + value[:, None] * line[1]
        size = np.sqrt(np.mean(seen**2)) + 1e-12
        value /= size
        error /= size
    return Shapes(shapes.grid, values, errors)
