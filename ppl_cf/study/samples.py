"""Users' tables to counts of distinct rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_cf.data.frames import as_frame
from ppl_cf.data.rows import count_rows, group
from ppl_cf.errors import DataError, listing, suggestion
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.study.labels import Levels, read_levels

# Shares say nothing of the sample's size. They are held to the graph as strictly as this many rows would be.
ROWS_OF_SHARES = 1e6


@dataclass(frozen=True, eq=False)
class Sample:
    """The distinct rows of one table, and how often each occurs."""

    title: str
    randomised: Names
    codes: Mapping[str, np.ndarray]
    counts: np.ndarray
    shares: bool = False  # the weights were probabilities or percentages, not counts

    def grouped(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's group by these variables, and one row of each group."""
        return group((self.codes[name] for name in names), len(self.counts))

    def marginal(self, names: Sequence[str]) -> "Sample":
        groups, examples = self.grouped(names)
        codes = {name: self.codes[name][examples] for name in names}
        return Sample(self.title, self.randomised, codes, np.bincount(groups, self.counts), self.shares)

    def totals(self, names: Sequence[str]) -> np.ndarray:
        """For each row, the count of all rows that agree with it on these variables."""
        groups, _ = self.grouped(names)
        return np.bincount(groups, self.counts)[groups]

    def natural(self, names: Sequence[str]) -> Names:
        """Those of the variables that were recorded and left to take their own values."""
        return tuple(name for name in names if name in self.codes and name not in self.randomised)


def read_samples(
    diagram: Diagram, data: Any, weights: Hashable | None, experiments: Mapping[Any, Any] | None
) -> tuple[dict[str, Levels], list[Sample]]:
    """Check and count the observational table and the trials."""
    if experiments is not None and not isinstance(experiments, Mapping):
        raise DataError("experiments must be a dict of tables by what was randomised, such as {'X': trial}.")
    sources: list[tuple[str, Names, Any]] = [] if data is None else [("the data", (), data)]
    for key, table in (experiments or {}).items():
        randomised = _randomised(key, diagram)
        sources.append((f"the trial of {listing(randomised)}", randomised, table))
    if not sources:
        raise DataError("A Study needs a table: pass data, experiments={'X': trial}, or both.")

    weight = None if weights is None else _column_name(weights)
    if weight in diagram.parents:
        raise DataError(f"weights={weight!r} is a variable of the graph. Name the column of counts.")
    tables = [_columns(title, table, diagram, randomised, weight) for title, randomised, table in sources]
    levels: dict[str, Levels] = {}
    codes: list[dict[str, np.ndarray]] = [{} for _ in tables]
    for name in diagram.parents:
        holders = [at for at, table in enumerate(tables) if name in table]
        if not holders:
            raise DataError(f"The node {name!r} has no column in any table. Add it, or mark it: {name} [latent].")
        levels[name], columns = read_levels(name, [tables[at][name] for at in holders])
        _check_overlap(name, levels[name], columns)
        for at, coded_column in zip(holders, columns, strict=True):
            codes[at][name] = coded_column

    samples = []
    for (title, randomised, _), table, coded in zip(sources, tables, codes, strict=True):
        column = table.get(weight) if weight is not None else None
        sample = _counted(title, randomised, coded, column)
        # Beside a table of counts, only a table whose rows repeat is plainly one of single units.
        if weight is not None and column is None and (len(tables) == 1 or sample.counts.max() == 1):
            raise DataError(f"There is no column {weight!r} of weights in {title}. Add it, or check its name.")
        samples.append(sample)
    if weight is not None and not any(weight in table for table in tables):
        raise DataError(f"No table has a column {weight!r} of weights. Check its name.")
    return levels, samples


def _column_name(label: Hashable) -> str:
    return str(label).strip().lstrip("\ufeff")


def _randomised(key: Any, diagram: Diagram) -> Names:
    names = [_column_name(name) for name in (key if isinstance(key, tuple | frozenset) else [key])]
    for name in names or [""]:
        if name not in diagram.parents:
            raise DataError(
                f"experiments names {name!r}, which is no observed variable of the graph. "
                f"{suggestion(name, diagram.parents)}"
            )
    return diagram.ordered(names)


def _columns(title: str, table: Any, diagram: Diagram, randomised: Names, weight: str | None) -> dict[str, pd.Series]:
    wanted = [*diagram.parents, *([] if weight is None else [weight])]
    frame = as_frame(table, wanted, title, ignore_others=True)
    if not len(frame):
        raise DataError(f"There are no rows in {title}.")
    names = list(frame.columns)
    columns = {name: frame[name] for name in names if name in wanted}
    # A trial may leave out whatever is no cause of what it records.
    recorded = [name for name in columns if name != weight]
    needed = diagram.randomised(randomised).ancestors([*randomised, *recorded])
    for name in diagram.parents:
        if name not in columns and (not randomised or name in needed):
            phrase = next((other for other in names if name in other.split()), None)
            hint = f'Write "{phrase}" in double quotes in the graph.' if phrase else suggestion(name, names)
            raise DataError(
                f"The node {name!r} has no column in {title}. {hint} If it was not measured, mark it in the "
                f"graph: {name} [latent]."
            )
    return columns


def _check_overlap(name: str, levels: Levels, columns: list[np.ndarray]) -> None:
    if len(columns) > 1:
        seen = [set(np.flatnonzero(np.bincount(column)).tolist()) for column in columns]
        for values in seen[1:]:
            if min(len(values), len(seen[0])) > 1 and values.isdisjoint(seen[0]):
                one, other = (", ".join(map(levels.show, sorted(side))) for side in (seen[0], values))
                raise DataError(f"{name!r} is coded {one} in one table and {other} in another. Code it one way.")


def _counted(title: str, randomised: Names, codes: dict[str, np.ndarray], column: pd.Series | None) -> Sample:
    distinct, counts = count_rows(list(codes.values()), None if column is None else _weights(title, column))
    shares = bool(counts.sum() < 100.5 and not np.allclose(counts, counts.round(), rtol=0, atol=1e-9))
    if shares:
        counts *= ROWS_OF_SHARES / counts.sum()
    return Sample(title, randomised, dict(zip(codes, distinct, strict=True)), counts, shares)


def _weights(title: str, column: pd.Series) -> np.ndarray:
    weights = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise DataError(
            f"The weights {column.name!r} in {title} must be counts of zero or more, but row "
            f"{column.index[bad][:1].tolist()[0]!r} has {column[bad].tolist()[0]!r}. Write it as a plain "
            "number."
        )
    if not weights.any():
        raise DataError(f"The weights {column.name!r} in {title} are all zero, so there are no rows.")
    return weights
