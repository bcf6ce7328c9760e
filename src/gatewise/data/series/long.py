"""Series from a table with a row for each step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.series.covariates import find_covariates, read_covariates
from gatewise.data.series.series import Series
from gatewise.data.series.timeline import lay_out, trained_frequency
from gatewise.data.table import columns, time_columns
from gatewise.data.table.cells import factorised
from gatewise.data.table.gaps import check_gaps
from gatewise.data.table.ids import group_numbers
from gatewise.data.table.numbers import NumberReader, numeric_columns
from gatewise.data.table.repeats import combined, last_of_each
from gatewise.data.table.table import Table, listing
from gatewise.errors import InputError


class Reading(NamedTuple):
    series: Series
    #: Marks the steps for which the data has no row or cell; None if there are none.
    is_absent: np.ndarray | None
    #: The columns of each role.
    roles: dict[str, list[Any]]


def read_long(table: Table, trained: Mapping[str, Any]) -> Reading:
    covariates = trained["covariates"] if trained else find_covariates(table)
    taken = [table.require(each["name"]) for each in covariates]
    targets = _named_targets(table, trained)
    first, identity, time = _find_columns(table, trained, taken, targets)
    targets = targets or [first]
    for target in targets:
        if target in (*taken, identity, *time):
            other = "a covariate" if target in taken else "the id or the time"
            raise InputError(f"{table.names[target]!r} cannot be both the target and {other}")
    names, groups = group_numbers(table, identity, time)
    groups = np.argsort(np.argsort(names)).astype(np.int32)[groups]
    timeline = lay_out(table, time, groups, trained_frequency(trained), identity is not None)
    order, is_repeat = timeline.order, timeline.is_repeat
    how = table.options.settled("repeats") if is_repeat.any() else None

    def by_time(values: np.ndarray, how: str | None) -> np.ndarray:
        return values[order] if how is None else combined(values[order], is_repeat, how)

    numeric = [column for column, each in zip(taken, covariates, strict=True) if each["categories"] is None]
    read = NumberReader(table, [*targets, *numeric])
    values = [by_time(read(target), how) for target in targets]
    has_value = ~np.logical_and.reduce([np.isnan(own) for own in values])
    further = np.empty((timeline.lengths.sum(), len(covariates)))
    for index, own in enumerate(read_covariates(table, covariates, read, groups, not trained)):
        # Prices do not add up as sales do.
        own = by_time(own, how and ("mean" if taken[index] in numeric and how != "last" else "last"))
        if covariates[index]["role"] != "static":
            rows = order[last_of_each(is_repeat)][has_value]
            missing = Ragged(np.isnan(own[has_value]), np.bincount(groups[rows]))
            name, max_gap = repr(covariates[index]["name"]), table.options.settled("max_gap")
            check_gaps(missing, max_gap, name, table.take(rows).where)
        further[:, index] = timeline.spread(own)
    layout = {
        "target": table.names[first],
        "has_names": table.has_names,
        "id": columns.name_of(table, identity),
        "time": time_columns.stored_names(table, time),
        "covariates": covariates,
    }
    is_absent = None if timeline.places is None else np.isnan(timeline.spread(np.zeros(len(has_value))))
    series = Series(
        tuple(sorted(names)),
        Ragged(timeline.spread(values[0]), timeline.lengths),
        further,
        timeline.first_ticks,
        timeline.frequency,
        table.source,
        layout,
    )
    if len(targets) > 1:
        several = np.stack([timeline.spread(own) for own in values])
        series, is_absent = _one_for_each_target(
            series, is_absent, several, [table.names[own] for own in targets]
        )
    roles: dict[str, list[Any]] = {"id": [identity], "time": time, "target": targets}
    for column, covariate in zip(taken, covariates, strict=True):
        roles.setdefault(covariate["role"], []).append(column)
    return Reading(series, is_absent, roles)


def _named_targets(table: Table, trained: Mapping[str, Any]) -> list[int]:
    """Empty where one target is left to be found."""
    named = table.options.target or trained.get("targets")
    targets = columns.all_named(table, [named] if isinstance(named, str) else named)
    expected = trained.get("targets") or [trained.get("target")]
    if trained and targets and len(targets) != len(expected):
        raise InputError(f"the model forecasts {listing(expected)}, so --target needs as many columns")
    # The model's own columns keep their order, by which it tells them apart.
    is_reordered = sorted(table.names[own] for own in targets) == sorted(trained.get("targets", ()))
    return columns.all_named(table, trained.get("targets")) if is_reordered else targets


def _one_for_each_target(
    series: Series, is_absent: np.ndarray | None, values: np.ndarray, names: list[str]
) -> tuple[Series, np.ndarray | None]:
    """`values` is (targets, steps of all series)."""
    rows = np.arange(len(series.ids)).repeat(len(names))
    places, lengths = series.values.places(rows), series.values.lengths[rows]
    several = replace(
        series,
        ids=tuple(f"{own}/{name}" if own else name for own in series.ids for name in names),
        values=Ragged(values[(np.arange(len(rows)) % len(names)).repeat(lengths), places], lengths),
        covariates=series.covariates[places],
        first_ticks=series.first_ticks[rows],
        layout=series.layout | {"targets": names},
    )
    return several, None if is_absent is None else is_absent[places]


def _find_columns(
    table: Table, trained: Mapping[str, Any], covariates: list[int], targets: list[int]
) -> tuple[int, int | None, list[int]]:
    """The first target, the id and the time."""
    chosen, taken = table.options, covariates + targets[1:]
    target = targets[0] if targets else columns.named(table, None, trained.get("target"))
    if target is None and trained and table.has_names and _is_users_name(trained):
        raise InputError(
            f"{table.source} has no column {trained['target']!r}, which the model forecasts, only "
            f"{listing(table.names)}; if one of these holds the same quantity, name it with --target"
        )
    target = columns.usually_named(table, columns.TARGET_NAMES, *taken) if target is None else target
    target = 0 if target is None and len(table.names) == 1 else target
    named = columns.named(table, chosen.id, trained.get("id") if table.has_names else None)
    identity = columns.usually_named(table, columns.ID_NAMES, target, *targets) if named is None else named
    groups = np.zeros(len(table), np.int32)
    if identity is not None:
        ids, codes = factorised(table.columns[identity])
        # With a different id in each row, the column just numbers the rows of one series.
        is_row_number = named is None and table.names[identity] != "unique_id" and len(ids) == len(table) > 1
        identity, groups = (None, groups) if is_row_number else (identity, codes)
    given = time_columns.named_time_columns(table, trained.get("time"), target, identity, *targets)
    is_known = bool(given) and time_columns.stored_names(table, given) == trained.get("time")
    time = given if is_known else time_columns.completed(table, given, groups, target, identity, *targets)
    spare = columns.others(table, target, identity, *time, *taken)
    numeric = numeric_columns(table, spare)
    if target is None:
        target = columns.only(table, numeric or spare or time[-1:], "values to forecast", "--target")
        time = [column for column in time if column != target]
    worded = [column for column in spare if column not in (*numeric, target)]
    # A few repeated times, as when clocks go back, show no second series.
    if identity is None and time and worded and time_columns.share_repeated(table, time, groups) >= 0.2:
        fitting = []
        for column in worded:
            ids, codes = factorised(table.columns[column])
            own = time_columns.completed(table, given, codes, target, column)
            is_key = 2 * len(ids) <= len(table) and not time_columns.share_repeated(table, own, codes)
            fitting += [(column, own)] * (is_key or (len(worded) == 1 and len(ids) < len(table)))
        identity, time = fitting[0] if len(fitting) == 1 else (None, time)
    return target, identity, time


def _is_users_name(trained: Mapping[str, Any]) -> bool:
    """Whether the model's target had a name of its own. The first files of format 1 do not say."""
    is_made_up = trained["target"].startswith("column ") or (trained["target"] == "y" and not trained["time"])
    return not trained["is_wide"] and trained.get("has_names", not is_made_up)
