"""Record a tape from one run of the model, conditioned on the evidence.

What depends on no unknown site is a constant. So a site that is observed together with its parents leaves no trace.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from ppl_cf.inference.problem import Problem
from ppl_cf.inference.running.handlers import Finished
from ppl_cf.inference.scope import FACTUAL
from ppl_cf.inference.taped.rewriting import Seen, meet_evidence
from ppl_cf.inference.taped.skeleton import Skeleton, rebuild, take_apart
from ppl_cf.inference.taped.tape import Latent, Law, Tape, Untaped, as_the_model_sees, stack
from ppl_cf.model.mechanism import random_mechanism
from ppl_cf.model.reader import Site
from ppl_cf.model.statements import Intercept, Statement

# Arithmetic is taped in one spelling, with its numbers as constants, so that it can be compared and undone.
_ARITHMETIC: dict[str, Callable] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "truediv": torch.div,
}


def record(problem: Problem, group: int) -> Tape:
    """The tape for one row of evidence and one posterior draw."""
    if problem.structure.opaque or not problem.structure.batched:
        raise Untaped("the model branches in Python, or runs only one unit at a time")
    evidence = {name: torch.tensor(rows[0]) for name, rows in problem.evidence_of(np.array([group])).items()}
    recorder = _Recorder(problem)
    with torch.no_grad(), suppress(Finished), recorder, Intercept(recorder.visit):
        pyro.condition(problem.structure.program, data=evidence)()

    tape = recorder.tape
    used = set(tape.leading_to([*(weight.slot for weight in tape.weights), *(seen.slot for seen in recorder.computed)]))
    if gaps := [name for slot, name in recorder.with_gaps.items() if slot in used]:
        raise Untaped(f"{gaps[0]!r} is observed only in part, and other evidence depends on the rest")
    tape.keep_only(used)
    targets = problem.rows_of(problem.solving.targets, np.array([group]))
    meet_evidence(tape, recorder.computed, {name for name, target in targets.items() if not np.isnan(target).any()})
    tape.keep_only(set(tape.leading_to(weight.slot for weight in tape.weights)))
    if not tape.latents:
        raise Untaped("the evidence leaves no noise to search for")
    tape.weights.sort()
    return tape


@dataclass(frozen=True)
class _Call:
    """A torch function, with all of its arguments but the tensors."""

    function: Callable[..., Any]
    arguments: Skeleton
    output: int | None = None  # which one, if it has several
    writes: bool = False  # into its first argument

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        if self.writes:  # into a copy, which each unit must have to itself
            first = tensors[0]
            tensors = (first + sum(torch.zeros_like(other, dtype=first.dtype).sum() for other in tensors), *tensors[1:])
        args, kwargs = rebuild(self.arguments, iter(tensors))
        result = self.function(*args, **kwargs)
        return tensors[0] if self.writes else result if self.output is None else result[self.output]


class _Recorder(TorchFunctionMode):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, self.tape = problem, Tape()
        self.remaining = set(problem.scope.needed[FACTUAL])
        self.computed: list[Seen] = []
        self.with_gaps: dict[int, str] = {}
        self._slots: dict[int, int] = {}  # by the id of a tensor that depends on an unknown site
        self._constants: dict[int, int] = {}
        self._keep_alive: list[torch.Tensor] = []  # so that no id is used twice

    def visit(self, statement: Statement) -> torch.Tensor:
        if not self.remaining:
            raise Finished
        site = self.problem.sites[statement.name]
        self.remaining.discard(site.name)
        if statement.kind == "factor":
            if site.name in self.problem.scored and id(total := statement.log_factor.sum()) in self._slots:
                self.tape.weigh(slot := self._slots[id(total)], turn=slot, is_score=True)
            return site.example
        computed = statement.computed if statement.kind == "deterministic" else None
        self.__exit__(None, None, None)  # what follows is not the model's work
        try:
            return self._random(site, statement) if computed is None else self._deterministic(statement, computed)
        finally:
            self.__enter__()

    def _deterministic(self, statement: Statement, computed: torch.Tensor) -> torch.Tensor:
        name, slot = statement.name, self._slots.get(id(computed))
        seen = statement.fixed if name in self.problem.evidence else None
        if slot is None:
            return computed.clone()
        if seen is None or seen.isnan().all():
            return self._bind(computed.clone(), slot)
        self.computed.append(Seen(name, slot, seen))
        return self._bind(computed.clone(), slot) if seen.isnan().any() else seen.to(computed.dtype, copy=True)

    def _random(self, site: Site, statement: Statement) -> torch.Tensor:
        tape, message = self.tape, statement.message
        tensors: list[torch.Tensor] = []
        law = Law(site, take_apart((message["fn"], message["scale"], message["mask"]), tensors), bool(statement.masks))
        has_unknown_parents = any(id(tensor) in self._slots for tensor in tensors)
        if site.name not in self.problem.observed:
            noise = tape.new_slot(torch.empty(random_mechanism(site).noise_shape(site), dtype=torch.float64))
            parameters = tuple(map(self._slot, tensors))
            slot = tape.add(law.draw, (noise, *parameters), site.example, ("draw", law.kind))
            tape.latents[site.name] = Latent(
                law, parameters, noise, slot, _fixed_support(statement, has_unknown_parents)
            )
            return self._bind(site.example.clone(), slot)

        seen = site.fixed(statement)
        gaps = None if site.name in self.problem.known else seen.isnan()
        seen = seen if gaps is None else torch.where(gaps, site.example, seen)
        if site.name in self.problem.scored and has_unknown_parents:
            inputs = (tape.constant(seen), *map(self._slot, tensors))
            if gaps is None:
                slot = tape.log_density(law.log_prob, inputs, law.kind)
            else:
                whole = tape.constant(~gaps.reshape(*site.batch_shape, -1).any(-1))
                slot = tape.log_density(law.log_prob_where, (whole, *inputs), ("gaps", law.kind))
            tape.weigh(slot, turn=slot, is_score=True)
        value = as_the_model_sees(site, seen).clone()
        if gaps is not None and gaps.any():
            self.with_gaps[slot := tape.new_slot(value)] = site.name
            self._bind(value, slot)
        return value

    def _bind(self, tensor: torch.Tensor, slot: int) -> torch.Tensor:
        self._slots[id(tensor)] = slot
        self._keep_alive.append(tensor)
        return tensor

    def _slot(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        slot = self._constants.get(id(tensor))
        if slot is None or not torch.equal(self.tape.constants[slot], tensor):  # the model may have written into it
            slot = self._constants[id(tensor)] = self.tape.constant(tensor.detach().clone())
        return slot

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        tensors: list[torch.Tensor] = []
        arguments = take_apart((args, kwargs := kwargs or {}), tensors)
        name = getattr(func, "__name__", "")
        if not any(id(tensor) in self._slots for tensor in tensors):
            return func(*args, **kwargs)
        if name == "broadcast_tensors":
            return tuple(map(self._broadcast, args, func(*args)))
        inputs = list(map(self._slot, tensors))
        result = func(*args, **kwargs)
        writes = name == "__setitem__" or (name.endswith("_") and result is tensors[0])
        if writes or (isinstance(result, torch.Tensor) and result is not tensors[0]):
            result_or_target = tensors[0] if writes else result
            call = None if kwargs else self._plain(name.strip("_"), args, inputs, result_or_target)
            function, inputs = call or (_Call(func, arguments, writes=writes), inputs)
            self._bind(result_or_target, self.tape.add(function, inputs, result_or_target))
        elif isinstance(result, tuple | list):
            for at, output in enumerate(result):
                if isinstance(output, torch.Tensor):
                    self._bind(output, self.tape.add(_Call(func, arguments, at), inputs, output))
        return result

    def _broadcast(self, given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """Every distribution broadcasts its parameters, which must not make a constant look unknown."""
        if id(given) not in self._slots:
            return output
        slot = self._slots[id(given)]
        if output.shape != given.shape:
            expand = _Call(torch.Tensor.expand, take_apart(((given, output.shape), {}), []))
            slot = self.tape.add(expand, [slot], output)
        return self._bind(output, slot)

    def _plain(self, name: str, args: tuple, inputs: list[int], result: torch.Tensor) -> tuple[Callable, list] | None:
        """A common operation in its one spelling, and its inputs. None for any other."""
        if name == "exp":
            return torch.exp, inputs
        if name == "stack" and len(args) == 1:
            return stack, inputs
        if name == "getitem" and type(args[1]) is int:
            return operator.getitem, [*inputs, self.tape.constant(torch.tensor(args[1]))]
        is_reflected = name.startswith("r")
        function = _ARITHMETIC.get(name.removeprefix("r"))
        if function is None or len(args) != 2 or not result.is_floating_point():
            return None
        if len(inputs) == 1:
            number_at = 1 if isinstance(args[0], torch.Tensor) else 0
            inputs.insert(number_at, self.tape.constant(torch.tensor(args[number_at], dtype=result.dtype)))
        return function, inputs[::-1] if is_reflected else inputs


def _fixed_support(statement: Statement, has_unknown_parents: bool) -> constraints.Constraint | None:
    support = statement.fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    may_move = has_unknown_parents and any(isinstance(bound, torch.Tensor) for bound in vars(support).values())
    return None if may_move or support.is_discrete else support
