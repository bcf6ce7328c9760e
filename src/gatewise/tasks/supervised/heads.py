"""The kinds of answer: how a network's last numbers become outputs, and their loss."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.tasks.signal.features import UNSCORED, mean_and_deviation
from gatewise.training.objective import Loss


class Head(nn.Module):
    """`size` is the number of outputs."""

    size: int

    def forward(self, x: Tensor) -> Tensor:
        return x

    def loss(self, outputs: Tensor, answers: Tensor, weights: Tensor | None) -> Loss:
        """All have the same leading axes. `weights` has a last one of size 1, or as `outputs` has."""
        errors, count = self._errors(outputs, answers)
        return Loss((errors if weights is None else errors * weights).sum(), count)

    def _errors(self, outputs: Tensor, answers: Tensor) -> tuple[Tensor, float]:
        """The errors, zero where there is no answer, and the number of terms that their sum has."""
        raise NotImplementedError


class OneLabel(Head):
    """Answers are class numbers."""

    def __init__(self, size: int, smoothing: float = 0.0) -> None:
        super().__init__()
        self.size, self.smoothing = size, smoothing
        #: Classes that the training data says nothing about, so that it must not count against them.
        self.absent: list[int] = []

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def _errors(self, outputs: Tensor, answers: Tensor) -> tuple[Tensor, float]:
        if self.absent and self.training:
            outputs = outputs.index_fill(-1, torch.tensor(self.absent), -torch.inf)
        errors = functional.cross_entropy(
            outputs.flatten(0, -2),
            answers.flatten(),
            ignore_index=UNSCORED,
            reduction="none",
            label_smoothing=self.smoothing,
        )
        return errors.view(*answers.shape, 1), (answers != UNSCORED).sum().item()


class SeveralLabels(Head):
    """Answers are 0 or 1 for each class."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def _errors(self, outputs: Tensor, answers: Tensor) -> tuple[Tensor, float]:
        known = ~answers.isnan()
        errors = functional.binary_cross_entropy_with_logits(outputs, answers.nan_to_num(), reduction="none")
        return errors * known, known.any(-1).sum().item()


class Numbers(Head):
    """The network works in deviations from the answers' mean."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("deviation", torch.ones(size))

    def measure(self, answers: np.ndarray) -> None:
        for buffer, values in zip((self.mean, self.deviation), mean_and_deviation(answers), strict=True):
            buffer.copy_(torch.as_tensor(values))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.deviation + self.mean

    def _errors(self, outputs: Tensor, answers: Tensor) -> tuple[Tensor, float]:
        known = ~answers.isnan()
        return ((outputs - answers.nan_to_num()) / self.deviation * known).square(), known.sum().item()
