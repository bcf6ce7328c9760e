"""How much each row counts in training."""

from typing import Any

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.signals import Signals
from gatewise.data.table import columns
from gatewise.data.table.numbers import read_numbers
from gatewise.data.table.table import Table, shown
from gatewise.errors import InputError

_ADVICE = "a weight is a number of 0 or more"


def split_weights(data: Any, name: str) -> tuple[Table, np.ndarray]:
    """The table without its column of weights, which is no input, and the weights."""
    if not isinstance(data, Table):
        raise InputError(f"the data has no column {name!r}, since it is not a table; give sample_weight")
    column = data.require(name)
    weights = read_numbers(data, [column])[:, 0]
    if len(wrong := np.flatnonzero(~(weights >= 0))):
        raise InputError(f"{shown(data, wrong[0], column)} is not a weight; {_ADVICE}")
    return data.select([each for each in range(len(data.names)) if each != column]), weights


def given_weights(given: Any) -> np.ndarray:
    """From a list or an array, or from one of those for each sequence."""
    try:
        weights = np.concatenate([np.ravel(np.asarray(part, np.float64)) for part in given])
    except (ValueError, TypeError) as error:
        raise InputError(f"sample_weight must be a list of numbers: {error}") from error
    if len(wrong := np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))):
        raise InputError(f"sample_weight, index {wrong[0]}: {weights[wrong[0]]} is not a weight; {_ADVICE}")
    return weights


def weight_of_each(weights: np.ndarray, count: int, signals: Signals | None, per_step: bool) -> np.ndarray:
    """For each of `count` answers, from a weight for each example or each step. Those above 0 average 1."""
    if signals is not None:
        frames = signals.frames
        if len(weights) == len(frames.values) and (signals.is_long or len(weights) > len(frames)):
            weights = weights[signals.rows.values] if signals.is_long else weights
            weights = weights if per_step else Ragged(weights, frames.lengths).sums() / frames.lengths
        elif len(weights) == len(frames) and per_step:
            weights = weights[frames.rows]
    if len(weights) != count:
        given, needed = columns.counted(len(weights), "weight"), columns.counted(count, "answer")
        raise InputError(f"there are {given} for {needed}")
    if not weights.any():
        raise InputError("every weight is 0, so there is nothing to learn from")
    weights = weights / weights.max()
    return (weights / weights[weights > 0].mean()).astype(np.float32)
