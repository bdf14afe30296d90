"""Fit the response-function model of a study, district by district."""

import math
import numbers
from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from scipy.special import ndtri
from scipy.stats import rankdata

from ppl_cf.errors import (
    ConvergenceError,
    QueryError,
    TooLargeError,
    suggestion,
)
from ppl_cf.inference.convergence import rhat
from ppl_cf.isolation import isolated, resolve_seed
from ppl_cf.progress import expect, progress
from ppl_cf.study.evidence import Evidence
from ppl_cf.study.posterior.couplings import coupled_draws
from ppl_cf.study.posterior.hamiltonian import SheetSampler, conjugate_draws, normalised
from ppl_cf.study.posterior.priors import priors_for
from ppl_cf.study.posterior.projections import projected_draws
from ppl_cf.study.posterior.response_model import CoupledDistrict, District
from ppl_cf.study.posterior.scm import PosteriorSCM
from ppl_cf.study.posterior.tied import TiedSampler
from ppl_cf.study.views import Views

CHAINS = 8
MAX_SAMPLES = 100_000
MAX_WEIGHTS = 2**25
_WARMUP = 80
_MAX_THINNING = 16
_RHAT = 1.008
_HOPELESS = 0.6  # an excess of R-hat, before thinning, that the most thinning would not bring down
_SVI_STEPS = 300

Summary = Callable[[np.ndarray], np.ndarray]


def fit_posterior(
    evidence: Evidence,
    method: str,
    num_samples: int,
    concentration: float | None,
    seed: int | None,
    progress_bar: bool,
) -> PosteriorSCM:
    """The response-function model with draws of its weights. Districts are independent in the posterior."""
    fitters = {"mcmc": _fit_by_mcmc, "svi": _fit_by_svi}
    if not isinstance(method, str) or method not in fitters:
        raise QueryError(f"There is no method {method!r} for a posterior. {suggestion(method, fitters)}")
    if not (isinstance(num_samples, numbers.Integral) and 100 <= num_samples <= MAX_SAMPLES):
        raise QueryError(f"num_samples must be a whole number from 100 to {MAX_SAMPLES:,}; got {num_samples!r}.")
    priors = priors_for(evidence, concentration)
    districts, seed = priors.model.districts, resolve_seed(seed)
    if num_samples * max(district.weights_a_draw for district in districts) > MAX_WEIGHTS:
        raise TooLargeError(f"The draws would hold more than {MAX_WEIGHTS:,} weights. Lower num_samples.")
    if priors.tied and method == "svi":
        raise QueryError("What these tables leave out ties several variables together. Use method='mcmc'.")
    chains = CHAINS if method == "mcmc" else 1
    shape = chains, -(-num_samples // chains)

    draws = {}
    for at, district in enumerate(districts):
        generator = np.random.default_rng([seed, at])
        if isinstance(district, CoupledDistrict):
            shapes = district.concentration + district.counts.reshape(-1, district.counts.shape[-1])
            theta, codes = coupled_draws(shapes, math.prod(shape), generator)
            draws[district.theta] = theta.reshape(*shape, -1)
            draws[district.table] = codes.reshape(*shape, *district.shape).astype(np.float32)
        elif priors.views and district in priors.tied:
            if district is priors.tied[0]:
                draws |= _fit_tied(priors.tied, priors.views, shape[1], generator, progress_bar)
        elif district.strata:
            draws[district.theta] = projected_draws(district.strata, math.prod(shape), generator).reshape(*shape, -1)
        elif district.is_conjugate:
            rows, counts = district.rows, district.counts
            draws[district.theta] = conjugate_draws(rows, counts, district.concentration, shape, generator)
        else:
            draws[district.theta] = fitters[method](district, shape[1], generator, progress_bar)
    return PosteriorSCM(priors.model, evidence.levels, draws, priors.notes)


def _fit_by_mcmc(district: District, count: int, generator: np.random.Generator, progress_bar: bool) -> np.ndarray:
    sampler = SheetSampler(district.rows, district.counts, district.concentration, generator)
    return _until_chains_agree(sampler, _summary(district), district.theta, count, progress_bar)


def _fit_tied(
    districts: list[District], views: Views, count: int, generator: np.random.Generator, progress_bar: bool
) -> dict[str, np.ndarray]:
    summaries, ends = list(map(_summary, districts)), np.cumsum([len(district.functions) for district in districts])

    def split(weights: np.ndarray) -> list[np.ndarray]:
        return [normalised(part) for part in np.split(weights, ends[:-1], axis=-1)]

    def summarise(weights: np.ndarray) -> np.ndarray:
        return np.concatenate([summary(part) for summary, part in zip(summaries, split(weights), strict=True)], axis=-1)

    sites = [district.theta for district in districts]
    kept = _until_chains_agree(
        TiedSampler(districts, views, generator), summarise, ", ".join(sites), count, progress_bar
    )
    return dict(zip(sites, split(kept), strict=True))


def _until_chains_agree(
    sampler: SheetSampler, summarise: Summary, sites: str, count: int, progress_bar: bool
) -> np.ndarray:
    """Draws by chain. The chains run on, and are thinned, until they agree."""
    position = sampler.scatter(CHAINS)
    sampler.run(position, _WARMUP, tune=True)
    with progress(None, f"Sampling {sites}", progress_bar) as bar:
        expect(bar, count)
        thinning, kept = 1, sampler.run(position, count, tick=bar.update)
        # R-hat is noisy in short chains, so they are allowed more.
        while not (worst := _worst_rhat(summarise(kept))) <= max(_RHAT, 1 + 4 / count):
            # Running longer divides the excess of R-hat by about the thinning.
            if thinning == _MAX_THINNING or (thinning > 1 and not (worst - 1) * thinning < _HOPELESS):
                raise ConvergenceError(
                    f"The chains for {sites} still disagree (R-hat {worst:.3f}). If the data cannot tell a latent "
                    "variable's states apart, add an assumption that does. Else raise concentration, merge values, "
                    "or use .bounds()."
                )
            thinning *= 2
            expect(bar, (count - count // 2) * thinning)
            later = sampler.run(position, count - count // 2, thinning, tick=bar.update)
            kept = np.concatenate([kept[:, count % 2 + 1 :: 2], later], axis=1)
    return kept


def _fit_by_svi(district: District, draws: int, generator: np.random.Generator, progress_bar: bool) -> np.ndarray:
    """Draws from a fitted Dirichlet guide, each then moved by a few steps of the exact sampler.

    A guide alone is far too sure of what the data leave open, as it has one scale for all directions.
    """
    sampler = SheetSampler(district.rows, district.counts, district.concentration, generator)
    summarise = _summary(district)
    guess = district.concentration + district.counts.sum() * sampler.centre
    shapes = _fit_guide(district, guess, int(generator.integers(2**62)))
    position = sampler.place(normalised(generator.standard_gamma(shapes, (draws, len(shapes))) + 1e-12))
    with progress(None, f"Refining {district.theta}", progress_bar) as bar:
        expect(bar, 6)
        theta = sampler.run(position, 1, 6, tune=True, tick=bar.update)
        for steps in (4, 8, 16, 32, 64):
            expect(bar, steps)
            before, theta = summarise(theta[:, 0]), sampler.run(position, 1, steps, tick=bar.update)
            scores = [(side - side.mean(axis=0)) / side.std(axis=0) for side in (before, summarise(theta[:, 0]))]
            if (scores[0] * scores[1]).mean(axis=0).max() < 0.1 + 3 / np.sqrt(draws):
                return theta.swapaxes(0, 1)
    raise ConvergenceError(f"The draws of {district.theta!r} did not forget the guide. Use method='mcmc'.")


def _fit_guide(district: District, guess: np.ndarray, seed: int) -> np.ndarray:
    with isolated(seed), pyro.get_param_store().scope():

        def guide() -> None:
            pyro.sample(district.theta, dist.Dirichlet(pyro.param("log_shapes", torch.tensor(np.log(guess))).exp()))

        svi = SVI(district.fit_model, guide, ClippedAdam({"lr": 0.02, "lrd": 0.99}), Trace_ELBO())
        for _ in range(_SVI_STEPS):
            svi.step()
        return pyro.param("log_shapes").detach().exp().numpy()


def _worst_rhat(draws: np.ndarray) -> float:
    """Of the ranks of draws and of their distances from the median, as ArviZ computes it."""
    both = np.concatenate([draws, np.abs(draws - np.median(draws, axis=(0, 1)))], axis=-1)
    ranks = rankdata(both.reshape(-1, both.shape[-1]), axis=0)
    return float(rhat(ndtri((ranks - 0.5) / len(ranks)).reshape(both.shape)).max())


def _summary(district: District) -> Summary:
    """What to watch for convergence: each weight if they are few, else the weights of random events."""
    size = len(district.functions)
    events = np.eye(size) if size <= 32 else np.random.default_rng(0).random((size, 32)) < 0.5
    return lambda theta: theta @ events
