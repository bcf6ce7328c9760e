"""Code that takes one tile after another through time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.arena import Region
from gatewise.backends.cpu.codegen.builder import I64, POINTER, FunctionBuilder, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.stages import StageEmitter
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup, flushing_denormals
from gatewise.backends.cpu.target import KernelConfig
from gatewise.backends.cpu.tiled.memory import Header, PlanMemory, Strides, TiledMemory
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.planning.plan import Plan
from gatewise.graph.planning.schedule import Phase


class _Item:
    """One tile of one row: where its pieces of the caller's tensors lie."""

    def __init__(self, header: Pointer, splits: int, member: Value, number: Value) -> None:
        self.code, self.header, self.member, self.indices = header.code, header, member, list[Value]()
        for split in reversed(range(splits)):
            count = header.word(Header.END + split)
            self.indices.insert(0, number % count)
            number //= count
        entry = header.address(Header.ROWS).words(3 * number)
        self.state_row, self.step_row, self.steps = (entry.word(field) for field in range(3))
        self.is_forward, self.times = header.word(Header.REVERSE).equals(0), header.address(Header.TIMES)
        self.scratch = header.address(Header.SCRATCH) + member * header.word(Header.SCRATCH_STRIDE)
        self._word = Header.END + splits

    def next_tensor(self, *, per_step: bool) -> Rows:
        words = self.header.words(self._word)
        self._word += Strides.END + len(self.indices)
        start = words.address(0) + self.member % words.word(Strides.COPIES) * words.word(Strides.COPY)
        start += (self.step_row if per_step else self.state_row) * words.word(Strides.ROW)
        for split, index in enumerate(self.indices):
            start += index * words.word(Strides.END + split)
        return Rows(start, words.word(Strides.TIME) if per_step else 0)

    def next_states(self, states: Sequence[Node]) -> list[Pointer]:
        return [self.next_tensor(per_step=False).start for _ in states]

    def time(self, step: Value) -> Value:
        return self.times.word(self.is_forward.select(step, self.steps - 1 - step))


class _Block(NamedTuple):
    number: Value
    first: Value
    steps: Value


class _Steps(StageEmitter):
    """The `count` steps of a block from `offset` on."""

    def __init__(self, run: "_Pass", block: _Block, offset: Index, count: Index) -> None:
        super().__init__(run.code, ThreadGroup(run.code), count)
        self.owner, self.block, self.offset = run, block, offset

    def rows(self, base: Node, member: Index) -> Rows:
        raise NotImplementedError("a tile has no products")

    def locate(self, member: Index, row: Index, base: Node) -> Pointer:
        run, within = self.owner, row + self.offset
        step = self.block.first + within
        if base in run.tensors:
            return run.tensors[base].at(run.item.time(step))
        if base.op in (Op.STATE, Op.NEXT_STATE):
            index = run.plan.step.states.index(base) if base.op is Op.STATE else base.index
            return run.states(self.block.first, step + int(base.op is Op.NEXT_STATE))[index]
        if base.op in (Op.CARRY, Op.NEXT_CARRY):
            return run.carries(step + int(base.op is Op.CARRY))[base.index]
        return run.at(run.memory.regions[base], within)


class _Pass:
    """One plan on one item. `tensors` has the leaves that stand for the caller's."""

    def __init__(
        self, item: _Item, plan: Plan, memory: PlanMemory, tensors: dict[Node, Rows], block: int
    ) -> None:
        self.code, self.item, self.plan, self.memory, self.block = item.code, item, plan, memory, block
        used = {node.base for own in plan.schedule.items() for node in (*own.loaded, *own.targets)}
        self.tensors = {node: rows for node, rows in tensors.items() if node in used}

    def at(self, region: Region, row: Index) -> Pointer:
        return self.item.scratch + region.offset + (row * region.stride if region.stride else 0)

    def states(self, first: Index, step: Index) -> list[Pointer]:
        """As they are before `step`, in the block that starts at `first`."""
        row = step - first if self.memory.has_history else step & 1
        return [self.at(region, row) for region in self.memory.states]

    def carries(self, step: Index) -> list[Pointer]:
        return [self.at(region, step & 1) for region in self.memory.carries]

    def _prefetch(self, step: Value) -> None:
        """A tile's pieces are too far apart for the processor to foresee."""
        time, line = self.item.time(step.at_least(0).at_most(self.item.steps - 1)), self.code.config.line
        for node, rows in self.tensors.items():
            if isinstance(rows.stride, Value):
                start = rows.at(time)
                for first, count in self.code.pieces(-(-node.size // line), 8):
                    for at in range(count):
                        (start + (first + at) * line).prefetch()

    def run(self, block: _Block) -> None:
        stages, is_backward = self.plan.schedule.stages, self.memory.has_history
        _Steps(self, block, 0, block.steps).run(stages[Phase.BEFORE])
        with self.code.loop(0, block.steps) as offset:
            if not is_backward:
                self._prefetch(block.first + offset + self.block)
            _Steps(self, block, offset, 1).run(stages[Phase.FORWARD])
        if is_backward:
            with self.code.loop(0, block.steps) as passed:
                offset = block.steps - 1 - passed
                self._prefetch(block.first + offset - self.block)
                _Steps(self, block, offset, 1).run(stages[Phase.BACKWARD])
        _Steps(self, block, 0, block.steps).run(stages[Phase.AFTER])


class _Entry:
    def __init__(self, item: _Item, forward: Plan, memory: TiledMemory) -> None:
        self.code, self.item, self.memory, self.plan, step = item.code, item, memory, forward, forward.step
        self.states = step.states
        self.tensors = {node: item.next_tensor(per_step=node.op not in PER_SEQUENCE) for node in step.inputs}
        self.initial = item.next_states(self.states)

    def _copy(self, to: Iterable[Pointer], source: Iterable[Pointer]) -> None:
        for state, target, own in zip(self.states, to, source, strict=True):
            self.code.move(state.size, target, own)

    def _outputs(self, op: Op, plan: Plan) -> None:
        for index, node in enumerate(plan.step.outputs):
            self.tensors[leaf(op, index, node.shape)] = self.item.next_tensor(per_step=True)

    @contextmanager
    def _blocks(self, *, backwards: bool = False) -> Iterator[_Block]:
        size, steps = self.memory.block, self.item.steps
        blocks = (steps + (size - 1)) // size
        with self.code.loop(0, blocks) as passed:
            number = blocks - 1 - passed if backwards else passed
            yield _Block(number, number * size, (steps - number * size).at_most(size))

    def _checkpoint(self, block: _Block) -> list[Pointer]:
        start = self.item.scratch + self.memory.size + block.number * self.memory.checkpoint_size
        return [start + offset for offset in self.memory.checkpoint_offsets]

    def _forward_pass(self) -> _Pass:
        run = _Pass(self.item, self.plan, self.memory.forward, self.tensors, self.memory.block)
        self._copy(run.states(0, 0), self.initial)
        return run

    def forward(self) -> None:
        self._outputs(Op.OUTPUT, self.plan)
        run = self._forward_pass()
        with self._blocks() as block:
            run.run(block)
        self._copy(self.item.next_states(self.states), run.states(0, self.item.steps))

    def backward(self, plan: Plan, memory: PlanMemory) -> None:
        item, sweep = self.item, self._forward_pass()
        with self._blocks() as block:
            self._copy(self._checkpoint(block), sweep.states(0, block.first))
            with self.code.if_(block.first + block.steps < item.steps):
                sweep.run(block)
        self._outputs(Op.OUTPUT_GRADIENT, plan)
        final_gradients, initial_gradients = item.next_states(self.states), item.next_states(self.states)
        for node in plan.wanted:
            target = leaf(Op.INPUT_GRADIENT, plan.step.inputs.index(node), node.shape)
            self.tensors[target] = item.next_tensor(per_step=node.op not in PER_SEQUENCE)
        run = _Pass(item, plan, memory, self.tensors, self.memory.block)
        self._copy(run.carries(item.steps), final_gradients)
        with self._blocks(backwards=True) as block:
            self._copy(run.states(0, 0), self._checkpoint(block))
            run.run(block)
        self._copy(initial_gradients, run.carries(0))


def emit_kernel(
    module: ir.Module,
    config: KernelConfig,
    forward: Plan,
    backward: Plan | None,
    memory: TiledMemory,
    splits: int,
) -> None:
    """Write `run(first, stop, arguments)`. Members never wait for each other."""
    code = FunctionBuilder(module, config, "run", first=I64, stop=I64, arguments=POINTER)
    first, stop, header = code.arguments
    bounds = header.address(Header.BOUNDS)
    with (
        flushing_denormals(code),
        code.loop(first, stop) as member,
        code.loop(bounds.word(member), bounds.word(member + 1)) as number,
    ):
        entry = _Entry(_Item(header, splits, member, number), forward, memory)
        if backward and memory.backward:
            entry.backward(backward, memory.backward)
        else:
            entry.forward()
    code.finish()
