"""From one traced call of a network to the step of one stream: the batch is taken out, and then time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gatewise.capture.assembly import Assembly, ObstacleError, unused_name
from gatewise.errors import InputError
from gatewise.graph import build, views
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.axes import AxisError, Resizer, Stride, locate, with_size
from gatewise.graph.passes.streaming import Streamer
from gatewise.graph.step import Step
from gatewise.graph.strides import Shape, dense_strides
from gatewise.runtime.model import Model, Port, UnsupportedError

# How far a reading has come.
RAN, TRACED, HAS_ROWS, IS_CAUSAL = 1, 2, 3, 4
_MIXES_ROWS = "it mixes different streams or frames, or does not treat them alike"


class Array(NamedTuple):
    """An input or output of a call, with the strides of its batch and of its time in the source's array."""

    node: Node
    shape: Shape
    dtype: str = "float32"
    default: float | None = None
    batch: Stride = None
    time: Stride = None

    def along(self, batch_axis: int | None, time_axis: int | None, steps: int) -> "Array":
        strides = dense_strides(self.shape)
        return self._replace(
            batch=None if batch_axis is None else strides[batch_axis],
            time=None if time_axis is None else strides[time_axis] * (self.shape[time_axis] // steps),
        )


class State(NamedTuple):
    """Without an `update`, it only gives a recurrence its start."""

    node: Node
    update: Node | None
    initial: np.ndarray
    backward: bool = False


@dataclass
class TracedCall:
    """Inputs and states are leaves. `rows` and `steps` are the sizes of the axes that `Array`s have."""

    assembly: Assembly
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    states: dict[str, State] = field(default_factory=dict)
    rows: int = 1
    steps: int = 1

    def refusal(self, errors: Iterable[AxisError], progress: int) -> ObstacleError:
        listed = [
            (self.assembly.origins.get(e.node, ("its output",))[0], str(e) or _MIXES_ROWS) for e in errors
        ]
        return ObstacleError(listed, progress)

    def per_row(self, array: Array) -> Stride:
        """The stride of time, once the batch is out."""
        is_outer = array.time is not None and array.batch is not None and array.time > array.batch
        return array.time and array.time // (self.rows if is_outer else 1)


def of_one_row(shapes: Mapping[str, Shape], batch: int, starts: Mapping[str, Any]) -> dict[str, Shape]:
    """An example may hold all the rows of a batch."""
    has_all = batch > 1 and all(shape[:1] == (batch,) for shape in shapes.values())
    if has_all and starts:
        raise InputError("an example that holds a state has to be that of one stream, not of the whole batch")
    return {name: (1, *shape[1:]) if has_all else shape for name, shape in shapes.items()}


def _without_batch(call: TracedCall) -> TracedCall:
    seeds = {array.node: array.batch for array in call.inputs.values() if array.batch}
    roots = [array.node for array in call.outputs.values()] + [
        s.update for s in call.states.values() if s.update
    ]

    def rename(node: Node, stride: Stride, shape: Shape) -> Node:
        if stride is not None and node.op is Op.PARAMETER:
            raise AxisError(node, "its constants differ between frames, or between the rows of a batch")
        return leaf(node.op, node.name, shape)

    # States and further inputs show where their rows are only as they meet the frame's.
    while True:
        resizer = Resizer([*seeds, *roots], seeds, call.rows, 1, rename)
        found = {node: stride for node, stride in resizer.leaves if stride and node not in seeds}
        found |= {
            s.node: t
            for s in call.states.values()
            if s.node not in seeds and (t := resizer.strides.get(s.update or s.node))
        }
        if not found:
            break
        seeds |= found
    if resizer.errors:
        raise call.refusal(resizer.errors, TRACED)
    try:
        outputs = {
            name: a._replace(
                node=resizer.get(a.node, resizer.strides.get(a.node)), batch=resizer.strides.get(a.node)
            )
            for name, a in call.outputs.items()
        }
        states = {name: _row_of(state, seeds.get(state.node), resizer) for name, state in call.states.items()}
    except AxisError as error:
        raise call.refusal([error], TRACED) from error
    for (old, _), new in resizer.built.items():
        call.assembly.note([new], *call.assembly.origins.get(old, ("its input",)))
    inputs = {
        name: a._replace(node=resizer.get(a.node, seeds.get(a.node)).base, batch=seeds.get(a.node))
        for name, a in call.inputs.items()
    }
    return replace(call, inputs=inputs, outputs=outputs, states=states)


def _row_of(state: State, stride: Stride, resizer: Resizer) -> State:
    rows = state.initial.reshape(-1, resizer.size if stride else 1, stride or 1)
    if (rows != rows[:, :1]).any():
        raise AxisError(state.node, "its initial state differs between the rows of a batch")
    return State(
        resizer.get(state.node, stride).base, state.update and resizer.get(state.update, stride), rows[:, 0]
    )


def _without_time(call: TracedCall) -> TracedCall:
    roots = [array.node for array in call.outputs.values()]
    timed = {array.node: stride for array in call.inputs.values() if (stride := call.per_row(array))}
    streamer = Streamer(roots, timed, call.steps, call.assembly.value)
    frames = streamer.frames(roots)
    # What the caller would feed back only tells the recurrences where to start.
    given = {state.node: name for name, state in call.states.items()}
    updates = [state.update for state in streamer.states.values()]
    reason = "it keeps a state from call to call that is not that of a recurrence over the frames"
    reason += "; without time_axis, each call is a step"
    errors = streamer.errors or [
        AxisError(n, reason) for n in walk([*frames, *updates]) if not given.keys().isdisjoint(n.args)
    ]
    read = walk(state.initial for state in streamer.states.values())
    starts = [node for node in read if node.op is Op.INPUT and node not in given]
    if errors or starts:
        raise call.refusal(
            errors or [AxisError(starts[0], "an initial state has to be a constant")], HAS_ROWS
        )

    def value(node: Node) -> np.ndarray:
        if node in given:
            return call.states[given[node]].initial.reshape(node.shape)
        return call.assembly.value(node)

    states: dict[str, State] = {}
    for node, new in streamer.states.items():
        prefix = "" if new.maker.op is Op.LOOP else call.assembly.origins.get(new.maker, ("", ""))[1]
        name = (
            given[new.initial.base]
            if new.initial.base in given and new.initial.size == new.initial.base.size
            else prefix + new.name
        )
        states[unused_name(name, states)] = State(
            node, new.update, with_numpy([new.initial], value)[0], new.backward
        )
    outputs = {}
    for (name, array), frame in zip(call.outputs.items(), frames, strict=True):
        stride = time.frame_stride if (time := streamer.time(array.node)) else None
        is_outer = stride is not None and array.batch is not None and stride >= array.batch
        outputs[name] = array._replace(node=frame, time=stride and stride * (call.rows if is_outer else 1))
    inputs = {
        name: array._replace(
            node=leaf(
                Op.INPUT, array.node.name, with_size(array.node.shape, call.per_row(array), call.steps, 1)
            )
        )
        for name, array in call.inputs.items()
    }
    return replace(call, inputs=inputs, outputs=outputs, states=states)


def _check_slices(call: TracedCall) -> None:
    """A slice such as `[-100:]` leaves the short trial sequence whole, and would cut a real one."""
    reason, obstacles = "it cuts the sequence or the batch at a fixed length", []
    for size, seeds in (
        (call.rows, {array.node: array.batch for array in call.inputs.values() if array.batch}),
        (call.steps, {array.node: array.time for array in call.inputs.values() if array.time}),
    ):
        cut = [node for node, _, _ in call.assembly.clamped] if size > 1 else []
        streamer = Streamer(cut, seeds, size, call.assembly.value)
        for node, axis, operation in call.assembly.clamped:
            if (time := streamer.time(node)) and time.axis(node.shape) == axis:
                obstacles.append((operation, reason))
    if obstacles:
        raise ObstacleError(obstacles, IS_CAUSAL)


def one_frame(call: TracedCall) -> TracedCall:
    """The call for one row at one step. The `Array`s keep the shapes and strides that the source has."""
    if call.assembly.obstacles:
        raise ObstacleError(call.assembly.obstacles, RAN)
    _check_slices(call)
    call = _without_batch(call) if call.rows > 1 else call
    return _without_time(call) if call.steps > 1 else call


def _port(name: str, array: Array, call: TracedCall) -> Port:
    found = locate(array.shape, array.time, call.steps) if array.time and call.steps > 1 else None
    shape = with_size(array.shape, array.time if found else None, call.steps, 1)
    # An axis that holds several sequences, one after another, is no time axis.
    return Port(
        name, shape, array.dtype, array.default, found[0] if found and shape[found[0]] == found[1] else None
    )


def as_model(call: TracedCall, *, shaped: bool) -> Model:
    """From `one_frame`. Unless it is `shaped`, inputs are vectors and the outputs lie side by side in one."""
    outputs = [array.node for array in call.outputs.values()]
    if not any(node.batched for node in outputs):
        raise UnsupportedError("it returns nothing that depends on its input")
    if shaped:
        ports = [
            {name: _port(name, array, call) for name, array in side.items()}
            for side in (call.inputs, call.outputs)
        ]
    else:
        outputs = [views.concat([views.reshape(node, [node.size]) for node in outputs])]
        ports = [
            {name: Port(name, (a.node.size,), a.dtype, a.default) for name, a in call.inputs.items()},
            {"output": Port("output", outputs[0].shape)},
        ]
    inputs = {array.node: ports[0][name] for name, array in call.inputs.items()}
    return assembled(
        call.assembly, inputs, dict(zip(ports[1].values(), outputs, strict=True)), call.states, shaped=shaped
    )


def assembled(
    assembly: Assembly,
    inputs: Mapping[Node, Port],
    outputs: Mapping[Port, Node],
    states: Mapping[str, State],
    *,
    shaped: bool,
) -> Model:
    """Whatever the outputs do not depend on is dropped."""
    by_leaf, used, roots = (
        {state.node: state for state in states.values()},
        set[Node](),
        list(outputs.values()),
    )
    while roots:
        found = set(walk(roots, stop=used.__contains__)) - used
        used |= found
        roots = [update for node in found if node in by_leaf and (update := by_leaf[node].update)]
    kept = {name: state for name, state in states.items() if state.node in used}
    inputs = {
        node: port for at, (node, port) in enumerate(inputs.items()) if shaped or node in used or not at
    }
    if taken := {port.name for port in list(inputs.values())[1:]} & {"out", "rows"}:
        raise UnsupportedError(f"the name of the input {taken.pop()!r} is one of `step`'s own arguments")
    named = {s.node: leaf(Op.STATE, name, s.node.shape) for name, s in kept.items()}
    named |= {node: leaf(Op.INPUT, port.name, node.shape) for node, port in inputs.items()}
    updates = [views.reshape(state.update or state.node, state.node.shape) for state in kept.values()]
    roots = build.substitute([*map(views.squeeze, outputs.values()), *updates], named)
    parameters = tuple(node for node in walk(roots) if node.op is Op.PARAMETER)
    starts = {
        name: assembly.keep(f"{name}.initial", s.initial.ravel())
        for name, s in kept.items()
        if len(np.unique(s.initial)) > 1
    }
    step = Step(
        tuple(named[node] for node in inputs),
        tuple(named[state.node] for state in kept.values()),
        parameters,
        tuple(roots[: len(outputs)]),
        tuple(roots[len(outputs) :]),
        tuple(float(state.initial.flat[0]) for state in kept.values()),
    )
    weights = {
        name: assembly.weights[name] for name in (*(node.name for node in parameters), *starts.values())
    }
    backward = frozenset(name for name, state in kept.items() if state.backward)
    model = Model(step, weights, tuple(inputs.values()), tuple(outputs), shaped, starts, backward)
    try:
        # Whatever is built can be saved and loaded, and is held to the same limits.
        return Model.described(model.description(), weights)
    except ValueError as error:
        raise UnsupportedError(f"cannot stream it: {error}") from error


def require_same(first: Model, second: Model) -> None:
    """For two trials at different lengths and batch sizes, which a step cannot know."""
    if first.description() != second.description():
        reason = "what it computes depends on the length of the sequence or the size of the batch"
        raise ObstacleError([("it", reason)], IS_CAUSAL)


def chained(assembly: Assembly, models: Sequence[Model]) -> Model:
    """Models that are not shaped, each on the output of the one before. Their names must not clash."""
    inputs, states = {models[0].step.inputs[0]: models[0].inputs[0]}, dict[str, State]()
    x = models[0].step.inputs[0]
    for model in models:
        step, start = model.step, model.initial_state()
        for node, port in zip(step.inputs[1:], model.inputs[1:], strict=True):
            if any(known.name == port.name and other is not node for other, known in inputs.items()):
                raise UnsupportedError(f"the name of the input {port.name!r} is taken")
            inputs[node] = port
        x, *updates = build.substitute(step.roots, {step.inputs[0]: views.reshape(x, step.inputs[0].shape)})
        for node, update in zip(step.states, updates, strict=True):
            states[node.name] = State(
                node, update, start[model.state_columns[node.name]], node.name in model.backward
            )
    return assembled(assembly, inputs, {Port("output", (x.size,)): x}, states, shaped=False)
