"""Average effects in groups of rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_cf.data.columns import holds_dates, labels, numbers_if_any
from ppl_cf.effects.comparison import Contrast
from ppl_cf.effects.decisions.ratios import ratio_interval
from ppl_cf.effects.estimator import check_count
from ppl_cf.effects.fitted.posterior import Posterior
from ppl_cf.errors import DataError, QueryError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_GROUPS = 300


class GroupEffects(pd.DataFrame):
    """What `EffectModel.effects_by` returns: a DataFrame whose `plot` is a forest plot."""

    def plot(self, ax: "Axes | None" = None) -> "Axes":  # type: ignore[override]
        """Draw each group's effect with its interval."""
        from ppl_cf.plots.decisions import plot_forest  # matplotlib is slow to import

        return plot_forest(self, ax=ax, **self.attrs)


def group_rows(column: pd.Series, name: str, bins: Any) -> pd.Categorical:
    """Labels and a few numbers are groups as they are. Other numbers are cut, and gaps make one more group."""
    values = numbers_if_any(column, name)
    if np.ndim(bins) == 0:
        check_count("bins", bins, least=1)
    elif values is None:
        raise QueryError(f"Column {name!r} holds labels, so it cannot be cut at {bins!r}. Leave out bins=.")
    if values is None or (np.ndim(bins) == 0 and column.nunique() <= bins):
        groups = _by_label(column, name, values)
    elif holds_dates(column.dropna()):
        groups = _by_range(pd.Series(pd.to_datetime(values, unit="D")), name, bins)
    else:
        groups = _by_range(pd.Series(values), name, bins)
    if groups.isna().any():
        groups = groups.set_categories(pd.Index([*groups.categories, "missing"]).unique()).fillna("missing")
    groups = groups.remove_unused_categories()
    if len(groups.categories) > MAX_GROUPS:
        raise DataError(f"Column {name!r} makes {len(groups.categories):,} groups. Merge them to {MAX_GROUPS} at most.")
    return groups


def _by_label(column: pd.Series, name: str, values: np.ndarray | None) -> pd.Categorical:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Categorical(column)
    codes, spellings = labels(column, name)
    groups = pd.Categorical.from_codes(codes, list(spellings.values()))
    if values is None:
        return groups
    return groups.reorder_categories(groups[np.argsort(values)].dropna().unique().tolist())


def _by_range(values: pd.Series, name: str, bins: Any) -> pd.Categorical:
    """Between quantiles, or between the edges in `bins`. A value that fills a bin alone gets one to itself."""
    if np.ndim(bins):
        try:
            groups = pd.cut(values, bins, include_lowest=True)
        except (TypeError, ValueError) as error:
            raise QueryError(f"bins must be a count, or rising edges for {name!r}: {error}") from None
        if (outside := values[groups.isna()].dropna()).size:
            raise QueryError(f"Column {name!r} reaches {outside.iloc[0]}, outside the bins. Widen them.")
        return pd.Categorical(groups)
    places = ((values.rank() - 0.5) / values.count() * bins) // 1
    ends = values.groupby(places).agg(["min", "max"])
    names = [" to ".join(dict.fromkeys(pair)) for pair in _shown(ends)]
    return pd.Categorical(places).rename_categories(names)


def _shown(ends: pd.DataFrame) -> list[list[str]]:
    """With as few digits as tell the bins apart."""
    if ends.dtypes.iloc[0].kind == "M":
        days = ends.apply(lambda end: end.dt.round("D"))
        return (ends if days.duplicated().any() else days).astype(str).to_numpy().tolist()
    for digits in range(3, 18):
        shown = ends.map(_number, digits=digits)
        if not shown.duplicated().any():
            break
    return shown.to_numpy().tolist()


def _number(value: float, digits: int) -> str:
    return f"{value:.0f}" if 10**digits <= 2 * abs(value) < 1e15 else f"{value:.{digits}g}"


def group_effects(
    posterior: Posterior, comparison: Contrast, groups: pd.Categorical, ratio: bool, prob: float
) -> GroupEffects:
    member = groups.codes == np.arange(len(groups.categories))[:, None]
    mixtures = comparison.pair if ratio else comparison.contrast[None]
    draws = posterior.averages(comparison.x, comparison.novelty, mixtures, member * comparison.weight)
    if ratio:
        effect, lower, upper = ratio_interval(draws, posterior.outcome, prob)
    else:
        effect, lower, upper = posterior.interval(draws[0], comparison.contrast, prob)
    return GroupEffects({"effect": effect, "lower": lower, "upper": upper, "rows": member.sum(1)}, groups.categories)
