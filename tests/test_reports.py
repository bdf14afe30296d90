"""Sampling, explanations and comparisons."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework
from ppl_cf.models.mediation import mediation


def test_sample_matches_the_exact_answer():
    rows = cf.SCM(mediation).sample(20_000, do={"X": 1}, seed=0)
    assert list(rows) == ["X", "M", "Y"]
    assert (rows["X"] == 1).all()
    assert abs(rows["Y"].mean() - 0.7) < 4 * rows["Y"].sem()
    assert rows.equals(cf.SCM(mediation).sample(20_000, do={"X": 1}, seed=0))


def test_sample_with_plates_branches_and_observations():
    def story():
        with pyro.plate("pair", 2):
            pyro.sample("seen", dist.Normal(0.0, 1.0), obs=torch.zeros(2))
        if pyro.sample("X", dist.Bernoulli(0.5)):
            pyro.sample("extra", dist.Normal(0.0, 1.0))

    rows = cf.SCM(story).sample(50, seed=0)
    assert list(rows) == ["seen[0]", "seen[1]", "X", "extra"]
    assert rows["seen[0]"].nunique() == 50
    assert (rows["extra"].isna() == (rows["X"] == 0)).all()


def test_explain_shows_the_numbers_of_the_hand_calculation():
    steps = cf.SCM(crow).explain("W(B=1)", given={"B": 0})
    joint = steps.units.groupby(["r_C", "r_B"])["posterior"].sum() * 0.448
    assert joint.to_dict() == pytest.approx({(0, 0): 0.028, (0, 1): 0.36, (1, 0): 0.042, (1, 2): 0.018})
    assert steps.units["posterior"] @ steps.units["W(B=1)"] == pytest.approx(0.79435268)
    assert steps.abduction.iloc[0].tolist() == ["r_C", 0, pytest.approx(0.4), pytest.approx(0.86607143)]
    for text in (repr(steps), steps._repr_html_()):
        assert all(part in text for part in ("Abduction", "Action", "Prediction", "0.448", "0.79435"))


def test_explain_continuous_and_hidden_noise():
    steps = cf.SCM(homework).explain("Y(H=2)", given={"X": 0.5, "H": 1, "Y": 1.5}, seed=0)
    assert steps.abduction.set_index("noise").loc["Uy", "posterior"].iloc[0] == pytest.approx(0.75)
    assert "1.9" in repr(steps)
    assert "mean of Y(X=1) - Y(X=0) is 0.46" in repr(cf.SCM(mediation).explain(cf.queries.ate("X", "Y")))


def test_compare_with_an_exact_answer():
    table = cf.SCM(crow).compare("W(B=1)", given={"B": 0}, num_samples=[400], seed=0).table.set_index("method")
    assert list(table.index) == ["twin", "enumerate", "importance", "svi", "mcmc"]
    assert table["error"].to_numpy() == pytest.approx(table["estimate"] - 0.79435268, abs=1e-8)
    assert table["total_variation"].to_numpy() == pytest.approx(table["error"].abs())
    assert (table["in_standard_errors"].abs() < 4).all()


def test_compare_lists_a_method_that_fails():
    methods = ["enumerate", "importance", "mcmc"]
    table = cf.SCM(homework).compare("Y(H=2)", given={"Y": 9}, methods=methods, num_samples=1000, seed=0).table
    assert "no exact answer" in table["problem"][0]
    assert "effective sample size" in table["problem"][1]
    assert (table["problem"][2], table["disagreement"][2]) == ("", 0)
    assert np.isnan(table["estimate"][0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": "monotonic"}, "Did you mean 'monotone'"),
        ({"noise": {"y": "monotone"}}, "Did you mean 'Y'"),
        ({"states": {"y": ["a", "b"]}}, "Did you mean 'Y'"),
        ({"states": {"Y": ["a", "b", "c"]}}, "each value"),
        ({"model_args": torch.ones(2)}, "tuple"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(cf.ModelError, match=message):
        cf.SCM(mediation, **settings)


@pytest.mark.parametrize(
    "law",
    [
        dist.Exponential(2.0),
        dist.Weibull(1.0, 2.0),
        dist.Laplace(1.0, 1.0),
        dist.StudentT(6.0),
        dist.Beta(2.0, 5.0),
        dist.Geometric(0.3),
        dist.Poisson(0.4),
        dist.Poisson(900.0),
        dist.NegativeBinomial(2.0, 0.8),
        dist.Binomial(3, 0.2),
        dist.OneHotCategorical(torch.tensor([0.2, 0.8])),
        dist.Dirichlet(torch.tensor([1.0, 3.0])),
        dist.MultivariateNormal(torch.ones(2), torch.tensor([[2.0, 1.0], [1.0, 1.0]])),
    ],
    ids=lambda law: type(law).__name__,
)
def test_sample_has_each_distributions_moments(law):
    table = cf.SCM(lambda: pyro.sample("X", law)).sample(20_000, seed=0)
    squares = (table - law.mean.numpy()) ** 2
    assert (abs(table.mean() - law.mean.numpy()) < 4 * table.sem()).all()
    assert (abs(squares.mean() - law.variance.numpy()) < 4 * squares.sem()).all()
