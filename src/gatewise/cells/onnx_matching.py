"""Recognise the recurrences that a standard ONNX node expresses, by their equations and not by any name."""

from typing import NamedTuple

from gatewise.cells.onnx_forms import FORMS, Form
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.lowering import lower_roots
from gatewise.graph.passes.recurrences import Recurrence


class Match(NamedTuple):
    """`weights` has, for each of the cell's parameters, its node and its shape."""

    form: Form
    x: Node
    input_size: int
    weights: dict[str, tuple[Node, tuple[int, ...]]]


def _unify(pattern: Node, node: Node, found: dict[Node, Node]) -> bool:
    """Whether `node` is `pattern` with other nodes for its leaves, which are then in `found`."""
    if pattern in found:
        return found[pattern] is node
    found[pattern] = node
    if pattern.op in (Op.INPUT, Op.PARAMETER):
        return pattern.shape == node.shape and (pattern.op is Op.INPUT or not node.batched)
    own, other = ((n.op, n.attribute, n.shape, len(n.args)) for n in (pattern, node))
    return own == other and all(_unify(*pair, found) for pair in zip(pattern.args, node.args, strict=True))


def match(part: Recurrence) -> Match | None:
    """`part` is of a graph from `lower_roots`."""
    hidden = part.states[0].size
    if set(part.outputs) - {part.updates[0]} or any(
        state.rank > 1 or state.size != hidden for state in part.states
    ):
        return None
    products = walk(part.updates, stop=lambda node: node.op is Op.PRODUCT)
    sizes = dict.fromkeys(node.product.depth for node in products if node.op is Op.PRODUCT)
    for form, bias, size in (
        (form, bias, size) for form in FORMS for bias in (True, False) for size in sizes
    ):
        traced = form.cell.trace(size, hidden, bias)
        step = traced.step
        if len(step.states) != len(part.states):
            continue
        found = dict(zip(step.states, part.states, strict=True))
        if all(_unify(*pair, found) for pair in zip(lower_roots(step.updates), part.updates, strict=True)):
            x = found[step.inputs[0]]
            if set(part.states).isdisjoint(walk([x])):
                pairs = zip(traced.parameters, step.parameters, strict=True)
                return Match(form, x, size, {spec.name: (found[node], spec.shape) for spec, node in pairs})
    return None
