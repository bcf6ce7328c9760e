"""A caller's arrays as a stream's kernel takes them, and its outputs on the way back."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gatewise.backends.cpu.stream.call import Signature
from gatewise.graph.strides import Shape
from gatewise.runtime.model import Model, Port

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_MOST_CALLS = 64


def dense(array: np.ndarray, kind: DTypeLike) -> np.ndarray:
    """As kernels read it, without a copy if it is so already."""
    return array.astype(kind, "C", copy=not array.flags.aligned)


def floats(value: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype is _FLOAT32 and array.flags.carray:
        return array
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return dense(array, _FLOAT32)


class Call(NamedTuple):
    """What follows from the shape of a call's first array.

    The steps are a further first axis, or with `along_time` lie along each port's own time axis.
    """

    steps: int
    rows: int
    is_block: bool
    along_time: bool
    # The shapes of the caller's arrays.
    inputs: list[Shape]
    outputs: list[Shape]
    # Whether the kernel writes the outputs just as the caller gets them.
    is_direct: bool
    # Whether, besides, there is one output and it is not empty.
    is_simple: bool
    sizes: np.ndarray


class Arguments:
    def __init__(self, model: Model) -> None:
        self.model, self._names = model, set(model.extra_inputs)
        self._first, *self._others = model.inputs
        self._calls: dict[tuple, Call] = {}

    def shape(self, port: Port, rows: int) -> Shape:
        """At one step. Rows take the place of a first axis of size 1, or else come before it."""
        if not self.model.is_shaped:
            return (rows,) if port.dtype == "int64" and port.size == 1 else (rows, *port.shape)
        return port.shape if rows == 1 else (rows, *port.shape[port.shape[:1] == (1,) :])

    def signature(self, rows: int) -> Signature:
        inputs = [(np.int64 if port.dtype == "int64" else np.float32, port) for port in self.model.inputs]
        return (
            [(kind, self.shape(port, rows)) for kind, port in inputs],
            [(np.float32, self.shape(port, rows)) for port in self.model.outputs],
        )

    def _time_axis(self, port: Port, rows: int) -> int | None:
        added = len(self.shape(port, rows)) - len(port.shape)
        return None if port.time_axis is None else port.time_axis + added

    def _new_call(self, given: Shape, is_block: bool, rows: int) -> Call:
        ports = (self.model.inputs, self.model.outputs)
        axes = {port: self._time_axis(port, rows) for side in ports for port in side}
        frame, axis = self.shape(self._first, rows), axes[self._first]
        # Several rows cannot share the first axis with time.
        along_time = axis is not None and len(given) == len(frame) and (rows == 1 or 0 not in axes.values())
        steps = given[axis] // frame[axis] if along_time and axis is not None else prod(given[:is_block])

        def outside(port: Port) -> Shape:
            shape, own = self.shape(port, rows), axes[port]
            if along_time and own is not None:
                return (*shape[:own], steps * shape[own], *shape[own + 1 :])
            return (steps, *shape) if (steps != 1 if along_time else is_block) else shape

        inputs, outputs = (list(map(outside, side)) for side in ports)
        is_direct = not (self.model.backward or (along_time and steps > 1))
        is_direct = is_direct and all(port.dtype == "float32" for port in self.model.outputs)
        is_simple = is_direct and len(outputs) == 1 and steps * rows > 0
        sizes = np.array([steps, rows, along_time], np.int64)
        return Call(steps, rows, is_block, along_time, inputs, outputs, is_direct, is_simple, sizes)

    def read(
        self, first: ArrayLike, named: Mapping[str, Any], is_block: bool, rows: int
    ) -> tuple[Call, list]:
        """The inputs are dense arrays, or None for a default."""
        if named and not self._names.issuperset(named):
            raise TypeError(f"this model takes no input named {min(named.keys() - self._names)!r}")
        frames = np.asarray(first)
        if (call := self._calls.get(key := (frames.shape, is_block, rows))) is None:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            call = self._calls[key] = self._new_call(*key)
        inputs: list[Any] = [self._input(self._first, frames, call.inputs[0], call)]
        for port in self._others:
            if (value := named.get(port.name)) is not None:
                inputs.append(self._input(port, np.asarray(value), call.inputs[len(inputs)], call))
            elif port.default is not None:
                inputs.append(None)
            else:
                raise TypeError(f"this model needs {port.name}= for each step")
        return call, inputs

    def _input(self, port: Port, array: np.ndarray, expected: Shape, call: Call) -> np.ndarray:
        is_first = port is self._first
        if port.dtype != "int64":
            array = floats(array, "a frame" if is_first else port.name)
        if array.shape != expected:
            if array.ndim == 0 and not is_first:
                array = array.repeat(prod(expected))
            elif not self._is_column(port, array.shape, call):
                raise self._wrong_shape(port, expected, array.shape, call)
        if port.dtype != "int64":
            return array
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{'token ids' if is_first else port.name} must be integers, not {array.dtype}")
        return dense(array, _INT64)

    def _is_column(self, port: Port, given: Shape, call: Call) -> bool:
        """Token ids, and a further input of size 1, may have a last axis of that size or not."""
        leading = (call.steps, call.rows)[not call.is_block :]
        is_loose = (
            port.size == 1 and not self.model.is_shaped and (port.dtype == "int64" or port is not self._first)
        )
        return is_loose and given in (leading, (*leading, 1))

    def _wrong_shape(self, port: Port, expected: Shape, given: Shape, call: Call) -> ValueError:
        if port is not self._first:
            return ValueError(f"{port.name} must be a number or have shape {expected}, not {given}")
        axes = list(map(str, self.shape(port, call.rows)))
        if call.along_time and call.is_block and (axis := self._time_axis(port, call.rows)) is not None:
            axes[axis] = "time" if axes[axis] == "1" else f"time * {axes[axis]}"
        elif call.is_block:
            axes.insert(0, "time")
        what = port.name if self.model.is_shaped else "token ids" if port.dtype == "int64" else "features"
        return ValueError(f"expected {what} of shape ({', '.join(axes)}), not {given}")

    def by_step(self, call: Call, inputs: Sequence[Any]) -> list[Any]:
        """Each input as (steps, rows, size)."""

        def turned(port: Port, array: np.ndarray) -> np.ndarray:
            if call.along_time and port.time_axis is not None:
                array = array.reshape(-1, call.steps, port.time_stride).swapaxes(0, 1)
            return array.reshape(call.steps, call.rows, port.size)

        return [
            own if own is None else turned(port, own)
            for port, own in zip(self.model.inputs, inputs, strict=True)
        ]

    def _given(self, out: Any) -> Sequence[Any]:
        count = len(self.model.outputs)
        if count > 1 and not (isinstance(out, tuple) and len(out) == count):
            raise ValueError(f"out must be a tuple of {count} arrays")
        return out if count > 1 else [out]

    def room(self, call: Call, inputs: Sequence[Any], out: Any) -> list[np.ndarray]:
        """What the kernel writes into: the caller's arrays where they will do."""
        if out is None:
            return [np.empty(shape, _FLOAT32) for shape in call.outputs]
        found = []
        for port, shape, array in zip(self.model.outputs, call.outputs, self._given(out), strict=True):
            is_array = isinstance(array, np.ndarray)
            if not (is_array and (array.shape, array.dtype) == (shape, port.dtype) and array.flags.writeable):
                raise ValueError(f"out must be a writeable {port.dtype} array of shape {shape}")
            overlaps = any(own is not None and np.may_share_memory(array, own) for own in inputs)
            found.append(
                array if call.is_direct and array.flags.carray and not overlaps else np.empty(shape, _FLOAT32)
            )
        return found

    def _result(self, port: Port, array: np.ndarray, shape: Shape, call: Call) -> np.ndarray:
        if call.along_time and (axis := self._time_axis(port, call.rows)) is not None:
            array = np.moveaxis(array.reshape(call.steps, *self.shape(port, call.rows)), 0, axis)
        return array.reshape(shape).astype(port.dtype, copy=False)

    def results(self, call: Call, outputs: list[np.ndarray], out: Any) -> Any:
        """From arrays whose elements are in the order (steps, rows, size)."""
        found = outputs
        if not call.is_direct:
            found = [
                self._result(*own, call)
                for own in zip(self.model.outputs, outputs, call.outputs, strict=True)
            ]
        if out is None:
            return found[0] if len(found) == 1 else tuple(found)
        for own, array in zip(self._given(out), found, strict=True):
            if own is not array:
                own[...] = array
        return out

    def out_of_bounds(self, inputs: Sequence[Any]) -> ValueError:
        for port, bounds, array in zip(self.model.inputs, self.model.bounds, inputs, strict=True):
            if bounds and (wrong := array[(array < bounds[0]) | (array >= bounds[1])]).size:
                what = "token id" if bounds[0] == 0 else port.name
                return ValueError(f"{what} {wrong[0]} is out of the range {bounds[0]} to {bounds[1] - 1}")
        return ValueError("an integer input was changed during the call")
