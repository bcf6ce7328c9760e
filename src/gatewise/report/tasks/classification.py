"""The classifier's pictures, for one label or several, of whole examples or of each step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from gatewise.report.findings import Finding
from gatewise.report.tasks.labels import (
    confusion_picture,
    label_findings,
    outcomes_picture,
    several_label_findings,
)
from gatewise.report.tasks.supervised import SupervisedView
from gatewise.report.tasks.view import Picture, counted, log_odds, table_picture
from gatewise.report.text import isolated, shortened


def _joined(labels: Any) -> str:
    return (", ".join(map(str, labels)) or "no label") if isinstance(labels, list) else str(labels)


class ClassifierView(SupervisedView):
    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        self._labels, self._are_several = results.labels, results.truth.ndim > 1
        self._likeliest = results.probabilities.argmax(1)
        if self._are_several:
            unknown = len(self._labels) - results.probabilities.shape[1]
            self._answers = results.truth > 0, np.pad(results.probabilities > 0.5, [(0, 0), (0, unknown)])
            self.pictures = [outcomes_picture(self._labels, *self._answers)]
        else:
            self._answers = results.truth, self._likeliest
            self.pictures = [confusion_picture(self._labels, *self._answers)]
        if not self.are_steps:
            self.pictures.append(self._worst_errors())
        elif not self._are_several:
            levels = {"kind": "timeline", "levels": [shortened(label, 20) for label in self._labels]}
            self.pictures += [picture | levels for picture in self.series("label", *self._answers)]
        self._has_reservoir = "reservoir" in model.schema

    def _worst_errors(self) -> Picture:
        results = self.results
        wrong = [row for row in self.worst() if results.actual[row] != results.predicted[row]]
        errors = [
            [own.input, _joined(own.actual), f"{_joined(own.predicted)} ({own.confidence:.0%})"]
            for own in (results[row] for row in wrong)
        ]
        note = "A confident error is often a wrong label."
        return table_picture("Worst errors", ["Input", "Actual", "Predicted"], errors, note, examples=wrong)

    def findings(self) -> Iterator[Finding]:
        yield from (several_label_findings if self._are_several else label_findings)(
            self._labels, *self._answers
        )
        if self._has_reservoir:
            text = (
                "Answers also draw on a reservoir: fixed random recurrent layers under ridge regression. "
                "The gates and gradients below are those of the trained network."
            )
            yield Finding("note", text)

    def title(self, row: int) -> str:
        own = self.results[row]
        if self.are_steps:
            return f"{counted(int((own.actual != own.predicted).sum()), 'step')} wrong"
        actual, predicted = isolated(_joined(own.actual)), isolated(_joined(own.predicted))
        verdict = f"right: {actual}" if own.actual == own.predicted else f"wrong: {predicted} for {actual}"
        return f"{verdict}. {isolated(own.input)}" if self.reads_text else verdict

    def shows(self, layer: str) -> bool:
        """Pooling learns nothing."""
        return layer.endswith("recurrent")

    def outputs(self, batch: Any) -> Any:
        return self.network.own_outputs(batch) if self._has_reservoir else self.network(batch)

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        """The likeliest label; of a series, at its last step."""
        chosen = self._likeliest[self.examples.lengths[: row + 1].sum() - 1 if self.are_steps else row]

        def odds(scores: Tensor) -> Tensor:
            last = scores.flatten(0, -2)[-1]
            return last[chosen] if self._are_several else log_odds(last, chosen)

        return odds, f"the odds of “{self._labels[chosen]}”" + " at the last step" * self.are_steps
