"""How long seeded random small programs take: a few noises, bends and Python branches, and exact or noisy evidence.

python benchmarks/small_programs.py [programs] [first seed]
"""

import sys
import time
from collections import Counter

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import ppl_cf as cf

NOISES = [
    lambda: dist.Normal(0.0, 1.0),
    lambda: dist.Gamma(2.0, 2.0),
    lambda: dist.StudentT(5.0),
    lambda: dist.Beta(2.0, 3.0),
    lambda: dist.Bernoulli(0.4),
    lambda: dist.Poisson(2.0),
]
MECHANISMS = [
    lambda a, b, u: a + 0.5 * b + u,
    lambda a, b, u: torch.tanh(a) * b + u,
    lambda a, b, u: torch.maximum(a, u),
    lambda a, b, u: (a + u).abs(),
    lambda a, b, u: a + u if b > 0.5 else 2 * u,
    lambda a, b, u: (0.3 * a).exp() * u,
]


def program(rng):
    """Each of two to four variables is a function of earlier ones and a noise of its own."""
    steps = [
        (rng.choice(NOISES), rng.choice(MECHANISMS), rng.integers(at + 1, size=2)) for at in range(rng.integers(2, 5))
    ]

    def model():
        values = [pyro.sample("x0", dist.Normal(0.0, 1.0))]
        for at, (noise, mechanism, parents) in enumerate(steps, start=1):
            value = mechanism(*(values[parent] for parent in parents), pyro.sample(f"u{at}", noise()))
            values.append(pyro.deterministic(f"x{at}", value))
        pyro.sample("y", dist.Normal(values[-1], 0.3))

    return model, len(steps)


def main(count=300, first=0):
    tally, seconds = Counter(), []
    for seed in range(int(first), int(first) + int(count)):
        rng = np.random.default_rng(seed)
        model, size = program(rng)
        unit = cf.SCM(model).sample(1, seed=seed).iloc[0]
        given = unit[[rng.choice(["y", f"x{size}", f"x{size - 1}"])]].to_dict()
        start = time.process_time()
        try:
            outcome = cf.SCM(model).query("y(x0=1)", given=given, seed=seed, progress_bar=False, time_limit=60).method
        except cf.Error as error:
            outcome = type(error).__name__
        seconds.append(time.process_time() - start)
        tally[outcome] += 1
        if seconds[-1] > 10:
            print(f"{seed}: {outcome} after {seconds[-1]:.0f} s", flush=True)
    print(f"{dict(tally)}; median {np.median(seconds):.2f} s, longest {max(seconds):.1f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
