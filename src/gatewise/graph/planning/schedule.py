"""Order a graph's work into phases, stages and fused loops, and decide which values go to memory.

Time is worked through in blocks of steps. A row-step is one row of the batch at one step.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from gatewise.graph import views
from gatewise.graph.build import loop_results
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.strides import Shape, Strided

_PLAIN = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.COPY, Op.DETACH)
_ASSEMBLED = (Op.CONCAT, Op.SCATTER)


class Phase(IntEnum):
    """A stream runs several recurrences one after another.

    Each further one adds AFTER to FORWARD and AFTER.
    """

    BEFORE = 0  # all row-steps of a block at once: what needs no state
    FORWARD = 1  # step by step
    BACKWARD = 3  # step by step, last step first
    AFTER = 4  # all row-steps at once: what no later step waits for


def is_stepwise(phase: int) -> bool:
    return phase % 2 == 1


class Scope(IntEnum):
    """How long a value in memory has to last."""

    ROW = 0  # one row-step, within one stage
    STEP = 1
    BLOCK = 2


class Mode(Enum):
    SET = auto()
    ADD = auto()  # to what is there
    SUM = auto()  # over the axes of stride 0
    MAX = auto()


class Write(NamedTuple):
    """Put `value` at these `positions` of `target`."""

    value: Node
    target: Node
    positions: Strided
    mode: Mode = Mode.SET


@dataclass
class Loop:
    """One pass over `shape`: `nodes` are computed in registers, their other arguments are loaded."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)

    @property
    def loaded(self) -> list[Node]:
        computed = set(self.nodes)
        operands = [arg for node in self.nodes for arg in node.args] + [write.value for write in self.writes]
        return [
            node for node in dict.fromkeys(operands) if node not in computed and node.op is not Op.CONSTANT
        ]

    @property
    def targets(self) -> list[Node]:
        return [write.target for write in self.writes]


class Call(NamedTuple):
    """A node that has code of its own, which reads its arguments from memory and fills `targets`."""

    node: Node
    targets: list[Node]

    @property
    def loaded(self) -> Sequence[Node]:
        return self.node.args


@dataclass
class Stage:
    """Either `loops`, which each row runs from first to last, or `products`, which take all rows at once."""

    loops: list[Loop | Call] = field(default_factory=list)
    products: list[Call] = field(default_factory=list)


@dataclass
class Schedule:
    stages: dict[int, list[Stage]]
    buffers: dict[Node, Scope]

    def items(self, *phases: int) -> Iterator[Loop | Call]:
        """In the order in which they run, of these phases or of all."""
        for phase in phases or self.stages:
            for stage in self.stages[phase]:
                yield from (*stage.loops, *stage.products)

    @property
    def products(self) -> list[Node]:
        return [item.node for item in self.items() if isinstance(item, Call) and item.node.op is Op.PRODUCT]

    def can_overwrite(self, old: Node, new: Node, *phases: int) -> bool:
        """Whether the leaf `new` may share memory with `old`: no element is read after it has been
        replaced."""
        is_replaced = False
        for item in self.items(*phases):
            reads = [node for node in item.loaded if node.base is old]
            if new in item.targets and reads:
                own = [w for w in item.writes if w.target is new] if isinstance(item, Loop) else []
                if not own or any(w.positions != node.strided for w in own for node in reads):
                    return False
            if is_replaced and reads:
                return False
            is_replaced = is_replaced or new in item.targets
        return True


class _Kind(IntEnum):
    """The order of work within a level."""

    FILL = 0
    LOOP = 1
    CALL = 2
    PRODUCT = 3


class _Slot(NamedTuple):
    phase: int
    level: int
    kind: _Kind
    shape: Shape = ()


def _arrays_read(node: Node, depth: int = 2) -> int:
    """The whole arrays that computing `node` again reads, through `depth` levels of arithmetic."""
    if len(views.varying_axes(node)) < node.rank:
        return 0
    if depth and node.op in _PLAIN:
        return sum(_arrays_read(arg, depth - 1) for arg in node.args)
    return 1


def _is_cheap(node: Node) -> bool:
    """Whether computing `node` again takes no more memory traffic than loading it."""
    return node.op in _PLAIN and node.size > 1 and _arrays_read(node) <= 1


def _operands(node: Node) -> Sequence[Node]:
    return [piece for _, piece in views.pieces(node)] if node.op is Op.CONCAT else node.args


def _runs_in_loops(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in REDUCTIONS or node.op in _ASSEMBLED


class _Scheduler:
    def __init__(
        self,
        writes: Sequence[Write],
        kept: Sequence[Node],
        phases: Mapping[Node, int],
        postponed: Sequence[Op],
    ) -> None:
        self.writes, self.kept, self.postponed = writes, kept, postponed
        self.order = walk([*(write.value for write in writes), *kept], arguments=_operands)
        self.used = {operand for node in self.order for operand in _operands(node)}
        self.phase, self.level = dict(phases), dict[Node, int]()
        self.loops: dict[_Slot, Loop] = {}
        self.calls: dict[_Slot, list[Call]] = defaultdict(list)
        self.wanted_in: dict[Node, set[_Slot]] = defaultdict(set)
        self.touched_in: dict[Node, set[_Slot]] = defaultdict(set)

    def run(self) -> Schedule:
        self._place_in_time()
        direct = set()
        for write in self.writes:
            node = write.value
            sole = node not in self.used and sum(other.value is node for other in self.writes) == 1
            ends_step = write.target.op is Op.NEXT_CARRY and self.phase[node] == Phase.BACKWARD
            is_whole = write.positions == Strided.dense(write.target.shape)
            if ends_step and node.op is Op.PRODUCT and sole and is_whole and node not in self.kept:
                self._add_call(node, [write.target])
                direct.add(node)
                continue
            phase = max(self.phase[node], self.phase.get(write.target, Phase.FORWARD))
            self._add_write(phase, self._ready(node, phase, in_loop=True), write)
        for node in self.kept:
            self._load(node, _Slot(Phase.AFTER, -1, _Kind.PRODUCT))
        for node in reversed(self.order):
            if node not in direct:
                self._assign(node)
        return self._collect()

    def _place_in_time(self) -> None:
        # What a phase's own targets wait for stays in it. Other products can take all row-steps at once.
        awaited: dict[int, set[Node]] = defaultdict(set)
        for write in self.writes:
            if (phase := self.phase.get(write.target)) is not None:
                below = walk([write.value], awaited[phase].__contains__, _operands)
                for earlier in {phase, Phase.FORWARD if phase == Phase.BACKWARD else phase}:
                    awaited[earlier].update(below)
        for node in self.order:
            operands = _operands(node)
            phase = max((self.phase[arg] for arg in operands), default=self.phase.get(node, Phase.BEFORE))
            if node.op in self.postponed and is_stepwise(phase) and node not in awaited[phase]:
                phase += Phase.AFTER - phase % Phase.AFTER
            self.phase[node] = phase
            self.level[node] = max(
                (self._ready(a, phase, in_loop=_runs_in_loops(node)) for a in operands), default=0
            )

    def _ready(self, node: Node, phase: int, *, in_loop: bool) -> int:
        """The first level of `phase` that can have `node`."""
        if not node.args or self.phase[node] < phase:
            return 0
        is_free = node.op in (Op.VIEW, Op.RESULT) or (in_loop and node.op in ELEMENTWISE)
        return self.level[node] + (not is_free)

    def _load(self, node: Node, slot: _Slot) -> None:
        if node.base.args:
            self.touched_in[node.base].add(slot)

    def _need(self, node: Node, slot: _Slot) -> None:
        if node.op in ELEMENTWISE:
            self.wanted_in[node].add(slot)
        else:
            self._load(node, slot)

    def _loop(self, slot: _Slot) -> Loop:
        return self.loops.setdefault(slot, Loop(slot.shape))

    def _add_write(self, phase: int, level: int, write: Write, kind: _Kind = _Kind.LOOP) -> None:
        slot = _Slot(phase, level, kind, write.value.shape)
        self._loop(slot).writes.append(write)
        self._need(write.value, slot)
        self._load(write.target, slot)

    def _add_call(self, node: Node, targets: list[Node]) -> None:
        slot = _Slot(
            self.phase[node], self.level[node], _Kind.PRODUCT if node.op is Op.PRODUCT else _Kind.CALL
        )
        self.calls[slot].insert(0, Call(node, targets))
        for operand in (*node.args, *targets):
            self._load(operand, slot)

    def _assign(self, node: Node) -> None:
        """Give `node` its loops. All its users have theirs by now."""
        phase, level = self.phase[node], self.level[node]
        if node.op in ELEMENTWISE:
            self._assign_elementwise(node)
        elif node.op in REDUCTIONS:
            whole = node.args[0]
            strides = iter(Strided.dense(node.shape).strides)
            positions = Strided.of(
                (n, 0 if axis in node.axes else next(strides)) for axis, n in enumerate(whole.shape)
            )
            self._add_write(phase, level, Write(whole, node, positions, Mode[node.op.name]))
        elif node.op in _ASSEMBLED:
            mode = Mode.ADD if node.op is Op.SCATTER and node.placements.accumulate else Mode.SET
            if mode is Mode.ADD:
                zeros = views.constant(0, [node.size])
                self._add_write(phase, level, Write(zeros, node, zeros.strided), _Kind.FILL)
            for positions, piece in views.pieces(node):
                self._add_write(phase, level, Write(piece, node, positions, mode))
        elif node.op is Op.LOOP:
            results = [r for r in loop_results(node) if r.index < node.body.outputs or r in self.phase]
            self._add_call(node, [node, *results])
        elif node.args and node.op not in (Op.VIEW, Op.RESULT):
            self._add_call(node, [node])

    def _assign_elementwise(self, node: Node) -> None:
        phase, slots = self.phase[node], self.wanted_in[node]
        # The carry is gone once its step is over.
        outlives = phase == Phase.BACKWARD and any(slot.phase > phase for slot in slots)
        # A costly value that several loops share is stored. A matrix for a whole block would crowd the cache.
        is_brief = node.rank < 2 or len({slot.phase for slot in slots}) == 1
        shared = len(slots) > 1 and is_brief and not _is_cheap(node)
        if node in self.touched_in or outlives or shared:
            at_once = node in self.touched_in or outlives
            own = _Slot(phase, self.level[node], _Kind.LOOP, node.shape) if at_once else min(slots)
            self.touched_in[node] |= slots | {own}
            self._loop(own).writes.append(Write(node, node, node.strided))
            slots = {own}
        for slot in slots:
            self._loop(slot).nodes.insert(0, node)
            for arg in node.args:
                self._need(arg, slot)

    def _collect(self) -> Schedule:
        slots = sorted([*self.loops, *self.calls])
        stages: dict[int, list[Stage]] = {phase: [] for phase in sorted({*Phase, *(s.phase for s in slots)})}
        stage_of: dict[_Slot, int] = {}
        for slot in slots:
            line = stages[slot.phase]
            if not line or slot.kind is _Kind.PRODUCT or line[-1].products:
                line.append(Stage())
            if slot.kind is _Kind.PRODUCT:
                line[-1].products = self.calls[slot]
            else:
                line[-1].loops += self.calls[slot] if slot.kind is _Kind.CALL else [self.loops[slot]]
                stage_of[slot] = len(line)

        def scope(slots: set[_Slot]) -> Scope:
            phases = {slot.phase for slot in slots}
            if len(phases) > 1:
                return Scope.BLOCK
            if len({stage_of.get(slot) for slot in slots}) == 1 and all(slot in stage_of for slot in slots):
                return Scope.ROW
            return Scope.STEP if is_stepwise(min(phases)) else Scope.BLOCK

        return Schedule(stages, {node: scope(slots) for node, slots in reversed(self.touched_in.items())})


def schedule(
    writes: Sequence[Write],
    phases: Mapping[Node, int],
    kept: Sequence[Node] = (),
    postponed: Sequence[Op] = (Op.PRODUCT,),
) -> Schedule:
    """Plan `writes`. The `kept` nodes are also in memory, for all row-steps, when a block ends.

    `phases` has the leaves that exist only step by step, and the targets that have to be written so.
    The `postponed` operations take all row-steps at once, where no step waits for them.
    """
    return _Scheduler(writes, kept, phases, postponed).run()
