"""Matrix routines with run-time sizes. They are compiled once for a config and serve every cell.

A packed matrix is a row of panels. A panel holds `config.pitch` columns, one row after another, and the last
panel is padded. Results and addends are written and read in whole vectors, so their rows are padded too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I64, POINTER, FunctionBuilder, Index, Pointer, Rows, Value
from gatewise.backends.cpu.codegen.thread_group import emit_barrier
from gatewise.backends.cpu.matmul import packing
from gatewise.backends.cpu.matmul.tile import CHAINS, Operands, tile, weights_at
from gatewise.backends.cpu.target import KernelConfig

# The columns of a result that are finished together, and meanwhile stay in the L1 cache.
_STRIP_BYTES = 256
# From this many rows on, a tile has the time to prefetch.
_TALL = 4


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

    def __init__(self, module: ir.Module, config: KernelConfig, name: str, *, a_transposed: bool) -> None:
        factors = {"a": POINTER, "a_step": I64, "b": POINTER, "b_panel": I64, "b_row": I64}
        scales = {"row_scales": POINTER, "column_scales": POINTER} if config.storage.is_scaled else {}
        signature = {**packing.SIZES, **factors, **packing.ENDS, "turn": I64, **scales}
        self.code = code = FunctionBuilder(module, config, name, **signature)
        self.config, self.a_transposed = config, a_transposed
        self.height, self.width, self.depth, self.a, self.a_step, self.b, self.b_panel = code.arguments[:7]
        self.b_row, self.addend, self.addend_row, self.c, self.c_row, turn, *self.scales = code.arguments[7:]

        backwards = (turn & 1) > 0
        done = 0 if a_transposed else self._lone_row(backwards)
        strip = max(1, _STRIP_BYTES // (config.panel * config.itemsize)) * config.panel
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
        code, config, wide = self.code, self.config, CHAINS * self.config.lanes
        count = self.height.equals(1).select(self.width // wide, 0)
        start, way = backwards.select(self.depth - 1, 0), backwards.select(-1, 1)
        with self._columns(0, count, wide, backwards) as left:
            panels = [self._slab(start, left + offset) for offset in range(0, wide, config.panel)]
            b_row = self.b_row * way
            operands = Operands(
                lambda _, k: self.a + start + k * way,
                lambda k, column: self._on(panels[column // config.panel], k * b_row + column % config.panel),
                lambda _, column: self.c + left + column,
                lambda _, column: self.addend + left + column,
                self.addend.is_null().equals(0),
                lambda column: self.scales[1] + left + column,
                lambda _: self.scales[0],
            )
            tile(code, config.storage, 1, wide, self.depth, operands)
        return count * wide

    def _on(self, start: Pointer, slots: Index) -> Pointer:
        return weights_at(start, slots, self.config.storage)

    def _slab(self, k: Index, column: Value) -> Pointer:
        return self._on(self.b, column // self.config.panel * self.b_panel + k * self.b_row)

    def _strip(self, left: Value, right: Value, next_strip: Pointer) -> None:
        code, config = self.code, self.config
        # The slab of a panel that the tiles of all rows use in turn has to stay in the L1 cache.
        cached = config.target.l1_bytes // 2 // (config.panel * config.itemsize)
        most = (self.height > config.tile_rows).select(cached, self.depth)
        with _pieces(code, self.depth, most) as (k0, depth), code.loop(left, right, config.panel) as column:
            below = (k0 + depth < self.depth).select(self._slab(k0 + depth, left), next_strip)
            following = (column + config.panel < right).select(
                self._on(self._slab(k0, column), self.b_panel), below
            )
            self._tiles(k0, depth, column, following)

    def _tiles(self, k0: Value, depth: Value, column: Value, following: Pointer) -> None:
        """All rows against one slab."""
        code, config, a_step = self.code, self.config, self.a_step
        slab, quarter = self._slab(k0, column), config.panel // 4
        addend = Rows(
            k0.equals(0).select(self.addend, self.c), k0.equals(0).select(self.addend_row, self.c_row)
        )
        shapes = list(product(range(1, config.tile_rows + 1), range(1, config.tile_vectors + 1)))
        vectors = ((self.width - column + (config.lanes - 1)) // config.lanes).at_most(config.tile_vectors)
        tiles = code.variable(0)
        with _pieces(code, self.height, config.tile_rows) as (top, rows):
            corner = self.a + (top + k0 * a_step if self.a_transposed else top * a_step + k0)
            ahead = self._on(following, (tiles.get() & 3) * depth * quarter)
            tiles.set(tiles.get() + 1)

            def look_ahead(k: Value, count: int) -> None:
                # Four tiles fetch a quarter of the next slab each, so its rows arrive at an even pace.
                for offset in range(0, 0 if self.a_transposed else count * quarter, config.line):
                    self._on(ahead, k * quarter + offset).prefetch()

            operands = Operands(
                lambda row, k: corner + k * a_step + row if self.a_transposed else corner + row * a_step + k,
                lambda k, offset: self._on(slab, k * self.b_row + offset),
                lambda row, offset: self.c + ((top + row) * self.c_row + column) + offset,
                lambda row, offset: addend.start + ((top + row) * addend.stride + column) + offset,
                addend.start.is_null().equals(0),
                lambda offset: self.scales[1] + column + offset,
                lambda row: self.scales[0] + top + row,
                # NEON multiplies by any lane of a register.
                by_lane=("rows" if self.a_transposed else "sum") if config.target.is_arm64 else None,
            )
            for shape in code.cases((rows - 1) * config.tile_vectors + vectors - 1, range(len(shapes))):
                height, count = shapes[shape]
                own = operands._replace(look_ahead=look_ahead if height >= _TALL else None)
                tile(code, config.storage, height, count * config.lanes, depth, own)


# Each routine is a module of its own, so a kernel waits only for those that it calls.
ROUTINES: dict[str, Callable[[ir.Module, KernelConfig, str], object]] = {
    "barrier": lambda module, config, name: emit_barrier(module, config),
    "multiply": partial(_Multiply, a_transposed=False),
    "multiply_outer": partial(_Multiply, a_transposed=True),
    "multiply_unpacked": packing.multiply_unpacked,
    "narrow": packing.narrow,
    "pack": packing.pack,
    "pack_transposed": packing.pack_transposed,
}
