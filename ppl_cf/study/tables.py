"""Check users' tables against a graph, and count their rows."""

import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_cf.data.frames import as_frame, name_key
from ppl_cf.data.rows import count_rows
from ppl_cf.errors import DataError, listing, suggestion
from ppl_cf.graphs.dagitty import Drawing
from ppl_cf.graphs.diagram import Diagram, Names, diagram_of_drawing
from ppl_cf.study.labels import Levels, declared_column, read_levels
from ppl_cf.study.samples import MISSING, Sample

# Shares say nothing of the sample's size. They are held to the graph as strictly as this many rows would be.
ROWS_OF_SHARES = 1e6
_BINARY = Levels((0.0, 1.0))


@dataclass(frozen=True)
class Sampling:
    """What a user says of how the tables came about: the arguments of `Study`, as yet unchecked."""

    weights: Hashable | None
    survey_weights: Hashable | None
    missing: Mapping[str, str] | None
    selected_share: float | None
    states: Mapping[str, Sequence[Any]] | None


class _Source(NamedTuple):
    title: str
    randomised: Names
    frame: pd.DataFrame


def read_tables(
    drawing: Drawing, data: Any, experiments: Mapping[Any, Any] | None, sampling: Sampling
) -> tuple[Diagram, dict[str, Levels], list[Sample]]:
    """The diagram over all that has values, those values, and the counted tables."""
    states = _by_node("states", sampling.states, drawing, "{'Y': [0, 1]}")
    missing = _by_node("missing", sampling.missing, drawing, "{'Y': 'R'}")
    indicators = {name: _node("missing", node, drawing.nodes) for name, node in missing.items()}
    flags = drawing.selected | set(indicators.values())  # 0 or 1, and in need of no column
    diagram = diagram_of_drawing(drawing).without(drawing.latent - flags - states.keys())
    measured = [name for name in diagram.parents if name in flags or name not in drawing.latent]
    for name, node in indicators.items():
        _node("missing", name, [other for other in measured if other != node])

    named = {"weights": sampling.weights, "survey_weights": sampling.survey_weights}
    weighting = {argument: name_key(name) for argument, name in named.items() if name is not None}
    sources = _sources(data, experiments, diagram, measured, weighting.values())
    _check_weighting(weighting, diagram, sources)
    _check_columns([name for name in measured if name not in flags], sources)

    levels: dict[str, Levels] = {}
    codes: list[dict[str, np.ndarray]] = [{} for _ in sources]
    for name in diagram.parents:
        holders = [at for at, source in enumerate(sources) if name in measured and name in source.frame]
        levels[name], columns = _read_variable(name, [sources[at].frame[name] for at in holders], states, name in flags)
        for at, column in zip(holders, columns, strict=True):
            codes[at][name] = column

    samples, selected = [], diagram.ordered(drawing.selected)
    for source, coded in zip(sources, codes, strict=True):
        _add_indicators(source, coded, indicators)
        sample = _counted(source, coded, weighting, len(sources) == 1)
        samples.append(_with_selection(replace(sample, indicators=indicators), selected, sampling.selected_share))
    _check_share(sampling.selected_share, samples)
    return diagram, levels, samples


def _node(argument: str, name: object, known: Collection[str]) -> str:
    found = {name_key(node): node for node in known}.get(name_key(name))
    if found is None:
        raise DataError(f"{argument} names {name!r}, which is no such variable of the graph. {suggestion(name, known)}")
    return found


def _by_node(argument: str, values: Mapping[str, Any] | None, drawing: Drawing, example: str) -> dict[str, Any]:
    if not isinstance(values, Mapping | None):
        raise DataError(f"{argument} must be a dict by variable, such as {example}; got {values!r}.")
    return {_node(argument, name, drawing.nodes): value for name, value in (values or {}).items()}


def _sources(
    data: Any, experiments: Mapping[Any, Any] | None, diagram: Diagram, measured: list[str], weights: Collection[str]
) -> list[_Source]:
    if not isinstance(experiments, Mapping | None):
        raise DataError("experiments must be a dict of tables by what was randomised, such as {'X': trial}.")
    tables: list[tuple[str, Names, Any]] = []
    if isinstance(data, list | tuple):
        tables += [(f"table {at + 1}", (), table) for at, table in enumerate(data)]
    elif data is not None:
        tables.append(("the data", (), data))
    for key, table in (experiments or {}).items():
        names = key if isinstance(key, tuple | frozenset) and key else [key]
        randomised = diagram.ordered([_node("experiments", name, measured) for name in names])
        tables.append((f"the trial of {listing(randomised)}", randomised, table))
    if not tables:
        raise DataError("A Study needs a table: pass data, experiments={'X': trial}, or both.")
    sources = []
    for title, randomised, table in tables:
        frame = as_frame(table, [*measured, *weights], title, ignore_others=True)
        if not len(frame):
            raise DataError(f"There are no rows in {title}.")
        sources.append(_Source(title, randomised, frame))
    return sources


def _check_weighting(weighting: Mapping[str, str], diagram: Diagram, sources: list[_Source]) -> None:
    for argument, name in weighting.items():
        if name in diagram.parents:
            raise DataError(f"{argument}={name!r} is a variable of the graph. Name the column of weights.")
        if not any(name in source.frame for source in sources):
            raise DataError(f"There is no column {name!r} of {argument} in any table. Add it, or check its name.")
    if len(set(weighting.values())) < len(weighting):
        raise DataError("weights and survey_weights name one column. If it counts rows, pass it only as weights.")


def _check_columns(needed: list[str], sources: list[_Source]) -> None:
    """Each variable needs a column in some table, each table one of them, and a trial those that it set."""

    def lacking(name: str, among: list[_Source]) -> DataError:
        columns = [column for source in among for column in source.frame.columns]
        phrase = next((column for column in columns if name in column.split()), None)
        hint = f'Write "{phrase}" in double quotes in the graph.' if phrase else suggestion(name, columns)
        return DataError(
            f"The node {name!r} has no column in {among[0].title if len(among) == 1 else 'any table'}. {hint} If it "
            f"was not measured, mark it in the graph: {name} [latent]."
        )

    for name in needed:
        if not any(name in source.frame for source in sources):
            raise lacking(name, sources)
    for source in sources:
        for name in source.randomised:
            if name not in source.frame:
                raise lacking(name, [source])
        if needed and not any(name in source.frame for name in needed):
            raise lacking(needed[0], [source])


def _read_variable(
    name: str, columns: list[pd.Series], states: Mapping[str, Sequence[Any]], is_flag: bool
) -> tuple[Levels, list[np.ndarray]]:
    declared = [declared_column(name, states[name])] if name in states else []
    levels, codes = read_levels(name, [*columns, *declared]) if columns or declared else (_BINARY, [])
    if is_flag and (levels.numbers != _BINARY.numbers or not levels.ordered):
        raise DataError(f"{name!r} says whether a unit or value was recorded. Code it 1 and 0, or drop its column.")
    if declared and len(levels.numbers) != len(declared[0]):
        raise DataError(f"states must list each value of {name!r} once: {levels.show_all()}.")
    if not is_flag and all(column.max() == MISSING for column in codes):
        raise DataError(f"Column {name!r} is missing in every row. Mark it in the graph: {name} [latent].")
    seen = [set(pd.unique(column).tolist()) - {MISSING} for column in codes if len(codes) > 1]
    for values in seen[1:]:
        if min(len(values), len(seen[0])) > 1 and values.isdisjoint(seen[0]):
            one, other = (", ".join(map(levels.show, sorted(side))) for side in (seen[0], values))
            raise DataError(f"{name!r} is coded {one} in one table and {other} in another. Code it one way.")
    return levels, codes[: len(columns)]


def _add_indicators(source: _Source, codes: dict[str, np.ndarray], indicators: Mapping[str, str]) -> None:
    """Give `codes` a column for each node that says where a variable was recorded."""
    for name, node in indicators.items():
        if name in codes:
            recorded = (codes[name] != MISSING).astype(np.int8)
            clashes = source.frame.index[codes.setdefault(node, recorded) != recorded]
            if len(clashes):
                raise DataError(
                    f"{node!r} must be 1 just where {name!r} was recorded, but is not in row "
                    f"{clashes[:1].tolist()[0]!r} of {source.title}. Mend that row; variables that are not always "
                    "missing together need a node each."
                )


def _counted(source: _Source, codes: dict[str, np.ndarray], weighting: Mapping[str, str], alone: bool) -> Sample:
    title, frame = source.title, source.frame
    given = {argument: _weights(title, frame[name]) for argument, name in weighting.items() if name in frame}
    repeats, survey = given.get("weights"), given.get("survey_weights")
    columns = [column - MISSING for column in codes.values()]
    if survey is None:
        distinct, counts = count_rows(columns, repeats)
        variances = counts
    else:
        survey = survey / survey.max()
        weights = survey if repeats is None else survey * repeats
        (distinct, counts), (_, variances) = count_rows(columns, weights), count_rows(columns, weights * survey)
        scale = counts.sum() / variances.sum()  # so that the counts add up to Kish's effective sample size
        counts, variances = counts * scale, variances * scale**2
    # Beside a table of counts, only a table whose rows repeat is plainly one of single units.
    if "weights" in weighting and not given and (alone or counts.max() == 1):
        raise DataError(f"There is no column {weighting['weights']!r} of weights in {title}. Add it.")

    shares = repeats is not None and not np.allclose(repeats, repeats.round(), rtol=1e-12, atol=1e-9)
    if shares:
        counts = variances = counts * (ROWS_OF_SHARES / counts.sum())
    kept = {name: column + MISSING for name, column in zip(codes, distinct, strict=True)}
    for name in source.randomised:
        if kept[name].min() == MISSING:
            raise DataError(f"{name!r} has missing values in {title}. Give the arm that each unit was assigned to.")
    return Sample(title, source.randomised, kept, counts, variances, shares)


def _weights(title: str, column: pd.Series) -> np.ndarray:
    weights = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise DataError(
            f"The weights {column.name!r} in {title} must be zero or more, but row "
            f"{column.index[bad][:1].tolist()[0]!r} has {column[bad].tolist()[0]!r}. Write it as a plain "
            "number."
        )
    if not weights.any():
        raise DataError(f"The weights {column.name!r} in {title} are all zero, so there are no rows.")
    return weights


def _with_selection(sample: Sample, marked: Names, share: float | None) -> Sample:
    """A table is selected unless its own column shows otherwise. Columns that hold nothing are then dropped."""
    selected = tuple(name for name in marked if name not in sample.codes or (sample.codes[name] == 1).all())
    kept = [name for name, codes in sample.codes.items() if name not in selected and codes.max() != MISSING]
    known = share if selected and not sample.randomised else None
    return replace(sample.marginal(kept), selected=selected, selected_share=known)


def _check_share(share: float | None, samples: list[Sample]) -> None:
    if share is None:
        return
    if not (isinstance(share, numbers.Real) and 0 < share <= 1):
        raise DataError(f"selected_share must be above 0 and at most 1, such as 0.31; got {share!r}.")
    if all(sample.selected_share is None for sample in samples):
        raise DataError(
            "selected_share is for data that hold only selected units. Mark a node in the graph, as in "
            "'Y -> S; S [selected]', and leave out the rows where it is 0."
        )
