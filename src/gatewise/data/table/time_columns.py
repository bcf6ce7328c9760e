"""Finds the column of times, or the several over which a date is split."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from gatewise.data.table import columns
from gatewise.data.table.cells import BLOCK_ROWS, as_text, blocks, joined
from gatewise.data.table.date_formats import MONTHS, NO_YEAR, plain
from gatewise.data.table.numbers import look_like_numbers
from gatewise.data.table.table import Table, listing, name_key
from gatewise.data.table.time_readings import LIKELY_SERIALS, written_dates
from gatewise.errors import InputError

TIME_NAMES = (
    {"ds", "timestamp", "datetime", "التاريخ", "تاريخ"},
    {"date", "datum", "fecha"},
    {"time", "t", "step", "timestep", "cycle", "period", "الوقت", "الفترة"},
)
#: From the largest part of a date to the smallest.
_PART_NAMES = {
    "year": {"year", "yr", "yyyy", "fy", "fiscalyear", "isoyear", "السنة", "سنة", "العام"},
    "date": {"date", "التاريخ", "تاريخ"},
    "quarter": {"quarter", "qtr", "الربع"},
    "month": {"month", "mnth", "mon", "mo", "الشهر", "شهر"},
    "week": {"week", "wk", "isoweek", "weekno", "weeknumber", "weekofyear", "الأسبوع", "الاسبوع"},
    "day": {"day", "dayofmonth", "اليوم", "يوم"},
    "time": {"time", "الوقت"},
    "hour": {"hour", "hr", "الساعة"},
    "minute": {"minute", "الدقيقة"},
    "second": {"second", "seconds", "sec", "الثانية"},
}
_SPLITS = (
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "month", "day", "time"),
    ("date", "hour", "minute", "second"),
    ("date", "time"),
    ("year", "week"),
    ("year", "quarter"),
)
_CYCLES = {"quarter": 4, "month": 12, "week": 53, "day": 31, "hour": 24, "minute": 60, "second": 60}
_YEARS = (1700, 2200)


def is_time_name(name: str) -> bool:
    return name_key(name) in set().union(*TIME_NAMES, *_PART_NAMES.values())


def look_like_dates(texts: pl.Series) -> bool:
    texts = texts.filter(texts.str.strip_chars() != "").head(20)
    if not len(texts) or not plain(texts).str.contains("[0-9]").all():
        return False
    if texts.str.contains(r"^\s*[0-9]+[.,][0-9]+\s*$").any():
        # A sensor may read 2024.5, but does not count 2024.11, 2024.12, 2025.01.
        periods = texts.unique(maintain_order=True).str.extract(r"[.,]([0-9]+)").cast(pl.Int64, strict=False)
        if len(periods) < 4 or (periods.diff().abs() == 1).sum() < 0.7 * (len(periods) - 1):
            return False
    return any(not each.misfits.any() for each in written_dates(texts))


def named_time_columns(table: Table, trained: str | Sequence[str] | None, *taken: int | None) -> list[int]:
    """Those that the option or the model names, or else the one with a usual name or with dates."""
    if table.options.time is not None:
        return columns.all_named(table, [table.options.time])
    known = [table.find(name) for name in ([trained] if isinstance(trained, str) else trained or ())]
    if known and None not in known:
        return [column for column in known if column is not None]
    spare = [column for column in range(len(table.names)) if column not in taken]
    usual = columns.usually_named(table, TIME_NAMES, *taken)
    if usual is not None and not _are_clocks(table, usual):
        return [usual]
    dated = [column for column in spare if look_like_dates(as_text(table.columns[column].head(40)))]
    dated = [column for column in dated if column == usual or not _are_durations(table, column)]
    days = [column for column in dated if not _are_clocks(table, column)]
    days = [column for column in days if not look_like_numbers(table.sample(column))] or days
    return [columns.only(table, days or dated, "time", "--time")] if dated else []


def completed(table: Table, time: list[int], groups: np.ndarray, *taken: int | None) -> list[int]:
    """The columns, such as `year` and `month`, or `hour` beside a date, that tell a group's rows apart.

    Without them, `time` as it is.
    """
    if table.options.time is not None or len(time) > 1:
        return time
    spare = [column for column in range(len(table.names)) if column not in (*taken, *time)]
    parts = {
        part: columns.usually_named(table, [names], *taken, *time) for part, names in _PART_NAMES.items()
    }
    parts["time"] = next((column for column in spare if _are_clocks(table, column)), None)
    whole = {"date": time[0]} if time else {}
    if time and _part(table, time[0]) in ("month", "quarter", "day") and parts["year"] is not None:
        whole = {_part(table, time[0]): time[0]} if _lack_a_year(table, time[0]) else whole
    if time and _are_clocks(table, time[0]):
        whole = {"time": time[0]}
    choices = []
    for split in _SPLITS:
        found = [(parts | whole).get(part) for part in split] + [None]
        own = [column for column in found[: found.index(None)] if column is not None]
        choices += [own[:count] for count in range(2, len(own) + 1) if set(time) <= set(own[:count])]
    if not time:
        single = [own for part, own in parts.items() if own is not None and _counts(table, own, part, groups)]
        single += [own for own in spare if _runs_through(table, own, _YEARS, [1])]
        single += [own for own in spare if _runs_through(table, own, LIKELY_SERIALS, [1, 7, 28, 29, 30, 31])]
        choices += [[column] for column in single]
    elif "date" in whole and not share_repeated(table, time, groups):
        return time
    # Days alone may tell the rows apart by chance, so the year and the month count where they are given.
    unique = [own for own in choices if not share_repeated(table, own, groups)]
    repeating = [own for own in choices if _part(table, own[0]) in ("year", "date") or own[0] in time]
    return next(iter(unique), None) or max(repeating, key=len, default=time)


def stored_names(table: Table, time: Sequence[int]) -> str | list[str] | None:
    """For a model's layout."""
    names = [table.names[column] for column in time]
    return names if len(names) > 1 else next(iter(names), None)


def share_repeated(table: Table, time: Sequence[int], groups: np.ndarray) -> float:
    """Of the rows, those whose group had their time before."""
    hashes = groups.astype(np.uint64)
    for column in time:
        for start, block in blocks(table.columns[column]):
            own = hashes[start : start + len(block)]
            own[:] = own * np.uint64(0x9E3779B97F4A7C15) + as_text(block).hash().to_numpy()
    hashes.sort()
    return np.count_nonzero(hashes[1:] == hashes[:-1]) / len(hashes)


def joined_parts(table: Table, time: Sequence[int]) -> pl.Series:
    """A date that is split over columns, as one text. Columns without a usual name go from large to small."""
    parts = [_part(table, column) for column in time]
    parts = ["time" if _are_clocks(table, each) else part for each, part in zip(time, parts, strict=True)]
    is_dated = look_like_dates(table.sample(time[0])) and not _lack_a_year(table, time[0])
    parts[0] = "date" if is_dated else parts[0]
    splits = [split[: len(time)] for split in _SPLITS if len(split) >= len(time)]
    split = next((own for own in splits if set(own) == set(parts)), None)
    if split is None:
        fitting = (own for own in splits if all(a in ("", b) for a, b in zip(parts, own, strict=True)))
        if (split := next(fitting, None)) is None:
            raise InputError(
                f"cannot make a time of {listing([table.names[column] for column in time])}; --time takes "
                "the likes of year,month,day,hour, year,week, year,quarter or date,time"
            )
        parts = list(split)
    kind, texts = pl.Categorical(pl.Categories.random()), []
    for block in table.select([time[parts.index(part)] for part in split]).blocks(BLOCK_ROWS):
        text = pl.Series([""] * len(block), dtype=pl.String)
        for index, part in enumerate(split):
            own = plain(block.texts(index)).str.replace(r"^([0-9]+)\.0*$", "$1")
            own = own.str.replace(r"^(w|wk|week|q)\W?", "") if part in ("week", "quarter") else own
            own = own.str.replace(" 00:00:00$", "") if part == "date" else own
            lead = {"week": "-W", "quarter": "-Q", "month": "-", "day": "-", "time": " ", "hour": " "}
            own = own.str.zfill(2) if part in ("week", "minute", "second") else own
            text = text + lead.get(part, ":" * (index > 0)) + own + ":00" * (part == "hour" == split[-1])
        texts.append((text + "-1" * (split[-1] == "month")).cast(kind))
    return joined(texts)


def _part(table: Table, column: int) -> str:
    key = name_key(table.names[column])
    return next((part for part, names in _PART_NAMES.items() if key in names), "")


def _are_clocks(table: Table, column: int) -> bool:
    if table.columns[column].dtype.is_numeric() or table.columns[column].dtype in (pl.Date, pl.Datetime):
        return False
    texts = plain(as_text(table.columns[column].head(20)))
    return (
        texts.str.contains(r"^[0-9]+(:[0-9:.,]+ ?([ap]m)?| ?[ap]m)(z|[+-][0-9:]+)?$").all() and len(texts) > 0
    )


def _are_durations(table: Table, column: int) -> bool:
    """Lengths of time look like times of day, but seldom only rise or only fall."""
    if not _are_clocks(table, column):
        return False
    rises = np.diff(next(written_dates(as_text(table.columns[column].head(20)))).values) > np.timedelta64(0)
    return bool(0.2 < rises.mean() < 0.8) if len(rises) else False


def _lack_a_year(table: Table, column: int) -> bool:
    return any(
        each.format == NO_YEAR and not each.misfits.any() for each in written_dates(table.sample(column))
    )


def _counts(table: Table, column: int, part: str, groups: np.ndarray) -> bool:
    """Whether its numbers go on, and do not start again as the hours of a day do."""
    texts = plain(as_text(table.columns[column].head(BLOCK_ROWS)))
    months = texts.str.head(3).replace_strict(MONTHS, range(1, 13), default=None)
    numbers = texts.str.extract(r"^\D*([0-9.]+)$").cast(pl.Float64, strict=False).fill_null(months).to_numpy()
    if part == "year" or np.isnan(numbers).any():
        return texts.str.contains("[0-9]").all()
    order = np.argsort(groups[: len(numbers)], kind="stable")
    steps = np.diff(numbers[order])[np.diff(groups[order]) == 0]
    # Months without a year can put nothing in order, but may show that the rows run backwards.
    if months.count():
        return bool(np.all(steps % 12 == 11)) and len(steps) > 0
    return bool(numbers.max() > _CYCLES.get(part, 0) or (steps > 0).all() or (steps < 0).all())


def _runs_through(table: Table, column: int, bounds: tuple[int, int], usual_steps: Sequence[int]) -> bool:
    """Whether it holds numbers of that size which mostly go up, or mostly go down, by such steps."""
    numbers = as_text(table.columns[column].head(200)).str.strip_chars().cast(pl.Float64, strict=False)
    if numbers.has_nulls() or not numbers.is_between(*bounds).all():
        return False
    steps = np.diff(numbers.unique(maintain_order=True).to_numpy())
    return len(steps) > 3 and any(np.isin(sign * steps, usual_steps).mean() > 0.7 for sign in (1, -1))


def holds_years(table: Table, column: int) -> bool:
    return _part(table, column) == "year" or _runs_through(table, column, _YEARS, [1])
