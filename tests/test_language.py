"""The query language: what it accepts, and how it refuses the rest."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_cf as cf
from ppl_cf.language.parser import MAX_LENGTH, parse
from ppl_cf.language.question import ask
from ppl_cf.language.terms import Constant, Variable, evaluate
from ppl_cf.language.text import quote
from ppl_cf.language.vocabulary import Vocabulary
from ppl_cf.models.crow import crow

NAMES = ["X", "Y", "dose", "smokes", "level", "blood pressure", "class", "\N{MICRO SIGN}"]
WORDS = Vocabulary(NAMES, {"dose": ["low", "high"], "smokes": ["yes", "no"], "level": ["1", "2", "3"]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("X + 2 * Y - 1", 7),
        ("X - Y - 1", -2),
        ("-X / 4", -0.5),
        ("1 < X < Y", 1),
        ("X == 2 and not Y != 3", 1),
        ("X > Y or Y <= 2", 0),
        ("(X > 1) + (Y > 1)", 2),
        ("0.1 + 0.2 == 0.3", 1),
        ("100000001 == 100000000", 0),
        ("  X +\n Y ", 5),
        (" + ".join(["X"] * 500), 1000),
    ],
)
def test_arithmetic_and_logic(text, expected):
    assert evaluate(parse(text, WORDS), lambda variable: {"X": 2, "Y": 3}[variable.name]) == expected


def test_worlds_and_states():
    inner = Variable("X", (("dose", Constant(1.0)),))
    assert parse("Y(dose='low', X=X(dose=\"high\"))", WORDS) == Variable("Y", (("X", inner), ("dose", Constant(0.0))))
    assert parse("'high' == dose", WORDS).operands[0] == Constant(1.0)
    assert ask("Y", {"dose": "high"}, None, WORDS).target == parse("Y(dose=1)", WORDS)


def test_true_means_yes_wherever_it_stands():
    assert [WORDS.number("smokes", value) for value in (True, np.False_, "yes")] == [0, 1, 0]
    assert WORDS.number("dose", True) == 1


@given(st.text(min_size=1, max_size=12))
def test_any_name_can_be_quoted(name):
    words = Vocabulary([name])
    assert parse(f"{quote(name)}({quote(name)}=1)", words) == Variable(name, ((name, Constant(1.0)),))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Y(X=1", "never closed"),
        ("Y = 1", "Compare with '=='"),
        ("sqrt(Y)", "pyro.deterministic"),
        ("mean(Y)", "single number"),
        ("Y[0]", "single number"),
        ("Y[0](X=1)", "before the index"),
        ("Y[X]", "whole number"),
        ("(Y > 1) & (X < 1)", "Write 'and'"),
        ("Y(X == 1)", "single '='"),
        ("Y(X=1, X=0)", "twice"),
        ("Y ** 2", "no arithmetic but"),
        ("Y # note", "not part of the language"),
        ("Y.real", "backticks"),
        ("__import__('os').getcwd()", "no methods, and no arithmetic but"),
        ("blood pressure > 1", "backticks"),
        ("dose == high", "put it in quotes"),
        ("dose == 'hihg'", "Did you mean 'high'"),
        ("X == 'high'", "takes numbers"),
        ("level == 2", "ambiguous"),
        ("level > 1.5", "ambiguous"),
        ("X == 1e999", "finite"),
        ("", "Cannot read"),
        ("-" * 100 + "X", "levels deep"),
        ("(" * 1000 + "X" + ")" * 1000, "Cannot read"),
        ("X" + " " * MAX_LENGTH, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text(text, message):
    with pytest.raises(cf.QueryError, match=message):
        parse(text, WORDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "W(B=1)", "do": {"C": 1}}, "names its own worlds"),
        ({"target": "W", "do": {"B": None}}, "missing value"),
        ({"target": "W", "do": "B=1"}, "must be a dict"),
        ({"target": "W", "do": {"B": [0, 1]}}, "shape"),
        ({"target": "W", "given": {"B": None}}, "Leave out"),
        ({"target": "W", "given": {"B": {}}}, "number"),
        ({"target": "W", "given": ["B"]}, "dict or a DataFrame"),
        ({"target": {"W"}}, "is text"),
        ({"target": "W", "method": "nuts"}, "no method"),
        ({"target": "W", "num_samples": 0}, "num_samples"),
        ({"target": "W", "seed": "a"}, "seed"),
        ({"target": "W / B"}, "divides by zero"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(cf.QueryError, match=message):
        cf.SCM(crow).query(**arguments)


PIECES = [
    *"BWOC()=,`'\"\\ +-*/<>.01#[]\n\x00é",
    "==",
    " and ",
    " or ",
    "not ",
    "B(",
    "W(B=",
    "1e400",
    "True",
    "None",
    "**",
]


@given(st.one_of(st.text(max_size=30), st.lists(st.sampled_from(PIECES), max_size=14).map("".join)))
@settings(max_examples=1500)
def test_any_text_gives_a_term_or_our_error(text):
    with contextlib.suppress(cf.QueryError):
        assert parse(text, Vocabulary("BWOC")) is not None


terms = st.recursive(
    st.sampled_from([*"BWOC01", "r_B"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "==", "<", "and", "or"]), inner),
        st.builds("{}({}={})".format, st.sampled_from("BWOC"), st.sampled_from("BWOC"), inner),
        st.builds("(not {})".format, inner),
    ),
    max_leaves=6,
)


@given(terms, terms)
@settings(max_examples=150)
def test_the_exact_methods_agree_on_any_query(target, evidence):
    scm, outcomes = cf.SCM(crow), []
    for method in ("twin", "enumerate"):
        try:
            outcomes.append(scm.query(target, given=evidence, method=method).mean)
        except cf.Error:
            outcomes.append(None)
    assert outcomes[0] == pytest.approx(outcomes[1], abs=1e-9)


def test_response_functions_are_numbered_as_published():
    assert cf.response_table([2]).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert cf.response_table([2, 2])[[8, 9]].tolist() == [[[0, 0], [0, 1]], [[1, 0], [0, 1]]]
    assert len(cf.response_table([3, 2], size=3).unique(dim=0)) == 3**6
    with pytest.raises(cf.TooLargeError):
        cf.response_table([2] * 5)
    for prior in ([0.5, 0.6], [1.0], {2: 1.0}):
        with pytest.raises(cf.ModelError, match="'C'"):
            cf.response_function("C", [], prior)
