"""Exact counterfactuals beside a hand-built twin network in pyAgrum and pgmpy, and Pyro's own enumeration.

Every answer is checked against ours. Times are CPU seconds on one thread, and medians over the stories.

    python benchmarks/exact.py [--shapes window tree] [--sizes 10 100] [--growth]
"""

import argparse
import gc
import resource
import time
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from families import SHAPES, Family
from pyro.ops.indexing import Vindex

import ppl_cf as cf

ROWS = 1000


def timed(work):
    gc.collect()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def ours(family):
    scm, action = cf.SCM(family.pyro_model()), {f"X{at}": value for at, value in family.action.items()}
    return lambda given: scm.query(f"X{len(family.parents) - 1}", do=action, given=given, progress_bar=False).mean


def with_pyagrum(family, engine):
    import pyagrum as gum

    gum.setNumberOfThreads(1)
    network, target = gum.BayesNet(), f"C{len(family.parents) - 1}"
    tables = list(family.twin_tables())
    for name, _, _ in tables:  # all before any arc, which is many times quicker
        network.add(gum.RangeVariable(name, "", 0, family.size - 1))
    for name, parents, table in tables:
        for parent in reversed(parents):
            network.addArc(parent, name)
        network.cpt(name).fillWith(table.ravel().tolist())
    inference = getattr(gum, engine)(network)
    inference.addTarget(target)

    def ask(given):
        inference.updateEvidence(given)
        return inference.posterior(target).toarray() @ np.arange(family.size)

    return ask


def with_pgmpy(family):
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    network, size, target = DiscreteBayesianNetwork(), family.size, f"C{len(family.parents) - 1}"
    for name, parents, table in family.twin_tables():
        network.add_node(name)
        network.add_edges_from((parent, name) for parent in parents)
        network.add_cpds(
            TabularCPD(name, size, table.reshape(-1, size).T, parents or None, [size] * len(parents) or None)
        )
    inference = VariableElimination(network)
    return lambda given: inference.query([target], given, show_progress=False).values @ np.arange(size)


def with_pyro(family):
    tables = [(name, parents, torch.tensor(table)) for name, parents, table in family.twin_tables()]

    def model(given):
        values = {}
        for name, parents, table in tables:
            probs = Vindex(table)[(*(values[parent] for parent in parents), slice(None))]
            seen = torch.tensor(given[name]) if name in given else None
            values[name] = pyro.sample(name, dist.Categorical(probs), obs=seen, infer={"enumerate": "parallel"})

    def ask(given):
        marginals = pyro.infer.TraceEnum_ELBO(max_plate_nesting=0).compute_marginals(model, lambda _: None, given)
        return float(marginals[tables[-1][0]].probs @ torch.arange(family.size).double())

    return ask


# Each peer, with the largest story that it is run on: Pyro runs out of tensor axes, and pgmpy takes minutes.
PEERS = {
    "pyAgrum lazy": (partial(with_pyagrum, engine="LazyPropagation"), 1000),
    "pyAgrum elimination": (partial(with_pyagrum, engine="VariableElimination"), 1000),
    "pgmpy": (with_pgmpy, 10),
    "Pyro": (with_pyro, 10),
}


def measure(build, family, rows, repeats):
    """Seconds to the first answer, the median for each further one, the answers, and the function that gave them."""
    records = rows.head(1 + repeats).to_dict("records")
    first, (ask, answer) = timed(lambda: (ask := build(family), ask(records[0])))
    times, answers = zip(*(timed(partial(ask, record)) for record in records[1:]), strict=True)
    return first, np.median(times), np.array([answer, *answers]), ask


def side_by_side(shape, n, seed):
    family = Family.random(shape, n, seed)
    rows = family.rows(ROWS, seed)
    first, further, expected, ask = measure(ours, family, rows, repeats=8)
    table, answers = timed(partial(ask, rows))
    np.testing.assert_allclose(answers.iloc[:9], expected, atol=1e-9)
    yield shape, n, "ppl_cf", first, further, table, 0.0
    for name, (build, largest) in PEERS.items():
        if n <= largest:
            first, further, answers, _ = measure(build, family, rows, repeats=8 if n <= 100 and "Agrum" in name else 3)
            # The peers take rows one at a time, so a table costs one further query for each distinct row.
            yield (
                shape,
                n,
                name,
                first,
                further,
                further * len(rows.drop_duplicates()),
                np.abs(answers - expected[: len(answers)]).max(),
            )


def growth():
    ours(small := Family.random("window", 10, 0))(small.rows(1, 0))  # so that the first does not pay for imports
    for n, count in ((1_000, 1), (10_000, 1), (100, 100_000), (100, 1_000_000)):
        family = Family.random("window", n, 0)
        rows = family.rows(count, 0)
        seconds, _ = timed(lambda family=family, rows=rows: ours(family)(rows))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"n = {n:,}, {count:,} rows: {seconds:.2f} s; the process has peaked at {peak:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 100, 1000])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="one story for each")
    parser.add_argument("--growth", action="store_true", help="time ours alone, on larger stories and tables")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.growth:
        return growth()
    list(side_by_side("tree", 6, 0))  # so that nobody pays for imports
    gc.freeze()  # nor waits for the collector to walk them before each timing
    results = [row for case in product(options.shapes, options.sizes, options.seeds) for row in side_by_side(*case)]
    table = pd.DataFrame(results, columns=["shape", "n", "tool", "first", "further", f"{ROWS} rows", "largest gap"])
    summary = dict.fromkeys(table.columns[3:], "median") | {"largest gap": "max"}
    print(table.groupby(["shape", "n", "tool"], sort=False).agg(summary).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
