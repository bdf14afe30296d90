"""Seeded small posteriors that samplers and root searches tend to miss parts of, against quadrature or a closed form.

python benchmarks/hard_posteriors.py [cases] [first seed] [method]
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import ppl_cf as cf

GRID = torch.linspace(-9, 9, 300_001, dtype=torch.float64)
WRONG = 5  # standard errors


class Case(NamedTuple):
    model: Callable
    target: str
    given: object
    truth: float


def normal(name, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale))


def frame(rng):
    """An offset and a unit. Half of the cases keep the plain ones."""
    unit = 10 ** rng.uniform(-19, 12)
    return (0.0, 1.0) if rng.random() < 0.5 else (float(rng.choice([0, 1e3, 1e6])) * unit, unit)


def curve(rng):
    """A function of one standard normal noise, a place where it is of interest, and a grid that is fine there."""
    at, width, height = rng.uniform(-3, 3), 10 ** rng.uniform(-3, -1), rng.uniform(3, 7)
    curves = [
        (lambda u: u, rng.uniform(-6.5, 6.5)),
        (lambda u: (u - at / 4) ** 2, at),
        (lambda u: (u - at / 4).abs(), 1.5 * at),
        (lambda u: torch.sin(height * u / 2) + 0.1 * u, at),
        (lambda u: torch.where((u > at) & (u < at + width), u + height, u), at + width / 2),
        (lambda u: torch.where((u - at).abs() < width, height, u), at),
        (lambda u: u + height * torch.exp(-(((u - at) / width) ** 2)), at + width / 2),
        (lambda u: (2 * u) % 3, at),
    ]
    fine = torch.linspace(at - 4 * width, at + 4 * width, 300_000)
    return *curves[rng.integers(len(curves))], torch.cat([GRID, fine]).sort().values


def sensor(rng):
    degrees = rng.uniform(2, 6)
    return [dist.Normal, dist.Laplace, dist.Cauchy, lambda loc, scale: dist.StudentT(degrees, loc, scale)][
        rng.integers(4)
    ]


def direction(rng, most=6):
    weights = rng.normal(size=rng.integers(1, most + 1))
    return weights / np.linalg.norm(weights)


def along(weights):
    """A standard normal quantity that is made of several noises."""
    return sum(float(weight) * normal(f"x{at}") for at, weight in enumerate(weights))


def quadrature(log_likelihood, grid=GRID):
    """The log evidence, and the posterior mean of the noise."""
    log_posterior = log_likelihood - grid**2 / 2 + torch.gradient(grid)[0].log()
    return float(log_posterior.logsumexp(0)), float(log_posterior.softmax(0) @ grid)


def narrow_sensors(rng):
    """One to three readings of a curve. The later ones may contradict the first."""
    (shape, place, grid), family, weights, (offset, unit) = curve(rng), sensor(rng), direction(rng), frame(rng)
    count = 1 if family in (dist.Normal, dist.Laplace) else rng.integers(1, 4)
    scales = 10 ** rng.uniform(-3, -0.3, count)
    seen = float(shape(torch.tensor(place))) + np.where(np.arange(count), rng.normal(0, 2, count), 0)

    def model():
        level = shape(along(weights))
        for at in range(count):
            pyro.sample(f"y{at}", family(offset + unit * level, unit * scales[at]))

    fit = sum(family(shape(grid), scale).log_prob(torch.tensor(y)) for scale, y in zip(scales, seen, strict=True))
    return Case(
        model, "x0", {f"y{at}": offset + unit * y for at, y in enumerate(seen)}, weights[0] * quadrature(fit, grid)[1]
    )


def switch(rng):
    """Which of some linear-Gaussian stories holds? They differ in precision, and some are rare."""
    branches, noises, (offset, unit) = rng.integers(2, 5), rng.integers(1, 6), frame(rng)
    readings = rng.integers(1, noises + 1)
    chances = 10 ** -(rng.uniform(0, 5, branches) * (rng.random(branches) < 0.4))
    maps, scales = rng.normal(size=(branches, readings, noises)), 10 ** rng.uniform(-4, 0.5, branches)
    seen = maps[chances.argmin()] @ rng.normal(0, 1.5, noises)

    def model():
        kind = pyro.sample("kind", dist.Categorical(torch.tensor(chances)))
        x = pyro.sample("x", dist.Normal(torch.zeros(noises), 1.0).to_event(1))
        level, scale = (torch.tensor(maps) @ x)[kind], torch.tensor(scales)[kind]
        pyro.sample("y", dist.Normal(offset + unit * level, unit * scale).to_event(1))

    fits = [
        stats.multivariate_normal(cov=a @ a.T + s**2 * np.eye(readings)).logpdf(seen)
        for a, s in zip(maps, scales, strict=True)
    ]
    posterior = torch.tensor(np.log(chances) + fits).softmax(0).numpy()
    return Case(model, "kind", {"y": offset + unit * seen}, posterior @ np.arange(branches))


def two_regimes(rng):
    """Are the readings of several curves precise, or noisy?"""
    curves, family, chance = [curve(rng) for _ in range(rng.integers(1, 4))], sensor(rng), 10 ** rng.uniform(-3, -0.3)
    scales = rng.uniform(0.5, 2), 10 ** rng.uniform(-2.5, -1)
    seen = [shape(torch.tensor(place / 2)) for shape, place, _ in curves]

    def model():
        scale = torch.where(pyro.sample("precise", dist.Bernoulli(chance)) > 0, scales[1], scales[0])
        for at, (shape, *_) in enumerate(curves):
            pyro.sample(f"y{at}", family(shape(normal(f"x{at}")), scale))

    noisy, precise = (
        sum(
            quadrature(family(shape(grid), scale).log_prob(y), grid)[0]
            for (shape, _, grid), y in zip(curves, seen, strict=True)
        )
        for scale in scales
    )
    odds = chance / (1 - chance) * np.exp(precise - noisy)
    return Case(model, "precise", {f"y{at}": float(y) for at, y in enumerate(seen)}, odds / (1 + odds))


def product(rng):
    """A thin, bent ridge."""
    scale, seen, shift = 10 ** rng.uniform(-3, -0.5), rng.uniform(-4, 4), rng.uniform(0, 1)
    fit = dist.Normal(0.0, ((GRID + shift) ** 2 + scale**2).sqrt()).log_prob(torch.tensor(seen))
    return Case(lambda: normal("y", (normal("a") + shift) * normal("b"), scale), "a", {"y": seen}, quadrature(fit)[1])


def rare_loss(rng):
    """A small chance of a large loss decides the mean."""
    weights, edge, (_, unit), kind = direction(rng, most=3), rng.uniform(2, 5.5), frame(rng), rng.integers(3)
    chance = stats.norm.sf(edge)

    def model():
        law = [dist.Poisson, dist.Bernoulli][kind](torch.tensor(chance)) if kind < 2 else None
        hit = (along(weights) > edge).double() if law is None else pyro.sample("hit", law)
        pyro.deterministic("loss", unit * (normal("e") + 10 / chance * hit))

    return Case(model, "loss", None, 10 * unit)


def rare_evidence(rng):
    """The evidence is a narrow band, or lies in either of two far tails."""
    weights, (offset, unit) = direction(rng), frame(rng)
    low, width = rng.uniform(-5, 5), 10 ** rng.uniform(-3, 0)

    def model():
        pyro.deterministic("y", offset + unit * along(weights))

    if rng.random() < 0.5:
        event = f"{offset + unit * low!r} < y < {offset + unit * (low + width)!r}"
        return Case(model, "x0", event, weights[0] * stats.truncnorm.mean(low, low + width))
    low, high = -abs(low) - width / 2, abs(low)
    mean = (stats.norm.pdf(high) - stats.norm.pdf(low)) / (stats.norm.sf(high) + stats.norm.cdf(low))
    return Case(model, "x0", f"y < {offset + unit * low!r} or y > {offset + unit * high!r}", weights[0] * mean)


def exact_value(rng):
    """An exact value of a curve, whose solutions each weigh their density over their slope."""
    (shape, place, grid), (offset, unit) = curve(rng), frame(rng)
    seen = float(shape(torch.tensor(place / 2 if abs(place) > 3.2 else place, dtype=torch.float64))) + 1e-5
    low, high = grid[:-1], grid[1:]
    crosses = (shape(low) < seen) != (shape(high) < seen)
    low, high = low[crosses], high[crosses]
    for _ in range(30):
        middle = (low + high) / 2
        is_left = (shape(middle) < seen) != (shape(low) < seen)
        low, high = torch.where(is_left, low, middle), torch.where(is_left, middle, high)
    roots = low[(shape(low) - seen).abs() + (shape(high) - seen).abs() < 1e-7].requires_grad_()
    (slopes,) = torch.autograd.grad(shape(roots).sum(), roots)
    truth = ((-(roots**2) / 2 - slopes.abs().log()).softmax(0) @ roots).item()
    return Case(
        lambda: pyro.deterministic("y", offset + unit * shape(normal("x"))), "x", {"y": offset + unit * seen}, truth
    )


KINDS = [narrow_sensors, switch, narrow_sensors, two_regimes, product, rare_loss, rare_evidence, exact_value]


def verdict(seed, method="auto"):
    """The kind of the case; "right", "wrong" or "refused"; and the answer or the reason."""
    kind = KINDS[seed % len(KINDS)]
    torch.set_default_dtype(torch.float64)
    try:
        case = kind(np.random.default_rng(seed))
    finally:
        torch.set_default_dtype(torch.float32)
    try:
        answer = cf.SCM(case.model).query(case.target, given=case.given, method=method, seed=seed, progress_bar=False)
        is_right = abs(answer.mean - case.truth) <= WRONG * answer.mcse + 1e-4 * abs(case.truth) + 2e-5 * bool(
            case.given
        )
    except cf.Error as error:
        return kind.__name__, "refused", str(error)
    return (
        kind.__name__,
        "right" if is_right else "wrong",
        f"{answer.mean} +/- {answer.mcse} by {answer.method}, for {case.truth}",
    )


def main(count=1000, first=0, method="auto"):
    tally, seconds = Counter(), []
    for seed in range(int(first), int(first) + int(count)):
        start = time.process_time()
        kind, outcome, detail = verdict(seed, method)
        seconds.append(time.process_time() - start)
        tally[outcome] += 1
        if outcome != "right":
            print(f"{seed} {kind} {outcome} in {seconds[-1]:.1f} s: {detail[:170]}", flush=True)
    print(f"{dict(tally)}; median {np.median(seconds):.2f} s and longest {max(seconds):.1f} s, quadrature included")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
