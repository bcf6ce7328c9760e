"""A step with a large matrix state: tiled kernels run its core, and the others what comes before and
after."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.cpu.target import KernelConfig, default_target
from gatewise.backends.reference import evaluate
from gatewise.graph.node import Node, walk
from gatewise.graph.passes.matrix_states import Part, Parts, find_parts
from gatewise.graph.passes.tiling import tile
from gatewise.nn._execution.launch.job import Job, Launch
from gatewise.nn._execution.launch.tiled import TiledLaunch

# Over fewer steps, a tile does not repay being copied in and out.
_FEWEST_STEPS = 8
# With fewer elements in a column, keeping the state in the cache gains less than fusing the other work does.
_LEAST_HEIGHT = 48
# Prepares a job for the kernels that take any step.
Prepare = Callable[[Job, torch.dtype, int], Launch]


class _MatrixLaunch:
    def __init__(self, job: Job, parts: Parts, cores: Sequence[Launch], others: dict[Part, Launch]) -> None:
        self.job, self.parts, self.cores, self.others = job, parts, cores, others
        self.fixed = [node for node in parts.core.inputs if not node.batched]
        self.folded = walk(self.fixed)

    def _direction(self, core: Launch, states: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        step, parameters = self.job.step, tensors[len(self.job.step.inputs) :]
        values: dict[Node, Tensor] = dict(zip(step.inputs, tensors, strict=False))
        if self.fixed:
            known = {
                node: own.reshape(node.shape) for node, own in zip(step.parameters, parameters, strict=True)
            }
            evaluate(self.folded, known, tensors[0])
            values |= {node: known[node].expand(self.job.batch.rows, *node.shape) for node in self.fixed}

        def run(part: Part | None) -> None:
            if part:
                results = self.others[part]([*map(values.__getitem__, part.inputs), *parameters])
                values.update(zip(part.outputs, results, strict=True))

        run(self.parts.before)
        results = core([*states, *map(values.__getitem__, self.parts.core.inputs)])
        values.update(zip(self.parts.core.outputs, results, strict=False))
        run(self.parts.after)
        return [*map(values.__getitem__, step.outputs), *results[-len(states) :]]

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        step = self.job.step
        count, leaves = len(step.states), len(step.inputs) + len(step.parameters)
        if self.job.directions == 1:
            return self._direction(self.cores[0], tensors[:count], tensors[count:])
        sides = [
            self._direction(
                core,
                [s if s is None else s[side] for s in tensors[:count]],
                tensors[count + side * leaves :][:leaves],
            )
            for side, core in enumerate(self.cores)
        ]
        pairs = list(zip(*sides, strict=True))
        return [*(torch.cat(pair, -1) for pair in pairs[:-count]), *map(torch.stack, pairs[-count:])]


def matrix_launch(job: Job, dtype: torch.dtype, threads: int, prepare: Prepare) -> Launch | None:
    """None for a job that is better off without tiles."""
    if job.length or job.batch.steps < _FEWEST_STEPS or (parts := find_parts(job.step)) is None:
        return None
    if (parts.before or parts.after) and parts.height < _LEAST_HEIGHT:
        return None
    return _prepared(job._replace(state_shapes=tuple(job.state_shapes)), parts, dtype, threads, prepare)


@lru_cache(maxsize=16)
def _prepared(job: Job, parts: Parts, dtype: torch.dtype, threads: int, prepare: Prepare) -> Launch | None:
    config, core = KernelConfig(default_target(), dtype.itemsize), parts.core.step
    tiling = tile(core, parts.axes, config.lanes, config.target.l1_bytes * 2 // 3 // config.itemsize)
    if tiling is None:
        return None
    shapes = [shape[job.directions > 1 :] for shape in job.state_shapes]
    cores = [
        TiledLaunch(Job(core, job.batch, 1, shapes, reverse=reverse), tiling, config, threads)
        for reverse in (job.reverse, True)[: job.directions]
    ]
    others = {
        part: prepare(Job(part.step, job.batch, 1, (), job.bfloat16), dtype, threads)
        for part in (parts.before, parts.after)
        if part
    }
    return _MatrixLaunch(job, parts, cores, others)
