"""The entry points of a whole-sequence kernel: they share workers out to threads and gather gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, VOID, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.stages import Rows, move
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup, flushing_denormals
from gatewise.backends.cpu.sequence.arguments import Header
from gatewise.backends.cpu.sequence.chunk import Chunk
from gatewise.backends.cpu.sequence.memory import Memory
from gatewise.backends.cpu.sequence.positions import Places
from gatewise.backends.cpu.sequence.worker import Worker
from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.node import Node, leaf
from gatewise.graph.plan import Plan


class _Entry:
    """`run(arguments, thread, threads)`, which all `threads` must call at the same time."""

    def __init__(
        self, module: ir.Module, format: KernelConfig, plan: Plan, memory: Memory, *, backward: bool
    ) -> None:
        self.code = code = FunctionBuilder(module, format, "run", "pii")
        self.plan, self.memory, self.backward = plan, memory, backward
        self.header, thread, threads = code.arguments
        self.directions, self.groups = (
            self.header.word(field) for field in (Header.DIRECTIONS, Header.GROUPS)
        )
        self.together = self.header.word(Header.TOGETHER) > 0
        self.places = Places(code, self.header, thread)
        self.everyone = ThreadGroup(code, thread, threads, self.header)
        self.team = ThreadGroup(
            code, self.together.select(thread, 0), self.together.select(threads, 1), self.header
        )
        self.threads_per_group = self.together.select(self.header.word(Header.THREADS), 1)

        step, words = plan.step, count(Header.END)
        self.states = [
            [self.header.address(next(words)) for _ in step.states] for _ in range(3 if backward else 2)
        ]
        self.outputs = [
            Rows(
                self.header.address(next(words)),
                self.header.word(next(words)) if backward else self.directions * out.size,
            )
            for out in step.outputs
        ]
        self.first_direction_word = next(words)
        self.leaves = step.inputs + step.parameters

    def _tensor(self, direction: Value, node: Node, *, gradient: bool = False) -> Pointer:
        words = len(self.leaves) * (2 if self.backward else 1)
        position = self.first_direction_word + self.leaves.index(node) + gradient * len(self.leaves)
        return self.header.address(direction * words + position)

    def _scratch(self, worker: Value, member: Index) -> tuple[Pointer, Pointer]:
        shared = self.header.address(Header.SCRATCH) + worker * (
            self.threads_per_group * self.memory.private + self.memory.shared
        )
        return shared, shared + (member * self.memory.private + self.memory.shared)

    def _outer(self, direction: Value, group: Index, weight: Node) -> Rows:
        """Where a group sums a matrix's gradient: the first one in the result, if that needs no padding."""
        region = self.memory.weight_gradient_factors[weight]
        scratch = self._scratch(group * self.directions + direction, 0)[0] + region.offset
        if weight.width % self.code.format.lanes:
            return Rows(scratch, region.stride)
        first = self.code.integer(group).equals(0)
        result = self._tensor(direction, weight, gradient=True)
        return Rows(first.select(result, scratch), first.select(weight.width, region.stride))

    @contextmanager
    def _workers(self) -> Iterator[tuple[Worker, Value, Value]]:
        first, stride = (
            self.together.select(0, self.everyone.member),
            self.together.select(1, self.everyone.size),
        )
        with self.code.loop(first, self.directions * self.groups, stride) as index:
            direction, step = index % self.directions, self.plan.step
            external = {node: Rows(self._tensor(direction, node), node.size) for node in self.leaves}
            for position, (node, (start, stride)) in enumerate(zip(step.outputs, self.outputs, strict=True)):
                place = leaf("output_gradient" if self.backward else "output", position, node.shape)
                external[place] = Rows(start + direction * node.size, stride)
            for position, node in enumerate(step.inputs if self.backward else ()):
                gradient = self._tensor(direction, node, gradient=True)
                external[leaf("input_gradient", position, node.shape)] = Rows(gradient, node.size)
            worker = Worker(
                self.team, self.plan, self.memory, *self._scratch(index, self.team.member), external
            )
            worker.pack()
            yield worker, direction, index // self.directions

    @contextmanager
    def _chunks(self, worker: Worker, direction: Value, group: Value) -> Iterator[Chunk]:
        table = self.header.address(Header.GROUP_TABLE)
        with self.code.loop(table.word(group), table.word(group + 1)) as index:
            yield Chunk(worker, self.header, self.places, index, direction)
            self.team.wait()

    def forward(self, *, saving: bool) -> None:
        with self._workers() as place, self._chunks(*place) as chunk:
            chunk.forward(*self.states, saving=saving)

    def run_backward(self) -> None:
        code = self.code
        with self._workers() as (worker, direction, group):
            for offsets in (self.memory.partial, self.memory.totals):
                for place, offset in offsets.items():
                    move(code, place.size, worker.private + offset, 0)
            weight_gradient_factors = {
                weight: self._outer(direction, group, weight) for weight in self.plan.weight_gradient_factors
            }
            fresh = code.variable(code.integer(0).equals(0))
            with self._chunks(worker, direction, group) as chunk:
                initial, final_gradients, initial_gradients = self.states
                chunk.backward(initial, final_gradients, initial_gradients, weight_gradient_factors, fresh)
        self.everyone.wait()
        with code.loop(0, self.directions) as direction:
            for parameter in dict.fromkeys([*self.plan.weight_gradient_factors, *self.plan.sums]):
                self._gather(direction, parameter)

    def _gather(self, direction: Value, parameter: Node) -> None:
        """Add up the workers' parts of one gradient, always in the same order."""
        code, (height, width) = self.code, parameter.shape
        result = self._tensor(direction, parameter, gradient=True)
        with code.loop(*self.everyone.share(height)) as row:
            to = result + row * width
            in_place = parameter in self.plan.weight_gradient_factors and width % code.format.lanes == 0
            if not in_place:
                move(code, width, to, 0)
            if parameter in self.plan.weight_gradient_factors:
                with code.loop(int(in_place), self.groups) as group:
                    start, stride = self._outer(direction, group, parameter)
                    move(code, width, to, start + row * stride, adding=True)
            if parameter in self.plan.sums:
                with code.loop(0, self.groups) as group, code.loop(0, self.team.size) as member:
                    private = self._scratch(group * self.directions + direction, member)[1]
                    totals = private + self.memory.totals[self.plan.sums[parameter]]
                    move(code, width, to, totals + row * width, adding=True)


def emit_kernel(
    module: ir.Module, format: KernelConfig, plan: Plan, memory: Memory, *, backward: bool, saving: bool
) -> None:
    """Write `run`, and `run_in_pool(arguments)` for the threads of an OpenMP parallel region."""
    entry = _Entry(module, format, plan, memory, backward=backward)
    with flushing_denormals(entry.code):
        if backward:
            entry.run_backward()
        else:
            entry.forward(saving=saving)
    entry.code.finish()

    code = FunctionBuilder(module, format, "run_in_pool", "p")
    asked = (code.call(name, I32) for name in ("omp_get_thread_num", "omp_get_num_threads"))
    code.call("run", VOID, *code.arguments, *(code.wrap(code.builder.sext(value.ir, I64)) for value in asked))
    code.finish()
