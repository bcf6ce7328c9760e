"""Columns of cells as polars series: built from Python's values, joined, and turned into text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import polars as pl

#: Long columns are worked through in blocks, so that the temporary copies stay small.
BLOCK_ROWS = 1 << 15
WESTERN_DIGITS = dict(zip("٠١٢٣٤٥٦٧٨٩۰۱۲۳۴۵۶۷۸۹", "0123456789" * 2, strict=True))
_TYPES: dict[frozenset[type], Any] = {
    frozenset(): pl.Null,
    frozenset({str}): pl.String,
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
    frozenset({date}): pl.Date,
    frozenset({datetime}): pl.Datetime("us"),
    frozenset({date, datetime}): pl.Datetime("us"),
    frozenset({time}): pl.Time,
    frozenset({timedelta}): pl.Duration("us"),
    frozenset({list}): pl.List(pl.String),
}
_EXACT_TYPES = {str, bool, int, date, time, timedelta, list, tuple, dict, type(None)}
_LARGEST_EXACT_FLOAT = 2**53
_NARROW = 65_000


def column_of(cells: Iterable[Any]) -> pl.Series:
    """In the type that holds all the cells as they are, or else as Python objects. Missing ones are null."""
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biufM":
        wide = {"f": "float64", "M": "datetime64[us]"}.get(cells.dtype.kind, cells.dtype)
        cells = pl.Series(cells.astype(wide, copy=False))
    if isinstance(cells, pl.Series):
        if isinstance(cells.dtype, pl.Categorical | pl.Enum):
            return cells.cast(pl.String)
        return cells.fill_nan(None) if cells.dtype.is_float() else cells
    values = [cell if type(cell) in _EXACT_TYPES else _plain(cell) for cell in cells]
    kinds = frozenset(map(type, values)) - {type(None)}
    # Half of a surrogate pair, a huge whole number and a list of anything but texts need Python's objects.
    with suppress(UnicodeError, OverflowError, TypeError):
        if kinds in _TYPES and _fit_one_type(values, kinds):
            return pl.Series(values, dtype=_TYPES[kinds])
    return pl.Series(values, dtype=pl.Object)


def _fit_one_type(values: list[Any], kinds: frozenset[type]) -> bool:
    if list in kinds:
        return all(type(item) is str for cell in values for item in cell or ())
    return kinds != {int, float} or all(
        abs(cell) < _LARGEST_EXACT_FLOAT for cell in values if type(cell) is int
    )


def _plain(cell: Any) -> Any:
    """Python's own types, with None for each library's way to say "missing"."""
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{type(cell).__name__}[us]")
    if isinstance(cell, np.generic) or getattr(cell, "shape", None) == ():
        cell = cell.item()
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, datetime):
        # As text, each time keeps its own offset from UTC.
        return cell.isoformat(" ") if cell.tzinfo else datetime.combine(cell.date(), cell.time())
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def joined(parts: Sequence[pl.Series]) -> pl.Series:
    """The parts of one column, end to end."""
    kinds = {part.dtype for part in parts if part.dtype != pl.Null}
    if len(kinds) == 2 and any(isinstance(kind, pl.Categorical) for kind in kinds) and pl.String in kinds:
        (stored,) = kinds - {pl.String()}
        # A store of 16-bit numbers may have no room for further texts.
        with suppress(pl.exceptions.ComputeError):
            return pl.concat([part.cast(stored) for part in parts], rechunk=False)
    if len(kinds) > 1:
        return column_of([cell for part in parts for cell in part.to_list()])
    kind = next(iter(kinds), pl.Null)
    if kind == pl.Object:
        return pl.Series([cell for part in parts for cell in part.to_list()], dtype=pl.Object)
    return (
        pl.concat([part.cast(kind) for part in parts], rechunk=False) if parts else pl.Series(dtype=pl.String)
    )


class TextStore:
    """Holds once each text that recurs in a table. A cell is its number, of 16 bits while those last."""

    def __init__(self) -> None:
        self._narrow, self._wide = pl.Categories.random(physical=pl.UInt16), pl.Categories.random()
        #: The narrow numbers in use are at most so many.
        self._count = 0

    def suited_type(self, block: pl.Series, kind: Any) -> Any:
        """For a column's block of texts. `kind` is that of its earlier blocks, or None."""
        if kind is None:
            kind = pl.Categorical(self._narrow) if 2 * block.n_unique() <= len(block) >= 32 else pl.String
        if kind == pl.Categorical(self._narrow):
            self._count = len(self._narrow.to_series()) if self._count + len(block) > _NARROW else self._count
            self._count += len(block)
            return kind if self._count <= _NARROW else pl.Categorical(self._wide)
        return kind


class ColumnBuilder:
    """Gathers a column block by block."""

    def __init__(self, store: TextStore, missing: int = 0) -> None:
        """`missing` rows came before this column's first cell."""
        self._parts = [pl.Series([None] * missing)] if missing else []
        self._store = store
        self._text_type: Any = None

    def add(self, block: pl.Series) -> None:
        if block.dtype == pl.String:
            earlier, self._text_type = self._text_type, self._store.suited_type(block, self._text_type)
            if earlier != self._text_type:
                self._parts = [
                    part.cast(pl.String).cast(self._text_type) if holds_text(part) else part
                    for part in self._parts
                ]
            block = block.cast(self._text_type)
        self._parts.append(block)

    def finish(self) -> pl.Series:
        parts, self._parts = self._parts, []
        return joined(parts)


def holds_text(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.String | pl.Categorical)


def text_series(texts: Sequence[str]) -> pl.Series:
    try:
        return pl.Series(texts, dtype=pl.String)
    except UnicodeError:
        # Python strings may hold half of a surrogate pair; polars' may not.
        return pl.Series([text.encode(errors="replace").decode() for text in texts], dtype=pl.String)


def cell_text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def as_text(column: pl.Series) -> pl.Series:
    """Each cell as a CSV file would hold it; a missing one is empty."""
    kind = column.dtype
    if isinstance(kind, pl.Datetime):
        texts = column.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "%:z" * bool(kind.time_zone))
    elif kind == pl.Time:
        texts = column.dt.to_string("%H:%M:%S%.f")
    elif kind == pl.Duration:
        texts = pl.Series([None if cell is None else _elapsed(cell) for cell in column], dtype=pl.String)
    elif holds_text(column) or kind.is_numeric() or kind in (pl.Date, pl.Null):
        texts = column.cast(pl.String)
    else:
        texts = text_series([cell_text(cell) for cell in column.to_list()])
    return texts.fill_null("")


def _elapsed(length: timedelta) -> str:
    hours, rest = divmod(abs(length), timedelta(hours=1))
    return f"{'-' * (length < timedelta(0))}{hours}:{str(rest)[2:]}"


def blocks(column: pl.Series) -> Iterator[tuple[int, pl.Series]]:
    """Each block with the number of its first row."""
    for start in range(0, len(column), BLOCK_ROWS):
        yield start, column.slice(start, BLOCK_ROWS)


def factorised(column: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct cells as texts, in order of appearance, and for each row the number of its own."""
    if not isinstance(column.dtype, pl.Categorical):
        kind = pl.Categorical(pl.Categories.random())
        column = joined([as_text(block).cast(kind) for _, block in blocks(column)]).cast(kind)
    column = column.fill_null("") if column.has_nulls() else column
    codes = np.empty(len(column), np.int32)
    distinct = joined([block.unique(maintain_order=True) for _, block in blocks(column)] or [column])
    distinct = distinct.unique(maintain_order=True)
    stored = distinct.to_physical().to_numpy()
    numbers = np.zeros(int(stored.max(initial=0)) + 1, np.int32)
    numbers[stored] = np.arange(len(stored))
    for start, block in blocks(column):
        codes[start : start + len(block)] = numbers[block.to_physical().to_numpy()]
    return distinct.cast(pl.String), codes


def first_row(column: pl.Series, condition: Callable[[pl.Series], pl.Series]) -> int | None:
    """The first row whose text meets the condition."""
    for start, block in blocks(column):
        if len(found := condition(as_text(block)).arg_true()):
            return start + found[0]
    return None


def is_blank(texts: pl.Series) -> pl.Series:
    return texts.str.strip_chars() == ""
