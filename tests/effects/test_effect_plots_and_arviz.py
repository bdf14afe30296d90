import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.stats import norm

import ppl_cf as cf


@pytest.mark.parametrize("kind", ["effects", "elbo", "predictive", "overlap", "balance"])
@pytest.mark.parametrize("name", ["trial", "events"])
def test_draws_labelled_axes_where_told(request, name, kind):
    contrast = {"treated": "high", "control": "low"} if name == "trial" else {}
    figure, ax = plt.subplots()
    assert request.getfixturevalue(name).model.plot(kind, ax=ax, **contrast) is ax
    figure.canvas.draw()  # fails if a column's name is read as mathematics
    assert ax.has_data() and ax.get_xlabel() and ax.get_title()
    assert plt.get_fignums() == [figure.number]


def test_effects_are_drawn_against_a_covariate_in_its_own_units(clinic):
    ages, effects = clinic.model.plot(covariate="age").lines[0].get_data()
    assert np.allclose(ages, clinic.frame.age, atol=0.01)
    assert np.allclose(effects, clinic.model.effect())
    ticks = clinic.model.plot(covariate="site").get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["north", "south", "west"]


def test_balance_plot_shows_the_confounder(clinic):
    severity = clinic.frame.severity
    treated, untreated = severity[clinic.took], severity[~clinic.took]
    gap = (treated.mean() - untreated.mean()) / np.sqrt((treated.var(ddof=0) + untreated.var(ddof=0)) / 2)
    ax = clinic.model.plot("balance")
    names = [tick.get_text() for tick in ax.get_yticklabels()]
    assert set(names) == {"age", "severity", "income", "income: missing", "site: north", "site: south", "site: west"}
    before, weighted = (line.get_xdata() for line in ax.lines[:2])
    assert before[names.index("severity")] == pytest.approx(gap, abs=1e-3)
    assert weighted.max() < gap / 3


def test_wrong_requests_open_no_figure(clinic):
    with pytest.raises(cf.QueryError, match="Did you mean 'overlap'"):
        clinic.model.plot("overlp")
    with pytest.raises(cf.DataError, match="Did you mean 'age'"):
        clinic.model.plot(covariate="Age")
    assert not plt.get_fignums()


def test_arviz_groups(clinic):
    data = clinic.model.to_arviz()
    assert float(data.posterior["ate"].mean()) == pytest.approx(clinic.model.ate())
    assert np.allclose(data.posterior["effect"].mean(["chain", "draw"]), clinic.model.effect())
    assert np.array_equal(data.observed_data["relief"], clinic.frame.relief)
    assert float(data.posterior["noise_sd"].mean()) == pytest.approx(0.5, rel=0.12)
    assert float(data.log_likelihood["relief"].mean()) == pytest.approx(-norm(0, 0.5).entropy(), abs=0.12)
    assert float(data.posterior_predictive["relief"].std()) == pytest.approx(clinic.frame.relief.std(), rel=0.03)
    assert "ate" in az.summary(data, var_names=["ate"], kind="stats").index


def test_arviz_with_several_arms_or_a_binary_outcome(trial, events):
    ate = trial.model.to_arviz(max_rows=10).posterior["ate"].sel(contrast="high vs placebo")
    assert float(ate.mean()) == pytest.approx(trial.model.ate(treated="high"))
    data = events.model.to_arviz(max_rows=50)
    assert np.unique(data.posterior_predictive["outcome"]).tolist() == [0, 1]
    assert data.log_likelihood["outcome"].shape == (1, 512, 50)
