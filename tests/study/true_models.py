"""Random causal models with explicit noise, answered by brute force. Shares no code with the library."""

from itertools import product

import numpy as np
import pandas as pd


class TrueModel:
    """`edges` and `hidden` are strings of one-letter names: "ZX XY" and "XY". Every unit is listed."""

    def __init__(self, edges, hidden="", seed=0, sizes=None, noise=4, spread=1.0):
        rng = np.random.default_rng(seed)
        self.edges, self.hidden = edges.split(), hidden.split()
        waiting, self.names = sorted(set(edges + hidden) - {" "}), []
        while waiting:
            name = next(n for n in waiting if all(a in self.names for a, b in self.edges if b == n))
            waiting.remove(name)
            self.names.append(name)
        self.sizes = {name: (sizes or {}).get(name, 2) for name in self.names}
        self.parents = {name: [a for a, b in self.edges if b == name] for name in self.names}

        counts = dict.fromkeys(self.hidden, 3) | {n: max(noise, self.sizes[n]) for n in self.names}
        grid = np.indices(list(counts.values())).reshape(len(counts), -1)
        self.noise = dict(zip(counts, grid, strict=True))
        chances = [rng.dirichlet(np.full(count, spread))[self.noise[key]] for key, count in counts.items()]
        self.weights = np.prod(chances, axis=0)
        self.tables = {}
        for name in self.names:
            shape = [self.sizes[p] for p in self.parents[name]] + [3 for c in self.hidden if name in c]
            # Every value is possible in every context, so that the data have full support.
            values = np.resize(np.arange(self.sizes[name]), counts[name])
            self.tables[name] = rng.permuted(np.broadcast_to(values, (*shape, counts[name])), axis=-1)

    @property
    def graph(self):
        lines = [f"{a} -> {b}" for a, b in self.edges]
        lines += [f"U{cause} [latent]; U{cause} -> {{{' '.join(cause)}}}" for cause in self.hidden]
        return "; ".join(lines)

    def world(self, **settings):
        values = {}
        for name in self.names:
            inputs = [values[p] for p in self.parents[name]] + [self.noise[c] for c in self.hidden if name in c]
            natural = self.tables[name][(*inputs, self.noise[name])]
            values[name] = np.broadcast_to(settings.get(name, natural), natural.shape)
        return values

    def mean(self, target, given=None):
        """Both are functions of `world`."""
        weights = self.weights if given is None else self.weights * given(self.world)
        return float(weights @ target(self.world) / weights.sum())

    def table(self, randomised=None):
        """The exact distribution, in a column `n`."""
        arms = [{}] if randomised is None else [{randomised: value} for value in range(self.sizes[randomised])]
        shape = [self.sizes[name] for name in self.names]
        joint = np.zeros(shape)
        for arm in arms:
            np.add.at(joint, tuple(self.world(**arm).values()), self.weights / len(arms))
        return pd.DataFrame(product(*map(range, shape)), columns=self.names).assign(n=joint.ravel())

    def sample(self, rows, rng, randomised=None):
        table = self.table(randomised)
        return table.assign(n=rng.multinomial(rows, table.n / table.n.sum()))


def counts(names, values):
    """A table of binary variables from counts in the order 00, 01, 10, 11."""
    return pd.DataFrame(product((0, 1), repeat=len(names)), columns=list(names)).assign(n=np.ravel(values))


# Query text and evidence, with the same written as functions of a world.
QUERIES = {
    "ate": ("Y(X=1) - Y(X=0)", None, lambda w: w(X=1)["Y"] - w(X=0)["Y"], None),
    "ett": ("Y(X=1) - Y(X=0)", "X == 1", lambda w: w(X=1)["Y"] - w(X=0)["Y"], lambda w: w()["X"] == 1),
    "pns": ("Y(X=1) == 1 and Y(X=0) == 0", None, lambda w: (w(X=1)["Y"] == 1) & (w(X=0)["Y"] == 0), None),
    "pn": (
        "Y(X=0) == 0",
        "X == 1 and Y == 1",
        lambda w: w(X=0)["Y"] == 0,
        lambda w: (w()["X"] == 1) & (w()["Y"] == 1),
    ),
    "given another world": ("Y(X=1)", "Y(X=0) == 0", lambda w: w(X=1)["Y"], lambda w: w(X=0)["Y"] == 0),
    "policy": ("Y(X=1 - X)", None, lambda w: w(X=1 - w()["X"])["Y"], None),
    "nde": ("Y(X=1, M=M(X=0)) - Y(X=0)", None, lambda w: w(X=1, M=w(X=0)["M"])["Y"] - w(X=0)["Y"], None),
}

GRAPHS = {
    "plain": ("XY", ""),
    "bow": ("XY", "XY"),
    "instrument": ("ZX XY", "XY"),
    "proxy instrument": ("XY", "XY XZ"),
    "back door": ("ZX ZY XY", ""),
    "front door": ("XM MY", "XY"),
    "chain": ("XM MY", ""),
    "mediation": ("XM MY XY", ""),
    "confounded mediator": ("XM MY XY", "MY"),
    "two hidden causes": ("XM MY", "XM MY"),
    "m-bias": ("XY", "XZ YZ"),
    "napkin": ("WZ ZX XY", "WX WY"),
    "outcome proxy": ("ZX XY", "WXY"),
}
