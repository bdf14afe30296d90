"""Weights, clusters and known propensities, against the textbook estimators."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

import ppl_cf as cf
from ppl_cf.effects.scores import Scores, mean_score
from ppl_cf.effects.tables.table import TrainingRows


def fit(frame, **design):
    return cf.EffectModel(seed=0, progress_bar=False).fit(frame, treatment="t", outcome="y", **design)


def test_a_cluster_trial_matches_the_t_test_on_its_clusters():
    rng, home = np.random.default_rng(0), np.repeat(np.arange(30), 20)
    frame = pd.DataFrame({"home": home, "size": rng.normal(size=30)[home], "t": home % 2})
    frame["y"] = frame.t + rng.normal(size=30)[home] + rng.normal(size=600)
    means, model = frame.groupby("home").y.mean(), fit(frame, cluster="home")
    lower, upper = ttest_ind(means[1::2], means[::2]).confidence_interval(0.9)
    assert model.ate_interval() == pytest.approx((lower, upper), abs=0.2 * (upper - lower))
    assert "30 clusters" in repr(model.summary())


def test_clusters_that_hold_both_arms_neither_confound_nor_blur():
    rng, site = np.random.default_rng(0), np.repeat(np.arange(20), 40)
    level = rng.normal(size=20)[site]
    frame = pd.DataFrame({"site": site, "t": rng.random(800) < 0.5 + 0.25 * np.tanh(level)})
    lower, upper = fit(frame.assign(y=frame.t + 3 * level + rng.normal(size=800)), cluster="site").ate_interval(
        prob=0.99
    )
    assert 0.6 < lower < 1 < upper < 1.4


def test_weights_undo_a_sampling_that_no_covariate_explains():
    rng = np.random.default_rng(0)
    oversampled, t = rng.random(800) < 0.5, rng.integers(2, size=800)
    frame = pd.DataFrame({"x": rng.normal(size=800), "w": np.where(oversampled, 1, 9), "t": t})
    frame["y"] = frame.x + 4 * t * oversampled + rng.normal(size=800)
    model = fit(frame, weights="w")
    lower, upper = model.ate_interval(prob=0.999)
    assert lower < 0.4 < upper < 1
    assert model.ate(frame) == pytest.approx(np.average(model.effect(), weights=frame.w)) == model.ate()


def test_a_known_propensity_removes_confounding_that_no_covariate_explains():
    rng = np.random.default_rng(0)
    risk = rng.random(800) < 0.5
    frame = pd.DataFrame({"x": rng.normal(size=800), "p": np.where(risk, 0.8, 0.2)})
    frame["t"] = rng.random(800) < frame.p
    model = fit(frame.assign(y=frame.t + 3 * risk + rng.normal(size=800)), propensity="p")
    lower, upper = model.ate_interval(frame[["x"]], prob=0.999)
    assert 0 < lower < 1 < upper < 2  # the difference in means is 2.8
    scores = Scores.of(model.posterior_, model.units_, np.zeros(800)).values
    robust = mean_score(scores[1] - scores[0], model.units_, prob=0.999)
    assert (robust.lower, robust.upper) == pytest.approx((lower, upper), abs=robust.sd)


def test_the_mean_of_copied_rows_is_no_surer_than_that_of_the_originals():
    values = np.random.default_rng(0).normal(size=25)
    units = TrainingRows(np.zeros((1, 75)), np.zeros(75), np.zeros(75), cluster=np.tile(np.arange(25), 3))
    assert mean_score(np.tile(values, 3), units, 0.9).sd == pytest.approx(values.std(ddof=1) / 5)
