"""Routines that read matrices as torch stores them: to pack them for the products, or to do without that."""

from collections.abc import Callable

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I64, POINTER, FunctionBuilder, Pointer, Value
from gatewise.backends.cpu.matmul import bfloat16
from gatewise.backends.cpu.target import KernelConfig, Storage

Load = Callable[[Pointer], Value]
# The first and the last arguments of a product.
SIZES = {"height": I64, "width": I64, "depth": I64}
ENDS = {"addend": POINTER, "addend_row": I64, "c": POINTER, "c_row": I64}
_PACKING = {"width": I64, "depth": I64, "w": POINTER, "w_row": I64, "packed": POINTER, "pitch": I64}


def _exchange(low: Value, high: Value, distance: int) -> tuple[Value, Value]:
    """One round of a transposition: swap the off-diagonal blocks of `distance` lanes."""
    lanes = range(low.width)
    return (
        low.shuffle([lane + low.width - distance if lane & distance else lane for lane in lanes], high),
        low.shuffle([lane + low.width if lane & distance else lane + distance for lane in lanes], high),
    )


def _distances(lanes: int) -> list[int]:
    return [lanes >> shift for shift in range(1, lanes.bit_length())]


def _along_rows(
    code: FunctionBuilder, size: Value, body: Callable[[Value, Load], None], *, terms: bool = False
) -> None:
    """Call `body(start, load)` for each vector of a row of `size` floats, never reading past its end.

    If the row holds the `terms` of a sum, its vectors are those of a factor, and `start` counts their slots.
    """
    paired = terms and code.config.storage is Storage.BFLOAT16
    width, convert = code.config.lanes << paired, bfloat16.along if paired else lambda floats: floats
    whole = size - size % width
    with code.loop(0, whole, width) as start:
        body(start >> paired, lambda row: convert((row + start).load(width)))
    with code.if_(whole < size):
        body(whole >> paired, lambda row: convert((row + whole).load(width, size - whole)))


def multiply_unpacked(module: ir.Module, config: KernelConfig, name: str) -> None:
    """c = a @ w.T + addend, with w as torch stores it. For calls too short to repay packing."""
    code, lanes = (
        FunctionBuilder(module, config, name, **SIZES, a=POINTER, a_row=I64, w=POINTER, **ENDS),
        config.lanes,
    )
    height, width, depth, a, a_row, w, addend, addend_row, c, c_row = code.arguments
    with code.loop(0, width, lanes) as column:
        weights = [w + (column + lane).at_most(width - 1) * depth for lane in range(lanes)]
        with code.loop(0, height) as row:
            sums = [code.variable(code.floats(0, lanes)) for _ in weights]

            def advance(_: Value, load: Load) -> None:
                x = load(a + row * a_row)
                for total, weight in zip(sums, weights, strict=True):
                    total.set(code.intrinsic("fmuladd", x, load(weight), total.get()))

            _along_rows(code, depth, advance)
            parts = [total.get() for total in sums]
            for distance in _distances(lanes):
                halves = (_exchange(parts[i], parts[i + distance], distance) for i in range(distance))
                parts = [low + high for low, high in halves]
            result = code.variable(parts[0])
            with code.if_(addend.is_null().equals(0)):
                result.set(parts[0] + (addend + (row * addend_row + column)).load(lanes))
            (c + (row * c_row + column)).store(result.get())
    code.finish()


def _packed_column(config: KernelConfig, packed: Pointer, column: Value, depth: Value) -> Pointer:
    return packed + (column // config.panel * config.panel * depth + column % config.panel)


def pack_transposed(module: ir.Module, config: KernelConfig, name: str) -> None:
    """Pack w.T, where w has `width` rows of `depth` floats, `w_row` apart."""
    code, lanes = FunctionBuilder(module, config, name, **_PACKING), config.lanes
    width, depth, w, w_row, packed, pitch = code.arguments
    slots = config.slots(depth)
    with code.loop(0, width, lanes) as column:
        rows = [w + (column + lane).at_most(width - 1) * w_row for lane in range(lanes)]
        top = _packed_column(config, packed, column, slots)

        def move(start: Value, load: Load) -> None:
            square = [load(row) for row in rows]
            for distance in _distances(lanes):
                for i in (i for i in range(lanes) if not i & distance):
                    square[i], square[i + distance] = _exchange(square[i], square[i + distance], distance)
            # Rows past the end land on the last one, which is then written over with its own values.
            for lane in reversed(range(lanes)):
                (top + (start + lane).at_most(slots - 1) * pitch).store(square[lane])

        _along_rows(code, depth, move, terms=True)
    code.finish()


def pack(module: ir.Module, config: KernelConfig, name: str) -> None:
    """Pack w, which has `depth` rows of `width` floats, `w_row` apart."""
    code = FunctionBuilder(module, config, name, **_PACKING)
    width, depth, w, w_row, packed, pitch = code.arguments
    slots = config.slots(depth)

    def slot(k: Value, load: Load) -> Value:
        if config.storage is not Storage.BFLOAT16:
            return load(w + k * w_row)
        second = load(w + (2 * k + 1).at_most(depth - 1) * w_row)
        return bfloat16.across(load(w + 2 * k * w_row), (2 * k + 1 < depth).select(second, 0))

    # A few rows at a time, so that both the reads and the writes come in runs.
    with code.loop(0, slots, 8) as top:

        def move(column: Value, load: Load) -> None:
            with code.loop(top, (top + 8).at_most(slots)) as k:
                (_packed_column(config, packed, column, slots) + k * pitch).store(slot(k, load))

        _along_rows(code, width, move)
    code.finish()


def narrow(module: ir.Module, config: KernelConfig, name: str) -> None:
    """Turn the `height` rows of a left factor into pairs."""
    code = FunctionBuilder(
        module, config, name, height=I64, depth=I64, a=POINTER, a_row=I64, to=POINTER, to_row=I64
    )
    height, depth, a, a_row, to, to_row = code.arguments
    with code.loop(0, height) as row:

        def move(start: Value, load: Load) -> None:
            (to + (row * to_row + start)).store(load(a + row * a_row))

        _along_rows(code, depth, move, terms=True)
    code.finish()
