"""A study as a Pyro model: a Dirichlet prior on each district's response functions."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_cf.bounds.responses import Response, names_in
from ppl_cf.errors import TooLargeError, listing
from ppl_cf.graphs.diagram import Diagram, Names
from ppl_cf.response_functions import response_table

MAX_FUNCTIONS = 4096


@dataclass(frozen=True, eq=False)
class Functions:
    """A district's joint response functions: each variable's code, by function and parents' codes."""

    tables: Mapping[str, np.ndarray]

    @staticmethod
    def check_size(diagram: Diagram, district: Names, sizes: Mapping[str, int]) -> None:
        contexts = {name: math.prod(sizes[parent] for parent in diagram.parents[name]) for name in district}
        digits = sum(min(count, 10**9) * math.log10(sizes[name]) for name, count in contexts.items())
        if digits > math.log10(MAX_FUNCTIONS) + 1e-9:
            raise TooLargeError(
                f"A posterior needs every response function of {listing(district)}, and their number has "
                f"{int(digits) + 1:,} digits; the limit is {MAX_FUNCTIONS:,} functions. Merge values or "
                "parents, or use .bounds(), which lists far fewer."
            )

    @classmethod
    def of(
        cls, diagram: Diagram, district: Names, sizes: Mapping[str, int], forbidden: Collection[Response]
    ) -> "Functions":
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
        """Which functions give each response."""
        rows = np.ones((len(responses), len(self)))
        for row, response in zip(rows, responses, strict=True):
            for (name, context), code in response:
                row *= np.moveaxis(self.tables[name], 0, -1)[context] == code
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

    @property
    def is_conjugate(self) -> bool:
        return len(self.functions) == 1 or bool((self.rows.sum(axis=0) <= 1).all())

    def prior(self) -> dist.Dirichlet:
        return dist.Dirichlet(torch.full((len(self.functions),), self.concentration, dtype=torch.float64))

    def fit_model(self) -> None:
        """The prior and the likelihood of the tables, for any of Pyro's inference algorithms."""
        theta = pyro.sample(self.theta, self.prior())
        pyro.factor(f"{self.theta}_data", (theta @ torch.tensor(self.rows).T).log() @ torch.tensor(self.counts))


@dataclass(frozen=True, eq=False)
class ResponseModel:
    """One unit: it draws a response function in each district, and its variables follow."""

    diagram: Diagram
    values: Mapping[str, tuple[float, ...]]
    districts: list[District]

    def __call__(self) -> None:
        tables, choices = {}, {}
        codes: dict[str, torch.Tensor] = {}
        for district in self.districts:
            theta = pyro.sample(district.theta, district.prior())
            choice = pyro.sample(district.choice, dist.Categorical(theta))
            for name, table in district.functions.tables.items():
                tables[name], choices[name] = torch.from_numpy(table), choice.long()
        for name, parents in self.diagram.parents.items():
            values = torch.tensor(self.values[name], dtype=torch.float64)
            code = tables[name][(choices[name], *(codes[parent] for parent in parents))]
            value = torch.as_tensor(pyro.deterministic(name, values[code], event_dim=0), dtype=torch.float64)
            # A value that is not the variable's gets a code past the end, so that no table answers for it.
            matches = torch.isclose(value[..., None], values, rtol=2.5e-7, atol=1e-15)
            codes[name] = (matches.cumsum(-1) == 0).sum(-1)
