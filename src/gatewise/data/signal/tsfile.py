"""The `.ts` format of the UEA and UCR archives: `@` lines, then a case a line, with `:` between channels."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from gatewise.data.io.archive import declarations, line_values, numbered_lines
from gatewise.data.io.files import TextFile
from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.table.table import MAX_CELLS, Table, listing
from gatewise.errors import InputError
from gatewise.outputs import StrPath

_STAMPED = re.compile(r"\(([^(),]*),([^(),]*)\)")


def read_ts(path: StrPath, options: ReadOptions = NO_OPTIONS) -> tuple[list[np.ndarray], Table]:
    """Each case as (steps, channels), and a table of the cases with a `target` column if they have one."""
    lines = numbered_lines(TextFile(path, options))
    header = dict(declarations(lines, path))
    declared = header.get("classlabel", [])
    has_target = any(_is_true(header, key) for key in ("classlabel", "targetlabel"))
    known = {label.casefold() for label in declared[1:]}
    cases: list[np.ndarray] = []
    targets, positions, size = [], [], 0
    for number, line in lines:
        place = f"{path}, line {number}"
        if has_target:
            line, colon, target = line.rpartition(":")
            targets.append(target.strip())
            if not colon or (known and targets[-1].casefold() not in known):
                expected = f"one of {listing(declared[1:])}" if known else "its target"
                raise InputError(
                    f"{place}: a case must end with a colon and {expected}, not {listing([target])}"
                )
        # Stamped values are taken in the order written; a date's own colons go with its stamp.
        line = _STAMPED.sub(r"\2", line) if _is_true(header, "timestamps") else line
        channels = [line_values(part, place) for part in line.split(":")]
        if not any(map(len, channels)):
            raise InputError(f"{place}: the case has no values")
        if cases and len(channels) != cases[0].shape[1]:
            raise InputError(
                f"{place}: {len(channels)} channels, where the first case has {cases[0].shape[1]}"
            )
        size += max(map(len, channels)) * len(channels)
        if size > MAX_CELLS:
            raise InputError(f"{place}: the cases so far pass the limit of {MAX_CELLS:,} values")
        cases.append(np.full((max(map(len, channels)), len(channels)), np.nan))
        for index, values in enumerate(channels):
            cases[-1][: len(values), index] = values
        positions.append(number)
    if len(known) < len(set(declared[1:])) and options.letter_case is None:
        # The file itself declares them as different labels.
        options = replace(options, letter_case="keep")
    numbers = pl.int_range(1, len(cases) + 1, eager=True)
    table = Table(["case"], [numbers], str(path), np.array(positions), "line", options=options).require_rows()
    return cases, table.with_columns({"target": targets}) if has_target else table


def _is_true(header: dict[str, list[str]], key: str) -> bool:
    return [value.lower() for value in header.get(key, [])[:1]] == ["true"]
