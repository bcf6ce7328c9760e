"""Forecasts fall on the times that a series can have. pandas continues each calendar for comparison."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.tseries import holiday, offsets

from gatewise.data.options import NO_OPTIONS
from gatewise.data.series.frequency import frequency_of
from gatewise.data.series.reading import read_series
from gatewise.data.table.cells import as_text
from gatewise.errors import InputError


def table(times, name="ds"):
    return f"{name},y\n" + "".join(f"{time},{100 + row % 7}\n" for row, time in enumerate(times))


def ahead(series, count):
    """Through the description that a model keeps."""
    frequency = frequency_of(series.layout["frequency"])
    ticks = series.first_ticks[0] + (series.ends[0] + np.arange(count)) * frequency.size
    return as_text(frequency.shown(ticks)).to_list()


RULES = [
    *(("15min", 96), ("h", 24), ("5h", 5), ("D", 7), ("2D", 4), ("B", 5), ("W", 52), ("2W-FRI", 26)),
    *(("MS", 12), ("ME", 12), ("QE", 4), ("YS", 1), ("BME", 12), ("BMS", 12), ("BQE", 4), ("BQS-FEB", 4)),
    *(("BYE", 1), ("SMS", 24), ("SME", 24), ("WOM-3FRI", 12), ("LWOM-MON", 12), ("bh", 8)),
    (offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), 5),
    (offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat"), 6),
    (offsets.CustomBusinessDay(weekmask="Mon Thu"), 2),
    (offsets.CustomBusinessMonthEnd(weekmask="Sun Mon Tue Wed Thu"), 12),
    (offsets.BusinessHour(start=["08:30", "14:30"], end=["12:30", "17:30"]), 7),
    (offsets.CustomBusinessHour(weekmask="Sat Sun Mon Tue Wed Thu", start="10:00", end="22:00"), 12),
]


@pytest.mark.parametrize(("rule", "season"), RULES, ids=str)
def test_times_go_on_as_pandas_continues_them(rule, season):
    count = 300 if "h" in pd.tseries.frequencies.to_offset(rule).rule_code else 40
    dates = pd.date_range("1983-12-20", periods=count + 60, freq=rule)
    series = read_series({"ds": dates[:count].delete(7), "y": range(count - 1)}, NO_OPTIONS, {})
    assert pd.to_datetime(ahead(series, 60)).tolist() == dates[count:].tolist()
    assert (series.frequency.usual_season(), series.ends.tolist()) == (season, [count])
    short = read_series({"ds": dates[count - 2 : count], "y": [1, 2]}, NO_OPTIONS, series.layout)
    assert ahead(short, 60) == ahead(series, 60)


@settings(max_examples=40)
@given(st.sets(st.integers(0, 6), min_size=2), st.sets(st.integers(0, 23), min_size=1), st.integers(0, 167))
def test_any_open_days_and_hours_are_learnt(days, hours, start):
    every = pd.date_range("2024-01-01", periods=9 * 168, freq="h")[start:]
    times = every[every.day_of_week.isin(days) & every.hour.isin(hours)]
    cut = len(times) * 2 // 3
    series = read_series({"ds": times[:cut], "y": range(cut)}, NO_OPTIONS, {})
    assert pd.to_datetime(ahead(series, len(times) - cut)).tolist() == times[cut:].tolist()


def test_holidays_are_gaps_and_a_short_saturday_is_learnt(read):
    every = pd.date_range("2024-01-01", periods=7 * 168, freq="h")
    times = every[(every.hour >= 9) & (every.hour < np.array([17] * 5 + [12, 0])[every.day_of_week])]
    series = read(table(time for time in times[: 6 * 43] if time.day_of_year != 15))
    assert (pd.to_datetime(ahead(series, 43)).tolist(), series.frequency.usual_season()) == (
        list(times[-43:]),
        43,
    )
    month_starts = offsets.CustomBusinessMonthBegin(calendar=holiday.USFederalHolidayCalendar())
    series = read(table(pd.date_range("2019-03-01", "2024-04-01", freq=month_starts)))
    assert (ahead(series, 2), series.ends[0]) == (["2024-05-01", "2024-06-03"], 62)


@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_missing_at_random_are_no_closure(read, seed):
    times = pd.date_range("2024-01-01", periods=500, freq="h")
    kept = times[np.random.default_rng(seed).random(500) < 0.7]
    assert read(table(kept), absent="unknown").frequency.unit == "microsecond"


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin", "Europe/London", "Australia/Sydney"])
@pytest.mark.parametrize("rule", ["D", "B", "6h", "bh", "W", "MS"])
def test_steps_of_the_wall_clock_go_through_a_clock_change(read, zone, rule):
    local = pd.date_range(
        "2023-01-02" if rule == "MS" else "2024-02-01", "2024-12-15", freq=rule
    ).tz_localize(zone)
    past, future = local[local < "2024-09-01"], local[local >= "2024-09-01"]
    in_utc = read(table(past.tz_convert("UTC")))
    assert pd.to_datetime(ahead(in_utc, len(future))).tolist() == future.tolist()
    on_the_wall = future.tz_localize(None).tolist()
    frames = pd.Series(1.0, past), pl.DataFrame({"ds": pl.Series(past.to_pydatetime()), "y": 1.0})
    for series in (read(table(past)), *(read_series(frame, NO_OPTIONS, {}) for frame in frames)):
        assert pd.to_datetime(ahead(series, len(future))).tolist() == on_the_wall


def test_hours_go_on_in_utc_through_a_clock_change(read):
    times = pd.date_range("2024-10-26", periods=60, freq="h", tz="Europe/Berlin")
    series = read(table(times[:-1]))
    assert (pd.to_datetime(ahead(series, 1))[0], series.ends[0]) == (times[-1], 59)
    with pytest.raises(InputError, match="--repeats"):
        read(table(times.tz_localize(None)))


def months(first, last):
    return pd.date_range(first, last, freq="MS")


def iso_weeks(layout, first, last):
    return [layout.format(*day.isocalendar()) for day in pd.date_range(first, last, freq="W-MON")]


SPELLINGS = {
    "iso weeks": ("ds", iso_weeks("{}-W{:02}", "2019-06-01", "2020-12-21"), ["2020-W53", "2021-W01"], 52),
    "compact weeks": ("period", iso_weeks("{}{:02}", "2020-06-01", "2021-12-27"), ["202201", "202202"], 52),
    "52 a year": (
        "ds",
        [f"{y}-{w}" for y in range(2015, 2021) for w in range(1, 53)],
        ["2021-1", "2021-2"],
        52,
    ),
    "53 a year": (
        "ds",
        [f"{y}W{w:02}" for y in (2021, 2022) for w in range(1, 54)][:-1],
        ["2022W53", "2023W01"],
        52,
    ),
    "named weeks": ("week", [f"2024{week:02}" for week in range(1, 13)], ["202413", "202414"], 52),
    "compact months": ("ds", months("2022-05", "2023-12").strftime("%Y%m"), ["2024-01-01"], 12),
    "year.month": ("period", months("2021-01", "2024-12").strftime("%Y.%m"), ["2025-01-01"], 12),
    "year.month as numbers": (
        "ds",
        map(float, months("2021-01", "2024-10").strftime("%Y.%m")),
        ["2024-11-01"],
        12,
    ),
    "unnamed year.month": ("x", months("2024-07", "2024-12").strftime("%Y.%m")[::-1], ["2025-01-01"], 12),
    "year.quarter": ("ds", [f"{y}.{q}" for y in (2021, 2022) for q in range(1, 5)], ["2023-01-01"], 4),
    "shares of a year": ("time", [f"{1949 + month / 12:.3f}" for month in range(30)], ["1951-07-01"], 12),
    "Q1 2024": ("quarter", [f"Q{q} {y}" for y in (2022, 2023) for q in range(1, 5)], ["2024-01-01"], 4),
    "2024M01": ("x", months("2022-01", "2023-12").strftime("%YM%m"), ["2024-01-01"], 12),
    "Dec-23": ("month", months("1998-01", "2023-12").strftime("%b-%y")[::-1], ["2024-01-01"], 12),
    "23-Dec": ("x", months("2021-01", "2023-12").strftime("%y-%b"), ["2024-01-01"], 12),
    "two digits": ("date", pd.date_range("1930", "2001", freq="ME").strftime("%m/%d/%y"), ["2001-01-31"], 12),
    "month first": ("ds", months("2020-02", "2024-01").strftime("%m/%d/%Y"), ["2024-02-01"], 12),
    "day first": ("ds", months("2020-02", "2024-01").strftime("%d/%m/%Y"), ["2024-02-01"], 12),
    "years": ("Year", range(2023, 1990, -1), ["2024", "2025"], 1),
    "FY": ("year", [f"FY{year}" for year in range(2019, 2010, -1)], ["2020"], 1),
    "2001/02": ("year", [f"{year}/{year % 100 + 1:02}" for year in range(2000, 2012)], ["2012"], 1),
    "years of two digits": ("year", [f"{year % 100:02}" for year in range(1995, 2006)], ["2006"], 1),
    "Week 9": ("week", [f"Week {week}" for week in range(9, 0, -1)], ["10"], None),
    "W09-2024": ("week", [f"W{week:02}-2024" for week in range(9, 0, -1)], ["2024-W10"], 52),
    "1Q24": ("x", ["1Q24", "4Q23", "3Q23"], ["2024-04-01"], 4),
    "periods": ("week", pd.period_range("2024-01-01", periods=3, freq="W"), ["2024-01-22"], 52),
    "compact hours": ("ds", ["2024013122", "2024013123"], ["2024-02-01 00:00:00"], 24),
    "compact minutes": ("ds", ["20240131T2300", "20240131T233000"], ["2024-02-01 00:00:00"], 48),
    "unnamed years": ("Jahr", range(2023, 1990, -1), ["2024"], 1),
    "counted weeks": ("week", range(60, 0, -1), ["61"], None),
    "serials": ("date", range(45292, 45382), ["2024-03-31"], 7),
    "serial hours": ("ds", [f"{45292 + hour / 24:.5f}" for hour in range(60)], ["2024-01-03 12:00:00"], 24),
    "steps": ("step", range(45292, 45382), ["45382"], None),
    "unix": ("timestamp", range(1704067200, 1704067200 + 50 * 3600, 3600), ["1704247200"], 24),
    "drift": (
        "ds",
        ["2024-01-01 10:00:00", "2024-01-01 10:59:59.999", "2024-01-01 12:00:00"],
        ["2024-01-01 13:00:00"],
        24,
    ),
    "a logger": (
        "ds",
        [f"2024-01-01 10:{own}" for own in ("00:00", "00:59", "02:00")],
        ["2024-01-01 10:03:00"],
        1440,
    ),
    "over midnight": ("time", ["23:00", "23:30", "00:00", "00:30"], ["01:00:00"], 48),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_time_goes_on_rightly(read, name):
    header, times, following, season = SPELLINGS[name]
    series = read(table(times, header))
    assert (ahead(series, len(following)), series.frequency.usual_season()) == (following, season)
    assert not np.isnan(series.values.values).any()


@pytest.mark.parametrize(
    ("times", "choices"),
    [
        (
            months("2024-01", "2024-12").strftime("%m/%d/%Y"),
            {"month-first": "2025-01-01", "%d/%m/%Y": "2024-01-13"},
        ),
        (range(45292, 45382), {"excel": "2024-03-31", "number": "45382"}),
        ([f"24/01/{day}" for day in range(13, 20)], {"year-first": "2024-01-20", "day-first": "2020-01-24"}),
        ([f"Dec-{year}" for year in range(15, 24)], {"month-year": "2024-12-01", "%b-%y": "2024-12-01"}),
        (["2024|01|31|22", "2024|01|31|23"], {"%Y|%m|%d|%H": "2024-02-01 00:00:00"}),
    ],
)
def test_where_two_readings_fit_the_user_chooses(read, times, choices):
    with pytest.raises(InputError, match="--time-format"):
        read(table(times))
    assert {name: ahead(read(table(times), time_format=name), 1)[0] for name in choices} == choices


def test_a_models_step_settles_a_short_history(read):
    monthly = read(table(months("2020-01", "2023-12")))
    assert ahead(read(table(["01/01/2024", "02/01/2024"]), monthly), 1) == ["2024-03-01"]


@pytest.mark.parametrize(
    ("name", "times"), [("month", ["Jan", "Dec", "Nov"]), ("x", range(45330, 45292, -1))]
)
def test_a_series_is_not_run_backwards_for_want_of_a_reading(read, name, times):
    with pytest.raises(InputError, match="--time-format"):
        read(table(times, name))


HOURS = pd.date_range("2023-12-30", periods=80, freq="h")


@pytest.mark.parametrize(
    ("header", "layout", "time"),
    [
        ("year,month,day,hour", "%Y,%m,%d,%H", None),
        ("Hour,Day,Month,Year", "%H,%d,%b,%Y", None),
        ("a,b,c,d", "%Y,%m,%d,%H", "a,b,c,d"),
        ("Date,Time", "%d/%m/%Y,%H:%M:%S", None),
        ("Time,Day", "%I:%M %p,%Y-%m-%d", None),
        ("date,hr", "%Y-%m-%d,%H", None),
        ("السنة,الشهر,اليوم,الساعة", "%Y,%m,%d,%H", None),
    ],
)
def test_a_date_may_be_split_over_columns(read, header, layout, time):
    series = read(table(HOURS.strftime(layout)[::-1], header), time=time)
    assert (ahead(series, 1), series.ends[0]) == (["2024-01-02 08:00:00"], 80)
    assert ahead(read(table(HOURS.strftime(layout), header), series), 1) == ["2024-01-02 08:00:00"]


@pytest.mark.parametrize(
    ("header", "rows", "following"),
    [
        ("year,month", ["2023,November", "2023,December", "2024,January"], "2024-02-01"),
        ("year,quarter", ["2023,Q3", "2023,Q4", "2024,1"], "2024-04-01"),
        ("year,week", ["2023,51", "2023,52", "2024,1"], "2024-W02"),
        ("shop,year,month", ["a,2023,11", "b,2023,11", "a,2023,12", "b,2023,12"], "2024-01-01"),
        ("date,year,month", ["2023-11-01,2023,11", "2023-12-01,2023,12"], "2024-01-01"),
        ("pressure,y0", ["2021.5,1", "2021.3,1", "2020.7,1", "2021.1,1", "2020.4,1", "2021.8,1"], "7"),
        ("hour", [22, 23, 0, 1], "5"),
    ],
)
def test_the_parts_that_tell_the_rows_apart_are_the_time(read, header, rows, following):
    assert ahead(read(table(rows, header)), 1) == [following]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([f"{date(2024, 1, 20) + timedelta(day):%b-%d}" for day in range(30)], "has no year"),
        ([f"1445-03-{day}" for day in range(10, 20)], "Hijri"),
        ([*HOURS[:30], "2023-12-31 06:17:00", *HOURS[31:]], "line 32: .* off the series' steps of 1:00:00"),
        ([*months("2020-01", "2023-12").strftime("%Y%m"), "202313"], "line 50: '202313' .* not a time"),
        (["Jan", "Feb"], "--time-format"),
        (pd.date_range("2024-01-20", periods=50).strftime("%y%m%d"), "a date without separators"),
        (months("2021-01", "2023-06").strftime("%y%m"), "a date without separators"),
        (HOURS.strftime("%d.%m.%Y %H.%M"), "--time-format"),
    ],
)
def test_times_that_cannot_be_continued_are_named(read, times, message):
    with pytest.raises(InputError, match=message):
        read(table(times))


@pytest.mark.parametrize(
    ("stored", "rule"), [({"unit": "weekday", "day": 1}, "B"), ({"unit": "month", "day": 31}, "ME")]
)
def test_a_grid_of_format_1_still_serves(read, stored, rule):
    dates = pd.date_range("2024-01-25", periods=8, freq=rule)
    layout = {"target": "y", "id": None, "time": "ds", "covariates": [], "is_wide": False}
    layout["frequency"] = stored | {"size": 1, "clock": 0, "is_utc": False}
    series = read_series({"ds": dates[:2], "y": [1, 2]}, NO_OPTIONS, layout)
    assert pd.to_datetime(ahead(series, 6)).tolist() == dates[2:].tolist()
