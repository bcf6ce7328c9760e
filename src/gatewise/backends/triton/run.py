"""The forward and backward pass of a step over a batch, on contiguous float32 tensors.

| Argument | Shape |
|---|---|
| input, flag, output, or a gradient of one | (positions, directions, size) |
| mask, state, or a state's gradient | (rows, directions, size), in the caller's order of rows |
| parameter, or its gradient | (1, directions, size) |
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gatewise.backends.triton.batch_tables import BatchTables
from gatewise.backends.triton.layout import Carry, Slot
from gatewise.backends.triton.program import (
    LANES,
    Program,
    Tensors,
    backward_program,
    forward_program,
    saved_values,
)
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.step import Step


class TritonRun(NamedTuple):
    step: Step
    tables: BatchTables
    precision: str
    # The tensor of each of the step's inputs and parameters, and each initial state or None.
    leaves: Sequence[Tensor]
    initial: Sequence[Tensor | None]

    def forward(self, saving: bool) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """The outputs, the final states, and if `saving` what `backward` will need."""
        step, tables = self.step, self.tables
        program = forward_program(step, self.precision, saving)
        saved = self.leaves[0].new_empty(sum(self._saved_sizes())) if saving else None
        outputs = [self._by_position(node) for node in step.outputs]
        memory = self._run(program, _numbered(Op.OUTPUT, step.outputs, outputs), saved)
        ending = tables.count + tables.unsorted if program.layout.keeps_history else tables.ending
        return outputs, [memory[state].index_select(0, ending) for state in step.states], saved

    def backward(
        self,
        saved: Tensor,
        output_gradients: Sequence[Tensor],
        final_gradients: Sequence[Tensor | None],
        wanted: tuple[Node, ...],
    ) -> tuple[list[Tensor], dict[Node, Tensor]]:
        """The gradients of the initial states, and those of the `wanted` inputs and parameters."""
        step, tables = self.step, self.tables
        program = backward_program(step, self.precision, wanted)
        memory = _numbered(Op.OUTPUT_GRADIENT, step.outputs, output_gradients)
        found = {node: self._by_position(node) for node in wanted if node.op is Op.INPUT}
        for node, by_position in found.items():
            memory[leaf(Op.INPUT_GRADIENT, step.inputs.index(node), node.shape)] = by_position
        for state, gradient in zip(step.states, final_gradients, strict=True):
            memory[Carry(state)] = carry = self._blank(2 * tables.rows, state.size, zeros=gradient is None)
            if gradient is not None:
                # A row joins at its last step, which may have either parity.
                for half in carry.chunk(2):
                    half.index_copy_(0, tables.unsorted, gradient)
        memory = self._run(program, memory, saved)
        found |= {node: self._summed(program, node, memory) for node in wanted if node.op is Op.PARAMETER}
        return [memory[Carry(state)].index_select(0, tables.unsorted) for state in step.states], found

    def _blank(self, slots: int, size: int, *, zeros: bool = False) -> Tensor:
        like = self.leaves[0]
        return (like.new_zeros if zeros else like.new_empty)(slots, self.tables.directions, size)

    def _by_position(self, node: Node) -> Tensor:
        return self._blank(self.tables.slots, node.size, zeros=self.tables.count < self.tables.slots)

    def _saved_sizes(self) -> list[int]:
        """Whole multiples of 16 bytes, since another alignment would compile another kernel."""
        sizes = (self.tables.count * self.tables.directions * node.size for node in saved_values(self.step))
        return [size + -size % 4 for size in sizes]

    def _run(self, program: Program, memory: Tensors, saved: Tensor | None) -> Tensors:
        step, tables, layout = self.step, self.tables, program.layout
        memory.update(zip(step.inputs + step.parameters, self.leaves, strict=True))
        if program.plan.saved and saved is not None:
            memory |= _numbered(Op.SAVED, program.plan.saved, saved.split(self._saved_sizes()))
        slots, starting = 2 * tables.rows, tables.unsorted
        if layout.keeps_history:
            slots, starting = tables.count + tables.rows, tables.starting
        for state, given, value in zip(step.states, self.initial, step.initial, strict=True):
            memory[state] = room = self._blank(slots, state.size)
            if given is None:
                room.index_fill_(0, starting, value)
            else:
                room.index_copy_(0, starting, given)
        sums = set(program.plan.sums.values())
        for home, slot in layout.slots.items():
            if home not in memory:
                lanes = max(tables.rows, min(tables.count, LANES) * (home in layout.in_whole_phases))
                slots = tables.count if slot is Slot.ROW_STEP else lanes
                memory[home] = self._blank(slots, home.size, zeros=home in sums)
        program.run(tables, memory)
        return memory

    def _summed(self, program: Program, parameter: Node, memory: Tensors) -> Tensor:
        plan, tables = program.plan, self.tables
        if parameter in plan.sums:
            total = memory[plan.sums[parameter]].sum(0, keepdim=True)
        else:
            total = self._blank(1, parameter.size, zeros=True)
        for pair in plan.weight_gradient_factors.get(parameter, ()):
            lefts, rights = (
                program.matrix(factor, tables, memory, 0, tables.count, 0) for factor in pair[:2]
            )
            for out, left, right in zip(total.view(-1, *parameter.shape), lefts, rights, strict=True):
                torch.addmm(out, left.T, right, out=out)
        return total


def _numbered(op: Op, nodes: Sequence[Node], tensors: Sequence[Tensor]) -> Tensors:
    pairs = enumerate(zip(nodes, tensors, strict=True))
    return {leaf(op, index, node.shape): tensor for index, (node, tensor) in pairs}
