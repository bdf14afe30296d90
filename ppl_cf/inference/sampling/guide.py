"""The variational family: a mixture whose components are normal in continuous noise and categorical in discrete."""

import math
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_cf.inference.sampling.noise_space import NoiseSpace
from ppl_cf.inference.sampling.normal_fit import NormalFit
from ppl_cf.inference.sampling.population import Population
from ppl_cf.model.distributions import finite

PREFIX = "ppl_cf.guide."
COMPONENTS = 8
_FULL_RANK = 24
_MOST_CATEGORIES = 32
_DEFENSIVE_SHARE = 0.15


class Guide:
    """Starts from an annealed population. A draw holds the continuous noise, whitened, and then the discrete values."""

    def __init__(self, population: Population) -> None:
        space, self.rng = population.space, population.rng
        self.is_listed, self.priors = _listed_dimensions(space)
        starts = self.rng.choice(population.points.shape[1], COMPONENTS, replace=False)
        pull = min(0.8, 1.5 / math.sqrt(space.dimension))

        smooth = population.points[..., ~self.is_listed]
        self.normal, self.size = NormalFit(smooth), smooth.shape[-1]
        self.first_means, self.first_log_scales = _clusters(torch.from_numpy(self.normal.whiten(smooth)), starts)

        noise = torch.from_numpy(population.points[..., self.is_listed])
        values = finite.monotone_choice(finite.edges(self.priors)[:, None], noise)
        taken = (values[..., None] == torch.arange(self.priors.shape[-1])).double()
        # A value that no chain took may still be possible.
        self.possible = self.priors[:, None] > 0
        self.broad = 0.9 * taken.mean(1, keepdim=True) + 0.1 * self.possible / self.possible.sum(-1, keepdim=True)
        self.first_logits = (pull * taken[:, starts] + (1 - pull) * self.broad).clamp(min=1e-300).log()

    def distribution(self) -> dist.MixtureSameFamily:
        """One wide component is never trained, so that no draw can get an enormous weight."""
        shares = pyro.param(PREFIX + "shares", self.first_means.new_zeros(self.first_means.shape[:2])).softmax(-1)
        shares = torch.cat([(1 - _DEFENSIVE_SHARE) * shares, torch.full_like(shares[:, :1], _DEFENSIVE_SHARE)], dim=1)
        logits = torch.cat([pyro.param(PREFIX + "logits", self.first_logits), self.broad.log()], dim=1)
        values = dist.Categorical(logits=logits.where(self.possible, -torch.inf)).to_event(1)
        return dist.MixtureSameFamily(dist.Categorical(shares), _SideBySide(self._normals(), values))

    def _normals(self) -> Any:
        # In units of each component's first spread, so that one step size suits narrow and wide ones.
        shifts = pyro.param(PREFIX + "shifts", torch.zeros_like(self.first_means))
        means = self.first_means + self.first_log_scales.exp() * shifts
        scales = pyro.param(PREFIX + "log_scales", self.first_log_scales).exp()
        means = torch.cat([means, torch.zeros_like(means[:, :1])], dim=1)
        scales = torch.cat([scales, torch.full_like(scales[:, :1], 1 + 1.5 / math.sqrt(self.size or 1))], dim=1)
        if not 1 < self.size <= _FULL_RANK:
            return dist.Normal(means, scales).to_event(1)
        shears = pyro.param(PREFIX + "shears", self.first_means.new_zeros((*self.first_means.shape, self.size)))
        shears = torch.cat([shears.tril(-1), torch.zeros_like(shears[:, :1])], dim=1) / math.sqrt(self.size)
        return dist.MultivariateNormal(means, scale_tril=scales[..., None] * (shears + torch.eye(self.size)))

    def to_noise(self, draws: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The points by case and draw, and the log prior density of the draws."""
        draws = draws.detach().swapaxes(0, 1)
        smooth, values = self.normal.colour(draws[..., : self.size].numpy()), draws[..., self.size :]
        points, priors = np.empty(draws.shape), self.priors[:, None]
        spare = torch.from_numpy(self.rng.standard_normal(values.shape))
        points[..., self.is_listed] = finite.monotone_noise(priors, values, spare).numpy()
        points[..., ~self.is_listed] = smooth
        log_normal = np.log(self.normal.scales).sum(-1) - 0.5 * (smooth**2 + math.log(2 * math.pi)).sum(-1)
        return points, log_normal + finite.at(priors, values).log().sum(-1).numpy()


def _clusters(points: torch.Tensor, starts: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and log spread of the points that are nearest to each of some of them, by case and cluster."""
    members = torch.nn.functional.one_hot(torch.cdist(points, points[:, starts]).argmin(-1), len(starts)).double().mT
    counts = members.sum(-1, keepdim=True)
    means = members @ points / counts.clamp(min=1)
    variances = (members[..., None] * (points[:, None] - means[:, :, None]) ** 2).sum(2) / counts.clamp(min=1)
    # Clusters cut a mode into pieces, which have to overlap again. A few points show no spread at all.
    return means, torch.where((counts > 8) & (variances > 0), 1.5 * variances, 1.0).log() / 2


def _listed_dimensions(space: NoiseSpace) -> tuple[np.ndarray, torch.Tensor]:
    """Which dimensions pick from a fixed list of values, and those values' chances by case and dimension."""
    problem = space.problem
    sites = [problem.sites[name] for name, _ in space.active]
    listed = [site for site in sites if site.probs is not None and site.categories <= _MOST_CATEGORIES]
    width = max((site.categories for site in listed), default=2)
    blocks = [np.zeros((problem.parts, 0, width))]
    for site in listed:
        probs = np.broadcast_to(np.asarray(site.probs), (*site.batch_shape, site.categories))
        blocks.append(
            np.pad(probs.reshape(problem.parts, -1, site.categories), [(0, 0), (0, 0), (0, width - site.categories)])
        )
    is_listed = np.repeat([site in listed for site in sites], space.sizes) if sites else np.array([False])
    return is_listed, torch.from_numpy(np.tile(np.concatenate(blocks, axis=1), (len(space.groups), 1, 1)))


class _SideBySide(dist.TorchDistribution):
    """Two independent vectors as one."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support = dist.constraints.real_vector

    def __init__(self, first: Any, second: Any) -> None:
        self.parts, self.sizes = (first, second), [first.event_shape[0], second.event_shape[0]]
        super().__init__(first.batch_shape, torch.Size([sum(self.sizes)]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        present = [part for part, size in zip(self.parts, self.sizes, strict=True) if size]
        return torch.cat([part.sample(sample_shape).double() for part in present], dim=-1)

    def log_prob(self, value: torch.Tensor) -> Any:
        pieces = zip(self.parts, value.split(self.sizes, dim=-1), strict=True)
        return sum(part.log_prob(piece) for part, piece in pieces if piece.shape[-1])
