"""Variable elimination: planned once, then run for any rows of evidence.

Every table keeps its axes in the order of elimination, with the rows last. So the variable to sum out is always the
first axis, tables are multiplied by broadcasting alone, and the innermost loop runs along the rows.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ppl_cf.deadline import check_time
from ppl_cf.errors import TooLargeError
from ppl_cf.graphs.ordering import best_ordering

MAX_CELLS = 2**26
MAX_COST = 2e10
_CELLS_PER_CHUNK = 2**19
_SAFE_SPAN = 600.0  # float64 holds e^-708 to e^709


Index: TypeAlias = int | np.ndarray  # a position among a variable's values, for all rows or for each


class Factor(NamedTuple):
    """A table with one axis for each variable in `scope`."""

    scope: tuple[int, ...]
    table: np.ndarray
    is_log: bool = False


class _Leaf(NamedTuple):
    table: np.ndarray  # the observed variables' axes are merged into the last one
    is_log: bool
    strides: tuple[tuple[int, int], ...]
    soft: int | None  # the variable whose likelihood is this leaf, if it is not a table


class _Step(NamedTuple):
    operands: tuple[tuple[int, tuple[int, ...]], ...]  # slots, each with the shape that lines it up with the others
    sums: bool
    log_terms: float


class _NeedsLogs(Exception):
    pass


class Elimination:
    """How to compute the joint probability of `output` and the evidence.

    Variables in `hard` are observed in every row and are sliced out. Those in `soft` get a likelihood for each row.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        sizes: Mapping[int, int],
        position: Mapping[int, int],
        output: int,
        hard: Collection[int],
        soft: Collection[int],
        rows: int,
    ) -> None:
        factors = [*factors, Factor((output,), np.ones(sizes[output]))]
        scopes = [[variable for variable in factor.scope if variable not in hard] for factor in factors] + [
            [v] for v in soft
        ]
        ordering = best_ordering(scopes, sizes, [output], position, MAX_CELLS, rows)
        self.largest, self.cost, self.variables = ordering.largest, ordering.cost, len(ordering.variables)
        if self.cost > MAX_COST:
            raise TooLargeError(
                f"The twin network needs a table of at least {self.largest:.3g} cells (the limit is {MAX_CELLS:.3g}, "
                f"and {MAX_COST:.3g} for all tables together). Use method='auto' to sample, or ask about fewer worlds."
            )
        rank = {variable: at for at, variable in enumerate([*ordering.variables, output])}
        scopes = [sorted(scope, key=rank.__getitem__) for scope in scopes]
        self.leaves = [_leaf(factor, scope, sizes) for factor, scope in zip(factors, scopes, strict=False)]
        self.leaves += [_Leaf(np.ones(1), False, (), variable) for variable in soft]
        self.spans = [_span(leaf.table) if not leaf.is_log else 0.0 for leaf in self.leaves]
        self.steps = self._steps(scopes, rank, sizes, output)

    @staticmethod
    def _steps(scopes: list[list[int]], rank: dict[int, int], sizes: Mapping[int, int], output: int) -> list[_Step]:
        buckets: dict[int, list[int]] = {variable: [] for variable in rank}
        for slot, scope in enumerate(scopes):
            buckets[scope[0] if scope else output].append(slot)
        steps = []

        def multiply(slots: list[int], sums: bool) -> int:
            union = sorted({variable for slot in slots for variable in scopes[slot]}, key=rank.__getitem__)
            shapes = [
                (*[sizes[variable] if variable in scopes[slot] else 1 for variable in union], -1) for slot in slots
            ]
            steps.append(
                _Step(tuple(zip(slots, shapes, strict=True)), sums, math.log(sizes[union[0]]) if sums else 0.0)
            )
            scopes.append(union[sums:])
            return len(scopes) - 1

        for variable, slots in buckets.items():
            slots.sort(key=lambda slot: len(scopes[slot]))
            product = slots[0]
            for slot in slots[1:-1]:
                product = multiply([product, slot], sums=False)
            result = multiply([product, slots[-1]][: len(slots)], sums=variable != output)
            if variable != output:
                buckets[scopes[result][0] if scopes[result] else output].append(result)
        return steps

    @property
    def rows_per_chunk(self) -> int:
        return int(min(max(_CELLS_PER_CHUNK // self.largest, 1), 4096))

    def run(
        self, hard: Mapping[int, Index], soft: Mapping[int, np.ndarray], rows: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The output's posterior by row and value, and the log probability of each row's evidence."""
        try:
            joint, log_scale = self._run_scaled(hard, soft)
        except _NeedsLogs:
            joint, log_scale = _from_logs(self._run_in_logs(hard, soft))
        total = joint.sum(axis=0)
        with np.errstate(divide="ignore"):
            posterior, log_evidence = joint / np.where(total > 0, total, 1), np.log(total) + log_scale
        return np.broadcast_to(posterior.T, (rows, len(posterior))), np.broadcast_to(log_evidence, rows)

    def _load(self, slot: int, hard: Mapping[int, Index], soft: Mapping[int, np.ndarray]) -> np.ndarray:
        table, _, strides, variable = self.leaves[slot]
        if not strides:
            return table if variable is None else soft[variable]
        index = hard[strides[0][0]]
        for variable, stride in strides[1:]:
            index = index + stride * hard[variable]
        return table[..., index : index + 1] if isinstance(index, int) else table.take(index, axis=-1)

    def _run_scaled(self, hard: Mapping[int, Index], soft: Mapping[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """In plain numbers. A bound on each table's logarithms says when to rescale it, before it can underflow."""
        leaves, spans = len(self.leaves), self.spans.copy()
        results: dict[int, np.ndarray] = {}
        log_scale = np.zeros(1)
        for at, (operands, sums, span) in enumerate(self.steps, start=leaves):
            tables = []
            for slot, shape in operands:
                table = results.pop(slot) if slot >= leaves else self._load(slot, hard, soft)
                if slot < leaves and self.leaves[slot].is_log:
                    table, shift = _from_logs(table, strict=True)
                    log_scale, spans[slot] = log_scale + shift, _span(table)
                elif spans[slot] > _SAFE_SPAN / 2:
                    peak = table.reshape(-1, table.shape[-1]).max(axis=0)
                    peak[peak == 0] = 1
                    table, log_scale = table / peak, log_scale + np.log(peak)
                    spans[slot] = _span(table)
                span += spans[slot]
                tables.append(table.reshape(shape))
            if span > _SAFE_SPAN + 50:
                raise _NeedsLogs
            spans.append(span)
            if len(tables) == 1:
                results[at] = tables[0].sum(axis=0) if sums else tables[0]
            else:
                results[at] = np.einsum("i...,i...->...", *tables) if sums else tables[0] * tables[1]
        return results.popitem()[1], log_scale

    def _run_in_logs(self, hard: Mapping[int, Index], soft: Mapping[int, np.ndarray]) -> np.ndarray:
        """Slower, for tables whose entries differ by more than float64 can span."""
        results: dict[int, np.ndarray] = {}
        with np.errstate(divide="ignore"):
            for at, (operands, sums, _) in enumerate(self.steps, start=len(self.leaves)):
                check_time()
                total = np.zeros(1)
                for slot, shape in operands:
                    table = results.pop(slot) if slot in results else self._load(slot, hard, soft)
                    total = total + (
                        table if slot >= len(self.leaves) or self.leaves[slot].is_log else np.log(table)
                    ).reshape(shape)
                results[at] = np.logaddexp.reduce(total, axis=0) if sums else total
        return results.popitem()[1]


def _leaf(factor: Factor, free: list[int], sizes: Mapping[int, int]) -> _Leaf:
    observed = [variable for variable in factor.scope if variable not in free]
    table = factor.table.transpose([factor.scope.index(variable) for variable in (*free, *observed)])
    strides, stride = [], 1
    for variable in reversed(observed):
        strides.append((variable, stride))
        stride *= sizes[variable]
    return _Leaf(
        np.ascontiguousarray(table).reshape(*table.shape[: len(free)], stride), factor.is_log, tuple(strides), None
    )


def _span(table: np.ndarray) -> float:
    """The largest absolute logarithm of a positive entry, in a table with none above 1."""
    return -math.log(table.min(where=table > 0, initial=1.0))


def _from_logs(logs: np.ndarray, strict: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A table scaled so that each row peaks at 1, and the logarithm of the scale."""
    peak = np.nan_to_num(logs.reshape(-1, logs.shape[-1]).max(axis=0), neginf=0.0)
    if strict and ((logs - peak < -_SAFE_SPAN) & (logs > -np.inf)).any():
        raise _NeedsLogs
    return np.exp(logs - peak), peak
