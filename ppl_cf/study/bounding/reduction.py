"""Cut a graph down to what a query needs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ppl_cf.graphs.diagram import Diagram, diagram_of
from ppl_cf.language.terms import Term, all_variables
from ppl_cf.study.samples import Sample
from ppl_cf.study.views import obscured

_FEW_PATHS = 2**14


@dataclass(frozen=True)
class Reduction:
    """A smaller graph that allows every model of the whole one."""

    diagram: Diagram
    loose: frozenset[str]  # the variables whose responses it constrains less than the whole graph does


def reductions(
    whole: Diagram, terms: Sequence[Term], samples: Sequence[Sample], sizes: Mapping[str, int]
) -> list[Reduction]:
    """Graphs to try, from the one that loses least to the smallest."""
    variables = [variable for term in terms for variable in all_variables(term)]
    acted = {name for variable in variables for name, _ in variable.world}
    unseen = set(obscured(whole, samples))
    named = acted | {variable.name for variable in variables} | {name for sample in samples for name in sample.selected}
    randomised = {name for sample in samples for name in sample.randomised}
    unrecorded = {name for name in whole.parents for sample in samples if name not in sample.codes}
    whole = _with_proxies_as_causes(whole, acted | randomised | unrecorded | unseen)

    core = whole.ancestors(named)
    # Any variable that shares the hidden cause of a needed one is evidence about it.
    linked = [district for district in whole.districts() if whole.has_one_cause(district) and core & {*district}]
    wide = whole.ancestors(name for district in [core, *linked] for name in district)
    affected = whole.descendants(name for name, parents in whole.parents.items() if acted.intersection(parents))
    graphs = [_only(whole, wide), _only(whole, core)]
    tied = unseen if unseen & wide else set()
    if tied:  # any column can be evidence about what was not seen, and most of all a node that explains its gaps
        explaining = {node for sample in samples for name, node in sample.indicators.items() if name in core}
        graphs = [whole, _only(whole, whole.ancestors(wide | explaining)), *graphs]
        named |= explaining
    if math.prod(sizes[name] for name in core) > _FEW_PATHS:
        graphs = [_without_relays(graph, named | randomised | tied, affected | tied) for graph in graphs]
    graphs.append(_without_relays(graphs[-1], named | randomised, ()))

    found: list[Reduction] = []
    for graph in graphs:
        loose = {name for name in affected & graph.parents.keys() if graph.parents[name] != whole.parents[name]}
        for district in graph.districts():
            if not graph.has_one_cause(district) or district != whole.district(district[0]):
                loose.update(district)
        if graph != whole:
            loose |= tied
        if all(graph != earlier.diagram for earlier in found):
            found.append(Reduction(graph, frozenset(loose)))
    return found


def _only(diagram: Diagram, ancestral: Collection[str]) -> Diagram:
    return diagram.without(diagram.parents.keys() - ancestral)


def _with_proxies_as_causes(diagram: Diagram, fixed: Collection[str]) -> Diagram:
    """Redraw Z <-> X as Z -> X where nothing else touches Z. The two allow the same models until Z is set."""
    for name in list(diagram.parents):
        causes = [cause for cause in diagram.hidden if name in cause]
        if diagram.parents[name] or name in fixed or len(causes) != 1:
            continue
        if not diagram.has_one_cause(diagram.district(name)):
            parents = {name: ()} | {
                other: (name,) * (other in causes[0] or name in old) + tuple(p for p in old if p != name)
                for other, old in diagram.parents.items()
                if other != name
            }
            diagram = diagram_of(parents, [cause - {name} for cause in diagram.hidden])
    return diagram


def _without_relays(diagram: Diagram, needed: Collection[str], spared: Collection[str]) -> Diagram:
    """Fold each unconfounded variable into its only child, unless that child is `spared` or confounded."""
    confounded = {name for cause in diagram.hidden for name in cause}
    children: dict[str, set[str]] = {name: set() for name in diagram.parents}
    relays = set()
    for name in reversed(list(diagram.parents)):
        heirs = children[name]
        plain = confounded.isdisjoint({name, *heirs})
        if plain and len(heirs) == 1 and name not in needed and heirs.isdisjoint(spared):
            relays.add(name)
        for parent in diagram.parents[name]:
            children[parent] |= heirs if name in relays else {name}
    return diagram.without(relays)
