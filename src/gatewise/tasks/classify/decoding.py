"""From a network's outputs to labels, rows to write, and the result of each example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.batches import Examples
from gatewise.data.ragged import Ragged
from gatewise.data.table.cells import column_of
from gatewise.data.table.labels import Label
from gatewise.data.table.table import Table, concatenated, distinct_names
from gatewise.tasks.classify import scores
from gatewise.tasks.results import Results
from gatewise.tasks.supervised.rows import Rows
from gatewise.tasks.supervised.schema import Schema


@dataclass(frozen=True, eq=False)
class ClassifierResults(Results):
    """An example's error is its log loss, or for a label at each step, the mean of its steps'."""

    #: The model's classes, and then any others that the data has.
    labels: list[Label] = field(repr=False)
    #: For each example, or each step in turn: a number in `labels`, or with several labels a row of 0 and 1.
    truth: np.ndarray = field(repr=False)
    #: Likewise (answers, classes).
    probabilities: np.ndarray = field(repr=False)


def named(numbers: np.ndarray, labels: Sequence[Label]) -> np.ndarray:
    """An array of objects: for class numbers their labels, and for rows of 0 and 1 lists of labels."""
    names = np.array(labels, object)
    if numbers.ndim == 1:
        return names[numbers]
    lists = Ragged(names[np.nonzero(numbers)[1]], np.count_nonzero(numbers, axis=1)).split()
    return np.fromiter((own.tolist() for own in lists), object, len(lists))


def predictions(rows: Rows, outputs: np.ndarray, schema: Schema) -> Any:
    """In the form that the labels had in training."""
    chosen, per_step = scores.decided(outputs, "multilabel" in schema), schema.get("per_step", False)
    if schema.get("multilabel") == "matrix":
        return rows.as_given(chosen.astype(np.int64), per_step)
    labels = rows.as_given(named(chosen, schema["classes"]), per_step)
    return labels.tolist() if isinstance(labels, np.ndarray) else [own.tolist() for own in labels]


def tables(rows: Rows, outputs: np.ndarray, schema: Schema) -> Iterator[Table]:
    """The input's columns, then `prediction`, its `probability`, and the probability of each label."""
    names = distinct_names(f"probability_{label}" for label in schema["classes"])
    for table, places in rows.blocks(schema.get("per_step", False)):
        chances = scores.probabilities(outputs[places], "multilabel" in schema).round(6)
        added = _prediction_columns(outputs[places], chances, schema)
        yield table.with_columns(added | dict(zip(names, chances.T, strict=True)))


def results(
    rows: Rows,
    examples: Examples,
    truth: np.ndarray,
    outputs: np.ndarray,
    unknown: list[Label],
    schema: Schema,
) -> ClassifierResults:
    labels, per_step = [*schema["classes"], *unknown], schema.get("per_step", False)
    chances = scores.probabilities(outputs, "multilabel" in schema)
    lengths = examples.lengths if per_step else np.ones(len(truth), np.int64)

    def means(values: np.ndarray) -> np.ndarray:
        return Ragged(values, lengths).sums() / lengths

    def blocks() -> Iterator[Table]:
        for table, places in rows.blocks(per_step):
            added = _prediction_columns(outputs[places], chances[places].round(6), schema)
            correct = scores.is_correct(truth[places], outputs[places])
            yield table.with_columns({"actual": _column(truth[places], labels), **added, "correct": correct})

    return ClassifierResults(
        scores=scores.label_scores(truth, outputs),
        examples=examples,
        inputs=rows.described(),
        actual=rows.grouped(named(truth, labels), per_step),
        predicted=rows.grouped(named(scores.decided(outputs, "multilabel" in schema), labels), per_step),
        errors=means(scores.log_losses(truth, outputs).sum(axis=1)),
        table=lambda: concatenated(blocks()),
        confidences=means(_confidences(chances, schema)),
        labels=labels,
        truth=truth,
        probabilities=chances,
    )


def _confidences(chances: np.ndarray, schema: Schema) -> np.ndarray:
    """The probability that the prediction is right; with several labels, that all of it is."""
    return np.maximum(chances, 1 - chances).prod(axis=1) if "multilabel" in schema else chances.max(axis=1)


def _prediction_columns(outputs: np.ndarray, chances: np.ndarray, schema: Schema) -> dict[str, Any]:
    chosen = _column(scores.decided(outputs, "multilabel" in schema), schema["classes"])
    return {"prediction": chosen, "probability": _confidences(chances, schema).round(6)}


def _column(numbers: np.ndarray, labels: Sequence[Label]) -> pl.Series:
    return column_of(labels).gather(numbers) if numbers.ndim == 1 else column_of(named(numbers, labels))
