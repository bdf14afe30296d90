"""Bayesian networks from files and from pgmpy."""

import pandas as pd
import pytest

import ppl_cf as cf
from ppl_cf.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

BIF = """network lawn { }
variable rain { type discrete [ 2 ] { yes, no }; }
variable wet { type discrete [ 3 ] { dry, damp, soaked }; }
probability ( rain ) { table 0.2, 0.8; }
probability ( wet | rain ) {
  (no) 0.7, 0.2, 0.1;
  (yes) 0.1, 0.3, 0.6;
}
"""


@pytest.fixture
def bif(tmp_path):
    (tmp_path / "lawn.bif").write_text(BIF)
    return tmp_path / "lawn.bif"


def assert_is_the_lawn(scm):
    assert scm.query("rain", given={"wet": "soaked"}).probs.to_dict() == pytest.approx({"yes": 0.6, "no": 0.4})
    answer = scm.query("wet(rain='no')", given={"rain": True, "wet": "soaked"})
    assert answer.probs.to_dict() == pytest.approx({"dry": 1 / 2, "damp": 1 / 3, "soaked": 1 / 6})


@pytest.mark.parametrize(
    ("writer", "suffix"),
    [("BIFWriter", "bif"), ("XMLBIFWriter", "xmlbif"), ("XDSLWriter", "xdsl"), ("NETWriter", "net")],
)
def test_every_format(bif, tmp_path, writer, suffix):
    from pgmpy import readwrite

    model = readwrite.BIFReader(bif).get_model()
    assert_is_the_lawn(cf.SCM.from_network(model, noise="monotone"))
    getattr(readwrite, writer)(model).write(str(tmp_path / f"copy.{suffix}"))
    assert_is_the_lawn(cf.SCM.from_network(tmp_path / f"copy.{suffix}", noise="monotone"))


def test_a_file_saved_on_windows(bif):
    bif.write_bytes(BIF.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_is_the_lawn(cf.SCM.from_network(str(bif), noise="monotone"))


def test_state_names_survive_sampling(bif):
    scm = cf.SCM.from_network(bif)
    rows = scm.sample(50, seed=0)
    assert set(rows["wet"]) == {"dry", "damp", "soaked"}
    pd.testing.assert_series_equal(
        scm.query("rain == 'yes'", given=rows).mean > 0, rows["rain"] == "yes", check_names=False
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        BIF[:100],
        BIF[:-30],
        BIF.replace("0.7", "0.9"),
        BIF.replace("  (no) 0.7, 0.2, 0.1;\n", ""),
        BIF.replace("| rain", "| snow"),
    ],
    ids=["empty", "cut early", "cut late", "bad sum", "missing row", "unknown parent"],
)
def test_a_broken_file_is_named(bif, text):
    bif.write_text(text)
    with pytest.raises(cf.DataError, match=r"lawn\.bif"):
        cf.SCM.from_network(bif)


def test_the_command_takes_a_network(bif, capsys):
    assert main(["query", str(bif), "rain", "--given", "wet == 'soaked'"]) == 0
    assert "P('yes') = 0.6" in capsys.readouterr().out
