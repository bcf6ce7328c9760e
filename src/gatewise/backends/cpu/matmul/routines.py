"""Matrix routines with run-time sizes. They are compiled once for a format and serve every cell.

A packed matrix is a row of panels. A panel holds `format.panel` columns, one row after another, and the last
panel is padded. Results and addends are written and read in whole vectors, so their rows are padded too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.matmul import bfloat16, packing
from gatewise.backends.cpu.target import KernelConfig

# Multiply-adds in flight that it takes to keep a core busy.
_CHAINS = 8
# The columns of a result that are finished together, and meanwhile stay in the L1 cache.
_STRIP_BYTES = 256
# From this many rows on, a tile has the time to prefetch.
_TALL = 4


class _Operands(NamedTuple):
    """The addresses that one tile works on, from its row, its position k along the sum and its vector."""

    a: Callable[[int, Value], Pointer]
    b: Callable[[Value, int], Pointer]
    addend: Callable[[int], Pointer]
    c: Callable[[int], Pointer]
    has_addend: Value
    # Fetches what later tiles will need, while steps k to k + count are being summed.
    look_ahead: Callable[[Value, int], None]


def _tile(code: FunctionBuilder, rows: int, vectors: int, depth: Value, at: _Operands) -> None:
    """The register tile: c = a @ b + addend."""
    lanes = code.format.lanes
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    # A small tile keeps several partial sums for each result, to hide the latency of a multiply-add.
    copies = min(4, -(-_CHAINS // len(cells)))
    unroll = copies if copies > 2 else 4 if len(cells) <= 12 else 2
    sums = [{cell: code.variable(code.floats(0, lanes)) for cell in cells} for _ in range(copies)]

    add_product = bfloat16.dot if code.format.bfloat16 else partial(code.intrinsic, "fmuladd")

    def advance(k: Value, totals: dict) -> None:
        weights = [at.b(k, vector).load(lanes) for vector in range(vectors)]
        for row in range(rows):
            x = at.a(row, k).load(1).spread(lanes)
            for vector, weight in enumerate(weights):
                totals[row, vector].set(add_product(x, weight, totals[row, vector].get()))

    whole = depth // unroll * unroll
    with code.loop(0, whole, unroll) as k:
        if rows >= _TALL:
            at.look_ahead(k, unroll)
        for offset in range(unroll):
            advance(k + offset, sums[offset % copies])
    with code.loop(whole, depth) as k:
        advance(k, sums[0])
    for cell in cells:
        parts = [totals[cell].get() for totals in sums]
        while len(parts) > 1:
            parts = [*parts[2:], parts[0] + parts[1]]
        sums[0][cell].set(parts[0])
    with code.if_(at.has_addend):
        for (row, vector), total in sums[0].items():
            total.set(total.get() + (at.addend(row) + vector * lanes).load(lanes))
    for (row, vector), total in sums[0].items():
        (at.c(row) + vector * lanes).store(total.get())


@contextmanager
def _pieces(code: FunctionBuilder, size: Value, most: Index) -> Iterator[tuple[Value, Value]]:
    """A loop over (start, size) of pieces of at most `most`. The last two share what is left evenly."""
    position = code.variable(0)
    with code.while_(lambda: position.get() < size):
        start = position.get()
        rest = size - start
        piece = (rest <= most).select(rest, ((rest + 1) // 2).at_most(most))
        yield start, piece
        position.set(start + piece)


class _Multiply:
    """c = a @ b + addend, where the addend may be null or c itself.

    `a_step` is the distance between a's rows, or between its columns if it is transposed.
    `b_panel` and `b_row` are the distances between b's panels and rows, so b need not be packed.
    An odd `turn` goes from right to left, and so starts on the part of b that is still in the cache.
    """

    def __init__(self, module: ir.Module, format: KernelConfig, name: str, *, a_transposed: bool) -> None:
        self.code = code = FunctionBuilder(module, format, name, "iii" + "pi" + "pii" + "pi" + "pi" + "i")
        self.format, self.a_transposed = format, a_transposed
        self.height, self.width, self.depth, self.a, self.a_step, self.b, self.b_panel = code.arguments[:7]
        self.b_row, self.addend, self.addend_row, self.c, self.c_row, turn = code.arguments[7:]

        backwards = (turn & 1) > 0
        done = 0 if a_transposed else self._lone_row(backwards)
        strip = max(1, _STRIP_BYTES // (format.panel * format.itemsize)) * format.panel
        with self._columns(done, (self.width - done + (strip - 1)) // strip, strip, backwards) as left:
            following = backwards.select((left - strip).at_least(0), left + strip)
            self._strip(left, (left + strip).at_most(self.width), self._slab(0, following))
        code.finish()

    @contextmanager
    def _columns(self, first: Index, count: Value, width: int, backwards: Value) -> Iterator[Value]:
        with self.code.loop(0, count) as index:
            yield backwards.select(count - 1 - index, index) * width + first

    def _lone_row(self, backwards: Value) -> Value:
        """One row is bound by loading b. It gets wider tiles, and turns along the sum too.

        Returns how many columns these tiles cover.
        """
        code, format, wide = self.code, self.format, _CHAINS * self.format.lanes
        count = self.height.equals(1).select(self.width // wide, 0)
        start, way = backwards.select(self.depth - 1, 0), backwards.select(-1, 1)
        with self._columns(0, count, wide, backwards) as column:
            panels = [self._slab(start, column + offset) for offset in range(0, wide, format.panel)]
            b_row, per_panel = self.b_row * way, format.tile_vectors
            operands = _Operands(
                lambda _, k: self.a + start + k * way,
                lambda k, vector: panels[vector // per_panel] + k * b_row + vector % per_panel * format.lanes,
                lambda _: self.addend + column,
                lambda _: self.c + column,
                self.addend.is_null().equals(0),
                lambda *_: None,
            )
            _tile(code, 1, _CHAINS, self.depth, operands)
        return count * wide

    def _slab(self, k: Index, column: Value) -> Pointer:
        return self.b + (column // self.format.panel * self.b_panel + k * self.b_row)

    def _strip(self, left: Value, right: Value, next_strip: Pointer) -> None:
        code, format = self.code, self.format
        # The slab of a panel that the tiles of all rows use in turn has to stay in the L1 cache.
        cached = format.target.l1_bytes // 2 // (format.panel * format.itemsize)
        most = (self.height > format.tile_rows).select(cached, self.depth)
        with _pieces(code, self.depth, most) as (k0, depth), code.loop(left, right, format.panel) as column:
            below = (k0 + depth < self.depth).select(self._slab(k0 + depth, left), next_strip)
            following = (column + format.panel < right).select(self._slab(k0, column) + self.b_panel, below)
            self._tiles(k0, depth, column, following)

    def _tiles(self, k0: Value, depth: Value, column: Value, following: Pointer) -> None:
        """All rows against one slab."""
        code, format, a_step = self.code, self.format, self.a_step
        slab, quarter = self._slab(k0, column), format.panel // 4
        addend = k0.equals(0).select(self.addend, self.c)
        addend_row = k0.equals(0).select(self.addend_row, self.c_row)
        shapes = list(product(range(1, format.tile_rows + 1), range(1, format.tile_vectors + 1)))
        vectors = ((self.width - column + (format.lanes - 1)) // format.lanes).at_most(format.tile_vectors)
        tiles = code.variable(0)
        with _pieces(code, self.height, format.tile_rows) as (top, rows):
            corner = self.a + (top + k0 * a_step if self.a_transposed else top * a_step + k0)
            ahead = following + (tiles.get() & 3) * depth * quarter
            tiles.set(tiles.get() + 1)

            def look_ahead(k: Value, count: int) -> None:
                # Four tiles fetch a quarter of the next slab each, so its rows arrive at an even pace.
                for offset in range(0, 0 if self.a_transposed else count * quarter, format.line):
                    (ahead + k * quarter + offset).prefetch()

            operands = _Operands(
                lambda row, k: corner + k * a_step + row if self.a_transposed else corner + row * a_step + k,
                lambda k, vector: slab + k * self.b_row + vector * format.lanes,
                lambda row: addend + ((top + row) * addend_row + column),
                lambda row: self.c + ((top + row) * self.c_row + column),
                addend.is_null().equals(0),
                look_ahead,
            )
            for shape in code.cases((rows - 1) * format.tile_vectors + vectors - 1, range(len(shapes))):
                _tile(code, *shapes[shape], depth, operands)


# Each routine is a module of its own, so a kernel waits only for those that it calls.
ROUTINES: dict[str, Callable[[ir.Module, KernelConfig], object]] = {
    "multiply": partial(_Multiply, name="multiply", a_transposed=False),
    "multiply_outer": partial(_Multiply, name="multiply_outer", a_transposed=True),
    "multiply_unpacked": packing.multiply_unpacked,
    "narrow": packing.narrow,
    "pack": packing.pack,
    "pack_transposed": packing.pack_transposed,
}
