"""Pyro's own handlers carry the answer, and one abduction serves many actions."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.replay_messenger import ReplayMessenger

import ppl_cf as cf
from ppl_cf.inference.methods import METHODS
from ppl_cf.inference.task import Request
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework

RUN_THE_MODEL = [method.name for method in METHODS if method.runs_model and method.name != "twin"]
CHASE = 0.79435268


def chase(method):
    return cf.SCM(crow).query("W(B=1)", given={"B": 0}, method=method, num_samples=2000, seed=0, progress_bar=False)


@pytest.mark.parametrize("method", RUN_THE_MODEL)
@pytest.mark.parametrize("handler", [ConditionMessenger, DoMessenger, ReplayMessenger])
def test_the_answer_is_lost_without_each_step(method, handler, monkeypatch):
    act = handler._pyro_sample
    # SVI replays its own guide, whose site is called "noise".
    monkeypatch.setattr(handler, "_pyro_sample", lambda self, site: site["name"] == "noise" and act(self, site))
    with suppress(cf.ImpossibleEvidenceError):
        answer = chase(method)
        assert abs(answer.mean - CHASE) > 5 * answer.mcse + 0.01


def test_simulation_acts_through_pyro_do(monkeypatch):
    assert cf.SCM(homework).sample(500, do={"X": 10}, seed=0)["H"].mean() == pytest.approx(5, abs=0.2)
    monkeypatch.setattr(pyro, "do", lambda model, **_: model)
    assert cf.SCM(homework).sample(500, do={"X": 10}, seed=0)["H"].mean() == pytest.approx(0, abs=0.2)


def abduct(scm, target, given, open_sites):
    session = scm._session()
    request = Request(session.noise, "auto", None, seed=0, keep=4000)
    return session, session.abduct(session.question(target, None, given), request, [target], open_sites)


def test_one_abduction_takes_an_action_that_differs_by_particle():
    scm = cf.SCM(crow)
    session, once = abduct(scm, "W", {"B": 0}, ["B", "C"])
    count = len(once.weights)
    thrice = once.take(np.tile(np.arange(count), 3))
    action = {"B": np.repeat([1, np.nan, np.nan], count), "C": np.repeat([np.nan, 1, np.nan], count)}
    chases = session.run(lambda: thrice.predict(action, np.random.default_rng(0)))["W"].reshape(3, count)
    expected = [scm.query(target, given={"B": 0}).mean for target in ("W(B=1)", "W(C=1)", "W")]
    assert once.is_exact
    assert chases @ once.weights == pytest.approx(expected)


def test_particles_keep_or_redraw_hidden_noise_in_rows_with_gaps():
    def chain():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(2 * x, 1.0))

    session, once = abduct(cf.SCM(chain), "y", pd.DataFrame({"x": [1, np.nan], "y": [5.0, 5.0]}), ["x", "y"])
    everyone, rng = np.ones(len(once.weights), dtype=bool), np.random.default_rng(0)

    def means(action, redraw=None):
        values = session.run(lambda: once.predict(action, rng, redraw))["y"]
        return np.bincount(once.particles.group, once.weights * values)

    assert means({"x": 0.0 * everyone}) == pytest.approx([3, 1], abs=0.06)  # the posterior of x has the mean 2
    assert means({}, {"y": everyone})[1] == pytest.approx(4, abs=0.1)
    assert means({}, {"x": everyone})[1] == pytest.approx(1, abs=0.15)
