"""Turn an ONNX file into a `Model`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from gatewise.capture import calls
from gatewise.capture.assembly import Assembly, ObstacleError, first_that_streams
from gatewise.capture.calls import Array, State, TracedCall
from gatewise.capture.checking import Source, check_against_source
from gatewise.capture.onnx import files
from gatewise.capture.onnx.interpreter import UNKNOWN, Interpreter
from gatewise.capture.onnx.pairing import pair_states, starts_a_recurrence
from gatewise.capture.onnx.recurrent_nodes import INPUTS, OPERATORS
from gatewise.capture.onnx.site import as_symbol, kind_of
from gatewise.capture.roles import Roles
from gatewise.errors import InputError
from gatewise.graph import views
from gatewise.graph.node import leaf
from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape
from gatewise.graph.symbol import Kind, Symbol
from gatewise.runtime.model import Model, UnsupportedError

_TYPES = {Kind.BOOL: "bool", Kind.INTEGER: "int64", Kind.FLOAT: "float32"}
# Sizes of the dynamic axes in two trials.
_TRIALS = (5, 7)
_MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


class Declared(NamedTuple):
    """An input. A dynamic size is its name, or empty."""

    sizes: list[int | str] | None
    dtype: np.dtype


class _Layout(NamedTuple):
    """The shape of every input in one trial, and the axes of the batch and of time where it has them."""

    shapes: dict[str, Shape]
    batch: dict[str, int | None]
    time: dict[str, int | None]
    # Those of the first input that has time, in one frame.
    samples: int = 1

    def size(self, axes: Mapping[str, int | None]) -> int:
        return next((self.shapes[name][axis] for name, axis in axes.items() if axis is not None), 1)


def declared_inputs(graph: onnx.GraphProto) -> dict[str, Declared]:
    """The frame comes first: the first input that does not lead straight to a recurrent node's state."""
    states: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in OPERATORS:
            states.update(node.input[INPUTS.index("sequence_lens") : INPUTS.index("P")])
        elif node.op_type in _MOVES and not states.isdisjoint(node.output):
            states.update(node.input if node.op_type == "Concat" else node.input[:1])
    constants, found = {tensor.name for tensor in graph.initializer}, {}
    for value in sorted((v for v in graph.input if v.name not in constants), key=lambda v: v.name in states):
        kind = value.type.tensor_type
        if not kind.elem_type:
            raise UnsupportedError(f"its input {value.name!r} is not a tensor")
        sizes = [axis.dim_value if axis.dim_value > 0 else axis.dim_param for axis in kind.shape.dim]
        found[value.name] = Declared(
            sizes if kind.HasField("shape") else None, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
    if not found:
        raise UnsupportedError("it has no input")
    return found


class _Reader:
    def __init__(self, model: onnx.ModelProto, roles: Roles, batch: int) -> None:
        self.model, self.roles, self.declared = model, roles, declared_inputs(model.graph)
        self.is_shaped, self.outputs = roles.example is not None, [value.name for value in model.graph.output]
        example, first_values = roles.named_example(list(self.declared))
        self.first_values = {name: np.array(own, np.float32) for name, own in first_values.items()}
        self.named_states = {name: self._output(place) for name, place in roles.state.items()}
        self.example = calls.of_one_row(
            {name: np.shape(value) for name, value in example.items()}, batch, first_values
        )
        self.constants = {name: self._constant(name, value) for name, value in roles.constants.items()}
        self.fed = [name for name in (*self.example, *self.declared) if name not in self.constants]
        self.fed = sorted(dict.fromkeys(self.fed), key=roles.state.__contains__)
        self.weights: dict[str, np.ndarray] = {}
        self.starts = {
            entry.key.removeprefix(files.START_KEY): entry.value
            for entry in model.metadata_props
            if entry.key.startswith(files.START_KEY)
        }

    def _output(self, place: str | int) -> str:
        if isinstance(place, int) and -len(self.outputs) <= place < len(self.outputs):
            return self.outputs[place]
        if place not in self.outputs:
            raise InputError(f"there is no output {place!r}; the outputs are: {', '.join(self.outputs)}")
        return str(place)

    def _constant(self, name: str, value: Any) -> np.ndarray:
        sizes, dtype = self.declared[name]
        array = np.asarray(value)
        if not np.array_equal(array.astype(dtype), array) and dtype.kind != "f":
            raise InputError(f"the constant {name!r} has to be of type {dtype}, unlike {value!r}")
        shape = [size if isinstance(size, int) else 1 for size in sizes or ()]
        return np.array(np.broadcast_to(array, shape) if array.ndim == 0 else array, dtype)

    def _shape(self, name: str, dynamic: Mapping[str, int], other: int) -> Shape:
        if (sizes := self.declared[name].sizes) is None:
            raise UnsupportedError(f"its input {name!r} has no declared shape; put it in example=")
        shape = tuple(size if isinstance(size, int) else dynamic.get(size, other) for size in sizes)
        if np.prod(shape, dtype=float) > files.MAX_ELEMENTS >> 3:
            raise UnsupportedError(
                f"its input {name!r} is past the limit of {files.MAX_ELEMENTS >> 3:,} elements"
            )
        return shape

    def _by_example(self, trial: int, samples: Mapping[str, int]) -> _Layout:
        time, shapes, dynamic = self.roles.time_axes(self.example), {}, dict[str, int]()
        for name, shape in (
            self.example | {name: own.shape for name, own in self.first_values.items()}
        ).items():
            sizes = self.declared[name].sizes or [""] * len(shape)
            shapes[name] = tuple(
                (size if isinstance(size, int) else trial * samples[name]) if axis == time.get(name) else n
                for axis, (size, n) in enumerate(zip(sizes, shape, strict=False))
            )
            if len(sizes) != len(shape) or any(
                isinstance(size, int) and size != n for size, n in zip(sizes, shapes[name], strict=True)
            ):
                raise InputError(
                    f"the input {name!r} has shape {tuple(size or '?' for size in sizes)}, unlike its "
                    f"example's {shape}"
                )
            dynamic |= {
                size: n for size, n in zip(sizes, shapes[name], strict=True) if isinstance(size, str) and size
            }
        return _Layout(
            shapes | {name: self._shape(name, dynamic, 1) for name in self.fed if name not in shapes},
            {},
            time,
            next(iter(samples.values()), 1),
        )

    def _guesses(self) -> Iterator[list[_Layout]]:
        """Each reading of the axes before the features, as one layout for each trial."""
        frame, is_dynamic = (
            self.fed[0],
            any(isinstance(n, str) for own in self.fed for n in self.declared[own].sizes or ()),
        )
        trials = [
            {name: self._shape(name, {}, size) for name in self.fed} for size in _TRIALS[: 1 + is_dynamic]
        ]
        shape, is_tokens = trials[0][frame], self.declared[frame].dtype.kind in "iu"
        axes = range(len(shape))
        # Features come last, or before time as a convolution wants them, or are all but the first axis.
        choices = (
            [axes]
            if is_tokens
            else [axes[:-1], *[[0, 2]] * (len(shape) == 3), *[axes[:1]] * (len(shape) > 2)]
        )
        for leading in choices:
            used = [axis for axis in leading if shape[axis] > 1]
            for batch, time in dict.fromkeys(permutations([*used, None, None][:2])) if len(used) <= 2 else ():
                # A further input with the frame's own axes has a value for each step.
                timed = [
                    n
                    for n in self.fed
                    if time is not None
                    and all(own[n][a : a + 1] == (own[frame][a],) for a in leading for own in trials)
                ]
                yield [_Layout(shapes, {frame: batch}, dict.fromkeys(timed, time)) for shapes in trials]

    def _start(self, name: str, shape: Shape) -> np.ndarray | None:
        if name not in self.starts or name in self.first_values:
            return self.first_values.get(name)
        values = np.ravel(json.loads(self.starts[name])).astype(np.float32)
        return np.tile(values, np.prod(shape, dtype=int) // values.size).reshape(shape)

    def _trace(self, layout: _Layout) -> tuple[TracedCall, dict[str, str]]:
        assembly, rows = Assembly(self.weights), layout.size(layout.batch)
        steps = layout.size(layout.time) // layout.samples
        if any(
            layout.shapes[name][axis] % max(1, steps)
            for name, axis in layout.time.items()
            if axis is not None
        ):
            raise ObstacleError([("its inputs", "they do not hold the same number of frames")], 0)
        given = {
            name: Symbol(
                views.reshape(leaf(Op.INPUT, name, shape), shape), kind=kind_of(self.declared[name].dtype)
            )
            for name, shape in layout.shapes.items()
        }
        with views.at_a_trial_length() if steps > 1 else nullcontext():
            found = Interpreter(files.opset(self.model), assembly, has_trial_axes=rows * steps > 1).run(
                self.model.graph, self.constants | given
            )
        if assembly.obstacles or any(value is UNKNOWN for value in found):
            raise ObstacleError(
                assembly.obstacles or [("its graph", "it reads a value that nothing makes")], calls.RAN
            )
        outputs = {
            name: as_symbol(assembly, name, value) for name, value in zip(self.outputs, found, strict=True)
        }
        named = self.named_states
        for name, other in named.items():
            if given[name].node.size != outputs[other].node.size:
                raise InputError(
                    f"the output {other!r} has shape {outputs[other].shape}, so it cannot feed {name!r} of "
                    f"shape {given[name].shape}"
                )
        others = {name: given[name].node for name in self.fed[len(self.example) or 1 :] if name not in named}
        free = {name: value.node for name, value in outputs.items() if name not in named.values()}
        pairs = pair_states(assembly, others, free, all_are_states=self.is_shaped) | dict(named)
        starting = [
            name
            for name, node in others.items()
            if (self.is_shaped or steps > 1) and starts_a_recurrence(assembly, node)
        ]
        states, inputs = {}, {}
        for name in self.fed:
            node, start = given[name].node, self._start(name, layout.shapes[name])
            if name in pairs or name in starting:
                update = views.reshape(outputs[pairs[name]].node, node.shape) if name in pairs else None
                states[name] = State(
                    node.base, update, np.zeros(node.shape, np.float32) if start is None else start
                )
            else:
                array = Array(
                    node.base,
                    node.shape,
                    _TYPES[given[name].kind],
                    None if start is None else float(start.flat[0]),
                )
                inputs[name] = array.along(layout.batch.get(name), layout.time.get(name), steps)
        returned = [name for name in outputs if name not in pairs.values()]
        if not self.is_shaped:
            returned = [name for name in returned if outputs[name].node.batched]
            returned = [name for name in returned if not assembly.is_state(outputs[name].node)] or returned[
                :1
            ]
        arrays = {
            name: Array(outputs[name].node, outputs[name].shape, _TYPES[outputs[name].kind])
            for name in returned or self.outputs[:1]
        }
        return TracedCall(assembly, inputs, arrays, states, rows, steps), pairs

    def _attempt(self, layouts: list[_Layout]) -> Model:
        models = []
        for layout in layouts:
            whole, pairs = self._trace(layout)
            call = calls.one_frame(whole)
            models.append(calls.as_model(call, shaped=self.is_shaped))
        calls.require_same(models[0], models[-1])
        if session := self._session():
            names = [*call.outputs, *pairs.values()]

            def start() -> Source:
                feeds = {name: state.initial for name, state in whole.states.items()}

                def source(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
                    typed = {
                        name: np.asarray(own, self.declared[name].dtype)
                        for name, own in {**feeds, **inputs}.items()
                    }
                    results = session.run(names, typed | self.constants)
                    feeds.update(
                        {
                            name: own.reshape(feeds[name].shape)
                            for name, own in zip(pairs, results[len(call.outputs) :], strict=True)
                        }
                    )
                    return results[: len(call.outputs)]

                return source

            with suppress(*_RUNTIME_ERRORS):
                check_against_source(models[-1], call, start, (2 if pairs else 1) if call.steps > 1 else 4)
        return models[0]

    def _session(self) -> Any:
        """None if ONNX Runtime cannot run the file. Then there is nothing to check against."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with suppress(ValueError, *_RUNTIME_ERRORS):
            return onnxruntime.InferenceSession(
                self.model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        return None

    def _trials(self, samples: Mapping[str, int]) -> list[_Layout]:
        first, second = (self._by_example(size, samples) for size in _TRIALS)
        return [first] if first == second else [first, second]

    def read(self) -> Model:
        if self.is_shaped:
            readings = list(map(self._trials, self.roles.frame_lengths(self.example)))
            # A file of a fixed length must hold several frames, or its time axis would go unheeded.
            readings[1:] = [own for own in readings[1:] if own[0].size(own[0].time) >= 3 * own[0].samples]
            return first_that_streams(self._attempt, readings)
        if not (readings := list(self._guesses())):
            raise UnsupportedError(
                f"cannot tell which axes of {self.fed[0]!r} are time and the batch; pass example="
            )
        try:
            return first_that_streams(self._attempt, readings)
        except ObstacleError as error:
            sizes = self.declared[self.fed[0]].sizes or []
            if len(sizes) > 3 or not all(isinstance(size, int) for size in sizes[-1:]):
                hint = (
                    f"its input {self.fed[0]!r}",
                    "pass example= for its shape, and time_axis= for a sequence",
                )
                raise ObstacleError([*error.obstacles, hint], error.progress) from None
            raise


_state = onnxruntime.capi.onnxruntime_pybind11_state
_RUNTIME_ERRORS = (
    _state.Fail,
    _state.InvalidArgument,
    _state.InvalidGraph,
    _state.NotImplemented,
    _state.RuntimeException,
)


def read_model(model: onnx.ModelProto, roles: Roles, batch: int = 1) -> Model:
    return _Reader(model, roles, batch).read()
