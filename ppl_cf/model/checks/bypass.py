"""Find values that go round their site: data given to `obs=`, say, that a later site also reads directly.

An action enters through the value that a site returns, so it would never reach such a reader.
"""

import math
from collections.abc import Collection, Iterable

from ppl_cf.errors import ModelError, listing
from ppl_cf.model.checks.nudging import bypasses_of_inputs
from ppl_cf.model.checks.tensor_flow import bypasses_of_tensors
from ppl_cf.model.structure import Structure, reach


def check_action(
    structure: Structure, acted_on: Collection[str], asked: Iterable[str], forced: Collection[str]
) -> None:
    """Raise if the sites asked about should feel the action, but read a value in place of a site that it changes.

    `forced` holds those of the sites acted on whose mechanisms are replaced in full.
    """
    sites, children = structure.sites, structure.children()
    changed = reach(acted_on, children.__getitem__)
    suspects = {name for name in changed if sites[name].observed and sites[name].kind == "random"}
    # A site that only records a value follows its parents like any reader, but an action on it goes nowhere.
    records = [name for name in acted_on if sites[name].kind == "deterministic" and not children[name]]
    suspects.update(records)
    if not suspects:
        return
    needed = reach(asked, lambda name: sites[name].parents, avoid=forced)
    if "bypasses" not in structure.findings:
        structure.findings["bypasses"] = bypasses_of_tensors(structure) + bypasses_of_inputs(structure)
    for name, reader in structure.findings["bypasses"]:
        if name in suspects and reader in needed:
            statement = "sample(..., obs=data)" if sites[name].observed else "deterministic(..., data)"
            raise ModelError(
                f"The site {reader!r} may read the data that {name!r} is given, and not the value that it returns, so "
                f"the action cannot reach it. Write value = pyro.{statement} and use value from there on; give each "
                "step of a series a site of its own."
            )
    for name in records:
        _check_stack(structure, name, needed)


def _check_stack(structure: Structure, name: str, needed: Collection[str]) -> None:
    """Raise if a site only gathers the steps of a series, and the question needs a step that reads an earlier one."""
    sites, children = structure.sites, structure.children()
    steps, size = sites[name].parents, math.prod(sites[name].shape)
    if len(steps) < 2 or sum(math.prod(sites[step].shape) for step in steps) > size:
        return
    if readers := [child for step in steps for child in children[step] if child != name and child in needed]:
        raise ModelError(
            f"The site {name!r} only collects {listing(sorted(steps), 3)}. {min(readers)!r} "
            "reads those sites and not the collection, so the action cannot reach it. Set the sites themselves."
        )
