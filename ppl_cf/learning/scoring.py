"""Score mechanisms on rows that they were not fitted to, and test their noise for dependence on other columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import chdtrc, kolmogorov, ndtr, ndtri
from torch import Tensor

from ppl_cf.errors import DataError
from ppl_cf.graphs.diagram import Diagram
from ppl_cf.isolation import isolated
from ppl_cf.learning.check import Check, Dependence, Score
from ppl_cf.learning.model import LearnedColumn, LearnedModel
from ppl_cf.learning.table import as_matrix, complete_rows, read_like
from ppl_cf.regression.families import Family, Hurdle, Unordered, Warped

_ROWS_TESTED = 20_000
_FEWEST_ROWS = 10  # with a value, for a test of it to be trusted
_EXACT = 1 - 1e-8  # a column that its parents explain this well has no noise to test
_LEVELS = np.linspace(0, 1, 41)
_MOST_LABELS = 8  # of a column's labels, the commonest are tested


class Scorer:
    """Holds the columns, with NaN for gaps."""

    def __init__(self, columns: Mapping[str, np.ndarray], parents: Mapping[str, tuple[str, ...]], labelled: set[str]):
        self.columns, self.diagram, self.rng = columns, Diagram(parents), np.random.default_rng(0)
        self.curves = {name: _curves(values, name in labelled) for name, values in columns.items()}

    def score(self, variable: LearnedColumn, rows: np.ndarray, parameters: Sequence[Tensor]) -> Score:
        """Given the family's parameters at some rows."""
        name, family, count = variable.name, variable.regression.family, len(rows)
        left_out = len(self.columns[name]) - len(complete_rows(self.columns, (name, *variable.parents)))
        tested = self.rng.permutation(count)[:_ROWS_TESTED]
        rows, parameters = rows[tested], [parameter[tested] for parameter in parameters]
        values = torch.from_numpy(self.columns[name][rows])
        spare, explained = self.rng.standard_normal(len(rows)), _explained(family, parameters, values)
        noise = spare if explained > _EXACT else family.noise(parameters, values, torch.from_numpy(spare)).numpy()
        ranks = np.sort(ndtr(noise))
        gap = np.abs(ranks - (np.arange(len(rows)) + 0.5) / len(rows)).max()

        # Each column is taken as what the parents do not explain of it, so a flaw in the mechanism blames no column.
        features = variable.regression.features(as_matrix(self.columns, variable.parents, rows)).numpy()
        known = np.hstack([features, *(np.nan_to_num(self.curves[parent][rows]) for parent in variable.parents)])
        unrelated = self.diagram.parents.keys() - self.diagram.descendants([name]) - set(variable.parents)
        if not variable.parents:  # two roots would each name the other
            unrelated -= {other for other in unrelated if not self.diagram.parents[other] and other > name}
        own = _curves(noise, is_labels=False)[:, :2]
        return Score(
            name,
            "constant" if np.isnan(explained) else _describe(family),
            count,
            left_out,
            explained,
            float(family.log_prob(parameters, values).mean()),
            ranks.searchsorted(_LEVELS, side="right") / len(rows) - _LEVELS,
            float(gap),
            float(kolmogorov(gap * np.sqrt(len(rows)))),
            self._dependence(own, variable.parents, rows, np.ones((len(rows), 1))),
            self._dependence(own, self.diagram.ordered(unrelated), rows, known),
        )

    def _dependence(self, noise: np.ndarray, names: Sequence[str], rows: np.ndarray, known: np.ndarray) -> Dependence:
        """Tests of the covariances left after regressing both sides on what is known (Shah and Peters, 2020)."""
        if not names:
            return Dependence()
        strengths, axes = np.linalg.eigh(known.T @ known)
        kept = np.flatnonzero(strengths > 1e-10 * strengths[-1])[-len(rows) // 4 :]
        basis = known @ (axes[:, kept] / np.sqrt(strengths[kept]))
        noise, found = noise - basis @ (basis.T @ noise), []
        for name in names:
            curves = self.curves[name][rows]
            is_seen = ~np.isnan(curves)
            curves = np.nan_to_num(curves)
            left = (curves - basis @ (basis.T @ curves)) * is_seen
            left = left[:, ((left**2).sum(0) > 1e-6 * (curves**2).sum(0)) & (is_seen.sum(0) >= _FEWEST_ROWS)]
            if not left.shape[1]:
                continue
            products = (noise[:, :, None] * left[:, None]).reshape(len(rows), -1)
            weights, _, freedom, _ = np.linalg.lstsq(products.T @ products, products.sum(0), rcond=1e-9)
            statistic = products.sum(0) @ weights * (1 - len(kept) / len(rows))
            correlations = products.sum(0) / np.outer(*(np.linalg.norm(each, axis=0) for each in (noise, left))).ravel()
            p_value = min(float(chdtrc(freedom, statistic)) * len(names), 1.0)
            found.append(Dependence(name, float(np.abs(correlations).max()), p_value))
        return min(found, key=lambda each: (each.p_value, -each.strength), default=Dependence())


def check_on(model: LearnedModel, data: Any) -> Check:
    """Score a model on new rows."""
    columns = read_like(data, {variable.name: variable.labels for variable in model.variables})
    scorer = Scorer(columns, {variable.name: variable.parents for variable in model.variables}, set(model.states))
    scores = []
    with isolated():
        for variable in model.variables:
            rows = complete_rows(columns, (variable.name, *variable.parents))
            if len(rows) < _FEWEST_ROWS:
                raise DataError(
                    f"Only {len(rows)} rows have {variable.name!r} and its parents; a check needs {_FEWEST_ROWS}. "
                    "Give more rows, or none to check the table that the model was learned from."
                )
            parameters = variable.regression.central(as_matrix(columns, variable.parents, rows))
            scores.append(scorer.score(variable, rows, parameters))
    return Check(tuple(scores))


def _curves(values: np.ndarray, is_labels: bool) -> np.ndarray:
    """A few centred functions of a column, by row and function, in which no wild row can dominate."""
    seen = ~np.isnan(values)
    _, places, counts = np.unique(values[seen], return_inverse=True, return_counts=True)
    if is_labels:
        found = 1.0 * (places[:, None] == np.argsort(-counts, kind="stable")[:_MOST_LABELS])
    else:
        ranks = ((counts.cumsum() - counts / 2) / counts.sum())[places]
        found = np.column_stack([ndtri(ranks), np.abs(ndtri(ranks)), np.cos(3 * np.pi * ranks)])
    curves = np.full((len(values), found.shape[1]), np.nan)
    curves[seen] = found - found.mean(axis=0) if len(counts) > 1 else 0
    return curves


def _explained(family: Family, parameters: Sequence[Tensor], values: Tensor) -> float:
    """One less the ratio of squared errors with and without the parents. For labels, those of their chances."""
    if isinstance(family, Unordered):
        expected = family.probabilities(parameters)
        values = (values[:, None] == torch.arange(expected.shape[1])).double()
    elif family.is_discrete:
        expected = family.mean(parameters)
    else:  # the far tails, where a fit knows least, are left out
        expected = family.quantile(parameters, (torch.arange(16.0)[:, None] + 0.5) / 16).mean(0)
    total = float((values - values.mean(0)).square().sum())
    return 1 - float((values - expected).square().sum()) / total if (values != values[0]).any() else np.nan


def _describe(family: Family) -> str:
    if isinstance(family, Hurdle):
        return f"{_describe(family.inner)}, or {family.at:g}"
    if isinstance(family, Warped):
        return "share" if len(family.warp.ends) == 2 else "amount" if family.warp.ends == (0,) else "continuous"
    return type(family).__name__.lower()
