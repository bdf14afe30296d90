"""Means that are decided by what draws of the prior all but never meet."""

import math
from contextlib import suppress

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import norm

import ppl_cf as cf


def normal(name, loc=0.0):
    return pyro.sample(name, dist.Normal(loc, 1.0))


def assert_close(answer, expected):
    assert np.all(np.abs(answer.mean - expected) <= 4.5 * answer.mcse)
    assert np.median(answer.mcse / expected) < 1


def resonance():
    tuning = normal("tuning")
    pitch = normal("pitch", normal("load"))
    pyro.deterministic("cost", 1e6 * ((pitch - tuning).abs() < 1e-6) + normal("wear"))


def test_a_narrow_band_in_another_world():
    answer = cf.SCM(resonance).query("cost(tuning=1)", given={"tuning": 30.0, "load": 0.0}, seed=0)
    assert_close(answer, 2 * norm.pdf(1))


def test_a_narrow_band_for_each_row_of_a_table():
    table = pd.DataFrame({"tuning": np.linspace(0, 2, 12), "load": 0.0})
    assert_close(cf.SCM(resonance).query("cost", given=table, seed=0), 2 * norm.pdf(table["tuning"]))


def test_a_narrow_band_in_each_part_of_a_plate():
    def model():
        with pyro.plate("parts", 3):
            pitch = normal("pitch")
            pyro.deterministic("cost", pitch + 1e6 * ((pitch - 1).abs() < 1e-6))

    assert_close(cf.SCM(model).query("sum(cost)", seed=0), 6 * norm.pdf(1))


def test_a_narrow_band_in_the_query():
    assert_close(cf.SCM(lambda: normal("x")).query("1e7 * (1 < x < 1.000001)", seed=0), 10 * norm.pdf(1))


def nested_branches(x, y):
    if x > 2:
        return y + 1e7 if x < 2.00001 else y
    return y


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (nested_branches, 100 * norm.pdf(2)),
        (lambda x, y: y + 1e6 / (1 + ((x - 1) / 1e-6) ** 2), math.pi * norm.pdf(1)),
        (lambda x, y: y + (1e6 if x.item() > 4 else 0), 1e6 * norm.sf(4)),
    ],
    ids=["nested branches", "smooth bump", "tail in plain floats"],
)
def test_a_small_region_with_a_large_cost(cost, expected):
    scm = cf.SCM(lambda: pyro.deterministic("cost", cost(normal("x"), normal("y"))))
    assert_close(scm.query("cost", seed=0), expected)


def test_a_tiny_disc_is_weighed_or_refused():
    def model():
        x, y = normal("x"), normal("y")
        pyro.deterministic("cost", y + 1e8 * ((x - 1) ** 2 + (y - 1) ** 2 < 1e-6))

    with suppress(cf.ConvergenceError):
        assert_close(cf.SCM(model).query("cost", seed=0), 100 * math.pi * norm.pdf(1) ** 2)


def test_chains_that_miss_a_narrow_band_are_refused():
    with pytest.raises(cf.ConvergenceError, match="no reliable answer"):
        cf.SCM(resonance).query("cost", given={"tuning": 1.0, "wear": 0.5}, method="mcmc", seed=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda: 1e7 * pyro.sample("fails", dist.Bernoulli(1e-6)),
        lambda: 1e6 * ((normal("pitch") - 1).abs() < 1e-6),
    ],
    ids=["failure", "band"],
)
def test_gradients_that_miss_a_rare_loss_are_refused(loss):
    def model():
        level = normal("level")
        pyro.sample("reading", dist.Normal(level, 0.1), obs=torch.tensor(0.0))
        pyro.deterministic("cost", level + loss())

    with pytest.raises(cf.ConvergenceError, match="rare values"):
        cf.SCM(model).query("cost", method="hmc", seed=0)


def test_failures_that_are_rare_only_together():
    def model():
        failures = [pyro.sample(f"fails_{at}", dist.Bernoulli(0.02)) for at in range(5)]
        normal("loss", 1e10 * math.prod(failures))

    assert_close(cf.SCM(model).query("loss", seed=0), 32)


@pytest.mark.parametrize(
    "excess",
    [torch.relu, lambda gap: gap if gap > 0 else torch.zeros(()), lambda gap: torch.tensor(max(gap.item(), 0.0))],
    ids=["torch", "if", "floats"],
)
def test_an_excess_over_a_high_deductible(excess):
    def model():
        deductible = pyro.deterministic("deductible", torch.tensor(5e5))
        pyro.deterministic("paid", excess(pyro.sample("loss", dist.LogNormal(7.0, 1.0)) - deductible))

    assert cf.SCM(model).query("paid(deductible=4e5)", given={"paid": 2e4}).mean == pytest.approx(1.2e5)


@pytest.mark.parametrize(("exp", "is_probed"), [(torch.exp, False), (lambda u: torch.tensor(math.exp(u)), True)])
def test_solving_by_probes_alone_is_an_assumption(exp, is_probed):
    answer = cf.SCM(lambda: pyro.deterministic("y", exp(normal("u")))).query("u", given={"y": 2.0})
    assert answer.mean == pytest.approx(math.log(2))
    assert any("can only be probed" in assumption for assumption in answer.assumptions) == is_probed


def test_multinomial_counts_with_an_empty_class():
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("votes", dist.Multinomial(50, shares), obs=torch.tensor([40.0, 10.0, 0.0]))

    assert_close(cf.SCM(model).query("shares", seed=0, time_limit=60), np.array([41, 11, 1]) / 53)


def test_a_lottery_is_answered_or_refused():
    def lottery():
        first, second = (pyro.sample(name, dist.Categorical(torch.ones(1000))) for name in ("first", "second"))
        prize = 1e7 * ((first == 417) & (second == 62))
        pyro.deterministic("wealth", pyro.sample("savings", dist.Normal(0.0, 1.0)) + prize)

    try:
        answer = cf.SCM(lottery).query("wealth", seed=0)
    except cf.ConvergenceError as error:
        assert "rare values" in str(error)
    else:
        assert answer.mean == pytest.approx(10, abs=4 * answer.mcse)
