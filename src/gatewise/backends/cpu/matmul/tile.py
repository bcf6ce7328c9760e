"""The register tile that every product is made of, for each storage of its factors."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I8, I16, I32, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.matmul import bfloat16
from gatewise.backends.cpu.target import Storage

# Multiply-adds in flight that it takes to keep a core busy.
CHAINS = 8


class Operands(NamedTuple):
    """What one tile works on, from its row, its position k along the sum, and its column."""

    a: Callable[[int, Index], Pointer]
    b: Callable[[Index, int], Pointer]
    c: Callable[[int, int], Pointer]
    addend: Callable[[int, int], Pointer]
    has_addend: Value | bool
    # For scaled storage: the scale of a column, and for INT8 that of a row.
    column_scale: Callable[[int], Pointer]
    row_scale: Callable[[int], Pointer]
    # Fetches what later tiles will need, while steps k to k + count are being summed.
    look_ahead: Callable[[Value, int], None] | None = None
    # The axis along which `a` is dense, if its floats are best loaded a few at a time.
    by_lane: Literal["sum", "rows"] | None = None


def weights_at(start: Pointer, slots: Index, storage: Storage) -> Pointer:
    return start.moved(slots, I16) if storage.is_scaled else start + slots


def _widened_halves(code: FunctionBuilder, start: Pointer) -> Value:
    target, lanes = code.config.target, code.config.lanes
    if target.has("f16c") or target.has("avx512f") or target.is_arm64:
        return start.read(ir.VectorType(ir.HalfType(), lanes), 2).converted("fpext", code.real)
    # Elsewhere LLVM would call a library for each. These are the sign, exponent and digits, moved into place.
    bits = start.read(ir.VectorType(I16, lanes), 2).converted("sext", I32)
    return ((bits << 13) & -0x70000001).bits() * 2.0**112


def _add_pair_products(pairs: Value, weights: Value, total: Value) -> Value:
    """`total` plus the sums of neighbouring products of two vectors of 16-bit integers."""
    code, lanes = weights.code, total.width
    pairs, target = pairs.cast(weights.ir.type), code.config.target
    name, feature = {
        4: ("sse2.pmadd.wd", "sse2"),
        8: ("avx2.pmadd.wd", "avx2"),
        16: ("avx512.pmaddw.d.512", "avx512bw"),
    }.get(lanes, ("", ""))
    if target.is_x86 and (lanes == 4 or target.has(feature)):
        return total + code.call(f"llvm.x86.{name}", total.ir.type, weights, pairs)
    products = weights.converted("sext", I32) * pairs.converted("sext", I32)
    return total + products.shuffle(range(0, 2 * lanes, 2)) + products.shuffle(range(1, 2 * lanes, 2))


def _load_weights(code: FunctionBuilder, start: Pointer, storage: Storage) -> Value:
    if storage is Storage.INT8:
        return start.read(ir.VectorType(I8, 2 * code.config.lanes), 2).converted("sext", I16)
    return _widened_halves(code, start) if storage is Storage.FLOAT16 else start.load(code.config.lanes)


def _multiply_add(x: Value, weight: Value, total: Value, storage: Storage) -> Value:
    if storage is Storage.INT8:
        return _add_pair_products(x, weight, total)
    return (
        bfloat16.dot(x, weight, total)
        if storage is Storage.BFLOAT16
        else x.code.intrinsic("fmuladd", x, weight, total)
    )


def tile(
    code: FunctionBuilder, storage: Storage, rows: int, columns: int, slots: Index, at: Operands
) -> None:
    """c = a @ b + addend, for exactly so many rows and columns. b is read in whole vectors."""
    lanes = code.config.lanes
    starts = range(0, columns, lanes)
    cells = [(row, column) for row in range(rows) for column in starts]
    # A small tile keeps several partial sums for each result, to hide the latency of a multiply-add.
    copies = min(4, -(-CHAINS // len(cells)))
    unroll = (
        copies if copies > 2 else 4 if at.by_lane or (len(cells) <= 12 and isinstance(slots, Value)) else 2
    )
    zero = code.floats(0, lanes).bits() if storage is Storage.INT8 else code.floats(-0.0, lanes)
    sums = [{cell: code.variable(zero) for cell in cells} for _ in range(copies)]

    def advance(k: Index, totals: dict, loaded: Sequence[Value] = ()) -> None:
        weights = {column: _load_weights(code, at.b(k, column), storage) for column in starts}
        if at.by_lane == "rows":
            runs = [at.a(top, k).load(min(lanes, rows - top)) for top in range(0, rows, lanes)]
            loaded = [runs[row // lanes].shuffle([row % lanes] * lanes) for row in range(rows)]
        for row in range(rows):
            x = loaded[row] if loaded else at.a(row, k).load(1).spread(lanes)
            for column, weight in weights.items():
                totals[row, column].set(_multiply_add(x, weight, totals[row, column].get(), storage))

    if isinstance(slots, int):
        for start, count in code.pieces(slots, unroll):
            for offset in range(count):
                advance(start + offset, sums[offset % copies])
    else:
        whole = slots // unroll * unroll
        with code.loop(0, whole, unroll) as k:
            if at.look_ahead:
                at.look_ahead(k, unroll)
            runs = [at.a(row, k).load(unroll) for row in range(rows) if at.by_lane == "sum"]
            for offset in range(unroll):
                advance(k + offset, sums[offset % copies], [run.shuffle([offset] * lanes) for run in runs])
        with code.loop(whole, slots) as k:
            advance(k, sums[0])

    results = {}
    for row, column in cells:
        total = _pairwise_sum([totals[row, column].get() for totals in sums])
        if storage is Storage.INT8:
            total = total.converted("sitofp", code.real) * at.row_scale(row).load(1).spread(lanes)
        total = total * at.column_scale(column).load(lanes) if storage.is_scaled else total
        results[row, column] = total.shuffle(range(columns - column)) if columns - column < lanes else total
    for adding in code.either(at.has_addend) if isinstance(at.has_addend, Value) else [at.has_addend]:
        for cell, total in results.items():
            at.c(*cell).store(total + at.addend(*cell).load(total.width) if adding else total)


def _pairwise_sum(parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else _pairwise_sum([*parts[2:], parts[0] + parts[1]])
