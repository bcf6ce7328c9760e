"""The tasks that give labels: one for each example, or one for each word."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gatewise.data.ragged import Ragged
from gatewise.data.table.labels import class_numbers
from gatewise.data.table.table import listing
from gatewise.data.text.words import split_words
from gatewise.report.findings import Finding
from gatewise.report.tasks.view import LIKE_TRAINING, Picture, TaskView, counted, log_odds, table_picture
from gatewise.report.text import isolated, shortened, shown_tokens

_MOST_LABELS, _MOST_TAGGED_WORDS = 24, 120


def confusion_picture(labels: Sequence[Any], actual: np.ndarray, predicted: np.ndarray) -> Picture:
    """Of many labels, those with the most errors are shown, and the rest as one."""
    errors = np.bincount(np.append(actual, predicted), np.tile(actual != predicted, 2), len(labels))
    kept = np.sort(np.argsort(-errors, kind="stable")[:_MOST_LABELS])
    names = [shortened(labels[number], 20) for number in kept] + ["(others)"] * (len(kept) < len(labels))
    places = np.full(len(labels), len(kept))
    places[kept] = np.arange(len(kept))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (places[actual], places[predicted]), 1)
    note = "The shade is the share of each row."
    return {
        "kind": "confusion",
        "title": "Confusion matrix",
        "note": note,
        "labels": names,
        "counts": counts.tolist(),
    }


def _never_given(counts: np.ndarray, predicted: np.ndarray) -> list[int]:
    return np.setdiff1d(np.flatnonzero(counts >= 10), predicted).tolist()


def label_findings(labels: Sequence[Any], actual: np.ndarray, predicted: np.ndarray) -> Iterator[Finding]:
    counts, accuracy = np.bincount(actual, minlength=len(labels)), np.mean(actual == predicted)
    # Where the data has one label only, no model beats always answering it.
    if accuracy <= (counts.max() / len(actual) if np.count_nonzero(counts) > 1 else 0.5):
        commonest = listing([labels[int(counts.argmax())]])
        text = f"The model is right on {accuracy:.0%}, no better than always answering {commonest}."
        yield Finding(
            "problem",
            text,
            f"Check that `--target` names the right column, and {LIKE_TRAINING}.",
        )
    elif unused := _never_given(counts, predicted):
        share = counts[unused].sum() / len(actual)
        names = listing([labels[number] for number in unused])
        text = f"The model never answers {names}, which would be right for {share:.0%} of the data."
        yield Finding("problem" if share >= 0.1 else "note", text, "Add training examples with those labels.")


class ClassifierView(TaskView):
    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        rows = model._read_labelled(data, targets, chosen)
        self.texts = rows.inputs if model._reads_text else None
        self.actual, unknown = class_numbers(rows.labels, model.classes)
        self.labels = [*model.classes, *unknown]
        self.examples = model._as_examples(rows, np.zeros_like(self.actual))
        scores = model._log_probabilities(self.examples)
        self.predicted, every = scores.argmax(1), np.arange(len(scores))
        self.badness = -np.pad(scores, [(0, 0), (0, len(unknown))], constant_values=-np.inf)[
            every, self.actual
        ]
        wrong = [row for row in self.worst() if self.actual[row] != self.predicted[row]]
        errors = [
            [
                self.texts[row] if self.texts else rows.table.where(row),
                self.labels[self.actual[row]],
                f"{self.labels[self.predicted[row]]} ({np.exp(scores[row].max()):.0%})",
            ]
            for row in wrong
        ]
        self.pictures = [
            confusion_picture(self.labels, self.actual, self.predicted),
            table_picture(
                "Worst errors",
                ["Input", "Actual", "Predicted"],
                errors,
                "A confident error is often a wrong label.",
                examples=wrong,
            ),
        ]

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        return label_findings(self.labels, self.actual, self.predicted)

    def title(self, row: int) -> str:
        actual, predicted = (isolated(self.labels[side[row]]) for side in (self.actual, self.predicted))
        verdict = (
            f"right: {actual}"
            if self.actual[row] == self.predicted[row]
            else f"wrong: {predicted} for {actual}"
        )
        return f"{verdict}. {isolated(self.texts[row])}" if self.texts else verdict

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        if not self.texts:
            return None
        words, places = split_words([self.texts[row]])
        return [words[place] for place in places.values]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        chosen = self.predicted[row]
        return lambda scores: log_odds(scores[0], chosen), f"the odds of “{self.labels[chosen]}”"

    def faded(self, batch: Any, presence: Tensor) -> Any:
        return (
            batch._replace(evidence=batch.evidence * presence[:, None, None, None]) if self.texts else batch
        )


class TaggerView(TaskView):
    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        results = model._results(data, targets, chosen)
        self.examples, self.words = results.examples, results.inputs
        self.actual, self.predicted = results.actual, results.predicted
        sides = [[tag for own in side for tag in own] for side in (self.actual, self.predicted)]
        labels, numbered = np.unique(sides, return_inverse=True)
        actual, predicted = numbered.reshape(2, -1)
        self.badness = np.bincount(
            Ragged(actual, self.examples.lengths).rows, actual != predicted, len(self.words)
        )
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

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        return label_findings(*self._numbered)

    def scope(self) -> str:
        words, sentences = counted(sum(map(len, self.words)), "word"), counted(len(self.words), "sentence")
        return f"Scored on {words} in {sentences}."

    def title(self, row: int) -> str:
        return f"{self.badness[row]:.0f} wrong. {isolated(' '.join(self.words[row]))}"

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
