"""The command line."""

import json
import subprocess
import sys

import pytest

from ppl_cf.cli import main

STORY = """
import pyro, pyro.distributions as dist

def coin(name, p):
    return pyro.sample(name, dist.Bernoulli(p))

def trial():
    coin("Y", 0.4 + 0.3 * coin("X", 0.5))
"""


@pytest.fixture
def story(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "study.py").write_text(STORY)
    return str(tmp_path / "study.py")


def test_demo(capsys):
    assert main(["demo"]) == 0
    assert "P(W(B=1) == 1 | B == 0) = 0.79435" in capsys.readouterr().out


def test_query_a_story(capsys):
    assert main(["query", "crow", "W(B=1)", "--given", "B == 0"]) == 0
    assert "mean 0.79435" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["twin", "importance"])
def test_query_a_file_as_json(story, capsys, method):
    evidence = ["--given", "X == 0", "--given", "Y == 0"]
    assert (
        main(
            [
                "query",
                f"{story}:trial",
                "Y(X=1)",
                *evidence,
                "--noise",
                "monotone",
                "--method",
                method,
                "--seed",
                "0",
                "--json",
            ]
        )
        == 0
    )
    record = json.loads(capsys.readouterr().out)
    assert abs(record["mean"] - 0.5) <= 4 * record["mcse"] + 1e-12
    assert (record["method"], record["probs"]["1"]) == (method, pytest.approx(record["mean"]))


def test_compare(capsys):
    options = ["--methods", "twin", "importance", "--num-samples", "500", "--seed", "0", "--json"]
    assert main(["compare", "feeder", "L(B=0)", "--given", "L == 1", *options]) == 0
    exact, sampled = json.loads(capsys.readouterr().out)
    assert exact["estimate"] == pytest.approx(2 / 3)
    assert abs(sampled["in_standard_errors"]) < 4


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        ("crows", "W", "Did you mean 'crow'"),
        ("crow", "w", "Did you mean 'W'"),
        ("nowhere.py", "W", "no file"),
        ("nowhere.bif", "W", "no network file"),
        ("{story}", "Y", "Name the model"),
        ("{story}:trail", "Y", "Did you mean 'trial'"),
        ("{story}:coin", "Y", "missing 2 required"),
        ("{story}:trial", "Y(X=1) > Y(X=0)", "UndeterminedError"),
    ],
)
def test_a_mistake_prints_one_line(story, capsys, model, target, message):
    assert main(["query", model.format(story=story), target]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


def test_a_bad_option_prints_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["query", "crow", "W", "--method", "nuts"])
    assert capsys.readouterr().err.count("\n") == 1


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ppl_cf", "--help"], capture_output=True, text=True, check=True
    )
    assert "demo" in run.stdout
    assert "torch" not in run.stderr


def test_bounds_of_an_scm_with_state_names(story, capsys):
    with open(story, "a") as file:
        file.write("import ppl_cf as cf\nscm = cf.SCM(trial, states={'Y': ['ill', 'well']})\n")
    assert main(["bounds", f"{story}:scm", "Y(X=1) == 'well' and Y(X=0) == 'ill'", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx({"lower": 0.3, "upper": 0.6, "sharp": True})
