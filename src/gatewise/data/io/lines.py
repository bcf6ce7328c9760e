"""Files with a text on each line, alone or with fastText's labels."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import numpy as np
import polars as pl

from gatewise.data.io.delimited import SEPARATORS
from gatewise.data.io.files import TextFile
from gatewise.data.io.grid import SAMPLE_ROWS, names_any
from gatewise.data.options import ReadOptions
from gatewise.data.table.cells import BLOCK_ROWS, column_of, joined
from gatewise.data.table.table import Table, compact_positions, listing
from gatewise.errors import InputError

_LABEL = r"(?:^|\s)__label__(\S+)"
_MOST_TITLES = 5


def first_lines(file: TextFile) -> list[str]:
    return list(islice((line.rstrip("\n") for line in file.lines() if not line.isspace()), SAMPLE_ROWS))


def is_fasttext(lines: list[str]) -> bool:
    return 2 * sum(re.search(_LABEL, line) is not None for line in lines) > len(lines)


def is_table(file: TextFile, lines: list[str], expected: Collection[str], options: ReadOptions) -> bool:
    """Whether a `.txt` file holds a table. One whose first line may be a text or a header is refused."""
    if options.header == "yes" or (lines and all("\t" in line for line in lines[_MOST_TITLES:] or lines)):
        return (
            options.header == "yes" or len({line.count("\t") for line in lines[_MOST_TITLES:] or lines}) == 1
        )
    for start, line in enumerate(lines[:_MOST_TITLES] if options.header is None else ()):
        for separator in SEPARATORS:
            # A quoted cell may hold the separator, and run over several lines.
            rows = re.sub(r'"[^"]*"', "", "\n".join(lines[start + 1 :])).split("\n")[: SAMPLE_ROWS // 2]
            names = line.replace('"', "").split(separator)
            if not names_any(names, expected) or (start and len(names) == 1):
                continue
            if len(names) > 1 and 2 * sum(row.count(separator) == len(names) - 1 for row in rows) <= len(
                rows
            ):
                continue
            if len(names) > 1 and f"{separator} " not in line:
                return True
            if options.settled("header") is None:
                raise InputError(
                    f"{file.source}: cannot tell whether {listing([line])} is a header or a text; "
                    "give --header yes or --header no"
                )
            return options.settled("header") == "yes"
    return False


def read_lines(file: TextFile, options: ReadOptions) -> Table:
    """An empty line is an empty text, except at the end."""
    texts = joined(list(_blocks(file.lines())))
    filled = texts.str.contains(r"\S").arg_true()
    count = filled[-1] + 1 if len(filled) else 0
    positions = range(1, count + 1)
    return Table(
        ["text"], [texts[:count]], file.source, positions, "line", remarks=file.remarks, options=options
    )


def read_fasttext(file: TextFile, options: ReadOptions) -> Table:
    """Where a line has several labels, they stay a list."""
    texts, labels, positions, start = [], [], [], 1
    for block in _blocks(file.lines()):
        is_filled = block.str.strip_chars() != ""
        positions.append(start + is_filled.arg_true().to_numpy().astype(np.int32))
        start, block = start + len(block), block.filter(is_filled)
        texts.append(block.str.replace_all(_LABEL, "").str.replace(r"^\s*(, )?", ""))
        own = block.str.extract_all(_LABEL).list.eval(pl.element().str.replace(r"^\s*__label__", ""))
        are_single = (own.list.len() <= 1).all()
        labels.append(own.list.first() if are_single else column_of(map(_one_or_all, own.to_list())))
    columns, remarks = [joined(texts), joined(labels)], ("in fastText's format", *file.remarks)
    rows = compact_positions(np.concatenate(positions))
    return Table(["text", "label"], columns, file.source, rows, "line", remarks=remarks, options=options)


def _one_or_all(labels: list[str]) -> str | list[str] | None:
    return labels if len(labels) > 1 else next(iter(labels), None)


def _blocks(lines: Iterable[str]) -> Iterator[pl.Series]:
    while block := [line.removesuffix("\n") for line in islice(lines, BLOCK_ROWS // 8)]:
        yield pl.Series(block, dtype=pl.String)
