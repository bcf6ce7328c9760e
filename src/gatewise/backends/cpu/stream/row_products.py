"""One row times a packed matrix, at constant sizes: in float32, or with 8-bit weights."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.codegen.vector_math import OPERATIONS
from gatewise.backends.cpu.sequence.memory import round_up
from gatewise.backends.cpu.stream.layout import CHAINS, WEIGHT_LEVELS

I8, I16 = ir.IntType(8), ir.IntType(16)


class Row(NamedTuple):
    """to = x @ weights + addend, with weights of (depth, width)."""

    width: int
    depth: int
    x: Pointer
    weights: Pointer
    addend: Pointer | None
    to: Pointer
    backwards: bool

    def groups(self, size: int) -> Iterator[tuple[Index, int]]:
        """The results in whole vectors as `spans` gives them, or from the last span to the first."""
        code = self.x.code
        width = round_up(self.width, code.format.lanes)
        if not self.backwards:
            yield from code.spans(width, size)
            return
        whole = width - width % size
        if whole < width:
            yield whole, width - whole
        for first, columns in code.spans(whole, size):
            yield whole - size - first, columns


def multiply_row(code: FunctionBuilder, row: Row) -> None:
    """Several panels at a time."""
    lanes, panel, depth = code.format.lanes, code.format.panel, row.depth
    for first, columns in row.groups(round_up(CHAINS * lanes, panel)):
        starts = range(0, columns, lanes)
        # A narrow group keeps several partial sums, to hide the latency of a multiply-add.
        copies = min(4, max(1, CHAINS // len(starts)))
        sums = [{at: code.variable(code.floats(0, lanes)) for at in starts} for _ in range(copies)]
        if row.addend:
            for at, total in sums[0].items():
                total.set((row.addend + first + at).load(lanes))
        for top, count in code.spans(depth, max(2, copies)):
            weights = row.weights + first * depth + top * panel
            for k in range(count):
                factor = (row.x + top + k).load(1).spread(lanes)
                for at, total in sums[k % copies].items():
                    weight = (weights + (at // panel * panel * depth + k * panel + at % panel)).load(lanes)
                    total.set(code.intrinsic("fmuladd", factor, weight, total.get()))
        for at in starts:
            (row.to + first + at).store(reduce(add, (partial[at].get() for partial in sums)))


def _bytes_on(start: Pointer, count: Index) -> ir.Value:
    code = start.code
    return code.builder.gep(start.ir, [code.integer(count).ir], source_etype=I8)


def _peak(code: FunctionBuilder, x: Pointer, depth: int) -> Value:
    """The largest magnitude in a row, or NaN if the row has one. Bit patterns order magnitudes so."""
    peaks: dict = {}
    lanes = min(depth, code.format.lanes)
    for width in {lanes, depth % lanes} - {0}:
        peaks[width] = code.variable(code.floats(1e-30, width).bits())
    for at, width in code.spans(depth, lanes):
        peaks[width].set(peaks[width].get().at_least((x + at).load(width).bits() & 0x7FFFFFFF))
    largest = []
    for width, peak in peaks.items():
        largest.append(code.call(f"llvm.vector.reduce.smax.v{width}i32", I32, peak.get()).spread(1).bits())
    return reduce(OPERATIONS["maximum"], largest)


def _quantise(code: FunctionBuilder, x: Pointer, depth: int, to: Pointer) -> Value:
    """Write a row as 16-bit integers, so small that no sum overflows. Returns what one of them is worth."""
    levels = min(2**15 - 1, (2**31 - 1) // (WEIGHT_LEVELS * depth))
    peak = _peak(code, x, depth)
    scale = levels / peak
    for at, width in code.spans(depth, code.format.lanes):
        # Adding this rounds to a whole number and leaves it in the low bits.
        rounded = ((x + at).load(width) * scale.spread(width) + 1.5 * 2**23).bits()
        narrow = code.builder.trunc(rounded.ir, ir.VectorType(I16, width))
        code.builder.store(narrow, _bytes_on(to, at * 2), align=2)
    return peak * (1 / levels)


def _pair_products(weights: Value, pairs: Value) -> Value:
    """The sums of neighbouring products of two vectors of 16-bit integers."""
    code, lanes = weights.code, weights.width // 2
    target = code.format.target
    name, feature = {
        4: ("sse2.pmadd.wd", ""),
        8: ("avx2.pmadd.wd", "+avx2"),
        16: ("avx512.pmaddw.d.512", "+avx512bw"),
    }.get(lanes, ("", ""))
    if target.is_x86 and feature in ("", *target.features.split(",")):
        return code.call(f"llvm.x86.{name}", ir.VectorType(I32, lanes), weights, pairs)
    a, b = (code.wrap(code.builder.sext(v.ir, ir.VectorType(I32, 2 * lanes))) for v in (weights, pairs))
    products = a * b
    return products.shuffle(range(0, 2 * lanes, 2)) + products.shuffle(range(1, 2 * lanes, 2))


def multiply_row_int8(code: FunctionBuilder, row: Row, spare: Pointer) -> None:
    """An odd row's last pair ends in whatever `spare` held, and meets a zero weight."""
    lanes, builder = code.format.lanes, code.builder
    pairs, levels = round_up(row.depth, 2) // 2, row.weights + round_up(row.width, lanes)
    worth = _quantise(code, row.x, row.depth, spare).spread(lanes)
    shorts = ir.VectorType(I16, 2 * lanes)
    for first, columns in row.groups(CHAINS * lanes):
        sums = {at: code.variable(code.floats(0, lanes).bits()) for at in range(0, columns, lanes)}
        group = code.wrap(_bytes_on(levels, first * (2 * pairs)))
        with code.loop(0, pairs) as pair:
            factors = code.wrap(builder.bitcast((spare + pair).read(I32).spread(lanes).ir, shorts))
            start = code.wrap(_bytes_on(group, pair * (2 * columns)))
            for at, total in sums.items():
                narrow = builder.load(_bytes_on(start, 2 * at), typ=ir.VectorType(I8, 2 * lanes), align=1)
                total.set(total.get() + _pair_products(code.wrap(builder.sext(narrow, shorts)), factors))
        for at, total in sums.items():
            value = code.wrap(builder.sitofp(total.get().ir, worth.ir.type))
            value *= (row.weights + first + at).load(lanes) * worth
            (row.to + first + at).store(
                value + (row.addend + first + at).load(lanes) if row.addend else value
            )
