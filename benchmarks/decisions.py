"""Measure doses, assignments, held-out checks and sensitivity, and print the tables in Markdown.

    OMP_NUM_THREADS=1 python benchmarks/decisions.py DATA [SECTION ...]

DATA is a folder laid out as docs/benchmarks-decisions.md describes. Times are CPU seconds.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from decisions_peers import DOSE_PEERS
from decisions_problems import RESPONSES, hidden_confounder, ihdp_dose, observational, simulate_dose
from effects import OURS, fit, rms, show, timed
from effects_peers import causal_forest
from effects_problems import simulate

import ppl_cf as cf

DOSE_SEEDS = (1, 2)  # the defaults were chosen on seed 0
FITS, TABLES_A_FIT = 20, 10
VARYING = ("smooth", "piecewise", "dense", "radial", "confounded", "faint", "network", "skewed", "additive")


def fit_table(table, **roles):
    return cf.EffectModel(seed=0, progress_bar=False).fit(table, **roles)


def score_curves(problem):
    model, seconds = timed(fit, problem.x, problem.dose, problem.y)
    x, doses = problem.test_x.repeat(len(problem.grid), 0), np.tile(problem.grid, len(problem.test_x))
    truth, some = problem.curves.ravel(), slice(None, None, 7)  # intervals cost far more than means
    lower, upper = model.expected_interval(x[some], treatment=doses[some])
    covered = (lower <= truth[some]) & (truth[some] <= upper)
    return {"error": rms(model.expected(x, treatment=doses) - truth), "coverage": covered.mean(), "seconds": seconds}


def score_peer(name, kind, seed):
    problem = simulate_dose(kind, seed)
    curves, seconds = timed(DOSE_PEERS[name], problem)
    return rms(curves - problem.curves), seconds


def run_ihdp(folder):
    scores = pd.DataFrame([score_curves(ihdp_dose(folder, split)) for split in range(50)])
    show("IHDP with a dose", {"all 50 splits": scores.mean(), "splits 4-50": scores[3:].mean(), "most": scores.max()})


def run_doses(folder):
    rows, seconds = {}, []
    for kind in RESPONSES:
        ours = pd.DataFrame([score_curves(simulate_dose(kind, seed)) for seed in DOSE_SEEDS]).mean()
        peers = {name: np.mean([score_peer(name, kind, seed) for seed in DOSE_SEEDS], 0) for name in DOSE_PEERS}
        errors = {name: error for name, (error, _) in peers.items()}
        ratio = ours.error / min(errors.values())
        rows[kind] = {OURS: ours.error, **errors, "ratio to best": ratio, "our coverage": ours.coverage}
        seconds.append({OURS: ours.seconds} | {name: time for name, (_, time) in peers.items()})
    show("Dose simulations", rows | {"seconds": pd.DataFrame(seconds).mean()})


def holds(interval, truth):
    return np.mean((interval.lower <= truth) & (truth <= interval.upper))


def check_once(model, table, effect):
    """Against the truth in those same rows."""
    assignment = model.assign(table, cost=0.5, budget=0.3)
    check, order = model.evaluate(table, assignment), np.argsort(model.effect(table))
    fifths = [part.mean() for part in np.split(effect[order], check.calibration["rows"].cumsum()[:-1])]
    return {
        "rejects at 5%": check.heterogeneity_p < 0.05,
        "average covered": holds(check.ate, effect.mean()),
        "fifths covered": holds(check.calibration, fifths),
        "Qini at half covered": holds(check.qini.loc[0.5], effect[order[len(order) // 2 :]].sum() / len(order)),
        "value covered": holds(check.value, (assignment * effect).mean()),
    }


def run_evaluate(folder):
    rows = {}
    for name, slope, clusters in ("constant", 0, None), ("varying", 0.5, None), ("constant, 50 clusters", 0, 50):
        rng, checks = np.random.default_rng(0), []
        for _ in range(FITS):
            table, _ = observational(rng, 1000, slope, clusters)
            model = fit_table(table, treatment="t", outcome="y", cluster=clusters and "cluster")
            checks += [check_once(model, *observational(rng, 1000, slope, clusters)) for _ in range(TABLES_A_FIT)]
        rows[name] = pd.DataFrame(checks).mean()
    show("Held-out checks", rows)


def regret(treated, gain, budget):
    return (np.sort(gain)[-int(budget * len(gain)) :].clip(min=0).sum() - gain[treated].sum()) / len(gain)


def run_assign(folder):
    rows = {}
    for kind in VARYING:
        problem = simulate(kind, seed=3)
        (x, t, y), new, effect = problem.training(), problem.x[problem.test], problem.effect[problem.test]
        model, forest = fit(x, t, y), causal_forest(x.to_numpy(), t, y)(new.to_numpy())[0]
        regrets = []
        for cost, budget in (np.median(effect), 1.0), (0, 0.3):
            theirs = (forest > cost) & (forest >= np.quantile(forest, 1 - budget))
            choices = model.assign(new, cost, budget) == 1, theirs
            regrets.append([regret(treated, effect - cost, budget) for treated in choices])
        ours, peer = np.mean(regrets, 0)
        rows[kind] = {OURS: ours, "causal forest": peer, "ratio": ours / peer}
    show("Regret", rows)


def run_hillstrom(folder):
    table = pd.read_csv(folder / "real" / "hillstrom.csv.gz").drop(columns=["conversion", "spend"])
    table = table.sample(frac=1, random_state=0)
    model, held_out = fit_table(table[:32_000], treatment="segment", outcome="visit"), table[32_000:]
    check = model.evaluate(held_out, model.assign(held_out, budget=0.3))
    value = {"predicted": check.predicted_value, **check.value._asdict()}
    show("Hillstrom", {"visits for each 100 customers": pd.Series(value) * 100})
    rows = held_out[:10_000]
    show("Seconds on Hillstrom", {"10,000 rows": time_calls(model, rows, "recency", treated="Mens E-Mail")})


def time_calls(model, rows, column, **arms):
    return {
        "ratio": timed(model.ate_interval, rows, scale="ratio", **arms)[1],
        "effects_by": timed(model.effects_by, column, rows, **arms)[1],
        "assign": timed(model.assign, rows, budget=0.3)[1],
        "evaluate": timed(model.evaluate, rows, model.assign(rows, budget=0.3))[1],
    }


def run_sensitivity(folder):
    covariates = ["age", "inc", "educ", "fsize", "marr", "twoearn", "pira", "hown"]
    table = pd.read_csv(folder / "real" / "pension.csv")
    model = fit_table(table, treatment="e401", outcome="net_tfa", covariates=covariates)
    result, seconds = timed(model.sensitivity)
    lower, upper = result.bounds(0.04, 0.03)
    ours = {"ATE": result.ate, "robustness value": result.robustness_value, "lower": lower, "upper": upper}
    show("Pension", {OURS: ours | {"seconds": seconds}})
    rows = {}
    for strength in (0.3, 0.8):
        held = []
        for seed in range(10):
            table, effect, shares = hidden_confounder(np.random.default_rng(seed), 1500, strength)
            result = fit_table(table, treatment="t", outcome="y").sensitivity()
            intervals = result.bounds(0, 0), result.bounds(*shares)
            held.append([*shares, *(lower <= effect <= upper for lower, upper in intervals)])
        names = ["outcome share", "treatment share", "held by the interval", "held by the bounds"]
        rows[f"strength {strength}"] = dict(zip(names, np.mean(held, 0), strict=True))
    show("A planted confounder", rows)


def run_speed(folder):
    rng = np.random.default_rng(0)
    (table, _), (rows, _) = observational(rng, 10_000, 0.5), observational(rng, 10_000, 0.5)
    model = fit_table(table.assign(y=table.y + 10), treatment="t", outcome="y")
    arms = time_calls(model, rows, "x0") | {"sensitivity": timed(lambda: repr(model.sensitivity()))[1]}
    problem, doses = simulate_dose("best dose", 1, 10_000), {"treated": 0.7, "control": 0.3}
    model, seconds = timed(fit, problem.x, problem.dose, problem.y)
    dose = {
        "fit": seconds,
        "effect_interval": timed(model.effect_interval, **doses)[1],
        "effects_by": timed(model.effects_by, 0, **doses)[1],
        "counterfactual": timed(model.counterfactual, treated=0.7)[1],
    }
    show("Seconds on 10,000 rows", {"two arms": arms, "a dose": dose})


RUNS = run_sensitivity, run_hillstrom, run_speed, run_evaluate, run_assign, run_doses, run_ihdp
SECTIONS = {run.__name__.removeprefix("run_"): run for run in RUNS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    arguments = parser.parse_args()
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.data)
