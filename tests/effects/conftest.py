"""Fits take seconds, so each is made once and shared."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ppl_cf as cf


@pytest.fixture(scope="session")
def clinic():
    """A confounded, messy table with a planted effect, and both outcomes of every unit."""
    rng, rows = np.random.default_rng(0), 600
    age, severity = rng.uniform(20, 80, rows), rng.normal(size=rows)
    site = rng.choice(["north", "south", "west"], rows)
    took = rng.random(rows) < expit(severity)
    effect = 1 + 2 * (age > 50)
    untreated = 2 * severity + (site == "south") + rng.normal(0, 0.5, rows)
    frame = pd.DataFrame(
        {
            "patient_id": np.arange(rows),
            "age": age,
            "severity": severity,
            "site": site,
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(10, 1, rows)),
            "year": 2020,
            "drug": np.where(took, "yes", "no"),
            "relief": untreated + took * effect,
        }
    )
    model = cf.EffectModel(seed=0).fit(frame, treatment="drug", outcome="relief")
    return SimpleNamespace(frame=frame, model=model, effect=effect, took=took, other=untreated + ~took * effect)


@pytest.fixture(scope="session")
def trial():
    """Three randomised arms, whose names hold characters that HTML and matplotlib would interpret."""
    rng = np.random.default_rng(1)
    arm = rng.choice(["placebo", "high", "low"], 450)
    frame = pd.DataFrame({"<b>$x^$": rng.normal(size=450), "dose": arm})
    frame["cost $_$"] = frame.dose.map({"placebo": 1, "high": 8, "low": 3}) + rng.normal(size=450)
    return SimpleNamespace(frame=frame, model=cf.EffectModel(seed=0).fit(frame, treatment="dose", outcome="cost $_$"))


@pytest.fixture(scope="session")
def events():
    """A confounded binary outcome, given as arrays."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(1500, 3))
    t = rng.random(1500) < expit(x[:, 0])
    chances = expit(-1 + 1.5 * x[:, 0]), expit(0.2 + 1.5 * x[:, 0])
    y = rng.random(1500) < np.where(t, chances[1], chances[0])
    model = cf.EffectModel(seed=0).fit(x, treatment=t, outcome=y)
    return SimpleNamespace(x=x, t=t, y=y, chances=chances, model=model)
