"""The tasks that give numbers: regression and forecasting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.data.ragged import Ragged
from gatewise.report.findings import Finding
from gatewise.report.page import numbers
from gatewise.report.tasks.view import SERIES_DIGITS, Picture, TaskView, series_picture, table_picture
from gatewise.report.text import shortened
from gatewise.tasks.forecast.scores import MEDIAN

_MOST_POINTS, _MOST_TARGETS, _FANS = 1500, 4, 4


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
        rows = model._read_answered(data, targets, chosen)
        self.examples, self.are_steps = model._as_examples(rows), rows.are_steps
        actual, predicted = rows.answers, model._numbers(rows.signals)
        self.names = model.schema["targets"] or [f"answer {number}" for number in range(actual.shape[1])]
        squares = np.nan_to_num(np.square(actual - predicted)[:, 0])
        lengths = self.examples.lengths
        self.badness = (
            np.bincount(Ragged(squares, lengths).rows, squares) / lengths if self.are_steps else squares
        )
        self.pictures = [
            _scatter_picture(*each)
            for each in zip(self.names[:_MOST_TARGETS], actual.T, predicted.T, strict=False)
        ]
        if self.are_steps:
            self.pictures += [self._series(row, actual[:, 0], predicted[:, 0]) for row in self.worst(3)]
        else:
            errors = [[row, f"{actual[row, 0]:.6g}", f"{predicted[row, 0]:.6g}"] for row in self.worst()]
            self.pictures.append(table_picture("Worst errors", ["No.", "Actual", "Predicted"], errors))

    def _series(self, row: int, actual: np.ndarray, predicted: np.ndarray) -> Picture:
        length = int(self.examples.lengths[row])
        shown, end = min(length, _MOST_POINTS), self.examples.starts[row] + length
        return series_picture(
            f"Example {row}: {self.names[0]}",
            length - shown,
            actual[end - shown : end],
            predicted[end - shown : end],
        )

    def title(self, row: int) -> str:
        return f"error {np.sqrt(self.badness[row]):.3g}"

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


class ForecasterView(TaskView):
    """An example is one window: a stretch of history, and the horizon after it."""

    def __init__(
        self,
        model: Any,
        data: Any,
        targets: Any,
        chosen: Any,
        history: Any = None,
        windows: int | None = None,
    ) -> None:
        super().__init__(model, data, targets, chosen)
        held = self.examples = model._backtest(data, history, windows, chosen, warn=False)
        self.actual, self.quantiles = held.truth(), model._summary(held, chosen.samples)[:-1]
        errors = np.ma.masked_invalid(np.abs(self.actual - self.quantiles[MEDIAN])).mean(0).filled(np.nan)
        self.badness = errors / held.scale(held.rows, held.origins)[1]
        ranked = self.worst(max(1, int(np.isfinite(self.badness).sum())))
        places = {"worst": 0, "poor": len(ranked) // 4, "median": len(ranked) // 2, "best": len(ranked) - 1}
        names = {ranked[place]: rank for rank, place in reversed(places.items())}
        self.pictures = [
            self._fan(row, f" ({rank})" * (len(ranked) >= _FANS)) for row, rank in reversed(names.items())
        ]

    def _fan(self, row: int, remark: str) -> Picture:
        windows, levels = self.examples, self.quantiles[:, :, row]
        origin, values = int(windows.origins[row]), windows.series.values
        start = max(0, origin - min(3 * len(self.actual), 500))
        offset = values.starts[windows.rows[row]]
        actual = np.append(values.values[offset + start : offset + origin], self.actual[:, row])
        bands = [("80% interval", levels[0], levels[-1]), ("40% interval", levels[2], levels[-3])]
        return series_picture(self.title(row) + remark, start, actual, levels[MEDIAN], bands)

    def title(self, row: int) -> str:
        windows = self.examples
        return f"{windows.series.ids[windows.rows[row]] or 'The series'} from step {windows.origins[row]}"

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        name = f"the first forecast, at step {self.network.context} of the window"
        return lambda outputs: outputs[0, 0, 0], name

    def faded(self, batch: Any, presence: Tensor) -> Any:
        return batch._replace(lags=batch.lags * presence[:, None, None])


def score_findings(scores: dict[str, float]) -> list[Finding]:
    """What the scores of a regressor or a forecaster say. The other tasks have none of these."""
    found = []
    if scores.get("r2", 1) <= 0:
        text = f"The model is no better than the answers' mean: R² is {scores['r2']:.2f}."
        found.append(
            Finding(
                "problem",
                text,
                "Check `--target` and `--features`, and that this data is like the training data.",
            )
        )
    if scores.get("mae", 0) > scores.get("seasonal_naive_mae", np.inf):
        naive, own = scores["seasonal_naive_mae"], scores["mae"]
        text = f"Repeating the last season does better: its mean error is {naive:.4g}, the model's {own:.4g}."
        found.append(
            Finding("problem", text, "Check `--season`; score on more `--windows`; try more `--epochs`.")
        )
    if abs(scores.get("coverage_80", 0.8) - 0.8) > 0.15:
        text = f"The 80% intervals hold {scores['coverage_80']:.0%} of the actual values."
        found.append(
            Finding(
                "note",
                text,
                "Score on more `--windows` to be sure; then try more `--epochs`.",
            )
        )
    return found
