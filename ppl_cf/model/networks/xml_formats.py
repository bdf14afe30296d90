"""XMLBIF 0.3, and the XDSL of GeNIe."""

import math
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ppl_cf.model.networks.network import (
    Network,
    SourceTable,
    Unreadable,
    assemble,
    declared,
    probabilities,
    shape_of,
    unsupported,
)

_XDSL_UNSUPPORTED = {
    "noisymax": "a noisy-MAX node",
    "noisyadder": "a noisy-adder node",
    "equation": "a continuous (equation) node",
    "mau": "a multi-attribute utility node",
}


def read_xmlbif(path: Path) -> Network:
    root = _root(path, "BIF")
    variables = []
    for variable in root.findall("{*}NETWORK/{*}VARIABLE"):
        name, kind = _text(variable, "NAME"), variable.get("TYPE", "nature").lower()
        if kind not in ("nature", "chance", "discrete"):
            raise unsupported(name, f"a {kind} node")
        variables.append((name, _texts(variable, "OUTCOME")))
    states, tables = declared(variables), []
    for definition in root.findall("{*}NETWORK/{*}DEFINITION"):
        name, parents = _text(definition, "FOR"), tuple(_texts(definition, "GIVEN"))
        values = probabilities(name, _text(definition, "TABLE").split(), shape_of(name, parents, states))
        tables.append(SourceTable(name, parents, values))
    return assemble(states, tables)


def read_xdsl(path: Path) -> Network:
    root = _root(path, "smile")
    nodes = [(node.get("id", ""), node) for node in root.findall("{*}nodes/*")]
    for name, node in nodes:
        if (kind := _tag(node)) not in ("cpt", "deterministic"):
            raise unsupported(name, _XDSL_UNSUPPORTED.get(kind, f"a {kind} node"))
        if node.get("dynamic"):
            raise unsupported(name, "a temporal node of a dynamic network")
    states = declared([(name, [state.get("id", "") for state in node.findall("{*}state")]) for name, node in nodes])
    tables = [_xdsl_table(name, node, states) for name, node in nodes]
    if any("agrum" in genie.get("app", "").lower() for genie in root.findall("{*}extensions/{*}genie")):
        for table in tables:
            _check_either_order(table)
    return assemble(states, tables)


def _xdsl_table(name: str, node: Element, states: Mapping[str, list[str]]) -> SourceTable:
    parents = tuple(_text(node, "parents").split())
    shape = shape_of(name, parents, states)
    if _tag(node) == "cpt":
        return SourceTable(name, parents, probabilities(name, _text(node, "probabilities").split(), shape))
    results = _text(node, "resultingstates").split()
    if len(results) != math.prod(shape[:-1]) or not set(results) <= set(states[name]):
        raise Unreadable(f"{name!r} needs one of its states as the result of each setting of its parents")
    certain = np.array(results)[:, None] == np.array(states[name])
    return SourceTable(name, parents, certain.reshape(shape).astype(float))


def _check_either_order(table: SourceTable) -> None:
    """The format lets the last parent run fastest, and pyAgrum the first. Its files do not say which they hold."""
    *sizes, count = table.values.shape
    first_fastest = np.moveaxis(table.values.reshape(*sizes[::-1], count).T, 0, -1)
    if not np.array_equal(first_fastest, table.values):
        raise Unreadable(
            f"pyAgrum wrote it, and orders the parents of {table.name!r} against the XDSL manual, so that table is "
            "ambiguous. Save the network from pyAgrum as .bif or .net"
        )


def _root(path: Path, tag: str) -> Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise Unreadable(f"it is not well-formed XML ({error}). Check that it is whole") from None
    if _tag(root) != tag:
        raise Unreadable(f"it starts with <{_tag(root)}>, where a {path.suffix} file has <{tag}>")
    return root


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _texts(element: Element, tag: str) -> list[str]:
    return [(child.text or "").strip() for child in element.findall(f"{{*}}{tag}")]


def _text(element: Element, tag: str) -> str:
    return " ".join(_texts(element, tag))
