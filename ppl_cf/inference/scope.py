"""Which sites a question needs in which worlds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ppl_cf.language.terms import Policy, Variable, World, needs_mechanism
from ppl_cf.model.structure import Structure, reach

FACTUAL: World = ()


@dataclass(frozen=True)
class Scope:
    """`needed` sites by world, and the `varying` ones among them: those that may differ from the factual world."""

    needed: dict[World, set[str]]
    varying: dict[World, set[str]]
    set_in_part: dict[World, set[str]]  # intervened sites that still need their mechanism
    policies: dict[World, dict[str, Policy]]  # those that bear on what is needed

    def worlds_of(self, name: str) -> list[World]:
        """The worlds in which a site's mechanism has to be run."""
        return [world for world, names in self.varying.items() if name in names]


def find_scope(
    structure: Structure,
    variables: Iterable[Variable],
    evidence: Collection[str],
    fixed: Collection[str],
    cautious: bool,
) -> Scope:
    """Follow parents back from the variables and the evidence. `cautious` allows for paths not yet seen."""
    sites, children = structure.sites, structure.children()
    parents = {name: site.parents for name, site in sites.items()}
    asked: dict[World, set[str]] = {FACTUAL: set(evidence)}
    for variable in variables:
        asked.setdefault(variable.world, set()).add(variable.name)

    needed, varying = {FACTUAL: asked.pop(FACTUAL)}, {FACTUAL: set[str]()}
    set_in_part = {world: {name for name, term in world if needs_mechanism(name, term)} for world in asked}
    policies: dict[World, dict[str, Policy]] = {FACTUAL: {}}
    for world, names in asked.items():
        forced = dict(world).keys() - set_in_part[world]
        seeds = {child for name, _ in world for child in children[name]}
        if cautious:
            names = set(sites)
            seeds |= {name for name, site in sites.items() if site.controls and _can_be_rerun(structure, name)}
        rules = {name: term for name, term in world if isinstance(term, Policy)}
        reads = parents | dict.fromkeys(forced, frozenset[str]())
        reads |= {name: reads[name].union(rule.reads) for name, rule in rules.items()}
        ancestors = reach(names, reads.__getitem__)
        needed[world] = ancestors - forced
        policies[world] = {name: rule for name, rule in rules.items() if name in ancestors}
        reached = needed[world] & reach(seeds, children.__getitem__, avoid=forced)
        varying[world] = {name for name in reached if sites[name].kind != "factor" and _can_be_rerun(structure, name)}
        # The rest is replayed from the factual world, which also shows the noise of what was observed.
        needed[FACTUAL] |= {name for name in needed[world] if name not in varying[world] or name in fixed}
    needed[FACTUAL] = varying[FACTUAL] = set(sites) if cautious else reach(needed[FACTUAL], parents.__getitem__)
    return Scope(needed, varying, set_in_part, policies)


def _can_be_rerun(structure: Structure, name: str) -> bool:
    """False for a site that can only be replayed, and that nothing was seen to affect."""
    site = structure.sites[name]
    return (
        site.kind != "random"
        or bool(site.categories)
        or (site.has_quantiles and not site.event_dim)
        or bool(structure.causes(name))
    )
