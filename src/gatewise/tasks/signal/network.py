"""The networks for sensors and sound. Axes: T steps, B sequences, C channels, H hidden, K outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import check_model_rate
from gatewise.tasks.layers import dropout, locked_dropout, maximum_over_time, recurrent, within
from gatewise.tasks.signal.features import FEWEST_HELD_OUT as FEWEST_HELD_OUT
from gatewise.tasks.signal.features import MAX_SCALED, SOUND_STRIDE, mean_and_deviation
from gatewise.training.objective import Loss, Network, epochs_for

# A typical sequence is stacked into at most this many steps: fewer steps learn faster and cost less.
_USUAL_STEPS = 50


class SignalBatch(NamedTuple):
    frames: Tensor  # (T, B, C), NaN where a channel has had no value yet
    lengths: Tensor  # (B,)
    answers: Tensor  # (B,) classes or (B, K) numbers; for an answer at each step, (T, B, K)


@dataclass(frozen=True)
class SignalExamples:
    frames: Ragged
    answers: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.frames.lengths

    def take(self, rows: np.ndarray) -> "SignalExamples":
        return SignalExamples(self.frames.take(rows), self.answers[rows])

    def batch(self, rows: np.ndarray) -> SignalBatch:
        frames = self.frames.take(rows)
        return SignalBatch(*map(torch.as_tensor, (frames.padded(), frames.lengths, self.answers[rows])))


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
            frames, lengths = _varied_sound(frames, lengths, self.noise)
        x = self.scaling(frames).nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)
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

    def __init__(self, layout: Mapping[str, Any], stride: int, outputs: int, settings: Any) -> None:
        super().__init__()
        self.encoder = SignalEncoder(layout, stride, settings)
        self.output = nn.Linear(4 * self.encoder.recurrent.output_size, outputs)

    def forward(self, batch: SignalBatch) -> Tensor:
        """(B, K)."""
        states, steps = self.encoder(batch.frames, batch.lengths)
        last = states[steps - 1, torch.arange(len(steps))]
        pooled = torch.cat(
            [states.sum(0) / steps[:, None], maximum_over_time(states), states[0], last], dim=1
        )
        return self.output(locked_dropout(pooled[None], self.encoder.noise, self.training)[0])


class SignalClassifier(PoolingNetwork):
    def loss(self, batch: SignalBatch) -> Loss:
        total = functional.cross_entropy(self(batch), batch.answers, reduction="sum", label_smoothing=0.1)
        return Loss(total, len(batch.answers))


def suited_stride(layout: Mapping[str, Any], lengths: np.ndarray) -> int:
    return max(SOUND_STRIDE if layout.get("rate") else 1, -(-int(np.median(lengths)) // _USUAL_STEPS))


def suited_settings(settings: Any, layout: Mapping[str, Any], count: int) -> Any:
    settings = settings.filled(
        hidden_size=128 if layout.get("rate") or count >= 2000 else 64,
        dropout=0.3,
        batch_size=int(np.clip(count // 16, 8, 32 if count < 5000 else 64)),
    )
    steps = 2500 if layout.get("rate") else 1200
    return settings.filled(epochs=epochs_for(steps, count, settings.batch_size, 20, 150))


def _varied_sound(frames: Tensor, lengths: Tensor, strength: float) -> tuple[Tensor, Tensor]:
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
