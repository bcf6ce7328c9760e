"""The one route of a call: every layer and one-step cell runs as a `PreparedCall`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.batch import Batch
from gatewise.graph.step import Step
from gatewise.nn._execution.dispatch import cpu_launch, launch_for
from gatewise.nn._execution.job import Job, Launch
from gatewise.nn._torch.operators import OperatorLaunch

# (a layer, a direction's index among all layers', that layer's input) -> its step's inputs and parameters
Arguments = Callable[[int, int, Tensor], Sequence[Tensor]]


class PreparedCall:
    """All that a call needs besides its tensors and their batch. `steps` has a step for each layer.

    With `state_axes` of 1, states are (rows, ...); with 2, (layers * directions, rows, ...).
    """

    def __init__(
        self,
        steps: Sequence[Step],
        state_shapes: Sequence[tuple[int, ...]],
        directions: int,
        state_axes: int = 2,
        backend: str | None = None,
        bfloat16: bool = False,
    ) -> None:
        self.steps, self.state_shapes, self.directions = steps, state_shapes, directions
        self.state_axes, self.backend, self.bfloat16 = state_axes, backend, bfloat16
        self._latest: tuple[tuple, list[Launch]] = ((), [])

    def _job(self, step: Step, batch: Any) -> Job:
        leading = (self.directions, batch.rows)[-self.state_axes :]
        shapes = [(*leading, *shape) for shape in self.state_shapes]
        return Job(step, batch, self.directions, shapes, self.bfloat16)

    def _launch(self, layer: int, batch: Any, tensors: Sequence[Any]) -> Launch:
        job = self._job(self.steps[layer], batch)
        return launch_for(job, tensors, self.backend) if isinstance(batch, Batch) else OperatorLaunch(job)

    def _cpu_launches(self, batch: Batch, dtype: torch.dtype) -> list[Launch]:
        threads, latest = torch.get_num_threads(), self._latest
        if latest[0] != (batch, dtype, threads):
            launches: list[Launch] = [
                cpu_launch(self._job(step, batch), dtype, threads) for step in self.steps
            ]
            latest = self._latest = ((batch, dtype, threads), launches)
        return latest[1]

    def run(
        self,
        batch: Any,
        x: Tensor,
        initial: Sequence[Any],
        arguments: Arguments,
        *,
        checked: bool = False,
        on_outputs: Callable[[Sequence[Tensor]], None] | None = None,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The last layer's output and the final states. `on_outputs` sees all outputs of each layer.

        `checked` vouches that tensors like these have run on the CPU kernels before.
        """
        directions, count, layers = self.directions, len(initial), len(self.steps)
        launches, finals = self._cpu_launches(batch, x.dtype) if checked else None, []
        for layer in range(layers):
            first = layer * directions
            tensors = [s if s is None or layers == 1 else s.narrow(0, first, directions) for s in initial]
            for index in range(first, first + directions):
                tensors += arguments(layer, index, x)
            results = (launches[layer] if launches else self._launch(layer, batch, tensors))(tensors, checked)
            if on_outputs:
                on_outputs(results[:-count])
            x = results[0]
            finals.append(results[-count:])
        return x, finals[0] if layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
