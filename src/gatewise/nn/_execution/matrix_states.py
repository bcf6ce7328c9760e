"""A step with a large matrix state: tiled kernels run its core, and torch what comes before and after."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.target import KernelConfig, default_target
from gatewise.backends.reference import evaluate
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import PER_SEQUENCE
from gatewise.graph.passes.matrix_states import Core, matrix_core
from gatewise.graph.passes.tiling import Tiling, tile
from gatewise.nn._execution.job import Job, Launch
from gatewise.nn._execution.tiled import TiledLaunch


class _MatrixLaunch:
    def __init__(self, job: Job, core: Core, tiling: Tiling, config: KernelConfig, threads: int) -> None:
        self.job, self.core, batch = job, core, job.batch
        self.before = walk(node for node in core.inputs if node.args or not node.batched)
        self.after = walk(job.step.outputs, core.outputs.__contains__)
        read = [node for node in self.before + self.after if node not in core.outputs]
        self.read = [node for node in job.step.inputs if node in read]
        # Whatever lies in the padding must not reach a gradient, so torch gets the real steps alone.
        self.positions = None
        if batch.has_padding and (self.read or job.step.outputs != core.outputs):
            self.positions = torch.from_numpy(batch.positions())
            batch = Batch((len(self.positions),), (0, 0), batch.ranked_rows, batch.ranked_lengths)
        self.batch, shapes = batch, [(batch.rows, node.size) for node in job.step.states]
        self.launches = [
            TiledLaunch(Job(core.step, batch, 1, shapes, reverse=reverse), tiling, config, threads)
            for reverse in (job.reverse, True)[: job.directions]
        ]

    def _row_steps(self, node: Node, tensor: Tensor) -> Tensor:
        """An input with one leading axis for all row-steps."""
        flat, batch = tensor.reshape(-1, *node.shape), self.batch
        if node.op not in PER_SEQUENCE:
            return flat if self.positions is None else flat.index_select(0, self.positions)
        if len(batch.shape) == 1:
            return flat.index_select(0, torch.from_numpy(batch.order[batch.grid[1]]))
        return flat.unsqueeze(int(batch.is_batch_first)).expand(*batch.shape, *node.shape).flatten(0, 1)

    def _direction(self, launch: Launch, states: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        step, core, batch, like = self.job.step, self.core, self.batch, tensors[0]
        given = dict(zip(step.inputs + step.parameters, tensors, strict=True))
        values = {node: given[node].reshape(node.shape) for node in step.parameters}
        values |= {node: self._row_steps(node, given[node]) for node in self.read}
        evaluate(self.before, values, like)

        def argument(node: Node) -> Tensor:
            if not node.batched:
                return values[node].expand(batch.rows, *node.shape)
            if node.args:
                return values[node]
            is_ready = self.positions is None or node.op in PER_SEQUENCE
            return given[node] if is_ready else self._row_steps(node, given[node])

        results = launch([*states, *map(argument, core.inputs)])
        if step.outputs == core.outputs and self.positions is None:
            return list(results)
        values |= {
            n: own.reshape(batch.slots, *n.shape) for n, own in zip(core.outputs, results, strict=False)
        }
        evaluate(self.after, values, like)
        outputs = [values[n].expand(batch.slots, *n.shape).reshape(batch.slots, n.size) for n in step.outputs]
        if self.positions is not None:
            slots = self.job.batch.slots
            outputs = [
                own.new_zeros(slots, own.shape[1]).index_copy_(0, self.positions, own) for own in outputs
            ]
        shaped = [own.reshape(*self.job.batch.shape, -1).contiguous() for own in outputs]
        return [*shaped, *results[len(core.outputs) :]]

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        step, directions = self.job.step, self.job.directions
        count, leaves, sides = len(step.states), len(step.inputs) + len(step.parameters), []
        for side, launch in enumerate(self.launches):
            states = [s if s is None or directions == 1 else s[side] for s in tensors[:count]]
            sides.append(self._direction(launch, states, tensors[count + side * leaves :][:leaves]))
        results = sides[0]
        if directions > 1:
            pairs = list(zip(*sides, strict=True))
            results = [*(torch.cat(pair, -1) for pair in pairs[:-count]), *map(torch.stack, pairs[-count:])]
        return [*results[:-count], *map(Tensor.view, results[-count:], self.job.state_shapes)]


def matrix_launch(job: Job, dtype: torch.dtype, threads: int) -> Launch | None:
    """None for a step that has no such core."""
    if job.length or matrix_core(job.step) is None:
        return None
    config = KernelConfig(default_target(), dtype.itemsize)
    return _prepared(job._replace(state_shapes=tuple(job.state_shapes)), config, threads)


@lru_cache(maxsize=16)
def _prepared(job: Job, config: KernelConfig, threads: int) -> Launch | None:
    core = matrix_core(job.step)
    assert core is not None
    tiling = tile(core.step, core.axes, config.lanes, config.target.l1_bytes * 2 // 3 // config.itemsize)
    return tiling and _MatrixLaunch(job, core, tiling, config, threads)
