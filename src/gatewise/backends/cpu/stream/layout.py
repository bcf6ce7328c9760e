"""Where a stream's kernel keeps things. Sizes and offsets count floats.

| Memory | Holds | Shared |
|---|---|---|
| weights | vectors, packed matrices and the embedding table; only read | by all streams of a model |
| state | (rows, `state_size`), each row its states side by side; then `format.lanes` spare floats | no |
| scratch | inputs, states and stored nodes for a block of tokens; means nothing between calls | no |

Products read their addend and write their result in whole vectors, so every region ends on one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np

from gatewise.backends.cpu.sequence.memory import round_up
from gatewise.backends.cpu.target import KernelConfig
from gatewise.errors import InputError
from gatewise.graph.node import Node, viewed, walk
from gatewise.graph.plan import plan_forward
from gatewise.graph.schedule import Schedule
from gatewise.graph.step import Step

# Independent sums that it takes to keep a core's multipliers busy.
CHAINS = 8
WEIGHT_LEVELS = 127
# In a longer row, a 32-bit sum would leave the inputs fewer than 11 bits.
_DEEPEST_INT8 = 1 << 14
_LINE_BYTES, _HUGE_PAGE_BYTES = 64, 2 << 20

Matrix = tuple[Node, bool]


def matrix_of(product: Node) -> Matrix:
    return product.args[1], product.attr


def uncopied(node: Node) -> Node:
    """What a plan's copy of a value was made from; any other node itself."""
    return node.args[0] if node.op == "broadcast" and node.args[0].shape == node.shape else node


def _offsets(sizes: dict, format: KernelConfig) -> tuple[dict, int]:
    *starts, end = accumulate((round_up(size, 2 * format.lanes) for size in sizes.values()), initial=0)
    return dict(zip(sizes, starts, strict=True)), end + format.lanes


@dataclass(frozen=True)
class Layout:
    """`step` is folded and has one output. Its first input is the frame: floats, or a row of the table.

    `defaults` stand in for the other inputs when the caller gives none.
    """

    step: Step = field(compare=False)
    format: KernelConfig
    table_rows: int
    defaults: tuple[float, ...]
    int8: bool
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        # Equal layouts share their code.
        object.__setattr__(self, "digest", self.step.digest)

    @property
    def key(self) -> str:
        return repr((self.digest, self.table_rows, self.defaults, self.int8))

    @cached_property
    def schedule(self) -> Schedule:
        return plan_forward(self.step).schedule

    @cached_property
    def _nodes(self) -> list[Node]:
        return walk(self.step.roots)

    @cached_property
    def state_offsets(self) -> list[int]:
        """Where each state starts in a row, and then the size of a row."""
        return list(accumulate((state.size for state in self.step.states), initial=0))

    @property
    def state_size(self) -> int:
        return self.state_offsets[-1]

    def is_quantised(self, depth: int) -> bool:
        return self.int8 and depth <= _DEEPEST_INT8

    @cached_property
    def weights(self) -> tuple[dict[Node | Matrix, int], int]:
        """The offsets of parameters, of matrices and, under the frame's node, of the table; and their end."""
        sizes: dict[Node | Matrix, int] = {}
        read = list(self.step.roots)
        for node in self._nodes:
            if node.op == "product":
                read += node.args[::2]
                sizes[matrix_of(node)] = self._packed_size(node.width, node.args[0].width)
            else:
                read += node.args
        sizes |= {node: node.size for node in read if node.op == "parameter"}
        sizes[self.step.inputs[0]] = self.table_rows * self.step.inputs[0].size
        return _offsets(sizes, self.format)

    def _packed_size(self, width: int, depth: int) -> int:
        if self.is_quantised(depth):
            columns = round_up(width, self.format.lanes)
            return columns + -(-columns * round_up(depth, 2) // 4)
        return round_up(width, self.format.panel) * depth

    @cached_property
    def opening_products(self) -> list[Node]:
        """The products that wait for nothing in a step, if the matrices do not stay in the L2 cache."""
        products = self.schedule.products
        floats = sum(self._packed_size(node.width, node.args[0].width) for node in products)
        if 4 * floats <= self.format.target.l2_bytes * 3 // 4:
            return []
        operands = {node: (uncopied(node.args[0]), *node.args[2:]) for node in products}
        return [node for node in products if not any(viewed(arg).args for arg in operands[node])]

    def stride(self, node: Node) -> int:
        """The distance between the tokens of a node in scratch."""
        return round_up(node.size, self.format.lanes)

    def scratch(self, block: int) -> tuple[dict[Node | str, int], int]:
        """The offsets for blocks of up to `block` tokens, and their end."""
        sizes: dict[Node | str, int] = {
            node: block * self.stride(node) for node in (*self.step.inputs, *self.schedule.buffers)
        }
        # A block keeps each token's state and the last step's results; one token reads its state in place.
        sizes |= {node: (2 * block if block > 1 else 1) * self.stride(node) for node in self.step.states}
        depths = [node.args[0].width for node in self._nodes if node.op == "product"]
        sizes["quantised"] = max((depth // 2 + 1 for depth in depths if self.is_quantised(depth)), default=0)
        sizes["turn"] = 1
        return _offsets(sizes, self.format)

    def pack(self, parameters: Sequence[np.ndarray], table: np.ndarray | None) -> np.ndarray:
        offsets, size = self.weights
        memory = aligned_zeros(size)
        values = dict(zip(self.step.parameters, parameters, strict=True))
        if table is not None:
            values[self.step.inputs[0]] = table
        for key, offset in offsets.items():
            if isinstance(key, tuple):
                weight, transposed = key
                matrix = values[weight] if transposed else values[weight].T
                pack = _quantised if self.is_quantised(matrix.shape[1]) else _panels
                floats = pack(matrix, self.format)
            elif key in values:
                floats = values[key].ravel()
            else:
                continue
            memory[offset : offset + floats.size] = floats
        return memory


def aligned_zeros(size: int) -> np.ndarray:
    """Floats that start on a cache line, or if they are many on a huge page, which fills a cache evenly."""
    boundary = _HUGE_PAGE_BYTES if 4 * size > _HUGE_PAGE_BYTES // 4 else _LINE_BYTES
    # NumPy asks for huge pages from 4 MiB on. The margins are never touched, so they take no memory.
    memory = np.empty(size + boundary // 2, np.float32)
    floats = memory[-memory.ctypes.data % boundary // 4 :][:size]
    floats.fill(0)
    return floats


def _grown(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    grown = np.zeros((round_up(len(matrix), rows), round_up(matrix.shape[1], columns)), matrix.dtype)
    grown[: len(matrix), : matrix.shape[1]] = matrix
    return grown


def _panels(matrix: np.ndarray, format: KernelConfig) -> np.ndarray:
    """(width, depth) as (panels, depth, `format.panel`)."""
    return _grown(matrix, format.panel, 1).reshape(-1, format.panel, matrix.shape[1]).mT.ravel()


def _quantised(matrix: np.ndarray, format: KernelConfig) -> np.ndarray:
    """Each result's scale; then for each `CHAINS` vectors of results, bytes as (depth / 2, results, 2)."""
    if not np.isfinite(matrix).all():
        raise InputError('precision="int8" needs finite weights, and this model has NaN or infinite ones')
    matrix = _grown(matrix, format.lanes, 2)
    scales = np.abs(matrix).max(1) / np.float32(WEIGHT_LEVELS)
    levels = np.rint(matrix / np.maximum(scales, np.finfo(np.float32).tiny)[:, None]).astype(np.int8)
    group = CHAINS * format.lanes
    groups = (levels[top : top + group].view(np.int16).T.tobytes() for top in range(0, len(levels), group))
    packed = scales.tobytes() + b"".join(groups)
    return np.frombuffer(packed.ljust(round_up(len(packed), 4), b"\0"), np.float32)
