"""Strided views, as in NumPy: element (i, j, ...) lies at offset + i * strides[0] + j * strides[1] + ..."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

# Stands for a length that is known only when a kernel runs. It is a prime far above any real size, so each
# size, stride and offset of such a graph is a polynomial in it whose coefficients can be read back.
DYNAMIC = 1_000_000_000_039
# What choices that have to be made beforehand take that length to be.
TYPICAL_LENGTH = 40


def coefficients(number: int) -> list[int]:
    """Of the powers of `DYNAMIC` in `number`, lowest first."""
    high = (number + DYNAMIC // 2) // DYNAMIC
    return [number - high * DYNAMIC, *(coefficients(high) if high else ())]


def is_dynamic(number: int) -> bool:
    return abs(number) > DYNAMIC // 2


def at_length(number: int, length: int) -> int:
    """What `number` comes to when the dynamic length is `length`."""
    if not is_dynamic(number):
        return number
    return sum(coefficient * length**power for power, coefficient in enumerate(coefficients(number)))


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def dense_strides(shape: Shape) -> Shape:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


class Strided(NamedTuple):
    """Build with `of` or `dense`, which give an axis of size 1 the stride 0."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, axes: Iterable[tuple[int, int]], offset: int = 0) -> "Strided":
        """From each axis's size and stride."""
        pairs = list(axes)
        return cls(tuple(size for size, _ in pairs), tuple(s if size > 1 else 0 for size, s in pairs), offset)

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Strided":
        return cls.of(zip(shape, dense_strides(tuple(shape)), strict=True))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest position."""
        reaches = [(size - 1) * stride for size, stride in self.axes]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)

    @property
    def may_repeat(self) -> bool:
        """Whether elements may share a position, as they do in a broadcast or a sliding window."""
        reach = 0
        for size, stride in sorted(self.squeezed().axes, key=lambda axis: abs(axis[1])):
            if abs(stride) <= reach:
                return True
            reach += (size - 1) * abs(stride)
        return False

    def permuted(self, order: Iterable[int]) -> "Strided":
        """Axes that `order` leaves out stay at their first index."""
        axes = self.axes
        return Strided.of((axes[axis] for axis in order), self.offset)

    def squeezed(self) -> "Strided":
        return Strided.of((axis for axis in self.axes if axis[0] != 1), self.offset)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "Strided":
        axes = self.axes
        axes[axis] = (count, self.strides[axis] * step)
        return Strided.of(axes, self.offset + start * self.strides[axis])

    def expanded(self, shape: Shape) -> "Strided":
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return Strided.of(zip(shape, strides, strict=True), self.offset)

    def memory_order(self) -> list[int]:
        """The axes by falling stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def coalesced(self) -> "Strided":
        """The same positions in the same order, on as few axes as possible."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.squeezed().axes:
            if axes and axes[-1][1] == size * stride:
                size *= axes.pop()[0]
            axes.append((size, stride))
        return Strided.of(axes, self.offset)

    def is_reshape_of(self, size: int) -> bool:
        return self.coalesced() == Strided.dense(squeezed([size]))

    def positions(self) -> np.ndarray:
        found = np.array(self.offset, np.int64)
        for size, stride in self.axes:
            found = found[..., None] + np.arange(size) * stride
        return found


class Coordinates(NamedTuple):
    """A view in terms of its base's axes: where it starts, and how far a step along each of its axes
    moves."""

    start: list[int]
    moves: list[list[int]]

    def strided(self, shape: Shape, base: Strided) -> Strided:
        """The view, of `shape`, over another layout of the base."""

        def distance(index: list[int]) -> int:
            return sum(at * stride for at, stride in zip(index, base.strides, strict=True))

        return Strided.of(
            zip(shape, map(distance, self.moves), strict=True), base.offset + distance(self.start)
        )

    def span(self, shape: Shape, axis: int) -> tuple[int, int]:
        """The lowest and highest index that the view reaches along an axis of its base."""
        return Strided(shape, tuple(move[axis] for move in self.moves), self.start[axis]).bounds


def _unravelled(position: int, shape: Shape) -> list[int]:
    sign, rest, index = -1 if position < 0 else 1, abs(position), []
    for stride in dense_strides(shape):
        at, rest = divmod(rest, stride)
        index.append(sign * at)
    return index


def coordinates(view: Strided, base_shape: Shape) -> Coordinates | None:
    """None if a step along some axis of the view would carry over from one axis of the base to the next."""
    found = Coordinates(
        _unravelled(view.offset, base_shape), [_unravelled(s, base_shape) for s in view.strides]
    )
    for axis, size in enumerate(base_shape):
        low, high = found.span(view.shape, axis)
        if low < 0 or high >= size:
            return None
    return found


def compose(outer: Strided, inner: Strided) -> Strided | None:
    """A view of a view as one view, if strides can express it."""
    inner = inner.coalesced()
    found = coordinates(outer, inner.shape)
    return found and found.strided(outer.shape, inner)


class Slicing(NamedTuple):
    """A view as array libraries spell it: reshape, slice, permute, reshape to `sizes`, and broadcast."""

    shape: Shape
    slices: tuple[slice, ...]
    order: Shape
    sizes: Shape


@lru_cache(maxsize=1024)
def as_slicing(view: Strided, base_size: int) -> Slicing | None:
    """None for a view that takes a table of positions, such as a sliding window or a reversal."""
    moving = [axis for axis in view.memory_order() if view.strides[axis]]
    steps = [view.strides[axis] for axis in moving]
    shape, outer = [], base_size
    for stride in [*steps, 1]:
        if stride < 0 or outer % stride:
            return None
        shape.append(outer // stride)
        outer = stride
    starts = _unravelled(view.offset, tuple(shape))
    counts = [*(view.shape[axis] for axis in moving), 1]
    if any(start + count > size for start, count, size in zip(starts, counts, shape, strict=True)):
        return None
    return Slicing(
        tuple(shape),
        tuple(slice(start, start + count) for start, count in zip(starts, counts, strict=True)),
        (*(moving.index(axis) for axis in sorted(moving)), len(moving)),
        tuple(size if stride else 1 for size, stride in view.axes),
    )
