"""Counterfactuals from a graph and discrete data."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import networkx as nx
import numpy as np
import pandas as pd

from ppl_cf.bounds.extremes import TIME_LIMIT, check_request
from ppl_cf.errors import QueryError
from ppl_cf.graphs.diagram import read_drawing
from ppl_cf.language.parser import parse
from ppl_cf.language.question import Given, Query, Question, ask
from ppl_cf.language.terms import Term, is_event
from ppl_cf.results.bounds import Bounds
from ppl_cf.results.formula import Formula
from ppl_cf.results.report import Block, Report
from ppl_cf.study.bounding.problem import data_bounds
from ppl_cf.study.evidence import Evidence
from ppl_cf.study.formulas.derivation import formula_for
from ppl_cf.study.labels import StudyVocabulary
from ppl_cf.study.tables import Sampling, read_tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppl_cf.scm import SCM


class Study(Report):
    """A causal graph and discrete data: what they determine of a counterfactual, and what they leave open.

    Parameters
    ----------
    graph : str or networkx.DiGraph
        DAGitty text such as ``"Z -> X -> Y; X <-> Y"``. ``U [latent]``, or a networkx node with
        ``latent=True``, is hidden. With ``S [selected]``, the tables hold only units whose S is 1.
    data : DataFrame or list of DataFrame, optional
        Observational rows, or separate samples of one population with different columns. Other columns than
        the graph's are ignored. Missing values may be missing for any reason.
    weights : str, optional
        The name of a column of counts, in `data` and in the trials.
    experiments : dict of DataFrame, optional
        Trials on the same population, by the variable (or tuple of variables) that each randomised.
    assume : list of str, optional
        Events that hold for every unit, such as ``"Y(X=1) >= Y(X=0)"``.
    missing : dict of str, optional
        For a variable with missing values, the graph's node that is 1 where it was recorded.
    selected_share : float, optional
        The share of the population that is selected. Without it, any share.
    states : dict of lists, optional
        The values of a latent variable, so that queries and assumptions can name it.
    survey_weights : str, optional
        The name of a column of sampling weights. Intervals then rest on the effective sample size.

    Examples
    --------
    >>> survey = pd.DataFrame({"X": [1, 1, 0, 0], "Y": [1, 0, 1, 0], "n": [2, 998, 28, 972]})
    >>> trial = pd.DataFrame({"X": [1, 1, 0, 0], "Y": [1, 0, 1, 0], "n": [16, 984, 14, 986]})
    >>> study = cf.Study("X -> Y; X <-> Y", survey, weights="n", experiments={"X": trial})
    >>> study.bounds(cf.queries.pns("X", "Y"))
    Bounds on Y(X=1) == 1 and Y(X=0) != 1
      between 0.002 and 0.016 (sharp, by linear programme)
      sampling error is not included: see .interval()
    """

    def __init__(
        self,
        graph: str | nx.DiGraph,
        data: pd.DataFrame | Sequence[pd.DataFrame] | None = None,
        *,
        weights: Hashable | None = None,
        experiments: Mapping[Any, pd.DataFrame] | None = None,
        assume: Iterable[str] | str | None = None,
        missing: Mapping[str, str] | None = None,
        selected_share: float | None = None,
        states: Mapping[str, Sequence[Any]] | None = None,
        survey_weights: Hashable | None = None,
    ) -> None:
        drawing = read_drawing(graph)
        sampling = Sampling(weights, survey_weights, missing, selected_share, states)
        diagram, levels, samples = read_tables(drawing, data, experiments, sampling)
        self._vocabulary = StudyVocabulary(levels, drawing.latent)
        self._evidence = Evidence(diagram, levels, samples, self._read_assumptions(assume))

    @overload
    def bounds(self, target: str | Query, **options: Any) -> Bounds: ...

    @overload
    def bounds(self, target: list[Any] | tuple[Any, ...], **options: Any) -> list[Bounds]: ...

    def bounds(  # type: ignore[misc]
        self,
        target: str | Query | Sequence[str | Query],
        *,
        do: Mapping[str, Any] | None = None,
        given: Given = None,
        time_limit: float = TIME_LIMIT,
    ) -> Bounds | list[Bounds]:
        """The least and greatest mean of a target, over all models that fit the graph, data and assumptions.

        Parameters
        ----------
        target, do, given
            As for `SCM.query`, with one row of evidence. A list of targets gives a list of bounds, each on its own.
        time_limit : float
            Seconds for the global solver, where one is needed. After that the bounds are valid but not sharp.

        Raises
        ------
        RefutedError
            If the data contradict the graph or the assumptions beyond sampling error.
        TooLargeError
            If the query reads too many responses at once.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [80, 20, 40, 60]})
        >>> cf.Study("X -> Y; X <-> Y", table, weights="n").bounds("Y(X=1) - Y(X=0)")
        Bounds on Y(X=1) - Y(X=0)
          between -0.3 and 0.7 (sharp, by linear programme)
          sampling error is not included: see .interval()
        """
        if not isinstance(target, str) and isinstance(target, Sequence):
            return [self.bounds(each, do=do, given=given, time_limit=time_limit) for each in target]
        question = self._question(target, do, given, time_limit)
        bounds = data_bounds(self._evidence, question, time_limit)
        return replace(bounds, derive=partial(formula_for, self._evidence, question))

    def formula(self, target: str | Query, *, do: Mapping[str, Any] | None = None, given: Given = None) -> Formula:
        """The formula that the graph gives for the mean of a target, with `.text` and `.latex`.

        Raises
        ------
        UndeterminedError
            If none is found. It names the obstacle.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "M": [0, 1, 0, 1], "Y": [0, 1, 1, 0]})
        >>> cf.Study("X -> M -> Y; X <-> Y", table).formula("Y(X=1)")
        Formula for Y(X=1)
          Σ_{m} P(m | X=1) Σ_{x} P(x) P(Y=1 | x, m)
        """
        return formula_for(self._evidence, self._question(target, do, given))

    def posterior(
        self,
        *,
        method: str = "mcmc",
        seed: int | None = None,
        num_samples: int = 4000,
        concentration: float | None = None,
        progress_bar: bool = True,
    ) -> SCM:
        """The response-function model with posterior draws, as an `SCM` to query.

        Each set of confounded variables has a site ``theta_<names>``: the probabilities of its joint response
        functions, with a Dirichlet prior. More data never removes that prior's say inside the bounds.

        Parameters
        ----------
        method : {"mcmc", "svi"}
            Eight chains, run until they agree; or a variational fit whose draws a few exact steps then
            correct.
        seed : int, optional
            With none, it follows torch's global random state.
        num_samples : int
            The number of draws, rounded up to fill the chains.
        concentration : float, optional
            The prior's weight on each function. By default 1, or 16 / K where there are K > 16 functions.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "n": [800, 200, 400, 600]})
        >>> scm = cf.Study("X -> Y", table, weights="n").posterior(seed=0, num_samples=1000)
        >>> round(scm.query(cf.queries.pns("X", "Y")).mean, 1)
        0.5
        """
        from ppl_cf.study.posterior.drawing import fit_posterior  # bounds need no torch

        return fit_posterior(self._evidence, method, num_samples, concentration, seed, progress_bar)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the graph as it was read, with a node for each hidden cause.

        Examples
        --------
        >>> table = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1]})
        >>> ax = cf.Study("X -> Y; X <-> Y", table).plot()
        """
        from ppl_cf.plots.graphs import plot_graph

        return plot_graph(self._evidence.diagram.drawing(), ax)

    def _question(
        self, target: str | Query, do: Mapping[str, Any] | None, given: Given, time_limit: float = TIME_LIMIT
    ) -> Question:
        question = check_request(ask(target, do, given, self._vocabulary), time_limit)
        for term in (question.target, *question.evidence()):
            self._vocabulary.check(term)
        return question

    def _read_assumptions(self, assume: Iterable[str] | str | None) -> dict[str, Term]:
        if not isinstance(assume, Iterable | None):
            raise QueryError(f"assume must be a list of events, such as ['Y(X=1) >= Y(X=0)']; got {assume!r}.")
        assumptions = {}
        for text in [assume] if isinstance(assume, str) else assume or ():
            term = parse(text, self._vocabulary)
            if not is_event(term):
                raise QueryError(f"The assumption {text!r} is no event. Write a comparison: 'Y(X=1) >= Y(X=0)'.")
            self._vocabulary.check(term)
            assumptions[text.strip()] = term
        return assumptions

    def _report(self) -> tuple[str, list[Block]]:
        evidence = self._evidence
        lines: list[Block] = []
        for name, parents in evidence.diagram.parents.items():
            values = evidence.levels[name].show_all()
            lines.append(f"{name} in {{{values}}}" + (f", caused by {', '.join(parents)}" if parents else ""))
        lines += [f"a hidden cause of {', '.join(evidence.diagram.ordered(c))}" for c in evidence.diagram.hidden]
        for sample in evidence.samples:
            effective = "" if np.array_equal(sample.counts, sample.variances) else "effective "
            size = "shares" if sample.shares else f"{sample.counts.sum():,.0f} {effective}rows"
            lines.append(f"{sample.title}: {size}")
        return "Study", [*lines, *(f"assumes: {note}" for note in evidence.notes())]
