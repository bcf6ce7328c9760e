"""Texts or sequences as they were read, and the rows that are written for them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.signals import Signals
from gatewise.data.table.cells import BLOCK_ROWS
from gatewise.data.table.table import Table


@dataclass(frozen=True)
class Rows:
    """Answers are in the order of the inputs: of the texts, of the sequences, or of their steps."""

    table: Table
    inputs: list[str] | Signals
    #: The columns of `table` that hold the answers.
    targets: list[int]

    @property
    def signals(self) -> Signals | None:
        return self.inputs if isinstance(self.inputs, Signals) else None

    def per_example(self) -> Table:
        return self.table if self.signals is None else self.signals.per_sequence()

    def described(self) -> list[str]:
        """Each text, or the place of each sequence."""
        if not isinstance(self.inputs, Signals):
            return self.inputs
        table = self.per_example()
        return [table.where(row) for row in range(len(table))]

    def grouped(self, values: np.ndarray, per_step: bool) -> list:
        """An entry for each example."""
        if per_step and self.signals is not None:
            return Ragged(values, self.signals.frames.lengths).split()
        return list(values) if values.ndim > 1 else values.tolist()

    def as_given(self, values: np.ndarray, per_step: bool) -> np.ndarray | list[np.ndarray]:
        """Steps go to their rows of a long table, or else to an array for each sequence."""
        if not per_step or self.signals is None:
            return values
        if not self.signals.is_long:
            return self.grouped(values, per_step)
        ordered = np.empty_like(values)
        ordered[self.signals.rows.values] = values
        return ordered

    def blocks(self, per_step: bool) -> Iterator[tuple[Table, np.ndarray]]:
        """The rows to write, a run at a time, and the number of each one's answer."""
        signals = self.signals
        if not per_step or signals is None:
            table = self.per_example()
            yield table, np.arange(len(table))
            return
        starts, count = signals.frames.starts, len(signals.frames.values)
        order = np.asarray(self.as_given(np.arange(count), signals.is_long))
        for start in range(0, count, BLOCK_ROWS):
            steps = order[start : start + BLOCK_ROWS]
            if signals.is_long:
                yield self.table.rows(start, start + len(steps)), steps
            else:
                rows = np.searchsorted(starts, steps, "right") - 1
                yield self.table.select([0]).take(rows).with_columns({"step": steps - starts[rows]}), steps
