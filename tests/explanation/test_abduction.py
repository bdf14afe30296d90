"""One abduction serves many actions, and its units agree with ordinary queries."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from random_stories import random_hidden_story

import ppl_cf as cf
from ppl_cf.inference.task import Request
from ppl_cf.models.crow import crow

UNITS = 1500


def abduct(scm, target, given, open_sites):
    session = scm._session()
    request = Request(session.noise, "auto", None, seed=0, keep=UNITS)
    return session, session.abduct(session.question(target, None, given), request, [target], open_sites)


def drawn(scm, target, given, action, row=0):
    """The target's values under an action, in units drawn for one row of the evidence."""
    session, posterior = abduct(scm, target, given, action)
    rows, rng = np.full(UNITS, posterior.row_of[row]), np.random.default_rng(0)
    values = {name: np.array([value], dtype=float) for name, value in action.items()}
    return session.run(lambda: posterior.draw(rows, rng).predict(values))[target]


def check_against_query(scm, target, given, action):
    values, answer = drawn(scm, target, given, action), scm.query(target, do=action, given=given, seed=1)
    error = np.hypot(values.std(axis=0) * np.sqrt(2 / UNITS), answer.mcse)
    assert (np.abs(values.mean(axis=0) - answer.mean) <= 4.5 * error + 1e-6).all()


def test_listed_units_take_an_action_that_differs_by_unit():
    scm = cf.SCM(crow)
    session, posterior = abduct(scm, "W", {"B": 0}, ["B", "C"])
    units = session.run(lambda: posterior.listed(1000))
    thrice = units.take(np.tile(np.arange(len(units)), 3))
    action = {"B": np.repeat([1, np.nan, np.nan], len(units)), "C": np.repeat([np.nan, 1, np.nan], len(units))}
    chases = session.run(lambda: thrice.predict(action))["W"].reshape(3, -1)
    expected = [scm.query(target, given={"B": 0}).mean for target in ("W(B=1)", "W(C=1)", "W")]
    assert chases @ units.weights == pytest.approx(expected)


@pytest.mark.parametrize("style", ["model", "python_model"])
@pytest.mark.parametrize("seed", range(4))
def test_listed_stretches_of_hidden_noise_are_exact(seed, style):
    story = random_hidden_story(np.random.default_rng(seed), "monotone")
    scm = cf.SCM(getattr(story, style), noise="monotone")
    given = {"V2": int(scm.sample(1, seed=seed)["V2"][0])}
    session, posterior = abduct(scm, "V3", given, ["V0"])
    units = session.run(lambda: posterior.listed(10_000))
    values = session.run(lambda: units.predict({"V0": np.ones(1)}))["V3"]
    assert values @ units.weights == pytest.approx(scm.query("V3(V0=1)", given=given).mean)


@pytest.mark.parametrize("kind", ["monotone", "gumbel", "independent"])
def test_each_unit_has_hidden_noise_of_its_own(kind):
    def chain():
        table = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6], [0.3, 0.4, 0.3]])
        value = pyro.sample("a", dist.Categorical(table[0]))
        for name in "bc":
            value = pyro.sample(name, dist.Categorical(table[value]))

    check_against_query(cf.SCM(chain, noise=kind), "c", {"a": 0, "b": 1, "c": 1}, {"a": 1})


def test_rows_with_gaps_and_repeats():
    def chain():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(2 * x, 1.0))

    table = pd.DataFrame({"x": [1, 1, np.nan], "y": [5.0, 5.0, 5.0]})
    means = [drawn(cf.SCM(chain), "y", table, {"x": 0}, row).mean() for row in range(3)]
    assert means == pytest.approx([3, 3, 1], abs=0.12)  # the posterior of x has the mean 2


def branching():
    wet = pyro.sample("wet", dist.Bernoulli(0.5))
    slip = pyro.sample("slip", dist.Normal(2 * wet, 1.0)) if wet else torch.tensor(0.0)
    pyro.deterministic("y", slip**2)


def vector():
    level = pyro.sample("x", dist.Normal(0.0, 1.0))
    with pyro.plate("days", 3):
        pyro.sample("y", dist.Normal(level, 1.0))


def plate():
    with pyro.plate("people", 30):
        x = pyro.sample("x", dist.Bernoulli(0.4))
        z = pyro.sample("z", dist.Bernoulli(0.2 + 0.5 * x))
        pyro.deterministic("y", x + z)


def sloped():
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.deterministic("y", slope * x + pyro.sample("u", dist.Normal(0.0, 1.0)))


@pytest.mark.parametrize(
    ("scm", "given", "action"),
    [
        (lambda: cf.SCM(branching), "y < 1", {"wet": 1}),
        (lambda: cf.SCM(vector), {"y": [2.0, np.nan, 1.0]}, {"x": 3.0}),
        (lambda: cf.SCM(plate, noise="monotone"), {"z": np.arange(30) % 2}, {"x": 1}),
        (lambda: cf.SCM(sloped, posterior_samples={"slope": [1.0, 3.0]}), {"y": 2.0}, {"x": 2.0}),
        (lambda: cf.SCM(sloped), "y(x=1) > 2", {"x": 2.0}),
    ],
    ids=["branching", "vector", "plate", "draws", "another world"],
)
def test_drawn_units_agree_with_a_query(scm, given, action):
    check_against_query(scm(), "y", given, action)


def test_impossible_evidence_that_leaves_nothing_to_weigh():
    with pytest.raises(cf.ImpossibleEvidenceError):
        drawn(cf.SCM(sloped), "y", {"slope": 1, "x": 1, "u": 0, "y": 5}, {"x": 0})
