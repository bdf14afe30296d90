"""Problems with known effects: IHDP, ACIC 2016, and simulations."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr


class Problem(NamedTuple):
    x: pd.DataFrame
    t: np.ndarray
    y: np.ndarray
    effect: np.ndarray
    test: np.ndarray

    def training(self):
        return self.x[~self.test], self.t[~self.test], self.y[~self.test]


def ihdp(folder: Path, replication: int) -> Problem:
    data, row = np.load(folder / "ihdp" / "ihdp_100.npz"), replication - 1
    effect = data["mu1"][row] - data["mu0"][row]
    x = pd.DataFrame(data["x"]).add_prefix("x")
    return Problem(x, data["t"].astype(int), data["yf"][row], effect, data["is_test"][row].astype(bool))


def acic(folder: Path, instance: int) -> Problem:
    x, data = (pd.read_csv(folder / "acic2016" / name) for name in ("x.csv", f"zymu_{instance}.csv"))
    y = np.where(data.z, data.y1, data.y0)
    return Problem(x, data.z.to_numpy(), y, (data.mu1 - data.mu0).to_numpy(), np.arange(len(x)) % 10 == 0)


def realcause(folder: Path, realisation: int) -> Problem:
    data = pd.read_csv(folder / "realcause" / f"lalonde_psid_sample{realisation}.csv.gz")
    effect = pd.read_csv(folder / "realcause" / "lalonde_psid_mean_ite_10_99.csv.gz").mean_ite.to_numpy()
    order = np.random.default_rng(42 + realisation).permutation(len(data))
    test = np.isin(np.arange(len(data)), order[int(0.9 * len(data)) :])
    x = data.drop(columns=["t", "y", "y0", "y1", "ite"])
    return Problem(x, data.t.to_numpy(int), data.y.to_numpy(), effect, test)


# Each kind maps covariates, as (columns, rows), to the log odds of treatment, the baseline and the effect.
def smooth(x, rng):
    baseline = 2 * np.sin(x[0] * x[1]) + (x[2] - 0.5) ** 2 + x[3]
    return 0.6 * x[0] - 0.4 * x[2], baseline, 1 + np.sin(1.5 * x[0]) + x[1] * expit(2 * x[4])


def piecewise(x, rng):
    baseline = 2 * (x[0] > 0.3) - 1.5 * (x[1] < -0.5) * (x[2] > 0) + np.abs(x[3])
    return (x[0] > 0) - 0.5 + 0.3 * x[3], baseline, 2 * (x[1] > 0.2) - 1.5 * (x[4] > 0.7) * (x[0] < 1)


def dense(x, rng):
    choice, level, change = rng.normal(size=(3, len(x))) @ x / np.sqrt(len(x))
    return 0.5 * (choice + level), 2 * level, 1 + change


def radial(x, rng):
    distance = ((x[:4] - rng.normal(0, 0.3, (4, 1))) ** 2).sum(0)
    return 0.5 * x[0], 2 * np.cos(np.sqrt((x[2:5] ** 2).sum(0))), 4 * np.exp(-distance / 3)


def confounded(x, rng):
    risk = x[0] + 0.7 * x[1] + 0.5 * np.abs(x[2]) - 0.4
    return 1.8 * risk, 3 * np.tanh(risk) + risk + x[3], 1 + 0.5 * x[1]


def constant(x, rng):
    return (0.7 * x[0] + 0.4 * x[1], 2 * np.logaddexp(0, x[0] + x[1] + x[2]) + x[3] * x[4], np.full(x.shape[1], 1.5))


def null(x, rng):
    return (0.8 * np.sin(2 * x[0]) + 0.5 * x[1], np.sin(2 * x[0]) + x[1] ** 2 + (x[2] > 0), np.zeros(x.shape[1]))


def faint(x, rng):
    baseline = 2 * np.sin(2 * x[0]) * x[1] + np.maximum(x[2] + x[3], x[4]) + 2 * (x[5] * x[6] > 0) + np.cos(3 * x[7])
    return 0.4 * x[2] - 0.3 * x[5], baseline, 0.3 + 0.25 * x[0]


def network(x, rng):
    """Baseline and effect are random neural networks, which none of the model's features match."""

    def draw(inputs, width):
        hidden = np.tanh(
            rng.normal(size=(width, inputs)) @ x[:inputs] / np.sqrt(inputs) * 1.5 + rng.normal(size=(width, 1))
        )
        values = rng.normal(size=width) @ hidden
        return (values - values.mean()) / values.std()

    baseline = draw(8, 20)
    return 0.5 * baseline + 0.4 * x[0], 2 * baseline, 1 + draw(5, 10)


def skewed(x, rng):
    """Effects that multiply a positive baseline; its noise grows with it."""
    baseline = np.exp(0.5 * x[0] + 0.3 * x[1] * (x[2] > 0))
    return 0.6 * x[0], baseline, baseline * expit(2 * x[3])


def additive(x, rng):
    """Every covariate adds a curve of its own."""

    def draw():
        return sum(rng.normal() * np.sin(rng.uniform(0.7, 2) * column + rng.uniform(0, 6)) for column in x) / np.sqrt(5)

    baseline = draw()
    return 0.5 * baseline, 2 * baseline, 1 + draw()


def borderline(x, rng):
    """The effect varies by about as much as 1,000 rows can detect, along the confounders."""
    u = ndtr(x)
    risk, effect = np.sin(np.pi * u[0] * u[1]), (u[0] + u[1]) / 2
    return logit(risk.clip(0.1, 0.9)), risk + 2 * (u[2] - 0.5) ** 2 + u[3] + (u[4] - effect) / 2, effect


KINDS = {
    kind.__name__: kind
    for kind in (
        smooth,
        piecewise,
        dense,
        radial,
        confounded,
        constant,
        null,
        faint,
        network,
        skewed,
        additive,
        borderline,
    )
}


def simulate(kind: str, seed: int, rows: int = 1000, columns: int | None = None) -> Problem:
    """`rows` training rows and 1,000 more for testing, with correlated Gaussian covariates."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    columns, total = columns or (25 if kind == "dense" else 10), rows + 1000
    x = np.sqrt(0.85) * rng.normal(size=(columns, total)) + np.sqrt(0.15) * rng.normal(size=total)
    log_odds, baseline, effect = KINDS[kind](x, rng)
    t = (rng.random(total) < expit(log_odds)).astype(int)
    noise = 0.5 * baseline * (rng.exponential(size=total) - 1) if kind == "skewed" else rng.normal(size=total)
    frame = pd.DataFrame(x.T).add_prefix("x")
    return Problem(frame, t, baseline + t * effect + noise, effect, np.arange(total) >= rows)
