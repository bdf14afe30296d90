"""Policies, stochastic actions, and actions by row and by element, in queries and in samples."""

import itertools
import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework
from ppl_cf.models.mediation import mediation

METHODS = ["twin", "enumerate", "importance", "mcmc", "svi"]


def two_visits():
    u, v, w = (pyro.sample(name, dist.Bernoulli(p)) for name, p in (("u", 0.3), ("v", 0.6), ("w", 0.2)))
    a0 = pyro.deterministic("a0", u)
    level = pyro.deterministic("level", (a0 + v) % 2)
    a1 = pyro.deterministic("a1", w)
    pyro.deterministic("y", 2 * a1 * level + u + w * a0)


def expected(first, second):
    """The mean of y given that it was above 0. `second` maps the level and the natural a1 to the mean of a1."""
    total = weight = 0
    for u, v, w in itertools.product([0, 1], repeat=3):
        chance = np.where([u, v, w], [0.3, 0.6, 0.2], [0.7, 0.4, 0.8]).prod() * (2 * w * ((u + v) % 2) + u + w * u > 0)
        level = (first + v) % 2
        total, weight = total + chance * (2 * second(level, w) * level + u + w * first), weight + chance
    return total / weight


ACTIONS = {
    "policy": (cf.policy(lambda level: level > 0, "level"), lambda level, w: level),
    "policy with if": (cf.policy(lambda a0, level: 0.5 if level == a0 else 3, "a0", "level"), lambda x, w: 3 - 2.5 * x),
    "policy of its own value": (cf.policy(lambda a1: 1 - a1, "a1"), lambda level, w: 1 - w),
    "distribution": (dist.Bernoulli(0.25), lambda level, w: 0.25),
}


@pytest.mark.parametrize(("kind", "method"), [*itertools.product(ACTIONS, METHODS[:4]), ("policy", "svi")])
def test_against_brute_force(kind, method):
    action, rule = ACTIONS[kind]
    answer = cf.SCM(two_visits).query(
        "y", do={"a0": 1, "a1": action}, given="y > 0", method=method, num_samples=1000, seed=0
    )
    assert abs(answer.mean - expected(1, rule)) <= 4 * answer.mcse + 1e-7
    assert answer.method == method or (kind, method) == ("policy of its own value", "twin")


@pytest.mark.parametrize("kind", ACTIONS)
def test_samples_follow_the_same_actions(kind):
    action, rule = ACTIONS[kind]
    units = cf.SCM(two_visits).sample(4000, do={"a0": 1, "a1": action}, given="y > 0", seed=0)
    assert abs(units["y"].mean() - expected(1, rule)) < 4 * units["y"].sem()


def test_a_bare_name_is_factual_and_says_so():
    scm = cf.SCM(two_visits)
    answer = scm.query("y(a0=1, a1=level)")
    assert answer.mean != pytest.approx(scm.query("y", do={"a0": 1, "a1": ACTIONS["policy"][0]}).mean)
    assert "'level' in the value of 'a1' is factual" in answer.assumptions[0]
    assert not scm.query("y(a0=a0 + 1, a1=v)").assumptions and not scm.query("y(a0=1, a1=level(a0=1))").assumptions


def test_a_policy_at_every_step_of_a_long_story():
    def heating():
        x = torch.tensor(0.0)
        for at in range(30):
            x = pyro.sample(f"x{at}", dist.Normal(x + pyro.sample(f"a{at}", dist.Normal(0.0, 1.0)), 1.0))

    scm = cf.SCM(heating)
    seen = scm.sample(1, seed=0).iloc[0]
    x = seen["x0"]
    for at in range(1, 30):
        x += -x / 2 + seen[f"x{at}"] - seen[f"x{at - 1}"] - seen[f"a{at}"]
    do = {f"a{at}": cf.policy(lambda x: -x / 2, f"x{at - 1}") for at in range(1, 30)}
    assert scm.query("x29", do=do, given=seen).mean == pytest.approx(x)
    assert scm.query("a1", do=do, given=seen).mean == pytest.approx(-seen["x0"] / 2)


def test_a_policy_reads_and_returns_state_names_and_needs_no_noise_of_the_site_it_sets():
    scm = cf.SCM(mediation, states={"X": ["no", "some"], "M": ["low", "high"]})
    rule = cf.policy(lambda x: "high" if x == "some" else "low", "X")
    truth = (scm.query("Y(X=0, M=0)").mean + scm.query("Y(X=1, M=1)").mean) / 2
    assert scm.query("X").mean == 0.5
    for method in ("twin", "enumerate"):
        assert scm.query("Y", do={"M": rule}, method=method).mean == pytest.approx(truth)


def test_a_policy_that_mixes_the_parts_of_a_plate():
    def queue():
        with pyro.plate("pair", 2):
            need = pyro.sample("need", dist.Bernoulli(0.5))
            served = pyro.deterministic("served", torch.zeros(2))
            pyro.deterministic("y", served * need)

    answer = cf.SCM(queue).query("y", do={"served": cf.policy(lambda need: 1 - need.flip(0), "need")})
    assert answer.mean == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (cf.policy(lambda y: y, "y"), "comes later"),
        (cf.policy(lambda v: v, "vv"), "no variable"),
        (cf.policy(lambda v: torch.rand(()) < 0.01 * v, "v"), "random"),
        (cf.policy(lambda v: v + random.random(), "v"), "random"),
        (cf.policy(lambda v: v / v, "v"), "undefined"),
        (cf.policy(lambda v: v.nothing, "v"), "AttributeError"),
        (cf.policy(lambda v: torch.ones(2) * v, "v"), "shape"),
        (lambda v: v, "cf.policy"),
        (dist.Normal(torch.zeros(3), 1.0), "shape"),
        (torch.distributions.Normal(0.0, 1.0), "pyro.distributions"),
        (pd.Series([1.0, 0.0]), "needs a table"),
    ],
)
def test_actions_that_are_refused(action, message):
    with pytest.raises(cf.QueryError, match=message):
        cf.SCM(two_visits).query("y", do={"a1": action})


def lines():
    with pyro.plate("units", 3):
        pyro.sample("y", dist.Normal(2 * pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0))


def test_a_stochastic_action_is_independent_of_the_unit_and_by_element():
    seen = {"x": [1.0, 2.0, 3.0], "y": [2.0, 5.0, 6.0]}
    answer = cf.SCM(lines).query("sum(y)", do={"x": dist.Normal(1.0, 0.5)}, given=seen, seed=0)
    assert abs(answer.mean - 7) < 4 * answer.mcse and answer.std == pytest.approx(np.sqrt(3), rel=0.03)


@pytest.mark.parametrize("do", [{"x": [np.nan, 0.0, np.nan]}, {"x[1]": 0}, {"x[:1]": 1, "x[1]": 0}], ids=str)
def test_an_action_on_some_elements(do):
    seen = {"x": [1.0, 2.0, 3.0], "y": [2.0, 5.0, 6.0]}
    assert cf.SCM(lines).query("y", do=do, given=seen).mean == pytest.approx([2, 1, 6])
    assert cf.SCM(lines).sample(2, do=do, given=seen).iloc[1].tolist() == pytest.approx([1, 0, 3, 2, 1, 6])


def test_elements_that_are_left_alone_follow_the_other_actions():
    answer = cf.SCM(lines).query("y", do={"x": 0, "y": [9, np.nan, np.nan]}, given={"x": 1, "y": [2.0, 5.0, 6.0]})
    assert answer.mean == pytest.approx([9, 3, 4])


@pytest.mark.parametrize("method", METHODS[:4])
def test_an_action_by_row_keeps_repeated_rows_apart(method):
    scm, rows = cf.SCM(crow), pd.DataFrame({"B": [0, 0, 1, np.nan, 0]}, index=[*"edcba"])
    action = pd.Series([1, 0, 0, 1, 0, 1], index=[*"abcdez"])
    answer = scm.query("W", do={"B": action}, given=rows, method=method, num_samples=1000, seed=0)
    truth = [scm.query("W", do={"B": action[label]}, given=row).mean for label, row in rows.iterrows()]
    assert answer.method == method and (np.abs(answer.mean - truth) <= 4 * answer.mcse + 1e-9).all()
    with pytest.raises(cf.QueryError, match="rows 'a'"):
        scm.query("W", do={"B": action[1:]}, given=rows)


def test_the_same_units_under_any_action():
    scm = cf.SCM(homework)
    for given in (None, {"Y": 1.5}, "Y(H=2) > 1"):
        factual = scm.sample(3000, seed=1, given=given)
        assert factual["X"].nunique() > 1500
        for action in (2, dist.Normal(0.0, 3.0), cf.policy(lambda x: -x, "X")):
            other = scm.sample(3000, do={"H": action}, seed=1, given=given)
            assert other["X"].to_numpy() == pytest.approx(factual["X"])
            assert (other["Y"] - factual["Y"]).to_numpy() == pytest.approx(0.4 * (other["H"] - factual["H"]), abs=1e-6)
        truth = scm.query("X", given=given, num_samples=10**5, seed=0)
        assert abs(factual["X"].mean() - truth.mean) < 4 * np.hypot(2 * factual["X"].sem(), truth.mcse)


@pytest.mark.parametrize("noise", ["monotone", "gumbel", "independent"])
def test_samples_keep_hidden_noise_as_queries_do(noise):
    scm = cf.SCM(mediation, noise=noise)
    for given in (None, {"X": 1, "Y": 1}):
        factual, other = (scm.sample(8000, do=do, seed=0, given=given)["Y"] for do in (None, {"X": 0}))
        changed = factual != other
        assert abs(changed.mean() - scm.query("Y != Y(X=0)", given=given).mean) < 4 * changed.sem()
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(mediation).sample(10, do={"X": 0}, given={"X": 1, "Y": 1})


def test_samples_for_each_row_of_a_table():
    rows = pd.DataFrame({"X": [1.0, np.nan], "Y": [2.0, 0.0]}, index=["ann", "bob"])
    units = cf.SCM(homework).sample(5, do={"H": pd.Series({"bob": 7, "ann": 3})}, given=rows, seed=0)
    assert units["H"].tolist() == [3] * 5 + [7] * 5 and (units.loc["ann", "X"] == 1).all()


def test_a_table_too_large_for_memory_is_refused_first():
    with pytest.raises(cf.TooLargeError, match="GB"):
        cf.SCM(lambda: pyro.sample("x", dist.Normal(torch.zeros(10**4), 1.0))).sample(10**8)


def test_sites_that_can_only_be_drawn_stay_the_same_under_an_action():
    def story():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("moved", dist.Dirichlet(x.exp() + torch.ones(2)))
        pyro.sample("still", dist.Dirichlet(torch.ones(2)))

    first, *others = (cf.SCM(story).sample(20, do, 0)["still[0]"] for do in (None, {"x": 1}, {"moved": [0.5, 0.5]}))
    assert all(first.equals(other) for other in others)


def test_samples_refuse_evidence_that_is_impossible_though_it_fixes_everything():
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(lambda: pyro.sample("x", dist.Bernoulli(0.5))).sample(5, given="x == 1 and x < 1")


def test_a_policy_that_has_changed_gives_no_stale_answer():
    scm, dose = cf.SCM(two_visits), [0]
    rule = cf.policy(lambda v: dose[0] * v, "v")
    for dose[0] in (0, 1):
        assert scm.query("a1", do={"a1": rule}).mean == pytest.approx(0.6 * dose[0])
