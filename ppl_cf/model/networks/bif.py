"""The Bayesian Interchange Format, as JavaBayes, bnlearn, pgmpy and pyAgrum write it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ppl_cf.model.networks.blocks import Clause, read_statements, unquote, words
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

_COMMENT = r"(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z)"  # a property may hold an unquoted URL
_BLOCK = re.compile(r"(network|variable|probability)\b(.*)", re.DOTALL)
_DISCRETE = re.compile(r"type\s+discrete\s*\[\s*(\d+)\s*\]")
_ENTRY = re.compile(r"(?:(table|default)\b|\((.*)\))(.*)", re.DOTALL)


def read_bif(path: Path) -> Network:
    variables, distributions = [], []
    for block in read_statements(path, _COMMENT):
        head = _BLOCK.fullmatch(block.text)
        if not head:
            raise block.unexpected("a network, variable or probability block")
        entries = [entry for entry in block.body if not entry.text.startswith("property")]
        if head[1] == "variable":
            name = unquote(head[2])
            variables.append((name, _states(name, entries)))
        elif head[1] == "probability":
            distributions.append(Clause(head[2].strip(), block.line, entries))
    states = declared(variables)
    return assemble(states, [_table(block, states) for block in distributions])


def _states(name: str, entries: list[Clause]) -> list[str]:
    if len(entries) != 1:
        raise Unreadable(f"the variable {name!r} needs one line such as: type discrete [ 2 ] {{ yes, no }};")
    [kind] = entries
    if "continuous" in kind.text:
        raise unsupported(name, "a continuous node")
    size = _DISCRETE.fullmatch(kind.text)
    if not size or len(kind.body) != 1:
        raise kind.unexpected("type discrete [ 2 ] { yes, no }, or the like,")
    return _names(kind.body[0], kind.body[0].text, int(size[1]))


def _names(statement: Clause, text: str, count: int) -> list[str]:
    """A list of states. Where commas part them, a name may hold spaces without quotes."""
    for names in (words(text), [unquote(name) for name in text.split(",")]):
        if len(names) == count:
            return names
    raise statement.unexpected(f"a list of {count} states")


def _table(block: Clause, states: Mapping[str, list[str]]) -> SourceTable:
    inside = re.fullmatch(r"\((.*)\)", block.text, re.DOTALL)
    variables = words(inside[1].replace("|", " ")) if inside else []
    if not inside or not variables:
        raise block.unexpected("( variable | parents )")
    if not set(variables) <= states.keys():  # names with spaces, and no quotes
        variables = [unquote(name) for name in re.split("[|,]", inside[1]) if name.strip()]
    name, *parents = variables
    shape = shape_of(name, parents, states)
    values, filled, default = np.zeros(shape), np.zeros(shape[:-1], dtype=bool), None
    for entry in block.body:
        parts = _ENTRY.fullmatch(entry.text)
        if not parts:
            raise entry.unexpected("a table, a default or a row such as (yes) 0.2, 0.8")
        keyword, numbers = parts[1], words(parts[3])
        if keyword == "default" and len(numbers) != math.prod(shape):
            default = probabilities(name, numbers, shape[-1:])
            continue
        row: tuple[int, ...]
        if keyword:  # a whole table, in which the variable's own states run slowest
            row, chances = (), np.moveaxis(probabilities(name, numbers, (shape[-1], *shape[:-1])), 0, -1)
        else:
            row, chances = _row(entry, parts[2], parents, states), probabilities(name, numbers, shape[-1:])
        if filled[row].any():
            raise Unreadable(f"line {entry.line} gives probabilities of {name!r} that were given before")
        values[row], filled[row] = chances, True
    if default is not None:
        values[~filled] = default
    elif not filled.all():
        lacking = [states[parent][at] for parent, at in zip(parents, np.argwhere(~filled)[0], strict=True)]
        raise Unreadable(f"the table of {name!r} has no row ({', '.join(lacking)})")
    return SourceTable(name, tuple(parents), values)


def _row(entry: Clause, text: str, parents: list[str], states: Mapping[str, list[str]]) -> tuple[int, ...]:
    row = []
    for parent, state in zip(parents, _names(entry, text, len(parents)), strict=True):
        if state not in states[parent]:
            raise Unreadable(f"line {entry.line} names the state {state!r}, which {parent!r} does not have")
        row.append(states[parent].index(state))
    return tuple(row)
