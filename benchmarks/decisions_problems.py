"""Tables whose truth is known: response curves to a dose, effects by row, and the strength of a hidden confounder."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

GRID = np.linspace(0.05, 0.95, 19)


class DoseProblem(NamedTuple):
    """`curves` holds the true mean outcome of each test row at each dose of the `grid`."""

    x: np.ndarray
    dose: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    grid: np.ndarray
    curves: np.ndarray


def _saturating(x, dose):
    """The Emax model of pharmacology: patients differ in their greatest effect and in the dose that gives half."""
    return x[0] + 0.5 * x[1] ** 2 + (3 + x[2]) * dose / (dose + 0.2 * np.exp(0.6 * x[3]))


def _best_dose(x, dose):
    return np.sin(2 * x[0]) + x[1] - 12 * (dose - expit(0.6 * x[2] - 0.4 * x[3])) ** 2


def _price(x, dose):
    return 3 * np.exp(0.3 * x[0] + 0.2 * x[1] - (1 + 0.8 * (x[7] > 0)) * dose)


def _threshold(x, dose):
    return x[0] * x[1] + 2 * (x[2] > 0) + 3 * expit(20 * (dose - 0.5)) * (x[3] > -0.3)


def _waves(x, dose):
    return x[:4].sum(0) / 2 + np.sin(2 * np.pi * dose) * (1 + np.tanh(x[1] + x[4] - x[5]))


def _no_effect(x, dose):
    return 2 * x[0] + x[1] + 0.5 * x[2] + np.abs(x[3]) + 0 * dose


RESPONSES = {
    "saturating": _saturating,
    "best dose": _best_dose,
    "price": _price,
    "threshold": _threshold,
    "waves": _waves,
    "no effect": _no_effect,
}


def simulate_dose(kind, seed, rows=800, test_rows=200):
    """Ten covariates, three of them binary. The first three push the dose up."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(10, rows + test_rows))
    x[7:] = x[7:] > 0
    dose = expit(0.7 * x[0] + 0.4 * x[1] + 0.3 * x[2] + rng.normal(size=x.shape[1]))
    y = RESPONSES[kind](x, dose) + 0.5 * rng.normal(size=x.shape[1])
    curves = np.array([RESPONSES[kind](x[:, rows:], level) for level in GRID]).T
    return DoseProblem(x.T[:rows], dose[:rows], y[:rows], x.T[rows:], GRID, curves)


def ihdp_dose(folder, split):
    data = np.load(Path(folder, "dose", "ihdp_giks.npz"))
    test = data["is_test"][split]
    x, dose, y = (data[name][~test] for name in "xty")
    return DoseProblem(x, dose, y, data["x"][test], data["t_grid"], data["mu"][test])


def observational(rng, rows, slope, clusters=None):
    """A confounded table and each row's effect. Clusters share part of a covariate, and of each arm's noise."""
    x, cluster = rng.normal(size=(5, rows)), rng.integers(clusters or 1, size=rows)
    shared = rng.normal(size=(3, clusters))[:, cluster] if clusters else np.zeros((3, rows))
    x[2] += shared[2]
    t, effect = rng.random(rows) < expit(0.6 * x[0] - 0.4 * x[1]), 1 + slope * (x[0] + x[2])
    y = x[0] + np.sin(2 * x[1]) + t * effect + rng.normal(size=rows) + 0.5 * np.where(t, *shared[:2])
    table = pd.DataFrame(x.T).add_prefix("x").assign(t=t * 1, y=y)
    return table.assign(cluster=cluster) if clusters else table, effect


def hidden_confounder(rng, rows, strength):
    """A table that lacks a coin's toss which moves both treatment and outcome; the effect; and the toss's shares."""
    x, toss = rng.normal(size=(2, rows)), rng.choice([-1, 1], rows)
    chances = expit(0.5 * x[0] + strength * np.array([[-1], [1]]))  # for each side of the coin
    t = rng.random(rows) < np.where(toss > 0, chances[1], chances[0])
    y = x[0] + np.abs(x[1]) + t + strength * toss + rng.normal(size=rows)
    likelihoods = np.where(t, chances, 1 - chances)
    explained = strength**2 * np.mean(1 - (np.diff(likelihoods, axis=0) / likelihoods.sum(0)) ** 2)
    without, with_toss = (np.mean(1 / (p * (1 - p))) for p in (chances.mean(0), chances))
    table = pd.DataFrame(x.T).add_prefix("x").assign(t=t * 1, y=y)
    return table, 1.0, (explained / (1 + explained), 1 - without / with_toss)
