"""Code that calls the matrix routines, for one member's share of a product or of a weight's gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gatewise.backends.cpu.codegen.builder import VOID, FunctionBuilder, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.thread_group import ThreadGroup
from gatewise.backends.cpu.matmul.matrices import Matrix
from gatewise.backends.cpu.matmul.tile import weights_at
from gatewise.backends.cpu.target import Storage
from gatewise.graph.node import Node, Product
from gatewise.graph.planning.plan import matrix_strides

# The rows of a gradient that are finished together; their part of `left` stays in the L1 cache.
_OUTER_ROWS = 48
# A sum with fewer terms than the L1 cache has bytes, over this, does not repay packing its factors.
_SHORT_SUM_SHARE = 512
# Up to so many rows in a row-step, the routines go across row-steps.
_FEW_ROWS = 16


class Operand(NamedTuple):
    """A product's operand for several row-steps: their distance, and those of its own rows and groups."""

    rows: Rows
    row: int
    group: int

    @classmethod
    def of(cls, base: Rows, node: Node, product: Product) -> "Operand":
        strided = matrix_strides(node, product.rows, product.groups)
        return cls(base.moved(strided.offset), *strided.strides[:2])


class Slab(NamedTuple):
    """What one call of a routine takes of a product."""

    # Which of the product's own rows, if the call goes `across` row-steps; else which row-step.
    number: Index
    group: Index
    height: Index
    across: bool

    def of(self, operand: Operand) -> Rows:
        start = operand.rows.start + self.group * operand.group
        if self.across:
            return Rows(start + self.number * operand.row, operand.rows.stride)
        return Rows(start + self.number * operand.rows.stride, operand.row)


@contextmanager
def repeated(code: FunctionBuilder, count: Index) -> Iterator[Index]:
    with ThreadGroup(code).each(count) as (_, index):
        yield index


@contextmanager
def slabs(code: FunctionBuilder, product: Product, count: Index) -> Iterator[Slab]:
    """A loop over the calls that a product takes for `count` row-steps."""
    across = product.rows <= _FEW_ROWS
    with repeated(code, product.groups) as group, repeated(code, product.rows if across else count) as index:
        yield Slab(index, group, count if across else product.rows, across)


def emit_pack(threads: ThreadGroup, member: Index, matrix: Matrix, source: Pointer, packed: Pointer) -> None:
    """Each member packs the panels that it will multiply by."""
    code, (_, groups, depth, width, transposed) = threads.code, matrix.product
    first, count = threads.columns(member, width, code.config.panel)
    with repeated(code, groups) as group:
        start = source + group * (depth * width) + (first * depth if transposed else first)
        to = packed + group * matrix.group_size + first * matrix.slots
        code.call(
            matrix.routine(matrix.packer),
            VOID,
            count,
            depth,
            start,
            depth if transposed else width,
            to,
            matrix.pitch,
        )


def emit_product(
    threads: ThreadGroup,
    member: Index,
    matrix: Matrix,
    weights: Pointer,
    slab: Slab,
    operands: tuple[Rows, Rows | None, Rows],
    turn: Index,
    row_scales: Pointer | None = None,
) -> None:
    """A member's columns of to = x @ packed weights + addend. `x` is in the storage of a factor."""
    code, (x, addend, to), storage = threads.code, operands, matrix.config.storage
    first, count = threads.columns(member, matrix.product.width, code.config.panel)
    start = weights + slab.group * matrix.group_size
    panels = (
        weights_at(start + matrix.scales_size, first * matrix.slots, storage),
        matrix.pitch * matrix.slots,
        matrix.pitch,
    )
    scales = (row_scales or code.null, start + first) if storage.is_scaled else ()
    ends = _ends(addend, to, first)
    code.call(
        matrix.routine("multiply"), VOID, slab.height, count, matrix.slots, *x, *panels, *ends, turn, *scales
    )


def _ends(addend: Rows | None, to: Rows, column: Index) -> tuple:
    return *(addend.moved(column) if addend else (to.start.code.null, 0)), *to.moved(column)


def emit_unpacked_product(
    threads: ThreadGroup,
    matrix: Matrix,
    weights: Pointer,
    height: Index,
    operands: tuple[Rows, Rows | None, Rows],
    turn: Index,
) -> None:
    """A plain product, with the weights as torch stores them."""
    code, config, (x, addend, to) = threads.code, threads.code.config, operands
    _, _, depth, width, transposed = matrix.product

    def multiply(first: Index, count: Index) -> None:
        ends = _ends(addend, to, first)
        if transposed:
            code.call(
                matrix.routine("multiply_unpacked"),
                VOID,
                height,
                count,
                depth,
                *x,
                weights + first * depth,
                *ends,
            )
        else:
            code.call(
                matrix.routine("multiply"),
                VOID,
                height,
                count,
                depth,
                *x,
                weights + first,
                config.panel,
                width,
                *ends,
                turn,
            )

    whole = width if transposed else width - width % config.lanes
    with threads.members() as member:
        multiply(*threads.columns(member, whole, config.panel))
    if whole < width:
        # The last vector is moved back to end with the row, so nothing past the weights is read.
        threads.wait()
        with threads.each(1):
            multiply(width - config.lanes, config.lanes)


def emit_outer(
    threads: ThreadGroup,
    member: Index,
    shape: tuple[int, int],
    depth: Index,
    factors: tuple[Rows, Rows],
    to: Rows,
    fresh: Value,
    room: Pointer | None,
) -> None:
    """Add left.T @ right to a member's rows of a gradient of `shape`, or if `fresh` start it with that.

    With a `room`, both factors are first packed there: a piece of the left one, and then the right one.
    """
    code, config, (left, right) = threads.code, threads.code.config, factors
    first, count = threads.columns(member, shape[0], config.tile_rows)
    slots, pitch, is_narrowed = config.slots(depth), config.outer_piece, config.storage is Storage.BFLOAT16

    def emit(room: Pointer | None) -> None:
        most = pitch - pitch % config.tile_rows if room else _OUTER_ROWS
        panels: tuple = (right.start, config.panel, right.stride)
        if room:
            panels = (room + slots * pitch, slots * config.panel, config.panel)
            code.call(f"pack.{config.storage}", VOID, shape[1], depth, *right, panels[0], config.panel)
        with code.loop(first, first + count, most) as top:
            rows, start, columns = (first + count - top).at_most(most), to.at(top), left.moved(top)
            if room and is_narrowed:
                code.call(f"pack.{config.storage}", VOID, rows, depth, *columns, room, pitch)
            elif room:
                with code.loop(0, depth) as k, code.loop(0, rows, config.lanes) as at:
                    code.move(config.lanes, room + (k * pitch + at), columns.at(k) + at)
            operands = (*(Rows(room, pitch) if room else columns), *panels)
            ends = (fresh.select(code.null, start), to.stride, start, to.stride)
            code.call(f"multiply_outer.{config.storage}", VOID, rows, shape[1], slots, *operands, *ends, 0)

    if room is None or is_narrowed:
        emit(room)
        return
    for is_long in code.either(code.integer(depth) >= config.target.l1_bytes // _SHORT_SUM_SHARE):
        emit(room if is_long else None)
