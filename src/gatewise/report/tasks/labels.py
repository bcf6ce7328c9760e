"""The tasks that give labels: one for each example, or one for each word."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gatewise.data.ragged import Ragged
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


def _joined(labels: Any) -> str:
    return (", ".join(map(str, labels)) or "no label") if isinstance(labels, list) else str(labels)


class ClassifierView(TaskView):
    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        results = self.results = model._results(data, targets, chosen)
        self.examples, self.badness, self.labels = results.examples, results.errors, results.labels
        self.texts = results.inputs if model.schema["input"] == "text" else None
        self.are_steps, self.are_several = model.schema.get("per_step", False), results.truth.ndim > 1
        self.actual, self.predicted = results.truth, results.probabilities.argmax(1)
        self.pictures = (
            [] if self.are_several else [confusion_picture(self.labels, self.actual, self.predicted)]
        )
        if not self.are_steps:
            wrong = [row for row in self.worst() if results.actual[row] != results.predicted[row]]
            errors = [
                [own.input, _joined(own.actual), f"{_joined(own.predicted)} ({own.confidence:.0%})"]
                for own in (results[row] for row in wrong)
            ]
            note = "A confident error is often a wrong label."
            names = ["Input", "Actual", "Predicted"]
            self.pictures.append(table_picture("Worst errors", names, errors, note, examples=wrong))

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        return iter(()) if self.are_several else label_findings(self.labels, self.actual, self.predicted)

    def scope(self) -> str:
        return f"Scored on {counted(len(self.actual), 'step')}." if self.are_steps else super().scope()

    def title(self, row: int) -> str:
        own = self.results[row]
        if self.are_steps:
            return f"{counted(int((own.actual != own.predicted).sum()), 'step')} wrong"
        actual, predicted = isolated(_joined(own.actual)), isolated(_joined(own.predicted))
        verdict = f"right: {actual}" if own.actual == own.predicted else f"wrong: {predicted} for {actual}"
        return f"{verdict}. {isolated(self.texts[row])}" if self.texts else verdict

    def shows(self, layer: str) -> bool:
        """Pooling and the reservoir learn nothing."""
        return layer.endswith("recurrent")

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        if not self.texts:
            return None
        words, places = split_words([self.texts[row]])
        return [words[place] for place in places.values]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        """The likeliest label; of a series, at its last step."""
        chosen = self.predicted[self.examples.lengths[: row + 1].sum() - 1 if self.are_steps else row]

        def odds(scores: Tensor) -> Tensor:
            last = scores.flatten(0, -2)[-1]
            return last[chosen] if self.are_several else log_odds(last, chosen)

        return odds, f"the odds of “{self.labels[chosen]}”" + " at the last step" * self.are_steps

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
