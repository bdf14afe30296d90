"""Bounds for Pyro models whose discrete sites hide their noise."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf
from ppl_cf.models.crow import crow

PN, PNS = cf.queries.pn("X", "Y"), cf.queries.pns("X", "Y")


def coin(name, chances, *parents):
    chance = torch.tensor(chances, dtype=torch.float64)[tuple(parent.long() for parent in parents)]
    return pyro.sample(name, dist.Bernoulli(chance))


def ends(bounds):
    assert bounds.sharp
    return pytest.approx((bounds.lower, bounds.upper), abs=1e-6)


def test_the_way_out_of_an_undetermined_answer():
    def model():
        x = pyro.sample("X", dist.Bernoulli(0.5)).long()
        pyro.sample("Y", dist.Categorical(torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])[x]))

    scm, evidence = cf.SCM(model), {"X": 0, "Y": 0}
    with pytest.raises(cf.UndeterminedError, match="bounds"):
        scm.query("Y(X=1) == 0", given=evidence)
    bounds = scm.bounds("Y(X=1) == 0", given=evidence)
    assert ends(bounds) == (0, 0.4)
    assert bounds.interval() == (bounds.lower, bounds.upper)


@pytest.mark.parametrize("rarity", [1, 1e-4, 1e-8, 1e-12])
def test_necessity_however_rare_the_effect(rarity):
    scm = cf.SCM(lambda: coin("Y", [0.1 * rarity, 0.4 * rarity], coin("X", 0.5)))
    assert ends(scm.bounds(PN)) == (0.75, 1)


@pytest.mark.parametrize("rarity", [1e-2, 1e-5, 1e-9])
def test_necessity_of_a_rare_effect_through_a_mediator(rarity):
    scm = cf.SCM(lambda: coin("Y", [0.1 * rarity, 0.4 * rarity], coin("M", [0.2, 0.7], coin("X", 0.5))))
    assert ends(scm.bounds(PN)) == (0.5 * 0.3 / 0.31, (0.7 * 0.4 + 0.2 * 0.1) / 0.31)


def test_a_full_story_gives_a_point():
    assert ends(cf.SCM(crow).bounds("W(B=1)", given={"B": 0})) == (0.79435268,) * 2


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_of_noise_lies_within_the_bounds(seed):
    z, x, m, y = (np.random.default_rng([seed, at]).random((2,) * at).tolist() for at in (0, 1, 1, 2))

    def model():
        covariate = coin("Z", z)
        coin("Y", y, coin("M", m, coin("X", x, covariate)), covariate)

    bounds = cf.SCM(model).bounds(PN)
    assert bounds.sharp and not bounds.identified
    for noise in ("monotone", "independent"):
        assert bounds.lower - 1e-6 <= cf.SCM(model, noise=noise).query(PN).mean <= bounds.upper + 1e-6


def test_the_model_s_own_evidence_counts():
    def model():
        y = coin("Y", [0.2, 0.6], coin("X", 0.5))
        pyro.sample("reading", dist.Normal(y, 1.0), obs=torch.tensor(2.0))
        pyro.sample("report", dist.Bernoulli(0.1 + 0.8 * y), obs=torch.tensor(1.0))

    odds = np.exp(1.5) * 9
    happened = 0.4 * odds / (0.4 * odds + 0.6)
    assert (happened,) * 2 == ends(cf.SCM(model).bounds("Y"))
    happened = 0.6 * odds / (0.6 * odds + 0.4)
    assert (happened * 2 / 3, happened) == ends(cf.SCM(model).bounds(PNS, given={"X": 1}))
    with pytest.raises(cf.ModelError, match="'reading' has no finite list"):
        cf.SCM(model).bounds("reading(X=1)")


def test_python_branches_add_no_parents():
    def model():
        x = coin("X", 0.5)
        pyro.sample("Y", dist.Bernoulli(0.6 if x else 0.2))
        coin("W", 0.3)

    assert ends(cf.SCM(model).bounds(PNS)) == (0.4, 0.6)
    assert ends(cf.SCM(model).bounds("W(X=1) != W(X=0)")) == (0, 0)


def test_a_value_that_the_site_never_takes():
    scm = cf.SCM(lambda: pyro.sample("Y", dist.Bernoulli(0.2 + 0.3 * coin("X", 0.5))))
    assert ends(scm.bounds("Y(X=X + 1) > Y", given={"X": 1})) == (0.3, 0.5)


def test_a_long_history_is_summed_out():
    def model():
        state = coin("A0", 0.5)
        for at in range(1, 60):
            state = coin(f"A{at}", [0.3, 0.7], state)
        coin("Y", [0.2, 0.6], coin("X", [0.1, 0.9], state))

    assert ends(cf.SCM(model).bounds(PN)) == (2 / 3, 1)


def test_refusals():
    with pytest.raises(cf.ModelError, match="'X' has no finite list"):
        cf.SCM(lambda: pyro.sample("X", dist.Normal(0.0, 1.0))).bounds("X")
    with pytest.raises(cf.ImpossibleEvidenceError):
        cf.SCM(lambda: coin("Y", [0.5, 0.0], coin("X", 0.5))).bounds(PN)
