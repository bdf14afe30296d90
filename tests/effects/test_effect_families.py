"""Amounts and counts against their closed forms, the Pyro model, and the fit as an SCM."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pytest
from scipy.special import expit
from scipy.stats import nbinom

import ppl_cf as cf
from ppl_cf.effects.fitting.variational import Learner


def fit(frame, **settings):
    return cf.EffectModel(seed=0, progress_bar=False, **settings).fit(frame, treatment="t", outcome="y")


def assert_covers(model, rows, truth):
    lower, upper = model.ate_interval(rows, prob=0.999)
    assert lower < truth < upper


@pytest.fixture(scope="module")
def shop():
    """Half of the customers buy, and an offer quadruples what members spend."""
    rng, rows = np.random.default_rng(0), 2000
    frame = pd.DataFrame({"x": rng.normal(size=rows), "member": rng.random(rows) < 0.3})
    frame["t"] = rng.random(rows) < expit(frame.x)
    usual, lift = 20 * np.exp(0.5 * frame.x), np.where(frame.member, 4, 1)
    spent = (rng.random(rows) < 0.5) * 2 * usual * rng.lognormal(-0.32, 0.8, rows)
    frame["y"] = spent * np.where(frame.t, lift, 1)
    return SimpleNamespace(frame=frame, model=fit(frame), usual=usual, other=spent * np.where(frame.t, 1, lift))


def test_effects_on_an_amount_are_on_its_mean(shop):
    frame, model, members = shop.frame, shop.model, shop.frame.member
    assert_covers(model, frame[members], 3 * shop.usual[members].mean())
    assert_covers(model, frame[~members], 0)
    assert np.median(np.abs(model.expected(treatment=False) / shop.usual - 1)) < 0.15
    assert np.allclose(model.expected(treatment=True) - model.expected(treatment=False), model.effect())
    assert model.expected_interval(treatment=False)[0].min() >= 0
    summary = model.summary()
    assert (summary.family, summary.link) == ("positive", "log")
    assert "fits the outcome" in repr(summary)


def test_an_amount_keeps_its_rank(shop):
    frame, other = shop.frame.head(300), shop.other[:300]
    result, bought = shop.model.counterfactual(frame, prob=0.99), frame.y > 0
    assert result.lower.min() >= 0
    assert np.median(np.abs(result["mean"] / other - 1)[bought]) < 0.25
    assert np.mean((result.lower <= other) & (other <= result.upper)) > 0.9


def test_a_count_keeps_its_rank_and_a_wrong_family_is_reported():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=1000), "t": rng.integers(2, size=1000)})
    rank, means = rng.random(1000), np.exp(1 + 0.6 * frame.x.to_numpy() + np.array([[0], [0.7]]))
    counts = nbinom.ppf(rank, 1.5, 1.5 / (1.5 + means))
    model = fit(frame := frame.assign(y=np.where(frame.t, counts[1], counts[0])))
    assert model.summary().family == "count"
    assert_covers(model, None, np.diff(means, axis=0).mean())
    result, other = model.counterfactual(frame.head(200)), np.where(frame.t, counts[0], counts[1])[:200]
    assert np.mean((result.lower <= other) & (other <= result.upper)) > 0.85
    assert np.abs(result["mean"] - other).mean() < 0.2 * other.mean()
    assert "misfits" in repr(fit(frame.assign(y=frame.y > 2), family="normal", method="svi").summary())


def test_many_large_outcomes_make_a_subgroup_and_a_few_do_not():
    rng, rows = np.random.default_rng(0), 1500
    frame = pd.DataFrame({"x": rng.normal(size=rows), "flag": rng.random(rows) < 0.3, "t": rng.random(rows) < 0.5})
    frame["y"] = frame.x + rng.normal(size=rows) + 60 * frame.flag * frame.t * (rng.random(rows) < 0.1)
    frame.loc[frame[~frame.t].x.nlargest(2).index, "y"] = 500
    model = fit(frame)
    assert model.ate(frame[frame.flag]) == pytest.approx(6, abs=4 * 18 / np.sqrt(225))
    assert model.ate(frame[frame.flag]) > 3 * np.abs(model.effect(frame[~frame.flag])).max()


def test_svi_alone_fits_a_model_that_observes_the_treatment_and_the_outcome(monkeypatch):
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=(500, 6)), rng.integers(2, size=500)
    effect, observed, story = 2 * np.sin(1.5 * x[:, :4].sum(1) / 2), set(), Learner.model

    def traced(*arguments):
        observed.update(pyro.poutine.trace(story).get_trace(*arguments).observation_nodes)

    monkeypatch.setattr(Learner, "model", traced)
    model = fit(pd.DataFrame(x).assign(t=t, y=x[:, 0] + t * effect + rng.normal(0, 0.3, 500)), method="svi")
    assert observed == {"treatment", "outcome"}
    assert np.std(model.effect() - effect) < 0.15 * effect.std()
    assert "no search" in repr(model.summary())


def test_bad_settings(shop):
    with pytest.raises(cf.QueryError, match="Did you mean 'count'"):
        fit(shop.frame, family="counts")
    with pytest.raises(cf.DataError, match="needs whole numbers"):
        fit(shop.frame, family="count")
    with pytest.raises(cf.QueryError, match="one arm"):
        shop.model.expected(treatment=shop.frame.t)


def test_the_scm_answers_rows_at_zero(shop):
    rows = shop.frame.query("y == 0 and not t").head(3)
    answer = shop.model.to_scm().query("y(t=1)", given=rows, num_samples=256, seed=0)
    assert np.allclose(answer.mean, shop.model.counterfactual(rows)["mean"], rtol=0.1, atol=4 * answer.mcse.max())


def test_the_scm_agrees_with_the_model(clinic, shop):
    rows, scm = clinic.frame.dropna().query("drug == 'no'").head(5), clinic.model.to_scm()
    answer = scm.query("relief(drug='yes')", given=rows.drop(columns=["patient_id", "year"]), seed=0)
    assert np.allclose(answer.mean, clinic.model.counterfactual(rows)["mean"], atol=0.02)
    average = scm.query("relief(drug='yes') - relief(drug='no')", num_samples=2000, seed=0)
    assert average.mean == pytest.approx(clinic.model.ate(), abs=0.05 + 4 * average.mcse)
    rows = shop.frame.query("y > 10 and not t").head(3)
    answer = shop.model.to_scm().query("y(t=1)", given=rows, seed=0)
    assert np.allclose(answer.mean, shop.model.counterfactual(rows)["mean"], rtol=0.05)
