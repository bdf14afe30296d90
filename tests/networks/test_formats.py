"""One network in each format and dialect, and the features that are refused by name."""

import numpy as np
import pytest

import ppl_cf as cf
from ppl_cf.model.networks import read_network

# P(alarm | fire, load), with no symmetry that would hide a swapped axis.
ALARM = np.array([[[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]], [[0.1, 0.9], [0.25, 0.75], [0.1, 0.9]]])
ROWS = "0.9 0.1 0.8 0.2 0.7 0.3 0.1 0.9 0.25 0.75 0.1 0.9"
BIF = """network "hall" { property url = http://example.org/hall ; }
variable fire { type discrete [ 2 ] { yes, no }; property note = "a ; and a }" ; }
variable load { type discrete [ 3 ] { <5, 5-12, 12+ }; }
/* variable old { type discrete [ 1 ] { gone }; } */
variable alarm { type discrete[2] { "on" "off" }; }
probability ( fire ) { table 0.25, 0.75; } // the prior
probability ( load ) { table 0.5 2.5e-1 0.25; }
probability ( alarm | fire, load ) {
  default 0.1, 0.9;
  (no, 5-12) 0.25, 0.75; (yes, 12+) 0.7, 0.3; (yes, <5) 0.9, 0.1; (yes, 5-12) 0.8, 0.2;
}"""
HUGIN = """net { node_size = (80 40); HR_Desc = "100% sure; a \\"node\\" {"; }
discrete node fire { % states = ("no" "yes");
  label = "node fire"; states = ("yes" "no"); }
node load { states = ("<5" "5-12" "12+"); }
node alarm { states = (on off ); }
potential (fire |) { data = ( 1 3 ); }
potential (load) { data = ( 0.5 0.25 0.25 ); experience = 10; }
potential ( alarm | fire load ) {
  data = ((( 0.9 0.1 )  %  fire=yes  load=<5
  ( 0.8 0.2 ) ( 0.7 0.3 )) (( 0.1 0.9 ) ( 0.25 0.75 ) ( 0.1 0.9 )));  %  fire=no (last
}"""
XMLBIF = f"""<BIF VERSION="0.3"><NETWORK>
<VARIABLE TYPE="nature"><NAME> fire </NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME>load</NAME><OUTCOME>&lt;5</OUTCOME><OUTCOME>5-12</OUTCOME><OUTCOME>12+</OUTCOME></VARIABLE>
<VARIABLE><NAME>alarm</NAME><OUTCOME>on</OUTCOME><OUTCOME>off</OUTCOME></VARIABLE>
<DEFINITION><FOR>alarm</FOR><GIVEN>fire</GIVEN><GIVEN>load</GIVEN><TABLE>{ROWS}</TABLE></DEFINITION>
<DEFINITION><FOR>fire</FOR><TABLE>0.25 <!-- rare --> 0.75</TABLE></DEFINITION>
<DEFINITION><FOR>load</FOR><TABLE>0.5 0.25 0.25</TABLE></DEFINITION></NETWORK></BIF>"""
XDSL = f"""<?xml version="1.0" encoding="ISO-8859-1"?><smile id="entrée"><nodes>
<cpt id="fire"><state id="yes"/><state id="no"/><probabilities>0.25 0.75</probabilities></cpt>
<cpt id="load"><state id="&lt;5"/><state id="5-12"/><state id="12+"/><probabilities>.5 .25 .25</probabilities></cpt>
<cpt id="alarm"><state id="on"/><state id="off"/><parents>fire load</parents><probabilities>{ROWS}</probabilities></cpt>
</nodes></smile>"""
WHOLE_TABLE = "table 0.9 0.8 0.7 0.1 0.25 0.1 0.1 0.2 0.3 0.9 0.75 0.9; }"


def with_node(element):
    return XDSL.replace("</nodes>", f"{element}</nodes>")


@pytest.fixture
def read(tmp_path):
    def read(suffix, text):
        path = tmp_path / f"hall.{suffix}"
        path.write_bytes(text.encode("latin-1" if suffix == "xdsl" else "utf-8"))
        return read_network(path)

    return read


SAME = {
    "BIF": ("bif", BIF),
    "whole table": ("bif", BIF[: BIF.index("default")].replace("alarm | fire,", '"alarm" "fire"') + WHOLE_TABLE),
    "Windows": ("BIF", "\ufeff" + BIF.replace("\n", " \r\n")),
    "Hugin": ("net", HUGIN),
    "class": ("net", HUGIN.replace("net {", "class hall { inputs = ();").replace('{"; }', '{";') + "}"),
    "XMLBIF": ("xmlbif", XMLBIF),
    "XDSL": ("xdsl", XDSL),
}


@pytest.mark.parametrize(("suffix", "text"), SAME.values(), ids=SAME)
def test_dialects_give_the_same_network(read, suffix, text):
    network = read(suffix, text)
    assert network.states == {"fire": ["yes", "no"], "load": ["<5", "5-12", "12+"], "alarm": ["on", "off"]}
    assert network.parents == {"fire": (), "load": (), "alarm": ("fire", "load")}
    assert network.probs["fire"].tolist() == [0.25, 0.75]
    assert network.probs["alarm"] == pytest.approx(ALARM, abs=1e-15)


@pytest.mark.parametrize("state", ["(5_12]", "five to twelve", "a/b"])
def test_unquoted_bif_states(read, state):
    network = read("bif", BIF.replace("5-12", state))
    assert network.states["load"][1] == state and network.probs["alarm"] == pytest.approx(ALARM)


@pytest.mark.parametrize(
    ("written", "states"),
    [
        ('("" "" ""); subtype = number; state_values = (1 2.5 10)', ["1", "2.5", "10"]),
        ('("" "" ""); subtype = interval; state_values = (0 5 12 infinity)', ["0 - 5", "5 - 12", "12 - infinity"]),
        ("([0;5[ [5;12[ [12;20] )", ["[0;5[", "[5;12[", "[12;20]"]),
    ],
)
def test_hugin_states_without_labels(read, written, states):
    assert read("net", HUGIN.replace('("<5" "5-12" "12+")', written)).states["load"] == states


def test_a_deterministic_node(read):
    results = "<parents>fire load</parents><resultingstates>a b b a a a</resultingstates>"
    network = read(
        "xdsl", with_node(f'<deterministic id="call"><state id="a"/><state id="b"/>{results}</deterministic>')
    )
    assert network.probs["call"][..., 1].tolist() == [[0, 1, 1], [0, 0, 0]]


REFUSED = {
    "'act' is a decision node": ("net", HUGIN + 'decision act { states = ("go" "stay"); }'),
    "'gain' is a utility node": ("net", HUGIN + "utility gain { }"),
    "'heat' is a continuous node": ("net", HUGIN + "continuous node heat { }"),
    "'part' is an instance": ("net", HUGIN + "instance part : Sensor (x = fire) { }"),
    "'load' is defined by an expression": ("net", HUGIN.replace("experience = 10", "model_data = (Binomial (2, 0.5))")),
    "'fire' are negative": ("net", HUGIN.replace("( 1 3 )", "( 0 0 )")),
    "'any' is a noisy-MAX node": ("xdsl", with_node('<noisymax id="any"/>')),
    "'go' is a decision node": ("xdsl", with_node('<decision id="go"/>')),
    "'fire' is a temporal node": ("xdsl", XDSL.replace('id="fire"', 'id="fire" dynamic="plate"')),
    "pyAgrum wrote it": ("xdsl", XDSL.replace("</smile>", '<extensions><genie app="aGrUM 3"/></extensions></smile>')),
    "'fire' is a utility node": ("xml", XMLBIF.replace("nature", "utility")),
    "not well-formed": ("xml", XMLBIF[:-5]),
    "3 numbers where it needs 2": ("xml", XMLBIF.replace("<!-- rare -->", "0")),
    "'load' is a continuous node": ("bif", BIF.replace("discrete [ 3 ] { <5, 5-12, 12+ }", "continuous")),
    r"no row \(no, <5\)": ("bif", BIF.replace("default 0.1, 0.9;", "")),
    "line 10 .* given before": ("bif", BIF.replace("(yes, 12+)", "(yes, <5)")),
    "line 10 names the state 'maybe'": ("bif", BIF.replace("(no,", "(maybe,")),
    "'alarm' given fire=yes, load=12": ("bif", BIF.replace("0.7, 0.3", "0.7, 0.7")),
    "quotation mark": ("bif", BIF.replace('"off"', '"off')),
    "line 8 opens": ("bif", BIF[:-1]),
    "cycle": ("bif", BIF.replace("( fire ) { table", "( fire | alarm ) { default")),
    "variable 'fire' is given twice": ("bif", BIF.replace("variable load", "variable fire")),
}


@pytest.mark.parametrize(("message", "file"), REFUSED.items(), ids=REFUSED)
def test_refusals_name_the_cause(read, message, file):
    with pytest.raises(cf.DataError, match=message):
        read(*file)
