"""Scoring a partitioned table on other processes."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from dask.distributed import Client, LocalCluster

import ppl_cf as cf


def test_models_can_be_sent_to_workers():
    def story():
        a = pyro.sample("A", dist.Bernoulli(pyro.param("rate", torch.tensor(0.9))))
        pyro.deterministic("Y", torch.maximum(a, pyro.sample("B", dist.Bernoulli(0.2))))

    pyro.param("rate", torch.tensor(0.3))
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Y": rng.integers(2, size=200), "x": rng.normal(size=200), "t": rng.integers(2, size=200)})
    table["outcome"] = table["x"] * table["t"] + rng.normal(size=200)
    scm, effects = (
        cf.SCM(story),
        cf.EffectModel(seed=0).fit(table[["x", "t", "outcome"]], treatment="t", outcome="outcome"),
    )

    def score(part, scm, effects):
        return pd.DataFrame({"answer": scm.query("Y(A=0)", given=part[["Y"]]).mean, "effect": effects.effect(part)})

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster):
        parts = dd.from_pandas(table, npartitions=4)
        scores = parts.map_partitions(score, scm, effects, meta={"answer": float, "effect": float}).compute()
    assert scores["answer"].to_numpy() == pytest.approx(table["Y"] * 0.2 / 0.44)
    assert scores["effect"].to_numpy() == pytest.approx(effects.effect(table), abs=1e-6)
