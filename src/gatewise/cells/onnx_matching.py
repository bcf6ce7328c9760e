"""Recognise the recurrences that a standard node expresses, by their equations and not by any name."""

from gatewise.cells.onnx_forms import FORMS, Form
from gatewise.graph.node import Node, walk
from gatewise.graph.recurrences import Recurrence


def _unify(pattern: Node, node: Node, found: dict[Node, Node]) -> bool:
    """Whether `node` is `pattern` with other nodes for its leaves, which are then in `found`."""
    if pattern in found:
        return found[pattern] is node
    found[pattern] = node
    if pattern.op in ("input", "parameter"):
        # The pattern has an input of size 1.
        is_free = pattern.attr in ("x", "weight_ih")
        return (is_free or pattern.shape == node.shape) and (pattern.op == "input" or not node.batched)
    return (pattern.op, pattern.attr, pattern.shape, len(pattern.args)) == (
        node.op,
        node.attr,
        node.shape,
        len(node.args),
    ) and all(_unify(*pair, found) for pair in zip(pattern.args, node.args, strict=True))


def match(part: Recurrence) -> tuple[Form, Node, dict[str, tuple[Node, tuple[int, ...]]]] | None:
    """The form, the input, and for each of the cell's parameters its node and its shape."""
    if set(part.outputs) - {part.updates[0]} or any(
        state.shape != (1, part.states[0].width) for state in part.states
    ):
        return None
    for form, bias in ((form, bias) for form in FORMS for bias in (True, False)):
        traced = form.cell.trace(1, part.states[0].width, bias)
        step = traced.step
        if len(step.states) != len(part.states):
            continue
        found = dict(zip(step.states, part.states, strict=True))
        if all(_unify(*pair, found) for pair in zip(step.updates, part.updates, strict=True)):
            x = found[step.inputs[0]]
            if set(part.states).isdisjoint(walk([x])):
                pairs = zip(traced.parameters, step.parameters, strict=True)
                return form, x, {s.name: (found[n], found[n].shape[-len(s.shape) :]) for s, n in pairs}
    return None
