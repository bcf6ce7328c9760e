"""Write a `Model` as ONNX, with dynamic time and batch, and its state as inputs and outputs."""

import json
from itertools import count

import onnx
from onnx import TensorProto, helper

from gatewise.capture.onnx import files
from gatewise.capture.onnx.side_inputs import START_KEY
from gatewise.cells.onnx_matching import match
from gatewise.export.onnx.expressions import Expressions, declared, features
from gatewise.graph.node import Node
from gatewise.graph.recurrences import Recurrence, recurrences
from gatewise.outputs import StrPath, write_atomically
from gatewise.runtime.model import Model, UnsupportedError

OPSET = 17


def _next(state: Node) -> str:
    return f"next_{state.attr}"


def _standard_node(graph: Expressions, part: Recurrence, reverse: bool) -> bool:
    """Whether a standard node expresses `part`; then it has been written."""
    if (matched := match(part)) is None:
        return False
    (form, x, parameters), hidden = matched, part.states[0].width
    weights = {name: graph.evaluated(node).reshape(shape) for name, (node, shape) in parameters.items()}
    given = {name: graph.constant(array[None]) for name, array in form.to_onnx(weights, hidden).items()}
    inputs = [graph.batched(x), given["W"], given["R"], given.get("B", ""), ""]
    inputs += [graph.add("Unsqueeze", state.attr, [0]) for state in part.states]
    y, *finals = outputs = [graph.fresh() for _ in range(1 + len(part.states))]
    direction = "reverse" if reverse else "forward"
    peepholes = [given["P"]] if "P" in given else []
    graph.add(
        form.op,
        *inputs,
        *peepholes,
        outputs=outputs,
        hidden_size=hidden,
        direction=direction,
        **form.attributes,
    )
    graph.names[part.updates[0]] = graph.add("Squeeze", y, [1])
    for state, final in zip(part.states, finals, strict=True):
        graph.add("Squeeze", final, [0], outputs=[_next(state)])
    return True


def _scan(graph: Expressions, part: Recurrence, frame: Node, reverse: bool) -> None:
    # A Scan counts its steps by its inputs, so it needs one.
    scanned = part.inputs or (frame,)
    sequences = [graph.value(node) for node in scanned]
    body = Expressions(graph.weights, graph.numbers, graph.initializers)
    body.names = {node: body.fresh() for node in (*part.states, *scanned)}
    body.model_value = body.names[scanned[0]], 1
    inputs = [declared(name, ["batch", *features(node)]) for node, name in body.names.items()]
    outputs = [
        declared(body.add("Identity", body.batched(node)), ["batch", *features(node)])
        for node in (*part.updates, *part.outputs)
    ]
    results = {node: graph.fresh() for node in part.outputs}
    ways = {"scan_input_directions": [1] * len(scanned), "scan_output_directions": [1] * len(results)}
    graph.add(
        "Scan",
        *(state.attr for state in part.states),
        *sequences,
        outputs=[*map(_next, part.states), *results.values()],
        body=helper.make_graph(body.nodes, body.fresh(), inputs, outputs),
        num_scan_inputs=len(scanned),
        **{key: value for key, value in ways.items() if reverse and value},
    )
    graph.names |= results


def to_onnx(model: Model) -> onnx.ModelProto:
    step, leading = model.step, ["time", "batch"]
    if sum(weight.nbytes for weight in model.weights.values()) >= files.MAX_FILE_BYTES:
        raise UnsupportedError(
            f"its weights are past ONNX's limit of {files.MAX_FILE_BYTES >> 30} GiB for one file"
        )
    graph, (frame, *extras) = Expressions(model.weights, count(), []), step.inputs
    graph.model_value = "input", 2
    graph.names = {frame: "input"} | {node: node.attr for node in extras}
    inputs = [declared("input", [*leading, frame.size])]
    if model.embedding is not None:
        inputs = [declared("input", leading, TensorProto.INT64)]
        table = model.weights[model.embedding].reshape(model.vocabulary, -1)
        graph.names[frame] = graph.add("Gather", graph.constant(table), "input")
    inputs += [declared(node.attr, [*leading, *features(node)]) for node in extras]
    inputs += [declared(node.attr, ["batch", *features(node)]) for node in step.states]
    outputs = [declared("output", [*leading, model.output_size])]
    outputs += [declared(_next(node), ["batch", *features(node)]) for node in step.states]
    names = [value.name for value in inputs + outputs]
    if len(set(names)) < len(names) or any(name.startswith("/") for name in names):
        raise UnsupportedError(f"the names of its inputs and states cannot all be ONNX's: {', '.join(names)}")

    for part in recurrences(step):
        reverse = part.states[0].attr in model.backward
        if not _standard_node(graph, part, reverse):
            _scan(graph, part, frame, reverse)
    graph.add("Identity", graph.batched(step.outputs[0]), outputs=["output"])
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
    helper.set_model_props(
        proto, {START_KEY + k: json.dumps(v) for k, v in (starts | dict(model.defaults)).items()}
    )
    return proto


def write_model(model: Model, path: StrPath) -> None:
    write_atomically(path, to_onnx(model).SerializeToString())
