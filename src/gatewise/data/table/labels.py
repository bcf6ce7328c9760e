"""Class labels: reading them, and the numbering of the classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gatewise.data.table.cells import cell_text, factorised
from gatewise.data.table.spellings import matched, spelling_key, usual_spellings
from gatewise.data.table.table import Table, first_nested, listing
from gatewise.errors import InputError

Label = str | int | float | bool
MAX_CLASSES = 1000
_SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


@dataclass(frozen=True)
class Labels:
    """A label for each row of `table`."""

    distinct: list[Label]
    #: For each row, an index into `distinct`.
    codes: np.ndarray
    table: Table

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> Label:
        return self.distinct[self.codes[row]]

    def where(self, label: Label) -> str:
        """The place of its first row."""
        return self.table.where(int(np.argmax(self.codes == self.distinct.index(label))))


def read_labels(table: Table, column: int) -> Labels:
    cells = table.columns[column]
    if (row := first_nested(cells)) is not None:
        cell = cells.slice(row, 1).to_list()[0]
        kind = (
            f"an array of shape {tuple(cell.shape)}" if hasattr(cell, "shape") else f"a {type(cell).__name__}"
        )
        raise InputError(f"{table.where(row)}: the label is {kind}; give one label for each example")
    codes = factorised(cells)[1]
    firsts = np.unique(codes, return_index=True)[1]
    labels = [_label(cell) for cell in cells.gather(firsts).to_list()]
    for row, label in zip(firsts, labels, strict=True):
        if label == "" or label in _SPREADSHEET_ERRORS:
            raise InputError(
                f"{table.where(row)}: no label in column {table.names[column]!r}; add it or remove the row"
            )
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return Labels(list(numbers), np.array([numbers[label] for label in labels], np.int32)[codes], table)


def _label(cell: Any) -> Label:
    is_number = isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell))
    return cell if is_number else cell_text(cell).strip()


def find_classes(labels: Labels, earlier: Sequence[Label] = ()) -> tuple[list[Label], np.ndarray]:
    """Each class under its most common spelling, in sorted order; and the number of each row's.

    The `earlier` classes come first, and keep their spellings.
    """
    table = labels.table
    order = np.argsort(-np.bincount(labels.codes), kind="stable")
    names = [labels.distinct[index] for index in order]
    if (count := len({spelling_key(name).casefold() for name in names})) <= MAX_CLASSES:
        letter_case = table.options.settled("letter_case")
        usual = usual_spellings(names, letter_case, "label", lambda index: labels.where(names[index]))
        numbers = dict(
            zip(usual, matched([names[each] for each in usual], earlier, letter_case), strict=True)
        )
        new = [index for index, number in numbers.items() if number is None]
        count = len(earlier) + len(new)
    if count > MAX_CLASSES:
        raise InputError(
            f"{table.source} has {count:,} different labels, past the limit of {MAX_CLASSES:,}; "
            "name the label column with --target"
        )
    # As `numpy.unique` orders them, which scikit-learn's scores expect.
    new.sort(key=lambda index: (isinstance(names[index], str), names[index]))
    numbers |= {index: number for number, index in enumerate(new, len(earlier))}
    classes = [*earlier, *(names[index] for index in new)]
    if len(classes) < 2:
        found = f"only the label {listing(classes)}" if classes else "no label"
        raise InputError(f"{table.source} has {found}; training needs at least two")
    of_distinct = np.empty(len(names), np.int64)
    of_distinct[order] = np.array([numbers[index] for index in usual])
    return classes, of_distinct[labels.codes]


def class_numbers(labels: Labels, classes: Sequence[Label]) -> tuple[np.ndarray, list[Label]]:
    """Each row's number, and the labels that are not in `classes`, which are numbered after them."""
    numbers = matched(labels.distinct, classes, labels.table.options.settled("letter_case"))
    unknown: dict[str, tuple[int, Label]] = {}
    for index, label in enumerate(labels.distinct):
        if numbers[index] is None:
            numbers[index] = unknown.setdefault(spelling_key(label), (len(classes) + len(unknown), label))[0]
    return np.array(numbers, np.int64)[labels.codes], [label for _, label in unknown.values()]
