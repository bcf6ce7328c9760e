"""The `.tsf` format of the Monash archive: `@` lines, then a series with its attributes a line."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.io.archive import declarations, line_values, numbered_lines
from gatewise.data.io.files import TextFile
from gatewise.data.options import ReadOptions
from gatewise.data.ragged import Ragged
from gatewise.data.series.frequency import DAY, MONTH_END, SECOND, FixedStep, Frequency, Monthly
from gatewise.data.series.long import Reading
from gatewise.data.series.timeline import check_pace, trained_frequency
from gatewise.data.series.wide import one_row_each
from gatewise.data.table import columns
from gatewise.data.table.cells import column_of
from gatewise.data.table.table import Table, shown
from gatewise.errors import InputError
from gatewise.outputs import StrPath

_MONTHS = {"yearly": 12, "quarterly": 3, "monthly": 1}
_SECONDS = {"weekly": 604_800, "daily": 86_400, "hourly": 3600, "half_hourly": 1800, "minutely": 60}
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}


def read_tsf(path: StrPath, options: ReadOptions, trained: Mapping[str, Any]) -> tuple[Table, Reading]:
    # The archive's own files have their comments in this encoding.
    lines = numbered_lines(TextFile(path, options, "cp1252"))
    declared = declarations(lines, path)
    attributes = [values for key, values in declared if key == "attribute"]
    header = {key: values[0].lower() for key, values in declared if values}
    if not attributes or any(len(each) != 2 for each in attributes):
        raise InputError(f"{path} needs lines such as '@attribute series_name string' before @data")
    rows, parts, positions = [], [], []
    for number, line in lines:
        *own, written = line.split(":")
        if len(own) != len(attributes):
            raise InputError(
                f"{path}, line {number}: expected {len(attributes)} attributes and the values, between colons"
            )
        rows.append([cell.strip() for cell in own])
        parts.append(line_values(written, f"{path}, line {number}"))
        positions.append(number)
        if not len(parts[-1]):
            raise InputError(f"{path}, line {number}: the series has no values")
    cells = list(map(column_of, zip(*rows, strict=True)))
    table = Table(
        [name for name, _ in attributes], cells, str(path), np.array(positions), "line", options=options
    )
    identity = columns.find(table.require_rows(), options.id, None, columns.ID_NAMES) or 0
    if (is_repeat := ~table.columns[identity].is_first_distinct()).any():
        raise InputError(
            f"{shown(table, is_repeat.arg_max() or 0, identity)} is the id of an earlier line too"
        )
    order = np.argsort(table.columns[identity].to_list())
    start = next((index for index, (_, kind) in enumerate(attributes) if kind.lower() == "date"), None)
    frequency, first_ticks = _starts(table, start, header.get("frequency", ""))
    check_pace(frequency, trained_frequency(trained), table.source)
    layout = {"id": table.names[identity], "time": "ds" if frequency.has_dates else None}
    values = Ragged.of([parts[row] for row in order], np.float64)
    series, roles = one_row_each(table, identity, values, first_ticks[order], frequency, layout, trained)
    horizon = int(header["horizon"]) if header.get("horizon", "").isdecimal() else None
    return table, Reading(replace(series, horizon=horizon), None, roles | {"start": [start]})


def _starts(table: Table, column: int | None, name: str) -> tuple[Frequency, np.ndarray]:
    """The grid that the file names, and the ticks at which its series start."""
    if column is None or not name:
        return Frequency(), np.ones(len(table), np.int64)
    dates = table.columns[column].str.to_datetime("%Y-%m-%d %H-%M-%S", time_unit="us", strict=False)
    if dates.has_nulls():
        place = shown(table, dates.is_null().arg_max() or 0, column)
        raise InputError(f"{place} is not a time such as 2024-01-31 17-30-00")
    frequency: Frequency
    if name in _MONTHS:
        is_last = (dates.dt.month_end() == dates).all()
        day = MONTH_END if is_last else dates.dt.day().mode().sort()[0]
        frequency = Monthly(_MONTHS[name], month_days=(day,), clock=dates.cast(pl.Int64)[0] % DAY)
    elif name in _SECONDS:
        frequency = FixedStep(_SECONDS[name] * SECOND)
    elif spelt := re.fullmatch(rf"([1-9]\d{{0,3}})_({'|'.join(_UNITS)})s?", name):
        frequency = FixedStep(int(spelt[1]) * _UNITS[spelt[2]] * SECOND)
    else:
        raise InputError(f"{table.source} has the frequency {name!r}; write one such as daily or 10_minutes")
    return frequency, frequency.ticks(dates.to_numpy())
