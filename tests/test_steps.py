"""Pyro's own handlers carry the answer."""

from contextlib import suppress

import pyro
import pytest
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.replay_messenger import ReplayMessenger

import ppl_cf as cf
from ppl_cf.inference.methods import METHODS
from ppl_cf.inference.taped.tape import Untaped
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework

RUN_THE_MODEL = [method.name for method in METHODS if method.runs_model and method.name not in ("twin", "hmc")]
CHASE = 0.79435268


def chase(method):
    return cf.SCM(crow).query("W(B=1)", given={"B": 0}, method=method, num_samples=2000, seed=0, progress_bar=False)


@pytest.mark.parametrize("method", RUN_THE_MODEL)
@pytest.mark.parametrize("handler", [ConditionMessenger, DoMessenger, ReplayMessenger])
def test_the_answer_is_lost_without_each_step(method, handler, monkeypatch):
    act = handler._pyro_sample
    # SVI replays its own guide, whose site is called "noise".
    monkeypatch.setattr(handler, "_pyro_sample", lambda self, site: site["name"] == "noise" and act(self, site))
    with suppress(cf.ImpossibleEvidenceError, Untaped):
        answer = chase(method)
        assert abs(answer.mean - CHASE) > 5 * answer.mcse + 0.01


def test_simulation_acts_through_pyro_do(monkeypatch):
    assert cf.SCM(homework).sample(500, do={"X": 10}, seed=0)["H"].mean() == pytest.approx(5, abs=0.2)
    monkeypatch.setattr(pyro, "do", lambda model, **_: model)
    assert cf.SCM(homework).sample(500, do={"X": 10}, seed=0)["H"].mean() == pytest.approx(0, abs=0.2)
