"""Refuse tables on which any model would be confidently wrong."""

import numpy as np
import pandas as pd

from ppl_cf.data.columns import numbers
from ppl_cf.data.rows import group, number_rows
from ppl_cf.effects.tables.covariates import Covariates, Numeric
from ppl_cf.errors import DataError, listing

MIN_CLUSTERS = 4  # in each arm: with fewer, how far clusters differ cannot be told
_LEAST_SURPRISE = 20.0  # nats: chance alone passes this in one table of 500 million
_LEAST_REPEATED = 0.05  # of the distinct rows: fewer repeats hardly narrow an interval
_MOST_MIXED = 0.02  # of the rows: a few slips do not make the arms comparable
# Residuals of an outcome that is computed from covariates, over its spread: to the last digit, or after rounding.
_EXACT, _ROUNDED = 1e-6, 0.015
_SAMPLE = 5000


def check_table(
    frame: pd.DataFrame,
    encoding: Covariates,
    x: np.ndarray,
    arm: np.ndarray,
    y: np.ndarray,
    cluster: np.ndarray | None,
    chosen: bool,
) -> None:
    """`chosen` says that the user listed the covariates."""
    values = {name: number_rows(x[span], len(y)) for name, span in encoding.spans().items()}
    for name, value in values.items():
        if _constant_within(arm, value) and value.max() == arm.max():
            raise DataError(f"Column {name!r} only repeats the treatment, so the arms cannot be compared. Drop it.")
    _check_outcome_is_free(frame, encoding, y, chosen)
    if cluster is None:
        _check_repeats(group(values.values(), len(y))[0], arm, pd.factorize(y)[0])
    elif (fewest := np.bincount(arm[group([arm, cluster], len(y))[1]]).min()) < MIN_CLUSTERS:
        raise DataError(
            f"An arm has rows in only {fewest} of the clusters, and needs {MIN_CLUSTERS} for an interval. If the "
            "treatment varies within clusters, leave out cluster= and keep that column as a covariate."
        )
    for name, value in values.items():
        # Rows of one cluster are no independent evidence, so each cluster counts once for each of its values.
        rows = np.arange(len(y)) if cluster is None else group([cluster, value, arm], len(y))[1]
        if _treatment_never_varies(value[rows], arm[rows]):
            raise DataError(
                f"The treatment never varies among rows with the same {name!r}, so its effect cannot be told from "
                f"that of {name!r}. If whole groups were assigned together, pass cluster={name!r}. If {name!r} "
                "decided the treatment, no like rows were treated differently, and this table cannot give the effect."
            )


def _constant_within(values: np.ndarray, groups: np.ndarray) -> bool:
    return not _mixed(values, groups).any()


def _mixed(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group, whether its rows differ in `values`."""
    example = np.empty(groups.max() + 1, dtype=values.dtype)
    example[groups] = values
    return np.bincount(groups, values != example[groups]) > 0


def _chance_of_agreeing(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """That so many rows, drawn at random, all have the same value."""
    counts, multiplicity = np.unique(np.bincount(values), return_counts=True)
    distinct, place = np.unique(sizes, return_inverse=True)
    return ((counts / len(values)) ** distinct[:, None] @ multiplicity)[place].clip(1e-300, 1)


def _treatment_never_varies(groups: np.ndarray, arm: np.ndarray) -> bool:
    sizes, mixed = np.bincount(groups), _mixed(arm, groups)
    grouped = np.bincount(arm, sizes[groups] > 1) / np.bincount(arm)
    if sizes[mixed].sum() > _MOST_MIXED * len(arm) or grouped.min() < 0.5:
        return False
    return -np.log(_chance_of_agreeing(arm, sizes[~mixed])).sum() > _LEAST_SURPRISE


def _check_repeats(covariates: np.ndarray, arm: np.ndarray, y: np.ndarray) -> None:
    """Rows may be equal by chance. But then rows that are equal in one part often differ in the rest."""
    whole, examples = group([covariates, arm, y], len(y))
    repeated = np.count_nonzero(np.bincount(whole) > 1)
    if repeated < _LEAST_REPEATED * len(examples):
        return
    response, cell = group([arm, y], len(y))[0], group([covariates, arm], len(y))[0]
    # Outcomes are no test where each cell has one of its own, as in a table without noise.
    for part, rest in [(covariates, response), (y, cell)][: 2 if y.max() > 2 * cell.max() + 2 else 1]:
        sizes = np.bincount(part)
        expected = (1 - _chance_of_agreeing(rest, sizes)).sum()
        if expected > _LEAST_SURPRISE and np.count_nonzero(_mixed(rest, part)) < 0.1 * expected:
            raise DataError(
                f"{len(y) - len(examples):,} of the {len(y):,} rows repeat another, far more than chance explains, as "
                "after a join. They would count as fresh evidence. Remove them with drop_duplicates(), or pass "
                "cluster= with a column that names the unit."
            )


def _check_outcome_is_free(frame: pd.DataFrame, encoding: Covariates, y: np.ndarray, chosen: bool) -> None:
    """Refuse covariates whose sum or product is the outcome: one of them was measured afterwards."""
    some = np.linspace(0, len(y) - 1, min(len(y), _SAMPLE)).astype(int)
    names = np.array([column.name for column in encoding.columns if isinstance(column, Numeric)])
    x = np.array([numbers(frame[name].iloc[some], name) for name in names]).reshape(len(names), len(some))
    y, culprits = y[some], [str(name) for name, values in zip(names, x, strict=True) if np.array_equal(values, y[some])]
    if culprits:
        raise DataError(f"Column {culprits[0]!r} is a copy of the outcome, which would hide any effect. Drop it.")
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = (x, y), (np.log(x), np.log(y))
    for values, target in scales:
        used = _fixing_columns(
            values[:, np.isfinite(target)], target[np.isfinite(target)], _EXACT if chosen else _ROUNDED
        )
        if len(used):
            raise DataError(
                f"The outcome can be computed from {listing(names[used].tolist())}, whatever the treatment, which "
                "would hide any effect. Drop the columns that were measured after the treatment, or list the others "
                "in covariates=."
            )


def _fixing_columns(x: np.ndarray, y: np.ndarray, tolerance: float) -> np.ndarray:
    """The columns of which `y` is a linear function, if it is one."""
    usable = np.flatnonzero(np.isfinite(x).sum(1) > 0.8 * len(y))
    complete = np.isfinite(x[usable]).all(0)
    x, y = x[usable][:, complete], y[complete]
    if len(np.unique(y)) < 2 or len(np.unique(x, axis=1).T) < 2 * len(x) + 10:
        return usable[:0]
    x, y = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-300), (y - y.mean()) / y.std()
    weights = np.linalg.lstsq(x @ x.T, x @ y)[0]
    exact = np.abs(y - weights @ x).mean() < tolerance * np.abs(y - np.median(y)).mean()
    return usable[exact & (np.abs(weights) > _ROUNDED)]
