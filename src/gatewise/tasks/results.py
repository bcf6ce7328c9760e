"""What a model makes of each example whose answer is known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.batches import Examples
from gatewise.data.table.table import Table


class Result(NamedTuple):
    """One example of `Results`."""

    input: Any
    actual: Any
    predicted: Any
    error: float
    confidence: float | None


@dataclass(frozen=True, eq=False)
class Results:
    """A model's scores on some data, and its result for each example. A task may add fields of its own.

    Example:
        results = model.results("test.csv")
        worst = results[int(results.errors.argmax())]
        print(worst.input, worst.actual, worst.predicted)
    """

    #: What `evaluate` returns.
    scores: dict[str, float]
    #: What the network reads: `examples.batch(rows)`.
    examples: Examples = field(repr=False)
    #: Each example as its user knows it: a text, a list of tokens, or its place in the file.
    inputs: Sequence[Any] = field(repr=False)
    actual: Sequence[Any] = field(repr=False)
    predicted: Sequence[Any] = field(repr=False)
    #: How wrong the model is, by the task's own measure.
    errors: np.ndarray = field(repr=False)
    #: Makes the rows that `gatewise evaluate -o` writes.
    table: Callable[[], Table] = field(repr=False)
    #: The probability that the model gives its prediction, where the task has one.
    confidences: np.ndarray | None = field(default=None, kw_only=True, repr=False)

    def __len__(self) -> int:
        return len(self.errors)

    def __getitem__(self, row: int) -> Result:
        confidence = None if self.confidences is None else float(self.confidences[row])
        return Result(
            self.inputs[row], self.actual[row], self.predicted[row], float(self.errors[row]), confidence
        )
