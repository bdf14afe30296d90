"""Vector sites, and parameters that come as posterior draws."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf


def classroom(size):
    with pyro.plate("pupils", size):
        x = pyro.sample("X", dist.Normal(0.0, 1.0))
        pyro.deterministic("Y", 2 * x + pyro.sample("U", dist.Normal(0.0, 1.0)))


def either(size):
    with pyro.plate("days", size):
        a, b = pyro.sample("A", dist.Bernoulli(0.3)), pyro.sample("B", dist.Bernoulli(0.2))
        y = pyro.deterministic("Y", torch.maximum(a, b))
    pyro.deterministic("total", y.sum())


def test_full_evidence_in_a_plate_is_exact():
    x, y = np.array([0.0, 1.0, 2.0]), torch.tensor([1.0, 1.0, 1.0])
    scm = cf.SCM(classroom, model_args=(3,))
    assert scm.query("Y", do={"X": 0}, given={"X": x, "Y": y}).mean == pytest.approx([1, -1, -3])
    assert scm.query("Y", do={"X": x + 1}, given={"X": x, "Y": y}).mean == pytest.approx([3, 3, 3])
    with pytest.raises(cf.QueryError, match=r"shape \(3,\)"):
        scm.query("Y", given={"X": [1, 2]})


@pytest.mark.parametrize(("method", "size"), [("auto", 200), ("mcmc", 5), ("svi", 5)])
def test_partial_evidence_in_a_plate(method, size):
    y = np.linspace(-4, 4, size)
    y[1] = np.nan
    answer = cf.SCM(classroom, model_args=(size,)).query("Y(X=0)", given={"Y": y}, method=method, seed=0)
    assert answer.mean.shape == answer.mcse.shape == answer.interval()[0].shape == (size,)
    assert (np.abs(answer.mean - np.nan_to_num(y) / 5) <= 4.5 * answer.mcse).all()


def test_a_large_discrete_plate_is_exact():
    y = np.arange(500) % 2
    answer = cf.SCM(either, model_args=(500,)).query("Y(A=0)", given={"Y": y})
    assert answer.is_exact
    assert answer.mean == pytest.approx(y * 0.2 / 0.44)
    assert answer.probs.shape == (500, 2)


def test_evidence_that_ties_a_plate_together():
    scm = cf.SCM(either, model_args=(3,))
    assert scm.query("total(A=0)", given={"total": 2}).mean == pytest.approx(2 * 0.2 / 0.44)
    assert scm.query("A", given={"total": 2}).mean == pytest.approx([2 / 3 * 0.3 / 0.44] * 3)


def test_a_plate_whose_parts_are_not_independent():
    def story():
        with pyro.plate("neighbours", 2):
            pyro.deterministic("Y", pyro.sample("A", dist.Bernoulli(0.3)).flip(0))

    assert cf.SCM(story).query("A", given={"Y": [1, 0]}).mean == pytest.approx([0, 1])


@pytest.mark.parametrize("method", ["enumerate", "importance"])
def test_hidden_noise_in_a_plate(method):
    def story():
        with pyro.plate("patients", 3):
            pyro.sample("Y", dist.Bernoulli(0.4 + 0.3 * pyro.sample("X", dist.Bernoulli(0.5))))

    seen = {"X": [0, 0, 1], "Y": [0, 1, 0]}
    answer = cf.SCM(story, noise="monotone").query("Y(X=1)", given=seen, method=method, seed=0)
    assert (np.abs(answer.mean - [0.5, 1, 0]) <= 4 * answer.mcse + 1e-12).all()
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(story).query("Y(X=1)", given=seen, method=method)


def regression(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("Y", dist.Normal(slope * pyro.deterministic("X", x), scale), obs=y)


@pytest.mark.parametrize("observed_in_model", [False, True])
def test_unit_counterfactuals_with_parameter_uncertainty(observed_in_model):
    x, y = torch.tensor([1.0, 2.0]), torch.tensor([2.5, 3.0])
    slopes = np.random.default_rng(0).normal(2, 0.1, 400)
    draws = {"slope": slopes, "scale": torch.ones(400, 1), "X": x.expand(400, 2)}
    scm = cf.SCM(regression, model_args=(x, y if observed_in_model else None), posterior_samples=draws)
    answer = scm.query("Y(X=0)", given=None if observed_in_model else {"Y": y})
    expected = y.numpy() - slopes[:, None] * x.numpy()
    assert answer.draws == pytest.approx(expected, abs=1e-5)
    assert np.array(answer.interval(0.8)) == pytest.approx(np.quantile(expected, [0.1, 0.9], axis=0), abs=1e-5)
    assert scm.query("Y(slope=0)", given={"Y": y}).mean == pytest.approx(expected.mean(axis=0), abs=1e-5)


@pytest.mark.parametrize("method", ["twin", "enumerate", "importance"])
def test_each_draw_is_answered_on_its_own(method):
    def story():
        rate = pyro.sample("rate", dist.Beta(1.0, 1.0))
        a, b = pyro.sample("A", dist.Bernoulli(rate)), pyro.sample("B", dist.Bernoulli(0.2))
        pyro.deterministic("Y", torch.maximum(a, b))

    rates = np.linspace(0, 0.6, 13)
    scm = cf.SCM(story, posterior_samples={"rate": rates})
    answer, expected = scm.query("Y(A=0)", given={"Y": 1}, method=method, seed=0), 0.2 / (0.2 + 0.8 * rates)
    assert answer.method == method
    assert (np.abs(answer.draws - expected) <= 4.5 * answer.estimate.mcse + 1e-12).all()
    by_row = scm.query("Y(A=0)", given=pd.DataFrame({"Y": [0, 1, None]}), method=method, seed=0)
    assert by_row.mean.tolist() == pytest.approx([0, expected.mean(), 0.2], abs=1e-12 if by_row.is_exact else 0.01)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"Slope": np.ones(5)}, "Did you mean 'slope'"),
        ({"slope": np.ones(5), "scale": np.ones(4)}, "same number"),
        ({"slope": np.ones((5, 2))}, "axis of chains"),
        ({"slope": np.full(5, np.nan)}, "finite"),
    ],
)
def test_bad_draws(draws, message):
    with pytest.raises(cf.ModelError, match=message):
        cf.SCM(regression, model_args=(torch.ones(2),), posterior_samples=draws)


def test_draws_from_an_autoguide_are_taken_as_they_come():
    def story():
        pyro.sample(
            "Y", dist.Normal(pyro.sample("X", dist.Normal(0.0, 1.0)) * pyro.sample("slope", dist.HalfNormal(1.0)), 1.0)
        )

    for family in (pyro.infer.autoguide.AutoNormal, pyro.infer.autoguide.AutoMultivariateNormal):
        guide = family(pyro.poutine.block(story, expose=["slope"]))
        guide()
        draws = pyro.infer.Predictive(guide, num_samples=50)()
        answer = cf.SCM(story, posterior_samples=draws).query("Y(X=2)", given={"X": 1, "Y": 0})
        assert answer.mean == pytest.approx(draws["slope"].mean().item())


def test_sample_refuses_an_action_that_the_draws_would_block():
    def story():
        pyro.sample("Z", dist.Normal(pyro.sample("X", dist.Normal(0.0, 1.0)), 1.0))

    scm = cf.SCM(story, posterior_samples={"Z": pd.Series([0.1, 0.2], index=[5, 6])})
    with pytest.raises(cf.QueryError, match="'Z', which posterior_samples fixes"):
        scm.sample(5, do={"X": 2})


def test_parts_of_a_plate_that_meet_only_in_the_tail():
    def story():
        with pyro.plate("three", 3):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(x - (x.sum() > 7).double(), 1.0))

    draws = np.random.default_rng(0).normal(2.3, 1, (400_000, 3))
    squares = (draws - 2.3) ** 2 - draws**2 - (5 - draws + (draws.sum(axis=1, keepdims=True) > 7)) ** 2
    expected = np.average(draws.mean(axis=1), weights=np.exp(squares.sum(axis=1) / 2))
    answer = cf.SCM(story).query("x", given={"y": [5, 5, 5]}, method="mcmc", num_samples=4000, seed=0)
    assert np.all(np.abs(answer.mean - expected) < 4 * answer.mcse)


def test_only_draws_may_hold_a_guides_own_sites():
    with pytest.raises(cf.ModelError, match="states names 'X_aux'"):
        cf.SCM(lambda: pyro.sample("X", dist.Bernoulli(0.5)), states={"X_aux": ["off", "on"]})


def test_every_part_of_a_large_plate_gets_a_proposal_that_fits_it():
    def story():
        with pyro.plate("units", 500):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            x = pyro.sample("x", dist.Normal(u, 1.0))
            pyro.sample("y", dist.Normal(x + u.tanh(), 1.0))

    y, u = np.random.default_rng(0).normal(size=500), np.linspace(-8, 8, 801)
    rest = y[:, None] - u - np.tanh(u)  # the noises of x and y together, of which each has half
    weights = np.exp(-(u**2) / 2 - rest**2 / 4)
    truth = (weights * (np.tanh(u) + rest / 2)).sum(axis=1) / weights.sum(axis=1)
    answer = cf.SCM(story).query("y(x=0)", given={"y": y}, seed=0)
    assert np.abs((answer.mean - truth) / answer.mcse).max() < 4.5
    assert answer.diagnostics["ess"] > answer.diagnostics["num_samples"] / 3
