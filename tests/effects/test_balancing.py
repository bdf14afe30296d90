import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_cf as cf
from ppl_cf.effects.balancing import nearest_opposite, objective
from ppl_cf.effects.features.discrepancy import discrepancy

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3))
T = (X[:, 0] + rng.normal(size=400) > 0.5) * 1
EFFECT = 2 + X[:, 1]
Y = X[:, 0] + T * EFFECT + rng.normal(0, 0.1, 400)


def spectral_norm(phi, t):
    factual, flipped = np.column_stack([phi, t]), np.column_stack([phi, 1 - t])
    return np.linalg.norm((factual.T @ factual - flipped.T @ flipped) / len(t), 2)


@pytest.fixture(scope="module")
def linear():
    return cf.BalancingLinear(seed=0).fit(X, treatment=T, outcome=X[:, 0] + 2 * T)


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.floats(0, 1), st.integers(1, 6))
def test_discrepancy_is_the_spectral_norm(seed, share, width):
    rng = np.random.default_rng(seed)
    t = (rng.random(30) < share) * 1.0
    phi = rng.normal(size=(30, width)) + rng.normal(size=width) * t[:, None] + 1
    assert discrepancy(torch.tensor(phi), torch.tensor(t)).item() == pytest.approx(spectral_norm(phi, t))


def test_objective_has_the_papers_three_terms(linear):
    distances = np.where(T[:, None] == T, np.inf, ((X[:, None] - X) ** 2).sum(2))
    x, t, y = (torch.tensor(a, dtype=torch.float64) for a in (X, T, Y))
    neighbour = nearest_opposite(x, t, torch.arange(400))
    assert neighbour.tolist() == distances.argmin(1).tolist()

    output, phi = linear.network_.output, X * linear.network_.phi.logits.softmax(0).numpy()
    h = [np.column_stack([phi, arm]) @ output.weight[0].numpy() + output.bias.item() for arm in (T, 1 - T)]
    by_hand = np.abs(h[0] - Y).mean() + 2 * spectral_norm(phi, T) + 3 * np.abs(h[1] - Y[neighbour]).mean()
    assert objective(linear.network_, x, t, y, y[neighbour], 2, 3).item() == pytest.approx(by_hand)


def test_linear_finds_a_constant_effect(linear):
    assert np.allclose(linear.effect(X), 2, atol=0.02)
    assert np.allclose(linear.counterfactual()["mean"], X[:, 0] + 2 * (1 - T), atol=0.05)


def test_ite_keeps_the_observed_outcome(linear):
    assert np.allclose(linear.ite(X, treatment=T, outcome=X[:, 0] + 2 * T + 1), np.where(T, 3, 1), atol=0.05)


def test_alpha_moves_weight_off_the_imbalanced_covariate():
    fits = [cf.BalancingLinear(alpha=alpha, steps=100, seed=0).fit(X, treatment=T, outcome=Y) for alpha in (0, 30)]
    free, balanced = (fit.network_.phi.logits.softmax(0)[0] for fit in fits)
    assert balanced < free / 3


def test_only_layers_after_the_treatment_let_the_effect_vary():
    deep, flat = (cf.BalancingNet(shape, seed=0).fit(X, treatment=T, outcome=Y) for shape in [(2, 2), (4, 0)])
    assert np.sqrt(np.mean((deep.effect(X) - EFFECT) ** 2)) < 0.4 * EFFECT.std()
    assert flat.effect(X).std() < 1e-9
    assert flat.ate() == pytest.approx(2, abs=0.4)


def test_same_seed_same_fit():
    state = torch.get_rng_state()
    first, second = (
        cf.BalancingNet(steps=5, gamma=1, seed=3).fit(X, treatment=T, outcome=Y).effect() for _ in range(2)
    )
    assert np.array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_refusals():
    with pytest.raises(cf.DataError, match="compares two"):
        cf.BalancingLinear().fit(X, treatment=np.arange(400) % 3, outcome=Y)
    with pytest.raises(cf.QueryError, match="layers"):
        cf.BalancingNet(layers=4).fit(X, treatment=T, outcome=Y)


@pytest.mark.parametrize("seed", range(3))
def test_balancing_does_not_switch_off_a_strong_confounder(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 6))
    t = x[:, 0] + rng.logistic(size=1000) > 0
    y = -2 * x[:, 0] + t * (1 + x[:, 0]) + rng.normal(size=1000)
    assert y[t].mean() < y[~t].mean()
    effect = cf.BalancingNet(seed=seed).fit(x, treatment=t, outcome=y).effect()
    assert effect.mean() > 0.5 and np.corrcoef(effect, x[:, 0])[0, 1] > 0.7
