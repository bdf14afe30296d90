"""No stale answers, no disturbance of the caller's state, and no leaks between threads or processes."""

import functools
import gc
import os
import pickle
import random
import sys
import threading
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf
from ppl_cf.models.crow import crow
from ppl_cf.models.fever import fever

RATE = 0.25


def story(rate):
    pyro.deterministic("Y", pyro.sample("U", dist.Bernoulli(rate)))


def with_param():
    story(pyro.param("rate", torch.tensor(0.25), constraint=dist.constraints.unit_interval))


def global_rate():
    return RATE


def changes(monkeypatch, tmp_path):
    """Pairs of a model, and something that changes its rate from 0.25 to 0.75."""
    tensor, hidden, array, table = torch.tensor(0.25), torch.tensor(0.25), np.array([0.25]), {"rate": [0.25]}
    holder, module, frame = types.SimpleNamespace(rate=0.25), types.ModuleType("settings"), pd.DataFrame({"p": [0.25]})
    module.rate, file, layer = 0.25, tmp_path / "rate.txt", torch.nn.Parameter(torch.tensor(0.25))
    file.write_text("0.25")

    class Settings:
        rate = 0.25

    class Secretive:
        rate = 0.25

        def __getstate__(self):
            return {}

    def rate_in(settings):
        return settings.rate

    def imports_late():
        import late_settings

        story(late_settings.rate)

    handed, named, late = (types.ModuleType(name) for name in ("handed", "named", "late_settings"))
    handed.rate = named.chance = late.rate = 0.25
    monkeypatch.setitem(sys.modules, "late_settings", late)
    monkeypatch.setenv("STORY_RATE", "0.25")
    secretive, cached, other_file = Secretive(), functools.cache(lambda: {"rate": 0.25}), tmp_path / "rate.csv"
    other_file.write_text("p\n0.25")
    read, environment, key = pd.read_table, os.environ.get, "chance"

    return {
        "parameter": (with_param, lambda: pyro.param("rate", torch.tensor(0.75))),
        "tensor": (lambda: story(tensor), lambda: tensor.add_(0.5)),
        "tensor's data": (lambda: story(hidden), lambda: hidden.data.add_(0.5)),
        "weights": (lambda: story(layer), lambda: layer.data.add_(0.5)),
        "array": (lambda: story(array[0]), lambda: array.fill(0.75)),
        "dict": (lambda: story(table["rate"][0]), lambda: table["rate"].insert(0, 0.75)),
        "frame": (lambda: story(frame["p"].iloc[0]), lambda: frame.update({"p": [0.75]})),
        "attribute": (lambda: story(holder.rate), lambda: setattr(holder, "rate", 0.75)),
        "class": (lambda: story(Settings.rate), lambda: setattr(Settings, "rate", 0.75)),
        "module": (lambda: story(module.rate), lambda: setattr(module, "rate", 0.75)),
        "module handed on": (lambda: story(rate_in(handed)), lambda: setattr(handed, "rate", 0.75)),
        "computed name": (lambda: story(getattr(named, key)), lambda: setattr(named, "chance", 0.75)),
        "late import": (imports_late, lambda: setattr(late, "rate", 0.75)),
        "own pickling": (lambda: story(secretive.rate), lambda: setattr(secretive, "rate", 0.75)),
        "cache": (lambda: story(cached()["rate"]), lambda: cached().update(rate=0.75)),
        "environment": (lambda: story(float(environment("STORY_RATE"))), lambda: os.environ.update(STORY_RATE="0.75")),
        "renamed reader": (lambda: story(read(other_file)["p"][0]), lambda: other_file.write_text("p\n0.75")),
        "global": (lambda: story(global_rate()), lambda: monkeypatch.setitem(globals(), "RATE", 0.75)),
        "file": (lambda: story(float(file.read_text())), lambda: file.write_text("0.75")),
    }


def test_no_answer_is_stale(monkeypatch, tmp_path):
    for name, (model, change) in changes(monkeypatch, tmp_path).items():
        scm = cf.SCM(model)
        assert scm.query("Y").mean == pytest.approx(0.25), name
        change()
        assert scm.query("Y").mean == pytest.approx(0.75), name


def test_an_unchanged_model_is_not_run_again(capsys):
    def noisy():
        print("run")
        crow()

    scm = cf.SCM(noisy)
    scm.query("W(B=1)", given={"B": 0})
    capsys.readouterr()
    scm.query("W(B=1)", given={"B": 1})
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc", "svi"])
def test_the_callers_state_is_left_alone(method):
    def model():
        with_param()
        pyro.param("made by the model", torch.ones(()))

    mine = pyro.param("rate", torch.tensor(0.5), constraint=dist.constraints.unit_interval).unconstrained()

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_default_dtype(), list(pyro.get_param_store()), mine.item(), mine.grad

    before = state()
    with pyro.poutine.trace() as outer, pyro.do(data={"U": torch.tensor(0.0)}):
        answer = cf.SCM(model).query("Y", given="Y == 1", method=method, seed=None if method == "auto" else 1)
    assert answer.mean == 1
    assert state() == before
    assert not outer.trace.nodes


@pytest.mark.parametrize("method", ["importance", "mcmc", "svi"])
def test_seeds(method):
    def ask(seed):
        return cf.SCM(fever).query("evening(pill=1)", given={"pill": 0}, method=method, num_samples=500, seed=seed).mean

    assert ask(1) == ask(1) != ask(2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = ask(None), ask(None)
        torch.manual_seed(0)
        assert ask(None) == first != second


def test_threads_do_not_see_each_others_interventions():
    def model():
        pyro.deterministic("Y", 10 * pyro.sample("X", dist.Bernoulli(0.5)))

    shared, interval = cf.SCM(model), sys.getswitchinterval()

    def ask(value):
        scm, method = shared if value % 3 else cf.SCM(model), ("twin", "enumerate")[value % 2]
        return scm.query("Y", do={"X": value}, method=method).mean

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(80))) == [10 * value for value in range(80)]
    finally:
        sys.setswitchinterval(interval)
    assert torch.get_default_dtype() == torch.float32


def test_parameters_travel_with_a_pickled_model():
    pyro.param("rate", torch.tensor(0.75))
    packed = pickle.dumps(cf.SCM(with_param))
    pyro.clear_param_store()
    assert pickle.loads(packed).query("Y").mean == 0.75


def test_a_setting_that_only_a_constructor_reads():
    settings = {"rate": 0.2}

    class Config:
        def __init__(self):
            self.rate = settings["rate"]

    scm = cf.SCM(lambda: pyro.sample("X", dist.Bernoulli(Config().rate)))
    assert scm.query("X").mean == pytest.approx(0.2)
    settings["rate"] = 0.9
    assert scm.query("X").mean == pytest.approx(0.9)


def test_another_threads_random_number_is_not_blamed_on_the_model():
    bystanders = [threading.Thread(target=random.random)]

    def story():
        pyro.sample("X", dist.Bernoulli(0.3))
        while bystanders:
            (bystander := bystanders.pop()).start()
            bystander.join()

    assert cf.SCM(story).query("X").mean == pytest.approx(0.3)


def test_an_interrupt_at_any_line_leaves_the_callers_state_alone():
    watched = ("isolation.py", "session.py", "provenance.py")

    def state():
        flags = torch.get_default_dtype(), torch.is_grad_enabled(), gc.isenabled(), pyro.settings.get()
        hooks = pyro.poutine.runtime.am_i_wrapped(), torch.overrides.has_torch_function((torch.ones(()),))
        return flags, hooks, torch.get_rng_state().numpy().tobytes()

    def interrupted_at(place, places):
        def trace(frame, event, _):
            owner = frame.f_back if frame.f_code.co_filename.endswith("contextlib.py") else frame
            if not owner.f_code.co_filename.endswith(watched):
                return None
            places[here := (frame.f_code.co_filename, frame.f_lineno, event)] += 1
            if (here, places[here]) == place:
                raise KeyboardInterrupt
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            cf.SCM(lambda: story(0.25)).query("Y", seed=0)
        except KeyboardInterrupt as interrupt:
            return interrupt  # a notebook keeps it, and with it every frame
        finally:
            sys.settrace(tracer)

    before, places = state(), Counter()
    interrupted_at(None, places)
    for here, count in places.items():
        for visit in {1, count} if here[2] == "line" else ():
            kept = interrupted_at((here, visit), Counter())
            assert state() == before, (here, visit, kept)
            del kept
            assert state() == before, (here, visit)
