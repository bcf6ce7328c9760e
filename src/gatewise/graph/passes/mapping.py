"""Apply a graph to each entry of a new first axis, as `vmap` does; and write inner loops out."""

from collections.abc import Mapping, Sequence

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node, dependents, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.strides import Strided


def over_first_axis(roots: Sequence[Node], given: Mapping[Node, Node], count: int) -> list[Node]:
    """`roots` as (count, ...), where each leaf in `given` has a value for each entry."""
    roots = unrolled(roots)
    order = walk(roots, stop=given.__contains__)
    mapped = dependents(order, given)
    new = {node: views.reshape(value, (count, *node.shape)) for node, value in given.items()}

    def spread(node: Node) -> Node:
        return new[node] if node in mapped else views.expand(node, (count, *node.shape))

    for node in order:
        if node in mapped and node not in new:
            new[node] = _mapped(node, [spread(arg) for arg in node.args], count)
    return [spread(root) for root in roots]


def _mapped(node: Node, args: list[Node], count: int) -> Node:
    if node.op in (Op.COPY, Op.CUSTOM_GRADIENT):
        return args[0]
    if node.op in ELEMENTWISE:
        return build.apply(node.op, *args)
    if node.op in REDUCTIONS:
        return build.reduce(node.op, args[0], [axis + 1 for axis in node.axes])
    match node.op:
        case Op.VIEW:
            return views.view(
                args[0], Strided.of([(count, node.base.size), *node.strided.axes], node.strided.offset)
            )
        case Op.CONCAT:
            return views.concat(args, node.axes[0] + 1)
        case Op.CUMSUM:
            return build.cumsum(args[0], 1)
        case Op.CONTRACT:
            left, right, result = ((-1, *labels) for labels in node.einsum)
            return build.contract(args[0], left, args[1], right, result)
    table, index = args
    if 0 not in views.varying_axes(table):
        return build.gather(views.select(table, 0, 0), index)
    if 0 not in views.varying_axes(index):
        return build.gather(table, views.select(index, 0, 0), 1)
    starts = build.table(np.arange(count).reshape(-1, *[1] * (index.rank - 1)) * table.shape[1])
    return build.gather(
        views.reshape(table, (count * table.shape[1], *table.shape[2:])), build.apply(Op.ADD, index, starts)
    )


def unrolled(roots: Sequence[Node]) -> list[Node]:
    """`roots` with each LOOP written out step by step."""
    results: dict[Node, list[Node]] = {}

    def visit(old: Node, node: Node) -> Node:
        if node.op is Op.LOOP:
            body, count = node.body._replace(results=tuple(unrolled(node.body.results))), node.body.sequences
            states, fixed = list(node.args[count : count + body.states]), node.args[count + body.states :]
            way, steps = -1 if body.reverse else 1, []
            for time in range(node.args[0].shape[0])[::way]:
                found = build.call(
                    body, [*(views.select(a, 0, time) for a in node.args[:count]), *states, *fixed]
                )
                steps.append(found[: body.outputs])
                states = found[body.outputs :]
            results[node] = [*map(views.stack, zip(*steps[::way], strict=True)), *states]
        return results[node.args[0]][node.index] if node.op is Op.RESULT else node

    return build.substitute(roots, {}, visit)
