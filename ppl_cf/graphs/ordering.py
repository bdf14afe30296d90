"""Choose the order in which to sum variables out. The cost of exact inference depends on little else."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

Graph = dict[int, set[int]]
_CELLS_PER_SCORE = 4000  # ordering one variable takes as long as multiplying this many cells, for a few queries
_HUB = 64  # a variable with more neighbours than this cannot go next, so its exact score is not worth finding


class Ordering(NamedTuple):
    variables: list[int]
    largest: float  # cells in the largest table
    cost: float  # cells in all tables; infinite if the order was abandoned at the limit
    neighbours: list[set[int]]  # of each variable when its turn came; if abandoned, one more for the table too large


def best_ordering(
    scopes: Iterable[Collection[int]],
    sizes: Mapping[int, int],
    keep: Collection[int],
    position: Mapping[int, int],
    limit: int,
    rows: int,
) -> Ordering:
    """Try heuristics, quickest first, for as long as a better order could save more than finding it takes."""
    graph = _graph_of(scopes)

    def table_size(graph: Graph, variable: int) -> tuple:
        return (math.prod(map(sizes.__getitem__, graph[variable])), position[variable])

    def new_edges(graph: Graph, variable: int) -> tuple:
        neighbours = graph[variable]
        if len(neighbours) > _HUB:
            return (math.inf, len(neighbours))
        added = sum(
            sizes[one] * sum(map(sizes.__getitem__, neighbours - graph[one])) - sizes[one] ** 2 for one in neighbours
        )
        return (added, *table_size(graph, variable))

    def model_order(graph: Graph, variable: int) -> tuple:
        return (position[variable],)

    best = None
    for score in (table_size, model_order, new_edges):
        ordering = _greedy({v: set(others) for v, others in graph.items()}, sizes, keep, score, limit)
        best = ordering if best is None or (ordering.cost, ordering.largest) < (best.cost, best.largest) else best
        if best.cost * rows < _CELLS_PER_SCORE * len(graph):
            break
    assert best is not None
    return best


def quick_ordering(scopes: Iterable[Collection[int]], sizes: Mapping[int, int], limit: int) -> Ordering:
    """Sum out every variable, always next the one whose table is smallest."""

    def table_size(graph: Graph, variable: int) -> tuple:
        neighbours = graph[variable]
        if len(neighbours) > _HUB:
            return (math.inf,)
        return (sizes[variable] * math.prod(map(sizes.__getitem__, neighbours)),)

    return _greedy(_graph_of(scopes), sizes, (), table_size, limit)


def _graph_of(scopes: Iterable[Collection[int]]) -> Graph:
    graph: Graph = {}
    for scope in scopes:
        for variable in scope:
            graph.setdefault(variable, set()).update(scope)
    for variable, neighbours in graph.items():
        neighbours.discard(variable)
    return graph


def _greedy(
    graph: Graph, sizes: Mapping[int, int], keep: Collection[int], score: Callable[[Graph, int], tuple], limit: int
) -> Ordering:
    scores = {variable: score(graph, variable) for variable in graph if variable not in keep}
    heap = [(value, variable) for variable, value in scores.items()]
    heapq.heapify(heap)
    order: list[int] = []
    met: list[set[int]] = []
    largest, cost = 1.0, 0.0
    while heap:
        value, variable = heapq.heappop(heap)
        if scores.get(variable) != value:
            continue
        neighbours = graph.pop(variable)
        met.append(neighbours)
        cells = sizes[variable] * math.prod(float(sizes[other]) for other in neighbours)
        largest, cost = max(largest, cells), cost + cells
        if cells > limit:
            return Ordering(order, largest, math.inf, met)
        order.append(variable)
        del scores[variable]
        for other in neighbours:
            graph[other] |= neighbours
            graph[other] -= {other, variable}
        for other in neighbours:
            # Scoring a hub again after each of its spokes would take quadratic time.
            if other in scores and (len(graph[other]) <= _HUB or len(graph[other]) % _HUB == 0):
                scores[other] = score(graph, other)
                heapq.heappush(heap, (scores[other], other))
    return Ordering(order, largest, cost, met)
