"""Fit the response-function model of a study, district by district."""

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
    DataError,
    ModelError,
    QueryError,
    TooLargeError,
    listing,
    suggestion,
)
from ppl_cf.inference.convergence import rhat
from ppl_cf.isolation import isolated, resolve_seed
from ppl_cf.progress import progress
from ppl_cf.study.bounding.sampling_error import allowance
from ppl_cf.study.evidence import Evidence
from ppl_cf.study.posterior.hamiltonian import SheetSampler, conjugate_draws, normalised
from ppl_cf.study.posterior.response_model import District, Functions, ResponseModel
from ppl_cf.study.posterior.scm import PosteriorSCM

CHAINS = 8
MAX_SAMPLES = 100_000
MAX_WEIGHTS = 2**25
# A flat prior on K functions weighs as much as K rows and soon drowns the data, so its weight is capped.
PRIOR_ROWS = 16
_WARMUP = 80
_MAX_THINNING = 16
_RHAT = 1.008
_SVI_STEPS = 300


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
    model, notes = response_model(evidence, concentration)
    if num_samples * max(len(district.functions) for district in model.districts) > MAX_WEIGHTS:
        raise TooLargeError(f"The draws would hold more than {MAX_WEIGHTS:,} weights. Lower num_samples.")
    seed = resolve_seed(seed)
    draws = {
        district.theta: fitters[method](district, num_samples, np.random.default_rng([seed, at]), progress_bar)
        for at, district in enumerate(model.districts)
    }
    return PosteriorSCM(model, evidence.levels, draws, notes)


def response_model(evidence: Evidence, concentration: float | None) -> tuple[ResponseModel, list[str]]:
    """The model of a study's graph and assumptions, and what it assumes."""
    if concentration is not None and not (isinstance(concentration, numbers.Real) and 1e-3 <= concentration <= 1e6):
        raise QueryError(f"concentration must be a number from 0.001 to 1e6, such as 1.0; got {concentration!r}.")
    evidence.check_counted("a posterior")
    if evidence.obscured:
        raise DataError("A posterior needs complete tables. Use .bounds().")
    diagram, sizes = evidence.diagram, evidence.sizes
    for members in diagram.districts():
        Functions.check_size(diagram, members, sizes)
    evidence.check_graph()
    cases, complete = evidence.cases(diagram, diagram.parents)
    if not complete or any(case.deviance - cases[0].deviance < 2 * allowance(0.99) for case in cases[1:]):
        raise ModelError(
            f"The assumptions {listing(evidence.assumptions)} can hold in several ways, and no one "
            "Dirichlet prior covers them. State them edge by edge, as in 'M(X=1) >= M(X=0)' and 'Y(M=1) >= "
            "Y(M=0)', or use .bounds()."
        )

    districts, notes, taken = [], evidence.notes(), set(diagram.parents)
    for fit in cases[0].fits:
        functions, counts = Functions.of(diagram, fit.district, sizes, cases[0].forbidden), fit.counts
        suffix = "_".join(fit.district)
        while not taken.isdisjoint(sites := (f"theta_{suffix}", f"r_{suffix}")):
            suffix += "_"
        taken.update(sites)
        weight = float(concentration or min(1.0, PRIOR_ROWS / len(functions)))
        districts.append(District(*sites, functions, weight, functions.rows(counts), np.array([*counts.values()])))
        notes.append(f"a Dirichlet({weight:.3g}) prior on the {len(functions):,} responses of {listing(fit.district)}")
        if not diagram.has_one_cause(fit.district):
            notes.append(f"one hidden cause of {listing(fit.district)}, in place of the graph's several")
    values = {name: levels.numbers for name, levels in evidence.levels.items()}
    return ResponseModel(diagram, values, districts), notes


def _fit_by_mcmc(district: District, draws: int, generator: np.random.Generator, progress_bar: bool) -> np.ndarray:
    """Draws of a district's weights by chain. The chains run on, and are thinned, until they agree."""
    count = -(-draws // CHAINS)
    if district.is_conjugate:
        return conjugate_draws(district.rows, district.counts, district.concentration, (CHAINS, count), generator)
    sampler, summarise = (
        SheetSampler(district.rows, district.counts, district.concentration, generator),
        _summary(district),
    )
    position = sampler.scatter(CHAINS)
    sampler.run(position, _WARMUP, tune=True)
    with progress(None, f"Sampling {district.theta}", progress_bar) as bar:
        thinning, kept = 1, sampler.run(position, count, tick=bar.update)
        # R-hat is noisy in short chains, so they are allowed more.
        while (worst := _worst_rhat(summarise(kept))) > max(_RHAT, 1 + 4 / count):
            if thinning == _MAX_THINNING:
                raise ConvergenceError(
                    f"The chains for {district.theta!r} still disagree (R-hat {worst:.3f}). Raise "
                    "concentration, merge values, or use .bounds()."
                )
            thinning *= 2
            later = sampler.run(position, count - count // 2, thinning, tick=bar.update)
            kept = np.concatenate([kept[:, count % 2 + 1 :: 2], later], axis=1)
    return kept


def _fit_by_svi(district: District, draws: int, generator: np.random.Generator, progress_bar: bool) -> np.ndarray:
    """Draws from a fitted Dirichlet guide, each then moved by a few steps of the exact sampler.

    A guide alone is far too sure of what the data leave open, as it has one scale for all directions.
    """
    if district.is_conjugate:
        return conjugate_draws(district.rows, district.counts, district.concentration, (1, draws), generator)
    sampler, summarise = (
        SheetSampler(district.rows, district.counts, district.concentration, generator),
        _summary(district),
    )
    guess = district.concentration + district.counts.sum() * sampler.centre
    shapes = _fit_guide(district, guess, int(generator.integers(2**62)))
    position = sampler.place(normalised(generator.standard_gamma(shapes, (draws, len(shapes))) + 1e-12))
    with progress(None, f"Refining {district.theta}", progress_bar) as bar:
        theta = sampler.run(position, 1, 6, tune=True, tick=bar.update)
        for steps in (4, 8, 16, 32, 64):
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


def _summary(district: District) -> Callable[[np.ndarray], np.ndarray]:
    """What to watch for convergence: each weight if they are few, else the weights of random events."""
    size = len(district.functions)
    events = np.eye(size) if size <= 32 else np.random.default_rng(0).random((size, 32)) < 0.5
    return lambda theta: theta @ events
