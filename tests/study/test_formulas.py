"""Formulas, read back from their text and evaluated on true models."""

import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from study.imperfect_models import DESIGNS, true_effect
from study.true_models import GRAPHS, QUERIES, TrueModel, counts

import ppl_cf as cf

TOKEN = re.compile(r"Σ_\{.*?\}|P\((?:do\(.*?\)|[^)])*\)|E\[.*?\]|[a-z]'*|[\d.]+|\S")


class Reader:
    """Evaluates a formula's text as a person would."""

    def __init__(self, model):
        self.model, self.tables = model, {False: model.table(), True: model.table("X")}

    def __call__(self, text):
        text, _, left_open = text.partition(", for any ")
        self.tokens = [*TOKEN.findall(text), "end"]
        value, at = self.sum(0, dict.fromkeys(left_open.split(", "), 1))
        assert self.tokens[at] == "end"
        return value

    def sum(self, at, bound):
        total = 0
        while self.tokens[at] not in ("end", ")", "]"):
            sign = -1 if self.tokens[at] == "-" else 1
            value, at = self.product(at + (self.tokens[at] in "+-"), bound)
            total += sign * value
        return total, at

    def product(self, at, bound):
        total = 1
        while self.tokens[at] not in ("end", ")", "]", "+", "-"):
            divides = self.tokens[at] == "/"
            value, at = self.factor(at + divides, bound)
            total = total / value if divides else total * value
        return total, at

    def factor(self, at, bound):
        token = self.tokens[at]
        if token in "([":
            value, end = self.sum(at + 1, bound)
            return value, end + 1
        if token[0] == "Σ":
            symbols = token[3:-1].split(",")
            grid = product(*(range(self.model.sizes[symbol[0].upper()]) for symbol in symbols))
            parts = [self.product(at + 1, bound | dict(zip(symbols, values, strict=True))) for values in grid]
            return sum(value for value, _ in parts), parts[0][1]
        if token[0] not in "PE":
            return bound[token] if token in bound else float(token), at + 1
        table = self.tables["do(" in token]
        outcome, _, conditions = re.sub(r"do\((.*?)\)", r"\1", token[2:-1]).partition(" | ")

        def weights(settings):
            kept = table.n.to_numpy()
            for setting in filter(None, settings.split(", ")):
                value = int(setting[2:]) if "=" in setting else bound[setting]
                kept = kept * (table[setting[0].upper()].to_numpy() == value)
            return kept

        top = weights(conditions) @ table[outcome] if token[0] == "E" else weights(f"{outcome}, {conditions}").sum()
        return top / weights(conditions).sum(), at + 1


def study_of(model, trial=False):
    return cf.Study(model.graph, model.table(), weights="n", experiments={"X": model.table("X")} if trial else None)


@pytest.mark.parametrize(
    ("graph", "target", "text"),
    [
        ("chain", "Y(X=1)", "P(Y=1 | X=1)"),
        ("m-bias", "Y(X=1)", "P(Y=1 | X=1)"),
        ("back door", "Y(X=1) - Y(X=0)", "Σ_{z} P(z) [P(Y=1 | z, X=1) - P(Y=1 | z, X=0)]"),
        ("front door", "Y(X=1)", "Σ_{m} P(m | X=1) Σ_{x} P(x) P(Y=1 | x, m)"),
        ("mediation", "Y(X=1, M=M(X=0))", "Σ_{m} P(m | X=0) P(Y=1 | X=1, m)"),
        (
            "napkin",
            "Y(X=1)",
            "(Σ_{w} P(w) P(X=1 | w, z) P(Y=1 | w, z, X=1)) / (Σ_{w} P(w) P(X=1 | w, z)), for any z",
        ),
    ],
)
def test_textbook_formulas(graph, target, text):
    study = study_of(TrueModel(*GRAPHS[graph]))
    assert study.formula(target).text == text
    assert f"formula: {text}" in repr(study.bounds(target))


PAIRS = ["WZ", "WX", "WM", "WY", "ZX", "ZM", "ZY", "XM", "XY"]


@settings(max_examples=120)
@given(
    st.sets(st.sampled_from(PAIRS), max_size=5),
    st.sets(st.sampled_from([*PAIRS, "MY"]), max_size=3),
    st.sampled_from(["ate", "ett", "nde", "policy"]),
    st.sampled_from([2, 3]),
    st.booleans(),
)
def test_formulas_give_the_truth_on_random_graphs(edges, hidden, query, outcomes, trial):
    model = TrueModel(" ".join(sorted({"XM", "MY", *edges})), " ".join(sorted(hidden)), 0, {"Y": outcomes}, noise=3)
    target, evidence, quantity, event = QUERIES[query]
    try:
        text = study_of(model, trial).formula(target, given=evidence).text
    except cf.UndeterminedError:
        assert hidden and not (trial and query == "ate")
    else:
        assert Reader(model)(text) == pytest.approx(model.mean(quantity, event), abs=1e-9), text


@pytest.mark.parametrize("name", ["missing at random", "selected on treatment"])
def test_formulas_say_which_rows_to_use(name):
    model = DESIGNS[name].model(0)
    text = DESIGNS[name].study(model).formula("Y(X=1) - Y(X=0)").text
    assert re.search("[RS]=1", text) and Reader(model)(text) == pytest.approx(true_effect(model))


def test_obstacles_are_named():
    with pytest.raises(cf.UndeterminedError, match=r"link 'Y' to 'X'.*hedge"):
        study_of(TrueModel(*GRAPHS["bow"])).formula("Y(X=1)")
    with pytest.raises(cf.UndeterminedError, match="two values of 'X'"):
        study_of(TrueModel(*GRAPHS["plain"])).formula(cf.queries.pns("X", "Y"))
    for name in ("case-control", "outcome missing anyhow", "outcome by a proxy"):
        with pytest.raises(cf.UndeterminedError, match=r"needs P\(Y=1 \| X=1\)"):
            DESIGNS[name].study(DESIGNS[name].model(0)).formula("Y(X=1)")


def test_names_stay_text_in_latex():
    table = counts("XY", np.ones(4)).rename(columns={"X": "a_$}"}).assign(Y=[2, 5, 2, 5])
    formula = cf.Study('"a_$}" -> Y', table, weights="n").formula("Y(`a_$}`=1)")
    assert formula.latex == r"E[Y \mid \text{a}\_\text{}\$\text{}\}\text{}=1]"
