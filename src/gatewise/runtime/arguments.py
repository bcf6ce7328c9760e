"""A caller's arrays as a stream's kernel takes them, (steps, rows, size), and its outputs on the way back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gatewise.backends.cpu.stream.call import Signature
from gatewise.runtime.model import Model, Port

_FLOAT32 = np.dtype(np.float32)


def dense(array: np.ndarray, kind: type) -> np.ndarray:
    """As kernels read it, without a copy if it is so already."""
    return array.astype(kind, "C", copy=not array.flags.aligned)


def floats(value: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return dense(array, np.float32)


class Call(NamedTuple):
    """`inputs` has None for a default.

    With `in_place_of_time`, the steps lie along each port's own time axis.
    """

    inputs: list[Any]
    leading: tuple[int, ...]
    rows: int
    in_place_of_time: bool


class Arguments:
    def __init__(self, model: Model) -> None:
        self.model, self._names = model, set(model.extra_inputs)
        # Each port's shape after the axis of rows.
        self._tails = {
            port: port.shape[port.shape[:1] == (1,) :]
            if model.is_shaped
            else ()
            if port.dtype == "int64" and port.size == 1
            else port.shape
            for port in (*model.inputs, *model.outputs)
        }

    def shape(self, port: Port, rows: int) -> tuple[int, ...]:
        """At one step. Rows take the place of a first axis of size 1, or else come before it."""
        return port.shape if rows == 1 and self.model.is_shaped else (rows, *self._tails[port])

    def signature(self, rows: int) -> Signature:
        return (
            [
                (np.int64 if port.dtype == "int64" else np.float32, self.shape(port, rows))
                for port in self.model.inputs
            ],
            [(np.float32, self.shape(port, rows)) for port in self.model.outputs],
        )

    def _time_axis(self, port: Port, rows: int) -> int | None:
        return (
            None if port.time_axis is None else port.time_axis + len(self.shape(port, rows)) - len(port.shape)
        )

    def read(self, first: ArrayLike, named: Mapping[str, Any], is_block: bool, rows: int) -> Call:
        for name in named:
            if name not in self._names:
                raise TypeError(f"this model takes no input named {name!r}")
        port, frames = self.model.inputs[0], np.asarray(first)
        axis, leading = port.time_axis, frames.shape[:is_block]
        has_own_axis = (
            axis is not None and frames.ndim == len(self.shape(port, rows)) and (rows == 1 or axis > 0)
        )
        if has_own_axis:
            leading = (frames.shape[self._time_axis(port, rows) or 0] // port.shape[axis or 0],)
        call = Call([], leading, rows, has_own_axis)
        call.inputs.append(self._input(port, frames, call))
        for port in self.model.inputs[1:]:
            if (value := named.get(port.name)) is None and port.default is None:
                raise TypeError(f"this model needs {port.name}= for each step")
            call.inputs.append(None if value is None else self._input(port, np.asarray(value), call))
        return call

    def _outside(self, port: Port, call: Call) -> tuple[int, ...]:
        """The shape of the caller's array."""
        shape = self.shape(port, call.rows)
        if call.in_place_of_time and (axis := self._time_axis(port, call.rows)) is not None:
            return (*shape[:axis], call.leading[0] * shape[axis], *shape[axis + 1 :])
        return shape if call.in_place_of_time and call.leading == (1,) else (*call.leading, *shape)

    def _input(self, port: Port, array: np.ndarray, call: Call) -> np.ndarray:
        expected, is_first = self._outside(port, call), not call.inputs
        if port.dtype != "int64":
            array = floats(array, "a frame" if is_first else port.name)
        if array.shape != expected:
            is_loose = (
                port.size == 1
                and not self.model.is_shaped
                and array.shape in ((*call.leading, call.rows), (*call.leading, call.rows, 1))
            )
            if not (
                (is_loose and (port.dtype == "int64" or not is_first)) or (array.ndim == 0 and not is_first)
            ):
                raise self._wrong_shape(port, expected, array.shape, call, is_first)
            array = array if array.ndim else np.full(expected, array)
        if call.in_place_of_time and (axis := self._time_axis(port, call.rows)) is not None:
            shape = self.shape(port, call.rows)
            array = np.moveaxis(array.reshape(*shape[:axis], *call.leading, *shape[axis:]), axis, 0)
        if port.dtype != "int64":
            array = dense(array, np.float32)
        elif array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{'token ids' if is_first else port.name} must be integers, not {array.dtype}")
        else:
            array = dense(array, np.int64)
        return array.reshape(*call.leading or (1,), call.rows, port.size)

    def _wrong_shape(
        self, port: Port, expected: tuple, given: tuple, call: Call, is_first: bool
    ) -> ValueError:
        if not is_first:
            return ValueError(f"{port.name} must be a number or have shape {expected}, not {given}")
        axes = ["time"] * (bool(call.leading) and not call.in_place_of_time) + list(
            map(str, self.shape(port, call.rows))
        )
        what = port.name if self.model.is_shaped else "token ids" if port.dtype == "int64" else "features"
        return ValueError(f"expected {what} of shape ({', '.join(axes)}), not {given}")

    def _given(self, out: Any) -> Sequence[Any]:
        count = len(self.model.outputs)
        if count > 1 and not (isinstance(out, tuple) and len(out) == count):
            raise ValueError(f"out must be a tuple of {count} arrays")
        return out if count > 1 else [out]

    def room(self, call: Call, out: Any) -> list[np.ndarray]:
        """What the kernel writes into: the caller's arrays where they will do."""
        shapes = [(*(call.leading or (1,)), call.rows, port.size) for port in self.model.outputs]
        if out is None:
            return [np.empty(shape, _FLOAT32) for shape in shapes]
        found = []
        for port, shape, array in zip(self.model.outputs, shapes, self._given(out), strict=True):
            expected = self._outside(port, call)
            if not isinstance(array, np.ndarray) or (array.shape, array.dtype, array.flags.writeable) != (
                expected,
                port.dtype,
                True,
            ):
                raise ValueError(f"out must be a writeable {port.dtype} array of shape {expected}")
            is_direct = array.flags.carray and port.dtype == "float32" and not call.in_place_of_time
            is_direct = is_direct and not any(
                own is not None and np.may_share_memory(array, own) for own in call.inputs
            )
            found.append(array.reshape(shape) if is_direct else np.empty(shape, _FLOAT32))
        return found

    def results(self, call: Call, outputs: Sequence[np.ndarray], out: Any) -> Any:
        found = []
        for port, array in zip(self.model.outputs, outputs, strict=True):
            if call.in_place_of_time and (axis := self._time_axis(port, call.rows)) is not None:
                array = np.moveaxis(array.reshape(*call.leading, *self.shape(port, call.rows)), 0, axis)
            found.append(array.reshape(self._outside(port, call)).astype(port.dtype, copy=False))
        if out is None:
            return found[0] if len(found) == 1 else tuple(found)
        for own, array in zip(self._given(out), found, strict=True):
            if not np.may_share_memory(own, array):
                own[...] = array
        return out

    def out_of_bounds(self, call: Call) -> ValueError:
        for port, bounds, array in zip(self.model.inputs, self.model.bounds, call.inputs, strict=True):
            if bounds and (wrong := array[(array < bounds[0]) | (array >= bounds[1])]).size:
                what = "token id" if bounds[0] == 0 else port.name
                return ValueError(f"{what} {wrong[0]} is out of the range {bounds[0]} to {bounds[1] - 1}")
        return ValueError("an integer input was changed during the call")
