"""The Pyro model that learns the smooth representation by SVI, with the last layer integrated out."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from scipy.linalg import lapack
from scipy.sparse import csr_array
from tqdm import tqdm

from ppl_cf.effects import smooth
from ppl_cf.effects.discrepancy import imbalance
from ppl_cf.effects.gram import SHARED, Columns

DIRECTIONS, WAVES, CENTRES = 3, 10, (48, 28)
WINDOW, MAX_STEPS = 12, 400
_MAX_RATE, _MAX_LOG_RELEVANCE = 1.2, 1.5


class Learned(NamedTuple):
    """What SVI found. Directions give projections of unit variance; prices are in nats.

    `kept` numbers the directions that stand out from their own uncertainty and repeat no other.
    """

    kept: list[int]
    directions: np.ndarray
    direction_scales: np.ndarray
    rates: np.ndarray
    direction_prices: np.ndarray
    relevance: np.ndarray
    kernel_prices: np.ndarray


class Batch(NamedTuple):
    """Rows sorted by arm. `given` holds the features that are not learned; like `x`, it is (., rows)."""

    x: torch.Tensor
    given: torch.Tensor
    arm: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch(self.x[:, rows], self.given[:, rows], self.arm[rows], self.target[rows], self.weight[rows])


class IntegratedLikelihood(torch.autograd.Function):
    """The log likelihood of a linear layer whose Gaussian weights are integrated out.

    Its gradient is the posterior mean of the log joint's, which costs a third of what autograd does.
    `spread` holds, for each arm, the matrix that adds up the heads' weights by feature.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: torch.Tensor,
        log_scale: torch.Tensor,
        log_noise: torch.Tensor,
        spread: list[csr_array],
        batch: Batch,
    ) -> torch.Tensor:
        scale, noise = log_scale.double().exp().numpy(), log_noise.double().exp().numpy()
        arms = [slice(*ends) for ends in pairwise(np.searchsorted(batch.arm, range(len(spread) + 1)))]
        root = np.sqrt(batch.weight) / noise[batch.arm]
        design, target = features.numpy() * root, batch.target * root
        precision, shift = np.diag(scale**-2), np.zeros(len(scale))
        for rows, heads in zip(arms, spread, strict=True):
            precision += heads.T @ (heads.T @ (design[:, rows] @ design[:, rows].T)).T
            shift += heads.T @ (design[:, rows] @ target[rows])
        factor, _ = lapack.dpotrf(precision, lower=True)
        half, _ = lapack.dpotri(factor, lower=True)
        covariance = half + half.T - np.diag(half.diagonal())
        mean = covariance @ shift

        by_feature, by_noise = np.empty_like(design), np.empty(len(spread))
        for arm, (rows, heads) in enumerate(zip(arms, spread, strict=True)):
            weights, doubt = heads @ mean, (heads @ (heads @ covariance).T) @ design[:, rows]
            residual = target[rows] - weights @ design[:, rows]
            by_feature[:, rows] = np.outer(weights, residual) - doubt
            by_noise[arm] = residual @ residual + np.einsum("ij,ij->", doubt, design[:, rows]) - len(residual)
        by_scale = (mean**2 + covariance.diagonal()) / scale**2 - 1
        ctx.gradients = [torch.as_tensor(g, dtype=features.dtype) for g in (by_feature * root, by_scale, by_noise)]
        volume = np.log(factor.diagonal() * scale).sum() - np.log(root).sum()
        return features.new_tensor((shift @ mean - target @ target) / 2 - volume)

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return (*(outer * gradient for gradient in ctx.gradients), None, None)


class Learner:
    """The model, its guide and their parameters, which last from one call of `learn` to the next."""

    def __init__(
        self,
        x: np.ndarray,
        loadings: np.ndarray,
        directions: np.ndarray,
        relevance: np.ndarray,
        noise: np.ndarray | None,
        balance: float,
        rng: np.random.Generator,
    ):
        self.x, self.loadings, self.balance, self.rng = x, loadings, balance, rng
        self.arms, self.learns_noise = loadings.shape[1], noise is not None
        self.centres = [_tensor(x[:, rng.permutation(x.shape[1])[:count]]) for count in CENTRES]
        heads = (self.arms + 1, DIRECTIONS)
        start = {
            "direction_mean": directions,
            "direction_log_sd": np.full(directions.shape, np.log(0.1 / np.sqrt(len(x)))),
            "covariate_log_scale": np.full(len(x), -np.log(len(x)) / 2),
            "direction_log_scale": np.zeros(DIRECTIONS),
            "rate": np.full(DIRECTIONS, 0.1),
            "curve_log_amplitude": np.full((3, *heads), np.log(0.15)),
            "curve_log_length": np.full(heads, 0.3),
            "log_relevance": np.log(relevance),
            "kernel_log_amplitude": np.log([0.3] + [0.1] * self.arms),
            "log_noise": np.zeros(self.arms) if noise is None else np.log(noise) / 2,
        }
        # One flat parameter makes a step several times cheaper than ten small ones.
        self.shapes = {name: value.shape for name, value in start.items()}
        self.sizes = [value.size for value in start.values()]
        self.flat = _tensor(np.concatenate([value.ravel() for value in start.values()]))
        # Adam moves every coordinate at one pace, and a direction's entries need a finer one.
        self.pace = torch.ones(len(self.flat))
        self.pace[: directions.size] = min(0.3, 1.2 / np.sqrt(len(x)))
        self.flat /= self.pace
        self.elbo: list[float] = []
        self.converged = False

    def parameters(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = (flat * self.pace).split(self.sizes)
        p = {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}
        p["rate"] = p["rate"].clamp(-_MAX_RATE, _MAX_RATE)
        p["log_relevance"] = p["log_relevance"].clamp(max=_MAX_LOG_RELEVANCE)
        return p

    def model(self, batch: Batch, given_scale: torch.Tensor, spread: list[csr_array]) -> None:
        """Directions and relevances make the features; a factor scores the outcome, and one the balance."""
        p = self.parameters(pyro.param("representation", self.flat))
        directions = pyro.sample("directions", self._direction_prior(p).to_event(2))
        relevance = pyro.sample("log_relevance", self._relevance_prior().to_event(2)).exp()
        rate = pyro.sample("rate", dist.Normal(torch.zeros(DIRECTIONS), 0.5).to_event(1))

        z = directions @ batch.x
        z = ((z - z.mean(1, keepdim=True)) / (z.std(1, keepdim=True) + 1e-6)).clamp(-8, 8)
        parts = [z, smooth.bends(z, rate), smooth.waves(z, WAVES).flatten(0, 1)]
        for centres, weights in zip(self.centres, relevance, strict=True):
            inner = smooth.kernel(centres.double(), centres.double(), weights.double())
            root = torch.linalg.cholesky(inner + 1e-4 * torch.eye(len(inner)))
            whitener = torch.linalg.solve_triangular(root, torch.eye(len(inner), dtype=root.dtype), upper=False)
            parts.append(whitener.float() @ smooth.kernel(centres, batch.x, weights))
        phi = torch.cat([*parts, batch.given])

        linear, bent, wavy = p["curve_log_amplitude"]
        wavy = wavy[..., None] + smooth.log_spectrum(p["curve_log_length"].clamp(-1, 1.2).exp(), WAVES)
        shared, own = p["kernel_log_amplitude"].split([1, self.arms])
        scales = [
            torch.cat([linear, bent, wavy.flatten(1)], dim=1).flatten(),
            shared.expand(self.centres[0].shape[1]),
            own.repeat_interleave(self.centres[1].shape[1]),
            given_scale,
        ]
        log_noise = p["log_noise"].clamp(min=-5) if self.learns_noise else torch.zeros(self.arms)
        fit = IntegratedLikelihood.apply(phi, torch.cat(scales).clamp(-12, 2.5), log_noise, spread, batch)
        rows = self.x.shape[1]
        pyro.factor("outcome", fit * (rows / len(batch.arm)))
        if self.balance:
            learned = torch.cat([z, *parts[3:]]).T
            pyro.factor("balance", -self.balance * rows * imbalance(learned, torch.as_tensor(batch.arm), self.arms))

    def guide(self, *_: object) -> None:
        """A mean-field Gaussian for the directions, and points for the relevances and rates."""
        p = self.parameters(pyro.param("representation", self.flat))
        pyro.sample("directions", dist.Normal(p["direction_mean"], p["direction_log_sd"].exp()).to_event(2))
        pyro.sample("log_relevance", dist.Delta(p["log_relevance"], event_dim=2))
        pyro.sample("rate", dist.Delta(p["rate"], event_dim=1))

    def learn(self, data: Batch, given: Columns, offset: float, rates: tuple[float, ...], bar: tqdm) -> Learned:
        """Take steps at each learning rate in turn, until the ELBO stops rising.

        `offset` turns the log likelihood of the targets into the outcome's, so that stages can be compared.
        """
        arguments = _tensor(np.log(given.scale)), self._spread(given, len(data.given))
        rows, steps = len(data.arm), 0
        batch_size = int(np.clip(rows / 8, 1000, 4000))
        # Batches repeat from window to window, or their noise would hide the trend.
        picks = [np.sort(self.rng.permutation(rows)[:batch_size]) for _ in range(WINDOW)]
        batches = [data.take(pick) for pick in picks] if rows > batch_size else [data] * WINDOW
        with pyro.get_param_store().scope():
            pyro.param("representation", self.flat)
            for rate in rates:
                optimiser = pyro.optim.ClippedAdam({"lr": rate, "betas": (0.8, 0.95), "clip_norm": 1e6})
                svi = SVI(self.model, self.guide, optimiser, TraceMeanField_ELBO())
                best, self.converged = -np.inf, False
                while not self.converged and steps < MAX_STEPS:
                    window = [offset - svi.step(batch, *arguments) for batch in batches]
                    self.elbo += window
                    steps += WINDOW
                    bar.update(WINDOW)
                    self.converged = bool(np.median(window) < best + 0.003 * max(rows, 500))
                    best = max(best, float(np.median(window)))
            self.flat = pyro.param("representation").detach().clone()
        return self._learned()

    def _direction_prior(self, p: dict[str, torch.Tensor]) -> dist.Normal:
        """A scale for each covariate times one for each direction: fitting them prunes both."""
        return dist.Normal(0.0, (p["direction_log_scale"][:, None] + p["covariate_log_scale"]).exp())

    def _relevance_prior(self) -> dist.Logistic:
        """Heavy tails around a small value: most covariates matter little, and a few may matter a lot."""
        return dist.Logistic(torch.full(self.shapes["log_relevance"], np.log(0.4 / len(self.x))), 0.8)

    def _spread(self, given: Columns, given_features: int) -> list[csr_array]:
        """Curves feed every head, the first kernel the shared head, and the second each arm's own."""
        curves = np.arange(DIRECTIONS * (2 + WAVES))
        shared = len(curves) + np.arange(self.centres[0].shape[1])
        own = shared[-1] + 1 + np.arange(self.centres[1].shape[1])
        parts = [(curves, head) for head in range(self.arms + 1)]
        parts += [(shared, SHARED)] + [(own, 1 + arm) for arm in range(self.arms)]
        feature = np.concatenate([*(features for features, _ in parts), own[-1] + 1 + given.feature])
        head = np.concatenate([*(np.full(len(features), head) for features, head in parts), given.head])
        shape = (own[-1] + 1 + given_features, len(feature))
        return [
            csr_array((load[load != 0], (feature[load != 0], np.flatnonzero(load))), shape=shape)
            for load in self.loadings[head].T
        ]

    def _learned(self) -> Learned:
        p = self.parameters(self.flat)
        prior, posterior = (self._direction_prior(p), dist.Normal(p["direction_mean"], p["direction_log_sd"].exp()))
        # The data pin down each entry that is in use, and chose its prior scale too.
        pinned = (1 - (posterior.scale / prior.scale) ** 2).clamp(min=0)
        prices = (torch.distributions.kl_divergence(posterior, prior) + pinned).sum(1)
        directions, usual = p["direction_mean"].double().numpy(), self._relevance_prior()
        surprise = usual.log_prob(usual.mean) - usual.log_prob(p["log_relevance"].maximum(usual.mean))
        spread = (directions @ self.x).std(1, keepdims=True) + 1e-9
        clear = spread[:, 0] ** 2 > posterior.variance.numpy() @ self.x.var(1) + 1e-12
        alike = np.abs(np.cov(directions / spread @ self.x)) > 0.85
        kept: list[int] = []
        for k in np.argsort(-prices.numpy()).tolist():
            if clear[k] and not alike[k, kept].any():
                kept.append(k)
        return Learned(
            kept,
            (directions / spread)[kept],
            (prior.scale.numpy() / spread)[kept],
            p["rate"].double().numpy()[kept],
            prices.numpy()[kept],
            p["log_relevance"].exp().double().numpy(),
            (surprise + surprise.clamp(max=1)).sum(1).numpy(),
        )


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
