"""The regular grids that a series' times may lie on, their seasons, and where a step falls in the calendar.

A grid turns times into whole numbers, called ticks, and a series takes a step every `size` of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl

from gatewise.data.table.cells import as_text

SECOND = 1_000_000
DAY = 86_400 * SECOND
WEEK = 7 * DAY
#: Weeks are counted from this Monday, in microseconds.
MONDAY = 4 * DAY
MONTH_END = 31
# Step numbers may have decimals, so they are counted in these parts of one.
_PARTS = 1000
_LONGEST_SEASON = 1440
_CYCLE_DAYS = {"day": 1, "week": 7, "month": 30.44, "year": 365.25}
_HARMONICS = {"day": (1, 2), "week": (1, 2, 3), "month": (1,), "year": (1, 2)}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Frequency:
    """Without any times, each row is a step."""

    unit: ClassVar[str] = "row"
    has_dates: ClassVar[bool] = False
    size: int = 1

    def __str__(self) -> str:
        return "1 row"

    def description(self) -> dict[str, Any]:
        """As JSON."""
        fields = {
            name: np.array(v).tolist() if isinstance(v, tuple) else v for name, v in asdict(self).items()
        }
        return {"unit": self.unit, **fields}

    @property
    def pace(self) -> tuple[Any, ...]:
        """The same for grids on which one model can serve."""
        return self.unit, self.size

    def ticks(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.int64)

    def holds(self, values: np.ndarray) -> bool:
        """Whether a series on this grid can have each of these times."""
        return True

    def shown(self, ticks: np.ndarray) -> pl.Series:
        """The times, for a table of forecasts."""
        return pl.Series(ticks)

    def usual_season(self) -> int | None:
        """None where only the values can tell."""
        return None

    def cycles(self, steps: int) -> list[str]:
        """The calendar's cycles that are longer than a step, and that so many steps repeat enough."""
        return []

    def calendar(self, ticks: np.ndarray, cycles: Sequence[str]) -> np.ndarray:
        """(..., calendar_size(cycles)): sines and cosines of how far each cycle has gone."""
        return np.zeros((*ticks.shape, 0), np.float32)


@dataclass(frozen=True)
class Numbers(Frequency):
    unit = "number"
    size: int = _PARTS
    are_years: bool = False

    def __str__(self) -> str:
        return f"{self.size / _PARTS:g}" + " year" * self.are_years

    def ticks(self, values: np.ndarray) -> np.ndarray:
        return np.round(values * _PARTS).astype(np.int64)

    def shown(self, ticks: np.ndarray) -> pl.Series:
        return pl.Series(ticks / _PARTS if (ticks % _PARTS).any() else ticks // _PARTS)

    def usual_season(self) -> int | None:
        return max(1, round(_PARTS / self.size)) if self.are_years else None


@dataclass(frozen=True)
class Dated(Frequency):
    """Its times are `datetime64[us]`."""

    has_dates = True
    #: Whether times are shown with the offset +00:00.
    is_utc: bool = False
    #: Where times in UTC are regular only on some zone's clock: that zone, whose time the grid is in.
    zone: str | None = None
    #: As in `Times`.
    style: str = ""

    @property
    def days(self) -> float:
        """About the length of a step."""
        raise NotImplementedError

    @property
    def mean_days(self) -> float:
        """The same, with a share of the closures."""
        return self.days

    def dates(self, ticks: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def holds(self, values: np.ndarray) -> bool:
        return np.array_equal(self.dates(self.ticks(values)), values)

    def shown(self, ticks: np.ndarray) -> pl.Series:
        dates = pl.Series(self.dates(ticks).astype("datetime64[us]"))
        if self.zone:
            # A time that the clocks skip has the offset from before they changed.
            hour = pl.Series([timedelta(hours=1)])
            own, before = (
                each.dt.replace_time_zone(self.zone, ambiguous="earliest", non_existent="null")
                for each in (dates, dates - hour)
            )
            dates = own.fill_null(before + hour).dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if self.style == "clock":
            return dates.dt.time()
        if self.style:
            return dates.dt.epoch(self.style)  # type: ignore[arg-type]
        if self.is_utc:
            return dates.dt.replace_time_zone("UTC")
        return dates.dt.date() if self.days >= 1 and (dates.dt.truncate("1d") == dates).all() else dates

    def usual_season(self) -> int:
        """The steps in a day, a week or a year: the shortest of these that holds several."""
        for days in (1, 7, 365.25):
            if (steps := round(days / self.days)) > 1:
                return steps if steps <= _LONGEST_SEASON else max(1, round(1 / 1440 / self.days))
        return 1

    def cycles(self, steps: int) -> list[str]:
        rounds = {"day": 2, "week": 3, "month": 12, "year": 2}
        return [
            name
            for name, days in _CYCLE_DAYS.items()
            if 2 * self.days <= days <= steps * self.mean_days / rounds[name]
        ]

    def calendar(self, ticks: np.ndarray, cycles: Sequence[str]) -> np.ndarray:
        angles, dates = [np.zeros((*ticks.shape, 0), np.float32)], self.dates(ticks)
        for cycle in cycles:
            kind = f"datetime64[{'D' if cycle == 'day' else cycle[0].upper()}]"
            turned = (dates - dates.astype(kind)).astype(np.float32) * (2 * np.pi / DAY / _CYCLE_DAYS[cycle])
            angles.append(turned[..., None] * np.array(_HARMONICS[cycle], np.float32))
        joined = np.concatenate(angles, axis=-1)
        return np.concatenate([np.sin(joined), np.cos(joined)], axis=-1)


@dataclass(frozen=True)
class FixedStep(Dated):
    """Any length of time, in microseconds."""

    unit = "microsecond"
    size: int = DAY

    def __str__(self) -> str:
        return _length(self.size)

    @property
    def days(self) -> float:
        return self.size / DAY

    def dates(self, ticks: np.ndarray) -> np.ndarray:
        return ticks.astype("datetime64[us]")

    def holds(self, values: np.ndarray) -> bool:
        return True


@dataclass(frozen=True)
class OpeningHours(Dated):
    """A week of equal slots, of which only the open ones are steps."""

    unit = "opening"
    #: The length of a slot, and the start of a day's first one, in microseconds.
    slot: int = DAY
    clock: int = 0
    #: For each run of open slots: its first, counted from Monday, and their number.
    runs: tuple[tuple[int, int], ...] = ((0, 5),)

    def __post_init__(self) -> None:
        if (
            not SECOND <= self.slot <= DAY
            or not 0 < sum(abs(run[1]) for run in self.runs) <= WEEK // self.slot
        ):
            raise ValueError("its opening hours do not fit into a week")

    def __str__(self) -> str:
        days, clocks = np.divmod(self.starts, DAY)
        names = [_WEEKDAYS[day] for day in np.unique(days)]
        first, last = as_text(pl.Series([clocks.min(), clocks.max()]).cast(pl.Datetime("us")).dt.time())
        hours = f" from {first} to {last}" * (self.slot < DAY)
        return f"{_length(self.slot)}{hours}" + f" on {' '.join(names)}" * (len(names) < 7)

    @cached_property
    def starts(self) -> np.ndarray:
        """Of the open slots, in microseconds into the week."""
        return (
            np.concatenate([first + np.arange(count) for first, count in self.runs]) * self.slot + self.clock
        )

    @property
    def pace(self) -> tuple[Any, ...]:
        return self.unit, self.slot, len(self.starts)

    @property
    def days(self) -> float:
        return self.slot / DAY

    @property
    def mean_days(self) -> float:
        return 7 / len(self.starts)

    def ticks(self, values: np.ndarray) -> np.ndarray:
        weeks, within = np.divmod(values.astype(np.int64) - MONDAY, WEEK)
        return weeks * len(self.starts) + np.searchsorted(self.starts, within)

    def dates(self, ticks: np.ndarray) -> np.ndarray:
        weeks, slots = np.divmod(ticks, len(self.starts))
        return (weeks * WEEK + MONDAY + self.starts[slots]).astype("datetime64[us]")

    def usual_season(self) -> int:
        """A day's steps if every open day has as many, and else a week's."""
        counts = np.unique(self.starts // DAY, return_counts=True)[1]
        steps = int(counts[0]) if counts.min() == counts.max() > 1 else len(self.starts)
        return steps if steps <= _LONGEST_SEASON else min(int(counts.max()), super().usual_season())


@dataclass(frozen=True)
class Monthly(Dated):
    """Some days of each month; 31 stands for its last. With `size` 3, of each quarter."""

    unit = "month"
    month_days: tuple[int, ...] = (1,)
    clock: int = 0
    #: As in `numpy.busday_offset`: which way a day moves when it is no business day, and which days are.
    roll: str | None = None
    weekmask: str = "1111100"

    def __post_init__(self) -> None:
        if not 0 < len(self.month_days) <= 3:
            raise ValueError("its months have too many steps")

    def __str__(self) -> str:
        count, side = len(self.month_days), "after" if self.roll == "modifiedfollowing" else "before"
        length = f"1/{count} month" if count > 1 else f"{self.size} month" + "s" * (self.size > 1)
        ends = {1: "the first business day", MONTH_END: "the last business day"}
        days = (
            ends.get(day, f"day {day} or the business day {side}") if self.roll else f"day {day}"
            for day in self.month_days
        )
        return length + f" ({', '.join(days)})" * (count > 1 or bool(self.roll))

    @property
    def pace(self) -> tuple[Any, ...]:
        return self.unit, self.size, len(self.month_days)

    @property
    def days(self) -> float:
        return self.size * _CYCLE_DAYS["month"] / len(self.month_days)

    def ticks(self, values: np.ndarray) -> np.ndarray:
        """Those of the month's nearest steps."""
        count = len(self.month_days)
        firsts = values.astype("datetime64[M]").astype(np.int64) * count
        return firsts + np.abs(self.dates(firsts[:, None] + np.arange(count)) - values[:, None]).argmin(
            axis=1
        )

    def dates(self, ticks: np.ndarray) -> np.ndarray:
        months, places = np.divmod(ticks, len(self.month_days))
        first, following = (
            own.astype("datetime64[M]").astype("datetime64[D]") for own in (months, months + 1)
        )
        days = np.minimum(first + (np.array(self.month_days)[places] - 1), following - 1)
        if self.roll:
            days = np.busday_offset(days, 0, self.roll, self.weekmask)  # type: ignore[call-overload]
        return days + np.timedelta64(self.clock, "us")

    def holds(self, values: np.ndarray) -> bool:
        """A holiday may move a business day a little further."""
        misses = np.abs(self.dates(self.ticks(values)) - values).astype(np.int64)
        return not misses.any() or bool(self.roll and np.mean(misses > 0) <= 0.25 and misses.max() <= WEEK)


@dataclass(frozen=True)
class NumberedWeeks(Dated):
    """Its times are numbers, such as 202407 for week 7 of 2024."""

    unit = "week"
    #: Those with 53 weeks, in order.
    long_years: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.size} numbered week" + "s" * (self.size > 1)

    @property
    def days(self) -> float:
        return 7 * self.size

    def ticks(self, values: np.ndarray) -> np.ndarray:
        years, weeks = np.divmod(values.astype(np.int64), 100)
        return self._first_ticks(years) + weeks - 1

    def holds(self, values: np.ndarray) -> bool:
        return bool(np.isin(values[values % 100 == 53] // 100, self.long_years).all())

    def dates(self, ticks: np.ndarray) -> np.ndarray:
        """To within a few days."""
        years, weeks = self._years_and_weeks(ticks)
        return (years - 1970).astype("datetime64[Y]") + ((weeks - 1) * WEEK).astype("timedelta64[us]")

    def shown(self, ticks: np.ndarray) -> pl.Series:
        distinct, places = np.unique(ticks, return_inverse=True)
        between = self.style.removeprefix("{year}").partition("{")[0]
        years, weeks = (pl.Series(own).cast(pl.String) for own in self._years_and_weeks(distinct))
        texts = years + between + weeks.str.zfill(2 if ":02" in self.style else 1)
        return (texts if between else texts.cast(pl.Int64)).gather(places)

    def _first_ticks(self, years: np.ndarray) -> np.ndarray:
        return 52 * years + np.searchsorted(self.long_years, years)

    def _years_and_weeks(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        every = np.arange(10_000)
        years = np.searchsorted(self._first_ticks(every), ticks, "right") - 1
        return years, ticks - self._first_ticks(years) + 1


def frequency_of(description: Mapping[str, Any]) -> Frequency:
    """The way back from JSON."""
    fields = dict(description)
    unit = fields.pop("unit")
    if "day" in fields:
        # The first files of format 1 had one set of fields for every unit.
        unit, fields["month_days"] = "opening" if unit == "weekday" else unit, [fields["day"]]
    kind = {
        each.unit: each for each in (Frequency, Numbers, FixedStep, OpeningHours, Monthly, NumberedWeeks)
    }[unit]
    return kind(**{name: _hashable(v) for name, v in fields.items() if name in kind.__dataclass_fields__})


def calendar_size(cycles: Sequence[str]) -> int:
    return 2 * sum(len(_HARMONICS[cycle]) for cycle in cycles)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _length(microseconds: int) -> str:
    return str(timedelta(microseconds=microseconds)).removesuffix(", 0:00:00")
