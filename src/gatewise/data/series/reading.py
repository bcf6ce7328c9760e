"""Series from long tables, wide tables, `.tsf` files and arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gatewise.data.io.files import suffix_of
from gatewise.data.options import ReadOptions
from gatewise.data.reading import index_columns, is_tabular, read_table
from gatewise.data.series.absences import with_absences_settled
from gatewise.data.series.covariates import ROLES
from gatewise.data.series.frequency import Dated
from gatewise.data.series.long import read_long
from gatewise.data.series.series import Series
from gatewise.data.series.tsf import read_tsf
from gatewise.data.series.wide import first_value_column, read_wide
from gatewise.data.table.cells import as_text, column_of, joined
from gatewise.data.table.columns import say_read
from gatewise.data.table.numbers import with_numbers_as_data
from gatewise.data.table.table import Table, first_nested
from gatewise.errors import InputError


def read_series(data: Any, options: ReadOptions, trained: Mapping[str, Any]) -> Series:
    """`trained` is a model's layout, or empty in training."""
    if suffix_of(data) == ".tsf":
        table, (series, is_absent, roles) = read_tsf(data, options, trained)
    else:
        named = options.target or trained.get("targets") or trained.get("target")
        names = [
            *(named if isinstance(named, list) else [named]),
            *(getattr(options, role) or trained.get(role) for role in ("id", "time")),
        ]
        table = _as_table(
            data, [name for name in names if isinstance(name, str)] or ["y", "ds", "unique_id"], options
        )
        if (first := first_value_column(table, trained)) is not None:
            table, (series, is_absent, roles) = read_wide(table, first, trained)
        else:
            table = with_numbers_as_data(table).require_rows()
            series, is_absent, roles = read_long(table, trained)
    if not series.ends.all():
        raise InputError(f"{series.name(int(series.ends.argmin()))} has no values")
    # A file without this field was trained when an absent step was always unknown.
    choice = options.settled("absent") or (trained.get("absent", "unknown") if trained else None)
    if is_absent is not None or choice == "zero":
        is_absent = np.zeros(len(series.values.values), bool) if is_absent is None else is_absent
        series = with_absences_settled(series, is_absent, choice)
    layout = {
        "is_wide": False,
        **series.layout,
        "frequency": series.frequency.description(),
        "absent": choice,
    }
    advice = "" if trained else f"give each its role with --{', --'.join(ROLES)}"
    say_read(table, _summary(series, "one in each row, " * layout["is_wide"]), roles, advice)
    return replace(series, layout=layout)


def _summary(series: Series, remark: str) -> str:
    frequency, steps = series.frequency, (series.ends - series.beginnings).sum()
    firsts, lasts = (
        series.first_ticks + own * frequency.size for own in (series.beginnings, series.ends - 1)
    )
    first, last = as_text(frequency.shown(np.array([firsts.min(), lasts.max()])))
    gaps = 1 - np.count_nonzero(~np.isnan(series.values.values)) / steps
    share = "no" if not gaps else "under 0.1%" if gaps < 0.001 else f"{gaps:.1%}"
    zone = f" by the clock of {frequency.zone}" if isinstance(frequency, Dated) and frequency.zone else ""
    span = f"from {first} to {last}"
    return f"{len(series.ids):,} series, {remark}steps of {frequency}{zone}, {span}, {share} gaps"


def _as_table(data: Any, expected: list[str], options: ReadOptions) -> Table:
    """An array or list is one series, or a series in each row."""
    if is_tabular(data) or not np.iterable(data):
        return read_table(data, expected, options)
    cells: dict[str, Any] = index_columns(data) | {"y": data}
    rows = data if hasattr(data, "shape") else list(data)
    if isinstance(rows, list) and (not rows or isinstance(rows[0], Mapping)):
        return read_table(rows, options=options)
    table = Table.from_columns(cells | {"y": rows}, has_names=False, options=options)
    if first_nested(table.columns[-1]) is None:
        return table
    parts = [
        Table.from_columns({f"the series at index {number}": row}).columns[0]
        for number, row in enumerate(rows)
    ]
    values = joined(parts)
    if first_nested(values) is not None:
        raise InputError(
            "an array holds one series, (steps,), or several, (series, steps); this one has more axes"
        )
    width = len(str(len(parts) - 1))
    ids = column_of([f"{number:0{width}}" for number in range(len(parts))])
    ids = ids.gather(np.repeat(np.arange(len(parts)), list(map(len, parts))))
    return Table.from_columns({"unique_id": ids, "y": values}, has_names=False, options=options)
