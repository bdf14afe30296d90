"""Exact evidence on mechanisms with corners, jumps and several solutions; and comparisons near rounding."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf

# Each is y as a function of a coin k and normal noises a and b, with the value at which y is seen.
MECHANISMS = {
    "switch": (lambda k, a, b: torch.where(k > 0, a, 3 * b), 1.0),
    "switch by arithmetic": (lambda k, a, b: k * a + (1 - k) * 3 * b, 1.0),
    "soft switch": (lambda k, a, b: torch.sigmoid(60 * b) * a + b, -0.7),
    "hairpin": (lambda k, a, b: a - 0.2 * torch.tanh(20 * (a - 0.4)), 0.45),
    "race": (lambda k, a, b: torch.minimum(a.exp(), (2 * b).exp() + k), 1.3),
    "absolute": (lambda k, a, b: (a + 0.5).abs(), 1.0),
    "square": (lambda k, a, b: (a + k) ** 2, 0.8),
    "product": (lambda k, a, b: (a + 1) * (b + 1), 0.4),
    "small cliff": (lambda k, a, b: a + torch.where(a < 0.5, 0.06, 0.0), 0.53),
    "clock": (lambda k, a, b: (a + k) % 3, 0.7),
    "wave": (lambda k, a, b: torch.sin(2 * a) + 0.3 * b.relu(), 0.5),
    "clipped": (lambda k, a, b: (a + b).clamp(-1, 1) + k * a, 0.6),
}


def story_with(mechanism):
    def story():
        k = pyro.sample("k", dist.Bernoulli(0.4))
        a, b = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        pyro.deterministic("y", mechanism(k, a, b))

    return story


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "auto") for name in MECHANISMS), ("switch", "mcmc"), ("absolute", "svi")]
)
def test_against_rejection_in_a_narrow_band(name, method):
    mechanism, seen = MECHANISMS[name]
    rng = np.random.default_rng(0)
    k, (a, b) = torch.tensor(rng.random(3_000_000) < 0.4).double(), torch.tensor(rng.normal(size=(2, 3_000_000)))
    expected = (k + a - 2 * b)[(mechanism(k, a, b) - seen).abs() < 0.01].numpy()
    scm = cf.SCM(story_with(mechanism))
    answer = scm.query("k + a - 2 * b", given={"y": seen}, method=method, num_samples=4000, seed=0)
    assert abs(answer.mean - expected.mean()) < 4 * np.hypot(answer.mcse, stats.sem(expected))


def test_both_sides_of_a_small_cliff_count():
    answer = cf.SCM(story_with(MECHANISMS["small cliff"][0])).query("a < 0.5", given={"y": 0.53}, seed=0)
    below, above = stats.norm.pdf([0.47, 0.53])
    assert answer.mean == pytest.approx(below / (below + above), abs=4 * answer.mcse)


def test_a_switch_in_plain_python():
    scm = cf.SCM(story_with(lambda k, a, b: a if k else 3 * b))
    answer = scm.query("k", given={"y": 1.0}, num_samples=300, method="importance", seed=0, progress_bar=False)
    weights = 0.4 * stats.norm.pdf(1), 0.6 * stats.norm(0, 3).pdf(1)
    assert answer.mean == pytest.approx(weights[0] / sum(weights), abs=4 * answer.mcse)


@pytest.mark.parametrize("in_a_plate", [False, True])
def test_selling_out_says_only_that_demand_was_higher(in_a_plate):
    def shop():
        demand, stock = pyro.sample("demand", dist.Normal(20.0, 5.0)), pyro.sample("stock", dist.Uniform(10.0, 30.0))
        pyro.deterministic("sales", torch.minimum(demand, stock), event_dim=0)

    days = pd.DataFrame({"stock": [20.0, 20.0, 24.0, 26.5], "sales": [20.0, 15.0, 24.0, 25.0]})
    scm = cf.SCM(pyro.plate("days", 4)(shop) if in_a_plate else shop)
    answer = scm.query("sales(stock=99)", given=days.to_dict("list") if in_a_plate else days, seed=0)
    expected = [stats.truncnorm(0, np.inf, 20, 5).mean(), 15, stats.truncnorm(0.8, np.inf, 20, 5).mean(), 25]
    assert np.all(np.abs(answer.mean - expected) <= 4 * answer.mcse + 1e-9)


def test_a_value_copied_from_other_evidence_outweighs_any_density():
    answer = cf.SCM(story_with(lambda k, a, b: k * a + (1 - k) * b)).query("k", given={"a": 0.7, "y": 0.7}, seed=0)
    assert answer.mean == 1


def test_a_switch_to_noise_that_other_evidence_needs_is_refused():
    def story():
        a, b, c = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "abc")
        pyro.deterministic("y", torch.maximum(a, b))
        pyro.deterministic("z", b + c)

    with pytest.raises(cf.ModelError, match="interval"):
        cf.SCM(story).query("a", given={"y": 1.0, "z": 0.0})


def test_comparisons_keep_small_differences_between_large_numbers():
    def story():
        pyro.sample("y", dist.Normal(1e6, 1.0))
        pyro.deterministic("balance", 250_000 - 0.01 * pyro.sample("fee", dist.Bernoulli(0.5)))

    scm = cf.SCM(story)
    above = scm.query("y > 1000000", seed=0)
    assert above.mean == pytest.approx(0.5, abs=4 * above.mcse)
    assert scm.query("balance(fee=1) < balance(fee=0)").mean == 1
    assert scm.query("fee", given={"balance": 249_999.99}).mean == 1
    assert scm.query("balance").probs.tolist() == [0.5, 0.5]


def test_float32_rounding_decides_no_comparison():
    steps = torch.tensor([0.1, 0.2], dtype=torch.float32)

    def with_table():
        pyro.deterministic("y", steps.double().sum() * pyro.sample("x", dist.Bernoulli(0.5)))

    def without():
        pyro.deterministic("y", 3 * pyro.sample("x", dist.Bernoulli(0.5)))

    assert cf.SCM(with_table).query("y == 0.3 and not y > 0.3").mean == 0.5
    assert cf.SCM(without).query("y == 0.3", do={"x": steps[0]}).mean == 1


def test_a_decreasing_transform_keeps_its_quantile():
    def story():
        scale = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample(
            "y", dist.TransformedDistribution(dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(0.0, scale))
        )

    assert cf.SCM(story).query("y(x=-2)", given={"x": 1, "y": -2}).mean == pytest.approx(-4)


def test_a_table_of_evidence_beside_a_censored_vector_that_the_model_observes():
    def story():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        with pyro.plate("three", 3):
            censored = (x + pyro.sample("u", dist.Normal(0.0, 1.0))).relu()
            pyro.sample("y", dist.Delta(censored), obs=torch.tensor([0.0, 1.0, 2.0]))

    answer = cf.SCM(story).query("u", given=pd.DataFrame({"x": [0.0, 1.0]}), num_samples=4000, seed=0)
    expected = np.array([[stats.truncnorm(-np.inf, -x).mean(), 1 - x, 2 - x] for x in (0, 1)])
    assert np.all(np.abs(answer.mean - expected) <= 4 * answer.mcse + 1e-9)
