"""Code that runs the phases of a plan on one block of steps, and knows the address of every value."""

from gatewise.backends.cpu.codegen.arena import Region
from gatewise.backends.cpu.codegen.builder import VOID, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.stages import StageEmitter, row_number
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup
from gatewise.backends.cpu.matmul import calls
from gatewise.backends.cpu.matmul.calls import Operand
from gatewise.backends.cpu.matmul.matrices import Matrix
from gatewise.backends.cpu.sequence.memory import SequenceMemory, as_matrix
from gatewise.backends.cpu.target import Storage
from gatewise.graph.node import Node
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.planning.gradient import Factors
from gatewise.graph.planning.plan import Plan
from gatewise.graph.planning.schedule import Call, Phase, Scope


class Worker:
    """`external` gives the caller's tensor for each leaf that stands for one."""

    def __init__(
        self,
        group: ThreadGroup,
        plan: Plan,
        memory: SequenceMemory,
        shared: Pointer,
        external: dict[Node, Rows],
    ) -> None:
        self.code, self.group, self.plan, self.memory = group.code, group, plan, memory
        self.shared, self.external = shared, external
        own = self.private(group.first)
        self.positions, self.rows = own + memory.positions, own + memory.rows
        # The saved values of the current block.
        self.saved = self.code.null

    def private(self, member: Index) -> Pointer:
        return self.shared + (member * self.memory.private + self.memory.shared)

    def region(self, region: Region, first: Index = 0) -> Rows:
        return Rows(self.shared + region.offset + first * region.stride, region.stride)

    def carry(self, index: int, step: Index) -> Rows:
        """The gradient of state `index` as it is before `step`."""
        return self.region(self.memory.carries[index], (step & 1) * self.memory.block)

    def pack(self) -> None:
        with self.group.members() as member:
            for matrix, offset in self.memory.packed.items():
                calls.emit_pack(
                    self.group, member, matrix, self.external[matrix.weight].start, self.shared + offset
                )
        with self.group.each(1):
            for vector, offset in self.memory.addends.items():
                self.code.move(vector.size, self.shared + offset, self.external[vector].start)

    def run(self, phase: Phase, first: Index, count: Value, step: Index = 0) -> None:
        """Run `phase` on `count` row-steps. The barrier at the end is the caller's."""
        _RowSteps(self, first, count, step).run(self.plan.schedule.stages[phase])

    def run_whole(self, phase: Phase, count: Value) -> None:
        if self.plan.schedule.stages[phase]:
            self.run(phase, 0, count)
            self.group.wait()

    def add_weight_gradients(self, count: Value, gradients: dict[Node, Rows], fresh: Value) -> None:
        block = _RowSteps(self, 0, count, 0)
        for weight, terms in self.plan.weight_gradient_factors.items():
            for index, term in enumerate(terms):
                # Members have the same rows in each term of one kind.
                if index and term.product != terms[index - 1].product:
                    self.group.wait()
                with self.group.members() as member:
                    add = block.add_outer_product if term.product else block.add_rows
                    add(member, weight, term, gradients[weight], fresh & int(index == 0))


class _RowSteps(StageEmitter):
    """The `count` row-steps of a block from `first` on."""

    def __init__(self, worker: Worker, first: Index, count: Value, step: Index) -> None:
        super().__init__(worker.code, worker.group, count)
        self.worker, self.memory, self.first, self.step = worker, worker.memory, first, step

    def rows(self, base: Node, member: Index) -> Rows:
        worker, memory, first = self.worker, self.memory, self.first
        match base.op:
            case Op.STATE:
                return worker.region(memory.history[worker.plan.step.states.index(base)], first)
            case Op.NEXT_STATE:
                return worker.region(memory.history[base.index], first + self.count)
            case Op.CARRY | Op.NEXT_CARRY:
                return worker.carry(base.index, self.step + (base.op is Op.CARRY))
            case Op.SAVED:
                start = worker.saved + memory.saved_offsets[base.index] + first * memory.saved_width
                return Rows(start, memory.saved_width)
            case Op.RUNNING_SUM:
                return Rows(worker.private(member) + memory.partial[base], 0)
            case Op.PARAMETER:
                return Rows(worker.external[base].start, 0)
        if (scope := worker.plan.schedule.buffers[base]) is Scope.ROW:
            return Rows(worker.private(member) + memory.buffers[base].offset, 0)
        return worker.region(memory.buffers[base], first if scope is Scope.BLOCK else 0)

    def locate(self, member: Index, row: Index, base: Node) -> Pointer:
        if base.op is Op.PARAMETER or base not in self.worker.external:
            return super().locate(member, row, base)
        source = self.worker.plan.step.inputs[base.index] if base.op is Op.INPUT_GRADIENT else base
        table = self.worker.rows if source.op in PER_SEQUENCE else self.worker.positions
        return self.worker.external[base].at(table.word(row + self.first))

    def _operand(self, node: Node, product: Node) -> Operand:
        if node in self.memory.addends:
            return Operand(Rows(self.worker.shared + self.memory.addends[node], 0), 0, product.product.width)
        return Operand.of(self.rows(node.base, 0), node, product.product)

    def multiply(self, call: Call) -> None:
        code, node, worker = self.code, call.node, self.worker
        (x, weight, *addend), matrix = node.args, Matrix.of(node.args[1], node.product, self.code.config)
        operands = [self._operand(arg, node) for arg in (x, *call.targets, *addend)]
        with calls.slabs(code, node.product, self.count) as slab:
            left, to, *start = map(slab.of, operands)
            ends = next(iter(start), None), to
            if matrix not in self.memory.packed:
                calls.emit_unpacked_product(
                    self.group, matrix, worker.external[weight].start, self.count, (left, *ends), self.step
                )
                return
            if code.config.storage is Storage.BFLOAT16:
                # A copy for each thread avoids a barrier.
                narrowed = Rows(
                    worker.private(self.group.first) + self.memory.narrowed.offset,
                    self.memory.narrowed.stride,
                )
                code.call(matrix.routine("narrow"), VOID, self.count, node.product.depth, *left, *narrowed)
                left = narrowed
            with self.group.members() as member:
                weights = worker.shared + self.memory.packed[matrix]
                calls.emit_product(self.group, member, matrix, weights, slab, (left, *ends), self.step)

    def add_outer_product(self, member: Index, weight: Node, term: Factors, to: Rows, fresh: Value) -> None:
        assert term.product is not None
        (height, width), groups = as_matrix(weight), term.product.groups
        left, right = (Operand.of(self.rows(node.base, member), node, term.product) for node in term[:2])
        packs = term.product.is_plain and self.code.config.packs_factors((height, width))
        with calls.slabs(self.code, term.product, self.count) as slab:
            calls.emit_outer(
                self.group,
                member,
                (height // groups, width),
                slab.height,
                (slab.of(left), slab.of(right)),
                Rows(to.at(slab.group * (height // groups)), to.stride),
                fresh & self.code.integer(slab.number).equals(0),
                self.worker.private(member) + self.memory.packed_factors if packs else None,
            )

    def add_rows(self, member: Index, weight: Node, term: Factors, to: Rows, fresh: Value) -> None:
        """The gradient of a table: each member takes the entries that fall into its own rows."""
        code, entries = self.code, weight.shape[0]
        width = weight.size // entries
        to = to if weight.rank > 1 else Rows(to.start, 1)
        low, high = self.group.share(member, entries)
        with code.if_(fresh), code.loop(low, high) as entry:
            code.move(width, to.at(entry), 0)
        index, values = (self.rows(node.base, member).moved(node.strided.offset) for node in term[:2])
        with code.loop(0, self.count) as row, code.loop(0, term.left.size) as at:
            entry, is_valid = row_number(index.at(row) + at, entries)
            with code.if_(is_valid & (entry >= low) & (entry < high)):
                code.move(width, to.at(entry), values.at(row) + at * width, adding=True)
