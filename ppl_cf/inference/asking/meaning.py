"""Refuse a question that the model, as Pyro reads it, does not answer."""

import numpy as np

from ppl_cf.language.question import Question
from ppl_cf.language.terms import Policy, World, all_variables, needs_mechanism
from ppl_cf.model.checks.bypass import check_action
from ppl_cf.model.checks.masks import check_masked_priors
from ppl_cf.model.structure import Structure


def check_meaning(structure: Structure, question: Question) -> None:
    """It may run the model."""
    in_events = [variable for term in (*question.events, *question.observed) for variable in all_variables(term)]
    asked: dict[World, set[str]] = {}
    for variable in (*all_variables(question.target), *in_events):
        asked.setdefault(variable.world, set()).add(variable.name)
    for world, names in asked.items():
        if world:
            names |= {read for _, term in world if isinstance(term, Policy) for read in term.reads}
            check_action(
                structure, dict(world), names, [name for name, term in world if not needs_mechanism(name, term)]
            )
    if any(site.is_masked for site in structure.sites.values()):
        known = [each.name for each, rows in question.observed.items() if not (each.world or np.isnan(rows).any())]
        check_masked_priors(structure, known, {variable.name for variable in in_events})
