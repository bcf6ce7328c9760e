"""The regressor's pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.report.findings import Finding
from gatewise.report.page import numbers
from gatewise.report.tasks.supervised import SupervisedView
from gatewise.report.tasks.view import (
    LIKE_TRAINING,
    SERIES_DIGITS,
    Picture,
    table_picture,
)
from gatewise.report.text import isolated, shortened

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


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:.6g}" for value in values)


class RegressorView(SupervisedView):
    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        actual, predicted = results.truth, results.numbers
        self.names = model.schema["targets"] or [f"answer {number}" for number in range(actual.shape[1])]
        self.pictures = [
            _scatter_picture(*each)
            for each in zip(self.names[:_MOST_TARGETS], actual.T, predicted.T, strict=False)
        ]
        if self.are_steps:
            self.pictures += self.series(self.names[0], actual[:, 0], predicted[:, 0])
        else:
            worst = self.worst()
            errors = [[results.inputs[row], _listed(actual[row]), _listed(predicted[row])] for row in worst]
            self.pictures.append(
                table_picture("Worst errors", ["Input", "Actual", "Predicted"], errors, examples=worst)
            )

    def findings(self) -> Iterator[Finding]:
        scores = self.results.scores
        if scores["r2"] <= 0:
            text = f"The model is no better than the answers' mean: R² is {scores['r2']:.2f}."
            yield Finding("problem", text, f"Check `--target` and `--features`, and {LIKE_TRAINING}.")

    def title(self, row: int) -> str:
        return f"error {self.errors[row]:.3g}" + f". {isolated(self.results.inputs[row])}" * self.reads_text

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        name = f"{self.names[0]} at the last step" if self.are_steps else self.names[0]
        return lambda answers: answers.flatten(0, -2)[-1, 0], name

    def faded(self, batch: Any, presence: Tensor) -> Any:
        if not self.are_steps:
            return super().faded(batch, presence)
        mean = self.network.steps.scaling.mean
        return batch._replace(
            frames=torch.lerp(mean, batch.frames.where(~batch.frames.isnan(), mean), presence[:, None, None])
        )
