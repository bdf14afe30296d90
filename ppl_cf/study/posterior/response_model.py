"""A study as a Pyro model: a Dirichlet prior on each district's response functions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_cf.bounds.expansion import UnknownValues
from ppl_cf.bounds.responses import Response, names_in
from ppl_cf.errors import TooLargeError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.model.tabulation.tables import DRAW, SelfTabulating, Table, Tables
from ppl_cf.response_functions import response_table
from ppl_cf.study.posterior.couplings import functions_needed
from ppl_cf.study.posterior.projections import Partition

MAX_FUNCTIONS = 4096
MAX_CONTEXTS = 500

Responder = Callable[[str, list[torch.Tensor]], torch.Tensor]


def count_functions(diagram: Diagram, district: Names, sizes: Mapping[str, int]) -> int:
    """How many joint response functions a district has, or some number past every limit."""
    contexts = {name: math.prod(sizes[parent] for parent in diagram.parents[name]) for name in district}
    return math.prod(sizes[name] ** min(count, MAX_FUNCTIONS.bit_length()) for name, count in contexts.items())


@dataclass(frozen=True, eq=False)
class Functions:
    """A district's joint response functions: each variable's code, by function and parents' codes."""

    tables: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls, diagram: Diagram, district: Names, sizes: Mapping[str, int], forbidden: Collection[Response]
    ) -> "Functions":
        if count_functions(diagram, district, sizes) > MAX_FUNCTIONS:
            raise TooLargeError(
                f"Variables that are confounded, incomplete or under an assumption need all their response functions "
                f"for a posterior, and {listing(district)} have more than {MAX_FUNCTIONS:,}. Merge values or parents, "
                "or use .bounds(), which lists far fewer."
            )
        shapes = {name: [sizes[parent] for parent in diagram.parents[name]] for name in district}
        own = [response_table(shape, sizes[name]).numpy() for name, shape in shapes.items()]
        choices = np.indices([len(table) for table in own]).reshape(len(own), -1)
        tables = {name: table[choice] for name, table, choice in zip(district, own, choices, strict=True)}
        every = cls(tables)
        allowed = ~every.rows([r for r in forbidden if names_in(r) <= set(district)]).any(axis=0)
        return cls({name: tables[name][allowed] for name in district})

    def __len__(self) -> int:
        return len(next(iter(self.tables.values())))

    def rows(self, responses: Collection[Response]) -> np.ndarray:
        """Which functions give each response. None gives another district's."""
        rows = np.ones((len(responses), len(self)))
        for row, response in zip(rows, responses, strict=True):
            for (name, context), code in response:
                row *= name in self.tables and np.moveaxis(self.tables[name], 0, -1)[context] == code
        return rows


@dataclass(frozen=True, eq=False)
class District:
    """A district's sites, its prior and its data."""

    theta: str  # the site of the functions' probabilities
    choice: str  # the site of one unit's function
    functions: Functions
    concentration: float
    rows: np.ndarray
    counts: np.ndarray
    strata: Sequence[Partition] = ()  # if the prior is on these, and not a Dirichlet on the functions

    @property
    def names(self) -> Names:
        return tuple(self.functions.tables)

    @property
    def is_conjugate(self) -> bool:
        return len(self.functions) == 1 or bool((self.rows.sum(axis=0) <= 1).all())

    @property
    def weights_a_draw(self) -> int:
        return len(self.functions)

    def draw(self) -> Responder:
        """Sample the sites, and return each variable's code as a function of its parents'."""
        choice = pyro.sample(self.choice, dist.Categorical(pyro.sample(self.theta, self.prior()))).long()
        return lambda name, codes: torch.from_numpy(self.functions.tables[name])[(choice, *codes)]

    def prior(self) -> dist.Dirichlet:
        return dist.Dirichlet(torch.full((len(self.functions),), self.concentration, dtype=torch.float64))

    def fit_model(self) -> None:
        """The prior and the likelihood of the tables, for any of Pyro's inference algorithms."""
        theta = pyro.sample(self.theta, self.prior())
        pyro.factor(f"{self.theta}_data", (theta @ torch.tensor(self.rows).T).log() @ torch.tensor(self.counts))


@dataclass(frozen=True, eq=False)
class CoupledDistrict:
    """An unconfounded variable whose few response functions are drawn along with their weights."""

    theta: str
    choice: str
    table: str  # the site of the functions' codes, by function and context
    name: str
    concentration: float
    counts: np.ndarray  # by parents' codes and the variable's

    @staticmethod
    def check_size(name: str, shape: list[int]) -> None:
        if math.prod(shape[:-1]) > MAX_CONTEXTS:
            raise TooLargeError(
                f"The parents of {name!r} have {math.prod(shape[:-1]):,} joint values; the limit for a posterior is "
                f"{MAX_CONTEXTS}. Merge values or parents, or use .bounds()."
            )

    @property
    def names(self) -> Names:
        return (self.name,)

    @property
    def shape(self) -> tuple[int, int]:
        contexts = math.prod(self.counts.shape[:-1])
        return functions_needed(contexts, self.counts.shape[-1]), contexts

    @property
    def weights_a_draw(self) -> int:
        return math.prod(self.shape)

    def draw(self) -> Responder:
        """As for a `District`. The two priors here only give their sites a shape: draws always replace them."""
        theta = pyro.sample(self.theta, dist.Dirichlet(torch.ones(self.shape[0], dtype=torch.float64)))
        table = pyro.sample(self.table, dist.Uniform(0.0, self.counts.shape[-1]).expand(self.shape).to_event(2))
        choice = pyro.sample(self.choice, dist.Categorical(theta)).long()
        return lambda _, codes: table.reshape(-1, *self.counts.shape[:-1])[(choice, *codes)].long()


@dataclass(frozen=True, eq=False)
class ResponseModel(SelfTabulating):
    """One unit: it draws a response function in each district, and its variables follow."""

    diagram: Diagram
    values: Mapping[str, tuple[float, ...]]
    districts: list[District | CoupledDistrict]

    def __call__(self) -> None:
        responders: dict[str, Responder] = {}
        codes: dict[str, torch.Tensor] = {}
        for district in self.districts:
            responders |= dict.fromkeys(district.names, district.draw())
        for name, parents in self.diagram.parents.items():
            values = torch.tensor(self.values[name], dtype=torch.float64)
            code = responders[name](name, [codes[parent] for parent in parents])
            value = torch.as_tensor(pyro.deterministic(name, values[code], event_dim=0), dtype=torch.float64)
            # A value that is not the variable's gets a code past the end, so that no table answers for it.
            matches = torch.isclose(value[..., None], values, rtol=2.5e-7, atol=1e-15)
            codes[name] = (matches.cumsum(-1) == 0).sum(-1)

    def tables(self, extra: Mapping[str, Collection[float]], draws: Mapping[str, np.ndarray]) -> Tables:
        for name, unknown in extra.items():
            raise UnknownValues(name, sorted(unknown), list(self.values.get(name, ())))
        tables = Tables(fixed_by_draw=set(draws))
        outcomes: dict[str, tuple[Names, np.ndarray]] = {}
        for district in self.districts:
            theta = np.asarray(draws[district.theta], dtype=float)
            tables.by_site[district.choice] = Table((DRAW,), np.arange(theta.shape[1], dtype=float), probs=theta)
            if isinstance(district, CoupledDistrict):
                codes = draws[district.table].astype(int).reshape(*theta.shape, *district.counts.shape[:-1])
                outcomes[district.name] = (DRAW, district.choice), codes
            else:
                outcomes |= {name: ((district.choice,), codes) for name, codes in district.functions.tables.items()}
        for name, parents in self.diagram.parents.items():
            sources, codes = outcomes[name]
            tables.by_site[name] = Table((*sources, *parents), np.array(self.values[name]), outcome=codes)
        return tables
