"""Shapley shares against closed forms and brute force."""

import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from random_stories import random_hidden_story, random_story

import ppl_cf as cf
from ppl_cf.models.mediation import mediation


def linear(count, seed=0):
    """A random linear model, and the matrix that takes its noise to its values."""
    rng = np.random.default_rng(seed)
    slopes = np.tril(rng.uniform(0.3, 1, (count, count)) * (rng.random((count, count)) < 2 / count), -1)
    slopes += 0.4 * np.eye(count, k=-1)  # so that every site reaches the last

    def model():
        values = []
        for at, row in enumerate(slopes):
            mean = sum(row[parent] * values[parent] for parent in np.flatnonzero(row))
            values.append(pyro.sample(f"x{at}", dist.Normal(mean + 1.0, 1.0)))

    return cf.SCM(model), np.linalg.inv(np.eye(count) - slopes)


def shapley(players, worth):
    shares = dict.fromkeys(players, 0.0)
    for order in itertools.permutations(players):
        for at, name in enumerate(order):
            gain = worth[frozenset(order[: at + 1])] - worth[frozenset(order[:at])]
            shares[name] += gain / math.factorial(len(players))
    return shares


def brute_force(story, target, given):
    """The shares of the target's distance from its mean, and those of its variance, from the definition."""
    chances, noises = zip(*story.units(), strict=True)
    players, chances = list(noises[0]), np.array(chances)
    keys = [tuple(np.asarray(noise[name]).tobytes() for name in players) for noise in noises]
    worlds = [story.solve(noise, {}) for noise in noises]
    values = np.array([world[target] for world in worlds])
    fits = chances * [all(world[name] == value for name, value in given.items()) for world in worlds]
    distance, variance = {}, {}
    for kept in itertools.product([False, True], repeat=len(players)):
        group, _ = pd.factorize(pd.Series([tuple(itertools.compress(key, kept)) for key in keys]))
        means = (np.bincount(group, chances * values) / np.maximum(np.bincount(group, chances), 1e-300))[group]
        coalition = frozenset(itertools.compress(players, kept))
        distance[coalition], variance[coalition] = fits @ means / fits.sum(), chances @ means**2
    return shapley(players, distance), shapley(players, variance)


def assert_close(result, expected):
    expected = pd.Series(expected)
    assert list(result.shares.index) == list(expected.index)
    assert ((result.shares - expected).abs() <= 5 * result.mcse + 1e-9).all()


@pytest.mark.parametrize("count", [4, 15])
def test_linear_shares_are_each_noise_times_its_total_effect(count):
    scm, effects = linear(count)
    noise = np.random.default_rng(1).normal(size=count)
    row = {f"x{at}": value for at, value in enumerate(effects @ (noise + 1))}
    target = f"x{count - 1}"
    result = scm.attribute(target, given=row, seed=0)
    assert result.shares.to_numpy() == pytest.approx(effects[-1] * noise, abs=1e-9)
    assert result.baseline == pytest.approx(effects[-1].sum())
    assert result.total == pytest.approx(row[target] - result.baseline)
    variance = scm.attribute(target, seed=0)
    assert_close(variance, dict(zip(row, effects[-1] ** 2, strict=True)))
    assert variance.mcse.max() < 0.005 * variance.total


@pytest.mark.parametrize("count", [3, 6])
def test_product_shares(count):
    names, seen = [f"x{at}" for at in range(count)], np.linspace(0.5, 2.5, count)

    def product():
        pyro.deterministic("y", math.prod(pyro.sample(name, dist.Normal(1.0, 0.5)) for name in names))

    row = dict(zip(names, seen, strict=True))
    coalitions = [frozenset(some) for size in range(count + 1) for some in itertools.combinations(names, size)]
    result = cf.SCM(product).attribute("y", given=row, seed=0)
    assert_close(result, shapley(names, {some: math.prod(row[name] for name in some) for some in coalitions}))
    assert result.mcse.max() < 0.01 * result.total
    assert_close(cf.SCM(product).attribute("y", seed=0), dict.fromkeys(names, (1.25**count - 1) / count))


@pytest.mark.parametrize("seed", range(8))
def test_random_discrete_stories_are_exact(seed):
    story = random_story(np.random.default_rng(seed), noises=4 if seed else 1)
    scm = cf.SCM(story.model if seed else story.python_model)
    given = scm.sample(1, seed=seed).iloc[0][["V1", "V4"]].to_dict()
    for evidence, expected in zip((given, None), brute_force(story, "V4", given), strict=True):
        result = scm.attribute("V4", given=evidence)
        assert result.is_exact
        assert result.shares.to_dict() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("kind", ["monotone", "independent"])
@pytest.mark.parametrize("seed", range(3))
def test_random_stories_that_hide_their_noise(seed, kind):
    story = random_hidden_story(np.random.default_rng(seed), kind)
    scm, target = cf.SCM(story.model, noise=kind), list(story.variables)[-1]
    given = scm.sample(1, seed=seed).iloc[0][["V1", target]].to_dict()
    for evidence, expected in zip((given, None), brute_force(story, target, given), strict=True):
        assert_close(scm.attribute(target, given=evidence, seed=seed), expected)


def test_hidden_noise_needs_an_assumption():
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(mediation).attribute("M", given={"X": 1, "M": 1})


def test_partial_evidence_is_averaged_over():
    scm, effects = linear(6)
    result = scm.attribute("x5", given={"x5": effects[-1].sum() + 5}, seed=0)
    assert_close(result, {f"x{at}": 5 * effect**2 / (effects[-1] ** 2).sum() for at, effect in enumerate(effects[-1])})
    assert result.total == pytest.approx(5)


def test_a_table_has_one_baseline_and_keeps_its_rows():
    def bent():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x**2, 1.0))

    table = pd.DataFrame({"x": [2, 0, 2, np.nan], "y": [3.0, 1.0, 3.0, 0.5]}, index=list("abcd"))
    result = cf.SCM(bent).attribute("y", given=table, seed=0)
    assert result.shares.index.equals(table.index)
    assert result.total.to_numpy() == pytest.approx(table["y"] - result.baseline)
    assert result.shares[:3].to_numpy() == pytest.approx(np.array([[3, -1], [-1, 1], [3, -1]]), abs=0.01)


def test_posterior_draws_are_no_players():
    def sloped():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0))

    result = cf.SCM(sloped, posterior_samples={"slope": [1.0, 3.0]}).attribute("y", given={"x": 2, "y": 5}, seed=0)
    assert_close(result, {"x": 4, "y": 1})


def test_a_site_that_can_only_be_drawn():
    def shares():
        parts = pyro.sample("parts", dist.Dirichlet(torch.ones(2)))
        pyro.sample("y", dist.Normal(6 * parts[0], 1.0))

    assert_close(cf.SCM(shares).attribute("y", num_samples=128, seed=0), {"parts": 3, "y": 1})


@pytest.mark.parametrize(
    ("target", "message"), [("x1(x0=1)", "another world"), ("x9", "no variable"), ("1 / (x1 > 1)", "undefined")]
)
def test_bad_targets(target, message):
    with pytest.raises(cf.QueryError, match=message):
        linear(3)[0].attribute(target, given={"x1": 2.0})


@pytest.mark.parametrize("kind", ["waterfall", "graph"])
def test_plots(kind):
    result = linear(14)[0].attribute("x13", num_samples=32, seed=0)
    assert result.plot(kind).get_title() == "Shares of the variance of x13"
    assert "x13" in result._repr_html_()
