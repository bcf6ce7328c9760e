"""Series from a table with one in each row: its id, and then its values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.ragged import Ragged
from gatewise.data.series.covariates import find_covariates, read_covariates
from gatewise.data.series.frequency import Frequency
from gatewise.data.series.long import Reading
from gatewise.data.series.series import MAX_STEPS, Series
from gatewise.data.series.timeline import Timeline, lay_out, trained_frequency
from gatewise.data.table import columns
from gatewise.data.table.cells import column_of
from gatewise.data.table.date_formats import MONTHS, plain
from gatewise.data.table.ids import group_numbers
from gatewise.data.table.numbers import NumberReader, look_like_numbers, numeric_columns
from gatewise.data.table.table import Table, name_key, shown
from gatewise.data.table.time_columns import holds_years, is_time_name, look_like_dates
from gatewise.data.table.time_readings import LIKELY_SERIALS
from gatewise.errors import InputError

_FEWEST_VALUES = 4


def first_value_column(table: Table, trained: Mapping[str, Any]) -> int | None:
    """Where the values begin, if the table is wide: under dates, numbers, numbered names or no header."""
    options, names = table.options, table.names
    known = [trained.get(role) for role in ("target", "time") if not trained.get("is_wide")]
    if options.target or options.time or any(isinstance(name, str) and name in names for name in known):
        return None
    if len(names) <= _FEWEST_VALUES or (is_time_name(names[0]) and not options.id):
        return None
    first = next((own for own in range(1, len(names) - _FEWEST_VALUES + 1) if _is_a_step(table, own)), 1)
    own = pl.Series(names[first:])
    stems = own.str.to_lowercase().str.strip_chars_end("0123456789")
    is_numbered = stems.n_unique() == 1 and names[-1][-1:].isdecimal()
    is_dated = look_like_dates(own)
    if not (is_numbered or is_dated or look_like_numbers(own) or not any(own)):
        return None
    if not options.id and (look_like_dates(table.sample(0)) or holds_years(table, 0)) and not is_dated:
        return None
    is_settled = options.id or trained.get("is_wide") or name_key(names[0]) in set().union(*columns.ID_NAMES)
    if not (is_settled or is_dated or is_time_name(stems[0]) or stems[0] in ("d", "d_")):
        _check_direction(table)
    return first


def _is_a_step(table: Table, column: int) -> bool:
    """Further texts, such as a region, may stand between the id and the values."""
    name = table.names[column]
    is_empty = not (table.sample(column) != "").any()
    return is_empty or (
        bool(numeric_columns(table, [column])) and (not name or any(map(str.isdecimal, name)))
    )


def _check_direction(table: Table) -> None:
    """A full table whose first column counts its rows may as well have a step in each row."""
    if (table.texts(len(table.names) - 1).str.strip_chars() == "").any():
        return
    labels = plain(table.texts(0))
    # R and the M competitions name their columns V1, V2, and their series W1, W2.
    prefix = r"^(w|wk|week|day|month)[ _]?" if table.header and table.names[0] != "V1" else "^"
    numbers = labels.str.replace(prefix, "").cast(pl.Float64, strict=False)
    is_counting = len(table) > 2 and numbers.diff().drop_nulls().n_unique() == 1
    are_months = len(table) > 2 and labels.str.head(3).is_in(MONTHS).all()
    if are_months or (not numbers.has_nulls() and (is_counting or (numbers % 1 != 0).any())):
        raise InputError(
            f"cannot tell whether each row of {table.source} is a series or a step; for series, name the "
            "column of their ids with --id; for steps, name the column to forecast with --target"
        )


def read_wide(table: Table, first: int, trained: Mapping[str, Any]) -> tuple[Table, Reading]:
    names = pl.Series(table.names[first:])
    numbers = names.cast(pl.Int64, strict=False)
    moves = set(numbers.diff().drop_nulls()) if not numbers.has_nulls() else set()
    are_serials = bool(moves) and numbers.is_between(*LIKELY_SERIALS).all() and max(map(abs, moves)) <= 366
    are_serials = are_serials and min(moves) * max(moves) > 0 and table.header is not None
    is_counting, is_dated = moves in ({1}, {-1}), are_serials or look_like_dates(names)
    if (
        table.header is not None
        and not (is_counting or is_dated)
        and (look_like_numbers(names) or not any(names))
    ):
        table = table.with_header_as_data()
    has_times = is_dated or (is_counting and (moves == {-1} or numbers[0] > 1))
    steps = _timeline(table, first, has_times, trained)
    identity = columns.named(table.require_rows(), table.options.id, None) or 0
    ids, groups = group_numbers(replace(table, options=replace(table.options, letter_case="keep")), identity)
    if len(ids) < len(table):
        row = int(np.argmax(groups != np.arange(len(table))))
        raise InputError(
            f"{shown(table, row, identity)} is the id of an earlier row too; if each row is a step, "
            "name the column to forecast with --target"
        )
    if len(table) * int(steps.lengths[0]) > 2 * MAX_STEPS:
        raise InputError(f"{table.source} passes the limit of {MAX_STEPS:,} steps")

    values = list(range(first, len(table.names)))
    read, rows = NumberReader(table, values, is_one_quantity=True), np.argsort(np.argsort(ids))
    places = np.arange(len(values)) if steps.places is None else steps.places
    # Shorter series end in empty cells, so the first pass finds their lengths.
    lengths, are_short = np.ones(len(table), np.int64), True
    for place, column in zip(places, steps.order, strict=True):
        own = read(first + column)
        lengths[rows[~np.isnan(own)]] = place + 1
        are_short = are_short and np.array_equal(own.astype(np.float32), own, equal_nan=True)
    # Small counts take two bytes of the file each, and float32 holds them exactly.
    grid = Ragged(
        np.full(lengths.sum(), np.nan, np.float32 if are_short and trained else np.float64), lengths
    )
    for place, column in zip(places, steps.order, strict=True):
        is_inside = lengths[rows] > place
        grid.values[grid.starts[rows[is_inside]] + place] = read(first + column)[is_inside]
    layout = {"id": "unique_id", "time": "ds" if has_times else None}
    first_ticks = np.repeat(steps.first_ticks, len(table))
    series, roles = one_row_each(table, identity, grid, first_ticks, steps.frequency, layout, trained)
    is_absent = np.isnan(grid.values) if has_times else None
    return table.select(range(first)), Reading(series, is_absent, roles)


def one_row_each(
    table: Table,
    identity: int,
    values: Ragged,
    first_ticks: np.ndarray,
    frequency: Frequency,
    layout: dict[str, Any],
    trained: Mapping[str, Any],
) -> tuple[Series, dict[str, list[Any]]]:
    """Series that each have a row of `table`, and its columns' roles. `values` are in order of id."""
    ids = table.texts(identity).str.strip_chars().to_list()
    covariates = trained["covariates"] if trained else find_covariates(table)
    if changing := [each["name"] for each in covariates if each["role"] != "static"]:
        raise InputError(f"{changing[0]!r} changes over time, so it needs a table with a row for each step")
    static = [table.require(each["name"]) for each in covariates]
    read = NumberReader(table, numeric_columns(table, static))
    own = np.array(list(read_covariates(table, covariates, read, np.arange(len(ids)), not trained)))
    further = np.repeat(own.reshape(-1, len(ids)).T[np.argsort(ids)], values.lengths, axis=0)
    layout = {"target": "y", **layout, "covariates": covariates, "is_wide": True}
    series = Series(tuple(sorted(ids)), values, further, first_ticks, frequency, table.source, layout)
    return series, {"id": [identity], "static": static}


def _timeline(table: Table, first: int, has_times: bool, trained: Mapping[str, Any]) -> Timeline:
    """The header's times, as the rows of one series."""
    count = len(table.names) - first
    positions = range(first + 1, first + 1 + count)
    options = replace(table.options, repeats="stop")
    header = Table(
        ["header"], [column_of(table.names[first:])], table.source, positions, "column", options=options
    )
    if has_times and len(set(table.names[first:])) < count:
        raise InputError(f"{table.source} has a time twice in its header; join or remove those columns")
    return lay_out(header, [0] * has_times, np.zeros(count, np.int32), trained_frequency(trained), True)
