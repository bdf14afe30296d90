"""Bounds with known answers."""

import numpy as np
import pytest
from study.true_models import counts

import ppl_cf as cf

INSTRUMENT = "Z -> X -> Y; X <-> Y"
ATE = cf.queries.ate("X", "Y")
DEMO = [66, 31, 377, 176, 63, 198, 21, 68]


def assert_bounds(bounds, lower, upper):
    assert (bounds.lower, bounds.upper) == pytest.approx((lower, upper), abs=1e-6)
    assert bounds.sharp


@pytest.mark.parametrize(("assume", "upper"), [(None, 1), (["Y(X=1) >= Y(X=0)"], 0.37510024)])
def test_radiation_deaths(assume, upper):
    study = cf.Study("X -> Y", counts("XY", [59010, 16, 69130, 30]), weights="n", assume=assume)
    assert_bounds(study.bounds(cf.queries.pn("X", "Y")), 0.37510024, upper)


@pytest.mark.parametrize(
    ("query", "lower", "upper"),
    [(cf.queries.pn, 1, 1), (cf.queries.ps, 0.00205761, 0.0308642), (cf.queries.pns, 0.002, 0.016)],
)
def test_tian_and_pearl_drug(query, lower, upper):
    trial = counts("XY", [986, 14, 984, 16])
    study = cf.Study("X -> Y; X <-> Y", counts("XY", [972, 28, 998, 2]), weights="n", experiments={"X": trial})
    assert_bounds(study.bounds(query("X", "Y")), lower, upper)


@pytest.mark.parametrize(
    ("graph", "table", "lower", "upper"),
    [
        (INSTRUMENT, [74, 11514, 0, 0, 34, 2385, 12, 9663], -0.19462285, 0.00539369),
        (INSTRUMENT, [919, 81, 0, 0, 315, 73, 139, 473], 0.392, 0.780),
        (INSTRUMENT, [55, 0, 45, 0, 45, 0, 0, 55], 0.55, 0.55),
        (INSTRUMENT, DEMO, -0.54923077, -0.14571429),
        (f"{INSTRUMENT}; Z -> Y", DEMO, -0.627, 0.373),
    ],
)
def test_instruments(graph, table, lower, upper):
    assert_bounds(cf.Study(graph, counts("ZXY", table), weights="n").bounds(ATE), lower, upper)


def test_instrumental_inequality_refutes():
    study = cf.Study(INSTRUMENT, counts("ZXY", [900, 0, 100, 0, 0, 900, 0, 100]), weights="n")
    with pytest.raises(cf.RefutedError, match=r"'X', 'Y'.*instrumental inequality"):
        study.bounds(ATE)


def test_fair_coins_leave_pns_open():
    assert_bounds(cf.Study("X -> Y", counts("XY", [1, 1, 1, 1]), weights="n").bounds(cf.queries.pns("X", "Y")), 0, 0.5)


def test_crow_from_its_joint_distribution():
    def coin(chances):
        return np.stack([1 - np.array(chances), chances], axis=-1)

    joint = np.einsum(
        "c,cb,co,bow->cbow", coin(0.6), coin([0.03, 0.9]), coin([0.95, 0.1]), coin([[0.05, 0], [0, 0.95]])
    )
    study = cf.Study("C -> {B O} -> W", counts("CBOW", joint), weights="n")
    assert_bounds(study.bounds("W", do={"B": 1}, given={"B": 0}), 0.79435268, 0.79435268)
