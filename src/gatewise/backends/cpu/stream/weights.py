"""A stream's weights as its kernels read them: packed once, and shared by all streams of a model."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gatewise.backends.cpu.codegen.arena import Arena
from gatewise.backends.cpu.matmul.matrices import WEIGHT_LEVELS, Matrix
from gatewise.backends.cpu.runtime.library import routine
from gatewise.backends.cpu.target import KernelConfig, Storage, host
from gatewise.errors import InputError
from gatewise.graph.node import Node, Product, walk
from gatewise.graph.ops import Op
from gatewise.graph.step import Step

# In a longer row, a 32-bit sum would leave the inputs fewer than 11 bits.
_DEEPEST_INT8 = 1 << 14
_LINE_BYTES, _HUGE_PAGE_BYTES = 64, 2 << 20
_Pack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


def uses_of_parameters(roots: Sequence[Node]) -> Iterator[tuple[Node, Product | None]]:
    """Each leaf that is read, with the product that takes it as its matrix, also inside a LOOP."""
    yield from ((root.base, None) for root in roots)
    for node in walk(roots):
        if node.op is Op.LOOP:
            outer = dict(zip(node.body.arguments, node.args, strict=True))
            yield from ((arg.base, None) for arg in node.args[: node.body.sequences + node.body.states])
            yield from (
                (outer[own].base, use) for own, use in uses_of_parameters(node.body.results) if own in outer
            )
        elif node.op is not Op.VIEW:
            for at, arg in enumerate(node.args):
                yield arg.base, node.product if node.op is Op.PRODUCT and at == 1 else None


class WeightLayout:
    """`offsets` has the matrices, and those parameters of a lowered step that are read as they are."""

    def __init__(self, step: Step, config: KernelConfig, storage: Storage) -> None:
        self.step, self.config, self.storage = step, config, storage
        arena = Arena(config)
        self.offsets: dict[Node | Matrix, int] = {}
        for node, product in uses_of_parameters(step.roots):
            key = self.matrix(node, product) if product else node
            if node.op is Op.PARAMETER and key not in self.offsets:
                self.offsets[key] = arena.take(key.size).offset
        self.size = arena.size + config.lanes

    def matrix(self, weight: Node, product: Product) -> Matrix:
        # Rounding the many short rows of a convolution would cost more than its small weights do.
        keeps_floats = self.storage is Storage.INT8 and (
            not product.is_plain or product.depth > _DEEPEST_INT8
        )
        return Matrix.of(weight, product, self.config, Storage.FLOAT if keeps_floats else self.storage)

    def pack(self, values: Mapping[Node, np.ndarray]) -> np.ndarray:
        memory = aligned_zeros(self.size)
        for key, offset in self.offsets.items():
            if isinstance(key, Matrix):
                groups = values[key.weight].reshape(key.product.groups, -1, key.weight.shape[1])
                for own, room in zip(
                    groups, memory[offset : offset + key.size].reshape(len(groups), -1), strict=True
                ):
                    _pack(key, own if key.product.transposed else own.T, room)
            else:
                memory[offset : offset + key.size] = values[key].ravel()
        return memory


def _pack(matrix: Matrix, values: np.ndarray, room: np.ndarray) -> None:
    """One group's (width, depth) values into `room`, which holds zeros."""
    storage, (width, depth) = matrix.config.storage, values.shape
    if not storage.is_scaled:
        _panels(matrix, values, room)
        return
    if not np.isfinite(values).all():
        raise InputError(
            f'precision="{storage}" needs finite weights, and this model has NaN or infinite ones'
        )
    peaks, wide = (
        np.maximum(np.abs(values).max(1), np.finfo(np.float32).tiny),
        np.zeros(matrix.columns * matrix.slots, np.float32),
    )
    narrow = room[matrix.scales_size :].view(np.int16)[: wide.size]
    if storage is Storage.FLOAT16:
        # A power of two, so that weights which had 16 bits keep them all.
        room[:width] = scales = np.exp2(np.maximum(np.ceil(np.log2(peaks)) - 14, -126))
        _panels(matrix, values / scales[:, None], wide)
        narrow[:] = wide.astype(np.float16).view(np.int16)
    else:
        room[:width] = scales = peaks / np.float32(WEIGHT_LEVELS)
        levels = np.zeros((width, 2 * matrix.slots), np.int8)
        levels[:, :depth] = np.rint(values / scales[:, None])
        _panels(matrix, levels.view(np.int16).astype(np.float32), wide)
        narrow[:] = wide


def _panels(matrix: Matrix, values: np.ndarray, room: np.ndarray) -> None:
    """With the layers' own routine, compiled for this machine but with the target's tiles."""
    target, symbol = matrix.config.target, f"pack_transposed.{Storage.FLOAT}"
    config = KernelConfig(replace(host(), vector_bytes=target.vector_bytes, registers=target.registers), 4)
    source, library = np.ascontiguousarray(values, np.float32), routine(config, symbol)
    _Pack(library[symbol])(*source.shape, source.ctypes.data, source.shape[1], room.ctypes.data, matrix.pitch)


def aligned_zeros(size: int) -> np.ndarray:
    """Floats that start on a cache line, or if they are many on a huge page, which fills a cache evenly."""
    boundary = _HUGE_PAGE_BYTES if 4 * size > _HUGE_PAGE_BYTES // 4 else _LINE_BYTES
    # NumPy asks for huge pages from 4 MiB on. The margins are never touched, so they take no memory.
    memory = np.empty(size + boundary // 2, np.float32)
    floats = memory[-memory.ctypes.data % boundary // 4 :][:size]
    floats.fill(0)
    return floats
