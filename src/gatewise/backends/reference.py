"""A step's graph run with torch operations: any device, any type, and every autograd transform."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.batch import Batch, Table
from gatewise.graph import evaluate as evaluation
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.lowering import lower
from gatewise.graph.step import Step
from gatewise.graph.strides import Shape


class TorchLibrary(evaluation.Library):
    """torch, in the type and on the device of `like`."""

    xp = torch

    def __init__(self, like: Tensor) -> None:
        self.dtype, self.device = like.dtype, like.device

    def array(self, values: Any) -> Tensor:
        if isinstance(values, float):
            return torch.full((), values, dtype=self.dtype, device=self.device)
        return torch.as_tensor(values, dtype=self.dtype, device=self.device)

    def index(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def permute(self, a: Tensor, order: Shape) -> Tensor:
        return a.permute(order)

    def detach(self, a: Tensor) -> Tensor:
        return a.detach()

    def sigmoid(self, a: Tensor) -> Tensor:
        return a.sigmoid()

    def softplus(self, a: Tensor) -> Tensor:
        return -torch.nn.functional.logsigmoid(-a)

    def erf(self, a: Tensor) -> Tensor:
        return a.erf()

    def take(self, table: Tensor, index: Tensor) -> Tensor:
        return table.take_along_dim(index, -2)

    def with_gradient(self, node: Node, *args: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and any(arg.requires_grad for arg in args)
        return _CustomGradient.apply(node, *args) if needs_gradient else args[0]


class _CustomGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(node: Node, value: Tensor, *others: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.custom = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        others = ctx.saved_tensors
        found = evaluation.call(TorchLibrary(gradient), ctx.custom.body, [gradient, *others])
        shares = [
            share.expand(torch.broadcast_shapes(share.shape, arg.shape)).sum_to_size(arg.shape)
            for share, arg in zip(found, others, strict=False)
        ]
        return None, None, *shares, *[None] * (len(others) - len(shares))


def evaluate(order: Iterable[Node], values: dict[Node, Tensor], like: Tensor) -> dict[Node, Tensor]:
    """Add the nodes of `order` to `values`: each in its shape, after the batch axis if it has one."""
    if torch.amp.is_autocast_available(like.device.type) and torch.is_autocast_enabled(like.device.type):
        # The caller has chosen the type. Rounding each product would give other results than the kernels.
        with torch.autocast(like.device.type, enabled=False):
            return evaluate(order, values, like)
    return evaluation.evaluate(TorchLibrary(like), order, values)


def fold(step: Step, parameters: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """The parameters of the lowered step, from those of `step`."""
    lowered = lower(step)
    if lowered.is_direct:
        return list(parameters)
    values = {
        node: tensor.reshape(node.shape) for node, tensor in zip(step.parameters, parameters, strict=True)
    }
    evaluate(walk(lowered.expressions), values, like)
    return [values[node] for node in lowered.expressions]


def scan(
    step: Step,
    batch: Batch,
    reverse: bool,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """One direction. Returns outputs as (*batch.shape, size) and final states shaped like `states`."""
    like = inputs[0]

    def index(table: Table) -> Tensor:
        return torch.as_tensor(table, device=like.device)

    order, positions = index(batch.order), index(batch.positions(reverse=reverse))
    # Without row-steps, one step over no rows still ties the results to the parameters for autograd.
    sizes = batch.sizes[:-1].tolist() or [0]
    fixed = {
        node: tensor.reshape(node.shape) for node, tensor in zip(step.parameters, parameters, strict=True)
    }
    for node, tensor in zip(step.inputs, inputs, strict=True):
        rows = order[index(batch.grid[1])] if node.op in PER_SEQUENCE else positions
        fixed[node] = tensor.reshape(tensor.numel() // node.size, *node.shape)[rows]

    # What needs no state is computed for all steps at once, unless it is a matrix for each of them.
    nodes, stepwise = walk(step.roots), set(step.states)
    for node in nodes:
        if not stepwise.isdisjoint(node.args) or (node.batched and node.rank > 1 and node.op is not Op.VIEW):
            stepwise.add(node)
    evaluate((node for node in nodes if node not in stepwise), fixed, like)
    read = {*step.roots, *(arg for node in stepwise for arg in node.args)}
    by_step = {node: value.split(sizes) for node, value in fixed.items() if node.batched and node in read}

    current = [
        state.reshape(batch.rows, *node.shape)[order] for node, state in zip(step.states, states, strict=True)
    ]
    ended: list[list[Tensor]] = [[] for _ in states]
    collected: list[list[Tensor]] = [[] for _ in step.outputs]
    for time, size in enumerate(sizes):
        if current and size < len(current[0]):
            for rest, state in zip(ended, current, strict=True):
                rest.append(state[size:])
            current = [state[:size] for state in current]
        values = fixed | {node: parts[time] for node, parts in by_step.items()}
        values.update(zip(step.states, current, strict=True))
        evaluate(nodes, values, like)
        current = [values[node].expand(size, *node.shape) for node in step.updates]
        for parts, node in zip(collected, step.outputs, strict=True):
            parts.append(values[node].expand(size, *node.shape))

    outputs = []
    for parts, node in zip(collected, step.outputs, strict=True):
        joined = torch.cat(parts).reshape(batch.row_steps, node.size)
        blank = joined.new_zeros(batch.slots, node.size)
        outputs.append(blank.index_copy(0, positions, joined).reshape(*batch.shape, node.size))
    unsorted = index(batch.order.argsort())
    finals = [
        torch.cat([last, *reversed(rest)])[unsorted].reshape(state.shape)
        for last, rest, state in zip(current, ended, states, strict=True)
    ]
    return outputs, finals
