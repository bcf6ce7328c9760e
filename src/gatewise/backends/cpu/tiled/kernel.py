"""Tiled kernels as Python calls them. Callers pass addresses, and answer for what lies there."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.runtime import library, pool, threads
from gatewise.backends.cpu.target import KernelConfig
from gatewise.backends.cpu.tiled.memory import TiledMemory
from gatewise.graph.node import Node
from gatewise.graph.planning.plan import plan_backward, plan_forward
from gatewise.graph.step import Step

if TYPE_CHECKING:
    from llvmlite import ir

# Updates of a state's element that repay waking one more thread.
_WORK_PER_THREAD = 100_000
# Threads share a finer split only if a coarser one would leave them so much more work.
_IMBALANCE = 1.1


class Partition:
    """Each member's range of work items. Those are the rows, each cut by the `counts` of the splits."""

    def __init__(
        self, batch: Batch, counts: Sequence[int], tile_floats: int, most_threads: int, reverse: bool
    ) -> None:
        self.counts, self.steps, self.reverse, tiles = counts, batch.steps, reverse, prod(counts)
        work = batch.row_steps * tiles
        self.members = (
            min(
                threads.most_members(most_threads), work * tile_floats // _WORK_PER_THREAD, batch.rows * tiles
            )
            or 1
        )
        for level in range(len(counts) + 1):
            unit = prod(counts[level:])
            before = np.concatenate([[0], np.repeat(batch.lengths, tiles // unit).cumsum()]) * unit
            inner = np.searchsorted(
                (before[1:] + before[:-1]) / 2, np.arange(1, self.members) * work / self.members
            )
            bounds = np.array([0, *inner, len(before) - 1], np.int64)
            if np.diff(before[bounds]).max() <= _IMBALANCE * work / self.members:
                break
        self.bounds = bounds * unit
        is_packed = len(batch.shape) == 1
        self.times = batch.starts if is_packed else np.arange(batch.steps, dtype=np.int64)
        self.rows = np.stack(
            [batch.order, np.arange(batch.rows) if is_packed else batch.order, batch.lengths], 1
        )

    def copies(self, level: int) -> int:
        """How many members can meet in a value that the tiles share from split number `level` on."""
        shared = prod(self.counts[level:])
        return 1 + int(np.bincount(self.bounds[self.bounds % shared > 0] // shared, minlength=1).max())


class Kernel:
    """With `wanted` inputs, the backward one. Gradients of the `added` ones add to what is there."""

    def __init__(
        self,
        step: Step,
        config: KernelConfig,
        splits: int,
        wanted: tuple[Node, ...] | None,
        added: tuple[Node, ...],
    ) -> None:
        backward = None if wanted is None else plan_backward(step, (), wanted, added)
        forward = plan_forward(replace(step, outputs=()) if backward else step)
        self._memory, self._itemsize = TiledMemory(forward, backward, config), config.itemsize

        def generate(module: "ir.Module") -> None:
            from gatewise.backends.cpu.tiled.entry import emit_kernel

            emit_kernel(module, config, forward, backward, self._memory, splits)

        self._library = library.load(config, repr(("tiled", step.digest, splits, wanted, added)), generate)
        self._run = threads.Kernel(self._library["run"])

    def __call__(self, partition: Partition, tensors: Sequence[int]) -> None:
        """`tensors` are the words of each, as `memory` lists them."""
        memory = self._memory
        floats = memory.size + -(-partition.steps // memory.block) * memory.checkpoint_size
        address, _ = scratch = pool.scratch(partition.members * floats * self._itemsize)
        tables = (table.ctypes.data for table in (partition.bounds, partition.times, partition.rows))
        arguments = array("q", [*tables, partition.reverse, address, floats, *partition.counts, *tensors])
        threads.run_on(partition.members, self._run, arguments.buffer_info()[0])
        del scratch


kernel = lru_cache(maxsize=512)(Kernel)
