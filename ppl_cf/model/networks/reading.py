"""A network from a file of any format, or from a pgmpy model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ppl_cf.errors import DataError, ModelError, listing
from ppl_cf.model.networks.bif import read_bif
from ppl_cf.model.networks.hugin import read_hugin
from ppl_cf.model.networks.network import Network, SourceTable, Unreadable, assemble, declared
from ppl_cf.model.networks.xml_formats import read_xdsl, read_xmlbif

READERS: dict[str, Callable[[Path], Network]] = {
    ".bif": read_bif,
    ".xmlbif": read_xmlbif,
    ".bifxml": read_xmlbif,
    ".xml": read_xmlbif,
    ".xdsl": read_xdsl,
    ".net": read_hugin,
    ".oobn": read_hugin,
}


def read_network(source: Any) -> Network:
    """From a path, or from a pgmpy model."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "get_cpds"):
            raise ModelError(f"from_network takes a path or a pgmpy Bayesian network; got {type(source).__name__}.")
        try:
            return _from_pgmpy(source)
        except (ValueError, AttributeError) as error:
            raise ModelError(f"The network is not a complete discrete one: {error}.") from error

    path = Path(source)
    if path.suffix.lower() not in READERS:
        raise DataError(f"Cannot tell the format of {str(path)!r}. Network files end in {listing(READERS)}.")
    if not path.is_file():
        raise DataError(f"There is no network file {str(path)!r}. Check the path.")
    try:
        return READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise DataError(f"The network file {str(path)!r} is not in UTF-8. Save it in that encoding.") from None
    except (Unreadable, OSError) as error:
        raise DataError(f"Cannot read the network in {str(path)!r}: {error}.") from None


def _from_pgmpy(model: Any) -> Network:
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    if missing := [node for node in model.nodes if node not in cpds]:
        raise Unreadable(f"{listing(missing)} has no table")
    states = declared([(str(node), [str(state) for state in cpds[node].state_names[node]]) for node in model.nodes])
    tables = []
    for node in model.nodes:
        cpd, parents = cpds[node], cpds[node].variables[1:]
        if set(parents) != set(model.predecessors(node)):
            raise Unreadable(f"the table of {node!r} does not match its parents in the graph")
        values = np.moveaxis(np.asarray(cpd.values, dtype=float), 0, -1)
        for axis, parent in enumerate(parents):  # each table may list a parent's states in its own order
            order = [cpd.state_names[parent].index(state) for state in cpds[parent].state_names[parent]]
            values = values.take(order, axis)
        tables.append(SourceTable(str(node), tuple(map(str, parents)), values))
    return assemble(states, tables)
