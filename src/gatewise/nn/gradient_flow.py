"""How much of the last output's gradient reaches each earlier step."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gatewise.compat import untraced
from gatewise.nn._execution.stack import Call
from gatewise.nn._torch.hooks import refresh_weights
from gatewise.nn.accelerate import accelerate
from gatewise.nn.layer import Layer


class GradientFlow(NamedTuple):
    """Norms in float64, each laid out like the input without its features."""

    input: Any
    # One dict for each layer and direction, in the final state's order, with an entry for each state.
    states: list[dict[str, Any]]


def _norm(gradient: Tensor) -> Tensor:
    # Scaled first: the square of 1e-200 is 0.
    largest = gradient.abs().amax(-1, keepdim=True)
    scale = torch.where((largest > 0) & largest.isfinite(), largest, 1)
    return (gradient / scale).norm(dim=-1) * scale.squeeze(-1)


def _in_float64(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return value._replace(data=_in_float64(value.data))
    if isinstance(value, tuple | list):
        return tuple(map(_in_float64, value))
    # A copy, because autograd cannot keep a tensor that was made in inference mode.
    return (
        value.detach().to(torch.float64, copy=True)
        if isinstance(value, Tensor) and value.is_floating_point()
        else value
    )


@torch.inference_mode(False)
@torch.enable_grad()
@untraced
def gradient_flow(
    layer: torch.nn.Module,
    x: Tensor | PackedSequence,
    hx: Any = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    resets: Tensor | PackedSequence | None = None,
    reset_state: Any = None,
    **inputs: Any,
) -> GradientFlow:
    """How much of the last output's gradient reaches the input at each step, and the states after it.

    The result has the norms of the gradient of each row's last output, summed over its units. The last output
    of a reverse direction is that of its first step.

    Args:
        layer: Ours or torch's. It runs as a float64 copy in evaluation mode, and is not changed.
        x, hx, lengths, resets, reset_state, inputs: As in a call of the layer.

    Example:
        flow = gatewise.gradient_flow(layer, x)
        print(flow.input[0], flow.states[0]["c"][0])
    """
    # Pruning leaves computed weights on the module, which deepcopy refuses.
    attributes = [value for module in layer.modules() for value in vars(module).values()]
    attributes += getattr(layer, "_flat_weights", [])
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    twin = accelerate(copy.deepcopy(layer, {id(value): value.detach().double() for value in computed}))
    if not isinstance(twin, Layer):
        raise TypeError(f"gradient_flow takes a recurrent layer, not a {type(layer).__name__}")
    refresh_weights(twin.double().eval().requires_grad_(False))
    stack, call = (
        twin.as_stack(),
        Call(_in_float64(x), _in_float64(hx), lengths, resets, _in_float64(reset_state), inputs),
    )
    sequences = stack.sequences(call)
    data = sequences.data = sequences.data.detach().requires_grad_()
    batch, directions, states = sequences.batch, 1 + twin.bidirectional, twin.traced_layers()[0].step.states
    probes = [
        {f"probe.{node.name}": data.new_zeros(*batch.shape, node.size).requires_grad_() for node in states}
        for _ in range(twin.num_layers * directions)
    ]
    output = stack.run(sequences, call, ("probes",), probes)[0][-1][0].flatten(0, -2)
    steps, rows = batch.grid
    ends = [
        batch.positions(reverse=bool(side))[steps == batch.lengths[rows] - 1] for side in range(directions)
    ]
    total = sum(half[end].sum() for half, end in zip(output.chunk(directions, -1), ends, strict=True))
    leaves = [data, *(probe for found in probes for probe in found.values())]
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)  # type: ignore[arg-type]
    norms = (sequences.like_input(_norm(gradient)) for gradient in gradients)
    return GradientFlow(next(norms), [{node.name: next(norms) for node in states} for _ in probes])
