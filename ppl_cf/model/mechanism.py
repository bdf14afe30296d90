"""A site's mechanism: how its parents and its noise make its value, and what a value says of the noise.

The model's own code turns the parents' values into a statement such as `Normal(2 * x, 1)`. A `Mechanism` takes over
from there. All noise is standard normal, so that every sampler works in one space.
"""

from contextlib import suppress
from functools import cached_property

import pyro.distributions as dist
import torch

from ppl_cf.errors import ModelError
from ppl_cf.model.density import log_density, position
from ppl_cf.model.distributions import finite
from ppl_cf.model.distributions.noise import FARTHEST_NOISE, Quantiles
from ppl_cf.model.distributions.quantiles import quantiles
from ppl_cf.model.program import is_all_finite, is_always, only_where
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Statement, has_valid_parameters

_ROUNDING = 1e-12  # what undoing and redoing a quantile function adds, relative to the value
_REPLAY_PRECISION = 1e-6  # relative to the spread; far below any error bar
_MOST_SPREADS = 100  # or to the value in a long tail; an offset from 0 must not hide a miss


class Mechanism:
    """One site in one run, where its parents have their values. The tensors are those of a single unit."""

    def __init__(self, site: Site, statement: Statement) -> None:
        self.site, self.statement = site, statement

    @property
    def parents(self) -> frozenset[str]:
        return self.site.parents

    @staticmethod
    def noise_shape(site: Site) -> tuple[int, ...]:
        return site.shape

    @cached_property
    def table(self) -> torch.Tensor | None:
        """This row of the site's table: the probability of each value, along a last axis. None if it lists none."""
        return None

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        """The value that the noise gives, in float64; NaN where the parameters are invalid."""
        raise NotImplementedError

    def abduct(self, value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        """Noise that gives the value. Where much noise would, as for a count, `spare` chooses among it."""
        raise ModelError(
            f"The noise of {self.site.name!r} cannot be recovered from its value. "
            "Write the site as a function of its parents and a noise site."
        )

    def draw(self) -> torch.Tensor:
        """A value from noise that nothing else will need."""
        return self.forward(torch.randn(self.noise_shape(self.site), dtype=torch.float64))

    def misses(self, noise: torch.Tensor, value: torch.Tensor) -> torch.Tensor | None:
        """Where replaying abducted noise fails to give the value back. None if it cannot fail."""
        return None

    def log_prob(self) -> torch.Tensor:
        """The log density, by element, of the value that is observed or replayed here."""
        return log_density(self.statement, self.site)

    def _where_valid(self, value: torch.Tensor) -> torch.Tensor:
        if not self.parents:  # reading has checked them
            return value
        valid = has_valid_parameters(self.statement.fn)
        return only_where(valid.reshape(valid.shape + (1,) * self.site.event_dim), value, torch.nan)


class Computed(Mechanism):
    """`pyro.deterministic`, or a Delta: it has no noise."""

    def forward(self, noise: torch.Tensor | None = None) -> torch.Tensor:
        return self.statement.computed.double()


class Weight(Mechanism):
    """`pyro.factor`: it has no value."""

    def log_prob(self) -> torch.Tensor:
        return self.statement.log_factor


class ByQuantile(Mechanism):
    """A continuous site or a count, which keeps its quantile. One without a quantile function can only be drawn."""

    @cached_property
    def _quantiles(self) -> Quantiles | None:
        return quantiles(self.statement.fn) if self.site.has_quantiles else None

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        law = self._quantiles
        value = law.value(noise) if law else self.statement.message["fn"].sample()
        return self._where_valid(value.double())

    def abduct(self, value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        law = self._quantiles
        if not (law and law.noise):
            return super().abduct(value, spare)
        noise = law.noise(value, spare).double()
        # A value on the edge of the support, or past all that float64 can tell apart, has no finite noise.
        return noise if is_all_finite(noise) else noise.nan_to_num(0.0, FARTHEST_NOISE, -FARTHEST_NOISE)

    def draw(self) -> torch.Tensor:
        if self.site.has_slow_quantiles:
            with suppress(RuntimeError, NotImplementedError):  # some samplers cannot be batched, or do not exist
                return self._where_valid(self.statement.message["fn"].sample().double())
        return super().draw()

    def misses(self, noise: torch.Tensor, value: torch.Tensor) -> torch.Tensor | None:
        if type(self.statement.fn) is dist.Normal:
            return None
        precision = max(_REPLAY_PRECISION, torch.finfo(torch.get_default_dtype()).eps ** 0.5)
        gap = (self.forward(noise) - value).abs()
        missed = gap > _ROUNDING * value.abs()
        if is_always(~missed):
            return missed
        if self.site.discrete:
            return gap > precision
        spread = (self.forward(torch.ones_like(noise)) - self.forward(-torch.ones_like(noise))).abs()
        if self.site.point_masses:  # one of them may cover both of those quantiles
            spread = spread.maximum(value.abs())
        return missed & (gap > precision * (spread + value.abs().minimum(_MOST_SPREADS * spread)))


class Monotone(Mechanism):
    """A site that lists its values, and picks one through the inverse CDF."""

    @staticmethod
    def noise_shape(site: Site) -> tuple[int, ...]:
        return site.batch_shape

    @cached_property
    def table(self) -> torch.Tensor:
        return finite.probabilities(self.statement.fn, self.site.categories)

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        index = self._choose(noise)
        one_hot = self.site.event_dim
        return self._where_valid(
            (index[..., None] == torch.arange(self.site.categories)).double() if one_hot else index
        )

    def abduct(self, value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        return finite.monotone_noise(self.table, position(self.site, value), spare)

    def _choose(self, noise: torch.Tensor) -> torch.Tensor:
        return finite.monotone_choice(finite.edges(self.table) if self.site.probs is None else self.site.edges, noise)


class GumbelMax(Monotone):
    """A site that lists its values, with a noise for each, so that their order does not matter."""

    @staticmethod
    def noise_shape(site: Site) -> tuple[int, ...]:
        return (*site.batch_shape, site.categories)

    def abduct(self, value: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
        return finite.gumbel_noise(self.table, position(self.site, value), spare)

    def _choose(self, noise: torch.Tensor) -> torch.Tensor:
        return finite.gumbel_choice(self.table, noise)


def random_mechanism(site: Site, coupling: str | None = None) -> type[Mechanism]:
    """The class for a random site. `coupling` is what `noise=` says of it."""
    if not site.categories:
        return ByQuantile
    return GumbelMax if coupling == "gumbel" else Monotone


def mechanism_of(site: Site, statement: Statement, coupling: str | None = None) -> Mechanism:
    """The mechanism behind a statement. A site may be drawn in one branch and computed in another."""
    if statement.kind == "random":
        return random_mechanism(site, coupling)(site, statement)
    return (Computed if statement.kind == "deterministic" else Weight)(site, statement)
