"""Each form of query works in bounds, or is refused."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from study.true_models import counts

import ppl_cf as cf

STUDY = cf.Study("X -> Y", counts("XY", [80, 20, 40, 60]), weights="n")


def trial():
    x = pyro.sample("X", dist.Bernoulli(0.5))
    pyro.sample("Y", dist.Bernoulli(0.2 + 0.4 * x))


@pytest.fixture(params=["study", "model"])
def source(request):
    return STUDY if request.param == "study" else cf.SCM(trial)


def test_lists_and_functions(source):
    found = source.bounds(["abs(Y(X=1) - Y(X=0))", "exp(Y(X=1))", "max(Y(X=1), Y(X=0))"])
    expected = [(0.4, 0.8), (0.4 + 0.6 * np.e,) * 2, (0.6, 0.8)]
    assert np.allclose([(bounds.lower, bounds.upper) for bounds in found], expected)


@pytest.mark.parametrize(
    ("target", "do"),
    [("log(Y(X=1))", None), ("mean(Y)", None), ("Y", {"X": [0, 1]}), ("Y", {"Y": cf.policy(lambda x: 1 - x, "X")})],
)
def test_refusals(source, target, do):
    with pytest.raises(cf.QueryError):
        source.bounds(target, do=do)


def test_a_stochastic_action():
    coin = {"X": dist.Bernoulli(0.25)}
    bounds = cf.SCM(trial).bounds("Y", do=coin, given={"X": 1, "Y": 1})
    assert (bounds.lower, bounds.upper) == pytest.approx((0.25, 0.25 + 0.75 / 3))
    with pytest.raises(cf.QueryError, match="distribution"):
        STUDY.bounds("Y", do=coin)
