"""The times of a table's rows, in the one reading that the data proves or the user chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gatewise.data.table import date_formats
from gatewise.data.table.cells import as_text, blocks, factorised, first_row, is_blank, joined
from gatewise.data.table.numbers import NumberReader, look_like_numbers
from gatewise.data.table.table import Table, listing, name_key, shown
from gatewise.data.table.time_columns import joined_parts
from gatewise.data.table.time_readings import STEP_NAMES, Times, counted_times, written_dates
from gatewise.errors import InputError

TIME_FORMATS = (
    *(name for name in date_formats.FORMATS if name != date_formats.NO_YEAR),
    *("year-quarter", "year-week", "excel", "unix", "number"),
)
_DAY = 86_400e6


@dataclass(frozen=True)
class TimeColumn:
    #: Those of the distinct cells.
    times: Times
    #: For each row, an index into `times`.
    codes: np.ndarray
    #: Has the times, joined if they were split, as its only column.
    table: Table

    def shown(self, row: int) -> str:
        return shown(self.table, row, 0)

    def order(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows by group and time; and which of those have the group and time of the one before."""
        instants = self.times.instants
        if (instants[1:] > instants[:-1]).all():
            ranks = np.arange(len(instants), dtype=np.int32)
        else:
            ranks = np.searchsorted(np.sort(instants), instants).astype(np.int32)
        keys = groups.astype(np.int64)
        keys *= len(ranks)
        keys += ranks[self.codes]
        del ranks
        if (keys[1:] >= keys[:-1]).all():
            order = np.arange(len(keys), dtype=np.int32)
        else:
            order = np.argsort(keys, kind="stable").astype(np.int32)
            keys.sort()
        return order, np.append(False, keys[1:] == keys[:-1])


def read_times(
    table: Table,
    time: Sequence[int],
    groups: np.ndarray,
    *,
    only_order: bool = False,
    usual_days: float | None = None,
) -> TimeColumn:
    """With `only_order`, readings that put the rows in the same order are as good as each other.

    `usual_days` is the length of a model's step, or 0 if its times were numbers.
    """
    for column in time:
        if (row := first_row(table.columns[column], is_blank)) is not None:
            raise InputError(f"{table.where(row)}: no time in column {table.names[column]!r}")
    own = table.select(time[:1])
    if len(time) > 1:
        name = ",".join(table.names[column] for column in time)
        own = replace(own, names=[name], columns=[joined_parts(table, time)])
    cells = own.columns[0]
    if isinstance(cells.dtype, pl.Categorical):
        distinct, codes = factorised(cells)
        firsts = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(distinct), dtype=np.int32))
        each_once = own.take(firsts)
    else:
        each_once, codes = own, np.arange(len(own), dtype=np.int32)

    wanted, readings = own.options.time_format, []
    if wanted is None and (earlier := own.options.settled("time_format") or "number" * (usual_days == 0)):
        readings = [each for each in _readings(each_once, earlier) if not each.misfits.any()]
    readings = readings or _readings(each_once, wanted) or _readings(each_once, None)
    _check_fit(each_once, readings[0], wanted)
    columns = [TimeColumn(each, codes, own) for each in readings]
    found = columns[0] if len(columns) == 1 else _proven(columns, groups, only_order, usual_days)
    if found.times.format == date_formats.NO_YEAR and not only_order:
        raise InputError(f"{found.shown(0)} has no year; write dates as 2024-01-31")
    return _over_midnight(found, groups) if found.times.style == "clock" else found


def _over_midnight(column: TimeColumn, groups: np.ndarray) -> TimeColumn:
    """Times of day that only ever fall back by most of a day, in the order of the rows, span several days."""
    order = np.argsort(groups, kind="stable")
    values = column.times.instants[column.codes[order]]
    falls = np.where(np.diff(groups[order]) == 0, -np.diff(values).astype(np.float64) / _DAY, 0)
    if not (falls > 0).any() or ((falls > 0) & ((falls <= 0.25) | (falls >= 1))).any():
        return column
    days = np.append(0, np.cumsum(falls > 0))
    days -= days[np.searchsorted(groups[order], groups[order])]
    times = replace(column.times, values=values + days.astype("timedelta64[D]"), offsets=None)
    return TimeColumn(times, np.argsort(order).astype(np.int32), column.table)


def _readings(table: Table, wanted: str | None) -> list[Times]:
    """Those that fit every cell of the only column, or else those that come nearest."""
    cells, key = table.columns[0], name_key(table.names[0])
    if cells.dtype == pl.Date or (isinstance(cells.dtype, pl.Datetime) and not cells.dtype.time_zone):
        return [Times(cells.to_numpy().astype("datetime64[us]"), "dates")]
    if wanted is not None and wanted not in TIME_FORMATS:
        return [_by_pattern(cells, wanted)]
    if not cells.dtype.is_numeric() and (prefix := _prefix(table.sample(0))):
        cells = joined(
            [date_formats.plain(as_text(own)).str.strip_prefix(prefix) for _, own in blocks(cells)]
        )
        table = replace(table, columns=[cells])
    if not look_like_numbers(table.sample(0)) or table.sample(0).str.contains(r"^\d+\.\d+\.\d+$").any():
        return list(written_dates(cells, key, wanted))
    if wanted not in ("excel", "unix", "number"):
        probe = list(written_dates(table.sample(0), key, wanted))
        probe = [each for each in probe if wanted or key not in STEP_NAMES or each.format == "day-first"]
        # One mistyped date among many does not make numbers of them.
        if probe and probe[0].misfits.mean() <= (
            1 if wanted else 0.05 * (table.sample(0).str.len_bytes() >= 6).all()
        ):
            return list(written_dates(cells, key, wanted))
    numbers = NumberReader(table, [0])(0)
    if np.isnan(numbers).any():
        return [Times(numbers, "number")]
    return [each for each in counted_times(numbers, key, wanted) if wanted in (None, each.format)]


def _prefix(texts: pl.Series) -> str:
    """What stands before each number, as in "Week 7" or "FY2024". A month's name is none."""
    prefixes = date_formats.plain(texts).str.extract(r"^(\p{L}+[ _]?)[0-9]+$").unique().to_list()
    return prefixes[0] if len(prefixes) == 1 and not date_formats.is_month(prefixes[0] or "jan") else ""


def _by_pattern(cells: pl.Series, pattern: str) -> Times:
    if "%" not in pattern:
        raise InputError(f"time_format is a pattern such as %d/%m/%Y, or one of {', '.join(TIME_FORMATS)}")
    has_day = any(field in pattern for field in ("%d", "%e", "%j", "%F", "%D", "%u", "%w", "%s"))
    has_month = has_day or any(field in pattern for field in ("%m", "%b", "%B", "%h"))
    fillers = [("%d", "1")] * (not has_day) + [("%m", "1")] * (not has_month)
    fillers += [("%M", "0")] * (("%H" in pattern or "%I" in pattern) and "%M" not in pattern)
    whole = pattern.replace(".%f", "%.f") + "".join(f" {field}" for field, _ in fillers)
    ending = "".join(f" {filler}" for _, filler in fillers)
    try:
        parts = [
            (as_text(block).str.strip_chars() + ending).str.to_datetime(whole, time_unit="us", strict=False)
            for _, block in blocks(cells)
        ]
    except pl.exceptions.PolarsError as error:
        raise InputError(f"cannot use the time format {pattern!r}: {str(error).splitlines()[0]}") from error
    dates = pl.concat(parts)
    offsets = np.zeros(len(dates), np.float32) if getattr(dates.dtype, "time_zone", None) else None
    dates = dates.dt.replace_time_zone(None)
    if "%y" in pattern and not dates.has_nulls():
        dates = date_formats.in_their_century(dates)
    return Times(dates.to_numpy(), pattern, offsets)


def _check_fit(table: Table, times: Times, wanted: str | None) -> None:
    if times.misfits.any():
        place = shown(table, int(times.misfits.argmax()), 0)
        if wanted:
            raise InputError(f"{place} does not fit the time format {wanted!r}")
        if times.misfits.all():
            raise InputError(
                f"{place} is not a date that gatewise knows; give its pattern with --time-format"
            )
        raise InputError(f"{place} is not a time like the others; correct it or remove the row")
    if wanted in TIME_FORMATS and times.format not in (wanted, "dates", "clock"):
        raise InputError(f"{shown(table, 0, 0)} does not fit the time format {wanted!r}")
    if times.offsets is not None and np.isnan(times.offsets).any():
        place = shown(table, int(np.isnan(times.offsets).argmax()), 0)
        raise InputError(f"{place} has no time zone, and other times have one")


def _proven(
    columns: list[TimeColumn], groups: np.ndarray, only_order: bool, usual_days: float | None
) -> TimeColumn:
    """The reading that alone is regular, has the model's step, or has the rows in order."""
    orders = [column.order(groups)[0] for column in columns]
    if only_order and all(np.array_equal(order, orders[0]) for order in orders):
        return columns[0]
    steps = [_steps(column, order, groups) for column, order in zip(columns, orders, strict=True)]
    shares = np.array([_share_covered(own) for own in steps])
    best = shares.max()
    is_left = shares > best / 2 if best >= (0.9 if len(steps[0]) < 20 else 0.1) else shares >= 0
    has_usual_step = [
        bool(usual_days and column.times.are_dates and len(own) and abs(own.min() / usual_days - 1) < 0.11)
        for column, own in zip(columns, steps, strict=True)
    ]
    is_sorted = [
        any(np.all((sign * np.diff(order) > 0) | (np.diff(groups[order]) != 0)) for sign in (1, -1))
        for order in orders
    ]
    for evidence in (has_usual_step, is_sorted & (shares >= 0.9 * best)):
        is_left = is_left & evidence if (is_left & evidence).any() else is_left
    first, *rivals = (column for column, left in zip(columns, is_left, strict=True) if left)
    if not rivals:
        return first
    own, other = first.times, rivals[0].times
    row = int((own.values != other.values)[first.codes].argmax()) if own.are_dates == other.are_dates else 0
    formats = [each.times.format for each in (first, *rivals) if each.times.format in TIME_FORMATS]
    problem = (
        "may have the day or the month first" if "month-first" in formats[1:] else "can be read in two ways"
    )
    raise InputError(f"{first.shown(row)} {problem}; give --time-format with {listing(formats)}")


def _steps(column: TimeColumn, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """From each time to the next one of its group, in days where they are dates."""
    times = column.times
    values = times.instants.astype(np.float64) / _DAY if times.are_dates else times.values
    values = 7 * (values // 100 * 52 + values % 100) if times.are_weeks else values
    steps = np.diff(values[column.codes[order]])[np.diff(groups[order]) == 0]
    return steps[steps > 0]


def _share_covered(steps: np.ndarray) -> float:
    """Of the whole span, by steps of about the usual length."""
    if not len(steps):
        return 0.0
    return float(steps.clip(max=1.11 * np.quantile(steps, 0.5, method="lower")).sum() / steps.sum())
