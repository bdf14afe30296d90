"""Follow a policy in the middle of a run, for all the units of a batch at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ppl_cf.errors import QueryError
from ppl_cf.language.terms import Policy
from ppl_cf.model.reader import Site


def decide(policy: Policy, site: Site, reads: Sequence[Site], values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The value, in float64, that a policy gives a site. `values` holds those of the run so far."""
    for read in reads:
        if read.name not in values:
            raise QueryError(
                f"The policy for {site.name!r} reads {read.name!r}, which some runs have not reached by then. Read "
                "only sites that always come before it."
            )
    return _Unbatched.apply(policy.function, *(as_in_model(read, values[read.name]) for read in reads))


def as_in_model(site: Site, value: torch.Tensor) -> torch.Tensor:
    """A copy in the site's own dtype, unless that would change the value of some unit."""
    return _Unbatched.apply(lambda rows: site.cast(rows).clone(), value)


class _Unbatched(torch.autograd.Function):
    """Calls a function of many units with the whole of the batch that `torch.vmap` hides, so that it may use `if`."""

    @staticmethod
    def forward(function: Callable[..., Any], *values: torch.Tensor) -> torch.Tensor:
        return torch.asarray(function(*(value[None] for value in values)), copy=True)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: tuple, function: Callable[..., Any], *values: torch.Tensor) -> tuple[torch.Tensor, int]:
        columns = (
            value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
            for value, axis in zip(values, axes[1:], strict=True)
        )
        return torch.asarray(function(*columns), copy=True), 0
