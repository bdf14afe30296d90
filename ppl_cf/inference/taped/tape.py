"""A tape: the operations that lead from the unknown noise to the weight of the evidence.

Running the model again can only start from its first line. A tape can be pruned, paused for resampling, or have its
like steps run as one. Every tensor has a numbered *slot*, and every function here is that of a single unit.
"""

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.distributions.constraints import Constraint

from ppl_cf.errors import ModelError
from ppl_cf.inference.taped.skeleton import Skeleton, rebuild
from ppl_cf.model.mechanism import Mechanism, mechanism_of
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Statement


class Untaped(ModelError):
    """The methods that need a tape cannot take this question."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"That method cannot be used here, since {reason}. Use method='auto'.")


class Instruction(NamedTuple):
    """How a slot is computed. Nodes of one `kind` do the same thing to their inputs."""

    function: Callable[..., torch.Tensor]
    inputs: tuple[int, ...]
    kind: Hashable


@dataclass(frozen=True)
class Law:
    """A site's distribution, as a function of the tensors that it holds."""

    site: Site
    skeleton: Skeleton  # of the distribution, and the scale and mask of its density
    is_masked: bool

    @property
    def kind(self) -> Hashable:
        site = self.site
        return site.name if self.is_masked else (self.skeleton, site.categories, site.shape, site.observed)

    def draw(self, noise: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return as_the_model_sees(self.site, self.mechanism(None, parameters).forward(noise))

    def log_prob(self, value: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        log_prob = self.mechanism(value, parameters).log_prob()
        return log_prob.sum() if log_prob.dim() else log_prob

    def log_prob_where(self, seen: torch.Tensor, value: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return torch.where(seen, self.mechanism(value, parameters).log_prob(), 0.0).sum()

    def mechanism(self, value: torch.Tensor | None, parameters: Iterable[torch.Tensor]) -> Mechanism:
        fn, scale, mask = rebuild(self.skeleton, iter(parameters))
        message = {"name": self.site.name, "fn": fn, "scale": scale, "value": value, "mask": mask, "is_observed": False}
        return mechanism_of(self.site, Statement(message))


def as_the_model_sees(site: Site, value: torch.Tensor) -> torch.Tensor:
    """In the site's dtype, and safe as an index. A particle for which that changes anything has no weight."""
    if site.categories:
        value = value.nan_to_num(0.0).clamp(0, site.categories - 1)
    return value.to(site.example.dtype)


def stack(*rows: torch.Tensor) -> torch.Tensor:
    return torch.stack(rows)


class Latent(NamedTuple):
    """A random site that is not observed."""

    law: Law
    parameters: tuple[int, ...]
    noise: int
    value: int
    support: Constraint | None  # of each element; None unless it is continuous, and the same for every unit

    @property
    def site(self) -> Site:
        return self.law.site

    @property
    def has_noise(self) -> bool:
        return bool(self.site.categories) or self.site.has_quantiles

    @property
    def is_continuous(self) -> bool:
        return not (self.site.discrete or self.site.point_masses)

    @property
    def is_smooth(self) -> bool:
        """Whether a gradient can move its value or its noise."""
        return self.is_continuous and (self.support is not None or self.has_noise)


class DensitySlot(NamedTuple):
    """A slot with a log density. It counts from the point where the run made the slot `turn`."""

    turn: int
    slot: int


@dataclass
class Tape:
    """A slot with neither a node nor a constant is an input."""

    examples: list[torch.Tensor] = field(default_factory=list)  # by slot, for the shape and dtype
    nodes: dict[int, Instruction] = field(default_factory=dict)
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
    latents: dict[str, Latent] = field(default_factory=dict)
    solved: dict[str, int] = field(default_factory=dict)  # the values of the noise sites that the evidence fixes
    weights: list[DensitySlot] = field(default_factory=list)
    scores: list[int] = field(default_factory=list)  # the log densities that the handlers also take, to compare

    def copy(self) -> "Tape":
        return replace(self, **{name: part.copy() for name, part in vars(self).items()})

    def new_slot(self, example: torch.Tensor) -> int:
        self.examples.append(example)
        return len(self.examples) - 1

    def constant(self, value: torch.Tensor) -> int:
        slot = self.new_slot(value)
        self.constants[slot] = value
        return slot

    def add(self, function: Callable, inputs: Iterable[int], example: torch.Tensor, kind: Hashable = None) -> int:
        slot = self.new_slot(example)
        self.nodes[slot] = Instruction(function, tuple(inputs), kind or function)
        return slot

    def log_density(self, function: Callable, inputs: Iterable[int], kind: Hashable = None) -> int:
        return self.add(function, inputs, _LOG_DENSITY, kind)

    def weigh(self, slot: int, turn: int, is_score: bool = False) -> None:
        self.weights.append(DensitySlot(turn, slot))
        if is_score:
            self.scores.append(slot)

    def log_prob(self, latent: Latent) -> int:
        return self.log_density(latent.law.log_prob, (latent.value, *latent.parameters), latent.law.kind)

    def stop_drawing(self, latent: Latent, turn: int) -> None:
        """Weigh a site's value by its density instead."""
        self.weigh(self.log_prob(latent), turn, is_score=latent.has_noise)
        del self.nodes[latent.value], self.latents[latent.site.name]

    def keep_only(self, slots: Container[int]) -> None:
        self.nodes = {slot: node for slot, node in self.nodes.items() if slot in slots}
        self.latents = {name: latent for name, latent in self.latents.items() if latent.value in slots}

    def has_unknown_parents(self, latent: Latent) -> bool:
        return any(slot not in self.constants for slot in latent.parameters)

    def leading_to(self, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The slots that some depend on, each after its inputs and no sooner than it is needed."""
        order: dict[int, None] = {}
        stack = [(slot, False) for slot in wanted][::-1]
        while stack:
            slot, is_ready = stack.pop()
            if slot in order or slot in known:
                continue
            if is_ready or slot not in self.nodes:
                order[slot] = None
            else:
                stack += [(slot, True), *((parent, False) for parent in self.nodes[slot].inputs)]
        return list(order)

    def depths(self, wanted: Iterable[int]) -> dict[int, int]:
        """For each node that some slots depend on, the longest way to it from an input."""
        depths: dict[int, int] = {}
        for slot in self.leading_to(wanted):
            if node := self.nodes.get(slot):
                depths[slot] = 1 + max(depths.get(parent, 0) for parent in node.inputs)
        return depths

    @property
    def dimension(self) -> int:
        return sum(latent.site.example.numel() for latent in self.latents.values())


_LOG_DENSITY = torch.zeros((), dtype=torch.float64)
