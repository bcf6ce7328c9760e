"""The table in a workbook, with its numbers, dates and durations in their own types."""

import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from xml.etree import ElementTree

import polars as pl
import python_calamine as calamine

from gatewise.data.io.files import MAX_FILE_BYTES, read_bytes
from gatewise.data.io.grid import SAMPLE_ROWS, Row, rows_to_table, width_of
from gatewise.data.options import ReadOptions
from gatewise.data.table.cells import column_of
from gatewise.data.table.table import Table, listing
from gatewise.errors import InputError
from gatewise.outputs import StrPath

# A sheet is loaded as one rectangle, which may be this large, or this many times its filled cells.
_ANY_AREA, _MOST_AREA_A_CELL = 2_000_000, 20
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^>]*(?<!/)>(?!</)""")
_DAMAGE = (calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError, EOFError)


def read_workbook(path: StrPath, expected: Collection[str], options: ReadOptions) -> Table:
    content, source = read_bytes(path), str(path)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        if archive and sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(
                f"{source} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB for a file"
            )
        with calamine.load_workbook(io.BytesIO(content)) as workbook:
            sheets = {}
            for name in _candidates(workbook, source, options):
                if archive and "xl/workbook.xml" in archive.namelist():
                    _check_area(archive, name, source)
                sheets[name] = workbook.get_sheet_by_name(name, load_merged_cells=False)
    except _DAMAGE as error:
        raise InputError(f"{source} is not a readable workbook: {str(error).splitlines()[0]}") from error
    name = _with_the_table(sheets, source, options)
    table = rows_to_table(_rows(sheets[name]), source, "row", expected, options, _typed_column)
    return replace(table, remarks=(f"from the sheet {name!r}",) * (len(sheets) > 1))


def _candidates(workbook: calamine.CalamineWorkbook, source: str, options: ReadOptions) -> list[str]:
    sheets = [each for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    if options.sheet is None:
        return [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
    if named := [each.name for each in sheets if each.name.casefold() == options.sheet.casefold()]:
        return named
    raise InputError(
        f"{source} has no sheet {options.sheet!r}, only {listing([each.name for each in sheets])}"
    )


def _with_the_table(sheets: dict[str, Any], source: str, options: ReadOptions) -> str:
    widths = {
        name: list(islice(filter(None, (width_of(cells) for _, cells in _rows(sheet))), SAMPLE_ROWS))
        for name, sheet in sheets.items()
    }
    filled = [name for name in sheets if widths[name]]
    if not filled:
        raise InputError(f"{source} has no visible sheet with data")
    # Beside a sheet with several columns, one that only has lines of text is a cover or notes.
    tables = [name for name in filled if sum(width > 1 for width in widths[name]) > 1] or filled
    tables = [name for name in tables if name == options.settled("sheet")] or tables
    if len(tables) > 1:
        raise InputError(f"{source} has data on the sheets {listing(tables)}; name one with --sheet")
    return tables[0]


def _rows(sheet: Any) -> Iterator[Row]:
    """An error such as #DIV/0! stays as its text."""
    rows = sheet.iter_rows(preserve_errors=True, empty_as_none=True) if sheet.height else ()
    for number, cells in enumerate(rows, 1):
        yield number, [_plain(cell) for cell in cells]


def _plain(cell: Any) -> Any:
    if type(cell) is float and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return cell.value if type(cell) is calamine.CellError else cell


def _typed_column(cells: Sequence[Any]) -> pl.Series:
    return column_of([None if cell == "" else cell for cell in cells])


def _check_area(archive: zipfile.ZipFile, name: str, source: str) -> None:
    """Goes by the cells themselves, since the size that a sheet declares may be wrong or absent."""
    count, last_row, last_column, rest = 0, 0, b"A", b""
    with archive.open(_part_of(archive, name)) as part:
        while whole := rest + (block := part.read(1 << 20)):
            # A tag may go on in the next block.
            cut = whole.rfind(b"<", -1000) if block else -1
            whole, rest = (whole, b"") if cut < 0 else (whole[:cut], whole[cut:])
            if cells := _FILLED_CELL.findall(whole):
                letters, rows = zip(*cells, strict=True)
                count, last_row = count + len(cells), max(last_row, *map(int, set(rows)))
                last_column = max(last_column, *set(letters), key=lambda own: (len(own), own))
    from xlsxwriter.utility import xl_cell_to_rowcol

    width = xl_cell_to_rowcol(f"{last_column.decode()}1")[1] + 1
    if last_row * width > max(_ANY_AREA, _MOST_AREA_A_CELL * count):
        raise InputError(
            f"{source}: the sheet {name!r} has only {count:,} cells, and reaches column "
            f"{last_column.decode()} and row {last_row:,}; delete the stray cell, or use --sheet"
        )


def _part_of(archive: zipfile.ZipFile, name: str) -> str:
    """Where the archive keeps a sheet's XML."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    keys = {each.get("name"): value for each in sheets for key, value in each.items() if key.endswith("}id")}
    target = {link.get("Id"): link.get("Target", "") for link in links}[keys[name]]
    path = posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")
    return {own.lower(): own for own in archive.namelist()}[path.lower()]
