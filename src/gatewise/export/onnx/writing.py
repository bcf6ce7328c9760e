"""Write a `Model` as ONNX, with dynamic time and batch, and its state as inputs and outputs."""

import json
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper

from gatewise.capture.onnx import files
from gatewise.cells.onnx_matching import match
from gatewise.export.onnx.expressions import Expressions, declared
from gatewise.graph.node import Node
from gatewise.graph.passes.lowering import lower_roots
from gatewise.graph.passes.mapping import unrolled
from gatewise.graph.passes.recurrences import Recurrence, recurrences
from gatewise.outputs import StrPath, write_atomically
from gatewise.runtime.model import Model, Port, UnsupportedError

OPSET = 17


def _features(state: Node) -> tuple[int, ...]:
    return state.shape or (1,)


def _hand_back(graph: Expressions, state: Node, name: str, shape: tuple[int, ...]) -> None:
    graph.add("Identity", graph.reshaped(name, shape, _features(state), 1), outputs=[f"next_{state.name}"])


def _standard_node(graph: Expressions, part: Recurrence, reverse: bool) -> bool:
    """Whether a standard node expresses `part`; then it has been written."""
    if (matched := match(part)) is None:
        return False
    (form, x, size, parameters), hidden = matched, part.states[0].size
    weights = {name: graph.evaluated(node).reshape(shape) for name, (node, shape) in parameters.items()}
    given = {name: graph.constant(array[None]) for name, array in form.to_onnx(weights, hidden).items()}
    inputs = [
        graph.reshaped(graph.batched(x), x.shape, [size]),
        given["W"],
        given["R"],
        given.get("B", ""),
        "",
    ]
    inputs += [graph.add("Unsqueeze", state.name, [0]) for state in part.states]
    y, *finals = outputs = [graph.fresh() for _ in range(1 + len(part.states))]
    settings = {"hidden_size": hidden, "direction": "reverse" if reverse else "forward", **form.attributes}
    graph.add(form.op, *inputs, *([given["P"]] if "P" in given else []), outputs=outputs, **settings)
    graph.names[part.updates[0]] = graph.reshaped(
        graph.add("Squeeze", y, [1]), [hidden], part.updates[0].shape
    )
    for state, final in zip(part.states, finals, strict=True):
        _hand_back(graph, state, graph.add("Squeeze", final, [0]), (hidden,))
    return True


def _scan(graph: Expressions, part: Recurrence, frame: Node, reverse: bool) -> None:
    # A Scan counts its steps by its inputs, so it needs one.
    scanned = part.inputs or (frame,)
    sequences = [graph.value(node) for node in scanned]
    body = Expressions(graph.model, graph.numbers, graph.initializers, 1)
    body.names = {node: body.fresh() for node in (*part.states, *scanned)}
    body.like = body.names[scanned[0]]
    inputs = [declared(name, ["batch", *node.shape]) for node, name in body.names.items()]
    outputs = [
        declared(body.add("Identity", body.batched(node)), ["batch", *node.shape])
        for node in (*part.updates, *part.outputs)
    ]
    finals, results = [graph.fresh() for _ in part.states], {node: graph.fresh() for node in part.outputs}
    ways = {"scan_input_directions": [1] * len(scanned), "scan_output_directions": [1] * len(results)}
    graph.add(
        "Scan",
        *(graph.reshaped(state.name, _features(state), state.shape, 1) for state in part.states),
        *sequences,
        outputs=[*finals, *results.values()],
        body=helper.make_graph(body.nodes, body.fresh(), inputs, outputs),
        num_scan_inputs=len(scanned),
        **{key: value for key, value in ways.items() if reverse and value},
    )
    for state, final in zip(part.states, finals, strict=True):
        _hand_back(graph, state, final, state.shape)
    graph.names |= results


def _declared(model: Model, port: Port) -> tuple[tuple[int, ...], int]:
    """The axes after time and batch, and the type."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    if model.is_shaped:
        return port.shape[port.shape[:1] == (1,) :], kind
    return () if port.dtype == "int64" and port.size == 1 else port.shape, kind


def to_onnx(model: Model) -> onnx.ModelProto:
    step, leading = model.step.with_roots(lower_roots(unrolled(model.step.roots))), ["time", "batch"]
    if sum(weight.nbytes for weight in model.weights.values()) >= files.MAX_FILE_BYTES:
        raise UnsupportedError(
            f"its weights are past ONNX's limit of {files.MAX_FILE_BYTES >> 30} GiB for one file"
        )
    graph, inputs, outputs = Expressions(model, count(), [], 2), [], []
    for at, (node, port) in enumerate(zip(step.inputs, model.inputs, strict=True)):
        name, (shape, kind) = port.name if at or model.is_shaped else "input", _declared(model, port)
        inputs.append(declared(name, [*leading, *shape], kind))
        floats = name if kind == TensorProto.FLOAT else graph.add("Cast", name, to=TensorProto.FLOAT)
        graph.names[node] = graph.reshaped(floats, shape, node.shape)
    graph.like = inputs[0].name
    inputs += [declared(node.name, ["batch", *_features(node)]) for node in step.states]

    for part in recurrences(step):
        reverse = part.states[0].name in model.backward
        if not _standard_node(graph, part, reverse):
            _scan(graph, part, step.inputs[0], reverse)
    for node, port in zip(step.outputs, model.outputs, strict=True):
        shape, kind = _declared(model, port)
        outputs.append(declared(port.name, [*leading, *shape], kind))
        graph.add(
            "Cast", graph.reshaped(graph.batched(node), node.shape, shape), to=kind, outputs=[port.name]
        )
    outputs += [declared(f"next_{node.name}", ["batch", *_features(node)]) for node in step.states]
    names = [value.name for value in inputs + outputs]
    if len(set(names)) < len(names) or any(name.startswith("/") and name[1:].isdigit() for name in names):
        raise UnsupportedError(f"the names of its inputs and states cannot all be ONNX's: {', '.join(names)}")
    proto = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "gatewise", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="gatewise",
    )
    initial = model.initial_state()
    starts = {
        name: initial[columns].tolist()
        for name, columns in model.state_columns.items()
        if initial[columns].any()
    }
    defaults = {port.name: port.default for port in model.inputs if port.default is not None}
    helper.set_model_props(
        proto, {files.START_KEY + k: json.dumps(v) for k, v in (starts | defaults).items()}
    )
    return proto


def write_model(model: Model, path: StrPath) -> None:
    write_atomically(path, to_onnx(model).SerializeToString())
