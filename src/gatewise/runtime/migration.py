"""Graphs of format 1, in which every value is a matrix (rows, columns) and a vector has one row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import ELEMENTWISE, Op
from gatewise.graph.step import Step
from gatewise.graph.strides import Shape

_LEAVES = ("input", "flag", "mask", "state", "parameter")


def node_of_format_1(op: str, args: tuple[Node, ...], shape: Shape, attribute: Any) -> Node:
    """Today's node for one of that format. Its arguments, and the result, keep their two axes."""
    rows, columns = shape
    if op in _LEAVES and not args and type(attribute) in (str, int):
        return views.reshape(leaf(Op(op), attribute, shape), shape)
    if op == "constant" and not args:
        return views.constant(float(attribute), (1, 1))
    if op in ELEMENTWISE:
        return build.apply(Op(op), *args)
    match op, args, attribute:
        case "broadcast", (value,), None:
            return views.expand(value, shape)
        case "transpose", (value,), None:
            return views.permute(value, (1, 0))
        case "slice", (value,), int(start):
            return views.narrow(value, 1, start, columns)
        case "rows", (value,), int(start):
            return views.narrow(value, 0, start, rows)
        case "concat", _, None:
            return views.concat(args, 1)
        case "sum", (value,), int(axis):
            return views.unsqueeze(build.reduce(Op.SUM, value, [axis]), 0)
        case "product", (x, weight, *addend), bool(transposed):
            return build.linear(x, weight if transposed else views.permute(weight, (1, 0)), *addend)
    raise ValueError(f"there is no operation {op!r} of that form")


def network_of_format_1(
    step: Step, network: Mapping[str, Any], weights: Mapping[str, Any]
) -> tuple[Step, dict]:
    """That format kept the embedding outside the graph, and described its inputs only by their defaults."""
    frame, name = step.inputs[0], network["embedding"]

    def port(name: str, size: int, dtype: str = "float32") -> dict[str, Any]:
        return {"name": name, "shape": [size], "dtype": dtype, "default": network["defaults"].get(name)}

    inputs = [port(node.name, node.size) for node in step.inputs]
    if name is not None:
        shape = (max(1, len(weights[name])), *frame.shape)
        table, token = leaf(Op.PARAMETER, name, shape), leaf(Op.INPUT, frame.name, ())
        step = step.rewritten({frame: build.gather(views.reshape(table, shape), token)})
        step = replace(
            step, inputs=(token, *step.inputs[1:]), parameters=tuple(dict.fromkeys((*step.parameters, table)))
        )
        inputs[0] = port(frame.name, 1, "int64")
    return step, {
        **network,
        "inputs": inputs,
        "outputs": [port("output", n.size) for n in step.outputs],
        "is_shaped": False,
    }
