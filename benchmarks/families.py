"""Families of discrete stories. Each variable is a random function of its parents, shifted by a noise of its own."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch


def window(n, rng):
    return [sorted(rng.choice(range(max(at - 6, 0), at), min(at, 3), replace=False).tolist()) for at in range(n)]


def tree(n, rng):
    return [[int(rng.integers(max(at - 10, 0), at))] if at else [] for at in range(n)]


def grid(n, _, width=5):
    return [[other for other in (at - width, at - 1 if at % width else -1) if other >= 0] for at in range(n)]


def layers(n, rng, width=4):
    first = [at // width * width - width for at in range(n)]
    return [sorted((start + rng.choice(width, 2, replace=False)).tolist()) if start >= 0 else [] for start in first]


def narrow_window(n, rng):
    return [sorted(rng.choice(range(max(at - 3, 0), at), min(at, 2), replace=False).tolist()) for at in range(n)]


SHAPES = {
    "window": (window, 2),
    "tree": (tree, 2),
    "grid": (grid, 2),
    "layers": (layers, 2),
    "4 values": (narrow_window, 4),
}


@dataclass
class Family:
    parents: list
    functions: list
    noises: list
    size: int
    action: dict
    observed: list

    @classmethod
    def random(cls, shape, n, seed):
        """Evidence on 30% of the variables. One action is near the start, and one is a parent of the last variable."""
        rng = np.random.default_rng(seed)
        make, size = SHAPES[shape]
        parents = make(n, rng)
        functions = [rng.integers(size, size=(size,) * len(each)) for each in parents]
        noises = [np.array([1 - p, *[p / (size - 1)] * (size - 1)]) for p in rng.uniform(0.05, 0.3, n)]
        near = parents[parents[-1][0]][0] if len(parents[-1]) == 1 and parents[parents[-1][0]] else parents[-1][0]
        observed = sorted(rng.choice(n, round(0.3 * n), replace=False).tolist())
        return cls(parents, functions, noises, size, {1: 1, near: 0}, observed)

    def pyro_model(self):
        functions, noises = ([torch.tensor(array) for array in arrays] for arrays in (self.functions, self.noises))
        parents, size = self.parents, self.size

        def model(infer=None):
            values = []
            for at, own in enumerate(parents):
                noise = pyro.sample(f"U{at}", dist.Categorical(noises[at]), infer=infer)
                value = (functions[at][tuple(values[parent] for parent in own)] + noise) % size
                values.append(pyro.deterministic(f"X{at}", value))

        return model

    def rows(self, count, seed):
        rng, values = np.random.default_rng(seed), []
        for own, function, noise in zip(self.parents, self.functions, self.noises, strict=True):
            drawn = rng.choice(self.size, count, p=noise)
            values.append(((function[tuple(values[parent] for parent in own)] + drawn) % self.size).astype(np.int8))
        return pd.DataFrame({f"X{at}": values[at] for at in self.observed})

    def twin_tables(self):
        """The twin network as (name, parents, table), sharing whatever the action leaves alone."""
        copied, eye = {}, np.eye(self.size)
        for at, own in enumerate(self.parents):
            table = eye[(self.functions[at][..., None] + np.arange(self.size)) % self.size]
            yield f"U{at}", [], self.noises[at]
            yield f"X{at}", [*(f"X{parent}" for parent in own), f"U{at}"], table
            if at in self.action:
                copied[at] = f"C{at}"
                yield f"C{at}", [], eye[self.action[at]]
            elif at == len(self.parents) - 1 or copied.keys() & set(own):
                copied[at] = f"C{at}"
                yield f"C{at}", [*(copied.get(parent, f"X{parent}") for parent in own), f"U{at}"], table
