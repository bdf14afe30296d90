from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ppl_cf as cf
from ppl_cf.effects.tables.doses import Doses, read_treatment


def response(frame, dose):
    return 2 * frame.severity + frame.age / 20 * np.sin(dose / 3)


@pytest.fixture(scope="module")
def ward():
    """Sicker patients get more, and the curve's height grows with age."""
    rng, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame({"age": rng.uniform(20, 80, rows), "severity": rng.uniform(-1.5, 1.5, rows)})
    frame["mg"] = 8 + 2 * frame.severity + rng.uniform(-4, 4, rows)
    noise = rng.normal(0, 0.3, rows)
    frame["relief"] = response(frame, frame.mg) + noise
    model = cf.EffectModel(seed=0).fit(frame, treatment="mg", outcome="relief")
    return SimpleNamespace(frame=frame, model=model, noise=noise)


def test_recovers_each_curve_despite_confounding(ward):
    model, frame = ward.model, ward.frame
    truth = response(frame, 9) - response(frame, 7)
    assert np.sqrt(np.mean((model.effect(treated=9, control=7) - truth) ** 2)) < 0.1
    lower, upper = model.ate_interval(prob=0.99, treated=9, control=7)
    assert lower < truth.mean() < upper < lower + 0.6
    lower, upper = model.expected_interval(frame, treatment="mg")
    assert np.mean((lower < response(frame, frame.mg)) & (response(frame, frame.mg) < upper)) > 0.85
    by_row = model.expected(frame, treatment=frame.mg + 1) - model.expected(frame, treatment=frame.mg)
    assert np.allclose(model.effect(frame, treated=frame.mg + 1, control="mg"), by_row)


def test_intervals_widen_where_like_rows_had_no_such_dose(ward):
    mild_and_severe = pd.DataFrame({"age": 50, "severity": [-1.4, 1.4]})
    low, high, beyond, far = (
        np.ptp(ward.model.expected_interval(mild_and_severe, treatment=dose), axis=0) for dose in (3, 13, 18, 40)
    )
    assert low[1] > 3 * low[0] and high[0] > 3 * high[1]
    assert (far > beyond).all() and (beyond > high).all()
    lower, upper = ward.model.effect_interval(mild_and_severe, treated=20, control=18)
    assert (upper - lower > 4).all()


def test_counterfactual_keeps_the_noise(ward):
    frame = ward.frame
    moved = ward.model.counterfactual(frame, treated=frame.mg - 0.5)
    assert np.abs(moved["mean"] - response(frame, frame.mg - 0.5) - ward.noise).mean() < 0.05
    assert np.allclose(ward.model.counterfactual(frame, treated="mg"), frame[["relief"]])


def test_as_an_scm(ward):
    scm, patient = ward.model.to_scm(), ward.frame[:1]
    answer = scm.query("relief(mg=mg - 1)", given=patient.iloc[0].to_dict(), seed=0)
    assert answer.mean == pytest.approx(ward.model.counterfactual(patient, treated=patient.mg - 1)["mean"][0], abs=0.02)
    doses = scm.sample(500, do={"severity": 1}, seed=0)["mg"]
    assert doses.mean() == pytest.approx(10, abs=0.6) and doses.std() == pytest.approx(8 / 12**0.5, abs=0.4)


def test_summary_plots_and_saving(ward, tmp_path):
    model = ward.model
    summary = model.summary(treated=9, control=7)
    assert summary.effects["mean"]["9 vs 7", "ATE"] == pytest.approx(model.ate(treated=9, control=7))
    assert summary.drivers.index[0] == "age"
    doses, curve = model.plot("dose").lines[0].get_data()
    assert curve[20] == pytest.approx(model.expected(treatment=doses[20]).mean())
    assert model.plot("predictive").has_data() and model.plot(covariate="age").has_data()

    model.save(tmp_path / "model")
    loaded = cf.EffectModel.load(tmp_path / "model")
    assert repr(loaded.summary()) == repr(model.summary())
    intervals = (each.effect_interval(ward.frame, treated=14, control=2) for each in (model, loaded))
    assert np.array_equal(*intervals)


def test_a_dose_moves_a_risk():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(1200, 1))
    dose = np.maximum(1 + 0.5 * x[:, 0] + rng.normal(size=1200), 0)
    y = rng.random(1200) < expit(x[:, 0] - 1 + 0.8 * dose)
    model = cf.EffectModel(seed=0).fit(x, treatment=dose, outcome=y)
    lower, upper = model.ate_interval(prob=0.99, scale="ratio", treated=2, control=0)
    assert 1 < lower < expit(x + 0.6).mean() / expit(x - 1).mean() < upper
    lower, upper = model.expected_interval(x[:5], treatment=30)
    assert (lower >= 0).all() and (upper <= 1).all() and (upper - lower > 0.1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, frame: model.effect(), "say which two"),
        (lambda model, frame: model.effect(treated=[1, 2], control=0), "one value for each"),
        (lambda model, frame: model.counterfactual(), "new dose"),
        (lambda model, frame: model.assign(), "assign needs a treatment with arms"),
        (lambda model, frame: model.evaluate(frame), "evaluate needs a treatment with arms"),
        (lambda model, frame: model.sensitivity(), "sensitivity needs a treatment with arms"),
        (lambda model, frame: model.plot("balance"), "needs a treatment with arms"),
        (lambda _, frame: cf.BalancingLinear().fit(frame, treatment="mg", outcome="relief"), "Use EffectModel"),
        (lambda _, frame: cf.EffectModel().fit(frame, treatment="mg", outcome="relief", propensity=0.5), "Leave it"),
        (
            lambda _, frame: cf.EffectModel().fit(frame.assign(g=frame.mg / 1e3), treatment="mg", outcome="relief"),
            "fix",
        ),
    ],
)
def test_refusals(ward, call, message):
    with pytest.raises(cf.Error, match=message):
        call(ward.model, ward.frame)


def test_what_counts_as_a_dose():
    numbers = pd.Series(np.arange(13).repeat(5))
    assert isinstance(read_treatment(numbers, "t"), Doses)
    assert isinstance(read_treatment(numbers.astype(str), "t"), Doses)
    assert len(read_treatment(numbers[5:], "t")) == 12
    assert len(read_treatment(numbers.astype("category"), "t")) == 13
    with pytest.raises(cf.DataError, match="missing in 1 of"):
        read_treatment(numbers.mask(numbers.index == 0), "t")
