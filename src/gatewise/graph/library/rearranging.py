"""Any operation that only moves elements, from what it does to their positions."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node
from gatewise.graph.strides import Strided
from gatewise.graph.symbol import Symbol

# Past this many pieces, one table of positions serves better than views do.
_MOST_PIECES = 48
MAX_ELEMENTS = 1 << 25


def rearranged(function: Callable[..., Any], sources: Sequence[Node]) -> list[Node]:
    """`function` takes an array for each source and gives a list of arrays.

    Where it fills in 0, so do these.
    """
    starts = list(accumulate((source.size for source in sources), initial=1))
    if starts[-1] > MAX_ELEMENTS:
        raise views.ShapeError(f"it moves more than the limit of {MAX_ELEMENTS:,} elements")
    labels = [
        start + np.arange(source.size).reshape(source.shape)
        for start, source in zip(starts, sources, strict=False)
    ]
    return [
        _Reader([views.constant(0), *sources], [0, *starts]).read(np.asarray(found))
        for found in function(*labels)
    ]


def combined_at(
    x: Node, places: np.ndarray, values: Node, combine: Callable[[Symbol, Symbol], Symbol] | None
) -> Node:
    """`x`, with `values` combined into its elements at `places`, or without `combine` put in their place."""
    places = places.ravel()
    pending = np.arange(places.size)[::-1]
    # Each round takes one value for each element.
    while pending.size:
        firsts = np.unique(places[pending], return_index=True)[1]
        chosen, pending = pending[firsts], np.delete(pending, firsts)

        def overwritten(base: np.ndarray, new: np.ndarray, chosen: np.ndarray = chosen) -> list[np.ndarray]:
            base.flat[places[chosen]] = new.flat[chosen]
            return [base]

        if combine is None:
            return rearranged(overwritten, [x, values])[0]
        neutral = {operator.add: 0, operator.mul: 1}.get(combine)
        base = x if neutral is None else views.constant(neutral, x.shape)
        x = combine(Symbol(x), Symbol(rearranged(overwritten, [base, values])[0])).node
    return x


def _steps(labels: np.ndarray, axis: int) -> np.ndarray:
    """From each index along `axis` to the next: the distance if it is one for the whole slice, else NaN."""
    steps = np.moveaxis(np.diff(labels, axis=axis), axis, 0).reshape(labels.shape[axis] - 1, -1)
    return np.where((steps == steps[:, :1]).all(1), steps[:, 0], np.nan)


class _Reader:
    def __init__(self, sources: list[Node], starts: list[int]) -> None:
        self.sources, self.starts = sources, starts

    def read(self, labels: np.ndarray) -> Node:
        if not labels.size:
            return views.constant(0, labels.shape)
        labels = labels.astype(np.int64)
        owners = np.searchsorted(self.starts, labels, "right") - 1
        return self._pieces(labels, owners, _MOST_PIECES)

    def _pieces(self, labels: np.ndarray, owners: np.ndarray, budget: int) -> Node:
        is_one_source = owners.min() == owners.max()
        strides, cuts = {}, {}
        for axis in range(labels.ndim):
            steps = _steps(labels, axis) if labels.shape[axis] > 1 else np.zeros(1)
            same = _steps(owners, axis) == 0 if labels.shape[axis] > 1 else np.ones(1, bool)
            if is_one_source and (steps == steps[0]).all():
                strides[axis] = int(steps[0])
            elif len(own := _runs(np.where(same, steps, np.nan)) if is_one_source else _changes(same)) > 2:
                cuts[axis] = own
        axis = min(cuts, key=lambda axis: len(cuts[axis]), default=-1)
        if not cuts or (is_one_source and len(cuts[axis]) > budget):
            owner = int(owners.flat[0])
            return _gathered(self.sources[owner], labels - self.starts[owner], strides)
        if len(cuts[axis]) > max(budget, 3):
            used = np.unique(owners).tolist()
            joined = views.concat([views.reshape(self.sources[at], [self.sources[at].size]) for at in used])
            shifts = np.zeros(len(self.starts), np.int64)
            shifts[used] = np.cumsum([0, *(self.sources[at].size for at in used[:-1])]) - np.take(
                self.starts, used
            )
            return _gathered(joined, labels + shifts[owners], {})
        parts = [(slice(None),) * axis + (slice(*ends),) for ends in pairwise(cuts[axis])]
        return views.concat(
            [self._pieces(labels[at], owners[at], budget // len(parts)) for at in parts], axis
        )


def _changes(same: np.ndarray) -> list[int]:
    return [0, *(np.flatnonzero(~same) + 1).tolist(), len(same) + 1]


def _runs(steps: np.ndarray) -> list[int]:
    """The bounds of the stretches that have one step each."""
    bounds, listed = [0], steps.tolist()
    for at, step in enumerate(listed):
        if step != listed[bounds[-1]]:
            bounds.append(at + 1)
    return [*bounds, len(listed) + 1]


def _gathered(source: Node, positions: np.ndarray, strides: dict[int, int]) -> Node:
    """The axes that have `strides` stay a view, so that a batch or time among them can still be found."""
    regular = sorted(strides)
    others = [axis for axis in range(positions.ndim) if axis not in strides]
    index = positions[tuple(0 if axis in strides else slice(None) for axis in range(positions.ndim))]
    axes, lowest = [(positions.shape[axis], strides[axis]) for axis in regular], int(index.min())
    if not others:
        return views.view(source, Strided.of(axes, lowest))
    step = int(np.gcd.reduce((index - lowest).ravel()))
    table = views.view(source, Strided.of([((int(index.max()) - lowest) // step + 1, step), *axes], lowest))
    return views.unpermute(build.gather(table, build.table((index - lowest) // step)), others + regular)
