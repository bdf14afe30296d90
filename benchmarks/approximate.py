"""The samplers beside Pyro's and NumPyro's, whole tables beside DoWhy, and the coverage of error bars.

Times are CPU seconds, on one thread.

python benchmarks/approximate.py [crow] [nonlinear] [rows] [coverage]
"""

import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from exact import timed
from nuts import run_nuts
from pyro import poutine

import ppl_cf as cf
from ppl_cf.inference.convergence import ess
from ppl_cf.models.crow import crow
from ppl_cf.models.homework import homework


def report(name, seconds, effective, mean):
    print(
        f"  {name}: {mean:.4f}, {effective:,.0f} effective draws in {seconds:.3g} s, {effective / seconds:,.0f} a "
        "second"
    )


def crow_by_importance():
    print("The crow, by importance sampling")
    seconds, answer = timed(lambda: cf.SCM(crow).query("W(B=1)", given={"B": 0}, method="importance", seed=0))
    report("ppl_cf", seconds, answer.diagnostics["ess"], answer.mean)

    def observed():
        with poutine.trace() as factual:
            crow()
        pyro.factor("evidence", torch.where(factual.trace.nodes["B"]["value"] == 0, 0.0, -1e4))

    def with_pyro():
        posterior = pyro.infer.Importance(observed, num_samples=2000).run()
        noises = [
            {name: trace.nodes[name]["value"] for name in ("r_C", "r_B", "r_O", "r_W")}
            for trace in posterior.exec_traces
        ]
        worlds = [pyro.do(pyro.condition(crow, noise), {"B": torch.tensor(1)}) for noise in noises]
        chases = torch.stack([poutine.trace(world).get_trace().nodes["W"]["value"] for world in worlds])
        return float(posterior.get_ESS()), float((posterior.get_normalized_weights() * chases).sum())

    pyro.set_rng_seed(0)
    seconds, result = timed(with_pyro)
    report("pyro.infer.Importance", seconds, *result)


def nonlinear_story(seed, size=20):
    """Each variable is a tanh and a sine of two earlier ones, plus normal noise."""
    rng = np.random.default_rng(seed)
    parents = [rng.integers(max(at - 4, 0), at, 2).tolist() if at else [] for at in range(size)]
    weights = rng.uniform(0.6, 1.4, (size, 2)).tolist()

    def mean(at, values, xp=torch):
        first, second = (values[parent] for parent in parents[at]) if at else (xp.zeros(()),) * 2
        return weights[at][0] * xp.tanh(2 * first) + weights[at][1] * xp.sin(second)

    def model():
        values = []
        for at in range(size):
            values.append(pyro.sample(f"X{at}", dist.Normal(mean(at, values), 0.5)))

    return model, mean, parents[-1][0]


def nonlinear(seed):
    model, mean, cause = nonlinear_story(seed)
    row = cf.SCM(model).sample(1, seed=seed).iloc[0]
    given = {name: row[name] for name in row.index[1:-1:2]}
    print(f"20 nonlinear variables, {len(given)} of them observed (story {seed})")
    seconds, answer = timed(lambda: cf.SCM(model).query(f"X19(X{cause}=1)", given=given, seed=0, progress_bar=False))
    report(f"ppl_cf auto ({answer.method})", seconds, answer.diagnostics["ess"], answer.mean)

    def in_numpyro(jnp, numpyro, distributions):
        values = []
        for at in range(20):
            normal = distributions.Normal(mean(at, values, jnp), 0.5)
            values.append(numpyro.sample(f"X{at}", normal, obs=given.get(f"X{at}")))

    def with_nuts():
        draws = run_nuts(in_numpyro, int(answer.diagnostics["ess"])) | given
        factual, other = [draws[f"X{at}"] for at in range(20)], []
        for at in range(20):
            other.append(1.0 if at == cause else mean(at, other, np) + factual[at] - mean(at, factual, np))
        return float(ess(other[-1][None])), float(other[-1].mean())

    seconds, result = timed(with_nuts)
    report("NumPyro's NUTS", seconds, *result)


def rows():
    import networkx as nx
    from dowhy import gcm

    gcm.config.disable_progress_bars()

    class Known(gcm.ml.PredictionModel):
        """Hands DoWhy the true mechanism, so that it pays for no regressor."""

        def __init__(self, parents, mean):
            self.parents, self.mean = parents, mean

        def predict(self, inputs):
            return self.mean(dict(zip(self.parents, torch.from_numpy(inputs.T.copy()), strict=True))).numpy()[:, None]

        def fit(self, *_, **__):
            pass

        def clone(self):
            return self

    def side_by_side(title, model, means, target, action):
        scm = cf.SCM(model)
        graph = nx.DiGraph(scm.graph.subgraph(means))
        table, peer = scm.sample(100_000, seed=0)[list(means)], gcm.InvertibleStructuralCausalModel(graph)
        for name, mean in means.items():
            parents = sorted(graph.predecessors(name))
            known = gcm.AdditiveNoiseModel(Known(parents, mean)) if parents else gcm.EmpiricalDistribution()
            peer.set_causal_mechanism(name, known)
        gcm.fit(peer, table.head(100))
        changes = {name: lambda _, value=value: value for name, value in action.items()}
        works = (
            lambda: scm.query(target, do=action, given=table).mean,
            lambda: gcm.counterfactual_samples(peer, changes, observed_data=table)[target],
        )
        ours, theirs = zip(*([timed(work) for work in works] for _ in range(15)), strict=True)
        medians = [np.median([seconds for seconds, _ in runs]) for runs in (ours, theirs)]
        gap = (ours[0][1] - theirs[0][1]).abs().max()
        print(f"  {title}: ppl_cf {medians[0]:.3f} s, DoWhy {medians[1]:.3f} s, largest gap {gap:.0e}")

    print("100,000 fully observed rows (median of 15)")
    linear = {"X": None, "H": lambda v: 0.5 * v["X"], "Y": lambda v: 0.7 * v["X"] + 0.4 * v["H"]}
    side_by_side("homework", homework, linear, "Y", {"H": 2.0})
    model, mean, _ = nonlinear_story(0)
    means = {f"X{at}": lambda v, at=at: mean(at, {int(name[1:]): x for name, x in v.items()}) for at in range(20)}
    side_by_side("20 nonlinear variables", model, means, "X19", {"X3": 1.0})


def coverage():
    print("Share of 200 seeds in which the mean, give or take 1.96 mcse, holds the truth (2,000 draws)")
    cases = [(crow, "W(B=1)", {"B": 0}, 0.79435268), (homework, "Y(H=2)", {"Y": 1.5}, 2.3 - 0.4 * 1.5 * 0.85 / 1.97)]
    for model, target, given, truth in cases:
        scm = cf.SCM(model)
        for method in ("importance", "mcmc"):
            answers = [
                scm.query(target, given=given, method=method, num_samples=2000, seed=seed) for seed in range(200)
            ]
            share = np.mean([abs(answer.mean - truth) <= 1.96 * answer.mcse for answer in answers])
            print(f"  {model.__name__}, {method}: {share:.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    cf.SCM(crow).query("W", method="importance")  # so that nobody pays for imports
    parts = {
        "crow": crow_by_importance,
        "nonlinear": lambda: [nonlinear(seed) for seed in (0, 1)],
        "rows": rows,
        "coverage": coverage,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
