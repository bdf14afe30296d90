"""All distributions over response functions, in as few coordinates as some responses need.

A list of whole response functions is doubly exponential in the number of parents. But the data and the query
each read only a few cells at once. It is enough to keep the joint distributions of the cliques of a junction
tree over the cells: tables that agree where they overlap always extend to one distribution over whole
functions.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from scipy import sparse

from ppl_cf.bounds.likelihood import ConcaveLikelihood
from ppl_cf.bounds.responses import Cell, Response, too_large
from ppl_cf.graphs.ordering import quick_ordering

MAX_COORDINATES = 150_000
MAX_OVERLAP = 1500  # solvers slow down sharply with the size of the table that two cliques share
MAX_NONZEROS = 5_000_000


class Polytope:
    """The vectors `q >= 0` with `equalities @ q == totals`, which leave out `forbidden` responses."""

    def __init__(
        self, responses: Iterable[Response], sizes: Mapping[str, int], forbidden: Collection[Response] = ()
    ) -> None:
        separators = _eliminate({tuple(cell for cell, _ in r) for r in (*responses, *forbidden)}, sizes)
        self._rank = {cell: at for at, cell in enumerate(separators)}
        self._home: dict[Cell, tuple[tuple[Cell, ...], np.ndarray]] = {}
        size = 0
        for cell, separator in separators.items():
            if cell not in self._home:
                shape = [sizes[name] for name, _ in (cell, *separator)]
                if size + math.prod(shape) > MAX_COORDINATES or len(shape) > 32:
                    raise too_large(sorted({name for name, _ in (cell, *separator)}))
                self._home[cell] = (cell, *separator), size + np.arange(math.prod(shape)).reshape(shape)
                size += math.prod(shape)
            # A clique that lies inside its child's needs no table of its own.
            if separator and len(separators[separator[0]]) == len(separator) - 1:
                self._home.setdefault(separator[0], self._home[cell])

        rows: list[np.ndarray] = [np.zeros(0, dtype=int)]
        columns, signs = rows.copy(), [np.zeros(0)]
        totals: list[float] = []
        for cell, separator in separators.items():
            sides = [self._home[cell], *(self._home[parent] for parent in separator[:1])]
            if len(sides) == 2 and sides[0] is sides[1]:
                continue
            count = math.prod(sizes[name] for name, _ in separator)
            if count > MAX_OVERLAP:
                raise too_large(sorted({name for name, _ in (cell, *separator)}))
            for sign, (cells, table) in zip((1.0, -1.0), sides, strict=False):
                columns.append(np.moveaxis(table, [*map(cells.index, separator)], range(len(separator))).ravel())
                rows.append(len(totals) + np.arange(count).repeat(table.size // count))
                signs.append(np.full(table.size, sign))
            totals += [0.0] * count if separator else [1.0]
        entries = np.concatenate(signs), (np.concatenate(rows), np.concatenate(columns))
        self.equalities, self.totals = sparse.csr_array(entries, shape=(len(totals), size)), np.array(totals)
        self._size = size
        self._allowed: np.ndarray | None = None
        if forbidden:
            self._forbid(forbidden)

    @property
    def size(self) -> int:
        return self.equalities.shape[1]

    @property
    def has_points(self) -> bool:
        """False if some variable is forbidden every value."""
        return bool((abs(self.equalities).sum(axis=1) > 0).all())

    def random_point(self, generator: np.random.Generator) -> np.ndarray:
        """A point well inside."""
        identity = sparse.eye_array(self.size, format="csr")
        pulls = 0.1 + generator.exponential(size=self.size)
        return ConcaveLikelihood(self.equalities, self.totals, identity, pulls).maximise(accuracy=1e-9)[0]

    def rows(self, responses: Sequence[Response]) -> sparse.csr_array:
        """The matrix that takes a point to the probabilities of responses."""
        columns, entries = [np.zeros(0, dtype=int)], 0
        for response in responses:
            codes = dict(response)
            cells, table = self._home[min(codes, key=self._rank.__getitem__)]
            columns.append(table[tuple(codes.get(cell, slice(None)) for cell in cells)].ravel())
            entries += len(columns[-1])
            if entries > MAX_NONZEROS:
                raise too_large(sorted({name for name, _ in cells}))
        starts = np.cumsum([len(column) for column in columns])
        matrix = sparse.csr_array((np.ones(entries), np.concatenate(columns), starts), (len(responses), self._size))
        return matrix if self._allowed is None else matrix[:, self._allowed]

    def _forbid(self, responses: Collection[Response]) -> None:
        """Drop forbidden coordinates and those that they force to zero, so that the rest have an interior."""
        allowed = self.rows(list(responses)).sum(axis=0) == 0
        plus, minus = self.equalities.maximum(0), (-self.equalities).maximum(0)
        while True:
            dead = (plus @ allowed == 0) | ((minus @ allowed == 0) & (self.totals == 0))
            remaining = allowed & ((plus + minus).T @ dead == 0)
            if (remaining == allowed).all():
                break
            allowed = remaining
        kept = np.flatnonzero(~dead | (self.totals > 0))
        self._allowed = np.flatnonzero(allowed)
        self.equalities, self.totals = self.equalities[kept][:, self._allowed], self.totals[kept]


def _eliminate(scopes: Collection[tuple[Cell, ...]], sizes: Mapping[str, int]) -> dict[Cell, tuple[Cell, ...]]:
    """Cells in a greedy order of elimination, each with its remaining neighbours in that order."""
    cells = sorted({cell for scope in scopes for cell in scope})
    number = {cell: at for at, cell in enumerate(cells)}
    numbered = [[number[cell] for cell in scope] for scope in scopes]
    ordering = quick_ordering(numbered, {at: sizes[name] for at, (name, _) in enumerate(cells)}, MAX_COORDINATES)
    if ordering.largest > MAX_COORDINATES:
        raise too_large(sorted({cells[at].name for at in ordering.neighbours[-1]}))
    rank = {at: turn for turn, at in enumerate(ordering.variables)}
    return {
        cells[at]: tuple(cells[other] for other in sorted(near, key=rank.__getitem__))
        for at, near in zip(ordering.variables, ordering.neighbours, strict=True)
    }
