"""A hidden Markov story, a decision process with many states, and a Python `if`. CPU seconds, one thread.

python benchmarks/discrete_stories.py
"""

import resource
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from exact import timed

import ppl_cf as cf


def show(title, model, target, noise=None, **options):
    seconds, answer = timed(lambda: cf.SCM(model, noise=noise).query(target, seed=0, progress_bar=False, **options))
    print(f"{title} ({answer.method}): {answer.mean:.4f} +/- {answer.mcse:.4f} in {seconds:.3f} s", flush=True)


def hidden_markov(plated, steps=50):
    state, states = torch.tensor(0.0), []
    for at in range(steps):
        state = pyro.deterministic(f"z{at}", (state + pyro.sample(f"flip{at}", dist.Bernoulli(0.1))) % 2)
        states.append(state)
        if not plated:
            pyro.sample(f"y{at}", dist.Normal(2 * state, 1.0))
    if plated:
        with pyro.plate("time", steps):
            pyro.sample("y", dist.Normal(2 * torch.stack(states), 1.0))


def measurements():
    readings = np.random.default_rng(0).normal(1, 1.4, 50)
    by_name = {f"y{at}": reading for at, reading in enumerate(readings)}
    show("Hidden Markov, scalar", partial(hidden_markov, False), "y49(z5=1)", given=by_name)
    show("Hidden Markov, plated", partial(hidden_markov, True), "y(z5=1)[49]", given={"y": readings})


def decisions(states=720, steps=20, draws=4000):
    rng, path = np.random.default_rng(0), [0]
    moves = rng.dirichlet(np.full(states, 0.02), (states, 2))
    for _ in range(steps):
        path.append(rng.choice(states, p=moves[path[-1], 0]))
    table = torch.tensor(moves)

    def process():
        state = torch.tensor(0)
        for at in range(steps):
            action = pyro.sample(f"a{at}", dist.Bernoulli(0.5)).long()
            state = pyro.sample(f"s{at}", dist.Categorical(table[state, action]))

    def by_hand():
        state = np.full(draws, path[2])
        for at in range(2, steps):  # Gumbel-max as a race, given that the observed state won it
            clocks = rng.exponential(size=(draws, states))
            clocks[:, path[at + 1]] = 1e-300
            clocks += rng.exponential(size=(draws, 1)) * moves[path[at], 0]
            state = (moves[state, int(at == 2)] / clocks).argmax(axis=1)
        return state.mean(), state.std() / np.sqrt(draws)

    given = {f"s{at}": state for at, state in enumerate(path[1:])} | {f"a{at}": 0 for at in range(steps)}
    show("720 states", process, f"s{steps - 1}(a2=1)", "gumbel", given=given)
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    seconds, (mean, error) = timed(by_hand)
    print(f"  NumPy: {mean:.4f} +/- {error:.4f} in {seconds:.3f} s")


def branching(choose):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    m = pyro.sample("m", dist.Normal(x, 1.0))
    pyro.sample("y", dist.Normal(choose(m > 0, 2 * m, -m), 1.0))


def branches():
    for title, choose in (("torch.where", torch.where), ("Python if", lambda test, yes, no: yes if test else no)):
        show(title, partial(branching, choose), "y(x=1)", given={"y": 1.0}, num_samples=20_000)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cf.SCM(partial(branching, torch.where)).query("y(x=1)", given={"y": 1.0})  # so that nobody pays for imports
    measurements()
    branches()
    decisions()
