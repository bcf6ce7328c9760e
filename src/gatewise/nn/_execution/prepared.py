"""The one route of a call: every layer and one-step cell runs as a `PreparedCall`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.batch import Batch
from gatewise.graph.step import Step
from gatewise.nn._execution.launch.dispatch import cpu_launch, launch_for
from gatewise.nn._execution.launch.job import Job, Launch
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
        self._absent: Sequence[Any] = [None] * len(state_shapes)

    def _job(self, step: Step, batch: Any) -> Job:
        leading = (self.directions, batch.rows)[-self.state_axes :]
        shapes = [(*leading, *shape) for shape in self.state_shapes]
        return Job(step, batch, self.directions, shapes, self.bfloat16)

    def _launch(self, layer: int, batch: Any, tensors: Sequence[Any]) -> Launch:
        job = self._job(self.steps[layer], batch)
        return launch_for(job, tensors, self.backend) if isinstance(batch, Batch) else OperatorLaunch(job)

    def repeat(
        self, batch: Batch, x: Tensor, initial: Sequence[Tensor], weights: Sequence[Sequence[Tensor]]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """`run` for steps whose only input is `x`, on tensors like some that the CPU kernels have taken.

        `initial` may be empty. `weights` are those of each layer and direction.
        """
        setting, latest = (batch, x.dtype, torch.get_num_threads()), self._latest
        if latest[0] != setting:
            launches = [cpu_launch(self._job(step, batch), *setting[1:]) for step in self.steps]
            latest = self._latest = (setting, launches)
        states = initial or self._absent
        if len(weights) > 1:
            return self.run(batch, x, states, lambda _, at, x: (x, *weights[at]), launches=latest[1])
        results = latest[1][0]((*states, x, *weights[0]), True)
        return results[0], results[-len(states) :]

    def run(
        self,
        batch: Any,
        x: Tensor,
        initial: Sequence[Any],
        arguments: Arguments,
        *,
        launches: Sequence[Launch] = (),
        on_outputs: Callable[[Sequence[Tensor]], None] | None = None,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The last layer's output and the final states. `on_outputs` sees all outputs of each layer."""
        directions, count, layers = self.directions, len(initial), len(self.steps)
        finals = []
        for layer in range(layers):
            first = layer * directions
            tensors = [s if s is None or layers == 1 else s.narrow(0, first, directions) for s in initial]
            for index in range(first, first + directions):
                tensors += arguments(layer, index, x)
            results = (
                launches[layer](tensors, True) if launches else self._launch(layer, batch, tensors)(tensors)
            )
            if on_outputs:
                on_outputs(results[:-count])
            x = results[0]
            finals.append(results[-count:])
        return x, finals[0] if layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
