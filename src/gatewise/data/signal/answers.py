"""A regressor's answers, and whether they are for each step or for each sequence."""

from typing import Any

import numpy as np

from gatewise.data.signal.signals import Signals
from gatewise.data.table.numbers import MAX_MAGNITUDE, read_numbers
from gatewise.errors import InputError

_NUMBERS = "the answers must be numbers, for each text, each sequence or each step"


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
    frames, parts = signals.frames, _parts(given)
    if signals.is_long and len(parts) == len(signals.table):
        return _joined([part[None] for part in parts], len(parts), "rows")[signals.rows.values], True
    if list(map(len, parts)) == frames.lengths.tolist() and frames.lengths.max() > 1:
        return _joined([part.reshape(len(part), -1) for part in parts], len(frames.values), "steps"), True
    return _joined([part[None] for part in parts], len(frames), "sequences"), False


def given_numbers(given: Any, count: int) -> np.ndarray:
    """(count, targets), for so many texts."""
    return _joined([part[None] for part in _parts(given)], count, "texts")


def _parts(given: Any) -> list[np.ndarray]:
    try:
        rows = given.to_numpy() if hasattr(given, "to_numpy") else given
        return [np.atleast_1d(np.asarray(part, np.float64)) for part in rows]
    except (ValueError, TypeError) as error:
        raise InputError(f"{_NUMBERS}: {error}") from error


def _joined(parts: list[np.ndarray], count: int, noun: str) -> np.ndarray:
    try:
        answers = np.concatenate(parts)
    except ValueError as error:
        raise InputError(f"{_NUMBERS}: {error}") from error
    if answers.shape[:-1] != (count,):
        raise InputError(f"there are {count} {noun}, and the answers have shape {answers.shape}")
    if (np.abs(answers) > MAX_MAGNITUDE).any():
        raise InputError(f"an answer is past the limit of {MAX_MAGNITUDE:g}; use NaN for a missing one")
    return answers
