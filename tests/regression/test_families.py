"""Each family against its own definition: the density integrates to the ranks, and the ranks invert the quantiles."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.special import ndtr

from ppl_cf.errors import DataError
from ppl_cf.regression.families import Amount, Binary, Count, Family, Hurdle, Normal, Ordered, Unordered, Warp, Warped
from ppl_cf.regression.support import allowed_families

SHARE, POSITIVE = Warped(Warp((0.0, 100.0), 1e-10), 0.3, 0.8), Warped(Warp((0.0,), 1e-10), 24.0, 0.5)
BROKEN = Warped(Warp(knots=(-1.0, 0.0, 1.0), scores=(-3.0, -2.0, -1.1)))
CONTINUOUS = [Normal(3.0, 2.0), POSITIVE, BROKEN, SHARE, Amount(20.0), Amount(20.0, link="linear")]
MIXED = [Amount(20.0, 0.5), Hurdle(Hurdle(SHARE, -1.0), -2.0, at=100.0), Hurdle(Warped(), -1.0)]
DISCRETE = [Count(3.0), Count(3.0, "linear"), Binary(-1.0), Ordered((-1.0, 0.0, 2.0)), Unordered((-1.0, -2.0, -0.7))]
ALL = CONTINUOUS + MIXED + DISCRETE


def some_parameters(family, shape=()):
    count = len(family.predictors) + len(family.shapes)
    return list(torch.from_numpy(np.random.default_rng(1).normal(0, 0.3, (count, *shape))))


@pytest.mark.parametrize("family", CONTINUOUS + MIXED, ids=repr)
def test_the_density_is_the_slope_of_the_rank(family):
    parameters = some_parameters(family)
    value = family.value(parameters, torch.linspace(0.7, 1.0, 9).double()).requires_grad_()
    (slope,) = torch.autograd.grad(family.rank(parameters, value)[1].sum(), value)
    assert torch.allclose(slope, family.log_prob(parameters, value).exp())


@pytest.mark.parametrize("family", MIXED + DISCRETE, ids=repr)
def test_the_probability_of_zero_is_the_step_in_its_rank(family):
    parameters, zero = some_parameters(family), torch.tensor(0.0).double()
    below, up_to = family.rank(parameters, zero)
    assert float(up_to - below) == pytest.approx(float(family.log_prob(parameters, zero).exp()))


@pytest.mark.parametrize("family", ALL, ids=repr)
def test_noise_gives_its_value_back_and_averages_to_the_mean(family):
    parameters, noise = some_parameters(family), torch.linspace(-7, 7, 20_001).double()
    values = family.value(parameters, noise)
    weights = (-(noise**2) / 2).softmax(0)
    assert float(weights @ values) == pytest.approx(float(family.mean(parameters)), rel=2e-3)
    some = values[2000:-2000:100]
    assert torch.allclose(family.value(parameters, family.noise(parameters, some, torch.tensor(0.3))), some)


@pytest.mark.parametrize("family", [Normal(), POSITIVE, Hurdle(Warped(), 30.0), Amount(1.0, 0.0)], ids=repr)
def test_far_tails_keep_their_digits(family):
    parameters, value = some_parameters(family), torch.tensor([1e3, 1e9, 1e40], dtype=torch.float64)
    assert torch.allclose(family.value(parameters, family.noise(parameters, value, value)), value, rtol=1e-9)


@pytest.mark.parametrize("family", ALL, ids=repr)
def test_batches_gradients_and_single_precision(family):
    parameters = some_parameters(family, (50,))
    noise = torch.linspace(-2, 2, 50).double()
    values = family.value(parameters, noise)
    assert torch.allclose(torch.vmap(family.value)(parameters, noise), values)
    single = [parameter.float().requires_grad_() for parameter in parameters]
    log_prob = family.distribution(single).log_prob(values.float())
    assert torch.allclose(log_prob.double(), family.log_prob(parameters, values), atol=1e-3)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(log_prob.sum(), single))


@pytest.mark.parametrize("family", [POSITIVE, *DISCRETE], ids=repr)
def test_the_score_is_the_gradient_and_its_square_the_information(family):
    parameters = [each.expand(4000) for each in some_parameters(family)]
    values = family.quantile(parameters, (torch.arange(4000).double() + 0.5) / 4000)
    score = family.score(parameters, values)
    assert torch.allclose(score, Family.score(family, parameters, values))
    assert float(score[0].square().mean()) == pytest.approx(float(family.information(parameters)[0, 0, 0]), rel=0.05)


def test_zeros_give_the_textbook_distributions():
    zeros, value = list(torch.zeros(5).double()), torch.tensor([1.0, 4.0]).double()
    assert np.allclose(Normal(3.0, 2.0).log_prob(zeros, value), stats.norm(3, 2).logpdf(value))
    assert np.allclose(Amount(2.0).log_prob(zeros, value), stats.lognorm(1, scale=2 / np.e**0.5).logpdf(value), 1e-3)
    assert np.allclose(Count(3.0).log_prob(zeros[:2], value), stats.nbinom(1, 1 / 4).logpmf(value), 1e-3)
    assert np.allclose(Normal().rank(zeros, value)[0], ndtr(value))
    below = Ordered((-1.0, 0.0, 2.0)).probabilities(zeros[:3]).cumsum(0)[:3]
    assert np.allclose(below, stats.logistic.cdf([-1, 0, 2]))


def test_the_values_decide_which_families_are_allowed():
    assert list(allowed_families(np.array([0.0, 2.0, 5.0]))) == ["count", "positive", "normal"]
    with pytest.raises(DataError, match="no negative number"):
        allowed_families(np.array([-1.0, 2.0]), "positive")
