"""Find values that go round their site: data given to `obs=`, say, that a later site also reads directly.

An action enters through the value that a site returns, so it would never reach such a reader.
"""

from collections.abc import Collection, Iterable

from ppl_cf.errors import ModelError
from ppl_cf.model.checks.nudging import bypasses_of_inputs
from ppl_cf.model.checks.tensor_flow import bypasses_of_tensors
from ppl_cf.model.structure import Structure, reach


def check_action(structure: Structure, acted_on: Iterable[str], asked: Iterable[str], forced: Collection[str]) -> None:
    """Raise if the sites asked about should feel the action, but read a value in place of a site that it changes.

    `forced` holds those of the sites acted on whose mechanisms are replaced in full.
    """
    sites, children = structure.sites, structure.children()
    changed = reach(acted_on, children.__getitem__)
    suspects = {name for name in changed if sites[name].observed and sites[name].kind == "random"}
    # A site that only records a value follows its parents like any reader, but an action on it goes nowhere.
    suspects |= {name for name in acted_on if sites[name].kind == "deterministic" and not children[name]}
    if not suspects:
        return
    if "bypasses" not in structure.findings:
        structure.findings["bypasses"] = bypasses_of_tensors(structure) + bypasses_of_inputs(structure)
    needed = reach(asked, lambda name: sites[name].parents, avoid=forced)
    for name, reader in structure.findings["bypasses"]:
        if name in suspects and reader in needed:
            statement = "sample(..., obs=data)" if sites[name].observed else "deterministic(..., data)"
            raise ModelError(
                f"The site {reader!r} may read the data that {name!r} is given, and not the value that it returns, so "
                f"the action cannot reach it. Write value = pyro.{statement} and use value from there on; give each "
                "step of a series a site of its own."
            )
