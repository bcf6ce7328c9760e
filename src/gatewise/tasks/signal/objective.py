"""How a network for sensors or sound is trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gatewise.tasks.settings import SupervisedSettings
from gatewise.tasks.signal.features import SOUND_STRIDE
from gatewise.tasks.signal.steps import StepExamples
from gatewise.training.objective import Objective, epochs_for

SettingsT = TypeVar("SettingsT", bound=SupervisedSettings)

# A typical sequence is stacked into at most this many steps: fewer steps learn faster and cost less.
_USUAL_STEPS = 50
_USUAL_WINDOW = 96
# Series up to this long are learnt whole, so that the network can count from their start.
_LONGEST_WHOLE = 512


@dataclass
class SignalObjective(Objective):
    #: What is fitted once the network is trained.
    afterwards: Callable[[], None] | None = None

    def finish(self) -> None:
        if self.afterwards is not None:
            self.afterwards()


def suited_stride(layout: Mapping[str, Any], lengths: np.ndarray) -> int:
    return max(SOUND_STRIDE if layout.get("rate") else 1, -(-int(np.median(lengths)) // _USUAL_STEPS))


def sequence_settings(settings: SettingsT, layout: Mapping[str, Any], count: int) -> SettingsT:
    """For `count` sequences with one answer each."""
    batch_size = settings.batch_size or int(np.clip(count // 16, 8, 32 if count < 5000 else 64))
    return settings.filled(
        hidden_size=128 if layout.get("rate") or count >= 2000 else 64,
        dropout=0.3,
        batch_size=batch_size,
        epochs=epochs_for(2500 if layout.get("rate") else 1200, count, batch_size, 20, 150),
    )


def step_windows(
    settings: SettingsT, series: StepExamples, *, warm_up: bool, smallest_batch: int, steps: int
) -> tuple[SettingsT, StepExamples]:
    """The windows of series with an answer at each step, and settings to train on them for about `steps`."""
    longest = int(series.lengths.max())
    window = settings.window or (longest if longest <= _LONGEST_WHOLE else _USUAL_WINDOW)
    windows = series.windows(window, window * warm_up)
    count = len(windows.lengths)
    batch_size = settings.batch_size or int(np.clip(count // 16, smallest_batch, 64))
    epochs = epochs_for(steps, count, batch_size, 10, 300)
    return settings.filled(hidden_size=64, window=window, batch_size=batch_size, epochs=epochs), windows
