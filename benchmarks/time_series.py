"""Long stories beside NumPyro's NUTS and a particle filter in NumPy. CPU seconds, one thread.

python benchmarks/time_series.py [nonlinear] [counts] [linear] [epidemic] [coverage]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from exact import timed
from nuts import run_nuts
from scipy import stats

import ppl_cf as cf
from ppl_cf.inference.convergence import ess
from ppl_cf.models.epidemic import PEOPLE, epidemic

LAG = 3  # steps from the action to the target
FILTERS, PARTICLES = 32, 1024


class Series(NamedTuple):
    """A hidden level with normal noise of 0.5. The functions take the array library or its distributions first."""

    drift: Callable
    measure: Callable
    log_likelihood: Callable  # by hand, for the NumPy filter

    def model(self, steps):
        level = torch.tensor(0.0)
        for at in range(steps):
            action = pyro.sample(f"a{at}", dist.Bernoulli(0.5))
            level = pyro.sample(f"x{at}", dist.Normal(self.drift(torch, level) + 0.5 * action, 0.5))
            pyro.sample(f"y{at}", self.measure(torch, dist, level))


NONLINEAR = Series(
    lambda xp, x: 1.2 * xp.tanh(x), lambda _, d, x: d.Normal(x, 0.3), lambda x, y: -0.5 * ((y - x) / 0.3) ** 2
)
LINEAR = NONLINEAR._replace(drift=lambda _, x: 0.8 * x)
COUNTS = Series(LINEAR.drift, lambda xp, d, x: d.Poisson(xp.exp(x)), lambda x, y: y * x - np.exp(x))


class Case:
    """What would the level have been, some steps after one action, had that been the other one?"""

    def __init__(self, series, steps, at):
        self.series, self.steps, self.at = series, steps, at
        unit = self.scm().sample(1, seed=steps).iloc[0]
        self.given = {name: float(value) for name, value in unit.items() if name[0] != "x"}
        self.actions, self.seen = (np.array([self.given[f"{name}{t}"] for t in range(steps)]) for name in "ay")
        self.target = f"x{at + LAG}(a{at}={1 - self.actions[at]:.0f})"

    def scm(self):
        return cf.SCM(self.series.model, model_args=(self.steps,))

    def counterfactual(self, levels):
        """From draws of the levels between the action and the target, by step."""
        gap = 0.5 - self.actions[self.at]
        for level in levels[:-1]:
            gap = self.series.drift(np, level + gap) - self.series.drift(np, level)
        return levels[-1] + gap

    def by_nuts(self, draws):
        def vectorised(jnp, numpyro, d):
            levels = numpyro.sample("x", d.ImproperUniform(d.constraints.real, (), (self.steps,)))
            means = self.series.drift(jnp, jnp.concatenate([jnp.zeros(1), levels[:-1]])) + 0.5 * self.actions
            numpyro.factor("steps", d.Normal(means, 0.5).log_prob(levels).sum())
            numpyro.sample("y", self.series.measure(jnp, d, levels), obs=self.seen)

        values = self.counterfactual(run_nuts(vectorised, draws)["x"].T[self.at : self.at + LAG + 1])
        return values.mean(), values.std() / np.sqrt(ess(values[None]))

    def one_filter(self, rng):
        level, kept, log_evidence = np.zeros(PARTICLES), [], 0.0
        for at in range(self.steps):
            level = self.series.drift(np, level) + 0.5 * (self.actions[at] + rng.standard_normal(PARTICLES))
            picks, gain = resample(self.series.log_likelihood(level, self.seen[at]), rng)
            kept += [level] * (self.at <= at <= self.at + LAG)
            level, kept, log_evidence = level[picks], [values[picks] for values in kept], log_evidence + gain
        return self.counterfactual(kept).mean(), log_evidence


def resample(log_weights, rng):
    totals = np.exp(log_weights - log_weights.max()).cumsum()
    levels = (np.arange(len(totals)) + rng.random()) / len(totals)
    return totals.searchsorted(levels * totals[-1]), log_weights.max() + np.log(totals[-1])


def by_filters(one_filter):
    """The mean of independent filters, each weighed by its evidence, and its error."""
    rng = np.random.default_rng(0)
    means, log_evidence = np.array([one_filter(rng) for _ in range(FILTERS)]).T
    weights = np.exp(log_evidence - log_evidence.max())
    mean = np.average(means, weights=weights)
    return mean, np.linalg.norm(weights * (means - mean)) / weights.sum()


def ours(title, ask):
    seconds, answer = timed(ask)
    print(f"{title}\n  ppl_cf ({answer.method}): {answer.mean:.4f} +/- {answer.mcse:.4f} in {seconds:.2f} s")
    return answer


def peer(name, work, answer, scales=False):
    """A filter's time goes with the inverse square of its error. NUTS is run for as many draws as ours are worth."""
    seconds, (mean, error) = timed(work)
    apart = abs(mean - answer.mean) / np.hypot(error, answer.mcse)
    scaled = f", so {seconds * (error / answer.mcse) ** 2:.2f} s at our error" * scales
    print(f"  {name}: {mean:.4f} +/- {error:.4f} in {seconds:.2f} s{scaled}; {apart:.1f} errors apart", flush=True)


def side_by_side(title, series, lengths, nuts=True):
    for steps in lengths:
        for at in (2, steps - LAG - 2):
            case = Case(series, steps, at)
            answer = ours(f"{title}, {steps} steps, action at {at}", partial(ask, case, 0))
            if nuts:
                peer("NumPyro's NUTS", partial(case.by_nuts, int(answer.diagnostics["ess"])), answer)
            peer("NumPy filter", partial(by_filters, case.one_filter), answer, scales=True)


def ask(case, seed, **options):
    return case.scm().query(case.target, given=case.given, seed=seed, progress_bar=False, **options)


def epidemic_filter(reports, rng, count=PARTICLES):
    """The infections in all, with the closure a week earlier. Both worlds draw from the same uniform numbers."""
    contact, closures = rng.lognormal(-0.8, 0.3, count), np.array([[18], [11]])
    susceptible, ill, log_evidence = np.full((2, count), PEOPLE - 5), np.full((2, count), 5), 0.0
    for day, reported in enumerate(reports):
        chance = -np.expm1(-np.where(day < closures, 1, 0.3) * contact * ill / PEOPLE)
        infected = stats.binom.ppf(rng.random(count), susceptible, chance)
        susceptible, ill = susceptible - infected, ill + infected - stats.binom.ppf(rng.random(count), ill, 0.2)
        picks, gain = resample(stats.binom.logpmf(reported, infected[0], 0.5), rng)
        contact, susceptible, ill, log_evidence = (
            contact[picks],
            susceptible[:, picks],
            ill[:, picks],
            log_evidence + gain,
        )
    return PEOPLE - 5 - susceptible[1].mean(), log_evidence


def outbreak():
    unit = cf.SCM(epidemic).sample(1, given={"contact": 0.45}, seed=0)
    reports = [float(np.ravel(unit[f"reported_{day}"])[0]) for day in range(30)]
    answer = ours(
        "Epidemic with an unknown rate, 30 days",
        lambda: cf.SCM(epidemic, noise="monotone").query(
            "sum(infections(closure=11))", given={"reports": reports}, seed=0, progress_bar=False
        ),
    )
    peer("NumPy filter", partial(by_filters, partial(epidemic_filter, reports)), answer, scales=True)


def coverage(seeds=60):
    print(f"Share of {seeds} seeds in which the mean, give or take 1.96 mcse, holds the truth (linear, 40 steps)")
    case = Case(LINEAR, 40, 2)
    root = np.tril(0.8 ** abs(np.subtract.outer(np.arange(40), np.arange(40))))
    prior, covariance = root @ (0.5 * case.actions), 0.25 * root @ root.T
    levels = prior + covariance @ np.linalg.solve(covariance + 0.09 * np.eye(40), case.seen - prior)
    truth = case.counterfactual(levels[2 : 3 + LAG])
    for method in ("hmc", "smc"):
        answers = [ask(case, seed, method=method) for seed in range(seeds)]
        errors = np.array([(answer.mean - truth) / answer.mcse for answer in answers])
        print(f"  {method}: {np.mean(abs(errors) <= 1.96):.2f}; in errors, {errors.mean():.2f} +/- {errors.std():.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warm = Case(NONLINEAR, 6, 0)  # so that nobody pays for imports
    ask(warm, 0, method="hmc")
    parts = {
        "nonlinear": partial(side_by_side, "Nonlinear", NONLINEAR, (100, 1000)),
        "counts": partial(side_by_side, "Poisson counts", COUNTS, (200,)),
        "linear": partial(side_by_side, "Linear", LINEAR, (200, 500, 1000), nuts=False),
        "epidemic": outbreak,
        "coverage": coverage,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
