"""What `gatewise::scan` becomes under `torch.onnx.export`: a standard node where one fits, else Scans.

Axes: T steps, B rows, D directions, H hidden.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op

from gatewise.backends.reference import evaluate
from gatewise.cells.onnx_forms import FORMS, Form
from gatewise.graph.cell import Traced
from gatewise.graph.node import Node, walk
from gatewise.graph.options import with_padding
from gatewise.graph.recurrences import Recurrence, recurrences
from gatewise.graph.step import Step
from gatewise.nn._execution.options import step_for


def _evaluate(order: Sequence[Node], values: dict[Node, Tensor], like: Tensor) -> None:
    for node in order:
        if node.op == "softplus" and node not in values:
            # The reference's form would become Log(Sigmoid), which runtimes compute too roughly.
            values[node] = torch.nn.functional.softplus(values[node.args[0]])
        evaluate([node], values, like)


def _standard_form(step: Step) -> tuple[Form, Traced] | None:
    for form in FORMS if step.states else ():
        for bias in (True, False):
            traced = form.cell.trace(step.inputs[0].size, step.states[0].size, bias)
            if step_for(traced, ()).folded[0].digest == step.digest:
                return form, traced
    return None


def _unfolded(traced: Traced, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """A standard cell's weights by name. Folding has at most cut a matrix into rows."""
    pieces = defaultdict(list)
    for node, tensor in zip(step_for(traced, ()).folded[1], parameters, strict=True):
        pieces[node.args[0].attr if node.op == "rows" else node.attr].append(tensor)
    return {spec.name: torch.cat(pieces[spec.name]).reshape(spec.shape) for spec in traced.parameters}


def _standard_node(
    form: Form, weights: list[dict[str, Tensor]], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    directions, rows, hidden = states[0].shape
    arranged = [form.to_onnx(own, int(hidden), torch) for own in weights]
    given = {name: torch.stack([own[name] for own in arranged]) for name in arranged[0]}
    inputs = [x, given["W"], given["R"], given.get("B"), None if lengths is None else lengths.int(), *states]
    attributes: dict[str, Any] = {
        name: value * directions if name == "activations" else value
        for name, value in form.attributes.items()
    }
    attributes |= {"hidden_size": int(hidden), "direction": "bidirectional" if directions > 1 else "forward"}
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        form.op,
        inputs + ([given["P"]] if "P" in given else []),
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(x.shape[0], directions, rows, hidden), *(state.shape for state in states)],
    )
    if lengths is not None:
        # ONNX Runtime zeroes the state of an empty row.
        finals = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(finals, states, strict=True)]
    return [y.transpose(1, 2).flatten(2), *finals]


def _scan(
    part: Recurrence, frame: Node, values: dict[Node, Tensor], states: list[Tensor], like: Tensor
) -> list[Tensor]:
    """Adds the outputs of `part` to `values`, and returns its final states. A Scan's own values are flat."""
    # A Scan counts its steps by its inputs, so it needs one.
    scanned, results = part.inputs or (frame,), (*part.updates, *part.outputs)
    body = walk(results, stop=lambda node: node in scanned or node.op == "parameter")
    fixed = [node for node in body if node.op == "parameter"]

    def combine(*tensors: Tensor) -> list[Tensor]:
        inner = {
            node: tensor.unflatten(-1, node.shape) if node.batched else tensor
            for node, tensor in zip((*part.states, *scanned, *fixed), tensors, strict=True)
        }
        _evaluate(body, inner, tensors[0])
        rows = tensors[0].shape[0]
        return [inner[node].expand(rows, *node.shape).flatten(1).clone() for node in results]

    _evaluate(walk(scanned, stop=values.__contains__), values, like)
    sequences = [values[node].flatten(2).contiguous() for node in scanned]
    found = scan_op(combine, states, sequences, tuple(values[node] for node in fixed))
    for node, sequence in zip(part.outputs, found[len(states) :], strict=True):
        values[node] = sequence.unflatten(-1, node.shape)
    return list(found[: len(states)])


def _one_direction(
    step: Step, inputs: list[Tensor], states: list[Tensor], parameters: list[Tensor], reverse: bool
) -> list[Tensor]:
    """Inputs and outputs are (T, B, size), and states (B, ...)."""
    x, before = inputs[0], dict(zip(step.states, states, strict=True))
    after: dict[Node, Tensor] = {}
    values = {node: t.reshape(node.shape) for node, t in zip(step.parameters, parameters, strict=True)}
    for node, tensor in zip(step.inputs, inputs, strict=True):
        values[node] = (tensor.flip(0) if reverse else tensor).unflatten(-1, node.shape)
    for part in recurrences(step):
        finals = _scan(part, step.inputs[0], values, [before[n].flatten(1).clone() for n in part.states], x)
        after |= dict(zip(part.states, finals, strict=True))
    _evaluate(walk(step.outputs, stop=values.__contains__), values, x)
    outputs = [values[node].expand(*x.shape[:2], *node.shape).flatten(2) for node in step.outputs]
    return [y.flip(0) if reverse else y for y in outputs] + [
        after[node].unflatten(-1, state.shape[1:]) for node, state in before.items()
    ]


def onnx_scan(
    step: Step, directions: int, batch_first: bool, lengths: Tensor | None, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Takes and gives what `gatewise::scan` does."""
    listed, time = [tensor.detach() for tensor in tensors], int(batch_first)
    states, rest = listed[: len(step.states)], listed[len(step.states) :]
    x, each = rest[0].transpose(0, time), len(step.inputs) + len(step.parameters)
    sides = [rest[index * each :][:each] for index in range(directions)]
    if standard := _standard_form(step):
        weights = [_unfolded(standard[1], own[1:]) for own in sides]
        y, *finals = _standard_node(standard[0], weights, x, states, lengths)
        return [y.transpose(0, time), *finals]

    runs = []
    for index, own in enumerate(sides):
        inputs = [
            tensor.expand(x.shape[0], -1, -1)
            if node.op == "mask"
            else tensor.reshape(*rest[0].shape[:2], node.size).transpose(0, time)
            for node, tensor in zip(step.inputs, own, strict=False)
        ]
        if lengths is not None:
            inputs.append((torch.arange(x.shape[0])[:, None] < lengths)[..., None].to(x.dtype))
        run = step if lengths is None else with_padding(step)
        runs.append(
            _one_direction(run, inputs, [s[index] for s in states], own[len(step.inputs) :], index == 1)
        )
    results = list(zip(*runs, strict=True))
    outputs = [torch.cat(both, -1).transpose(0, time) for both in results[: len(step.outputs)]]
    return outputs + [torch.stack(both) for both in results[len(step.outputs) :]]
