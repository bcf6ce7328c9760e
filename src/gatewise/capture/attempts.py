"""Try several readings of a network's input, and if none works, report the one that came furthest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from gatewise.runtime.model import Model, UnsupportedError

_Guess = TypeVar("_Guess")
_Result = TypeVar("_Result")

# What a network's own operations raise when they are given the wrong shapes or arguments.
FAILURES = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, AssertionError, ArithmeticError)


class OperationError(UnsupportedError):
    """An operation cannot be streamed. `progress` counts those before it that could."""

    progress = 0


def require_same(first: Model, second: Model) -> None:
    """For two trials at different lengths and batch sizes, which a step cannot know."""
    if first.description() != second.description() or not all(
        np.array_equal(weight, second.weights[name], equal_nan=True) for name, weight in first.weights.items()
    ):
        raise UnsupportedError(
            "what it computes depends on the length of the sequence or the size of the batch"
        )


class Attempts:
    def __init__(self) -> None:
        self._progress = 0

    @contextmanager
    def at(self, operation: str) -> Iterator[None]:
        """Names the operation in any failure."""
        try:
            yield
        except OperationError:
            raise
        except FAILURES as error:
            stopped = OperationError(f"cannot stream {operation}: {error}")
            stopped.progress = self._progress
            raise stopped from error
        self._progress += 1

    def first(self, attempt: Callable[[_Guess], _Result], guesses: Iterable[_Guess]) -> _Result:
        start, failures = self._progress, []
        for guess in guesses:
            self._progress = start
            try:
                return attempt(guess)
            except OperationError as failure:
                failures.append(failure)
        raise max(failures, key=lambda failure: failure.progress)
