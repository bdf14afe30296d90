"""The guide for the Pyro model, and the loop of SVI."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from scipy.linalg import lapack
from torch import Tensor
from tqdm import tqdm

from ppl_cf.effects.features import smooth, terms
from ppl_cf.effects.features.representation import made_up_points
from ppl_cf.effects.fitted.noise import context
from ppl_cf.effects.fitted.outcome import Outcome
from ppl_cf.effects.fitting.shape import WILD, first_shape
from ppl_cf.effects.fitting.story import (
    CURVE_FEATURES,
    DIRECTIONS,
    HEAD_DRAWS,
    WAVES,
    Batch,
    Hyperparameters,
    Story,
)
from ppl_cf.effects.searching.chain import Chain
from ppl_cf.effects.searching.gram import SHARED, Columns, Gram, Layer
from ppl_cf.effects.searching.selection import term_scales

CENTRES = (48, 28)  # of the shared head's kernel, and of the arms'
WINDOW, MAX_STEPS = 12, 400
_LEAST_GAIN = 0.003  # of the ELBO, per row and window of steps
_BATCH_SIZES = (1000, 4000)
_MOST_CURVED_ARMS = 4  # with more, an arm's own head holds only lines here, as a step costs the cube of the weights
# Bounds that keep float32 finite.
_MAX_RATE, _MAX_LOG_RELEVANCE, _LOG_LENGTHS, _LOG_SCALES = 1.2, 1.5, (-1.0, 1.2), (-12.0, 2.5)


class Parameters(NamedTuple):
    """All that SVI fits. Amplitudes and lengths have an entry for each head."""

    direction_mean: Any
    direction_log_sd: Any
    rates: Any
    log_relevance: Any
    covariate_log_scale: Any
    direction_log_scale: Any
    curve_log_amplitude: Any
    curve_log_length: Any
    kernel_log_amplitude: Any
    linear_log_amplitude: Any
    noise: Any
    shapes: Any

    @property
    def direction_prior(self) -> dist.Normal:
        """A scale for each covariate times one for each direction: fitting them prunes both."""
        return dist.Normal(0.0, (self.direction_log_scale[:, None] + self.covariate_log_scale).exp())

    @property
    def direction_posterior(self) -> dist.Normal:
        return dist.Normal(self.direction_mean, self.direction_log_sd.exp())


class Heads(dist.TorchDistribution):
    """The Gaussian that best fits the heads' weights, given Phi. At that optimum, no gradient need pass."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support, has_rsample = dist.constraints.real_vector, True

    def __init__(self, layer: Layer):
        self.loc, self.root = _tensor(layer.mean), _tensor(lapack.dtrtri(layer.root, lower=True)[0])
        self.precision_root = _tensor(layer.root)
        super().__init__(torch.Size([HEAD_DRAWS, 1]), self.loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Heads":
        return self

    def log_prob(self, value: Tensor) -> Tensor:
        white = (value - self.loc) @ self.precision_root
        return (dist.Normal(0.0, 1.0).log_prob(white) + self.precision_root.diagonal().log()).sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        deviations = torch.randn(HEAD_DRAWS // 2, 1, len(self.loc)) @ self.root
        return self.loc + torch.cat([deviations, -deviations])


@torch.distributions.kl.register_kl(Heads, torch.distributions.Independent)
def _heads_divergence(heads: Heads, prior: Any) -> Tensor:
    scale, second_moment = prior.base_dist.scale, heads.loc**2 + heads.root.square().sum(0)
    return ((second_moment / scale**2 - 1) / 2 + (scale / heads.root.diagonal()).log()).sum(-1)


class Learner:
    """Fits the story to a chain's rows. The parameters last from one call of `learn` to the next.

    Phi also holds the chain's terms, or with `lines`, a line in every covariate.
    """

    def __init__(
        self,
        chain: Chain,
        outcome: Outcome,
        directions: np.ndarray,
        relevance: np.ndarray,
        balance: float,
        lines: bool = False,
    ):
        self.outcome, self.balance, self.rng = outcome, balance, chain.rng
        self.lines = chain.representation.linear[: None if lines else 0]
        self.centres = [_tensor(made_up_points(chain.x, count, self.rng)) for count in CENTRES]
        heads, covariates = len(chain.loadings), len(chain.x)
        noise, shapes = first_shape(outcome, np.sqrt(chain.state.noise))
        start = Parameters(
            direction_mean=directions,
            direction_log_sd=np.full(directions.shape, np.log(0.1 / np.sqrt(covariates))),
            rates=np.full(DIRECTIONS, 0.1),
            log_relevance=np.log(relevance),
            covariate_log_scale=np.full(covariates, -np.log(covariates) / 2),
            direction_log_scale=np.zeros(DIRECTIONS),
            curve_log_amplitude=np.full((3, heads, DIRECTIONS), np.log(0.15)),
            curve_log_length=np.full((heads, DIRECTIONS), 0.3),
            kernel_log_amplitude=np.log([0.3] + [0.1] * (heads - 1)),
            linear_log_amplitude=np.full(heads, np.log(0.1 / np.sqrt(covariates))),
            noise=noise,
            shapes=shapes,
        )
        # One flat parameter makes a step several times cheaper than a dozen small ones. Adam moves every coordinate
        # at one pace, and a direction's entries need a finer one.
        paces = Parameters(*map(np.ones_like, start))
        paces.direction_mean[:] = min(0.3, 1.2 / np.sqrt(covariates))
        # A free skew or spread would soak up the curves that Phi has yet to find. So real outcomes get them later.
        paces.noise[..., 1:] = paces.shapes[:] = 0.0 if outcome.linear else 0.2
        self.shapes = [value.shape for value in start]
        self.pace = _tensor(np.concatenate([pace.ravel() for pace in paces]))
        self.start = _tensor(np.concatenate([value.ravel() for value in start]))
        self.flat = torch.zeros(len(self.start))
        self.elbo: list[float] = []
        self.converged = False

    def parameters(self, flat: Tensor | None = None) -> Parameters:
        parts = (self.start + (self.flat if flat is None else flat) * self.pace).split(
            [int(np.prod(s)) for s in self.shapes]
        )
        p = Parameters(*(part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)))
        return p._replace(
            rates=p.rates.clamp(-_MAX_RATE, _MAX_RATE), log_relevance=p.log_relevance.clamp(max=_MAX_LOG_RELEVANCE)
        )

    def learn(self, chain: Chain, rates: tuple[float, ...], bar: tqdm) -> None:
        """Take steps at each learning rate in turn, until the ELBO stops rising."""
        self.chain, self.fit, self.noise = chain, chain.fit.copy(), chain.state.noise
        self.first = chain.likelihood.working(chain.rows.y, self.fit, self.noise[chain.rows.arm], chain.precision)
        given = self._lay_out()
        rows, steps = len(chain.rows.y), 0
        size = int(np.clip(rows / 8, *_BATCH_SIZES))
        # Batches repeat from window to window, or their noise would hide the trend.
        picks = [np.sort(self.rng.permutation(rows)[:size]) for _ in range(WINDOW)]
        batches = [(self._batch(given, pick), pick) for pick in picks[: WINDOW if rows > size else 1]]
        with pyro.get_param_store().scope():
            pyro.param("representation", self.flat)
            for rate in rates:
                optimiser = pyro.optim.ClippedAdam({"lr": rate, "betas": (0.8, 0.95), "clip_norm": 1e6})
                svi = SVI(self.model, self.guide, optimiser, TraceMeanField_ELBO())
                best, self.converged = -np.inf, False
                while not self.converged and steps < MAX_STEPS:
                    window = [-svi.step(*batches[step % len(batches)]) for step in range(WINDOW)]
                    self.elbo += window
                    steps += WINDOW
                    bar.update(WINDOW)
                    self.converged = bool(np.median(window) < best + _LEAST_GAIN * max(rows, 500))
                    best = max(best, float(np.median(window)))
            self.flat = pyro.param("representation").detach().clone()

    def model(self, batch: Batch, rows: np.ndarray) -> None:
        self.story(batch, self.hyperparameters, stride=len(self.fit) / len(rows))

    def guide(self, batch: Batch, rows: np.ndarray) -> None:
        """A mean-field Gaussian for the directions, points for the rates and relevances, and then the heads."""
        p = self.parameters(pyro.param("representation", self.flat))
        self.hyperparameters = Hyperparameters(p.direction_prior.scale, self.head_scales(p), p.noise, p.shapes)
        directions = pyro.sample("directions", p.direction_posterior.to_event(2))
        rates = pyro.sample("rates", dist.Delta(p.rates, event_dim=1))
        log_relevance = pyro.sample("log_relevance", dist.Delta(p.log_relevance, event_dim=2))
        phi = self.story.phi(batch, directions, rates, log_relevance)
        layer = self._newton_step(phi.detach().double().numpy(), rows)
        with pyro.plate("draws", HEAD_DRAWS, dim=-2), pyro.poutine.scale(scale=len(self.fit) / len(rows) / HEAD_DRAWS):
            pyro.sample("heads", Heads(layer))

    def head_scales(self, p: Parameters) -> Tensor:
        """The prior standard deviation of each weight in `columns`."""
        line, bend, wavy = p.curve_log_amplitude
        wavy = wavy[..., None] + smooth.log_spectrum(p.curve_log_length.clamp(*_LOG_LENGTHS).exp(), WAVES)
        kernels = p.kernel_log_amplitude[:, None].expand(-1, sum(CENTRES))
        lines = p.linear_log_amplitude[:, None].expand(-1, len(self.lines))
        by_head = torch.cat([line, bend, wavy.flatten(1), kernels, lines], dim=1)
        return torch.cat([by_head[self.learned].clamp(*_LOG_SCALES).exp(), self.given_scales])

    def _lay_out(self) -> np.ndarray:
        """Say which heads hold which features, and return the features that are not learned."""
        chain, curves = self.chain, DIRECTIONS * CURVE_FEATURES
        holds = np.zeros((len(chain.loadings), curves + sum(CENTRES) + len(self.lines)), dtype=bool)
        holds[SHARED] = holds[curved_heads(chain)] = holds[1 : 1 + chain.rows.arms, :DIRECTIONS] = True
        holds[SHARED, curves + CENTRES[0] : curves + sum(CENTRES)] = holds[1:, curves : curves + CENTRES[0]] = False
        self.learned = torch.from_numpy(holds)

        held, first = chain.state.terms, 1 + chain.representation.extra
        heads, sizes = np.array([(term.head, term.size) for term in held], dtype=int).reshape(-1, 2).T
        products = Columns(first + np.arange(len(held)), heads, term_scales(chain.state.noise)[sizes])
        given, (head, feature) = Columns.join([chain.fixed(), products]), holds.nonzero()
        self.given_scales = _tensor(given.scale)
        self.columns = Columns.join(
            [Columns(feature, head, np.ones(len(head))), given._replace(feature=holds.shape[1] + given.feature)]
        )
        load = _tensor(chain.loadings[self.columns.head].T)
        self.story = Story(self.outcome.family, self.centres, torch.tensor(self.columns.feature), load, self.balance)
        constant, extra = np.ones((1, chain.x.shape[1])), chain.rows.inputs[len(chain.x) :]
        return np.vstack([self.lines @ chain.x, constant, extra, terms.evaluate([t.product for t in held], chain.x)])

    def _batch(self, given: np.ndarray, pick: np.ndarray) -> Batch:
        chain, rows, fit = self.chain, self.chain.rows.take(pick), self.fit[pick]
        chances = rows.inputs[len(chain.x) :] + 1 / chain.rows.arms
        chances = np.vstack([1 - chances, chances]) if chain.rows.arms == 2 else chances
        y = self.first.target[pick] if self.outcome.linear else self.outcome.observed(rows.y.clip(max=WILD))
        return Batch(
            x=_tensor(chain.x[:, pick]),
            given=_tensor(given[:, pick]),
            propensities=_tensor(chances.T.clip(min=1e-6)),
            arm=torch.tensor(rows.arm),
            y=_tensor(y),
            context=_tensor(context(-np.log(chain.precision[pick]) / 2, fit, np.zeros(len(fit)))),
            weight=_tensor(rows.weight),
        )

    def _newton_step(self, phi: np.ndarray, pick: np.ndarray) -> Layer:
        """The heads' Gaussian posterior around the last fit of these rows, which moves on, as does the noise."""
        chain, fit = self.chain, self.fit[pick]
        arm, counts = chain.rows.arm[pick], chain.rows.weight[pick]
        if self.outcome.linear:
            target, weight = self.first.target[pick], self.first.weight[pick]
        else:
            target, weight = chain.likelihood.working(chain.rows.y[pick], fit, self.noise[arm], chain.precision[pick])
        gram, ends = Gram.empty(len(self.noise), len(phi)), np.searchsorted(arm, range(len(self.noise) + 1))
        for one, rows in enumerate(map(slice, ends[:-1], ends[1:])):
            gram.add(one, phi[:, rows], target[rows], (weight * counts)[rows], counts[rows].sum())
        scale = self.hyperparameters.head_scales.detach().double().numpy()
        layer = Layer(gram, chain.loadings, self.noise, self.columns._replace(scale=scale))
        self.fit[pick] = chain.likelihood.step(fit, (layer.by_arm(layer.mean) @ phi)[arm, np.arange(len(arm))])
        self.noise = chain.draw_noise(layer, HEAD_DRAWS).mean(1)
        return layer


def curved_heads(chain: Chain) -> list[int]:
    """The arms' own heads, where they hold more than lines."""
    return list(range(1, 1 + chain.rows.arms)) if 1 < chain.rows.arms <= _MOST_CURVED_ARMS else []


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
