"""Series with an answer at each step: their windows, and their split by unit or by time."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from gatewise.data.ragged import Ragged
from gatewise.data.splitting import hold_out
from gatewise.tasks.signal.network import SignalBatch

_FEWEST_UNITS_HELD_OUT = 2
_HELD_OUT_TIME = 0.15


@dataclass(frozen=True)
class StepExamples:
    """Stretches of series. The first `unscored` steps of each only warm up: their answers are hidden."""

    frames: np.ndarray
    answers: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    unscored: np.ndarray

    @classmethod
    def whole(cls, frames: Ragged, answers: np.ndarray) -> "StepExamples":
        return cls(frames.values, answers, frames.starts, frames.lengths, np.zeros_like(frames.lengths))

    def take(self, rows: np.ndarray) -> "StepExamples":
        return replace(
            self, starts=self.starts[rows], lengths=self.lengths[rows], unscored=self.unscored[rows]
        )

    def windows(self, size: int) -> "StepExamples":
        """Windows that overlap by half, each with an equal stretch before it to warm up on."""
        hop = -(-size // 2)
        cuts = Ragged.of([np.arange(0, max(1, length - size + hop), hop) for length in self.lengths])
        warm_up = cuts.values.clip(max=size)
        lengths = warm_up + (self.lengths[cuts.rows] - cuts.values).clip(max=size)
        return StepExamples(
            self.frames, self.answers, self.starts[cuts.rows] + cuts.values - warm_up, lengths, warm_up
        )

    def batch(self, rows: np.ndarray) -> SignalBatch:
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max())[:, None]
        places = self.starts[rows] + np.minimum(steps, lengths - 1)
        is_scored = (steps >= self.unscored[rows]) & (steps < lengths)
        answers = np.where(is_scored[..., None], self.answers[places], np.nan).astype(np.float32)
        return SignalBatch(*map(torch.as_tensor, (self.frames[places], lengths, answers)))

    def places(self) -> np.ndarray:
        return np.concatenate(
            [np.arange(start, start + n) for start, n in zip(self.starts, self.lengths, strict=True)]
        )


def split_steps(series: StepExamples, rng: np.random.Generator) -> tuple[StepExamples, StepExamples | None]:
    """By unit if there are enough units, or else by time. No answer is on both sides."""
    held = hold_out(range(len(series.lengths)), None, rng, _FEWEST_UNITS_HELD_OUT)
    if held.any():
        training, validation = series.take(np.flatnonzero(~held)), series.take(np.flatnonzero(held))
    else:
        # Counted in answers, which may stop long before the inputs do.
        answered = Ragged(~np.isnan(series.answers).all(axis=1), series.lengths).split()
        cuts = np.array([_first_held_out(np.flatnonzero(own), len(own)) for own in answered])
        training, validation = replace(series, lengths=cuts), replace(series, unscored=cuts)
    is_learnable = not np.isnan(series.answers[training.places()]).all(axis=0).any()
    return (training, validation) if is_learnable else (series, None)


def _first_held_out(answered: np.ndarray, length: int) -> int:
    count = int(_HELD_OUT_TIME * len(answered))
    return int(answered[-count]) if count else length
