"""What a network's state names count as. Expected values are sums over the tables, done by hand."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import ppl_cf as cf
from ppl_cf.cli import main


@pytest.fixture
def path(tmp_path):
    return tmp_path / "n.bif"


@pytest.fixture
def network(path):
    def read(a, b=None, noise=None, rows=("0.9, 0.1", "0.3, 0.7")):
        b, (first, second) = b or a, a.split(", ")
        path.write_text(f"""
            variable A {{ type discrete [2] {{ {a} }}; }}
            variable B {{ type discrete [{b.count(",") + 1}] {{ {b} }}; }}
            probability (A) {{ table 0.2, 0.8; }}
            probability (B | A) {{ ({first}) {rows[0]}; ({second}) {rows[1]}; }}""")
        return cf.SCM.from_network(path, noise=noise)

    return read


def assert_means(scm, expected):
    for target, mean in expected.items():
        answer = scm.query(target)
        assert (answer.mean, answer.assumptions) == (pytest.approx(mean), []), target


@pytest.mark.parametrize("states", ["yes, no", "True, False", "TRUE, FALSE", "1, 0", "Y, N"])
def test_truth_values_listed_first(network, states):
    scm, yes = network(states), states.split(", ")[0]
    assert_means(scm, dict.fromkeys(["B(A=True)", "B(A=1)", f"B(A={yes!r}) == {yes!r}", "B(A=1) == 1"], 0.9))
    assert_means(scm, {"B": 0.42, "not B": 0.58, "A and B": 0.18, "B > A": 0.24, "B(A=1) - B(A=0)": 0.6})
    assert_means(scm, dict.fromkeys(["B(A=1 - A)", "B(A=not A)"], 0.2 * 0.3 + 0.8 * 0.9))
    assert scm.query(cf.queries.ate("A", "B")).mean == pytest.approx(0.6)
    for given in ("B", "B == 1", {"B": 1}, {"B": True}, {"B": yes}, {"B": "yes"}):
        assert scm.query("A", given=given).mean == pytest.approx(0.18 / 0.42)
    assert scm.query("B", given=pd.DataFrame({"A": [1, 0, np.nan]})).mean.tolist() == pytest.approx([0.9, 0.3, 0.42])

    answer = scm.query("B", do={"A": 1})
    assert answer.probs.index.tolist() == states.split(", ")
    assert answer.probs.tolist() == pytest.approx([0.9, 0.1])
    assert repr(answer).startswith(f"B(A={yes!r})\n  mean 0.9\n")
    assert scm.sample(5, do={"A": 1})["A"].tolist() == [yes] * 5


def test_numerals(network):
    scm = network("0.5, -1", "200, 10")
    assert_means(scm, {"B": 89.8, "B > 3": 1, "B > '10'": 0.42, "B(A=-1)": 67, "B(A='0.50') == 200": 0.9})
    assert scm.query("B").std == pytest.approx(190 * np.sqrt(0.42 * 0.58))
    assert scm.query("B", given=pd.DataFrame({"A": [0.5, -1]})).mean.tolist() == pytest.approx([181, 67])
    for target in ("B == 1", "B(A=0)"):
        with pytest.raises(cf.QueryError, match="takes the values"):
            scm.query(target)


@pytest.mark.parametrize("method", ["twin", "enumerate", "importance"])
def test_monotone_noise_follows_the_order_of_the_list(network, method):
    scm = network("yes, no", "5, 1, 3", noise="monotone", rows=("0.1, 0.3, 0.6", "0.7, 0.2, 0.1"))
    answer = scm.query("B(A=0)", given="A == 1 and B == 3", method=method, seed=0)  # the draw lay above 0.4
    assert answer.mean == pytest.approx(5 / 2 + 1 / 3 + 3 / 6, abs=4 * answer.mcse + 1e-9)
    assert answer.probs.index.tolist() == ["5", "1", "3"]


def test_bounds_draws_and_copies_count_states_alike(network):
    scm = network("yes, no")
    bounds = scm.bounds(cf.queries.pn("A", "B"))
    assert (bounds.lower, bounds.upper) == pytest.approx((0.6 / 0.9, 0.7 / 0.9))
    assert pickle.loads(pickle.dumps(scm)).query("B").mean == pytest.approx(0.42)
    data = network("yes, no", noise="monotone").query("B(A=0)", given={"A": 1}).to_arviz()
    assert data.observed_data["A"].item() == 1
    means = {name: float(draws.mean()) for name, draws in data.posterior.data_vars.items()}
    assert means == pytest.approx({"B(A=0)": 0.3, "B(A='no')": 0.3, "B": 0.9}, abs=4 * 0.5 / np.sqrt(1000))


def test_labels_are_compared_by_name(network):
    assert_means(network("low, high", "high, low"), {"A == B": 0.26})
    assert_means(network("low, high"), {"A != B": 0.26, "B(A='low') == 'low'": 0.9})


@pytest.mark.parametrize(
    ("target", "options", "name"),
    [
        ("B", {}, "B"),
        ("B > 0.5", {}, "B"),
        ("B(A='low') - B(A='high')", {}, "B"),
        ("B(A=1) == 'low'", {}, "A"),
        ("B == 'low'", {"do": {"A": True}}, "A"),
        ("B == 'low'", {"given": "A == 1"}, "A"),
        ("B == 'low'", {"given": pd.DataFrame({"A": [0, 1]})}, "A"),
    ],
)
def test_a_result_that_uses_positions_says_so(network, target, options, name):
    scm = network("low, high")
    answer = scm.query(target, **options)
    assert answer.assumptions == [f"the states of {name!r} count as their positions, from 0: 'low', 'high'"]
    assert "positions" in repr(answer) and "positions" in answer._repr_html_()
    assert ("by position" in answer.plot().get_title()) == (target != "B")  # bars show the labels alone
    assert scm.query("B == 'low'").assumptions == []


@pytest.mark.parametrize("command", ["query", "bounds", "compare"])
def test_so_does_the_command(network, path, capsys, command):
    network("low, high")
    for form in ([], ["--json"]):
        assert main([command, str(path), "B", *form, *["--methods", "twin"] * (command == "compare")]) == 0
        printed = capsys.readouterr().out
        assert "position" in (str(json.loads(printed)) if form else printed)


def test_numbers_among_labels_name_their_own_states(network):
    scm = network("yes, no", "1, 2, many", rows=("0.1, 0.3, 0.6", "0.7, 0.2, 0.1"))
    assert_means(scm, {"B(A=1) == 1": 0.1, "B(A=1) == 2": 0.3})
    assert scm.query("B(A=1) > 1").mean == pytest.approx(0.9)
    with pytest.raises(cf.QueryError, match="takes the values"):
        scm.query("B == 0")


@pytest.mark.parametrize("target", ["B(A=-1)", "B(A=A - 1)", "B(A=A / 2)"])
@pytest.mark.parametrize("states", ["yes, no", "no, yes", "low, high"])
def test_an_action_must_give_a_state(network, states, target):
    with pytest.raises(cf.Error):
        network(states).query(target)


def test_names_given_with_states_keep_meaning_their_positions(network):
    scm = cf.SCM(network("yes, no").model, states={"A": ["yes", "no"], "B": ["10", "200"]})
    assert_means(scm, {"B(A=1)": 0.7, "B(A=True)": 0.1})
    assert scm.query("B", given=pd.DataFrame({"A": ["1", "yes"]})).mean.tolist() == pytest.approx([0.7, 0.1])
