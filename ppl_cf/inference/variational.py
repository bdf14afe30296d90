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

from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.importance import weigh_proposals
from ppl_cf.inference.noise_space import NoiseSpace
from ppl_cf.inference.normal_fit import NormalFit
from ppl_cf.inference.population import Population, posterior_population

COMPONENTS = 8
STEPS = 100
_FULL_RANK = 24
_PREFIX = "ppl_cf.guide."


def svi(space: NoiseSpace, draws: int, least_ess: float, bar: tqdm) -> Estimate:
    """Fit a mixture of normals to the posterior of the noise, then draw from it and weigh the draws."""
    particles = 512 if space.problem.structure.batched and space.cases <= 16 else 96
    population = posterior_population(space, max(particles, 128), bar)
    # No plates: theirs is a global list of axes, and would shift those of the user's own plates.
    guide, shape = _Guide(population), (particles, space.cases)

    def model() -> None:
        whitened = pyro.sample("noise", dist.ImproperUniform(dist.constraints.real, shape, (space.dimension,)))
        points, log_prior = guide.to_noise(whitened)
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
        for name in [name for name in store if name.startswith(_PREFIX)]:
            del store[name]

    points, log_prior = guide.to_noise(torch.cat(pieces))
    estimate = weigh_proposals("svi", space, points, space.by_group(log_prior - log_q), least_ess)
    return replace(estimate, details={"elbo": np.array(elbo)})


class _Guide:
    """A mixture of normals over the noise, in coordinates where the annealed population is round."""

    def __init__(self, population: Population) -> None:
        self.normal = NormalFit(population.points)
        _, chains, self.dimension = population.points.shape
        pull = min(0.8, 1.5 / math.sqrt(self.dimension))
        starts = self.normal.whiten(population.points)[:, population.rng.choice(chains, COMPONENTS, replace=False)]
        self.first_means = torch.from_numpy(pull * starts)
        self.first_log_scales = torch.full_like(self.first_means, 0.5 * math.log(1.1 - pull**2))

    def distribution(self) -> dist.MixtureSameFamily:
        means = pyro.param(_PREFIX + "means", self.first_means)
        scales = pyro.param(_PREFIX + "log_scales", self.first_log_scales).exp()
        shares = pyro.param(_PREFIX + "shares", torch.zeros_like(means[..., 0])).softmax(-1)
        # One wide component is never trained, so that no draw can get an enormous weight.
        means = torch.cat([means, torch.zeros_like(means[:, :1])], dim=1)
        scales = torch.cat([scales, torch.full_like(scales[:, :1], 1 + 1.5 / math.sqrt(self.dimension))], dim=1)
        shares = torch.cat([0.85 * shares, torch.full_like(shares[:, :1], 0.15)], dim=1)
        if self.dimension > _FULL_RANK:
            return dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means, scales).to_event(1))
        shears = pyro.param(_PREFIX + "shears", self.first_means.new_zeros((*self.first_means.shape, self.dimension)))
        shears = torch.cat([shears.tril(-1), torch.zeros_like(shears[:, :1])], dim=1) / math.sqrt(self.dimension)
        roots = scales[..., None] * (shears + torch.eye(self.dimension))
        return dist.MixtureSameFamily(dist.Categorical(shares), dist.MultivariateNormal(means, scale_tril=roots))

    def to_noise(self, whitened: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The points by case and draw, and their log prior density in the guide's coordinates."""
        points = self.normal.colour(whitened.detach().numpy().swapaxes(0, 1))
        log_volume = np.log(self.normal.scales).sum(axis=-1)
        return points, log_volume - 0.5 * ((points**2).sum(axis=-1) + self.dimension * math.log(2 * math.pi))
