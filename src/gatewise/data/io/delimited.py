"""Tables in text files, with commas, tabs, semicolons, bars or spaces between their cells."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import polars as pl

from gatewise.data.io import formulas
from gatewise.data.io.files import MAX_FILE_BYTES, TextFile
from gatewise.data.io.grid import (
    SAMPLE_ROWS,
    Row,
    header_index,
    is_number,
    names_any,
    rows_to_table,
    width_of,
)
from gatewise.data.options import ReadOptions
from gatewise.data.table.table import Table
from gatewise.errors import InputError

SEPARATORS = (",", "\t", ";", "|")
_SAMPLE_CHARACTERS = 1 << 22
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?(?=[\r\n])', re.IGNORECASE)


def read_delimited(
    file: TextFile, usual_separator: str, expected: Collection[str], options: ReadOptions, has_texts: bool
) -> Table:
    """Spaces separate cells only in a file of numbers, so never where the caller `has_texts` to find."""
    # The limit is process-wide; the default refuses a text of 128 kB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    start = _first_lines(file)
    if declared := _SEPARATOR_LINE.match(start[0] if start else ""):
        separator = declared[1]
    else:
        fits = {each: _fit(start, each, expected) for each in (usual_separator, *SEPARATORS)}
        separator = max(fits, key=fits.__getitem__)
        is_table = fits[separator][1] and fits[separator][2] > 0.9 and not _has_spaced_cells(start, separator)
        separator = " " if not (has_texts or is_table) and _are_spaced_numbers(start) else separator

    def lines() -> Iterator[str]:
        own = chain(["\n"], islice(file.lines(""), 1, None)) if declared else file.lines("")
        return map(_spaced, own) if separator == " " else own

    rows = (
        _tab_rows(lines, file.source) if separator == "\t" else _quoted_rows(lines(), separator, file.source)
    )
    is_quoted = separator in "\t " or "".join(start).lstrip().startswith('"')
    rows = _with_row_names(rows) if is_quoted else rows
    table = rows_to_table(rows, file.source, "line", expected, options, _text_column)
    names = formulas.unescaped(pl.Series(table.names, dtype=pl.String)).to_list()
    return replace(table, names=names, separator=separator, remarks=file.remarks)


def _text_column(cells: Sequence[str]) -> pl.Series:
    return formulas.unescaped(pl.Series(cells, dtype=pl.String))


def _first_lines(file: TextFile) -> list[str]:
    lines, size = [], 0
    for line in islice(file.lines(""), 10 * SAMPLE_ROWS):
        lines.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return lines


def _sample(lines: Iterable[str], separator: str) -> list[list[str]]:
    return list(
        islice(filter(width_of, csv.reader(lines, delimiter=separator, skipinitialspace=True)), SAMPLE_ROWS)
    )


def _fit(lines: list[str], separator: str, expected: Collection[str]) -> tuple[bool, bool, float]:
    """How well a separator explains the first rows; larger is better."""
    if not (rows := _sample(lines, separator)):
        return False, False, 0.0
    start = header_index(rows, expected)
    header = rows[start]
    # Rows passed over as titles count against it, or commas in the texts could outvote the real header.
    regular = sum(len(row) == len(header) for row in rows[start:]) / len(rows)
    return names_any(header, expected), len(header) > 1, regular


def _spaced(line: str) -> str:
    """NumPy writes its header as a comment."""
    return line.replace("\t", " ").strip().removeprefix("# ") + "\n"


def _has_spaced_cells(lines: list[str], separator: str) -> bool:
    """As where the commas are decimal marks, and spaces stand between the numbers."""
    return separator == "," and any(
        len(parts := cell.split()) > 1 and all(map(is_number, parts)) and not _is_grouped(parts)
        for cell in _sample(lines, separator)[0]
    )


def _is_grouped(parts: Sequence[str]) -> bool:
    return re.fullmatch(r"[+-]?\d{1,3}( \d{3})+([.,]\d*)?", " ".join(parts)) is not None


def _are_spaced_numbers(lines: list[str]) -> bool:
    if not (rows := _sample(map(_spaced, lines), " ")):
        return False
    body = rows[len(rows) // 2 :]
    numbers = sum(map(is_number, chain.from_iterable(body)))
    is_one_column = all(len(row) == 1 or _is_grouped(row) for row in body) and len(rows[0]) != len(body[-1])
    return len(body[-1]) > 1 and 2 * numbers >= sum(map(len, body)) and not is_one_column


def _with_row_names(rows: Iterator[Row]) -> Iterator[Row]:
    """R writes a name before each row, and nothing above those."""
    start = list(islice(rows, SAMPLE_ROWS))
    filled = [index for index, (_, cells) in enumerate(start) if width_of(cells)]
    if len(filled) > 2:
        (position, header), *body = (start[index] for index in filled)
        is_wider = all(len(cells) == len(header) + 1 for _, cells in body)
        is_wider = is_wider and any(width_of(cells) > len(header) for _, cells in body)
        # One name over two cells may be a title, unless the first cell counts the rows.
        are_names = len(header) > 1 or [cells[0] for _, cells in body[:2]] == ["1", "2"]
        if is_wider and are_names and len({cells[0] for _, cells in body}) == len(body):
            start[filled[0]] = position, header if any(map(is_number, header)) else ["", *header]
    return chain(start, rows)


def _tab_rows(lines: Callable[[], Iterator[str]], source: str) -> Iterator[Row]:
    """Many TSV files have no quoting. If every line is a whole row, a stray quote is just a character."""
    widths: set[int] = set()
    has_quotes = False
    for line in lines():
        if (widths or "\t" in line) and not line.isspace():
            widths.add(line.count("\t") + 1)
        has_quotes = has_quotes or '"' in line
    if len(widths) != 1:
        return _quoted_rows(lines(), "\t", source)
    try:
        quoted = _quoted_rows(lines(), "\t", source) if has_quotes else ()
        joined = [(at, len(cells)) for at, cells in quoted if any("\n" in cell for cell in cells)]
    except InputError:
        joined = []
    if joined and {width for _, width in joined} == widths:
        raise InputError(
            f"{source}, line {joined[0][0]}: cannot tell whether this quote is part of the text or "
            "joins the next lines into one cell; remove it, or save the file as CSV"
        )
    split = (line.rstrip("\r\n").split("\t") for line in lines())
    return enumerate((list(map(_unquoted, cells)) for cells in split) if has_quotes else split, 1)


def _unquoted(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _quoted_rows(lines: Iterable[str], separator: str, source: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    position = 1
    try:
        for cells in reader:
            yield position, cells
            position = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {position}: a quote opens a cell and does not close at its end; "
            'put the whole cell in quotes and write "" for each quote inside it'
        ) from error
