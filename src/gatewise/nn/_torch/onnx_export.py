"""What `gatewise::scan` becomes under `torch.onnx.export`: a standard node where one fits, else Scans.

Axes: T steps, B rows, D directions, H hidden.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.reference import TorchLibrary
from gatewise.cells.onnx_forms import Form
from gatewise.cells.onnx_matching import Match, match
from gatewise.compat import scan_operator
from gatewise.graph.evaluate import evaluate
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.lowering import lower_roots
from gatewise.graph.passes.options import with_padding
from gatewise.graph.passes.recurrences import Recurrence, recurrences
from gatewise.graph.step import Step


class _Exported(TorchLibrary):
    def softplus(self, a: Tensor) -> Tensor:
        # The reference's form would become Log(Sigmoid), which runtimes compute too roughly.
        return torch.nn.functional.softplus(a)


def _evaluate(order: Sequence[Node], values: dict[Node, Tensor], like: Tensor) -> None:
    evaluate(_Exported(like), order, values)


def _standard(step: Step) -> Match | None:
    """If all of a lowered step is one standard node."""
    parts = recurrences(step)
    found = match(parts[0]) if len(parts) == 1 and step.outputs == step.updates[:1] else None
    return found if found and step.inputs == (found.x,) else None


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
    body = walk(results, stop=lambda node: node in scanned or node.op is Op.PARAMETER)
    fixed = [node for node in body if node.op is Op.PARAMETER]

    def combine(*tensors: Tensor) -> list[Tensor]:
        inner = {
            node: tensor.reshape(tensor.shape[0], *node.shape) if node.batched else tensor
            for node, tensor in zip((*part.states, *scanned, *fixed), tensors, strict=True)
        }
        _evaluate(body, inner, tensors[0])
        rows = tensors[0].shape[0]
        return [inner[node].expand(rows, *node.shape).reshape(rows, node.size).clone() for node in results]

    _evaluate(walk(scanned, stop=values.__contains__), values, like)
    sequences = [values[node].reshape(*like.shape[:2], node.size).contiguous() for node in scanned]
    found = scan_operator()(combine, states, sequences, tuple(values[node] for node in fixed))
    for node, sequence in zip(part.outputs, found[len(states) :], strict=True):
        values[node] = sequence.reshape(*like.shape[:2], *node.shape)
    return list(found[: len(states)])


def _one_direction(
    step: Step, inputs: list[Tensor], states: list[Tensor], parameters: list[Tensor], reverse: bool
) -> list[Tensor]:
    """Inputs and outputs are (T, B, size), and states (B, ...)."""
    x, before = inputs[0], dict(zip(step.states, states, strict=True))
    after: dict[Node, Tensor] = {}
    values = {node: t.reshape(node.shape) for node, t in zip(step.parameters, parameters, strict=True)}
    for node, tensor in zip(step.inputs, inputs, strict=True):
        values[node] = (tensor.flip(0) if reverse else tensor).reshape(*x.shape[:2], *node.shape)
    for part in recurrences(step):
        finals = _scan(
            part, step.inputs[0], values, [before[n].reshape(-1, n.size).clone() for n in part.states], x
        )
        after |= dict(zip(part.states, finals, strict=True))
    _evaluate(walk(step.outputs, stop=values.__contains__), values, x)
    outputs = [
        values[node].expand(*x.shape[:2], *node.shape).reshape(*x.shape[:2], node.size)
        for node in step.outputs
    ]
    return [y.flip(0) if reverse else y for y in outputs] + [
        after[node].reshape(state.shape) for node, state in before.items()
    ]


def onnx_scan(
    step: Step,
    directions: int,
    batch_first: bool,
    reverse: bool,
    lengths: Tensor | None,
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    """Takes and gives what `gatewise::scan` does."""
    listed, time = [tensor.detach() for tensor in tensors], int(batch_first)
    states, rest = listed[: len(step.states)], listed[len(step.states) :]
    x, each = rest[0].transpose(0, time), len(step.inputs) + len(step.parameters)
    sides = [rest[index * each :][:each] for index in range(directions)]
    lowered = step.with_roots(lower_roots(step.roots))
    if not reverse and (standard := _standard(lowered)):
        weights = []
        for own in sides:
            values = {node: t.reshape(node.shape) for node, t in zip(step.parameters, own[1:], strict=True)}
            _evaluate(walk(node for node, _ in standard.weights.values()), values, x)
            weights.append(
                {name: values[node].reshape(shape) for name, (node, shape) in standard.weights.items()}
            )
        y, *finals = _standard_node(standard.form, weights, x, states, lengths)
        return [y.transpose(0, time), *finals]

    runs = []
    for index, own in enumerate(sides):
        inputs = [
            tensor.reshape(1, -1, node.size).expand(x.shape[0], -1, -1)
            if node.op in PER_SEQUENCE
            else tensor.reshape(*rest[0].shape[:2], node.size).transpose(0, time)
            for node, tensor in zip(step.inputs, own, strict=False)
        ]
        if lengths is not None:
            inputs.append((torch.arange(x.shape[0])[:, None] < lengths)[..., None].to(x.dtype))
        run = lowered if lengths is None else with_padding(lowered)
        runs.append(
            _one_direction(
                run, inputs, [s[index] for s in states], own[len(step.inputs) :], index == 1 or reverse
            )
        )
    results = list(zip(*runs, strict=True))
    outputs = [torch.cat(both, -1).transpose(0, time) for both in results[: len(step.outputs)]]
    return outputs + [torch.stack(both) for both in results[len(step.outputs) :]]
