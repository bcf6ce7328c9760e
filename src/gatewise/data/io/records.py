"""Tables from JSON files, and from Python's lists of dicts."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gatewise.data.io.files import TextFile
from gatewise.data.options import ReadOptions
from gatewise.data.table.cells import ColumnBuilder, TextStore, column_of
from gatewise.data.table.table import Table, check_size, compact_positions, name_key
from gatewise.errors import InputError

_BLOCK_RECORDS = 4096
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_BETWEEN = re.compile(r"\s*([,\]]?)\s*")


def read_json(file: TextFile, options: ReadOptions) -> Table:
    """One object on each line, or one array of objects."""
    is_array = next((line for line in file.lines() if not line.isspace()), "").lstrip().startswith("[")
    unit, positions = "record" if is_array else "line", array("i")

    def objects() -> Iterator[Mapping[str, Any]]:
        for position, record in _items(file) if is_array else _lines(file):
            if not isinstance(record, dict):
                raise InputError(
                    f'{file.source}, {unit} {position}: expected an object, like {{"text": "..."}}'
                )
            positions.append(position)
            yield record

    table = from_records(objects(), options, file.source)
    rows = compact_positions(np.frombuffer(positions, np.int32))
    return replace(table, positions=rows, position_unit=unit, remarks=file.remarks)


def from_records(
    records: Iterable[Mapping[Any, Any]], options: ReadOptions, source: str = "the data"
) -> Table:
    """A key that a record spells in another letter case still belongs to its column."""
    builders: dict[Any, ColumnBuilder] = {}
    spellings: dict[Any, list[Any]] = {}
    store, count, remaining = TextStore(), 0, iter(records)
    while block := list(islice(remaining, _BLOCK_RECORDS)):
        known = {name for own in spellings.values() for name in own}
        firsts = {name_key(str(name)): name for name in reversed(spellings)}
        for name in dict.fromkeys(name for record in block for name in record if name not in known):
            first = firsts.setdefault(name_key(str(name)), name)
            if first == name or any(first in record and name in record for record in block):
                first, spellings[name], builders[name] = name, [], ColumnBuilder(store, count)
                check_size(count + len(block), len(builders), source)
            spellings[first].append(name)
        count += len(block)
        check_size(count, len(builders), source)
        for first, (name, *others) in spellings.items():
            cells = [record.get(name) for record in block]
            for other in others:
                cells = [record.get(other, cell) for record, cell in zip(block, cells, strict=True)]
            builders[first].add(column_of(cells))
    columns = [builder.finish() for builder in builders.values()]
    return Table(list(map(str, builders)), columns, source, range(count), "index", options=options)


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        try:
            if not line.isspace():
                yield number, _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise _invalid(file, number, error) from error


def _items(file: TextFile) -> Iterator[tuple[int, Any]]:
    """One at a time: as Python's objects, a whole array takes many times its size."""
    text, number = file.text(), 0
    try:
        between = _BETWEEN.match(text, text.index("[") + 1)
        while between and between[1] == "," * (number > 0):
            record, end = _DECODER.raw_decode(text, between.end())
            between, number = _BETWEEN.match(text, end), number + 1
            yield number, record
        if between and (between[1] != "]" or between.end() < len(text)):
            raise json.JSONDecodeError("the array is not closed at the file's end", text, between.start(1))
    except (ValueError, RecursionError) as error:
        raise _invalid(file, getattr(error, "lineno", 1), error) from error


def _invalid(file: TextFile, line: int, error: Exception) -> InputError:
    return InputError(f"{file.source}, line {line}: not valid JSON ({getattr(error, 'msg', error)})")
