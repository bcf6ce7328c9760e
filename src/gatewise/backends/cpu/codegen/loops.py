"""Code for one fused loop over a shape of any rank, with vectors along its last axis.

The nest is: outer axes, then tiles of a few vectors, then the inner axes. Across the inner axes, sums and
operands that do not depend on them stay in registers. Sums along the last axis are collected for a strip of
rows, whose lanes are then added all at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, FunctionBuilder, Index, Pointer, Span, Value, Variable
from gatewise.backends.cpu.codegen.vector_math import OPERATIONS
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.planning.schedule import Loop, Mode, Write
from gatewise.graph.strides import Shape, Strided, is_dynamic

# The address of one row's values of a leaf or a stored node.
Locate = Callable[[Node], Pointer]
Position = dict[int, Index]

_LIGHT = {Op.COPY, Op.DETACH, Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.WHERE, Op.LESS, Op.LESS_EQUAL, Op.EQUAL}
# Independent sums that it takes to keep a core busy, and the rounds of a light loop that are written out.
_CHAINS, _UNROLLED = 8, 9


def _combined(write: Write, a: Value, b: Value) -> Value:
    return OPERATIONS[Op.MAXIMUM if write.mode is Mode.MAX else Op.ADD](a, b)


def _identity(write: Write) -> float:
    # Adding -0.0 changes nothing, so LLVM can leave that out.
    return -math.inf if write.mode is Mode.MAX else -0.0


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Array(NamedTuple):
    """Memory that a loop reads or writes, with a stride for each of its axes."""

    start: Pointer
    strides: Shape

    def _at(self, position: Position, span: Span, axis: int) -> Pointer:
        moves = [
            index * self.strides[own]
            for own, index in {**position, axis: span.start}.items()
            if self.strides[own]
        ]
        return reduce(Pointer.__add__, moves, self.start)

    def load(self, position: Position, span: Span) -> Value:
        start, stride, width = self._at(position, span, -1), self.strides[-1], span.width
        if stride == 1:
            return start.load(width, span.valid)
        if stride == 0 or width == 1:
            return start.load(1).spread(width)
        if abs(stride) <= 2:
            lowest = min(0, (width - 1) * stride)
            return (
                (start + lowest)
                .load((width - 1) * abs(stride) + 1)
                .shuffle([at * stride - lowest for at in range(width)])
            )
        code = start.code
        vector = code.floats(0, width).ir
        for lane in range(width):
            vector = code.builder.insert_element(
                vector, (start + lane * stride).read(code.real).ir, I32(lane)
            )
        return code.wrap(vector)

    def store(self, position: Position, span: Span, value: Value, axis: int = -1) -> None:
        start, stride = self._at(position, span, axis), self.strides[axis]
        if stride == 1 or span.width == 1:
            start.store(value, span.valid)
            return
        for lane in range(span.width):
            with ExitStack() as stack:
                if span.valid is not None:
                    stack.enter_context(start.code.if_(span.valid > lane))
                (start + lane * stride).store(value.lane(lane))


def _merged(shape: Shape, arrays: Sequence[Strided]) -> tuple[Shape, list[Shape]]:
    """The loop's shape and each array's strides, with neighbouring axes joined where all arrays allow it."""
    axes: list[tuple[int, Shape]] = []
    for axis, size in enumerate(shape):
        strides = tuple(array.strides[axis] for array in arrays)
        if axes and axes[-1][1] == tuple(stride * size for stride in strides):
            size *= axes.pop()[0]
        axes += [(size, strides)] * (size != 1)
    sizes, columns = zip(*(axes or [(1, (1,) * len(arrays))]), strict=True)
    return sizes, list(zip(*columns, strict=True))


def _lane_totals(write: Write, vectors: list[Value]) -> Value:
    """One lane for each of `vectors`, whose number and width are powers of two.

    Shuffles within 16 bytes are the cheapest, so those come first, while there are the most vectors.
    """
    width = vectors[0].width
    block = min(width, 16 // vectors[0].code.config.itemsize)
    for unit in (1 << power for power in range(width.bit_length() - 1)):
        group = block if unit < block else width
        halves = [
            [
                side + start + half + first + at
                for start in range(0, width, group)
                for first in range(0, group // 2, unit)
                for side in (0, width)
                for at in range(unit)
            ]
            for half in (0, group // 2)
        ]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [_combined(write, *(a.shuffle(half, b) for half in halves)) for a, b in pairs]
    return vectors[0]


class _Nest:
    def __init__(self, code: FunctionBuilder, loop: Loop, locate: Locate) -> None:
        self.code, self.loop, loaded = code, loop, loop.loaded
        placed = [(node.base, node.strided) for node in loaded] + [
            (w.target, w.positions) for w in loop.writes
        ]
        self.shape, strides = _merged(loop.shape, [strided for _, strided in placed])
        arrays = [
            _Array(locate(base) + own.offset, s) for (base, own), s in zip(placed, strides, strict=True)
        ]
        self.sources = dict(zip(loaded, arrays, strict=False))
        self.targets = dict(zip(loop.writes, arrays[len(loaded) :], strict=True))

        axes, lanes = range(len(self.shape) - 1), code.config.lanes
        sums = [write for write in loop.writes if write.mode in (Mode.SUM, Mode.MAX)]
        self.along = [write for write in sums if not self.targets[write].strides[-1]]
        self.across = [write for write in sums if write not in self.along]
        self.is_light = all(node.op in _LIGHT for node in loop.nodes) and len(loop.nodes) < 40
        inner = [a for a in axes if self.across and not self.targets[self.across[0]].strides[a]]
        repeats = (
            self.is_light and axes and any(s.strides[-1] and not s.strides[-2] for s in self.sources.values())
        )
        self.inner = (inner or list(axes))[-1:] if self.along or (repeats and not inner) else inner
        self.outer = [axis for axis in axes if axis not in self.inner]
        self.held = [write for write in self.across if self._is_fixed(self.targets[write])]
        self.fixed = [node for node, array in self.sources.items() if self.inner and self._is_fixed(array)]

        self.width = lanes * (self._light_vectors() if self.is_light and self.inner else 2)
        if any(array.strides[-1] not in (0, 1) for array in arrays):
            self.width = 1 if is_dynamic(self.shape[-1]) else lanes
        # The width of a row's partial sums, which is also the rows in a strip.
        self.partial = min(lanes, power_of_two(self.shape[-1]))
        self.is_one_tile = self.shape[-1] <= lanes or self.shape[-1] == self.width
        # The row of the strip that is being written.
        self.row: Index = 0
        has_strips = bool(self.along and self.inner) and self.shape[self.inner[0]] > self.partial
        self.complete = [
            write
            for write in self.held
            if not has_strips and all(self.targets[write].strides[a] for a in self.outer)
        ]

    def _light_vectors(self) -> int:
        """As many in a tile as the registers hold."""
        config = self.code.config
        if self.along and self.shape[-1] == 4 * config.lanes:
            # Reloading an operand is cheaper than a second pass over the rows' partial sums.
            return 4
        kept = len(self.held) + sum(bool(self.sources[node].strides[-1]) for node in self.fixed)
        broadcasts = sum(not array.strides[-1] for array in self.sources.values())
        return next((count for count in (4, 2) if count * kept + broadcasts < config.target.registers - 1), 1)

    def _is_fixed(self, array: _Array) -> bool:
        return not any(array.strides[axis] for axis in self.inner)

    @contextmanager
    def _over(self, axes: Sequence[int]) -> Iterator[Position]:
        with ExitStack() as stack:
            yield {axis: stack.enter_context(self.code.loop(0, self.shape[axis])) for axis in axes}

    def emit(self) -> None:
        for write in self.across:
            if write not in self.complete:
                self.code.move(write.target.size, self.targets[write].start, _identity(write))
        with self._over(self.outer) as position:
            if not self.along:
                for span in self._spans():
                    self._tile(position, span, self._rounds, {})
            elif not self.inner:
                self._strip(position, Span(0, 1))
            else:
                for rows in self.code.spans(self.shape[self.inner[0]], self.partial):
                    self._strip(position, rows)

    def _spans(self) -> Iterator[Span]:
        """A rest of several vectors and a part of one is taken in two."""
        lanes = self.code.config.lanes
        for span in self.code.spans(self.shape[-1], self.width):
            whole = span.width - span.width % lanes
            if 0 < whole < span.width:
                yield from (Span(span.start, whole), Span(span.start + whole, span.width - whole))
            else:
                yield span

    def _rounds(self, copies: int) -> Iterator[tuple[Position, int]]:
        """Each position along the inner axes, and which copy of the sums it adds to."""
        sizes = [self.shape[axis] for axis in self.inner]
        if math.prod(sizes) <= (_UNROLLED if self.is_light and len(self.loop.nodes) < 4 else 1):
            for count, indices in enumerate(product(*map(range, sizes))):
                yield dict(zip(self.inner, indices, strict=True)), count % copies
            return
        with self._over(self.inner[:-1]) as position:
            if is_dynamic(sizes[-1]):
                with self._over(self.inner[-1:]) as last:
                    yield position | last, 0
                return
            for start, count in self.code.pieces(sizes[-1], copies):
                for copy in range(count):
                    yield position | {self.inner[-1]: start + copy}, copy

    def _strip(self, position: Position, rows: Span) -> None:
        code, count = self.code, power_of_two(rows.width)
        vector = code.floats(0, self.partial).ir.type
        kind = ir.ArrayType(vector, count) if self.inner else vector
        partials = {write: code.stack(kind) for write in self.along}
        for write, room in partials.items() if not self.is_one_tile else ():
            code.move(count * self.partial, room, _identity(write))

        def rounds(copies: int) -> Iterator[tuple[Position, int]]:
            if not self.inner:
                yield {}, 0
                return
            with code.loop(0, rows.width if rows.valid is None else rows.valid) as row:
                self.row = row
                yield {self.inner[0]: rows.start + row}, 0

        for span in self._spans():
            self._tile(position, span, rounds, partials)
        for write, room in partials.items():
            vectors = [
                (room + min(row, rows.width - 1) * self.partial).load(self.partial) for row in range(count)
            ]
            totals = _lane_totals(write, vectors).shuffle(range(rows.width))
            self.targets[write].store(position, rows, totals, self.inner[0] if self.inner else -1)

    def _tile(
        self,
        position: Position,
        span: Span,
        rounds: Callable[[int], Iterator[tuple[Position, int]]],
        partials: dict[Write, Pointer],
    ) -> None:
        code, loop = self.code, self.loop
        chains = len(self.held) * -(-span.width // code.config.lanes)
        is_long = (
            self.is_light and not self.along and math.prod(self.shape[a] for a in self.inner) > _UNROLLED
        )
        copies = min(4, max(1, _CHAINS // chains)) if chains and is_long else 1
        sums: dict[Write, list[Variable]] = {
            write: [code.variable(code.floats(_identity(write), span.width)) for _ in range(copies)]
            for write in self.held
        }
        fixed = {node: self.sources[node].load(position, span) for node in self.fixed}
        for inner, copy in rounds(copies):
            here = position | inner
            values = fixed | {
                node: a.load(here, span) for node, a in self.sources.items() if node not in fixed
            }

            def value_of(node: Node) -> Value:
                return code.floats(node.value, span.width) if node.op is Op.CONSTANT else values[node]

            for node in loop.nodes:
                values[node] = OPERATIONS[node.op](*map(value_of, node.args))
            for write in loop.writes:
                if write in sums:
                    sums[write][copy].set(_combined(write, sums[write][copy].get(), value_of(write.value)))
                elif write in partials:
                    self._add_partial(
                        write, partials[write] + self.row * self.partial, value_of(write.value), span
                    )
                else:
                    self._put(write, here, span, value_of(write.value), adding=write.mode is not Mode.SET)
        for write, own in sums.items():
            total = reduce(lambda a, b: _combined(write, a, b), (variable.get() for variable in own))
            self._put(write, position, span, total, adding=write not in self.complete)

    def _put(self, write: Write, position: Position, span: Span, value: Value, *, adding: bool) -> None:
        target = self.targets[write]
        target.store(
            position, span, _combined(write, target.load(position, span), value) if adding else value
        )

    def _add_partial(self, write: Write, room: Pointer, value: Value, span: Span) -> None:
        identity = self.code.floats(_identity(write), value.width)
        if span.valid is not None:
            value = self.code.first_lanes(span.valid, span.width).select(value, identity)
        parts = [
            value.shuffle([min(at, value.width) for at in range(start, start + self.partial)], identity)
            for start in range(0, value.width, self.partial)
        ]
        room.store(
            reduce(
                lambda a, b: _combined(write, a, b),
                parts if self.is_one_tile else [*parts, room.load(self.partial)],
            )
        )


def emit_loop(code: FunctionBuilder, loop: Loop, locate: Locate) -> None:
    """One row's pass of `loop`."""
    _Nest(code, loop, locate).emit()
