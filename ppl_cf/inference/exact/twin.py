"""Exact answers from the twin network: compile a question's shape once, then answer any rows of evidence."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ppl_cf.errors import Error, TooLargeError
from ppl_cf.inference.estimate import Estimate
from ppl_cf.inference.exact.elimination import Elimination, Index
from ppl_cf.inference.exact.twin_factors import UNAMBIGUOUS_ONLY, factorise
from ppl_cf.inference.exact.twin_network import NewValues, Node, NoTables, TwinNetwork
from ppl_cf.inference.hidden_noise import Noise, assumptions, undetermined
from ppl_cf.inference.task import Plan, Task
from ppl_cf.isolation import building
from ppl_cf.language.equality import Precision, same
from ppl_cf.language.question import Question
from ppl_cf.language.terms import Operation, Term, all_variables, is_event
from ppl_cf.model.structure import Structure, reach
from ppl_cf.progress import expect

_MANY_ROWS = 32
_WIDE = 256  # values, of a site and of its parent
_CACHED_PLANS = 32


def plan(task: Task) -> Plan | Error:
    if task.request.needs_also:
        return NoTables("it gives no draws of other variables")
    if wide := _too_wide_to_twin(task):
        return TooLargeError(f"The twin network cannot hold two copies of {wide!r}. Use method='auto' to sample.")
    try:
        twin = _compiled(task.structure, task.question, task.request.noise, patient=False)
    except (NoTables, TooLargeError) as obstacle:
        return obstacle
    steps = twin.plan
    summary = f"{twin.node_count:,} nodes, {steps.variables:,} of them summed out in {len(steps.steps):,} steps"
    return Plan(lambda _, bar: twin.run(task.question, bar), summary, steps.largest, steps.cost)


def _too_wide_to_twin(task: Task) -> str | None:
    """A site that two worlds would share, and whose tables alone would take long to read."""
    sites, question = task.structure.sites, task.question
    wide = [
        site
        for site in sites.values()
        if site.categories > _WIDE and any(sites[p].categories > _WIDE for p in site.parents)
    ]
    if not wide or not (question.observed or question.events or any(site.observed for site in sites.values())):
        return None
    acted = {name for variable in all_variables(question.target) for name, _ in variable.world}
    moved = reach(acted, task.structure.children().__getitem__) - acted
    return next((site.name for site in wide if site.name in moved and site.parents & moved), None)


def is_determined(task: Task) -> bool:
    """Whether the tables, however long they take to read, show that no hidden noise matters."""
    try:
        _compiled(task.structure, task.question, task.request.noise, patient=True).run(
            task.question, tqdm(disable=True)
        )
    except (NoTables, TooLargeError):
        return False
    return True


class Twin:
    """A compiled question: its network, and the plan for contracting it."""

    def __init__(
        self,
        structure: Structure,
        question: Question,
        noise: Noise,
        patient: bool,
        known: Mapping[str, float] | None = None,
    ) -> None:
        self.structure, self.noise, self.patient = structure, noise, patient
        self.is_closer_look, self.observed = known is not None, list(question.observed)
        extra: dict[str, set[float]] = {}
        while True:
            network = TwinNetwork(structure, structure.tables(extra, patient), known or {})
            try:
                weights = self._build(network, question)
                break
            except NewValues as unseen:
                extra |= {name: values | extra.get(name, set()) for name, values in unseen.values.items()}

        # Evidence is sliced out where each row names exactly one value of its node; otherwise it is a likelihood.
        gaps = [np.isnan(column).any() for column in question.observed.values()] + [False] * len(self.always)
        self.hard, self.soft = {network.draw.id}, set[int]()
        for node, has_gaps in zip(self.evidence, gaps, strict=True):
            if not node.is_constant:
                vague = has_gaps or node is self.target or node.id in self.hard or _has_near_duplicates(node.values)
                (self.soft if vague else self.hard).add(node.id)
        self.hard -= self.soft

        factors, nodes, self.assumed, self.ambiguous = factorise(
            [self.target, *self.evidence, *weights], {self.target.id, *self.hard, *self.soft}, noise
        )
        sizes = {node.id: len(node.values) for node in nodes} | {UNAMBIGUOUS_ONLY: 2}
        position = {node.id: network.position.get(node.site or "", len(network.position)) for node in nodes}
        self.draw_id, self.node_count = network.draw.id, len(nodes)
        rows = 1 if question.rows * structure.draw_count < _MANY_ROWS else 1000
        self.plan = Elimination(
            factors, sizes, position, self.target.id, self.hard | {UNAMBIGUOUS_ONLY}, self.soft, rows
        )

    def _build(self, network: TwinNetwork, question: Question) -> list[Node]:
        """Make the nodes of the target and the evidence. Returns those that carry a weight."""
        sites, tables = self.structure.sites, network.tables
        if any(not sites[name].parents <= tables.fixed_by_draw for name in self.structure.draws):
            raise NoTables("the posterior draws fix a site but not its parents")
        own = [
            piece
            for name, site in sites.items()
            if (site.observed or site.kind == "factor") and name not in tables.fixed_by_draw
            for piece in tables.pieces.get(name, [name])
        ]
        factual = network.sites_in(
            (), [*own, *(variable.name for variable in question.observed if not variable.world)]
        )[: len(own)]
        observations = [(node, network.table(name).observed) for name, node in zip(own, factual, strict=True)]
        always = [(node, value) for node, value in observations if value is not None]
        always += [(network.node(_as_event(event)), 1.0) for event in question.events]
        self.always = [np.array([value]) for _, value in always]
        self.evidence = [*map(network.node, question.observed), *(node for node, _ in always)]
        self.target = network.node(question.target)
        return [node for node in factual if node.log_weight is not None]

    def run(self, question: Question, bar: tqdm) -> Estimate:
        """Answer each row with each posterior draw."""
        draws = self.structure.draw_count
        groups, step = question.rows * draws, self.plan.rows_per_chunk
        expect(bar, groups)
        posterior, log_evidence = np.empty((groups, len(self.target.values))), np.empty(groups)
        for start in range(0, groups, step):
            rows, draw = np.divmod(np.arange(start, min(start + step, groups)), draws)
            hard, soft, possible = self._evidence(question, rows)
            hard |= {self.draw_id: draw, UNAMBIGUOUS_ONLY: 0}
            posterior[start : start + step], total = self.plan.run(hard, soft, len(rows))
            log_evidence[start : start + step] = total = np.where(possible, total, -np.inf)
            if self.ambiguous:
                _, clear = self.plan.run(hard | {UNAMBIGUOUS_ONLY: 1}, soft, len(rows))
                for row in np.unique(rows[clear < total - 1e-11]):
                    self._look_closer(question.take(slice(row, row + 1)))
            bar.update(len(rows))
        estimate = Estimate.weighted("twin", self.target.values[None], posterior)
        assumed = assumptions(self.noise, (self.structure.sites[name] for name in reversed(self.assumed)))
        return replace(
            estimate,
            per_group={"log_evidence": log_evidence},
            details={"largest_table": int(self.plan.largest)},
            assumptions=assumed,
        )

    def _evidence(
        self, question: Question, rows: np.ndarray
    ) -> tuple[dict[int, Index], dict[int, np.ndarray], np.ndarray]:
        """Positions for the hard evidence, likelihoods for the soft, and whether each row's values exist at all."""
        hard: dict[int, Index] = {}
        soft: dict[int, np.ndarray] = {}
        possible = np.ones(len(rows), dtype=bool)
        columns = [
            column if len(column) == 1 else column[rows] for column in map(question.observed.__getitem__, self.observed)
        ]
        for node, column in zip(self.evidence, [*columns, *self.always], strict=True):
            if node.id in self.hard:
                if len(column) == 1 and column.item() in (values := node.values.tolist()):
                    hard[node.id] = values.index(column.item())  # a plain integer is much quicker for one row
                else:
                    hard[node.id] = index = ((node.values[1:] + node.values[:-1]) / 2).searchsorted(column)
                    possible = possible & same(node.values[index], column, question.precision)
                continue
            likelihood = np.isnan(column) | same(node.values[:, None], column, question.precision)
            if node.is_constant:
                possible = possible & likelihood[0]
            else:
                soft[node.id] = soft.get(node.id, 1.0) * likelihood
        return hard, soft, possible

    def _look_closer(self, row: Question) -> None:
        """Raise, unless this row's own values cut the ambiguous sites off from the answer."""
        if self.is_closer_look:
            raise undetermined(reversed(self.ambiguous))
        known = {variable.name: float(column[0]) for variable, column in row.observed.items() if not variable.world}
        closer = Twin(self.structure, row, self.noise, self.patient, known)
        if closer.ambiguous:
            closer.run(row, tqdm(disable=True))


def _compiled(structure: Structure, question: Question, noise: Noise, patient: bool) -> Twin:
    """The plan for questions of this shape, made if it is new."""
    shape = frozenset(
        (variable, question.rows > 1 and bool(np.isnan(column).any())) for variable, column in question.observed.items()
    )
    key = (question.target, question.events, shape, question.rows >= _MANY_ROWS, repr(noise))
    plans = structure.plans
    if key not in plans:
        if len(plans) >= _CACHED_PLANS:
            del plans[next(iter(plans))]
        with building():
            plans[key] = Twin(structure, question, noise, patient)
    return plans[key]


def _as_event(term: Term) -> Term:
    return Operation("and", (term, term)) if not is_event(term) else term


def _has_near_duplicates(values: np.ndarray) -> bool:
    """Whether the nearest value may not be the only one that matches, or may not be known to."""
    if not (values % 1).any():
        return False
    return bool(
        np.isnan(values[-1])
        or same(values[1:], values[:-1], Precision.TYPED).any()
        or (same(values, 0.0) & (values != 0)).any()
    )
