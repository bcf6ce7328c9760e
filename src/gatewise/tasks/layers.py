"""Parts that the tasks' networks share. Axes: T steps, B rows, F features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from gatewise import cells
from gatewise.compat import onednn_linear
from gatewise.errors import InputError
from gatewise.graph.symbol import CellError
from gatewise.nn import Recurrent
from gatewise.nn._execution.options import recurrent_matrices

# From this many multiplications, oneDNN's faster product repays setting it up.
_ONEDNN_WORK = 1 << 23


def recurrent(settings: Any, input_size: int, forget_bias: float = 1.0, **options: Any) -> Recurrent:
    """The layer that `settings` describe. Options that mean nothing for their cell are left out."""
    cell = cells.find(settings.cell)
    sizes = {"hidden_size": settings.hidden_size, "num_layers": settings.layers} | options
    try:
        traced = cell.trace(input_size, sizes["hidden_size"])
        if cell.keep or cell.write:
            sizes["forget_bias"] = None if sizes.get("chrono") else forget_bias
        else:
            sizes.pop("chrono", None)
        if not recurrent_matrices(traced):
            sizes.pop("recurrent_dropout", None)
        return Recurrent(cell, input_size, **sizes)
    except (CellError, ValueError, TypeError) as error:
        raise InputError(" ".join(str(error).split())) from error


def as_states(state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """A layer's state as a list, whether its cell has one state or several."""
    return [state] if isinstance(state, Tensor) else list(state)


def as_hx(states: Sequence[Tensor]) -> Any:
    """The way back; None for an empty list."""
    return tuple(states) if len(states) > 1 else next(iter(states), None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, but large float32 products without a gradient go to oneDNN: twice as fast."""
    is_plain = (
        x.is_cpu and x.dtype == torch.float32 and not (torch.is_grad_enabled() or has_torch_function([x]))
    )
    if is_plain and x.numel() * len(weight) >= _ONEDNN_WORK:
        # oneDNN keeps memory for each shape that it has seen, so the rows come in few different numbers.
        rows = x.reshape(-1, x.shape[-1])
        spare = -len(rows) % (1 << max(0, len(rows).bit_length() - 3))
        padded = functional.pad(rows, (0, 0, 0, spare)) if spare else rows
        return onednn_linear(padded, weight, bias)[: len(rows)].unflatten(0, x.shape[:-1])
    return functional.linear(x, weight, bias)


def apply_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def dropout_mask(shape: Sequence[int], rate: float) -> Tensor:
    return torch.rand(shape).ge_(rate).div_(1 - rate)


def locked_dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Variational dropout of (T, B, F): one mask for all the steps of a row."""
    return x * dropout_mask(x.shape[1:], rate).to(x.dtype) if training and rate else x


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Dropout of (T, B, F) with a new mask at each step, drawn as one of a few: a full draw is slow."""
    if not (training and rate):
        return x
    masks = dropout_mask((61, x.shape[-1]), rate).to(x.dtype)
    return x * functional.embedding(torch.randint(len(masks), x.shape[:-1]), masks)


def within(lengths: Tensor, steps: int) -> Tensor:
    """(T, B), true where a row has not ended."""
    return torch.arange(steps)[:, None] < lengths


def maximum_over_time(states: Tensor) -> Tensor:
    """(B, F), at least 0, so that padding with zeros changes nothing.

    As `states.max(0).values.relu()`, but torch vectorises the pooling of a channels-last image.
    A recording gets the plain form.
    """
    if has_torch_function([states]):
        return states.amax(0).relu()
    image = states[None].permute(0, 3, 1, 2)
    return functional.max_pool2d(image, (len(states), 1))[0, :, 0].T.relu()
