"""The entry point of a whole-sequence kernel: it shares workers out to threads and gathers gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I64, POINTER, FunctionBuilder, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.thread_group import Members, ThreadGroup, flushing_denormals
from gatewise.backends.cpu.sequence.arguments import Header, Pass
from gatewise.backends.cpu.sequence.chunk import Chunk
from gatewise.backends.cpu.sequence.memory import SequenceMemory, as_matrix
from gatewise.backends.cpu.sequence.positions import Positions
from gatewise.backends.cpu.sequence.worker import Worker
from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan
from gatewise.graph.strides import is_dynamic


class _Entry:
    def __init__(
        self, module: ir.Module, config: KernelConfig, plan: Plan, memory: SequenceMemory, *, backward: bool
    ) -> None:
        self.code = code = FunctionBuilder(module, config, "run", first=I64, stop=I64, arguments=POINTER)
        self.plan, self.memory, self.backward = plan, memory, backward
        self.first, self.stop, self.header = code.arguments
        code.length, members = self.header.word(Header.LENGTH), self.header.word(Header.MEMBERS)
        self.directions, self.groups = (
            self.header.word(field) for field in (Header.DIRECTIONS, Header.GROUPS)
        )
        self.together = self.header.word(Header.TOGETHER) > 0
        self.positions = Positions(code, self.header, self.first)
        self.everyone = ThreadGroup(code, Members(self.first, self.stop, members, self.header))
        self.threads_per_group = self.together.select(members, 1)
        own = self.together.select(self.first, 0), self.together.select(self.stop, 1)
        self.group = ThreadGroup(code, Members(*own, self.threads_per_group, self.header))

        step, self.leaves = plan.step, plan.step.inputs + plan.step.parameters
        outputs, states = len(step.outputs), len(step.states)
        finals, initial = Header.END + outputs, Header.END + outputs + states
        self.first_leaf, self.tensors = initial + states, self.directions * len(self.leaves) + states
        self.states = [
            [self.header.address(first + index) for index in range(states)]
            for first in (initial, finals, self.tensors + initial)[: 2 + backward]
        ]
        self.outputs = [
            Rows(
                self.header.address(Header.END + index),
                self.header.word(2 * self.tensors + (initial + index))
                if backward
                else self.directions * out.size,
            )
            for index, out in enumerate(step.outputs)
        ]

    def _tensor(self, direction: Value, node: Node, *, gradient: bool = False) -> Pointer:
        position = direction * len(self.leaves) + (self.first_leaf + self.leaves.index(node))
        return self.header.address(position + self.tensors if gradient else position)

    def _scratch(self, worker: Value) -> Pointer:
        return self.header.address(Header.SCRATCH) + worker * (
            self.threads_per_group * self.memory.private + self.memory.shared
        )

    def _sums_in_place(self, weight: Node) -> bool:
        """Whether the first group sums this matrix's gradient in the result, whose rows then need no
        padding."""
        width = as_matrix(weight)[1]
        return (
            weight in self.plan.weight_gradient_factors
            and width % self.code.config.lanes == 0
            and not is_dynamic(width)
        )

    def _weight_gradient(self, direction: Value, group: Index, weight: Node) -> Rows:
        region = self.memory.weight_gradients[weight]
        scratch = self._scratch(group * self.directions + direction) + region.offset
        if not self._sums_in_place(weight):
            return Rows(scratch, region.stride)
        first, result = self.code.integer(group).equals(0), self._tensor(direction, weight, gradient=True)
        return Rows(first.select(result, scratch), first.select(as_matrix(weight)[1], region.stride))

    @contextmanager
    def _workers(self) -> Iterator[tuple[Worker, Value, Value]]:
        count = self.directions * self.groups
        low, high = self.everyone.share(self.first, count)[0], self.everyone.share(self.stop - 1, count)[1]
        with self.code.loop(self.together.select(0, low), self.together.select(count, high)) as index:
            direction, step = index % self.directions, self.plan.step
            external = {node: Rows(self._tensor(direction, node), node.size) for node in self.leaves}
            for position, (node, output) in enumerate(zip(step.outputs, self.outputs, strict=True)):
                target = leaf(Op.OUTPUT_GRADIENT if self.backward else Op.OUTPUT, position, node.shape)
                external[target] = output.moved(direction * node.size)
            for position, node in enumerate(step.inputs if self.backward else ()):
                gradient = self._tensor(direction, node, gradient=True)
                external[leaf(Op.INPUT_GRADIENT, position, node.shape)] = Rows(gradient, node.size)
            worker = Worker(self.group, self.plan, self.memory, self._scratch(index), external)
            worker.pack()
            yield worker, direction, index // self.directions

    @contextmanager
    def _chunks(self, worker: Worker, direction: Value, group: Value) -> Iterator[Chunk]:
        table = self.header.address(Header.GROUP_TABLE)
        with self.code.loop(table.word(group), table.word(group + 1)) as index:
            yield Chunk(worker, self.header, self.positions, index, direction)
            self.group.wait()

    def forward(self, *, saving: bool) -> None:
        with self._workers() as assigned, self._chunks(*assigned) as chunk:
            chunk.forward(*self.states, saving=saving)

    def run_backward(self) -> None:
        code, factors = self.code, self.plan.weight_gradient_factors
        with self._workers() as (worker, direction, group):
            with self.group.members() as member:
                for target, offset in (*self.memory.partial.items(), *self.memory.totals.items()):
                    code.move(target.size, worker.private(member) + offset, 0)
            gradients = {weight: self._weight_gradient(direction, group, weight) for weight in factors}
            fresh = code.variable(code.integer(0).equals(0))
            with self._chunks(worker, direction, group) as chunk:
                initial, final_gradients, initial_gradients = self.states
                chunk.backward(initial, final_gradients, initial_gradients, gradients, fresh)
        self.everyone.wait()
        with code.loop(0, self.directions) as direction:
            for parameter in dict.fromkeys([*factors, *self.plan.sums]):
                self._gather(direction, parameter)

    def _gather(self, direction: Value, parameter: Node) -> None:
        """Add up the workers' parts of one gradient, always in the same order."""
        code, memory, (height, width) = self.code, self.memory, as_matrix(parameter)
        with self.everyone.each(height) as (_, row):
            to, in_place = (
                self._tensor(direction, parameter, gradient=True) + row * width,
                self._sums_in_place(parameter),
            )
            if not in_place:
                code.move(width, to, 0)
            if parameter in self.plan.weight_gradient_factors:
                with code.loop(int(in_place), self.groups) as group:
                    code.move(
                        width, to, self._weight_gradient(direction, group, parameter).at(row), adding=True
                    )
            if parameter in self.plan.sums:
                with code.loop(0, self.groups) as group, code.loop(0, self.threads_per_group) as member:
                    private = (
                        self._scratch(group * self.directions + direction)
                        + memory.shared
                        + member * memory.private
                    )
                    code.move(
                        width,
                        to,
                        private + memory.totals[self.plan.sums[parameter]] + row * width,
                        adding=True,
                    )


def emit_kernel(
    module: ir.Module, config: KernelConfig, plan: Plan, memory: SequenceMemory, kind: Pass
) -> None:
    """Write `run(first, stop, arguments)`. The calls for all members have to be made at the same time."""
    entry = _Entry(module, config, plan, memory, backward=kind is Pass.BACKWARD)
    with flushing_denormals(entry.code):
        if kind is Pass.BACKWARD:
            entry.run_backward()
        else:
            entry.forward(saving=kind is Pass.TRAINING)
    entry.code.finish()
