"""The regressor's pictures."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.report.findings import Finding
from gatewise.report.page import numbers
from gatewise.report.tasks.view import (
    LIKE_TRAINING,
    SERIES_DIGITS,
    Picture,
    TaskView,
    counted,
    series_picture,
    table_picture,
)
from gatewise.report.text import shortened

_MOST_POINTS, _MOST_TARGETS = 1500, 4


def _scatter_picture(name: str, actual: np.ndarray, predicted: np.ndarray) -> Picture:
    known = np.flatnonzero(np.isfinite(actual + predicted))
    shown = np.random.default_rng(0).permutation(known)[:_MOST_POINTS]
    return {
        "kind": "scatter",
        "title": f"Predicted against actual: {shortened(name, 60)}",
        "actual": numbers(actual[shown], SERIES_DIGITS),
        "predicted": numbers(predicted[shown], SERIES_DIGITS),
    }


class RegressorView(TaskView):
    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        results = model._results(data, targets, chosen)
        self.examples, self.are_steps = results.examples, model.schema["per_step"]
        self.badness, actual, predicted = results.errors, results.truth, results.numbers
        self.names = model.schema["targets"] or [f"answer {number}" for number in range(actual.shape[1])]
        self.pictures = [
            _scatter_picture(*each)
            for each in zip(self.names[:_MOST_TARGETS], actual.T, predicted.T, strict=False)
        ]
        if self.are_steps:
            self.pictures += [self._series(row, actual[:, 0], predicted[:, 0]) for row in self.worst(3)]
        else:
            errors = [[f"{actual[row, 0]:.6g}", f"{predicted[row, 0]:.6g}"] for row in self.worst()]
            self.pictures.append(
                table_picture("Worst errors", ["Actual", "Predicted"], errors, examples=self.worst())
            )

    def _series(self, row: int, actual: np.ndarray, predicted: np.ndarray) -> Picture:
        length = int(self.examples.lengths[row])
        shown, end = min(length, _MOST_POINTS), self.examples.starts[row] + length
        return series_picture(
            f"Example {row}: {self.names[0]}",
            self.names[0],
            range(length - shown, length),
            actual[end - shown : end],
            predicted[end - shown : end],
        ) | {"examples": [row]}

    def scope(self) -> str:
        return (
            f"Scored on {counted(int(self.examples.lengths.sum()), 'step')}."
            if self.are_steps
            else super().scope()
        )

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        if scores["r2"] <= 0:
            text = f"The model is no better than the answers' mean: R² is {scores['r2']:.2f}."
            yield Finding("problem", text, f"Check `--target` and `--features`, and {LIKE_TRAINING}.")

    def title(self, row: int) -> str:
        return f"error {self.badness[row]:.3g}"

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        name = f"{self.names[0]} at the last step" if self.are_steps else self.names[0]
        return lambda answers: answers.flatten(0, -2)[-1, 0], name

    def faded(self, batch: Any, presence: Tensor) -> Any:
        if not self.are_steps:
            return batch
        mean = self.network.steps.scaling.mean
        return batch._replace(
            frames=torch.lerp(mean, batch.frames.where(~batch.frames.isnan(), mean), presence[:, None, None])
        )
