"""Finds the header among the rows of a file or a sheet, and gathers the rest into columns."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.options import ReadOptions
from gatewise.data.table.cells import ColumnBuilder, TextStore, as_text, column_of, holds_text
from gatewise.data.table.table import Table, check_size, compact_positions, listing, name_key
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

#: A row's position, and its cells. An empty cell is None or a text of white space.
Row = tuple[int, Sequence[Any]]
SAMPLE_ROWS = 200
_MOST_TITLES_OVER_ONE_COLUMN = 4
_BLOCK_CELLS = 1 << 15
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d([eE][+-]?\d+)?\s*")


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def is_number(cell: Any) -> bool:
    return _NUMBER.fullmatch(cell) is not None if isinstance(cell, str) else isinstance(cell, int | float)


def width_of(cells: Sequence[Any]) -> int:
    """The number of cells, leaving out the empty ones with which spreadsheets pad a row."""
    width = len(cells)
    while width and not is_filled(cells[width - 1]):
        width -= 1
    return width


def names_any(cells: Iterable[Any], expected: Collection[str]) -> bool:
    return not set(map(name_key, expected)).isdisjoint(name_key(each) for each in cells if type(each) is str)


def header_index(rows: Sequence[Sequence[Any]], expected: Collection[str]) -> int:
    """Among filled rows, the first that names an expected column or is too full to be a title."""
    counts, widths = [sum(map(is_filled, row)) for row in rows], list(map(width_of, rows))
    usual_count = max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]
    for index, row in enumerate(rows[:_MOST_TITLES_OVER_ONE_COLUMN]):
        if counts[index] > 1:
            break
        if usual_count == 1 and names_any(row, expected):
            return index
    for index, row in enumerate(rows):
        # pandas heads a single column with ",name": one cell, but as wide as the rows below.
        is_title = 2 * counts[index] <= usual_count and all(
            widths[index] < below for below in widths[index + 1 :] if below >= usual_count
        )
        if not is_title or names_any(row, expected) or sum(map(is_number, row)) > 1:
            return index
    return 0


def rows_to_table(
    rows: Iterator[Row],
    source: str,
    unit: str,
    expected: Collection[str],
    options: ReadOptions,
    as_column: Callable[[Sequence[Any]], pl.Series],
) -> Table:
    """Leaves out titles above the header, empty rows and empty columns."""
    start: list[Row] = []
    filled: list[Row] = []
    for row in rows:
        start += [row] if filled or width_of(row[1]) else []
        filled += [row] if width_of(row[1]) else []
        if len(filled) == SAMPLE_ROWS:
            break
    if not filled:
        raise InputError(f"{source} is empty")
    index = 0 if options.header == "no" else header_index([cells for _, cells in filled], expected)
    for position, cells in filled[:index]:
        title = listing(cells[: width_of(cells)])
        log.info("%s, %s %d: read as a title above the header: %s", source, unit, position, title)
    position, cells = filled[index]
    if options.header == "no":
        cells = [*cells, *[None] * (max(len(own) for _, own in filled) - len(cells))]
    body = _Body(source, unit, cells, options.header != "no" and not any(map(is_number, cells[1:])))
    columns = body.columns(chain((row for row in start if row[0] > position), rows), as_column)
    used = [place for place, column in enumerate(columns) if is_filled(cells[place]) or _has_cells(column)]
    table = Table(
        [as_text(column_of([cells[place]]))[0].strip() for place in used],
        [columns[place] for place in used],
        source,
        compact_positions(np.frombuffer(body.positions, np.int32)),
        unit,
        (position, [cells[place] for place in used]),
        options=options,
    )
    table = body.with_empty_rows(table) if len(used) == 1 else table
    if options.header is None:
        return table
    return table.with_header_as_data() if options.header == "no" else replace(table, header=None)


class _Body:
    """The rows under a header."""

    def __init__(self, source: str, unit: str, header: Sequence[Any], has_names: bool) -> None:
        self._source, self._unit, self._width = source, unit, len(header)
        self._header = header if has_names and width_of(header) > 1 else None
        self.positions, self._empty, self._last_quoted = array("i"), array("i"), 0

    def columns(
        self, rows: Iterator[Row], as_column: Callable[[Sequence[Any]], pl.Series]
    ) -> list[pl.Series]:
        store, whole = TextStore(), self._whole(rows)
        builders = [ColumnBuilder(store) for _ in range(self._width)]
        while block := list(islice(whole, max(256, _BLOCK_CELLS // self._width))):
            check_size(len(self.positions), self._width, self._source)
            for builder, cells in zip(builders, zip(*block, strict=True), strict=True):
                builder.add(as_column(cells))
        return [builder.finish() for builder in builders]

    def _whole(self, rows: Iterator[Row]) -> Iterator[Sequence[Any]]:
        width = self._width
        for position, cells in rows:
            if not (cells and is_filled(cells[0])) and not width_of(cells):
                self._empty.append(position)
                self._last_quoted = position if cells == [""] else self._last_quoted
                continue
            if len(cells) != width:
                if (own := width_of(cells)) > width:
                    raise InputError(
                        f"{self._source}, {self._unit} {position}: {own} cells under a header of {width}; "
                        "put quotes around a text that holds the separator, or if there is no header, "
                        "give --header no"
                    )
                cells = [*cells[:width], *[None] * (width - len(cells))]
            if cells == self._header:
                raise InputError(
                    f"{self._source}, {self._unit} {position}: repeats the header; "
                    "remove it, or if there is no header, give --header no"
                )
            self.positions.append(position)
            yield cells

    def with_empty_rows(self, table: Table) -> Table:
        """In a single column, an empty row is an empty value. Only blank lines at the end are padding."""
        empty = np.frombuffer(self._empty, np.int32)
        empty = empty[empty <= max(self._last_quoted, self.positions[-1] if self.positions else 0)]
        if not len(empty):
            return table
        positions = np.append(table.positions, empty).astype(np.int32)
        rows = pl.Series(np.argsort(positions))
        cells = table.columns[0].gather(rows.set(rows >= len(table), None))
        return replace(table, columns=[cells], positions=compact_positions(np.sort(positions)))


def _has_cells(column: pl.Series) -> bool:
    if holds_text(column):
        return as_text(column.unique()).str.strip_chars().ne("").any()
    return column.null_count() < len(column)
