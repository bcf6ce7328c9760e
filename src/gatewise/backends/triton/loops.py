"""Source for a fused element-wise loop, on tiles of (rows, height, width).

Height is all axes but the last.
"""

from collections.abc import Sequence
from math import prod

from gatewise.backends.triton.layout import Layout, Slot
from gatewise.backends.triton.operations import OPERATIONS
from gatewise.backends.triton.source import Source, load, power_of_two, within
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.planning.schedule import Loop, Mode, Write
from gatewise.graph.strides import Strided, dense_strides

# Four values a thread. This, and not the cell's size, sets the registers that a loop takes.
TILE = 1024
_ROWS, _SPREADS = "[:, None, None]", ("[None, :, None]", "[None, None, :]")


def reduced_axis(write: Write) -> int | None:
    """Of the height and the width."""
    return None if write.mode in (Mode.SET, Mode.ADD) else int(not write.positions.strides[-1])


def emit_loop(source: Source, layout: Layout, loop: Loop) -> None:
    # The axis of a sum is the inner one, so that its total stays in registers. Two axes take two passes.
    down = [write for write in loop.writes if reduced_axis(write) == 0]
    others = [write for write in loop.writes if write not in down]
    if down and any(reduced_axis(write) == 1 for write in others):
        _Pass(source, layout, loop, 0).emit(down)
        _Pass(source, layout, loop, 1).emit(others)
    else:
        _Pass(source, layout, loop, 0 if down else 1).emit(loop.writes)


class _Pass:
    def __init__(self, source: Source, layout: Layout, loop: Loop, inner: int) -> None:
        self.source, self.layout, self.loop, self.inner = source, layout, loop, inner
        self.shape = prod(loop.shape[:-1]), prod(loop.shape[-1:])
        width = min(power_of_two(self.shape[1]), TILE // source.rows)
        self.tile = (min(power_of_two(self.shape[0]), TILE // source.rows // width), width)
        self.indices: dict[int, str] = {}

    def _tests(self, *axes: int) -> list[str]:
        return [
            test for axis in axes for test in within(self.indices[axis], self.shape[axis], self.tile[axis])
        ]

    def _mask(self, *axes: int) -> str:
        return " & ".join([f"live{_ROWS}", *self._tests(*axes)])

    def _element(self, base: Node, strided: Strided, axes: Sequence[int]) -> str:
        terms = [self.source.address(self.layout.locate(base)._replace(offset=strided.offset), _ROWS)]
        if 0 in axes:
            outer = strided.permuted(range(len(strided.shape) - 1)).coalesced()
            index = [
                f"{self.indices[0]} // {inner:d} % {n:d}"
                for n, inner in zip(outer.shape, dense_strides(outer.shape), strict=True)
            ]
            listed = [self.indices[0]] if len(index) < 2 else index
            terms += [
                f"{own} * {stride:d}" for own, stride in zip(listed, outer.strides or (0,), strict=True)
            ]
        if 1 in axes:
            terms.append(f"{self.indices[1]} * {(strided.strides or (0,))[-1]:d}".removesuffix(" * 1"))
        return " + ".join(terms)

    def _load(self, node: Node) -> str:
        strides = node.strided.strides
        axes = [axis for axis, own in enumerate((strides[:-1], strides[-1:])) if any(own)]
        address, tests = self._element(node.base, node.strided, axes), self._tests(*axes)
        if self.layout.locate(node).slot is not Slot.SHARED:
            tests = [f"live{_ROWS}", *tests]
        return self.source.let(load(address, tests))

    def _values(self, writes: Sequence[Write]) -> dict[Node, str]:
        source, computed = self.source, set(self.loop.nodes)
        order = walk((write.value for write in writes), stop=lambda node: node not in computed)
        # All loads come first, so that they wait for memory together.
        names = {
            node: source.constant(node.value) if node.op is Op.CONSTANT else self._load(node)
            for node in order
            if node not in computed
        }
        for node in order:
            if node in computed:
                names[node] = source.let(OPERATIONS[node.op](source, *(names[arg] for arg in node.args)))
        return names

    def emit(self, writes: Sequence[Write]) -> None:
        source, shape, inner, outer = self.source, self.shape, self.inner, 1 - self.inner
        with source.tiles(shape[outer], self.tile[outer], _SPREADS[outer]) as self.indices[outer]:
            totals = {
                write: source.zeros(source.rows, *self.tile)
                for write in writes
                if reduced_axis(write) == inner
            }
            lowest = source.constant(-float("inf")) if any(write.mode is Mode.MAX for write in totals) else ""
            totals |= {
                write: source.let(f"{zeros} + {lowest}")
                for write, zeros in totals.items()
                if write.mode is Mode.MAX
            }
            with source.tiles(shape[inner], self.tile[inner], _SPREADS[inner]) as self.indices[inner]:
                names, mask = self._values(writes), source.let(self._mask(0, 1))
                for write in writes:
                    if write not in totals:
                        self._store(write, names[write.value], mask)
                    elif write.mode is Mode.SUM:
                        source.line(f"{totals[write]} += tl.where({mask}, {names[write.value]}, 0.0)")
                    else:
                        larger = OPERATIONS[Op.MAXIMUM](
                            source, totals[write], f"tl.where({mask}, {names[write.value]}, {lowest})"
                        )
                        source.line(f"{totals[write]} = {larger}")
            for write, total in totals.items():
                value = f"tl.sum({total}, {inner + 1:d}, keep_dims=True)"
                if write.mode is Mode.MAX:
                    # tl.max passes over NaN.
                    spoilt = (
                        f"tl.sum(tl.where({total} == {total}, 0.0, {total}), {inner + 1:d}, keep_dims=True)"
                    )
                    value = f"tl.max({total}, {inner + 1:d}, keep_dims=True) + {spoilt}"
                source.line(
                    f"tl.store({self._element(write.target, write.positions, [outer])}, {value}, "
                    f"{self._mask(outer)})"
                )

    def _store(self, write: Write, value: str, mask: str) -> None:
        address = self._element(write.target, write.positions, (0, 1))
        if write.mode is Mode.SET:
            self.source.line(f"tl.store({address}, {value}, {mask})")
        else:
            # Each lane has its own sum, so the order is fixed. The atomic only saves waiting for a load.
            self.source.line(f"tl.atomic_add({address}, {value}, {mask}, sem='relaxed')")
