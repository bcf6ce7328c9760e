"""The transcriber's network, and its training on scenes. Axes: those of `SpeechBatch`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.capture.torch.chains import to_model
from gatewise.data.signal.audio import MELS
from gatewise.data.text.tokens import END
from gatewise.runtime.model import Model
from gatewise.tasks.layers import dropout, within
from gatewise.tasks.settings import TranscriberSettings
from gatewise.tasks.signal.features import MAX_SCALED
from gatewise.tasks.signal.network import SignalEncoder
from gatewise.tasks.transcribe.features import SpeechBatch, SpeechSchema
from gatewise.tasks.transcribe.scenes import SceneMaker
from gatewise.training.objective import Loss, Network, Objective, as_tensors

# The score of a token that is ruled out. CTC's gradient needs it finite.
_RULED_OUT = -1e4
_CANDIDATES_WEIGHT = 0.3
_BLANK_BIAS = 3.0
# Cepstral coefficients fade from about this one on.
_LIFTER_WIDTH = 16


class SpeechNetwork(Network):
    """Recurrent layers over stacked frames, trained with CTC (Graves et al. 2006)."""

    cosines: Tensor | None

    def __init__(self, schema: SpeechSchema, vocabulary_size: int, settings: TranscriberSettings) -> None:
        super().__init__()
        channels = schema.get("cepstra", MELS)
        angles = torch.outer(torch.arange(MELS) + 0.5, torch.arange(channels)) * torch.pi / MELS
        self.register_buffer("cosines", angles.cos() / MELS if "cepstra" in schema else None)
        # Without a rate in its layout, the encoder leaves the varying of sounds to the scenes.
        self.encoder = SignalEncoder(
            {"channels": channels}, schema["stride"], settings, not settings.unidirectional
        )
        self.output = nn.Linear(self.encoder.recurrent.output_size, vocabulary_size)
        nn.init.constant_(self.output.bias[END], _BLANK_BIAS)

    def measure(self, frames: np.ndarray) -> None:
        """Scales the cepstra for such frames. Among the bands, loudness would drown the spectrum's shape."""
        if self.cosines is not None:
            self.encoder.scaling.measure(frames @ self.cosines.numpy(force=True))
            deviation = self.encoder.scaling.deviation
            deviation *= (torch.arange(len(deviation)) / _LIFTER_WIDTH).square().exp()

    def forward(self, batch: SpeechBatch) -> tuple[Tensor, Tensor]:
        """The scores of the blank and of each token, (S, B, vocabulary), and the steps of each row."""
        frames = batch.frames if self.cosines is None else _in_float32(batch.frames, self.cosines)
        states, steps = self.encoder(frames, batch.lengths)
        return self.output(dropout(states, self.encoder.noise, self.training)), steps

    def loss(self, batch: SpeechBatch) -> Loss:
        scores, steps = self(batch)
        scores = allowed = scores.float()
        is_token, total = torch.arange(scores.shape[2]) != END, scores.new_zeros(())
        if batch.windows is not None:
            allowed = scores.masked_fill(~batch.windows[..., None] & is_token, _RULED_OUT)
            # With this term, the loss is that of the paths which keep to the windows.
            total = (_surprise(scores, allowed) * within(steps, len(scores))).sum()
            # CTC alone teaches at one step a word, and takes several times as long to tell words apart.
            is_speech = batch.candidates.any(2)
            spoken = scores[is_speech].masked_fill(~is_token, _RULED_OUT)
            expected = spoken.masked_fill(~batch.candidates[is_speech], _RULED_OUT)
            total = total + _CANDIDATES_WEIGHT * _surprise(spoken, expected).sum()
        total = total + functional.ctc_loss(
            allowed.log_softmax(2), batch.tokens, steps, batch.token_counts, END, "sum", zero_infinity=True
        )
        return Loss(total, batch.token_counts.clamp(min=1).sum().item())

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        count = steps * self.encoder.stride + 1
        frames = np.sin(np.arange(count * rows * MELS, dtype=np.float32)).reshape(count, rows, MELS) - 12
        return {"forward": (SpeechBatch(frames, count - np.arange(rows), None, None),)}

    def causal(self) -> Model:
        """From `stride` log-mel frames, end to end, to the scores of the blank and of each token."""
        encoder = self.encoder
        chain = [_ScaledStep(self), encoder.entry, nn.GELU(), encoder.recurrent, self.output]
        return to_model(chain, encoder.stride * MELS)


def _in_float32(frames: Tensor, cosines: Tensor) -> Tensor:
    """In bfloat16, the rounding of the loudness would drown the small coefficients."""
    with torch.autocast(frames.device.type, enabled=False):
        return frames @ cosines


def _surprise(scores: Tensor, kept: Tensor) -> Tensor:
    """The negative log-probability of the tokens that `kept` has not ruled out."""
    return scores.logsumexp(-1) - kept.logsumexp(-1)


class _ScaledStep(nn.Module):
    """Does to a step of stacked frames what the network does to each frame before it stacks them."""

    cosines: Tensor | None

    def __init__(self, network: SpeechNetwork) -> None:
        super().__init__()
        stride, scaling = network.encoder.stride, network.encoder.scaling
        cosines = network.cosines
        self.register_buffer("cosines", None if cosines is None else torch.block_diag(*[cosines] * stride))
        self.mean = nn.Buffer(scaling.mean.repeat(stride))
        self.deviation = nn.Buffer(scaling.deviation.repeat(stride))

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.cosines is None else x @ self.cosines
        return ((x - self.mean) / self.deviation).clamp(-MAX_SCALED, MAX_SCALED)


@dataclass(kw_only=True)
class SceneObjective(Objective):
    """Learns from scenes made of the training sounds, and validates on sounds as they are."""

    scenes: SceneMaker
    when_trained: Callable[[], None]

    def loss(self, batch: Any, share: slice) -> Loss | None:
        if not len(rows := batch[share]):
            return None
        # The trainer seeds torch for each step, which a resumed run relies on.
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        return self.network.loss(as_tensors(self.scenes.batch(rows, rng)))

    def finish(self) -> None:
        with torch.no_grad():
            self.when_trained()
