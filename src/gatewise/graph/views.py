"""Constructors that only move elements. They fold views of views, of constants and of concatenations."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from gatewise.graph.node import Node, make
from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape, Strided, compose, coordinates, squeezed


class _Lengths(threading.local):
    """Whether sizes are final.

    While a trial stands in for sequences of any length, no padding is folded away.
    """

    are_final = True


lengths = _Lengths()


@contextmanager
def at_a_trial_length() -> Iterator[None]:
    before, lengths.are_final = lengths.are_final, False
    try:
        yield
    finally:
        lengths.are_final = before


class ShapeError(ValueError):
    """The operands of an operation do not fit together."""


def constant(value: float, shape: Iterable[int] = ()) -> Node:
    return make(Op.CONSTANT, (), tuple(shape), float(value))


def view(node: Node, strided: Strided) -> Node:
    """The elements at these positions of `node`, counted in row-major order."""
    if node.op is Op.CONSTANT or not strided.size:
        return constant(node.value if strided.size else 0, strided.shape)
    if node.op is Op.VIEW:
        composed = compose(strided, node.strided)
        node, strided = (node.base, composed) if composed else (copy(node), strided)
    if strided == Strided.dense(node.shape):
        return node
    if (
        node.op is Op.CONCAT
        and strided.size < node.size
        and lengths.are_final
        and (inner := _from_parts(node, strided))
    ):
        return inner
    return make(Op.VIEW, (node,), strided.shape, strided)


def copy(node: Node) -> Node:
    """The values of `node` in memory of their own, without axes of size 1."""
    inner = squeeze(node)
    return make(Op.COPY, (inner,), inner.shape)


def _from_parts(joined: Node, strided: Strided) -> Node | None:
    """A view of a concatenation, from just those parts that it reads."""
    found, (axis,) = coordinates(strided, joined.shape), joined.axes
    if found is None:
        return None
    low, high = found.span(strided.shape, axis)
    along = [own for own, move in enumerate(found.moves) if move[axis]]
    is_slice = len(along) == 1 and sum(map(abs, found.moves[along[0]])) == found.moves[along[0]][axis] == 1
    pieces, start = [], 0
    for part in joined.args:
        first, last = max(low, start), min(high, start + part.shape[axis] - 1)
        if first <= last:
            shape, corner = list(strided.shape), list(found.start)
            corner[axis] += first - low - start
            if (first, last) != (low, high):
                if not is_slice:
                    return None
                shape[along[0]] = last - first + 1
            pieces.append(
                view(part, found._replace(start=corner).strided(tuple(shape), Strided.dense(part.shape)))
            )
        start += part.shape[axis]
    return concat(pieces, along[0]) if len(pieces) > 1 else pieces[0]


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if prod(shape) != node.size:
        raise ShapeError(f"a value of shape {node.shape} cannot take the shape {tuple(shape)}")
    return node if tuple(shape) == node.shape else view(node, Strided.dense(shape))


def squeeze(node: Node) -> Node:
    return reshape(node, squeezed(node.shape))


def unsqueeze(node: Node, axis: int) -> Node:
    axis %= node.rank + 1
    return reshape(node, (*node.shape[:axis], 1, *node.shape[axis:]))


def permute(node: Node, order: Iterable[int]) -> Node:
    return view(node, Strided.dense(node.shape).permuted(order))


def unpermute(node: Node, order: Sequence[int]) -> Node:
    """The inverse of `permute`."""
    return permute(node, sorted(range(len(order)), key=order.__getitem__))


def move_axis(node: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(node.rank) if axis != source % node.rank]
    order.insert(destination % node.rank, source % node.rank)
    return permute(node, order)


def narrow(node: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    if count and not all(0 <= end < node.shape[axis] for end in (start, start + (count - 1) * step)):
        raise ShapeError(f"{count} elements from {start} on are outside a value of size {node.shape[axis]}")
    return view(node, Strided.dense(node.shape).sliced(axis, start, count, step))


def select(node: Node, axis: int, index: int) -> Node:
    axis %= node.rank
    return reshape(narrow(node, axis, index, 1), node.shape[:axis] + node.shape[axis + 1 :])


def flip(node: Node, axis: int) -> Node:
    return narrow(node, axis, node.shape[axis] - 1, node.shape[axis], -1)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} for column in columns]
    if any(len(distinct) > 1 for distinct in sizes):
        listed = " and ".join(str(shape[0] if len(shape) == 1 else shape) for shape in shapes)
        raise ShapeError(f"sizes {listed} do not broadcast")
    return tuple(min(distinct, default=1) for distinct in sizes)


def expand(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    if broadcast_shape([node.shape, shape]) != shape:
        raise ShapeError(f"a value of shape {node.shape} does not fit {shape}")
    return view(node, Strided.dense(node.shape).expanded(shape))


def varying_axes(node: Node) -> list[int]:
    """The axes along which `node` is no mere broadcast."""
    return [] if node.op is Op.CONSTANT else [axis for axis, step in enumerate(node.strided.strides) if step]


def spread(node: Node, axes: Sequence[int], shape: Shape) -> Node:
    """`node` laid along `axes` of `shape`, and broadcast along the others."""
    strides = dict(zip(axes, Strided.dense(node.shape).strides, strict=True))
    return view(node, Strided.of((size, strides.get(axis, 0)) for axis, size in enumerate(shape)))


def _rejoined(first: Node, second: Node, axis: int) -> Node | None:
    """Two neighbours in a concatenation as one node, if they are one constant or one view cut in two."""
    shape = (*first.shape[:axis], first.shape[axis] + second.shape[axis], *first.shape[axis + 1 :])
    if first.op is second.op is Op.CONSTANT and repr(first.value) == repr(second.value):
        return constant(first.value, shape)
    if first.base is not second.base or first.base.op is Op.CONCAT:
        return None
    axes, count = first.strided.axes, first.shape[axis]
    axes[axis] = shape[axis], (second.strided.offset - first.strided.offset) // count
    whole = Strided.of(axes, first.strided.offset)
    halves = whole.sliced(axis, 0, count), whole.sliced(axis, count, second.shape[axis])
    return (
        view(first.base, whole) if axes[axis][1] > 0 and halves == (first.strided, second.strided) else None
    )


def concat(parts: Sequence[Node], axis: int = -1) -> Node:
    axis %= max(1, parts[0].rank)
    if (
        not parts[0].rank
        or len({(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1
    ):
        raise ShapeError("joined values must agree in all but the axis along which they are joined")
    kept = [own for own, size in enumerate(parts[0].shape) if size != 1 or own == axis]
    inner, pieces = kept.index(axis), list[Node]()
    for part in (permute(part, kept) for part in parts if part.shape[axis]):
        for piece in part.args if part.op is Op.CONCAT and part.axes == (inner,) else (part,):
            if pieces and (both := _rejoined(pieces[-1], piece, inner)):
                pieces[-1] = both
            else:
                pieces.append(piece)
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    if not prod(shape):
        return constant(0, shape)
    joined = make(Op.CONCAT, tuple(pieces), squeezed(shape), (inner,)) if len(pieces) > 1 else pieces[0]
    return reshape(joined, shape)


def stack(parts: Sequence[Node], axis: int = 0) -> Node:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pieces(node: Node) -> list[tuple[Strided, Node]]:
    """What a CONCAT or SCATTER is made of, and where in it each piece goes. Any other node is one piece."""
    whole = Strided.dense(node.shape)
    if node.op is Op.SCATTER:
        return list(zip(node.placements.positions, node.args, strict=True))
    if node.op is not Op.CONCAT:
        return [(whole, node)]
    found, start, (axis,) = list[Any](), 0, node.axes
    for part in node.args:
        position, piece = whole.sliced(axis, start, part.shape[axis]).squeezed(), squeeze(part)
        inner = (
            [(compose(own, position), below) for own, below in pieces(piece)] if piece.op is Op.CONCAT else []
        )
        found += inner if inner and all(own for own, _ in inner) else [(position, piece)]
        start += part.shape[axis]
    return found
