"""The fast linear algebra against dense Gaussians and brute-force sums."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm

from ppl_cf.effects.counterfactual import counterfactual_draws
from ppl_cf.effects.features.terms import ShapedCovariate
from ppl_cf.effects.fitting.variational import Heads
from ppl_cf.effects.searching.blocks import HeadBlock
from ppl_cf.effects.searching.gram import Columns, Gram, Layer, head_loadings
from ppl_cf.effects.searching.rows import decorrelated
from ppl_cf.effects.searching.sampler import AMPLITUDES, Sampler, State
from ppl_cf.effects.searching.selection import Pool, Slots, term_scales
from ppl_cf.regression.families import Normal

rng, ROWS = np.random.default_rng(0), 60
FEATURES = np.vstack([np.ones(ROWS), rng.normal(size=(3, ROWS))])
ARM, WEIGHT, NOISE = np.repeat([0, 1], ROWS // 2), rng.uniform(0.5, 2, ROWS), np.array([0.8, 1.3])
TARGET = 0.45 * FEATURES[1] + 0.3 * FEATURES[2] + rng.normal(size=ROWS)
LOADINGS = head_loadings(2)
COLUMNS = Columns(np.array([0, 1, 1, 2, 3]), np.array([0, 0, 2, 3, 1]), np.array([2.0, 1, 0.5, 0.3, 0.7]))
CONSTANT = Columns(*(field[:1] for field in COLUMNS))


def gram(arm=ARM):
    total = Gram.empty(arm.max() + 1, len(FEATURES))
    for one in np.unique(arm):
        total.add(one, FEATURES[:, arm == one], TARGET[arm == one], WEIGHT[arm == one])
    return total


def dense_evidence(columns, arm=ARM):
    design = FEATURES[columns.feature] * LOADINGS[columns.head][:, arm] * columns.scale[:, None]
    covariance = design.T @ design + np.diag(NOISE[arm] / WEIGHT)
    return multivariate_normal(cov=covariance).logpdf(TARGET) + ROWS * np.log(2 * np.pi) / 2


def beside_constant(features, scales):
    return Columns.join([CONSTANT, Columns(np.array(features, int), np.zeros(len(features), int), np.array(scales))])


def pool(products):
    return Pool([(ShapedCovariate(j, 0),) for j in range(products)], [1.5] * products, 3, np.full((1, products), 1e9))


def assert_frequencies(visits, exact):
    """Within four standard errors, allowing for one effective draw in three."""
    counts = Counter(visits)
    for key, chance in exact.items():
        assert abs(counts[key] / len(visits) - chance) < 4 * np.sqrt(3 * chance * (1 - chance) / len(visits)) + 1e-3


def test_layer_evidence():
    found = Layer(gram(), LOADINGS, NOISE, COLUMNS).log_evidence() + np.log(WEIGHT).sum() / 2
    assert found == pytest.approx(dense_evidence(COLUMNS))


def test_the_guide_for_the_heads_is_their_exact_posterior():
    """Then the ELBO is the evidence: in every draw, and on average with the divergence in closed form."""
    heads = Heads(Layer(gram(), LOADINGS, NOISE, COLUMNS))
    prior = torch.distributions.Independent(torch.distributions.Normal(0, torch.tensor(COLUMNS.scale).float()), 1)
    draws = heads.rsample()[:, 0]
    means = draws.numpy() @ (FEATURES[COLUMNS.feature] * LOADINGS[COLUMNS.head][:, ARM])
    fit = norm.logpdf(TARGET, means, np.sqrt(NOISE[ARM] / WEIGHT)).sum(1) + ROWS * np.log(2 * np.pi) / 2
    elbo = fit + (prior.log_prob(draws) - heads.log_prob(draws)).numpy()
    assert elbo == pytest.approx(dense_evidence(COLUMNS), abs=1e-3)
    dense = torch.distributions.MultivariateNormal(heads.loc, heads.root.T @ heads.root)
    dense_prior = torch.distributions.MultivariateNormal(prior.mean, torch.diag(prior.variance))
    divergence = torch.distributions.kl_divergence
    assert divergence(heads, prior).item() == pytest.approx(divergence(dense, dense_prior).item(), rel=1e-4)


def test_decorrelated_rows_give_generalised_least_squares():
    starts = np.array([0, 1, 7, 30])
    cell = np.searchsorted(starts, np.arange(ROWS), side="right")
    covariance = np.diag(1 / WEIGHT) + 0.4 * (cell == cell[:, None])
    features = decorrelated(FEATURES, starts, WEIGHT, 0.4)
    assert np.allclose((features * WEIGHT) @ features.T, FEATURES @ np.linalg.solve(covariance, FEATURES.T))


def test_slots_visit_each_set_of_terms_as_often_as_its_posterior():
    arm, candidates, scales = np.zeros(ROWS, int), pool(3), term_scales(NOISE[:1])
    candidates.log_odds = lambda places, heads: np.full((1, 3), -4.0)
    exact = Counter()
    sets = [
        (chosen, sizes) for k in range(4) for chosen in combinations(range(3), k) for sizes in product((0, 1), repeat=k)
    ]
    scores = [dense_evidence(beside_constant(np.add(c, 1), scales[list(s)]), arm) - 4 * len(c) for c, s in sets]
    for (chosen, _), chance in zip(sets, softmax(scores), strict=True):
        exact[chosen] += chance
    assert max(exact.values()) < 0.8  # or the test would say little

    slots, visits = Slots(Layer(gram(arm), head_loadings(1), NOISE[:1], CONSTANT), candidates, [], spare=3), []
    chain = np.random.default_rng(0)
    for _ in range(3000):
        slots.sweep(chain)
        visits.append(tuple(sorted(term.product[0].column for term in slots.terms())))
    assert_frequencies(visits, exact)


def test_a_block_takes_each_amplitude_as_often_as_its_posterior():
    arm, profile = np.zeros(ROWS, int), np.array([1.0, 0.5])
    block = HeadBlock("block", np.array([2, 3]), profile[None], cost=0.5, price=0.5)
    scores = [
        dense_evidence(beside_constant([2, 3], a * profile), arm) - 1 - np.log(len(AMPLITUDES)) for a in AMPLITUDES
    ]
    exact = dict(zip([*AMPLITUDES, 0], softmax([*scores, dense_evidence(CONSTANT, arm)]), strict=True))

    state, visits = State(NOISE[:1]), []
    sampler = Sampler(gram(arm), head_loadings(1), CONSTANT, [block], pool(0), state, np.random.default_rng(0))
    sampler.thinness[:] = 0
    for _ in range(2000):
        sampler.sweep_blocks()
        visits.append(state.on.get(("block", 0), (0, 0))[1])
    assert_frequencies(visits, exact)


def test_a_unit_keeps_its_quantile():
    def mechanism(arm):
        mean, scale = torch.tensor([[1.0, 10.0], [1.0, 3.0]])[:, arm, None]
        return Normal(), [mean, scale.log(), *torch.zeros(3, 2, 1)]

    draws = counterfactual_draws(mechanism, np.array([0, 1]), np.array([3.0, 7.0]), np.array([1, 0]))
    assert draws[:, 0].tolist() == pytest.approx([16, 0], abs=1e-5)
