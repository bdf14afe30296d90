"""Follow a query through the graph in all its worlds, and list only the responses that it reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl_cf.bounds.polynomial import Polynomial, Ratio
from ppl_cf.bounds.responses import MAX_RESPONSES, Cell, Reply, Response, too_large
from ppl_cf.data.rows import group
from ppl_cf.errors import QueryError, listing
from ppl_cf.graphs.diagram import Diagram
from ppl_cf.language.equality import same
from ppl_cf.language.terms import Constant, Term, Variable, conjuncts, evaluate, summands, variables

MAX_PATHS = 1_000_000
MAX_ENTRIES = 20_000_000


class UnknownValues(QueryError):
    """An intervention gives a variable values that are not on its list."""

    def __init__(self, name: str, values: list[float], known: list[float]) -> None:
        super().__init__(name, values, known)
        self.name, self.values, self.known = name, values, known

    def __str__(self) -> str:
        return (
            f"The query sets {self.name!r} to {self.values[0]:g}, but the responses are known only for its "
            f"values {listing(self.known)}. Keep the intervention among them."
        )


@dataclass(frozen=True, eq=False)
class DiscreteModel:
    """A diagram with each variable's values, and whatever a model states outright.

    Each table has one axis for each parent, and all but `outcomes` have a last one for the variable itself.
    """

    diagram: Diagram
    values: Mapping[str, np.ndarray]
    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)  # codes of deterministic variables
    probs: Mapping[str, np.ndarray] = field(default_factory=dict)
    likelihoods: Mapping[str, np.ndarray] = field(default_factory=dict)  # weights on the factual world


@dataclass(frozen=True)
class _Node:
    """A variable that responds to its parents' nodes, or is set to a term in the nodes it reads."""

    name: str
    inputs: tuple[int, ...]
    setting: Term | None = None


def ratio_of(model: DiscreteModel, target: Term, evidence: Sequence[Term]) -> Ratio:
    """The mean of a target given evidence. Sums are split, so that each part needs fewer worlds."""
    responses: dict[Response, int] = {}
    parts, low, high = [], 0.0, 0.0
    denominator, _ = expand(model, Constant(1.0), evidence, responses)
    for weight, term in summands(target):
        part, values = expand(model, term, evidence, responses)
        parts.append(part.times(weight))
        if len(values):
            low, high = low + (weight * values).min(), high + (weight * values).max()
    return Ratio(Polynomial.sum_of(parts), denominator, list(responses), (float(low), float(high)))


def expand(
    model: DiscreteModel, target: Term, evidence: Sequence[Term], responses: dict[Response, int]
) -> tuple[Polynomial, np.ndarray]:
    """The expectation of a target on an event, and the target's values there. Adds to `responses`."""
    events = [part for event in evidence for part in conjuncts(event)]
    paths = _Paths(model, target, events)
    values = np.broadcast_to(paths.value(target), paths.weights.shape)
    check_defined(values)
    paths.weights = paths.weights * values
    paths.keep(values != 0)

    names = {paths.nodes[at].name for at in paths.recorded}
    factors = []
    for district in model.diagram.districts(names):
        members = [at for at in paths.recorded if paths.nodes[at].name in district]
        read = [at for member in members for at in (member, *paths.nodes[member].inputs)]
        groups, examples = group((paths.codes[at] for at in read), len(paths.weights))
        if len(responses) + len(examples) > MAX_RESPONSES:
            raise too_large(district)
        rows = {at: paths.codes[at][examples].tolist() for at in read}
        positions = []
        for row in range(len(examples)):
            cells = {
                Cell(paths.nodes[at].name, tuple(rows[parent][row] for parent in paths.nodes[at].inputs)): rows[at][row]
                for at in members
            }
            response = tuple(map(Reply._make, sorted(cells.items())))
            positions.append(responses.setdefault(response, len(responses)))
        factors.append(np.array(positions, dtype=int)[groups])
    table = np.array(factors, dtype=int).reshape(len(factors), len(paths.weights)).T
    return Polynomial(paths.weights, table).collected(), values


def check_defined(values: np.ndarray | float) -> None:
    """Refuse a target that has no value for some units."""
    if not np.isfinite(values).all():
        raise QueryError("The target is undefined for some units, as when it divides by zero. Rule them out in given=.")


def code_of(name: str, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The positions among a variable's values of those that an intervention gives it."""
    distinct, positions = np.unique(wanted, return_inverse=True)
    matches = same(values, distinct[:, None])
    if not matches.any(axis=1).all():
        raise UnknownValues(name, distinct[~matches.any(axis=1)].tolist(), values.tolist())
    return matches.argmax(axis=1)[positions]


class _Paths:
    """Every way that the nodes of all worlds can turn out together, one to a row."""

    def __init__(self, model: DiscreteModel, target: Term, events: list[Term]) -> None:
        self.model = model
        self.numbered: dict[_Node, int] = {}
        self.node_of: dict[Variable, int] = {}
        weighted = {self.locate(Variable(name)) for name in model.likelihoods}
        reads = [{self.locate(variable) for variable in variables(term)} for term in (*events, target)]
        self.nodes = list(self.numbered)

        copies = Counter(node.name for node in self.nodes if node.setting is None)
        self.recorded: list[int] = []
        self.codes: dict[int, np.ndarray] = {}
        self.weights: np.ndarray = np.ones(1)
        last_use = {source: at for at, node in enumerate(self.nodes) for source in node.inputs}
        due = [max(read, default=-1) for read in reads[:-1]] + [len(self.nodes)]
        for step, read in zip(due, reads, strict=True):
            last_use |= {source: max(step, last_use.get(source, -1)) for source in read}

        for at in range(-1, len(self.nodes)):
            if at >= 0 and self.add(at, copies[self.nodes[at].name]):
                self.recorded.append(at)
                last_use |= dict.fromkeys((at, *self.nodes[at].inputs), len(self.nodes))
            if at in weighted:
                likelihood = model.likelihoods[self.nodes[at].name]
                self.weights = self.weights * likelihood[(*self.inputs(at), self.codes[at])]
                self.keep(self.weights > 0)
            for event, step in zip(events, due, strict=False):
                if step == at:
                    self.keep(np.broadcast_to(np.abs(self.value(event)) > 0, self.weights.shape))
            self.forget([source for source in self.codes if last_use.get(source, -1) <= at])

    def locate(self, variable: Variable) -> int:
        """The node of a variable. Worlds share a node wherever it has the same inputs."""
        parents, settings = self.model.diagram.parents, dict(variable.world)
        pending = [variable]
        while pending:
            current = pending[-1]
            setting = settings.get(current.name)
            if setting is not None:
                inputs = tuple(self.locate(source) for source in variables(setting))
            else:
                sources = [Variable(parent, variable.world) for parent in parents[current.name]]
                if missing := [source for source in sources if source not in self.node_of]:
                    pending.append(missing[0])
                    continue
                inputs = tuple(self.node_of[source] for source in sources)
            node = _Node(current.name, inputs, setting)
            self.node_of[pending.pop()] = self.numbered.setdefault(node, len(self.numbered))
        return self.node_of[variable]

    def value(self, term: Term) -> np.ndarray:
        return evaluate(term, lambda v: self.model.values[v.name][self.codes[self.node_of[v]]])

    def inputs(self, at: int) -> list[np.ndarray]:
        return [self.codes[source] for source in self.nodes[at].inputs]

    def add(self, at: int, copies: int) -> bool:
        """Give every path a value for one more node, and say whether its probability is still to be found."""
        node, rows = self.nodes[at], len(self.weights)
        values = self.model.values[node.name]
        if node.setting is not None:
            self.codes[at] = code_of(node.name, values, np.broadcast_to(self.value(node.setting), rows))
            return False
        if node.name in self.model.outcomes:
            self.codes[at] = np.broadcast_to(self.model.outcomes[node.name][tuple(self.inputs(at))], rows)
            return False

        if rows * len(values) > min(MAX_PATHS, MAX_ENTRIES // (len(self.codes) + 1)):
            raise too_large(list(dict.fromkeys(self.nodes[source].name for source in (at, *self.codes))))
        probs = self.model.probs.get(node.name)
        chances = np.ones(len(values)) if probs is None else probs[tuple(self.inputs(at))]
        chances = np.broadcast_to(chances, (rows, len(values)))
        possible = chances > 0
        for earlier in self.recorded:
            if self.nodes[earlier].name == node.name:
                # A unit responds to the same inputs in the same way, in whichever world.
                alike = np.ones(rows, dtype=bool)
                for ours, theirs in zip(self.inputs(at), self.inputs(earlier), strict=True):
                    alike &= ours == theirs
                possible &= ~alike[:, None] | (self.codes[earlier][:, None] == np.arange(len(values)))
        paths, codes = np.nonzero(possible)
        self.keep(paths)
        self.codes[at] = codes.astype(np.int32)
        if probs is None or copies > 1:
            return True
        self.weights = self.weights * chances[paths, codes]
        return False

    def keep(self, rows: np.ndarray) -> None:
        self.codes = {at: codes[rows] for at, codes in self.codes.items()}
        self.weights = self.weights[rows]

    def forget(self, nodes: list[int]) -> None:
        """Sum out nodes that nothing reads any more."""
        for at in nodes:
            del self.codes[at]
        if nodes and len(self.weights) > 1:
            groups, examples = group(self.codes.values(), len(self.weights))
            weights = np.bincount(groups, self.weights)
            self.keep(examples)
            self.weights = weights
