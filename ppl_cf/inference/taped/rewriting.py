"""Undo the arithmetic between a noise site and what it makes, as in `y = m + 0.3 * noise`.

If `y` is observed, that solves for the noise. If it is the hidden state of a long story, a sampler can move `y` itself,
which disturbs only its neighbours, where moving the noise would disturb all that comes later.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ppl_cf.inference.taped.tape import Instruction, Latent, Tape, Untaped, stack

_NEAR = 1e-3  # of a whole number; the handlers have the last word on what is equal


class Seen(NamedTuple):
    """Evidence on a deterministic site, or on a part of it."""

    name: str
    slot: int
    value: torch.Tensor


def meet_evidence(tape: Tape, evidence: list[Seen], dense: Container[str]) -> None:
    """Weigh the evidence on deterministic sites.

    A noise is solved for if the site is among those that have a density. The others must match by chance.
    """
    parts = [part for seen in evidence for part in _parts(tape, seen)]
    unmet, claimed = {part.slot: part for part in parts}, set[int]()
    if len(unmet) < len(parts) or any(part.value.isnan().any() for part in parts):
        raise Untaped("a deterministic site is observed only in part, or repeats another")
    for latent, chain in _chains(tape, set(unmet), claimed) if parts else ():
        seen = unmet.get(chain[-1])
        if seen and (seen.name in dense if latent.is_continuous else len(chain) == 1):
            _invert(tape, latent, chain, claimed)
            tape.constants[seen.slot] = unmet.pop(seen.slot).value.to(tape.examples[seen.slot].dtype)
            tape.solved[latent.site.name] = latent.value
    for name, slot, value in unmet.values():
        if name in dense or (value % 1).any():
            raise Untaped(f"{name!r} is neither a whole number, nor a sum or a product with a noise of its own")
        tape.weigh(tape.log_density(_log_match, (slot, tape.constant(value))), turn=slot)


def _parts(tape: Tape, seen: Seen) -> list[Seen]:
    """Evidence on a stack is evidence on each of its rows, which a filter can then meet one at a time."""
    if seen.slot in tape.constants or seen.value.isnan().all():
        return []
    node = tape.nodes[seen.slot]
    if node.function is not stack:
        return [seen]
    rows = zip(node.inputs, seen.value, strict=True)
    return [part for slot, value in rows for part in _parts(tape, Seen(seen.name, slot, value))]


class Form(Enum):
    """What a sampler moves. Where a site's bounds depend on others, it is always the noise."""

    AS_WRITTEN = "the values of the sites"
    CENTRED = "the sum, where noise is added to something unknown"
    NON_CENTRED = "the noise of each site that has unknown parents"


def as_density(tape: Tape, form: Form | None) -> tuple[Tape, dict[int, Constraint | None]]:
    """A tape whose weights add up to the log posterior, and its inputs with their supports.

    With no form, the inputs are the values of all the latent sites, whatever their bounds.
    """
    density, claimed, inputs = tape.copy(), set[int](), dict[int, Constraint | None]()
    for latent, chain in _chains(density, (), claimed) if form is Form.CENTRED else ():
        if latent.is_continuous and latent.support is constraints.real and (chain := _up_to_the_past(tape, chain)):
            _invert(density, latent, chain, claimed)
            inputs[chain[-1]] = constraints.real
    for latent in list(density.latents.values()):
        prefers_noise = form is Form.NON_CENTRED and tape.has_unknown_parents(latent)
        if form and latent.has_noise and (prefers_noise or latent.support is None):
            density.weigh(density.log_density(_log_standard_normal, [latent.noise]), turn=latent.value)
            density.scores.append(density.log_prob(latent))
            inputs[latent.noise] = constraints.real
        else:
            density.stop_drawing(latent, turn=latent.value)
            inputs[latent.value] = latent.support
    return density, dict(sorted(inputs.items()))


def _chains(tape: Tape, stops: Container[int], claimed: Container[int]) -> Iterator[tuple[Latent, list[int]]]:
    """Each latent site, last first, and the slots that it alone leads through by steps that can be undone."""
    readers = defaultdict(list)
    for slot, node in tape.nodes.items():
        for parent in node.inputs:
            readers[parent].append(slot)
    for latent in reversed(list(tape.latents.values())):
        chain = [latent.value]
        while chain[-1] not in stops and len(after := readers[chain[-1]]) == 1 and after[0] not in claimed:
            if after[0] not in tape.nodes or not _can_undo(tape, chain[-1], after[0]):
                break
            chain += after
        yield latent, chain


def _can_undo(tape: Tape, before: int, after: int) -> bool:
    function, inputs, _ = tape.nodes[after]
    if tape.examples[before].shape != tape.examples[after].shape:
        return False
    if function is torch.mul or (function is torch.div and inputs[0] == before):
        factor = tape.constants.get(_other(inputs, before))
        return factor is None or bool(factor.all())
    return function in (torch.add, torch.sub, torch.exp)


def _up_to_the_past(tape: Tape, chain: list[int]) -> list[int]:
    """The chain as far as its first sum with an unknown. Empty if there is none, or if a factor may be zero."""
    for at, slot in enumerate(chain[1:]):
        function, inputs, _ = tape.nodes[slot]
        if function is torch.exp:
            break
        other = _other(inputs, chain[at])
        if other in tape.constants:
            continue
        if function in (torch.add, torch.sub):
            return chain[: at + 2]
        if not _is_never_zero(tape, other):
            break
    return []


def _is_never_zero(tape: Tape, slot: int) -> bool:
    """Whether a slot is an exponential, or the value of a continuous site."""
    if slot not in tape.nodes or tape.nodes[slot].function is torch.exp:
        return True
    return any(latent.value == slot and latent.is_continuous for latent in tape.latents.values())


def _invert(tape: Tape, latent: Latent, chain: list[int], claimed: set[int]) -> None:
    """Make the end of the chain an input, and compute the rest from it, with the Jacobian as a weight."""
    steps = [tape.nodes[slot] for slot in chain[1:]]
    tape.stop_drawing(latent, turn=chain[-1])
    tape.nodes.pop(chain[-1], None)
    claimed.update(chain[1:])
    for before, after, (function, inputs, _) in zip(chain, chain[1:], steps, strict=False):
        inverse: tuple = (torch.log, (after,))
        if function is torch.exp:
            tape.weigh(tape.log_density(_log_shrinkage, (after, after)), turn=chain[-1])
        elif function is torch.sub and inputs[1] == before:
            inverse = torch.sub, (inputs[0], after)
        else:
            other = _other(inputs, before)
            inverse = _INVERSE[function], (after, other)
            if function in _JACOBIAN:
                tape.weigh(tape.log_density(_JACOBIAN[function], (other, after)), turn=chain[-1])
        tape.nodes[before] = Instruction(inverse[0], inverse[1], kind=inverse[0])


def _other(inputs: tuple[int, ...], one: int) -> int:
    return inputs[1] if inputs[0] == one else inputs[0]


def _log_match(computed: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    return ((computed.double() - seen).abs() <= _NEAR).all().double().log()


def _log_standard_normal(noise: torch.Tensor) -> torch.Tensor:
    return -0.5 * noise.square().sum()


def _log_stretch(factor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return factor.double().abs().log().expand(value.shape).sum()


def _log_shrinkage(factor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return -_log_stretch(factor, value)


_INVERSE = {torch.add: torch.sub, torch.sub: torch.add, torch.mul: torch.div, torch.div: torch.mul}
_JACOBIAN = {torch.mul: _log_shrinkage, torch.div: _log_stretch}
