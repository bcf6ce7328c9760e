"""Options as rewrites of a step. Each adds inputs, whose names start with what they are for."""

from collections.abc import Iterable
from dataclasses import replace

from gatewise.graph import build, views
from gatewise.graph.build import apply
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.step import Step
from gatewise.graph.strides import Strided


def _with_inputs(step: Step, inputs: Iterable[Node]) -> Step:
    """Append those of `inputs` that the step uses."""
    used = set(walk(step.roots))
    return replace(step, inputs=step.inputs + tuple(node for node in dict.fromkeys(inputs) if node in used))


def weight_of(node: Node) -> Node | None:
    """The matrix, if `node` is a product by parameters."""
    if node.op is not Op.CONTRACT or node.args[0].batched == node.args[1].batched:
        return None
    return node.args[node.args[0].batched]


def _operand_nodes(step: Step, product: Node) -> list[Node]:
    """What a product's operand is made of, short of other products and of the new states."""
    operand = [arg for arg in product.args if arg.batched]
    return walk(operand, stop=lambda node: bool(weight_of(node)) or node in step.updates)


def entering_products(step: Step, sources: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each product that one of `sources` enters, the sources that do."""
    sources = list(sources)
    products = (node for node in walk(step.roots) if weight_of(node))
    found = {
        node: [source for source in sources if source in _operand_nodes(step, node)] for node in products
    }
    return {node: entering for node, entering in found.items() if entering}


def with_dropout(step: Step, sources: Iterable[Node], purpose: str) -> Step:
    """Multiply `sources` by one mask a sequence where they enter a product, and nowhere else."""
    masks = {source: leaf(Op.MASK, f"{purpose}.{source.name}", source.shape) for source in sources}
    entering = entering_products(step, masks)
    rebuilt: dict[Node, Node] = {}

    def visit(old: Node, node: Node) -> Node:
        if old in entering:
            ends = (below for below in _operand_nodes(step, old) if weight_of(below) or below in step.updates)
            masked = {source: apply(Op.MUL, source, masks[source]) for source in entering[old]}
            node = build.rebuilt(
                old, build.substitute(old.args, {end: rebuilt[end] for end in ends} | masked)
            )
        rebuilt[old] = node
        return node

    return _with_inputs(step.rewritten({}, visit), masks.values())


def _with_updates(step: Step, updates: Iterable[Node]) -> Step:
    """Other next states; outputs that were the old ones follow."""
    updates = tuple(updates)
    # Two states may be given one value. The output is then the first, and a trace lists each in its place.
    outputs = [updates[step.updates.index(node)] if node in step.updates else node for node in step.outputs]
    if step.outputs[1:][-len(updates) :] == step.updates:
        outputs[-len(updates) :] = updates
    return replace(step, updates=updates, outputs=tuple(outputs))


def with_zoneout(step: Step, *, sampled: bool) -> Step:
    """Units keep their old state: where a flag says so, or, if not `sampled`, by the share in a mask.

    States of one shape share their flags, so a unit's memory stays consistent with its normaliser.
    """
    inputs, updates = [], []
    for old, new in zip(step.states, step.updates, strict=True):
        if sampled:
            inputs.append(leaf(Op.FLAG, f"zoneout.{old.shape}", old.shape))
            updates.append(apply(Op.WHERE, inputs[-1], old, new))
        else:
            inputs.append(leaf(Op.MASK, "zoneout_share.", ()))
            updates.append(apply(Op.ADD, new, apply(Op.MUL, inputs[-1], apply(Op.SUB, old, new))))
    return _with_inputs(_with_updates(step, updates), inputs)


def with_resets(step: Step, *, given: Op | None) -> Step:
    """Where a flag is set, select the initial state or a `given` input, so that a NaN stays behind."""
    flag = leaf(Op.FLAG, "resets.", ())
    starts = [
        leaf(given, f"reset_state.{state.name}", state.shape) if given else views.constant(initial)
        for state, initial in zip(step.states, step.initial, strict=True)
    ]
    chosen = {
        state: apply(Op.WHERE, flag, start, state) for state, start in zip(step.states, starts, strict=True)
    }
    return _with_inputs(step.rewritten(chosen), [flag, *starts] if given else [flag])


def with_probes(step: Step) -> Step:
    """Add an input to each new state. Fed zeros, its gradient is that of the state at that step."""
    probes = [leaf(Op.INPUT, f"probe.{state.name}", state.shape) for state in step.states]

    def visit(old: Node, node: Node) -> Node:
        return (
            apply(Op.ADD, node, probes[step.updates.index(old)]) if old in step.updates and old.args else node
        )

    # A state that only copies an input or another state has no part in that value's other uses.
    probed = step.rewritten({}, visit)
    updates = (
        new if new.args and probed.updates.index(new) == index else apply(Op.ADD, new, probes[index])
        for index, new in enumerate(probed.updates)
    )
    return _with_inputs(replace(probed, updates=tuple(updates)), probes)


def with_padding(step: Step) -> Step:
    """Where a flag is not set, the step is padding: states stay as they are and outputs are 0."""
    real = leaf(Op.FLAG, "unpadded.", ())
    # Whatever lies in the padding is left out first, or a NaN there would reach the parameters' gradients.
    step = step.rewritten(
        {node: apply(Op.WHERE, real, node, 1) for node in step.inputs if node.op is Op.INPUT}
    )
    updates = tuple(apply(Op.WHERE, real, *pair) for pair in zip(step.updates, step.states, strict=True))
    outputs = tuple(apply(Op.WHERE, real, node, 0) for node in step.outputs)
    return _with_inputs(replace(step, updates=updates, outputs=outputs), [real])


def gate_biases(gate: Node) -> list[tuple[str, int, int]]:
    """The parameter vectors added to a gate before its activation.

    Each comes with the gate's offset in it, and with how many units in a row share an entry, as those of a
    convolution's channel do.
    """
    found, pending = [], [(arg, 0, 1) for arg in gate.base.args[:1]]
    while pending:
        node, offset, sharing = pending.pop(0)
        if node.op is Op.PARAMETER:
            found.append((node.name, offset, sharing))
        elif node.op is Op.VIEW:
            axes, repeats = list(node.strided.axes), 1
            while axes and axes[-1][1] == 0:
                repeats *= axes.pop()[0]
            if Strided.of(axes).is_reshape_of(node.size // repeats):
                pending.append((node.base, offset // repeats + node.strided.offset, sharing * repeats))
        elif node.op is Op.ADD:
            pending += [(term, offset, sharing) for term in node.args]
    return found
