"""Tables as people really have them."""

import io

import numpy as np
import pandas as pd
import pytest
from study.true_models import counts

import ppl_cf as cf

COUNTS = counts("XY", [80, 20, 40, 60])
ROWS = COUNTS.loc[COUNTS.index.repeat(COUNTS.n), ["X", "Y"]].reset_index(drop=True)
PN = cf.queries.pn("X", "Y")


def coded(no, yes):
    return ROWS.map(lambda value: yes if value else no)


def assert_pn(table, query=PN, **options):
    for ordered in (table, table[::-1]):
        bounds = cf.Study("X -> Y", ordered, **options).bounds(query)
        assert (bounds.lower, bounds.upper) == pytest.approx((2 / 3, 1))


@pytest.mark.parametrize(
    "table",
    [
        coded(False, True),
        coded("no", "yes"),
        coded(" No", "YES "),
        coded("N", "Y"),
        coded("FALSE", "TRUE"),
        coded("0", "1.0"),
        coded(0.0, 1.0).astype("float32"),
        coded(False, True).astype("boolean"),
        ROWS.astype("Int64"),
        coded("no", "yes").astype(pd.CategoricalDtype(["yes", "no"])),
        coded("low", "high").astype(pd.CategoricalDtype(["low", "high"], ordered=True)),
        pd.concat([coded("no", "Yes")[::2], coded(False, 1)[1::2]]),
        ROWS.rename(columns={"X": "\ufeffX", "Y": " Y "}).assign(note=np.nan, age=np.linspace(0, 1, 200)),
    ],
)
def test_codings_of_yes_and_no(table):
    before = table.copy()
    assert_pn(table)
    pd.testing.assert_frame_equal(table, before)


def test_numbers_stand_for_themselves():
    assert_pn(coded(2, 5), cf.queries.pn("X", "Y", treated=5, control=2, outcome=5))
    assert cf.Study("X -> Y", coded(-1, 2.5)).bounds("Y(X=2.5) - Y(X=-1)").lower == pytest.approx(0.4 * 3.5)
    with pytest.raises(cf.QueryError, match="'Y' takes the values 2, 5, not 1"):
        cf.Study("X -> Y", coded(2, 5)).bounds("Y(X=2) == 1")
    with pytest.raises(cf.QueryError, match="sets 'X' to 2"):
        cf.Study("X -> Y", ROWS).bounds("Y(X=X + 1)")


def test_labels_without_an_order_are_never_read_as_numbers():
    table = coded("placebo", "drug").assign(Y=coded("lived", "died").Y)
    assert_pn(table, cf.queries.pn("X", "Y", treated="drug", control="placebo", outcome="died"))
    study = cf.Study("X -> Y", table)
    assert study.bounds("Y(X='drug') != Y(X='placebo')").lower == pytest.approx(0.4)
    with pytest.raises(cf.QueryError, match="treated="):
        study.bounds(PN)
    for target in ("Y(X='drug') - Y(X='placebo')", "Y > 'died'", "Y"):
        with pytest.raises(cf.QueryError, match="no order"):
            study.bounds(target)


def test_counts_in_a_saved_file():
    text = "X, Y, n\nno, no, 50\nno, no, 30\nno, yes, 20\nyes, no, 40\nyes, yes, 60\nyes, yes, 0\n"
    assert_pn(pd.read_csv(io.StringIO(text), dtype=str), weights="n")


def test_shares_give_bounds_but_no_interval():
    shares = COUNTS.assign(n=COUNTS.n / 200)
    assert_pn(shares, weights="n")
    with pytest.raises(cf.DataError, match="Give counts"):
        cf.Study("X -> Y", shares, weights="n").bounds(PN).interval()


def test_an_outcome_that_never_occurred_could_still_occur():
    bounds = cf.Study("X -> Y; X <-> Y", ROWS.assign(Y=0)).bounds("Y(X=1)")
    assert (bounds.lower, bounds.upper) == pytest.approx((0, 0.5))


def test_a_trial_may_be_rows_beside_counts_and_leave_out_an_instrument():
    survey = pd.concat([COUNTS.assign(Z=0), COUNTS.assign(Z=1)])
    study = cf.Study("Z -> X -> Y; X <-> Y", survey, weights="n", experiments={"X": ROWS})
    assert study.bounds(cf.queries.ate("X", "Y")).upper == pytest.approx(0.4)


def test_evidence_as_one_row():
    study, row = cf.Study("X -> Y", ROWS), pd.DataFrame({"X": [1], "Y": [np.nan]})
    assert study.bounds("Y(X=0)", given=row).lower == pytest.approx(0.2)
    with pytest.raises(cf.QueryError, match="one row"):
        study.bounds("Y(X=0)", given=ROWS)


def spoilt(value):
    return ROWS.assign(Y=ROWS.Y.astype(object).mask(ROWS.index == 7, value))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (spoilt("unknown"), {}, "mixes numbers with text such as 'unknown'"),
        (spoilt(np.inf), {}, "not finite"),
        (coded("drug", "Drug"), {}, "differ only in case"),
        (ROWS.assign(Y=np.linspace(0, 1, 200)), {}, "'Y'.*continuous"),
        (ROWS.assign(Y=np.arange(200)), {}, "'Y'.*continuous"),
        (ROWS.rename(columns={"Y": "y"}), {}, "'Y' has no column.*Did you mean 'y'"),
        (ROWS.rename(columns={"Y": "Y score"}), {}, '"Y score" in double quotes'),
        (ROWS[["X", "Y", "Y"]], {}, "two columns"),
        (ROWS[:0], {}, "no rows"),
        (None, {}, "needs a table"),
        (ROWS.to_numpy(), {}, "DataFrame"),
        (COUNTS, {"weights": "count"}, "no column 'count'"),
        (COUNTS.assign(n=[1, -1, 1, 1]), {"weights": "n"}, "row 1 has -1"),
        (COUNTS.assign(n=["1,200", 1, 1, 1]), {"weights": "n"}, "'1,200'"),
        (COUNTS, {"weights": "n", "experiments": {"X": counts("XY", [1] * 4)[["X", "Y"]]}}, "no column 'n'"),
        (ROWS, {"experiments": {"x": ROWS}}, "Did you mean 'X'"),
        (ROWS, {"experiments": {"X": coded(2, 3)}}, "coded 0, 1 in one table"),
    ],
)
def test_bad_tables(table, options, message):
    with pytest.raises(cf.DataError, match=message):
        cf.Study("X -> Y", table, **options)


def test_names_stay_text_in_html():
    study = cf.Study('"<b>" -> Y', ROWS.rename(columns={"X": "<b>"}))
    for result in (study, study.bounds("Y(`<b>`=1)")):
        assert "&lt;b&gt;" in result._repr_html_()
