"""Checks of a learned SCM, its saved files, and the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ppl_cf as cf
from ppl_cf.cli import main

ROW = {"region": "south", "price": 9.0, "visits": 4, "revenue": 50.0, "tip": 8.0}


def chain(seed, direct=0.0, rows=400):
    x, u, v = np.random.default_rng(seed).normal(size=(3, rows))
    return pd.DataFrame({"x": x, "m": np.tanh(x) + 0.5 * u, "y": (np.tanh(x) + 0.5 * u) ** 2 + direct * x + 0.5 * v})


def learn(table):
    return cf.SCM.from_data("x -> m -> y", table, seed=0, progress_bar=False)


def test_a_missing_edge_is_named_and_answers_own_up_to_it():
    scm = learn(chain(0, direct=0.3))
    assert scm.check().table.loc["y", "missing parent"] == "x"
    assert "x -> y seems to be missing" in scm.query("y(m=0)", given={"x": 0, "m": 1, "y": 1}).assumptions[-1]
    assert "y (failed a check)" in [text.get_text() for text in scm.check().plot().get_legend().get_texts()]


def test_a_right_graph_is_seldom_flagged():
    assert sum(bool(learn(chain(seed, rows=200)).check().notes) for seed in range(10)) <= 1


def test_held_out_scores_match_those_on_new_rows_and_a_shift_shows():
    scm, fresh = learn(chain(1, rows=1000)), chain(2, rows=4000)
    assert np.allclose(scm.check().table["log density"], scm.check(fresh).table["log density"], atol=0.08)
    assert "'y' does not fit" in scm.check(fresh.assign(y=fresh.y + 0.3)).notes[-1]


def test_a_saved_model_gives_the_same_answers_and_holds_no_row(learned_shop, make_shop, tmp_path):
    learned_shop.save(tmp_path / "shop")
    loaded = cf.SCM.load(tmp_path / "shop")
    assert loaded.sample(50, seed=1).equals(learned_shop.sample(50, seed=1))
    assert loaded.check().table.equals(learned_shop.check().table)
    with np.load(tmp_path / "shop") as file:
        header, numbers = file["header"].tobytes().decode(), [file[name].ravel() for name in file if name != "header"]
    values = make_shop(1500, 0)[["price", "revenue"]].to_numpy().ravel()
    assert not np.isin(values, np.concatenate(numbers)).any()
    assert not any(repr(value)[:10] in header for value in values.tolist())


def test_a_file_of_the_first_format_opens():
    scm = cf.SCM.load(Path(__file__).parent / "saved" / "version_1.npz")
    assert scm.query("tip(price=10)", given=ROW).mean == pytest.approx(8.8244394, rel=1e-6)


def test_only_learned_models_are_saved_and_loaded(tmp_path):
    from ppl_cf.models.feeder import feeder

    with pytest.raises(cf.ModelError, match="from_data"):
        cf.SCM(feeder).save(tmp_path / "feeder")
    (tmp_path / "other").write_text("x,y")
    with pytest.raises(cf.DataError, match=r"SCM\.save"):
        cf.SCM.load(tmp_path / "other")


def test_the_command_line_learns_from_a_csv_file(tmp_path, capsys):
    chain(3).to_csv(tmp_path / "chain.csv", index=False)
    (tmp_path / "graph.txt").write_text("dag { x -> m -> y }")
    given = ["--given", "x == 0 and m == 0 and y == 0.2", "--json", "--seed", "0"]
    assert main(["query", str(tmp_path / "graph.txt"), "y(m=1)", "--data", str(tmp_path / "chain.csv"), *given]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(1.2, abs=0.15)
    assert main(["query", "x -> y", "y"]) == 1
    assert "--data" in capsys.readouterr().err
