"""Planted faults are ranked first."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import ppl_cf as cf


def service():
    load = pyro.sample("load", dist.Normal(0.0, 1.0))
    logger = pyro.sample("logger", dist.Normal(0.0, 1.0))
    disk = pyro.sample("disk", dist.Normal(0.0, 1.0))
    pyro.sample("unrelated", dist.Normal(0.0, 1.0))
    pyro.sample("latency", dist.Normal(3 * load + 0.01 * logger + 2 * disk, 1.0))


def ranking(**noise):
    """For one row or several, given the noise that is not 0."""
    table = pd.DataFrame(noise).reindex(columns=["load", "logger", "disk", "unrelated", "latency"], fill_value=0.0)
    table["latency"] += 3 * table["load"] + 0.01 * table["logger"] + 2 * table["disk"]
    return cf.SCM(service).attribute("latency", given=table, num_samples=32, seed=0).ranking


def test_an_unusual_site_that_mends_nothing_yields_to_one_that_does():
    order = ranking(logger=[40.0], unrelated=[50.0], disk=[5.0])
    assert (order[0], order[-1]) == ("disk", "unrelated")


def test_a_large_share_of_ordinary_noise_is_no_root_cause():
    assert ranking(load=[1.8], latency=[4.5])[0] == "latency"


def test_a_small_shift_shows_over_many_rows():
    load, disk = np.random.default_rng(0).normal(size=(2, 200))
    assert ranking(load=load, disk=disk + 0.6)[0] == "disk"


@pytest.mark.parametrize("usually_varies", [True, False])
def test_a_fitted_mechanism_is_not_blamed_outside_its_data(usually_varies):
    rng = np.random.default_rng(0)
    database = 20 + usually_varies * rng.normal(size=300)
    search = database + rng.normal(size=300)
    normal = pd.DataFrame({"database": database, "search": search, "page": search + rng.normal(size=300)})
    scm = cf.SCM.from_data("database -> search -> page", normal, seed=0)
    incidents = {"database": (40, 200, 200), "search": (20, 200, 200), "page": (20, 20, 200)}
    for root, values in incidents.items():
        assert scm.attribute("page", given=dict(zip(normal, values, strict=True)), seed=0).ranking[0] == root
