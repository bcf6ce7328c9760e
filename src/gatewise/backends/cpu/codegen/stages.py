"""Code for the stages of a schedule. Layers, streams and object files differ only in where values lie."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from gatewise.backends.cpu.codegen.arena import body_memory
from gatewise.backends.cpu.codegen.builder import I32, I64, FunctionBuilder, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.loops import Locate, emit_loop
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.planning.schedule import Call, Loop, Mode, Stage, Write
from gatewise.graph.strides import Strided
from gatewise.graph.views import constant, view


class StageEmitter(ABC):
    """Runs stages on `count` rows, which the members of `group` share."""

    def __init__(self, code: FunctionBuilder, group: ThreadGroup, count: Index) -> None:
        self.code, self.group, self.count = code, group, count

    @abstractmethod
    def rows(self, base: Node, member: Index) -> Rows:
        """Where the rows of a leaf or a stored node lie."""

    def locate(self, member: Index, row: Index, base: Node) -> Pointer:
        return self.rows(base, member).at(row)

    def multiply(self, call: Call) -> None:
        """A product, for all rows."""
        with self.group.each(self.count) as (member, row):
            self.multiply_row(call, call.node.args[1], partial(self.locate, member, row))

    def multiply_row(self, call: Call, weight: Node, locate: Locate) -> None:
        """A product by the parameter `weight`, for one row."""
        raise NotImplementedError("only streams multiply row by row")

    def run(self, stages: Sequence[Stage]) -> None:
        """There is a barrier between stages. The one at the end is the caller's."""
        for index, stage in enumerate(stages):
            if index:
                self.group.wait()
            for call in stage.products:
                self.multiply(call)
            if stage.loops:
                with self.group.each(self.count) as (member, row):
                    for item in stage.loops:
                        self._item(item, partial(self.locate, member, row))

    def _item(self, item: Loop | Call, locate: Locate) -> None:
        if isinstance(item, Loop):
            emit_loop(self.code, item, locate)
        elif item.node.op is Op.LOOP:
            _Body(self, item, locate).emit()
        else:
            CALLS[item.node.op](self.code, item.node, locate)


def copy(
    code: FunctionBuilder, strided: Strided, source: Pointer | float, to: Pointer, mode: Mode = Mode.SET
) -> None:
    """The elements that `strided` picks from `source`, to where they lie densely."""
    base, target = leaf(Op.ARGUMENT, 0, [strided.bounds[1] + 2]), leaf(Op.OUTPUT, 0, strided.shape)
    value = view(base, strided) if isinstance(source, Pointer) else constant(source, strided.shape)
    loop = Loop(strided.shape, [], [Write(value, target, Strided.dense(strided.shape), mode)])
    emit_loop(code, loop, lambda node: to if node is target else source)  # type: ignore[arg-type,return-value]


def row_number(index: Pointer, rows: int) -> tuple[Value, Value]:
    """An index that is stored as a float, and whether it is one of `rows`."""
    number = index.read(index.code.real)
    is_valid = (number >= 0) & (number < rows)
    return is_valid.select(number, 0).converted("fptosi", I32).converted("sext", I64), is_valid


def _entry(node: Node, at: Index, locate: Locate) -> Pointer:
    """Element number `at` of a value that may be a view."""
    place = locate(node.base) + node.strided.offset
    axes = node.strided.coalesced().axes
    for size, stride in reversed(axes[1:]):
        place, at = place + at % size * stride, at // size
    return place + at * axes[0][1] if axes else place


def _gather(code: FunctionBuilder, node: Node, locate: Locate) -> None:
    table, index = node.args
    rest = table.strided.permuted(range(1, table.rank))
    with code.loop(0, index.size) as at:
        row, is_valid = row_number(_entry(index, at, locate), table.shape[0])
        for valid in code.either(is_valid):
            start = locate(table.base) + rest.offset + row * table.strided.strides[0]
            copy(code, rest._replace(offset=0), start if valid else math.nan, locate(node) + at * rest.size)


def _scatter_rows(code: FunctionBuilder, node: Node, locate: Locate) -> None:
    values, index = node.args
    width = node.size // node.shape[0]
    code.move(node.size, locate(node), 0)
    with code.loop(0, index.size) as at:
        row, is_valid = row_number(_entry(index, at, locate), node.shape[0])
        with code.if_(is_valid):
            rest = values.strided.permuted(range(index.rank, values.rank))._replace(offset=0)
            copy(code, rest, _entry(values, at * width, locate), locate(node) + row * width, Mode.ADD)


def _cumsum(code: FunctionBuilder, node: Node, locate: Locate) -> None:
    (source,), width, to = node.args, node.size // node.shape[0], locate(node)
    copy(code, source.strided, locate(source.base), to)
    with code.loop(1, node.shape[0]) as row:
        code.move(width, to + row * width, to + (row - 1) * width, adding=True)


CALLS = {Op.GATHER: _gather, Op.SCATTER_ROWS: _scatter_rows, Op.CUMSUM: _cumsum}


class _Body(StageEmitter):
    """A LOOP inside one row's step."""

    def __init__(self, parent: StageEmitter, call: Call, outside: Locate) -> None:
        super().__init__(parent.code, ThreadGroup(parent.code), 1)
        self.parent, self.node, self.outside = parent, call.node, outside
        self.memory, self.scratch = body_memory(call.node, self.code.config), outside(call.node)
        self.given = dict(zip(call.node.body.arguments, call.node.args, strict=True))
        self.results = {result.index: outside(result) for result in call.targets[1:]}
        self.time: Index = 0

    def _given(self, argument: Node) -> Pointer:
        return self.outside(self.given[argument].base) + self.given[argument].strided.offset

    def rows(self, base: Node, member: Index) -> Rows:
        body = self.node.body
        if base in self.memory.offsets:
            return Rows(self.scratch + self.memory.offsets[base], 0)
        if base.op is Op.OUTPUT:
            return Rows(self.results[base.index] + self.time * base.size, 0)
        return Rows(
            self._given(base) + (self.time * base.size if base in body.arguments[: body.sequences] else 0), 0
        )

    def multiply_row(self, call: Call, weight: Node, locate: Locate) -> None:
        self.parent.multiply_row(call, self.given[weight], locate)

    def emit(self) -> None:
        code, body, offsets = self.code, self.node.body, self.memory.offsets
        states, steps = body.arguments[body.sequences :][: body.states], self.node.args[0].shape[0]
        for state in states:
            code.move(state.size, self.scratch + offsets[state], self._given(state))
        with code.loop(0, steps) as count:
            self.time = steps - 1 - count if body.reverse else count
            self.run([stage for stages in self.memory.schedule.stages.values() for stage in stages])
            for index, state in enumerate(states):
                if (following := offsets[leaf(Op.NEXT_STATE, index, state.shape)]) != offsets[state]:
                    code.move(state.size, self.scratch + offsets[state], self.scratch + following)
        for index, state in enumerate(states, body.outputs):
            if index in self.results:
                code.move(state.size, self.results[index], self.scratch + offsets[state])
