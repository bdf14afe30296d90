"""Measure the treatment-effect estimators beside their peers, and print the tables in Markdown.

    OMP_NUM_THREADS=1 python benchmarks/effects.py DATA [SECTION ...]

DATA is a folder laid out as docs/benchmarks-effects.md describes. Times are CPU seconds.
"""

import argparse
import resource
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from effects_amounts import RECIPES, amounts, cluster_trial, rare_treatment, subgroups
from effects_peers import AMOUNT_PEERS, PEERS
from effects_problems import KINDS, acic, ihdp, realcause, simulate

import ppl_cf as cf

OURS = "EffectModel"


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def fit(x, t, y, estimator=cf.EffectModel, **settings):
    return estimator(seed=0, progress_bar=False, **settings).fit(x, treatment=t, outcome=y)


def rms(values):
    return np.sqrt(np.mean(values**2))


def score(name, problem, by_subgroup=False, **settings):
    x, t, y = problem.training()
    row, test, truth = {}, problem.test, problem.effect
    if name == OURS:
        model, seconds = timed(fit, x, t, y, **settings)
        effect, (lower, upper) = model.effect(problem.x), model.effect_interval(problem.x)
        low, high = model.ate_interval()
        row["ATE covered"] = float(low <= truth[~test].mean() <= high)
        if by_subgroup:
            groups = [test & group for group in subgroups(problem.x)]
            limits = np.array([(*model.ate_interval(problem.x[rows]), truth[rows].mean()) for rows in groups]).T
            row["subgroups covered"] = np.mean((limits[0] <= limits[2]) & (limits[2] <= limits[1]))
    else:
        numbers = pd.get_dummies(problem.x).to_numpy(float)
        predict, seconds = timed((PEERS | AMOUNT_PEERS)[name], numbers[~test], t, y)
        effect, lower, upper = predict(numbers)
    covered = np.where(np.isnan(lower), np.nan, (lower <= truth) & (truth <= upper))
    errors = {"error": rms((effect - truth)[test]), "coverage": covered[test].mean()}
    errors |= {"training error": rms((effect - truth)[~test]), "training coverage": covered[~test].mean()}
    return errors | row | {"seconds": seconds}


def scores(name, problems, **settings):
    return pd.DataFrame([score(name, problem, **settings) for problem in problems])


def show(title, rows):
    table = pd.DataFrame(rows).T
    cells = [["", *table.columns], ["---"] * (1 + table.shape[1])]
    cells += [[name, *map(cell, row)] for name, row in table.iterrows()]
    print(f"\n## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in cells), sep="\n", flush=True)


def cell(value):
    if isinstance(value, str):
        return value
    return "" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def run_ihdp(folder):
    problems = [ihdp(folder, replication) for replication in range(1, 101)]
    ours = scores(OURS, problems)
    rows = {f"{OURS}, {a + 1}-{b}": ours[a:b].mean() for a, b in ((0, 100), (20, 100), (0, 10))}
    show("IHDP", rows | {f"{name}, 1-10": scores(name, problems[:10]).mean() for name in PEERS})


def run_svi(folder):
    problems = (ihdp(folder, replication) for replication in range(1, 101))
    show("SVI alone", {"IHDP 1-100": scores(OURS, problems, method="svi").mean()})


def run_amounts(folder):
    rows = {}
    for recipe in RECIPES:
        problems = [amounts(recipe, seed) for seed in range(3, 6)]
        ours = scores(OURS, problems, by_subgroup=True).mean()
        peers = {name: scores(name, problems).error.mean() for name in [*PEERS, *AMOUNT_PEERS][1:]}
        rows[recipe] = {OURS: ours.error, **peers, "ratio to best": ours.error / min(peers.values())}
        rows[recipe] |= ours[["coverage", "subgroups covered", "seconds"]].to_dict()
    show("Amounts and counts", rows)


def run_earnings(folder):
    tables = {"RealCause": [realcause(folder, r) for r in range(10)], "1% treated": list(map(rare_treatment, range(3)))}
    show(
        "Earnings", {f"{kind}, {name}": scores(name, tables[kind]).mean() for kind in tables for name in (OURS, "BART")}
    )


def run_clusters(folder):
    results = []
    for frame, effect in map(cluster_trial, range(40)):
        model = cf.EffectModel(seed=0, progress_bar=False).fit(frame, treatment="t", outcome="y", cluster="village")
        lower, upper = model.ate_interval()
        results.append({"ATE covered": lower <= effect <= upper, "width": upper - lower})
    show("Cluster-randomised trials", {"40 trials of 30 villages": pd.DataFrame(results).mean()})


def run_acic(folder):
    problems = [acic(folder, instance) for instance in range(1, 6)]
    ours = scores(OURS, problems)
    rows = {f"{OURS}, {place + 1}": row for place, row in ours.iterrows()}
    rows[f"{OURS}, all five"] = ours.mean()
    for name in list(PEERS)[1:]:  # an exact Gaussian process is too slow at this size
        rows[f"{name}, all five"] = scores(name, problems).mean()
    show("ACIC 2016", rows)


def run_simulations(folder):
    rows = {}
    for kind in KINDS:
        problems = [simulate(kind, seed) for seed in range(3, 6)]  # the defaults were chosen on seeds 0 to 2
        ours = scores(OURS, problems).mean()
        peers = {name: scores(name, problems).error.mean() for name in PEERS}
        ratio = ours.error / min(peers.values())
        rows[kind] = {OURS: ours.error, **peers, "ratio to best": ratio, "our coverage": ours.coverage}
    show("Simulations", rows)


def run_coverage(folder):
    others = [kind for kind in KINDS if kind != "confounded"]
    strong = scores(OURS, (simulate("confounded", seed, rows=500) for seed in range(10, 60)))
    mixed = scores(OURS, (simulate(others[seed % len(others)], seed, rows=500) for seed in range(10, 60)))
    tables = {"strongly confounded, 50": strong, "the other kinds, 50": mixed, "all 100": pd.concat([strong, mixed])}
    show("Coverage", {name: table.mean()[["ATE covered", "coverage"]] for name, table in tables.items()})


def run_real(folder):
    rows = {}

    def add(name, frame, treatment, outcome, references, kind="ATE"):
        model, seconds = timed(fit, frame, treatment, outcome)
        check = np.nan
        if not isinstance(references, dict):
            x = frame.drop(columns=[treatment, outcome])
            x, t = x.fillna(x.median()).to_numpy(float), frame[treatment].to_numpy()
            predict = PEERS["BART"](x, t, frame[outcome].to_numpy(float))
            check = predict(x[t == 1] if kind == "ATT" else x)[0].mean()
        for contrast, effect in model.summary().effects.xs(kind, level=1).iterrows():
            reference = references[contrast] if isinstance(references, dict) else references
            label = f"{name}: {kind} on {outcome}" + (f", {contrast}" if isinstance(references, dict) else "")
            rows[label] = {**effect.drop("sd"), "reference": reference, "BART": check, "seconds": seconds}

    jobs, nhefs = (pd.read_csv(folder / "real" / name) for name in ("jobs.csv", "nhefs.csv"))
    baseline = ["treat", "age", "education", "black", "hispanic", "married", "nodegree", "re75"]
    for outcome in ("employed78", "re78"):
        trial = jobs[jobs.experimental == 1]
        answer = trial.groupby("treat")[outcome].mean().diff().iloc[1]
        add("Jobs with survey controls", jobs[[*baseline, outcome]], "treat", outcome, answer, "ATT")
        add("Jobs, trial rows", trial[[*baseline, outcome]], "treat", outcome, answer)
    mail = pd.read_csv(folder / "real" / "hillstrom.csv.gz").drop(columns=["conversion", "spend"])
    means = mail.groupby("segment").visit.mean()
    add(
        "Hillstrom",
        mail,
        "segment",
        "visit",
        {f"{a} vs {b}": means[a] - means[b] for a in means.index for b in means.index},
    )
    twins = pd.read_csv(folder / "real" / "twins.csv.gz")
    add("Twins", twins.drop(columns=["y0", "y1", "y_cf", "Propensity"]), "T", "yf", (twins.y1 - twins.y0).mean())
    later = ["death", "yrdth", "modth", "dadth", "sbp", "dbp", "wt82", "smkintensity82_71"]
    later += [name for name in nhefs.columns if name.startswith(("price", "tax", "hightax")) and "82" in name]
    add("NHEFS", nhefs.dropna(subset="wt82_71").drop(columns=later), "qsmk", "wt82_71", np.nan)
    show("Real data", rows)


def run_paper(folder):
    """All rows are used for fitting and for scoring, as in the paper."""
    data, rows = np.load(folder / "ihdp" / "ihdp_100.npz"), {}
    for name, estimator in {"BLR": cf.BalancingLinear, "BNN-2-2": partial(cf.BalancingNet, (2, 2))}.items():
        results = []
        for replication in range(100):
            x, t, y, effect, _ = ihdp(folder, replication + 1)
            model, seconds = timed(fit, x, t, y, estimator)
            individual = (2 * t - 1) * (y - data["ycf"][replication])
            errors = rms(model.ite() - individual), abs(model.ate() - effect.mean()), rms(model.effect() - effect)
            results.append([*errors, seconds])
        rows[name] = pd.Series(np.mean(results, 0), ["error in ITE", "error in ATE", "root PEHE", "seconds"])
    show("The 2016 estimators", rows)


def run_balance(folder):
    problems = {
        "IHDP 1-5": [ihdp(folder, r) for r in range(1, 6)],
        "confounded": [simulate("confounded", s) for s in range(3)],
    }
    rows = {
        f"{name}, balance={balance}": scores(OURS, group, balance=balance).mean()[["error", "coverage"]]
        for name, group in problems.items()
        for balance in (0, 1, 10)
    }
    show("Balance", rows)


def million(kind):
    problem = simulate(kind, 0, rows=1_000_000, columns=30)
    model, fitting = timed(fit, *problem.training())
    effect, scoring = timed(model.effect, problem.x)
    (lower, upper), bounding = timed(model.effect_interval, problem.x)
    return {
        "fit, s": fitting,
        "effect, s": scoring,
        "effect_interval, s": bounding,
        "peak GB of the run": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "error": rms(effect - problem.effect),
        "coverage": np.mean((lower <= problem.effect) & (problem.effect <= upper)),
    }


def run_million(folder):
    show("A million rows", {kind: million(kind) for kind in ("smooth", "network")})


SECTIONS = {name.removeprefix("run_"): function for name, function in globals().items() if name.startswith("run_")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    for name in (OURS, *PEERS):  # imports happen on first use, and are no part of a fit
        score(name, simulate("null", 0, rows=200))
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.data)
