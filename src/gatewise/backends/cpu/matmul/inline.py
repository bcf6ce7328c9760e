"""One row-step's product at constant sizes, without a call; and the rounding of rows for 8-bit weights."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from gatewise.backends.cpu.codegen.builder import I16, I32, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.vector_math import OPERATIONS
from gatewise.backends.cpu.matmul.calls import repeated
from gatewise.backends.cpu.matmul.matrices import WEIGHT_LEVELS, Matrix
from gatewise.backends.cpu.matmul.tile import CHAINS, Operands, tile, weights_at
from gatewise.backends.cpu.target import round_up
from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape

_MOST_ROWS = 12


class Factor(NamedTuple):
    """The left factor, with its strides along rows, groups and the sum."""

    start: Pointer
    strides: Shape
    scale: Pointer


def _column_groups(
    code: FunctionBuilder, width: int, most: int, backwards: bool
) -> Iterator[tuple[Index, int]]:
    if not backwards:
        yield from code.pieces(width, most)
        return
    whole = width - width % most
    if whole < width:
        yield whole, width - whole
    for first, columns in code.pieces(whole, most):
        yield whole - most - first, columns


def emit_inline_product(
    matrix: Matrix,
    rows: int,
    x: Factor,
    weights: Pointer,
    addend: Pointer | None,
    to: Pointer,
    *,
    backwards: bool = False,
) -> None:
    """It reads and writes nothing past the ends of `addend` and `to`.

    `backwards` starts with the last columns.
    """
    code, config, pitch = to.code, matrix.config, matrix.pitch
    _, groups, _, width, _ = matrix.product
    # Few rows are bound by loading the weights, and get several panels at a time.
    most = round_up(-(-CHAINS // rows) * config.lanes, pitch)
    with repeated(code, groups) as group:
        scales = weights + group * matrix.group_size
        for left, columns in _column_groups(code, width, most, backwards):
            panels = weights_at(scales + matrix.scales_size, left * matrix.slots, config.storage)
            vectors = -(-columns // config.lanes)
            fitting = min(_MOST_ROWS, max(1, (config.target.registers - 2) // vectors - 1))
            for top, count in code.pieces(rows, -(-rows // -(-rows // fitting))):
                a, c = (
                    x.start + top * x.strides[0] + group * x.strides[1],
                    to + (top * groups + group) * width + left,
                )
                operands = Operands(
                    lambda row, k: a + k * x.strides[2] + row * x.strides[0],
                    lambda k, column: weights_at(
                        panels,
                        k * pitch + (column // pitch * pitch * matrix.slots + column % pitch),
                        config.storage,
                    ),
                    lambda row, column: c + (row * groups * width + column),
                    lambda _, column: (addend or to) + group * width + left + column,
                    addend is not None,
                    lambda column: scales + left + column,
                    lambda _: x.scale,
                )
                tile(code, config.storage, count, columns, matrix.slots, operands)


def _peak(code: FunctionBuilder, x: Pointer, depth: int) -> Value:
    """The largest magnitude in a row, or NaN if the row has one. Bit patterns order magnitudes so."""
    lanes = min(depth, code.config.lanes)
    peaks = {width: code.variable(code.floats(1e-30, width).bits()) for width in {lanes, depth % lanes} - {0}}
    for at, width in code.pieces(depth, lanes):
        peaks[width].set(peaks[width].get().at_least((x + at).load(width).bits() & 0x7FFFFFFF))
    largest = [
        code.call(f"llvm.vector.reduce.smax.v{width}i32", I32, peak.get()).spread(1).bits()
        for width, peak in peaks.items()
    ]
    return reduce(OPERATIONS[Op.MAXIMUM], largest)


def emit_quantise(x: Pointer, depth: int, to: Pointer, scale: Pointer) -> None:
    """Write a row as 16-bit integers, so small that no sum overflows, and in `scale` what one of them is
    worth.

    An odd row's last pair ends in a zero.
    """
    code, levels = x.code, min(2**15 - 1, (2**31 - 1) // (WEIGHT_LEVELS * depth))
    peak = _peak(code, x, depth)
    factor = levels / peak
    (to + (depth - 1) // 2).store(code.floats(0, 1))
    for at, width in code.pieces(depth, code.config.lanes):
        # Adding this rounds to a whole number and leaves it in the low bits.
        rounded = ((x + at).load(width) * factor.spread(width) + 1.5 * 2**23).bits()
        to.moved(at, I16).store(rounded.converted("trunc", I16), align=2)
    scale.store(peak * (1 / levels))
