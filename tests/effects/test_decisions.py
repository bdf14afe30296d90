from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import ppl_cf as cf
from ppl_cf.effects.decisions.assignment import best_arms
from ppl_cf.effects.decisions.evaluation import evaluate
from ppl_cf.effects.decisions.groups import group_rows
from ppl_cf.effects.decisions.sensitivity import Moments, Sensitivity
from ppl_cf.effects.scores import Scores
from ppl_cf.effects.tables.table import TrainingRows


def units_of(y, arm=None, **design):
    return TrainingRows(np.zeros((1, len(y))), np.zeros(len(y), dtype=int) if arm is None else arm, y, **design)


def checked(predicted, scores, sign=1, **design):
    return evaluate(predicted, scores, units_of(scores, **design), sign, 0.9, "", "y")


@pytest.fixture(scope="module")
def new_patients():
    """More rows from the clinic's recipe, and their effects."""
    rng, rows = np.random.default_rng(10), 3000
    frame = pd.DataFrame({"age": rng.uniform(20, 80, rows), "severity": rng.normal(size=rows)})
    frame = frame.assign(site=rng.choice(["north", "south", "west"], rows), income=rng.lognormal(10, 1, rows))
    took, effect = rng.random(rows) < expit(frame.severity), 1 + 2 * (frame.age > 50)
    relief = 2 * frame.severity + (frame.site == "south") + took * effect + rng.normal(0, 0.5, rows)
    return frame.assign(drug=np.where(took, "yes", "no"), relief=relief), effect.to_numpy()


def test_risk_ratio(events):
    model, (untreated, treated) = events.model, events.chances
    ratio, (lower, upper) = model.ate(scale="ratio"), model.ate_interval(prob=0.99, scale="ratio")
    assert ratio == pytest.approx(model.expected(treatment=True).mean() / model.expected(treatment=False).mean(), 1e-3)
    assert 1 < lower < treated.mean() / untreated.mean() < upper
    assert model.ate(scale="ratio", treated=False) == pytest.approx(1 / ratio)
    by_sign = model.effects_by(events.x[:, 0] > 0, scale="ratio")
    assert by_sign.effect[True] == pytest.approx(model.ate(events.x[events.x[:, 0] > 0], scale="ratio"))
    assert by_sign.plot().lines[0].get_xdata()[0] == 1


def test_no_ratio_of_means_that_may_be_negative(clinic):
    with pytest.raises(cf.QueryError, match="clearly above 0"):
        clinic.model.ate(clinic.frame[clinic.frame.severity < 0], scale="ratio")
    with pytest.raises(cf.QueryError, match="Did you mean 'ratio'"):
        clinic.model.ate(scale="ratios")


def test_each_group_has_the_average_effect_of_its_rows(clinic):
    model, frame = clinic.model, clinic.frame
    for site, row in model.effects_by("site").iterrows():
        rows = frame[frame.site == site]
        assert row.tolist() == pytest.approx([model.ate(rows), *model.ate_interval(rows), len(rows)])
    by_age = model.effects_by("age", frame, bins=[20, 50, 80], prob=0.999)
    assert (by_age.lower < [1, 3]).all() and (by_age.upper > [1, 3]).all()
    by_income = model.effects_by("income")
    assert len(by_income) == 6 and by_income.rows["missing"] == frame.income.isna().sum()


@pytest.mark.parametrize(
    ("values", "bins", "sizes"),
    [
        ([10, 9, 2, 10], 5, {2: 1, 9: 1, 10: 2}),
        ([0] * 6 + [1, 2, 3, 4], 3, {"0": 6, "1": 1, "2 to 4": 3}),
        (["b", "a", None, "b"], 1, {"a": 1, "b": 2, "missing": 1}),
        (pd.Categorical(["low", "high"], ["low", "none", "high"]), 5, {"low": 1, "high": 1}),
        (pd.date_range("2020-01-01", periods=4), 2, {"2020-01-01 to 2020-01-02": 2, "2020-01-03 to 2020-01-04": 2}),
    ],
)
def test_groups(values, bins, sizes):
    assert list(group_rows(pd.Series(values), "c", bins).value_counts().items()) == list(sizes.items())


@pytest.mark.parametrize("seed", range(10))
def test_assignment_is_the_best_of_all_within_the_budget(seed):
    gains, budget = np.random.default_rng(seed).normal(size=(3, 5)) * [[1], [0], [1]], seed % 6 / 5
    allowed = [arms for arms in product(range(3), repeat=5) if 5 - arms.count(1) <= 5 * budget]
    best = max(allowed, key=lambda arms: gains[arms, range(5)].sum())
    assert tuple(best_arms(gains, 1, np.ones(5), budget)) == best


def test_assign_weighs_costs(clinic, trial):
    model, frame = clinic.model, clinic.frame
    assert np.mean((model.assign(frame, cost=2) == "yes") == (frame.age > 50)) > 0.97
    assert (model.assign(frame, budget=0.25) == "yes").sum() == 150
    assert (model.assign(frame.assign(price=9.0 * (frame.age > 50)), cost="price")[frame.age > 50] == "no").all()
    assert set(model.assign(maximize=False)) == {"no"}
    assert set(trial.model.assign()) == {"high"}
    assert set(trial.model.assign(cost={"high": 6.5, "low": 0})) == {"low"}
    with pytest.raises(cf.QueryError, match="lacks the arm 'low'"):
        trial.model.assign(cost={"high": 1})
    with pytest.raises(cf.QueryError, match="share of rows"):
        model.assign(budget=30)


def test_evaluation_by_hand():
    rng = np.random.default_rng(0)
    predicted, scores = np.arange(100.0), rng.normal(size=100)
    check = checked(predicted, scores)
    assert check.ate[2:] == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval(0.9))
    assert np.allclose(check.calibration.measured, scores.reshape(5, 20).mean(1))
    assert np.allclose(check.qini.gain[1:], scores[::-1].cumsum()[4::5] / 100)
    assert np.allclose(checked(predicted, scores, sign=-1).qini.gain[1:], -scores.cumsum()[4::5] / 100)

    copies = checked(predicted.repeat(3), scores.repeat(3), cluster=np.arange(100).repeat(3))
    assert copies.ate == pytest.approx(check.ate) and copies.heterogeneity_p == pytest.approx(check.heterogeneity_p)
    weight = rng.integers(1, 4, 100)
    weighted, repeated = checked(predicted, scores, weight=weight), checked(*np.repeat([predicted, scores], weight, 1))
    assert np.allclose(weighted.qini.gain, repeated.qini.gain)

    tied = checked(np.ones(100), np.sort(scores))
    assert tied.heterogeneity_p == 1 and len(tied.calibration) == 1
    assert np.allclose(tied.qini.gain, tied.qini.index * scores.mean())


def test_p_values_are_uniform_for_a_constant_effect_in_clusters():
    rng, cluster, p_values = np.random.default_rng(0), np.arange(60).repeat(5), []
    for _ in range(200):
        predicted, scores = rng.normal(size=(2, 60))[:, cluster] + rng.normal(size=(2, 300))
        p_values.append(checked(predicted, 5 + scores, cluster=cluster).heterogeneity_p)
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


def test_evaluate_measures_a_planted_effect(clinic, new_patients):
    frame, effect = new_patients
    assignment = clinic.model.assign(frame, cost=2)
    check = clinic.model.evaluate(frame, assignment, cost=2, prob=0.999)
    assert check.ate.lower < effect.mean() < check.ate.upper and check.ate.sd < 0.05
    assert check.value.lower < np.mean((assignment == "yes") * (effect - 2)) < check.value.upper
    assert check.heterogeneity_p < 1e-6
    assert clinic.model.evaluate(frame, "yes").value.mean == pytest.approx(check.ate.mean)
    assert "value of the assignment" in repr(check) and "<table" in check._repr_html_()
    assert check.plot().get_title() == "Qini curve" and check.plot("calibration").has_data()


def test_a_rule_says_whom_to_treat_whatever_the_arms_are_called(clinic, new_patients):
    names = {"yes": "active", "no": "placebo"}
    frame, training = (each.assign(drug=each.drug.map(names)) for each in (new_patients[0], clinic.frame[:200]))
    model = cf.EffectModel(seed=0).fit(training, treatment="drug", outcome="relief")
    by_name = model.evaluate(frame, np.where(frame.age > 50, "active", "placebo"), cost=1)
    assert model.evaluate(frame, frame.age > 50, cost=1).value == by_name.value


def test_evaluate_refuses_rows_that_cannot_tell(clinic, new_patients):
    frame, _ = new_patients
    for rows, message in [
        (clinic.frame.sample(100, random_state=0), "fitted to about 100%"),
        (pd.concat([clinic.frame, frame[:600]]), "fitted to about"),
        (frame[:20], "20 held-out rows"),
        (frame[frame.drug == "no"], "received 'yes'"),
    ]:
        with pytest.raises(cf.DataError, match=message):
            clinic.model.evaluate(rows)


def test_bounds_are_reached_by_a_planted_confounder():
    """Every cell of a table whose hidden coin moves the chance of treatment to 0.3 or 0.7, and the outcome by 1."""
    coin, arm, noise = np.array(list(product([-1, 1], [0, 1], [-2, 2]))).T
    rows = np.where((coin > 0) == arm, 7, 3) * 100
    coin, arm, noise = (each.repeat(rows) for each in (coin, arm, noise))
    y = 3.0 * arm + coin + noise
    means, inverse = np.array([[y[arm == 0].mean()], [y[arm == 1].mean()]]) + 0 * y, np.full((2, len(y)), 2.0)
    scores = Scores(means, inverse, inverse * [1 - arm, arm], y - means)
    result = Sensitivity("", "y", 0.9, 3.8, Moments.of(scores, np.array([-1, 1]), units_of(y, arm)))

    shares = 0.84 / 4.84, 1 - 4 * 0.3 * 0.7
    lower, upper = result.bounds(*shares, sampling_error=False)
    # The coin leaves the weights and the outcome with errors whose correlation is 1.
    assert (lower, upper) == pytest.approx((3, 4.6))
    assert result.bounds(*shares)[0] < 3
    squared = 3.8**2 / (4.84 * 4)
    assert result.robustness_value == pytest.approx((np.sqrt(squared**2 + 4 * squared) - squared) / 2)
    assert result.bounds(*[result.interval_robustness_value] * 2)[0] == pytest.approx(0, abs=1e-9)
    with pytest.raises(cf.QueryError, match="for 3%"):
        result.bounds(3, 4)


def test_a_confounder_is_a_strong_benchmark(clinic):
    result = clinic.model.sensitivity(["severity"])
    assert result.ate == pytest.approx(clinic.model.ate())
    strength = result.benchmarks.loc["severity"]
    assert strength.outcome_share > 0.9 and 0.08 < strength.treatment_share < 0.35
    assert "severity" in repr(result) and result.plot().texts
    with pytest.raises(cf.DataError, match="Did you mean 'age'"):
        clinic.model.sensitivity("agee")
