"""`Predictive` returns every site of a model, but only those that were inferred belong in `posterior_samples`."""

from ppl_cf.errors import ModelError, listing
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import Structure, reach


def inferred_draws(structure: Structure) -> Arrays:
    """The draws, less the simulated outcomes. Raises if data from the fit stand among them.

    The model does not observe those sites now, so the data would pass for these units' own.
    """
    draws, sites, children = structure.draws, structure.sites, structure.children()
    outcomes = {name for name in draws if sites[name].parents and not children[name]}
    constant = {name for name, values in draws.items() if (values == values[0]).all()}
    data = outcomes & constant
    if constant != draws.keys():  # a point estimate is constant throughout
        data |= {name for name in constant if sites[name].parents or sites[name].in_plate}
    if data:
        raise ModelError(
            f"posterior_samples holds {listing(sorted(data))}, which is the same in every draw, as observed data are "
            "when Predictive returns them. Leave it out, as Predictive(guide, ...) does; pass data as given= or obs=."
        )
    # What follows from observed values belongs to those units, and is inferred only from observations further on.
    observed = [name for name, site in sites.items() if site.observed or site.kind == "factor"]
    informed = reach(observed, lambda name: sites[name].parents)
    if others := (reach(observed, children.__getitem__) & draws.keys()) - informed - outcomes:
        raise ModelError(
            f"posterior_samples holds {listing(sorted(others))}, which follows from what the model observes and not "
            "the other way round, so those draws may belong to other units. Leave it out."
        )
    # Outcomes that stand alone were passed on purpose.
    return {name: values for name, values in draws.items() if name not in outcomes} or draws
