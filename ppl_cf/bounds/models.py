"""Bounds on a query for a model whose discrete sites hide their noise."""

from collections.abc import Sequence

import numpy as np

from ppl_cf.bounds.expansion import DiscreteModel, UnknownValues, ratio_of
from ppl_cf.bounds.extremes import Extremes, Programme
from ppl_cf.bounds.responses import Reply, Response
from ppl_cf.errors import ModelError, QueryError
from ppl_cf.graphs.diagram import Diagram
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Constant, Operation, Term, Variable, all_variables
from ppl_cf.model.structure import Structure, reach
from ppl_cf.model.tabulation.tables import Tables


def model_extremes(structure: Structure, question: Question, time_limit: float) -> Extremes:
    """The range of the answer over all response functions that give each site its stated probabilities."""
    if structure.draws:
        raise QueryError(
            "Bounds need fixed probabilities, and this model has posterior_samples. Use .query(), or Study.bounds()."
        )
    extra: dict[str, set[float]] = {}
    while True:
        tables = structure.tables(extra)
        model = _discrete_model(structure, tables, [question.target, *question.evidence()])
        observations = [
            Operation("==", (Variable(name), Constant(table.observed)))
            for name, table in tables.by_site.items()
            if table.observed is not None
        ]
        try:
            ratio = ratio_of(model, question.target, [*question.evidence(), *observations])
            break
        except UnknownValues as unknown:
            if not np.isfinite(unknown.values).all() or extra.get(unknown.name, set()) >= set(unknown.values):
                raise
            extra.setdefault(unknown.name, set()).update(unknown.values)

    cells = sorted({cell for response in ratio.responses for cell, _ in response})
    known: dict[Response, float] = {
        (Reply(cell, code),): chance
        for cell in cells
        for code, chance in enumerate(model.probs[cell.name][cell.context].tolist())
    }
    sizes = {name: len(values) for name, values in model.values.items()}
    extremes = Programme(ratio, known, sizes).solve(time_limit)
    if extremes is None:
        raise question.impossible(np.ones(1, dtype=bool))
    return extremes


def _discrete_model(structure: Structure, tables: Tables, terms: Sequence[Term]) -> DiscreteModel:
    variables = [variable for term in terms for variable in all_variables(term)]
    acted = {name for variable in variables for name, _ in variable.world}
    named = acted | {variable.name for variable in variables}
    evidence = {name for name, site in structure.sites.items() if site.observed or site.kind == "factor"}
    for name in sorted(named | evidence):
        if name not in tables.by_site:
            raise _not_discrete(tables.missing[name])

    parents, outcomes, probs, likelihoods = {}, {}, {}, {}
    for name, table in tables.by_site.items():
        parents[name] = table.parents
        if table.log_weight is not None:
            outcomes[name] = np.zeros(np.shape(table.log_weight), dtype=int)
            likelihoods[name] = np.exp(table.log_weight - np.max(table.log_weight, initial=-1e300))[..., None]
        elif table.outcome is not None:
            outcomes[name] = table.outcome
        elif table.probs is not None:
            # Behind a Python branch, a table also has axes for sites that the mechanism never reads.
            idle = [
                parent not in structure.causes(name) and (table.probs == table.probs.take([0], axis)).all()
                for axis, parent in enumerate(table.parents)
            ]
            parents[name] = tuple(parent for parent, drop in zip(table.parents, idle, strict=True) if not drop)
            chances = table.probs[tuple(0 if drop else slice(None) for drop in idle)]
            probs[name] = chances / chances.sum(axis=-1, keepdims=True)

    diagram = Diagram(parents)
    moved = diagram.descendants(acted) & reach(named, parents.__getitem__)
    for name in sorted(likelihoods.keys() & (named | moved)):
        raise _not_discrete(f"{name!r} has no finite list of values")
    values = {name: table.values for name, table in tables.by_site.items()}
    return DiscreteModel(diagram, values, outcomes, probs, likelihoods)


def _not_discrete(reason: str) -> ModelError:
    return ModelError(f"Bounds need discrete sites, but {reason}. Use .query() with noise=.")
