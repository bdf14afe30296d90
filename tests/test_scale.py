"""Long stories, whole tables, cached plans and refusals."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_stories import random_story

import ppl_cf as cf
from ppl_cf.models.crow import crow
from ppl_cf.models.feeder import feeder
from ppl_cf.models.homework import homework
from ppl_cf.models.mediation import mediation


def chain(length, flip):
    state = torch.tensor(0.0)
    for at in range(length):
        state = pyro.deterministic(f"X{at}", (state + pyro.sample(f"U{at}", dist.Bernoulli(flip))) % 2)


def odd(steps, flip):
    return (1 - (1 - 2 * flip) ** steps) / 2


def test_a_long_chain_does_not_underflow():
    evidence = {f"X{3 * at + 2}": (at + 1) % 2 for at in range(300)}
    answer = cf.SCM(chain, model_args=(1000, 0.001)).query("X999(X0=1)", given=evidence)
    first_flipped = 0.001 * (1 - odd(2, 0.001)) / odd(3, 0.001)
    assert answer.method == "twin"
    assert answer.mean == pytest.approx(first_flipped * odd(100, 0.001) + (1 - first_flipped) * (1 - odd(100, 0.001)))
    assert answer.diagnostics["log_evidence"] == pytest.approx(300 * np.log(odd(3, 0.001)))


def test_overwhelming_evidence_that_is_then_overturned():
    def story():
        guilty = pyro.sample("guilty", dist.Bernoulli(0.25))
        for at in range(400):
            pyro.sample(f"witness{at}", dist.Bernoulli(1e-3 + (1 - 2e-3) * guilty))

    evidence = {f"witness{at}": at < 200 for at in range(400)}
    assert cf.SCM(story).query("guilty", given=evidence, method="twin").mean == pytest.approx(0.25)


def dense(size=60):
    rng, values = np.random.default_rng(0), [pyro.sample(f"U{at}", dist.Bernoulli(0.5)) for at in range(size)]
    for at in range(6 * size):
        first, second = rng.choice(size, 2, replace=False)
        pyro.sample(f"Y{at}", dist.Bernoulli(0.5 + 0.02 * (values[first] != values[second])))


@pytest.mark.parametrize("method", ["twin", "enumerate"])
def test_a_plan_that_cannot_fit_says_its_size(method):
    with pytest.raises(cf.TooLargeError, match=r"\d.*limit"):
        cf.SCM(dense).query("U0", given={f"Y{at}": 1 for at in range(360)}, method=method)


def test_auto_samples_what_is_too_large():
    answer = cf.SCM(dense).query("U0", given={f"Y{at}": 1 for at in range(360)}, num_samples=2000, seed=0)
    assert not answer.is_exact
    assert abs(answer.mean - 0.5) < 4 * answer.mcse  # by symmetry


def test_a_sum_of_many_coins():
    def story():
        pyro.deterministic("total", sum(pyro.sample(f"X{at}", dist.Bernoulli(0.5)) for at in range(25)))

    answer = cf.SCM(story).query("total(X0=1)", given={"total": 23}, num_samples=2000, seed=0)
    assert abs(answer.mean - 23.08) < 4 * answer.mcse + 1e-9


def test_sampling_copes_with_evidence_on_many_deterministic_sites():
    scm, evidence = cf.SCM(chain, model_args=(60, 0.1)), {f"X{at}": at // 3 % 2 for at in range(60) if at != 29}
    answer = scm.query("X59(X29=1)", given=evidence, method="importance", seed=0)
    assert abs(answer.mean - scm.query("X59(X29=1)", given=evidence).mean) < 4 * answer.mcse


@pytest.mark.parametrize("method", ["twin", "enumerate"])
@given(st.integers(0, 2**32))
@settings(max_examples=10)
def test_a_table_gives_the_answers_of_its_rows(method, seed):
    rng = np.random.default_rng(seed)
    scm = cf.SCM(random_story(rng).model)
    rows = scm.sample(12, seed=seed)[["V0", "V2", "V4"]].set_axis([*"abcdefghijkk"])
    rows = rows.mask(rng.random(rows.shape) < 0.3)
    before = rows.copy()
    answer = scm.query("V4(V1=1)", given=rows, method=method)
    singly = [scm.query("V4(V1=1)", given=row.dropna().to_dict(), method=method) for _, row in rows.iterrows()]
    assert answer.mean.index.equals(rows.index)
    assert answer.mean.tolist() == pytest.approx([each.mean for each in singly])
    assert answer.std.tolist() == pytest.approx([each.std for each in singly])
    assert answer.probs.to_numpy() == pytest.approx(np.array([each.probs for each in singly]))
    pd.testing.assert_frame_equal(rows, before)


def test_a_table_of_continuous_rows():
    rows = pd.DataFrame({"X": [0.5, 0.0, 0.5, None], "H": [1.0, 0.0, 1.0, 1.0], "Y": [1.5, 1.0, 1.5, None]})
    answer = cf.SCM(homework).query("Y(H=2)", given=rows, seed=0)
    assert answer.mean.iloc[:3].tolist() == pytest.approx([1.9, 1.8, 1.9])
    assert answer.mcse.iloc[:3].tolist() == [0, 0, 0]
    assert abs(answer.mean.iloc[3] - (0.8 + 0.7 * 0.4)) < 4 * answer.mcse.iloc[3]


@pytest.mark.parametrize("dtype", ["int8", "float32", "bool", "Int64", "boolean", "category", "object"])
def test_any_dtype_of_column(dtype):
    rows = pd.DataFrame({"L": [1, 0]}).astype(dtype)
    assert cf.SCM(feeder).query("L(B=0)", given=rows).mean.tolist() == pytest.approx([2 / 3, 0])


def test_missing_values_in_nullable_columns_and_empty_tables():
    scm = cf.SCM(feeder, states={"B": ["inside", "outside"]})
    rows = pd.DataFrame({"L": pd.array([1, None], "Int64"), "B": pd.array([None, "inside"], "string")})
    assert scm.query("L(B=0)", given=rows).mean.tolist() == pytest.approx([2 / 3, 0])
    assert scm.query("L(B=0)", given=rows.iloc[:0]).mean.empty
    assert scm.query("L(B=0)", given=rows[[]]).mean.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("method", ["twin", "enumerate"])
def test_impossible_rows_are_named(method):
    rows = pd.DataFrame({"O": [1, 1, 0, 1], "L": [1, 0, 0, 0]}, index=["mon", "tue", "wed", "thu"])
    with pytest.raises(cf.ImpossibleEvidenceError, match="rows 'tue', 'thu' has"):
        cf.SCM(feeder).query("T", given=rows, method=method)
    with pytest.raises(cf.QueryError, match="no variable 'day'"):
        cf.SCM(feeder).query("T", given=rows.assign(day=1), method=method)


def test_only_a_row_that_needs_an_assumption_is_refused():
    rows = pd.DataFrame({"X": [0, 1], "Y": [None, 1]})
    assert cf.SCM(mediation).query("Y(X=1)", given=rows).mean.tolist() == pytest.approx([0.7, 1])
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(mediation).query("Y(X=1)", given=rows.fillna(0))


def test_a_plan_can_be_printed():
    plan = cf.SCM(crow).plan("W(B=1)", given={"B": 0})
    assert 0 < plan.largest_table <= plan.cost
    assert f"{plan.cost:,.0f} in all" in repr(plan)
    assert cf.SCM(homework).plan("Y(H=2)", given={"X": 0.5, "H": 1, "Y": 1.5}).method == "enumerate"
