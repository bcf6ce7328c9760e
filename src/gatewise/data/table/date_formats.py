"""The ways in which people write dates and times of day, as formats for polars to parse."""

from collections.abc import Iterable
from datetime import date

import numpy as np
import polars as pl

from gatewise.data.table.cells import WESTERN_DIGITS

_ARABIC_MONTHS = {
    "jan": "يناير,كانون الثاني,جانفي",
    "feb": "فبراير,شباط,فيفري",
    "mar": "مارس,آذار,اذار",
    "apr": "أبريل,إبريل,ابريل,نيسان,أفريل",
    "may": "مايو,أيار,ايار,ماي",
    "jun": "يونيو,يونيه,حزيران,جوان",
    "jul": "يوليو,يوليه,تموز,جويلية",
    "aug": "أغسطس,اغسطس,آب,أوت",
    "sep": "سبتمبر,أيلول,ايلول",
    "oct": "أكتوبر,اكتوبر,تشرين الأول,تشرين الاول",
    "nov": "نوفمبر,تشرين الثاني",
    "dec": "ديسمبر,كانون الأول,كانون الاول",
}
MONTHS = list(_ARABIC_MONTHS)
_PLAIN = {
    **WESTERN_DIGITS,
    **{name: month for month, names in _ARABIC_MONTHS.items() for name in names.split(",")},
    **{"صباحا": "am", "مساء": "pm", "ص": "am", "م": "pm", "a.m.": "am", "p.m.": "pm", "،": ","},
}
_CLOCK = (
    r"(?:^|[t\s,_]+)(?P<hour>[0-9]{1,4})"
    r"(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:[.,][0-9]+)?))?\s*(?P<half>[ap]m)?|\s*(?P<bare>[ap]m))"
    r"\s*(?:(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?)$"
)
_COMPACT = r"^((?:19|20)[0-9]{6})t?([0-9]{2})([0-9]{2})?([0-9]{2})?(z?)$"
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)(day|s|sday|nesday|rs|rsday|urday)?\b"
_MONTH = (
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)\b"
)

# Dates are normalised first: every separator is a dash, and a month's name has three letters.
_CERTAIN = [
    *("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%d-%b-%y", "%b-%d-%y"),
    *("%b-%Y", "%Y-%b", "%m-%Y", "%Y-m-%m", "%G-w-%V-%u"),
]
NO_YEAR = "no-year"
#: Each reading of a column, by the name that `--time-format` gives it.
FORMATS = {
    "day-first": [*_CERTAIN, "%d-%m-%Y", "%d-%m-%y"],
    "month-first": [*_CERTAIN, "%m-%d-%Y", "%m-%d-%y"],
    "year-first": [*_CERTAIN, "%y-%m-%d"],
    "year-month": [*_CERTAIN, "%Y-%m", "%y-%b"],
    "month-year": [*_CERTAIN, "%b-%y", "%m-%y"],
    NO_YEAR: ["%b-%d", "%d-%b"],
}
# Data seldom reaches further ahead, which settles the century of a year of two digits.
_YEARS_AHEAD = 10


def plain(texts: pl.Series) -> pl.Series:
    texts = texts.str.head(100).str.to_lowercase()
    if texts.str.contains(r"[^ -~]|\.m\.").any():
        texts = texts.str.normalize("NFKC").str.replace_all(r"[\p{Cf}\p{Mn}]", "")
        texts = texts.str.replace_many(_PLAIN, leftmost=True)
    return texts.str.strip_chars()


def is_month(text: str) -> bool:
    return text[:3] in MONTHS


def split_clocks(texts: pl.Series) -> pl.DataFrame:
    """For plain texts: what comes before the time of `day`, that `clock` in microseconds (null if it is
    impossible), and its `offset` in minutes ahead of UTC (null if it names no zone).
    """
    hour, minute, hours, minutes = (
        pl.col(name).cast(pl.Int64).fill_null(0) for name in ("hour", "minute", "hours", "minutes")
    )
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    half, day = pl.coalesce("half", "bare"), pl.col("day")
    # Without a date, the hours may be those that have passed.
    last_hour = pl.when(half.is_not_null()).then(12).when(day == "").then(9999).otherwise(24)
    whole = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm").cast(pl.Int64))
    clock = (whole * 60 + minute) * 60_000_000 + (second * 1e6).round().cast(pl.Int64)
    offset = (60 * hours + minutes) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    if texts.str.contains(_COMPACT).any():
        texts = (
            texts.str.replace(_COMPACT, "$1 $2:$3:$4$5")
            .str.replace("::", ":00:")
            .str.replace(r":(z?)$", "$1")
        )
    parts = texts.str.extract_groups(_CLOCK).struct.unnest().with_columns(day=texts.str.replace(_CLOCK, ""))
    return parts.select(
        day,
        clock=pl.when((hour <= last_hour) & (minute < 60) & (second < 61)).then(clock),
        offset=pl.when(pl.coalesce("utc", "sign").is_not_null()).then(offset).cast(pl.Int16),
    )


def normalised(days: pl.Series) -> pl.Series:
    # Of a period from one date to another, the first stands for it.
    days = days.str.replace(r"^([0-9-]{10})/[0-9-]{10}$", "$1")
    days = days.str.replace(_WEEKDAY, "").str.replace_all(r"([0-9])(st|nd|rd|th)\b", "$1")
    days = days.str.replace(r"^((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])$", "$1-$2-$3")
    days = days.str.replace(r"^((?:19|20)[0-9]{2})([0-9]{2})$", "$1-$2")
    days = days.str.replace_all(r"([0-9])([a-z])", "$1-$2").str.replace_all(r"([a-z])([0-9])", "$1-$2")
    days = days.str.replace_all(r"[\s./,_'年月日-]+", "-").str.strip_chars("-").str.replace(_MONTH, "$1")
    days = days.str.replace(r"^(q|w|wk|week|kw)-([0-9]{1,2})-([0-9]{2}|[0-9]{4})$", "${3}-${1}-$2")
    days = days.str.replace(r"^([1-4])-q-([0-9]{2}|[0-9]{4})$", "${2}-q-$1")
    quarters = {f"-q-{number}": f"-{month}" for number, month in enumerate(("jan", "apr", "jul", "oct"), 1)}
    return days.str.replace_many(quarters).zip_with(days.str.contains(r"-q-[1-4]$"), days)


def parsed(days: pl.Series, formats: Iterable[str]) -> np.ndarray:
    """Normalised dates as `datetime64[D]`, each by the first format that fits it; NaT where none does."""
    dates = np.full(len(days), "NaT", "datetime64[D]")
    is_short = np.zeros(len(days), bool)
    for pattern in formats:
        if not len(rows := np.flatnonzero(np.isnat(dates))):
            break
        texts = days.gather(rows)
        for field, filler in (("d", "1"), ("y", "2000")):
            if f"%{field}" not in pattern.lower() and "%G" not in pattern:
                texts, pattern = texts + f"-{filler}", f"{pattern}-%{field.replace('y', 'Y')}"
        found = texts.str.to_date(pattern, strict=False)
        # %Y takes a year of any length, and %y one of a single digit.
        place = pattern.split("-").index("%y") if "%y" in pattern else None
        if place is None:
            is_whole = found.dt.year().is_between(1000, 2999)
        else:
            is_whole = texts.str.split("-").list.get(place, null_on_oob=True).str.len_bytes() == 2
        kept = np.flatnonzero((is_whole & found.is_not_null()).fill_null(False).to_numpy())
        dates[rows[kept]], is_short[rows[kept]] = found.to_numpy()[kept], place is not None
    if is_short.any():
        dates[is_short] = in_their_century(pl.Series(dates[is_short])).to_numpy()
    return dates


def in_their_century(dates: pl.Series) -> pl.Series:
    """Years of two digits, placed so that they span the shortest time and end around the present."""
    years = dates.dt.year().to_numpy()
    present = np.unique(years % 100)
    last = int(present[np.diff(present, append=present[0] + 100).argmax()])
    latest = date.today().year + _YEARS_AHEAD
    latest -= (latest - last) % 100
    return dates.dt.offset_by(pl.Series(latest - (latest - years) % 100 - years).cast(pl.String) + "y")
