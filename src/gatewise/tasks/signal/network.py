"""The networks for sensors and sound. Axes: T steps, B sequences, C channels, H hidden, K outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.signal.audio import check_model_rate
from gatewise.tasks.layers import dropout, locked_dropout, maximum_over_time, recurrent, within
from gatewise.tasks.settings import Settings
from gatewise.tasks.signal.features import FEWEST_HELD_OUT as FEWEST_HELD_OUT
from gatewise.tasks.signal.features import MAX_SCALED, SignalBatch, mean_and_deviation
from gatewise.tasks.signal.features import SOUND_STRIDE as SOUND_STRIDE
from gatewise.tasks.supervised.heads import Head
from gatewise.training.objective import Loss, Network


class Scaling(nn.Module):
    """Brings each channel to the training data's mean 0 and deviation 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))

    def measure(self, values: np.ndarray) -> None:
        mean, deviation = mean_and_deviation(values)
        self.mean.copy_(torch.as_tensor(mean))
        self.deviation.copy_(torch.as_tensor(deviation))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation

    def bounded(self, x: Tensor) -> Tensor:
        """Scaled, with the mean for a missing value and a limit on a wild one."""
        return self(x).nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)


class SignalEncoder(nn.Module):
    """Scales the frames, stacks `stride` of them into a step, and reads the steps with recurrent layers."""

    def __init__(
        self, layout: Mapping[str, Any], stride: int, settings: Any, bidirectional: bool = True
    ) -> None:
        super().__init__()
        if layout.get("rate"):
            check_model_rate(layout["rate"])
        self.stride, self.noise, self.is_sound = stride, settings.dropout, bool(layout.get("rate"))
        self.scaling = Scaling(layout["channels"])
        self.entry = nn.Linear(stride * layout["channels"], settings.hidden_size)
        self.recurrent = recurrent(settings, settings.hidden_size, bidirectional=bidirectional)

    def forward(self, frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """States (T, B, H), and how many steps each sequence has now."""
        is_noisy = self.training and self.noise > 0
        if is_noisy and self.is_sound:
            frames, lengths = varied_sound(frames, lengths, self.noise)
        x = self.scaling.bounded(frames)
        if is_noisy and self.is_sound:
            x = x * _kept_bands(x.shape[1], x.shape[2], self.noise)
        size = x.shape[0]
        x = functional.pad(x * within(lengths, size)[..., None], (0, 0, 0, 0, 0, -size % self.stride))
        x = x.unflatten(0, (-1, self.stride)).transpose(1, 2).flatten(2)
        x = dropout(functional.gelu(self.entry(x)), self.noise / 2, self.training)
        steps = (lengths + self.stride - 1) // self.stride
        return self.recurrent(x, lengths=steps)[0], steps


class PoolingNetwork(Network):
    """One answer for each sequence, from the mean, maximum and ends of the states."""

    def __init__(self, layout: Mapping[str, Any], stride: int, answers: Head, settings: Settings) -> None:
        super().__init__()
        self.encoder = SignalEncoder(layout, stride, settings)
        self.output = nn.Linear(4 * self.encoder.recurrent.output_size, answers.size)
        self.answers = answers
        #: A second opinion, which is fitted once this network is trained.
        self.reservoir: nn.Module | None = None

    def forward(self, batch: SignalBatch) -> Tensor:
        """(B, K)."""
        outputs = self.own_outputs(batch)
        if self.reservoir is None:
            return outputs
        return self.reservoir(self.encoder.scaling.bounded(batch.frames), batch.lengths, outputs)

    def own_outputs(self, batch: SignalBatch) -> Tensor:
        states, steps = self.encoder(batch.frames, batch.lengths)
        last = states[steps - 1, torch.arange(steps.shape[0])]
        pooled = torch.cat(
            [states.sum(0) / steps[:, None], maximum_over_time(states), states[0], last], dim=1
        )
        return self.answers(self.output(locked_dropout(pooled[None], self.encoder.noise, self.training)[0]))

    def loss(self, batch: SignalBatch) -> Loss:
        return self.answers.loss(self.own_outputs(batch), batch.answers, batch.weights)

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        return {"forward": (SignalBatch.example(steps, rows, len(self.encoder.scaling.mean)),)}


def varied_sound(frames: Tensor, lengths: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """Each sound at another speed, loudness and tone, as another take or microphone would give."""
    rows, bands = frames.shape[1:]
    speed = torch.exp(0.6 * strength * (2 * torch.rand(rows) - 1))
    varied = (lengths / speed).ceil().long()
    sources = ((torch.arange(int(varied.max()))[:, None] + torch.rand(rows)) * speed).long()
    gain, tilt = 3 * strength * torch.randn(2, rows, 1)
    picked = frames[sources.minimum(lengths - 1), torch.arange(rows)]
    return picked + gain + tilt * torch.linspace(-0.5, 0.5, bands), varied


def _kept_bands(rows: int, bands: int, strength: float) -> Tensor:
    """(B, C): a run of bands is silenced in each sound, as in SpecAugment (Park et al. 2019)."""
    centres, reaches = torch.rand(2, rows, 1)
    return (torch.linspace(0, 1, bands) - centres).abs() >= reaches * strength / 3
