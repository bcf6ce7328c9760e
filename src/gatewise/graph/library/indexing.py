"""Choosing and ordering elements by indices that depend on the input. Masks do it, so gradients follow."""

from gatewise.graph import views
from gatewise.graph.functions import amax, positions, where
from gatewise.graph.symbol import Symbol


def _last(x: Symbol, axis: int) -> Symbol:
    """`axis` goes to the end, and leaves an axis of size 1 behind."""
    return x.moved(lambda node: views.unsqueeze(views.move_axis(node, axis, -1), axis))


def _cut_to(x: Symbol, shape: tuple[int, ...], whole: int | None = None) -> Symbol:
    return x[tuple(slice(None if axis == whole else size) for axis, size in enumerate(shape))]


def picked(x: Symbol, index: Symbol, axis: int) -> Symbol:
    """As torch's `gather`. An index out of range gives NaN."""
    axis, size = axis % x.ndim, x.shape[axis]
    chosen = where(
        positions([size], 0) == index[..., None], _last(_cut_to(x, index.shape, axis), axis), 0
    ).sum(-1)
    return where((index < 0) | (index >= size), float("nan"), chosen)


def scattered(x: Symbol, index: Symbol, values: Symbol, axis: int, *, adding: bool) -> Symbol:
    """As torch's `scatter` or `scatter_add`. Of several values for one element, the last stays."""
    axis %= x.ndim
    if any(own != axis and a != b for own, (a, b) in enumerate(zip(x.shape, index.shape, strict=True))):
        raise views.ShapeError("a scatter's index has to cover the other axes")
    values = values.broadcast_to(index.shape) if not values.ndim else _cut_to(values, index.shape)
    hits = positions(x.shape, axis)[..., None] == _last(index, axis)
    if not adding and index.shape[axis] > 1:
        order = where(hits, positions(hits.shape, -1), -1)
        hits = hits & (order == amax(order, -1, True))
    total = where(hits, _last(values, axis), 0).sum(-1)
    return x + total if adding else where(hits.sum(-1), total, x)


def argsort(x: Symbol, axis: int, count: int, *, descending: bool) -> Symbol:
    """The indices of the first `count` elements in order. Equal ones keep theirs."""
    axis, size, x = axis % x.ndim, x.shape[axis], x.detach()
    own, other, at = x[..., None], _last(x, axis), positions(x.shape, axis)
    is_before = (other > own if descending else other < own) | (
        (other == own) & (positions([size], 0) < at[..., None])
    )
    wanted = positions((*x.shape[:axis], count, *x.shape[axis + 1 :]), axis)
    return where(_last(is_before.sum(-1), axis) == wanted[..., None], positions([size], 0), 0).sum(-1)
