"""Code that runs the phases of a plan on one block of steps, and knows the address of every place."""

from collections.abc import Callable
from functools import partial

from gatewise.backends.cpu.codegen.builder import VOID, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.stages import (
    Rows,
    address,
    emit_loop,
    emit_outer,
    emit_pack,
    emit_product,
    move,
)
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup
from gatewise.backends.cpu.sequence.memory import Memory, Region
from gatewise.graph.node import Node, viewed
from gatewise.graph.plan import Plan
from gatewise.graph.schedule import Phase, Scope


class Worker:
    """`external` gives the caller's tensor for each leaf that stands for one."""

    def __init__(
        self,
        team: ThreadGroup,
        plan: Plan,
        memory: Memory,
        shared: Pointer,
        private: Pointer,
        external: dict[Node, Rows],
    ) -> None:
        self.code: FunctionBuilder = team.code
        self.team, self.plan, self.memory = team, plan, memory
        self.shared, self.private, self.external = shared, private, external
        self.tokens, self.rows = private + memory.tokens, private + memory.rows
        # The saved values of the current block.
        self.saved = self.code.null

    def region(self, region: Region, first: Index = 0) -> Rows:
        return Rows(self.shared + region.offset + first * region.stride, region.stride)

    def carry(self, index: int, step: Index) -> Rows:
        """The gradient of state `index` as it is before `step`."""
        return self.region(self.memory.carries[index], (step & 1) * self.memory.block)

    def pack(self) -> None:
        for (weight, transposed), offset in self.memory.packed.items():
            emit_pack(
                self.code, self.team, weight, transposed, self.external[weight].start, self.shared + offset
            )
        with self.code.if_(self.team.is_last):
            for vector, offset in self.memory.addends.items():
                source = address(vector, lambda node: self.external[node].start)
                move(self.code, vector.width, self.shared + offset, source)

    def _matrix(self, node: Node, first: Index, count: Index, step: Index) -> Rows:
        """The evenly spaced rows of `node` for the `count` tokens from `first` on."""
        memory, source = self.memory, viewed(node)
        if source.op == "state":
            rows = self.region(memory.history[self.plan.step.states.index(source)], first)
        elif source.op == "next_state":
            rows = self.region(memory.history[source.attr], first + count)
        elif source.op in ("carry", "next_carry"):
            rows = self.carry(source.attr, step + (source.op == "carry"))
        elif source.op == "saved":
            start = self.saved + memory.saved_offsets[source.attr] + first * memory.saved_width
            rows = Rows(start, memory.saved_width)
        elif source.op == "running_sum":
            rows = Rows(self.private + memory.partial[source], 0)
        elif (scope := self.plan.schedule.buffers[source]) is Scope.ROW:
            rows = Rows(self.private + memory.buffers[source].offset, 0)
        else:
            rows = self.region(memory.buffers[source], first if scope is Scope.BLOCK else 0)
        return Rows(address(node, lambda _: rows.start), rows.stride)

    def _locate(self, matrix: Callable[[Node], Rows], first: Index, row: Value, node: Node) -> Pointer:
        if node.op == "parameter":
            return self.external[node].start
        if node in self.external:
            start, stride = self.external[node]
            return start + (self.rows if node.op == "mask" else self.tokens).word(row + first) * stride
        start, stride = matrix(node)
        return start + row * stride

    def _factor(self, rows: Rows, count: Value, depth: int) -> Rows:
        """The left factor of a product in its format. A copy for each member spares a meeting."""
        if not self.code.format.bfloat16:
            return rows
        narrowed = Rows(self.private + self.memory.narrowed.offset, self.memory.narrowed.stride)
        self.code.call("narrow", VOID, count, depth, *rows, *narrowed)
        return narrowed

    def run(self, phase: Phase, first: Index, count: Value, step: Index = 0) -> None:
        """Run `phase` on `count` tokens. Members meet between stages; the caller has them meet at the end."""
        code, memory = self.code, self.memory
        matrix = partial(self._matrix, first=first, count=count, step=step)
        for index, stage in enumerate(self.plan.schedule.stages[phase]):
            if index:
                self.team.wait()
            for node, place in stage.products:
                x, weight, *rest = node.args
                addends = [
                    Rows(self.shared + memory.addends[arg], 0) if arg in memory.addends else matrix(arg)
                    for arg in rest
                ]
                packed = memory.packed.get((weight, node.attr))
                weights = self.external[weight].start if packed is None else self.shared + packed
                operands = (
                    self._factor(matrix(x), count, x.width),
                    next(iter(addends), None),
                    matrix(place),
                    weights,
                )
                emit_product(code, self.team, node, count, *operands, packed=packed is not None, turn=step)
            if stage.loops:
                with code.loop(*self.team.share(count)) as row:
                    for loop in stage.loops:
                        emit_loop(code, loop, partial(self._locate, matrix, first, row))

    def run_whole(self, phase: Phase, count: Value) -> None:
        if self.plan.schedule.stages[phase]:
            self.run(phase, 0, count)
            self.team.wait()

    def add_outer_products(self, count: Value, gradients: dict[Node, Rows], fresh: Value) -> None:
        room = self.private + self.memory.narrowed_outer if self.code.format.bfloat16 else None
        for weight, pairs in self.plan.weight_gradient_factors.items():
            for index, pair in enumerate(pairs):
                left, right = (self._matrix(factor, 0, count, 0) for factor in pair)
                starts = fresh & int(index == 0)
                emit_outer(
                    self.code, self.team, weight, count, (left, right), gradients[weight], starts, room
                )
