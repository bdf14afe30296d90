"""Many measurements at once, against recursions and quadrature."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf


def test_a_long_linear_chain_with_half_of_it_observed():
    size, slope = 120, 0.9

    def chain():
        value = 0.0
        for at in range(size):
            value = pyro.sample(f"X{at}", dist.Normal(slope * value, 0.5))

    seen, lags = np.arange(1, size, 2), np.subtract.outer(np.arange(size), np.arange(size))
    root = 0.5 * np.tril(slope ** np.abs(lags))
    covariance, values = root @ root.T, 3 * np.sin(seen)
    means = covariance[:, seen] @ np.linalg.solve(covariance[np.ix_(seen, seen)], values)
    given = {f"X{at}": value for at, value in zip(seen, values, strict=True)}
    answer = cf.SCM(chain).query("X118(X114=1)", given=given, seed=0)
    assert answer.mean == pytest.approx(means[118] + slope**4 * (1 - means[114]), abs=4 * answer.mcse)
    exact = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(values)
    assert answer.diagnostics["log_evidence"] == pytest.approx(exact)


def test_a_hierarchy_of_forty_groups():
    scores = torch.from_numpy(np.random.default_rng(0).normal(1, 1.5, 40))

    def hierarchy():
        centre, spread = pyro.sample("centre", dist.Normal(0.0, 3.0)), pyro.sample("spread", dist.HalfNormal(2.0))
        with pyro.plate("groups", 40):
            pyro.sample("score", dist.Normal(pyro.sample("skill", dist.Normal(centre, spread)), 0.4), obs=scores)

    spreads = np.linspace(0.01, 4, 400)
    fits = [stats.multivariate_normal(cov=9 + (spread**2 + 0.16) * np.eye(40)).pdf(scores) for spread in spreads]
    answer = cf.SCM(hierarchy).query("spread", num_samples=4000, seed=0, progress_bar=False)
    expected = np.average(spreads, weights=fits * stats.norm(0, 2).pdf(spreads))
    assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse)


def test_measurements_of_a_long_discrete_story_are_exact():
    size = 50

    def switching():
        state = 0.0
        for at in range(size):
            state = pyro.deterministic(f"Z{at}", (state + pyro.sample(f"U{at}", dist.Bernoulli(0.1))) % 2)
            pyro.sample(f"Y{at}", dist.Normal(2 * state, 1.0))

    def forward(readings):
        """The chance that the last state is that of step 40, which is when setting one to 1 sets the other."""
        joint = np.array([[1.0, 0.0], [0.0, 0.0]])
        for at, reading in enumerate(readings):
            joint = joint @ [[0.9, 0.1], [0.1, 0.9]] * stats.norm([0, 2]).pdf(reading)
            joint = np.diag(joint.sum(axis=0)) if at == 40 else joint
        return joint.trace() / joint.sum()

    table = pd.DataFrame(np.random.default_rng(0).normal(1, 1.5, (2, size))).add_prefix("Y")
    scm = cf.SCM(switching)
    answer = scm.query("Z49(Z40=1)", given=table)
    assert answer.method == scm.plan("Z49(Z40=1)", given=table).method == "twin"
    np.testing.assert_allclose(answer.mean, [forward(row) for row in table.to_numpy()], atol=1e-9)


def test_a_slope_that_differs_in_one_row_of_a_long_table():
    def story():
        x, u = pyro.sample("X", dist.Normal(0.0, 1.0)), pyro.sample("U", dist.Normal(0.0, 1.0))
        pyro.deterministic("Y", x + torch.where(x > 6, 3.0, 1.0) * u)

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 2)), columns=["X", "Y"])
    table.loc[4321] = 7.0, 10.0
    expected = (table.Y - table.X) / np.where(table.X > 6, 3, 1)
    np.testing.assert_allclose(cf.SCM(story).query("Y(X=0)", given=table).mean, expected, atol=1e-9)


def test_evidence_on_a_masked_site_counts():
    def story():
        x = pyro.sample("X", dist.Normal(0.0, 1.0))
        pyro.sample("Y", dist.Normal(x, 1.0).mask(False))

    answer = cf.SCM(story).query("X", given={"Y": 2.0}, seed=0)
    assert answer.mean == pytest.approx(1.0, abs=4 * answer.mcse)


def test_evidence_on_a_multinomial():
    def story():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.sample("N", dist.Multinomial(5, torch.stack([0.2 + 0.5 * x, 0.8 - 0.5 * x])))

    odds = 0.7**4 * 0.3 / (0.2**4 * 0.8)
    assert cf.SCM(story).query("X", given={"N": [4, 1]}).mean == pytest.approx(odds / (1 + odds))


def test_part_of_a_joint_draw_is_refused_and_the_remedy_works():
    def story():
        pair = pyro.sample("pair", dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.5], [0.5, 1.0]])))
        pyro.deterministic("first", pair[..., 0])

    scm = cf.SCM(story)
    with pytest.raises(cf.ModelError, match="part of a joint draw"):
        scm.query("pair", given={"pair": [2.0, np.nan]})
    answer = scm.query("pair", given={"first": 2.0}, seed=0)
    assert answer.mean[1] == pytest.approx(1.0, abs=4 * answer.mcse[1])
