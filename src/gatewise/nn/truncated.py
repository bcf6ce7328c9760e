"""Truncated backpropagation through time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gatewise.nn._execution.sequences import as_state, state_list, state_parts
from gatewise.nn.layer import Layer


def _time_axis(layer: Any, x: Tensor) -> int:
    if not hasattr(layer, "batch_first"):
        name = type(layer).__name__
        raise TypeError(f"truncated cannot tell which axis is time; give the {name} a batch_first attribute")
    # A model of the user's own may take (batch, time) token numbers.
    unbatched = x.dim() < (3 if isinstance(layer, Layer | torch.nn.RNNBase) else 2)
    return int(layer.batch_first and not unbatched)


def _unwrapped(layer: Any) -> Any:
    """The module inside torch's compiled and parallel wrappers."""
    layer = getattr(layer, "_orig_mod", layer)
    return _unwrapped(layer.module) if isinstance(layer, DataParallel | DistributedDataParallel) else layer


def truncated(
    layer: Any,
    x: Tensor,
    window: int,
    hx: Any = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    reset_state: Any = None,
    **per_step: Any,
) -> Iterator[tuple[slice, Tensor, Any]]:
    """Truncated backpropagation through time: run in windows, carrying the state across but not its gradient.

    It yields each window's slice of the time axis, its output and its final state. A window runs only when it
    is asked for, so it sees the optimiser's last update.

    Args:
        layer: A layer, or any module that has `batch_first` and is called like one.
        x: The whole padded batch.
        window: The steps in a window.
        hx: The state before the first.
        lengths, reset_state, per_step: As in a call of the layer, such as `resets=`. They are cut with `x`.

    Example:
        for steps, output, state in gatewise.truncated(layer, x, 35):
            loss(output, targets[steps]).backward()
    """
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    inner = _unwrapped(layer)
    if getattr(inner, "bidirectional", False):
        raise ValueError(
            "a bidirectional layer cannot be truncated: its reverse state comes from later steps"
        )
    if not isinstance(x, Tensor):
        raise TypeError("truncated takes a padded tensor; pass lengths= in place of packing it")
    axis = _time_axis(inner, x)
    steps = x.shape[axis]
    if lengths is not None:
        lengths = torch.as_tensor(lengths)
        if ((lengths < 0) | (lengths > steps)).any():
            raise ValueError(f"lengths must be from 0 to {steps}, the input's steps")

    def cut(value: Any, name: str, span: slice, time_axis: int = axis) -> Any:
        if value is None or isinstance(value, int | float) or (value := torch.as_tensor(value)).dim() == 0:
            return value
        if value.dim() <= time_axis or value.shape[time_axis] != steps:
            raise RuntimeError(f"{name} must have the input's {steps} steps, not shape {tuple(value.shape)}")
        return value.narrow(time_axis, span.start, span.stop - span.start)

    def cut_reset_state(span: slice) -> tuple[Tensor, ...]:
        # Sizes may be equal by chance, so only the number of axes tells a state a step from a state a row.
        shapes = inner.traced_layers()[0].state_shapes
        return tuple(
            cut(state, "reset_state", span, 1 + axis) if state.dim() == x.dim() + len(shape) else state
            for state, shape in zip(state_list(reset_state, len(shapes), "reset_state"), shapes, strict=True)
        )

    for start in range(0, steps, window):
        span = slice(start, min(start + window, steps))
        arguments = {name: cut(value, name, span) for name, value in per_step.items()}
        if lengths is not None:
            arguments["lengths"] = lengths.clamp(start, span.stop) - start
        if reset_state is not None:
            arguments["reset_state"] = cut_reset_state(span)
        output, state = layer(cut(x, "x", span), hx, **arguments)
        hx = as_state([part.detach() for part in state_parts(state)])
        yield span, output, state
