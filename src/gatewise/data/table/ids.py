"""The ids that group a long table's rows into sequences or series."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from gatewise.data.table.cells import as_text, factorised
from gatewise.data.table.spellings import alike_in_case, has_usual_case, spelling_key, usual_spellings
from gatewise.data.table.table import Table
from gatewise.errors import InputError

_TOTALS = {"total", "totals", "grand total", "sum", "المجموع", "الإجمالي", "الاجمالي"}


def group_numbers(table: Table, column: int | None, time: Sequence[int] = ()) -> tuple[list[str], np.ndarray]:
    """The distinct ids in a column, in order of appearance, and each row's. Without a column there is one."""
    if column is None:
        return [""], np.zeros(len(table), np.int32)
    texts, codes = factorised(table.require_rows().columns[column])
    names = texts.str.strip_chars().to_list()
    if "" in names:
        place = table.where(int(np.argmax(codes == names.index(""))))
        raise InputError(f"{place}: no id in column {table.names[column]!r}; add it or remove the row")
    if (
        names[-1].casefold().rstrip(":") in _TOTALS
        and codes[-1] not in codes[:-1]
        and len(names) < len(codes)
    ):
        raise InputError(f"{table.where(len(table) - 1)}: this is a row of totals; remove it")
    if len({spelling_key(name).casefold() for name in names}) < len(set(names)):
        names = _usual_ids(table, names, codes, time)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(numbers) < len(names):
        codes = np.array([numbers[name] for name in names], np.int32)[codes]
    return list(numbers), codes


def _usual_ids(table: Table, names: list[str], codes: np.ndarray, time: Sequence[int]) -> list[str]:
    """Spellings are of one id only if no time has both, and nothing shows that letter case counts."""
    keys = [spelling_key(name) for name in names]
    letter_case = table.options.settled("letter_case")
    apart = _sharing_a_time(table, keys, codes, time)
    if letter_case is None:
        alike = {key.casefold() for group in alike_in_case(keys) for key in group}
        if alike & apart or not all(map(has_usual_case, keys)):
            letter_case = "keep"
    counts = np.bincount(codes)
    order = [
        index
        for index in np.argsort(-counts, kind="stable").tolist()
        if letter_case == "ignore" or keys[index].casefold() not in apart
    ]

    def where(index: int) -> str:
        return table.where(int(np.argmax(codes == order[index])))

    result = list(names)
    usual = usual_spellings([names[index] for index in order], letter_case, "id", where)
    for index, own in zip(order, usual, strict=True):
        result[index] = names[order[own]]
    return result


def _sharing_a_time(table: Table, keys: list[str], codes: np.ndarray, time: Sequence[int]) -> set[str]:
    """The keys, in small letters, of which two spellings have the same time."""
    if not time:
        return set()
    folded = pl.Series([key.casefold() for key in keys])
    rows = np.flatnonzero(folded.is_duplicated().to_numpy()[codes])
    times = {f"time{column}": as_text(table.columns[column].gather(rows)) for column in time}
    frame = pl.DataFrame({"key": folded.gather(codes[rows]), "spelling": codes[rows], **times})
    shared = frame.group_by("key", *times).agg(pl.col("spelling").n_unique()).filter(pl.col("spelling") > 1)
    return set(shared["key"])
