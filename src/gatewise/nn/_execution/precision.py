"""Types and devices of a call.

Under half types and autocast, sums and states stay in float32. Results are rounded, and for bfloat16 so are
the factors of products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.compat import may_autocast
from gatewise.graph.parameters import Parameter

_HALF = (torch.bfloat16, torch.float16)


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The type that autocast asks for, if it is on. Like torch, it leaves float64 alone."""
    if not may_autocast() or x.dtype is torch.float64 or not x.is_floating_point():
        return None
    device = x.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def asks_for_bfloat16(x: Tensor) -> bool:
    return (autocast_type(x) or x.dtype) is torch.bfloat16


def rounded_type(x: Tensor, follows_autocast: bool) -> torch.dtype | None:
    """The type of the results of a call that takes half types, and None for any other.

    Under autocast, some of torch's layers return its type and the others their input's.
    """
    if asked := autocast_type(x):
        return asked if follows_autocast else x.dtype
    return x.dtype if x.dtype in _HALF else None


def check_input(
    x: Tensor,
    size: int,
    weights: Sequence[Tensor],
    rounded: torch.dtype | None,
    error: type[Exception] = ValueError,
) -> Tensor:
    if weights and x.dtype != weights[0].dtype and not autocast_type(x):
        given, own = x.dtype, weights[0].dtype
        raise error(
            f"RNN input dtype ({given}) does not match weight dtype ({own}). "
            f"Convert input: input.to({own}), or convert model: model.to({given})"
        )
    if x.shape[-1] != size:
        raise RuntimeError(f"input.size(-1) must be equal to input_size. Expected {size}, got {x.shape[-1]}")
    return x.float() if rounded else x


def check_like(tensor: Any, x: Tensor, rounded: torch.dtype | None) -> Any:
    """A state or weight as the computation takes it; None stays None."""
    if tensor is None:
        return None
    if rounded and tensor.dtype in _HALF:
        tensor = tensor.float()
    if tensor.dtype is not x.dtype or (not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device):
        raise RuntimeError(
            f"states and weights must be {x.dtype} on {x.device}, like the input, "
            f"not {tensor.dtype} on {tensor.device}"
        )
    return tensor


def check_shapes(
    weights: Sequence[Tensor], specs: Sequence[Parameter], x: Tensor, rounded: torch.dtype | None
) -> list[Tensor]:
    for weight, spec in zip(weights, specs, strict=True):
        if weight is None or weight.shape != spec.shape:
            found = None if weight is None else tuple(weight.shape)
            raise RuntimeError(f"{spec.name} must have shape {spec.shape}, not {found}")
    return [check_like(weight, x, rounded) for weight in weights]
