"""The posterior over response functions, against importance sampling and closed forms."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats
from study.imperfect_models import DESIGNS
from study.true_models import GRAPHS, TrueModel, counts

import ppl_cf as cf
from ppl_cf.inference.convergence import ess
from ppl_cf.study.posterior.hamiltonian import SheetSampler

ATE, PNS = cf.queries.ate("X", "Y"), cf.queries.pns("X", "Y")
SMALL = counts("XY", [80, 20, 40, 60])


def assert_close(draws, expected, error=0.0):
    """Draws by chain, against a mean that has a standard error of its own."""
    mcse = draws.std(axis=(0, 1)) / np.sqrt(ess(draws))
    assert (np.abs(draws.mean(axis=(0, 1)) - expected) < 4.5 * np.hypot(mcse, error)).all()


@pytest.mark.parametrize("concentration", [0.1, 1.0, 5.0])
def test_sampler_matches_importance_sampling(concentration):
    rng = np.random.default_rng(0)
    rows, seen = 1.0 * (rng.random((4, 10)) < 0.4), np.array([3.0, 1.0, 0.5, 4.0])
    prior = rng.dirichlet(np.full(10, concentration), 200_000)
    weights = ((prior @ rows.T) ** seen).prod(axis=1)
    weights /= weights.sum()
    sampler = SheetSampler(rows, seen, concentration, rng)
    position = sampler.scatter(40)
    sampler.run(position, 40, tune=True)
    draws = sampler.run(position, 120)
    for power in (0.25, 1, 2):
        expected = weights @ prior**power
        assert_close(draws**power, expected, np.sqrt(weights**2 @ (prior**power - expected) ** 2))


@pytest.mark.parametrize("method", ["mcmc", "svi"])
def test_a_huge_sample_leaves_the_flat_prior_between_the_bounds(method):
    study = cf.Study("X -> Y", SMALL.assign(n=SMALL.n * 10**6), weights="n")
    answer = study.posterior(method=method, seed=0, num_samples=2000).query(PNS)
    assert stats.kstest(answer.draws, stats.uniform(0.4, 0.2).cdf).statistic < 2 / np.sqrt(answer.diagnostics["ess"])
    assert any("Dirichlet(1)" in note for note in answer.assumptions)


def test_one_confounded_table_has_a_closed_form():
    scm = cf.Study("X -> Y; X <-> Y", SMALL, weights="n").posterior(seed=0)
    treated = (100 + 4) / 208
    assert_close(scm.query("Y(X=1)").draws.reshape(8, -1), (60 + 2) / 208 + (1 - treated) / 2)


def test_vitamin_a():
    table = counts("ZXY", [74, 11514, 0, 0, 34, 2385, 12, 9663])
    study = cf.Study("Z -> X -> Y; X <-> Y", table, weights="n")
    answer, (lower, upper) = study.posterior(seed=0).query(ATE), study.bounds(ATE).interval(0.999)
    assert answer.diagnostics["r_hat"] < 1.01 and answer.diagnostics["ess"] > 1000
    assert lower < answer.interval(0.99)[0] < answer.interval(0.99)[1] < upper
    # The fifth of children who never take it have two equally likely responses to the supplement.
    assert answer.std == pytest.approx(0.2 / np.sqrt(12), rel=0.1)


def test_labels_trials_and_assumptions_carry_over():
    table = SMALL.assign(X=SMALL.X.map({0: "placebo", 1: "drug"}), Y=SMALL.Y * 5 - 2)
    assume = ["Y(X='drug') >= Y(X='placebo')"]
    study = cf.Study("X -> Y; X <-> Y", table, weights="n", experiments={"X": table}, assume=assume)
    scm = study.posterior(seed=0, num_samples=400)
    assert isinstance(scm, cf.SCM)
    assert scm.query("Y(X='drug') < Y(X='placebo')").mean == 0
    lower, upper = scm.query("Y(X='drug') - Y(X='placebo')").interval()
    assert 1 < lower < 5 * 0.4 < upper < 3
    assert scm.query("X").probs.index.tolist() == ["drug", "placebo"]
    with pytest.raises(cf.QueryError, match="treated="):
        scm.query(ATE)


def test_components_with_no_data_or_no_freedom():
    table = counts("XY", [10, 0, 0, 10])
    study = cf.Study("X -> Y", weights="n", experiments={"X": table}, assume=["Y(X=1) > Y(X=0)"])
    scm = study.posterior(seed=0)
    assert scm.query(ATE).mean == pytest.approx(1)
    assert_close(scm.query("X").draws.reshape(8, -1), 0.5)
    assert study.bounds("X").interval() == (0, 1)


def test_a_seed_repeats_and_leaves_no_trace():
    study, state = cf.Study("X -> Y", SMALL, weights="n"), torch.get_rng_state()
    pyro.param("log_shapes", torch.ones(1))
    first, second = (study.posterior(method="svi", seed=1, num_samples=100).query(PNS).draws for _ in range(2))
    assert np.array_equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert {name: value.tolist() for name, value in pyro.get_param_store().items()} == {"log_shapes": [1.0]}


def test_refusals():
    chain = TrueModel(*GRAPHS["chain"]).sample(20, np.random.default_rng(0))
    wide = counts("ABCXY", np.ones(32))
    with pytest.raises(cf.ModelError, match="edge by edge"):
        cf.Study("X -> M -> Y", chain, weights="n", assume=["Y(X=1) >= Y(X=0)"]).posterior()
    with pytest.raises(cf.TooLargeError, match="bounds"):
        cf.Study("{A B C X} -> Y; X <-> Y", wide, weights="n").posterior()
    with pytest.raises(cf.DataError, match="counts"):
        cf.Study("X -> Y", SMALL.assign(n=SMALL.n / 200), weights="n").posterior()
    with pytest.raises(cf.RefutedError):
        cf.Study("X; Y", SMALL, weights="n").posterior()
    with pytest.raises(cf.QueryError, match="'mcmc'"):
        cf.Study("X -> Y", SMALL, weights="n").posterior(method="mcmcc")


def test_many_parents_leave_each_stratum_its_own_beta():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.integers(5, size=600), "sex": rng.integers(2, size=600)})
    rows["X"] = rng.random(600) < 0.2 + 0.1 * rows.age
    rows["Y"] = rng.random(600) < 0.1 + 0.1 * rows.age + 0.3 * rows.X
    scm = cf.Study("{age sex} -> {X Y}; X -> Y", rows).posterior(seed=0, num_samples=2000)
    control, treated = (scm.query(f"Y(age=2, sex=1, X={x})").draws for x in (0, 1))
    outcomes = rows.query("age == 2 and sex == 1 and X").Y
    assert stats.kstest(treated, stats.beta(outcomes.sum() + 0.4, (~outcomes).sum() + 0.4).cdf).pvalue > 1e-3
    both = scm.query("Y(age=2, sex=1, X=0) and Y(age=2, sex=1, X=1)").draws
    place = (both - np.maximum(control + treated - 1, 0)) / (
        np.minimum(control, treated) - np.maximum(control + treated - 1, 0)
    )
    assert -1e-6 < place.min() < 0.01 and 0.99 < place.max() < 1 + 1e-6  # the prior reaches both bounds
    with pytest.raises(cf.QueryError, match="Weigh the actions"):
        scm.query("Y", do={"X": pyro.distributions.Bernoulli(0.5)})


def test_a_wide_instrument_has_the_dirichlet_posterior_of_what_is_seen():
    table = TrueModel(*GRAPHS["instrument"], sizes=dict.fromkeys("ZXY", 3)).sample(900, np.random.default_rng(0))
    scm = cf.Study("Z -> X -> Y; X <-> Y", table, weights="n").posterior(seed=0, num_samples=800)
    arm = table[table.Z == 1]
    hits = arm.n[(arm.X == 2) & (arm.Y == 0)].sum()
    exact = stats.beta(hits + 16 / 9, arm.n.sum() - hits + 16 * 8 / 9)
    assert stats.kstest(scm.query("X(Z=1) == 2 and Y(Z=1) == 0").draws, exact.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", ["case-control", "outcome hides itself"])
def test_tied_districts_match_importance_sampling(name):
    rng, design = np.random.default_rng(0), DESIGNS[name]
    (table,) = design.tables(design.model(0))
    table = table.assign(n=rng.multinomial(40, table.n / table.n.sum()))
    # Under flat priors on the functions: P(X), then P(Y=1 | x), then the chance of being seen given y.
    treated = rng.random(200_000)
    risks, seen = (rng.dirichlet(np.ones(4), 200_000) @ np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) for _ in range(2))
    joint = np.stack([1 - treated, treated], 1)[..., None] * np.stack([1 - risks, risks], 2)
    shown, lost = joint * seen[:, None], (joint * (1 - seen[:, None])).sum(axis=2)
    logs = -40 * np.log(shown.sum(axis=(1, 2))) * bool(design.selected)
    for x, y, count in table[["X", "Y", "n"]].itertuples(index=False):
        logs += count * np.log(lost[:, x] if np.isnan(y) else shown[:, x, int(y)])
    weights, effects = np.exp(logs - logs.max()), risks[:, 1] - risks[:, 0]
    weights /= weights.sum()

    graph = "X -> Y -> S; S [selected]" if design.selected else "X -> Y -> R"
    scm = cf.Study(graph, table, weights="n", missing=design.hides).posterior(seed=0, num_samples=1200)
    draws = scm.query(ATE).draws.reshape(8, -1)
    for power in (1, 2):
        expected = weights @ effects**power
        assert_close(draws**power, expected, np.sqrt(weights**2 @ (effects**power - expected) ** 2))


def test_missing_outcomes_leave_the_posterior_between_manskis_bounds():
    table = pd.concat([SMALL, pd.DataFrame({"X": [0, 1], "Y": np.nan, "n": [25, 100]})]).eval("n = n * 10000")
    draws = cf.Study("X -> Y", table, weights="n").posterior(seed=0, num_samples=400).query("Y(X=1)").draws
    assert 0.3 < draws.min() < 0.4 and 0.7 < draws.max() < 0.8
