"""Graph text as people export and type it."""

import random

import networkx as nx
import pytest

import ppl_cf as cf
from ppl_cf.graphs.dagitty import MAX_DEPTH, MAX_LENGTH
from ppl_cf.graphs.diagram import read_graph

EXPORTED = """\ufeffdag {\r
bb="-3,-0.5,2,1.2"\r
U [latent,pos="0.1,-0.7"]\r
X [exposure,pos="-2.000,1.000"]\r
Y [outcome,adjusted,pos="1.000,1.000"]\r
Z [pos="-0.500,0.500"]\r
U -> X\r
U -> Y [pos="1.000,-1.000"]\r
X -> Y [beta=-0.5]\r
Z -> X\r
}\r
"""


@pytest.mark.parametrize(
    "text",
    [
        EXPORTED,
        "Z->X->Y;X<->Y",
        'dag { graph [bb="0,0,1,1"] Z -> X -> Y; U [l] U -> {X Y} }',
        "digraph { node [shape=box]; edge [color=red]; rankdir=LR; Z -> X [dir=forward]; X -> Y; X <-> Y }",
        "Z [a] X [e] Y [o] node [u] Z -> X -> Y <- node -> X",
        "dag{Y <- X <- Z  Y <-> X}",
        "dag G { Z -> X, X -> Y, X <-> Y } # a remark",
        '"Z" -> `X`\nU [unobserved]\nU -> {X -> Y}',
        "V [latent] U [latent] H [latent] V -> U -> X; V -> Y; Z -> H -> X -> Y",
    ],
)
def test_spellings_of_one_graph(text):
    diagram = read_graph(text)
    assert diagram.parents == {"Z": (), "X": ("Z",), "Y": ("X",)}
    assert diagram.hidden == (frozenset("XY"),)


def test_networkx_graph():
    graph = nx.DiGraph(["ZX", "XY", "UX", "UY"])
    graph.nodes["U"]["latent"] = True
    assert read_graph(graph) == read_graph(EXPORTED)


def test_awkward_names():
    parents = read_graph('"blood pressure" -> a.b -> größe; dag -> "say \\"a->b\\""').parents
    assert parents == {
        "blood pressure": (),
        "a.b": ("blood pressure",),
        "größe": ("a.b",),
        "dag": (),
        'say "a->b"': ("dag",),
    }


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("X -> Y -> Z -> X", "cycle: X -> Y -> Z -> X"),
        ("X -> X", "cycle: X -> X"),
        ("X -> Y\nY -- Z", "line 2.*not an edge"),
        ("X --> Y", "not an edge"),
        ("pag { X @-> Y }", "many graphs"),
        ("dag { X -> Y", "expected '}'"),
        ("X ->", "expected a name"),
        ("X -> U [latent]", "on its own"),
        ("X -> S; S [selected]", "selection"),
        ("X -> S; S [s]", "selection"),
        ("X -> S [s]", "on its own"),
        ("X -> U [u]", "on its own"),
        ("digraph { X -> Y [dir=both] }", "<->"),
        ("", "no observed variable"),
        ("{" * (MAX_DEPTH + 1), "nest"),
        (nx.Graph(["XY"]), "DiGraph"),
    ],
)
def test_bad_graphs(graph, message):
    with pytest.raises(cf.ModelError, match=message):
        read_graph(graph)


def test_limits():
    crowd = "{" + " ".join(f"a{at}" for at in range(600)) + "}"
    for text in ("X" * (MAX_LENGTH + 1), crowd, f"{crowd} -> {crowd}"):
        with pytest.raises(cf.TooLargeError):
            read_graph(text)


def test_any_text_gives_a_graph_or_our_error():
    rng = random.Random(0)
    pieces = [
        *'{}[];,="`\\#-<>@\n\0é',
        "->",
        "<-",
        "<->",
        "dag",
        "strict",
        "latent",
        "X",
        "Y",
        " U ",
        "[latent]",
    ]
    outcomes = set()
    for _ in range(3000):
        text = list(EXPORTED) if rng.random() < 0.5 else []
        for _ in range(rng.randint(1, 8)):
            at = rng.randint(0, len(text))
            text[at : at + rng.randint(0, 1)] = [rng.choice(pieces)]
        try:
            outcomes.add(bool(read_graph("".join(text)).parents))
        except cf.Error:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
