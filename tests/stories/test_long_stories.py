"""Long stories, against a smoother on a grid and other sums done by hand."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf
from ppl_cf.models.epidemic import epidemic

GRID = np.linspace(-4, 4, 401)


def drift(level, action):
    return 1.2 * torch.tanh(level) + 0.5 * action


def hidden_noise(steps, measure=lambda level: dist.Normal(level, 0.3)):
    level = torch.tensor(0.0)
    for at in range(steps):
        action = pyro.sample(f"a{at}", dist.Bernoulli(0.5))
        level = pyro.sample(f"x{at}", dist.Normal(drift(level, action), 0.5))
        pyro.sample(f"y{at}", measure(level))


def counted(steps):
    hidden_noise(steps, lambda level: dist.Poisson((level + 1).exp()))


def explicit_noise(steps):
    level = torch.tensor(0.0)
    for at in range(steps):
        action = pyro.sample(f"a{at}", dist.Bernoulli(0.5))
        push, error = (pyro.sample(f"{name}{at}", dist.Normal(0.0, 1.0)) for name in "ue")
        level = pyro.deterministic(f"x{at}", drift(level, action) + push / 2)
        pyro.deterministic(f"y{at}", level - 0.3 * error)


def in_place(steps):
    state = pyro.sample("unused", dist.Normal(0.0, 1.0)) * torch.zeros(2)
    for at in range(steps):
        level = drift(state[1], pyro.sample(f"a{at}", dist.Bernoulli(0.5)))
        level += pyro.sample(f"u{at}", dist.Normal(0.0, 0.5))
        state[1] = pyro.deterministic(f"x{at}", level)
        pyro.sample(f"y{at}", dist.Normal(state.sum(), 0.3))


def record_of(model, steps):
    unit = cf.SCM(model, model_args=(steps,)).sample(1, seed=1).iloc[0]
    return {name: float(value) for name, value in unit.items() if name[0] in "ay"}


def smoothed(record, likelihood):
    """The posterior of each level on the grid, and the log density of the measurements."""
    moves = [stats.norm(1.2 * np.tanh(GRID)[:, None] + 0.5 * action, 0.5).pdf(GRID) * 0.02 for action in (0, 1)]
    steps = [moves[int(record[f"a{at}"])] * likelihood(record[f"y{at}"]) for at in range(len(record) // 2)]
    forward, log_density = [1.0 * (abs(GRID) < 1e-9)], 0.0
    for step in steps:
        belief = forward[-1] @ step
        forward.append(belief / belief.sum())
        log_density += np.log(belief.sum())
    backward = [np.ones(len(GRID))]
    for step in steps[:0:-1]:
        backward.insert(0, step @ backward[0] / backward[0].max())
    joint = np.array(forward[1:]) * backward
    return joint / joint.sum(axis=1, keepdims=True), log_density


def flipped(record, posterior, at):
    """The level one step after the action at `at` was the other one."""
    action = 1 - int(record[f"a{at}"])
    change = 1.2 * (np.tanh(GRID + action - 0.5) - np.tanh(GRID))
    return f"x{at + 1}(a{at}={action})", posterior[at + 1] @ GRID + posterior[at] @ change


def normal(value):
    return stats.norm(GRID, 0.3).pdf(value)


def poisson(value):
    return stats.poisson(np.exp(GRID + 1)).pmf(value)


@pytest.mark.parametrize(
    ("model", "likelihood", "method", "at"),
    [
        (hidden_noise, normal, "hmc", 0),
        (hidden_noise, normal, "smc", 28),
        (counted, poisson, "hmc", 28),
        (counted, poisson, "smc", 0),
        (explicit_noise, normal, "hmc", 0),
        (explicit_noise, normal, "smc", 0),
        (in_place, normal, "smc", 28),
    ],
)
def test_actions_early_and_late(model, likelihood, method, at):
    record = record_of(model, 30)
    posterior, log_density = smoothed(record, likelihood)
    target, expected = flipped(record, posterior, at)
    answer = cf.SCM(model, model_args=(30,)).query(target, given=record, method=method, seed=0)
    assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse)
    if method == "smc":
        assert answer.diagnostics["log_evidence"] == pytest.approx(log_density + 30 * np.log(0.5), abs=0.3)


def test_auto_plan_compare_and_draws_know_a_long_story():
    record, scm = record_of(hidden_noise, 25), cf.SCM(hidden_noise, model_args=(25,))
    posterior, _ = smoothed(record, normal)
    target, expected = flipped(record, posterior, 3)
    assert scm.plan(target, given=record).method == "hmc"
    answer = scm.query(target, given=record, seed=0)
    assert answer.method == "hmc"
    assert answer.mean == pytest.approx(expected, abs=4 * answer.mcse)
    assert answer.to_arviz().posterior.sizes["chain"] == 4
    table = scm.compare(target, given=record, methods=["hmc", "smc"], num_samples=2000, seed=0).table
    assert (table["estimate"] - expected).abs().lt(4 * table["mcse"]).all()
    units = scm.sample(2000, given=record, seed=0)
    assert units["x3"].mean() == pytest.approx(posterior[3] @ GRID, abs=0.04)


def test_an_event_and_a_gap_among_the_evidence():
    record = record_of(hidden_noise, 20) | {"y7": np.nan}
    posterior, _ = smoothed(record, lambda value: 1.0 if np.isnan(value) else normal(value))
    edge = round(posterior[7] @ GRID, 1) + 0.01  # between two points of the grid
    seen = " and ".join(f"{name} == {value!r}" for name, value in record.items() if name != "y7")
    answer = cf.SCM(hidden_noise, model_args=(20,)).query("x7", given=f"{seen} and x7 > {edge}", method="hmc", seed=0)
    assert answer.mean == pytest.approx(np.average(GRID, weights=posterior[7] * (edge < GRID)), abs=4 * answer.mcse)


def test_a_static_parameter_of_a_long_story():
    def pulled(steps):
        pull, level = pyro.sample("pull", dist.Uniform(0.0, 1.0)), 0.0
        for at in range(steps):
            level = pyro.sample(f"x{at}", dist.Normal(pull * level, 0.5))
            pyro.sample(f"y{at}", dist.Normal(level, 0.3))

    record, lags = record_of(pulled, 30), np.subtract.outer(np.arange(30), np.arange(30))
    pulls = (np.arange(100) + 0.5) / 100
    roots = [np.tril(0.5 * pull ** abs(lags)) for pull in pulls]
    fits = [stats.multivariate_normal(cov=root @ root.T + 0.09 * np.eye(30)).pdf([*record.values()]) for root in roots]
    for method in ("hmc", "smc"):
        answer = cf.SCM(pulled, model_args=(30,)).query("pull", given=record, method=method, seed=0)
        assert answer.mean == pytest.approx(np.average(pulls, weights=fits), abs=4 * answer.mcse)


def test_a_regime_that_the_early_evidence_all_but_rules_out():
    readings = [0.0] * 12 + [2.0] * 12  # a plain filter would lose the second regime, at odds of e^-24

    def regimes():
        regime = pyro.sample("regime", dist.Bernoulli(0.7))
        for at, reading in enumerate(readings):
            level = pyro.sample(f"x{at}", dist.Normal(2 * regime, 0.6))
            pyro.sample(f"y{at}", dist.Normal(level, 0.8), obs=torch.tensor(reading))

    answer = cf.SCM(regimes).query("regime", seed=0)
    assert answer.method == "smc"
    assert answer.mean == pytest.approx(0.7, abs=4 * answer.mcse)


def test_an_epidemic_agrees_with_rejection():
    town, target = cf.SCM(epidemic, model_args=(4,), noise="monotone"), "sum(infections(closure=1))"
    ask = partial(town.query, target, seed=0, progress_bar=False)
    reports = [2, 0, 3, 2]
    filtered = ask(given={"reports": reports}, method="smc")
    weighed = ask(given={f"reported_{day}": count for day, count in enumerate(reports)}, method="importance")
    assert filtered.mean == pytest.approx(weighed.mean, abs=4 * np.hypot(filtered.mcse, weighed.mcse))


def test_impossible_evidence_gets_no_number():
    town = cf.SCM(epidemic, model_args=(3,), noise="monotone")
    with pytest.raises((cf.ConvergenceError, cf.ImpossibleEvidenceError)):
        town.query("infected_0", given={"infected_1": 2, "reported_1": 3, "reported_2": 1}, method="smc", seed=0)
