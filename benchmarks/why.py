"""Shares beside DoWhy's, root causes on simulated and real faults, and the speed of causes and recourse.

OMP_NUM_THREADS=1 python benchmarks/why.py shares | faults | causes | recourse | petshop DATA_FOLDER
"""

import itertools
import json
import sys
import time
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import optimize, stats

import ppl_cf as cf


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def random_slopes(rng, count):
    """By child and parent. Every variable reaches the last."""
    edges = np.tril(rng.random((count, count)) < 3 / count, -1)
    for parent in np.flatnonzero(~edges.any(axis=0))[:-1]:
        edges[rng.integers(parent + 1, count), parent] = True
    return edges * rng.uniform(0.4, 1, edges.shape) * rng.choice([-1, 1], edges.shape)


def bent(value):
    return value / 2 + 2 * value / (1 + value**2) ** 0.5


def written(slopes, curve=lambda value: value):
    def model():
        values = []
        for at, row in enumerate(slopes):
            total = sum(row[parent] * values[parent] for parent in np.flatnonzero(row))
            values.append(pyro.sample(f"x{at}", dist.Normal(curve(total), 1.0)))

    return cf.SCM(model)


def simulate(slopes, noise, curve):
    values = np.zeros_like(noise)
    for at, row in enumerate(slopes):
        values[:, at] = curve(values @ row) + noise[:, at]
    return pd.DataFrame(values).add_prefix("x")


def graph_of(slopes):
    return nx.DiGraph([(f"x{parent}", f"x{child}") for child, parent in np.argwhere(slopes)])


def shares():
    """Both libraries get the true mechanisms. Errors are from a run of ours with 16 times the default draws."""
    from dowhy import gcm

    class Known(gcm.PredictionModel):
        def __init__(self, row):
            self.row = row

        def fit(self, X, Y):
            pass

        def predict(self, X):
            return bent(X @ self.row)[:, None]

        def clone(self):
            return self

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    gcm.util.general.set_random_seed(0)
    rng = np.random.default_rng(0)
    slopes = random_slopes(rng, 20)
    scm, peer = written(slopes, bent), gcm.InvertibleStructuralCausalModel(graph_of(slopes))
    for name in peer.graph:
        row = slopes[int(name[1:]), [int(parent[1:]) for parent in sorted(peer.graph.predecessors(name))]]
        noise = gcm.ScipyDistribution(stats.norm, loc=0, scale=1)
        peer.set_causal_mechanism(name, gcm.AdditiveNoiseModel(Known(row), noise) if len(row) else noise)
    gcm.fit(peer, simulate(slopes, rng.normal(size=(100, 20)), bent))
    unit = simulate(slopes, rng.normal(size=(1, 20)) + 5 * (np.arange(20) == 12), bent)
    peers = {
        "one unit": lambda: gcm.attribute_anomalies(peer, "x19", unit, attribute_mean_deviation=True),
        "variance": lambda: gcm.intrinsic_causal_influence(peer, "x19", prediction_model="exact"),
    }
    for (label, theirs), given in zip(peers.items(), (unit.iloc[0], None), strict=True):
        reference = scm.attribute("x19", given=given, num_samples=2**16, seed=1).shares
        for name, count in (("ppl_cf", None), ("ppl_cf, 64 draws", 64), ("DoWhy", None)):
            if name == "DoWhy":
                found, seconds = timed(theirs)
                found = pd.Series({site: np.ravel(share)[0] for site, share in found.items()})
            else:
                result, seconds = timed(scm.attribute, "x19", given=given, num_samples=count, seed=0)
                found = result.shares
            error = np.sqrt(((found - reference) ** 2).mean())
            print(
                f"{label}, {name}: {seconds:.2f} s, error {error:.4f} of a total of {reference.sum():.2f}", flush=True
            )


def faults(graphs=2, trials=12):
    """One of 50 mechanisms is shifted by 5 standard deviations of its noise, in one row."""
    hits = {"written": [], "learned from 1,000 rows": []}
    for seed in range(graphs):
        rng = np.random.default_rng(seed)
        slopes, curve = random_slopes(rng, 50), bent if seed % 2 else lambda value: value
        table = simulate(slopes, rng.normal(size=(1000, 50)), curve)
        models = written(slopes, curve), cf.SCM.from_data(graph_of(slopes), table, seed=0)
        for root in rng.choice(50, trials, replace=False):
            row = simulate(slopes, rng.normal(size=(1, 50)) + 5 * (np.arange(50) == root), curve).iloc[0]
            for found, scm in zip(hits.values(), models, strict=True):
                found.append(scm.attribute("x49", given=row, num_samples=32, seed=0).ranking[0] == f"x{root}")
        for label, found in hits.items():
            print(f"{label}, {seed + 1} graphs: first in {sum(found)} of {len(found)}", flush=True)


def petshop(folder):
    """Services that were seen in under half of the normal rows are left out, and other gaps get the usual median."""
    folder = Path(folder) / "petshop"
    graph = nx.DiGraph(pd.read_csv(folder / "graph.csv", index_col=0)).reverse()

    def read(path, metric):
        table = pd.read_csv(path / "metrics.csv", header=[0, 1, 2], index_col=0)
        return table.xs((metric, "Average"), axis=1, level=(1, 2))

    for metric in ("latency", "availability"):
        normal = read(folder / "noissue", metric)
        normal = normal.loc[:, normal.notna().mean() > 0.5]
        scm = cf.SCM.from_data(graph.subgraph(normal), normal.fillna(normal.median()), noise="monotone", seed=0)
        for split in ("train", "test"):
            places = []
            for issue in sorted((folder / split).iterdir()):
                fault = json.loads((issue / "target.json").read_text())
                if fault["target"]["metric"] == metric:
                    rows = read(issue, metric).reindex(columns=normal.columns).fillna(normal.median())
                    first_after = rows[rows.index >= fault["target"]["timestamp"]].iloc[0]
                    found = (
                        scm.attribute("PetSite", given=given, num_samples=32, seed=0) for given in (rows, first_after)
                    )
                    places.append([result.ranking.index(fault["root_cause"]["node"]) for result in found])
            for label, place in zip(("all five rows", "one row"), np.transpose(places), strict=True):
                counts = f"first in {(place == 0).sum()}, top three in {(place < 3).sum()} of {len(place)}"
                print(f"{metric}, {split}, {label}: {counts}", flush=True)


def causes(leaves=2048):
    def tree():
        values = {at: pyro.sample(f"n{at}", dist.Bernoulli(0.5)) for at in range(leaves, 2 * leaves)}
        for at in range(leaves - 1, 0, -1):
            values[at] = pyro.deterministic(f"n{at}", torch.maximum(values[2 * at], values[2 * at + 1]))

    given = {f"n{at}": int(at == leaves) for at in range(leaves, 2 * leaves)}
    for label, candidates in (("a leaf", [f"n{leaves}"]), ("an inner node", ["n64"])):
        scm, reading = timed(cf.SCM, tree)
        result, seconds = timed(scm.causes, "n1 == 1", given=given, candidates=candidates)
        print(f"{label}: {len(result.table)} causes in {seconds:.2f} s, after {reading:.2f} s of reading")


def cheapest(slopes, prices, needed):
    """For each subset of the variables that is set, a linear programme. Each may move by 1 either way."""
    best = np.inf
    for chosen in map(np.array, itertools.product([False, True], repeat=len(prices))):
        gains = np.abs(np.linalg.inv(np.eye(len(slopes)) - slopes * np.append(~chosen, True)[:, None])[-1, :-1][chosen])
        if gains.sum() >= needed:
            best = min(best, optimize.linprog(prices[chosen], [-gains], [-needed], bounds=(0, 1)).fun)
    return best


def recourse(models=5):
    """Ten variables can be set. The target's noise is known, or the goal must hold nine times in ten."""
    for label, seen, margin in (("known noise", 11, 0), ("unknown noise", 10, stats.norm.ppf(0.9))):
        ratios, times = [], []
        for seed in range(models):
            rng = np.random.default_rng(seed)
            slopes, prices, names = random_slopes(rng, 11), rng.uniform(0.5, 2, 10), [f"x{at}" for at in range(11)]
            slopes[-1, :-1] = rng.uniform(-1, 1, 10)
            options = {"actions": dict.fromkeys(names[:10], (-1, 1)), "cost": dict(zip(names, prices, strict=False))}
            given = dict.fromkeys(names[:seen], 0.0)
            result, seconds = timed(written(slopes).recourse, "x10 > 2.5", given=given, seed=0, **options)
            ratios.append(result.cost / cheapest(slopes, prices, 2.5 + margin))
            times.append(seconds)
        print(
            f"{label}: cost {min(ratios):.4f} to {max(ratios):.4f} of the least; {min(times):.2f} to {max(times):.2f} s"
        )


if __name__ == "__main__":
    {work.__name__: work for work in (shares, faults, petshop, causes, recourse)}[sys.argv[1]](*sys.argv[2:])
