"""Sampling noise: what is refuted, what is mended, and what the interval covers."""

import numpy as np
import pytest
from scipy import optimize, stats
from study.true_models import GRAPHS, QUERIES, TrueModel, counts

import ppl_cf as cf
from ppl_cf.study.bounding.sampling_error import allowance

ATE = cf.queries.ate("X", "Y")
INSTRUMENT = "Z -> X -> Y; X <-> Y"
MONOTONE = ["Y(X=1) >= Y(X=0)"]


def resampled(table, rng, rows=500):
    return table.assign(n=rng.multinomial(rows, table.n / table.n.sum()))


def identified(graph):
    model = TrueModel(*GRAPHS[graph], seed=1)
    return model.graph, model.table(), ATE, model.mean(QUERIES["ate"][2])


@pytest.mark.parametrize(
    ("samples", "graph", "table", "query", "truth"),
    [
        (200, *identified("back door")),
        (30, *identified("napkin")),
        (30, INSTRUMENT, counts("ZXY", [55, 0, 45, 0, 45, 0, 0, 55]), ATE, 0.55),  # on the model's edge
        (30, "{A B} -> {X Y}; X -> Y", counts("ABXY", np.ones(16)), cf.queries.pns("X", "Y"), 0),  # four ties
    ],
)
def test_interval_covers_and_a_true_graph_stands(samples, graph, table, query, truth):
    rng = np.random.default_rng(0)
    studies = (cf.Study(graph, resampled(table, rng), weights="n") for _ in range(samples))
    lower, upper = np.transpose([study.bounds(query).interval(0.9) for study in studies])
    covered = ((lower - 1e-9 <= truth) & (truth <= upper + 1e-9)).sum()
    assert covered >= (0.9 * samples if samples >= 200 else stats.binom.ppf(0.01, samples, 0.9))


@pytest.mark.parametrize(("events", "rows"), [(30, 100), (0, 50), (3, 10**6)])
def test_interval_of_a_share_is_the_likelihood_ratio_interval(events, rows):
    def excess(p):
        return stats.binom.logpmf(events, rows, events / rows) - stats.binom.logpmf(events, rows, p) - allowance(0.9)

    share = events / rows
    expected = events and optimize.brentq(excess, 1e-12, share), optimize.brentq(excess, share, 1 - 1e-9)
    study = cf.Study("X -> Y", counts("XY", [10, 10, rows - events, events]), weights="n")
    assert study.bounds("Y(X=1)").interval() == pytest.approx(expected, rel=0.02, abs=1e-8)


def test_intervals_nest():
    bounds = cf.Study(INSTRUMENT, counts("ZXY", [66, 31, 377, 176, 63, 198, 21, 68]), weights="n").bounds(ATE)
    (a, d), (b, c) = bounds.interval(0.99), bounds.interval(0.8)
    assert a < b < bounds.lower < bounds.upper < c < d
    with pytest.raises(cf.QueryError, match="prob"):
        bounds.interval(90)


def test_a_slight_breach_is_mended_and_listed():
    bounds = cf.Study("X -> Y", counts("XY", [70, 30, 73, 27]), weights="n", assume=MONOTONE).bounds("Y(X=1)")
    assert bounds.lower == pytest.approx(57 / 200, abs=1e-7)  # the arms pooled
    assert any("nearest compatible" in note for note in bounds.assumptions)


def test_approximate_independence_is_listed_and_exact_is_not():
    def notes(cells):
        return cf.Study("X -> M -> Y", counts("XMY", cells), weights="n").bounds(ATE).assumptions

    assert notes([40, 10, 10, 40, 8, 2, 20, 80]) == ()
    assert "nearest compatible" in notes([40, 10, 10, 40, 7, 3, 20, 80])[0]


def test_an_empty_stratum_leaves_its_share_open():
    table = counts("ZXY", [30, 10, 10, 30, 0, 0, 10, 10])
    bounds = cf.Study("Z -> {X Y}; X -> Y", table, weights="n").bounds("Y(X=0)")
    assert (bounds.lower, bounds.upper) == pytest.approx((0.2, 0.4))


@pytest.mark.parametrize(
    ("graph", "table", "options", "message"),
    [
        (
            "X -> M -> Y",
            counts("XMY", [40, 10] * 2 + [10, 40] * 2),
            {},
            "'Y' is independent of 'X' given 'M'",
        ),
        ("X -> Y; W", counts("WXY", [40] * 2 + [5] * 4 + [40] * 2), {}, "'X' is independent of 'W'"),
        ("X <-> M <-> Y", counts("XMY", [40, 10] * 2 + [10, 40] * 2), {}, "'Y' is independent of 'X', but"),
        (
            "X -> Y",
            counts("XY", [30, 70, 70, 30]),
            {"assume": MONOTONE},
            r"assumption 'Y\(X=1\) >= Y\(X=0\)'",
        ),
        ("X -> Y", counts("XY", [99, 1, 5, 5]), {"assume": ["Y(X=0) == 0"]}, r"Y\(X=0\) == 0"),
        ("X -> Y", counts("XY", [0.3, 0.2, 0.32, 0.18]), {"assume": MONOTONE}, "shares"),
        (
            "X -> Y; X <-> Y",
            counts("XY", [100, 100, 100, 700]),
            {"experiments": {"X": counts("XY", [50, 50, 80, 20])}},
            "tables disagree",
        ),
    ],
)
def test_contradictions_are_named(graph, table, options, message):
    with pytest.raises(cf.RefutedError, match=message):
        cf.Study(graph, table, weights="n", **options).bounds(ATE)


def test_sparse_tables_seldom_refute_a_true_graph():
    model, rng = (
        TrueModel("AB BC CX AX XY BY", sizes=dict.fromkeys("ABC", 4), spread=0.4),
        np.random.default_rng(0),
    )
    table, refuted = model.table(), 0
    for _ in range(200):
        try:
            cf.Study(model.graph, resampled(table, rng), weights="n").bounds("A")
        except cf.RefutedError:
            refuted += 1
    assert refuted <= 2
