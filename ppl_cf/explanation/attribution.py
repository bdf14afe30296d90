"""Which noise made a target what it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ppl_cf.errors import ModelError, QueryError, TooLargeError, listing, suggestion
from ppl_cf.explanation.ranking import root_cause_scores
from ppl_cf.explanation.setting import abduct, affordable_runs, assumptions, sites_read, upstream
from ppl_cf.explanation.shapley import runs_for_contributions
from ppl_cf.explanation.shares import BLOCKS, exact_shares, sampled_shares
from ppl_cf.inference.asking.abduction import Abduction
from ppl_cf.inference.task import Request
from ppl_cf.language.question import Question
from ppl_cf.results.report import Block, Report
from ppl_cf.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Budgets, in visits to a site: see `affordable_runs`.
_EXACT_VISITS, _SAMPLED_VISITS, MAX_VISITS = 2**24, 2**23, 2**33
_MOST_UNITS = 4096  # for one row, by default
_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Report):
    """Shapley shares of a target, as `SCM.attribute` gives them.

    Attributes
    ----------
    shares, mcse : Series, or DataFrame for a table
        Each random site's share, and its Monte Carlo error. A site that cannot reach the target has 0.
    baseline : float
        The target's usual mean.
    total : float, or Series for a table
        What the shares sum to: the target's value less the baseline, or its variance.
    ranking : list of str
        The sites, likeliest root cause first. For the variance, largest share first.
    """

    target: str
    text: str
    shares: pd.Series | pd.DataFrame
    mcse: pd.Series | pd.DataFrame
    baseline: float
    ranking: list[str]
    is_exact: bool
    of_variance: bool
    assumptions: tuple[str, ...]
    _parents: dict[str, list[str]]  # of the sites that can reach the target

    @property
    def total(self) -> float | pd.Series:
        return self.shares.sum(axis=1) if isinstance(self.shares, pd.DataFrame) else float(self.shares.sum())

    def plot(self, kind: str = "waterfall", ax: Axes | None = None) -> Axes:
        """Draw the shares as a "waterfall", or as colours on the causal "graph". For a table, their means."""
        from ppl_cf.plots.why import plot_shares_on_graph, plot_waterfall

        table = self._table()
        if kind == "graph":
            return plot_shares_on_graph(self._parents, table["share"], self._title(self.target), ax)
        if kind != "waterfall":
            raise QueryError(f"There is no plot {kind!r}. {suggestion(kind, ['waterfall', 'graph'])}")
        return plot_waterfall(
            table["share"], table["mcse"], None if self.of_variance else self.baseline, self._title(self.target), ax
        )

    def _table(self) -> pd.DataFrame:
        """The shares, or their means over the rows, largest first."""
        shares, mcse = np.atleast_2d(self.shares), np.atleast_2d(self.mcse)
        # Rows that repeat were answered once, so their errors add up in full.
        distinct, counts = np.unique(mcse, axis=0, return_counts=True)
        error = np.linalg.norm(distinct * counts[:, None], axis=0) / len(mcse)
        table = pd.DataFrame({"share": shares.mean(axis=0), "mcse": error}, index=self.shares.keys())
        return table.sort_values("share", key=abs, ascending=False, kind="stable")

    def _title(self, subject: str) -> str:
        return f"Shares of {'the variance of ' * self.of_variance}{subject}"

    def _report(self) -> tuple[str, list[Block]]:
        table = self._table().loc[lambda table: table.index.isin(self._parents)]
        total = table["share"].sum()
        table = table.round(12 - int(np.log10(table["share"].abs().sum() or 1))) + 0.0  # rounding errors show as 0
        on_average = "on average, " * isinstance(self.shares, pd.DataFrame)
        summary = f"{on_average}{self.baseline + total:.5g}, against a usual {self.baseline:.5g}"
        blocks: list[Block] = [f"variance {total:.5g}" if self.of_variance else summary]
        blocks.append(table.head(_SHOWN)[["share", "mcse"] if table["mcse"].any() else ["share"]])
        if len(table) > _SHOWN:
            blocks.append(f"the other {len(table) - _SHOWN:,} sites come to {table['share'].iloc[_SHOWN:].sum():.3g}")
        if not self.of_variance and self.ranking:
            blocks.append(f"likeliest root causes: {', '.join(self.ranking[:3])}")
        blocks += ["exact"] * self.is_exact
        return self._title(self.text), [*blocks, *(f"assumes {assumption}" for assumption in self.assumptions)]


def attribute(session: Session, question: Question, request: Request, of_variance: bool) -> Attribution:
    """Call it inside `session.run`."""
    structure, rng = session.structure, np.random.default_rng([request.seed, 2])
    sites = upstream(structure, sites_read(structure, question))
    random = [name for name, site in structure.sites.items() if site.kind == "random" and name not in structure.draws]
    players = [name for name in sites if structure.sites[name].kind == "random"]
    if not question.rows:
        raise QueryError("given has no rows. Pass at least one unit, or no given= for shares of the variance.")
    block = _block_size(session, sites, players, question.rows, request, of_variance)
    posterior = abduct(session, question, request, players, BLOCKS * block)
    if of_variance:
        _check_unobserved(posterior, players)

    found = exact_shares(question, players, posterior, of_variance, affordable_runs(structure, sites, _EXACT_VISITS))
    found = found or sampled_shares(question, players, posterior, of_variance, block, rng, request.progress_bar)
    baseline = found.value.mean() - (0 if of_variance else found.shares.sum(axis=1).mean())
    scores = found.shares[0] if of_variance else root_cause_scores(question, sites, players, posterior, rng)
    ranking = [players[at] for at in np.argsort(-scores, kind="stable")]

    def labelled(by_row: np.ndarray) -> pd.Series | pd.DataFrame:
        table = pd.DataFrame(by_row[posterior.row_of], question.index, players).reindex(columns=random, fill_value=0.0)
        return table.iloc[0].rename(None) if question.index is None else table

    return Attribution(
        question.target_text,
        question.text,
        labelled(found.shares),
        labelled(found.mcse),
        float(baseline),
        list(dict.fromkeys([*ranking, *random])),
        found.is_exact,
        of_variance,
        assumptions(session, question, posterior),
        {name: sorted(structure.causes(name) - structure.draws.keys()) for name in sites},
    )


def _block_size(
    session: Session, sites: list[str], players: list[str], rows: int, request: Request, of_variance: bool
) -> int:
    """The even number of units in each block of each row."""
    runs = 2 * rows * (runs_for_contributions(len(players)) + of_variance * len(players))
    units = request.num_samples or min(affordable_runs(session.structure, sites, _SAMPLED_VISITS) // runs, _MOST_UNITS)
    block = 2 * max(units // BLOCKS // 2, 1)
    if (needed := BLOCKS * block * runs) > (limit := affordable_runs(session.structure, sites, MAX_VISITS)):
        raise TooLargeError(
            f"Shares for {rows:,} rows and {len(players):,} random sites need {needed:,} runs of the model; the limit "
            f"is {limit:,}. Pass fewer rows, or a smaller num_samples."
        )
    return block


def _check_unobserved(posterior: Abduction, players: list[str]) -> None:
    if seen := [name for name in players if name in posterior.values or name in posterior.problem.observed]:
        raise ModelError(
            f"The model's own observations bear on {listing(seen)}, so it has no usual variance to share out. Call "
            "it without them, and pass what they taught as posterior_samples."
        )
