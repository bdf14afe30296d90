"""Python branches run in batches, and long discrete stories with measurements or many states stay cheap."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_cf as cf


def normal(name, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale))


def test_runs_follow_the_paths_and_not_the_units():
    runs = []

    def story():
        runs.append(None)
        x, kind = normal("x"), pyro.sample("kind", dist.Categorical(torch.ones(3)))
        slope = [1.0, 2.0, 6.0][kind]
        normal("y", slope * x if x > 0 else -x)

    scm = cf.SCM(story)
    answer = scm.query("y(x=2) - y(x=-1)", num_samples=50_000, seed=0)
    assert answer.mean == pytest.approx(5, abs=4 * answer.mcse)
    assert len(runs) < 5000


STEPS, LEVELS, FLIP = 30, np.array([-1.0, 2.0]), 0.15
READINGS = np.random.default_rng(0).normal(0.5, 1.5, STEPS)


def hidden_chain(plated):
    state, states = torch.tensor(0.0), []
    for at in range(STEPS):
        state = pyro.deterministic(f"z{at}", (state + pyro.sample(f"u{at}", dist.Bernoulli(FLIP))) % 2)
        states.append(state)
        if not plated:
            normal(f"y{at}", -1 + 3 * state, 1 + state)
    if plated:
        with pyro.plate("time", STEPS):
            normal("y", -1 + 3 * torch.stack(states), 1 + torch.stack(states))


def by_recursion(readings, acted):
    """The joint distribution of the factual states at the action and at the end."""
    joint = np.array([[1.0, 0.0], [0.0, 0.0]])
    for at, reading in enumerate(readings):
        joint = (
            joint @ [[1 - FLIP, FLIP], [FLIP, 1 - FLIP]] * np.nan_to_num(stats.norm(LEVELS, [1, 2]).pdf(reading), nan=1)
        )
        joint = np.diag(joint.sum(axis=0)) if at == acted else joint
    return joint / joint.sum()


@pytest.mark.parametrize("plated", [False, True])
@pytest.mark.parametrize("last_is_seen", [False, True])
def test_a_later_measurement_under_an_action_is_exact(plated, last_is_seen):
    readings = np.append(READINGS[:-1], READINGS[-1] if last_is_seen else np.nan)
    given = {"y": readings} if plated else {f"y{at}": y for at, y in enumerate(readings) if y == y}
    last = f"y(z3=1)[{STEPS - 1}]" if plated else f"y{STEPS - 1}(z3=1)"
    answer = cf.SCM(hidden_chain, model_args=(plated,)).query(last, given=given)

    noise = np.nan_to_num((readings[-1] - LEVELS) / [1, 2])
    other = np.array([[1, 0], [0, 1]])  # the last state flips if the action flipped its own
    expected = (by_recursion(readings, 3) * (LEVELS[other] + (1 + other) * noise)).sum()
    assert answer.is_exact
    assert answer.mean == pytest.approx(expected, abs=1e-9)


def test_elements_that_read_every_state_are_not_split():
    def story():
        coins = torch.stack([pyro.sample(f"c{at}", dist.Bernoulli(0.9)) for at in range(26)])
        with pyro.plate("coins", 26):
            normal("y", coins + 2 * coins.prod(), 3.0)

    with pytest.raises(cf.TooLargeError):
        cf.SCM(story).query("c0", given={"y": np.ones(26)}, method="twin")


def test_a_decision_process_with_many_states():
    rng, states, steps = np.random.default_rng(0), 300, 4
    moves = rng.dirichlet(np.full(states, 0.05), (states, 2))
    table, path = torch.tensor(moves), [0]
    for _ in range(steps):
        path.append(rng.choice(states, p=moves[path[-1], 0]))

    def process():
        state = torch.tensor(0)
        for at in range(steps):
            action = pyro.sample(f"a{at}", dist.Bernoulli(0.5)).long()
            state = pyro.sample(f"s{at}", dist.Categorical(table[state, action]))

    given = {f"s{at}": state for at, state in enumerate(path[1:])} | {f"a{at}": 0 for at in range(steps)}
    answer = cf.SCM(process, noise="gumbel").query(f"s{steps - 1}(a2=1) == {path[-1]}", given=given, seed=0)

    state = np.full(4000, path[2])
    for at in (2, 3):  # each value's clock, given that the observed one was the first to ring
        clocks = rng.exponential(size=(len(state), states))
        clocks[:, path[at + 1]] = 0
        clocks += rng.exponential(size=(len(state), 1)) * moves[path[at], 0]
        state = (moves[state, int(at == 2)] / clocks).argmax(axis=1)
    assert answer.mean == pytest.approx(
        np.mean(state == path[-1]), abs=4 * np.hypot(answer.mcse, stats.sem(state == path[-1]))
    )
