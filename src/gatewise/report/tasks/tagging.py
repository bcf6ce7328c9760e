"""The tagger's sentences and confusion matrix."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gatewise.report.findings import Finding
from gatewise.report.tasks.labels import confusion_picture, label_findings
from gatewise.report.tasks.view import TaskView, counted, log_odds
from gatewise.report.text import isolated, shortened, shown_tokens

_MOST_TAGGED_WORDS = 120


class TaggerView(TaskView):
    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        self.words = results.inputs
        self.actual, self.predicted = results.actual, results.predicted
        sides = [[tag for own in side for tag in own] for side in (self.actual, self.predicted)]
        labels, numbered = np.unique(sides, return_inverse=True)
        actual, predicted = numbered.reshape(2, -1)
        worst = self.worst(5)
        shown = [
            {
                **shown_tokens(self.words[row][:_MOST_TAGGED_WORDS]),
                "actual": [shortened(tag, 30) for tag in self.actual[row][:_MOST_TAGGED_WORDS]],
                "predicted": [shortened(tag, 30) for tag in self.predicted[row][:_MOST_TAGGED_WORDS]],
            }
            for row in worst
        ]
        note = "Those with the most errors. A wrong tag is struck out beside the right one."
        self.pictures = [
            {
                "kind": "tagged",
                "title": "Tagged sentences",
                "note": note,
                "sentences": shown,
                "examples": worst,
            },
            confusion_picture(labels.tolist(), actual, predicted),
        ]
        self._numbered = labels.tolist(), actual, predicted

    def findings(self) -> Iterator[Finding]:
        return label_findings(*self._numbered)

    def scope(self) -> str:
        words, sentences = counted(sum(map(len, self.words)), "word"), counted(len(self.words), "sentence")
        return f"Scored on {words} in {sentences}."

    def title(self, row: int) -> str:
        return f"{self.errors[row]:.0f} wrong. {isolated(' '.join(self.words[row]))}"

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        return self.words[row]

    def shows(self, layer: str) -> bool:
        return layer != "speller"

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        """The first wrong tag, or else the least sure one."""
        chosen = [self.model.tags.index(tag) for tag in self.predicted[row]]
        is_wrong = np.not_equal(self.actual[row], self.predicted[row])
        step = int(
            is_wrong.argmax() if is_wrong.any() else log_odds(self.network(batch)[:, 0], chosen).argmin()
        )
        name = f"the odds of {self.predicted[row][step]} for “{self.words[row][step]}”"
        return lambda scores: log_odds(scores[step, 0], chosen[step]), name
