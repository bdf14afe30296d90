"""A learned SCM against the models that made its data."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy.special import expit

import ppl_cf as cf

MECHANISMS = {
    "additive": lambda x, z, u: np.sin(2 * x) + x * z + 0.5 * u,
    "spreading": lambda x, z, u: x + z + np.exp(0.4 * x) * u,
    "multiplicative": lambda x, z, u: np.exp(0.7 * x + 0.3 * z + 0.5 * u),
    "share": lambda x, z, u: expit(1.5 * x + z + u),
    "other bounds": lambda x, z, u: 1.3 + 2.4 * np.tanh(x + 0.5 * z + 0.7 * u),
    "wild noise": lambda x, z, u: np.tanh(2 * x) + z + 0.3 * np.sinh(1.5 * u),
}


def learn(graph, table, **options):
    return cf.SCM.from_data(graph, table, seed=0, progress_bar=False, **options)


def ask(scm, target, given=None):
    return scm.query(target, given=given, seed=0, progress_bar=False)


@pytest.mark.parametrize("kind", MECHANISMS)
def test_counterfactuals_are_close_and_covered(kind):
    x, z, u = np.random.default_rng(1).normal(size=(3, 1500))
    table = pd.DataFrame({"x": x, "z": z, "y": MECHANISMS[kind](x, z, u)})
    scm = learn("x -> y; z -> y", table[300:])
    answer, truth = ask(scm, "y(x=0.5)", table[:300]), MECHANISMS[kind](0.5, z, u)[:300]
    lower, upper = answer.interval(0.95)
    assert np.sqrt(np.mean((answer.mean - truth) ** 2)) < 0.08 * table.y.std()
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.8
    assert answer.is_exact and not scm.check().notes


def test_a_small_linear_table_gives_least_squares():
    x, z, u = np.random.default_rng(2).normal(size=(3, 300))
    y = 2 * x - z + u
    slope = np.linalg.lstsq(np.c_[x, z, np.ones(300)], y)[0][0]
    scm = learn("x -> y; z -> y", {"x": x, "z": z, "y": y})
    assert ask(scm, "y(x=1)", {"x": 0, "z": 0, "y": 0}).mean == pytest.approx(slope, abs=0.01)

    near, far = (ask(scm, f"y(x={value})", {"x": 0, "z": 0, "y": 0}) for value in (2, 20))
    assert far.std > 20 * near.std
    assert "outside the data" in far.assumptions[-1] and "outside" not in " ".join(near.assumptions)
    assert "outside the data" in ask(scm, "y(x=x + 9)", {"x": 0, "z": 0, "y": 0}).assumptions[-1]


def test_mediation_and_partial_evidence():
    x, u, v = np.random.default_rng(3).normal(size=(3, 2000))
    scm = learn("x -> m -> y; x -> y", {"x": x, "m": x + u, "y": 0.5 * x + 2 * (x + u) + v})
    options = {"num_samples": 1000, "seed": 0, "progress_bar": False}
    assert scm.query("y(x=1, m=m(x=0)) - y(x=0)", **options).mean == pytest.approx(0.5, abs=0.1)
    assert scm.query("x", given={"m": 1}, **options).mean == pytest.approx(0.5, abs=0.06)


def test_each_kind_of_column_gets_its_family_and_support(learned_shop, make_shop):
    families = learned_shop.check().table["family"]
    kinds = {"region": "unordered", "bought": "binary", "stars": "ordered", "visits": "count", "tip": "amount, or 0"}
    assert families[list(kinds)].to_dict() == kinds
    drawn, table = learned_shop.sample(4000, seed=0), make_shop(4000, 1)
    assert set(drawn) == set(table) - {"id"} == set(learned_shop.graph)
    assert drawn.tip.min() == 0 and drawn.revenue.min() > 0 and set(drawn.stars) == {1, 2, 3, 4, 5}
    for name in ("tip", "visits", "stars", "revenue"):
        assert drawn[name].mean() == pytest.approx(table[name].mean(), abs=0.12 * table[name].std())


def test_amounts_with_zeros_keep_their_rank(learned_shop, make_shop):
    rows, truth = make_shop(200, 2), make_shop(200, 2, factor=1.2)
    answer = ask(learned_shop, "tip(price=price * 1.2)", rows[rows.tip > 0])
    assert answer.is_exact
    assert (answer.mean / truth.tip).median() == pytest.approx(1, abs=0.04)
    same = learned_shop.query("tip(price=price)", given=rows[:8], num_samples=500, seed=0)
    assert np.allclose(same.mean, rows.tip[:8])


def test_a_discrete_column_assumes_nothing_unless_told(make_shop):
    scm = learn("price -> bought", make_shop(300, 0))
    with pytest.raises(cf.UndeterminedError):
        ask(scm, "bought(price=9)", {"price": 7, "bought": "yes"})


def test_the_model_runs_under_plain_pyro(learned_shop):
    with pyro.plate("customers", 5), pyro.poutine.trace() as traced:
        learned_shop.model()
    assert traced.trace.nodes["revenue"]["value"].shape == (5,)
    assert torch.isfinite(traced.trace.log_prob_sum())


def test_constant_columns_and_new_values_are_surprising_but_possible():
    x, u = np.random.default_rng(4).normal(size=(2, 400))
    table = pd.DataFrame({"x": np.exp(x), "flat": 100.0, "rare": 100 - 2.5 * (u > 2.5), "y": np.exp(x + 0.2 * u)})
    scm = learn("x -> flat -> y; x -> rare -> y; x -> y", table)
    assert (scm.sample(500, seed=0).flat == 100).all()
    odd = pd.DataFrame({"x": [1e4, 1.0], "flat": [37.5, 100], "rare": [100, 250.0], "y": [2e4, -3.0]})
    assert np.allclose(ask(scm, "y(x=x)", odd).mean, odd.y)
    assert ask(scm, "flat(x=2)", odd[:1]).mean[0] == pytest.approx(37.5)


def test_odd_columns_keep_their_values_and_one_wild_row_does_no_harm():
    x, u = np.random.default_rng(6).normal(size=(2, 300))
    columns = {"x": x, "wild": np.r_[1e9, (x + u)[1:]], "total": 2 * x + 1, "halves": np.digitize(x + u, [-1, 1]) / 2}
    table = pd.DataFrame(columns).assign(only="a", day=pd.Timestamp("2020-01-01") + pd.to_timedelta(50 * x + u, "D"))
    scm, row = learn("x -> {wild total halves only day}", table), table[1:2]
    assert ask(scm, "wild(x=x + 1) - wild", row).mean[1] == pytest.approx(1, abs=0.25)
    assert ask(scm, "total(x=1)", row).mean[1] == pytest.approx(3, abs=1e-4)
    assert ask(scm, "day(x=x + 1) - day", row).mean[1] == pytest.approx(50, abs=0.5)
    assert set(scm.sample(300, seed=0).halves) == {0, 0.5, 1}
    assert scm.check().notes and "'total'" not in " ".join(scm.check().notes)  # the others share their noise


def test_thirty_parents_and_gaps():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.normal(size=(800, 30))).add_prefix("x")
    table["y"] = table.sum(axis=1) / 4 + table.x0 * table.x1 + 0.3 * rng.normal(size=800)
    table.loc[:49, "x7"] = np.nan
    scm = learn("; ".join(f"x{at} -> y" for at in range(30)), table)
    assert scm.check().table.loc["y", ["rows", "left out"]].tolist() == [750, 50]
    rows = table[50:90]
    assert np.allclose(ask(scm, "y(x0=x0 + 1) - y", rows).mean, 0.25 + rows.x1, atol=0.1)


@pytest.mark.parametrize(
    ("graph", "rows", "error", "words"),
    [
        ("price -> tip -> price", 100, cf.ModelError, "cycle: .*price"),
        ("price -> tip; price <-> tip", 100, cf.ModelError, "Study"),
        ("prise -> tip", 100, cf.DataError, "'prise'.*'price'"),
        ("price -> tip", 12, cf.DataError, "Only 12 rows have 'price'"),
        ("name -> tip", 200, cf.DataError, "'name' has 200 labels"),
    ],
)
def test_errors_name_their_cause(make_shop, graph, rows, error, words):
    with pytest.raises(error, match=words):
        learn(graph, make_shop(rows, 0).assign(name=lambda table: "c" + table.id.astype(str) + "x"))
