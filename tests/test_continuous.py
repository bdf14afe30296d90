"""Continuous and mixed stories, against closed forms and quadrature."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import ppl_cf as cf
from ppl_cf.models.fever import fever
from ppl_cf.models.homework import homework

SAMPLERS = ["importance", "mcmc", "svi"]


def normal(name, loc=0.0, scale=1.0, **kwargs):
    return pyro.sample(name, dist.Normal(loc, scale), **kwargs)


def assert_close(answer, expected):
    assert np.all(np.abs(answer.mean - expected) <= 4 * answer.mcse + 1e-9 * (1 + np.abs(expected)))


def assert_certain(answer, expected, tolerance=1e-9):
    assert answer.mean == pytest.approx(expected, abs=tolerance)
    assert (answer.mcse, answer.std, answer.is_exact) == (0, 0, True)


def regression():
    normal("Y", 2 * normal("X"))


def sum_of_two():
    pyro.deterministic("Y", normal("U") + normal("V"))


def logistic():
    pyro.sample("Y", dist.Bernoulli(torch.sigmoid(-normal("X"))))


def test_full_evidence_gives_the_exact_answer():
    student = {"X": 0.5, "H": 1, "Y": 1.5}
    assert_certain(cf.SCM(homework).query("Y(H=2)", given=student), 1.90)
    assert_certain(cf.SCM(homework).query("Y(X=0)", given="X == 0.5 and H == 1 and Y == 1.5"), 1.05)
    answer = cf.SCM(regression).query("Y(X=0)", given={"X": 1, "Y": 2.5})
    assert_certain(answer, 0.5)
    assert "quantile" in answer.assumptions[0]


@pytest.mark.parametrize("method", ["auto", *SAMPLERS])
def test_evidence_of_probability_zero(method):
    answer = cf.SCM(sum_of_two).query("U", given={"Y": 2}, method=method, seed=0)
    assert_close(answer, 1)
    assert answer.std**2 == pytest.approx(0.5, abs=4 * 0.5 * math.sqrt(2 / answer.diagnostics["ess"]))


@pytest.mark.parametrize("infer", [{}, {"enumerate": "parallel"}, {"enumerate": "sequential"}])
def test_a_speed_setting_does_not_change_the_answer(infer):
    def story():
        normal("X", 2 * pyro.sample("Z", dist.Bernoulli(0.25), infer=infer))

    assert cf.SCM(story).query("Z", given={"X": 2}).mean == pytest.approx(0.711235, abs=1e-6)


def test_many_interventions_at_once():
    def story():
        normal("Y", sum(normal(f"X{at}") for at in range(30)))

    zeros = {f"X{at}": 0 for at in range(30)}
    assert_certain(cf.SCM(story).query("Y", do=dict.fromkeys(zeros, 1), given=zeros | {"Y": 0.5}), 30.5)


@pytest.mark.parametrize("method", ["auto", "importance"])
def test_a_discrete_site_below_a_continuous_one(method):
    scm, seen = cf.SCM(logistic, noise="monotone"), {"X": 0, "Y": 0}
    assert scm.query("Y(X=3)", given=seen, method=method, seed=0).mean == 0
    assert_close(scm.query("Y", do={"X": -math.log(3)}, given=seen, method=method, seed=0), 0.5)
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(logistic).query("Y(X=3)", given=seen, method=method)


@pytest.mark.parametrize("method", SAMPLERS)
@given(st.integers(0, 2**32))
@settings(max_examples=4)
def test_random_linear_gaussian_models(method, seed):
    rng = np.random.default_rng(seed)
    size = 6
    weights = np.tril(rng.normal(0, 0.6, (size, size)) * (rng.random((size, size)) < 0.6), -1)
    explicit = rng.random(size) < 0.5

    def story():
        values = []
        for at in range(size):
            mean = sum(float(weight) * value for weight, value in zip(weights[at], values, strict=False) if weight)
            name = f"X{at}"
            values.append(pyro.deterministic(name, mean + normal(f"U{at}")) if explicit[at] else normal(name, mean))

    effects = np.linalg.inv(np.eye(size) - weights)
    seen = np.sort(rng.choice(size, 3, replace=False))
    values = (effects @ rng.normal(size=size))[seen]
    noise = effects[seen].T @ np.linalg.solve(effects[seen] @ effects[seen].T, values)
    cut = weights.copy()
    cut[1], noise[1] = 0, 2.0
    evidence = {f"X{at}": value for at, value in zip(seen, values, strict=True)}
    answer = cf.SCM(story).query("X5(X1=2)", given=evidence, method=method, seed=seed)
    assert_close(answer, np.linalg.solve(np.eye(size) - cut, noise)[5])


@pytest.mark.parametrize(
    ("mechanism", "noise_at", "slope_at"),
    [
        (lambda x, u: (0.5 * x).exp() * u, lambda x, y: y / np.exp(0.5 * x), lambda x, u: np.exp(0.5 * x)),
        (lambda x, u: x**2 + u**3, lambda x, y: np.cbrt(y - x**2), None),
        (lambda x, u: x**2 + u.sinh(), lambda x, y: np.arcsinh(y - x**2), lambda x, u: np.cosh(u)),
        (lambda x, u: (x.abs() - u).exp(), lambda x, y: abs(x) - np.log(y), lambda x, u: np.exp(abs(x) - u)),
    ],
)
def test_monotone_mechanisms_are_solved_with_their_jacobian(mechanism, noise_at, slope_at):
    def story():
        pyro.deterministic("Y", mechanism(normal("X"), normal("U")))

    expected = float(mechanism(torch.tensor(1.0).double(), torch.tensor(noise_at(0.3, 2.0))))
    assert_certain(cf.SCM(story).query("Y(X=1)", given={"X": 0.3, "Y": 2.0}), expected)
    if slope_at:

        def density(x):
            return stats.norm.pdf(x) * stats.norm.pdf(noise_at(x, 2.0)) / slope_at(x, noise_at(x, 2.0))

        mean = integrate.quad(lambda x: x * x * density(x), -8, 8)[0] / integrate.quad(density, -8, 8)[0]
        assert_close(cf.SCM(story).query("X * X", given={"Y": 2.0}, seed=0), mean)


def test_a_discrete_cause_of_a_solved_site_is_enumerated():
    def story():
        scale = 1 + 2 * pyro.sample("Z", dist.Bernoulli(0.5))
        pyro.deterministic("Y", scale * pyro.sample("U", dist.Exponential(1.0)))

    answer = cf.SCM(story).query("Z", given={"Y": 2.0})
    assert answer.is_exact
    assert answer.mean == pytest.approx(1 / (1 + 3 * math.exp(-2 + 2 / 3)))
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(story).query("Z", given={"Y": -1.0})


@pytest.mark.parametrize(
    ("family", "reference", "seen"),
    [
        (lambda x: dist.Gamma(x, 2.0), lambda x: stats.gamma(x, scale=0.5), 0.7),
        (lambda x: dist.Beta(x, 2.0), lambda x: stats.beta(x, 2), 0.7),
        (lambda x: dist.StudentT(x + 2, x, 2.0), lambda x: stats.t(x + 2, x, 2), 0.7),
        (lambda x: dist.LogNormal(x, x), lambda x: stats.lognorm(x, scale=math.exp(x)), 0.7),
        (lambda x: dist.Uniform(0.0, x), lambda x: stats.uniform(0, x), 0.7),
        (lambda x: dist.Exponential(x), lambda x: stats.expon(scale=1 / x), 90.0),
        (lambda x: dist.Weibull(x, 2.0), lambda x: stats.weibull_min(2, scale=x), 0.7),
        (lambda x: dist.InverseGamma(x, 1.0), lambda x: stats.invgamma(x), 0.7),
    ],
)
def test_an_observed_site_keeps_its_quantile(family, reference, seen):
    def story():
        pyro.sample("Y", family(pyro.sample("X", dist.Uniform(0.5, 4.0))))

    answer = cf.SCM(story).query("Y(X=3)", given={"X": 1, "Y": seen})
    assert_certain(answer, reference(3).isf(reference(1).sf(seen)), tolerance=1e-7)


def test_counts():
    def story():
        pyro.sample("Y", dist.Poisson(2 + 3 * pyro.sample("X", dist.Bernoulli(0.5))))

    low, high = stats.poisson.cdf([2, 3], 2)
    expected = stats.poisson.ppf(np.linspace(low, high, 200_001)[1:], 5).mean()
    assert_close(cf.SCM(story, noise="monotone").query("Y(X=1)", given={"X": 0, "Y": 3}, seed=0), expected)
    assert_close(cf.SCM(story).query("Y(X=1) - Y(X=0)", seed=0), 3)
    assert cf.SCM(story).query("Y(X=0)", given={"X": 0, "Y": 3}).mean == 3
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(story).query("Y(X=1)", given={"X": 0, "Y": 3})


def test_correlated_noise():
    def story():
        covariance = torch.tensor([[1.0, 0.6], [0.6, 1.0]])
        noise = pyro.sample("U", dist.MultivariateNormal(torch.zeros(2), covariance))
        pyro.deterministic("Y", 2 * pyro.deterministic("X", noise[0]) + noise[1])

    assert_certain(cf.SCM(story).query("Y(X=0)", given={"X": 1, "Y": 2.5}), 0.5)
    assert_close(cf.SCM(story).query("Y(X=0)", given={"X": 1}, seed=0), 0.6)


def test_noise_with_no_quantile_function_is_still_drawn():
    def story():
        angle = pyro.sample("angle", dist.VonMises(0.0, 2.0))
        pyro.deterministic("Y", angle + normal("U"))

    def density(angle):
        return stats.vonmises.pdf(angle, 2) * stats.norm.pdf(1 - angle)

    expected = integrate.quad(lambda a: a * density(a), -np.pi, np.pi)[0] / integrate.quad(density, -np.pi, np.pi)[0]
    assert_close(cf.SCM(story).query("Y(U=0)", given={"Y": 1}, seed=0), expected)


@pytest.mark.parametrize("threshold", [2.0, 9.0, 15.0])
def test_interval_evidence_however_far_in_the_tail(threshold):
    answer = cf.SCM(sum_of_two).query("U", given=f"Y > {threshold}", seed=0)
    assert answer.diagnostics["ess"] >= 400
    assert_close(answer, stats.truncnorm.mean(threshold / math.sqrt(2), np.inf) / math.sqrt(2))


def test_a_value_far_in_the_tail():
    assert_close(cf.SCM(regression).query("Y(X=0)", given={"Y": 40}, seed=0), 8)


def test_a_rare_alarm_gives_no_hint_of_where_it_lies():
    def story():
        pyro.deterministic("alarm", normal("X") > 5.5)

    assert_close(cf.SCM(story).query("X", given={"alarm": 1}, seed=0), stats.truncnorm.mean(5.5, np.inf))


@pytest.mark.parametrize("method", ["auto", "mcmc", "svi"])
def test_two_narrow_modes(method):
    def story():
        normal("Y", normal("X", 0.3) ** 2, 0.02)

    answer = cf.SCM(story).query("X > 0", given={"Y": 4}, method=method, seed=0)
    assert abs(answer.mean - 1 / (1 + math.exp(-1.2))) <= 4 * answer.mcse + 1e-4


def test_a_value_with_mass_of_its_own_is_not_solved_for():
    def story():
        pyro.deterministic("Y", (normal("X") + normal("U")).relu())

    assert_close(cf.SCM(story).query("U", given={"X": 0, "Y": 0}, seed=0), -math.sqrt(2 / math.pi))
    assert_certain(cf.SCM(story).query("Y(X=1)", given={"X": 0, "Y": 0.5}), 1.5)


def test_an_observed_value_on_a_threshold_stays_on_it():
    def story():
        temperature = pyro.deterministic("T", 36.6 + 0.3 * normal("X") + 0.7 * normal("U"))
        pyro.deterministic("fever", (temperature >= 38) * pyro.sample("Z", dist.Bernoulli(0.5)))

    rows = pd.DataFrame({"X": np.linspace(-2, 2, 50), "T": 38.0})
    assert (cf.SCM(story).query("fever(Z=1, X=X)", given=rows).mean == 1).all()


def test_plain_python_in_a_continuous_model():
    def story():
        x, u = normal("X"), normal("U")
        pyro.deterministic("Y", torch.tensor((math.sin(x) if x > 0 else 0.0) + float(u)))

    assert_certain(cf.SCM(story).query("Y(X=-1)", given={"X": 1, "Y": 2}), 2 - math.sin(1))


def test_a_neural_mechanism_in_float32():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def story():
        pyro.deterministic("Y", network(normal("X")[None])[0] + 0.5 * normal("U"))

    change = float((network(torch.ones(1)) - network(torch.zeros(1))).detach())
    assert_certain(cf.SCM(story).query("Y(X=1)", given={"X": 0, "Y": 0.3}), 0.3 + change, tolerance=1e-5)


def test_the_mixed_story_against_rejection_sampling():
    scm = cf.SCM(fever)
    factual = scm.sample(400_000, seed=0).query("pill == 0 and abs(evening - 39) < 0.02")
    relief = (0.8 - 0.4 * factual["bacterial"]) / (1 + 0.2 * factual["severity"] ** 2)
    would_be = 36.8 + (factual["evening"] - 36.8) * (1 - relief)
    for method in SAMPLERS:
        answer = scm.query("evening(pill=1)", given={"pill": 0, "evening": 39.0}, method=method, seed=0)
        assert abs(answer.mean - would_be.mean()) <= 4 * math.hypot(answer.mcse, would_be.sem())


@pytest.mark.parametrize("given", [{"peak": 1.0, "Y": 0.3}, "U + V == 2", "Y(U=0) == 1.5"])
def test_evidence_that_cannot_be_treated_is_refused(given):
    def story():
        u, v = normal("U"), normal("V")
        pyro.deterministic("peak", torch.maximum(u, v))
        pyro.deterministic("Y", u + v)

    with pytest.raises(cf.ModelError, match="interval"):
        cf.SCM(story).query("U", given=given, seed=0)


def test_contradictory_evidence_gets_no_number():
    with pytest.raises(cf.ConvergenceError, match="impossible or too rare"):
        cf.SCM(sum_of_two).query("U", given="Y > 2 and Y < 1", seed=0)
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(sum_of_two).query("U", given={"U": 1, "V": 1, "Y": 3})


def test_a_failed_approximation_raises():
    with pytest.raises(cf.ConvergenceError, match="effective sample size"):
        cf.SCM(regression).query("X", given={"Y": 14}, method="importance", num_samples=2000, seed=0)


def test_a_mean_that_does_not_exist_is_not_reported():
    answer = cf.SCM(sum_of_two).query("U / V", seed=0)
    with pytest.raises(cf.ConvergenceError, match="tail"):
        _ = answer.mean
    assert answer.interval(0.5) == pytest.approx((-1, 1), abs=0.1)


def test_exact_methods_refuse_open_continuous_noise():
    with pytest.raises(cf.ModelError, match="method='auto'"):
        cf.SCM(sum_of_two).query("U", given={"Y": 2}, method="enumerate")


@pytest.mark.parametrize(("method", "draws"), [("importance", 1000), ("mcmc", 256)])
def test_error_bars_cover(method, draws):
    scm, runs = cf.SCM(regression), 200 if method == "importance" else 60
    answers = [scm.query("X", given={"Y": 2}, method=method, num_samples=draws, seed=seed) for seed in range(runs)]
    covered = np.mean([abs(answer.mean - 0.8) <= 1.96 * answer.mcse for answer in answers])
    assert abs(covered - 0.95) <= 3 * math.sqrt(0.95 * 0.05 / runs)
