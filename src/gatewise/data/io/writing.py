"""Writes a table, block by block, in the format that a file's suffix names. Users' text stays text."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any

import polars as pl

from gatewise.data.io import formulas
from gatewise.data.io.files import suffix_of
from gatewise.data.table.cells import as_text, cell_text, column_of
from gatewise.data.table.table import Table, distinct_names
from gatewise.errors import InputError
from gatewise.outputs import StrPath, check_output

_BLOCK_CELLS = 1 << 15
_TIME_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}
# Excel has no earlier dates, and takes 1900 for a leap year.
_FIRST_DATE = (1900, 3)


def check_table_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    check_output(path, inputs)
    if suffix_of(path) not in _ENCODERS:
        raise InputError(f"cannot tell the format of {path}; end its name with one of {', '.join(_ENCODERS)}")


def table_chunks(parts: Iterable[Table], path: StrPath | None) -> Iterator[bytes]:
    """The parts of one table, in the format that the suffix of `path` names; CSV without a path."""
    blocks = (block for part in parts for block in part.blocks(max(256, _BLOCK_CELLS // len(part.names))))
    return _ENCODERS[suffix_of(path) or ".csv"](blocks)


def _delimited(blocks: Iterable[Table], separator: str = ",") -> Iterator[bytes]:
    def quoted(column: pl.Series) -> pl.Series:
        texts = as_text(column)
        if column.dtype.is_numeric():
            return texts
        texts = formulas.escaped(texts)
        needs_quotes = texts.str.contains(f'[{separator}"\r\n]|^ ')
        return ('"' + texts.str.replace_all('"', '""') + '"').zip_with(needs_quotes, texts)

    for number, block in enumerate(blocks):
        if not number:
            yield (separator.join(quoted(column_of(block.names))) + "\r\n").encode()
        frame = pl.DataFrame({str(index): quoted(column) for index, column in enumerate(block.columns)})
        yield frame.write_csv(
            include_header=False, separator=separator, line_terminator="\r\n", quote_style="never"
        ).encode()


def _rows(block: Table) -> Iterator[tuple[Any, ...]]:
    """A time that has a zone becomes text, since a workbook knows of none."""
    columns = (as_text(own) if getattr(own.dtype, "time_zone", None) else own for own in block.columns)
    return zip(*(column.to_list() for column in columns), strict=True)


def _utf8(text: str) -> bytes:
    # JSON input can hold half of a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="backslashreplace")


def _json_lines(blocks: Iterable[Table]) -> Iterator[bytes]:
    def text(cell: Any) -> str:
        return as_text(column_of([cell]))[0] if isinstance(cell, timedelta) else str(cell)

    encode = json.JSONEncoder(ensure_ascii=False, default=text).encode
    for block in blocks:
        names = distinct_names(block.names)
        yield _utf8("".join(encode(dict(zip(names, row, strict=True))) + "\n" for row in _rows(block)))


def _workbook(blocks: Iterable[Table]) -> Iterator[bytes]:
    import xlsxwriter

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
        settings = {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": folder}
        with xlsxwriter.Workbook(file, settings) as workbook:
            sheet, row = workbook.add_worksheet(), 0
            styles = {kind: workbook.add_format({"num_format": own}) for kind, own in _TIME_FORMATS.items()}
            for block in blocks:
                if not row:
                    _start_sheet(sheet, block)
                for index, cells in enumerate(_rows(block)):
                    row += 1
                    if any(
                        _write_cell(sheet, row, column, cell, styles) for column, cell in enumerate(cells)
                    ):
                        raise InputError(
                            f"{block.where(index)}: does not fit a worksheet (32,767 characters a cell, "
                            "1,048,576 rows); write CSV or JSON Lines instead"
                        )
        file.seek(0)
        yield from iter(partial(file.read, 1 << 20), b"")


def _start_sheet(sheet: Any, block: Table) -> None:
    for column, (name, cells) in enumerate(zip(block.names, block.columns, strict=True)):
        _write_cell(sheet, 0, column, name, {})
        if cells.dtype.is_temporal():
            # A date that does not fit its column shows as ####.
            sheet.set_column(column, column, 19)


def _write_cell(sheet: Any, row: int, column: int, cell: Any, styles: dict[type, Any]) -> int:
    """Returns 0 unless it does not fit."""
    kind = type(cell)
    if cell is None:
        return 0
    if kind is bool:
        return sheet.write_boolean(row, column, cell)
    # Excel keeps 15 digits of a number, so a longer id is written as text.
    if kind is float or (kind is int and abs(cell) < 10**15):
        return sheet.write_number(row, column, _Exact(cell))
    if kind in styles and not (isinstance(cell, date) and (cell.year, cell.month) < _FIRST_DATE):
        return sheet.write_datetime(row, column, cell, styles[kind])
    text = _utf8(cell_text(cell)).decode()
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take this for its own markup, and write it as it is.
        return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    return sheet.write_string(row, column, text)


class _Exact(float):
    """XlsxWriter formats a number to 16 digits, and some need 17."""

    def __format__(self, _: str) -> str:
        return repr(float(self)).removesuffix(".0")


_ENCODERS: dict[str, Callable[[Iterable[Table]], Iterator[bytes]]] = {
    ".csv": _delimited,
    ".tsv": partial(_delimited, separator="\t"),
    ".txt": partial(_delimited, separator="\t"),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".xlsx": _workbook,
}
