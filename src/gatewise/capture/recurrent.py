"""A cell over a sequence, as a loop in the graph."""

from collections.abc import Mapping, Sequence

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.mapping import over_first_axis
from gatewise.graph.step import Step


def run_step(
    step: Step,
    inputs: Sequence[Node],
    initial: Sequence[Node],
    parameters: Mapping[Node, Node],
    reverse: bool = False,
    names: Sequence[str] = (),
) -> list[Node]:
    """Outputs as (time, rows, ...) and final states as (rows, ...), from inputs and states laid out alike."""
    steps, rows = inputs[0].shape[:2]
    stand_ins = {
        node: leaf(Op.ARGUMENT, f"row {at}", node.shape) for at, node in enumerate(step.inputs + step.states)
    }
    weights = {node: views.reshape(value, node.shape) for node, value in parameters.items()}
    # Weights that depend on the network's input come in after the rows do, since they have none.
    held = {node: leaf(Op.PARAMETER, f"held {at}", node.shape) for at, node in enumerate(weights)}
    roots = build.substitute(step.roots, stand_ins | held)
    own = {node: leaf(Op.ARGUMENT, f"rows {at}", (rows, *node.shape)) for at, node in enumerate(stand_ins)}
    given = dict(zip(step.inputs, inputs, strict=True))
    mapped = {stand_ins[node]: given[node] if node.op in PER_SEQUENCE else own[node] for node in stand_ins}
    results = build.substitute(
        over_first_axis(roots, mapped, rows), {held[node]: weights[node] for node in held}
    )
    sequences = {
        own[n]: views.reshape(value, (steps, rows, *n.shape))
        for n, value in given.items()
        if n.op not in PER_SEQUENCE
    }
    states = {own[node]: value for node, value in zip(step.states, initial, strict=True)}
    count = len(step.outputs)
    return build.loop(sequences, states, results[:count], results[count:], reverse, names)
