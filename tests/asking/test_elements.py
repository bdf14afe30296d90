"""Elements, reductions, functions and lists of targets, against brute force and closed forms."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf
from ppl_cf.cli import main
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework

SEEN = [1.0, 0.0, 1.0, 1.0]


def switches(size=4):
    with pyro.plate("lamps", size):
        t = pyro.sample("t", dist.Bernoulli(0.5))
        u = pyro.sample("u", dist.Bernoulli(torch.linspace(0.2, 0.7, size)))
        pyro.deterministic("y", torch.maximum(t, u))


def brute_force(function):
    """The distribution of `function(y, y0)`, with y0 the lamps had t been 0, given that y is SEEN."""
    chances, table = np.linspace(0.2, 0.7, 4), {}
    for t, u in itertools.product(map(np.array, itertools.product([0, 1], repeat=4)), repeat=2):
        if (np.maximum(t, u) == SEEN).all():
            value = round(float(function(np.array(SEEN), u)), 9)
            table[value] = table.get(value, 0) + np.where(u, chances, 1 - chances).prod()
    return pd.Series(table) / sum(table.values())


TARGETS = {
    "y(t=0)[2]": lambda y, y0: y0[2],
    "y(t=0)[-1] - y[-1]": lambda y, y0: y0[-1] - y[-1],
    "y(t=0)[0] * y(t=0)[2]": lambda y, y0: y0[0] * y0[2],
    "sum(y(t=0))": lambda y, y0: y0.sum(),
    "mean(y - y(t=0))": lambda y, y0: (y - y0).mean(),
    "sum(y(t=0)[1:]) >= 2": lambda y, y0: y0[1:].sum() >= 2,
    "any(y(t=0) == 1)": lambda y, y0: y0.any(),
    "all(y(t=0)[2:])": lambda y, y0: y0[2:].all(),
    "max(y(t=0)[::2]) - min(y(t=0)[2:])": lambda y, y0: y0[::2].max() - y0[2:].min(),
    "sum(abs(y(t=0) - mean(y(t=0))))": lambda y, y0: np.abs(y0 - y0.mean()).sum(),
    "log(1 + sum(exp(y(t=0))))": lambda y, y0: np.log(1 + np.exp(y0).sum()),
    "sum(y(t=[0, nan, 0, nan]))": lambda y, y0: y0[::2].sum() + y[1::2].sum(),
    "sum(y(t=u[0]))": lambda y, y0: np.maximum(y0[0], y0).sum(),
    "sum(max(y(t=0), 0.5))": lambda y, y0: np.maximum(y0, 0.5).sum(),
}


@pytest.mark.parametrize("method", ["auto", "twin", "enumerate", "importance"])
@pytest.mark.parametrize("target", TARGETS)
def test_against_brute_force(target, method):
    truth = brute_force(TARGETS[target])
    mean = truth @ truth.index
    answer = cf.SCM(switches).query(target, given={"y": SEEN}, method=method, num_samples=4000, seed=0)
    assert answer.is_exact == (method != "importance")
    assert abs(answer.mean - mean) <= 4 * answer.mcse + 1e-9
    assert answer.std == pytest.approx(np.sqrt(truth @ (truth.index - mean) ** 2), rel=1e-6 if answer.is_exact else 0.1)


@pytest.mark.parametrize("method", ["importance", "mcmc", "svi"])
def test_a_list_of_targets_shares_its_draws(method):
    targets = ["sum(y(t=0))", "y(t=0)[2]", "y(t=0)"]
    total, one, each = cf.SCM(switches).query(targets, given={"y": SEEN}, method=method, num_samples=2000, seed=0)
    assert total.mean == pytest.approx(each.mean.sum()) and one.mean == pytest.approx(each.mean[2])
    truth = brute_force(TARGETS["sum(y(t=0))"])
    assert abs(total.mean - truth @ truth.index) < 4 * total.mcse


def test_a_list_keeps_what_is_exact_and_what_is_determined_only_apart():
    def story():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Bernoulli(0.2 + 0.5 * t)), 1.0))

    answers = cf.SCM(story).query(["m(t=1)", "y(t=1)", "y(t=0)", cf.queries.ett("t", "m")], seed=0)
    assert [answer.is_exact for answer in answers] == [True, False, False, True]
    for answer, truth in zip(answers, [0.7, 0.7, 0.2, 0.5], strict=True):
        assert abs(answer.mean - truth) <= 4 * answer.mcse + 1e-9
    first, second, gap = cf.SCM(homework).query(["Y(H=2)", "Y", "Y(H=2) - Y"], given="Y > 1", seed=0)
    assert first.mean - second.mean == pytest.approx(gap.mean, abs=1e-12)


def test_a_count_over_a_large_plate_is_exact_and_other_functions_keep_its_parts_apart():
    scm, chances = cf.SCM(switches, model_args=(200,)), np.linspace(0.2, 0.7, 200)
    after = 2 * chances / (1 + chances)
    count = scm.query("sum(y(t=0))", given="all(y == 1)")
    assert count.is_exact
    assert count.probs[120] == pytest.approx(stats.poisson_binom(after).pmf(120))
    assert scm.query("y(t=0)[150:]", given="y == 1").mean == pytest.approx(after[150:])
    gap = scm.query("sum(y(t=0)[:100]) - sum(y(t=0)[100:])", given="y == 1", seed=0)
    assert not gap.is_exact and abs(gap.mean - after[:100].sum() + after[100:].sum()) < 4 * gap.mcse
    assert gap.std == pytest.approx(np.sqrt(after @ (1 - after)), rel=0.03)


def measured(size):
    with pyro.plate("units", size):
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0))


def test_reductions_over_a_plate_of_continuous_parts():
    y = np.random.default_rng(0).normal(size=100) * 1.4
    mean, largest = cf.SCM(measured, model_args=(100,)).query(["mean(x)", "max(x) < 2.5"], given={"y": y}, seed=0)
    assert abs(mean.mean - y.mean() / 2) < 4 * mean.mcse
    assert mean.interval(0.9) == pytest.approx(stats.norm(y.mean() / 2, np.sqrt(0.5 / 100)).interval(0.9), abs=0.01)
    assert abs(largest.mean - stats.norm(y / 2, np.sqrt(0.5)).cdf(2.5).prod()) < 4 * largest.mcse


@pytest.mark.parametrize(
    "given", ["y[1] == 1.2 and y[-1] == -1", {"y[1]": 1.2, "y[2]": -1}, {"y": [np.nan, 1.2, -1]}], ids=str
)
def test_evidence_on_an_element_is_an_observed_value(given):
    answer = cf.SCM(measured, model_args=(3,)).query("x", given=given, seed=0)
    assert (np.abs(answer.mean - [0, 0.6, -0.5]) <= 4 * answer.mcse).all()


def test_a_table_with_a_column_for_each_element():
    scm = cf.SCM(measured, model_args=(2,))
    rows = scm.sample(3, seed=0).iloc[[0, 1, 0, 2]]
    assert scm.query("sum(y(x=0))", given=rows).mean.to_numpy() == pytest.approx(rows @ [-1, -1, 1, 1])


def test_evidence_that_ties_the_parts_together():
    scm = cf.SCM(measured, model_args=(4,))
    answer = scm.query("x", given="sum(x) > 2", seed=0)
    assert (np.abs(answer.mean - stats.truncnorm(1, np.inf).mean() / 2) < 4 * answer.mcse).all()
    with pytest.raises(cf.ModelError, match="exact equation"):
        scm.query("x", given="sum(y) == 1.5")
    with pytest.raises(cf.ImpossibleEvidenceError):
        scm.query("x", given="y[0] == 1 and y[:2] == 2")


def test_the_mean_of_an_undetermined_sum():
    def trial():
        with pyro.plate("people", 30):
            pyro.sample("y", dist.Bernoulli(0.2 + 0.4 * pyro.sample("t", dist.Bernoulli(0.5))))

    scm = cf.SCM(trial)
    for target, truth in [
        ("mean(y(t=1) - y(t=0))", 0.4),
        ("sum(2 * y(t=1) - y(t=0))", 30),
        ("(y(t=1) - y(t=0))[3]", 0.4),
    ]:
        answer = scm.query(target)
        assert answer.mean == pytest.approx(truth) and not answer.has_distribution
    for target in ("max(y(t=1) - y(t=0))", "mean(abs(y(t=1) - y(t=0)))"):
        with pytest.raises(cf.UndeterminedError):
            scm.query(target)


def test_a_site_may_be_called_mean():
    def story():
        pyro.deterministic("mean", pyro.sample("sum", dist.Normal(torch.zeros(2), 1.0).to_event(1)) + 1)

    assert cf.SCM(story).query("mean(mean(sum=2)) + sum(sum(sum=3))").mean == pytest.approx(9)


@pytest.mark.parametrize(
    "target", ["y[4]", "y[5:]", "y[0, 0]", "y[0][0]", "y[:2] + y", "y(t=y[:2])", "y[1.0]", "y[::0]"]
)
def test_indices_that_do_not_fit(target):
    with pytest.raises(cf.QueryError):
        cf.SCM(switches).query(target)


def test_functions_in_the_twin_network_and_on_the_command_line(capsys):
    answer = cf.SCM(crow).query("exp(abs(W(B=1) - 2))", given={"B": 0})
    assert answer.method == "twin" and answer.mean == pytest.approx(0.79435268 * np.e + 0.20564732 * np.e**2)
    assert main(["query", f"{__file__}:switches", "sum(y(t=0))", "y(t=0)[0]", "--given", "all(y == 1)"]) == 0
    assert "mean 0.33333" in capsys.readouterr().out
