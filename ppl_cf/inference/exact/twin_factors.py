"""Turn the nodes of a twin network into factors. This is where the worlds are tied together by their noise."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ppl_cf.errors import TooLargeError
from ppl_cf.inference.exact.elimination import Factor
from ppl_cf.inference.exact.twin_network import Node
from ppl_cf.inference.hidden_noise import Noise, is_ambiguous, joint_probability, kind_of

# A variable that every ambiguous factor reads. At 1, the cells where the kind of noise would matter count as 0.
UNAMBIGUOUS_ONLY = -1
MAX_JOINT_CELLS = 2**24
_MAX_FOLDED_CELLS = 2**14


class Factors(NamedTuple):
    factors: list[Factor]
    nodes: list[Node]
    assumed: list[str]  # sites whose stated kind of noise matters
    ambiguous: list[str]  # sites where it may matter, and none was stated


def factorise(roots: Iterable[Node], protected: Collection[int], noise: Noise) -> Factors:
    """The factors of some nodes and their ancestors. No variable in `protected` is summed out."""
    readers: dict[Node, set[str | None]] = {node: set() for node in roots}
    stack = list(readers)
    while stack:
        node = stack.pop()
        for parent in node.parents:
            if parent not in readers:
                stack.append(parent)
            readers.setdefault(parent, set()).add(node.site if node.outcome is not None else None)

    result = Factors([], sorted(readers, key=lambda node: node.id), [], [])
    copies: dict[str | int, list[Node]] = {}
    for node in result.nodes:
        if node.log_weight is not None:
            result.factors.append(Factor(_ids(node.parents), node.log_weight, is_log=True))
        elif not node.is_constant and (node.outcome is not None or node.probs is not None):
            copies.setdefault(node.id if node.site is None else node.site, []).append(node)

    folded: set[Node] = set()
    for site, nodes in reversed(copies.items()):
        if nodes[0].outcome is not None:
            own = [
                p
                for p in _union(node.parents for node in nodes)
                if p.probs is not None and p.setting is None and readers[p] == {site} and p.id not in protected
            ]
            axes = _union([*(node.parents for node in nodes), nodes])
            if own and _cells(axes) <= _MAX_FOLDED_CELLS:
                result.factors.append(_with_own_noise(nodes, own, axes))
                folded.update(own)
            else:
                result.factors.extend(Factor(_ids((*node.parents, node)), _table(node)) for node in nodes)
        elif len(nodes) > 1:
            result.factors.append(_with_hidden_noise(str(site), nodes, noise, result))
        elif nodes[0] not in folded:
            result.factors.append(Factor(_ids((*nodes[0].parents, nodes[0])), _table(nodes[0])))
    return result


def _table(node: Node) -> np.ndarray:
    """The probability of each of a node's values, given its parents."""
    if node.outcome is None:
        assert node.probs is not None
        return node.probs if node.places is None else node.probs[..., node.places]
    if node.outcome.size * len(node.values) > MAX_JOINT_CELLS:
        raise _too_large(node.site, node.outcome.size * len(node.values))
    return (node.outcome[..., None] == np.arange(len(node.values))).astype(float)


def _with_own_noise(nodes: list[Node], own: list[Node], axes: list[Node]) -> Factor:
    """A site's copies as one factor, with the noise that only they read summed out."""
    label = {node: at for at, node in enumerate(axes)}
    operands = [
        part for node in (*nodes, *own) for part in (_table(node), [label[axis] for axis in (*node.parents, node)])
    ]
    kept = [node for node in axes if node not in own]
    return Factor(_ids(kept), np.einsum(*operands, [label[node] for node in kept]))  # type: ignore[call-overload]


def _with_hidden_noise(site: str, nodes: list[Node], noise: Noise, result: Factors) -> Factor:
    axes = _union([*(node.parents for node in nodes), nodes])
    if _cells(axes) > MAX_JOINT_CELLS:
        raise _too_large(site, _cells(axes))
    probs = [_lined_up(node.probs, node.parents, axes) for node in nodes]
    settings = [_lined_up(node.setting, node.parents, axes)[..., None] for node in nodes]
    picks = [
        _lined_up(np.arange(len(node.values)) if node.places is None else node.places, [node], axes) for node in nodes
    ]
    kind = kind_of(noise, site)
    table = np.broadcast_to(joint_probability(kind, probs, picks, settings), [len(node.values) for node in axes])

    matters = is_ambiguous([setting[..., 0] >= 0 for setting in settings], settings)
    if matters.any():
        (result.ambiguous if kind is None else result.assumed).append(site)
        if kind is None:
            return Factor((UNAMBIGUOUS_ONLY, *_ids(axes)), np.stack([table, table * ~matters]))
    return Factor(_ids(axes), table)


def _lined_up(array: np.ndarray | None, own: Sequence[Node], axes: list[Node]) -> np.ndarray:
    """An array whose leading axes are `own`, made to broadcast over `axes`."""
    assert array is not None
    order = sorted(range(len(own)), key=lambda at: axes.index(own[at]))
    shape = [len(node.values) if node in own else 1 for node in axes]
    return array.transpose([*order, *range(len(own), array.ndim)]).reshape([*shape, *array.shape[len(own) :]])


def _union(groups: Iterable[Iterable[Node]]) -> list[Node]:
    return list(dict.fromkeys(node for group in groups for node in group))


def _ids(nodes: Iterable[Node]) -> tuple[int, ...]:
    return tuple(node.id for node in nodes)


def _cells(axes: Iterable[Node]) -> int:
    return math.prod(len(node.values) for node in axes)


def _too_large(site: str | None, cells: int) -> TooLargeError:
    return TooLargeError(
        f"The twin network needs a table of {cells:.3g} cells for {'the query' if site is None else repr(site)} "
        f"(the limit is {MAX_JOINT_CELLS:.3g}). Use method='auto' to sample."
    )
