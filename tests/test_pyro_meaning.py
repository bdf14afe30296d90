"""Statements whose meaning in Pyro is easy to mistake: masks, data beside `obs=`, `Predictive`, and hidden draws."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import ppl_cf as cf

SEEN = torch.tensor([True, False, True])


def assert_close(answer, expected):
    assert np.all(np.abs(answer.mean - np.asarray(expected)) <= 4 * np.asarray(answer.mcse) + 1e-6)


def normal(name, loc=0.0, **options):
    return pyro.sample(name, dist.Normal(loc, 1.0), **options)


@pytest.mark.parametrize("method", ["auto", "enumerate", "importance"])
def test_a_masked_observation_keeps_its_value_and_says_nothing_of_its_parents(method):
    def story():
        season = pyro.sample("season", dist.Bernoulli(0.25))
        with poutine.mask(mask=False):
            rain = pyro.sample("rain", dist.Bernoulli(0.1 + 0.8 * season), obs=torch.tensor(1.0))
        pyro.sample("wet", dist.Bernoulli(0.7 * rain))

    assert_close(cf.SCM(story).query("wet + 10 * season", method=method, seed=0), 3.2)
    assert_close(cf.SCM(story).query("season", given={"rain": 1}, method=method, seed=0), 0.25)


def test_masked_elements_that_a_later_site_reads_are_kept():
    def story():
        level = normal("level")
        with pyro.plate("rows", 3):
            dose = pyro.sample("dose", dist.Normal(level, 1.0).mask(SEEN), obs=torch.tensor([1.0, 50.0, 2.0]))
            pyro.deterministic("effect", 2 * dose)

    assert_close(cf.SCM(story).query("effect", seed=0), [2, 100, 4])
    assert_close(cf.SCM(story).query("level", seed=0), 1)


@pytest.mark.parametrize("by_obs_mask", [False, True])
def test_masked_elements_that_nothing_reads_are_missing(by_obs_mask):
    def story():
        data = torch.tensor([2.0, -1.0, 4.0])
        with pyro.plate("rows", 3):
            law = dist.Exponential(1 / (1 + pyro.sample("x", dist.Bernoulli(0.5), obs=torch.zeros(3))))
            pyro.sample("y", law, obs=data, obs_mask=SEEN) if by_obs_mask else pyro.sample(
                "y", law.mask(SEEN), obs=data
            )

    assert_close(cf.SCM(story).query("y(x=1)", seed=0), [4, 2, 8])


def test_a_masked_prior_is_refused_only_where_evidence_bears_on_it():
    def story():
        with pyro.plate("rows", 3):
            normal("y", pyro.sample("x", dist.Normal(0.0, 1.0).mask(SEEN)))

    scm = cf.SCM(story)
    with pytest.raises(cf.ModelError, match="'x', whose prior a mask has dropped"):
        scm.query("x", given={"y": [1, 2, 3]})
    with pytest.raises(cf.ModelError, match="mask"):
        scm.query("x", given="y > 0")
    assert_close(scm.query("y(x=0)", given={"x": [1, 1, 1], "y": [1, 2, 3]}), [0, 1, 2])
    assert_close(scm.query("y(x=2)", seed=0), [2, 2, 2])


def test_padding_may_be_masked():
    def story():
        with pyro.plate("rows", 3), poutine.mask(mask=SEEN):
            normal("y", normal("state"), obs=torch.tensor([2.0, 0.0, 4.0]))

    assert_close(cf.SCM(story).query("state", seed=0), [1, 0, 2])


TABLE = torch.tensor([[1.0, 5.0], [2.0, 7.0], [4.0, 6.0]])
FRAME = pd.DataFrame(TABLE.numpy(), columns=["x", "w"])
ROUTES = {
    "view": (lambda: TABLE[:, 0], lambda: TABLE.T[0]),
    "whole table": (lambda: TABLE[:, 0], lambda: TABLE @ torch.ones(2)),
    "cast": (lambda: TABLE[:, 0].double().log(), lambda: TABLE[:, 0]),
    "centred": (lambda: TABLE[:, 0], lambda: TABLE[:, 0] - TABLE[:, 0].mean()),
    "list": (lambda: TABLE[:, 0], lambda: torch.tensor(TABLE[:, 0].tolist())),
    "frame": (lambda: torch.tensor(FRAME["x"].values), lambda: torch.tensor(FRAME["x"].values)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_data_that_go_round_their_site(route):
    observed, read = ROUTES[route]

    def story():
        mean = read()
        with pyro.plate("rows", 3):
            normal("x", normal("cause"), obs=observed())
            normal("y", mean + normal("other"))

    scm = cf.SCM(story)
    for target in ("y(x=0)", "y(cause=0)"):
        with pytest.raises(cf.ModelError, match="may read the data that 'x' is given"):
            scm.query(target)
    with pytest.raises(cf.ModelError, match="may read the data"):
        scm.sample(3, do={"x": 0})
    assert_close(scm.query("y(other=0)", seed=0), read())


def test_another_column_of_the_table_is_not_the_observed_one():
    def story(table):
        table = table.double()
        with pyro.plate("rows", len(table)):
            x = normal("x", obs=table[:, 0])
            normal("y", 2 * x + table[:, 1], obs=3 * table[:, 1])

    assert_close(cf.SCM(story, model_args=(TABLE,)).query("y(x=x + 1) - y"), [2, 2, 2])


@pytest.mark.parametrize("in_one_site", [False, True])
def test_a_series_that_reads_its_own_past_from_the_data(in_one_site):
    def story(series):
        push = normal("push", obs=torch.tensor(0.0))
        if in_one_site:
            normal("y2", push + series[:-1], obs=series[1:])
        for step in () if in_one_site else (1, 2):
            normal(f"y{step}", push + series[step - 1], obs=series[step])

    with pytest.raises(cf.ModelError, match="may read the data"):
        cf.SCM(story, model_args=(TABLE[:, 0],)).query("y2(push=1)")


def mediated(x, m=None, y=None):
    slope = normal("slope")
    with pyro.plate("rows", len(x)):
        normal("y", normal("m", slope * normal("x", obs=x), obs=m), obs=y)


@pytest.mark.parametrize("names", [("m",), ("y",)])
def test_training_data_among_the_draws_are_refused(names):
    draws = {"slope": torch.tensor([1.0, 3.0])} | {name: TABLE[:, 1].expand(2, 3) for name in names}
    with pytest.raises(cf.ModelError, match="same in every draw"):
        cf.SCM(mediated, model_args=(torch.ones(3),), posterior_samples=draws)


def test_simulated_outcomes_among_the_draws_are_left_out():
    draws = {"slope": torch.tensor([1.0, 3.0]), "y": TABLE.T}
    assert_close(
        cf.SCM(mediated, model_args=(torch.ones(3),), posterior_samples=draws).query("y(x=2)", seed=0), [4] * 3
    )


LAYERS = {
    "recurrent": lambda: torch.nn.GRU(2, 2, num_layers=2, dropout=0.01),
    "attention": lambda: torch.nn.TransformerEncoderLayer(2, 1, 4, dropout=0.01),
    "activation": torch.nn.RReLU,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_that_draws_is_refused_until_it_is_in_evaluation_mode(kind):
    layer = LAYERS[kind]()

    def story():
        pyro.deterministic("y", layer(TABLE * (pyro.sample("x", dist.Bernoulli(0.5)) - 2))[0].flatten()[0])

    with pytest.raises(cf.ModelError, match="random numbers"):
        cf.SCM(story)
    layer.eval()
    assert cf.SCM(story).query("y(x=1)").mean == pytest.approx(layer(-TABLE)[0].flatten()[0].item(), abs=1e-5)


@pytest.mark.parametrize(
    "data", [1.5, 3, [1.0, 2.0], np.ones(2), np.array([1.0, 2.0]), pd.Series([1.0, 2.0])], ids=type
)
@pytest.mark.parametrize("as_argument", [False, True])
def test_data_that_go_round_their_site_outside_torch(data, as_argument):
    def story(dose=data, baseline=0.5, goes_round=True):
        returned = normal("x", torch.zeros(np.shape(dose)), obs=torch.tensor(np.array(dose)))
        normal("y", baseline + (torch.tensor(np.multiply(2, dose).tolist()) if goes_round else returned))

    with pytest.raises(cf.ModelError, match="may read the data"):
        cf.SCM(story, model_args=(data,) * as_argument).query("y(x=0)")
    assert_close(cf.SCM(story, model_kwargs={"goes_round": False}).query("y(x=0)", seed=0), 0.5)


def test_data_that_an_object_holds_go_round_their_site():
    class Trial:
        def __init__(self):
            self.frame = FRAME

        def story(self):
            normal("x", torch.zeros(3), obs=torch.tensor(self.frame["x"].tolist()))
            normal("y", torch.tensor(self.frame.sum(axis=1).tolist()))

    with pytest.raises(cf.ModelError, match="may read the data"):
        cf.SCM(Trial().story).query("y(x=0)")


@pytest.mark.parametrize("holder", [SimpleNamespace, namedtuple("Row", "dose")])
def test_data_in_a_list_of_records_go_round_their_site(holder):
    def story(rows):
        normal("x", obs=torch.tensor(rows[0].dose))
        normal("y", 2 * rows[0].dose)

    with pytest.raises(cf.ModelError, match="may read the data"):
        cf.SCM(story, model_args=([holder(dose=1.5)],)).query("y(x=0)")


def test_a_site_that_only_records_a_value_cannot_be_set():
    def story():
        mean = 2 * normal("x")
        pyro.deterministic("mean", mean)
        normal("y", mean)

    with pytest.raises(cf.ModelError, match="'y' may read the data that 'mean' is given"):
        cf.SCM(story).query("y(mean=1)")
    assert_close(cf.SCM(story).query("y(x=1)", seed=0), 2)


def test_a_masked_prior_counts_though_it_seldom_varies():
    def story():
        normal("y", pyro.sample("x", dist.Bernoulli(1e-6).mask(False)), obs=torch.tensor(1.0))

    with pytest.raises(cf.ModelError, match="mask"):
        cf.SCM(story).query("x")


def test_draws_that_follow_from_other_units_covariates_are_refused():
    with pytest.raises(cf.ModelError, match="other units"):
        cf.SCM(mediated, model_args=(torch.ones(3),), posterior_samples={"slope": torch.ones(2), "m": TABLE.T})
