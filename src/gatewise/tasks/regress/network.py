"""The regressor's network for a number at each step. Axes: T steps, B series, C channels, K outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.runtime.model import Model
from gatewise.tasks.layers import locked_dropout, recurrent
from gatewise.tasks.settings import RegressorSettings
from gatewise.tasks.signal.features import SignalBatch, mean_and_deviation, taken
from gatewise.tasks.signal.network import Scaling
from gatewise.tasks.signal.step_network import StepNetwork, check_streamed_offsets, streamed
from gatewise.tasks.signal.steps import StepExamples
from gatewise.tasks.supervised.heads import Numbers
from gatewise.training.objective import Loss

_LONG_WINDOW = 100
# The share of the answers' deviation that a poor line leaves.
_POOR_LINE = 1 / 3


class _Steps(nn.Module):
    """A least-squares line through the present inputs, and a recurrent layer that learns what it leaves."""

    slopes: Tensor

    def __init__(self, channels: int, outputs: int, settings: RegressorSettings) -> None:
        super().__init__()
        self.noise = settings.dropout or 0.0
        self.scaling, self.residuals = Scaling(channels), Numbers(outputs)
        self.register_buffer("slopes", torch.zeros(outputs, channels))
        # Memories of all lengths up to a long window let it average a slow trend out of noisy readings.
        self.is_long = (settings.window or 0) >= _LONG_WINDOW
        self.recurrent = recurrent(settings, channels, chrono=settings.window if self.is_long else None)
        self.output = nn.Linear(self.recurrent.output_size, outputs)
        self.correction = nn.Linear(channels, outputs, bias=False)
        for weight in (self.output.weight, self.output.bias, self.correction.weight):
            nn.init.zeros_(weight)

    def read(self, frames: Tensor, lengths: Tensor | None = None, state: Any = None) -> tuple[Tensor, Any]:
        x = self.scaling(frames)
        states, state = self.recurrent(x, state)
        rest = self.output(locked_dropout(states, self.noise, self.training)) + self.correction(x)
        return functional.linear(x, self.slopes) + self.residuals(rest), state

    def forward(self, frames: Tensor) -> Tensor:
        return self.read(frames)[0]


class StepRegressor(StepNetwork):
    """(T, B, K) answers, each from the inputs up to its step."""

    def __init__(self, channels: int, outputs: int, settings: RegressorSettings) -> None:
        super().__init__()
        self.steps = _Steps(channels, outputs, settings)

    @property
    def answers(self) -> Numbers:
        return self.steps.residuals

    def loss(self, batch: SignalBatch) -> Loss:
        return self.answers.loss(self(batch), batch.answers, batch.weights)

    def measure(self, series: StepExamples) -> None:
        """Fits the scaling and the line."""
        places = series.places()
        frames, answers = series.frames[places], taken(series.answers, places).astype(np.float64)
        weights = np.ones((len(places), 1)) if series.weights is None else series.weights[places]
        self.steps.scaling.measure(frames)
        x = self.steps.scaling(torch.as_tensor(frames)).nan_to_num().cpu().double().numpy()
        slopes = np.zeros((answers.shape[1], x.shape[1]))
        for slope, answer in zip(slopes, answers.T, strict=True):
            if (known := ~np.isnan(answer)).any():
                centred = x[known] - np.average(x[known], 0, weights[known, 0])
                weighted = centred * weights[known]
                # The penalty matters only where there are hardly more rows than channels.
                gram = weighted.T @ centred + x.shape[1] * np.eye(x.shape[1]) / 10
                slope[:] = np.linalg.solve(gram, weighted.T @ answer[known])
        if self.steps.is_long:
            # A poor line passes on the noise of each reading, which slow units cannot take out again.
            left, spread = (mean_and_deviation(own)[1] for own in (answers - x @ slopes.T, answers))
            slopes[left > _POOR_LINE * spread] = 0
        self.steps.slopes.copy_(torch.as_tensor(slopes))
        self.answers.measure(answers - x @ slopes.T)

    def stream(self, input_offsets: list[float] | None, offsets: list[float]) -> Model:
        check_streamed_offsets(offsets, self.answers.deviation + self.steps.slopes.norm(dim=1))
        added = self.steps.slopes.new_tensor(offsets)
        return streamed(self.steps, input_offsets, lambda answers: answers + added)
