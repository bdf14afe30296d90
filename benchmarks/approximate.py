"""The samplers beside Pyro's, whole tables beside DoWhy, and the coverage of error bars. CPU seconds, one thread.

python benchmarks/approximate.py [crow] [nonlinear] [rows] [coverage]
"""

import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from exact import timed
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

    def mean(at, values):
        first, second = (values[parent] for parent in parents[at]) if at else (torch.tensor(0.0),) * 2
        return weights[at][0] * torch.tanh(2 * first) + weights[at][1] * torch.sin(second)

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

    def with_nuts():
        data = {name: torch.tensor(value, dtype=torch.float32) for name, value in given.items()}
        chain = pyro.infer.MCMC(pyro.infer.NUTS(pyro.condition(model, data)), 400, 200, disable_progbar=True)
        chain.run()
        factual, other = [(chain.get_samples() | data)[f"X{at}"] for at in range(20)], []
        for at in range(20):
            other.append(torch.tensor(1.0) if at == cause else mean(at, other) + factual[at] - mean(at, factual))
        return float(ess(other[-1].numpy()[None])), float(other[-1].mean())

    pyro.set_rng_seed(0)
    seconds, result = timed(with_nuts)
    report("Pyro's NUTS", seconds, *result)


def rows():
    import networkx as nx
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    table = cf.SCM(homework).sample(100_000, seed=0)[["X", "H", "Y"]]
    peer = gcm.InvertibleStructuralCausalModel(nx.DiGraph([("X", "H"), ("X", "Y"), ("H", "Y")]))
    peer.set_causal_mechanism("X", gcm.EmpiricalDistribution())
    for name, slopes in (("H", [0.5]), ("Y", [0.4, 0.7])):
        regressor = gcm.ml.create_linear_regressor_with_given_parameters(np.array(slopes))
        peer.set_causal_mechanism(name, gcm.AdditiveNoiseModel(regressor))
    gcm.fit(peer, table.head(100))
    scm, expected = cf.SCM(homework), table["Y"] + 0.4 * (2 - table["H"])
    print("100,000 fully observed rows of the homework story (median of 7)")
    for name, work in (
        ("ppl_cf", lambda: scm.query("Y(H=2)", given=table).mean),
        ("DoWhy", lambda: gcm.counterfactual_samples(peer, {"H": lambda _: 2}, observed_data=table)["Y"]),
    ):
        times, answers = zip(*(timed(work) for _ in range(7)), strict=True)
        print(f"  {name}: {np.median(times):.3f} s, largest error {(answers[0] - expected).abs().max():.0e}")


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
