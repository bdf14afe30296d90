"""An exact answer about a measurement of a long discrete story.

The twin network gives the joint distribution of the measurement's parents in each world. For each of their few
settings, its own mechanism does the rest: with the noise that its observed value shows, or by quadrature.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error, TooLargeError
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.exact import twin
from ppl_cf.inference.exact.joint import with_variables
from ppl_cf.inference.exact.twin_network import NoTables
from ppl_cf.inference.hidden_noise import assumptions
from ppl_cf.inference.task import Plan, Task
from ppl_cf.language.question import show
from ppl_cf.language.terms import Index, Operation, Term, Variable, evaluate, variables
from ppl_cf.model.program import Arrays
from ppl_cf.model.structure import Structure, reach
from ppl_cf.model.tabulation.elements import at_parents, parents_by_element

_NODES = np.linspace(-9, 9, 1441)  # the trapezoid rule on these is exact to rounding for a smooth target
_CONVERGED = 1e-10  # of the target's spread
_MOST_PARENTS = 12


def plan(task: Task) -> Plan | Error:
    """For one row, whose measurements the model itself observes."""
    structure, question = task.structure, task.question
    measured = list(_measurements(structure, question.target))
    if structure.draws or not all(_is_plain(structure, variable) for variable, _ in measured):
        return NoTables("its target is no plain measurement")
    parents = {
        Variable(parent, world): None
        for variable, elements in measured
        for parent in _parents_of(structure, variable.name, elements)
        for world in ((), variable.world)
    }
    names = {variable.name for variable, _ in measured}
    wanted = [*parents | {variable: None for variable in variables(question.target) if variable.name not in names}]
    unseen = {(variable.name, at) for variable, elements in measured for at in _unseen(structure, variable, elements)}
    if not 0 < len(wanted) <= _MOST_PARENTS or len(unseen) > 1:
        return NoTables("its target reads too many measurements")

    def plan_for(term: Term) -> Plan | Error:
        return twin.plan(replace(task, question=replace(question, target=term)))

    plans = list(map(plan_for, wanted))
    if refusals := [found for found in plans if isinstance(found, Error)]:
        return refusals[0]

    def run(groups: np.ndarray, bar: tqdm) -> Estimate:
        answers = []

        def answer(term: Term) -> Estimate:
            if isinstance(found := plan_for(term), Error):
                raise found
            answers.append(found.run(groups, bar))
            return answers[-1]

        joint = with_variables(wanted[0], wanted, answer)
        estimate = _through_mechanisms(task, joint, wanted, _NODES if unseen else np.zeros(1))
        carried = assumptions(
            None, (structure.sites[name] for name in sorted({v.name for v, _ in measured if v.world}))
        )
        return replace(estimate, per_group=answers[-1].per_group, assumptions=answers[-1].assumptions + carried)

    return plans[0]._replace(run=run)  # type: ignore[union-attr]


def is_measurement(structure: Structure, name: str) -> bool:
    site = structure.sites[name]
    return site.kind == "random" and not site.discrete and site.has_quantiles and not site.point_masses


def _measurements(
    structure: Structure, term: Term, index: Index | None = None
) -> Iterator[tuple[Variable, np.ndarray]]:
    """Those that a term reads, each with the flat positions of the elements that it takes."""
    if isinstance(term, Variable) and is_measurement(structure, term.name):
        site = structure.sites[term.name]
        places = np.arange(np.prod(site.shape, dtype=int)).reshape(site.shape)
        yield term, np.ravel(index(places) if index else places)
    elif isinstance(term, Operation):
        for operand in term.operands:
            yield from _measurements(structure, operand, term.operator if isinstance(term.operator, Index) else None)


def _is_plain(structure: Structure, variable: Variable) -> bool:
    """Whether it is not set itself, and each of its parents has a table or is a measurement that stays as observed."""
    site, tables, children = structure.sites[variable.name], structure.tables(patient=False), structure.children()
    acted = dict(variable.world)
    moved = reach(acted, children.__getitem__)

    def is_usable(parent: str) -> bool:
        return parent in tables.by_site and (tables.by_site[parent].log_weight is None or parent not in moved)

    return variable.name not in acted and not site.event_dim and all(map(is_usable, site.parents))


def _parents_of(structure: Structure, name: str, elements: np.ndarray) -> list[str]:
    """The discrete parents that some elements of a measurement read."""
    site, tables = structure.sites[name], structure.tables(patient=False).by_site
    names = sorted(parent for parent in site.parents if tables[parent].log_weight is None)
    if len(names) <= _MOST_PARENTS // 4 or not site.shape:
        return names

    def two_quantiles(places: np.ndarray) -> np.ndarray:
        held = {parent: tables[parent].values[places[:, at]] for at, parent in enumerate(names)}
        found = [_forward(structure, name, held, np.full((len(places), *site.shape), noise)) for noise in (-0.7, 1.3)]
        return (found[0] + np.pi * found[1]).reshape(len(places), -1)

    reads = parents_by_element(two_quantiles, np.array([len(tables[parent].values) for parent in names]))
    # The tables of the observed elements were checked, and may know of parents that these few changes did not show.
    checked = {parent for at in elements.tolist() if (table := tables.get(f"{name}[{at}]")) for parent in table.parents}
    return [parent for parent, row in zip(names, reads, strict=True) if row[elements].any() or parent in checked]


def _unseen(structure: Structure, variable: Variable, elements: np.ndarray) -> list[int]:
    observation = structure.sites[variable.name].observation
    return (elements if observation is None else elements[np.isnan(observation).ravel()[elements]]).tolist()


def _forward(structure: Structure, name: str, held: Arrays, noise: np.ndarray) -> np.ndarray:
    return at_parents(
        structure.reader, structure.sites[name], held | {name: noise}, lambda own, noise: own.forward(noise)
    )


def _through_mechanisms(task: Task, joint: Estimate, wanted: list[Variable], nodes: np.ndarray) -> Estimate:
    """The target at each setting of the discrete variables, and each node of the one noise that is left."""
    structure, cells = task.structure, np.flatnonzero(joint.weights[0])
    discrete = {variable: joint.joint[show(variable)][0, cells].repeat(len(nodes)) for variable in wanted}

    def value_of(variable: Variable) -> np.ndarray:
        if variable in discrete:
            return discrete[variable]
        site = structure.sites[variable.name]
        factual, other = (
            {
                each.name: values
                for each, values in discrete.items()
                if each.world == world and each.name in site.parents
            }
            for world in ((), variable.world)
        )
        noise = np.multiply.outer(np.tile(nodes, len(cells)), np.ones(site.shape))
        if site.observation is not None:
            seen = np.broadcast_to(np.where(np.isnan(site.observation), site.example, site.observation), noise.shape)
            found = at_parents(
                structure.reader, site, factual | {site.name: seen}, lambda own, value: own.abduct(value, 0 * value)
            )
            noise = np.where(np.isnan(site.observation), noise, found)
        values = _forward(structure, site.name, other, noise)
        if site.observation is not None:  # where nothing has changed, the observed value stands to the last digit
            is_same = (values == _forward(structure, site.name, factual, noise)) & ~np.isnan(site.observation)
            values = np.where(is_same, site.observation, values)
        return np.moveaxis(values, 0, -1)

    values = np.moveaxis(evaluate(task.question.target, value_of), -1, 0)[None]
    weights = np.outer(joint.weights[0, cells], np.exp(-(nodes**2) / 2))
    by_nodes = partial(Estimate.weighted, "twin", values)
    estimate = by_nodes(weights.reshape(1, -1))
    rougher = by_nodes((weights * (np.abs(nodes) < 8) * (np.arange(len(nodes)) % 3 == 0)).reshape(1, -1))
    if not (np.abs(rougher.mean - estimate.mean) <= _CONVERGED * np.sqrt(estimate.variance)).all():
        raise TooLargeError("The target is not smooth enough in its noise for quadrature. Use method='auto' to sample.")
    return estimate
