"""Sensor readings and sounds as a network reads them. Axes: T steps, B sequences, C channels, K outputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged

SOUND_STRIDE = 3
#: In deviations: a wild reading should not drown the rest of its sequence.
MAX_SCALED = 50.0
#: With fewer sequences than this to spare, training on all of them is worth more than a noisy validation.
FEWEST_HELD_OUT = 100
#: In place of a class number, as NaN is in place of any other answer.
UNSCORED = -100


class SignalBatch(NamedTuple):
    """NumPy arrays, or the same as tensors. For an answer at each step, the last two start with T."""

    frames: Any  # (T, B, C), NaN where a channel has had no value yet
    lengths: Any  # (B,)
    answers: Any = None  # (B,) classes or (B, K) numbers
    weights: Any = None  # (B, 1) or (B, K)

    @classmethod
    def example(cls, steps: int, rows: int, channels: int) -> "SignalBatch":
        frames = np.random.default_rng(0).normal(size=(steps, rows, channels)).astype(np.float32)
        return cls(frames, steps - np.arange(rows) % steps)


@dataclass(frozen=True)
class SignalExamples:
    """Sequences with one answer each."""

    frames: Ragged
    answers: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        return self.frames.lengths

    def take(self, rows: np.ndarray) -> "SignalExamples":
        return SignalExamples(self.frames.take(rows), taken(self.answers, rows), taken(self.weights, rows))

    def batch(self, rows: np.ndarray) -> SignalBatch:
        own = self.take(rows)
        return SignalBatch(own.frames.padded(), own.lengths, own.answers, own.weights)


def taken(values: np.ndarray | None, rows: np.ndarray) -> Any:
    return None if values is None else values[rows]


def where_scored(is_scored: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """The answers, with the others hidden."""
    if answers.ndim == is_scored.ndim:
        return np.where(is_scored, answers, UNSCORED)
    return np.where(is_scored[..., None], answers, np.nan)


def is_answered(answers: np.ndarray) -> np.ndarray:
    """(answers, K), or (answers, 1) for class numbers."""
    return answers[:, None] != UNSCORED if answers.ndim == 1 else ~np.isnan(answers)


def mean_and_deviation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, leaving out NaN. A constant column gets a deviation that changes nothing much."""
    known = ~np.isnan(values)
    counts = known.sum(axis=0).clip(min=1)
    mean = np.sum(values, axis=0, where=known, dtype=np.float64) / counts
    deviation = np.sqrt(np.sum(np.square(values - mean), axis=0, where=known) / counts)
    return mean, np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, np.maximum(np.abs(mean), 1))
