"""The log posterior and its gradient, in coordinates that have no bounds."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.distributions import biject_to

from ppl_cf.inference.taped.density import Density
from ppl_cf.inference.taped.hamiltonian import ChainState
from ppl_cf.inference.taped.rewriting import Form
from ppl_cf.inference.taped.tape import Tape

DEEP = 64  # operations in a row; past this, most of a gradient's cost is Python's


def densities(tape: Tape) -> Iterator[Density]:
    """The forms of the density that are worth trying, the likeliest first.

    Groups with little data form a funnel unless their noise is moved, and a long story is slow unless its states are.
    """
    written = Density(tape, Form.AS_WRITTEN)
    if written.depth > DEEP:
        yield Density(tape, Form.CENTRED)
        return
    yield written
    is_shallow = max(tape.depths(weight.slot for weight in tape.weights).values()) <= DEEP
    if is_shallow and any(latent.has_noise and tape.has_unknown_parents(latent) for latent in tape.latents.values()):
        yield Density(tape, Form.NON_CENTRED)


class UnconstrainedPosterior:
    def __init__(self, density: Density) -> None:
        self.density = density
        self.examples = [density.tape.examples[slots[0]] for slots in density.slots]
        self.transforms = [biject_to(density.supports[slots[0]]) for slots in density.slots]
        self.shapes = [
            (len(slots), *transform.inverse_shape(example.shape))
            for slots, transform, example in zip(density.slots, self.transforms, self.examples, strict=True)
        ]

    def __call__(self, position: np.ndarray) -> ChainState:
        with torch.enable_grad():
            point = torch.from_numpy(position).requires_grad_()
            blocks, log_jacobian = self.constrained(point)
            try:
                log_density = self.density.log_density(blocks) + log_jacobian
            except torch.linalg.LinAlgError:  # one chain has strayed, and the whole batch must turn back
                return ChainState(position, np.full(len(position), np.nan), np.full_like(position, np.nan))
            (gradient,) = torch.autograd.grad(log_density.sum(), point)
        return ChainState(position, log_density.detach().numpy(), gradient.numpy())

    def constrained(self, point: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor | float]:
        blocks, log_jacobian = [], 0.0
        parts = point.split([math.prod(shape) for shape in self.shapes], dim=1)
        for part, shape, transform, example in zip(parts, self.shapes, self.transforms, self.examples, strict=True):
            value = transform(free := part.reshape(-1, *shape))
            if value is not free:
                log_jacobian = log_jacobian + transform.log_abs_det_jacobian(free, value).flatten(1).sum(1)
            blocks.append(value.to(example.dtype))
        return blocks, log_jacobian

    def unconstrained(self, blocks: list[torch.Tensor]) -> np.ndarray:
        pairs = zip(self.transforms, blocks, strict=True)
        return torch.cat([transform.inv(block.double()).flatten(1) for transform, block in pairs], dim=1).numpy()
