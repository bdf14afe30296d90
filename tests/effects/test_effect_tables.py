"""A fit is a function of the encoded table, so these compare encodings and need no fit."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_cf as cf
from ppl_cf.effects.tables.fingerprint import Fingerprint
from ppl_cf.effects.tables.roles import SamplingDesign
from ppl_cf.effects.tables.table import read_training

rng, ROWS = np.random.default_rng(0), 120
CLEAN = pd.DataFrame(
    {
        "age": np.where(rng.random(ROWS) < 0.1, np.nan, rng.normal(50, 10, ROWS).round(1)),
        "city": rng.choice(["leeds", "new york", "rome"], ROWS),
        "smoker": rng.integers(2, size=ROWS),
        "t": rng.integers(2, size=ROWS),
        "y": rng.normal(size=ROWS).round(3),
    }
)
ODD, BEFORE = np.arange(ROWS) % 2 == 1, rng.normal(80, 10, ROWS)


def read(frame, treatment="t", outcome="y", covariates=None, **design):
    return read_training(frame, treatment, outcome, covariates, SamplingDesign(**design))


def assert_same(first, second):
    (schema, units), (other_schema, other) = first, second
    assert np.allclose(units.x, other.x, atol=1e-4)
    assert np.array_equal(units.arm, other.arm)
    assert np.allclose(schema.scaled(units.y), other_schema.scaled(other.y), atol=1e-4)


def sloppy(column):
    return column.where(ODD, " " + column.str.upper().str.replace(" ", "  ") + " ")


HARMLESS = {
    "bool treatment": {"t": CLEAN.t == 1},
    "text treatment": {"t": CLEAN.t.map({0: "placebo", 1: "drug"})},
    "sloppy arms": {"t": sloppy(CLEAN.t.map({0: "control", 1: "treated"}))},
    "mixed digits": {"t": CLEAN.t.astype(object).where(ODD, CLEAN.t.astype(float).astype(str))},
    "sloppy categories": {"city": sloppy(CLEAN.city)},
    "categorical": {"city": pd.Categorical(CLEAN.city, ["rome", "unused", "leeds", "new york"])},
    "numbers as text": {"age": CLEAN.age.map(" {} ".format), "y": CLEAN.y.astype(str)},
    "words for missing": {"age": CLEAN.age.astype(object).fillna(pd.Series(np.where(ODD, "N/A", "")))},
    "nullable": {"age": CLEAN.age.astype("Float64"), "smoker": CLEAN.smoker.astype("boolean")},
    "yes and no": {"smoker": CLEAN.smoker.map({0: "No", 1: "Yes"})},
    "dates": {"age": pd.Timestamp("2020-01-01") + pd.to_timedelta(CLEAN.age, "D")},
    "dates as text": {"age": (pd.Timestamp("2020-01-01") + pd.to_timedelta(CLEAN.age, "D")).astype(str)},
    "constant and empty": {"one": 1, "word": "a", "nothing": np.nan, "none": None},
    "identifiers": {"Unnamed: 0": range(ROWS), "userId": [f"u{row}" for row in range(ROWS)]},
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_gives_the_clean_tables_encoding(change):
    assert_same(read(CLEAN.assign(**change)), read(CLEAN))


REFUSED = {
    "'y' is missing in 1 of": {"y": CLEAN.y.mask(CLEAN.index == 7)},
    "'t' is missing in 60 of": {"t": np.where(ODD, " ", "a")},
    "'t' is 1 in every row": {"t": 1},
    "'t' is 'treatd' in only 1": {"t": CLEAN.t.map({0: "control", 1: "treated"}).mask(CLEAN.index == 3, "treatd")},
    "'y' is 2 in every row": {"y": 2},
    "'y' .* do not say which is the event": {"y": np.where(ODD, "good", "bad")},
    "'y' should hold numbers": {"y": CLEAN.y.map("{} kg".format)},
    "'age' is infinite": {"age": CLEAN.age.fillna(np.inf)},
    "'age' should hold numbers.*'old'": {"age": CLEAN.age.astype(object).fillna("old")},
    "'pay' should hold numbers": {"pay": [f"${1000 + row % 30:,}" for row in range(ROWS)]},
    "'mass' should hold numbers": {"mass": [f"{row % 30},5" for row in range(ROWS)]},
    "'name' .* identifier": {"name": [f"person {row}" for row in range(ROWS)]},
    "'patient' .* identifier": {"patient": rng.permutation(ROWS) + 1000},
    "'group' only repeats the treatment": {"group": CLEAN.t.map({0: "a", 1: "b"})},
    "'again' is a copy of the outcome": {"again": CLEAN.y},
    "computed from 'before', 'after'": {"before": BEFORE, "after": (BEFORE + CLEAN.y).round(2)},
    "computed from 'price', 'sold'": {"price": BEFORE, "sold": np.exp(CLEAN.y) / BEFORE, "y": np.exp(CLEAN.y)},
    "never varies .* cluster='ward'": {"ward": np.arange(ROWS) // 6 * 7, "t": np.arange(ROWS) // 6 % 2},
    "'tags' holds lists": {"tags": [[row] for row in range(ROWS)]},
}


@pytest.mark.parametrize(("message", "change"), REFUSED.items(), ids=REFUSED)
def test_refusal_names_the_column(message, change):
    with pytest.raises(cf.DataError, match=message):
        read(CLEAN.assign(**change))


@pytest.mark.parametrize("change", [{}, {"y": CLEAN.y > 1}, {"age": 1}], ids=["plain", "events", "few cells"])
def test_rows_repeated_by_a_join_need_a_cluster(change):
    joined = pd.concat([CLEAN.assign(**change)] * 3)
    with pytest.raises(cf.DataError, match="drop_duplicates"):
        read(joined)
    assert read(joined, cluster=joined.index)[1].cluster.max() == ROWS - 1


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 200), st.sampled_from([0, 0.3, 1, 30]), st.sampled_from([0.03, 0.5]))
def test_rows_that_are_equal_by_chance_pass(seed, levels, noise, share):
    rng = np.random.default_rng(seed)
    x, t = rng.integers(levels, size=800), rng.random(800) < share
    y = (np.sin(x) * 10 + 5 * t + noise * rng.normal(size=800)).round()
    assert len(read(pd.DataFrame({"x": x, "high": x > levels / 2, "t": t, "y": y}))[1].y) == 800


DESIGNS = {
    "weights 'age' must be above 0": {"weights": "age"},
    "cluster 'age' is missing": {"cluster": "age"},
    "only 3 of the clusters": {"cluster": "city"},
    "must lie between 0 and 1": {"propensity": "smoker"},
    "does not match who was treated": {"propensity": 0.9},
    "does not match who was": {"propensity": np.where(CLEAN.t, 0.7, 0.3)},
    "add up to 1": {"propensity": {0: 0.5, 1: 0.7}},
}


@pytest.mark.parametrize(("message", "design"), DESIGNS.items(), ids=DESIGNS)
def test_bad_designs(message, design):
    with pytest.raises(cf.DataError, match=message):
        read(CLEAN, **design)


def test_design_columns_are_no_covariates():
    frame = CLEAN.assign(w=1 + ODD, home=np.arange(ROWS) // 2, p=np.where(ODD, 0.45, 0.55))
    assert_same(read(frame, weights="w", cluster=frame.home, propensity={1: "p"}), read(CLEAN))


def test_a_fingerprint_knows_its_own_rows_only():
    units = read(CLEAN)[1]
    fingerprint = Fingerprint.of(units.take(np.arange(60)))
    assert fingerprint.seen_share(units.take(np.arange(10, 50))) == 1
    assert fingerprint.seen_share(units.take(np.arange(60, ROWS))) == 0


def test_bad_arguments():
    with pytest.raises(cf.DataError, match="each of 120 rows"):
        read(CLEAN, outcome=CLEAN.y.to_numpy()[1:])
    with pytest.raises(cf.DataError, match="Did you mean 'y'"):
        read(CLEAN, outcome="Y")
    with pytest.raises(cf.DataError, match="another order"):
        read(CLEAN, outcome=CLEAN.y[::-1])
    with pytest.raises(cf.DataError, match="More than one column is named 'age'"):
        read(CLEAN.rename(columns={"city": "age"}))
    with pytest.raises(cf.DataError, match="read_csv"):
        read("table.csv")
    with pytest.raises(cf.TooLargeError, match="1,001 columns"):
        read(rng.normal(size=(ROWS, 1001)), CLEAN.t, CLEAN.y)


def test_arrays_and_series_stand_for_names():
    assert_same(read(CLEAN, CLEAN.t, CLEAN.y), read(CLEAN))
    assert_same(read(CLEAN.iloc[:, :3].to_numpy(), CLEAN.t.tolist(), CLEAN[["y"]].to_numpy()), read(CLEAN))


def test_tensors_may_carry_gradients():
    x, y = (torch.tensor(CLEAN[name].to_numpy(), requires_grad=True) for name in ("age", "y"))
    assert_same(read(x, CLEAN.t, y), read(CLEAN, covariates=["age"]))


def test_a_listed_covariate_is_not_taken_for_an_identifier():
    assert list(read(CLEAN.assign(day=range(ROWS)), covariates=["day"])[0].covariates.spans()) == ["day"]


@pytest.mark.parametrize(
    ("control", "treated"), [(0, 1), (-1, 1), ("no", "yes"), ("No E-Mail", "Mail"), ("a", "treated")]
)
def test_labels_that_say_which_is_the_control(control, treated):
    arms = read(CLEAN.assign(t=CLEAN.t.map({0: control, 1: treated})))[0].arms
    assert [arms.labels[arm] for arm in arms.contrast(None, None)] == [treated, control]


@pytest.mark.parametrize("labels", [(1, 2), ("a", "b")])
def test_labels_that_do_not(labels):
    arms = read(CLEAN.assign(t=np.array(labels)[CLEAN.t]))[0].arms
    with pytest.raises(cf.QueryError, match="say which"):
        arms.contrast(None, None)
    assert arms.contrast(labels[0], None) == (0, 1)


def test_one_row_may_be_a_dict_a_list_or_a_series():
    schema, units = read(CLEAN)
    row = CLEAN.iloc[5, :3]
    for form in (row, row.to_dict(), row.tolist(), [row.to_dict()]):
        assert np.array_equal(schema.read_covariates(form)[0], units.x[:, [5]])


def test_dates_decode_as_dates():
    days = HARMLESS["dates"]["age"]
    schema, units = read(CLEAN.assign(age=days))
    assert (schema.covariates.decode("age", units.x) - days).abs().max() < pd.Timedelta(minutes=5)


def test_numbers_are_not_taken_for_dates():
    schema, _ = read(CLEAN.assign(**HARMLESS["dates"]))
    assert schema.read_covariates(CLEAN.assign(**HARMLESS["dates as text"]))[1].max() == 0
    with pytest.raises(cf.DataError, match="'age' holds numbers, but held dates"):
        schema.read_covariates(CLEAN)


def test_an_accent_matches_however_it_is_composed():
    city = CLEAN.city.replace("rome", "z\u00fcrich")
    assert_same(read(CLEAN.assign(city=city.where(ODD, city.str.normalize("NFD")))), read(CLEAN))


def test_an_outlier_does_not_flatten_the_other_values():
    x = read(CLEAN.assign(age=CLEAN.age.mask(CLEAN.index == 0, 1e12)))[1].x[0]
    assert x[1:].std() > 0.7 and x[0] == x.max() < 10


@settings(max_examples=25)
@given(st.integers(-12, 12), st.floats(-1e6, 1e6))
def test_units_and_offsets_do_not_matter(power, offset):
    frame = CLEAN.assign(age=(CLEAN.age + offset) * 10.0**power, y=(CLEAN.y - offset) * 10.0**power)
    schema, units = read(frame)
    assert_same((schema, units), read(CLEAN))
    assert np.allclose(schema.covariates.decode("age", units.x), frame.age, 1e-9, 10.0 ** (power - 2), equal_nan=True)
