"""What the networks with an output at each step share. Axes: T steps, B series, C channels, K outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from gatewise.capture.torch.chains import to_model
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.tasks.layers import as_hx, as_states, within
from gatewise.tasks.signal.features import SignalBatch
from gatewise.training.objective import Network

# In deviations. Beyond it, float32 has fewer than ten values to a deviation.
_MOST_STREAMED_OFFSET = 2**20


class StepNetwork(Network):
    """`steps` has a `scaling` and a `recurrent` layer. Its `read` gives outputs (T, B, K) and the state."""

    steps: Any

    def forward(self, batch: SignalBatch) -> Tensor:
        return self.steps.read(self.filled(batch.frames, batch.lengths), batch.lengths)[0]

    def filled(self, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With the mean in place of missing values and of padding."""
        is_known = ~frames.isnan()
        if lengths is not None:
            is_known = is_known & within(lengths, frames.shape[0])[..., None]
        return frames.where(is_known, self.steps.scaling.mean)

    def begin(self, frames: Tensor) -> tuple[Tensor, ...]:
        """The outputs for the first block of a long series, and then the states."""
        return self.advance(frames, [])

    def advance(self, frames: Tensor, states: list[Tensor]) -> tuple[Tensor, ...]:
        outputs, state = self.steps.read(self.filled(frames), None, as_hx(states))
        return outputs, *as_states(state)

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        batch, layer = SignalBatch.example(steps, rows, len(self.steps.scaling.mean)), self.steps.recurrent
        if layer.bidirectional:
            return {"forward": (batch,)}
        shapes = layer.traced_layers()[0].state_shapes
        states = [np.ones((layer.num_layers, rows, *shape), np.float32) for shape in shapes]
        return {"forward": (batch,), "begin": (batch.frames,), "advance": (batch.frames, states)}


class _Streamed(nn.Module):
    def __init__(self, steps: Any, offsets: Tensor, finish: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.steps, self.offsets, self._finish = steps, nn.Buffer(offsets), finish

    def forward(self, frames: Tensor) -> Tensor:
        return self._finish(self.steps.read(frames - self.offsets)[0])


def streamed(steps: Any, offsets: Sequence[float] | None, finish: Callable[[Tensor], Tensor]) -> Model:
    """One step, from raw readings to what `finish` makes of the outputs. `offsets` are the layout's."""
    mean, offsets = steps.scaling.mean, offsets or [0.0] * len(steps.scaling.mean)
    check_streamed_offsets(offsets, steps.scaling.deviation)
    return to_model(_Streamed(steps, mean.new_tensor(offsets), finish), len(mean))


def check_streamed_offsets(offsets: Sequence[float], deviations: Tensor) -> None:
    if (np.abs(offsets) > _MOST_STREAMED_OFFSET * deviations.numpy(force=True)).any():
        raise UnsupportedError(
            "a stream's float32 cannot hold this model's inputs or answers, which vary little around "
            "a large number; subtract that number before training"
        )
