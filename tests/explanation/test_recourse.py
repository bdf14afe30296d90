"""Recourse against linear programmes, grids and closed forms."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import ppl_cf as cf
from ppl_cf.models.mediation import mediation


def cheapest_by_programmes(slopes, row, prices, bounds, needed):
    """For each subset of the sites that is set, a linear programme in their rises and falls."""
    best, count = np.inf, len(prices)
    for chosen in map(np.array, itertools.product([False, True], repeat=count)):
        if chosen.any():
            cut = slopes * np.append(~chosen, True)[:, None]
            gains = np.linalg.inv(np.eye(count + 1) - cut)[-1, :-1][chosen]
            room = np.concatenate([(bounds[:, 1] - row[:-1])[chosen], (row[:-1] - bounds[:, 0])[chosen]])
            limits = [(0, most) for most in room]
            found = optimize.linprog(np.tile(prices[chosen], 2), [np.append(-gains, gains)], [-needed], bounds=limits)
            best = min(best, found.fun) if found.success else best
    return best


@pytest.mark.parametrize("seed", range(4))
def test_linear_models_match_a_linear_programme(seed):
    rng, count = np.random.default_rng(seed), 5
    slopes = np.tril(rng.uniform(-1, 1, (count + 1, count + 1)), -1)

    def model():
        values = []
        for at, weights in enumerate(slopes):
            values.append(pyro.sample(f"x{at}", dist.Normal(sum(map(torch.mul, values, weights)), 1.0)))

    row, prices, names = rng.normal(size=count + 1), rng.uniform(0.5, 2, count), [f"x{at}" for at in range(count + 1)]
    bounds = row[:-1, None] + rng.uniform(0.5, 1.5, (count, 2)) * [-1, 1]
    scm, given, goal = cf.SCM(model), dict(zip(names, row, strict=True)), f"x{count} >= {row[-1] + 1.5}"
    actions, cost = dict(zip(names, map(tuple, bounds), strict=False)), dict(zip(names, prices, strict=False))
    result = scm.recourse(goal, given=given, actions=actions, cost=cost, seed=seed)
    assert result.cost == pytest.approx(cheapest_by_programmes(slopes, row, prices, bounds, 1.5), rel=0.01)
    assert result.cost == pytest.approx(sum(cost[name] * abs(value - given[name]) for name, value in result.do.items()))
    assert scm.query(goal, do=result.do, given=given).mean == result.probability == 1


def loan():
    job = pyro.sample("job", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
    income = pyro.sample("income", dist.Normal(20.0 + 10 * job, 5.0))
    savings = pyro.sample("savings", dist.Normal(0.2 * income, 4.0))
    whim = pyro.sample("whim", dist.Normal(0.0, 1.0))
    pyro.deterministic("approved", income / 10 + savings / 4 + whim > 7)


LOAN = {"states": {"job": ["none", "part", "full"]}}
APPLICANT = {"job": "part", "income": 28.0, "savings": 4.0}


def test_labels_cost_one_and_amounts_their_size_in_standard_deviations():
    actions = {"job": ["part", "full"], "savings": (0, 15)}
    result = cf.SCM(loan, **LOAN).recourse("approved", given=APPLICANT | {"whim": 0}, actions=actions, seed=0)
    spread = np.sqrt(16 + 0.04 * (25 + 100 * 0.61))
    assert result.do == {"job": "full", "savings": pytest.approx(12.8, abs=0.05)}
    assert result.cost == pytest.approx(1 + 8.8 / spread, rel=0.01)


@pytest.mark.parametrize("prob", [0.5, 0.9])
def test_the_goal_holds_with_the_stated_probability(prob):
    given, actions = APPLICANT | {"approved": 0}, {"savings": (0, 50)}
    result = cf.SCM(loan, **LOAN).recourse(
        "approved", given=given, actions=actions, cost={"savings": 1}, prob=prob, seed=0
    )
    whim = stats.truncnorm(-np.inf, 3.2).ppf(1 - prob)
    assert result.cost == pytest.approx(4 * (3.2 - whim), rel=0.01)
    assert prob <= result.probability < prob + 0.01


def test_doubt_about_parameters_counts():
    def sloped():
        slope = pyro.sample("slope", dist.Normal(1.0, 1.0))
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0))

    scm = cf.SCM(sloped, posterior_samples={"slope": np.arange(1.0, 11)})
    result = scm.recourse("y > 4", given={"x": 0, "y": 0}, actions={"x": (0, 10)}, seed=0)
    assert result.do["x"] == pytest.approx(2, rel=0.01)  # nine of the ten slopes are 2 or more
    assert result.probability == pytest.approx(0.9)


def test_levers_that_only_work_together_and_a_narrow_goal():
    def product():
        a, b = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        pyro.deterministic("y", a * b)

    actions, cost = {"a": (0, 10), "b": (0, 10)}, {"a": 1, "b": 4}
    result = cf.SCM(product).recourse("4 < y < 4.2", given={"a": 0, "b": 0}, actions=actions, cost=cost, seed=0)
    assert result.cost == pytest.approx(8, rel=0.01)


def test_a_count_stays_whole():
    def visits():
        pyro.deterministic("y", 2 * pyro.sample("n", dist.Poisson(3.0)))

    assert cf.SCM(visits).recourse("y > 9", given={"n": 1}, actions={"n": (0, 20)}, seed=0).do == {"n": 5}


def test_no_action_is_needed_or_none_is_enough():
    scm, actions = cf.SCM(loan, **LOAN), {"savings": (0, 5)}
    needless = scm.recourse("approved", given=APPLICANT | {"whim": 5}, actions=actions, seed=0)
    assert (needless.do, needless.cost) == ({}, 0)
    hopeless = scm.recourse("approved", given=APPLICANT, actions=actions, seed=0)
    assert hopeless.do is None
    assert hopeless.probability == pytest.approx(stats.norm.sf(2.95), abs=0.001)
    assert "No action was found" in repr(hopeless)


def test_hidden_noise_needs_an_assumption():
    question = {"given": {"X": 0, "M": 0}, "actions": {"X": [0, 1]}, "prob": 0.2}
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(mediation).recourse("M == 1", **question)
    scm = cf.SCM(mediation, noise="monotone")
    result = scm.recourse("M == 1", **question)
    assert result.probability == pytest.approx(scm.query("M(X=1)", given=question["given"]).mean)
    assert [label.get_text() for label in result.plot().get_yticklabels()] == ["X: 0 → 1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actions": ["savings"]}, "must be a dict"),
        ({"actions": {}}, "empty"),
        ({"actions": {"savings": (5, 1)}}, "finite range"),
        ({"actions": {"savings": (0, np.inf)}}, "finite range"),
        ({"actions": {"job": ["boss"]}}, "no state"),
        ({"actions": {"job": ["full"]}, "cost": {"income": 1}}, "not among the actions"),
        ({"actions": {"job": ["full"]}, "cost": {"job": -1}}, "price"),
        ({"actions": {"job": ["full"]}, "prob": 90}, "prob"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(cf.QueryError, match=message):
        cf.SCM(loan, **LOAN).recourse("approved", given=APPLICANT | {"whim": 0}, **options)
