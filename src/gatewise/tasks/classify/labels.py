"""A classifier's answers: one label or several, for each example or for each step, and their weights."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.signals import Signals
from gatewise.data.table.cells import as_text, cell_text, column_of, first_row, holds_text
from gatewise.data.table.labels import Label, Labels, class_numbers, find_classes, read_labels
from gatewise.data.table.spellings import matched, spelling_key
from gatewise.data.table.table import Table, first_nested, listing, shown
from gatewise.errors import InputError
from gatewise.tasks.supervised.rows import Rows
from gatewise.tasks.supervised.schema import Schema

# As JSON, pandas and our own files write a list of texts into a cell.
_QUOTED = r"""("[^"]*"|'[^']*')"""
_WRITTEN_LIST = rf"^\s*\[\s*({_QUOTED}\s*(,\s*{_QUOTED}\s*)*)?\]\s*$"
_MARKS = {"0": 0, "1": 1, "false": 0, "true": 1}


@dataclass(frozen=True)
class RowLabels:
    """The labels of a table's rows, end to end."""

    labels: Labels
    #: How many each row has, unless each has one.
    counts: np.ndarray | None = None
    form: Literal["lists", "matrix"] | None = None

    def numbered(self, classes: Sequence[Label]) -> tuple[np.ndarray, list[Label]]:
        """Class numbers or a matrix of 0 and 1, and the labels that had to be numbered after `classes`."""
        numbers, unknown = class_numbers(self.labels, classes)
        return self._truth(numbers, len(classes) + len(unknown)), unknown

    def learnt(self, earlier: Sequence[Label]) -> tuple[np.ndarray, list[Label]]:
        """The same, and all the classes. Those of a matrix keep the order of its columns."""
        if self.form == "matrix":
            truth, new = self.numbered(earlier)
            return truth, [*earlier, *new]
        classes, numbers = find_classes(self.labels, earlier)
        return self._truth(numbers, len(classes)), classes

    def _truth(self, numbers: np.ndarray, class_count: int) -> np.ndarray:
        if self.counts is None:
            return numbers
        matrix = np.zeros((len(self.counts), class_count), np.float32)
        matrix[Ragged(numbers, self.counts).rows, numbers] = 1
        return matrix


def read_row_labels(rows: Rows, given: Any, schema: Schema) -> tuple[RowLabels, bool]:
    """The labels in the data or `given`, and whether they are for steps or for rows of a long table."""
    table, targets, is_for_steps = rows.table, rows.targets, bool(rows.signals and rows.signals.is_long)
    if given is not None:
        table, is_for_steps = _given_table(given, rows, schema)
        targets = list(range(len(table.names)))
    # A model that learnt one label a row takes every later cell for one.
    may_be_several = "classes" not in schema or "multilabel" in schema
    if len(targets) > 1 and may_be_several:
        return _matrix(table, targets, schema.get("classes", [])), is_for_steps
    if len(targets) > 1:
        raise InputError(
            f"the model gives one label for each example, and {table.source} has several columns"
        )
    cells = _lists(table, targets[0], "multilabel" in schema) if may_be_several else None
    if cells is None:
        return RowLabels(read_labels(table, targets[0])), is_for_steps
    counts = np.array(list(map(len, cells)), np.int64)
    items = table.select(targets).take(np.repeat(np.arange(len(table)), counts))
    items = replace(items, columns=[column_of(chain.from_iterable(cells))])
    return RowLabels(read_labels(items, 0), counts, "lists"), is_for_steps


def are_constant(signals: Signals, truth: np.ndarray) -> bool:
    """Whether all the steps of each sequence have the same labels."""
    return bool((truth == np.repeat(truth[signals.rows.starts], signals.rows.lengths, axis=0)).all())


def first_of_each(signals: Signals, truth: np.ndarray) -> np.ndarray:
    """From the labels of the steps, in order, those of the sequences."""
    differs = truth != np.repeat(truth[signals.rows.starts], signals.rows.lengths, axis=0)
    if len(steps := np.nonzero(differs)[0]):
        place = signals.table.where(signals.rows.values[steps[0]])
        raise InputError(
            f"{place}: the label differs from that of its sequence's first row, "
            "and the model gives one label for each sequence"
        )
    return truth[signals.rows.starts]


def _given_table(given: Any, rows: Rows, schema: Schema) -> tuple[Table, bool]:
    signals, options = rows.signals, rows.table.options
    given = given.toarray() if hasattr(given, "toarray") else given
    given = given.numpy(force=True) if hasattr(given, "detach") else given
    if np.iterable(given) and not hasattr(given, "__len__"):
        given = list(given)
    may_be_for_steps = schema.get("per_step") or "classes" not in schema
    is_for_steps = signals is not None and may_be_for_steps and _are_for_steps(given, signals)
    if is_for_steps:
        given = given.to_numpy() if hasattr(given, "columns") else given
        given = np.concatenate(given) if all(hasattr(part, "shape") for part in given) else [*chain(*given)]
    if schema.get("multilabel") != "lists" and _is_list_of_marks(given):
        given = np.array(given)
    if hasattr(given, "columns"):
        table = Table.from_columns({name: given[name] for name in given.columns}, options=options)
    elif (
        isinstance(given, np.ndarray)
        and given.ndim == 2
        and given.dtype.kind in "biuf"
        and given.shape[1] > 1
    ):
        table = Table.from_columns(dict(enumerate(given.T)), options=options, has_names=False)
    else:
        table = Table.from_columns({"label": given}, options=options)
    if is_for_steps or (signals is not None and signals.is_long and len(table) == len(rows.table)):
        return table, True
    if len(table) != (count := len(rows.per_example())):
        raise InputError(f"the inputs and the labels differ in length: {count} and {len(table)}")
    return table, False


def _are_for_steps(given: Any, signals: Signals) -> bool:
    """Whether each sequence of an array has as many labels as steps."""
    lengths = signals.frames.lengths
    if signals.is_long or not hasattr(given, "__len__") or len(given) != len(lengths) or lengths.max() == 1:
        return False
    parts = given.to_numpy() if hasattr(given, "columns") else given
    return all(_is_list(part) and len(part) == length for part, length in zip(parts, lengths, strict=True))


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | set | frozenset) or getattr(cell, "ndim", 0) > 0


def _is_list_of_marks(given: Any) -> bool:
    """Rows of one length that hold only 0 and 1."""
    if not isinstance(given, list | tuple) or not all(_is_list(row) and len(row) > 1 for row in given):
        return False
    is_even = len(set(map(len, given))) == 1 and not any(isinstance(row, set | frozenset) for row in given)
    return is_even and all(np.isscalar(cell) and cell in (0, 1) for row in given for cell in row)


def _matrix(table: Table, targets: list[int], classes: Sequence[Label]) -> RowLabels:
    names: list[Label] = [table.names[column] for column in targets]
    if names == list(map(str, range(len(names)))):
        if len(names) < len(classes):
            raise InputError(f"the labels have {len(names)} columns, and the model has {len(classes)} labels")
        names = [*classes, *range(len(classes), len(names))]
    marks = np.empty((len(table), len(targets)), bool)
    for index, column in enumerate(targets):
        texts = as_text(table.columns[column])
        meanings = {text: _MARKS.get(spelling_key(text).lower(), -1) for text in texts.unique()}
        values = texts.replace_strict(meanings).to_numpy()
        if len(wrong := np.flatnonzero(values < 0)):
            place = shown(table, wrong[0], column)
            raise InputError(f"{place} is not 0 or 1, which a column for each label must hold")
        marks[:, index] = values
    places, codes = np.nonzero(marks)
    return RowLabels(Labels(names, codes, table.take(places)), marks.sum(axis=1), "matrix")


def _lists(table: Table, column: int, is_certain: bool) -> list[Sequence[Any]] | None:
    """Each row's labels, if the column shows that a row may have several, or that `is_certain`."""
    cells, separator = table.columns[column], table.options.settled("label_separator")
    if holds_text(cells) and first_row(cells, lambda texts: ~texts.str.contains(_WRITTEN_LIST)) is None:
        return [_written_list(text) for text in as_text(cells)]
    if separator and first_nested(cells) is None:
        return [[part for part in text.split(separator) if part.strip()] for text in as_text(cells)]
    if is_certain or first_nested(cells) is not None:
        return [list(cell) if _is_list(cell) else [cell] for cell in cells.to_list()]
    return None


def _written_list(text: str) -> list[str]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text.strip())
    return [item[1:-1] for item in re.findall(_QUOTED, text)]


def class_weights(asked: str | None, classes: Sequence[Label], truth: np.ndarray) -> np.ndarray:
    """A weight for each class. With several labels a row, it is that of having the label against not."""
    weights = np.ones(len(classes))
    if asked is None:
        return weights
    if asked == "balanced":
        if truth.ndim > 1:
            return (len(truth) - truth.sum(axis=0)).clip(min=1) / truth.sum(axis=0).clip(min=1)
        return len(truth) / len(classes) / np.bincount(truth, minlength=len(classes)).clip(min=1)
    try:
        given = {label: float(weight) for label, weight in json.loads(asked).items()}
        if not all(0 <= weight < np.inf for weight in given.values()):
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            'class_weight is balanced, or labels with numbers of 0 or more, as in {"fraud": 5}; '
            f"not {listing([asked])}"
        ) from None
    for label, number in zip(given, matched(given, list(map(cell_text, classes)), None), strict=True):
        if number is None:
            raise InputError(f"class_weight names {listing([label])}, and the labels are {listing(classes)}")
        weights[number] = given[label]
    return weights
