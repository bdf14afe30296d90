"""A causal graph over the observed variables, with the sets of them that share a hidden cause."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import networkx as nx

from ppl_cf.errors import ModelError, TooLargeError, listing
from ppl_cf.graphs.dagitty import Drawing, node_name, read_dagitty

MAX_NODES = 500

Names = tuple[str, ...]


@dataclass(frozen=True)
class Diagram:
    """Parents by variable, in topological order, and the children of each hidden cause."""

    parents: Mapping[str, Names]
    hidden: tuple[frozenset[str], ...] = ()

    def ordered(self, names: Collection[str]) -> Names:
        return tuple(name for name in self.parents if name in names)

    def drawing(self) -> nx.DiGraph:
        """The graph, marked up for `plot_graph`."""
        graph = nx.DiGraph(self.parents).reverse()
        for children in self.hidden:
            graph.add_node(children, role="noise", label="hidden")
            graph.add_edges_from((children, child) for child in self.ordered(children))
        return graph

    def ancestors(self, names: Iterable[str], within: Collection[str] | None = None) -> set[str]:
        """The names and all their ancestors, along paths that stay `within` a set."""
        found = set(names)
        for name in reversed(list(self.parents)):
            if name in found:
                found.update(parent for parent in self.parents[name] if within is None or parent in within)
        return found

    def descendants(self, names: Iterable[str]) -> set[str]:
        """The names and all their descendants."""
        found = set(names)
        for name, parents in self.parents.items():
            if not found.isdisjoint(parents):
                found.add(name)
        return found

    def district(self, name: str, within: Collection[str] | None = None) -> Names:
        """The variables that hidden causes link to one, along paths that stay `within` a set."""
        found, frontier = {name}, [name]
        while frontier:
            linked = self._siblings[frontier.pop()] - found
            linked = linked if within is None else {other for other in linked if other in within}
            found |= linked
            frontier.extend(linked)
        return self.ordered(found) if len(found) > 1 else (name,)

    def districts(self, within: Collection[str] | None = None) -> list[Names]:
        """The confounded components."""
        names = self.parents if within is None else self.ordered(within)
        return list(dict.fromkeys(self.district(name, within) for name in names))

    def family(self, names: Collection[str]) -> Names:
        """The names and their parents."""
        return self.ordered({*names, *(parent for name in names for parent in self.parents[name])})

    def blanket(self, name: str, ancestral: Collection[str]) -> Names:
        """What screens a variable off from the rest of an ancestral set that holds none of its children."""
        return tuple(other for other in self.family(self.district(name, ancestral)) if other != name)

    def earlier(self, name: str) -> Names:
        """The topological order up to and including a variable."""
        order = tuple(self.parents)
        return order[: order.index(name) + 1]

    def separates(self, names: Collection[str], others: Collection[str], given: Collection[str]) -> bool:
        """Whether the graph makes two sets independent given a third."""
        return not others or nx.is_d_separator(self._with_hidden_nodes, set(names), set(others), set(given))

    def identifying_steps(self, names: Names, district: Names) -> list[Names]:
        """Tian and Pearl's way from a district to some of it: by turns an ancestral part, and a district of that.

        It ends at `names` if their response is identified, and otherwise at a hedge.
        """
        steps = [district]
        while True:
            steps.append(self.ordered(self.ancestors(names, within=steps[-1])))
            if steps[-1] == names:
                return steps
            steps.append(self.district(names[0], within=steps[-1]))
            if steps[-1] == steps[-3]:
                return steps

    def has_one_cause(self, district: Names) -> bool:
        """Whether one hidden cause reaches the whole district, so that any joint response is possible."""
        return len(district) == 1 or frozenset(district) in self.hidden

    def without(self, names: Collection[str]) -> Diagram:
        """The latent projection: the graph over the other variables when these are not observed."""
        reach: dict[str, set[str]] = {name: set() if name in names else {name} for name in self.parents}
        for name in reversed(list(self.parents)):
            for parent in self.parents[name]:
                if parent in names:
                    reach[parent] |= reach[name]
        sources: dict[str, set[str]] = {}
        for name, parents in self.parents.items():
            sources[name] = set().union(*(sources[parent] if parent in names else {parent} for parent in parents))
        hidden = [set().union(*(reach[name] for name in cause)) for cause in self.hidden]
        return diagram_of(
            {name: self.ordered(sources[name]) for name in self.parents if name not in names},
            [*hidden, *(reach[name] for name in self.ordered(names))],
        )

    def randomised(self, names: Collection[str]) -> Diagram:
        """The graph of a trial that sets these variables."""
        parents = {name: () if name in names else parents for name, parents in self.parents.items()}
        return diagram_of(parents, [cause.difference(names) for cause in self.hidden])

    @cached_property
    def _with_hidden_nodes(self) -> nx.DiGraph:
        return self.drawing()

    @cached_property
    def _siblings(self) -> dict[str, set[str]]:
        siblings: dict[str, set[str]] = {name: set() for name in self.parents}
        for cause in self.hidden:
            for name in cause:
                siblings[name] |= cause
        return siblings


def diagram_of(parents: Mapping[str, Names], hidden: Iterable[Collection[str]]) -> Diagram:
    """A diagram without the hidden causes that add nothing: private ones, and those inside another."""
    causes = list(dict.fromkeys(frozenset(cause) for cause in hidden if len(cause) > 1))
    wide = [cause for cause in causes if len(cause) > 2]
    return Diagram(parents, tuple(cause for cause in causes if not any(cause < other for other in wide)))


def read_graph(graph: str | nx.DiGraph) -> Diagram:
    """The diagram over the observed variables of a whole population."""
    drawing = read_drawing(graph)
    if drawing.selected:
        raise ModelError(
            f"The graph marks {listing(sorted(drawing.selected))} as [selected], so its table may suffer from "
            "selection bias. Use cf.Study, which bounds the answer."
        )
    return diagram_of_drawing(drawing).without(drawing.latent)


def read_drawing(graph: str | nx.DiGraph) -> Drawing:
    """DAGitty text, or a networkx graph whose nodes may have `latent=True` or `selected=True`."""
    drawing = read_dagitty(graph) if isinstance(graph, str) else _drawing_of(graph)
    if len(drawing.nodes) > MAX_NODES:
        raise TooLargeError(
            f"The graph has {len(drawing.nodes):,} nodes; the limit is {MAX_NODES}. Draw only what the query needs."
        )
    if not drawing.nodes.keys() - drawing.latent:
        raise ModelError("The graph has no observed variable. Write it like 'X -> Y'.")
    return drawing


def diagram_of_drawing(drawing: Drawing) -> Diagram:
    """The diagram over all the nodes that were drawn, latent ones included."""
    dag = nx.DiGraph(drawing.directed)
    dag.add_nodes_from(drawing.nodes)
    if not nx.is_directed_acyclic_graph(dag):
        cycle = [tail for tail, _ in nx.find_cycle(dag)]
        raise ModelError(
            f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. Remove an edge, or write <-> for a "
            "hidden common cause."
        )
    # Sorted, so that the way a graph is written has no bearing on a result.
    parents = {name: tuple(dag.predecessors(name)) for name in nx.lexicographical_topological_sort(dag)}
    return diagram_of(parents, sorted(set(map(frozenset, drawing.bidirected)), key=sorted))


def _drawing_of(graph: nx.DiGraph) -> Drawing:
    if not isinstance(graph, nx.DiGraph):
        raise ModelError(
            "graph must be DAGitty text such as 'X -> Y', or a networkx DiGraph; got "
            f"{type(graph).__name__}. For a file, pass its text."
        )
    nodes = dict.fromkeys(map(node_name, graph))
    if len(nodes) < len(graph):
        raise ModelError("Two nodes of the graph have the same name as text. Rename one.")
    latent = {node_name(node) for node, marked in graph.nodes(data="latent") if marked}
    selected = {node_name(node) for node, marked in graph.nodes(data="selected") if marked}
    return Drawing(nodes, latent, selected, [(node_name(tail), node_name(head)) for tail, head in graph.edges()])
