"""Code for `int32 advance(words)`, which takes some streams some steps further.

The result is 0, or 1 if an integer input is out of its bounds; then nothing has been written.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import (
    I32,
    I64,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Pointer,
    Rows,
    Value,
)
from gatewise.backends.cpu.codegen.loops import Locate
from gatewise.backends.cpu.codegen.stages import StageEmitter
from gatewise.backends.cpu.codegen.thread_group import Members, ThreadGroup, flushing_denormals
from gatewise.backends.cpu.matmul import calls
from gatewise.backends.cpu.matmul.inline import Factor, emit_inline_product, emit_quantise
from gatewise.backends.cpu.stream.program import StreamMemory, StreamProgram, Word
from gatewise.backends.cpu.target import Storage
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import matrix_strides
from gatewise.graph.planning.schedule import Call, Scope, is_stepwise

# A shorter sum of 8-bit weights does not repay the call of a routine.
_SHORT_SLOTS = 24


class Device(NamedTuple):
    """How an object file's kernel differs: it has one thread and 32-bit integers, and scratch keeps
    nothing."""

    # The distance from one step to the next in each input.
    input_strides: Sequence[int]


class _Kernel:
    def __init__(
        self, code: FunctionBuilder, program: StreamProgram, memory: StreamMemory, device: Device | None
    ) -> None:
        self.code, self.program, self.memory, self.device = code, program, memory, device
        self.step = program.step
        first, stop, self.words = code.arguments
        self.weights, self.state = self.words.address(Word.WEIGHTS), self.words.address(Word.STATE)
        self.all_rows, self.steps = self.words.word(Word.ROWS), self.words.word(Word.STEPS)
        self.everyone = self.group = ThreadGroup(code)
        self.together = code.integer(0).equals(1)
        if not device:
            # The first line of the scratch holds the barrier's counter.
            members = Members(first, stop, self.words.word(Word.MEMBERS), self.words.address(Word.SCRATCH))
            self.everyone = ThreadGroup(code, members)
            if memory.block > 1:
                self.together = self.words.word(Word.TOGETHER) > 0
                own = (self.together.select(*pair) for pair in zip(members[:3], (0, 1, 1), strict=True))
                self.group = ThreadGroup(code, Members(*own, members.counter))  # type: ignore[call-arg]
        self.scratch = self.words.address(Word.SCRATCH) + (0 if device else code.config.line)
        self.scratch += self.together.select(0, first) * (memory.shared + memory.private)
        self.first, self.stop = first, stop
        self.alternating = [] if device or memory.block > 1 else self._opening_products()

    def _opening_products(self) -> list[Call]:
        """The first products of a step, if the matrices do not stay in the L2 cache."""
        if not self.program.outgrows_cache:
            return []
        stages = [stage for own in self.memory.schedule.stages.values() for stage in own]
        return next((stage.products for stage in stages if stage.products), [])

    def private(self, member: Index) -> Pointer:
        return self.scratch + self.memory.shared + member * self.memory.private

    def region(self, node: Node, first: Index = 0) -> Rows:
        offset, stride = self.memory.regions[node]
        return Rows(self.scratch + offset + first * stride, stride)

    def emit(self) -> None:
        """A block is all of a thread's rows for some steps, or some of them for one."""
        code, block, everyone = self.code, self.memory.block, self.everyone
        # Each member's rows make blocks of their own, so that results do not depend on who runs them.
        with code.loop(self.together.select(0, self.first), self.together.select(1, self.stop)) as member:
            low, high = everyone.share(member, self.all_rows)
            low, high = self.together.select(0, low), self.together.select(self.all_rows, high)
            span = 1 if block == 1 else (code.integer(block) // (high - low).at_least(1)).at_least(1)
            # Blocks of even size, so that none passes over all the weights for a few rows.
            blocks = ((high - low + (block - 1)) // block).at_least(1)
            rows = 1 if block == 1 else (high - low + blocks - 1) // blocks
            with code.loop(low, high, rows) as self.top, code.loop(0, self.steps, span) as self.time:
                self.rows = 1 if block == 1 else (high - self.top).at_most(rows)
                self._block(1 if block == 1 else (self.steps - self.time).at_most(span))

    def _step_and_row(self, index: Index) -> tuple[Value, Value]:
        if self.memory.block == 1:
            return self.time, self.top
        at = self.code.integer(index)
        return self.time + at // self.rows, self.top + at % self.rows

    def position(self, index: Index) -> Value:
        """Where a row-step of the block lies in the caller's arrays."""
        time, row = self._step_and_row(index)
        return time * self.all_rows + row

    def _block(self, steps: Index) -> None:
        count, is_one = self.rows * steps, self.memory.block == 1
        with self.group.each(count) as (_, index):
            self._read_inputs(index)
        if not is_one:
            self._exchange_states(0, reading=True)
        self.group.wait()
        for phase, stages in self.memory.schedule.stages.items():
            with calls.repeated(self.code, steps if is_stepwise(phase) and stages else 1) as step:
                own = (step * self.rows, self.rows, step) if is_stepwise(phase) else (0, count, 0)
                _RowSteps(self, *own).run(stages)
                if stages:
                    self.group.wait()
        self._exchange_states(0 if is_one else count, reading=False)
        self.group.wait()

    def alternate(self) -> None:
        """Every other step reads these weights backwards, and so starts with those still in the cache."""
        turn, emitter = self.private(0) + self.memory.turn, _RowSteps(self, 0, 1, 0)
        count = turn.read(I32) + 1
        turn.store(count)
        for odd in self.code.either((count & 1).equals(1)):
            for call in self.alternating[:: -1 if odd else 1]:
                emitter.multiply_row(
                    call, call.node.args[1], lambda base: emitter.locate(0, 0, base), backwards=odd
                )

    def _read_inputs(self, index: Index) -> None:
        """Copies, so that a caller may let an output take an input's place."""
        code = self.code
        for at, (node, spec) in enumerate(zip(self.step.inputs, self.program.inputs, strict=True)):
            given, to = self.words.address(Word.END + at), self.region(node, index).start
            size = node.size if self.device else spec.time_stride or node.size
            pieces, start, stride = node.size // size, self.position(index) * node.size, size
            if self.device:
                start = self.position(index) * self.device.input_strides[at]
            elif spec.time_stride:
                (time, row), is_along = self._step_and_row(index), self.words.word(Word.ALONG_TIME) > 0
                start = is_along.select((row * pieces * self.steps + time) * size, start)
                stride = is_along.select(self.steps * size, size)
            for missing in code.either(given.is_null()) if spec.default is not None else [False]:
                with calls.repeated(code, pieces) as piece:
                    source, own = start + piece * stride, to + piece * size
                    if missing or spec.bounds is None:
                        code.move(size, own, spec.default or 0 if missing else given + source)
                        continue
                    with calls.repeated(code, size) as element:
                        number = _integer(given, source + element, self.device)
                        (own + element).store(number.converted("sitofp", code.real))

    def callers_state(self, row: Index, index: int) -> Pointer:
        found, chosen = self.code.variable(self.top + row), self.words.address(Word.CHOSEN)
        with self.code.if_(chosen.is_null().equals(0)):
            found.set(chosen.word(found.get()))
        return self.state + found.get() * self.program.state_size + self.program.state_offsets[index]

    def _exchange_states(self, first: Index, *, reading: bool) -> None:
        with self.group.each(self.rows) as (_, row):
            for index, node in enumerate(self.step.states):
                if node in self.memory.regions:
                    ends = self.region(node, first + row).start, self.callers_state(row, index)
                    self.code.move(node.size, *(ends if reading else ends[::-1]))


def _integer(start: Pointer, at: Index, device: Device | None) -> Value:
    kind = I32 if device else I64
    return start.moved(at, kind).read(kind)


class _RowSteps(StageEmitter):
    """The `count` row-steps of a block from `first` on."""

    def __init__(self, kernel: _Kernel, first: Index, count: Index, step: Index) -> None:
        super().__init__(kernel.code, kernel.group, count)
        self.kernel, self.memory, self.first, self.step = kernel, kernel.memory, first, step
        self.layout = kernel.program.weights

    def rows(self, base: Node, member: Index) -> Rows:
        kernel, memory, states = self.kernel, self.memory, self.kernel.step.states
        if base.op is Op.PARAMETER:
            return Rows(kernel.weights + self.layout.offsets[base], 0)
        if base.op in (Op.STATE, Op.NEXT_STATE):
            index = states.index(base) if base.op is Op.STATE else base.index
            if memory.block > 1:
                return kernel.region(
                    states[index], self.first + (kernel.rows if base.op is Op.NEXT_STATE else 0)
                )
            is_copied = base.op is Op.NEXT_STATE and states[index] in memory.regions
            return kernel.region(states[index]) if is_copied else Rows(kernel.callers_state(0, index), 0)
        scope = memory.schedule.buffers.get(base, Scope.BLOCK)
        if scope is Scope.ROW and memory.block > 1:
            return Rows(kernel.private(member) + memory.regions[base].offset, 0)
        return kernel.region(base, self.first if scope is Scope.BLOCK else 0)

    def locate(self, member: Index, row: Index, base: Node) -> Pointer:
        if base.op is not Op.OUTPUT:
            return super().locate(member, row, base)
        output = self.kernel.words.address(Word.END + len(self.kernel.step.inputs) + base.index)
        return output + self.kernel.position(self.first + row) * base.size

    def multiply(self, call: Call) -> None:
        code, kernel, product = self.code, self.kernel, call.node.product
        x, weight, *addend = call.node.args
        matrix, own = self.layout.matrix(weight, product), kernel.private(self.group.first)
        is_even = (
            product.width % code.config.lanes == 0
            and matrix_strides(x, product.rows, product.groups).strides[2] == 1
        )
        is_short = matrix.config.storage is Storage.INT8 and matrix.slots <= _SHORT_SLOTS
        if self.memory.block == 1 or product.rows > 1 or is_short or not (product.is_plain or is_even):
            if call not in kernel.alternating:
                super().multiply(call)
            elif call is kernel.alternating[0]:
                kernel.alternate()
            return
        operands = [
            calls.Operand.of(self.rows(node.base, 0), node, product) for node in (x, call.node, *addend)
        ]
        with calls.slabs(code, product, self.count) as slab:
            left, to, *start = map(slab.of, operands)
            if matrix.config.storage is Storage.INT8:
                # A copy for each thread avoids a barrier.
                rounded = Rows(own + self.memory.quantised.offset, self.memory.quantised.stride)
                with code.loop(0, self.count) as row:
                    emit_quantise(
                        left.at(row), product.depth, rounded.at(row), own + self.memory.scales + row
                    )
                left = rounded
            with self.group.members() as member:
                weights, ends = kernel.weights + self.layout.offsets[matrix], (next(iter(start), None), to)
                calls.emit_product(
                    self.group,
                    member,
                    matrix,
                    weights,
                    slab,
                    (left, *ends),
                    self.step,
                    own + self.memory.scales,
                )

    def multiply_row(self, call: Call, weight: Node, locate: Locate, *, backwards: bool = False) -> None:
        (x, _, *addend), product = call.node.args, call.node.product
        own = self.kernel.private(self.group.first)
        matrix, strided = self.layout.matrix(weight, product), matrix_strides(x, product.rows, product.groups)
        factor = Factor(locate(x.base) + strided.offset, strided.strides, own + self.memory.scales)
        if matrix.config.storage is Storage.INT8:
            emit_quantise(factor.start, product.depth, own + self.memory.quantised.offset, factor.scale)
            factor = factor._replace(start=own + self.memory.quantised.offset, strides=(0, 0, 1))
        start = locate(addend[0].base) + addend[0].strided.offset if addend else None
        weights = self.kernel.weights + self.layout.offsets[matrix]
        emit_inline_product(
            matrix, product.rows, factor, weights, start, locate(call.node), backwards=backwards
        )


def emit_advance(
    module: ir.Module, program: StreamProgram, memory: StreamMemory, device: Device | None = None
) -> ir.Function:
    run = FunctionBuilder(module, program.config, "run", first=I64, stop=I64, words=POINTER)
    run.function.linkage = "internal"
    with flushing_denormals(run):
        _Kernel(run, program, memory, device).emit()
    run.finish()

    code = FunctionBuilder(module, program.config, "advance", I32, words=POINTER)
    (words,), failed = code.arguments, code.variable(code.wrap(I32(0)))
    for at, (node, spec) in enumerate(zip(program.step.inputs, program.inputs, strict=True)):
        if spec.bounds:
            with code.loop(0, words.word(Word.ROWS) * words.word(Word.STEPS) * node.size) as index:
                number = _integer(words.address(Word.END + at), index, device)
                with code.if_((number < spec.bounds[0]) | (number >= spec.bounds[1])):
                    failed.set(code.wrap(I32(1)))
    with code.if_(failed.get().equals(0)):
        members, pool = words.word(Word.MEMBERS), words.word(Word.POOL)
        for shared in [False] if device else code.either(pool.equals(0).equals(0)):
            if shared:
                words.address(Word.SCRATCH).store(code.integer(0))
                code.call_address(pool, I32, 0, members, 1, Pointer(code, run.function), words)
            else:
                code.call("run", VOID, 0, members, words)
    code.finish(failed.get())
    return code.function
