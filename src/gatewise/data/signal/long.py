"""A table of readings with a row for each step: the roles of its columns, and the order of its rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.table import columns, time_columns
from gatewise.data.table.cells import column_of
from gatewise.data.table.ids import group_numbers
from gatewise.data.table.numbers import NumberReader, numeric_columns
from gatewise.data.table.repeats import combined, last_of_each, repeats_choice
from gatewise.data.table.table import Table, listing
from gatewise.data.table.times import read_times
from gatewise.errors import InputError

#: Given a table and the columns that have other roles, the columns of answers.
TargetFinder = Callable[[Table, list[int | None]], list[int]]


class Steps(NamedTuple):
    #: With one row for each time, unless the user chose to keep repeated ones.
    table: Table
    #: For each sequence, its rows in order of time.
    rows: Ragged
    identity: int | None
    time: list[int]
    features: list[int]
    targets: list[int]
    read: NumberReader


def read_steps(
    table: Table, trained: Mapping[str, Any], find_targets: TargetFinder, has_numeric_targets: bool
) -> Steps:
    chosen = table.options
    identity = columns.find(table, chosen.id, trained.get("id"), columns.ID_NAMES)
    named = columns.all_named(table, chosen.target)
    time = time_columns.named_time_columns(table, trained.get("time"), identity, *named)
    ids, groups = group_numbers(table, identity, time)
    if chosen.id is None and not trained.get("id") and len(ids) == len(table):
        # It numbers the rows of one series.
        identity, groups = None, np.zeros_like(groups)
    targets = find_targets(table, [identity, *time])
    features = _features(table, trained, targets, identity, *time)
    # Parts of a date, such as the hour, put the rows in order and may still be inputs.
    whole = time if trained else time_columns.completed(table, time, groups, identity, *targets)
    if whole != time and (time or not time_columns.share_repeated(table, whole, groups)):
        time = whole
    numeric = [*features, *targets * has_numeric_targets]
    read, how = NumberReader(table, numeric), None
    if time:
        column = read_times(table, time, groups, only_order=True)
        order, is_repeat = column.order(groups)
        how = repeats_choice(column, order, is_repeat, ("mean", "sum", "last", "keep"), identity is not None)
    else:
        order = np.argsort(groups, kind="stable").astype(np.int32)
    if how is not None and how != "keep":
        last_rows = order[last_of_each(is_repeat)]
        kept = np.argsort(last_rows)
        table, groups = table.take(last_rows[kept]), groups[last_rows]
        cells = list(table.columns)
        for each in numeric:
            cells[each] = column_of(combined(read(each)[order], is_repeat, how)[kept])
        table, order = replace(table, columns=cells), np.argsort(kept).astype(np.int32)
        read = NumberReader(table, numeric)
    return Steps(table, Ragged(order, np.bincount(groups)), identity, time, features, targets, read)


def _features(table: Table, trained: Mapping[str, Any], targets: list[int], *taken: int | None) -> list[int]:
    features = columns.all_named(table, table.options.features or trained.get("features"))
    if leaked := [table.names[column] for column in features if column in targets]:
        raise InputError(f"{listing(leaked)} cannot be both an input and the answer")
    features = features or numeric_columns(table, columns.others(table, *taken, *targets))
    if not features:
        raise InputError(
            f"{table.source} has no column of numbers to learn from"
            + f" besides {listing([table.names[column] for column in targets])}" * bool(targets)
            + f"; its columns are {listing(table.names)}"
        )
    return features
