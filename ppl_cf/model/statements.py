"""One view of `pyro.sample`, `pyro.deterministic` and `pyro.factor`, and the handler that decides their values."""

from collections.abc import Callable
from typing import Any, Literal

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from ppl_cf.errors import ModelError
from ppl_cf.model.distributions.finite import is_customised
from ppl_cf.model.distributions.scoring import parts
from ppl_cf.model.program import is_always

Kind = Literal["random", "deterministic", "factor"]
_TRUE = torch.tensor(True)
_WRAPPERS = (dist.MaskedDistribution, torch.distributions.Independent, ExpandedDistribution)


class Statement:
    """What one run of the model says at one site."""

    __slots__ = ("fn", "kind", "masks", "message", "name")

    def __init__(self, message: Any) -> None:
        self.message, self.name = message, message["name"]
        fn, self.masks = message["fn"], []
        if not hasattr(fn, "event_dim"):
            raise ModelError(f"The site {self.name!r} draws from {fn!r}. Use a class from pyro.distributions.")
        if message["mask"] is not None:
            self.masks.append((message["mask"], fn.event_dim))
        while isinstance(fn, _WRAPPERS) and not is_customised(fn):
            if isinstance(fn, dist.MaskedDistribution):
                self.masks.append((fn._mask, fn.event_dim))
            fn = fn.base_dist
        self.fn: Any = fn
        self.kind: Kind = (
            "deterministic" if isinstance(fn, dist.Delta) else "factor" if isinstance(fn, dist.Unit) else "random"
        )

    @property
    def computed(self) -> torch.Tensor:
        """The value that a deterministic site's mechanism gave, whatever it was then conditioned on."""
        value = self.fn.v
        if self.message["cond_indep_stack"] and self.message["infer"].get("_deterministic"):
            # A plate repeats the whole of a pyro.deterministic along new axes.
            return value[(0,) * (value.dim() - torch.as_tensor(self.message["value"]).dim())]
        return value

    @property
    def fixed(self) -> torch.Tensor:
        """The value observed or replayed here, in float64, masked or not; NaN if there is none."""
        value = torch.nan if self.message["value"] is None else self.message["value"]
        return torch.as_tensor(value, dtype=torch.float64)

    @property
    def log_factor(self) -> torch.Tensor:
        """What a `pyro.factor` adds to the log weight."""
        return self.masked(self.fn.log_factor.double(), 0.0) * self.message["scale"]

    def unmasked(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Which elements of a value keep their density."""
        return self.masked(torch.ones(shape), 0.0) > 0

    def masked(self, value: torch.Tensor, fill: float) -> torch.Tensor:
        for mask, event_dim in self.masks:
            keep = torch.as_tensor(mask)
            value = torch.where(keep.reshape(keep.shape + (1,) * (event_dim - (self.kind == "factor"))), value, fill)
        return value


class Intercept(Messenger):
    """Let `choose` decide the value of every site."""

    def __init__(self, choose: Callable[[Statement], torch.Tensor]) -> None:
        super().__init__()
        self.choose = choose

    def _pyro_sample(self, message: Any) -> None:
        if "intercepted" in message:  # pyro.do sends a copy of its site round again
            return
        if site_is_subsample(message):
            if (message["fn"].subsample_size or message["fn"].size) < message["fn"].size:
                raise ModelError(
                    f"The plate {message['name']!r} subsamples, so its units differ from run to run. "
                    "Pass the model without subsample_size."
                )
            return
        message["value"] = self.choose(Statement(message))
        message["done"] = message["intercepted"] = True


def has_valid_parameters(fn: Any) -> torch.Tensor:
    """Whether the parameters that the distribution was given meet their constraints, by element."""
    checks = []
    try:
        constraints = getattr(fn, "arg_constraints", {})
    except NotImplementedError:
        constraints = {}
    for name, constraint in constraints.items():
        given = vars(fn).get(name)
        # Checks on matrices need Python's `if`, and a bad matrix fails its factorisation anyway.
        if (
            isinstance(given, torch.Tensor)
            and not torch.distributions.constraints.is_dependent(constraint)
            and constraint.event_dim < 2
        ):
            checks.append(constraint.check(given))
    checks += map(has_valid_parameters, parts(fn))
    if isinstance(fn, torch.distributions.MixtureSameFamily):
        checks.append(has_valid_parameters(fn.mixture_distribution))

    valid = _TRUE
    for meets in checks:
        if meets is not _TRUE and not is_always(meets):
            own_axes = len(fn.batch_shape)  # any after those are a mixture's components, or those of a joint draw
            valid = valid & (meets.flatten(own_axes).all(-1) if meets.dim() > own_axes else meets)
    return valid
