"""Figures, HTML and ArviZ export, with names that could be mistaken for markup."""

import io

import arviz as az
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import ppl_cf as cf
from ppl_cf.language.text import quote
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework
from ppl_cf.models.mediation import mediation

CAUSE, EFFECT = "<b>cost $ \\x in $</b>", 'l\'été "a/b" $_$'


def awkward():
    cause = pyro.sample(CAUSE, dist.Bernoulli(0.5))
    pyro.sample(EFFECT, dist.Bernoulli(0.2 + 0.6 * cause))


def render(ax):
    """Draw for real, which fails if a name is read as mathematics. Returns all the text."""
    figure = np.ravel(ax)[0].figure
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return " ".join(text.get_text() for text in figure.findobj(mpl.text.Text))


def test_awkward_names_stay_text():
    scm = cf.SCM(awkward, noise="monotone", states={EFFECT: ["<i>", "$^$"]})
    question = {"target": quote(EFFECT), "do": {CAUSE: 1}, "given": {CAUSE: 0}}
    answer, steps = scm.query(**question, method="importance", seed=0), scm.explain(**question)
    comparison = scm.compare(**question, methods=["importance"], seed=0)
    settings = dict(mpl.rcParams)
    figures = [answer.plot, answer.plot_against_factual, answer.plot_diagnostics, steps.plot, comparison.plot]
    for draw in [*figures, lambda: scm.plot({CAUSE: 1})]:
        assert "cost" in render(draw())
    assert dict(mpl.rcParams) == settings
    for result in (scm, answer, steps, comparison, scm.plan(**question)):
        html = result._repr_html_()
        assert "&lt;b&gt;cost" in html
        assert "<b>cost" not in html and "<i>" not in html
    assert len(az.summary(answer.to_arviz())) == 2


def test_bars_show_the_probabilities_on_the_given_axes():
    _, ax = plt.subplots()
    assert cf.SCM(crow).query("W(B=1)", given={"B": 0}).plot(ax=ax) is ax
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.20564732, 0.79435268])


@pytest.mark.parametrize(
    ("model", "target", "given", "expected"),
    [
        (homework, "Y(H=2)", {"Y": 1.5}, "90% interval"),
        (homework, "Y(H=2)", {"X": 0.5, "H": 1, "Y": 1.5}, "1.9"),
        (homework, "Y(H=2)", pd.DataFrame({"Y": [1.0, 2.0]}, index=["ann", "bob"]), "bob"),
        (crow, "W(B=1) == 1", pd.DataFrame({"B": [0, 1] * 50}), "in order of the mean"),
        (mediation, "Y(X=1) - Y(X=0)", None, "undetermined"),
    ],
)
def test_every_kind_of_answer_can_be_drawn(model, target, given, expected):
    answer = cf.SCM(model).query(target, given=given, num_samples=1000, seed=0)
    assert expected in render(answer.plot())
    if answer.has_distribution:
        assert "counterfactual" in render(answer.plot_against_factual())


def test_the_twin_network_marks_its_parts():
    text = render(cf.SCM(crow).plot(do={"B": 1}, given={"B": 0}))
    assert all(part in text for part in ("B = 0", "B* = 1", "W*", "cut edge", "evidence", "noise"))
    assert "O*" not in text


@pytest.mark.parametrize(
    ("method", "titles"),
    [("auto", []), ("importance", ["Trace", "Weights"]), ("mcmc", ["Trace", "Ranks"]), ("svi", ["Weights", "ELBO"])],
)
def test_diagnostics_and_export(method, titles):
    answer = cf.SCM(crow).query("W(B=1)", given={"B": 0}, method=method, num_samples=2000, seed=0)
    if titles:
        text = render(answer.plot_diagnostics())
        assert all(title in text for title in titles)
    data = answer.to_arviz()
    summary = az.summary(data, round_to="none")
    assert list(summary.index) == ["W(B=1)", "W"]
    assert abs(summary.loc["W(B=1)", "mean"] - 0.79435) < 4 * summary.loc["W(B=1)", "mcse_mean"]
    assert summary.loc["W", "mean"] < 0.03
    assert data.observed_data["B"].item() == 0
    if method == "mcmc":
        assert az.plot_trace(data) is not None


def test_export_with_posterior_draws():
    def story():
        pyro.sample("Y", dist.Bernoulli(pyro.sample("rate", dist.Beta(1.0, 1.0))))

    rates = np.random.default_rng(0).beta(8, 2, 800)
    answer = cf.SCM(story, posterior_samples={"rate": rates}, num_chains=4).query("Y")
    data = answer.to_arviz()
    assert data.posterior["Y"].to_numpy() == pytest.approx(rates.reshape(4, 200))
    assert answer.diagnostics["r_hat"] == pytest.approx(float(az.rhat(data, method="split")["Y"]), abs=1e-3)
    assert "credible" in render(answer.plot())
    assert "R-hat" in render(answer.plot_diagnostics())


def test_exact_draws_keep_the_worlds_together_in_a_story_too_long_to_sample():
    def chain():
        state = 0.0
        for at in range(300):
            state = pyro.deterministic(f"X{at}", (state + pyro.sample(f"U{at}", dist.Bernoulli(0.1))) % 2)

    evidence = {f"X{at}": at % 4 // 2 for at in range(0, 296, 2)}
    draws = cf.SCM(chain).query("X299(X297=1)", given=evidence).to_arviz().posterior
    other, factual = (draws[name].to_numpy() for name in ("X299(X297=1)", "X299"))
    # The two agree exactly when X297 was 1 anyway: when it kept the 1 seen at X294.
    assert (other == factual).mean() == pytest.approx((1 + 0.8**3) / 2, abs=2e-3)
    assert other.mean() == pytest.approx((1 + 0.8**2) / 2, abs=2e-3)
