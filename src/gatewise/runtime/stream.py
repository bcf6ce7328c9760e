"""A model that takes its input frame by frame."""

from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from gatewise import moved
from gatewise.backends.cpu.sequence.kernel import default_target
from gatewise.backends.cpu.stream.call import Runner
from gatewise.backends.cpu.stream.layout import Layout
from gatewise.backends.cpu.target import KernelConfig
from gatewise.runtime.model import Model
from gatewise.runtime.whole_sequence import Passes

MAX_STATE_FLOATS = 1 << 31

_packed: WeakKeyDictionary[Model, dict[tuple, tuple[Layout, np.ndarray]]] = WeakKeyDictionary()


def _shared_weights(model: Model, precision: str) -> tuple[Layout, np.ndarray]:
    known, key = _packed.setdefault(model, {}), (KernelConfig(default_target(), 4), precision)
    if key not in known:
        known[key] = model.packed(*key)
    return known[key]


def _dense(array: np.ndarray, kind: type) -> np.ndarray:
    """As kernels read it, without a copy if it is so already."""
    return array.astype(kind, "C", copy=not array.flags.aligned)


def _floats(value: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return _dense(array, np.float32)


def _not_quick(frame: Any, out: Any) -> None:
    """Takes the place of the built-in function for a model that it cannot serve."""


class ModelStream:
    """The streams of one `Model`. `gatewise.Stream` adds the other sources, and has the manual."""

    def __init__(self, model: Model, batch: int = 1, *, precision: str = "float32") -> None:
        if not isinstance(batch, Integral) or isinstance(batch, bool) or batch < 1:
            raise ValueError(f"batch must be a positive integer, not {batch!r}")
        if batch * max(1, model.state_size) > MAX_STATE_FLOATS:
            raise ValueError(f"{batch:,} streams are past the limit of {MAX_STATE_FLOATS:,} floats of state")
        self._model: Model = model
        self._batch: int = int(batch)
        self._precision: str = precision
        self._runner: Runner = Runner(*_shared_weights(model, precision), self._batch)
        self._initial: np.ndarray = model.initial_state()
        is_plain = not model.backward and model.extra_inputs.keys() <= model.defaults.keys()
        self._kernel = self._runner.kernel(1) if is_plain else None
        self._quick: Callable = self._kernel.step if self._kernel else _not_quick
        self.reset()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def batch(self) -> int:
        return self._batch

    @property
    def precision(self) -> str:
        return self._precision

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, batch={self.batch}, precision={self.precision!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "batch": self.batch, "precision": self.precision, "state": self.state}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        ModelStream.__init__(self, stored["model"], stored["batch"], precision=stored["precision"])
        self.state = stored["state"]

    def step(
        self, frame: ArrayLike, /, out: np.ndarray | None = None, rows: ArrayLike | None = None, **inputs: Any
    ) -> np.ndarray:
        """y = stream.step(frame)

        `frame` is (batch, features), or (batch,) token ids, and the result (batch, outputs): a new array, or
        `out`. With `rows`, indices or a mask, only those streams advance, and arrays have a row for each of
        them. `inputs` are the cells' own, such as `elapsed`: a number, or a value for each row.
        """
        if rows is None and not inputs and (result := self._quick(frame, out)) is not None:
            return result
        self._model.require_causal("step")
        return self._advance(frame, 0, out, rows, inputs)

    def run(
        self,
        frames: ArrayLike,
        /,
        out: np.ndarray | None = None,
        rows: ArrayLike | None = None,
        **inputs: Any,
    ) -> np.ndarray:
        """ys = stream.run(frames)

        As many steps as `frames`, (time, batch, features), has; the rest is as in `step`. A model with a
        bidirectional layer takes each block as a whole sequence, and keeps no state.
        """
        return self._advance(frames, 1, out, rows, inputs)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start all streams afresh, or those that `rows` picks."""
        self._runner.state[slice(None) if rows is None else self._chosen(rows)] = self._initial

    @property
    def state(self) -> np.ndarray:
        """A copy, (batch, state size); see `Model.state_columns`. Assign it to go on from there."""
        return self._runner.state.copy()

    @state.setter
    def state(self, value: ArrayLike) -> None:
        state = _floats(value, "the state")
        if state.shape != self._runner.state.shape:
            raise ValueError(f"the state must have shape {self._runner.state.shape}, not {state.shape}")
        self._runner.state[:] = state

    def _chosen(self, rows: ArrayLike) -> np.ndarray:
        given = np.array(rows, ndmin=1)
        if given.dtype.kind == "b" and given.shape == (self._batch,):
            return np.flatnonzero(given)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise ValueError(f"rows must be a list of indices, or a mask of {self._batch} booleans")
        listed = given.tolist()
        if listed and (min(listed) < 0 or max(listed) >= self._batch or len(set(listed)) < len(listed)):
            raise ValueError(f"rows must be different numbers from 0 to {self._batch - 1}")
        return _dense(given, np.int64)

    def _frames(self, given: ArrayLike, time_axes: int, count: int) -> np.ndarray:
        """As (count, size), after the time axis if there is one."""
        size, is_tokens = self._model.input_size, self._model.embedding is not None
        frames = np.asarray(given) if is_tokens else _floats(given, "a frame")
        shape, expected = frames.shape, (count,) if is_tokens else (count, size)
        if shape[time_axes:] not in (expected, (count, size)):
            axes = ", ".join(["time"] * time_axes + list(map(str, expected)))
            what = "token ids" if is_tokens else "features"
            raise ValueError(f"expected {what} of shape ({axes}), not {shape}")
        if not is_tokens:
            return frames
        if frames.size and frames.dtype.kind not in "iu":
            raise TypeError(f"token ids must be integers, not {frames.dtype}")
        return _dense(frames, np.int64).reshape(*shape[:time_axes], count, 1)

    def _extras(self, given: Mapping[str, Any], leading: tuple[int, ...]) -> np.ndarray | None:
        """The inputs besides the frame, side by side."""
        sizes, start = self._model.extra_inputs, 0
        for name in given:
            if name not in sizes:
                raise TypeError(f"this model takes no input named {name!r}")
        if not sizes:
            return None
        extras = np.empty((*leading, sum(sizes.values())), np.float32)
        for name, size in sizes.items():
            value = self._model.defaults.get(name) if given.get(name) is None else given[name]
            if value is None:
                raise TypeError(f"this model needs {name}= for each step")
            array, shape = _floats(value, name), (*leading, size)
            if array.shape not in ((), shape, leading if size == 1 else ()):
                raise ValueError(f"{name} must be a number or have shape {shape}, not {array.shape}")
            extras[..., start : start + size] = array.reshape(shape) if array.ndim else array
            start += size
        return extras

    def _token_error(self, tokens: np.ndarray) -> ValueError:
        last = self._model.vocabulary - 1
        return ValueError(
            f"token id {tokens[(tokens < 0) | (tokens > last)][0]} is out of the range 0 to {last}"
        )

    def _advance(
        self, given: ArrayLike, time_axes: int, out: np.ndarray | None, rows: ArrayLike | None, inputs: dict
    ) -> np.ndarray:
        chosen = None if rows is None else self._chosen(rows)
        frames = self._frames(given, time_axes, self._batch if chosen is None else len(chosen))
        extras = self._extras(inputs, frames.shape[:-1])
        shape = (*frames.shape[:-1], self._model.output_size)
        if out is not None and not (
            isinstance(out, np.ndarray)
            and (out.shape, out.dtype, out.flags.writeable) == (shape, np.float32, True)
        ):
            raise ValueError(f"out must be a writeable float32 array of shape {shape}")
        is_direct = out is not None and out.flags.carray and not np.may_share_memory(out, frames)
        result = out if is_direct and out is not None else np.empty(shape, np.float32)
        block = result if time_axes else result[None]
        if self._model.backward and result.size:
            result[:] = self._passes.run(frames, extras)
        elif result.size and self._runner.kernel(len(block)).run(frames, extras, block, chosen) is None:
            raise self._token_error(frames)
        if out is None or out is result:
            return result
        out[:] = result
        return out

    @cached_property
    def _passes(self) -> Passes:
        precision = self._precision

        def afresh(model: Model, frames: np.ndarray, inputs: dict[str, np.ndarray]) -> np.ndarray:
            return ModelStream(model, frames.shape[1], precision=precision).run(frames, None, None, **inputs)

        return Passes(self._model, afresh)


__getattr__ = moved.lookup(__name__)
