"""Run a tape with its like steps as one operation, so that a loop costs what a vectorised model would."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ppl_cf.inference.taped.tape import Tape

_MOST_SLICES = 4  # past this, one index is quicker than joining slices


class _Place(NamedTuple):
    """Where a slot's value is: a row of a block, or the whole of it."""

    block: int
    row: int | None


_Gather = Callable[[list[torch.Tensor]], torch.Tensor]


class Layers:
    """A function of one unit, from blocks of input slots to blocks of output slots. Each block has a row for each."""

    def __init__(self, tape: Tape, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> None:
        self.tape, self.places = tape, dict[int, _Place]()
        self.sizes: list[int] = []  # by block: its rows, or 0 if it is a single value
        self.steps: list[tuple[Callable, list[_Gather]]] = []  # each adds a block
        self.cells = 0  # the numbers that they compute
        for slots in inputs:
            self._add_block(slots, stacked=True)
        for alike in self._alike(tape.depths(slot for slots in outputs for slot in slots)):
            self._add_step(alike)
        self.outputs = [self._stacked(slots) for slots in outputs]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        blocks = list(inputs)
        for function, arguments in self.steps:
            blocks.append(function(*[gather(blocks) for gather in arguments]))
        return [gather(blocks) for gather in self.outputs]

    def _alike(self, depths: dict[int, int]) -> list[list[int]]:
        """Nodes of one kind that are equally far from the inputs, and so cannot depend on each other."""
        tape, groups = self.tape, defaultdict(list)
        for slot, depth in depths.items():
            node = tape.nodes[slot]
            types = tuple((tape.examples[parent].shape, tape.examples[parent].dtype) for parent in node.inputs)
            groups[depth, node.kind, types].append(slot)
        return [sorted(groups[key]) for key in sorted(groups, key=lambda key: key[0])]

    def _add_step(self, slots: list[int]) -> None:
        nodes = [self.tape.nodes[slot] for slot in slots]
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        axes = tuple(None if self._is_shared(column) else 0 for column in columns)
        arguments = [
            self._single(column[0]) if axis is None else self._stacked(column)
            for column, axis in zip(columns, axes, strict=True)
        ]
        stacked = 0 in axes
        self.steps.append((torch.vmap(nodes[0].function, axes) if stacked else nodes[0].function, arguments))
        self.cells += len(slots) * self.tape.examples[slots[0]].numel()
        self._add_block(slots, stacked)

    def _add_block(self, slots: Sequence[int], stacked: bool) -> None:
        self.places.update((slot, _Place(len(self.sizes), row if stacked else None)) for row, slot in enumerate(slots))
        self.sizes.append(len(slots) if stacked else 0)

    def _is_shared(self, slots: Sequence[int]) -> bool:
        constants, distinct = self.tape.constants, set(slots)
        if len(distinct) > 1 and distinct <= constants.keys():
            return all(torch.equal(constants[slots[0]], constants[slot]) for slot in distinct)
        return len(distinct) == 1

    def _single(self, slot: int) -> _Gather:
        if (constant := self.tape.constants.get(slot)) is not None:
            return lambda _: constant
        block, row = self.places[slot]
        return lambda blocks: blocks[block] if row is None else blocks[block][row]

    def _stacked(self, slots: Sequence[int]) -> _Gather:
        """The values of some slots as one block."""
        constants = self.tape.constants
        fixed = {slot: row for row, slot in enumerate(dict.fromkeys(slot for slot in slots if slot in constants))}
        table = torch.stack([constants[slot] for slot in fixed]) if fixed else torch.empty(0)
        places = [(-1, fixed[slot]) if slot in fixed else self.places[slot] for slot in slots]
        sizes = {block: len(table) if block < 0 else self.sizes[block] for block, _ in places}

        def rows(blocks: list[torch.Tensor], block: int, start: int, stop: int) -> torch.Tensor:
            whole = table if block < 0 else blocks[block] if sizes[block] else blocks[block][None]
            return whole if stop - start == len(whole) else whole[start:stop]

        runs: list[list[int]] = []  # block, start and stop
        for block, row in places:
            if runs and runs[-1][0] == block and runs[-1][2] == row:
                runs[-1][2] += 1
            else:
                runs.append([block, row or 0, (row or 0) + 1])
        index = None
        if len(runs) > max(_MOST_SLICES, len(sizes)):
            runs, starts, start = [[block, 0, size or 1] for block, size in sizes.items()], {}, 0
            for block, _, size in runs:
                starts[block], start = start, start + size
            index = torch.tensor([starts[block] + (row or 0) for block, row in places])

        def gather(blocks: list[torch.Tensor]) -> torch.Tensor:
            joined = torch.cat([rows(blocks, *run) for run in runs]) if len(runs) > 1 else rows(blocks, *runs[0])
            return joined if index is None else joined.index_select(0, index)

        return gather
