"""Distributions whose declared support, density or class does not tell the whole truth."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from catalogue import OTHERS, Rayleigh, mixture, pair
from scipy import special, stats

import ppl_cf as cf


def coin(name="x", chance=0.5):
    return pyro.sample(name, dist.Bernoulli(chance))


def assert_close(answer, expected):
    assert np.all(np.abs(answer.mean - expected) <= 4 * answer.mcse + 1e-9)


def test_a_transformed_distribution_keeps_its_bases_support():
    def story():
        stretch = dist.transforms.AffineTransform(0.0, 1 + coin())
        pyro.sample("y", dist.TransformedDistribution(dist.Beta(1.0, 1.0), stretch))

    assert cf.SCM(story).query("x", given={"y": 1.5}).mean == 1


def test_counts_must_add_up():
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(lambda: pyro.sample("y", dist.Multinomial(10, torch.ones(2) + coin()))).query("x", given={"y": [1, 2]})


@pytest.mark.parametrize("observed_by_the_model", [False, True])
@pytest.mark.parametrize(("seen", "expected"), [(0.0, 0), (0.4, 1)])
def test_a_point_mass_outweighs_a_density(seen, expected, observed_by_the_model):
    def hurdle():
        law = dist.Exponential(1.0) if coin() else dist.Delta(torch.tensor(0.0))
        pyro.sample("y", law, obs=torch.tensor(seen) if observed_by_the_model else None)

    assert cf.SCM(hurdle).query("x", given=None if observed_by_the_model else {"y": seen}).mean == expected


def test_a_zero_of_a_zero_inflated_measurement():
    def story():
        x = coin()
        pyro.sample("y", dist.ZeroInflatedDistribution(dist.Exponential(1 + 4 * x), gate=0.3 + 0.3 * x))

    assert cf.SCM(story).query("x", given={"y": 0}).mean == pytest.approx(2 / 3)


def test_a_subclass_is_not_taken_for_its_parent():
    class Positive(dist.Normal):
        def rsample(self, sample_shape=()):
            return super().rsample(sample_shape).abs()

        sample = rsample

    scm = cf.SCM(lambda: pyro.sample("y", Positive(0.0, 1.0)))
    assert_close(scm.query("y", seed=0), np.sqrt(2 / np.pi))


@pytest.mark.parametrize("name", ["Multinomial", "absolute value", "squared normal"])
def test_noise_with_no_quantile_is_not_carried(name):
    with pytest.raises(cf.ModelError, match="no quantile function"):
        cf.SCM(lambda: pyro.sample("y", OTHERS[name](coin()))).query("y(x=1) < y(x=0)")


def test_a_model_that_is_already_intervened_on_is_refused():
    with pytest.raises(cf.ModelError, match="put the action in the query"):
        cf.SCM(pyro.do(lambda: coin("y", 0.2 + 0.5 * coin()), {"x": 1.0}))


def test_an_action_that_breaks_a_probability_names_the_site():
    with pytest.raises(cf.ModelError, match="'y'"):
        cf.SCM(lambda: coin("y", 0.2 + 0.3 * coin())).query("y(x=4)")


def test_a_rare_value_that_decides_the_mean_is_drawn():
    def story():
        pyro.deterministic("loss", 1e6 * coin("flood", 2e-5) + pyro.sample("usual", dist.Normal(100.0, 1.0)))

    answer = cf.SCM(story).query("loss", seed=0)
    assert_close(answer, 120)
    assert answer.mcse < 5


def test_sampling_does_not_widen_the_spread_over_posterior_draws():
    def story():
        slope, level = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("slope", "level"))
        pyro.sample("y", dist.Bernoulli(logits=level - 2 + slope * coin()))

    slopes, levels = np.random.default_rng(0).normal(0.3, 0.05, (400, 1)), stats.norm.ppf((np.arange(999) + 0.5) / 999)
    effects = (special.expit(levels - 2 + slopes) - special.expit(levels - 2)).mean(axis=1)
    scm = cf.SCM(story, noise="monotone", posterior_samples={"slope": slopes[:, 0]})
    answer = scm.query("y(x=1) - y(x=0)", num_samples=600, seed=0)
    # Half of the raw variance is sampling error, and the rest is estimated to about a tenth from 400 draws.
    assert answer.std == pytest.approx(effects.std(), rel=0.2)


@pytest.mark.parametrize(
    ("law", "seen"),
    [(lambda x: dist.Gamma(2.0, 1 + x), 2000.0), (lambda x: mixture(dist.Normal(pair(x, 40.0), 1.0)), 15.0)],
    ids=["past float64", "between two modes"],
)
def test_evidence_that_no_noise_gives_back_is_refused(law, seen):
    scm = cf.SCM(lambda: pyro.sample("y", law(coin())))
    with pytest.raises(cf.ModelError, match="no noise gives it back"):
        scm.query("y(x=1)", given={"x": 0, "y": seen})
    assert 0 <= scm.query("x", given={"y": seen}).mean <= 1


def test_a_value_on_the_edge_of_the_support():
    scm = cf.SCM(lambda: pyro.sample("y", dist.Exponential(1 + coin())))
    assert scm.query("y(x=1)", given={"x": 0, "y": 0}).mean == pytest.approx(0)


def test_an_amount_beside_a_point_mass_fixes_its_noise():
    def story():
        x = coin()
        pyro.sample("y", dist.ZeroInflatedDistribution(dist.Exponential(1.0), gate=0.5 - 0.25 * x))

    answer = cf.SCM(story).query("y(x=1)", given={"x": 0, "y": 2.0})
    assert (answer.mean, answer.mcse) == (pytest.approx(2 + np.log(1.5)), 0)
    # The zeros hold the lowest half of the noise, and under treatment a quarter turns into the lowest third of amounts.
    assert_close(cf.SCM(story).query("y(x=1)", given={"x": 0, "y": 0}, seed=0), 0.5 + np.log(2 / 3))


def test_a_class_may_bring_its_own_maps():
    class Cubed(Rayleigh):
        def from_noise(self, noise):
            return self.scale * noise.exp() ** 3

        def to_noise(self, value, spare):
            return (value / self.scale).log() / 3

        def log_prob(self, value):
            return dist.LogNormal(self.scale.log(), 3.0).log_prob(value)

    scm = cf.SCM(lambda: pyro.sample("y", Cubed(1 + coin())))
    assert scm.query("y(x=1)", given={"x": 0, "y": 1e30}).mean == pytest.approx(2e30)


def test_a_density_that_its_draws_refute_is_not_carried():
    class Mistaken(Rayleigh):
        def sample(self, sample_shape=()):
            return 1.5 * super().sample(sample_shape)

    scm = cf.SCM(lambda: pyro.sample("y", Mistaken(1 + coin())))
    assert_close(scm.query("y(x=1)", seed=0), 3 * np.sqrt(np.pi / 2))
    with pytest.raises(cf.ModelError, match="no quantile function"):
        scm.query("y(x=1)", given={"x": 0, "y": 1.0})


def test_a_chance_of_zero_rules_a_count_out():
    def story():
        pyro.sample("cases", dist.Binomial(500 + coin("extra"), 0.01 * coin("exposed", 1e-20)))

    assert cf.SCM(story).query("exposed", given={"cases": 1}).mean == 1


def test_probabilities_in_one_branch_and_a_density_in_another_are_refused():
    with pytest.raises(cf.ModelError, match="probabilities in one branch"):
        cf.SCM(lambda: pyro.sample("y", dist.Poisson(2.0) if coin() else dist.Normal(0.0, 1.0)))


def test_a_spline_with_float32_weights():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        spline = dist.transforms.conditional_spline(1, context_dim=1)

    def story():
        dose = pyro.sample("dose", dist.Normal(0.0, 1.0))[None]
        pyro.sample("y", dist.TransformedDistribution(dist.Normal(torch.zeros(1), 1.0), [spline.condition(dose)]))

    expected = spline.condition(torch.ones(1))(spline.condition(torch.zeros(1)).inv(torch.tensor([0.5])))
    answer = cf.SCM(story).query("y(dose=1)", given={"dose": 0, "y": [0.5]})
    assert answer.mean == pytest.approx(expected.detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("family", [dist.Poisson, lambda size: dist.Gamma(size, 1.0)], ids=["count", "gamma"])
@pytest.mark.parametrize("deviations", [-10, 10])
def test_the_tails_of_a_huge_total(family, deviations):
    scm = cf.SCM(lambda: pyro.sample("y", family(1e10 + 3e10 * coin())), noise="monotone")
    answer = scm.query("y(x=1)", given={"x": 0, "y": 1e10 + 1e5 * deviations}, num_samples=500, seed=0)
    assert (answer.mean - 4e10) / 2e5 == pytest.approx(deviations, abs=3e-4)  # all but normal


def test_particles_that_hardly_count_do_not_fail_the_replay():
    def story():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.ZeroInflatedPoisson(x.exp(), gate=torch.tensor(0.3)))

    assert_close(cf.SCM(story, noise="monotone").query("y(x=x)", given={"y": 1}, seed=0), 1)
    assert cf.SCM(story, noise="monotone").query("y(x=1)", given={"y": 1}, seed=0).mean > 1
