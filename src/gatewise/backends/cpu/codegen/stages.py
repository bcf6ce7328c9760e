"""Code for the stages of a schedule: fused element-wise loops and calls to the matrix routines."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

from gatewise.backends.cpu.codegen.builder import VOID, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup
from gatewise.backends.cpu.codegen.vector_math import OPERATIONS
from gatewise.graph.node import Node, viewed
from gatewise.graph.schedule import Loop, Write

# The address of one row's values of a leaf, a place or a stored node.
Locate = Callable[[Node], Pointer]


class Rows(NamedTuple):
    """A matrix: its first row and the distance between rows."""

    start: Pointer
    stride: Index


def address(node: Node, locate: Locate) -> Pointer:
    if node.op == "slice":
        return address(node.args[0], locate) + node.attr
    return address(node.args[0], locate) if node.op == "transpose" else locate(node)


def _row_distance(node: Node) -> int:
    """The floats between the rows of one token's matrix or column."""
    return _row_distance(node.args[0]) if node.op == "slice" else node.width


def _lane_sum(vector: Value) -> Value:
    if vector.width == 1:
        return vector
    half = vector.width // 2
    total = _lane_sum(vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half)))
    return total + vector.shuffle([2 * half]) if vector.width % 2 else total


def move(
    code: FunctionBuilder, size: int, to: Pointer, source: Pointer | float, *, adding: bool = False
) -> None:
    """Copy or add `size` floats, or fill them with a number."""
    for at, width in code.spans(size, 2 * code.format.lanes):
        value = (source + at).load(width) if isinstance(source, Pointer) else code.floats(source, width)
        (to + at).store(value + (to + at).load(width) if adding else value)


def emit_loop(code: FunctionBuilder, loop: Loop, locate: Locate) -> None:
    """One row's pass of `loop`."""
    computed = set(loop.nodes)
    operands = [arg for node in loop.nodes for arg in node.args] + [write.value for write in loop.writes]
    sources = {
        node: address(node, locate)
        for node in dict.fromkeys(operands)
        if node not in computed and viewed(node).op != "constant"
    }
    places = {write: locate(write.place) + write.column for write in loop.writes}
    height, size = loop.shape
    for write in loop.writes:
        if write.how == 0:
            move(code, size, places[write], 0)

    # Two vectors at a time give the core two independent chains through each activation.
    stride = min(size, 2 * code.format.lanes)
    with code.loop(0, height) as row:
        sums = {write: code.variable(code.floats(0, stride)) for write in loop.writes if write.how == 1}
        rests: dict[Write, list[Value]] = {write: [] for write in sums}
        for at, width in code.spans(size, stride):
            values = {node: code.floats(node.attr, width) for node in operands if node.op == "constant"}
            for node, source in sources.items():
                start = source + row * _row_distance(node) if node.shape[0] > 1 else source
                values[node] = (start + at).load(width) if node.width > 1 else start.load(1).spread(width)
            for node in loop.nodes:
                values[node] = OPERATIONS[node.op](*(values[arg] for arg in node.args))
            for write, place in places.items():
                value = values[write.value]
                if write.how == 1 and width == stride:
                    sums[write].set(sums[write].get() + value)
                elif write.how == 1:
                    rests[write].append(value)
                else:
                    to = place + at if write.how == 0 else place + (row * write.place.width + at)
                    to.store(value if write.how == "set" else to.load(width) + value)
        for write, total in sums.items():
            (places[write] + row).store(reduce(add, map(_lane_sum, [total.get(), *rests[write]])))


def emit_pack(
    code: FunctionBuilder, team: ThreadGroup, weight: Node, transposed: bool, source: Pointer, packed: Pointer
) -> None:
    """Each member packs the panels that it will multiply by."""
    width, depth = weight.shape if transposed else reversed(weight.shape)
    first, count = team.columns(width, code.format.panel)
    routine, start = ("pack_transposed", first * depth) if transposed else ("pack", first)
    code.call(
        routine, VOID, count, depth, source + start, weight.width, packed + first * code.format.slots(depth)
    )


def emit_product(
    code: FunctionBuilder,
    team: ThreadGroup,
    node: Node,
    height: Index,
    x: Rows,
    addend: Rows | None,
    to: Rows,
    weights: Pointer,
    *,
    packed: bool,
    turn: Index,
) -> None:
    """This member's columns of a product, for `height` rows. `x` is in the format of a factor."""
    format, depth = code.format, code.format.slots(node.args[0].width)

    def ends(column: Index) -> tuple:
        start = (addend.start + column, addend.stride) if addend else (code.null, 0)
        return *start, to.start + column, to.stride

    if packed:
        first, count = team.columns(node.width, format.panel)
        panels = (weights + first * depth, format.panel * depth, format.panel)
        code.call("multiply", VOID, height, count, depth, *x, *panels, *ends(first), turn)
    elif node.attr:
        first, count = team.columns(node.width, format.panel)
        code.call("multiply_unpacked", VOID, height, count, depth, *x, weights + first * depth, *ends(first))
    else:
        whole = node.width - node.width % format.lanes
        first, count = team.columns(whole, format.panel)
        spans = [(first, count)]
        if whole < node.width:
            # The last vector is moved back to end with the row, so nothing past the weights is read.
            spans.append((code.integer(node.width - format.lanes), team.is_last.select(format.lanes, 0)))
        for index, (first, count) in enumerate(spans):
            if index:
                team.wait()
            panels = (weights + first, format.panel, node.width)
            code.call("multiply", VOID, height, count, depth, *x, *panels, *ends(first), turn)


# The rows of a gradient that are finished together; their part of `left` stays in the L1 cache.
_OUTER_ROWS = 48


def emit_outer(
    code: FunctionBuilder,
    team: ThreadGroup,
    weight: Node,
    tokens: Value,
    factors: tuple[Rows, Rows],
    to: Rows,
    fresh: Value,
    room: Pointer | None,
) -> None:
    """Add left.T @ right to this member's rows of a weight's gradient, or if `fresh` start it with that.

    With `room`, both factors are first packed there: a panel of the left one, and then the right one.
    """
    format, (left, right) = code.format, factors
    first, count = team.columns(weight.shape[0], format.tile_rows)
    depth, most = format.slots(tokens), _OUTER_ROWS
    panels = (right.start, format.panel, right.stride)
    if room:
        panels = (room + depth * format.panel, depth * format.panel, format.panel)
        most = format.panel - format.panel % format.tile_rows
        code.call("pack", VOID, weight.width, tokens, *right, panels[0])
    with code.loop(first, first + count, most) as top:
        rows, start = (first + count - top).at_most(most), to.start + top * to.stride
        columns = Rows(left.start + top, left.stride)
        if room:
            code.call("pack", VOID, rows, tokens, *columns, room)
            columns = Rows(room, format.panel)
        ends = (fresh.select(code.null, start), to.stride, start, to.stride)
        code.call("multiply_outer", VOID, rows, weight.width, depth, *columns, *panels, *ends, 0)
