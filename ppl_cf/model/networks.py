"""Bayesian networks, from files or from pgmpy, as Pyro models."""

import os
import warnings
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_cf.errors import DataError, ModelError, listing

READERS = {
    ".bif": "BIFReader",
    ".xmlbif": "XMLBIFReader",
    ".xml": "XMLBIFReader",
    ".xdsl": "XDSLReader",
    ".net": "NETReader",
}


@dataclass(frozen=True)
class Network:
    """A Pyro model with one Categorical site for each variable. Tables have an axis per parent, then the states."""

    parents: dict[str, tuple[str, ...]]
    tables: dict[str, np.ndarray]
    states: dict[str, list[str]]

    def __call__(self) -> None:
        values: dict[str, torch.Tensor] = {}
        for name, parents in self.parents.items():
            probs = torch.as_tensor(self.tables[name])[tuple(values[parent] for parent in parents)]
            values[name] = pyro.sample(name, dist.Categorical(probs))


def read_network(source: Any) -> Network:
    """From a path, or from a pgmpy model."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "get_cpds"):
            raise ModelError(f"from_network takes a path or a pgmpy Bayesian network; got {type(source).__name__}.")
        try:
            return _from_pgmpy(source)
        except (ValueError, AttributeError) as error:
            raise ModelError(f"The network is not a complete discrete one: {error}") from error

    path = Path(source)
    if path.suffix.lower() not in READERS:
        raise DataError(f"Cannot tell the format of {str(path)!r}. Network files end in {listing(READERS)}.")
    if not path.is_file():
        raise DataError(f"There is no network file {str(path)!r}. Check the path.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            from pgmpy import readwrite
        except ImportError as error:
            raise ModelError("Reading a network file needs pgmpy. Install it with: pip install pgmpy") from error
        try:
            reader = getattr(readwrite, READERS[path.suffix.lower()])(string=path.read_text(encoding="utf-8-sig"))
            return _from_pgmpy(reader.get_model())
        except Exception as error:  # the readers fail in many ways
            cause = " ".join(str(error).split())[:200]
            raise DataError(
                f"Cannot read the network in {str(path)!r} ({type(error).__name__}: {cause}). Check that the file "
                "is whole, and in UTF-8."
            ) from error


def _from_pgmpy(model: Any) -> Network:
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    if not model.nodes:
        raise ValueError("it has no variables")
    if missing := [node for node in model.nodes if node not in cpds]:
        raise ValueError(f"{listing(missing)} has no table")
    network = Network({}, {}, {})
    for node in TopologicalSorter({node: cpds[node].variables[1:] for node in model.nodes}).static_order():
        cpd, name = cpds[node], str(node)
        if set(cpd.variables[1:]) != set(model.predecessors(node)):
            raise ValueError(f"the table of {name!r} does not match its parents in the graph")
        table = np.moveaxis(np.asarray(cpd.values, dtype=float), 0, -1)
        for axis, parent in enumerate(cpd.variables[1:]):  # each table may list a parent's states in its own order
            table = table.take(
                [cpd.state_names[parent].index(state) for state in cpds[parent].state_names[parent]], axis
            )
        totals = table.sum(axis=-1, keepdims=True)
        if not ((table >= 0).all() and (np.abs(totals - 1) <= 0.011).all()):
            raise ValueError(f"a row in the table of {name!r} is not a set of probabilities that sum to 1")
        network.parents[name] = tuple(map(str, cpd.variables[1:]))
        network.tables[name] = np.ascontiguousarray(table / totals)
        network.states[name] = [str(state) for state in cpd.state_names[node]]
    return network
