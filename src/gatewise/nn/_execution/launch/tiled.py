"""Tensors to and from the tiled kernels. They are read through their strides, so a view is not copied.

A tensor in tiles is (*leading, *counts, size): the batch's shape or its rows, then the splits, of which those
that do not cut it have size 1, and then one piece.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.cpu.target import KernelConfig
from gatewise.backends.cpu.tiled.kernel import Partition, kernel
from gatewise.graph.node import Node
from gatewise.graph.ops import DIFFERENTIABLE_INPUTS, PER_SEQUENCE, Op
from gatewise.graph.passes.tiling import Source, Split, Tiling
from gatewise.nn._execution.launch.autograd import KernelLaunch
from gatewise.nn._execution.launch.cpu import check_readable
from gatewise.nn._execution.launch.job import Job

# The memory that a kernel is given, which has to outlive the call, and its words.
Argument = tuple[Tensor, list[int]]


class _Layout:
    """How the tensors of one of a tile's values are cut."""

    def __init__(self, launch: "TiledLaunch", whole: Node, source: Source, *, per_step: bool) -> None:
        batch = launch.job.batch
        self.splits: Sequence[Split] = launch.tiling.splits
        self.leading, self.size, self.strides = (
            batch.shape if per_step else (batch.rows,),
            whole.size,
            source.strides,
        )
        self.dtype, self.way = launch.dtype, -1 if batch.is_batch_first else 1
        self.counts = [split.pieces for split in self.splits]
        # The splits whose tiles all have the same values.
        self.shared = [at for at, stride in enumerate(self.strides) if not stride and self.counts[at] > 1]
        self.own_counts = [1 if at in self.shared else count for at, count in enumerate(self.counts)]
        # By a tensor's shape and strides, for those that the kernel can take as they are.
        self._known: dict[tuple, list[int]] = {}
        blank = torch.empty(1, self.size, device="cpu")
        self._is_in_order = self._in_tiles(blank, (1,)).data_ptr() == blank.data_ptr()

    def _in_tiles(self, tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
        size = self.size
        for (count, width), stride in zip(self.splits, self.strides, strict=True):
            if stride is None:
                tensor, leading = tensor.reshape(*leading, 1, size), (*leading, 1)
            else:
                tensor = tensor.reshape(*leading, -1, count, width, stride).movedim(-3, -4).mT
                leading, size = (*leading, count), size // count
        tensor = tensor.reshape(*leading, size).resolve_neg()
        if size == 1 or tensor.stride(-1) == 1:
            return tensor
        return tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:-1])].contiguous()

    def _argument(self, tiles: Tensor, copies: int = 1) -> Argument:
        """With `copies`, there are so many such tensors one after another."""
        steps = [
            step if size > 1 else 0 for size, step in zip(tiles.shape[:-1], tiles.stride(), strict=False)
        ]
        # A packed batch has one axis for both. A kernel ignores the time stride of what has only rows.
        time, row = steps[:1] * 2 if len(self.leading) == 1 else steps[:2][:: self.way]
        return tiles, [tiles.data_ptr(), copies, tiles.numel(), time, row, *steps[len(self.leading) :]]

    def given(self, tensor: Tensor | None, absent: float = 0.0) -> Argument:
        if tensor is None:
            tensor = torch.full((), absent, dtype=self.dtype, device="cpu").expand(*self.leading, self.size)
        check_readable(tensor, prod(self.leading) * self.size, self.dtype)
        key = tensor.shape, tensor.stride(), tensor.is_neg()
        if known := self._known.get(key):
            return tensor, [tensor.data_ptr(), *known]
        tiles, words = self._argument(self._in_tiles(tensor, self.leading))
        if words[0] == tensor.data_ptr():
            self._known[key] = words[1:]
        return tiles, words

    def gradient(self, tensor: Tensor | None) -> Argument:
        """Of the tiles that give one result, only the first takes its gradient."""
        if tensor is None or not self.shared:
            return self.given(tensor)
        tiles = self._in_tiles(
            check_readable(tensor, prod(self.leading) * self.size, self.dtype), self.leading
        )
        spread = tiles.new_zeros(*self.leading, *self.counts, tiles.shape[-1])
        spread[tuple(map(slice, (*self.leading, *self.own_counts)))] = tiles
        return self._argument(spread)

    def _new(self, *shape: int, zeros: bool) -> Tensor:
        return (torch.zeros if zeros else torch.empty)(shape, dtype=self.dtype, device="cpu")

    def room(self, shape: Sequence[int], *, zeros: bool = False) -> Argument:
        """For a result that will have `shape`. Each tile writes a piece of its own."""
        if self._is_in_order and not self.shared:
            room = self._new(*shape, zeros=zeros)
            return room, self.given(room)[1]
        return self._argument(
            self._new(*self.leading, *self.counts, self.size // prod(self.own_counts), zeros=zeros)
        )

    def room_for_sums(self, copies: int) -> tuple[Tensor, list[int]]:
        """The tiles that share a value add to one piece, in one of several `copies`."""
        room = self._new(
            copies, *self.leading, *self.own_counts, self.size // prod(self.own_counts), zeros=True
        )
        return room, self._argument(room[0], copies)[1]

    def result(self, room: Tensor, shape: Sequence[int], *, adding: bool = False) -> Tensor:
        """Of the copies that tiles have of a value, it takes the first, or their sum."""
        if self._is_in_order and not self.shared:
            return room
        for (_, width), stride in zip(self.splits[::-1], self.strides[::-1], strict=True):
            if stride is None:
                room = room.sum(-2) if adding and room.shape[-2] > 1 else room[..., 0, :]
            else:
                room = room.unflatten(-1, (-1, stride, width)).mT.movedim(-4, -3).flatten(-4)
        # Autograd would refuse a change in place to a result that it knows as a view.
        return room.reshape(shape).contiguous().detach()


class TiledLaunch(KernelLaunch):
    """One direction of the core of some `Parts`."""

    def __init__(self, job: Job, tiling: Tiling, config: KernelConfig, threads: int) -> None:
        self.job, self.tiling, self.config, step = job, tiling, config, job.step
        self.dtype = torch.float32 if config.itemsize == 4 else torch.float64
        floats, counts = (
            sum(state.size for state in tiling.step.states),
            [own.pieces for own in tiling.splits],
        )
        self.partition = Partition(job.batch, counts, floats, threads, job.reverse)
        self.states = [
            _Layout(self, *pair, per_step=False) for pair in zip(step.states, tiling.states, strict=True)
        ]
        self.outputs = [
            _Layout(self, *pair, per_step=True) for pair in zip(step.outputs, tiling.outputs, strict=True)
        ]
        # Each with the position of its tensor.
        self.inputs = {
            node: (
                len(step.states) + source.position,
                _Layout(self, step.inputs[source.position], source, per_step=node.op not in PER_SEQUENCE),
            )
            for node, source in zip(tiling.step.inputs, tiling.inputs, strict=True)
        }
        self.shapes = [*((*job.batch.shape, node.size) for node in step.outputs), *job.state_shapes]

    def _run(
        self, tensors: Sequence[Any], others: Sequence[Argument], wanted: tuple[Node, ...] | None
    ) -> None:
        arguments = [layout.given(tensors[at]) for at, layout in self.inputs.values()]
        arguments += [*map(_Layout.given, self.states, tensors, self.job.step.initial), *others]
        added = tuple(node for node in wanted or () if self.inputs[node][1].shared)
        run = kernel(self.tiling.step, self.config, len(self.tiling.splits), wanted, added)
        run(self.partition, [word for _, words in arguments for word in words])

    def forward(
        self, tensors: Sequence[Any], saving: bool, checked: bool = False
    ) -> tuple[list[Tensor], Any]:
        layouts, zeros = self.outputs + self.states, self.job.batch.has_padding
        rooms = [layout.room(shape, zeros=zeros) for layout, shape in zip(layouts, self.shapes, strict=True)]
        self._run(tensors, rooms, None)
        return list(map(_Layout.result, layouts, (room for room, _ in rooms), self.shapes)), None

    def backward(
        self, tensors: Sequence[Any], saved: Any, gradients: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        wanted = tuple(
            n for n, (at, _) in self.inputs.items() if needed[at] and n.op in DIFFERENTIABLE_INPUTS
        )
        rooms = list(map(_Layout.room, self.states, self.job.state_shapes))
        for node in wanted:
            at, layout = self.inputs[node]
            if layout.shared:
                rooms.append(layout.room_for_sums(self.partition.copies(layout.shared[0])))
            else:
                rooms.append(
                    layout.room(tensors[at].shape, zeros=node.op is Op.STATIC or self.job.batch.has_padding)
                )
        self._run(tensors, [*map(_Layout.gradient, self.outputs + self.states, gradients), *rooms], wanted)

        found: list[Any] = [None] * len(tensors)
        for (at, layout), (room, _) in zip(
            [*enumerate(self.states), *map(self.inputs.__getitem__, wanted)], rooms, strict=True
        ):
            if needed[at]:
                if layout.shared and at >= len(self.states):
                    room = room.sum(0) if len(room) > 1 else room[0]
                share = layout.result(room, tensors[at].shape, adding=True).view(tensors[at].shape)
                found[at] = share if found[at] is None else found[at] + share
        return found
