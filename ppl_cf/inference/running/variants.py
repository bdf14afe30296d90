"""Models made from the user's: with sites for stochastic actions, and without what it observes."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions import Unit
from pyro.distributions.torch_distribution import TorchDistributionMixin

from ppl_cf.errors import QueryError
from ppl_cf.inference.running.handlers import ForgetObservations
from ppl_cf.model.reader import Site


@dataclass(frozen=True)
class WithDraws:
    """The model after some more sites, which nothing in it reads. An action copies one, and so is random."""

    model: Callable[..., Any]
    laws: Mapping[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for name, law in self.laws.items():
            sizes = law.batch_shape
            # In a plate, the methods know that the elements may be taken one by one.
            with pyro.plate(f"{name} elements", sizes[0], dim=-len(sizes)) if sizes else nullcontext():
                pyro.sample(name, law)
        self.model(*args, **kwargs)


def in_shape_of(site: Site, law: Any) -> Any:
    """A distribution with an independent draw for each element of a site."""
    if not isinstance(law, TorchDistributionMixin):
        raise QueryError(f"do draws {site.name!r} from {law!r}. Use a class from pyro.distributions.")
    batch_shape = site.shape[: max(len(site.shape) - law.event_dim, 0)]
    try:
        if torch.broadcast_shapes(law.batch_shape, batch_shape) + law.event_shape == site.shape:
            return law.expand(batch_shape)
    except RuntimeError:
        pass
    raise QueryError(
        f"The site {site.name!r} has shape {site.shape}, but do draws it in the shape {tuple(law.shape())}. Give a "
        "distribution of its shape, or of single numbers."
    )


@dataclass(frozen=True)
class Unobserved:
    """The model with no factors, and with what it observes drawn afresh."""

    model: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with pyro.poutine.block(hide_fn=lambda message: isinstance(message["fn"], Unit)), ForgetObservations():
            self.model(*args, **kwargs)
