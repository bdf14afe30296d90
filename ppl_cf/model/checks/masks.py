"""A mask on an unobserved site drops its prior. Pyro then draws it from the distribution, but infers it as if flat."""

from collections.abc import Collection

import torch

from ppl_cf.errors import ModelError, listing
from ppl_cf.model.distributions import scoring
from ppl_cf.model.program import Tensors, blame_model
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Intercept, Statement
from ppl_cf.model.structure import Structure, reach

_TRIALS = 16  # a masked coin stays the same in all of them once in 65,000 times


def check_masked_priors(structure: Structure, known: Collection[str], evidence: Collection[str]) -> None:
    """Raise if evidence bears on a masked value that is not known. Masked values that nothing reads do no harm."""
    sites = structure.sites
    masked = {name for name, site in sites.items() if site.is_masked and not site.observed}
    if not (masked := masked.difference(known, structure.draws)):
        return
    weighing = [name for name, site in sites.items() if site.observed or site.kind == "factor" or name in evidence]
    causes = (parent for name in weighing for parent in sites[name].parents)
    inferred = frozenset(masked & reach(causes, lambda name: sites[name].parents, avoid={*known, *structure.draws}))
    key = "masks", inferred, frozenset(evidence)
    if inferred and key not in structure.findings:
        structure.findings[key] = any(_is_read(structure, inferred, evidence) for _ in range(_TRIALS))
    if inferred and structure.findings[key]:
        raise ModelError(
            f"The evidence bears on {listing(sorted(inferred))}, whose prior a mask has dropped, so that Pyro takes it "
            "as flat. Remove the mask, or give the site's value."
        )


def _another_value(site: Site, statement: Statement) -> torch.Tensor:
    """A flat prior gives rare values the same chance as common ones."""
    value = statement.message["fn"].sample()
    if not site.discrete or site.event_dim:
        return value
    return torch.randint_like(value, site.categories) if site.categories else value + torch.randint_like(value, 2)


def _is_read(structure: Structure, names: Collection[str], evidence: Collection[str]) -> bool:
    """Whether any density that counts, or any observed mechanism, responds when the masked values are redrawn."""
    held: Tensors = {}

    def responses(redraw: bool) -> Tensors:
        found: Tensors = {}

        def visit(statement: Statement) -> torch.Tensor:
            site, message = structure.sites[statement.name], statement.message
            if statement.kind == "factor":
                found[site.name] = statement.log_factor
                return site.example
            if statement.kind == "deterministic":
                if site.observed or site.name in evidence:
                    found[site.name] = statement.computed
                return statement.computed.clone()
            if site.name not in held:
                held[site.name] = site.example if site.observed else message["fn"].sample()
            value, counts = held[site.name], statement.unmasked(site.shape) | (site.name in evidence)
            if redraw and site.name in names:
                value = torch.where(statement.unmasked(site.shape), value, _another_value(site, statement))
            density = scoring.log_prob(statement.fn, 1.0 * value)
            found[site.name] = torch.where(counts.reshape(*site.batch_shape, -1).any(-1), density, 0.0)
            return value.clone()

        with torch.no_grad(), Intercept(visit):
            structure.program()
        return found

    with blame_model("when its masked values were redrawn", "Remove the masks from its unobserved sites."):
        before, after = responses(redraw=False), responses(redraw=True)
    return before.keys() != after.keys() or not all(
        torch.equal(before[name].nan_to_num(), after[name].nan_to_num()) for name in before
    )
