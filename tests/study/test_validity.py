"""Bounds against true models, closed forms and the full linear programme."""

import sys
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from study.true_models import GRAPHS, QUERIES, TrueModel, counts

import ppl_cf as cf

ATE = cf.queries.ate("X", "Y")
MONOTONE = "Y(X=1) >= Y(X=0)"


def study_of(model, **options):
    return cf.Study(model.graph, model.table(), weights="n", **options)


def ends(bounds):
    return pytest.approx((bounds.lower, bounds.upper), abs=1e-7)


@pytest.mark.parametrize("graph", GRAPHS)
def test_truth_lies_within_the_bounds(graph):
    for seed, (name, (target, evidence, quantity, event)) in enumerate(QUERIES.items()):
        model = TrueModel(*GRAPHS[graph], seed=seed)
        if name != "nde" or "M" in model.names:
            trials = {"X": model.table("X")} if seed % 3 == 2 else None
            bounds = study_of(model, experiments=trials).bounds(target, given=evidence)
            assert bounds.lower - 1e-7 <= model.mean(quantity, event) <= bounds.upper + 1e-7, name


PAIRS = ["WZ", "WX", "WM", "WY", "ZX", "ZM", "ZY", "XM", "MY"]


@settings(max_examples=30)
@given(
    st.sets(st.sampled_from(PAIRS), max_size=4),
    st.sets(st.sampled_from([*PAIRS, "XY", "ZXY"]), max_size=2),
    st.sampled_from(sorted(QUERIES.keys() - {"nde"})),
    st.integers(0, 1000),
)
def test_truth_lies_within_the_bounds_on_random_graphs(edges, hidden, query, seed):
    model = TrueModel(" ".join(["XY", *sorted(edges)]), " ".join(sorted(hidden)), seed, noise=3)
    target, evidence, quantity, event = QUERIES[query]
    bounds = study_of(model).bounds(target, given=evidence, time_limit=0.3)
    assert bounds.lower - 1e-6 <= model.mean(quantity, event) <= bounds.upper + 1e-6


@pytest.mark.parametrize("graph", ["back door", "front door", "m-bias", "napkin", "mediation"])
@pytest.mark.parametrize("sizes", [{}, {"Y": 3, "Z": 3, "M": 3}])
def test_identified_effects_are_points(graph, sizes):
    model = TrueModel(*GRAPHS[graph], seed=3, sizes=sizes)
    bounds = study_of(model).bounds(ATE)
    assert (model.mean(QUERIES["ate"][2]),) * 2 == ends(bounds)
    assert bounds.identified and bounds.sharp


@pytest.mark.parametrize("seed", range(10))
def test_tian_and_pearl_formulas(seed):
    model = TrueModel("XY", "XY", seed)
    (p00, p01), (p10, p11) = model.table().n.to_numpy().reshape(2, 2)
    y0, y1 = (model.mean(lambda world, x=x: world(X=x)["Y"]) for x in (0, 1))
    y = p01 + p11
    study = study_of(model, experiments={"X": model.table("X")})
    pns = max(0, y1 - y0, y - y0, y1 - y), min(y1, 1 - y0, p11 + p00, y1 - y0 + p10 + p01)
    assert pns == ends(study.bounds(cf.queries.pns("X", "Y")))
    assert (max(0, (y - y0) / p11), min(1, (1 - y0 - p00) / p11)) == ends(study.bounds(cf.queries.pn("X", "Y")))
    assert (max(0, (y1 - y) / p00), min(1, (y1 - p11) / p00)) == ends(study.bounds(cf.queries.ps("X", "Y")))


def balke_pearl_lower(p):
    """`p[z, x, y]` is P(x, y | z)."""
    return max(
        value
        for a, b in (p, p[::-1])
        for value in (
            a[1, 1] + b[0, 0] - 1,
            a[1, 1] + a[0, 0] - 1,
            a[1, 1] - b[1, 1] - b[0, 1] - a[1, 0] - a[0, 1],
            a[0, 0] - a[1, 0] - a[0, 1] - b[1, 0] - b[0, 0],
        )
    )


def instrument_types(size):
    """`types[z, x, y]` marks the whole response functions that answer z with x and y."""
    functions = np.array(list(product(range(size), repeat=2 * size)))
    takes, outcomes = functions[:, :size], functions[:, size:]
    cells = product(range(size), repeat=3)
    return np.array([(takes[:, z] == x) & (outcomes[:, x] == y) for z, x, y in cells], dtype=float), outcomes


@pytest.mark.parametrize("seed", range(20))
def test_balke_and_pearl_formulas(seed):
    p = (instrument_types(2)[0] @ np.random.default_rng(seed).dirichlet(np.full(16, 0.25))).reshape(2, 2, 2)
    bounds = cf.Study("Z -> X -> Y; X <-> Y", counts("ZXY", p), weights="n").bounds(ATE)
    assert (balke_pearl_lower(p), -balke_pearl_lower(p[..., ::-1])) == ends(bounds)


@pytest.mark.parametrize("seed", range(3))
def test_junction_tree_matches_the_list_of_all_response_functions(seed):
    types, outcomes = instrument_types(3)
    p = types @ np.random.default_rng(seed).dirichlet(np.full(729, 0.02))
    table = pd.DataFrame(product(range(3), repeat=3), columns=list("ZXY")).assign(n=p)
    gain = 1.0 * (outcomes[:, 2] > outcomes[:, 0])
    expected = tuple(sign * linprog(sign * gain, A_eq=types, b_eq=p).fun for sign in (1, -1))
    assert expected == ends(cf.Study("Z -> X -> Y; X <-> Y", table, weights="n").bounds("Y(X=2) > Y(X=0)"))


def chain_table(m, y):
    coins = [np.stack([1 - np.array(chances), chances], axis=-1) for chances in (m, y)]
    return counts("XMY", np.einsum("xm,my->xmy", *coins))


def test_global_solver_matches_a_grid():
    m, y = (0.2, 0.7), (0.3, 0.9)
    hurt_m, hurt_y = np.meshgrid(np.linspace(0, 0.2, 5), np.linspace(0, 0.1, 5))
    pns = (0.5 + hurt_m) * (0.6 + hurt_y) + hurt_m * hurt_y
    bounds = cf.Study("X -> M -> Y", chain_table(m, y), weights="n").bounds(cf.queries.pns("X", "Y"))
    assert (bounds.lower, bounds.upper) == pytest.approx((pns.min(), pns.max()), abs=1e-6)
    assert bounds.sharp and bounds.method == "global solver"


def test_global_solver_matches_a_grid_with_a_direct_path():
    # The mediator's responses have one free share. For each value of it, the rest is a linear programme.
    m, y = np.array([0.4, 0.75]), np.array([0.2, 0.3, 0.4, 0.8])
    functions = np.array(list(product((0, 1), repeat=4)))
    known = {"A_eq": np.vstack([functions.T, np.ones(16)]), "b_eq": [*y, 1]}
    reached = []
    for both in np.linspace(m.sum() - 1, m[0], 4):
        shares = {(1, 1): both, (1, 0): m[0] - both, (0, 1): m[1] - both, (0, 0): 1 - m.sum() + both}
        gain = sum(share * (functions[:, 2 + m1] > functions[:, m0]) for (m0, m1), share in shares.items())
        reached += [sign * linprog(sign * gain, **known).fun for sign in (1, -1)]
    table = counts("XMY", np.stack([1 - m, m], axis=-1).reshape(4, 1) * np.stack([1 - y, y], axis=-1))
    bounds = cf.Study("X -> M -> Y; X -> Y", table, weights="n").bounds(cf.queries.pns("X", "Y"))
    assert (bounds.lower, bounds.upper) == pytest.approx((min(reached), max(reached)), abs=1e-6)


def test_time_limit_leaves_valid_bounds():
    study = study_of(TrueModel(*GRAPHS["mediation"], seed=1))
    hurried, full = (study.bounds(cf.queries.pns("X", "Y"), time_limit=limit) for limit in (0, 20))
    assert hurried.lower <= full.lower < full.upper <= hurried.upper
    assert full.sharp and not hurried.sharp and "time_limit" in repr(hurried)


def test_missing_solver_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyscipopt", None)
    study = study_of(TrueModel(*GRAPHS["chain"], seed=1))
    assert study.bounds(ATE).identified
    with pytest.raises(cf.Error, match="pip install pyscipopt"):
        study.bounds(cf.queries.pns("X", "Y"))


def test_unknowns_that_cancel_leave_a_point():
    model = TrueModel("XA XB AY BY", seed=4)
    bounds = study_of(model).bounds("Y(X=1)", given="A(X=1) > A(X=0) and B(X=1) > B(X=0)")
    assert (model.mean(lambda world: world(A=1, B=1)["Y"]),) * 2 == ends(bounds)


def test_merged_hidden_causes_are_not_called_sharp():
    bounds = study_of(TrueModel(*GRAPHS["two hidden causes"])).bounds(ATE)
    assert not bounds.sharp and "relaxed" in repr(bounds)


def test_a_proxy_of_an_instrument_bounds_like_one():
    table = TrueModel(*GRAPHS["instrument"], seed=1).table()
    direct, proxy = (cf.Study(f"Z {edge} X -> Y; X <-> Y", table, weights="n").bounds(ATE) for edge in ("->", "<->"))
    assert (direct.lower, direct.upper) == ends(proxy) and proxy.sharp


def test_an_assumption_that_can_hold_in_several_ways():
    # Either step may do the opposite, so long as the whole never does.
    study = cf.Study("X -> M -> Y", chain_table((0.7, 0.2), (0.9, 0.3)), weights="n", assume=[MONOTONE])
    assert ends(study.bounds(cf.queries.pns("X", "Y"))) == (0.3, 0.3)


def test_no_defiers_identifies_the_effect_on_compliers():
    table = counts("ZXY", [400, 300, 100, 200, 100, 100, 200, 600])
    study = cf.Study("Z -> X -> Y; X <-> Y", table, weights="n", assume="X(Z=1) >= X(Z=0)")
    wald = (0.7 - 0.5) / (0.8 - 0.3)
    assert (wald, wald) == ends(study.bounds(ATE, given="X(Z=1) > X(Z=0)"))


def test_a_trial_alone_says_nothing_of_who_chooses_treatment():
    study = cf.Study("X -> Y; X <-> Y", experiments={"X": counts("XY", [80, 20, 40, 60])}, weights="n")
    assert ends(study.bounds(ATE)) == (0.4, 0.4)
    assert ends(study.bounds("X")) == (0, 1)
    assert ends(study.bounds(cf.queries.pn("X", "Y"))) == (0, 1)


def test_impossible_evidence():
    study = cf.Study("X -> Y; X <-> Y", counts("XY", [5, 5, 5, 0]), weights="n")
    for evidence in ("X == 1 and Y == 1", "X == 0 and Y == 1 and Y(X=0) == 0"):
        with pytest.raises(cf.ImpossibleEvidenceError):
            study.bounds("Y(X=0)", given=evidence)


def coins(names, rows=4000):
    return pd.DataFrame(np.random.default_rng(0).integers(2, size=(rows, len(names))), columns=names)


def test_a_long_history_is_cut_away():
    names = [*(f"A{at}" for at in range(30)), "X", "Y"]
    table, query = coins(names, 500), cf.queries.pn("X", "Y")
    short, long = (cf.Study(" -> ".join(path), table).bounds(query) for path in (names[-2:], names))
    assert (short.lower, short.upper) == ends(long) and long.sharp


def test_many_parents_need_no_list_of_response_functions():
    covariates = list("ABCDE")  # 2^64 functions
    table = coins([*covariates, "X", "Y"])
    graph = "; ".join(f"{cause} -> {effect}" for cause, effect in combinations(table, 2))
    risks = table.groupby([*covariates, "X"]).Y.mean().unstack()
    shares = table.groupby(covariates).size() / len(table)
    expected = shares @ (risks[1] - risks[0]).clip(lower=0), shares @ np.minimum(risks[1], 1 - risks[0])
    assert expected == ends(cf.Study(graph, table).bounds(cf.queries.pns("X", "Y")))


def test_empty_strata_of_other_causes_leave_an_effect_identified():
    table = coins([*"ABCDEFGH", "X", "Y"], 200)
    effect = table.groupby("X").Y.mean().diff()[1]
    assert (effect, effect) == ends(cf.Study("{A B C D E F G H X} -> Y", table).bounds(ATE))


def test_too_large():
    covariates = [f"C{at}" for at in range(24)]
    study = cf.Study(f"{{{' '.join(covariates)}}} -> {{X Y}}; X -> Y", coins([*covariates, "X", "Y"], 50))
    with pytest.raises(cf.TooLargeError, match="latent"):
        study.bounds(ATE)
