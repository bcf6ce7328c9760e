"""Follow a network's tensors element by element, to find the one step that it repeats for every frame.

The network runs on a small batch of sequences, with labels in place of numbers. A label says which column of
which node an element is (its slot) and to which frame of which sequence it belongs (its place). Operations
that only move elements, like transposing, slicing and joining, move labels and need no rule. An operation
that computes reads its operands back into nodes, which succeeds only if every frame is treated alike and no
two are mixed. Label 0 is the number zero, so that padding works on labels too.
"""

import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gatewise.capture.assembly import Assembly, dense
from gatewise.graph import build
from gatewise.graph.activations import cut
from gatewise.graph.node import Node
from gatewise.graph.symbol import Symbol, as_symbol
from gatewise.runtime.model import UnsupportedError

# The places of constants, and of elements that belong to no frame. Those of frames count from FIRST.
ANYWHERE, NOWHERE, FIRST = 0, 1, 2
MAX_PLACES = 1 << 16
_PLACE_BITS = 20
_MAX_RUNS = 512


@dataclass(frozen=True, eq=False)
class Tracked:
    """A tensor that depends on the input."""

    labels: np.ndarray

    @property
    def places(self) -> np.ndarray:
        return self.labels & ((1 << _PLACE_BITS) - 1)

    @property
    def slots(self) -> np.ndarray:
        return self.labels >> _PLACE_BITS

    def swapaxes(self, first: int, second: int) -> "Tracked":
        return Tracked(self.labels.swapaxes(first, second))

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        """`values`, shaped to meet this tensor's second axis."""
        return values.reshape(-1, *[1] * (self.labels.ndim - 2))


@dataclass(frozen=True, eq=False)
class Tokens:
    """Token ids, or a rearrangement of them, as their places."""

    labels: np.ndarray


def _mixes_frames() -> UnsupportedError:
    return UnsupportedError(
        "it mixes different frames or streams, does not treat them alike, or works on a matrix for each"
    )


class Tracker:
    def __init__(self, assembly: Assembly, leading: Sequence[int]) -> None:
        """`leading` is the shape of the input without its features."""
        if not 0 < np.prod(leading, dtype=float) <= MAX_PLACES:
            raise UnsupportedError(f"its input has a fixed size of 0, or of more than {MAX_PLACES:,} frames")
        self.assembly = assembly
        self.places = FIRST + np.arange(np.prod(leading, dtype=int)).reshape(leading)
        # The places as (time, batch), once a layer has shown which axis is time.
        self.grid: np.ndarray | None = None
        self._nodes, self._starts = [build.constant(0)], [0, 1]
        self._state_slots = [np.zeros(1, np.int64)]

    def put(self, node: Node, places: np.ndarray | int) -> Tracked:
        """`node` at each of `places`, along a new last axis."""
        slots = self._starts[-1] + np.arange(node.width)
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.width)
        return Tracked((slots << _PLACE_BITS) + np.asarray(places)[..., None])

    def put_state(self, node: Node, places: np.ndarray, *, usable: bool = True) -> Tracked:
        """As `put`, for a state that a layer hands back. A stream keeps those, and does not return them."""
        if not usable or node.shape[0] > 1:
            node, places = build.broadcast(build.constant(0), (1, node.size)), np.full_like(places, NOWHERE)
        value = self.put(node, places)
        self._state_slots.append(np.unique(value.slots))
        return value

    def is_state(self, value: Tracked) -> bool:
        return bool(np.isin(value.slots, np.concatenate(self._state_slots)).all())

    def labels(self, value: Any) -> np.ndarray:
        """Of a tracked tensor or of a constant, so that the two can be joined."""
        if isinstance(value, Tracked | Tokens):
            return value.labels
        array = np.asarray(value)
        if not array.any():
            return np.zeros(array.shape, np.int64)
        distinct, inverse = np.unique(array, return_inverse=True)
        if len(distinct) > 1:
            raise UnsupportedError("it joins a tensor of different constants to the frames")
        return self.put(build.constant(distinct[0]), ANYWHERE).labels[inverse].reshape(array.shape)

    def source(self, slot: int) -> tuple[Node, int]:
        """The node that a slot belongs to, and the slot's column in it."""
        index = bisect_right(self._starts, slot) - 1
        return self._nodes[index], slot - self._starts[index]

    def _gathered(self, slots: np.ndarray) -> Node:
        pieces, at = [], 0
        while at < len(slots):
            node, column = self.source(int(slots[at]))
            rest = slots[at:] - slots[at]
            repeats = _leading(rest == 0)
            run = repeats if repeats > 1 else _leading((rest == np.arange(len(rest)))[: node.width - column])
            pieces.append(build.broadcast(cut(node, column, column + (1 if repeats > 1 else run)), (1, run)))
            at += run
            if len(pieces) > _MAX_RUNS:
                raise UnsupportedError(f"it rearranges a frame into more than {_MAX_RUNS} pieces")
        return build.concat(pieces)

    def _read(self, rows: Tracked) -> tuple[Node, np.ndarray]:
        """The node in each row of a matrix, and the rows' places."""
        slots, places = rows.slots, rows.places
        if not slots.size:
            raise UnsupportedError("it works on an empty tensor")
        own = places.max(1)
        if (slots != slots[0]).any() or ((places != own[:, None]) & (places != ANYWHERE)).any():
            raise _mixes_frames()
        # The last step alone will do: a stream gives at each step what a sequence that ended there would.
        allowed = [self.places.ravel(), *([] if self.grid is None else [self.grid[-1]])]
        if own.any() and not any(np.array_equal(np.sort(own), np.sort(whole)) for whole in allowed):
            raise _mixes_frames()
        return self._gathered(slots[0]), own

    def vectors(self, value: Tracked, axis: int = -1) -> tuple[Node, np.ndarray]:
        """The node that lies along `axis`, and its places along the other axes."""
        labels = np.moveaxis(value.labels, axis, -1)
        node, places = self._read(Tracked(labels.reshape(-1, max(1, labels.shape[-1]))))
        return node, places.reshape(labels.shape[:-1])

    def along(self, function: Callable[[Symbol], Symbol], value: Tracked, axis: int = -1) -> Tracked:
        """Apply a function of vectors along `axis`."""
        node, places = self.vectors(value, axis)
        return Tracked(np.moveaxis(self.put(function(Symbol(node)).node, places).labels, -1, axis))

    def linear(self, name: str, value: Tracked, weight: np.ndarray, bias: np.ndarray | None) -> Tracked:
        return self.along(lambda x: Symbol(self.assembly.linear(name, x.node, weight, bias)), value)

    def reduce(self, function: Callable[[Symbol], Symbol], value: Tracked, axis: int, keep: bool) -> Tracked:
        result = self.along(function, value, axis)
        return result if keep else Tracked(result.labels.squeeze(axis))

    def affine(self, name: str, value: Tracked, weight: Any, bias: Any) -> Tracked:
        value = value if weight is None else self.map(f"{name}weight", operator.mul, value, weight)
        return value if bias is None else self.map(f"{name}bias", operator.add, value, bias)

    def batch_norm(
        self,
        name: str,
        value: Tracked,
        gain: Any,
        shift: Any,
        mean: np.ndarray,
        variance: np.ndarray,
        eps: float,
    ) -> Tracked:
        scale = gain / np.sqrt(variance + eps)
        return self.affine(name, value, value.per_channel(scale), value.per_channel(shift - mean * scale))

    def features_last(self, value: Tracked) -> list[int]:
        """The order of axes that puts those first along which the place changes."""
        places, axes = value.places, range(value.labels.ndim)
        highest = np.where(places == ANYWHERE, MAX_PLACES + FIRST, places)
        return sorted(axes, key=lambda axis: not (highest.min(axis) < places.max(axis)).any())

    def flattened(self, value: Tracked) -> tuple[Node, np.ndarray]:
        """All of a frame's elements as one node, and the places in the order in which they come."""
        count = max(1, len(np.setdiff1d(value.places, [ANYWHERE])))
        if not value.labels.size or value.labels.size % count:
            raise _mixes_frames()
        return self._read(Tracked(value.labels.transpose(self.features_last(value)).reshape(count, -1)))

    def map(self, name: str, function: Callable[..., Symbol], *operands: Any) -> Tracked:
        """Apply an element-wise function. Operands are tracked or constant, and broadcast as in NumPy."""
        arrays = np.broadcast_arrays(
            *(v.labels if isinstance(v, Tracked) else np.asarray(v) for v in operands)
        )
        tracked = [Tracked(a) for a, v in zip(arrays, operands, strict=True) if isinstance(v, Tracked)]
        model = Tracked(np.maximum.reduce([value.places for value in tracked]))
        order, count = self.features_last(model), max(1, len(np.setdiff1d(model.labels, [ANYWHERE])))
        if not model.labels.size or model.labels.size % count:
            raise _mixes_frames()
        places, symbols = model.labels.transpose(order).reshape(count, -1).max(1), []
        for array, operand in zip(arrays, operands, strict=True):
            rows = array.transpose(order).reshape(count, -1)
            rows = rows[:, :1] if (rows == rows[:, :1]).all() else rows
            if isinstance(operand, Tracked):
                node, own = self._read(Tracked(rows))
                if own.any() and (own != places).any():
                    raise _mixes_frames()
            elif not np.array_equal(rows, np.broadcast_to(rows[0], rows.shape), equal_nan=True):
                raise _mixes_frames()
            else:
                node = (
                    build.constant(rows[0, 0])
                    if rows.shape[1] == 1
                    else self.assembly.parameter(name, rows[0])
                )
            symbols.append(Symbol(node))
        result = build.broadcast(as_symbol(function(*symbols)).node, (1, model.labels.size // count))
        labels = self.put(result, places).labels.reshape(model.labels.transpose(order).shape)
        return Tracked(labels.transpose(np.argsort(order)))

    def sequence(self, value: Tracked) -> Node:
        """The node in a (time, batch, features) tensor."""
        node, places = self.vectors(value)
        if self.grid is None and places.ndim == 2 and places.size == self.places.size:
            natural = self.places.ravel()
            if any(np.array_equal(order.ravel(), natural) for order in (places, places.T)):
                self.grid = places
        if self.grid is None or not np.array_equal(places, self.grid):
            raise UnsupportedError("it does not run through the input's frames in the order of their arrival")
        return node

    def convolve(
        self,
        name: str,
        value: Tracked,
        weight: np.ndarray,
        bias: np.ndarray | None,
        padding: Sequence[int],
        dilation: int,
        groups: int,
    ) -> Tracked:
        """A convolution of (batch, channels, time). Results that would need later frames belong nowhere."""
        labels = np.pad(value.labels, ((0, 0), (0, 0), tuple(padding))).transpose(2, 0, 1)
        span = (weight.shape[2] - 1) * dilation
        real = np.flatnonzero(labels.any((1, 2)))
        if len(labels) == span + 1 and labels[0].any() and span:
            # The network keeps the earlier frames itself, and all taps are this step's values.
            taps = labels[::dilation].transpose(1, 0, 2).reshape(labels.shape[1], -1)
            return Tracked(self.linear(name, Tracked(taps), dense(weight, groups), bias).labels[..., None])
        if not real.size or real[0] != span:
            raise UnsupportedError(
                f"it is not causal: it needs {span} zeros of padding before the first frame"
            )
        x = self.sequence(Tracked(labels[span : real[-1] + 1]))
        assert self.grid is not None
        places = np.full((len(labels) - span, labels.shape[1]), NOWHERE)
        places[: len(self.grid)] = self.grid
        node = self.assembly.convolve(name, x, weight, bias, dilation, groups)
        return Tracked(self.put(node, places).labels.transpose(1, 2, 0))

    def output(self, values: Sequence[Tracked]) -> Node:
        """The network's outputs side by side. States are left out, unless it returns nothing else."""
        if not values:
            raise UnsupportedError("it returns nothing that depends on its input")
        nodes = []
        for value in [value for value in values if not self.is_state(value)] or values[:1]:
            node, places = self.flattened(value)
            grid = self.places if self.grid is None else self.grid
            if not any(
                np.array_equal(places, order.ravel()) for order in (grid, grid.T, grid[-1:], self.places)
            ):
                raise UnsupportedError("its output has the frames in another order than its input")
            nodes.append(node)
        return build.concat(nodes)


def same_for_all_rows(initial: np.ndarray) -> np.ndarray:
    """One row of a constant initial state, which has the batch as its first axis."""
    if (initial != initial[0]).any():
        raise UnsupportedError("its initial state differs between the rows of a batch")
    return initial[0]


def _leading(mask: np.ndarray) -> int:
    """How many values are true before the first false one."""
    return len(mask) if mask.all() else int(mask.argmin())
