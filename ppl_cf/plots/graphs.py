"""Causal graphs and twin networks, drawn with matplotlib alone."""

from collections.abc import Hashable
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from ppl_cf.errors import TooLargeError
from ppl_cf.plots.style import BLUE, GREY, ORANGE, VERMILION, axes, plain

MAX_NODES = 300
_ROLES: dict[str, dict[str, Any]] = {
    "variable": {"facecolor": "white", "edgecolor": "black"},
    "noise": {"facecolor": "#EEEEEE", "edgecolor": GREY, "linestyle": "--"},
    "evidence": {"facecolor": "#BFE0F5", "edgecolor": BLUE, "linewidth": 2},
    "counterfactual": {"facecolor": "#FCEFD0", "edgecolor": ORANGE},
    "action": {"facecolor": ORANGE, "edgecolor": "black", "linewidth": 2},
}
_CUT: dict[str, Any] = {"color": VERMILION, "linestyle": ":"}


def plot_graph(graph: nx.DiGraph, ax: Axes | None = None) -> Axes:
    """Draw causes above their effects. Nodes may have a `role` and a `label`, and edges may be `cut`."""
    if len(graph) > MAX_NODES:
        raise TooLargeError(
            f"The graph has {len(graph):,} nodes; a figure can show {MAX_NODES}. Draw a part of .graph with networkx."
        )
    places = _layout(graph)
    labels = {node: plain(data.get("label", node), width=14) for node, data in graph.nodes(data=True)}
    (left, bottom), (right, top) = (np.min(list(places.values()), axis=0), np.max(list(places.values()), axis=0))
    pitch = 0.5 + 0.075 * max(len(line) for label in labels.values() for line in label.split("\n"))
    ax = axes(ax, (max(pitch * (right - left + 1.2), 5), 0.85 * (top - bottom) + 1.4))
    ax.set(xlim=(left - 0.6, right + 0.6), ylim=(bottom - 0.4, top + 0.4))
    ax.set_axis_off()

    roles = {node: data.get("role", "variable") for node, data in graph.nodes(data=True)}
    boxes = {
        node: ax.text(
            *places[node],
            labels[node],
            ha="center",
            va="center",
            bbox={"boxstyle": "round,pad=0.4", **_ROLES[roles[node]]},
        ).get_bbox_patch()
        for node in graph
    }
    for cause, effect, cut in graph.edges(data="cut"):
        style = _CUT if cut else {"color": GREY if roles[cause] == "noise" else "black"}
        bend = _bend(
            places[cause], places[effect], [place for node, place in places.items() if node not in (cause, effect)]
        )
        arrow = FancyArrowPatch(
            places[cause],
            places[effect],
            patchA=boxes[cause],
            patchB=boxes[effect],
            arrowstyle="-|>",
            mutation_scale=12,
            connectionstyle=f"arc3,rad={bend}",
            zorder=4,
            **style,
        )
        ax.add_patch(arrow)

    twin = "action" in roles.values()
    handles: list[Any] = [
        Patch(label=role, **style) for role, style in _ROLES.items() if role in roles.values() and role != "variable"
    ]
    if any(cut for *_, cut in graph.edges(data="cut")):
        handles.append(Line2D([], [], label="cut edge", **_CUT))
    if handles:
        ax.legend(
            handles=handles,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=5 if right - left > 4 else 3,
            frameon=False,
            fontsize="small",
        )
    ax.set_title("Twin network" if twin else "Causal graph")
    return ax


def _layout(graph: nx.DiGraph) -> dict[Hashable, tuple[float, float]]:
    """Layers by depth, with each node drawn towards its neighbours and its world's side."""
    # Branches that take their sites in different orders can make a cycle.
    acyclic = nx.condensation(graph)
    depth = {
        node: at
        for at, layer in enumerate(nx.topological_generations(acyclic))
        for part in layer
        for node in acyclic.nodes[part]["members"]
    }
    for node in graph:
        if not graph.in_degree(node) and graph.out_degree(node):
            depth[node] = min(depth[child] for child in graph.successors(node)) - 1
    twins = {node: original for node, original in graph.nodes(data="twin_of") if original is not None}
    side = dict.fromkeys(twins, 1.0) | dict.fromkeys(twins.values(), -1.0)
    layers = [[node for node in graph if depth[node] == at] for at in sorted(set(depth.values()))]
    x = {node: at - len(layer) / 2 for layer in layers for at, node in enumerate(layer)}
    half_width = max(map(len, layers)) / 2
    for sweep in range(12):
        for layer in layers[:: 1 if sweep % 2 else -1]:
            wanted = {
                node: np.mean([x[other] for other in nx.all_neighbors(graph, node)] or [x[node]])
                + 0.8 * side.get(node, 0.0)
                for node in layer
            }
            wanted = {node: np.clip(place, -half_width, half_width) for node, place in wanted.items()}
            layer.sort(key=wanted.__getitem__)
            spaced = np.maximum.accumulate([wanted[node] - at for at, node in enumerate(layer)]) + np.arange(len(layer))
            x.update(zip(layer, spaced - spaced.mean() + np.mean(list(wanted.values())), strict=True))
    return {node: (float(x[node]), -float(depth[node])) for node in graph}


def _bend(start: tuple[float, float], end: tuple[float, float], obstacles: list[tuple[float, float]]) -> float:
    """The least curvature that keeps an edge clear of other nodes."""
    first, last, along = np.array(start), np.array(end), np.linspace(0, 1, 25)[:, None]

    def clearance(bend: float) -> float:
        control = (first + last) / 2 + bend * np.array([last[1] - first[1], first[0] - last[0]])
        curve = (1 - along) ** 2 * first + 2 * along * (1 - along) * control + along**2 * last
        return (
            min(float(np.abs((curve[:, None] - np.array(obstacles)) / (0.42, 0.3)).max(axis=-1).min()), 1.0)
            if obstacles
            else 1.0
        )

    return max((0.0, 0.15, -0.15, 0.3, -0.3, 0.45, -0.45), key=clearance)
