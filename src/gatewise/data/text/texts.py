"""Finds the text and answer columns of a table, or says which option names them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.options import ReadOptions
from gatewise.data.reading import read_table
from gatewise.data.table import columns
from gatewise.data.table.cells import as_text, blocks, is_blank
from gatewise.data.table.table import Table, first_nested, listing
from gatewise.data.table.time_columns import look_like_dates
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

# The features of a text take some hundred times its size.
_BLOCK_BYTES, _MOST_BLOCK_ROWS = 1 << 20, 1 << 15


@dataclass(frozen=True)
class Texts:
    """A column of texts, and the table that holds it."""

    table: Table
    column: int

    def to_list(self) -> list[str]:
        return self.table.texts(self.column).to_list()

    def blocks(self) -> Iterator["Texts"]:
        """Runs of rows that are small enough to work on at once. There is at least one."""
        sizes = [
            as_text(block).str.len_bytes().to_numpy() for _, block in blocks(self.table.columns[self.column])
        ]
        totals = np.cumsum(np.concatenate([[0], *sizes]) + _BLOCK_BYTES // _MOST_BLOCK_ROWS)[1:]
        cuts = np.flatnonzero(np.diff(totals // _BLOCK_BYTES)) + 1
        del sizes, totals
        for start, stop in zip([0, *cuts], [*cuts, len(self.table)], strict=True):
            yield replace(self, table=self.table.rows(start, stop))


def read_answered_texts(
    data: Any,
    options: ReadOptions,
    trained_text: str | None = None,
    trained_targets: Sequence[str] = (),
    role: str | None = "label",
) -> tuple[Texts, list[int]]:
    """The texts, and the columns of their answers. The names that a model learnt from serve if they exist.

    `role` is "label" or "target", as the user knows the answers, or None if they are not in the data.
    """
    asked = [options.target] if isinstance(options.target, str) else options.target or []
    expected = [name for name in (options.text, *asked, trained_text, *trained_targets) if name]
    table = read_table(data, expected or ["text"] * (role is None), options, role is None).require_rows()
    targets: list[int] = []
    if role is None:
        text = _text_column(table, trained_text)
    else:
        if not columns.has_known_name(table, expected) and columns.header_is_data(table):
            table = table.with_header_as_data()
        text, targets = _text_and_answer_columns(table, trained_text, trained_targets, role)
    texts = texts_of(table, text)
    columns.say_read(table, columns.counted(len(table), "row"), {"text": [text], role or "": targets})
    return texts, targets


def has_prose(table: Table) -> bool:
    """Whether one of its columns reads like sentences."""
    samples = map(table.sample, columns.others(table))
    return any(_reads_like_text(sample) and not look_like_dates(sample) for sample in samples)


def read_texts(data: Any, options: ReadOptions, trained: str | None) -> Texts:
    """The rows to predict."""
    expected = [options.text or trained or "text", "text"]
    table = read_table(data, expected, options, has_texts=True)
    if not table.names:
        raise InputError(f"{table.source} is empty")
    if table.header is not None and not columns.has_known_name(table, expected):
        if not columns.header_is_data(table):
            raise InputError(
                f"{table.source} has no column {expected[0]!r}, only {listing(table.names)}; "
                "name the text column with --text, or if that is a row of data, give --header no"
            )
        table = table.with_header_as_data()
    texts = texts_of(table, _text_column(table, trained))
    columns.say_read(table, columns.counted(len(table), "row"), {"text": [texts.column]})
    return texts


def texts_of(table: Table, column: int) -> Texts:
    cells = table.columns[column]
    if (row := first_nested(cells)) is not None:
        raise InputError(
            f"{table.where(row)}: expected a text, not {type(cells.slice(row, 1).to_list()[0]).__name__}"
        )
    if cells.dtype.is_float() and (cells % 1 != 0).any() and table.position_unit == "index":
        raise InputError(f"{table.where(0)}: expected a text, not a number with decimals")
    empty = [start + is_blank(as_text(block)).arg_true().to_numpy() for start, block in blocks(cells)]
    if count := sum(map(len, empty)):
        place = table.where(np.concatenate(empty)[0])
        log.warning("%s: the text is empty (rows like it: %d); they are kept", place, count)
    return Texts(table, column)


def _text_and_answer_columns(
    table: Table, trained_text: str | None, trained: Sequence[str], role: str
) -> tuple[int, list[int]]:
    if len(table.names) < 2:
        raise InputError(
            f"{table.source} needs a text and a {role} column, and has only {listing(table.names)}"
        )

    def usual() -> list[int]:
        names = columns.LABEL_NAMES if role == "label" else columns.TARGET_NAMES
        return [column] if (column := columns.usually_named(table, names, text)) is not None else []

    text = columns.named(table, table.options.text, trained_text)
    targets = columns.all_named(table, table.options.target)
    if not targets and (len(trained) > 1 or (trained and table.find(trained[0]) is not None)):
        targets = list(map(table.require, trained))
    if not targets and not trained:
        targets = usual()
    if text is None:
        text = _text_column(table, None, *targets)
    targets = targets or usual() or [columns.only(table, columns.others(table, text), role, "--target")]
    if text in targets:
        raise InputError(f"column {table.names[text]!r} cannot be both the text and the {role}")
    return text, targets


def _text_column(table: Table, trained: str | None, *targets: int) -> int:
    text = columns.named(table, table.options.text, trained)
    if text is None:
        text = columns.usually_named(table, columns.TEXT_NAMES, *targets)
    if text is not None:
        return text
    others = columns.others(table, *targets)
    if len(others) > 1:
        others = [column for column in others if _reads_like_text(table.sample(column))]
    return columns.only(table, others, "text", "--text")


def _reads_like_text(values: pl.Series) -> bool:
    """Mostly different values, with letters, and longer than a word."""
    wordy = values.filter(values.str.contains(r"\p{L}") & values.str.contains(r"[^!-~]"))
    return 2 * wordy.n_unique() > len(values)
