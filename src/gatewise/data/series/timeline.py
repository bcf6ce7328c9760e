"""Gives each row of a table its step on the grid of its series."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.series.frequency import Dated, Frequency, Monthly, frequency_of
from gatewise.data.series.grids import find_grid
from gatewise.data.series.series import MAX_STEPS, MOST_STEPS_A_ROW
from gatewise.data.table.repeats import last_of_each, repeats_choice
from gatewise.data.table.table import Table, name_key
from gatewise.data.table.time_columns import holds_years
from gatewise.data.table.time_readings import DATE_NAMES
from gatewise.data.table.times import TimeColumn, read_times
from gatewise.errors import InputError

_MOST_PAIRS = 100_000
_LARGEST_STEP_NUMBER = 1e15
_HIJRI_YEARS = np.datetime64("1300"), np.datetime64("1500")


class Timeline(NamedTuple):
    frequency: Frequency
    first_ticks: np.ndarray
    lengths: np.ndarray
    #: The rows by series and time, and which of those repeat the time of the one before.
    order: np.ndarray
    is_repeat: np.ndarray
    #: For each run of rows with one time, its place among the steps of all series. None if there are no gaps.
    places: np.ndarray | None

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each run of rows to one for each step, with NaN in the gaps."""
        if self.places is None:
            return values
        steps = np.full(self.lengths.sum(), np.nan)
        steps[self.places] = values
        return steps


def trained_frequency(layout: Mapping[str, Any]) -> Frequency | None:
    return frequency_of(layout["frequency"]) if layout else None


def check_pace(frequency: Frequency, trained: Frequency | None, source: str) -> None:
    if trained and trained.has_dates and frequency.pace != trained.pace:
        found = f"steps of {frequency}" if frequency.has_dates else "no dates"
        raise InputError(f"{source} has {found}, and the model was trained on dates with steps of {trained}")


def lay_out(
    table: Table, time: Sequence[int], groups: np.ndarray, trained: Frequency | None, has_id: bool
) -> Timeline:
    counts = np.bincount(groups)
    if not time:
        check_pace(Frequency(), trained, table.source)
        order = np.argsort(groups, kind="stable").astype(np.int32)
        return Timeline(Frequency(), np.ones_like(counts), counts, order, np.zeros(len(order), bool), None)
    usual_days = (
        trained.days if isinstance(trained, Dated) else 0 if trained and trained.unit == "number" else None
    )
    column = read_times(table, time, groups, usual_days=usual_days)
    order, is_repeat = column.order(groups)
    rows = order
    if repeats_choice(column, order, is_repeat, ("mean", "sum", "last"), has_id):
        rows = order[last_of_each(is_repeat)]
        counts = np.bincount(groups[rows])
    codes = Ragged(column.codes[rows], counts)
    frequency, ticks = _grid(column, codes, trained)
    check_pace(frequency, trained, table.source)

    first_ticks = ticks[codes.values[codes.starts]]
    # From each row to the next, in place: a table may have tens of millions of rows.
    moves = ticks[codes.values]
    moves[1:] -= moves[:-1].copy()
    moves[codes.starts] = frequency.size
    if (is_wrong := (moves % frequency.size != 0) | (moves <= 0)).any():
        place = column.shown(rows[is_wrong.argmax()])
        if frequency.unit == "number" and moves[is_wrong.argmax()] == 0:
            raise InputError(f"{place} is less than 0.001 from the time before it; number the steps")
        raise InputError(f"{place} is off the series' steps of {frequency}; resample it to regular times")
    moves //= frequency.size
    if moves.sum(dtype=np.float64) > min(MAX_STEPS, MOST_STEPS_A_ROW * len(rows) + 10_000):
        raise InputError(
            f"{column.shown(rows[moves.argmax()])} comes after a gap too long for steps of {frequency}; "
            "correct it, or split the series there"
        )
    lengths = np.add.reduceat(moves, codes.starts)
    places = None if moves.max() == 1 else np.cumsum(moves, dtype=np.int32) - 1
    return Timeline(frequency, first_ticks, lengths, order, is_repeat, places)


def _check_not_packed(column: TimeColumn) -> None:
    """Dates such as 240131 or 31012024 pass for step numbers with many gaps."""
    numbers = np.unique(column.times.values)
    skips = np.flatnonzero(np.diff(numbers) > 40)
    are_periods = numbers[0] > 100 and (numbers % 100 <= 53).all() and (numbers[skips + 1] % 100 <= 3).all()
    rolls_over = are_periods and len(numbers) > 2 * len(skips) > 0
    if rolls_over or (name_key(column.table.names[0]) in DATE_NAMES and numbers[0] >= 100_000):
        raise InputError(
            f"{column.shown(0)} looks like a date without separators; give its pattern, such as "
            "--time-format %y%m%d, or --time-format number if it counts steps"
        )


def _grid(column: TimeColumn, codes: Ragged, trained: Frequency | None) -> tuple[Frequency, np.ndarray]:
    """The frequency, and the ticks of the column's distinct times. `codes` are in order for each series."""
    count = len(codes.values)
    # At random, since every so many rows could fall on the same day of each week.
    later = (
        np.arange(count)
        if count <= _MOST_PAIRS
        else np.random.default_rng(0).integers(count, size=_MOST_PAIRS)
    )
    later = later[~np.isin(later, codes.starts)]
    times = column.times
    if not times.are_dates and (is_huge := np.abs(times.values) > _LARGEST_STEP_NUMBER).any():
        place = column.shown(int(is_huge[column.codes].argmax()))
        raise InputError(f"{place} is past the limit of {_LARGEST_STEP_NUMBER:g} for a step's number")
    grid = find_grid(times, codes.values[[later - 1, later]], trained, holds_years(column.table, 0))
    if times.format == "number" and trained is None and column.table.options.time_format is None:
        _check_not_packed(column)
    is_hijri = (
        times.are_dates and _HIJRI_YEARS[0] <= times.values.min() <= times.values.max() < _HIJRI_YEARS[1]
    )
    if is_hijri and not isinstance(grid.frequency, Monthly):
        raise InputError(f"{column.shown(0)} is a Hijri date, whose months differ; give Gregorian dates")
    return grid.frequency, grid.ticks
