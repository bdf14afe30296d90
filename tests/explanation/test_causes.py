"""Actual causes against the textbook's verdicts, and against a search of every subset."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from random_stories import random_hidden_story, random_story

import ppl_cf as cf
from ppl_cf.models.mediation import mediation
from ppl_cf.models.stones import stones


def story(roots, **rules):
    """Fair coins, and sites that are functions of those before them."""

    def model():
        values = {name: pyro.sample(name, dist.Bernoulli(0.5)) for name in roots}
        for name, rule in rules.items():
            values[name] = pyro.deterministic(name, 1.0 * rule(values))

    return cf.SCM(model)


def trumping():
    major, sergeant = (pyro.sample(name, dist.Categorical(torch.ones(3))) - 1 for name in "MS")
    pyro.deterministic("Y", torch.where(major != 0, major, sergeant))


def verdicts(result):
    return {"".join(row.cause): (row.responsibility, "".join(row.held)) for row in result.table.itertuples()}


TEXTBOOK = {
    "two stones": (lambda: cf.SCM(stones), {"ST": 1, "BT": 1}, {"ST": (1 / 2, "BH"), "SH": (1 / 2, "BH")}),
    "both needed": (lambda: story("LM", Y=lambda v: v["L"] * v["M"]), {"L": 1, "M": 1}, {"L": (1, ""), "M": (1, "")}),
    "either": (lambda: story("LM", Y=lambda v: v["L"] + v["M"] > 0), {"L": 1, "M": 1}, {"LM": (1 / 2, "")}),
    "prisoner": (
        lambda: story("ABC", Y=lambda v: v["A"] * v["B"] + v["C"] > 0),
        {"A": 1, "B": 0, "C": 1},
        {"C": (1, "")},
    ),
    "vote": (
        lambda: story("ABCDE", Y=lambda v: sum(v.values()) > 2),
        dict.fromkeys("ABCDE", 1),
        {"".join(three): (1 / 3, "") for three in itertools.combinations("ABCDE", 3)},
    ),
    "trumping": (lambda: cf.SCM(trumping), {"M": 2, "S": 2}, {"M": (1, "")}),
    "double prevention": (
        lambda: story(
            "EB", L=lambda v: v["E"] * (1 - v["B"]), H=lambda v: v["L"], K=lambda v: 1 - v["H"], Y=lambda v: v["K"]
        ),
        {"E": 1, "B": 1},
        dict.fromkeys("BLHK", (1, "")),
    ),
    "switch": (lambda: story("F", T=lambda v: v["F"], Y=lambda v: v["T"] >= 0), {"F": 1}, {}),
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_verdicts(name):
    scm, given, expected = TEXTBOOK[name]
    result = scm().causes("Y == 1", given=given)
    assert verdicts(result) == expected
    assert result.is_exact
    assert result.table["probability"].tolist() == pytest.approx([1] * len(expected))


def subsets(names, largest):
    return [some for size in range(largest + 1) for some in itertools.combinations(names, size)]


def exhaustive(story, target, value, given, max_size):
    """By cause, its probability and its mean responsibility."""
    names, totals, evidence = [name for name in story.variables if name != target], {}, 0.0
    for chance, noise in story.units():
        actual = story.solve(noise, {})
        if not chance or any(actual[name] != seen for name, seen in given.items()):
            continue
        evidence, causes = evidence + chance, []
        for cause in subsets(names, max_size)[1:] if actual[target] == value else ():
            if any(set(smaller) < set(cause) for smaller in causes):
                continue
            sizes = (
                len(cause) + len(held)
                for held in subsets([name for name in names if name not in cause], len(names))
                for other in itertools.product(*(range(story.sizes[name]) for name in cause))
                if story.solve(noise, dict(zip(cause, other, strict=True)) | {name: actual[name] for name in held})[
                    target
                ]
                != value
            )
            if size := next(sizes, None):
                causes.append(cause)
                totals[cause] = totals.get(cause, 0) + chance * np.array([1, 1 / size])
    return {cause: (total[0] / evidence, total[1] / total[0]) for cause, total in totals.items()}


def compare_with_exhaustive(story, scm, seed):
    *names, target = story.variables
    unit = scm.sample(1, seed=seed).iloc[0]
    given, candidates = {names[1]: unit[names[1]]}, {name: range(story.sizes[name]) for name in names}
    result = scm.causes(f"{target} == {unit[target]}", given=given, candidates=candidates, max_size=2, seed=seed)
    return result, exhaustive(story, target, unit[target], given, max_size=2)


@pytest.mark.parametrize("seed", range(16))
def test_random_stories_match_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    story = random_hidden_story(rng, "monotone") if seed % 2 else random_story(rng, variables=7, noises=3)
    scm = cf.SCM(story.python_model if seed < 2 else story.model, noise="monotone")
    result, expected = compare_with_exhaustive(story, scm, seed)
    assert result.is_exact
    assert set(result.table["cause"]) == expected.keys()
    for row in result.table.itertuples():
        assert (row.probability, row.responsibility) == pytest.approx(expected[row.cause])


@pytest.mark.parametrize("seed", range(3))
def test_independent_noise_is_sampled(seed):
    story = random_hidden_story(np.random.default_rng(seed), "independent")
    result, expected = compare_with_exhaustive(story, cf.SCM(story.model, noise="independent"), seed)
    assert set(result.table["cause"]) == expected.keys()
    for row, mcse in zip(result.table.itertuples(), result.mcse, strict=True):
        assert row.probability == pytest.approx(expected[row.cause][0], abs=4.5 * mcse + 1e-9)


def test_hidden_noise_needs_an_assumption():
    with pytest.raises(cf.UndeterminedError):
        cf.SCM(mediation).causes("M == 1", given={"X": 1, "M": 1})


def test_continuous_noise_leaves_the_verdict_open():
    def flood():
        rain = pyro.sample("rain", dist.Bernoulli(0.5))
        pyro.sample("level", dist.Normal(rain, 1.0))

    # Given the flood, the noise is above -1; without rain it would have had to be above 0.
    result = cf.SCM(flood).causes("level > 0", given="rain == 1 and level > 0", seed=0)
    assert result.table["probability"][0] == pytest.approx(0.3413 / 0.8413, abs=4 * result.mcse[0])


def test_a_continuous_candidate_says_which_values_were_tried():
    def dose():
        pyro.deterministic("harm", pyro.sample("dose", dist.Normal(0.0, 1.0)) > 1)

    result = cf.SCM(dose).causes("harm", given={"dose": 2.0}, seed=0)
    assert verdicts(result) == {"dose": (1, "")}
    assert not result.is_exact
    assert "usual range" in repr(result)
    assert cf.SCM(dose).causes("harm", given={"dose": 2.0}, candidates={"dose": [1.5, 3]}).table.empty


def test_the_search_follows_paths_and_refuses_what_is_too_large():
    def tree():
        values = {at: pyro.sample(f"n{at}", dist.Bernoulli(0.5)) for at in range(256, 512)}
        for at in range(255, 0, -1):
            values[at] = pyro.deterministic(f"n{at}", torch.maximum(values[2 * at], values[2 * at + 1]))

    scm, given = cf.SCM(tree), {f"n{at}": int(at == 256) for at in range(256, 512)}
    assert set(verdicts(scm.causes("n1 == 1", given=given, max_size=1))) == {f"n{2**depth}" for depth in range(1, 9)}
    with pytest.raises(cf.TooLargeError, match="fewer candidates"):
        scm.causes("n1 == 1", given=given)


def test_what_did_not_happen_has_no_cause():
    result = cf.SCM(stones).causes("Y == 1", given={"ST": 0, "BT": 0})
    assert result.table.empty
    assert "did not happen" in repr(result)


def test_sentences_and_plot():
    result = cf.SCM(stones).causes("Y == 1", given={"ST": 1, "BT": 1})
    assert "ST = 1 is a cause: had ST been 0, with BH held at 0, it would not have happened." in repr(result)
    assert [label.get_text() for label in result.plot().get_yticklabels()] == ["ST", "SH"]


@pytest.mark.parametrize(
    ("event", "options", "message"),
    [
        ("ST + BT", {}, "quantity"),
        ("Y == 1", {"candidates": ["Suzy"]}, "no variable"),
        ("Y == 1", {"candidates": {"ST": []}}, "values to try"),
        ("Y == 1", {"max_size": 0}, "max_size"),
    ],
)
def test_bad_arguments(event, options, message):
    with pytest.raises(cf.QueryError, match=message):
        cf.SCM(stones).causes(event, **options)
