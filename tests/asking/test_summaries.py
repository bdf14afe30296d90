"""Fitted models in their usual forms, intervals, tails, figures, the time limit and progress bars."""

import io
import pickle
import time

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf
from ppl_cf.progress import progress
from ppl_cf.results.arviz_bridge import to_arviz

SLOPES = np.random.default_rng(0).normal(2, 0.5, (4, 100))


def line(x=None, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("units", 1 if x is None else len(x)):
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Normal(0.0, 1.0), obs=x), 1.0), obs=y)


@pytest.mark.parametrize("form", ["chains", "column", "arviz", "extract"])
def test_draws_in_any_form(form):
    data = to_arviz({"posterior": {"slope": SLOPES}})
    forms = {"chains": {"slope": torch.tensor(SLOPES)}, "column": {"slope": SLOPES.reshape(-1, 1)}, "arviz": data}
    scm = cf.SCM(line, posterior_samples=forms.get(form) or az.extract(data, keep_dataset=True))
    answer = scm.query("y(x=1)[0]", given={"x": 0, "y": 0})
    assert answer.draws == pytest.approx(SLOPES.ravel())
    assert ("r_hat" in answer.diagnostics) == (form in ("chains", "arviz"))


def test_an_mcmc_and_a_guide():
    x = torch.tensor([1.0, -1.0, 2.0])
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(line), num_samples=10, warmup_steps=5, disable_progbar=True)
    guide = pyro.infer.autoguide.AutoNormal(line, init_scale=0.3)
    for unfitted in ({"posterior_samples": mcmc}, {"guide": pyro.infer.autoguide.AutoNormal(line)}):
        with pytest.raises(cf.ModelError, match=r"no draws yet|not been fitted"):
            cf.SCM(line, **unfitted)
    mcmc.run(x, 2 * x)
    assert cf.SCM(line, posterior_samples=mcmc).query("slope").draws == pytest.approx(mcmc.get_samples()["slope"])
    guide(x, 2 * x)
    scm = cf.SCM(line, guide=guide)
    for centre in (1.0, 3.0):  # training it further leaves no stale answer
        guide.locs.slope.data.fill_(centre)
        answer = scm.query("slope")
        assert abs(answer.mean - centre) < 4 * answer.mcse and answer.std == pytest.approx(0.3, rel=0.15)
    assert pickle.loads(pickle.dumps(scm)).query("slope").mean == answer.mean


@pytest.mark.parametrize(
    "draws",
    [[1, 2], {}, {"slope": "abc"}, {"slope": [[1], [1, 2]]}, {"slope": None}, {"slope": 1.0}, {"slope": [1j]}]
    + [{"slope": values} for values in ([np.nan], np.ones((400, 3)), np.ones((2, 5, 3)), [])],
    ids=str,
)
def test_malformed_draws(draws):
    with pytest.raises(cf.ModelError, match="posterior_samples"):
        cf.SCM(line, posterior_samples=draws)


def test_intervals_of_a_unit_and_of_the_mean():
    answer = cf.SCM(line, posterior_samples={"slope": SLOPES}).query("y(x=2)[0]", seed=0)
    assert (
        answer.interval(of="mean")
        == answer.interval()
        == pytest.approx(np.quantile(2 * SLOPES, [0.05, 0.95]), abs=0.05)
    )
    below = stats.norm(2 * SLOPES.ravel()).cdf(np.array(answer.interval(0.9, of="unit"))[:, None]).mean(axis=1)
    assert below == pytest.approx([0.05, 0.95], abs=0.003)
    assert "of the mean" in repr(answer) and "for a unit" in answer.plot(of="unit").get_legend().texts[0].get_text()
    with pytest.raises(cf.QueryError, match="posterior_samples"):
        cf.SCM(line).query("x", seed=0).interval(of="mean")


def asked_as(layout, law):
    """The same draw, shifted by x, for one row, many rows, a plate or posterior draws."""

    def story(size=()):
        with pyro.plate_stack("units", size):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.deterministic("y", x + pyro.sample("u", law))

    x = np.linspace(0, 1e-6, 100)
    if layout == "draws":
        return cf.SCM(story, posterior_samples={"x": x}).query("y", num_samples=2048, seed=0)
    given = {"one": {"x": 0}, "rows": pd.DataFrame({"x": x}), "plate": {"x": x}}[layout]
    return cf.SCM(story, model_args=((100,) * (layout == "plate"),)).query("y", given=given, seed=0)


@pytest.mark.parametrize("layout", ["one", "rows", "plate", "draws"])
def test_every_layout_has_the_same_summaries_and_refusals(layout):
    normal = asked_as(layout, dist.Normal(0.0, 1.0))
    assert np.mean(normal.interval(0.998, of="unit")[1]) == pytest.approx(3.09, abs=0.2 if layout == "one" else 0.08)
    with pytest.raises(cf.ConvergenceError, match="num_samples"):
        normal.interval(1 - 1e-8, of="unit")
    assert np.mean(asked_as(layout, dist.LogNormal(0.0, 1.0)).mean) == pytest.approx(np.exp(0.5), abs=0.07)
    heavy = asked_as(layout, dist.Cauchy(0.0, 1.0))
    assert "no mean" in repr(heavy) and heavy.plot(of="unit") is not None
    with pytest.raises(cf.ConvergenceError, match="heavy a tail"):
        _ = heavy.mean


def test_one_row_without_a_mean_among_many():
    def story():
        pyro.deterministic(
            "y", 1 / (pyro.sample("x", dist.Normal(0.0, 1.0)) + pyro.sample("u", dist.Uniform(0.0, 1.0)))
        )

    with pytest.raises(cf.ConvergenceError):
        _ = cf.SCM(story).query("y", given=pd.DataFrame({"x": np.arange(200.0)[::-1]}), seed=0).mean


@pytest.mark.parametrize("name", ["draw", "chain", "row"])
def test_sites_named_like_arviz_dimensions(name):
    scm = cf.SCM(lambda: pyro.sample("y", dist.Normal(pyro.sample(name, dist.Normal(0.0, 1.0)), 1.0)))
    for given in ({"y": 1.0}, pd.DataFrame({"y": [1.0, 1.0]})):
        (draws,) = scm.query(name, given=given, seed=0).to_arviz().posterior.data_vars.values()
        assert float(draws.mean()) == pytest.approx(0.5, abs=0.05)


def test_a_path_is_drawn_in_its_own_order_and_a_table_against_its_factual_values():
    x = np.sin(np.arange(60.0))
    scm = cf.SCM(line, model_args=(torch.tensor(x), torch.tensor(3 * x)), posterior_samples={"slope": SLOPES})
    ax = scm.query("y(x=0)[20:]").plot_against_factual()
    assert ax.lines[0].get_xydata() == pytest.approx(np.c_[20:60, 3 * x[20:]])
    assert ax.lines[1].get_ydata() == pytest.approx((3 - SLOPES.mean()) * x[20:]) and len(ax.collections) > 1
    rows = pd.DataFrame({"x": [1.0, 2.0], "y": [4.0, 1.0]})
    ax = cf.SCM(line, posterior_samples={"slope": [2.0]}).query("y(x=0)", given=rows).plot_against_factual()
    assert ax.lines[0].get_xydata() == pytest.approx(np.array([[1, -3], [4, 2]]))


def test_the_time_limit_stops_a_slow_query_and_leaves_no_trace():
    def slow():
        if pyro.sample("x", dist.Normal(0.0, 1.0)).item() > 3:
            time.sleep(0.01)
        pyro.sample("y", dist.Bernoulli(0.5))

    scm, dtype = cf.SCM(slow), torch.get_default_dtype()
    with pytest.raises(cf.TooLargeError, match="time_limit"):
        scm.query("x", num_samples=10**6, time_limit=0.2)
    assert torch.get_default_dtype() == dtype and scm.query("y", num_samples=500, seed=0).mean == pytest.approx(
        0.5, abs=0.1
    )
    with pytest.raises(cf.QueryError, match="time_limit"):
        scm.query("x", time_limit="long")


def test_progress_bars_stay_out_of_logs(monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr("sys.stderr", log)
    assert progress(3, "work").disable
    log.isatty = lambda: True
    with progress(3, "work") as bar:
        assert not bar.disable
