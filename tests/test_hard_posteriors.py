"""Posteriors with parts that draws of the prior, tempering and grids all tend to miss."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf

GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "hard_posteriors.py"))
# Thin, bent ridges; values past 2^53; a rare branch in the middle of a list; a rare loss in an oblique tail;
# a bump far from 0.
HARDEST = [2260, 2676, 4108, 4087, 4431, 4265, 4277, 8311]
GRID = np.linspace(-9, 9, 400_001)


def normal(name, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale))


def assert_close(answer, expected):
    assert np.all(np.abs(answer.mean - np.asarray(expected)) <= 4.5 * answer.mcse + 1e-6)


@pytest.mark.parametrize("seed", [*range(32), *HARDEST])
def test_generated_cases(seed):
    _, outcome, detail = GENERATOR["verdict"](seed)
    assert outcome == "right", detail


def calibrated_or_not():
    is_calibrated = pyro.sample("calibrated", dist.Bernoulli(0.3))
    level = pyro.sample("level", dist.Normal(torch.zeros(4), 1.0).to_event(1))
    pyro.sample("readings", dist.Normal(level, 1.5 - 1.49 * is_calibrated).to_event(1))


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc", "svi"])
def test_no_method_misses_a_narrow_branch_in_silence(method):
    readings = np.array([0.5, -1.0, 1.5, 0.2])
    loose, tight = (stats.norm.pdf(readings, 0, np.hypot(1, sd)).prod() for sd in (1.5, 0.01))
    try:
        answer = cf.SCM(calibrated_or_not).query("calibrated", given={"readings": readings}, method=method, seed=0)
    except cf.ConvergenceError:
        assert method == "svi"
    else:
        assert_close(answer, 0.3 * tight / (0.3 * tight + 0.7 * loose))


@pytest.mark.parametrize("in_a_plate", [False, True])
def test_each_row_has_its_own_far_mode(in_a_plate):
    def story():
        pyro.sample("y", dist.StudentT(3.0, normal("x"), 0.005))

    seen = np.linspace(-7, 7, 70)
    expected = [np.average(GRID, weights=np.exp(-(GRID**2) / 2) / (3 + ((y - GRID) / 0.005) ** 2) ** 2) for y in seen]
    scm = cf.SCM(pyro.plate("rows", len(seen))(story) if in_a_plate else story)
    assert_close(scm.query("x", given={"y": seen} if in_a_plate else pd.DataFrame({"y": seen}), seed=0), expected)


def test_a_rare_value_in_the_middle_of_a_list_decides_a_mean():
    def story():
        kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.5, 1e-7, 0.5 - 1e-7])))
        pyro.deterministic("cost", normal("e") + 3e7 * (kind == 1))

    assert_close(cf.SCM(story).query("cost", seed=0), 3)
    with pytest.raises(cf.ConvergenceError, match="second estimate"):
        cf.SCM(story).query("cost", method="mcmc", seed=0)


def test_a_model_need_not_be_defined_far_in_its_tails():
    answer = cf.SCM(lambda: normal("y", 1.0, 1 + normal("x") / 6)).query("y", seed=0)
    assert_close(answer, 1)


@pytest.mark.parametrize("in_python", [False, True])
def test_a_solution_in_a_band_that_any_grid_steps_over(in_python):
    def story():
        x = normal("x")
        inside = (x - 0.3).abs() < 1e-5
        pyro.deterministic("y", x + (2.0 if inside else 0.0) if in_python else x + 2.0 * inside)

    answer = cf.SCM(story).query("x", given={"y": 2.3}, seed=0, progress_bar=False)
    assert_close(answer, np.average([0.3, 2.3], weights=stats.norm.pdf([0.3, 2.3])))


def test_a_clock_that_goes_round_many_times():
    scm = cf.SCM(lambda: pyro.deterministic("hour", normal("time", 30.0, 300.0) % 12))
    answer = scm.query("time", given={"hour": 5}, seed=0)
    times = 5 + 12 * np.arange(-300, 300)
    assert_close(answer, np.average(times, weights=stats.norm.pdf(times, 30, 300)))
    with pytest.raises(cf.TooLargeError, match="too many solutions"):
        cf.SCM(lambda: pyro.deterministic("hour", normal("time", 0.0, 1e7) % 12)).query("time", given={"hour": 5})


def test_more_draws_than_memory_holds_are_refused_at_once():
    with pytest.raises(cf.TooLargeError, match="num_samples"):
        cf.SCM(lambda: normal("y", normal("x"))).query("x", given={"y": 1}, num_samples=10**8)
