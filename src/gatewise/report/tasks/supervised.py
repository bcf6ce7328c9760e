"""What the classifier's and the regressor's reports share: each reads texts, sequences or steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gatewise.data.text.words import split_words
from gatewise.report.tasks.view import Picture, TaskView, counted, series_picture

_MOST_SERIES, _MOST_STEPS = 3, 10_000


class SupervisedView(TaskView):
    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        self.reads_text = model.schema.get("input") == "text"
        self.are_steps: bool = model.schema.get("per_step", False)

    def series(self, name: str, actual: np.ndarray, predicted: np.ndarray) -> Iterator[Picture]:
        """The worst series along their steps. The arrays have the steps of all series in turn."""
        lengths = self.examples.lengths
        for row in self.worst(_MOST_SERIES):
            length, end = int(lengths[row]), int(lengths[: row + 1].sum())
            shown = min(length, _MOST_STEPS)
            steps, span = range(length - shown, length), slice(end - shown, end)
            picture = series_picture(f"Example {row}: {name}", name, steps, actual[span], predicted[span])
            yield picture | {"examples": [row]}

    def scope(self) -> str:
        steps = counted(int(self.examples.lengths.sum()), "step")
        return f"Scored on {steps} in {len(self.errors):,} series." if self.are_steps else super().scope()

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        if not self.reads_text:
            return None
        words, places = split_words([self.results.inputs[row]])
        return [words[place] for place in places.values]

    def faded(self, batch: Any, presence: Tensor) -> Any:
        if not self.reads_text:
            return batch
        return batch._replace(evidence=batch.evidence * presence[:, None, None, None])
