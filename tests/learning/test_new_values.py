"""Rows with labels and grades that the training table never held."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl_cf as cf


@pytest.fixture(scope="module")
def service():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"load": rng.normal(size=600), "build": rng.choice(["old", "new"], 600), "zone": "east"})
    table["errors"] = 1 * (table.load + rng.logistic(size=600) > 1)
    table["delay"] = 2 * table.load + 4 * (table.build == "new") + 3 * table.errors + 0.3 * rng.normal(size=600)
    graph = "load -> errors; {load build zone errors} -> delay"
    return cf.SCM.from_data(graph, table, noise="monotone", seed=0, progress_bar=False)


def incident(**changes):
    return {"load": 0.0, "build": "old", "zone": "east", "errors": 0, "delay": 6.0} | changes


@pytest.mark.parametrize("changes", [{"build": "beta"}, {"zone": "west"}, {"errors": 2}])
def test_a_new_value_is_kept_and_ranked_as_unusual(service, changes):
    (name,), row = changes, pd.Series(incident(**changes))
    answer = service.query("delay(load=1, errors=errors)", given=row, seed=0)
    assert answer.mean == pytest.approx(8, abs=0.15)
    assert f"{name!r} was never" in " ".join(answer.assumptions)
    assert service.sample(3, given=row, seed=0)[name].tolist() == [changes[name]] * 3
    assert name in service.attribute("delay", given=row, num_samples=64, seed=0).ranking[:2]


def test_a_new_label_spans_the_known_ones_and_leaves_other_rows_alone(service):
    rows = pl.DataFrame([incident(build="beta"), incident(build=" BETA"), incident(build="new")])
    answer = service.query("delay(build='old')", given=rows, seed=0)
    lower, upper = answer.interval()
    assert lower.tolist() == pytest.approx([2, 2, 2], abs=0.2)
    assert upper.tolist() == pytest.approx([6, 6, 2], abs=0.2)
    assert answer.mean[2] == pytest.approx(service.query("delay(build='old')", given=rows[2:], seed=0).mean[0])


def test_a_two_counts_as_two(service):
    assert 2 < 6 - service.query("delay(errors=1)", given=incident(errors=2), seed=0).mean < 4


def test_a_label_typed_by_hand_is_still_checked(service):
    with pytest.raises(cf.QueryError, match="Did you mean 'old'"):
        service.query("delay", given=incident(build="olde"))
