"""Pictures and findings for the tasks that give labels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gatewise.data.table.table import listing
from gatewise.report.findings import Finding
from gatewise.report.tasks.view import LIKE_TRAINING, Picture
from gatewise.report.text import shortened
from gatewise.tasks.guessing import commonest_answer

_MOST_LABELS = 24
_CHECK_TARGET = f"Check that `--target` names the right column, and {LIKE_TRAINING}."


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


def outcomes_picture(labels: Sequence[Any], actual: np.ndarray, predicted: np.ndarray) -> Picture:
    """For several labels a row: both arrays are bool (rows, labels)."""
    flags = {"found": actual & predicted, "missed": actual & ~predicted, "wrongly given": ~actual & predicted}
    kept = np.argsort(-(actual != predicted).sum(0), kind="stable")[:_MOST_LABELS]
    return {
        "kind": "outcomes",
        "title": "Each label",
        "note": f"The {len(kept)} of {len(labels):,} with the most errors." * (len(kept) < len(labels)),
        "names": [shortened(labels[number], 20) for number in kept],
        "counts": {outcome: own.sum(0)[kept].tolist() for outcome, own in flags.items()},
    }


def _unused_labels(labels: Sequence[Any], counts: np.ndarray, given: np.ndarray) -> Iterator[Finding]:
    """From how often each label is right, and how often it is given."""
    if len(unused := np.flatnonzero((counts >= 10) & (given == 0))):
        share, names = (
            counts[unused].sum() / counts.sum(),
            listing([labels[number] for number in unused.tolist()]),
        )
        text = f"The model never answers {names}, which would be right for {share:.0%} of the data."
        yield Finding("problem" if share >= 0.1 else "note", text, "Add training examples with those labels.")


def label_findings(labels: Sequence[Any], actual: np.ndarray, predicted: np.ndarray) -> Iterator[Finding]:
    guessing, accuracy = commonest_answer(actual, predicted, labels), np.mean(actual == predicted)
    # Where the data has one label only, no model beats always answering it.
    if guessing.errors.mean() >= (guessing.guess_errors.mean() or 0.5):
        yield Finding(
            "problem",
            f"The model is right on {accuracy:.0%}, no better than {guessing.guess}.",
            _CHECK_TARGET,
        )
    else:
        yield from _unused_labels(
            labels, *(np.bincount(own, minlength=len(labels)) for own in (actual, predicted))
        )


def several_label_findings(
    labels: Sequence[Any], actual: np.ndarray, predicted: np.ndarray
) -> Iterator[Finding]:
    if (actual != predicted).sum() >= actual.sum() > 0:
        yield Finding(
            "problem", "The model makes no fewer errors than giving no label at all.", _CHECK_TARGET
        )
    else:
        yield from _unused_labels(labels, actual.sum(0), predicted.sum(0))
