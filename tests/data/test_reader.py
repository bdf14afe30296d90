"""The one reader of tables, alone and through each entry point."""

import datetime
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest

import ppl_cf as cf
from ppl_cf.data.columns import labels, numbers, numbers_if_any, positions
from ppl_cf.data.frames import as_frame, read_csv
from ppl_cf.data.rows import number_rows
from ppl_cf.effects.tables.table import read_training

LIBRARIES = {
    "arrow": pa.table,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "records": lambda frame: frame.to_records(index=False),
}
COUNTS = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [80, 20, 40, 60]})
ROWS = COUNTS.loc[COUNTS.index.repeat(COUNTS.n), ["X", "Y"]].reset_index(drop=True)
DAYS = pd.Series(pd.date_range("2023-12-25", periods=70))


def trial():
    x = pyro.sample("X", dist.Bernoulli(0.5))
    pyro.sample("Y", dist.Bernoulli(0.2 + 0.4 * x))


@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_every_entry_point_reads_columns_by_name(convert):
    given = convert(pd.DataFrame({"Y": [np.nan, 1.0], "X": [1.0, np.nan]}))
    assert cf.SCM(trial).query("X * Y", given=given).mean.tolist() == pytest.approx([0.6, 0.75])
    study = cf.Study("X -> Y", convert(COUNTS[["n", "Y", "X"]]), weights="n")
    assert study.bounds("Y(X=1)").lower == pytest.approx(0.6)

    frame = ROWS.assign(a=np.sin(ROWS.index), b=np.cos(ROWS.index), town=np.resize(["Rome", "Oslo", None], 200))
    schema, units = read_training(frame, "X", "Y", None)
    assert np.array_equal(read_training(convert(frame), "X", "Y", None)[1].x, units.x)
    assert np.array_equal(schema.read_covariates(convert(frame[["town", "b", "a"]]))[0], units.x)


def test_other_libraries_types_and_columns():
    table = pl.DataFrame(
        {
            "day": [datetime.date(1970, 1, 3), None],
            "flag": [True, None],
            "price": pl.Series(["1.50", None]).cast(pl.Decimal(4, 2)),
        }
    )
    for frame in (as_frame(table), as_frame(table.to_arrow())):
        read = [numbers(frame[name], name) for name in frame]
        assert np.array_equal(read, [[2, np.nan], [1, np.nan], [1.5, np.nan]], equal_nan=True)
    shuffled = ROWS[::-1].assign(a=np.sin(ROWS.index))  # a Polars column has no row labels to disagree with these
    units = read_training(shuffled[["a"]], pl.Series(shuffled.X), pa.chunked_array([shuffled.Y]), None)[1]
    assert units.arm.tolist() == shuffled.X.tolist() and units.y.tolist() == shuffled.Y.tolist()


def test_every_entry_point_merges_the_same_spellings():
    spellings = np.resize(["Thé vert", " thé  VERT ", unicodedata.normalize("NFD", "Thé vert")], 200)
    table = ROWS.assign(X=np.where(ROWS.X, spellings, "placebo"))
    assert cf.Study("X -> Y", table).bounds("Y(X='thé vert')").lower == pytest.approx(0.6)
    assert read_training(table, "X", "Y", None)[1].arm.tolist() == ROWS.X.tolist()
    answer = cf.SCM(trial, states={"X": ["placebo", "Thé vert"]}).query("X", given=table)
    assert answer.mean.tolist() == pytest.approx(ROWS.X.tolist())


@pytest.mark.parametrize("word", ["", " ", "NA", "n/a", "#N/A", "null", "?", ".", "-", None])
def test_words_for_missing(word):
    column = pd.Series(["1", word, "0"])
    assert labels(column, "Y").codes.tolist() == [1, -1, 0]
    assert np.isnan(numbers(column, "Y")).tolist() == [False, True, False]
    assert cf.SCM(trial).query("Y", given=column.to_frame("Y")).mean.tolist() == pytest.approx([1, 0.4, 0])


def test_such_a_word_may_be_a_label():
    assert labels(pd.Series(["+", "-"]), "test").codes.tolist() == [0, 1]
    assert labels(pd.Series(["EU", "NA"], dtype="category"), "region").codes.tolist() == [0, 1]
    assert positions(pd.Series(["NA", "?", "Asia"]), "region", ["eu", "na"]).tolist() == [1, -1, 2]


def test_labels_that_only_case_tells_apart_are_not_merged():
    with pytest.raises(cf.DataError, match="differ only in case"):
        labels(pd.Series(["AA", "Aa", "aa"]), "genotype")


def test_truth_values_in_any_spelling():
    column = pd.Series(["Yes", "n", True, "0", "Y"])
    assert numbers(column, "smokes").tolist() == [1, 0, 1, 0, 1]
    assert positions(column, "smokes", ["no", "yes"]).tolist() == [1, 0, 1, 0, 1]
    assert len(labels(column, "smokes").spellings) == 2
    assert numbers_if_any(pd.Series(["1_5", "6_9"]), "band") is None


@pytest.mark.parametrize(
    "spelling",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%d%b%Y", "%d %B %Y", "%b %d, %Y"],
        *["%A, %B %d, %Y", "%m/%d/%Y 12:00:00 AM", "%Y-%m-%dT02:00:00+02:00", "%d/%m/%Y 00:00"],
    ],
)
def test_dates_in_the_usual_spellings(spelling):
    column = DAYS.dt.strftime(spelling).mask(DAYS.index == 3, "N/A")
    expected = np.where(DAYS.index == 3, np.nan, 19_716 + DAYS.index)
    assert np.array_equal(numbers_if_any(column, "day"), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "03/02/2024"], "ambiguous dates such as '01/02/2024'"),
        (["13/02/24", "14/02/24"], "two digits"),
        (["13/02/2024", "02/14/2024"], "'02/14/2024'"),
        (["2024-02-30", "2024-02-01"], "'2024-02-30'"),
        (["2024-13-01", "2024-02-01"], "'2024-13-01'"),
    ],
)
def test_dates_are_never_guessed(texts, message):
    with pytest.raises(cf.DataError, match=message):
        numbers_if_any(pd.Series(texts), "day")


def test_a_csv_file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes(b'\xef\xbb\xbfX, Y\r\n"1", NA\r\n\r\nno,1.0\r\n')
    assert cf.SCM(trial).query("Y", given=read_csv(path)).mean.tolist() == pytest.approx([0.6, 1])
    broken = {b"": "No columns", b"X;Y\n1;0": "commas", b"X,Y\n1,0,1": "line 2", b"X,X\n1,0": "named 'X'"}
    for content, message in (broken | {b"X\n\xe9": "UTF-8"}).items():
        path.write_bytes(content)
        with pytest.raises(cf.DataError, match=message):
            read_csv(path)
    with pytest.raises(cf.DataError, match=r"lost\.csv"):
        read_csv(tmp_path / "lost.csv")


def test_rows_are_numbered_by_first_appearance():
    rows = np.random.default_rng(0).choice([0.5, 2, np.nan], size=(8, 70))[[3, 1, 3, 7, 1, 0]]
    assert number_rows(rows.T, len(rows)).tolist() == [0, 1, 0, 2, 1, 3]


def test_a_treatment_may_have_fifty_named_arms():
    def table(arms):
        return pd.DataFrame({"t": [f"offer {row % arms}" for row in range(300)], "y": np.arange(300) % 7})

    assert len(read_training(table(50), "t", "y", None)[0].arms) == 50
    with pytest.raises(cf.DataError, match="51 arms"):
        read_training(table(51), "t", "y", None)
