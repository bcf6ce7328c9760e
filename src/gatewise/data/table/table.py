"""A table of named columns that remembers where each row came from, for messages."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.table.cells import as_text, column_of, holds_text, joined
from gatewise.errors import InputError

MAX_CELLS = 200_000_000
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class Table:
    """Cells of delimited files are texts; those of workbooks, JSON and data frames keep their types."""

    names: list[str]
    columns: list[pl.Series]
    source: str
    positions: range | np.ndarray
    position_unit: str = "row"
    #: The position and the cells of the row of names, if that might be a first row of data instead.
    header: tuple[int, Sequence[Any]] | None = None
    #: False where the names are made up, as for an array or a file without a header.
    has_names: bool = True
    separator: str | None = None
    #: What the paths in its cells start from.
    folder: Path = Path()
    #: What else the user should hear of how it was read, such as its encoding.
    remarks: tuple[str, ...] = ()
    options: ReadOptions = NO_OPTIONS

    @classmethod
    def from_columns(cls, columns: Mapping[Any, Iterable[Any]], **fields: Any) -> "Table":
        """Rows are counted from 0, as Python indexes them."""
        cells = [_column(name, column) for name, column in columns.items()]
        heights = {len(column) for column in cells}
        if len(heights) > 1:
            sizes = ", ".join(f"{name} has {len(each)}" for name, each in zip(columns, cells, strict=True))
            raise InputError(f"the columns of the data differ in length: {sizes}")
        rows = range(max(heights, default=0))
        return cls([str(name) for name in columns], cells, "the data", rows, "index", **fields)

    def __len__(self) -> int:
        return len(self.positions)

    def where(self, row: int) -> str:
        return f"{self.source}, {self.position_unit} {self.positions[row]}"

    def find(self, name: str) -> int | None:
        """The column of this name. Letter case, spaces and underscores count only to settle a tie."""
        key = name_key(f"column {name}" if name.strip().isdecimal() and not self.has_names else name)
        alike = [index for index, own in enumerate(self.names) if name_key(own) == key]
        matches = [index for index in alike if self.names[index] == name] or alike
        if len(matches) > 1:
            raise InputError(f"{self.source} has {len(matches)} columns named {name!r}; rename all but one")
        return matches[0] if matches else None

    def require(self, name: str) -> int:
        index = self.find(name)
        if index is None:
            raise InputError(f"{self.source} has no column {name!r}; its columns are {listing(self.names)}")
        return index

    def texts(self, column: int) -> pl.Series:
        return as_text(self.columns[column])

    def sample(self, column: int) -> pl.Series:
        """Texts from all over a column, in order."""
        return as_text(self.columns[column].gather_every(len(self) // _SAMPLE_ROWS + 1))

    def require_rows(self) -> "Table":
        if not len(self):
            raise InputError(f"{self.source} has no rows of data")
        return self

    def select(self, columns: Sequence[int]) -> "Table":
        names, cells = [self.names[each] for each in columns], [self.columns[each] for each in columns]
        return replace(self, names=names, columns=cells, header=None)

    def take(self, rows: np.ndarray) -> "Table":
        own = self.positions
        positions = own.start + rows * own.step if isinstance(own, range) else own[rows]
        return replace(self, columns=[column.gather(rows) for column in self.columns], positions=positions)

    def rows(self, start: int, stop: int) -> "Table":
        cells = [column[start:stop] for column in self.columns]
        return replace(self, columns=cells, positions=self.positions[start:stop])

    def blocks(self, size: int) -> Iterator["Table"]:
        """At least one, so that a table without rows still shows its names."""
        return (self.rows(start, start + size) for start in range(0, max(1, len(self)), size))

    def with_header_as_data(self) -> "Table":
        assert self.header is not None
        position, cells = self.header
        return replace(
            self,
            names=numbered_names(len(cells)),
            columns=[
                joined([column_of([cell]), rest]) for cell, rest in zip(cells, self.columns, strict=True)
            ],
            positions=compact_positions(np.append(position, self.positions)),
            header=None,
            has_names=False,
        )

    def with_columns(self, added: Mapping[str, Iterable[Any]]) -> "Table":
        """Appends columns. A name that is taken gains an underscore, so nothing is overwritten."""
        names = distinct_names([*self.names, *added])
        return replace(self, names=names, columns=[*self.columns, *map(column_of, added.values())])


def concatenated(tables: Iterable[Table]) -> Table:
    """Blocks of one table, end to end."""
    parts = list(tables)
    columns = [joined(own) for own in zip(*(part.columns for part in parts), strict=True)]
    return replace(parts[0], columns=columns, positions=np.concatenate([part.positions for part in parts]))


def compact_positions(positions: np.ndarray) -> range | np.ndarray:
    """Ascending positions, as a range if none is left out."""
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def check_size(rows: int, columns: int, source: str) -> None:
    """A small file of mostly absent cells could otherwise fill the memory."""
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} cells, past the limit of {MAX_CELLS:,} cells"
        )


def shown(table: Table, row: int, column: int) -> str:
    """The start of a message about one cell."""
    text = as_text(table.columns[column].slice(int(row), 1))[0]
    return f"{table.where(row)}: {listing([text])} in column {table.names[column]!r}"


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def numbered_names(count: int) -> list[str]:
    return [f"column {number}" for number in range(1, count + 1)]


def distinct_names(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def listing(values: Sequence[Any], most: int = 8) -> str:
    """Users' values for a message: quoted, shortened and on one line."""
    shown = [repr(text if len(text) <= 40 else text[:37] + "...") for text in map(str, values[:most])]
    return ", ".join(shown) + (f" and {len(values) - most} more" if len(values) > most else "")


def first_nested(column: pl.Series) -> int | None:
    """The first row that holds several values, such as a list or a row of an array."""
    if holds_text(column) or not (column.dtype.is_nested() or column.dtype == pl.Object):
        return None
    cells = enumerate(column.to_list())
    return next(
        (row for row, cell in cells if isinstance(cell, Iterable) and not isinstance(cell, str)), None
    )


def _column(name: Any, cells: Any) -> pl.Series:
    if isinstance(cells, str | bytes | Mapping) or not np.iterable(cells):
        raise InputError(f"{name} must be a list with a value for each row, not {type(cells).__name__}")
    if not isinstance(cells, pl.Series) and hasattr(cells, "shape"):
        # A frame yields its names, and pandas is slow to yield its cells.
        is_native = isinstance(getattr(cells, "dtype", np.dtype("O")), np.dtype)
        if hasattr(cells, "to_numpy") and is_native:
            cells = cells.to_numpy()
        elif hasattr(cells, "numpy"):
            cells = cells.numpy(force=True)
        if len(cells.shape) == 2 and cells.shape[1] == 1:
            cells = cells[:, 0]
    return column_of(cells)
