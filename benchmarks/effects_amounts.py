"""Simulations whose outcomes are amounts and counts, and whose rows may come in clusters."""

import numpy as np
import pandas as pd
from effects_problems import Problem
from scipy.special import expit


# Each recipe maps covariates, as (columns, rows), and a treatment to the mean outcome and a draw of it.
# The last covariate is a flag that a fifth of the rows have.
def revenue(x, t, rng):
    """Most customers buy nothing. The offer brings more of some to buy, and the flagged spend more."""
    buys = expit(-1 + 0.6 * x[0] + 0.5 * t * (x[1] > 0))
    basket = 30 * np.exp(0.4 * x[2] + 0.9 * t * x[-1])
    return buys * basket, (rng.random(len(t)) < buys) * basket * rng.lognormal(-0.5, 1, len(t))


def claims(x, t, rng):
    """A Poisson number of claims, each of a gamma size."""
    rate = 0.25 * np.exp(0.5 * x[0] + 0.4 * np.abs(x[1]) - t * (0.2 + 0.6 * (x[0] > 0.5)))
    size = 900 * np.exp(0.3 * x[3])
    return rate * size, rng.gamma(0.7 * rng.poisson(rate), size / 0.7)


def visits(x, t, rng):
    rate = np.exp(0.3 + 0.7 * x[0] + 0.4 * np.sin(2 * x[2]) - t * (0.4 + 0.25 * x[1]))
    return rate, rng.poisson(rate * rng.gamma(0.8, 1 / 0.8, len(t)))


def wages(x, t, rng):
    """Lognormal, with a spread that differs between people."""
    mean = 2500 * np.exp(0.35 * x[0] + 0.2 * x[1] - 0.08 * x[1] ** 2 + t * 0.35 * expit(-2 * x[2]))
    spread = 0.5 + 0.25 * (x[3] > 0)
    return mean, mean * rng.lognormal(-(spread**2) / 2, spread)


def costs(x, t, rng):
    """Skewed, but the covariates and the treatment add."""
    mean = 400 + 300 * np.logaddexp(0, x[0] + x[1]) + 250 * x[-1] + t * (100 + 150 * (x[2] > 0))
    return mean, rng.gamma(2, mean / 2)


def orders(x, t, rng):
    """Counts with extra zeros. The treatment wakes the dormant, and does nothing to the active."""
    active = expit(-0.3 + 0.8 * x[0] + t * (0.3 + 1.2 * x[-1]))
    rate = 4 * np.exp(0.3 * x[1] * (x[2] > 0))
    return active * rate, (rng.random(len(t)) < active) * rng.poisson(rate)


def jackpots(x, t, rng):
    """All of the effect lies in rare, large outcomes among the flagged."""
    usual, chance = 50 + 8 * x[0] + 5 * x[1], 0.005 + 0.1 * t * x[-1]
    jackpot = (rng.random(len(t)) < chance) * rng.exponential(400, len(t))
    return usual + 400 * chance, usual + rng.normal(0, 8, len(t)) + jackpot


def assets(x, t, rng):
    """Savings less debts: of either sign, with a long upper tail that grows with income."""
    income = np.exp(0.6 * x[0] + 0.2 * x[1])
    savings = 20 * income * (1 + 0.5 * t)
    return savings - 8, savings * rng.lognormal(-0.72, 1.2, len(t)) - rng.exponential(8, len(t))


RECIPES = {recipe.__name__: recipe for recipe in (revenue, claims, visits, wages, costs, orders, jackpots, assets)}


def amounts(recipe: str, seed: int, rows: int = 3000) -> Problem:
    """`rows` confounded training rows and 1,000 more for testing."""
    rng, total = np.random.default_rng([seed, 100 + list(RECIPES).index(recipe)]), rows + 1000
    x = np.sqrt(0.85) * rng.normal(size=(8, total)) + np.sqrt(0.15) * rng.normal(size=total)
    x[-1] = rng.random(total) < 0.2
    t = (rng.random(total) < expit(0.6 * x[0] - 0.3 * x[2])).astype(int)
    untreated, treated = (RECIPES[recipe](x, np.full(total, arm), rng)[0] for arm in (0, 1))
    y = RECIPES[recipe](x, t, rng)[1].astype(float)
    return Problem(pd.DataFrame(x.T).add_prefix("x"), t, y, treated - untreated, np.arange(total) >= rows)


def subgroups(x: pd.DataFrame) -> list[np.ndarray]:
    """Masks of the rows whose average effects are scored."""
    return [mask.to_numpy() for mask in (x.x7 == 1, x.x7 == 0, x.x0 > 0.84, x.x0 < 0, x.x1 > 0, x.x2 < -0.5)]


def rare_treatment(seed: int, rows: int = 8000) -> Problem:
    """Earnings, where training goes to 1% of people, nearly all of them young and poor."""
    rng, total = np.random.default_rng([seed, 200]), rows + 1000
    age, schooling = rng.uniform(18, 55, total), rng.normal(12, 3, total).round()
    usual = 1500 * schooling.clip(4) * (0.4 + expit((age - 27) / 4)) * rng.lognormal(-0.3, 0.5, total)
    before = (rng.random(total) < expit(usual / 5000 - 0.5)) * usual * rng.lognormal(0, 0.3, total)
    x = pd.DataFrame({"age": age, "schooling": schooling, "before": before, "married": rng.random(total) < age / 60})
    t = (rng.random(total) < expit(-1.6 - before / 3000 - (age - 20) / 10 - x.married)).to_numpy(int)
    works, pay = expit(0.3 + before / 7000), 6000 + 0.7 * before + 200 * schooling
    gain = 2500 * np.exp(-before / 20_000)
    y = (rng.random(total) < works) * (pay + t * gain) * rng.gamma(5, 0.2, total)
    return Problem(x, t, y, works * gain, np.arange(total) >= rows)


def cluster_trial(seed: int, clusters: int = 30) -> tuple[pd.DataFrame, float]:
    """A table in which whole villages of unequal sizes are randomised, and its true average effect."""
    rng = np.random.default_rng([seed, 300])
    village = np.repeat(np.arange(clusters), rng.integers(10, 50, clusters))
    wealth, luck = rng.normal(size=(2, clusters))[:, village]
    age, t = rng.normal(40, 10, len(village)), rng.permutation(np.arange(clusters) % 2)[village]
    y = 0.5 * t + 0.4 * wealth + 0.03 * age + rng.uniform(0.2, 0.8) * luck + rng.normal(size=len(village))
    return pd.DataFrame({"village": village, "wealth": wealth, "age": age, "t": t, "y": y}), 0.5
