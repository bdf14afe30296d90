"""The joint density of the latent sites and the evidence, for a batch of particles."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch

from ppl_cf.inference.taped.layers import Layers
from ppl_cf.inference.taped.rewriting import Form, as_density
from ppl_cf.inference.taped.tape import Tape
from ppl_cf.model.program import Arrays

T = TypeVar("T")


class Draws(NamedTuple):
    """The values of the latent sites by particle, and the part of their log density that the handlers also see."""

    values: Arrays
    score: torch.Tensor


class Density:
    """It takes the particles as *blocks*: one for each group of like sites, with axes for the particle and the site."""

    def __init__(self, tape: Tape, form: Form | None = None) -> None:
        self.tape, self.supports = as_density(tape, form)
        self.slots = _grouped(self.supports, lambda slot: (self._type(slot), self.supports[slot]))
        self._values = {name: latent.value for name, latent in tape.latents.items()} | tape.solved

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.tape, self.slots, [[weight.slot for weight in self.tape.weights]])

    @cached_property
    def depth(self) -> int:
        """How many operations must follow one another."""
        return max(self.tape.depths(weight.slot for weight in self.tape.weights).values())

    def blocks(self, by_slot: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        return [torch.stack([by_slot[slot] for slot in slots], dim=1) for slots in self.slots]

    def log_density(self, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.vmap(lambda *rows: self.layers(*rows)[0].sum())(*blocks)

    def draws(self, blocks: Sequence[torch.Tensor]) -> Draws:
        groups = _grouped(self._values, lambda name: self._type(self._values[name]))
        scored = self.tape.scores
        outputs = [[self._values[name] for name in names] for names in groups]
        layers = Layers(self.tape, self.slots, [*outputs, scored] if scored else outputs)
        results = torch.vmap(layers, chunk_size=max(2**24 // max(layers.cells, 1), 1))(*blocks)
        values: Arrays = {}
        for names, block in zip(groups, results, strict=False):
            values.update(zip(names, block.double().transpose(0, 1).contiguous().numpy(), strict=True))
        return Draws(values, results[-1].sum(1) if scored else torch.zeros(len(blocks[0])))

    def _type(self, slot: int) -> Hashable:
        return self.tape.examples[slot].shape, self.tape.examples[slot].dtype


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
