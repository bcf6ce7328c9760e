"""Where the steps of a batch of sequences lie in a tensor, whatever its layout."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]


class Batch:
    """Rows ranked by falling length: rank r is row `ranked_rows[r]`, which has `ranked_lengths[r]` steps.

    With the tensor flattened to (positions, features), `strides` are the distances between a row's steps and
    between rows. They are 0 in a packed sequence, where each step's running rows follow the last step's.

    A short ragged call spends much of its time here, so the kernels take lists, and arrays wait for a use.
    """

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, int], rows: list[int], lengths: list[int]
    ) -> None:
        self.shape, self.strides, self.ranked_rows, self.ranked_lengths = shape, strides, rows, lengths
        self.rows, self.steps, self.row_steps = len(rows), lengths[0] if rows else 0, sum(lengths)
        self.slots = shape[0] * shape[1] if len(shape) > 1 else shape[0]
        self.has_padding = self.row_steps < self.slots

    @staticmethod
    def padded(shape: tuple[int, int], batch_first: bool, lengths: Sequence[int]) -> "Batch":
        """The same object for the same arguments, while it is kept: a model's layers often share lengths."""
        return _padded(shape, batch_first, tuple(lengths))

    @staticmethod
    def dense(shape: tuple[int, int], batch_first: bool) -> "Batch":
        """Kept for longer, unless it has many rows: its tables grow with those."""
        return (_small_dense if shape[not batch_first] <= 1024 else _dense)(shape, batch_first)

    @staticmethod
    def packed(row_steps: int, sizes: Sequence[int], order: Sequence[int] | None) -> "Batch":
        """The layout of torch's PackedSequence, from its `batch_sizes` and `sorted_indices`.

        Kept as `padded`.
        """
        return _packed(row_steps, tuple(sizes), None if order is None else tuple(order))

    @property
    def is_batch_first(self) -> bool:
        return self.shape[0] == self.rows and self.strides == (1, self.shape[-1])

    @cached_property
    def order(self) -> Table:
        return np.array(self.ranked_rows, np.int64)

    @cached_property
    def lengths(self) -> Table:
        return np.array(self.ranked_lengths, np.int64)

    @cached_property
    def sizes(self) -> Table:
        """The rows that reach each step, and a last 0."""
        return self.rows - np.searchsorted(self.lengths[::-1], np.arange(self.steps + 1), side="right")

    @cached_property
    def starts(self) -> Table:
        """The row-steps before each step, and last all of them."""
        return self.sizes.cumsum() - self.sizes

    def position(self, steps: Table, rows: Table) -> Table:
        """Where these steps of these ranked rows lie."""
        if len(self.shape) == 1:
            return self.starts[steps] + rows
        return steps * self.strides[0] + self.order[rows] * self.strides[1]

    @cached_property
    def grid(self) -> tuple[Table, Table]:
        """The step and the ranked row of each row-step, step by step."""
        steps = np.repeat(np.arange(self.steps), self.sizes[:-1])
        return steps, np.arange(self.row_steps) - self.starts[steps]

    def positions(self, *, reverse: bool = False) -> Table:
        """Where the row-steps of `grid` lie. In reverse, each row starts from its own last step."""
        steps, rows = self.grid
        return self.position(self.lengths[rows] - 1 - steps if reverse else steps, rows)


@lru_cache(maxsize=2)
def _padded(shape: tuple[int, int], batch_first: bool, lengths: tuple[int, ...]) -> Batch:
    rows, steps = shape if batch_first else shape[::-1]
    if len(lengths) != rows:
        raise ValueError(f"lengths must have shape ({rows},), one for each row, not ({len(lengths)},)")
    falling = sorted(lengths, reverse=True)
    if rows and (falling[-1] < 0 or falling[0] > steps):
        raise ValueError(
            f"lengths must be from 0 to {steps}, the input's steps, not {falling[-1]} to {falling[0]}"
        )
    order = sorted(range(rows), key=lengths.__getitem__, reverse=True)
    return Batch(shape, (1, steps) if batch_first else (rows, 1), order, falling)


@lru_cache(maxsize=2)
def _packed(row_steps: int, sizes: tuple[int, ...], order: tuple[int, ...] | None) -> Batch:
    rising, steps = list(sizes[::-1]), len(sizes)
    if not sizes or rising[0] <= 0 or sum(sizes) != row_steps or sorted(rising) != rising:
        raise ValueError(
            "a packed sequence's batch_sizes must be positive, never rise, and add up to its length"
        )
    rows = list(range(sizes[0]))
    if order is not None and sorted(order) != rows:
        raise ValueError("a packed sequence's sorted_indices must hold each row once")
    return Batch(
        (row_steps,), (0, 0), list(order or rows), [steps - bisect_right(rising, row) for row in rows]
    )


def _dense(shape: tuple[int, int], batch_first: bool) -> Batch:
    rows, steps = shape if batch_first else shape[::-1]
    return _padded(shape, batch_first, (steps,) * rows)


_small_dense = lru_cache(maxsize=256)(_dense)
