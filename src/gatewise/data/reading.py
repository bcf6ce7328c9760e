"""The one way in: a path, a data frame or Python's own containers become a `Table`."""

import gc
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gatewise.data.io import lines
from gatewise.data.io.delimited import read_delimited
from gatewise.data.io.files import JSON_SUFFIXES, WORKBOOK_SUFFIXES, TextFile, is_folder, is_path, suffix_of
from gatewise.data.io.folder import read_folder
from gatewise.data.io.records import from_records, read_json
from gatewise.data.io.workbook import read_workbook
from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.table.columns import ID_NAMES
from gatewise.data.table.table import Table, listing, name_key
from gatewise.data.table.time_columns import is_time_name
from gatewise.errors import InputError

_OTHER_TASKS = {".ts": "a model of sensor readings", ".tsf": "a forecaster"}


def is_tabular(data: Any) -> bool:
    """Whether it has named columns, or is a path."""
    return is_path(data) or isinstance(data, Mapping | Table) or hasattr(data, "columns")


def read_table(
    data: Any, expected: Collection[str] = (), options: ReadOptions = NO_OPTIONS, has_texts: bool = False
) -> Table:
    """Reads a path, a polars or pandas frame, a dict of columns, a list of dicts or a list of texts.

    `expected` holds column names that the caller hopes for; they tell a header from a title above it.
    Where the caller knows that the data `has_texts`, a `.txt` file may hold one on each line.
    """
    if isinstance(data, Table):
        return data
    if is_folder(data):
        return read_folder(Path(data), options)
    if is_path(data):
        return replace(_read_file(Path(data), expected, options, has_texts), folder=Path(data).parent)
    if isinstance(data, Mapping):
        return Table.from_columns(data, options=options)
    if hasattr(data, "columns"):
        if len(set(data.columns)) < len(data.columns):
            raise InputError(f"the data frame repeats a column name: {listing(list(data.columns))}")
        return Table.from_columns(
            index_columns(data) | {name: data[name] for name in data.columns}, options=options
        )
    if not np.iterable(data) or isinstance(data, bytes):
        raise InputError(f"expected a path, a data frame or a list, not {type(data).__name__}")
    rows = data if hasattr(data, "shape") else list(data)
    if isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
        return from_records(rows, options)
    return Table.from_columns({"text": rows}, has_names=False, options=options)


def index_columns(data: Any) -> dict[str, Any]:
    """pandas keeps a series' times, and often its ids, in the index."""
    index: Any = getattr(data, "index", None)
    found = {}
    for level in map(index.get_level_values, range(index.nlevels)) if hasattr(index, "nlevels") else ():
        kind, name = type(level).__name__, str(level.name or "")
        if kind in ("DatetimeIndex", "PeriodIndex"):
            found[name or "ds"] = level.to_timestamp() if kind == "PeriodIndex" else level
        elif is_time_name(name) or (index.nlevels > 1 and name_key(name) in set().union(*ID_NAMES)):
            found[name] = level
    return found


@contextmanager
def _without_collection() -> Iterator[None]:
    """Rows hold no cycles, and the collector's passes over them would take longer than the reading."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def _read_file(path: Path, expected: Collection[str], options: ReadOptions, has_texts: bool) -> Table:
    suffix = suffix_of(path)
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, expected, options)
    if suffix in _OTHER_TASKS:
        raise InputError(f"{path} is in a format that only {_OTHER_TASKS[suffix]} reads")
    file = TextFile(path, options)
    if suffix in JSON_SUFFIXES:
        return read_json(file, options)
    if suffix not in (".csv", ".tsv"):
        start = lines.first_lines(file)
        if lines.is_fasttext(start):
            return lines.read_fasttext(file, options)
        if has_texts and suffix == ".txt" and not lines.is_table(file, start, expected, options):
            return lines.read_lines(file, options)
    return read_delimited(file, "," if suffix == ".csv" else "\t", expected, options, has_texts)
