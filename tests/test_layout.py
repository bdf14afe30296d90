"""Imports run one way, and the wheel holds every package."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# As in docs/code-map.md. Each may import only from those before it, in a function or not.
LAYERS = [
    *("errors", "deadline", "memory", "isolation", "progress", "storage", "data", "language", "queries", "graphs"),
    *("plots", "model", "response_functions", "regression", "inference", "bounds", "session", "results"),
    *("explanation", "learning", "scm", "study", "effects", "cli", "__main__"),
]


def test_imports_run_one_way():
    upward = []
    for path in sorted((ROOT / "ppl_cf").rglob("*.py")):
        layer = path.relative_to(ROOT / "ppl_cf").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if layer != "__init__" else ():
            package, _, module = (node.module if isinstance(node, ast.ImportFrom) else "").partition(".")
            if package == "ppl_cf" and module and LAYERS.index(module.split(".")[0]) > LAYERS.index(layer):
                upward.append(f"{path.relative_to(ROOT)} imports {module}")
    assert not upward


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "ppl_cf").rglob("*.py")}
    assert set(listed) == found | {"ppl_cf.models"}


def test_a_query_loads_no_heavy_package_that_it_does_not_need():
    script = (
        "import sys, ppl_cf; from ppl_cf.models.homework import homework;"
        "ppl_cf.SCM(homework).query('Y(H=2)', given={'Y': 1.5}, seed=0);"
        "print(*sorted({'matplotlib', 'narwhals', 'networkx', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
