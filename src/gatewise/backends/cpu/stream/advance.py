"""Code for `advance`, which takes some streams some steps further.

    int32 advance(weights, scratch, state, frames, extras, outputs, chosen, rows, steps)

`frames`, `extras` and `outputs` are (steps, rows, size) and contiguous; `extras` holds the step's other
inputs side by side, or is null for their defaults. `chosen` lists the state's row for each of `rows`, or is
null for the first ones. The result is 0, or 1 if a token is outside the table; then nothing has been written.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, VOID, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.stages import Rows, address, emit_loop, move
from gatewise.backends.cpu.codegen.thread_group import flushing_denormals
from gatewise.backends.cpu.stream.layout import Layout, matrix_of, uncopied
from gatewise.backends.cpu.stream.row_products import Row, multiply_row, multiply_row_int8
from gatewise.graph.node import Node, viewed
from gatewise.graph.schedule import Phase, Scope


class _Advance:
    def __init__(self, code: FunctionBuilder, layout: Layout, block: int, token_type: ir.IntType) -> None:
        self.code, self.layout, self.step = code, layout, layout.step
        self.block, self.token_type = block, token_type
        self.weights, self.scratch, self.state, self.frames, self.extras = code.arguments[:5]
        self.outputs, self.chosen, self.rows, self.steps = code.arguments[5:]
        self.offsets = layout.scratch(block)[0]
        self.alternating = layout.opening_products if block == 1 else []

    def token(self, index: Value) -> Value:
        builder = self.code.builder
        place = builder.gep(self.frames.ir, [index.ir], source_etype=self.token_type)
        return self.code.wrap(builder.sext(builder.load(place, typ=self.token_type), I64))

    def run(self) -> None:
        """A block is all rows for some steps or some rows for one, so its tokens lie side by side."""
        code = self.code
        span = 1 if self.block == 1 else (code.integer(self.block) // self.rows.at_least(1)).at_least(1)
        with code.loop(0, self.rows, self.block) as top, code.loop(0, self.steps, span) as time:
            if self.block == 1:
                self._block(top, time, 1, 1)
            else:
                self._block(
                    top, time, (self.rows - top).at_most(self.block), (self.steps - time).at_most(span)
                )

    @contextmanager
    def _each(self, count: Index) -> Iterator[Index]:
        if self.block == 1:
            yield 0
        else:
            with self.code.loop(0, count) as index:
                yield index

    def _block(self, top: Value, time: Value, rows: Index, steps: Index) -> None:
        self.top, self.start, tokens = top, time * self.rows + top, rows * steps
        with self._each(tokens) as token:
            self._read_inputs(token)
        if self.block > 1:
            self._exchange_states(rows, "state", 0)
        self._alternate()
        self._phase(Phase.BEFORE, 0, tokens)
        with self._each(steps) as step:
            self._phase(Phase.FORWARD, step * rows, rows)
        self._phase(Phase.AFTER, 0, tokens)
        self._exchange_states(rows, "next_state", tokens if self.block > 1 else 0)

    def _alternate(self) -> None:
        """Every other step reads these weights backwards, and so starts with those still in the cache."""
        if not self.alternating:
            return
        code, turn = self.code, self.scratch + self.offsets["turn"]
        count = turn.read(I32) + 1
        turn.store(count)
        for odd in code.cases((count & 1).equals(1).select(1, 0), (0, 1)):
            for node in self.alternating[:: -1 if odd else 1]:
                self._product(node, 0, 1, backwards=bool(odd))

    def _in_scratch(self, node: Node, token: Index) -> Rows:
        stride = self.layout.stride(node)
        return Rows(self.scratch + self.offsets[node] + token * stride, stride)

    def _read_inputs(self, token: Index) -> None:
        """Copies, so that a caller may let the output take the frame's place."""
        code, (frame, *others), index = self.code, self.step.inputs, self.start + token
        if self.layout.table_rows:
            # Another thread may have changed the token since it was checked.
            row = self.token(index).at_least(0).at_most(self.layout.table_rows - 1)
            source = self.weights + self.layout.weights[0][frame] + row * frame.size
        else:
            source = self.frames + index * frame.size
        move(code, frame.size, self._in_scratch(frame, token).start, source)
        if not others:
            return
        for missing in code.cases(self.extras.is_null().select(1, 0), (0, 1)):
            given = self.extras + index * sum(node.size for node in others)
            for node, default in zip(others, self.layout.defaults, strict=True):
                move(code, node.size, self._in_scratch(node, token).start, default if missing else given)
                given += node.size

    def _callers_state(self, row: Index, index: int) -> Pointer:
        found = self.code.variable(self.top + row)
        with self.code.if_(self.chosen.is_null().equals(0)):
            found.set(self.chosen.word(found.get()))
        return self.state + found.get() * self.layout.state_size + self.layout.state_offsets[index]

    def _exchange_states(self, rows: Index, which: str, first: Index) -> None:
        with self._each(rows) as row:
            for index, node in enumerate(self.step.states):
                ends = self._in_scratch(node, first + row).start, self._callers_state(row, index)
                move(self.code, node.size, *(ends if which == "state" else ends[::-1]))

    def _matrix(self, node: Node, first: Index, count: Index) -> Rows:
        """The rows of `node` for the `count` tokens from `first` on."""
        source, states = viewed(node), self.step.states
        if source.op == "parameter":
            rows = Rows(self.weights + self.layout.weights[0][source], 0)
        elif source.op == "output":
            rows = Rows(self.outputs + (self.start + first) * source.size, source.size)
        elif source.op == "next_state":
            rows = self._in_scratch(states[source.attr], first + count if self.block > 1 else 0)
        elif source.op == "state" and self.block == 1:
            rows = Rows(self._callers_state(0, states.index(source)), 0)
        else:
            scope = self.layout.schedule.buffers.get(source, Scope.BLOCK)
            rows = self._in_scratch(source, first if scope is Scope.BLOCK else 0)
            rows = rows._replace(stride=0) if scope is Scope.ROW else rows
        return Rows(address(node, lambda _: rows.start), rows.stride)

    def _phase(self, phase: Phase, first: Index, count: Index) -> None:
        for stage in self.layout.schedule.stages[phase]:
            for node, _ in stage.products:
                if node not in self.alternating:
                    self._product(node, first, count)
            if stage.loops:
                with self._each(count) as row:

                    def locate(node: Node) -> Pointer:
                        start, stride = self._matrix(node, first, count)
                        return start + row * stride

                    for loop in stage.loops:
                        emit_loop(self.code, loop, locate)

    def _product(self, node: Node, first: Index, count: Index, *, backwards: bool = False) -> None:
        code, depth, panel = self.code, node.args[0].width, self.code.format.panel
        operands = (
            uncopied(node.args[0]) if node in self.alternating else node.args[0],
            node,
            *node.args[2:],
        )
        x, to, *addend = (self._matrix(operand, first, count) for operand in operands)
        weights = self.weights + self.layout.weights[0][matrix_of(node)]
        ends = addend[0].start if addend else None, to.start
        row = Row(node.width, depth, x.start, weights, *ends, backwards)
        if self.layout.is_quantised(depth):
            multiply_row_int8(code, row, self.scratch + self.offsets["quantised"])
        elif self.block == 1:
            multiply_row(code, row)
        else:
            added = addend[0] if addend else (code.null, 0)
            panels = (weights, panel * depth, panel)
            code.call("multiply", VOID, count, node.width, depth, *x, *panels, *added, *to, 0)


def emit_advance(module: ir.Module, layout: Layout, block: int, token_type: ir.IntType = I64) -> ir.Function:
    """With a `block` of more than one token, which takes float32 weights, the code calls `multiply`."""
    code = FunctionBuilder(module, layout.format, "advance", "p" * 7 + "ii", I32)
    advance, failed = _Advance(code, layout, block, token_type), code.variable(code.wrap(I32(0)))
    if layout.table_rows:
        with code.loop(0, advance.rows * advance.steps) as index:
            token = advance.token(index)
            with code.if_((token < 0) | (token >= layout.table_rows)):
                failed.set(code.wrap(I32(1)))
    with code.if_(failed.get().equals(0)), flushing_denormals(code):
        advance.run()
    code.finish(failed.get())
    return code.function
