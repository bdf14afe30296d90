"""SCM.from_data beside DoWhy-GCM's automatic assignment. Times are CPU seconds on one thread.

python benchmarks/learned.py {accuracy,published,growth,checks,real} [--seeds 3] [--data FOLDER]
"""

import argparse
import resource
import time
import warnings
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from learned_problems import OWN, PUBLISHED, Problem, networks

import ppl_cf as cf
from ppl_cf import SCM  # now, so that importing is not timed

FIRST_SEED = 1000  # lower seeds were used in development


def timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def learn(graph, table):
    return SCM.from_data(graph, table, noise="monotone", seed=0, progress_bar=False)


def with_dowhy(graph, table):
    from dowhy import gcm

    model = gcm.InvertibleStructuralCausalModel(graph)
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    return model


def draw(problem, seed, rows=None):
    rng = np.random.default_rng(FIRST_SEED + seed)
    return nx.DiGraph(problem.edges), problem.table(problem.noise(rows or problem.rows, rng)), rng


def fresh_units(problem, table, cause, count, rng):
    """New rows, a value of the cause for each between its 10% and 90% quantiles, and what that would have made them."""
    noise, action = problem.noise(count, rng), table[cause].quantile(rng.uniform(0.1, 0.9, count)).to_numpy()
    return problem.table(noise), action, problem.table(noise, {cause: action})


def ask(scm, targets, cause, action, rows):
    return scm.query(targets, do={cause: pd.Series(action)}, given=rows, seed=0, progress_bar=False)


def accuracy(options):
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    print("| Graph | Error | DoWhy | Ratio | Worst ratio | Coverage | Fit | DoWhy |")
    for name in options.graphs:
        problem, runs = OWN[name], []
        for seed in range(1 if len(problem.mechanisms) > 5 else options.seeds):
            graph, table, rng = draw(problem, seed)
            (seconds, scm), (their_seconds, model) = (timed(lambda: fit(graph, table)) for fit in (learn, with_dowhy))  # noqa: B023
            ours, theirs, covered = [], [], []
            for cause in (name for name in ("x", "price", "v2", "v8", "v14") if name in table):
                rows, action, truth = fresh_units(problem, table, cause, 200, rng)
                targets = [column for column in table if column in nx.descendants(graph, cause)]
                # DoWhy calls the action on each row in turn.
                setting = {cause: lambda _, values=iter(action): next(values)}  # noqa: B008
                other = gcm.counterfactual_samples(model, setting, observed_data=rows)
                assert np.allclose(other[cause], action)
                for target, answer in zip(targets, ask(scm, targets, cause, action, rows), strict=True):
                    lower, upper = answer.interval(0.9, of="unit")
                    ours.append((answer.mean - truth[target]) / table[target].std())
                    theirs.append((other[target] - truth[target]) / table[target].std())
                    covered.append(truth[target].between(lower, upper))
            error, their_error = (np.sqrt(np.mean(np.square(each))) for each in (ours, theirs))
            runs.append((error, their_error, error / their_error, np.mean(covered), seconds, their_seconds))
        error, their_error, _, coverage, seconds, their_seconds = np.mean(runs, axis=0)
        worst = max(run[2] for run in runs)
        print(
            f"| {name} | {error:.3f} | {their_error:.3f} | {error / their_error:.2f} | {worst:.2f} "
            f"| {coverage:.2f} | {seconds:.1f} s | {their_seconds:.1f} s |",
            flush=True,
        )


def published(options):
    print("| Graph | First descendant | All descendants | Best published |")
    for name, (best, mechanisms) in PUBLISHED.items():
        problem, runs = Problem(mechanisms, rows=5000), []
        for seed in range(options.seeds):
            graph, table, rng = draw(problem, seed)
            scm, first, every = learn(graph, table), [], []
            for cause in (column for column in table if graph.out_degree(column)):
                rows, action, truth = fresh_units(problem, table, cause, 2000, rng)
                targets = [column for column in table if column in nx.descendants(graph, cause)]
                answers = zip(targets, ask(scm, targets, cause, action, rows), strict=True)
                errors = [((answer.mean - truth[target]) ** 2).mean() for target, answer in answers]
                first.append(errors[0])
                every.append(np.mean(errors))
            runs.append((np.mean(first), np.mean(every)))
        print("| {} | {:.4f} | {:.4f} | {} |".format(name, *np.median(runs, axis=0), best), flush=True)


def growth(_):
    problem = OWN["additive"]
    graph, table, rng = draw(problem, 0)
    scm, rows = learn(graph, table), problem.table(problem.noise(100_000, rng))
    seconds, _ = timed(lambda: scm.query("y(x=0.5)", given=rows, progress_bar=False).interval())
    print(f"100,000 rows answered: {seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    for count in (2000, 20_000, 200_000):
        graph, table, _ = draw(problem, 0, count)
        print(f"4 columns, {count:,} rows: {timed(lambda: learn(graph, table))[0]:.1f} s", flush=True)  # noqa: B023
    for count in (10, 100):
        graph, table, _ = draw(networks(count, 1, "added"), 0)
        print(f"{count} columns, 2,000 rows: {timed(lambda: learn(graph, table))[0]:.1f} s", flush=True)  # noqa: B023


def checks(options):
    """How often a check fails with a column added that is no parent, and names an edge that is taken out."""
    alarms, found = [], []
    for problem in (problem for problem in OWN.values() if "m" in problem.mechanisms):
        for seed in range(options.seeds):
            graph, table, rng = draw(problem, seed)
            graph.add_edge("z", "other")
            table["other"] = table.z + rng.normal(size=len(table))
            alarms.append(learn(graph, table).check().notes)
            if not seed:
                graph.remove_edge("x", "y")
                found.append(learn(graph, table).check().table.loc["y", "missing parent"] == "x")
    print(f"Right graphs flagged: {sum(map(bool, alarms))} of {len(alarms)}", *filter(None, alarms), sep="\n")
    print(f"Missing edges named: {sum(found)} of {len(found)}")


def real(options):
    for file, treatment, outcome, covariates in (
        ("nhefs", "qsmk", "wt82_71", "sex race age education smokeintensity smokeyrs exercise active wt71"),
        ("pension", "e401", "net_tfa", "age inc educ fsize marr twoearn pira hown"),
    ):
        names = covariates.split()
        table = pd.read_csv(options.data / "real" / f"{file}.csv")[[*names, treatment, outcome]].dropna()
        graph = nx.DiGraph([*((name, end) for name in names for end in (treatment, outcome)), (treatment, outcome)])
        contrast = f"{outcome}({treatment}=1) - {outcome}({treatment}=0)"
        averages = learn(graph, table).query(contrast, given=table, seed=0, progress_bar=False).draws.mean(axis=1)
        model = cf.EffectModel(seed=0, progress_bar=False).fit(table, treatment=treatment, outcome=outcome)
        figures = averages.mean(), *np.quantile(averages, [0.05, 0.95]), model.ate(), *model.ate_interval()
        print("| {} | {:.2f} ({:.2f} to {:.2f}) | {:.2f} ({:.2f} to {:.2f}) |".format(file, *figures), flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, published, growth, checks, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--graphs", nargs="+", choices=OWN, default=list(OWN), help="for accuracy")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="for real: a folder with real/nhefs.csv and real/pension.csv")
    warnings.simplefilter("ignore")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
