"""A regressor's answers, and whether they are for each step or for each sequence."""

from typing import Any

import numpy as np

from gatewise.data.signal.signals import Signals
from gatewise.data.table.numbers import MAX_MAGNITUDE, read_numbers
from gatewise.errors import InputError


def answers_in_table(signals: Signals, are_steps: bool | None) -> tuple[np.ndarray, bool]:
    """A long table whose answers never change within a sequence has one answer for each sequence."""
    answers = read_numbers(signals.table, signals.targets)[signals.rows.values]
    if not signals.is_long:
        return answers, False
    highest, lowest = (pick.reduceat(answers, signals.rows.starts) for pick in (np.fmax, np.fmin))
    if are_steps or (highest > lowest).any() or (are_steps is None and signals.layout["id"] is None):
        return answers, True
    return highest, False


def given_answers(signals: Signals, given: Any) -> tuple[np.ndarray, bool]:
    """Answers for each sequence or each row of a long table, or an array of them for each sequence."""
    frames = signals.frames
    try:
        parts = [
            np.atleast_1d(np.asarray(part, np.float64))
            for part in (given.to_numpy() if hasattr(given, "to_numpy") else given)
        ]
        are_steps = list(map(len, parts)) == frames.lengths.tolist() and frames.lengths.max() > 1
        if signals.is_long and len(parts) == len(signals.table):
            answers, are_steps = np.stack(parts)[signals.rows.values], True
        elif are_steps:
            answers = np.concatenate([part.reshape(len(part), -1) for part in parts])
        else:
            answers = np.stack(parts)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the answers must be numbers, for each sequence or for each step: {error}"
        ) from error
    if not are_steps and answers.shape[:-1] != (len(frames),):
        raise InputError(f"there are {len(frames)} sequences, and the answers have shape {answers.shape}")
    if (np.abs(answers) > MAX_MAGNITUDE).any():
        raise InputError(f"an answer is past the limit of {MAX_MAGNITUDE:g}; use NaN for a missing one")
    return answers, bool(are_steps)
