"""Rows of unequal length in one flat array, and their grouping into batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Row `i` is the next `lengths[i]` entries of `values`, along its first axis."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Any], dtype: Any = np.int64) -> "Ragged":
        filled = [np.asarray(row, dtype) for row in rows if len(row)]
        lengths = np.array([len(row) for row in rows], np.int64)
        return cls(np.concatenate(filled) if filled else np.zeros(0, dtype), lengths)

    @classmethod
    def singles(cls, values: np.ndarray) -> "Ragged":
        """A row for each value."""
        return cls(values, np.ones(len(values), np.int64))

    def split(self) -> list[np.ndarray]:
        return np.split(self.values, self.starts[1:]) if len(self) else []

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def rows(self) -> np.ndarray:
        """For each value, the row that holds it."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def steps(self) -> np.ndarray:
        """For each value, its place in its row."""
        return np.arange(len(self.values)) - np.repeat(self.starts, self.lengths)

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where the values of these rows lie."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return np.repeat(shifts, lengths) + np.arange(lengths.sum())

    def take(self, rows: np.ndarray) -> "Ragged":
        return Ragged(self.values[self.places(rows)], self.lengths[rows])

    def padded(self) -> np.ndarray:
        """(steps, rows, ...) with zeros past each end, and at least one step."""
        shape = self.values.shape[1:]
        padded = np.zeros((self.lengths.max(initial=1) * len(self), *shape), self.values.dtype)
        padded[self.steps * len(self) + self.rows] = self.values
        return padded.reshape(-1, len(self), *shape)

    def unpadded(self, padded: np.ndarray) -> np.ndarray:
        """The entries of (steps, rows, ...) that stand where `padded()` puts the values."""
        return padded[self.steps, self.rows]

    def filled_forward(self) -> "Ragged":
        """Each NaN becomes the last number before it in its row, if there is one."""
        missing = np.isnan(self.values)
        if not missing.any():
            return self
        missing[self.starts[self.lengths > 0]] = False
        values = self.values.copy()
        for column, marks in zip(
            values.reshape(len(values), -1).T, missing.reshape(len(values), -1).T, strict=True
        ):
            places = np.flatnonzero(marks)
            # Each run of missing values takes the one before its first.
            column[places] = column[np.maximum.accumulate(places * ~marks[places - 1]) - 1]
        return Ragged(values, self.lengths)

    def where(self, kept: np.ndarray) -> "Ragged":
        return Ragged(self.values.compress(kept, axis=0), Ragged(kept.astype(np.int64), self.lengths).sums())

    def sums(self) -> np.ndarray:
        totals = np.zeros((len(self), *self.values.shape[1:]), self.values.dtype)
        filled = np.flatnonzero(self.lengths)
        totals[filled] = np.add.reduceat(self.values, self.starts[filled])
        return totals

    def transposed(self, count: int) -> "Ragged":
        """For each value below `count`, the rows that hold it."""
        bits = len(self).bit_length()
        keys = np.sort(self.values << bits | self.rows)
        return Ragged(keys & ((1 << bits) - 1), np.bincount(self.values, minlength=count))


def renumbered(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique(values, return_inverse=True)` for values below `count`, without its sort."""
    used = np.zeros(count, bool)
    used[values] = True
    distinct = np.flatnonzero(used)
    numbers = np.empty(count, np.int64)
    numbers[distinct] = np.arange(len(distinct))
    return distinct, numbers[values]


def length_batches(
    lengths: np.ndarray, max_rows: int, max_steps: int, rng: np.random.Generator | None = None
) -> list[np.ndarray]:
    """Groups rows of similar length. Padded, a batch has at most `max_steps` steps, or a single row.

    With `rng`, each call gives other groups in another order.
    """
    keys = lengths if rng is None else lengths * rng.uniform(0.9, 1.1, len(lengths))
    order = np.argsort(-keys, kind="stable")
    batches, start = [], 0
    while start < len(order):
        candidates = order[start : start + max_rows]
        padded = np.maximum.accumulate(lengths[candidates]) * np.arange(1, len(candidates) + 1)
        batches.append(candidates[: max(1, np.count_nonzero(padded <= max_steps))])
        start += len(batches[-1])
    return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]
