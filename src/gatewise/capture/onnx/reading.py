"""Turn an ONNX graph into a `Model`, by running it on tracked tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from gatewise.capture.assembly import Assembly
from gatewise.capture.attempts import Attempts, require_same
from gatewise.capture.checking import check_against_source
from gatewise.capture.onnx import files, operators
from gatewise.capture.onnx.recurrent_nodes import INPUTS, OPERATORS, read_node
from gatewise.capture.onnx.side_inputs import SideInputs
from gatewise.capture.tracker import Tokens, Tracked, Tracker, same_for_all_rows
from gatewise.graph.node import Node
from gatewise.outputs import StrPath
from gatewise.runtime.model import Model, UnsupportedError

# Exporters write an open end as some large number.
_ENDLESS = 10**9
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def _trial_sizes(graph: onnx.GraphProto) -> list[int]:
    """For the dynamic axes in two trials: a first, a middle and a last frame at least, and no fixed size."""
    fixed = {axis.dim_value for value in graph.input for axis in value.type.tensor_type.shape.dim}
    return [size for size in range(3, 5 + len(fixed)) if size not in fixed][:2]


def _shape(value: onnx.ValueInfoProto, trial_size: int) -> tuple[list[int], list[int]]:
    """An input's shape in the trial run, and its dynamic axes."""
    if not value.type.tensor_type.HasField("shape"):
        raise UnsupportedError(f"its input {value.name!r} has no declared shape")
    sizes = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
    shape = [size if size > 0 else trial_size for size in sizes]
    if np.prod(shape, dtype=float) > files.MAX_ELEMENTS >> 3:
        raise UnsupportedError(
            f"its input {value.name!r} is past the limit of {files.MAX_ELEMENTS >> 3:,} elements"
        )
    return shape, [axis for axis, size in enumerate(sizes) if size <= 0]


def _inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The frame comes first: the first input that does not lead straight to a recurrent node's state."""
    states: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in OPERATORS:
            states.update(node.input[INPUTS.index("sequence_lens") : INPUTS.index("P")])
        elif node.op_type in files.MOVES and not states.isdisjoint(node.output):
            states.update(node.input if node.op_type == "Concat" else node.input[:1])
    constants = {tensor.name for tensor in graph.initializer}
    return sorted((v for v in graph.input if v.name not in constants), key=lambda value: value.name in states)


def _check_bounds(inputs: list[Any]) -> None:
    """A Slice such as `[-100:]` leaves the short trial sequence whole, and would cut a real one."""
    value, starts, ends, *rest = inputs
    for at, bounds in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        size = value.labels.shape[rest[0][at] if rest and rest[0] is not None else at]
        if any(size < abs(bound) < _ENDLESS for bound in bounds):
            raise UnsupportedError("it cuts the sequence at a fixed length, or reaches past a frame's end")


class _Reader:
    def __init__(
        self, model: onnx.ModelProto, attempts: Attempts, feature_axis: int, trial_size: int
    ) -> None:
        self.model, self.attempts, self.version = model, attempts, files.opset(model)
        self.assembly, self.values = Assembly(), files.initializers(model.graph)
        frame, *others = _inputs(model.graph)
        shape, _ = _shape(frame, trial_size)
        size = None if frame.type.tensor_type.elem_type in _INTEGERS else shape.pop(feature_axis)
        self.tracker = tracker = Tracker(self.assembly, shape or [1])
        self.sides = SideInputs(tracker, {entry.key: entry.value for entry in model.metadata_props})
        inputs: dict[str, Any] = {frame.name: Tokens(tracker.places.reshape(shape))}
        if size is not None:
            labels = tracker.put(self.assembly.start(size), tracker.places.reshape(shape)).labels
            inputs[frame.name] = Tracked(np.moveaxis(labels, -1, feature_axis))
        for value in others:
            if value.type.tensor_type.elem_type in _INTEGERS:
                raise UnsupportedError(
                    f"its input {value.name!r} is not supported: a stream has no sequence_lens or other "
                    "integer input beside its frames; step(rows=) advances only some streams"
                )
            inputs[value.name] = self.sides.add(value.name, *_shape(value, trial_size))
        self.values |= inputs
        self.frame, self.frames = frame.name, inputs[frame.name]

    def read(self) -> Model:
        graph = self.model.graph
        results = zip(graph.output, self._run(graph, self.values), strict=True)
        with self.attempts.at("the graph's outputs"):
            outputs = {info.name: value for info, value in results if isinstance(value, Tracked)}
            return self.assembly.finish(self.sides.resolve(outputs))

    def check(self, captured: Model, path: StrPath) -> None:
        """Against ONNX Runtime, if that can run the file."""
        options, sides = onnxruntime.SessionOptions(), self.sides
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in self.model.graph.input
        }
        feeds, names = sides.first_values(), [*sides.returned, *sides.fed_from.values()]
        extras = dict.fromkeys(captured.extra_inputs, 0.75)
        feeds |= {name: np.full_like(feeds[name], value) for name, value in extras.items()}

        def source(frames: np.ndarray) -> list[np.ndarray]:
            typed = {name: v.astype(types[name]) for name, v in (feeds | {self.frame: frames}).items()}
            results = session.run(names, typed)
            feeds.update(zip(sides.fed_from, results[len(sides.returned) :], strict=True))
            return results

        first = dict(feeds)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            source(np.zeros(self.frames.labels.shape))
        except Exception:
            # Its errors share no narrower class.
            return

        feeds |= first
        outputs, calls = list(sides.returned.values()), 6 if sides.fed_from else 1
        check_against_source(captured, self.tracker, self.frames, outputs, source, calls, **extras)

    def _run(self, graph: onnx.GraphProto, values: dict[str, Any]) -> list[Any]:
        for node in graph.node:
            with self.attempts.at(f"{files.operator(node)} {node.name or ', '.join(node.output)!r}"):
                inputs = [values[name] if name else None for name in node.input]
                values.update(zip(node.output, self._results(node, inputs, values), strict=False))
        with self.attempts.at("the graph's outputs"):
            return [values[output.name] for output in graph.output]

    def _results(self, node: onnx.NodeProto, inputs: list[Any], values: dict[str, Any]) -> Sequence[Any]:
        op, settings, tracker = files.operator(node), files.attributes(node), self.tracker
        name = (node.name or node.output[0]).strip("/").replace("/", ".")
        kinds = {type(value) for value in inputs if isinstance(value, Tracked | Tokens)}
        if op == "If" and not kinds:
            branch = settings["then_branch" if inputs[0].item() else "else_branch"]
            return self._run(branch, values | files.initializers(branch))
        if not kinds:
            return files.evaluate(node, inputs, self.version)
        if op in ("Shape", "Size"):
            return files.evaluate(node, [inputs[0].labels], self.version)
        if op == "Gather" and isinstance(inputs[1], Tokens) and isinstance(inputs[0], np.ndarray):
            if inputs[0].ndim != 2 or settings.get("axis", 0):
                raise UnsupportedError("an embedding has to pick rows of a matrix")
            return [tracker.put(self.assembly.embed(node.input[0], inputs[0]), inputs[1].labels)]
        if op in files.MOVES and len(kinds) == 1:
            return self._moved(node, inputs, kinds.pop())
        if Tokens in kinds:
            if op == "Cast" and settings["to"] in _INTEGERS:
                return inputs
            raise UnsupportedError("token ids can only go into an embedding")
        if op in OPERATORS:
            return self._recurrent(node, f"{name}.", inputs)
        if op == "Scan":
            constants = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
            return self._scan(f"{name}.", inputs, constants, **settings)
        return [operators.apply(tracker, name, op, inputs, settings, self.version)]

    def _moved(self, node: onnx.NodeProto, inputs: list[Any], kind: type) -> list[Any]:
        count = len(inputs) if node.op_type == "Concat" else 1
        if any(isinstance(value, kind) for value in inputs[count:]):
            raise UnsupportedError("an index or a shape cannot depend on the input")
        if node.op_type == "Pad" and (any(map(np.any, inputs[2:3])) or files.attributes(node).get("value")):
            raise UnsupportedError("it pads with something other than zeros")
        if node.op_type == "Slice":
            older = [
                np.array(value)
                for key in ("starts", "ends", "axes")
                if (value := files.attributes(node).get(key))
            ]
            _check_bounds([*inputs, *older])
        arrays = [*map(self.tracker.labels, inputs[:count]), *inputs[count:]]
        return [kind(labels.astype(np.int64)) for labels in files.evaluate(node, arrays, self.version)]

    def _start(self, initial: Any) -> np.ndarray | None:
        """One row of a (batch, ...) state before the first step."""
        if isinstance(initial, Tracked):
            return self.sides.starts(initial)
        return None if initial is None else same_for_all_rows(initial)

    def _recurrent(self, node: onnx.NodeProto, name: str, inputs: list[Any]) -> list[Tracked]:
        read, tracker = read_node(node, inputs), self.tracker
        x = tracker.sequence(inputs[0].swapaxes(0, int(read.batch_first)))
        assert tracker.grid is not None
        if read.lengths is not None and np.any(read.lengths != len(tracker.grid)):
            raise UnsupportedError("a stream has no sequence_lens; step(rows=) advances only some streams")
        # With one frame a call and the state among the outputs, the graph itself says what is fed back.
        is_inline = len(tracker.grid) == 1 and len(self.model.graph.output) > 1
        outputs, finals = [], []
        for index, direction in enumerate(read.directions):
            step = direction.traced.step
            initial = [
                Tracked(s.labels[index]) if isinstance(s, Tracked) else s if s is None else s[index]
                for s in read.initial
            ]
            fed = {
                n: s
                for n, s in zip(step.states, initial, strict=True)
                if is_inline and isinstance(s, Tracked)
            }
            output, *updates = self.assembly.instantiate(
                name,
                step,
                {step.inputs[0]: x} | {state: self._at_last_step(value) for state, value in fed.items()},
                direction.weights,
                [None if n in fed else self._start(s) for n, s in zip(step.states, initial, strict=True)],
                suffix="_reverse" * direction.reverse,
                reverse=direction.reverse,
            )
            usable = not direction.reverse or len(tracker.grid) == 1
            ends = [tracker.put_state(update, tracker.grid[-1], usable=usable) for update in updates]
            for state, value in fed.items():
                self.sides.link(value, ends[step.states.index(state)])
            outputs.append(tracker.put(output, tracker.grid).labels)
            finals.append([end.labels for end in ends])
        y = np.stack(outputs, 1)
        states = [np.stack(sides, int(read.batch_first)) for sides in zip(*finals, strict=True)]
        return [Tracked(labels) for labels in (y.transpose(2, 0, 1, 3) if read.batch_first else y, *states)]

    def _at_last_step(self, value: Any) -> Node:
        assert self.tracker.grid is not None
        labels = self.tracker.labels(value)
        node, places = self.tracker.vectors(Tracked(labels))
        if labels.ndim != 2 or (places.any() and not np.array_equal(places, self.tracker.grid[-1])):
            raise UnsupportedError("a state has to be (batch, features), with its rows in the input's order")
        return node

    def _scan(
        self,
        name: str,
        inputs: list[Any],
        constants: dict,
        body: onnx.GraphProto,
        num_scan_inputs: int,
        **settings: Any,
    ) -> list[Tracked]:
        """The body runs once, as the last step of the trial."""
        tracker, count = self.tracker, len(inputs) - num_scan_inputs
        ways = {
            way
            for key, size in (("input", num_scan_inputs), ("output", len(body.output) - count))
            for way in settings.get(f"scan_{key}_directions", [0] * size)
        }
        if len(ways) > 1 or any(any(value) for key, value in settings.items() if key.endswith("_axes")):
            raise UnsupportedError("its inputs and outputs all have to run one way, along their first axis")
        ranks = [tracker.labels(value).ndim if isinstance(value, Tracked) else value.ndim for value in inputs]
        if ranks != [2] * count + [3] * num_scan_inputs or any(
            len(v.type.tensor_type.shape.dim) > 2 for v in body.input
        ):
            raise UnsupportedError("its step works on matrices; stream this model from a .safetensors file")
        scanned = [
            tracker.sequence(value) if isinstance(value, Tracked) else same_for_all_rows(value)
            for value in inputs[count:]
        ]
        assert tracker.grid is not None
        last = tracker.grid[-1]
        starts = [np.asarray(self._start(value)) for value in inputs[:count]]
        states = [
            self.assembly.state(f"{name}{at}", (1, start.size), start) for at, start in enumerate(starts)
        ]
        given = {
            info.name: tracker.put(value, last) if isinstance(value, Node) else value
            for info, value in zip(body.input, states + scanned, strict=True)
        }
        results = [
            self._at_last_step(v) for v in self._run(body, constants | files.initializers(body) | given)
        ]
        self.assembly.updates |= zip(states, results, strict=False)
        self.assembly.backward |= {state.attr for state in states if 1 in ways}
        finals = [tracker.put_state(node, last, usable=1 not in ways) for node in results[:count]]
        return finals + [tracker.put(node, tracker.grid) for node in results[count:]]


def read_model(path: StrPath) -> Model:
    model, attempts = files.load(path), Attempts()

    def trial(feature_axis: int, size: int) -> tuple[Model, _Reader]:
        with attempts.at(str(path)):
            reader = _Reader(model, attempts, feature_axis, size)
        return reader.read(), reader

    def attempt(feature_axis: int) -> Model:
        (first, _), (second, reader) = (trial(feature_axis, size) for size in _trial_sizes(model.graph))
        with attempts.at(str(path)):
            require_same(first, second)
            reader.check(second, path)
        return first

    # Features come last, or before time as a convolution wants them.
    return attempts.first(attempt, (-1, 1))
