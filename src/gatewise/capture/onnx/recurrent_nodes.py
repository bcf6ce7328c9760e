"""Read an LSTM, GRU or RNN node as cells and their weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from gatewise import cells
from gatewise.capture.assembly import FAILURES
from gatewise.capture.onnx import files
from gatewise.cells import onnx as equations
from gatewise.cells.onnx import ACTIVATIONS, Activation
from gatewise.cells.onnx_forms import FORM_OF, PEEPHOLES
from gatewise.graph.cell import Cell, Traced
from gatewise.outputs import StrPath
from gatewise.runtime.model import UnsupportedError
from gatewise.runtime.modelfile import interpreting

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# For each operator: its gates, its default activations, its own attribute, and its cell for all attributes.
OPERATORS: dict[str, tuple[int, tuple[str, ...], str | None, Cell]] = {
    "RNN": (1, ("Tanh",), None, equations.onnx_rnn),
    "GRU": (3, ("Sigmoid", "Tanh"), "linear_before_reset", equations.onnx_gru),
    "LSTM": (4, ("Sigmoid", "Tanh", "Tanh"), "input_forget", equations.onnx_lstm),
}
_SHARED_ATTRIBUTES = {
    *("activation_alpha", "activation_beta", "activations", "clip"),
    *("direction", "hidden_size", "layout", "output_sequence"),
}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Direction(NamedTuple):
    cell: Cell
    options: dict[str, Any]
    weights: dict[str, np.ndarray]
    reverse: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the input and of the state."""
        return self.weights["weight_ih"].shape[1], self.weights["weight_hh"].shape[1]

    @property
    def traced(self) -> Traced:
        return self.cell.trace(*self.sizes, "bias_ih" in self.weights, **self.options)


class RecurrentNode(NamedTuple):
    """`initial` has each state as the node takes it, and `lengths` is (batch,); or None."""

    directions: list[Direction]
    batch_first: bool
    initial: list[Any]
    lengths: Any


def _activations(settings: Mapping[str, Any], defaults: Sequence[str], count: int) -> list[Activation]:
    spelled = {name.lower(): name for name in ACTIVATIONS}
    names = settings.get("activations", list(defaults) * count)
    # RNN's own default lists two, whatever the direction.
    if len(names) not in (count * len(defaults), 2 * len(defaults)):
        raise ValueError(f"it lists {len(names)} activations, and needs {count * len(defaults)}")
    supplies = [iter(settings.get(f"activation_{key}", ())) for key in ("alpha", "beta")]
    found = []
    for name in names:
        if name.lower() not in spelled:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        own = zip(supplies, ACTIVATIONS[spelled[name.lower()]][1], strict=False)
        found.append((spelled[name.lower()], tuple(next(supply, default) for supply, default in own)))
    return found


def _built_in(op: str, options: Mapping[str, Any]) -> Cell | None:
    names = tuple(name for name, _ in options["activations"])
    if options["clip"] is not None:
        return None
    if op == "RNN":
        return {"Tanh": cells.rnn, "Relu": cells.rnn_relu}.get(names[0])
    if names != OPERATORS[op][1]:
        return None
    if op == "GRU":
        return cells.gru if options["linear_before_reset"] else cells.gru_cho
    if options["peepholes"]:
        return None if options["input_forget"] else cells.peephole
    return cells.cifg if options["input_forget"] else cells.lstm


def _weights(
    given: Mapping[str, Any], gates: int, count: int, settings: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """By the cells' names, each with the direction as its first axis."""
    for name in ("W", "R", "B", "P"):
        if (name in given or name in "WR") and not isinstance(given.get(name), np.ndarray):
            raise UnsupportedError(f"its weight {name} is not a constant of the file; make it an initializer")
    hidden = settings.get("hidden_size", given["R"].shape[-1])
    shapes = {"W": (gates * hidden, given["W"].shape[-1]), "R": (gates * hidden, hidden)}
    for name, shape in (shapes | {"B": (2 * gates * hidden,), "P": (3 * hidden,)}).items():
        if name in given and (given[name].shape != (count, *shape) or not given[name].size):
            raise ValueError(f"its weight {name} has shape {given[name].shape}, not {(count, *shape)}")
    weights = {"weight_ih": given["W"], "weight_hh": given["R"]}
    for name, parts in (("B", ("bias_ih", "bias_hh")), ("P", PEEPHOLES)):
        if name in given:
            weights |= zip(parts, np.split(given[name], len(parts), 1), strict=True)
    return weights


def read_node(node: onnx.NodeProto, values: Sequence[Any]) -> RecurrentNode:
    """`values` are those of the node's inputs: arrays where they are constant."""
    op, settings = node.op_type, files.attributes(node)
    gates, defaults, own, general = OPERATORS[op]
    for name in settings.keys() - _SHARED_ATTRIBUTES - {own}:
        raise UnsupportedError(f"the attribute {name!r} is not supported")
    if settings.get("direction", "forward") not in _REVERSED or settings.get("layout", 0) not in (0, 1):
        raise UnsupportedError("its direction or layout is none that ONNX defines")
    reversals, batch_first = _REVERSED[settings.get("direction", "forward")], bool(settings.get("layout"))
    given = {key: value for key, name, value in zip(INPUTS, node.input, values, strict=False) if name}
    weights = _weights(given, gates, len(reversals), settings)
    activations, directions = _activations(settings, defaults, len(reversals)), []
    for index, reverse in enumerate(reversals):
        options: dict[str, Any] = {
            "activations": tuple(activations[index * len(defaults) :][: len(defaults)])
        }
        options |= {"clip": settings.get("clip")} | ({own: bool(settings.get(own))} if own else {})
        options |= {"peepholes": "P" in given} if op == "LSTM" else {}
        arrays = {name: array[index] for name, array in weights.items()}
        if (cell := _built_in(op, options)) is None:
            directions.append(Direction(general, options, arrays, reverse))
        else:
            arrays = {n: a if n in PEEPHOLES else FORM_OF[cell].from_onnx(a) for n, a in arrays.items()}
            directions.append(Direction(cell, {}, arrays, reverse))
    initial = [given.get(name) for name in ("initial_h", "initial_c")[: 1 + (op == "LSTM")]]
    return RecurrentNode(directions, batch_first, initial, given.get("sequence_lens"))


def read_nodes(model: onnx.ModelProto, path: StrPath) -> list[RecurrentNode | onnx.NodeProto]:
    """The recurrent nodes of any graph, and its loops as they are."""
    found: list[RecurrentNode | onnx.NodeProto] = []
    with interpreting(path):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        both = [
            list(files.Scope(graph, files.opset(model), shapes=shapes).nodes()) for shapes in (False, True)
        ]
    for (node, scope), (_, sized) in zip(*both, strict=True):
        if node.op_type == "Loop":
            found.append(node)
        if not node.op_type.endswith(tuple(OPERATORS)):
            continue
        try:
            if files.operator(node) not in OPERATORS:
                raise UnsupportedError("it is not one of ONNX's standard operators")
            # A learnt initial state is spread over the batch, so it depends on the input's shape.
            values = [
                (sized if role.startswith("initial") else scope).constant(name) if name else None
                for role, name in zip(INPUTS[1:], node.input[1:], strict=False)
            ]
            found.append(read_node(node, [None, *values]))
        except FAILURES as error:
            raise UnsupportedError(f"cannot import {files.operator(node)} {node.name!r}: {error}") from error
    return found
