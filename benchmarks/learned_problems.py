"""Structural models with known counterfactuals, for benchmarks/learned.py."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, ndtr


@dataclass(frozen=True)
class Problem:
    """For each column, in order: its parents, and a function of standard normal noise and their values."""

    mechanisms: dict[str, tuple[str, Callable]]
    rows: int = 2000

    @property
    def edges(self) -> list[tuple[str, str]]:
        return [(parent, name) for name, (parents, _) in self.mechanisms.items() for parent in parents.split()]

    def noise(self, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {name: rng.standard_normal(rows) for name in self.mechanisms}

    def table(self, noise: dict[str, np.ndarray], do: dict[str, np.ndarray] | None = None) -> pd.DataFrame:
        columns = {}
        for name, (parents, function) in self.mechanisms.items():
            columns[name] = function(noise[name], *(columns[parent] for parent in parents.split()))
            if do and name in do:
                columns[name] = do[name]
        return pd.DataFrame(columns)


ROOT = ("", lambda u: u)


def four(x: Callable, m: Callable, y: Callable, z: Callable = ROOT[1], rows: int = 2000) -> Problem:
    """A confounder, a cause, a mediator and an outcome."""
    return Problem({"z": ("", z), "x": ("z", x), "m": ("x z", m), "y": ("x m z", y)}, rows)


def network(rng: np.random.Generator, inputs: int, width: int = 8) -> Callable:
    """A random network with one hidden layer, scaled to a standard deviation of one on normal inputs."""
    first, bias, second = rng.normal(size=(inputs, width)) / inputs**0.5, rng.normal(size=width), rng.normal(size=width)
    trial = np.tanh(rng.normal(size=(2000, inputs)) @ first + bias) @ second
    return lambda *values: (np.tanh(np.column_stack(values) @ first + bias) @ second - trial.mean()) / trial.std()


def networks(columns: int, seed: int, noise: str, rows: int = 2000) -> Problem:
    """A random graph with up to three parents a column. Noise is "added", "scaled" by a network, or "inside" one."""
    rng, mechanisms = np.random.default_rng(seed), {"v0": ROOT}
    for at in range(1, columns):
        parents = rng.choice(np.arange(max(at - 6, 0), at), min(at, rng.integers(1, 4)), replace=False)
        mean, spread, whole = (network(rng, len(parents) + extra) for extra in (0, 0, 1))
        functions = {
            "added": lambda u, *values, mean=mean: mean(*values) + 0.5 * u,
            "scaled": lambda u, *values, mean=mean, spread=spread: (
                mean(*values) + 0.5 * np.exp(0.4 * spread(*values)) * u
            ),
            "inside": lambda u, *values, whole=whole: whole(*values, 0.5 * u) + 0.5 * u,
        }
        mechanisms[f"v{at}"] = (" ".join(f"v{parent}" for parent in parents), functions[noise])
    return Problem(mechanisms, rows)


def _shop() -> Problem:
    lift = {"north": 0.0, "south": 0.3, "west": -0.2}
    by_region = np.vectorize(lift.get)
    return Problem(
        {
            "region": ("", lambda u: np.array(list(lift))[np.digitize(u, [-0.3, 0.8])]),
            "member": ("", lambda u: 1 * (u > 0.4)),
            "price": ("region", lambda u, region: np.exp(2 + by_region(region) + 0.3 * u)),
            "visits": (
                "price member",
                lambda u, p, member: stats.nbinom.ppf(ndtr(u), 6, 1 / (1 + (50 + 30 * member) / p)),
            ),
            "revenue": ("price visits region", lambda u, p, v, r: p * (1 + v) ** 0.8 * np.exp(by_region(r) + 0.3 * u)),
        }
    )


OWN = {
    "additive": four(
        lambda u, z: np.sin(z) + 0.8 * u,
        lambda u, x, z: np.tanh(2 * x) + 0.3 * z**2 + 0.5 * u,
        lambda u, x, m, z: np.sin(1.5 * x) + 0.5 * m * z + m + 0.5 * u,
    ),
    "spreading": four(
        lambda u, z: 0.6 * z + np.exp(0.2 * z) * 0.8 * u,
        lambda u, x, z: x - 0.5 * z + (0.3 + expit(2 * x)) * u,
        lambda u, x, m, z: np.tanh(m) + 0.5 * x + 0.3 * z + 0.4 * np.sqrt(0.3 + x**2) * u,
    ),
    "multiplicative": four(
        lambda u, z: np.sqrt(z) * np.exp(0.5 * u),
        lambda u, x, z: (1 + x) * z**0.3 * stats.gamma.ppf(ndtr(u), 4) / 4,
        lambda u, x, m, z: x**0.5 * m**0.7 * np.exp(0.4 * u) / (1 + 0.2 * z),
        z=lambda u: np.exp(0.5 * u),
    ),
    "saturating": four(
        lambda u, z: 0.5 * z + u,
        lambda u, x, z: 3 * np.tanh(0.8 * x - 0.4 * z + 0.6 * u),
        lambda u, x, m, z: 100 * expit(0.6 * m + 0.5 * x + 0.3 * z + 0.8 * u),
    ),
    "heavy tails": four(
        lambda u, z: 0.7 * z + u,
        lambda u, x, z: 2 * np.tanh(x) + 0.5 * z + 0.5 * stats.t.ppf(ndtr(u), 3),
        lambda u, x, m, z: np.logaddexp(0, m) + 0.3 * x**2 - z + 0.6 * np.exp(0.8 * u),
    ),
    "mixed types": _shop(),
    "small and linear": four(
        lambda u, z: 0.7 * z + u, lambda u, x, z: x - 0.5 * z + u, lambda u, x, m, z: 0.5 * x + m + z + u, rows=300
    ),
    "20 networks, noise added": networks(20, 1, "added"),
    "20 networks, noise scaled": networks(20, 2, "scaled"),
    "20 networks, noise inside": networks(20, 3, "inside"),
}

# Chao, Blöbaum, Patel and Kasiviswanathan (2023), with the better of their figures for diffusion models and DoWhy.
PUBLISHED = {
    "chain": (
        0.0035,
        {
            "x1": ROOT,
            "x2": ("x1", lambda u, x1: (np.exp(x1 / 2) + u / 4) / 0.65),
            "x3": ("x2", lambda u, x2: ((x2 - 5) ** 3 / 15 + u) / 2.13),
        },
    ),
    "triangle": (
        0.0109,
        {
            "x1": ROOT,
            "x2": ("x1", lambda u, x1: (2 * x1**2 + u) / 3),
            "x3": ("x1 x2", lambda u, x1, x2: (20 * expit(x2**2 - x1) + u) / 2.41),
        },
    ),
    "Y": (
        0.0019,
        {
            "x1": ROOT,
            "x2": ROOT,
            "x3": ("x1 x2", lambda u, x1, x2: (4 * expit(x1 + x2) - x2**2 + u / 2) / 1.83),
            "x4": ("x3", lambda u, x3: (20 * expit(x3 - x3**2 / 2) + u) / 3.26),
        },
    ),
    "diamond": (
        0.137,
        {
            "x1": ROOT,
            "x2": ("x1", lambda u, x1: (x1**2 + u / 2) / 1.5),
            "x3": ("x1 x2", lambda u, x1, x2: (x2**2 - 2 * expit(x1) + u / 2) / 1.27),
            "x4": ("x2 x3", lambda u, x2, x3: (x3 / (np.abs(x2 + x3) + 0.5) + u / 5) / 0.54),
        },
    ),
}
