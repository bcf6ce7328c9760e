"""Rows of one sequence or series that have the same time."""

from collections.abc import Sequence

import numpy as np

from gatewise.data.table.times import TimeColumn
from gatewise.errors import InputError


def repeats_choice(
    time: TimeColumn, order: np.ndarray, is_repeat: np.ndarray, choices: Sequence[str], has_id: bool
) -> str | None:
    """What the user chose to do with them; None if there are none."""
    if not is_repeat.any():
        return None
    table, choice = time.table, time.table.options.settled("repeats")
    if choice not in choices:
        second = int(is_repeat.argmax())
        raise InputError(
            f"{time.shown(order[second])} repeats the time of {table.position_unit} "
            f"{table.positions[order[second - 1]]}; "
            + "if the rows belong to different series, name their column with --id; else " * (not has_id)
            + f"say what to take with --repeats {', '.join(choices[:-1])} or {choices[-1]}"
        )
    return choice


def last_of_each(is_repeat: np.ndarray) -> np.ndarray:
    """Marks the last row of each run with one time."""
    return ~np.append(is_repeat[1:], False)


def combined(values: np.ndarray, is_repeat: np.ndarray, how: str) -> np.ndarray:
    """The mean, sum or last of each run's values, leaving out missing ones."""
    starts, known = np.flatnonzero(~is_repeat), ~np.isnan(values)
    counts = np.add.reduceat(known, starts, dtype=np.int64)
    if how == "last":
        result = values[np.maximum.reduceat(known * np.arange(len(values)), starts)]
    else:
        result = np.add.reduceat(np.where(known, values, 0), starts) / (
            counts.clip(1) if how == "mean" else 1
        )
    return np.where(counts > 0, result, np.nan)
