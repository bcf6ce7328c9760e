"""Every reading that the texts of a column of times allow: dates, numbered weeks, or plain numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gatewise.data.table import date_formats
from gatewise.data.table.cells import as_text, blocks, factorised, joined

#: Names that say what a column of numbers counts.
STEP_NAMES = {"t", "step", "timestep", "cycle", "frame", "sample"}
DATE_NAMES = {
    "date",
    "datetime",
    "timestamp",
    "datum",
    "fecha",
    "day",
    "week",
    "month",
    "التاريخ",
    "تاريخ",
    "اليوم",
    "الشهر",
}
_EXCEL_EPOCH = np.datetime64("1899-12-30", "us")
# Serial dates from 1954 to 2119 under such a name; under another, only those from 1990 to 2040 may be dates.
_SERIALS, LIKELY_SERIALS = (20_000, 80_000), (32_874, 51_136)
_YEAR_AND_PERIOD = r"^(?P<year>(?:1[89]|2[01])[0-9]{2})-(?P<mark>(?:w|wk|week|kw)-)?(?P<period>[0-9]{1,2})$"


@dataclass(frozen=True)
class Times:
    """One reading of some texts. `values` are NaT or NaN where it does not fit."""

    #: `datetime64[us]` as the clock on the wall shows it; else float64, with week 7 of 2024 as 202407.
    values: np.ndarray
    #: What `--time-format` calls this reading.
    format: str
    #: Minutes ahead of UTC, NaN where a text names no zone; None if none does.
    offsets: np.ndarray | None = None
    #: How to write further times, if not as ISO dates: "clock", a unit of Unix time, or a week's template.
    style: str = ""

    @property
    def are_dates(self) -> bool:
        return self.values.dtype.kind == "M"

    @property
    def are_weeks(self) -> bool:
        return self.format == "year-week"

    @property
    def instants(self) -> np.ndarray:
        """What orders them: dates in UTC where they name their zone."""
        return self.values if self.offsets is None else self.values - self.offsets.astype("timedelta64[m]")

    @property
    def misfits(self) -> np.ndarray:
        return np.isnat(self.values) if self.are_dates else np.isnan(self.values)


def written_dates(cells: pl.Series, key: str = "", wanted: str | None = None) -> Iterator[Times]:
    """The readings of cells that spell dates or times of day. `key` is that of their column's name."""
    kind = pl.Categorical(pl.Categories.random())
    days, clocks = [], np.empty(len(cells), "timedelta64[us]")
    offsets = None
    for start, block in blocks(cells):
        parts = date_formats.split_clocks(date_formats.plain(as_text(block)))
        days.append(parts["day"].cast(kind))
        clocks[start : start + len(block)] = parts["clock"].cast(pl.Duration("us")).to_numpy()
        if parts["offset"].count():
            offsets = np.full(len(cells), np.nan, np.float32) if offsets is None else offsets
            offsets[start : start + len(block)] = parts["offset"].cast(pl.Float32).to_numpy()
    written, codes = factorised(joined(days))
    if (written == "").all():
        yield Times(np.datetime64("1970-01-01", "us") + clocks, "clock", offsets, "clock")
        return
    readings = [each for each in _days(written, key, wanted) if wanted in (None, each.format)]
    # Of those that do not fit, the nearest serves to name the cell that is at fault.
    fewest = min((each.misfits.sum() for each in readings), default=0)
    seen: set[bytes] = set()
    for each in readings:
        if each.misfits.sum() == fewest and each.values.tobytes() not in seen:
            seen.add(each.values.tobytes())
            values = each.values[codes] + clocks if each.are_dates else each.values[codes]
            yield replace(each, values=values, offsets=offsets)


def _days(written: pl.Series, key: str, wanted: str | None) -> Iterator[Times]:
    if wanted is None and written.str.contains(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$").all():
        yield Times(date_formats.parsed(written, ["%Y-%m-%d"]), "day-first")
        return
    days = written
    if written.str.contains(r"^[0-9]{4}\.0[0-9]$").any():
        # As a number, 2021.10 has lost its last digit.
        days = days.str.replace(r"^([0-9]{4}\.[0-9])$", "${1}0")
    if "quarter" in key:
        days = days.str.replace(r"^([0-9]{4})([1-4])$", "$1-$2")
    # Decimals and negative numbers only look like dates.
    is_number = written.str.contains(r"^[+-]|^[0-9]{1,3}[.,][0-9]+$")
    days = date_formats.normalised(days).set(is_number, "")
    has_dots = written.str.contains(r"^[0-9]+\.[0-9]+\.[0-9]").all()
    parts = days.str.extract_groups(_YEAR_AND_PERIOD).struct.unnest()
    year, period = (parts[name].cast(pl.Float64).to_numpy() for name in ("year", "period"))
    if len(year) > 1 and days.str.len_bytes().eq(7).all() and ((year + 1) % 100 == period).all():
        # A financial year, such as 2019/20.
        yield Times(year, "number")
        return
    is_weekly = parts["mark"].count() > 0 or "week" in key or "سبوع" in key
    unlikely = {
        # Nobody writes the month first with dots, nor leaves the year out of monthly dates.
        "month-first": has_dots,
        date_formats.NO_YEAR: days.str.extract("([a-z]+)").n_unique() == len(days),
        "year-month": is_weekly,
    }
    for name, formats in date_formats.FORMATS.items():
        if wanted or not unlikely.get(name):
            yield Times(date_formats.parsed(days, formats), name)
    if not np.isnan(period).all():
        # A single period past 12 is more likely a mistyped month.
        if wanted or is_weekly or len(np.unique(period[period > 12])) > 1 or np.nanmin(period) > 12:
            weeks = np.where((period >= 1) & (period <= 53), 100 * year + period, np.nan)
            yield Times(weeks, "year-week", style=_week_template(written.filter(~np.isnan(period))))
        quarters = (parts["year"] + "-q-" + parts["period"]).fill_null("")
        yield Times(date_formats.parsed(date_formats.normalised(quarters), ["%Y-%b"]), "year-quarter")


def _week_template(written: pl.Series) -> str:
    between = re.sub(r"[0-9{}]", "", written[0]).upper() if written[0][:4].isdecimal() else "-W"
    is_padded = between in (".", "-W") or not written.str.contains(r"\D[1-9]$").any()
    return "{year}" + between + ("{week:02}" if is_padded else "{week}")


def counted_times(numbers: np.ndarray, key: str, wanted: str | None) -> Iterator[Times]:
    """The readings of plain numbers that their size and their column's name allow, or that is `wanted`."""
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    is_step, is_dated = key in STEP_NAMES, key in DATE_NAMES or "date" in key
    first, last = _SERIALS if is_dated else LIKELY_SERIALS
    is_serial = first <= low <= high <= last and not is_step
    if (is_serial or wanted == "excel") and 0 < low <= high < 3e6:
        yield Times(_EXCEL_EPOCH + _rounded(numbers * 86_400_000, "ms"), "excel")
        # Hours as shares of a day are no steps that anyone would number.
        if wanted is None and (is_dated or np.abs(numbers * 1000 - np.round(numbers * 1000)).max() > 1e-3):
            return
    units = [unit for power, unit in enumerate(("s", "ms", "us", "ns")) if high < 5e9 * 1000**power]
    if units and (wanted == "unix" or (low > 3e8 * 1000 ** (4 - len(units)) and not is_step)):
        microseconds = numbers * 1e6 / 1000 ** (4 - len(units))
        yield Times(np.datetime64(0, "us") + _rounded(microseconds, "us"), "unix", style=units[0])
        if wanted is None:
            return
    # R writes a month as a share of its year, such as 1949.083.
    months = numbers * 12
    if (
        1000 < low <= high < 3000
        and np.abs(months - months.round()).max() < 0.07
        and (months.round() % 3).any()
    ):
        dates = np.datetime64("0000-01") + _rounded(months, "M")
        yield Times(dates.astype("datetime64[us]"), "year-month")
        if wanted is None:
            return
    if (
        key == "year"
        and wanted is None
        and 0 <= low <= high < 100
        and not np.isin(numbers, range(41, 50)).any()
    ):
        # Years of two digits; from 1 up, they just count.
        numbers = numbers + np.where(numbers > 45, 1900, 2000) * (high > 45)
    yield Times(numbers, "number")


def _rounded(numbers: np.ndarray, unit: str) -> np.ndarray:
    return np.round(numbers).astype(f"timedelta64[{unit}]")
