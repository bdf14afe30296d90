"""A model's sites and graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Policy, World, needs_mechanism, variables
from ppl_cf.model.reader import Site
from ppl_cf.model.structure import reach
from ppl_cf.session import Session

if TYPE_CHECKING:
    import networkx as nx


def _shown_sites(session: Session) -> dict[str, Site]:
    return {name: site for name, site in session.structure.sites.items() if name not in session.hidden_sites}


def causes_in_order(session: Session) -> dict[str, list[str]]:
    sites = _shown_sites(session)
    order = {name: at for at, name in enumerate(sites)}
    causes = session.run(lambda: {name: session.structure.causes(name) for name in sites})
    return {name: sorted(causes[name] & sites.keys(), key=order.__getitem__) for name in sites}


def site_table(session: Session) -> pd.DataFrame:
    """One row for each site."""
    causes, rows = causes_in_order(session), {}
    for name, site in _shown_sites(session).items():
        hides = not session.structure.draws.keys() >= set(causes[name])
        role: str = site.kind if site.kind != "random" else "hides its noise" if hides else "noise"
        role = "posterior draws" if name in session.structure.draws else f"{role}, observed" if site.observed else role
        rows[name] = (role, ", ".join(causes[name]), str(site.shape) if site.shape and site.kind != "factor" else "")
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["role", "parents", "shape"])
    return table if table["shape"].any() else table.drop(columns="shape")


def graph(session: Session) -> nx.DiGraph:
    import networkx as nx

    result = nx.DiGraph()
    result.add_nodes_from((name, {"kind": site.kind}) for name, site in _shown_sites(session).items())
    result.add_edges_from((cause, name) for name, causes in causes_in_order(session).items() for cause in causes)
    return result


def twin_graph(session: Session, world: World, evidence: Question) -> nx.DiGraph:
    """The graph with a second copy of all that an action reaches, marked up for `plot_graph`."""
    factual, action, sites = graph(session), dict(world), _shown_sites(session)
    result = factual.copy()

    def with_value(label: str, name: str, value: object) -> str:
        return (
            f"{label} = {session.vocabulary.label(name, value)}"
            if isinstance(value, float) and value == value
            else label
        )

    observed = {
        variable.name: rows.item() if rows.size == 1 else np.nan
        for variable, rows in evidence.observed.items()
        if not variable.world
    }
    observed |= {
        variable.name: np.nan for event in evidence.events for variable in variables(event) if not variable.world
    }
    for name, site in sites.items():
        is_noise = site.kind == "random" and not factual.in_degree(name)
        role = (
            "evidence"
            if name in observed or site.observed or site.kind == "factor"
            else "noise"
            if is_noise
            else "variable"
        )
        result.add_node(name, role=role, label=with_value(name, name, observed.get(name)))

    reached = reach(action, factual.successors)
    for name in (name for name in sites if name in reached and sites[name].kind != "factor"):
        term = action.get(name)
        label = with_value(f"{name}*", name, term.value if isinstance(term, Constant) else None)
        result.add_node(
            (name, "twin"), role="action" if name in action else "counterfactual", label=label, twin_of=name
        )
        for cause in factual.predecessors(name):
            result.add_edge(
                (cause, "twin") if cause in reached else cause,
                (name, "twin"),
                cut=term is not None and not needs_mechanism(name, term),
            )
        for read in term.reads if isinstance(term, Policy) else ():
            result.add_edge((read, "twin") if read in reached and read != name else read, (name, "twin"), cut=False)
        if sites[name].kind == "random" and (term is None or needs_mechanism(name, term)):
            result.add_node((name, "noise"), role="noise", label=f"noise of {name}")
            result.add_edges_from(((name, "noise"), copy) for copy in (name, (name, "twin")))
    return result
