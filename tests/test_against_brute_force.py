"""Every method against a plain sum over the noise, on random stories."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_stories import mean_of, random_hidden_story, random_question, random_story

import ppl_cf as cf

EXACT = ["twin", "enumerate"]
seeds = st.integers(0, 2**32)


def assert_matches(answer, probs):
    assert answer.mcse == 0
    assert answer.mean == pytest.approx(mean_of(probs), abs=1e-9)
    for value in {*probs, *answer.probs.index}:
        assert answer.probs.get(value, 0) == pytest.approx(probs.get(value, 0), abs=1e-9)


@given(seeds)
@settings(max_examples=60)
def test_explicit_noise(seed):
    rng = np.random.default_rng(seed)
    story = random_story(rng)
    scm = cf.SCM(story.model)
    for _ in range(3):
        target, evidence, probs = random_question(rng, story)
        for method in EXACT:
            answer = scm.query(target, given=evidence, method=method)
            assert answer.method == method
            assert_matches(answer, probs)


@pytest.mark.parametrize("kind", ["monotone", "independent"])
@given(seeds)
@settings(max_examples=40)
def test_assumed_noise(kind, seed):
    rng = np.random.default_rng(seed)
    story = random_hidden_story(rng, kind)
    target, evidence, probs = random_question(rng, story)
    for method in EXACT:
        assert_matches(cf.SCM(story.model, noise=kind).query(target, given=evidence, method=method), probs)


@given(seeds)
@settings(max_examples=50)
def test_an_answer_without_an_assumption_holds_under_any(seed):
    rng = np.random.default_rng(seed)
    story = random_hidden_story(rng, "independent")
    target, evidence, probs = random_question(rng, story)
    outcomes = []
    for method in EXACT:
        try:
            outcomes.append(cf.SCM(story.model).query(target, given=evidence, method=method).mean)
        except cf.UndeterminedError:
            outcomes.append(None)
    assert outcomes[0] == pytest.approx(outcomes[1])
    if outcomes[0] is not None:
        assert outcomes[0] == pytest.approx(mean_of(probs), abs=1e-9)
        monotone = cf.SCM(replace(story, kind="monotone").model, noise="monotone").query(target, given=evidence)
        assert outcomes[0] == pytest.approx(monotone.mean, abs=1e-9)


@pytest.mark.parametrize("hidden", [False, True])
@given(seeds)
@settings(max_examples=12)
def test_plain_python_mechanisms(hidden, seed):
    rng = np.random.default_rng(seed)
    story = random_hidden_story(rng, "monotone") if hidden else random_story(rng, variables=3, noises=2)
    target, evidence, probs = random_question(rng, story)
    scm = cf.SCM(story.python_model, noise="monotone" if hidden else None)
    for method in EXACT:
        assert_matches(scm.query(target, given=evidence, method=method), probs)


@pytest.mark.parametrize("method", ["importance", "mcmc", "svi"])
@pytest.mark.parametrize("kind", [None, "monotone", "independent"])
@given(seeds)
@settings(max_examples=4)
def test_samplers(method, kind, seed):
    rng = np.random.default_rng(seed)
    story = random_story(rng) if kind is None else random_hidden_story(rng, kind)
    target, evidence, probs = random_question(rng, story)
    answer = cf.SCM(story.model, noise=kind).query(target, given=evidence, method=method, seed=seed)
    assert answer.method == method
    assert abs(answer.mean - mean_of(probs)) <= 4 * answer.mcse + 1e-12


@given(seeds)
@settings(max_examples=15)
def test_gumbel_noise_against_simulated_gumbels(seed):
    rng = np.random.default_rng(seed)
    story = random_hidden_story(rng, "monotone")
    count, gumbels = 200_000, {name: rng.gumbel(size=(200_000, size)) for name, size in story.sizes.items()}

    def simulate(action):
        values = {}
        for name, (parents, table) in story.variables.items():
            with np.errstate(divide="ignore"):
                chosen = (np.log(table[tuple(values[each] for each in parents)]) + gumbels[name]).argmax(axis=1)
            values[name] = np.full(count, action[name]) if name in action else chosen
        return values

    factual, other = simulate({}), simulate({"V0": 1, "V1": 0})
    seen = int(factual["V3"][0])
    draws = other["V3"][factual["V3"] == seen]
    scm = cf.SCM(story.model, noise="gumbel")
    twin, listed, sampled = (
        scm.query("V3(V0=1, V1=0)", given={"V3": seen}, method=m, seed=0) for m in [*EXACT, "importance"]
    )
    assert abs(twin.mean - draws.mean()) <= 4.5 * draws.std() / len(draws) ** 0.5 + 1e-9
    assert listed.mean == pytest.approx(twin.mean, abs=1e-9)
    assert abs(sampled.mean - twin.mean) <= 4.5 * sampled.mcse + 1e-9


@pytest.mark.parametrize("method", EXACT)
@pytest.mark.parametrize("kind", [None, "monotone", "gumbel", "independent"])
@given(seeds)
@settings(max_examples=8)
def test_consistency_composition_and_effectiveness(method, kind, seed):
    rng = np.random.default_rng(seed)
    scm = cf.SCM((random_story(rng) if kind is None else random_hidden_story(rng, "monotone")).model, noise=kind)
    seen = int(scm.sample(1, seed=seed)["V1"].iloc[0])
    assert scm.query(f"V3(V1={seen}) == V3", given={"V1": seen}, method=method).mean == pytest.approx(1)
    assert scm.query("V3(V0=1, V2=V2(V0=1)) == V3(V0=1)", method=method).mean == pytest.approx(1)
    assert scm.query("V2(V2=1, V0=0) == 1", method=method).mean == pytest.approx(1)
