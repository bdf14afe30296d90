"""Published Bayesian networks: posteriors against pgmpy's, then random counterfactuals under monotone noise.

python benchmarks/networks.py DATA_FOLDER [NAME ...]
"""

import sys
import time
from pathlib import Path

import networkx as nx
import numpy as np
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader

import ppl_cf as cf

QUERIES = 30


def questions(scm, rng):
    """Evidence on 30% of the variables, and an action on a random ancestor of a random target."""
    graph = scm.graph
    effects = [name for name in graph if graph.in_degree(name)]
    for _, row in scm.sample(QUERIES, seed=0).iterrows():
        target = str(rng.choice(effects))
        cause = str(rng.choice(sorted(nx.ancestors(graph, target))))
        seen = rng.choice([name for name in graph if name != target], round(0.3 * len(graph)), replace=False)
        others = [state for state in scm.model.states[cause] if state != row[cause]]
        yield target, {cause: str(rng.choice(others))}, row[seen].to_dict()


def main():
    for path in sorted((Path(sys.argv[1]) / "networks").glob("*.bif")):
        if sys.argv[2:] and path.stem not in sys.argv[2:]:
            continue
        network = BIFReader(path).get_model()
        scm, peer = cf.SCM.from_network(network, noise="monotone"), VariableElimination(network)
        gaps, seconds, outcomes = [], [], []
        for target, action, given in questions(scm, np.random.default_rng(0)):
            expected = peer.query([target], given, show_progress=False).values
            gaps.append(np.abs(scm.query(target, given=given).probs.to_numpy() - expected).max())
            start = time.process_time()
            try:
                answer = scm.query(target, do=action, given=given, seed=0, progress_bar=False)
                outcomes.append("exact" if answer.is_exact else "sampled")
            except cf.Error as error:
                outcomes.append(type(error).__name__)
            seconds.append(time.process_time() - start)
        counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
        timing = f"median {np.median(seconds):.3f} s, longest {max(seconds):.2f} s"
        print(f"{path.stem}: {len(network)} variables, gap to pgmpy {max(gaps):.0e}; {counts}; {timing}", flush=True)


if __name__ == "__main__":
    main()
