"""Finds the grid on which some times leave the fewest gaps."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl

from gatewise.data.series.closures import find_opening_hours
from gatewise.data.series.frequency import (
    DAY,
    MONTH_END,
    SECOND,
    Dated,
    FixedStep,
    Frequency,
    Monthly,
    NumberedWeeks,
    Numbers,
    OpeningHours,
)
from gatewise.data.table.time_readings import Times

_HOUR = 3600 * SECOND
# A zone for each of the common rules of summer time.
_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Athens", "Africa/Cairo", "Asia/Beirut", "Asia/Jerusalem"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Mexico_City"),
    *("Australia/Sydney", "Pacific/Auckland", "America/Santiago", "America/Sao_Paulo", "Africa/Casablanca"),
)
# Monday to Friday, Sunday to Thursday, Monday to Saturday, and Saturday to Thursday.
_WEEKMASKS = ("1111100", "1111001", "1111110", "1111011")
_USUAL_DAYS = np.array([MONTH_END, 1, 15, 16, 8, 22, *range(30, 1, -1)])
_ROUND_UNITS = (_HOUR, 900 * SECOND, 300 * SECOND, 60 * SECOND, SECOND, 1000)
# A clock or a spreadsheet may be off by this share of a step.
_JITTER = 0.02
_YEARS = range(1800, 2300)


class Grid(NamedTuple):
    frequency: Frequency
    #: For each of the times.
    ticks: np.ndarray
    #: The mean number of steps from one time of a series to its next: 1 without gaps, infinite if it misfits.
    stride: float
    #: The fewest.
    shortest: float


def find_grid(times: Times, pairs: np.ndarray, trained: Frequency | None, are_years: bool = False) -> Grid:
    """`pairs` is (2, n): indices of times that follow each other in a series.

    A model's grid serves wherever the times fit it. If none fits, the result is the nearest.
    """
    if trained is not None:
        grid = _best(_like_trained(times, pairs, trained))
        if grid and grid.stride < np.inf and (pairs.shape[1] < 10 or grid.shortest == 1):
            return grid
    if times.are_weeks:
        return min(_weeks(times, pairs), key=lambda grid: grid.stride)
    if not times.are_dates:
        return _with_usual_step(Numbers(are_years=are_years), times.values, pairs)
    is_daily = not np.ptp(times.values.astype(np.int64) % DAY)
    is_utc = times.offsets is not None and not is_daily
    best = _dated(
        times.instants if is_utc else times.values, pairs, FixedStep(is_utc=is_utc, style=times.style)
    )
    has_closures = isinstance(best.frequency, OpeningHours)
    if is_utc and times.offsets is not None and times.offsets.any():
        local = _dated(times.values, pairs, FixedStep(style=times.style))
        is_better = local.stride < best.stride or (has_closures and local.stride == best.stride)
        return local if is_better else best
    span = np.ptp(times.values).astype(np.int64)
    if best.stride > 1 and (has_closures or best.stride > 1.2) and not is_daily and span > 7 * DAY:
        for zone in _ZONES:
            wall = _on_the_wall(times.instants, zone)
            if np.ptp(wall - times.instants).astype(np.int64):
                local = _dated(wall, pairs, FixedStep(is_utc=is_utc, style=times.style, zone=zone))
                best = local if local.stride < 0.98 * best.stride else best
    return best


def _best(grids: Iterator[Grid]) -> Grid | None:
    """The first of those with the fewest gaps."""
    best = None
    for grid in grids:
        best = grid if best is None or grid.stride < best.stride else best
        if best.stride == 1:
            break
    return best


def _placed(frequency: Frequency, values: np.ndarray, pairs: np.ndarray) -> Grid:
    ticks = frequency.ticks(values)
    steps, remainders = np.divmod(ticks[pairs[1]] - ticks[pairs[0]], frequency.size)
    if remainders.any() or (steps <= 0).any() or not frequency.holds(values):
        return Grid(frequency, ticks, np.inf, 0)
    return Grid(frequency, ticks, steps.mean(), steps.min()) if len(steps) else Grid(frequency, ticks, 1, 1)


def _with_usual_step(frequency: Frequency, values: np.ndarray, pairs: np.ndarray) -> Grid:
    steps = np.diff(frequency.ticks(values[pairs.ravel()]).reshape(2, -1), axis=0)[0]
    steps, counts = np.unique(steps[steps > 0], return_counts=True)
    if not len(steps):
        return _placed(frequency, values, pairs)
    # Sparse series may skip more steps than they take, so a shorter step serves if it is common too.
    grid = _placed(replace(frequency, size=int(steps[counts >= counts.max() / 4][0])), values, pairs)
    is_sparse = 2 * counts.max() <= counts.sum() and not (steps % frequency.size).any()
    return _placed(frequency, values, pairs) if grid.stride == np.inf and is_sparse else grid


def _on_the_wall(instants: np.ndarray, zone: str) -> np.ndarray:
    utc = pl.Series(instants).dt.replace_time_zone("UTC")
    return utc.dt.convert_time_zone(zone).dt.replace_time_zone(None).to_numpy()


def _steadied(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Times that are nearly round, as a logger or a spreadsheet's filled-down hours leave them, made so."""
    ticks = values.view(np.int64)
    steps = ticks[pairs[1]] - ticks[pairs[0]]
    if not len(steps) or steps.min() <= 0 or not (steps % steps.min()).any():
        return values
    slack = _JITTER * min(steps.min(), _HOUR)
    for unit in (unit for unit in _ROUND_UNITS if unit <= steps.min() + 2 * slack):
        misses = (ticks + unit // 2) % unit - unit // 2
        if np.abs(misses).max() <= min(slack, 0.45 * unit):
            return (ticks - misses).view("datetime64[us]")
    return values


def _dated(values: np.ndarray, pairs: np.ndarray, plain: FixedStep) -> Grid:
    """`plain` says how to show the times."""
    values, shown = _steadied(values, pairs), _display(plain)

    def grids() -> Iterator[Grid]:
        fixed, monthly = _with_usual_step(plain, values, pairs), _month_days(values)
        monthly = monthly and replace(monthly, **shown)
        is_simple = monthly is not None and not monthly.roll and len(monthly.month_days) == 1
        if monthly and is_simple:
            yield _with_usual_step(monthly, values, pairs)
        yield fixed
        if monthly and not is_simple:
            yield _with_usual_step(monthly, values, pairs)
        distinct = np.unique(values.view(np.int64))
        slot = int(np.gcd.reduce(np.diff(distinct), initial=DAY))
        if slot >= SECOND and (hours := find_opening_hours(distinct, slot, slot < fixed.frequency.size)):
            yield _placed(replace(hours, **shown), values, pairs)

    best = _best(grids())
    return best if best and best.stride < np.inf else _with_usual_step(plain, values, pairs)


def _display(frequency: Dated) -> dict:
    return {"is_utc": frequency.is_utc, "zone": frequency.zone, "style": frequency.style}


def _month_days(values: np.ndarray) -> Monthly | None:
    """The one to three days of the month that match the most of these times, plain or as business days."""
    if np.ptp(values.view(np.int64) % DAY):
        return None
    days = np.unique(values.astype("datetime64[D]"))
    months = days.astype("datetime64[M]").astype(np.int64)
    count, clock = np.bincount(months - months[0]).max(), int(values[0].astype(np.int64) % DAY)
    if count > 3 or len(days) < 2 * count - (count == 1):
        return None
    weekdays = set(((days.astype(np.int64) + 3) % 7).tolist())
    # One weekday as the only business day gives the likes of each month's third Friday.
    single = ["".join("01"[day in weekdays] for day in range(7))] * (len(weekdays) == 1)
    rolls = ("modifiedfollowing", "modifiedpreceding") * (len(days) > 3)
    best, fewest = None, len(days)
    for rule in (Monthly(), *(Monthly(roll=r, weekmask=m) for m in (*_WEEKMASKS, *single) for r in rolls)):
        matches = np.array([replace(rule, month_days=(day,)).dates(months) == days for day in _USUAL_DAYS])
        is_left, chosen = np.ones(len(days), bool), set()
        for _ in range(count):
            place = (matches & is_left).sum(axis=1).argmax()
            is_left &= ~matches[place]
            chosen.add(int(_USUAL_DAYS[place]))
        if is_left.sum() < fewest:
            best, fewest = replace(rule, month_days=tuple(sorted(chosen)), clock=clock), is_left.sum()
        if not fewest:
            break
    return best


def _weeks(times: Times, pairs: np.ndarray) -> Iterator[Grid]:
    """ISO weeks; 53 in every year; or 52, and a 53rd only where the data has one."""
    iso = tuple(year for year in _YEARS if date(year, 12, 28).isocalendar().week == 53)
    for years in (iso, tuple(_YEARS), _long_years(times)):
        yield _with_usual_step(NumberedWeeks(style=times.style, long_years=years), times.values, pairs)


def _long_years(times: Times, known: tuple[int, ...] = ()) -> tuple[int, ...]:
    return tuple(sorted({*known, *map(int, times.values[times.values % 100 == 53] // 100)}))


def _like_trained(times: Times, pairs: np.ndarray, trained: Frequency) -> Iterator[Grid]:
    if isinstance(trained, NumberedWeeks):
        if times.are_weeks:
            years = _long_years(times, trained.long_years)
            yield _placed(replace(trained, style=times.style, long_years=years), times.values, pairs)
    elif isinstance(trained, Dated) and times.are_dates:
        is_utc = trained.is_utc and times.offsets is not None
        values = times.instants if is_utc else times.values
        values = _steadied(_on_the_wall(values, trained.zone) if trained.zone else values, pairs)
        own = replace(trained, is_utc=is_utc, style=times.style)
        if isinstance(own, OpeningHours | Monthly):
            own = replace(own, clock=int(values[0].astype(np.int64) % getattr(own, "slot", DAY)))
        grid = _placed(own, values, pairs)
        yield grid
        if isinstance(own, Monthly) and grid.stride == np.inf and (monthly := _month_days(values)):
            yield _placed(replace(monthly, size=own.size, **_display(own)), values, pairs)
    elif isinstance(trained, Numbers) and times.format == "number":
        yield _placed(trained, times.values, pairs)
