"""A model that takes its input frame by frame."""

from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from gatewise import moved
from gatewise.backends.cpu.stream.call import Runner
from gatewise.backends.cpu.stream.program import StreamProgram
from gatewise.backends.cpu.target import KernelConfig, default_target
from gatewise.runtime.arguments import Arguments, dense, floats
from gatewise.runtime.model import Model
from gatewise.runtime.whole_sequence import WholeSequence

MAX_STATE_FLOATS = 1 << 31

_packed: WeakKeyDictionary[Model, dict[tuple, tuple[StreamProgram, np.ndarray]]] = WeakKeyDictionary()


def _shared_weights(model: Model, precision: str) -> tuple[StreamProgram, np.ndarray]:
    known, key = _packed.setdefault(model, {}), (KernelConfig(default_target(), 4), precision)
    if key not in known:
        known[key] = model.packed(*key)
    return known[key]


def _not_quick(*arguments: Any) -> None:
    """Takes the place of the built-in function for a call that it cannot serve."""


class ModelStream:
    """The streams of one `Model`. `gatewise.Stream` adds the other sources, and has the manual."""

    def __init__(self, model: Model, batch: int = 1, *, precision: str = "float32", threads: int = 1) -> None:
        for name, count in (("batch", batch), ("threads", threads)):
            if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}")
        if batch * max(1, model.state_size) > MAX_STATE_FLOATS:
            raise ValueError(f"{batch:,} streams are past the limit of {MAX_STATE_FLOATS:,} floats of state")
        self._model: Model = model
        self._batch: int = int(batch)
        self._precision: str = precision
        self._threads: int = int(threads)
        self._arguments: Arguments = Arguments(model)
        signature = self._arguments.signature(self._batch)
        self._runner: Runner = Runner(
            *_shared_weights(model, precision), self._batch, signature, self._threads
        )
        self._initial: np.ndarray = model.initial_state()
        is_plain = not model.backward and all(port.dtype == "float32" for port in model.outputs)
        self._kernel = self._runner.kernel(1) if is_plain else None
        self._quick_with_all: Callable = self._kernel.step if self._kernel else _not_quick
        has_defaults = all(port.default is not None for port in model.inputs[1:])
        self._quick: Callable = self._quick_with_all if has_defaults else _not_quick
        self._names: tuple[str, ...] = tuple(model.extra_inputs)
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

    @property
    def threads(self) -> int:
        return self._threads

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, batch={self.batch}, precision={self.precision!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "batch", "precision", "threads", "state")}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        ModelStream.__init__(self, **{name: value for name, value in stored.items() if name != "state"})
        self.state = stored["state"]

    def step(self, frame: ArrayLike, /, out: Any = None, rows: ArrayLike | None = None, **inputs: Any) -> Any:
        """Take each stream one frame further.

            y = stream.step(frame)

        - `frame` is (batch, features) or (batch,) token ids, and the result (batch, outputs). A stream that
          was made with `example=` takes and gives arrays of its source's shapes, and a tuple for several
          outputs.
        - `out` takes the result in place of a new array; for several outputs, it is a tuple.
        - With `rows`, indices or a mask, only those streams advance, and arrays have a row for each of them.
        - `inputs` are the further ones, by name: a number, or a value for each row.
        """
        if rows is None:
            if not inputs:
                if (result := self._quick(out, frame)) is not None:
                    return result
            elif len(inputs) == len(self._names):
                result = self._quick_with_all(out, frame, *map(inputs.get, self._names))
                if result is not None:
                    return result
        if self._model.backward:
            self._model.require_causal("step")
        return self._advance(frame, False, out, rows, inputs)

    def run(self, frames: ArrayLike, /, out: Any = None, rows: ArrayLike | None = None, **inputs: Any) -> Any:
        """Take each stream a block of frames further.

            ys = stream.run(frames)

        Arrays have time as a further first axis; the rest is as in `step`. A model with a bidirectional layer
        takes each block as a whole sequence, and keeps no state.
        """
        return self._advance(frames, True, out, rows, inputs)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start all streams afresh, or those that `rows` picks."""
        self._runner.state[slice(None) if rows is None else self._chosen(rows)] = self._initial

    @property
    def state(self) -> np.ndarray:
        """A copy, (batch, state size); see `Model.state_columns`. Assign it to go on from there."""
        return self._runner.state.copy()

    @state.setter
    def state(self, value: ArrayLike) -> None:
        state = floats(value, "the state")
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
        return dense(given, np.int64)

    def _advance(
        self, first: ArrayLike, is_block: bool, out: Any, rows: ArrayLike | None, named: Mapping[str, Any]
    ) -> Any:
        chosen = None if rows is None else self._chosen(rows)
        arguments = self._arguments
        call, inputs = arguments.read(first, named, is_block, self._batch if chosen is None else len(chosen))
        if call.is_simple and out is None:
            output = np.empty(call.outputs[0], np.float32)
            if self._runner.kernel(call.steps).run(call.sizes, chosen, *inputs, output) is not None:
                return output
        outputs = arguments.room(call, inputs, out)
        if not outputs[0].size:
            return arguments.results(call, outputs, out)
        if self._model.backward:
            outputs = self._whole_sequence.run(arguments.by_step(call, inputs))
        elif self._runner.kernel(call.steps).run(call.sizes, chosen, *inputs, *outputs) is None:
            raise arguments.out_of_bounds(inputs)
        return arguments.results(call, outputs, out)

    @cached_property
    def _whole_sequence(self) -> WholeSequence:
        settings = {"precision": self._precision, "threads": self._threads}

        def afresh(model: Model, inputs: list[Any]) -> list[np.ndarray]:
            named = dict(zip(model.extra_inputs, inputs[1:], strict=True))
            found = ModelStream(model, inputs[0].shape[1], **settings).run(inputs[0], **named)  # type: ignore[arg-type]
            return list(found) if isinstance(found, tuple) else [found]

        return WholeSequence(self._model, afresh)


__getattr__ = moved.lookup(__name__)
