"""`ppl-cf why` picks its question from the target and the options."""

import json

import pytest

from ppl_cf.cli import main


def why(capsys, *arguments):
    assert main(["why", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_event_gets_its_causes(capsys):
    causes = why(capsys, "stones", "Y == 1", "--given", "ST == 1 and BT == 1")["causes"]
    assert [(row["cause"], row["held"]) for row in causes] == [(["ST"], ["BH"]), (["SH"], ["BH"])]


def test_a_quantity_gets_its_shares_for_each_row(capsys, tmp_path):
    (tmp_path / "days.csv").write_text("T,W\n1,0\n1,1\n")
    shares = why(capsys, "feeder", "L", "--rows", str(tmp_path / "days.csv"))["shares"]
    assert shares == {"0": {"T": 0.375, "W": -0.125}, "1": {"T": 0.125, "W": 0.125}}


def test_actions_ask_for_recourse(capsys):
    actions = ["--action", "D=0,1", "--action", "B=0:1"]
    assert why(capsys, "feeder", "L == 0", "--given", "T == 1 and W == 1", *actions)["do"] == {"D": 0, "B": 0}


def test_an_action_needs_a_name(capsys):
    with pytest.raises(SystemExit):
        main(["why", "feeder", "L == 0", "--action", "0:1"])
    assert "savings=0:5000" in capsys.readouterr().err
