"""The forward and backward passes of a folded step, as schedules that read and write named places.

Places are leaves, each numbered by its position in the step:

| Leaf | Holds |
|---|---|
| input, flag, mask, parameter, output | the caller's tensors |
| output_gradient, input_gradient | their gradients |
| state, next_state | the state before and after this step |
| carry, next_carry | the gradient of the state after and before this step |
| saved | a value that forward keeps for backward |
| running_sum | an element-wise gradient of a parameter, summed over tokens |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gatewise.graph import build
from gatewise.graph.gradient import differentiate
from gatewise.graph.node import Node, leaf, viewed, walk
from gatewise.graph.schedule import Schedule, Write, schedule
from gatewise.graph.step import Step


@dataclass(frozen=True)
class Plan:
    step: Step
    schedule: Schedule
    saved: tuple[Node, ...]
    wanted: tuple[Node, ...] = ()
    # For each parameter with a gradient: its running sum, and the pairs whose outer products add to it.
    sums: dict[Node, Node] = field(default_factory=dict)
    weight_gradient_factors: dict[Node, list[tuple[Node, Node]]] = field(default_factory=dict)


def _writes(op: str, values: Iterable[Node]) -> list[Write]:
    return [Write(value, leaf(op, index, value.shape)) for index, value in enumerate(values)]


def _strided(operand: Node) -> Node:
    """An operand of a product, moved if need be to where a block's tokens lie at even distances."""
    source = viewed(operand)
    return operand if source.args or source.op in ("state", "saved") else build.copy(operand, operand.shape)


def _lower(old: Node, node: Node) -> Node:
    if node.op == "product":
        x, weight, *addend = node.args
        addend = [arg if viewed(arg).op == "parameter" else _strided(arg) for arg in addend]
        return build.product(_strided(x), weight, *addend, transposed=node.attr)
    if node.op == "transpose" and node.args[0].op == "slice" and node.args[0].shape[0] > 1:
        # One column of a matrix is not contiguous, and a row has to be.
        return build.transpose(build.copy(node.args[0], node.args[0].shape))
    return node


def _lowered(nodes: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    return build.substitute(nodes, replacements, _lower)


def _lowered_writes(writes: Sequence[Write], replacements: dict[Node, Node]) -> list[Write]:
    values = _lowered([write.value for write in writes], replacements)
    return [write._replace(value=value) for write, value in zip(writes, values, strict=True)]


def plan_forward(step: Step, saved: tuple[Node, ...] = ()) -> Plan:
    writes = _writes("output", step.outputs) + _writes("next_state", step.updates) + _writes("saved", saved)
    return Plan(step, schedule(_lowered_writes(writes, {})), saved)


def plan_backward(step: Step, saved: tuple[Node, ...], wanted: Sequence[Node]) -> Plan:
    """Replay the states of a block from `saved`, then go back through it for the `wanted` gradients."""
    gradient = differentiate(step, wanted)
    writes = _writes("next_state", step.updates) + _writes("next_carry", gradient.states)
    for node, value in gradient.inputs.items():
        writes.append(Write(value, leaf("input_gradient", step.inputs.index(node), node.shape)))
    # Parameters with the same gradient, like an LSTM's two biases, share one sum.
    running = {
        value: leaf("running_sum", index, value.shape)
        for index, value in enumerate(dict.fromkeys(gradient.sums.values()))
    }
    for value, place in running.items():
        writes += [Write(part, place, column, "add") for column, part in build.pieces(value)]

    from_saved = {write.value: write.place for write in _writes("saved", saved)}
    # A carry is gone once its step is over. A copy costs nothing in registers, and is stored if needed later.
    from_saved |= {node: build.copy(node, node.shape) for node in walk(gradient.roots) if node.op == "carry"}
    weight_gradient_factors: dict[Node, list[tuple[Node, Node]]] = {}
    for weight, pairs in gradient.weight_gradient_factors.items():
        lowered = (_lowered(pair, from_saved) for pair in pairs)
        weight_gradient_factors[weight] = [(_strided(left), _strided(right)) for left, right in lowered]
    factors = [factor for pairs in weight_gradient_factors.values() for pair in pairs for factor in pair]
    sums = {parameter: running[value] for parameter, value in gradient.sums.items()}
    return Plan(
        step,
        schedule(_lowered_writes(writes, from_saved), factors),
        saved,
        tuple(wanted),
        sums,
        weight_gradient_factors,
    )
