"""The fast linear algebra against dense Gaussians and brute-force sums."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from scipy.special import softmax
from scipy.stats import multivariate_normal

from ppl_cf.effects.counterfactual import counterfactual_draws
from ppl_cf.effects.gram import Columns, Gram, Layer, head_loadings
from ppl_cf.effects.sampler import AMPLITUDES, Block, Sampler, State
from ppl_cf.effects.selection import Pool, Slots, term_scales
from ppl_cf.effects.terms import Factor
from ppl_cf.effects.variational import Batch, IntegratedLikelihood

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
    return Pool([(Factor(j, 0),) for j in range(products)], [1.5] * products, 3, np.full((1, products), 1e9))


def assert_frequencies(visits, exact):
    """Within four standard errors, allowing for one effective draw in three."""
    counts = Counter(visits)
    for key, chance in exact.items():
        assert abs(counts[key] / len(visits) - chance) < 4 * np.sqrt(3 * chance * (1 - chance) / len(visits)) + 1e-3


def test_layer_evidence():
    found = Layer(gram(), LOADINGS, NOISE, COLUMNS).log_evidence() + np.log(WEIGHT).sum() / 2
    assert found == pytest.approx(dense_evidence(COLUMNS))


def test_integrated_likelihood_and_its_gradient():
    spread = [csr_array((load, (COLUMNS.feature, np.arange(5)))) for load in LOADINGS[COLUMNS.head].T]
    batch = Batch(None, None, ARM, TARGET, WEIGHT)
    inputs = [torch.tensor(a, requires_grad=True) for a in (FEATURES, np.log(COLUMNS.scale), np.log(NOISE) / 2)]
    assert IntegratedLikelihood.apply(*inputs, spread, batch).item() == pytest.approx(dense_evidence(COLUMNS))
    assert torch.autograd.gradcheck(lambda *a: IntegratedLikelihood.apply(*a, spread, batch), inputs)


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
    block = Block("block", np.array([2, 3]), profile[None], cost=0.5, family="block", price=0.5)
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
    means, scales = np.array([1.0, 10.0])[:, None, None] * np.ones((2, 2, 1)), np.array([[1.0], [3.0]])
    draws = counterfactual_draws(means, scales, np.array([0, 1]), np.array([3.0, 7.0]), np.array([1, 0]), False)
    assert draws[:, 0].tolist() == [16, 0]
