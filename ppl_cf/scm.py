"""The entry point for a causal story that is written as a Pyro model."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import pandas as pd
import torch

from ppl_cf.deadline import within
from ppl_cf.errors import ModelError, QueryError, suggestion
from ppl_cf.inference.hidden_noise import Noise
from ppl_cf.inference.methods import NAMES
from ppl_cf.inference.task import Request
from ppl_cf.isolation import isolated, peek_seed, resolve_seed
from ppl_cf.language.question import Do, Given, Query, Question, world_of
from ppl_cf.language.states import SpeltStates
from ppl_cf.language.terms import ByRow, Policy, all_variables
from ppl_cf.model.networks import read_network
from ppl_cf.model.posterior_draws import read_posterior
from ppl_cf.model.program import Program
from ppl_cf.results import description
from ppl_cf.results.answer import Answer
from ppl_cf.results.answering import answer_all
from ppl_cf.results.comparison import Comparison, compare
from ppl_cf.results.explanation import Explanation, explain
from ppl_cf.results.plan import QueryPlan, plan
from ppl_cf.results.report import Block, Report
from ppl_cf.results.simulation import simulate
from ppl_cf.session import Session

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

    from ppl_cf.explanation.attribution import Attribution
    from ppl_cf.explanation.causes import Candidates, Causes
    from ppl_cf.explanation.recourse import Recourse
    from ppl_cf.learning.check import Check
    from ppl_cf.learning.model import LearnedModel
    from ppl_cf.results.bounds import Bounds

MAX_SAMPLES = 10**8


class SCM(Report):
    """A structural causal model: an ordinary Pyro function, whose sample sites are the noise.

    Parameters
    ----------
    model : callable
        The Pyro model. It is called with `model_args` and `model_kwargs`.
    noise : {"monotone", "gumbel", "independent"} or dict of these by site, optional
        What to assume of a discrete site such as ``Bernoulli(p[x])``, which does not say how it would have responded
        to other parents. Without it, a question that depends on this raises `UndeterminedError`.
    states : dict of lists, optional
        Names for the values 0, 1, 2 and so on of some sites.
    posterior_samples : dict of arrays, pyro.infer.MCMC or ArviZ data, optional
        Draws of the model's parameters, with or without an axis for the chains. Each draw is answered on its own.
    num_chains : int
        How many chains those draws come from, if they are laid end to end.
    guide : callable, optional
        A fitted guide, to take the draws from.

    Examples
    --------
    >>> def wet_grass():
    ...     rain = pyro.sample("rain", dist.Bernoulli(0.3))
    ...     sprinkler = pyro.sample("sprinkler", dist.Bernoulli(0.2))
    ...     pyro.deterministic("wet", torch.maximum(rain, sprinkler))
    >>> cf.SCM(wet_grass).query("wet(rain=0)", given={"wet": 1})
    wet(rain=0) given wet == 1
      mean 0.45455
      P(0) = 0.54545, P(1) = 0.45455
      method twin: exact
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        model_args: Sequence[Any] = (),
        model_kwargs: Mapping[str, Any] | None = None,
        noise: Noise = None,
        states: Mapping[str, Sequence[Any]] | None = None,
        posterior_samples: Any = None,
        num_chains: int = 1,
        guide: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(model):
            raise ModelError(f"The model must be a function, such as SCM(story) and not SCM(story()); got {model!r}.")
        if not isinstance(model_args, tuple | list):
            raise ModelError(f"model_args must be a tuple, such as (x,); got {type(model_args).__name__}.")
        self._program = Program(model, tuple(model_args), dict(model_kwargs or {}))
        noise = dict(noise) if isinstance(noise, Mapping) else noise
        self._settings = (
            noise,
            dict(states or {}),
            read_posterior(self._program, posterior_samples, guide, num_chains),
        )
        self._latest: Session | None = Session(self._program, *self._settings)

    @classmethod
    def from_network(cls, path_or_pgmpy_model: Any, noise: Noise = None) -> SCM:
        """Read a Bayesian network from a BIF, XMLBIF, XDSL or Hugin file, or from a pgmpy model.

        State names are kept. One called yes or true counts as 1, no or false as 0, and a numeral as its number.

        Examples
        --------
        >>> scm = cf.SCM.from_network("asia.bif", noise="monotone")  # doctest: +SKIP
        >>> scm.query("lung(smoke='no') == 'yes'", given={"smoke": "yes", "lung": "yes"})  # doctest: +SKIP
        """
        network = read_network(path_or_pgmpy_model)
        return cls(network, noise=noise, states={name: SpeltStates(names) for name, names in network.states.items()})

    @classmethod
    def from_data(
        cls,
        graph: str | nx.DiGraph,
        data: Any,
        *,
        noise: Noise = None,
        seed: int | None = None,
        progress_bar: bool = True,
    ) -> SCM:
        """Learn a mechanism for each column of a graph, with posterior draws that carry the doubt about it.

        Parameters
        ----------
        graph : str or networkx.DiGraph
            DAGitty text such as ``"X -> M -> Y; X -> Y"``, with no hidden common cause.
        data : table
            A column for each variable. Each mechanism is fitted to the rows that have its column and its parents.
        noise : {"monotone", "gumbel", "independent"} or dict of these by column, optional
            What to assume of counts and labels. A continuous column keeps its quantile.

        Examples
        --------
        >>> x, u = np.random.default_rng(0).normal(size=(2, 500))
        >>> scm = cf.SCM.from_data("x -> y", pd.DataFrame({"x": x, "y": x**2 + u / 4}), seed=0)
        >>> round(scm.query("y(x=2)", given={"x": 1, "y": 1.5}).mean, 1)
        4.5
        """
        from ppl_cf.learning.fitting import learn

        return cls._learned(learn(graph, data, resolve_seed(seed), progress_bar), noise)

    @classmethod
    def _learned(cls, model: LearnedModel, noise: Noise) -> SCM:
        return cls(model, noise=noise, states=model.states, posterior_samples=model.posterior_samples)

    def _learned_model(self, remedy: str) -> LearnedModel:
        from ppl_cf.learning.model import LearnedModel

        if not isinstance(self.model, LearnedModel):
            raise ModelError(f"This is for an SCM made by SCM.from_data. {remedy}")
        return self.model

    def check(self, data: Any = None) -> Check:
        """Score each learned mechanism on rows that it was not fitted to, and test the graph for a missing edge.

        With no `data`, each row of the training table is scored as if it had been left out.

        Examples
        --------
        >>> x, u, v = np.random.default_rng(0).normal(size=(3, 500))
        >>> table = pd.DataFrame({"x": x, "m": x + u, "y": 2 * x + u + v})
        >>> cf.SCM.from_data("x -> m -> y", table, seed=0).check().table["missing parent"].to_dict()
        {'x': '', 'm': '', 'y': 'x'}
        """
        from ppl_cf.learning.scoring import check_on

        model = self._learned_model("To check a model of your own, compare .sample() with the data.")
        return model.check if data is None else check_on(model, data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a learned SCM to one file, which holds no code and no row of the table.

        Examples
        --------
        >>> cf.SCM.from_data("x -> y", table).save("shop.npz")  # doctest: +SKIP
        """
        from ppl_cf.learning.saving import save

        save(path, self._learned_model("A model of your own is code: keep it in a .py file."), self._settings[0])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SCM:
        """Read what `save` wrote. It runs no code from the file.

        Examples
        --------
        >>> scm = cf.SCM.load("shop.npz")  # doctest: +SKIP
        """
        from ppl_cf.learning.saving import load

        return cls._learned(*load(path))

    @property
    def model(self) -> Callable[..., Any]:
        """The Pyro model."""
        return self._program.model

    def _session(self) -> Session:
        """The model as it is now: it is read again if anything that it can read has changed."""
        session = self._latest
        if session is None or not session.is_current():
            self._latest = session = Session(self._program, *self._settings)
        return session

    def _session_for(self, given: Given) -> Session:
        """A learned model makes room for values in the evidence that its table never held."""
        if given is not None and hasattr(self.model, "unused_columns"):
            from ppl_cf.learning.new_values import allowing

            if (model := allowing(self._learned_model(""), given)) is not self.model:
                return self._learned(model, self._settings[0])._session()
        return self._session()

    def __getstate__(self) -> dict[str, Any]:
        # Another process has its own parameter store, so the values travel with the model.
        noise, states, posterior = self._settings
        settings = (noise, states, posterior.drawn(self._program))
        with isolated():
            return vars(self) | {"_program": self._program.with_stored_params(), "_settings": settings, "_latest": None}

    def _ask(self, target: str | Query, do: Do, given: Given) -> tuple[Session, Question]:
        session, do = self._session_for(given).for_action(do)
        return session, session.question(target, do, given)

    @overload
    def query(self, target: str | Query, **options: Any) -> Answer: ...

    @overload
    def query(self, target: list[Any] | tuple[Any, ...], **options: Any) -> list[Answer]: ...

    def query(  # type: ignore[misc]
        self,
        target: str | Query | Sequence[str | Query],
        *,
        do: Do = None,
        given: Given = None,
        method: str = "auto",
        num_samples: int | None = None,
        seed: int | None = None,
        progress_bar: bool = True,
        time_limit: float | None = None,
    ) -> Answer | list[Answer]:
        """Answer a question about what is, would be or would have been.

        Parameters
        ----------
        target : str, query from `cf.queries`, or list of these
            A quantity or an event, such as ``"Y(X=1)"``, ``"mean(y(t=1) - y(t=0))"`` or ``"y(x=0)[3] > 0"``. A list
            gives a list of answers, from one abduction.
        do : dict, optional
            Puts the whole target in the world where these sites are set: to a value, with NaN for the elements to
            leave alone; by a distribution or a `cf.policy`; or, with a table as `given`, by a column.
        given : str, dict or DataFrame, optional
            The evidence: an event, factual values, or a table of them, with NaN for what was not observed.
        method : {"auto", "twin", "enumerate", "importance", "mcmc", "svi", "hmc", "smc"}
            "auto" is exact where that is affordable, and otherwise samples until the diagnostics pass.
        num_samples, seed : int, optional
            For sampling. With no seed, it follows torch's global random state.
        time_limit : float, optional
            Seconds, after which it raises `TooLargeError`.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> cf.SCM(feeder).query("L", do={"B": 0}, given=pd.DataFrame({"L": [1, 0]})).mean.round(3).tolist()
        [0.667, 0.0]
        """
        targets: Any = target if isinstance(target, list | tuple) else [target]
        with within(time_limit):
            session, do = self._session_for(given).for_action(do)
            questions = [session.question(each, do, given) for each in targets]
            answers = answer_all(session, questions, _request(session, method, num_samples, seed, progress_bar))
        if not all(answer.is_exact for answer in answers):
            resolve_seed(seed)  # only sampling moves the global random state on
        return answers if targets is target else answers[0]

    def explain(
        self,
        target: str | Query,
        *,
        do: Do = None,
        given: Given = None,
        method: str = "auto",
        num_samples: int | None = None,
        seed: int | None = None,
    ) -> Explanation:
        """Answer a question as `query` does, and show abduction, action and prediction step by step.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> cf.SCM(feeder).explain("L(B=0)", given={"L": 1}).action.values.tolist()
        [['B=0', 'B', 'f(W, D)', '0']]
        """
        session, question = self._ask(target, do, given)
        return explain(session, question, _request(session, method, num_samples, seed))

    def compare(
        self,
        target: str | Query,
        *,
        do: Do = None,
        given: Given = None,
        methods: Sequence[str] | None = None,
        num_samples: int | Sequence[int] = (1_000, 10_000),
        seed: int | None = None,
        progress_bar: bool = True,
    ) -> Comparison:
        """Answer a question by several methods and numbers of draws, and measure each against the exact answer.

        By default it uses every method that applies. One that fails is listed with the reason.

        Examples
        --------
        >>> from ppl_cf.models.crow import crow
        >>> table = cf.SCM(crow).compare("W(B=1)", given={"B": 0}, methods=["enumerate", "mcmc"], seed=0).table
        >>> table["method"].tolist()
        ['enumerate', 'mcmc', 'mcmc']
        """
        (session, question), seed = self._ask(target, do, given), resolve_seed(seed)
        counts = [num_samples] if isinstance(num_samples, numbers.Number) else list(num_samples)  # type: ignore[arg-type]
        names = NAMES if methods is None else [methods] if isinstance(methods, str) else methods
        requests = [_request(session, method, count, seed) for method in names for count in counts]  # type: ignore[arg-type]
        return compare(session, question, requests, methods is None, progress_bar)

    def plan(self, target: str | Query, *, do: Do = None, given: Given = None) -> QueryPlan:
        """What an exact answer would cost or, if none is affordable, which sampler would be tried first.

        Examples
        --------
        >>> from ppl_cf.models.crow import crow
        >>> cf.SCM(crow).plan("W(B=1)", given={"B": 0}).method
        'twin'
        """
        return plan(*self._ask(target, do, given))

    @overload
    def bounds(self, target: str | Query, **options: Any) -> Bounds: ...

    @overload
    def bounds(self, target: list[Any] | tuple[Any, ...], **options: Any) -> list[Bounds]: ...

    def bounds(  # type: ignore[misc]
        self, target: Any, *, do: Do = None, given: Given = None, time_limit: float = 20.0
    ) -> Bounds | list[Bounds]:
        """The range of answers over every way in which the discrete sites might hide their noise.

        It assumes nothing, so `noise` has no effect. The arguments are those of `Study.bounds`.

        Examples
        --------
        >>> def trial():
        ...     x = pyro.sample("X", dist.Bernoulli(0.5))
        ...     pyro.sample("Y", dist.Bernoulli(0.2 + 0.4 * x))
        >>> cf.SCM(trial).bounds("Y(X=0)", given={"X": 1, "Y": 1})
        Bounds on Y(X=0) given X == 1 and Y == 1
          between 0 and 0.333333 (sharp, by linear programme)
        """
        from ppl_cf.bounds.extremes import check_request
        from ppl_cf.bounds.models import model_extremes
        from ppl_cf.results.bounds import bounds_of

        if isinstance(target, list | tuple):
            return [self.bounds(each, do=do, given=given, time_limit=time_limit) for each in target]
        session, question = self._ask(target, do, given)
        if any(isinstance(value, Policy | ByRow) for each in all_variables(question.target) for _, value in each.world):
            raise QueryError(
                "Bounds take no policy or column in do. Write the rule in the target: Y(A=0, B=L(A=0) > 0)."
            )
        question = check_request(question, time_limit)
        extremes = session.run(lambda: model_extremes(session.structure, question, time_limit))
        return bounds_of(question.text, [extremes], question.assumptions)

    def sample(
        self, n: int, do: Do = None, seed: int | None = None, *, given: Given = None, progress_bar: bool = True
    ) -> pd.DataFrame:
        """Simulate `n` units, with one column for each site or element.

        With `given`, the units fit that evidence and what the model itself observes; without, all is drawn afresh.
        The same `seed` and `given` give the same units under any `do`.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> cf.SCM(feeder).sample(100, do={"D": 1}, seed=0)["L"].unique().tolist()
        [1]
        """
        session = self._session_for(given)
        request = _request(session, "auto", None, resolve_seed(seed), progress_bar)
        return simulate(session, _count("n", n, least=0), do, given, request)

    def attribute(
        self,
        target: str,
        *,
        given: Given = None,
        num_samples: int | None = None,
        seed: int | None = None,
        progress_bar: bool = True,
    ) -> Attribution:
        """Share out a target's distance from its usual mean among the random sites, and rank the root causes.

        `given` is one unit, or a table of them. Without it, the shares are those of the target's variance.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> cf.SCM(feeder).attribute("L", given={"T": 1, "W": 0}).shares.to_dict()
        {'T': 0.375, 'W': -0.125}
        """
        from ppl_cf.explanation.attribution import attribute

        session = self._session_for(given)
        question, request = (
            session.question(target, None, given),
            _request(session, "auto", num_samples, seed, progress_bar),
        )
        result = session.run(lambda: attribute(session, question, request, of_variance=given is None), request.seed)
        if not result.is_exact:
            resolve_seed(seed)
        return result

    def causes(
        self,
        event: str,
        *,
        given: Given = None,
        candidates: Candidates = None,
        max_size: int = 3,
        num_samples: int | None = None,
        seed: int | None = None,
        progress_bar: bool = True,
    ) -> Causes:
        """Find the actual causes of an event, by Halpern's modified definition.

        Parameters
        ----------
        candidates : list of names, or dict of lists, optional
            The sites that may be part of a cause, perhaps with the values to try. By default, all that reach the event.
        max_size : int
            The most sites in one cause.

        Examples
        --------
        >>> from ppl_cf.models.stones import stones
        >>> cf.SCM(stones).causes("Y == 1", given={"ST": 1, "BT": 1}).table
           cause  probability  responsibility   held
        0  (ST,)          1.0             0.5  (BH,)
        1  (SH,)          1.0             0.5  (BH,)
        """
        from ppl_cf.explanation.causes import find_causes

        session, max_size = self._session_for(given), _count("max_size", max_size, least=1)
        question, request = (
            session.question(event, None, given),
            _request(session, "auto", num_samples, seed, progress_bar),
        )
        result = session.run(lambda: find_causes(session, question, request, candidates, max_size), request.seed)
        if not result.is_exact:
            resolve_seed(seed)
        return result

    def recourse(
        self,
        goal: str,
        *,
        given: Given = None,
        actions: Mapping[str, Any],
        cost: Mapping[str, float] | None = None,
        prob: float = 0.9,
        seed: int | None = None,
        progress_bar: bool = True,
    ) -> Recourse:
        """Find the cheapest action under which the event `goal` would hold for a unit, with probability `prob`.

        Parameters
        ----------
        actions : dict
            What may be set: a range as a tuple, or a list of values, as in ``{"savings": (0, 5e4), "job": ["full"]}``.
        cost : dict, optional
            A price per unit of change. By default a change costs its size in standard deviations, or 1 for a label.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> cf.SCM(feeder).recourse("L == 0", given={"T": 1, "W": 0}, actions={"D": [0], "O": [0], "B": [0]}).do
        {'D': 0}
        """
        from ppl_cf.explanation.recourse import find_recourse

        session = self._session_for(given)
        request = _request(session, "auto", None, resolve_seed(seed), progress_bar)
        question_under = partial(session.question, goal, given=given)
        return session.run(lambda: find_recourse(session, question_under, request, actions, cost, prob), request.seed)

    @property
    def graph(self) -> nx.DiGraph:
        """The sites and what each reads, as a networkx graph. Each node has a `kind`: random, deterministic or factor.

        Examples
        --------
        >>> from ppl_cf.models.feeder import feeder
        >>> sorted(cf.SCM(feeder).graph.predecessors("B"))
        ['D', 'W']
        """
        return description.graph(self._session())

    def plot(self, do: Do = None, given: Given = None, ax: Axes | None = None) -> Axes:
        """Draw the causal graph; with `do`, the twin network, with its shared noise, evidence and cut edges.

        Examples
        --------
        >>> from ppl_cf.models.crow import crow
        >>> ax = cf.SCM(crow).plot(do={"B": 1}, given={"B": 0})
        """
        from ppl_cf.plots.graphs import plot_graph

        session = self._session_for(given)
        world = world_of(session.for_action(do)[1], session.vocabulary)
        return plot_graph(description.twin_graph(session, world, session.question("0", None, given)), ax)

    def _report(self) -> tuple[str, list[Block]]:
        session = self._session()
        name = getattr(self.model, "__name__", type(self.model).__name__)
        blocks: list[Block] = [description.site_table(session)]
        if session.noise:
            blocks.append(f"noise: {session.noise}")
        if session.structure.draws:
            blocks.append(f"{session.structure.draw_count:,} posterior draws")
        return f"SCM({name})", blocks


def _request(
    session: Session, method: str, num_samples: int | None, seed: int | None, progress_bar: bool = False
) -> Request:
    if method not in (names := ("auto", *NAMES)):
        raise QueryError(f"There is no method {method!r}. {suggestion(method, names)}")
    draws = None if num_samples is None else _count("num_samples", num_samples, least=10)
    return Request(session.noise, method, draws, peek_seed(seed), progress_bar)


def _count(argument: str, value: Any, least: int) -> int:
    if (
        not isinstance(value, numbers.Real | torch.Tensor)
        or not least <= float(value) <= MAX_SAMPLES
        or float(value) % 1
    ):
        raise QueryError(f"{argument} must be a whole number from {least} to {MAX_SAMPLES:,}; got {value!r}.")
    return int(float(value))
