"""Balke and Pearl's twin network, for any number of worlds.

A site gets a new node in a world only where its parents' nodes are new, so all that an action cannot reach is shared.
The arithmetic and logic of a query become nodes too, which leaves one kind of question: a node, given other nodes.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from ppl_cf.errors import Error, TooLargeError
from ppl_cf.language.equality import same
from ppl_cf.language.shapes import fit_shape
from ppl_cf.language.terms import (
    Constant,
    Operation,
    Policy,
    Term,
    Variable,
    World,
    apply,
    mixes_elements,
    needs_mechanism,
    side_by_side,
)
from ppl_cf.model.structure import Structure, reach
from ppl_cf.model.tabulation.tables import DRAW, Table, Tables

MAX_OPERATION_CELLS = 2**20


class NoTables(Error):
    """The question needs a site that has no table."""


class NewValues(Exception):
    """Interventions give values for which the tables have no entries."""

    def __init__(self, values: dict[str, set[float]]) -> None:
        self.values = values


@dataclass(eq=False, slots=True)
class Node:
    """A site in one or more worlds, or a part of the query. Its arrays have one axis per parent."""

    id: int
    values: np.ndarray
    site: str | None = None
    parents: tuple["Node", ...] = ()
    outcome: np.ndarray | None = None  # a position in `values`
    probs: np.ndarray | None = None  # with a last axis along all the values of the site's table
    setting: np.ndarray | None = None  # numbers the situations that a site with hidden noise tells apart
    log_weight: np.ndarray | None = None
    places: np.ndarray | None = None  # where `values` stand in the site's table; None if they are all of them

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1


class TwinNetwork:
    """Builds nodes on demand. `known` holds factual values to treat as constants, which can cut dependencies."""

    def __init__(self, structure: Structure, tables: Tables, known: Mapping[str, float]) -> None:
        self.structure, self.tables, self.known = structure, tables, known
        self.nodes: list[Node] = []
        self.position = {name: at for at, name in enumerate(tables.by_site)}
        self.draw = self._add(np.arange(float(structure.draw_count)))
        self._by_world: dict[World, dict[str, Node]] = {}
        self._by_parents: dict[tuple, Node] = {}
        self._by_term: dict[Term, Node] = {}
        self._constants: dict[float, Node] = {}
        self._settings: dict[str, np.ndarray] = {}

    def _add(
        self, values: np.ndarray, site: str | None = None, parents: tuple[Node, ...] = (), **arrays: np.ndarray | None
    ) -> Node:
        self.nodes.append(Node(len(self.nodes), values, site, parents, **arrays))
        return self.nodes[-1]

    def constant(self, value: float) -> Node:
        if value not in self._constants:
            self._constants[value] = self._add(np.array([value]))
        return self._constants[value]

    def node(self, term: Term) -> Node:
        """The node that holds a term's value."""
        if isinstance(term, Variable):
            node = self.sites_in(term.world, [term.name])[0]
            if node.log_weight is not None:
                raise NoTables(f"{term.name!r} has no finite list of values")
            return node
        if isinstance(term, Constant):
            if not isinstance(term.value, float):
                raise NoTables("a value is a vector")
            return self.constant(term.value)
        if not isinstance(term, Operation) or mixes_elements(term) or term.operator is side_by_side:
            raise NoTables("a value is a vector, or differs by row")
        if term not in self._by_term:
            operands = [self.node(operand) for operand in term.operands]
            if len(operands) == 1:
                self._by_term[term] = self.operation(term, *operands)
            else:  # pairwise, so that a long sum or conjunction is a chain and not one enormous table
                self._by_term[term] = reduce(lambda left, right: self.operation(term, left, right), operands)
        return self._by_term[term]

    def operation(self, term: Operation, *operands: Node) -> Node:
        parents = _distinct(operands)
        if (cells := math.prod(len(parent.values) for parent in parents)) > MAX_OPERATION_CELLS:
            raise TooLargeError(f"The query's arithmetic has {cells:.3g} cases. Use method='auto' to sample.")
        result = apply(term, *(_along(operand.values, operand, parents) for operand in operands))
        values, outcome = np.unique(result, return_inverse=True)
        parents, (outcome,) = _without_idle_axes(parents, outcome.reshape(result.shape))
        return self._add(values, None, parents, outcome=outcome)

    def sites_in(self, world: World, names: Iterable[str]) -> list[Node]:
        """The nodes of some sites in a world, built together with their ancestors."""
        if world not in self._by_world:
            self._by_world[world] = {DRAW: self.draw} | self._action(world)
        nodes, names = self._by_world[world], list(names)
        policies = {name: term for name, term in world if isinstance(term, Policy)}
        missing = reach(
            names, lambda name: policies[name].reads if name in policies else self.table(name).parents, avoid=nodes
        )
        for name in sorted(missing, key=self.position.__getitem__):
            if name in policies:
                nodes[name] = self._decision(name, policies[name], [nodes[read] for read in policies[name].reads])
                continue
            table = self.table(name)
            inputs = [self._as_parent(nodes[parent]) for parent in table.parents]
            key = (name, *[node.id for node in inputs])
            if key not in self._by_parents:
                if world and table.log_weight is not None and self.structure.sites[name].kind != "factor":
                    if self.sites_in((), [name]) and key not in self._by_parents:
                        raise NoTables(f"{name!r} has no finite list of values")
                else:
                    self._by_parents[key] = self._copy(name, table, inputs)
            nodes[name] = self._by_parents[key]
        return [nodes[name] for name in names]

    def table(self, name: str) -> Table:
        if name not in self.tables.by_site:
            raise NoTables(self.tables.missing.get(name, f"{name!r} is fixed by the posterior draws"))
        return self.tables.by_site[name]

    def _as_parent(self, node: Node) -> Node:
        if node.site is not None and node.site in self.known and self._by_world[()].get(node.site) is node:
            matches = node.values[same(node.values, self.known[node.site])]
            return self.constant(float(matches[0])) if len(matches) == 1 else node
        return node

    def _action(self, world: World) -> dict[str, Node]:
        """The nodes of the sites that are set, except by policies: those come in their turn."""
        action = {}
        for name, term in world:
            self.table(name)
            if isinstance(term, Constant):
                fit_shape(np.array([term.value]), name, (), 1)
            if needs_mechanism(name, term) or not isinstance(term, Policy):
                action[name] = self.node(term)
        self._check_values(action)
        return action

    def _decision(self, name: str, policy: Policy, inputs: list[Node]) -> Node:
        if any(node.log_weight is not None or np.isnan(node.values).any() for node in inputs):
            raise NoTables(f"the policy for {name!r} reads a site with no finite list of values")
        sites = [self.structure.sites[read] for read in policy.reads]

        def decide(*values: np.ndarray) -> np.ndarray:
            grid = np.broadcast_arrays(*values)
            columns = (site.cast(torch.tensor(axis.ravel())) for site, axis in zip(sites, grid, strict=True))
            return policy.function(*columns).reshape(grid[0].shape if grid else ())

        node = self.operation(Operation(decide, ()), *inputs)
        self._check_values({name: node})
        return node

    def _check_values(self, action: Mapping[str, Node]) -> None:
        """Raise unless the tables have entries for the values that some sites are set to."""
        unseen = {}
        for name, node in action.items():
            table = self.table(name)
            if table.log_weight is not None or not np.isfinite(node.values).all():
                raise NoTables(f"{name!r} cannot be set to that value in a table")
            if new := set(node.values.tolist()).difference(table.values.tolist()):
                unseen[name] = new
        if unseen:
            raise NewValues(unseen)

    def _copy(self, name: str, table: Table, inputs: list[Node]) -> Node:
        """A site's mechanism, restricted to the values that these parents can take."""
        parents = _distinct(inputs)
        domains = [
            self.draw.values if parent == DRAW else self.tables.by_site[parent].values for parent in table.parents
        ]
        whole = len(parents) == len(inputs) and all(
            node.values is domain for node, domain in zip(inputs, domains, strict=True)
        )
        cells = (
            ()
            if whole
            else tuple(
                _along(domain.searchsorted(node.values), node, parents)
                for node, domain in zip(inputs, domains, strict=True)
            )
        )
        may_idle = not whole or self.structure.opaque

        if table.log_weight is not None:
            return self._add(table.values[:1], name, parents, log_weight=np.asarray(table.log_weight[cells]))
        if table.outcome is not None:
            outcome = np.asarray(table.outcome[cells])
            if may_idle:
                parents, (outcome,) = _without_idle_axes(parents, outcome)
            places = np.flatnonzero(np.bincount(outcome.ravel(), minlength=len(table.values)))
            if len(places) == len(table.values):
                return self._add(table.values, name, parents, outcome=outcome)
            return self._add(table.values[places], name, parents, outcome=np.asarray(places.searchsorted(outcome)))

        assert table.probs is not None
        probs, setting = table.probs[cells], None
        if table.parents:
            setting = np.asarray(self._setting(name, table)[cells])
            parents, (setting, probs) = _without_idle_axes(parents, setting, probs)
            # Worlds whose differences never reach the site share its node, and with it its noise.
            key = (name, setting.tobytes(), *[parent.id for parent in parents])
            if key in self._by_parents:
                return self._by_parents[key]
        places = np.flatnonzero(probs.reshape(-1, len(table.values)).any(axis=0))
        every = len(places) == len(table.values)
        node = self._add(
            table.values if every else table.values[places],
            name,
            parents,
            probs=probs,
            setting=setting,
            places=None if every else places,
        )
        return self._by_parents.setdefault(key, node) if table.parents else node

    def _setting(self, name: str, table: Table) -> np.ndarray:
        """Equal numbers for the cells of a table in which the site must respond alike."""
        if name not in self._settings:
            assert table.probs is not None
            shape, causes = table.probs.shape[:-1], self.structure.causes(name) | {DRAW}
            probs = table.probs.reshape(-1, len(table.values))
            numbers = np.arange(len(probs))
            if not causes.issuperset(table.parents):
                indices = [
                    index.ravel()
                    for index, parent in zip(np.indices(shape), table.parents, strict=True)
                    if parent in causes
                ]
                numbers = np.unique(np.column_stack([probs, *indices]), axis=0, return_inverse=True)[1].ravel()
            self._settings[name] = np.where((probs > 0).sum(axis=1) == 1, -1 - probs.argmax(axis=1), numbers).reshape(
                shape
            )
        return self._settings[name]


def _distinct(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(node for node in nodes if not node.is_constant))


def _along(array: np.ndarray, node: Node, axes: tuple[Node, ...]) -> np.ndarray:
    """An array over a node's values, placed on that node's axis."""
    return array.reshape([-1 if other is node else 1 for other in axes])


def _without_idle_axes(
    parents: tuple[Node, ...], key: np.ndarray, *others: np.ndarray
) -> tuple[tuple[Node, ...], list[np.ndarray]]:
    """Drop the parents on which `key` does not depend."""
    idle = [bool((key == key.take([0], axis)).all()) for axis in range(len(parents))]
    index = (*[0 if drop else slice(None) for drop in idle], ...)
    return tuple(parent for parent, drop in zip(parents, idle, strict=True) if not drop), [
        array[index] for array in (key, *others)
    ]
