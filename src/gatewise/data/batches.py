"""A task's examples, and their way into batches."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from gatewise.data.ragged import length_batches

MAX_BATCH_STEPS = 16_384
_SCORING_ROWS = 256


class Examples(Protocol):
    """A task's data, ready for its network."""

    @property
    def lengths(self) -> np.ndarray:
        """The steps in each example."""

    def batch(self, rows: np.ndarray) -> Any:
        """These examples as a named tuple of NumPy arrays."""


def scoring_rows(examples: Examples, max_rows: int = _SCORING_ROWS) -> list[np.ndarray]:
    """Each example's number once, in groups of similar length."""
    return length_batches(examples.lengths, max_rows, MAX_BATCH_STEPS)


def in_batches(examples: Examples, max_rows: int = _SCORING_ROWS) -> Iterator[tuple[np.ndarray, Any]]:
    """Each group of `scoring_rows`, with its batch."""
    for rows in scoring_rows(examples, max_rows):
        yield rows, examples.batch(rows)
