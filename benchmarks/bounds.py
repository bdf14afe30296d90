"""Speed and calibration of `cf.Study`. Times are CPU seconds on one thread.

python benchmarks/bounds.py [speed] [coverage] [imperfect] [posterior] [wide_posterior]
"""

import argparse
import sys
import time
from itertools import product
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import torch
from pyro.infer import MCMC, NUTS

import ppl_cf as cf
from ppl_cf.isolation import isolated

INSTRUMENT = "Z -> X -> Y; X <-> Y"
ATE, PN, PNS = (query("X", "Y") for query in (cf.queries.ate, cf.queries.pn, cf.queries.pns))


def table(names, counts, size=2):
    cells = product(range(size), repeat=len(names))
    return pd.DataFrame(cells, columns=list(names)).assign(n=np.ravel(counts))


def coin(chances):
    return np.stack([1 - np.array(chances), chances], axis=-1)


def instrument_model(seed, size=2):
    """The joint table and the average effect of a random model with a hidden cause of four values."""
    rng = np.random.default_rng(seed)
    shapes = [(4,), (size, 4, size), (size, 4, size)]
    hidden, takes, outcomes = (rng.dirichlet(np.full(shape[-1], 0.7), shape[:-1]) for shape in shapes)
    means = outcomes @ np.arange(size) @ hidden
    joint = np.einsum("u,zux,xuy->zxy", hidden, takes, outcomes) / size
    return table("ZXY", joint, size), means[1] - means[0]


def sampled(frame, rng, rows=500):
    return frame.assign(n=rng.multinomial(rows, frame.n / frame.n.sum()))


VITAMIN_A = table("ZXY", [74, 11514, 0, 0, 34, 2385, 12, 9663])


def median_time(work, repeats=15):
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return np.median(times[1:])


def speed():
    rng = np.random.default_rng(0)
    crow = np.einsum("c,cb,co,bow->cbow", *map(coin, (0.6, [0.03, 0.9], [0.95, 0.1], [[0.05, 0], [0, 0.95]])))
    trial = {"X": table("XY", [986, 14, 984, 16])}
    mediated = sampled(table("XMY", np.einsum("xm,xmy->xmy", coin([0.4, 0.75]), coin([[0.2, 0.3], [0.4, 0.8]]))), rng)
    cases = {
        "vitamin A, ATE": (INSTRUMENT, VITAMIN_A, None, ATE),
        "instrument, nearest distribution needed": (INSTRUMENT, table("ZXY", [57, 0, 43, 0, 41, 0, 0, 59]), None, ATE),
        "trial and survey, PN": ("X -> Y; X <-> Y", table("XY", [972, 28, 998, 2]), trial, PN),
        "crow": ("C -> {B O} -> W", table("CBOW", crow), None, cf.queries.Query("W(B=1)", "B == 0")),
        "instrument, three values": (INSTRUMENT, sampled(instrument_model(0, 3)[0], rng), None, ATE),
        "mediator, PN (global solver)": ("X -> M -> Y; X -> Y", mediated, None, PN),
    }
    for name, (graph, data, trials, query) in cases.items():

        def solve(graph=graph, data=data, trials=trials, query=query):
            return cf.Study(graph, data, weights="n", experiments=trials).bounds(query)

        bounds = solve()
        print(f"{name}: [{bounds.lower:.5f}, {bounds.upper:.5f}], sharp {bounds.sharp}, {median_time(solve):.3f} s")
    both = median_time(lambda: cf.Study(INSTRUMENT, VITAMIN_A, weights="n").bounds(ATE).interval())
    print(f"vitamin A with its interval: {both:.3f} s")

    counts = sampled(instrument_model(0)[0], rng, 10**6)
    rows = counts.loc[rng.permutation(counts.index.repeat(counts.n)), list("ZXY")].reset_index(drop=True)
    for kind, frame in (("integers", rows), ("text", rows.map(["no", "yes"].__getitem__))):
        reading = median_time(lambda frame=frame: cf.Study(INSTRUMENT, frame), 7)
        whole = median_time(lambda frame=frame: cf.Study(INSTRUMENT, frame).bounds(ATE), 7)
        counting = median_time(frame.value_counts, 7)
        print(
            f"a million rows of {kind}: Study {reading:.3f} s, with bounds {whole:.3f} s, value_counts {counting:.3f} s"
        )


def coverage(samples=200):
    back_door = np.einsum("zx,zxy->zxy", coin([0.2, 0.8]), coin([[0.7, 0.3], [0.1, 0.4]]))
    front_door = np.einsum("ux,xm,umy->xmy", coin([0.2, 0.7]), coin([0.2, 0.8]), coin([[0.1, 0.5], [0.4, 0.9]]))
    flat = table("XY", np.ones(4))
    strata = "{A B C D} -> {X Y}; X -> Y", table("ABCDXY", np.ones(64))
    cases = {
        "instrument": (INSTRUMENT, *instrument_model(0), ATE, None),
        "instrument, three values": (INSTRUMENT, *instrument_model(0, 3), ATE, None),
        "instrument, on the model's edge": (INSTRUMENT, table("ZXY", [55, 0, 45, 0, 45, 0, 0, 55]), 0.55, ATE, None),
        "back door": ("Z -> {X Y}; X -> Y", table("ZXY", back_door), -0.05, ATE, None),
        "front door": ("X -> M -> Y; X <-> Y", table("XMY", front_door), 0.6 * 0.45, ATE, None),
        "rare outcome": ("X -> Y", table("XY", [499, 1, 496, 4]), 0.006, ATE, None),
        "trial and survey, no effect": ("X -> Y; X <-> Y", flat, 0.0, PNS, flat),
        "16 strata, no effect": (*strata, 0.0, PNS, None),
    }
    for name, (graph, data, truth, query, trial) in cases.items():
        rng, covered, refuted = np.random.default_rng(1), 0, 0
        for _ in range(samples):
            trials = None if trial is None else {"X": sampled(trial, rng)}
            try:
                lower, upper = (
                    cf.Study(graph, sampled(data, rng), weights="n", experiments=trials).bounds(query).interval()
                )
                covered += lower - 1e-9 <= truth <= upper + 1e-9
            except cf.RefutedError:
                refuted += 1
        print(f"{name}: covered {covered} and refuted {refuted} of {samples}", flush=True)


def imperfect(models=3, samples=15, quick_samples=40):
    """Each design on random true models: bounds from exact tables, then intervals from 1,000 rows."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from study.imperfect_models import DESIGNS, true_effect

    for name, design in DESIGNS.items():
        held, sharp, times = 0, 0, []
        for model in map(design.model, range(models)):
            start = time.process_time()
            bounds = design.study(model).bounds(ATE)
            times.append(time.process_time() - start)
            held += bounds.lower - 1e-6 <= true_effect(model) <= bounds.upper + 1e-6
            sharp += bounds.sharp
        rng, covered, refuted = np.random.default_rng(0), 0, 0
        count = quick_samples if np.median(times) < 0.1 else samples
        for model in map(design.model, range(100, 100 + count)):
            start = time.process_time()
            try:
                bounds = design.study(model, 1000, rng).bounds(ATE)
                times.append(time.process_time() - start)
                lower, upper = bounds.interval()
                covered += lower - 1e-9 <= true_effect(model) <= upper + 1e-9
            except cf.RefutedError:
                refuted += 1
        print(
            f"{name}: held {held} and sharp {sharp} of {models}; covered {covered} and refuted {refuted} of {count}; "
            f"median {np.median(times):.2f} s, worst {max(times):.2f} s",
            flush=True,
        )


def posterior():
    small = sampled(instrument_model(0)[0], np.random.default_rng(0))
    for name, data in (("500 rows", small), ("vitamin A", VITAMIN_A)):
        study = cf.Study(INSTRUMENT, data, weights="n")
        for method in ("mcmc", "svi"):
            start = time.process_time()
            scm = study.posterior(method=method, seed=0, progress_bar=False)
            seconds = time.process_time() - start
            district = scm.model.districts[-1]
            theta = np.asarray(scm.query(ATE).to_arviz().posterior[district.theta])
            report(f"{name}, {method}", theta.reshape(8, -1, 16), district, seconds)

        start = time.process_time()
        report(f"{name}, plain Gibbs", plain_gibbs(district), district, time.process_time() - start)

        start, chains = time.process_time(), []
        for seed in range(2):
            with isolated(seed):
                nuts = MCMC(NUTS(district.fit_model), num_samples=500, warmup_steps=300, disable_progbar=True)
                nuts.run()
            chains.append(nuts.get_samples()[district.theta].numpy())
        report(f"{name}, NUTS", np.array(chains), district, time.process_time() - start)


def wide_posterior():
    """The cost, with a query, where there are many response functions."""
    rng, rows = np.random.default_rng(0), 900
    people = pd.DataFrame({name: rng.integers(size, size=rows) for name, size in (("age", 5), ("sex", 2), ("C", 3))})
    people["X"] = rng.random(rows) < 0.2 + 0.1 * people.age + 0.1 * people.C
    people["M"] = rng.random(rows) < 0.2 + 0.1 * people.C + 0.4 * people.X
    people["Y"] = rng.random(rows) < 0.1 + 0.1 * people.C + 0.2 * people.X + 0.3 * people.M
    three_values = sampled(instrument_model(0, 3)[0], np.random.default_rng(0))
    cases = {
        "age fifths and sex": ("{age sex} -> {X Y}; X -> Y", people.assign(n=1), ATE),
        "mediation": ("C -> {X M Y}; X -> M -> Y; X -> Y", people.assign(n=1), "Y(X=1, M=M(X=0)) - Y(X=0)"),
        "instrument, three values": (INSTRUMENT, three_values, ATE),
    }
    for name, (graph, data, query) in cases.items():
        start = time.process_time()
        answer = cf.Study(graph, data, weights="n").posterior(seed=0, progress_bar=False).query(query)
        seconds = time.process_time() - start
        print(f"{name}: mean {answer.mean:.3f}, ESS {answer.diagnostics['ess']:.0f}, {seconds:.1f} s", flush=True)


def plain_gibbs(district, chains=8, draws=10_000):
    """Deal each count out among the functions that fit it, then draw the weights, and repeat."""
    rng, theta = np.random.default_rng(0), np.ones((chains, draws + 1000, 16))
    for at in range(1, theta.shape[1]):
        chances = theta[:, at - 1, None] * district.rows + 1e-300
        dealt = rng.multinomial(district.counts.astype(int), chances / chances.sum(axis=2, keepdims=True))
        gammas = rng.standard_gamma(1 + dealt.sum(axis=1))
        theta[:, at] = gammas / gammas.sum(axis=1, keepdims=True)
    return theta[:, -draws:]


def report(name, theta, district, seconds):
    outcomes = district.functions.tables["Y"]
    effect = theta @ (outcomes[:, 1] - outcomes[:, 0])
    series = [effect, *np.moveaxis(theta, -1, 0)]
    least, worst = min(map(az.ess, series)), max(map(az.rhat, series))
    print(
        f"{name}: ATE {effect.mean():.4f} +/- {effect.std() / az.ess(effect) ** 0.5:.4f}, sd "
        f"{effect.std():.4f}; worst R-hat {worst:.4f}, least ESS {least:.0f} in {seconds:.1f} s: "
        f"{least / seconds:.1f} a second",
        flush=True,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, coverage, imperfect, posterior, wide_posterior)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        parts[part]()
