"""Every class in the catalogue, against its own `sample` and `log_prob`: right, or refused where that is allowed."""

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from catalogue import CONTINUOUS, EVERY, OTHERS, WITH_PROBABILITIES, library_classes
from scipy import integrate, stats

import ppl_cf as cf
from ppl_cf.isolation import isolated
from ppl_cf.model.distributions.quantiles import quantiles

pytestmark = pytest.mark.filterwarnings("ignore:.*(singular|deprecated|Singular|precision).*")
FALSE_ALARMS = 1e-6
DRAWS = 20_000


def story(name):
    return lambda: pyro.sample("y", EVERY[name](pyro.sample("x", dist.Bernoulli(0.5))))


def own_draws(name, x, count=DRAWS):
    with isolated(seed=1):
        return EVERY[name](torch.tensor(x)).sample((count,)).double().numpy()


def own_density(name, x, values):
    with isolated():
        law = EVERY[name](torch.tensor(x))
        return np.nan_to_num(law.log_prob(torch.as_tensor(values, dtype=torch.float64)).exp().numpy())


def test_the_catalogue_lists_every_class():
    assert library_classes() <= EVERY.keys()


@pytest.mark.parametrize("name", CONTINUOUS | WITH_PROBABILITIES)
def test_a_root_is_drawn_as_the_class_draws(name):
    table = cf.SCM(lambda: pyro.sample("y", EVERY[name](torch.tensor(1.0)))).sample(4000, seed=0)
    assert stats.ks_2samp(table["y"].round(9), own_draws(name, 1.0).round(9), method="asymp").pvalue > FALSE_ALARMS


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_site_keeps_its_quantile(name):
    before, after = own_draws(name, 0.0), own_draws(name, 1.0)
    levels = np.array([0.02, 0.4, 0.9])
    given = {"x": 0, "y": np.quantile(before, levels)}
    answer = cf.SCM(story(name)).query("y(x=1)", given=pd.DataFrame(given))
    reached = (after[:, None] <= np.asarray(answer.mean)).mean(axis=0)
    assert np.all(np.abs(reached - levels) <= 5 * np.sqrt(2 * levels * (1 - levels) / DRAWS))


# Their log_prob is no reference out there: it is rough, periodic, underflows, or ignores a part's support.
_NO_REFERENCE = (
    "VonMises",
    "own class with two modes",
    "Stable",
    "StableWithLogProb",
    "mixed Paretos",
    "folded uniform",
    "TruncatedPolyaGamma",
)


@pytest.mark.parametrize("name", [name for name in CONTINUOUS if name not in _NO_REFERENCE])
def test_ten_standard_deviations_out(name):
    """The density holds as much between two far values as between their counterfactuals."""
    before, scm = own_draws(name, 0.0), cf.SCM(story(name))
    centre, spread = np.median(before), np.subtract(*np.quantile(before, [0.84, 0.16])) / 2
    for side in (-1, 1):
        seen = centre + side * spread * np.array([10.0, 10.5])
        with isolated():
            law = EVERY[name](torch.tensor(0.0))
            support = getattr(law, "propose", law).support
            inside = support.check(torch.tensor(seen)).all() and own_density(name, 0.0, seen).all()
        if inside:
            moved = np.asarray(scm.query("y(x=1)", given=pd.DataFrame({"x": 0, "y": seen})).mean)
            masses = [
                integrate.fixed_quad(lambda values, x=x: own_density(name, x, values), *ends, n=40)[0]
                for x, ends in ((0.0, seen), (1.0, moved))
            ]
            assert masses[1] == pytest.approx(masses[0], rel=1e-5, abs=0)


@pytest.mark.parametrize("name", WITH_PROBABILITIES)
@pytest.mark.parametrize("level", [0.1, 0.8])
def test_a_value_with_a_probability_narrows_its_noise(name, level):
    before, after = np.sort(own_draws(name, 0.0, 10 * DRAWS)), np.sort(own_draws(name, 1.0, 10 * DRAWS))
    seen = before[int(level * len(before))]
    scm, same = cf.SCM(story(name), noise="monotone"), before == seen
    answer = scm.query("y(x=1)", given={"x": 0, "y": seen}, num_samples=1000, seed=0)
    assert abs(answer.mean - after[same].mean()) <= 5 * answer.mcse + 0.03 * after.std()
    if same.sum() > 1:
        chances = same.mean(), np.isclose(after, seen).mean()
        assert scm.query("x", given={"y": seen}).mean == pytest.approx(chances[1] / sum(chances), abs=0.02)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_class_is_right_or_refused(name):
    try:
        with isolated(seed=1):
            draws = np.stack([EVERY[name](torch.tensor(1.0)).sample().double().numpy() for _ in range(200)])
    except NotImplementedError:
        with pytest.raises(cf.ModelError):
            cf.SCM(story(name))
        return
    scm = cf.SCM(story(name))
    table = scm.sample(200, do={"x": 1}, seed=0).drop(columns="x").to_numpy()
    for ours, theirs in zip(table.T, draws.reshape(len(draws), -1).T, strict=True):
        assert stats.ks_2samp(ours.round(6), theirs.round(6), method="asymp").pvalue > FALSE_ALARMS
    with suppress(cf.Error):
        assert np.allclose(scm.query("y(x=x)", given={"x": 1, "y": draws[0]}, num_samples=200, seed=0).mean, draws[0])


@pytest.mark.parametrize("name", [name for name in CONTINUOUS if name not in ("own subclass", "MaskedMixture")])
def test_values_have_gradients_in_a_batch(name):
    def value(x, noise):
        return quantiles(CONTINUOUS[name](x)).value(noise)

    with isolated(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        x, noise = (torch.tensor(values, requires_grad=True) for values in ([0.7, 0.4], [-1.5, 0.3]))
        batched, step = torch.vmap(value), 1e-5
        slopes = torch.autograd.grad(batched(x, noise).sum(), (x, noise), materialize_grads=True)
        with torch.no_grad():
            expected = [
                (batched(x + a, noise + b) - batched(x - a, noise - b)) / (2 * step) for a, b in step * np.eye(2)
            ]
    assert np.allclose(slopes, expected, rtol=1e-3, atol=1e-4)
