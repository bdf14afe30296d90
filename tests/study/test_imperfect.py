"""Missing, selected, mismeasured and separate samples, against true models and plain linear programmes."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import linprog
from study.imperfect_models import DESIGNS, random_design, true_effect
from study.true_models import QUERIES, TrueModel, counts

import ppl_cf as cf

ATE = cf.queries.ate("X", "Y")
SMALL = counts("XY", [80, 20, 40, 60])
GAPPY = pd.concat([SMALL, pd.DataFrame({"X": [0, 1], "Y": np.nan, "n": [25, 100]})], ignore_index=True)


def ends(bounds, tolerance=1e-7):
    return pytest.approx((bounds.lower, bounds.upper), abs=tolerance)


@pytest.mark.parametrize("name", DESIGNS)
def test_truth_lies_within_the_bounds(name):
    design = DESIGNS[name]
    for seed, query in enumerate(["ate", "pn"] if design.linear else ["ate"]):
        model, (target, evidence, quantity, event) = design.model(seed), QUERIES[query]
        bounds = design.study(model).bounds(target, given=evidence, time_limit=0.6)
        assert bounds.lower - 1e-6 <= model.mean(quantity, event) <= bounds.upper + 1e-6
        if design.linear and query == "ate":
            assert bounds.sharp and bounds.method != "global solver"


@pytest.mark.parametrize(
    "name",
    [
        "missing at random",
        "confounder missing at random",
        "outcome hides itself",
        "both missing, explained",
        "selected on treatment",
        "two-sample chain",
    ],
)
def test_recoverable_effects_are_points(name):
    model = DESIGNS[name].model(2)
    bounds = DESIGNS[name].study(model).bounds(ATE)
    assert bounds.identified and bounds.lower == pytest.approx(true_effect(model), abs=1e-6)


# The instrument model's whole response functions: X at Z = 0 and 1, then Y at X = 0 and 1.
TYPES = np.array(list(product((0, 1), repeat=4)))
EFFECT = TYPES[:, 3] - TYPES[:, 2]


def shows(z, x=None, y=None):
    """Which functions answer z with x and y."""
    takes = TYPES[:, z]
    outcomes = TYPES[np.arange(16), 2 + takes]
    return 1.0 * ((x is None or takes == x) & (y is None or outcomes == y))


def effect_range(equal, at_least=()):
    rows, totals = zip((np.ones(16), 1), *equal, strict=True)
    floors = {"A_ub": [-row for row, _ in at_least], "b_ub": [-total for _, total in at_least]} if at_least else {}
    return tuple(sign * linprog(sign * EFFECT, A_eq=rows, b_eq=totals, **floors).fun for sign in (1, -1))


def within(table, z, **values):
    arm = table[z == table.Z]
    return arm.n[(arm[list(values)] == list(values.values())).all(axis=1)].sum() / arm.n.sum()


@pytest.mark.parametrize("seed", range(5))
def test_missing_outcomes_match_a_linear_programme(seed):
    design = DESIGNS["instrument, outcome missing anyhow"]
    model = design.model(seed)
    (table,) = design.tables(model)
    equal = [(shows(z, x), within(table, z, X=x)) for z, x in product((0, 1), repeat=2)]
    at_least = [(shows(z, x, y), within(table, z, X=x, Y=y)) for z, x, y in product((0, 1), repeat=3)]
    assert effect_range(equal, at_least) == ends(design.study(model).bounds(ATE))


@pytest.mark.parametrize("seed", range(5))
def test_separate_samples_match_a_linear_programme(seed):
    design = DESIGNS["two-sample instrument"]
    model = design.model(seed)
    table = model.table()
    equal = [(shows(z, x=1), within(table, z, X=1)) for z in (0, 1)]
    equal += [(shows(z, y=1), within(table, z, Y=1)) for z in (0, 1)]
    assert effect_range(equal) == ends(design.study(model).bounds(ATE))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("known", [False, True])
def test_selection_on_the_outcome_matches_a_linear_programme(seed, known):
    design = DESIGNS["confounded case-control" + ", known share" * known]
    model = design.model(seed)
    seen = design.tables(model)[0].groupby(["X", "Y"]).n.sum()
    equal = [(shows(0, x, y) - seen[x, y] / seen[:, y].sum() * shows(0, y=y), 0) for x, y in seen.index]
    at_least = [(shows(0, x, y), seen[x, y]) for x, y in seen.index if known]
    assert effect_range(equal, at_least) == ends(design.study(model).bounds(ATE), 5e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_proxy_that_never_reverses_matches_a_linear_programme(seed):
    seen = np.random.default_rng(seed).dirichlet([1, 1], 2)
    # Y at X = 0 and 1, then its proxy at Y = 0 and 1.
    allowed = [(TYPES[:, 2] > TYPES[:, 3], 0)]
    rows, totals = zip((np.ones(16), 1), *allowed, *((shows(x, y=1), seen[x, 1]) for x in (0, 1)), strict=True)
    gain = TYPES[:, 1] - TYPES[:, 0]
    expected = tuple(sign * linprog(sign * gain, A_eq=rows, b_eq=totals).fun for sign in (1, -1))
    options = {"weights": "n", "states": {"Y": [0, 1]}, "assume": "P(Y=1) >= P(Y=0)"}
    assert expected == ends(cf.Study("X -> Y -> P; Y <-> P; Y [latent]", counts("XP", seen), **options).bounds(ATE))


def test_manskis_bounds_however_a_gap_is_written():
    for gap in (np.nan, None, "", "N/A"):
        table = GAPPY.assign(Y=GAPPY.Y.astype(object).where(GAPPY.Y.notna(), gap))
        bounds = cf.Study("X -> Y", table, weights="n").bounds(ATE)
        assert ends(bounds) == (60 / 200 - 45 / 125, 160 / 200 - 20 / 125)
    assert "'Y' is missing from 38.5% of the data, for any reason" in bounds.assumptions


def test_missing_treatments_match_a_grid():
    table = pd.concat([SMALL, pd.DataFrame({"X": np.nan, "Y": [0, 1], "n": [30, 50]})])
    well, ill = np.meshgrid(np.linspace(0, 30, 31), np.linspace(0, 50, 51))
    effects = (60 + ill) / (100 + ill + well) - (70 - ill) / (180 - ill - well)
    assert (effects.min(), effects.max()) == ends(cf.Study("X -> Y", table, weights="n").bounds(ATE), 5e-5)


def test_a_case_control_study_fixes_only_the_odds_ratio():
    bounds = cf.Study("X -> Y -> S; S [s]", SMALL, weights="n").bounds(ATE)
    assert ends(bounds, 5e-5) == (0, (6**0.5 - 1) / (6**0.5 + 1))
    everyone = cf.Study("X -> Y -> S; S [s]", SMALL, weights="n", selected_share=1).bounds(ATE)
    assert ends(everyone, 5e-5) == (0.4, 0.4)


def test_a_table_of_the_whole_population_mends_a_selected_one():
    model = DESIGNS["case-control"].model(0)
    census = model.table()[["Y", "n"]].assign(S=np.nan)
    study = cf.Study("X -> Y -> S; S [selected]", [*DESIGNS["case-control"].tables(model), census], weights="n")
    assert ends(study.bounds(ATE), 1e-6) == (true_effect(model),) * 2


def test_a_trial_with_dropouts():
    model = TrueModel("XY YR", "XY", seed=1)
    trial = model.table("X").pipe(lambda table: table.assign(Y=table.Y.where(table.R == 1))).drop(columns="R")
    arms = [trial[x == trial.X] for x in (0, 1)]
    low, high = ([arm.n @ arm.Y.fillna(fill) / arm.n.sum() for arm in arms] for fill in (0, 1))
    study = cf.Study("X -> Y; X <-> Y", experiments={"X": trial}, weights="n")
    assert ends(study.bounds(ATE)) == (low[1] - high[0], high[1] - low[0])


@pytest.mark.parametrize("name", ["outcome missing anyhow", "missing at random", "confounder missing at random"])
def test_intervals_cover(name):
    model, rng, samples = DESIGNS[name].model(1), np.random.default_rng(0), 15
    intervals = [DESIGNS[name].study(model, 500, rng).bounds(ATE).interval() for _ in range(samples)]
    assert sum(low <= true_effect(model) <= high for low, high in intervals) >= stats.binom.ppf(0.01, samples, 0.9)


def test_a_curved_likelihood_gives_the_interval_of_the_complete_rows_when_gaps_are_blind():
    table = pd.concat([SMALL, pd.DataFrame({"X": np.nan, "Y": np.nan, "n": [50]})])
    gappy = cf.Study("X -> Y; R", table, weights="n", missing={"X": "R", "Y": "R"}).bounds(ATE)
    assert gappy.interval() == pytest.approx(cf.Study("X -> Y", SMALL, weights="n").bounds(ATE).interval(), abs=2e-3)


def test_contradictions_are_named():
    with pytest.raises(cf.RefutedError, match="'X' is independent of 'R'"):
        cf.Study("X -> Y; R", GAPPY, weights="n", missing={"Y": "R"}).bounds(ATE)
    with pytest.raises(cf.RefutedError, match="assumption"):
        cf.Study("X -> Y", GAPPY.assign(n=[80, 20, 10, 90, 5, 5]), weights="n", assume="Y(X=1) <= Y(X=0)").bounds(ATE)
    with pytest.raises(cf.RefutedError, match="tables disagree"):
        cf.Study("X -> Y", [SMALL, counts("Y", [10, 190])], weights="n").bounds(ATE)
    with pytest.raises(cf.RefutedError, match="no unit could"):
        cf.Study("X -> Y", GAPPY, weights="n", assume="Y(X=0) == 0").bounds(ATE)


def test_a_latent_variable_needs_its_states():
    with pytest.raises(cf.QueryError, match="states="):
        cf.Study("X -> T -> Y; T [latent]", SMALL, weights="n").bounds("T(X=1)")
    study = cf.Study("X -> T -> Y; T [latent]", SMALL, weights="n", states={"T": ["well", "ill"]}, assume="Y == T")
    assert ends(study.bounds("T(X=1) == 'ill'"), 5e-5) == (0.6, 0.6)


@pytest.mark.parametrize(
    ("graph", "table", "options", "message"),
    [
        ("X -> Y", GAPPY, {"missing": {"Y": "R"}}, "missing names 'R'"),
        ("X -> Y -> R", GAPPY, {"missing": ["Y"]}, "dict"),
        ("X -> Y -> R", GAPPY.assign(R=1), {"missing": {"Y": "R"}}, "row 4"),
        ("X -> Y -> R", GAPPY, {"missing": {"Y": "R", "X": "R"}}, "a node each"),
        ("X -> Y", SMALL.assign(Y=np.nan), {}, "every row"),
        ("X -> Y", SMALL, {"selected_share": 0.3}, r"\[selected\]"),
        ("X -> Y -> S; S [s]", SMALL, {"selected_share": 31}, "at most 1"),
        ("X -> Y -> S; S [s]", SMALL.assign(S=2), {}, "1 and 0"),
        ("X -> Y", SMALL, {"states": {"Y": [0]}}, "two or more"),
        ("X -> Y", SMALL, {"states": {"Y": [1, 2]}}, "each value"),
        ("X -> Y", [SMALL, counts("AB", [1] * 4)], {}, "table 2"),
        ("X -> Y", SMALL, {"experiments": {"X": SMALL.assign(X=[0, 1, 1, None])}}, "arm"),
        ("X -> Y", SMALL, {"survey_weights": "n"}, "one column"),
    ],
)
def test_bad_arguments(graph, table, options, message):
    with pytest.raises(cf.DataError, match=message):
        cf.Study(graph, table, weights="n", **options)


ROWS = SMALL.loc[SMALL.index.repeat(SMALL.n), ["X", "Y"]]


def test_survey_weights_give_the_weighted_answer_at_the_effective_size():
    rows = ROWS.assign(w=np.resize([1000.0, 3000.0], 200))  # the effective size is 0.8 of the rows
    weighted = cf.Study("X -> Y", rows, survey_weights="w").bounds(ATE)
    smaller = cf.Study("X -> Y", SMALL.assign(n=SMALL.n * 0.8), weights="n").bounds(ATE)
    assert ends(weighted) == (0.4, 0.4) and weighted.interval() == pytest.approx(smaller.interval())


def test_an_undersampled_arm_counts_for_no_more_than_its_rows():
    rows = ROWS.assign(w=np.where(ROWS.X == 1, 20, 1))
    weighted = cf.Study("X -> Y", rows, survey_weights="w").bounds("Y(X=1)")
    assert weighted.interval() == pytest.approx(cf.Study("X -> Y", ROWS).bounds("Y(X=1)").interval(), abs=2e-3)


def test_fractional_weights_are_never_counts():
    bounds = cf.Study("X -> Y", ROWS.assign(w=1234.5), weights="w").bounds(ATE)
    with pytest.raises(cf.DataError, match="survey_weights="):
        bounds.interval()


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_truth_lies_within_the_bounds_under_random_mixtures_of_faults(seed):
    design = random_design(np.random.default_rng(seed))
    model, (target, evidence, quantity, event) = design.model(seed), QUERIES[["ate", "ett", "pns"][seed % 3]]
    bounds = design.study(model).bounds(target, given=evidence, time_limit=0.3)
    assert bounds.lower - 1e-6 <= model.mean(quantity, event) <= bounds.upper + 1e-6


@pytest.mark.parametrize("share", [1e-3, 1e-4, 1e-6])
def test_a_tiny_selected_share_loses_no_solution(share):
    bounds = cf.Study("X -> Y -> S; S [s]", SMALL, weights="n", selected_share=share).bounds(ATE)
    assert bounds.upper == pytest.approx((6**0.5 - 1) / (6**0.5 + 1) + 2e-5, abs=2.1e-5)


def test_a_rare_outcome_that_hides_itself_is_still_recovered():
    risks, seen = np.array([[0.996, 0.004], [0.995, 0.005]]), np.array([0.004, 0.6])
    lost = pd.DataFrame({"X": [0, 1], "Y": np.nan, "n": risks @ (1 - seen)})
    study = cf.Study("X -> Y -> R", pd.concat([counts("XY", risks * seen), lost]), weights="n", missing={"Y": "R"})
    bounds = study.bounds(ATE)
    assert bounds.lower - 1e-8 <= 0.001 <= bounds.upper + 1e-8
