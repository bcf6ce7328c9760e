"""A step from JSON. A stored graph is untrusted: each node is built again by its own constructor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Body, Node, leaf, make, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.step import LEAF_FIELDS, ROOT_FIELDS, Step
from gatewise.graph.strides import Shape, Strided
from gatewise.runtime import migration

MAX_NODES, MAX_STATES, MAX_RANK = 50_000, 500, 12
MAX_PARAMETER_FLOATS = 1 << 31
# For one row at one step, all nodes together.
MAX_VALUE_FLOATS = 1 << 26

_LEAVES = {
    "inputs": (Op.INPUT, Op.FLAG, Op.STATIC, Op.MASK),
    "states": (Op.STATE,),
    "parameters": (Op.PARAMETER,),
}


def _integers(values: Sequence[Any]) -> Shape:
    if not isinstance(values, list) or not all(
        type(value) is int and abs(value) < 1 << 36 for value in values
    ):
        raise ValueError(f"{values!r} is not a list of integers")
    return tuple(values)


def _leaf(op: Op, shape: Shape, name: Any) -> Node:
    if type(name) not in (str, int):
        raise ValueError(f"a leaf's name cannot be {name!r}")
    return leaf(op, name, shape)


def _view(shape: Shape, attribute: Any, node: Node) -> Node:
    strided = Strided.of(zip(shape, _integers(attribute[1]), strict=True), *_integers(attribute[2:]))
    if strided.bounds[0] < 0 or strided.bounds[1] >= node.size:
        raise ValueError("a view reaches outside its argument")
    return views.view(node, strided)


def _body(attribute: Mapping[str, Any], args: Sequence[Node], shapes: Sequence[Shape]) -> Body:
    nodes = _nodes(attribute["nodes"], _node)
    sequences, states = _integers([attribute["sequences"], attribute["states"]])
    arguments, results = (_pick(nodes, attribute[field]) for field in ("arguments", "results"))
    body = Body(arguments, results, sequences, states, bool(attribute["reverse"]))
    leaves = {node for node in walk(body.results) if not node.args and node.op not in (Op.CONSTANT, Op.TABLE)}
    is_whole = leaves <= set(body.arguments) and len(set(body.arguments)) == len(args)
    kinds = [(Op.ARGUMENT, Op.PARAMETER)[: 2 - arg.batched] for arg in args]
    if not is_whole or any(
        n.shape != shape or n.op not in ops
        for n, shape, ops in zip(body.arguments, shapes, kinds, strict=True)
    ):
        raise ValueError("a body does not fit the arguments of its node")
    return body


def _loop(shape: Shape, attribute: Any, *args: Node) -> Node:
    count = attribute["sequences"]
    body = _body(attribute, args, [arg.shape[at < count :] for at, arg in enumerate(args)])
    states = body.arguments[count : count + body.states]
    is_sound = count > 0 and body.outputs >= 0 and len({arg.shape[0] for arg in args[:count]}) == 1
    is_sound = is_sound and all(node.op is Op.ARGUMENT for node in body.arguments[: count + body.states])
    if (
        not is_sound
        or len(states) != body.states
        or [n.shape for n in states] != [n.shape for n in body.results[body.outputs :]]
    ):
        raise ValueError("a loop's sequences or states do not fit each other")
    return make(Op.LOOP, args, (), body)


def _custom_gradient(shape: Shape, attribute: Any, *args: Node) -> Node:
    body = _body(attribute, args, [arg.shape for arg in args])
    if [node.shape for node in body.results] != [arg.shape for arg in args[1 : 1 + len(body.results)]]:
        raise ValueError("a custom gradient does not fit its arguments")
    return make(Op.CUSTOM_GRADIENT, args, args[0].shape, body)


def _result(shape: Shape, index: Any, loop: Node) -> Node:
    if loop.op is not Op.LOOP:
        raise ValueError("a result is not that of a loop")
    return _pick(build.loop_results(loop), [index])[0]


# (shape, attribute, *arguments) -> the node
CONSTRUCTORS: dict[Op, Callable[..., Node]] = {
    **{op: partial(_leaf, op) for ops in (*_LEAVES.values(), [Op.ARGUMENT]) for op in ops},
    **{op: lambda shape, _, *args, op=op: build.apply(op, *args) for op in ELEMENTWISE},
    **{op: lambda shape, axes, node, op=op: build.reduce(op, node, _integers(axes)) for op in REDUCTIONS},
    Op.CONSTANT: lambda shape, text: views.constant(float(text), shape),
    Op.TABLE: lambda shape, texts: build.table(np.array(list(map(float, texts))).reshape(shape)),
    Op.VIEW: _view,
    Op.CUMSUM: lambda shape, _, node: build.cumsum(node, 0),
    Op.CONTRACT: lambda shape, labels, a, b: build.contract(
        a, _integers(labels[0]), b, *_labels(*labels[1:])
    ),
    Op.CONCAT: lambda shape, axes, *parts: views.concat(parts, *_integers(axes)),
    Op.GATHER: lambda shape, _, table, index: build.gather(table, index),
    Op.LOOP: _loop,
    Op.RESULT: _result,
    Op.CUSTOM_GRADIENT: _custom_gradient,
}


def _labels(right: Any, result: Any) -> tuple[Shape, Shape]:
    if len(set(_integers(result))) < len(result):
        raise ValueError("a contraction's result has an axis twice")
    return _integers(right), _integers(result)


def _pick(nodes: Sequence[Node], indices: Sequence[Any]) -> tuple[Node, ...]:
    if not all(type(index) is int and 0 <= index < len(nodes) for index in indices):
        raise ValueError("a node refers to one that does not come before it")
    return tuple(nodes[index] for index in indices)


def _node(op: str, args: tuple[Node, ...], shape: Shape, attribute: Any) -> Node:
    if op not in CONSTRUCTORS or any(arg.op is Op.LOOP for arg in args if op != Op.RESULT):
        raise ValueError(f"there is no operation {op!r} of that form")
    return CONSTRUCTORS[Op(op)](shape, attribute, *args)


def _nodes(rows: Sequence[Any], construct: Callable[..., Node]) -> list[Node]:
    if len(rows) > MAX_NODES:
        raise ValueError(f"its graph has more than the limit of {MAX_NODES:,} nodes")
    nodes: list[Node] = []
    for op, args, sizes, attribute in rows:
        shape = build.as_shape(_integers(sizes))
        nodes.append(construct(op, _pick(nodes, args), shape, attribute))
        if nodes[-1].shape != shape or len(shape) > MAX_RANK:
            raise ValueError(f"a {op} node of shape {list(shape)} does not follow from its arguments")
    return nodes


def check_sizes(nodes: Sequence[Node]) -> None:
    """So that a small file cannot ask for all memory or time."""
    weights = sum(node.size for node in nodes if node.op is Op.PARAMETER)
    fixed = sum(node.size for node in nodes if not node.batched and node.op not in (Op.VIEW, Op.CONSTANT))
    fixed = max([fixed, *(node.size for node in nodes if not node.batched)])
    for floats, limit, what in (
        (_floats_in_a_step(nodes), MAX_VALUE_FLOATS, "a step"),
        (fixed, MAX_PARAMETER_FLOATS, "weights"),
        (fixed - weights, MAX_VALUE_FLOATS + 16 * weights, "values that are worked out from weights"),
    ):
        if floats > limit:
            raise ValueError(f"its graph takes more than the limit of {limit:,} floats for {what}")


def _floats_in_a_step(nodes: Sequence[Node]) -> int:
    inner = (n.args[0].shape[0] * _floats_in_a_step(walk(n.body.results)) for n in nodes if n.op is Op.LOOP)
    return sum(node.size for node in nodes if node.batched) + sum(inner)


def from_data(data: Mapping[str, Any]) -> Step:
    """Of any format.

    Raises `ValueError`, `TypeError` or `LookupError` unless kernels can run the step safely.
    """
    if len(data["states"]) > MAX_STATES:
        raise ValueError(f"its graph has more than the limit of {MAX_STATES:,} states")
    nodes = _nodes(data["nodes"], _node if "version" in data else migration.node_of_format_1)
    check_sizes(nodes)
    fields = {
        field: tuple(map(views.squeeze, _pick(nodes, data[field]))) for field in LEAF_FIELDS + ROOT_FIELDS
    }
    step = Step(**fields, initial=tuple(map(float, data["initial"])))
    leaves = [node for node in walk(step.roots) if not node.args and node.op not in (Op.CONSTANT, Op.TABLE)]
    for field, ops in _LEAVES.items():
        listed = fields[field]
        names = {node if field == "parameters" else node.attribute for node in listed}
        if any(node.op not in ops for node in listed) or len(names) < len(listed):
            raise ValueError(f"its list of {field} does not name each such node once")
    if not set(leaves) <= {*step.inputs, *step.states, *step.parameters} or any(
        n.op is Op.LOOP for n in step.roots
    ):
        raise ValueError("it reads a value that it does not list")
    if [node.shape for node in step.updates] != [node.shape for node in step.states]:
        raise ValueError("its next states do not have the shapes of its states")
    if len(step.initial) != len(step.states):
        raise ValueError("it does not have one initial value for each state")
    return step
