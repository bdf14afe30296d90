import pickle
import random

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy.special import expit

import ppl_cf as cf

Z = 4  # standard errors


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def fit(x, t, y, **settings):
    return cf.EffectModel(seed=0, **settings).fit(x, treatment=t, outcome=y)


def test_recovers_a_planted_effect_under_confounding(clinic):
    frame, model = clinic.frame, clinic.model
    naive = frame.relief[clinic.took].mean() - frame.relief[~clinic.took].mean()
    assert naive - clinic.effect.mean() > 1
    assert abs(model.ate() - clinic.effect.mean()) < Z * 0.5 * np.sqrt(5 / len(frame))
    assert rms(model.effect(frame) - clinic.effect) < 0.25
    lower, upper = model.effect_interval(frame, prob=0.99)
    assert np.mean((lower < clinic.effect) & (clinic.effect < upper)) > 0.9
    assert np.median(upper - lower) < 1


def test_means_and_intervals_agree_with_each_other(clinic):
    frame, model = clinic.frame, clinic.model
    assert np.allclose(model.effect(), model.effect(frame))
    assert np.allclose(np.mean(model.effect_interval(frame), axis=0), model.effect(frame))
    assert np.mean(model.ate_interval()) == pytest.approx(model.effect().mean())
    assert np.ptp(model.ate_interval(prob=0.95)) / np.ptp(model.ate_interval()) == pytest.approx(1.96 / 1.645, 1e-3)
    assert np.allclose(model.effect(treated="no"), -model.effect())


def test_summary(clinic):
    model, summary = clinic.model, clinic.model.summary()
    ate, att = summary.effects.loc["yes vs no"].itertuples()
    assert (ate.lower, ate.upper) == pytest.approx(model.ate_interval())
    assert att.mean == pytest.approx(model.ate(clinic.frame[clinic.took]))
    assert summary.converged
    assert summary.drivers.index[0] == "age"
    assert summary.drivers.iloc[0] == pytest.approx(clinic.effect.std(), rel=0.2)
    assert summary.overlap.rows.tolist() == [(~clinic.took).sum(), clinic.took.sum()]
    assert "'patient_id': it is an identifier" in repr(summary)


def test_counterfactual_keeps_each_units_noise(clinic):
    result = clinic.model.counterfactual(clinic.frame.set_axis(range(600, 0, -1)), prob=0.99)
    assert result.index[0] == 600
    assert rms(result["mean"] - clinic.other) < 0.3  # fresh noise would give at least 0.5
    assert np.mean((result.lower < clinic.other) & (clinic.other < result.upper)) > 0.9


def test_prediction_tables_may_differ_from_the_training_one(clinic):
    frame, model = clinic.frame.head(20), clinic.model
    changed = frame[frame.columns[::-1]].drop(columns=["patient_id", "relief"])
    changed = changed.assign(note="extra", site=frame.site.str.upper(), age=frame.age.astype(str))
    assert np.allclose(model.effect(changed), model.effect(frame))
    assert np.allclose(model.effect(frame.iloc[3]), model.effect(frame)[3])
    assert model.effect(frame.head(0)).shape == (0,)
    with pytest.raises(cf.DataError, match="lacks the covariate 'age'"):
        model.effect(frame.drop(columns="age"))


@pytest.mark.parametrize("change", [{"site": "east"}, {"age": np.nan}, {"age": 1e9}])
def test_unfamiliar_rows_get_bounded_effects_and_wide_intervals(clinic, change):
    frame, model = clinic.frame.head(20), clinic.model
    assert np.all(np.abs(model.effect(frame.assign(**change)) - 2) < 2)
    widths = [np.ptp(model.effect_interval(rows), axis=0) for rows in (frame, frame.assign(**change))]
    assert np.median(widths[1] / widths[0]) > 3


def test_seed_fixes_the_fit_whatever_the_units_and_order_and_nothing_else_changes(clinic):
    before = clinic.model.effect()
    frame = clinic.frame.sample(frac=1, random_state=0)
    frame = frame.assign(age=frame.age * 365 + 1e6, relief=frame.relief * 1e-6 + 5, drug=frame.drug == "yes")
    untouched = frame.copy()
    pyro.param("representation", torch.tensor(3.0))
    torch.set_num_threads(2)

    def surroundings():
        states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return states, torch.get_default_dtype(), torch.get_num_threads(), dict(pyro.get_param_store().items())

    try:
        state = surroundings()
        with torch.no_grad():
            again = fit(frame, "drug", "relief")
        assert surroundings() == state
    finally:
        torch.set_num_threads(1)
    pd.testing.assert_frame_equal(frame, untouched)
    assert np.allclose(again.effect(frame.sort_index()) * 1e6, before, atol=1e-6)
    assert np.array_equal(clinic.model.effect(), before)


def test_survives_pickling(clinic):
    assert np.array_equal(pickle.loads(pickle.dumps(clinic.model)).effect_interval(), clinic.model.effect_interval())


@pytest.mark.parametrize(("treated", "control"), [("high", "placebo"), ("low", "placebo"), ("high", "low")])
def test_contrasts_of_a_trial_match_the_difference_in_means(trial, treated, control):
    arms = trial.frame.groupby("dose")["cost $_$"]
    difference, error = arms.mean()[treated] - arms.mean()[control], np.hypot(*arms.sem()[[treated, control]])
    assert abs(trial.model.ate(treated=treated, control=control) - difference) < error / 2
    width = np.ptp(trial.model.ate_interval(treated=treated, control=control))
    assert width == pytest.approx(2 * 1.645 * error, rel=0.2)


def test_three_arms_need_a_named_contrast(trial):
    with pytest.raises(cf.QueryError, match="say which to compare"):
        trial.model.ate()
    with pytest.raises(cf.QueryError, match="Did you mean 'high'"):
        trial.model.ate(treated="hgh", control="low")
    summary = trial.model.summary()
    assert summary.effects.index.unique(0).tolist() == ["high vs placebo", "low vs placebo", "low vs high"]
    assert "<b>$x" not in summary._repr_html_()
    moved = trial.model.counterfactual(trial.frame, treated="high", control="low")
    assert (moved.treatment == np.where(trial.frame.dose == "high", "low", "high")).all()
    assert moved.groupby("treatment")["mean"].mean().tolist() == pytest.approx([8, 3], abs=Z / np.sqrt(150))


def test_binary_effects_are_probabilities(events):
    effect = events.chances[1] - events.chances[0]
    assert rms(events.model.effect(events.x) - effect) < 0.06
    lower, upper = events.model.ate_interval(prob=0.999)
    assert 0 < lower < effect.mean() < upper < 0.4


def test_binary_counterfactuals_match_the_monotone_closed_form(events):
    low, high = events.chances
    exact = np.where(events.t, events.y * low / high, np.where(events.y, 1, (high - low) / (1 - low)))
    result = events.model.counterfactual(events.x, treatment=events.t, outcome=events.y)
    assert rms(result["mean"] - exact) < 0.08
    assert result.to_numpy().min() >= 0 and result.to_numpy().max() <= 1


def test_intervals_widen_where_the_arms_do_not_overlap():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 500)
    t = (x > 0) & (rng.random(500) < 0.5)
    model = fit(x, t, x + t + rng.normal(0, 0.5, 500))
    lonely, shared = np.ptp(model.effect_interval([-2.5, 1.5]), axis=0)
    assert lonely > 3 * shared
    assert "Poor overlap" in repr(model.summary())


def test_finds_a_curved_direction_and_balance_turns_it_away_from_the_confounder():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8))
    index, t = x.sum(1) / np.sqrt(8), rng.random(500) < expit(1.5 * x[:, 0])
    effect = 3 * np.sin(1.5 * index)
    y = 2 * index + t * effect + rng.normal(0, 0.3, 500)
    plain, balanced = fit(x, t, y), fit(x, t, y, balance=30)
    assert rms(plain.effect() - effect) < 0.15 * effect.std()

    def gap(model):
        z = model.posterior_.ensemble.surfaces[0].representation.curves[0].project(model.units_.x)
        return abs(z[t].mean() - z[~t].mean())

    assert gap(balanced) < gap(plain) / 2


def test_a_sum_of_curves_is_recovered_and_survives_saving(tmp_path):
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=(700, 12)), rng.integers(2, size=700)
    effect = np.sin(1.8 * x + np.arange(12)).sum(1) / np.sqrt(6)
    model = fit(x, t, t * effect + rng.normal(0, 0.5, 700))
    assert rms(model.effect() - effect) < 0.33 * effect.std()
    model.save(tmp_path / "model")
    assert np.array_equal(cf.EffectModel.load(tmp_path / "model").effect(x), model.effect())


def test_an_effect_on_the_log_of_a_skewed_covariate():
    rng = np.random.default_rng(0)
    log_income, t = rng.normal(size=500), rng.integers(2, size=500)
    model = fit(np.exp(log_income), t, t * log_income + rng.normal(0, 0.3, 500))
    assert rms(model.effect() - log_income) < 0.12


def test_rare_large_outcomes_count_in_full():
    rng = np.random.default_rng(0)
    t = rng.integers(2, size=1500)
    y = (rng.random(1500) < 0.03 + 0.05 * t) * rng.lognormal(4, 1, 1500)
    arms, model = pd.Series(y).groupby(t), fit(pd.DataFrame(index=range(1500)), t, y)
    error = np.hypot(*arms.sem())
    assert abs(model.ate() - arms.mean().diff()[1]) < error / 4
    assert np.ptp(model.ate_interval()) == pytest.approx(2 * 1.645 * error, rel=0.25)


def test_one_mistyped_outcome_widens_the_interval_but_leaves_the_estimate(clinic):
    frame = clinic.frame.head(300)
    model = fit(frame.assign(relief=frame.relief.mask(frame.index == 0, 1e4)), "drug", "relief")
    assert rms(model.effect() - clinic.effect[:300]) < 0.4
    assert np.ptp(model.ate_interval()) > 1e4 / 300
    assert "1 of the outcomes are extreme" in repr(model.summary())


def test_rows_beyond_the_search_sample_still_count(monkeypatch):
    monkeypatch.setattr("ppl_cf.effects.searching.rows.SEARCH_ROWS", 1200)
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=(12_000, 2)), rng.integers(2, size=12_000)
    model, error = fit(x, t, x[:, 0] + t + rng.normal(size=12_000)), 2 / np.sqrt(12_000)
    assert abs(model.ate() - 1) < Z * error
    assert np.ptp(model.ate_interval()) == pytest.approx(2 * 1.645 * error, rel=0.2)


def test_bad_settings_and_an_unfitted_model(clinic):
    with pytest.raises(cf.ModelError, match="not fitted"):
        cf.EffectModel().ate()
    with pytest.raises(cf.QueryError, match="balance"):
        fit(clinic.frame, "drug", "relief", balance=-1)
    with pytest.raises(cf.QueryError, match="prob"):
        clinic.model.effect_interval(prob=90)
