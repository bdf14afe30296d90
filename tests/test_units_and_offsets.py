"""Shifting or scaling a model shifts or scales its answers."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf

FRAMES = [(0.0, 1e-19), (0.0, 1e12), (1.7e9, 1.0), (-1e12, 30.0), (3e-13, 1e-19)]
in_every_frame = pytest.mark.parametrize(("offset", "unit"), FRAMES)


def normal(name, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale))


def assert_in_units(answer, expected, offset, unit):
    rounding = 1e-9 + 16 * np.spacing(abs(offset)) / unit
    assert (answer.mean - offset) / unit == pytest.approx(expected, abs=4 * answer.mcse / unit + rounding)
    assert answer.mcse / unit < 0.05


@in_every_frame
@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_a_noisy_reading(offset, unit, method):
    scm = cf.SCM(lambda: normal("y", normal("x", offset, unit), unit))
    answer = scm.query("x", given={"y": offset + 3 * unit}, method=method, num_samples=4000, seed=0)
    assert_in_units(answer, 1.5, offset, unit)


@in_every_frame
def test_noise_is_carried_into_another_world(offset, unit):
    scm = cf.SCM(lambda: normal("y", offset + 2 * unit * normal("x"), unit))
    assert_in_units(scm.query("y(x=1)", given={"x": 0.0, "y": offset + unit / 2}), 2.5, offset, unit)


@in_every_frame
@pytest.mark.parametrize(
    ("mechanism", "expected"),
    [
        (torch.add, 0.5),
        (torch.maximum, (1 - stats.norm.pdf(1) / stats.norm.cdf(1)) / 2),
        (lambda a, b: a.sinh() + 0 * b, math.asinh(1)),
    ],
)
def test_exact_evidence(offset, unit, mechanism, expected):
    def story():
        pyro.deterministic("y", offset + unit * mechanism(normal("a"), normal("b")))

    answer = cf.SCM(story).query("a", given={"y": offset + unit}, num_samples=2000, seed=0)
    assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse + 1e-6 + 16 * np.spacing(abs(offset)) / unit)


@in_every_frame
def test_events(offset, unit):
    scm = cf.SCM(lambda: normal("x", offset, unit))
    above = scm.query(f"x > {offset!r}", seed=0)
    assert above.mean == pytest.approx(0.5, abs=4 * above.mcse)
    tail = scm.query("x", given=f"x > {offset + 5 * unit!r}", num_samples=2000, seed=0)
    assert_in_units(tail, stats.truncnorm.mean(5, np.inf), offset, unit)


@in_every_frame
@pytest.mark.parametrize("method", ["twin", "enumerate", "importance"])
def test_discrete_values_stay_apart(offset, unit, method):
    scm = cf.SCM(lambda: pyro.deterministic("y", offset + unit * pyro.sample("x", dist.Bernoulli(0.5))))
    assert scm.query("x", given={"y": offset + unit}, method=method, seed=0).mean == 1
    assert scm.query("x", given={"y": offset}, method=method, seed=0).mean == 0
    assert len(scm.query("y", method=method, seed=0).probs) == 2


@pytest.mark.parametrize("method", ["twin", "enumerate", "importance"])
def test_an_exact_match_beats_a_near_one_in_each_row(method):
    def story():
        prices = torch.tensor([70_000.0, 70_000.001, 1 / 3], dtype=torch.float64)
        pyro.deterministic("price", prices[pyro.sample("kind", dist.Categorical(torch.ones(3)))])

    rows = pd.DataFrame({"price": [70_000.001, 0.3333333, 70_000.0]})
    assert cf.SCM(story).query("kind", given=rows, method=method, seed=0).mean.tolist() == [1, 2, 0]


@pytest.mark.parametrize("unit", [1e-19, 1.0, 1e12])
def test_what_should_cancel_is_zero(unit):
    def story():
        pyro.deterministic("rest", unit * (0.1 + 0.2 - 0.3 * pyro.sample("x", dist.Bernoulli(0.25))))

    assert cf.SCM(story).query("rest == 0").mean == pytest.approx(0.25)
    assert cf.SCM(story).query("x", given={"rest": 0}).mean == 1
