"""Matrix products inside a kernel. The matrix is read tile by tile at each step, from the GPU's caches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatewise.backends.triton.layout import Layout, Slot
from gatewise.backends.triton.source import Source, load, power_of_two, within
from gatewise.graph.node import Node
from gatewise.graph.planning.schedule import Call

# tl.dot takes no shorter sum. A tile of the matrix has 32 KB at most, which bounds the shared memory.
_LEAST, _MOST_WIDTH, _MOST_DEPTH, _MOST_VALUES = 16, 256, 64, 8192
_ROWS, _COLUMNS = "[:, None]", "[None, :]"


class Packed(NamedTuple):
    """A product's matrix as (directions, depth, width), with zeros up to whole tiles."""

    weight: Node
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape[::-1] if self.transposed else self.weight.shape

    @property
    def tile(self) -> tuple[int, int]:
        depth, width = (max(_LEAST, power_of_two(size)) for size in self.shape)
        width = min(width, _MOST_WIDTH)
        return min(depth, _MOST_DEPTH, _MOST_VALUES // width), width

    @property
    def padded(self) -> list[int]:
        return [size + -size % tile for size, tile in zip(self.shape, self.tile, strict=True)]

    def view(self, values: Tensor) -> Tensor:
        """(directions, depth, width), from the parameter's tensor."""
        matrix = values.view(-1, *self.weight.shape)
        return matrix.mT if self.transposed else matrix

    def pack(self, values: Tensor, precision: str) -> Tensor:
        (depth, width), (whole_depth, whole_width) = self.shape, self.padded
        matrix = pad(self.view(values), (0, whole_width - width, 0, whole_depth - depth))
        return matrix.to(operand_type(precision)).contiguous()


def operand_type(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def _dot(x: str, matrix: str, total: str, precision: str, interpreted: bool) -> str:
    if precision != "bfloat16":
        return (
            f"tl.dot({x}, {matrix}, {total}, input_precision='{'tf32' if precision == 'tf32' else 'ieee'}')"
        )
    # The interpreter cannot multiply bfloat16. Such products are exact in float32, so widening is the same.
    widen = ".to(tl.float32)" if interpreted else ""
    return f"tl.dot({x}.to(tl.bfloat16, fp_downcast_rounding='rtne'){widen}, {matrix}{widen}, {total})"


def emit_product(source: Source, layout: Layout, product: Call, precision: str, interpreted: bool) -> None:
    x, weight, *addends = product.node.args
    packed = Packed(weight, product.node.product.transposed)
    (depth, width), (deep, wide), (whole_depth, whole_width) = packed.shape, packed.tile, packed.padded
    live = [f"live{_ROWS}"]

    def address(node: Node, index: str) -> str:
        return f"{source.address(layout.locate(node), _ROWS)} + {index}"

    matrix = source.let(f"{source.pointer(packed)} + direction * {whole_depth * whole_width:d}")
    with source.tiles(width, wide, _COLUMNS) as column:
        total, inside = source.zeros(source.rows, wide), within(column, width, wide)
        added = [
            source.let(load(address(node, column), live * (layout.locate(node).slot != Slot.SHARED) + inside))
            for node in addends
        ]
        with source.tiles(depth, deep) as term:
            left = source.let(load(address(x, term + _COLUMNS), live + within(term + _COLUMNS, depth, deep)))
            right = source.let(f"tl.load({matrix} + {term}{_ROWS} * {whole_width:d} + {column})")
            source.line(f"{total} = {_dot(left, right, total, precision, interpreted)}")
        result = " + ".join([total, *added])
        source.line(f"tl.store({address(product.targets[0], column)}, {result}, {' & '.join(live + inside)})")
