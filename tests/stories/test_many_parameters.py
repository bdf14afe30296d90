"""Gradients for many coupled unknowns, and what the sampler does where they are not enough."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from scipy import stats

import ppl_cf as cf


def test_a_regression_with_correlated_columns_in_mixed_units():
    rng = np.random.default_rng(0)
    columns = (rng.normal(size=(80, 30)) + 3 * rng.normal(size=(80, 1))) * np.geomspace(0.1, 100, 30)
    outcome = columns @ rng.normal(size=30) + rng.normal(size=80)

    def regression():
        slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([30]).to_event(1))
        pyro.sample("y", dist.Normal(torch.tensor(columns) @ slopes, 1.0).to_event(1), obs=torch.tensor(outcome))

    answer = cf.SCM(regression).query("slopes", method="hmc", seed=0)
    covariance = np.linalg.inv(np.eye(30) + columns.T @ columns)
    assert (abs(answer.mean - covariance @ columns.T @ outcome) < 4.5 * answer.mcse).all()
    assert answer.std == pytest.approx(np.sqrt(covariance.diagonal()), rel=0.1)


def test_groups_with_little_data_form_a_funnel():
    scores = torch.from_numpy(np.random.default_rng(0).normal(0, 1.0, 20))

    def funnel():
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", 20):
            pyro.sample("score", dist.Normal(pyro.sample("skill", dist.Normal(0.0, spread)), 1.0), obs=scores)

    spreads = np.linspace(0.0025, 4, 800)
    fits = stats.norm(0, np.hypot(spreads, 1)).pdf(scores[:, None]).prod(axis=0) * stats.norm.pdf(spreads)
    answer = cf.SCM(funnel).query("spread", method="hmc", seed=0)
    assert answer.mean == pytest.approx(np.average(spreads, weights=fits), abs=4 * answer.mcse)


def test_bounds_a_simplex_and_missing_values():
    kinds, waits = torch.tensor([0] * 9 + [1] * 3), torch.tensor([0.5, torch.nan, 2.0, 1.5])

    def mixed():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("kinds", dist.Categorical(shares).expand([12]).to_event(1), obs=kinds)
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("visits", 4):
            pyro.sample("wait", dist.Exponential(rate))
        pyro.sample("reading", dist.Normal(pyro.sample("part", dist.Uniform(0.0, shares[0])), 1e3), obs=torch.zeros(()))

    targets = cf.SCM(mixed).query(["shares[0]", "rate", "part"], given={"wait": waits}, method="hmc", seed=0)
    for answer, expected in zip(targets, (10 / 15, 5 / 5, 5 / 15), strict=True):
        assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse)


@pytest.mark.parametrize("centre", [0.0, 1.5])
def test_chains_that_cannot_cross_between_modes_give_no_number(centre):
    def mirrored():
        root = pyro.sample("root", dist.Normal(centre, 1.0))
        pyro.sample("square", dist.Normal(root**2, 0.02), obs=torch.tensor(1.0))

    with pytest.raises(cf.ConvergenceError, match=r"modes|apart"):
        cf.SCM(mirrored).query("root", method="hmc", seed=0)


def test_what_a_tape_cannot_repeat_is_caught():
    def through_a_view():
        state = torch.zeros(2) * pyro.sample("scale", dist.Normal(0.0, 1.0))
        state[0].add_(pyro.sample("x", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(state.sum(), 1.0), obs=torch.tensor(2.0))

    with pytest.raises(cf.ModelError, match="cannot repeat"):
        cf.SCM(through_a_view).query("x", method="smc", seed=0)


def test_gradients_refuse_a_discrete_unknown():
    with pytest.raises(cf.ModelError, match="cannot move 'coin'"):
        scm = cf.SCM(lambda: pyro.sample("y", dist.Normal(pyro.sample("coin", dist.Bernoulli(0.5)), 1.0)))
        scm.query("coin", given={"y": 1.0}, method="hmc")


class Training(PyroModule):
    """A Bayesian backdoor adjustment, written as a module with its priors as attributes."""

    def __init__(self, people):
        super().__init__()
        self.people = people
        self.centres = PyroSample(dist.Normal(0.0, 3.0).expand([4]).to_event(1))
        self.married_share = PyroSample(dist.Beta(1.0, 1.0))
        self.to_training = PyroSample(dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        self.to_earnings = PyroSample(dist.Normal(0.0, 3.0).expand([5]).to_event(1))
        self.effect = PyroSample(dist.Normal(0.0, 3.0))
        self.spread = PyroSample(dist.HalfCauchy(1.0))

    def forward(self):
        centres, share, to_training, to_earnings = self.centres, self.married_share, self.to_training, self.to_earnings
        effect, spread = self.effect, self.spread
        with pyro.plate("people", self.people, dim=-1):
            background = pyro.sample("background", dist.Normal(centres, 1.0).to_event(1))
            married = pyro.sample("married", dist.Bernoulli(share))
            traits = torch.cat([background, married[..., None]], dim=-1)
            logits = torch.einsum("...k,...k->...", traits, to_training)
            training = pyro.sample("training", dist.Bernoulli(logits=logits))
            mean = torch.einsum("...k,...k->...", traits, to_earnings) + effect * training
            return pyro.sample("earnings", dist.Normal(mean, spread))


def test_a_bayesian_backdoor_module_runs_unchanged():
    rng = np.random.default_rng(0)
    background, married = rng.normal(size=(200, 4)), 1.0 * (rng.random(200) < 0.4)
    training = 1.0 * (background[:, 0] + rng.logistic(size=200) > 0)
    earnings = 2 * background[:, 0] + married + 1.5 * training + rng.normal(size=200)
    data = {"background": background, "married": married, "training": training, "earnings": earnings}
    answer = cf.SCM(Training(200)).query("mean(earnings(training=1) - earnings(training=0))", given=data, seed=0)

    design, spreads = np.column_stack([background, married, training]), np.linspace(0.7, 1.4, 40)
    fits = [stats.multivariate_normal(cov=9 * design @ design.T + s**2 * np.eye(200)).logpdf(earnings) for s in spreads]
    means = [np.linalg.solve(design.T @ design + s**2 / 9 * np.eye(6), design.T @ earnings)[-1] for s in spreads]
    expected = np.average(means, weights=np.exp(fits - max(fits)) / (1 + spreads**2))
    assert answer.method == "hmc"
    assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse)


class Mediation(PyroModule):
    """Logistic mechanisms as linear layers, with weights that were fitted beforehand."""

    def __init__(self):
        super().__init__()
        self.layers = PyroModule[torch.nn.ModuleList](PyroModule[torch.nn.Linear](size, 1) for size in (1, 2, 3))

    def forward(self):
        causes = [pyro.sample("stress", dist.LogNormal(0.0, 1.0))]
        for name, layer in zip(("support", "company", "illness"), self.layers, strict=True):
            inputs = torch.cat(torch.broadcast_tensors(*(cause[..., None] for cause in causes)), dim=-1)
            causes.append(pyro.sample(name, dist.Bernoulli(logits=layer(inputs)[..., 0])))


def test_a_mediation_module_runs_unchanged():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Mediation()
    people = pd.DataFrame({"stress": [0.5, 2.0, 4.0]})
    answer = cf.SCM(model).query(cf.queries.nde("support", "company", "illness"), given=people, seed=0)

    def chance(layer, *values):
        inputs = torch.tensor(np.column_stack(np.broadcast_arrays(people["stress"], *values)), dtype=torch.float32)
        return model.layers[layer](inputs)[:, 0].sigmoid().detach().numpy()

    company = chance(1, 0)
    expected = company * (chance(2, 1, 1) - chance(2, 0, 1)) + (1 - company) * (chance(2, 1, 0) - chance(2, 0, 0))
    assert (abs(answer.mean - expected) <= 4 * answer.mcse + 1e-6).all()
