"""Hugin's NET language, as Hugin, GeNIe, pgmpy and pyAgrum write it."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from ppl_cf.model.networks.blocks import Clause, read_statements, words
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

_COMMENT = r"(?:%|//)[^\n]*"
_POTENTIAL = re.compile(r"potential\s*\(([^|]*)\|?(.*)\)", re.DOTALL)
_UNSUPPORTED = {
    "continuous": "a continuous node",
    "decision": "a decision node",
    "utility": "a utility node",
    "function": "a function node",
    "instance": "an instance of another class",
    "temporal": "a temporal clone in a dynamic network",
}


def read_hugin(path: Path) -> Network:
    blocks = read_statements(path, _COMMENT)
    if len(blocks) == 1 and blocks[0].text.startswith("class"):  # its own attributes stand among its nodes
        blocks = [block for block in blocks[0].body if not re.match(r"\w+\s*=", block.text)]
    variables, potentials = [], []
    for block in blocks:
        match [word for word in re.split(r"[\s(:]+", block.text) if word]:
            case ["node", name] | ["discrete", "node", name]:
                variables.append((name, _states(_attributes(block))))
            case ["potential", *_]:
                potentials.append(block)
            case ["discrete", kind, name, *_] | [kind, "node", name, *_] | [kind, name, *_] if kind in _UNSUPPORTED:
                raise unsupported(name, _UNSUPPORTED[kind])
            case ["net"]:
                pass
            case _:
                raise block.unexpected("a net, node or potential block")
    states = declared(variables)
    return assemble(states, [_table(block, states) for block in potentials])


def _attributes(block: Clause) -> dict[str, str]:
    """The text of each attribute, without its outer brackets."""
    attributes = {}
    for statement in block.body:
        key, equals, value = (part.strip() for part in statement.text.partition("="))
        if not equals or key in attributes:
            raise statement.unexpected("a new attribute, as name = value,")
        attributes[key] = value.removeprefix("(").removesuffix(")").strip()
    return attributes


def _states(attributes: Mapping[str, str]) -> list[str]:
    """The states' labels. Hugin leaves them empty where the subtype says what the states are."""
    labels, values = words(attributes.get("states", "")), words(attributes.get("state_values", ""))
    if any(labels):
        return labels
    match attributes.get("subtype"):
        case "boolean":
            return ["false", "true"]
        case "number":
            return values
        case "interval":
            return [f"{low} - {high}" for low, high in pairwise(values)]
    return [f"State {at}" for at in range(len(labels))]


def _table(block: Clause, states: Mapping[str, list[str]]) -> SourceTable:
    head = _POTENTIAL.fullmatch(block.text)
    if not head or len(words(head[1])) != 1:
        raise block.unexpected("potential ( one node | its parents )")
    [name], parents, attributes = words(head[1]), tuple(words(head[2])), _attributes(block)
    if attributes.get("model_data"):  # any table beside it may be out of date
        raise unsupported(name, "defined by an expression (model_data)")
    if "data" not in attributes:
        raise Unreadable(f"{name!r} has no table")
    weights = probabilities(name, re.sub("[()]", " ", attributes["data"]).split(), shape_of(name, parents, states))
    totals = weights.sum(axis=-1, keepdims=True)
    totals[~(np.isfinite(totals) & (totals > 0))] = 1  # such a row is refused later
    return SourceTable(name, parents, weights / totals)
