"""Every example that a user may copy: in docstrings, the README, the docs and the notebooks."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_cf as cf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def modules_with_examples():
    found = [
        *pkgutil.walk_packages(cf.__path__, "ppl_cf."),
        *pkgutil.iter_modules(cf.models.__path__, "ppl_cf.models."),
    ]
    modules = [importlib.import_module(name) for name in sorted({each.name for each in found} - {"ppl_cf.__main__"})]
    return [module.__name__ for module in modules if ">>>" in inspect.getsource(module)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_and_are_stored_with_their_figures(path, tmp_path, monkeypatch):
    import nbformat  # not every environment that runs the manual's examples has Jupyter
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    monkeypatch.chdir(tmp_path)
    NotebookClient(notebook, timeout=300).execute()


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"cf": cf, "np": np, "pd": pd, "torch": torch, "pyro": pyro, "dist": dist}
    assert doctest.testmod(importlib.import_module(name), globs=names, optionflags=doctest.ELLIPSIS).failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.stem
)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        exec(code, namespace)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", text)]
        assert not anchor or anchor in headings


@pytest.mark.parametrize("name", [name for name in cf.__all__ if name != "queries"])
def test_public_names_have_an_example(name):
    assert ">>>" in getattr(cf, name).__doc__
