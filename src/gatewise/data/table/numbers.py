"""Cells as numbers, in the spellings of spreadsheets around the world."""

from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.table.cells import WESTERN_DIGITS, as_text, blocks, holds_text
from gatewise.data.table.columns import has_numbered_columns
from gatewise.data.table.table import Table, shown
from gatewise.errors import InputError

#: Networks compute in float32, which must hold a sum of such numbers.
MAX_MAGNITUDE = 1e30
MISSING = ["", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"]
# The Arabic decimal separator is never anything else, so it keeps its own mark to the end.
_SPELLINGS = {**WESTERN_DIGITS, "٬": "", "−": "-", "–": "-", "true": "1", "false": "0"}
_MARKS = {"point": ".", "comma": ","}
_OTHER_MARK = {".": ",", ",": "."}
# A unit does not make it text: such a column must be refused, never left out.
_LIKE_A_NUMBER = r"^\p{Sc}? ?[+-]?\p{Sc}?[.,٫]?\d[\d.,٫]*(e[+-]?\d+)? ?[%\p{Sc}]?$"


class NumberReader:
    """Reads columns of a table that all have the same decimal mark.

    With `is_one_quantity`, the columns hold the same thing, as the steps of a wide table do.
    """

    def __init__(self, table: Table, columns: Sequence[int], is_one_quantity: bool = False) -> None:
        self._table = table
        groups = [columns] if is_one_quantity else [[column] for column in columns]
        self._mark = _MARKS.get(table.options.decimal or "") or _decimal_mark(table, groups)

    def __call__(self, column: int) -> np.ndarray:
        """In float64, with NaN for a missing value."""
        numbers = np.empty(len(self._table))
        for start, block in blocks(self._table.columns[column]):
            own = numbers[start : start + len(block)]
            own[:] = _typed_numbers(block)
            if (texts := _written(block)) is not None:
                own[:] = np.where(np.isnan(own), self._parsed(texts, start, column), own)
            if len(huge := np.flatnonzero(np.abs(own) > MAX_MAGNITUDE)):
                place = shown(self._table, start + huge[0], column)
                raise InputError(
                    f"{place} is past the limit of {MAX_MAGNITUDE:g}; leave a missing value empty"
                )
        return numbers

    def _parsed(self, texts: pl.Series, start: int, column: int) -> np.ndarray:
        mark, group = self._mark, _OTHER_MARK[self._mark]
        if mark == "." and (numbers := _plain_numbers(texts)) is not None:
            return numbers.to_numpy()
        texts = _cleaned(texts)
        is_grouped = texts.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?$")
        is_stray = texts.str.contains(group, literal=True) & ~is_grouped
        numbers = texts.str.replace_many({group: "", mark: ".", "٫": "."}).cast(pl.Float64, strict=False)
        if len(wrong := ((numbers.is_null() & ~texts.is_in(MISSING)) | is_stray).arg_true()):
            is_number = is_stray[wrong[0]] and look_like_numbers(texts.slice(wrong[0], 1))
            advice = f"the decimal mark here is {mark!r}" if is_number else "correct it or leave it empty"
            advice += ", or if this row is a second header or holds units, remove it" * (
                start + wrong[0] == 0
            )
            raise InputError(f"{shown(self._table, start + wrong[0], column)} is not a number; {advice}")
        return numbers.to_numpy()


def read_numbers(table: Table, columns: Sequence[int]) -> np.ndarray:
    """(rows, columns), with NaN for a missing value."""
    numbers, read = np.empty((len(table), len(columns))), NumberReader(table, columns)
    for index, column in enumerate(columns):
        numbers[:, index] = read(column)
    return numbers


def look_like_numbers(texts: pl.Series) -> bool:
    """Whether most of these do, so that one mistyped number is an error and not a column of text."""
    texts = _cleaned(texts)
    texts = texts.filter(~texts.is_in(MISSING))
    return 2 * texts.str.contains(_LIKE_A_NUMBER).sum() > len(texts)


def numeric_columns(table: Table, columns: Sequence[int]) -> list[int]:
    def is_numeric(column: int) -> bool:
        cells = table.columns[column]
        if _is_typed(cells):
            return cells.null_count() < len(cells)
        sample = table.sample(column)
        if not (sample != "").any():
            # A sensor that reports seldom may have been missed.
            sample = pl.concat([sample, *(as_text(block).unique().head(5) for _, block in blocks(cells))])
        return look_like_numbers(sample)

    return list(filter(is_numeric, columns))


def with_numbers_as_data(table: Table) -> Table:
    """A first row with a number over each column of numbers is no header."""
    if table.header is None or (has_numbered_columns(table) and len(table.names) > 1):
        return table
    is_number = _cleaned(pl.Series(table.names, dtype=pl.String)).str.contains(_LIKE_A_NUMBER)
    if not is_number.any():
        return table
    columns = numeric_columns(table, range(len(table.names))) if len(table) else range(len(table.names))
    named = [column for column in columns if table.names[column].lower() not in MISSING]
    return table.with_header_as_data() if named and all(is_number[column] for column in named) else table


def _is_typed(cells: pl.Series) -> bool:
    return cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Duration)


def _typed_numbers(block: pl.Series) -> Any:
    """Those of the cells that are numbers already, which no decimal mark concerns. A duration is seconds."""
    if block.dtype == pl.Duration:
        return block.dt.total_microseconds().cast(pl.Float64).to_numpy() / 1e6
    if block.dtype == pl.Object:
        return [_float(cell) if isinstance(cell, Number) else np.nan for cell in block.to_list()]
    return block.cast(pl.Float64).to_numpy() if _is_typed(block) else np.nan


def _float(number: Any) -> float:
    return np.inf if isinstance(number, complex) or abs(number) > 1e300 else float(number)


def _written(block: pl.Series) -> pl.Series | None:
    """The texts of the other cells."""
    if block.dtype == pl.Object:
        block = pl.Series([None if isinstance(c, Number) else c for c in block.to_list()], dtype=pl.Object)
    return as_text(block) if holds_text(block) or not _is_typed(block) else None


def _plain_numbers(texts: pl.Series) -> pl.Series | None:
    """Most files hold only these, which need no cleaning."""
    numbers = texts.cast(pl.Float64, strict=False)
    return numbers if numbers.null_count() == (texts == "").sum() else None


def _cleaned(texts: pl.Series) -> pl.Series:
    texts = texts.str.normalize("NFKC").str.to_lowercase().str.replace_many(_SPELLINGS)
    texts = texts.str.replace_all(r"\p{Cf}", "").str.strip_chars()
    texts = texts.str.replace(r"^\((.+)\)$", "-$1").str.replace(r"^([\d.,]+)-$", "-$1")
    is_spaced = texts.str.contains(r"^[+-]?\d{1,3}([\s'’]\d{3})+([.,]\d*)?$")
    return texts.str.replace_all(r"[\s'’]", "").zip_with(is_spaced, texts) if is_spaced.any() else texts


def _cleaned_blocks(table: Table, columns: Sequence[int]) -> Iterator[tuple[int, int, pl.Series]]:
    for column in columns:
        for start, block in blocks(table.columns[column]):
            if (texts := _written(block)) is not None:
                yield column, start, _cleaned(texts) if _plain_numbers(texts) is None else texts


def _decimal_mark(table: Table, groups: Sequence[Sequence[int]]) -> str:
    """The one that some number proves. A number such as 1,234 proves neither, and may need it."""
    doubt = None
    for group in groups:
        has_whole, point = False, None
        for column, start, texts in _cleaned_blocks(table, group):
            unclear = {mark: texts.str.contains(rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$") for mark in ".,"}
            votes = {mark: _proofs(texts.filter(~unclear[mark]), mark) for mark in ".,"}
            if any(votes.values()):
                return max(votes, key=votes.__getitem__)
            rows = {mark: (start + own.arg_true()[0], column) for mark, own in unclear.items() if own.any()}
            doubt, point = doubt or rows.get(","), point or rows.get(".")
            has_whole = has_whole or texts.str.contains(r"^[+-]?[1-9]\d{0,2}$").any()
        # Spreadsheets write semicolons where points group thousands, and 998 then 1.001 is no decimal style.
        if point and (has_whole or table.separator == ";" or _shows_decimal_commas(table)):
            doubt = doubt or point
    settled = table.options.settled("decimal")
    if doubt and not settled:
        raise InputError(
            f"{shown(table, *doubt)} may have a decimal mark or a thousands separator; "
            "name the decimal mark with --decimal point or --decimal comma"
        )
    return _MARKS[settled or "point"]


def _shows_decimal_commas(table: Table) -> bool:
    """Whether some column has such numbers, or the dates with dots that go with them."""
    sign = r"^\s*(-?[0-9]+,[0-9]{1,2}\s*$|[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{4}\b)"
    return any(as_text(cells.head(20)).str.contains(sign).any() for cells in table.columns[:50])


def _proofs(texts: pl.Series, mark: str) -> int:
    group = _OTHER_MARK[mark]
    proof = rf"^[+-]?[\d{group}]*[{mark}]\d*(e[+-]?\d+)?$|^[+-]?\d+[{group}]\d{{3}}[{group}]\d{{3}}"
    return int(texts.str.contains(proof).sum())
