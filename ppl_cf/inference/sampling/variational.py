"""Abduction by stochastic variational inference, checked and corrected by importance weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from tqdm import tqdm

from ppl_cf.errors import Error
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.sampling.budget import Budget
from ppl_cf.inference.sampling.guide import PREFIX, Guide
from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.population import obstacle_to_chains, posterior_population
from ppl_cf.inference.sampling.weighing import cross_checked, weigh
from ppl_cf.inference.task import Plan, Task
from ppl_cf.progress import expect

STEPS = 100


def plan(task: Task) -> Plan | Error:
    budget = Budget.of(task)

    def run(groups: np.ndarray, bar: tqdm) -> Estimate:
        return budget.in_chunks(
            groups, budget.draws, lambda space, count: svi(space, count, budget.least_ess, bar), bar
        )

    return obstacle_to_chains(budget.whole) or budget.plan(run)


def svi(space: NoiseSpace, draws: int, least_ess: float, bar: tqdm) -> Estimate:
    """Fit a mixture to the posterior of the noise, then draw from it and weigh the draws."""
    particles = 512 if space.problem.structure.batched and space.cases <= 16 else 96
    population = posterior_population(space, max(particles, 128), bar)
    # No plates: theirs is a global list of axes, and would shift those of the user's own plates.
    guide, shape = Guide(population), (particles, space.cases)

    def model() -> None:
        drawn = pyro.sample("noise", dist.ImproperUniform(dist.constraints.real, shape, (space.dimension,)))
        points, log_prior = guide.to_noise(drawn)
        with poutine.block():
            log_likelihood, violation = space.likelihood(points)
        pyro.factor("evidence", torch.from_numpy(np.where(violation > 0, -np.inf, log_prior + log_likelihood).T))

    def guide_model() -> None:
        pyro.sample("noise", guide.distribution().expand(shape))

    elbo: list[float] = []

    def wake_loss(model: Any, guide_model: Any) -> torch.Tensor:
        # The usual gradient of the ELBO needs a smooth likelihood, and gives a guide that is too narrow to correct.
        # The wake phase of reweighted wake-sleep needs neither, and makes the guide cover the posterior.
        guide_trace: Any = poutine.trace(guide_model).get_trace()
        model_trace: Any = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace()
        noise = guide_trace.nodes["noise"]
        log_q = noise["fn"].log_prob(noise["value"])
        log_weight = model_trace.nodes["evidence"]["fn"].log_factor - log_q.detach()
        # The ELBO of the guide as cut down to the hard evidence. That of the whole guide would be -inf.
        fits = log_weight.isfinite()
        elbo.append(float((log_weight.where(fits, torch.nan).nanmean(0) + fits.double().mean(0).log()).sum()))
        return -(log_weight.softmax(0).nan_to_num(0.0) * log_q).sum()

    try:
        optimiser = pyro.optim.ClippedAdam({"lr": 0.1 / math.sqrt(1 + space.dimension / 2), "lrd": 0.05 ** (1 / STEPS)})
        fit = pyro.infer.SVI(model, guide_model, optimiser, loss=wake_loss)
        expect(bar, STEPS)
        with torch.enable_grad():
            for _ in range(STEPS):
                fit.step()
                bar.update()
        with torch.no_grad():
            fitted = guide.distribution()
            pieces = [fitted.sample((min(1024, draws - start),)) for start in range(0, draws, 1024)]
            log_q = torch.cat([fitted.log_prob(piece) for piece in pieces]).numpy().T
    finally:
        store = pyro.get_param_store()
        for name in [name for name in store if name.startswith(PREFIX)]:
            del store[name]

    points, log_prior = guide.to_noise(torch.cat(pieces))
    estimate = weigh("svi", space, space.outcomes(points, log_prior - log_q), least_ess).estimate
    estimate = cross_checked(estimate, space, population.survey, population.log_likelihood.max(axis=1))
    return replace(estimate, details={"elbo": np.array(elbo)})
